"""Whether a candidate has some two labels the wrong way round, which RV cannot see."""

import math
from collections.abc import Sequence
from itertools import compress
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfid.core import Metric
from jaxfid.stats.agreement import FEWEST_ROWS, Series, agree, present
from jaxfid.stats.bootstrap import fisher
from jaxfid.study.fidelity import Comparison, Pair

#: Only the pairs of labels whose log-odds look most inverted are resampled.
_SUSPECTS = 8


class Swaps(NamedTuple):
    """`found` is whether the log-odds of some two labels are surely inverted. `groups` are the
    labels that changed places; there are none if the candidate is simply the target's opposite."""

    found: bool = False
    groups: Sequence[Sequence[str]] = ()


def swapped_labels(
    comparison: Comparison, pairs: list[Pair], metric: Metric, stretch: float = 1
) -> list[Swaps]:
    """The 95% holds for all pairs of labels at once: among thousands, some invert by chance."""
    study, swapped = comparison.study, [Swaps()] * len(pairs)
    if not study.task.pairwise or metric.cross:
        return swapped
    labels, normal = study.task.labels, NormalDist()
    stretch *= normal.inv_cdf(0.025 / math.comb(len(labels), 2)) / normal.inv_cdf(0.025)
    for at, (x, y) in enumerate(comparison.sides(metric, pairs)):
        suspects = _suspects(x, y)
        contrasts = [(x[:, a] - x[:, b], y[:, a] - y[:, b]) for a, b in suspects]
        if contrasts:
            found = agree(contrasts, comparison.cluster(metric), study.weights)
            z = fisher(found.value("r"))
            high = fisher(found.interval("r")[1])
            if sure := list(compress(suspects, z + stretch * (high - z) < 0)):
                groups = _exchanged(x, y, np.unique(sure))
                swapped[at] = Swaps(True, [[labels[one] for one in group] for group in groups])
    return swapped


def _exchanged(x: Series, y: Series, among: Int[np.ndarray, " some"]) -> list[list[int]]:
    """The cycles of the relabelling that best restores the target. One swap inverts other pairs
    of labels too, where those two hold most of the variation."""
    from scipy.optimize import linear_sum_assignment  # Slow to import, and seldom needed.

    rows = present(x) & present(y)
    products = (x[rows] - x[rows].mean(0)).T @ y[rows]
    own = products[np.ix_(among, among)]
    places, moves = linear_sum_assignment(own, maximize=True)
    if products.trace() - own.trace() + own[places, moves].sum() <= -products.trace():
        return []
    following, cycles = dict(zip(among.tolist(), among[moves].tolist(), strict=True)), []
    while following:
        cycle = [min(following)]
        while (after := following.pop(cycle[-1])) != cycle[0]:
            cycle.append(after)
        cycles.append(cycle)
    return [cycle for cycle in cycles if len(cycle) > 1]


def _suspects(x: Series, y: Series) -> list[tuple[int, int]]:
    rows = present(x) & present(y)
    if rows.sum() < FEWEST_ROWS:
        return []
    x, y = (one[rows] - one[rows].mean(0) for one in (x, y))
    with np.errstate(invalid="ignore", divide="ignore"):
        r = _of_differences(x, y) / np.sqrt(_of_differences(x, x) * _of_differences(y, y))
    inverted = np.argwhere(np.triu(r < 0, 1))
    return [(a, b) for a, b in inverted[r[tuple(inverted.T)].argsort()[:_SUSPECTS]]]


def _of_differences(
    x: Float[np.ndarray, "rows labels"], y: Float[np.ndarray, "rows labels"]
) -> Float[np.ndarray, "labels labels"]:
    """The sum of (x[a] - x[b]) (y[a] - y[b]), with no array of all the differences."""
    products = x.T @ y
    own = products.diagonal()
    return own[:, None] + own - products - products.T
