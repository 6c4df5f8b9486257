"""Resampling of whole prompts, as a matrix of weights over per-prompt sums."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfid import devices

#: Row 0 gives the estimate, and each further row one resample.
Weights = Float[Array, "draws clusters"]
Draws = Float[np.ndarray, "*figures draws"]


@contextmanager
def in_float64() -> Iterator[None]:
    """Scoped float64, on the CPU since TPUs have none."""
    devices.keep_compilations()
    device = None
    with suppress(RuntimeError):
        device = jax.local_devices(backend="cpu")[0]
    with jax.enable_x64(True), jax.default_device(device):
        yield


def as_weights(counts: Float[np.ndarray, "draws clusters"]) -> Weights:
    """Pads the clusters, so that studies of like size share compiled programs."""
    with in_float64():
        padded = np.pad(counts.astype(np.float64), ((0, 0), (0, -counts.shape[1] % 128)))
        return jax.numpy.asarray(padded)


def resample(clusters: int, resamples: int, seed: int) -> Weights:
    generator = np.random.default_rng(seed)
    counts = np.ones((1 + resamples, clusters), np.int32)
    for row in counts[1:]:
        row[:] = np.bincount(generator.integers(clusters, size=clusters), minlength=clusters)
    return as_weights(counts)


def interval(draws: Draws) -> tuple[Float[np.ndarray, "*figures"], Float[np.ndarray, "*figures"]]:
    """The 95% percentile interval."""
    resampled = draws[..., 1:]
    if not resampled.size:
        return draws[..., 0], draws[..., 0]
    bounds = np.percentile(resampled, [2.5, 97.5], axis=-1).reshape(2, -1)
    flat = resampled.reshape(-1, resampled.shape[-1])
    # Only figures with an undefined resample need the slow path.
    partial = np.isnan(bounds[0]) & np.isfinite(flat).any(-1)
    if partial.any():
        bounds[:, partial] = np.nanpercentile(flat[partial], [2.5, 97.5], axis=-1)
    low, high = bounds.reshape(2, *draws.shape[:-1])
    return low, high


def squared_interval(draws: Draws) -> tuple[np.ndarray, np.ndarray]:
    """The interval of a figure in [0, 1] that is made of squares, such as RV or a mean of r².

    Noise raises such a figure above the truth, and its resamples as much again, so the plain
    percentiles lie too high by twice the bias that the resamples show.
    """
    value, (low, high) = draws[..., 0], interval(draws)
    shift = 2 * (mean_over(np.moveaxis(draws[..., 1:], -1, 0)) - value)
    return np.minimum(low - shift, value).clip(0, 1), np.maximum(high - shift, value).clip(0, 1)


def weighted_mean(
    values: Float[np.ndarray, " rows"], cluster: Int[np.ndarray, " rows"], weights: Weights
) -> Draws:
    """The mean of the values that are present, in each draw."""
    present = np.isfinite(values)
    sums = [
        np.bincount(cluster[present], terms, minlength=weights.shape[1])
        for terms in (values[present], None)
    ]
    total, count = np.asarray(sums) @ np.asarray(weights).T
    return np.divide(total, count, out=np.full_like(total, np.nan), where=count > 0)


def mean_over(draws: Draws) -> Draws:
    """The mean of the first axis's defined figures, draw by draw."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean(draws, axis=0)


@dataclass(frozen=True)
class Agreement:
    """Each statistic's draws for a list of (surrogate, target) pairs. NaN where undefined."""

    n: Int[np.ndarray, " pairs"]
    prompts: Int[np.ndarray, " pairs"]
    draws: dict[str, Draws]

    @property
    def headline(self) -> str:
        return "rv" if "rv" in self.draws else "r2"

    def value(self, statistic: str) -> Float[np.ndarray, " pairs"]:
        return self.draws[statistic][:, 0]

    def interval(self, statistic: str) -> tuple[np.ndarray, np.ndarray]:
        draws = self.draws["r" if statistic == "r2" else statistic]
        low, high = squared_interval(draws) if statistic == "rv" else interval(draws)
        if statistic == "r2":
            squares = np.square([low, high])
            low, high = np.where(low * high < 0, 0, squares.min(0)), squares.max(0)
        # One prompt resamples only to itself, which would look like certainty.
        return np.where(self.prompts > 1, low, np.nan), np.where(self.prompts > 1, high, np.nan)
