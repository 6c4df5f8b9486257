"""Whether a candidate has some two labels the wrong way round, which RV cannot see."""

import math
from itertools import compress
from statistics import NormalDist

import numpy as np
from jaxtyping import Float

from jaxfid.metrics.agreement import FEWEST_ROWS, Series, agree, present
from jaxfid.metrics.bootstrap import fisher
from jaxfid.records import Metric
from jaxfid.study.fidelity import Comparison, Pair

#: Only the pairs of labels whose log-odds look most inverted are resampled.
_SUSPECTS = 8

Swap = tuple[str, str]


def swapped_labels(
    comparison: Comparison, pairs: list[Pair], metric: Metric, stretch: float = 1
) -> list[list[Swap]]:
    """For each pair, the most inverted first.

    The 95% holds for all pairs of labels at once: among thousands, some invert by chance.
    """
    study = comparison.study
    swapped: list[list[Swap]] = [[] for _ in pairs]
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
            sure = compress(suspects, z + stretch * (high - z) < 0)
            swapped[at] = [(labels[a], labels[b]) for a, b in sure]
    return swapped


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
