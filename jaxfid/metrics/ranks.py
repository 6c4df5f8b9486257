"""The per-row terms of Spearman's correlation. XLA's CPU code is several times slower at these."""

import numpy as np
from jaxtyping import Bool, Float, Int


def dense_ranks(values: Float[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    return np.unique(values, return_inverse=True)[1]


def rank_terms(
    dense_x: Int[np.ndarray, " rows"],
    dense_y: Int[np.ndarray, " rows"],
    shared: Bool[np.ndarray, " rows"],
) -> Float[np.ndarray, "3 rows"]:
    """The centred ranks among the shared rows, and each row's effect through the others' ranks.

    Drawing a row once more raises the rank of every row above it. The third term is the
    first-order change of the correlation from that, and stands in for ranking each resample.
    """
    terms = np.zeros((3, len(shared)))
    dense_x, dense_y = dense_x[shared], dense_y[shared]
    ones = np.ones(len(dense_x))
    x, y = (_sum_below(ones, dense) - len(ones) / 2 for dense in (dense_x, dense_y))
    xx, yy, xy = (x * x).sum(), (y * y).sum(), (x * y).sum()
    if xx and yy:
        below = _sum_below(y - x * (xy / xx), dense_x) + _sum_below(x - y * (xy / yy), dense_y)
        for term, values in zip(terms, (x, y, -below / np.sqrt(xx * yy)), strict=True):
            term[shared] = values
    return terms


def _sum_below(
    values: Float[np.ndarray, " rows"], dense: Int[np.ndarray, " rows"]
) -> Float[np.ndarray, " rows"]:
    """For each row, the sum of `values` over the rows of lower rank, with ties counting half."""
    tied = np.bincount(dense, values)
    return (np.cumsum(tied) - tied / 2)[dense]
