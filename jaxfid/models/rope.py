"""Rotary positions: how fast each pair of a head's numbers turns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfid.core.errors import JaxfidError, listed

_TRAINED = "original_max_position_embeddings"
_STRETCHED = {"factor", "attention_factor", _TRAINED}
#: The fields that each kind of scaling has.
_KINDS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _TRAINED},
    "proportional": {"factor"},
    "yarn": {*_STRETCHED, "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"},
    "longrope": {*_STRETCHED, "short_factor", "long_factor"},
}
_QUERY_GROWTH = "llama_4_scaling_beta"


class Rotation(NamedTuple):
    """It turns a head's first `2 * half` numbers. `query_scale` multiplies whole queries."""

    cos: Float[Array, "tokens half"]
    sin: Float[Array, "tokens half"]
    query_scale: Float[Array, " tokens"] | None = None


@dataclass(frozen=True)
class Rope:
    theta: float
    kind: str = "default"
    partial_rotary_factor: float = 1.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 0
    #: Multiplies the rotated parts of queries and keys.
    attention_factor: float = 1.0
    #: YaRN keeps waves that turn `beta_fast` times in training, and slows those below `beta_slow`.
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    #: LongRoPE slows each wave by its own factor.
    short_factor: tuple[float, ...] = ()
    #: Queries grow by this times the logarithm of how many trained lengths lie before them.
    query_growth: float = 0.0

    @property
    def longest(self) -> int | None:
        """In a longer sequence, LongRoPE turns all tokens otherwise, so no prefix can be shared."""
        return self.original_max_position_embeddings if self.kind == "longrope" else None

    def frequencies(self, head_size: int) -> Float[np.ndarray, " half"]:
        turned = int(head_size * self.partial_rotary_factor)
        if self.kind == "proportional":
            # The whole head's waves, of which the slowest stand still.
            moving = np.arange(head_size // 2) < turned // 2
            return self._waves(head_size) * moving / np.float32(self.factor)
        plain = self._waves(turned)
        if self.kind == "longrope":
            return plain / np.array(self.short_factor, np.float32)
        if self.kind not in ("llama3", "yarn"):
            return plain / np.float32(self.factor)
        # Both slow the long waves, keep the short ones, and blend between them.
        kept = self._kept_by_yarn(turned) if self.kind == "yarn" else self._kept_by_llama(plain)
        return ((1 - kept) * plain / self.factor + kept * plain).astype(np.float32)

    def rotation(self, positions: Int[Array, " tokens"], head_size: int) -> Rotation:
        angles = positions[:, None].astype(jnp.float32) * self.frequencies(head_size)
        cos, sin = jnp.cos(angles) * self.attention_factor, jnp.sin(angles) * self.attention_factor
        if not self.query_growth:
            return Rotation(cos, sin)
        lengths = jnp.maximum(positions, 0) // self.original_max_position_embeddings
        return Rotation(cos, sin, 1 + self.query_growth * jnp.log1p(lengths.astype(jnp.float32)))

    def _kept_by_llama(self, waves: Float[np.ndarray, " half"]) -> Float[np.ndarray, " half"]:
        turns = self.original_max_position_embeddings * waves / (2 * math.pi)
        span = self.high_freq_factor - self.low_freq_factor
        return np.clip((turns - self.low_freq_factor) / span, 0, 1)

    def _kept_by_yarn(self, size: int) -> Float[np.ndarray, " half"]:
        def pair_that_turns(times: float) -> float:
            radians = self.original_max_position_embeddings / (2 * math.pi * times)
            return size / 2 * math.log(radians, self.theta)

        first, last = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        return 1 - np.clip((np.arange(size // 2) - first) / (last - first or 1e-3), 0, 1)

    def _waves(self, size: int) -> Float[np.ndarray, " half"]:
        return 1 / np.float32(self.theta) ** (np.arange(0, size, 2, dtype=np.float32) / size)


def rope_of(fields: Mapping[str, Any], layer_type: str = "full_attention") -> Rope:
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
    rest = {name: one for name, one in parameters.items() if name not in unread and one is not None}
    theta, kind = rest.pop("rope_theta"), rest.pop("rope_type", "default")
    if kind not in _KINDS:
        raise JaxfidError(f"the RoPE scaling {kind!r} is not implemented.")
    known = _KINDS[kind] | {"partial_rotary_factor"}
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


def rotated(
    x: Float[Array, "tokens heads head_size"], rotation: Rotation
) -> Float[Array, "tokens heads head_size"]:
    cos, sin, half = rotation.cos[:, None], rotation.sin[:, None], rotation.cos.shape[1]
    first, second, still = jnp.split(x, [half, 2 * half], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, still], axis=-1)
