"""The paper's equations, written out as it gives them."""

from itertools import combinations

import numpy as np


def equation_18(x, y):
    x, y = x - x.mean(0), y - y.mean(0)
    sizes = np.trace(x.T @ x @ x.T @ x) * np.trace(y.T @ y @ y.T @ y)
    return np.trace(x.T @ y @ y.T @ x) / np.sqrt(sizes)


def equation_22(x, y):
    x, y = (one - one.mean(0) for one in (x, y))
    k, m = x @ x.T, y @ y.T
    return (k * m).sum() / np.sqrt((k * k).sum() * (m * m).sum())


def pairwise(totals):
    labels = combinations(range(totals.shape[1]), 2)
    return np.column_stack([totals[:, a] - totals[:, b] for a, b in labels])
