"""Merges a LoRA into a checkpoint's tensors as they are read, to give what PEFT's layers give.

An option or a tensor that could change the result is either implemented here or refused by name.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np
from jaxtyping import Float

from jaxfid.core.errors import JaxfidError
from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.checkpoint import Adapter
from jaxfid.models.family import USE_TRANSFORMERS
from jaxfid.models.tensors import (
    NOT_FOR_TEXT,
    Index,
    Tensor,
    possible_spots,
    tensor_key,
    tensors_in,
)

_IMPLEMENTED = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"),
    "modules_to_save",
}
#: These say which tensors there are, as the file itself does, or they bear on training alone.
_INERT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("fan_in_fan_out", "ensure_weight_tying", "base_model_name_or_path", "revision"),
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "megatron_core"),
    *("qalora_group_size", "eva_config", "velora_config", "runtime_config"),
}
#: The other ways to start, such as PiSSA, take their first values out of the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_VALUES = {"peft_type": ("LORA",), "task_type": ("CAUSAL_LM",), "init_lora_weights": _PLAIN_STARTS}
_PREFIX = "base_model.model."
_NAME = re.compile(r"(.+?)\.(lora_\w+(?:\.weight|\.bias)?|(?:base_layer\.)?[^.]+)")
#: PEFT may save these beside `weight`, which then repeats the second.
_ORIGINAL, _COPY = ".original_module.", ".modules_to_save."
_NORMED_AT_ONCE = 4096

Tensors = dict[str, Tensor]


def check_options(adapter: Adapter) -> None:
    for name, value in adapter.fields.items():
        if name in _VALUES:
            is_fine = value is None or value in _VALUES[name]
        else:
            is_fine = not value or name in _IMPLEMENTED | _INERT or name.startswith("unsloth_")
        if not is_fine:
            raise _refusal(adapter, f"has {name}={value!r:.60}")


def merged(
    base: Mapping[str, Tensor], adapter: Adapter, config: DecoderConfig
) -> dict[str, Tensor]:
    """The checkpoint's tensors, with the adapter's changes. None is read here."""
    tensors, fields, spots = dict(base), adapter.fields, possible_spots(replace(config, tied=False))
    embedding, heads = spots["embedding"][0].keys[0], [way.keys[0] for way in spots["unembedding"]]
    head = next((key for key in heads if key in base), heads[0])
    # A token is the embedding's input and the head's output. GPT-2 stores all matrices so.
    inputs_first = {
        key for ways in spots.values() for way in ways if not way.transposed for key in way.keys
    } - {*heads}

    def key_in_base(name: str) -> str:
        key = head if tensor_key(name) in heads else tensor_key(name)
        if key not in tensors:
            raise _mismatch(adapter, f"the base has no {key}")
        return key

    if is_tied := config.tied and embedding in base:
        tensors[head] = base[embedding]
    shared, copies, loras = _contents(adapter)
    shared, copies = ({key_in_base(name): by[name] for name in by} for by in (shared, copies))
    # Tied tables share what is loaded into either. A saved copy and a LoRA are their own.
    if is_tied:
        tied_copy = copies.get(embedding) if fields.get("ensure_weight_tying") else None
        table = tied_copy or shared.get(head) or shared.get(embedding) or base[embedding]
        shared |= {embedding: table, head: table}
    tensors |= shared | copies
    for module, parts in loras.items():
        rank = _chosen(fields.get("rank_pattern"), module, fields.get("r", 8))
        alpha = _chosen(fields.get("alpha_pattern"), module, fields.get("lora_alpha", 8))
        scale = alpha / (math.sqrt(rank) if fields.get("use_rslora") else rank)
        down = parts.pop("lora_A.weight", None) or parts.pop("lora_embedding_A", None)
        up = parts.pop("lora_B.weight", None) or parts.pop("lora_embedding_B", None)
        magnitude = parts.pop("lora_magnitude_vector", None) if fields.get("use_dora") else None
        shift = parts.pop("lora_B.bias", None) if fields.get("lora_bias") else None
        if parts:
            raise _refusal(adapter, f"has the tensor {module}.{next(iter(parts))}")
        if down is None or up is None or (fields.get("use_dora") and magnitude is None):
            raise JaxfidError(f"{adapter.weights} lacks part of {module}. Save it again.")
        matrix = tensors[key := key_in_base(f"{module}.weight")]
        shape = matrix.shape[::-1] if key in inputs_first else matrix.shape
        if len(shape) != 2 or (up.shape, down.shape) != ((shape[0], rank), (rank, shape[1])):
            shapes = f"{matrix.shape}, and its LoRA of rank {rank} has {up.shape} and {down.shape}"
            raise _mismatch(adapter, f"{module} has the shape {shapes}")
        tensors[key] = _with_lora(matrix, down, up, scale, magnitude, key in inputs_first)
        if shift is not None:
            if (key := tensor_key(f"{module}.bias")) not in tensors:
                raise _refusal(adapter, f"adds a bias to {module}")
            tensors[key] = _shifted(tensors[key], shift, scale)
    return tensors


def _contents(adapter: Adapter) -> tuple[Tensors, Tensors, dict[str, Tensors]]:
    """The tensors that replace the base's, the copies that PEFT trained, and each module's LoRA."""
    shared, copies, loras = {}, {}, defaultdict[str, Tensors](dict)
    saved = tuple(adapter.fields.get("modules_to_save") or ())
    for tensor in tensors_in([adapter.weights]).values():
        name = tensor.name.removeprefix(_PREFIX)
        # The names in a vision tower differ between releases of transformers.
        if _COPY in name or NOT_FOR_TEXT.search(tensor_key(name)):
            continue
        match = _NAME.fullmatch(name.replace(_ORIGINAL, ".base_layer."))
        if match is None or ".lora_" in match[1] or ".token_adapter" in name:
            raise _refusal(adapter, f"has the tensor {name}")
        module, part = match.groups()
        if part.startswith("lora_"):
            loras[module][part] = tensor
        elif module.endswith(saved) and not part.startswith("base_layer."):
            copies[f"{module}.{part}"] = tensor
        else:
            shared[f"{module}.{part.removeprefix('base_layer.')}"] = tensor
    return shared, copies, loras


def _with_lora(
    base: Tensor, down: Tensor, up: Tensor, scale: float, length: Tensor | None, inputs_first: bool
) -> Tensor:
    """`base` plus `scale` times B A. DoRA then gives each output's weights a `length`."""

    def summed(index: Index) -> Float[np.ndarray, "_rows _columns"]:
        outputs, inputs = index[::-1] if inputs_first else index
        change = scale * up.whole()[outputs] @ down.whole()[:, inputs]
        return base.read(index).astype(np.float32) + (change.T if inputs_first else change)

    @cache
    def gains(length: Tensor) -> Float[np.ndarray, " _outputs"]:
        norms, every = [], slice(None)
        for start in range(0, up.shape[0], _NORMED_AT_ONCE):
            some = slice(start, min(start + _NORMED_AT_ONCE, up.shape[0]))
            rows = summed((every, some)).T if inputs_first else summed((some, every))
            norms.append(np.linalg.norm(rows, axis=1))
        return length.whole() / np.concatenate(norms)

    def read(index: Index) -> np.ndarray:
        if length is None:
            return summed(index)
        return summed(index) * gains(length)[index[1] if inputs_first else (index[0], None)]

    return replace(base, read=read)


def _shifted(bias: Tensor, shift: Tensor, scale: float) -> Tensor:
    """A bias, plus that of the LoRA's B."""
    return replace(bias, read=lambda index: (bias.whole() + scale * shift.whole())[index])


def _chosen(patterns: Mapping[str, float] | None, module: str, usual: float) -> float:
    """The value of the first pattern that matches the end of the module's name, from a dot on."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
            return value
    return usual


def _refusal(adapter: Adapter, problem: str) -> JaxfidError:
    return JaxfidError(
        f"The adapter {adapter.id} {problem}, which jaxfid does not merge. {USE_TRANSFORMERS}"
    )


def _mismatch(adapter: Adapter, problem: str) -> JaxfidError:
    return JaxfidError(
        f"The adapter {adapter.id} does not fit its base model: {problem}. Give the model that it "
        f"was trained on, as {{id:BASE,adapter:{adapter.id}}}."
    )
