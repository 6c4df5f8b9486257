"""What a file in `families/` declares: how a config and its tensors map onto the decoder."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from jaxfid.core.errors import JaxfidError
from jaxfid.models import families
from jaxfid.models.architecture import DecoderConfig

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


def family_of(model_type: object) -> Family:
    for family in all_families().values():
        if model_type in family.model_types:
            return family
    raise JaxfidError(
        f"jaxfid has no engine of its own for the model_type {model_type!r}, only for "
        f"{', '.join(all_families())}."
    )


def activation_of(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise JaxfidError(f"the activation {name!r} is not implemented.")
    return _ACTIVATIONS[name]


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
