"""The decoder's architecture, read from a checkpoint's config.json.

A field that could change the maths is either implemented here or refused by name.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxfid.errors import JaxfidError, first_line, listed, unknown

Fields = dict[str, Any]


@dataclass(frozen=True)
class Rope:
    theta: float
    kind: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 0

    def frequencies(self, head_size: int) -> Float[np.ndarray, " half"]:
        plain = 1 / np.float32(self.theta) ** (
            np.arange(0, head_size, 2, dtype=np.float32) / head_size
        )
        if self.kind != "llama3":
            return plain / np.float32(self.factor)
        # Llama 3 slows the long waves, keeps the short ones, and blends between them.
        turns = self.original_max_position_embeddings * plain / (2 * math.pi)
        span = self.high_freq_factor - self.low_freq_factor
        kept = np.clip((turns - self.low_freq_factor) / span, 0, 1)
        return ((1 - kept) * plain / self.factor + kept * plain).astype(np.float32)


@dataclass(frozen=True)
class LayerKind:
    """How a layer sees positions: its rotation, and how many tokens back it attends."""

    rope: Rope | None
    window: int | None = None


@dataclass(frozen=True)
class DecoderConfig:
    family: str
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[LayerKind, ...]
    context: int
    norm_epsilon: float
    activation: str
    tied: bool
    attention_scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    gated: bool = True
    layer_norm: bool = False
    qk_norm: bool = False
    sandwich_norm: bool = False
    gain_offset: float = 0.0
    embedding_scale: float = 1.0

    @property
    def learned_positions(self) -> bool:
        return self.layers[0].rope is None


_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}

#: Fields that must be absent or have this value.
_FIXED = {
    "quantization_config": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "is_causal": True,
    "use_mrope": False,
}

#: Fields outside transformers' config classes that are known to leave the maths alone.
_INERT = {
    "auto_map",
    "cache_implementation",
    "gradient_checkpointing",
    "is_llama_config",
    "n_ctx",
    "n_special",
    "predict_special_tokens",
    "pretraining_tp",
    "sliding_window_pattern",
    "task_specific_params",
    "transformers.js_config",
}


def read_config(folder: Path) -> DecoderConfig:
    import transformers

    try:
        written, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        family = written.get("model_type")
        if written.get("auto_map"):
            raise JaxfidError(
                "it asks for remote code (auto_map in config.json), which jaxfid never runs. "
                "Use a checkpoint of a built-in architecture."
            )
        if family not in _FAMILIES:
            raise unknown("model_type", family, _FAMILIES)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        text = config.get_text_config()
        fields = text.to_dict()
        _refuse_unknown(
            config.to_dict() | fields, {*type(config)().to_dict(), *type(text)().to_dict()}
        )
        return _FAMILIES[family](fields)
    except JaxfidError as error:
        raise JaxfidError(f"Cannot use the checkpoint {folder}: {error}") from None
    except Exception as error:  # transformers validates configs with many error types.
        raise JaxfidError(f"Cannot read {folder / 'config.json'}: {first_line(error)}") from None


def _refuse_unknown(fields: Fields, standard: set[str]) -> None:
    for name, value in _FIXED.items():
        if fields.get(name) not in (None, value):
            raise JaxfidError(f"{name}={fields[name]!r} is not implemented.")
    known = standard | _INERT | _FIXED.keys()
    strange = [
        name
        for name, value in fields.items()
        if name not in known
        and value is not None
        and not name.startswith(("_", "unsloth_"))
        and not name.endswith(("_token_id", "_version"))
    ]
    if strange:
        raise JaxfidError(
            f"config.json has the unknown field {listed(strange)}. If it does not change what "
            "the model computes, remove it from a copy of the checkpoint."
        )


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise unknown("activation", name, _ACTIVATIONS)
    return _ACTIVATIONS[name]


def _rope(parameters: Fields) -> Rope:
    rest = {name: value for name, value in parameters.items() if name != "type"}
    theta, kind = rest.pop("rope_theta"), rest.pop("rope_type", "default")
    allowed = {
        "default": set(),
        "linear": {"factor"},
        "llama3": {
            "factor",
            "low_freq_factor",
            "high_freq_factor",
            "original_max_position_embeddings",
        },
    }
    if kind not in allowed:
        raise unknown("RoPE scaling", kind, allowed)
    if rest.get("partial_rotary_factor") == 1:
        del rest["partial_rotary_factor"]
    if extra := sorted(rest.keys() - allowed[kind]):
        raise JaxfidError(f"the RoPE field {listed(extra)} is not implemented.")
    return Rope(float(theta), kind, **rest)


def _llama(fields: Fields) -> DecoderConfig:
    window, ropes = fields.get("sliding_window"), fields["rope_parameters"]
    uniform = "sliding_attention" if window else "full_attention"
    windows = {"full_attention": None, "sliding_attention": window}
    layers = []
    for kind in fields.get("layer_types") or [uniform] * fields["num_hidden_layers"]:
        if kind not in windows:
            raise unknown("layer type", kind, windows)
        layers.append(LayerKind(_rope(ropes.get(kind, ropes)), windows[kind]))
    heads = fields["num_attention_heads"]
    head_size = fields.get("head_dim") or fields["hidden_size"] // heads
    return DecoderConfig(
        family=fields["model_type"],
        vocabulary=fields["vocab_size"],
        width=fields["hidden_size"],
        mlp_width=fields["intermediate_size"],
        heads=heads,
        kv_heads=fields["num_key_value_heads"],
        head_size=head_size,
        layers=tuple(layers),
        context=fields["max_position_embeddings"],
        norm_epsilon=fields["rms_norm_eps"],
        activation=_activation(fields.get("hidden_activation") or fields["hidden_act"]),
        tied=fields["tie_word_embeddings"],
        attention_scale=(fields.get("query_pre_attn_scalar") or head_size) ** -0.5,
        qkv_bias=fields.get("attention_bias", False),
        output_bias=fields.get("attention_bias", False),
        mlp_bias=fields.get("mlp_bias", False),
    )


def _gemma3(fields: Fields) -> DecoderConfig:
    return replace(
        _llama(fields),
        family="gemma3",
        qk_norm=True,
        sandwich_norm=True,
        gain_offset=1.0,
        embedding_scale=fields["hidden_size"] ** 0.5,
    )


def _gpt2(fields: Fields) -> DecoderConfig:
    width, heads = fields["n_embd"], fields["n_head"]
    return DecoderConfig(
        family="gpt2",
        vocabulary=fields["vocab_size"],
        width=width,
        mlp_width=fields["n_inner"] or 4 * width,
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        layers=(LayerKind(rope=None),) * fields["n_layer"],
        context=fields["n_positions"],
        norm_epsilon=fields["layer_norm_epsilon"],
        activation=_activation(fields["activation_function"]),
        tied=fields["tie_word_embeddings"],
        attention_scale=(width // heads) ** -0.5 if fields["scale_attn_weights"] else 1.0,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        gated=False,
        layer_norm=True,
    )


_FAMILIES: dict[str, Callable[[Fields], DecoderConfig]] = {
    "llama": _llama,
    "mistral": _llama,
    "qwen2": lambda fields: replace(_llama(fields), qkv_bias=True),
    "qwen3": lambda fields: replace(_llama(fields), qk_norm=True),
    "gemma3": _gemma3,
    "gemma3_text": _gemma3,
    "gpt2": _gpt2,
}
