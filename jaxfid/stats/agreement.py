"""Pearson, Spearman, NRMSE and RV for many pairs at once."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfid.stats.bootstrap import Agreement, Weights
from jaxfid.stats.moments import FEWEST_ROWS, SUMS, Name, scalar_draws
from jaxfid.stats.rv import rv_draws

__all__ = ["FEWEST_ROWS", "Series", "agree", "agree_by_name", "present"]

#: One model's values, NaN where missing. Vectors are compared by RV.
Series = Float[np.ndarray, "rows *labels"]

#: A batch of pairs keeps no more sums than this.
_BATCH = 1 << 23


def present(series: Series) -> Bool[np.ndarray, " rows"]:
    return np.isfinite(series).all(tuple(range(1, series.ndim)))


def agree(
    pairs: Sequence[tuple[Series, Series]],
    cluster: Int[np.ndarray, " rows"],
    weights: Weights,
    spearman: bool = False,
) -> Agreement:
    """Compare each (surrogate, target) on the rows that both have."""
    series = dict(enumerate(one for pair in pairs for one in pair))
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
    known = {key: present(one) for key, one in series.items()}
    vectors = any(one.ndim > 1 for one in series.values())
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
        found = _each_vector_pair(list(uses), values, cluster[in_use], weights)
    else:
        found = _each_scalar_pair(list(uses), values, cluster[in_use], weights, spearman)
    for own, places in zip(found, uses.values(), strict=True):
        for index, mirrored in places:
            for name in names:
                draws[name][index] = own["nrmse_back" if mirrored and name == "nrmse" else name]
    unbiased = draws.pop("rv_unbiased", None)
    return Agreement(n, prompts, draws, unbiased)


def _each_vector_pair(
    pairs: list[tuple[Name, Name]],
    series: Mapping[Name, Series],
    cluster: Int[np.ndarray, " rows"],
    weights: Weights,
) -> Iterator[dict[str, Float[np.ndarray, " draws"]]]:
    known = {key: present(one) for key, one in series.items()}
    for x, y in pairs:
        rows = known[x] & known[y]
        yield rv_draws(cluster[rows], weights, series[x][rows], series[y][rows])


def _each_scalar_pair(
    pairs: list[tuple[Name, Name]],
    series: Mapping[Name, Series],
    cluster: Int[np.ndarray, " rows"],
    weights: Weights,
    spearman: bool,
) -> Iterator[dict[str, Float[np.ndarray, " draws"]]]:
    size = max(_BATCH // (SUMS * max(weights.shape)), 8)
    for start in range(0, len(pairs), size):
        batch = pairs[start : start + size]
        found = scalar_draws(batch, series, cluster, weights, spearman)
        yield from ({name: all_[row] for name, all_ in found.items()} for row in range(len(batch)))
