"""One fit: a regression, with the intervals and the trust that its own held-out errors earn.

The regression is kernel ridge. On the released scores it does as well as boosted trees, in a
fraction of the time. scikit-learn fits it, and what it finds is kept as plain arrays.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.auditing.stand_in.inputs import Column, Inputs
from jaxfid.auditing.stand_in.trust import Trust, calibrate_trust
from jaxfid.auditing.top import Mask
from jaxfid.config.settings import StandInSettings
from jaxfid.stats.bootstrap import mean_over
from jaxfid.stats.held_out import folds_of

_LANDMARKS = 64
#: The kernel's sharpness, and the weight of the linear terms beside it, on standardised columns.
_SHARPNESS, _LINEAR = 0.5, 0.1
_PENALTIES = np.logspace(-3, 2, 6)
#: More segments than this teach little more, so a large audit's others only calibrate.
_ENOUGH, _LEAST_PROMPTS = 4000, 100
#: No segment's expected error is less than this share of the mean error.
_LEAST_ERROR = 0.1


@dataclass(frozen=True)
class Regression:
    """A linear term for every column, and a Gaussian bump around each landmark."""

    centre: Float[np.ndarray, " columns"]
    factor: Float[np.ndarray, " columns"]
    slopes: Float[np.ndarray, " columns"]
    #: Standardised plain columns, as the kernel sees them.
    landmarks: Float[np.ndarray, "landmarks plain"]
    heights: Float[np.ndarray, " landmarks"]
    sharpness: float
    intercept: float

    def predict(self, inputs: Inputs) -> Column:
        x = _standardised(np.hstack([inputs.plain, inputs.products]), self.centre, self.factor)
        plain, marks = x[:, : inputs.plain.shape[1]], self.landmarks
        distances = np.square(plain).sum(1)[:, None] - 2 * plain @ marks.T + np.square(marks).sum(1)
        return self.intercept + x @ self.slopes + np.exp(-self.sharpness * distances) @ self.heights


@dataclass(frozen=True)
class Errors:
    """A conformal interval reaches `multiple` times the expected error to each side."""

    weights: Float[np.ndarray, " sizes"]
    least: float
    multiple: float

    def expected(self, inputs: Inputs, predicted: Column) -> Column:
        return np.maximum(_sizes(inputs, predicted) @ self.weights, self.least)


@dataclass(frozen=True)
class Fit:
    regression: Regression
    errors: Errors
    trust: Trust

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        target: Column,
        cluster: Int[np.ndarray, " segments"],
        settings: StandInSettings,
        whole: Int[np.ndarray, " prompts"],
    ) -> "Fit":
        """`whole` are the prompts that have all of their segments among the inputs."""
        regression, held_out = _regress_and_try(inputs, target, cluster)
        prompts = len(np.unique(cluster[np.isfinite(target)]))
        errors = _calibrate_errors(inputs, held_out, target, settings.coverage, prompts)
        # A repeated prompt is no further evidence.
        distinct = inputs.prompt[np.unique(cluster, return_index=True)[1]]
        counted = np.isin(inputs.prompt, np.intersect1d(distinct, whole))
        expected = errors.expected(inputs, held_out)
        marks = calibrate_trust(inputs, held_out, expected, target, settings.precision, counted)
        return cls(regression, errors, marks)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Fit":
        def arrays(part: str) -> dict[str, Any]:
            return {k: np.array(v) if isinstance(v, list) else v for k, v in saved[part].items()}

        parts = Regression(**arrays("regression")), Errors(**arrays("errors"))
        return cls(*parts, Trust(**saved["trust"]))

    def to_json(self) -> dict[str, Any]:
        return {
            name: {key: np.asarray(value).tolist() for key, value in vars(part).items()}
            for name, part in vars(self).items()
        }

    def estimate(self, inputs: Inputs, whole: Int[np.ndarray, " prompts"]) -> pd.DataFrame:
        predicted = self.regression.predict(inputs)
        error = self.errors.expected(inputs, predicted)
        reach = self.errors.multiple * error
        marks = self.trust.marks(inputs, predicted, error)
        for name in ("trusted", "trusted_overall"):
            marks[name] &= np.isin(inputs.prompt, whole)
        columns = {"predicted": predicted, "lo": predicted - reach, "hi": predicted + reach}
        return pd.DataFrame(columns | marks)


def regress(inputs: Inputs, target: Column, cluster: Int[np.ndarray, " segments"]) -> Regression:
    """Segments of unknown `target` teach nothing."""
    rows = _teaching(target, cluster)
    return _solved(inputs[rows], target[rows], cluster[rows], folds=2)[0]


def _regress_and_try(
    inputs: Inputs, target: Column, cluster: Int[np.ndarray, " segments"]
) -> tuple[Regression, Column]:
    """With a prediction for each segment, from a fit that had no true value of its prompt."""
    rows, held_out = _teaching(target, cluster), np.empty(len(target))
    # Where many prompts are to spare, these folds need only choose the penalty.
    folds = 2 if rows.sum() < np.isfinite(target).sum() / 2 else 5
    regression, held_out[rows] = _solved(inputs[rows], target[rows], cluster[rows], folds)
    held_out[~rows] = regression.predict(inputs[~rows])
    return regression, held_out


def _teaching(target: Column, cluster: Int[np.ndarray, " segments"]) -> Mask:
    """The segments of prompts drawn at random, until they hold enough true values."""
    order = folds_of(cluster, len(cluster), seed=1)
    known = np.bincount(order, np.isfinite(target))
    wanted = (np.cumsum(known) - known < _ENOUGH) | (np.cumsum(known > 0) <= _LEAST_PROMPTS)
    return (wanted & (known > 0))[order]


def _solved(
    inputs: Inputs, target: Column, cluster: Int[np.ndarray, " segments"], folds: int
) -> tuple[Regression, Column]:
    from sklearn import config_context  # It is slow to import.
    from sklearn.kernel_approximation import Nystroem

    known, raw = np.isfinite(target), np.hstack([inputs.plain, inputs.products])
    centre = np.nan_to_num(mean_over(raw))
    spread = _standardised(raw, centre, np.ones_like(centre)).std(0)
    varies = spread > 1e-9 * np.abs(centre)
    factor = np.divide(1, spread, out=np.zeros_like(spread), where=varies)
    x, width = _standardised(raw, centre, factor), inputs.plain.shape[1]
    sharpness = _SHARPNESS / max(int(varies[:width].sum()), 1)
    kernel = Nystroem(gamma=sharpness, n_components=min(_LANDMARKS, len(x)), random_state=0)

    fold, held_out = folds_of(cluster, folds, seed=0), np.empty((len(x), len(_PENALTIES)))
    with config_context(assume_finite=True, skip_parameter_validation=True):
        design = np.hstack([_LINEAR * x, kernel.fit_transform(x[:, :width])])
        for held in (fold == number for number in np.unique(fold)):
            weights, intercepts = _ridge(design[known & ~held], target[known & ~held], _PENALTIES)
            held_out[held] = design[held] @ weights.T + intercepts
        best = np.square(held_out - target[:, None])[known].sum(0).argmin()
        (weights,), (intercept,) = _ridge(design[known], target[known], _PENALTIES[[best]])
    slopes, bumps = np.split(weights, [x.shape[1]])
    regression = Regression(
        centre=centre,
        factor=factor,
        slopes=_LINEAR * slopes,
        landmarks=kernel.components_,
        heights=kernel.normalization_.T @ bumps,
        sharpness=sharpness,
        intercept=float(intercept),
    )
    return regression, held_out[:, best]


def _ridge(
    x: Float[np.ndarray, "segments terms"], y: Column, penalties: Float[np.ndarray, " penalties"]
) -> tuple[Float[np.ndarray, "penalties terms"], Float[np.ndarray, " penalties"]]:
    """The weights and the intercept under each penalty. A copy of y for each takes one pass."""
    from sklearn.linear_model import ridge_regression

    centre, copies = x.mean(0), np.tile(y[:, None] - y.mean(), len(penalties))
    weights = ridge_regression(x - centre, copies, penalties, solver="cholesky", check_input=False)
    weights = weights.reshape(len(penalties), -1)
    return weights, y.mean() - weights @ centre


def _standardised(
    raw: Float[np.ndarray, "segments columns"],
    centre: Float[np.ndarray, " columns"],
    factor: Float[np.ndarray, " columns"],
) -> Float[np.ndarray, "segments columns"]:
    """What is unknown stands at the mean."""
    x = (raw - centre) * factor
    x[np.isnan(x)] = 0
    return x


def _calibrate_errors(
    inputs: Inputs, held_out: Column, target: Column, coverage: float, prompts: int
) -> Errors:
    """From predictions that were made without their size prompts."""
    from sklearn.linear_model import LinearRegression  # It is slow to import.

    known = np.isfinite(target)
    sizes, errors = _sizes(inputs, held_out)[known], np.abs(target - held_out)[known]
    weights = LinearRegression(positive=True, fit_intercept=False).fit(sizes, errors).coef_
    least = max(_LEAST_ERROR * errors.mean(), 1e-12)
    # Prompts are exchangeable and their segments are not, so prompts count in the correction.
    level = min(coverage * (1 + 1 / prompts), 1)
    multiple = np.quantile(errors / np.maximum(sizes @ weights, least), level, method="higher")
    return Errors(weights, float(least), float(multiple))


def _sizes(inputs: Inputs, predicted: Column) -> Float[np.ndarray, "segments sizes"]:
    size, prompt = np.abs(predicted), inputs.prompt
    prompt_mean = np.bincount(prompt, size)[prompt] / np.bincount(prompt)[prompt]
    lean = np.abs(np.nan_to_num(inputs.lean))
    return np.column_stack([np.ones_like(size), size, np.sqrt(size), prompt_mean, lean])
