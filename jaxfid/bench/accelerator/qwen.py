"""Qwen2 with random weights, set up without transformers."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from jaxfid.bench.random_model import RandomScorer
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.families.qwen import qwen2


class RandomQwen(RandomScorer):
    def __init__(self, name: str, fields: dict[str, Any], folder: Path, settings: Settings) -> None:
        (folder / "config.json").write_text(json.dumps(fields))
        no_store = cast(Any, None)
        super().__init__(ModelSettings(str(folder), name), settings, no_store)
        self.fields = fields

    @cached_property
    def config(self) -> DecoderConfig:
        return qwen2({"hidden_act": "silu"} | self.fields)
