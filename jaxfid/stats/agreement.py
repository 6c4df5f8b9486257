"""Pearson, Spearman, NRMSE and RV in every resample, for many pairs at once; and CKA.

Each is a function of a few sums. Those are taken once for each prompt, and one matrix product with
the weights then gives them for every resample.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfid.stats.bootstrap import Agreement, Weights

if TYPE_CHECKING:
    from scipy.sparse import csr_array

#: One model's values, NaN where missing. Vectors are compared by RV.
Series = Float[np.ndarray, "rows *labels"]
Name = TypeVar("Name", bound=Hashable)

FEWEST_ROWS = 3
#: A batch of pairs keeps no more sums than this, and one pair needs at most so many.
_BATCH, _SUMS = 1 << 23, 13
#: No array of RV's products holds many more numbers than this.
_BLOCK = 1 << 22
#: About what a product costs by itself, against one within a matrix product.
_SLOWER = 50
#: CKA multiplies so many rows at a time.
_CKA_ROWS = 2048


def present(series: Series) -> Bool[np.ndarray, " rows"]:
    return np.isfinite(series).all(tuple(range(1, series.ndim)))


def agree(
    pairs: Sequence[tuple[Series, Series]],
    cluster: Int[np.ndarray, " rows"],
    weights: Weights,
    spearman: bool = False,
) -> Agreement:
    """Compare each (surrogate, target) on the rows that both have."""
    series = dict(enumerate(side for pair in pairs for side in pair))
    numbers = [(2 * index, 2 * index + 1) for index in range(len(pairs))]
    return agree_by_name(series, numbers, cluster, weights, spearman)


def agree_by_name(
    series: Mapping[Name, Series],
    pairs: Sequence[tuple[Name, Name]],
    cluster: Int[np.ndarray, " rows"],
    weights: Weights,
    spearman: bool = False,
) -> Agreement:
    """`agree` for pairs that have series in common, whose work is then done once."""
    known = {name: present(side) for name, side in series.items()}
    vectors = any(side.ndim > 1 for side in series.values())
    scalars = ["r2", "r", "spearman", "nrmse"] if spearman else ["r2", "r", "nrmse"]
    statistics = ["rv", "r", "rv_unbiased"] if vectors else scalars
    draws = {name: np.full((len(pairs), len(weights)), np.nan) for name in statistics}
    n, prompts = np.zeros((2, len(pairs)), int)
    # A pair and its mirror image share all their sums, and so go into one batch.
    places: dict[frozenset[Name], list[int]] = {}
    for rows, alike in _by_shared_rows(pairs, known):
        n[alike], prompts[alike] = len(rows), np.count_nonzero(np.bincount(cluster[rows]))
        for at in alike if len(rows) >= FEWEST_ROWS else ():
            places.setdefault(frozenset(pairs[at]), []).append(at)
    mirrors = list(places.values())
    size = 1 if vectors else max(_BATCH // (_SUMS * max(weights.shape)), 8)
    for start in range(0, len(mirrors), size):
        batch = list(chain(*mirrors[start : start + size]))
        if vectors:
            x, y = pairs[batch[0]]
            both = known[x] & known[y]
            results = _rv_draws(cluster[both], weights, series[x][both], series[y][both])
        else:
            results = _scalar_draws([pairs[at] for at in batch], series, cluster, weights, spearman)
        for name, values in results.items():
            draws[name][batch] = values
    unbiased = draws.pop("rv_unbiased", None)
    return Agreement(n, prompts, draws, unbiased)


def _by_shared_rows(
    pairs: Sequence[tuple[Name, Name]], known: Mapping[Name, Bool[np.ndarray, " rows"]]
) -> list[tuple[Int[np.ndarray, " shared"], list[int]]]:
    """The rows that some pairs share, with the indices of those pairs."""
    groups: dict[bytes, list[int]] = {}
    for at, (x, y) in enumerate(pairs):
        groups.setdefault((known[x] & known[y]).tobytes(), []).append(at)
    return [(np.flatnonzero(np.frombuffer(mask, bool)), alike) for mask, alike in groups.items()]


@np.errstate(all="ignore")
def _scalar_draws(
    pairs: Sequence[tuple[Name, Name]],
    series: Mapping[Name, Float[np.ndarray, " rows"]],
    cluster: Int[np.ndarray, " rows"],
    weights: Weights,
    spearman: bool,
) -> dict[str, Float[np.ndarray, "pairs draws"]]:
    known = {name: np.isfinite(series[name]) for name in dict.fromkeys(chain(*pairs))}
    dense = {name: _dense_ranks(series[name]) for name in known if spearman}
    lines: list[Float[np.ndarray, " prompts"]] = []
    places: dict[int, list[int]] = {}

    def add(rows: Int[np.ndarray, " shared"], alike: list[int]) -> None:
        """Adds a line of sums by prompt for each term that those pairs need, once."""

        def summed(*terms: np.ndarray) -> list[int]:
            lines.extend(np.bincount(owner, term, weights.shape[1]) for term in terms)
            return list(range(len(lines) - len(terms), len(lines)))

        owner, names = cluster[rows], dict.fromkeys(name for at in alike for name in pairs[at])
        values = {name: series[name][rows].astype(float) for name in names}
        centred = {name: _centred(side) for name, side in values.items()}
        ranks = {name: _Ranks(dense[name][rows]) for name in names if spearman}
        forms = [centred, {name: side.centred for name, side in ranks.items()}][: 1 + spearman]
        moments = {
            name: [line for form in forms for line in summed(form[name], form[name] ** 2)]
            for name in names
        }
        count, joint = summed(np.ones(len(rows))), dict[tuple[Name, Name], list[int]]()
        for at in alike:
            x, y = pairs[at]
            if (x, y) not in joint:
                terms = [np.square(values[x] - values[y]), *(form[x] * form[y] for form in forms)]
                shift = [_reranking(ranks[x], ranks[y])] if spearman else []
                joint[x, y] = joint[y, x] = summed(*terms, *shift)
            places[at] = [*count, *moments[x], *moments[y], *joint[x, y]]

    for rows, alike in _by_shared_rows(pairs, known):
        add(rows, alike)
    sums = (np.array(lines) @ weights.T)[np.transpose([places[at] for at in range(len(pairs))])]
    (n,), x, y, (errors, xy, *ranked) = np.split(sums, [1, 3 + 2 * spearman, 5 + 4 * spearman])
    n = np.where(n >= FEWEST_ROWS, n, np.nan)
    r = np.clip(_pearson(n, x[:2], y[:2], xy), -1, 1)
    draws = {"r": r, "r2": r * r, "nrmse": np.sqrt(errors / _spread(n, y[:2]))}
    if spearman:
        products, shift = ranked
        draws["spearman"] = np.clip(
            _pearson(n, x[2:], y[2:], products) + shift - shift[:, :1], -1, 1
        )
    return draws


def _dense_ranks(values: Float[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    """Equal values have equal numbers, in their order. A missing value has 0."""
    # NaN would also take the sort off its vectorised path.
    known, dense = np.isfinite(values), np.zeros(len(values), int)
    dense[known] = np.unique(values[known], return_inverse=True)[1]
    return dense


class _Ranks:
    """Of the rows that a pair shares."""

    def __init__(self, dense: Int[np.ndarray, " rows"]) -> None:
        self._dense = dense
        self.centred = self.sum_below(None) - len(dense) / 2
        self.squares = np.square(self.centred).sum()

    def sum_below(self, values: np.ndarray | None) -> np.ndarray:
        """For each row, the sum of `values` (or the count) of lower rows. Ties count half."""
        tied = np.bincount(self._dense, values)
        return (np.cumsum(tied) - tied / 2).take(self._dense)


def _reranking(x: _Ranks, y: _Ranks) -> Float[np.ndarray, " rows"]:
    """Each row's effect on the correlation through the ranks of the others.

    Drawing a row once more raises the rank of every row above it. This is the first-order change
    from that, and stands in for ranking each resample.
    """
    if not (x.squares and y.squares):
        return np.zeros(len(x.centred))
    xy = (x.centred * y.centred).sum()
    below = x.sum_below(y.centred - x.centred * (xy / x.squares))
    below += y.sum_below(x.centred - y.centred * (xy / y.squares))
    return below / -np.sqrt(x.squares * y.squares)


def _centred(x: Float[np.ndarray, "rows *labels"]) -> Float[np.ndarray, "rows *labels"]:
    """Taken about one row first, so that a constant centres to exactly zero."""
    moved = x - x[0]
    return moved - moved.sum(0) / len(moved)


def _spread(n: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """From the sums of values and of squares, that of the squared deviations; NaN where only
    rounding is left of it."""
    spread = moments[1] - moments[0] ** 2 / n
    return np.where(spread > 1e-12 * moments[1], spread, np.nan)


def _pearson(n: np.ndarray, x: np.ndarray, y: np.ndarray, products: np.ndarray) -> np.ndarray:
    return (products - x[0] * y[0] / n) / np.sqrt(_spread(n, x) * _spread(n, y))


# RV is made of three sums over all pairs of rows. With few labels they are quickest from the
# products of labels, and with many from those of rows, so memory never grows with labels squared.


Multiplicities = Float[np.ndarray, "draws prompts"]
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
    alone: Float[np.ndarray, " prompts"]
    #: S between the draw's sums of X and of Y.
    along_sums: EachDraw


def _rv_draws(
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
    centred = [(rows, members @ rows) for rows in map(_centred, (x, y))]
    a, b = (_Side(rows, sums, counts @ sums) for rows, sums in centred)
    pairings = [(a, b), (a, a), (b, b)]
    cost_by_labels = labels**2 * (_SLOWER * len(x) + len(counts) * len(used))
    cost_by_rows = len(x) * (len(x) + len(counts)) * (labels + _SLOWER)
    cost_by_rows += len(counts) * len(used) ** 2
    route = _by_labels if cost_by_labels <= cost_by_rows else _by_rows
    squares, alone, along = map(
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
    same_prompt = np.vstack([sizes**2, *own_lengths, alone]) @ np.square(counts).T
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
    x, y = _centred(x), _centred(y)
    scale = np.linalg.norm(x.T @ x) * np.linalg.norm(y.T @ y)
    sizes = [np.linalg.norm(generator.permutation(x).T @ y) for _ in range(shuffles)]
    return np.square(sizes) / (scale or np.nan)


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


def _by_labels(x: _Side, y: _Side, members: "csr_array", counts: Multiplicities) -> _Products:
    rows, labels = x.rows.shape
    squares, alone, along = np.zeros(len(counts)), np.zeros(counts.shape[1]), np.zeros(len(counts))
    for block in _blocks(labels, labels * max(rows, len(counts))):
        each = members @ (x.rows[:, block, None] * y.rows[:, None]).reshape(rows, -1)
        sums = counts @ each
        squares += _dots(sums, sums)
        alone += _dots(each, each)
        matrices = sums.reshape(len(counts), -1, labels)
        along += _dots(x.draws[:, block], np.einsum("dij,dj->di", matrices, y.draws))
    return _Products(squares, alone, along)


def _by_rows(x: _Side, y: _Side, members: "csr_array", counts: Multiplicities) -> _Products:
    rows, prompts = len(x.rows), counts.shape[1]
    squares, alone, along = np.zeros(len(counts)), np.zeros(prompts), np.zeros(len(counts))
    for block in _blocks(prompts, max(rows, len(counts)) * rows // prompts):
        at = members[block].indices
        within, left, right = members[block][:, at], x.rows[at], y.rows[at]
        between = within @ (members @ ((x.rows @ left.T) * (y.rows @ right.T))).T
        squares += _dots(counts[:, block], counts @ between.T)
        alone[block] = between[:, block].diagonal()
        along += _dots(counts[:, block], (within @ ((left @ x.draws.T) * (right @ y.draws.T))).T)
    return _Products(squares, alone, along)


# Linear CKA of wide residuals, from width x width products, so that memory does not grow with the
# rows squared.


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
    blocks = [rows[start : start + _CKA_ROWS] for start in range(0, len(rows), _CKA_ROWS)]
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
