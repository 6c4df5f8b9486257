"""Qwen2 with random weights, set up without transformers."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from jaxfid.cli.bench.random_model import RandomScorer
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.models.config import DecoderConfig, LayerKind, Rope


class RandomQwen(RandomScorer):
    def __init__(self, name: str, fields: dict[str, Any], folder: Path, settings: Settings) -> None:
        (folder / "config.json").write_text(json.dumps(fields))
        no_store = cast(Any, None)
        super().__init__(ModelSettings(str(folder), name), settings, no_store)
        self.fields = fields

    @cached_property
    def config(self) -> DecoderConfig:
        fields = self.fields
        head_size = fields["hidden_size"] // fields["num_attention_heads"]
        layer = LayerKind(Rope(fields["rope_parameters"]["rope_theta"]))
        return DecoderConfig(
            family="qwen2",
            vocabulary=fields["vocab_size"],
            width=fields["hidden_size"],
            mlp_width=fields["intermediate_size"],
            heads=fields["num_attention_heads"],
            kv_heads=fields["num_key_value_heads"],
            head_size=head_size,
            layers=(layer,) * fields["num_hidden_layers"],
            context=fields["max_position_embeddings"],
            norm_epsilon=fields["rms_norm_eps"],
            activation="silu",
            tied=fields["tie_word_embeddings"],
            attention_scale=head_size**-0.5,
            qkv_bias=True,
        )
