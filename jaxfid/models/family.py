"""What a file in `families/` declares, and how a config.json is read with it.

A field that could change the maths is either implemented by its family or refused by name.
"""

import importlib
import math
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from jaxfid.core.errors import JaxfidError, first_line, listed
from jaxfid.models import families
from jaxfid.models.architecture import DecoderConfig, Rope
from jaxfid.runtime.remembered import remembered

#: A config.json, with transformers' defaults filled in. Of a multimodal model, the text part.
Fields = dict[str, Any]

#: Ends each refusal of something that transformers can run.
USE_TRANSFORMERS = "Give it as hf:ID to run it through transformers."

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


_TRAINED = "original_max_position_embeddings"
_STRETCHED = {"factor", "attention_factor", _TRAINED}
#: The fields that each kind of scaling has.
_ROPE_KINDS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _TRAINED},
    "proportional": {"factor"},
    "yarn": {*_STRETCHED, "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"},
    "longrope": {*_STRETCHED, "short_factor", "long_factor"},
}
_QUERY_GROWTH = "llama_4_scaling_beta"

#: Fields that must be absent or have this value, unless the family accepts them.
_FIXED = {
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
#: Those that training tools add: names, and settings for training, tokenising or sampling.
_OF_TOOLS = {
    *("model_name", "name_or_path", "finetuning_task", "max_seq_length", "neftune_noise_alpha"),
    *("gradient_checkpointing_kwargs", "use_liger_kernel", "keys_to_ignore_at_inference"),
    *("attn_implementation", "use_flash_attention_2", "use_flash_attn", "use_cache"),
    *("tokenizer_class", "tokenizer_padding_side", "padding_side", "pad_token", "eos_token"),
    *("bos_token", "do_sample", "temperature", "top_p", "repetition_penalty", "max_new_tokens"),
}
_INERT_ENDINGS = ("_token_id", "_version", "_dropout", "_dropout_prob", "_pdrop")


@dataclass(frozen=True)
class Stored:
    """A tensor's name in a checkpoint. `{}` in it stands for each expert's number.

    Weights with the same name lie side by side in that tensor, in the order that the part makes
    them: one after the other, or `interleaved` a head at a time.
    """

    name: str
    interleaved: bool = False
    #: torch.nn.Linear stores a matrix with its outputs first.
    inputs_first: bool = False


#: By the name of a weight or of its module. A tuple holds the ways that checkpoints differ.
Names = Mapping[str, str | Stored | tuple[str | Stored, ...]]


@dataclass(frozen=True)
class Family:
    """`model_types` include those of the multimodal models that hold such a text model."""

    name: str
    model_types: tuple[str, ...]
    architecture: Callable[[Fields], DecoderConfig]
    names: Names
    #: Fields that other families are refused for, and that this one implements or can ignore.
    accepts: frozenset[str] = field(default_factory=frozenset)
    #: A pattern for tensors that its checkpoints may hold, and that play no part.
    unused: str | None = None


@cache
def all_families() -> dict[str, Family]:
    """By name."""
    names = sorted(module.name for module in pkgutil.iter_modules(families.__path__))
    modules = (importlib.import_module(f"{families.__name__}.{name}") for name in names)
    return {family.name: family for module in modules for family in module.FAMILIES}


def find_family(model_type: object) -> Family:
    for family in all_families().values():
        if model_type in family.model_types:
            return family
    raise JaxfidError(
        f"jaxfid has no engine of its own for the model_type {model_type!r}, only for "
        f"{', '.join(all_families())}."
    )


def read_activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise JaxfidError(f"the activation {name!r} is not implemented.")
    return _ACTIVATIONS[name]


def read_rope(fields: Mapping[str, Any], layer_type: str = "full_attention") -> Rope:
    """From the fields of a config, which may give each type of layer its own."""
    shared = fields["rope_parameters"]
    parameters = shared.get(layer_type, shared)
    # transformers reads a layer type's own alone, and would drop a scaling that stands beside it.
    stray = shared.get("rope_type") or "default"
    if stray not in ("default", shared.get("full_attention", shared).get("rope_type")):
        raise JaxfidError(
            f"its rope_parameters name the scaling {stray!r} for no type of layer, and "
            "transformers would ignore it. Move it under full_attention in a copy of config.json."
        )
    # Ministral 3 repeats the context's length here, and nothing reads it.
    unread = ("type", "max_position_embeddings")
    rest = {
        name: value
        for name, value in parameters.items()
        if name not in unread and value is not None
    }
    theta, kind = rest.pop("rope_theta"), rest.pop("rope_type", "default")
    if kind not in _ROPE_KINDS:
        raise JaxfidError(f"the RoPE scaling {kind!r} is not implemented.")
    known = _ROPE_KINDS[kind] | {"partial_rotary_factor"}
    if fields["model_type"] == "ministral3":
        known |= {_QUERY_GROWTH, _TRAINED}
    if extra := sorted(rest.keys() - known):
        raise JaxfidError(f"the RoPE field {listed(extra)} is not implemented.")
    if kind in ("yarn", "longrope"):
        rest.setdefault("factor", fields["max_position_embeddings"] / rest[_TRAINED])
        rest.setdefault("attention_factor", _attention_factor(kind, rest))
        rest["short_factor"] = tuple(rest.get("short_factor", ()))
    rest["query_growth"] = rest.pop(_QUERY_GROWTH, 0.0)
    spent = ("mscale", "mscale_all_dim", "long_factor")
    return Rope(float(theta), kind, **{name: rest[name] for name in rest if name not in spent})


def _attention_factor(kind: str, parameters: Mapping[str, Any]) -> float:
    """The usual one, for a config that gives none."""
    stretch = math.log(max(parameters["factor"], 1))
    if kind == "longrope":
        return math.sqrt(1 + stretch / math.log(parameters[_TRAINED]))
    above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
    if not (above and below):
        above, below = 1, 0
    return (1 + above * stretch / 10) / (1 + below * stretch / 10)


def require(fields: Fields, values: Mapping[str, Any]) -> None:
    """Refuses any of these fields that is given and has another value."""
    for name, value in values.items():
        if fields.get(name) not in (None, value):
            raise JaxfidError(f"{name}={fields[name]!r} is not implemented.")


def with_layers(config: DecoderConfig, **changes: Any) -> DecoderConfig:
    """With these fields changed in every `Layer`."""
    return replace(config, layers=tuple(replace(layer, **changes) for layer in config.layers))


def with_attention(config: DecoderConfig, **changes: Any) -> DecoderConfig:
    """With these fields changed in every layer's `Attention`."""
    layers = (replace(layer, mixer=replace(layer.mixer, **changes)) for layer in config.layers)
    return replace(config, layers=tuple(layers))


def read_config(folder: Path) -> DecoderConfig:
    return remembered(_read, folder, files=folder.glob("config*.json"))


def _read(folder: Path) -> DecoderConfig:
    """transformers' configs import torch wherever that is installed."""
    import transformers

    try:
        written, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        _refuse_remote_code(written)
        find_family(written.get("model_type"))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        text = config.get_text_config()
        whole, fields = config.to_dict(), text.to_dict()
        family = find_family(fields["model_type"])
        standard = {*type(config)().to_dict(), *type(text)().to_dict()}
        _refuse_unknown(whole | fields, standard, family)
        return _checked(family.architecture(fields), family, whole)
    except JaxfidError as error:
        raise JaxfidError(
            f"Cannot use the checkpoint {folder}: {error} {USE_TRANSFORMERS}"
        ) from None
    except Exception as error:  # transformers validates configs with many error types.
        raise JaxfidError(f"Cannot read {folder / 'config.json'}: {first_line(error)}") from None


def _checked(config: DecoderConfig, family: Family, whole: Fields) -> DecoderConfig:
    if not config.attentions:
        raise JaxfidError("a model with no attention layer is not implemented.")
    shares = {kind.rope.partial_rotary_factor for kind in config.attentions if kind.rope}
    if shares - {1} and "partial_rotary_factor" not in family.accepts:
        raise JaxfidError(f"partial_rotary_factor is not implemented for {family.name}.")
    # A multimodal config may tie the head outside its text part.
    tied = config.tied or bool(whole.get("tie_word_embeddings"))
    limits = [kind.rope.longest for kind in config.attentions if kind.rope and kind.rope.longest]
    return replace(config, family=family.name, tied=tied, context=min([config.context, *limits]))


def _refuse_remote_code(written: Fields) -> None:
    """Phi's configs still name the copy of transformers' own classes that they first came with."""
    import transformers

    auto_map = written.get("auto_map") or {}
    classes = [str(path) for key, path in auto_map.items() if key != "AutoTokenizer"]
    built_in = all(path.rpartition(".")[2] in dir(transformers) for path in classes)
    accepted = any(
        written.get("model_type") in family.model_types and "auto_map" in family.accepts
        for family in all_families().values()
    )
    if auto_map and not (accepted and built_in):
        raise JaxfidError(
            "it asks for remote code (auto_map in config.json), which jaxfid never runs."
        )


def _refuse_unknown(fields: Fields, standard: set[str], family: Family) -> None:
    fields = {name: value for name, value in fields.items() if name not in family.accepts}
    if quantisation := fields.get("quantization_config"):
        method = quantisation.get("quant_method", "an unnamed method")
        raise JaxfidError(f"its quantization_config says that it is quantised, by {method}.")
    require(fields, _FIXED)
    known = standard | _INERT | _OF_TOOLS | _FIXED.keys()
    strange = [
        name
        for name, value in fields.items()
        if name not in known
        and value is not None
        and not name.startswith(("_", "unsloth_"))
        and not name.endswith(_INERT_ENDINGS)
    ]
    if strange:
        raise JaxfidError(
            f"config.json has the unknown field {listed(strange)}. If it does not change what "
            "the model computes, remove it from a copy of the checkpoint."
        )
