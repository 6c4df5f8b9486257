"""The per-row terms of Spearman's correlation."""

import numpy as np
from jaxtyping import Float, Int


def dense_ranks(values: Float[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    """Equal values have equal numbers, in their order. A missing value has 0."""
    # NaN would also take the sort off its vectorised path.
    known, dense = np.isfinite(values), np.zeros(len(values), int)
    dense[known] = np.unique(values[known], return_inverse=True)[1]
    return dense


class Ranks:
    """Of the rows that a pair shares."""

    def __init__(self, dense: Int[np.ndarray, " rows"]) -> None:
        self._dense = dense
        self.centred = self.sum_below(None) - len(dense) / 2
        self.squares = np.square(self.centred).sum()

    def sum_below(self, values: np.ndarray | None) -> np.ndarray:
        """For each row, the sum of `values` (or the count) of lower rows. Ties count half."""
        tied = np.bincount(self._dense, values)
        return (np.cumsum(tied) - tied / 2).take(self._dense)


def reranking(x: Ranks, y: Ranks) -> Float[np.ndarray, " rows"]:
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
