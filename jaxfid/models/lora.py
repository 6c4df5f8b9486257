"""Merges a LoRA into a checkpoint's tensors as they are read, to give what PEFT's layers give.

An option or a tensor that could change the result is either implemented here or refused by name.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jaxfid.core.errors import JaxfidError, listed
from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.checkpoint import Adapter
from jaxfid.models.family import USE_TRANSFORMERS
from jaxfid.models.tensors import NOT_FOR_TEXT, Index, Tensor, key_of, spots_of, tensors_in

_IMPLEMENTED = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("lora_bias", "modules_to_save", "init_lora_weights", "task_type"),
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
_PREFIX = "base_model.model."
_NAME = re.compile(r"(.+?)\.(lora_\w+(?:\.weight|\.bias)?|(?:base_layer\.)?[^.]+)")
#: PEFT may save these beside `weight`, which then repeats the second.
_ORIGINAL, _COPY = ".original_module.", ".modules_to_save."
_NORMED_AT_ONCE = 4096

Matrix = Float[np.ndarray, "_rows _columns"]


@dataclass(frozen=True)
class _Merged(Tensor):
    """`base` plus `scale` times B A. With a `magnitude`, each output's weights get that length."""

    base: Tensor
    down: Tensor
    up: Tensor
    scale: float
    inputs_first: bool
    magnitude: Tensor | None

    def read(self, index: Index) -> np.ndarray:
        merged = self._sum(index)
        if self.magnitude is None:
            return merged
        gains = self._gains[index[1]] if self.inputs_first else self._gains[index[0], None]
        return merged * gains

    def _sum(self, index: Index) -> Matrix:
        outputs, inputs = index[::-1] if self.inputs_first else index
        change = self.scale * _whole(self.up)[outputs] @ _whole(self.down)[:, inputs]
        base = self.base.read(index).astype(np.float32)
        return base + (change.T if self.inputs_first else change)

    @cached_property
    def _gains(self) -> Float[np.ndarray, " outputs"]:
        assert self.magnitude is not None
        outputs, inputs, lengths = self.up.shape[0], slice(0, self.down.shape[1]), []
        for start in range(0, outputs, _NORMED_AT_ONCE):
            some = slice(start, min(start + _NORMED_AT_ONCE, outputs))
            part = self._sum((inputs, some)).T if self.inputs_first else self._sum((some, inputs))
            lengths.append(np.linalg.norm(part, axis=1))
        return _whole(self.magnitude) / np.concatenate(lengths)


@dataclass(frozen=True)
class _Shifted(Tensor):
    """A bias, plus that of the LoRA's B."""

    base: Tensor
    shift: Tensor
    scale: float

    def read(self, index: Index) -> np.ndarray:
        return (_whole(self.base) + self.scale * _whole(self.shift))[index]


def merged(
    base: Mapping[str, Tensor], adapter: Adapter, config: DecoderConfig
) -> dict[str, Tensor]:
    """The checkpoint's tensors, with the adapter's changes. None is read here."""
    return _Merger(dict(base), adapter, config).tensors()


class _Merger:
    def __init__(self, stored: dict[str, Tensor], adapter: Adapter, config: DecoderConfig) -> None:
        self.stored, self.adapter, self.fields = stored, adapter, adapter.fields
        spots = spots_of(replace(config, tied=False))
        self.embedding = spots["embedding"][0].keys[0]
        self.heads = [spot.keys[0] for spot in spots["unembedding"]]
        self.head = next((key for key in self.heads if key in stored), self.heads[0])
        self.tied = config.tied
        #: A token is the embedding's input and the head's output. GPT-2 stores all matrices so.
        self.inputs_first = {
            key for ways in spots.values() for way in ways if not way.transposed for key in way.keys
        } - {*self.heads}

    def tensors(self) -> dict[str, Tensor]:
        """Tied tables share what is loaded into either. A saved copy and a LoRA are their own."""
        shared: dict[str, Tensor] = {}
        copies: dict[str, Tensor] = {}
        loras: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for tensor in tensors_in([self.adapter.weights]).values():
            name = tensor.name.removeprefix(_PREFIX)
            # The names in a vision tower differ between releases of transformers.
            if _COPY in name or NOT_FOR_TEXT.search(key_of(name)):
                continue
            match = _NAME.fullmatch(name.replace(_ORIGINAL, ".base_layer."))
            if match is None or ".lora_" in match[1] or ".token_adapter" in name:
                raise self._refusal(f"has the tensor {name}, which is not implemented")
            module, part = match.groups()
            if part.startswith("lora_"):
                loras[module][part] = tensor
            else:
                is_copy = self._is_saved(module) and not part.startswith("base_layer.")
                key = self._key(module, part.removeprefix("base_layer."))
                (copies if is_copy else shared)[key] = tensor
        self._replace(shared, copies)
        for module, parts in loras.items():
            self._add(module, parts)
        return self.stored

    def _replace(self, shared: dict[str, Tensor], copies: dict[str, Tensor]) -> None:
        if self.tied and self.embedding in self.stored:
            table = shared.get(self.head) or shared.get(self.embedding)
            if self.fields.get("ensure_weight_tying") and self.embedding in copies:
                table = copies[self.embedding]
            tables = dict.fromkeys(
                (self.embedding, self.head), table or self.stored[self.embedding]
            )
            self.stored |= tables
            shared = shared | tables
        if unknown := sorted((shared | copies).keys() - self.stored.keys()):
            raise self._mismatch(f"the base has no {listed(unknown, 4)}")
        self.stored |= shared | copies

    def _add(self, module: str, parts: dict[str, Tensor]) -> None:
        key, fields = self._key(module, "weight"), self.fields
        down = parts.pop("lora_A.weight", None) or parts.pop("lora_embedding_A", None)
        up = parts.pop("lora_B.weight", None) or parts.pop("lora_embedding_B", None)
        magnitude = parts.pop("lora_magnitude_vector", None) if fields.get("use_dora") else None
        shift = parts.pop("lora_B.bias", None) if fields.get("lora_bias") else None
        if parts:
            raise self._refusal(f"has {module}.{next(iter(parts))}, which is not implemented")
        if down is None or up is None or (fields.get("use_dora") and magnitude is None):
            raise JaxfidError(f"{self.adapter.weights} lacks part of {module}. Save it again.")
        if (base := self.stored.get(key)) is None:
            raise self._mismatch(f"the base has no {key}")
        rank = _chosen(fields.get("rank_pattern"), module, fields.get("r", 8))
        alpha = _chosen(fields.get("alpha_pattern"), module, fields.get("lora_alpha", 8))
        inputs_first = key in self.inputs_first
        shape = base.shape[::-1] if inputs_first else base.shape
        if len(shape) != 2 or (up.shape, down.shape) != ((shape[0], rank), (rank, shape[1])):
            raise self._mismatch(
                f"{module} has the shape {base.shape}, and its LoRA of rank {rank} has "
                f"{up.shape} and {down.shape}"
            )
        scale = alpha / (math.sqrt(rank) if fields.get("use_rslora") else rank)
        header = (base.path, base.name, base.shape, base.dtype)
        self.stored[key] = _Merged(*header, base, down, up, scale, inputs_first, magnitude)
        if shift is not None:
            if (bias := self.stored.get(key := self._key(module, "bias"))) is None:
                raise self._refusal(f"adds a bias to {module}, which has none")
            header = (bias.path, bias.name, bias.shape, bias.dtype)
            self.stored[key] = _Shifted(*header, bias, shift, scale)

    def _key(self, module: str, part: str) -> str:
        key = key_of(f"{module}.{part}")
        return self.head if key in self.heads else key

    def _is_saved(self, module: str) -> bool:
        """Whether PEFT trained a copy of it, as `modules_to_save` asks."""
        return module.endswith(tuple(self.fields.get("modules_to_save") or ()))

    def _refusal(self, problem: str) -> JaxfidError:
        return JaxfidError(f"The adapter {self.adapter.id} {problem}. {USE_TRANSFORMERS}")

    def _mismatch(self, problem: str) -> JaxfidError:
        return JaxfidError(
            f"The adapter {self.adapter.id} does not fit its base model: {problem}. Give the "
            f"model that it was trained on, as {{id:BASE,adapter:{self.adapter.id}}}."
        )


def check_options(adapter: Adapter) -> None:
    fields = adapter.fields
    allowed = {"peft_type": ("LORA",), "task_type": ("CAUSAL_LM",)}
    for name, value in fields.items():
        if name == "init_lora_weights":
            is_fine = value in _PLAIN_STARTS or value is None
        elif name in allowed:
            is_fine = value is None or value in allowed[name]
        else:
            is_fine = not value or name in _IMPLEMENTED | _INERT or name.startswith("unsloth_")
        if not is_fine:
            raise JaxfidError(
                f"The adapter {adapter.id} has {name}={value!r:.60}, which jaxfid does not merge. "
                f"{USE_TRANSFORMERS}"
            )


def _chosen(patterns: Mapping[str, float] | None, module: str, usual: float) -> float:
    """The value of the first pattern that matches the end of the module's name, from a dot on."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
            return value
    return usual


def _whole(tensor: Tensor) -> np.ndarray:
    return tensor.read(tuple(slice(0, size) for size in tensor.shape)).astype(np.float32)
