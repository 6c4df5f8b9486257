"""Rotary positions: how fast each pair of a head's numbers turns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfid.errors import JaxfidError, listed

#: The fields that each kind of scaling has.
_KINDS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
    "proportional": {"factor"},
}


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

    def frequencies(self, head_size: int) -> Float[np.ndarray, " half"]:
        turned = int(head_size * self.partial_rotary_factor)
        if self.kind == "proportional":
            # The whole head's waves, of which the slowest stand still.
            moving = np.arange(head_size // 2) < turned // 2
            return self._waves(head_size) * moving / np.float32(self.factor)
        plain = self._waves(turned)
        if self.kind != "llama3":
            return plain / np.float32(self.factor)
        # Llama 3 slows the long waves, keeps the short ones, and blends between them.
        turns = self.original_max_position_embeddings * plain / (2 * math.pi)
        span = self.high_freq_factor - self.low_freq_factor
        kept = np.clip((turns - self.low_freq_factor) / span, 0, 1)
        return ((1 - kept) * plain / self.factor + kept * plain).astype(np.float32)

    def rotation(self, positions: Int[Array, " tokens"], head_size: int) -> Rotation:
        angles = positions[:, None].astype(jnp.float32) * self.frequencies(head_size)
        return Rotation(jnp.cos(angles), jnp.sin(angles))

    def _waves(self, size: int) -> Float[np.ndarray, " half"]:
        return 1 / np.float32(self.theta) ** (np.arange(0, size, 2, dtype=np.float32) / size)


def rope_of(fields: Mapping[str, Any], layer_type: str = "full_attention") -> Rope:
    """From the fields of a config, which may give each type of layer its own."""
    parameters = fields["rope_parameters"].get(layer_type, fields["rope_parameters"])
    rest = {name: value for name, value in parameters.items() if name != "type"}
    theta, kind = rest.pop("rope_theta"), rest.pop("rope_type", "default")
    if kind not in _KINDS:
        raise JaxfidError(f"the RoPE scaling {kind!r} is not implemented.")
    if extra := sorted(rest.keys() - _KINDS[kind] - {"partial_rotary_factor"}):
        raise JaxfidError(f"the RoPE field {listed(extra)} is not implemented.")
    return Rope(float(theta), kind, **rest)


def rotated(
    x: Float[Array, "tokens heads head_size"], rotation: Rotation
) -> Float[Array, "tokens heads head_size"]:
    cos, sin, half = rotation.cos[:, None], rotation.sin[:, None], rotation.cos.shape[1]
    first, second, still = jnp.split(x, [half, 2 * half], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, still], axis=-1)
