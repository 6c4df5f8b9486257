"""One fit: a regression, with the intervals that its own held-out errors earn.

The regression is kernel ridge. On the released scores it does as well as boosted trees, in a
fraction of the time.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.auditing.stand_in.inputs import Column, Inputs
from jaxfid.auditing.top import Mask
from jaxfid.stats.bootstrap import mean_over
from jaxfid.stats.held_out import assign_folds

_LANDMARKS = 64
#: The kernel's sharpness, and the weight of the linear terms beside it, on standardised columns.
_SHARPNESS, _LINEAR = 0.5, 0.1
_PENALTIES = np.logspace(-3, 2, 6)
#: More segments than this teach little more, so a large audit's others only calibrate.
_ENOUGH, _LEAST_PROMPTS = 4000, 100
#: No segment's expected error is less than this share of the mean error.
_LEAST_ERROR = 0.1


@dataclass(frozen=True)
class Truth:
    """What the audit measured of the target, for each segment."""

    #: NaN where unknown.
    attribution: Column
    #: Near-copies of a prompt have one number, and so share a fold.
    cluster: Int[np.ndarray, " segments"]
    #: Whether the target's label on the prompt is known to be wrong.
    wrong: Mask

    @property
    def known(self) -> Mask:
        return np.isfinite(self.attribution)

    def __getitem__(self, rows: Mask) -> "Truth":
        return Truth(self.attribution[rows], self.cluster[rows], self.wrong[rows])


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
        bumps = _kernel(x[:, : inputs.plain.shape[1]], self.landmarks, self.sharpness)
        return self.intercept + x @ self.slopes + bumps @ self.heights


@dataclass(frozen=True)
class Errors:
    """A conformal interval reaches `multiple` times the expected error to each side."""

    weights: Float[np.ndarray, " sizes"]
    least: float
    multiple: float


@dataclass(frozen=True)
class Fit:
    regression: Regression
    errors: Errors

    @classmethod
    def of(cls, inputs: Inputs, truth: Truth, coverage: float) -> "Fit":
        regression, held_out = regress(inputs, truth)
        return cls(regression, _calibrate_errors(inputs, held_out, truth, coverage))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Fit":
        def arrays(part: str) -> dict[str, Any]:
            return {k: np.array(v) if isinstance(v, list) else v for k, v in saved[part].items()}

        return cls(Regression(**arrays("regression")), Errors(**arrays("errors")))

    def to_json(self) -> dict[str, Any]:
        return {
            name: {key: np.asarray(value).tolist() for key, value in vars(part).items()}
            for name, part in vars(self).items()
        }

    def estimate(self, inputs: Inputs) -> pd.DataFrame:
        predicted = self.regression.predict(inputs)
        expected = np.maximum(_sizes(inputs, predicted) @ self.errors.weights, self.errors.least)
        reach = self.errors.multiple * expected
        return pd.DataFrame(
            {"predicted": predicted, "lo": predicted - reach, "hi": predicted + reach}
        )


def regress(inputs: Inputs, truth: Truth) -> tuple[Regression, Column]:
    """With a prediction for each segment, from a fit that had no true value of its prompt."""
    rows = _teaching(truth)
    held_out = np.empty(len(rows))
    # Where many prompts are to spare, these folds need only choose the penalty.
    folds = 2 if rows.sum() < truth.known.sum() / 2 else 5
    regression, held_out[rows] = _solved(inputs[rows], truth[rows], folds)
    held_out[~rows] = regression.predict(inputs[~rows])
    return regression, held_out


def _teaching(truth: Truth) -> Mask:
    """The segments of prompts drawn at random, until they hold enough true values."""
    order = assign_folds(truth.cluster, len(truth.cluster), seed=1)
    known = np.bincount(order, truth.known)
    wanted = (np.cumsum(known) - known < _ENOUGH) | (np.cumsum(known > 0) <= _LEAST_PROMPTS)
    return (wanted & (known > 0))[order]


def _solved(inputs: Inputs, truth: Truth, folds: int) -> tuple[Regression, Column]:
    target, known = truth.attribution, truth.known
    raw = np.hstack([inputs.plain, inputs.products])
    centre = np.nan_to_num(mean_over(raw))
    spread = _standardised(raw, centre, np.ones_like(centre)).std(0)
    varies = spread > 1e-9 * np.abs(centre)
    factor = np.divide(1, spread, out=np.zeros_like(spread), where=varies)
    x, width = _standardised(raw, centre, factor), inputs.plain.shape[1]
    sharpness = _SHARPNESS / max(int(varies[:width].sum()), 1)
    # Nyström's features: the bumps, whitened by the landmarks' own kernel.
    landmarks = x[np.random.RandomState(0).permutation(len(x))[:_LANDMARKS], :width]
    sizes, axes = np.linalg.eigh(_kernel(landmarks, landmarks, sharpness))
    whitening = axes / np.sqrt(sizes.clip(1e-12))
    bumps = _kernel(x[:, :width], landmarks, sharpness) @ whitening
    design = np.column_stack([np.ones(len(x)), _LINEAR * x, bumps])

    fold, held_out = assign_folds(truth.cluster, folds), np.empty((len(x), len(_PENALTIES)))
    terms = np.column_stack([design, target])
    parts = (terms[known & (fold == at)] for at in range(folds))
    sums = np.array([part.T @ part for part in parts])
    for at, others in enumerate(sums.sum(0) - sums):
        by_penalty = np.array([_ridge(others, penalty) for penalty in _PENALTIES])
        held_out[fold == at] = design[fold == at] @ by_penalty.T
    best = np.square(held_out - target[:, None])[known].sum(0).argmin()
    weights = _ridge(sums.sum(0), _PENALTIES[best])
    slopes, heights = _LINEAR * weights[1 : 1 + len(centre)], whitening @ weights[1 + len(centre) :]
    fitted = Regression(centre, factor, slopes, landmarks, heights, sharpness, float(weights[0]))
    return fitted, held_out[:, best]


def _ridge(sums: Float[np.ndarray, "sums sums"], penalty: float) -> Float[np.ndarray, " terms"]:
    """From the products of the terms and, last, the target. The intercept is first, and is free."""
    penalties = np.r_[0, np.full(len(sums) - 2, penalty)]
    return np.linalg.solve(sums[:-1, :-1] + np.diag(penalties), sums[:-1, -1])


def _kernel(
    x: Float[np.ndarray, "rows plain"], marks: Float[np.ndarray, "marks plain"], sharpness: float
) -> Float[np.ndarray, "rows marks"]:
    distances = np.square(x).sum(1)[:, None] - 2 * x @ marks.T + np.square(marks).sum(1)
    return np.exp(-sharpness * distances)


def _standardised(
    raw: Float[np.ndarray, "segments columns"],
    centre: Float[np.ndarray, " columns"],
    factor: Float[np.ndarray, " columns"],
) -> Float[np.ndarray, "segments columns"]:
    """What is unknown stands at the mean."""
    x = (raw - centre) * factor
    x[np.isnan(x)] = 0
    return x


def _calibrate_errors(inputs: Inputs, held_out: Column, truth: Truth, coverage: float) -> Errors:
    """Intervals that hold all of a prompt's values at once, and so whichever one a reader picks.

    The target's mistakes are harder to estimate, and are what people look at, so the intervals
    must reach the coverage among those too.
    """
    from scipy.optimize import nnls  # It is slow to import.

    known = truth.known
    sizes, errors = _sizes(inputs, held_out)[known], np.abs(truth.attribution - held_out)[known]
    weights = nnls(sizes, errors)[0]
    least = max(_LEAST_ERROR * errors.mean(), 1e-12)
    multiples = pd.Series(errors / np.maximum(sizes @ weights, least))
    prompt, truth = inputs.prompt[known], truth[known]

    def enough_for(among: Mask) -> float:
        worst = multiples[among].groupby(prompt[among]).max()
        level = min(coverage * (1 + 1 / len(np.unique(truth.cluster[among]))), 1)
        return float(np.quantile(worst, level, method="inverted_cdf"))

    multiple = max(enough_for(among) for among in (truth.known, truth.wrong) if among.any())
    return Errors(weights, float(least), multiple)


def _sizes(inputs: Inputs, predicted: Column) -> Float[np.ndarray, "segments sizes"]:
    size, prompt = np.abs(predicted), inputs.prompt
    prompt_mean = np.bincount(prompt, size)[prompt] / np.bincount(prompt)[prompt]
    lean = np.abs(np.nan_to_num(inputs.lean))
    return np.column_stack([np.ones_like(size), size, np.sqrt(size), prompt_mean, lean])
