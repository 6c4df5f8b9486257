"""Linear CKA from width x width products, so that memory does not grow with the rows squared."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfid.stats.agreement import FEWEST_ROWS, present

_BLOCK = 2048


class Cka(NamedTuple):
    """`chance` is its mean over all orders of one side's rows. On few rows, that is high."""

    value: float = np.nan
    chance: float = np.nan

    @property
    def beyond_chance(self) -> float:
        """0 on average for unrelated sides, and 1 for a copy."""
        return (self.value - self.chance) / (1 - self.chance) if self.chance < 1 - 1e-6 else np.nan


def linear_cka(x: Float[np.ndarray, "rows p"], y: Float[np.ndarray, "rows q"]) -> Cka:
    """Over the rows that both have. It equals the RV coefficient."""
    shared = np.flatnonzero(present(x) & present(y))
    if len(shared) < FEWEST_ROWS:
        return Cka()
    parts = _scatters(x, y, shared)
    xy, xx, yy = (np.einsum("ij,ij->", part, part, dtype=float) for part in parts)
    shuffled = parts[1].trace(dtype=float) * parts[2].trace(dtype=float) / (len(shared) - 1)
    with np.errstate(invalid="ignore"):
        return Cka(*(np.array([xy, shuffled]) / np.sqrt(xx * yy)).tolist())


def growing_rv(
    x: Float[np.ndarray, "rows p"], y: Float[np.ndarray, "rows q"], sizes: Int[np.ndarray, " sizes"]
) -> Float[np.ndarray, " sizes"]:
    """RV of the first so many columns of each."""
    shared = np.flatnonzero(present(x) & present(y))
    if len(shared) < FEWEST_ROWS:
        return np.full(len(sizes), np.nan)
    xy, xx, yy = (
        np.array([np.einsum("ij,ij->", part[:k, :k], part[:k, :k], dtype=float) for k in sizes])
        for part in _scatters(x, y, shared)
    )
    with np.errstate(invalid="ignore"):
        return xy / np.sqrt(xx * yy)


def _scatters(
    x: Float[np.ndarray, "rows p"], y: Float[np.ndarray, "rows q"], rows: Int[np.ndarray, " shared"]
) -> list[np.ndarray]:
    """X'Y, X'X and Y'Y. Centred and summed in float64; only each block's product is float32."""
    blocks = [rows[start : start + _BLOCK] for start in range(0, len(rows), _BLOCK)]
    sides = [(side, _mean(side, blocks)) for side in (x, y)]
    totals: list[np.ndarray] = []
    for at in blocks:
        centred = ((side[at] - mean).astype(np.float32) for side, mean in sides)
        parts = _products(*centred)
        totals = [np.add(*two, dtype=float) for two in zip(totals, parts, strict=False)] or parts
    return totals


def _mean(x: Float[np.ndarray, "rows p"], blocks: list[np.ndarray]) -> Float[np.ndarray, " p"]:
    """Taken about one row, so that a constant centres to exactly zero."""
    origin = x[blocks[0][0]].astype(float)
    return origin + sum((x[at] - origin).sum(0) for at in blocks) / sum(map(len, blocks))


def _products(x: Float[np.ndarray, "rows p"], y: Float[np.ndarray, "rows q"]) -> list[np.ndarray]:
    """The one statistic that is large enough to gain from an accelerator."""
    import jax

    with jax.default_matmul_precision("highest"):
        return jax.device_get(jax.jit(_each_pairing)(x, y))


def _each_pairing(x: Any, y: Any) -> list[Any]:
    return [x.T @ y, x.T @ x, y.T @ y]
