"""Pearson, Spearman, NRMSE and RV for many pairs at once."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfid.metrics.bootstrap import Agreement, Weights, in_float64
from jaxfid.metrics.moments import FEWEST_ROWS, scalar_draws
from jaxfid.metrics.ranks import dense_ranks, rank_terms
from jaxfid.metrics.rv import rv_draws

__all__ = ["FEWEST_ROWS", "Series", "agree", "agree_by_name", "present"]

#: One model's values, NaN where missing. Vectors are compared by RV.
Series = Float[np.ndarray, "rows *labels"]

Name = TypeVar("Name", bound=Hashable)

#: Pairs and rows are padded to a few shapes, so that compiled programs are reused.
_BATCH, _LEAST_ROWS = 8, 256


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
    in_use = np.zeros(len(cluster), bool)
    for index, (x, y) in enumerate(pairs):
        shared = known[x] & known[y]
        n[index], prompts[index] = shared.sum(), np.count_nonzero(np.bincount(cluster[shared]))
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
        yield rv_draws(cluster[rows], np.asarray(weights), series[x][rows], series[y][rows])


def _each_scalar_pair(
    pairs: list[tuple[Name, Name]],
    series: Mapping[Name, Series],
    cluster: Int[np.ndarray, " rows"],
    weights: Weights,
    spearman: bool,
) -> Iterator[dict[str, Float[np.ndarray, " draws"]]]:
    size = max(_LEAST_ROWS, 1 << (len(cluster) - 1).bit_length())
    dense = {key: dense_ranks(one) for key, one in series.items() if spearman}
    clusters = np.pad(cluster, (0, size - len(cluster)))
    for start in range(0, len(pairs), _BATCH):
        batch = pairs[start : start + _BATCH]
        sides = np.full((2, _BATCH, size), np.nan)
        ranks = np.zeros((_BATCH, 3, size)) if spearman else None
        for row, (x, y) in enumerate(batch):
            sides[:, row, : len(cluster)] = series[x], series[y]
            if ranks is not None:
                shared = present(series[x]) & present(series[y])
                ranks[row, :, : len(cluster)] = rank_terms(dense[x], dense[y], shared)
        with in_float64():
            found = jax.device_get(scalar_draws(clusters, weights, *sides, ranks))
        yield from ({name: all_[row] for name, all_ in found.items()} for row in range(len(batch)))
