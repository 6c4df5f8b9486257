"""What a fit with no model reaches on a pair's rows, and what is left of the pair beyond it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxfid.core import Metric
from jaxfid.stats.agreement import Series, agree
from jaxfid.stats.bootstrap import Agreement, Weights
from jaxfid.stats.held_out import HeldOutRegression
from jaxfid.study.fidelity import Comparison


class Trial(NamedTuple):
    """Two series to compare, and the features that made the first or were taken from both."""

    x: Series
    y: Series
    features: list[str]


class Floor:
    """Of one metric. Fits to the same rows, one after another, share their regression."""

    def __init__(self, comparison: Comparison, metric: Metric) -> None:
        self._features, self._cluster = comparison.features(metric), comparison.cluster(metric)
        self._rows: Bool[np.ndarray, " rows"] | None = None

    def fit(
        self, target: Series, rows: Bool[np.ndarray, " rows"], among: Sequence[str] | None = None
    ) -> Trial:
        """The best held-out fit to the target on those rows."""
        features, predicted = self._regression_on(rows).best(target[rows], among)
        return Trial(spread(predicted, rows), target, features)

    def removed(
        self, features: list[str], x: Series, y: Series, rows: Bool[np.ndarray, " rows"]
    ) -> Trial:
        """Both models' values, less what the features explain of each."""
        if not features:
            return Trial(np.full_like(x, np.nan), y, features)
        regression = self._regression_on(rows)
        # What is left counts if it runs the way that the whole does.
        sign = np.copysign(1, ((x[rows] - x[rows].mean(0)) * y[rows]).sum())
        x, y = (spread(regression.without(features, one[rows]), rows) for one in (x, y))
        return Trial(sign * x, y, features)

    def figures(self, trials: Sequence[Trial], weights: Weights) -> pd.DataFrame:
        """Value, lo, hi, n and features."""
        table = explained(agree([(x, y) for x, y, _ in trials], self._cluster, weights))
        return table.assign(features=[", ".join(names) or None for _, _, names in trials])

    def _regression_on(self, rows: Bool[np.ndarray, " rows"]) -> HeldOutRegression:
        if self._rows is None or not np.array_equal(rows, self._rows):
            features = {name: values[rows] for name, values in self._features.items()}
            self._rows, self._regression = rows, HeldOutRegression(features, self._cluster[rows])
        return self._regression


def explained(found: Agreement) -> pd.DataFrame:
    """Value, lo, hi and n. Values that run against the target explain none of it."""
    table = pd.DataFrame(found.columns())
    table.loc[found.value("r") < 0, ["value", "lo"]] = 0.0
    table.loc[found.interval("r")[1] < 0, "hi"] = 0.0
    return table


def spread(values: np.ndarray, rows: Bool[np.ndarray, " rows"]) -> Series:
    whole = np.full((len(rows), *values.shape[1:]), np.nan)
    whole[rows] = values
    return whole
