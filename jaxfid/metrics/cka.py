"""Linear CKA from width x width products, so that memory does not grow with the rows squared."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_BLOCK = 2048


@jax.jit
def _product(x: Float[Array, "rows p"], y: Float[Array, "rows q"]) -> Float[Array, "p q"]:
    return jnp.matmul(x.T, y, precision="highest")


def _scatter(x: Float[np.ndarray, "rows p"], y: Float[np.ndarray, "rows q"]) -> np.ndarray:
    """Centred and summed in float64; only each block's product is float32."""
    means = [one.mean(0, dtype=np.float64) for one in (x, y)]
    total = np.zeros((x.shape[1], y.shape[1]))
    for start in range(0, len(x), _BLOCK):
        blocks = (
            one[start : start + _BLOCK] - mean for one, mean in zip((x, y), means, strict=True)
        )
        total += np.asarray(_product(*(block.astype(np.float32) for block in blocks)))
    return total


def _squared_scatters(x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    shared = np.isfinite(x).all(1) & np.isfinite(y).all(1)
    if shared.sum() < 3:
        return [np.full((x.shape[1], y.shape[1]), np.nan)] * 3
    x, y = (x, y) if shared.all() else (x[shared], y[shared])
    return [np.square(_scatter(*pair)) for pair in ((x, y), (x, x), (y, y))]


def linear_cka(x: Float[np.ndarray, "rows p"], y: Float[np.ndarray, "rows q"]) -> float:
    """Over the rows that both have. It equals the RV coefficient."""
    xy, xx, yy = (part.sum() for part in _squared_scatters(x, y))
    with np.errstate(invalid="ignore"):
        return float(xy / np.sqrt(xx * yy))


def growing_rv(
    x: Float[np.ndarray, "rows size"], y: Float[np.ndarray, "rows size"]
) -> Float[np.ndarray, " size"]:
    """RV of the first 1, 2, ... columns of each."""
    xy, xx, yy = (part.cumsum(0).cumsum(1).diagonal() for part in _squared_scatters(x, y))
    with np.errstate(invalid="ignore"):
        return xy / np.sqrt(xx * yy)
