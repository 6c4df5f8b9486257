"""The best linear fit from groups of features, judged on prompts that it was not fitted to."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

FOLDS = 5
#: A feature joins the fit if it explains this much more of the held-out variance.
_LEAST_GAIN = 1e-3
#: With fewer rows for each coefficient, a fit mostly explains noise.
_ROWS_PER_COEFFICIENT = 4
#: Settles columns that repeat each other, or that a fold never sees.
_RIDGE = 1e-6
_NEIGHBOURS = 2

#: By name, each a few columns. NaN where unknown.
Features = dict[str, Float[np.ndarray, "rows _"]]


def assign_folds(
    cluster: Int[np.ndarray, " rows"], count: int = FOLDS, seed: int = 0
) -> Int[np.ndarray, " rows"]:
    """Whole prompts at random, since a file's rows may be sorted or take turns."""
    prompts, prompt = np.unique(cluster, return_inverse=True)
    return np.random.default_rng(seed).permutation(len(prompts))[prompt] % count


class HeldOutRegression:
    """Fits to the same rows. Each fold's sums are taken once, so that a trial costs no pass.

    The features must be `standardised`. With an `owner` for each row, they lose their owner's
    mean, as targets must have. A row counts as if it were `scale` times as large.
    """

    def __init__(
        self,
        features: Features,
        cluster: Int[np.ndarray, " rows"],
        owner: Int[np.ndarray, " rows"] | None = None,
        scale: Float[np.ndarray, " rows"] | float = 1.0,
    ) -> None:
        fold = assign_folds(cluster)
        self._folds = [np.flatnonzero(fold == number) for number in range(FOLDS)]
        self._scale = np.reshape(scale, (-1, 1))
        columns = np.vstack([np.ones(len(cluster)), *(block.T for block in features.values())]).T
        self._design = within(columns, 0 * cluster if owner is None else owner)
        self._design[:, 0] = 1
        self._design *= self._scale
        self._parts = [self._design.T.take(rows, axis=1).T for rows in self._folds]
        self._squares = np.array([part.T @ part for part in self._parts])
        # Rounding must not make a feature of what is the same in all of these rows.
        varies = self._squares.sum(0).diagonal() > 1e-12 * len(cluster)
        self._columns: dict[str, list[int]] = {}
        names = (name for name, block in features.items() for _ in block.T)
        for column, name in enumerate(names, 1):
            if varies[column] and all(map(len, self._folds)):
                self._columns.setdefault(name, []).append(column)

    def best(
        self, target: Float[np.ndarray, "rows *labels"], among: Sequence[str] | None = None
    ) -> tuple[list[str], Float[np.ndarray, "rows *labels"]]:
        """Adds the feature that helps most, for as long as one helps. Gives those in their order,
        and the predictions, which are NaN if no feature can be tried."""
        left = [name for name in self._columns if among is None or name in among]
        if not left:
            return [], np.full_like(target, np.nan)
        y = self._scaled(target)
        products = np.array([p.T @ y[at] for p, at in zip(self._parts, self._folds, strict=True)])
        chosen: list[str] = []
        explained, least_gain = -np.inf, _LEAST_GAIN * np.square(y).sum()
        while trials := {
            name: self._explained([*chosen, name], products)
            for name in left
            if name not in chosen
            and _ROWS_PER_COEFFICIENT * len(self._at([*chosen, name])) <= len(y)
        }:
            name = max(trials, key=trials.__getitem__)
            if trials[name] <= explained + least_gain:
                break
            chosen.append(name)
            explained = trials[name]
        predicted, at = np.full_like(y, np.nan), self._at(chosen)
        if chosen:
            for number, weights in enumerate(self._coefficients(at, products)):
                predicted[self._folds[number]] = self._parts[number][:, at] @ weights
        return chosen, predicted.reshape(target.shape)

    def without(
        self, features: Sequence[str], values: Float[np.ndarray, "rows *labels"]
    ) -> Float[np.ndarray, "rows *labels"]:
        """What least squares on the features leaves; NaN where that is only rounding."""
        at, centred = self._at(features), self._scaled(values)
        design, squares = self._design[:, at], self._squares.sum(0)[np.ix_(at, at)]
        left = centred - design @ np.linalg.lstsq(squares, design.T @ centred, rcond=1e-10)[0]
        real = np.square(left).sum() > 1e-10 * np.square(centred).sum()
        return left.reshape(values.shape) if real else np.full_like(values, np.nan)

    def _scaled(self, values: Float[np.ndarray, "rows *labels"]) -> Float[np.ndarray, "rows _"]:
        return (values - values.mean(0)).reshape(len(values), -1) * self._scale

    def _at(self, features: Sequence[str]) -> list[int]:
        return [0, *(column for name in features for column in self._columns[name])]

    def _coefficients(
        self, at: list[int], products: Float[np.ndarray, "folds columns labels"]
    ) -> Float[np.ndarray, "folds used labels"]:
        """For each fold, from all the others."""
        squares, products = self._squares[:, at][:, :, at], products[:, at]
        ridge = _RIDGE * len(self._design) * np.eye(len(at))
        return np.linalg.solve(squares.sum(0) - squares + ridge, products.sum(0) - products)

    def _explained(
        self, features: Sequence[str], products: Float[np.ndarray, "folds columns labels"]
    ) -> float:
        """The part of the held-out sum of squares that the fit takes away."""
        at = self._at(features)
        weights, squares = self._coefficients(at, products), self._squares[:, at][:, :, at]
        return float((weights * (2 * products[:, at] - squares @ weights)).sum())


def nearest_others(
    values: Float[np.ndarray, " rows"],
    along: Float[np.ndarray, " rows"],
    group: Int[np.ndarray, " rows"],
    cluster: Int[np.ndarray, " rows"],
) -> Float[np.ndarray, " rows"]:
    """For each row, the mean value of the few other clusters of its group that lie nearest
    `along` a line, on either side. NaN with none."""
    known, means = np.isfinite(values), np.full(len(values), np.nan)
    keys, cell = np.unique((group * (cluster.max() + 1) + cluster)[known], return_inverse=True)
    value, place = (np.bincount(cell, side[known]) / np.bincount(cell) for side in (values, along))
    order = np.lexsort((place, groups := keys // (cluster.max() + 1)))
    sums, at = np.r_[0, value[order].cumsum()], order.argsort()
    first = np.maximum(at - _NEIGHBOURS, np.searchsorted(groups, groups))
    end = np.minimum(at + _NEIGHBOURS + 1, np.searchsorted(groups, groups, "right"))
    others = np.where(end - first > 1, end - first - 1, np.nan)
    means[known] = ((sums[end] - sums[first] - value) / others)[cell]
    return means


def standardised(values: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows varying"]:
    """The columns that vary, with what is unknown at their mean."""
    varying = values[:, np.fmax.reduce(values) > np.fmin.reduce(values)].astype(float)
    known = np.isfinite(varying)
    centred = np.where(known, varying - varying.sum(0, where=known) / known.sum(0), 0)
    return centred / np.sqrt(np.square(centred).mean(0))


def within(
    values: Float[np.ndarray, "rows *columns"], owner: Int[np.ndarray, " rows"]
) -> Float[np.ndarray, "rows *columns"]:
    """Each row less the mean of its owner's rows. No value may be missing."""
    counts, left = np.bincount(owner).clip(1), np.array(values, float, order="F")
    for column in left.T if left.ndim > 1 else [left]:
        column -= (np.bincount(owner, column) / counts).take(owner)
    return left
