"""Pearson, Spearman, NRMSE and RV in every resample, for many pairs at once.

Each is a function of a few sums. Those are taken once for each prompt, and one matrix product with
the weights then gives them for every resample.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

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
    known = {key: present(side) for key, side in series.items()}
    vectors = any(side.ndim > 1 for side in series.values())
    scalars = ["r2", "r", "spearman", "nrmse"] if spearman else ["r2", "r", "nrmse"]
    names = ["rv", "r", "rv_unbiased"] if vectors else scalars
    draws = {name: np.full((len(pairs), len(weights)), np.nan) for name in names}
    n, prompts = np.zeros((2, len(pairs)), int)

    # A pair and its mirror image share all their sums.
    uses: dict[tuple[Name, Name], list[tuple[int, bool]]] = {}
    counts: dict[bytes, tuple[np.intp, np.intp]] = {}
    in_use = np.zeros(len(cluster), bool)
    for index, (x, y) in enumerate(pairs):
        shared = known[x] & known[y]
        if (rows := shared.tobytes()) not in counts:
            counts[rows] = np.count_nonzero(shared), np.count_nonzero(np.bincount(cluster[shared]))
        n[index], prompts[index] = counts[rows]
        if n[index] >= FEWEST_ROWS:
            mirrored = (y, x) in uses
            uses.setdefault((y, x) if mirrored else (x, y), []).append((index, mirrored))
            in_use |= shared
    values = {key: series[key][in_use] for key in {key for two in uses for key in two}}
    if vectors:
        draws_by_pair = _each_vector_pair(list(uses), values, cluster[in_use], weights)
    else:
        draws_by_pair = _each_scalar_pair(list(uses), values, cluster[in_use], weights, spearman)
    for pair_draws, places in zip(draws_by_pair, uses.values(), strict=True):
        for index, mirrored in places:
            for name in names:
                draws[name][index] = pair_draws[
                    "nrmse_back" if mirrored and name == "nrmse" else name
                ]
    unbiased = draws.pop("rv_unbiased", None)
    return Agreement(n, prompts, draws, unbiased)


def _each_vector_pair(
    pairs: list[tuple[Name, Name]],
    series: Mapping[Name, Series],
    cluster: Int[np.ndarray, " rows"],
    weights: Weights,
) -> Iterator[dict[str, Float[np.ndarray, " draws"]]]:
    known = {key: present(side) for key, side in series.items()}
    for x, y in pairs:
        rows = known[x] & known[y]
        yield _rv_draws(cluster[rows], weights, series[x][rows], series[y][rows])


def _each_scalar_pair(
    pairs: list[tuple[Name, Name]],
    series: Mapping[Name, Series],
    cluster: Int[np.ndarray, " rows"],
    weights: Weights,
    spearman: bool,
) -> Iterator[dict[str, Float[np.ndarray, " draws"]]]:
    size = max(_BATCH // (_SUMS * max(weights.shape)), 8)
    for start in range(0, len(pairs), size):
        batch = pairs[start : start + size]
        draws = _scalar_draws(batch, series, cluster, weights, spearman)
        yield from ({name: draws[name][row] for name in draws} for row in range(len(batch)))


def _scalar_draws(
    pairs: Sequence[tuple[Name, Name]],
    series: Mapping[Name, Float[np.ndarray, " rows"]],
    cluster: Int[np.ndarray, " rows"],
    weights: Weights,
    spearman: bool,
) -> dict[str, Float[np.ndarray, "pairs draws"]]:
    """`nrmse` has the second of a pair as the target, and `nrmse_back` has the first."""
    known = {name: np.isfinite(series[name]) for name in _names(pairs)}
    dense = {name: _dense_ranks(series[name]) for name in known if spearman}
    # Pairs that have the same rows share the sums of each single series.
    by_rows: dict[bytes, list[tuple[Name, Name]]] = {}
    for x, y in pairs:
        by_rows.setdefault((known[x] & known[y]).tobytes(), []).append((x, y))
    sums = _PromptSums(weights.shape[1])
    places: dict[tuple[Name, Name], list[int]] = {}
    with np.errstate(all="ignore"):
        for mask, alike in by_rows.items():
            rows = np.flatnonzero(np.frombuffer(mask, bool))
            values = {name: series[name][rows].astype(float) for name in _names(alike)}
            ranks = {name: _Ranks(dense[name][rows]) for name in values if spearman}
            places |= sums.add(alike, values, ranks, cluster[rows])
        totals = np.array(sums.lines) @ weights.T
        return _statistics(totals[np.transpose([places[pair] for pair in pairs])])


def _names(pairs: Sequence[tuple[Name, Name]]) -> list[Name]:
    return list(dict.fromkeys(name for pair in pairs for name in pair))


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


class _PromptSums:
    """A line for each term, which holds the term's sum in each prompt."""

    def __init__(self, prompts: int) -> None:
        self.prompts = prompts
        self.lines: list[np.ndarray] = []

    def add(
        self,
        pairs: Sequence[tuple[Name, Name]],
        values: Mapping[Name, Float[np.ndarray, " rows"]],
        ranks: Mapping[Name, _Ranks],
        cluster: Int[np.ndarray, " rows"],
    ) -> dict[tuple[Name, Name], list[int]]:
        """Of complete rows. Gives each pair's lines, in the order that `_statistics` reads."""

        def line(terms: np.ndarray) -> int:
            self.lines.append(np.bincount(cluster, terms, self.prompts))
            return len(self.lines) - 1

        def moments(sides: Mapping[Name, np.ndarray]) -> dict[tuple[Name, Name], list[int]]:
            lines = {name: [line(side), line(side * side)] for name, side in sides.items()}
            return {(x, y): [*lines[x], *lines[y], line(sides[x] * sides[y])] for x, y in pairs}

        n, places = line(np.ones(len(cluster))), {}
        plain = moments({name: _centred(side) for name, side in values.items()})
        ranked = moments({name: side.centred for name, side in ranks.items()}) if ranks else {}
        for x, y in pairs:
            places[x, y] = [n, line(np.square(values[x] - values[y])), *plain[x, y]]
            if ranks:
                places[x, y] += [*ranked[x, y], line(_reranking(ranks[x], ranks[y]))]
        return places


def _statistics(
    sums: Float[np.ndarray, "sums pairs draws"],
) -> dict[str, Float[np.ndarray, "pairs draws"]]:
    n, errors, x, xx, y, yy, xy, *ranked = sums
    n = np.where(n >= FEWEST_ROWS, n, np.nan)
    r = np.clip(_pearson(n, x, xx, y, yy, xy), -1, 1)
    draws = {
        "r": r,
        "r2": r * r,
        "nrmse": np.sqrt(errors / _spread(n, y, yy)),
        "nrmse_back": np.sqrt(errors / _spread(n, x, xx)),
    }
    if ranked:
        *moments, shift = ranked
        draws["spearman"] = np.clip(_pearson(n, *moments) + shift - shift[:, :1], -1, 1)
    return draws


def _centred(x: Float[np.ndarray, "rows *labels"]) -> Float[np.ndarray, "rows *labels"]:
    """Taken about one row first, so that a constant centres to exactly zero."""
    moved = x - x[0]
    return moved - moved.sum(0) / len(moved)


def _spread(n: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """The sum of squared deviations; NaN where only rounding is left of it."""
    spread = squares - sums**2 / n
    return np.where(spread > 1e-12 * squares, spread, np.nan)


def _pearson(
    n: np.ndarray, x: np.ndarray, xx: np.ndarray, y: np.ndarray, yy: np.ndarray, xy: np.ndarray
) -> np.ndarray:
    return (xy - x * y / n) / np.sqrt(_spread(n, x, xx) * _spread(n, y, yy))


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
    a, b = (_side(values, members, counts) for values in (x, y))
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


def _side(
    values: Float[np.ndarray, "rows labels"], members: "csr_array", counts: Multiplicities
) -> _Side:
    rows = _centred(values)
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
