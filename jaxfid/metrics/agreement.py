"""Pearson, Spearman, NRMSE and RV for many pairs at once.

Each statistic is a function of a few sums. Those are taken once for each prompt, and one
matrix product with the weights then gives them for every resample.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxfid.metrics.bootstrap import Agreement, Weights, in_float64

#: One model's values, NaN where missing. Vectors are compared by RV.
Series = Float[np.ndarray, "rows *labels"]

FEWEST_ROWS = 3
_BATCH = 8


def agree(
    pairs: Sequence[tuple[Series, Series]],
    cluster: Int[np.ndarray, " rows"],
    weights: Weights,
    spearman: bool = False,
) -> Agreement:
    """Compare each (surrogate, target) on the rows that both have."""
    series = {id(one): one for pair in pairs for one in pair}
    present = {key: _present(one) for key, one in series.items()}
    shared = [present[id(x)] & present[id(y)] for x, y in pairs]
    n = np.array([rows.sum() for rows in shared], int)
    prompts = np.array([np.count_nonzero(np.bincount(cluster[rows])) for rows in shared], int)
    vectors = any(one.ndim > 1 for one in series.values())
    names = ["rv", "r"] if vectors else ["r2", "r", *["spearman"] * spearman, "nrmse"]
    draws = {name: np.full((len(pairs), len(weights)), np.nan) for name in names}

    # A pair and its mirror image share all their sums.
    uses: dict[tuple[int, int], list[tuple[int, bool]]] = {}
    for index in np.flatnonzero(n >= FEWEST_ROWS):
        x, y = map(id, pairs[index])
        mirrored = (y, x) in uses
        uses.setdefault((y, x) if mirrored else (x, y), []).append((index, mirrored))
    if not uses:
        return Agreement(n, prompts, draws)

    rows = np.flatnonzero(np.any(shared, axis=0))
    size = max(1024, 1 << (len(rows) - 1).bit_length())
    values = {key: _padded(series[key][rows].astype(float), size, np.nan) for key in series}
    ranks = {
        key: _dense_ranks(one) if spearman and not vectors else None for key, one in values.items()
    }
    kernel: Callable[..., dict[str, Array]] = _vector_draws if vectors else _scalar_draws
    keys, clusters = list(uses), _padded(cluster[rows], size, 0)
    for start in range(0, len(keys), _BATCH):
        batch = keys[start : start + _BATCH]
        sides = zip(*(batch + batch[:1] * (_BATCH - len(batch))), strict=True)
        arguments = [
            jax.tree.map(
                lambda *parts: np.stack(parts), *((values[key], ranks[key]) for key in side)
            )
            for side in sides
        ]
        with in_float64():
            found = jax.device_get(kernel(*arguments, clusters, weights))
        for row, key in enumerate(batch):
            for index, mirrored in uses[key]:
                for name in names:
                    draws[name][index] = found[name + "_back" * (mirrored and name == "nrmse")][row]
    return Agreement(n, prompts, draws)


def _present(series: Series) -> Bool[np.ndarray, " rows"]:
    return np.isfinite(series).all(tuple(range(1, series.ndim)))


def _padded(array: np.ndarray, size: int, fill: float) -> np.ndarray:
    filler = np.full((size - len(array), *array.shape[1:]), fill, array.dtype)
    return np.concatenate([array, filler])


def _dense_ranks(values: Float[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    return np.unique(values, return_inverse=True)[1].astype(np.int32)


def _centred(x: Float[Array, "rows *labels"], valid: Bool[Array, "rows *one"]) -> Array:
    """Zero on rows that are left out, and exactly zero throughout for a constant."""
    x = jnp.where(valid, x - x[jnp.argmax(valid.ravel())], 0)
    return jnp.where(valid, x - x.sum(0) / valid.sum(), 0)


def _resampled(
    terms: Float[Array, "rows terms"], cluster: Int[Array, " rows"], weights: Weights
) -> Float[Array, "terms draws"]:
    return (weights @ jax.ops.segment_sum(terms, cluster, weights.shape[1])).T


def _spread(squares: Array, sums: Array, n: Array) -> Array:
    """The sum of squared deviations; NaN where only rounding is left of it."""
    spread = squares - sums**2 / n
    return jnp.where(spread > 1e-12 * squares, spread, jnp.nan)


def _pearson(n: Array, x: Array, y: Array, xx: Array, yy: Array, xy: Array) -> Array:
    return (xy - x * y / n) / jnp.sqrt(_spread(xx, x, n) * _spread(yy, y, n))


def _sum_below(values: Float[Array, " rows"], ranks: Int[Array, " rows"]) -> Float[Array, " rows"]:
    """For each row, the sum of `values` over the rows of lower rank, with ties counting half."""
    tied = jax.ops.segment_sum(values, ranks, len(ranks))
    return (jnp.cumsum(tied) - tied / 2)[ranks]


def _rank_terms(
    ranks_x: Int[Array, " rows"], ranks_y: Int[Array, " rows"], valid: Bool[Array, " rows"]
) -> list[Float[Array, " rows"]]:
    """The moments of the ranks, and each row's first-order effect on the other rows' ranks.

    The last term stands in for ranking every resample anew.
    """
    x, y = (_centred(_sum_below(1.0 * valid, ranks), valid) for ranks in (ranks_x, ranks_y))
    xx, yy, xy = x @ x, y @ y, x @ y
    shifted = _sum_below(y - x * xy / xx, ranks_x) + _sum_below(x - y * xy / yy, ranks_y)
    return [x, y, x * x, y * y, x * y, jnp.where(valid, -shifted, 0) / jnp.sqrt(xx * yy)]


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, None, None))
def _scalar_draws(
    surrogate: tuple[Array, Array | None],
    target: tuple[Array, Array | None],
    cluster: Int[Array, " rows"],
    weights: Weights,
) -> dict[str, Float[Array, " draws"]]:
    (x, ranks_x), (y, ranks_y) = surrogate, target
    valid = jnp.isfinite(x) & jnp.isfinite(y)
    errors = jnp.where(valid, x - y, 0) ** 2
    x, y = _centred(x, valid), _centred(y, valid)
    terms = [1.0 * valid, x, y, x * x, y * y, x * y, errors]
    if ranks_x is not None and ranks_y is not None:
        terms += _rank_terms(ranks_x, ranks_y, valid)
    n, x, y, xx, yy, xy, errors, *ranked = _resampled(jnp.stack(terms, -1), cluster, weights)
    n = jnp.where(n >= FEWEST_ROWS, n, jnp.nan)
    r = jnp.clip(_pearson(n, x, y, xx, yy, xy), -1, 1)
    draws = {
        "r": r,
        "r2": r * r,
        "nrmse": jnp.sqrt(errors / _spread(yy, y, n)),
        "nrmse_back": jnp.sqrt(errors / _spread(xx, x, n)),
    }
    if ranked:
        *moments, reranking = ranked
        draws["spearman"] = jnp.clip(_pearson(n, *moments) + reranking - reranking[0], -1, 1)
    return draws


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, None, None))
def _vector_draws(
    surrogate: tuple[Array, None],
    target: tuple[Array, None],
    cluster: Int[Array, " rows"],
    weights: Weights,
) -> dict[str, Float[Array, " draws"]]:
    """RV, and the correlation pooled over columns, which has the sign that RV lacks."""
    size = surrogate[0].shape[1]
    both = jnp.concatenate([surrogate[0], target[0]], axis=1)
    valid = jnp.isfinite(both).all(1, keepdims=True)
    both = jnp.concatenate([1.0 * valid, _centred(both, valid)], axis=1)
    products = (both[:, :, None] * both[:, None]).reshape(len(both), -1)
    sums = _resampled(products, cluster, weights).reshape(both.shape[1], both.shape[1], -1)
    n = jnp.where(sums[0, 0] >= FEWEST_ROWS, sums[0, 0], jnp.nan)
    scatter = sums[1:, 1:] - sums[1:, :1] * sums[:1, 1:] / n
    xx, yy, xy = scatter[:size, :size], scatter[size:, size:], scatter[:size, size:]
    spreads = jnp.trace(xx) * jnp.trace(yy)
    varies = jnp.minimum(jnp.trace(xx), jnp.trace(yy)) > 1e-12 * jnp.trace(sums[1:, 1:])
    rv = (xy**2).sum((0, 1)) / jnp.sqrt((xx**2).sum((0, 1)) * (yy**2).sum((0, 1)))
    r = jnp.trace(xy) / jnp.sqrt(spreads)
    return {"rv": jnp.where(varies, rv, jnp.nan), "r": jnp.where(varies, r, jnp.nan)}
