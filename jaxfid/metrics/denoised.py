"""The correlation that two series would have without the known noise in them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfid.metrics.bootstrap import Agreement, Draws, Weights, interval

#: A figure that rests on fewer prompts in which something happens could be anything.
FEWEST_TELLING = 10


class Noisy(NamedTuple):
    """Values, NaN where missing, with the variances of their noise summed over the columns.

    `own` noise is a row's alone. `shared` noise is the same draw in all rows of one cluster.
    """

    values: Float[np.ndarray, "rows columns"]
    own: Float[np.ndarray, " rows"]
    shared: Float[np.ndarray, " rows"]

    def at(self, rows: Bool[np.ndarray, " rows"]) -> "Noisy":
        return Noisy(*(part[rows] for part in self))


class Spreads(NamedTuple):
    """Sums of squares about the mean: as seen, and what the noise adds to that."""

    seen: Draws
    noise: Draws


def denoised_r(x: Noisy, y: Noisy, cluster: Int[np.ndarray, " rows"], weights: Weights) -> Draws:
    """Of complete rows. It may pass 1 by chance, and is NaN where noise is all that is seen."""
    true = [np.subtract(*spreads(one, cluster, weights)) for one in (x, y)]
    scale = np.sqrt(np.prod(np.where(np.array(true) > 1e-9, true, np.nan), axis=0))
    return _co_spread(x.values, y.values, cluster, weights) / scale


def spreads(series: Noisy, cluster: Int[np.ndarray, " rows"], weights: Weights) -> Spreads:
    sizes = np.bincount(cluster)[cluster]
    terms = [np.ones(len(cluster)), series.own + series.shared, series.own + sizes * series.shared]
    n, noise, in_mean = _sums(np.column_stack(terms), cluster, weights).T
    seen = _co_spread(series.values, series.values, cluster, weights)
    return Spreads(seen, noise - in_mean / np.maximum(n, 1))


def _co_spread(
    x: np.ndarray, y: np.ndarray, cluster: Int[np.ndarray, " rows"], weights: Weights
) -> Draws:
    x, y = x - x[0], y - y[0]  # So that a constant gives exactly zero.
    n, products = _sums(np.column_stack([np.ones(len(x)), (x * y).sum(1)]), cluster, weights).T
    of_means = (_sums(x, cluster, weights) * _sums(y, cluster, weights)).sum(1)
    return products - of_means / np.maximum(n, 1)


def _sums(
    terms: Float[np.ndarray, "rows terms"], cluster: Int[np.ndarray, " rows"], weights: Weights
) -> Float[np.ndarray, "draws terms"]:
    return weights @ np.transpose([np.bincount(cluster, one, weights.shape[1]) for one in terms.T])
