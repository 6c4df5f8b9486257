"""RV in every resample, in memory that grows with the labels and never with their square.

RV is made of three sums over all pairs of rows. With few labels they are quickest from the
products of labels, and with many from the products of rows.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfid.stats.moments import FEWEST_ROWS, centred

if TYPE_CHECKING:
    from scipy.sparse import csr_array

#: No array of products holds many more numbers than this.
_BLOCK = 1 << 22
#: About what a product costs by itself, against one within a matrix product.
_SLOWER = 50

Counts = Float[np.ndarray, "draws prompts"]
EachDraw = Float[np.ndarray, " draws"]


class _Side(NamedTuple):
    """One model's centred values, and their sums in each prompt and in each draw."""

    rows: Float[np.ndarray, "rows labels"]
    prompts: Float[np.ndarray, "prompts labels"]
    draws: Float[np.ndarray, "draws labels"]


class _Products(NamedTuple):
    """Of S = X'Y, before a draw is centred."""

    #: The sum of the squares of S.
    squares: EachDraw
    #: What each prompt alone would give for that.
    own: Float[np.ndarray, " prompts"]
    #: S between the draw's sums of X and of Y.
    along_sums: EachDraw


def rv_draws(
    cluster: Int[np.ndarray, " rows"],
    weights: Float[np.ndarray, "draws clusters"],
    x: Float[np.ndarray, "rows labels"],
    y: Float[np.ndarray, "rows labels"],
) -> dict[str, EachDraw]:
    """Of complete rows. `r` is pooled over the labels, and has the sign that RV lacks.

    A prompt's products with itself agree in any two models, which raises RV by about labels /
    prompts. `rv_unbiased` correlates only the products of rows from different prompts.
    """
    from scipy import sparse  # Slow to import, and two labels never need it.

    used, prompt, sizes = np.unique(cluster, return_inverse=True, return_counts=True)
    counts, labels = weights.take(used, axis=1), x.shape[1]
    members = sparse.csr_array((np.ones(len(x)), (prompt, np.arange(len(x)))))
    a, b = (_side(values, members, counts) for values in (x, y))
    pairings = [(a, b), (a, a), (b, b)]
    cost_by_labels = labels**2 * (_SLOWER * len(x) + len(counts) * len(used))
    cost_by_rows = len(x) * (len(x) + len(counts)) * (labels + _SLOWER)
    cost_by_rows += len(counts) * len(used) ** 2
    route = _by_labels if cost_by_labels <= cost_by_rows else _by_rows
    squares, own, along = map(
        np.array, zip(*(route(*two, members, counts) for two in pairings), strict=True)
    )
    inner = np.array([members @ _dots(u.rows, v.rows) for u, v in pairings])
    linear = np.vstack([sizes, inner]) @ counts.T
    n, inner = np.where(linear[0] >= FEWEST_ROWS, linear[0], np.nan), linear[1:]
    lengths = np.array([_dots(side.draws, side.draws) for side in (a, b)])
    both_lengths = lengths[[0, 0, 1]] * lengths[[1, 0, 1]]
    spreads = inner - np.array([_dots(u.draws, v.draws) for u, v in pairings]) / n
    r = _correlation(spreads, inner)
    rv = _correlation(squares - 2 * along / n + both_lengths / n**2, squares)

    own_lengths = [_dots(side.prompts, side.prompts) for side in (a, b)]
    same_prompt = np.vstack([sizes**2, *own_lengths, own]) @ np.square(counts).T
    row_pairs, totals = n**2 - same_prompt[0], lengths - same_prompt[1:3]
    means = totals[[0, 0, 1]] * totals[[1, 0, 1]] / np.where(row_pairs > 0, row_pairs, np.nan)
    unbiased = _correlation(squares - same_prompt[3:] - means, squares)
    return {"rv": np.where(np.isnan(r), np.nan, np.maximum(rv, 0)), "r": r, "rv_unbiased": unbiased}


def shuffled_rv(
    x: Float[np.ndarray, "rows labels"],
    y: Float[np.ndarray, "rows labels"],
    shuffles: int,
    generator: np.random.Generator,
) -> Float[np.ndarray, " shuffles"]:
    """With x's rows in random orders. Of one column, RV is r²."""
    if len(x) < FEWEST_ROWS:
        return np.full(shuffles, np.nan)
    x, y = centred(x), centred(y)
    scale = np.linalg.norm(x.T @ x) * np.linalg.norm(y.T @ y)
    sizes = [np.linalg.norm(generator.permutation(x).T @ y) for _ in range(shuffles)]
    return np.square(sizes) / (scale or np.nan)


def _side(values: Float[np.ndarray, "rows labels"], members: "csr_array", counts: Counts) -> _Side:
    rows = centred(values)
    sums = members @ rows
    return _Side(rows, sums, counts @ sums)


def _dots(
    x: Float[np.ndarray, "rows width"], y: Float[np.ndarray, "rows width"]
) -> Float[np.ndarray, " rows"]:
    return np.einsum("ij,ij->i", x, y)


def _correlation(
    sums: Float[np.ndarray, "3 draws"], uncentred: Float[np.ndarray, "3 draws"]
) -> EachDraw:
    """From xy, xx and yy; NaN where only rounding is left of a spread."""
    spreads = np.where(sums[1:] > 1e-12 * uncentred[1:], sums[1:], np.nan)
    return np.clip(sums[0] / np.sqrt(spreads).prod(0), -1, 1)


def _blocks(count: int, numbers_each: int) -> Iterator[slice]:
    step = max(_BLOCK // numbers_each, 1)
    return (slice(start, start + step) for start in range(0, count, step))


def _by_labels(x: _Side, y: _Side, members: "csr_array", counts: Counts) -> _Products:
    rows, labels = x.rows.shape
    squares, own, along = np.zeros(len(counts)), np.zeros(counts.shape[1]), np.zeros(len(counts))
    for block in _blocks(labels, labels * max(rows, len(counts))):
        each = members @ (x.rows[:, block, None] * y.rows[:, None]).reshape(rows, -1)
        sums = counts @ each
        squares += _dots(sums, sums)
        own += _dots(each, each)
        matrices = sums.reshape(len(counts), -1, labels)
        along += _dots(x.draws[:, block], np.einsum("dij,dj->di", matrices, y.draws))
    return _Products(squares, own, along)


def _by_rows(x: _Side, y: _Side, members: "csr_array", counts: Counts) -> _Products:
    rows, prompts = len(x.rows), counts.shape[1]
    squares, own, along = np.zeros(len(counts)), np.zeros(prompts), np.zeros(len(counts))
    for block in _blocks(prompts, max(rows, len(counts)) * rows // prompts):
        at = members[block].indices
        within, left, right = members[block][:, at], x.rows[at], y.rows[at]
        between = within @ (members @ ((x.rows @ left.T) * (y.rows @ right.T))).T
        squares += _dots(counts[:, block], counts @ between.T)
        own[block] = between[:, block].diagonal()
        along += _dots(counts[:, block], (within @ ((left @ x.draws.T) * (right @ y.draws.T))).T)
    return _Products(squares, own, along)
