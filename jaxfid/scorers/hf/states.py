"""Signals from the states at the readout position, as `engine/contrast.py` defines them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxfid.engine.contrast import LEAST_CHANGE, RANDOM_DIRECTIONS
from jaxfid.signals import layers, residual

Vector = Float[np.ndarray, " _width"]


@dataclass(frozen=True)
class FinalNorm:
    """RMSNorm or LayerNorm, in the parts that attribution needs: linear(x) / scale(x) + bias."""

    gain: Vector
    bias: Vector
    epsilon: float
    centres: bool

    def linear(self, x: Float[np.ndarray, "*rows width"]) -> Float[np.ndarray, "*rows width"]:
        return self._centred(x) * self.gain

    def scale(self, x: Float[np.ndarray, "*rows width"]) -> Float[np.ndarray, "*rows 1"]:
        return np.sqrt(np.square(self._centred(x)).mean(-1, keepdims=True) + self.epsilon)

    def __call__(self, x: Float[np.ndarray, "*rows width"]) -> Float[np.ndarray, "*rows width"]:
        return self.linear(x) / self.scale(x) + self.bias

    def _centred(self, x: Float[np.ndarray, "*rows width"]) -> Float[np.ndarray, "*rows width"]:
        return x - x.mean(-1, keepdims=True) if self.centres else x


class States(NamedTuple):
    """The final norm's output at each depth, or at the last alone; and its input at the last."""

    normalised: Float[np.ndarray, "_depths _width"]
    stream: Vector | None


def final_signals(
    own: States, original: States, v: Vector, norm: FinalNorm | None
) -> dict[str, np.ndarray]:
    change = original.normalised[-1] - own.normalised[-1]
    v_norm, size = np.linalg.norm(v), np.linalg.norm(change)
    moved = size > LEAST_CHANGE * np.linalg.norm(original.normalised[-1]) and v_norm > 0
    values = {
        residual.PROJECTION.name: own.normalised[-1] @ v,
        residual.DIRECTION_NORM.name: v_norm,
        residual.DELTA_NORM.name: size,
        residual.ALIGNMENT.name: change @ v / (size * v_norm) if moved else np.nan,
    }
    if norm and own.stream is not None and original.stream is not None:
        before, after = original.stream, own.stream
        (scale,), (new_scale,) = norm.scale(before), norm.scale(after)
        values[residual.DIRECT.name] = norm.linear(before - after) @ v / scale
        values[residual.INDIRECT.name] = norm.linear(after) @ v * (1 / scale - 1 / new_scale)
    return {name: np.asarray(value, np.float32) for name, value in values.items()}


def layer_signals(own: States, original: States, v: Vector, seed: int) -> dict[str, np.ndarray]:
    directions = np.random.default_rng(seed).normal(size=(RANDOM_DIRECTIONS, len(v)))
    directions *= np.linalg.norm(v) / np.linalg.norm(directions, axis=1, keepdims=True)
    values = {
        layers.LENS.name: own.normalised @ v,
        layers.RANDOM_LENS.name: directions @ own.normalised.T,
        layers.LAYER_DELTA_NORM.name: np.linalg.norm(original.normalised - own.normalised, axis=1),
    }
    return {name: value.astype(np.float32) for name, value in values.items()}


def lens_divergence(lenses: Float[np.ndarray, "depths vocabulary"]) -> Float[np.ndarray, " depths"]:
    """KL(final || lens), from each depth's log-probabilities."""
    possible = lenses[:, lenses[-1] > -np.inf]
    return (np.exp(possible[-1]) * (possible[-1] - possible)).sum(1)
