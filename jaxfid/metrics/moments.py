"""The statistics in every resample, for a batch of pairs.

Each is a function of a few sums. Those are taken once for each prompt, and one matrix product
with the weights then gives them for every resample.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxfid.metrics.bootstrap import Weights

FEWEST_ROWS = 3


@jax.jit
@partial(jax.vmap, in_axes=(None, None, 0, 0, 0))
def scalar_draws(
    cluster: Int[Array, " rows"],
    weights: Weights,
    x: Float[Array, " rows"],
    y: Float[Array, " rows"],
    ranks: Float[Array, "3 rows"] | None,
) -> dict[str, Float[Array, " draws"]]:
    """`nrmse` has y as the target, and `nrmse_back` has x."""
    valid = jnp.isfinite(x) & jnp.isfinite(y)
    errors = jnp.where(valid, x - y, 0) ** 2
    terms = [1.0 * valid, errors, *_moments(_centred(x, valid), _centred(y, valid))]
    if ranks is not None:
        terms += [*_moments(ranks[0], ranks[1]), ranks[2]]
    sums = jnp.stack([jax.ops.segment_sum(term, cluster, weights.shape[1]) for term in terms])
    n, errors, x, y, xx, yy, xy, *ranked = sums @ weights.T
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
@partial(jax.vmap, in_axes=(None, None, 0, 0))
def vector_draws(
    cluster: Int[Array, " rows"],
    weights: Weights,
    x: Float[Array, "rows labels"],
    y: Float[Array, "rows labels"],
) -> dict[str, Float[Array, " draws"]]:
    """RV, and the correlation pooled over columns, which has the sign that RV lacks."""
    size, both = x.shape[1], jnp.concatenate([x, y], axis=1)
    valid = jnp.isfinite(both).all(1, keepdims=True)
    both = jnp.concatenate([1.0 * valid, _centred(both, valid)], axis=1)
    products = jax.ops.segment_sum(both[:, :, None] * both[:, None], cluster, weights.shape[1])
    sums = jnp.einsum("cij,dc->ijd", products, weights)
    n = jnp.where(sums[0, 0] >= FEWEST_ROWS, sums[0, 0], jnp.nan)
    squares = sums[1:, 1:]
    scatter = squares - sums[1:, :1] * sums[:1, 1:] / n
    xx, yy, xy = scatter[:size, :size], scatter[size:, size:], scatter[:size, size:]
    spreads = _unless_rounding(jnp.trace(xx), jnp.trace(squares[:size, :size]))
    spreads *= _unless_rounding(jnp.trace(yy), jnp.trace(squares[size:, size:]))
    rv = (xy**2).sum((0, 1)) / jnp.sqrt((xx**2).sum((0, 1)) * (yy**2).sum((0, 1)))
    return {
        "rv": jnp.where(spreads > 0, jnp.minimum(rv, 1), jnp.nan),
        "r": jnp.clip(jnp.trace(xy) / jnp.sqrt(spreads), -1, 1),
    }


def _centred(x: Float[Array, "rows *labels"], valid: Bool[Array, "rows *one"]) -> Array:
    """Zero on rows that are left out, and exactly zero throughout for a constant."""
    x = jnp.where(valid, x - x[jnp.argmax(valid.ravel())], 0)
    return jnp.where(valid, x - x.sum(0) / valid.sum(), 0)


def _moments(x: Float[Array, " rows"], y: Float[Array, " rows"]) -> Sequence[Float[Array, " rows"]]:
    return x, y, x * x, y * y, x * y


def _unless_rounding(spread: Array, squares: Array) -> Array:
    return jnp.where(spread > 1e-12 * squares, spread, jnp.nan)


def _spread(squares: Array, sums: Array, n: Array) -> Array:
    """The sum of squared deviations; NaN where only rounding is left of it."""
    return _unless_rounding(squares - sums**2 / n, squares)


def _pearson(n: Array, x: Array, y: Array, xx: Array, yy: Array, xy: Array) -> Array:
    return (xy - x * y / n) / jnp.sqrt(_spread(xx, x, n) * _spread(yy, y, n))
