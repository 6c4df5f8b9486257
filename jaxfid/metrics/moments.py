"""The statistics of one number a row in every resample, for a batch of pairs.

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


def _centred(x: Float[Array, " rows"], valid: Bool[Array, " rows"]) -> Float[Array, " rows"]:
    """Zero on rows that are left out, and exactly zero throughout for a constant."""
    x = jnp.where(valid, x - x[jnp.argmax(valid)], 0)
    return jnp.where(valid, x - x.sum() / valid.sum(), 0)


def _moments(x: Float[Array, " rows"], y: Float[Array, " rows"]) -> Sequence[Float[Array, " rows"]]:
    return x, y, x * x, y * y, x * y


def _spread(squares: Array, sums: Array, n: Array) -> Array:
    """The sum of squared deviations; NaN where only rounding is left of it."""
    spread = squares - sums**2 / n
    return jnp.where(spread > 1e-12 * squares, spread, jnp.nan)


def _pearson(n: Array, x: Array, y: Array, xx: Array, yy: Array, xy: Array) -> Array:
    return (xy - x * y / n) / jnp.sqrt(_spread(xx, x, n) * _spread(yy, y, n))
