"""Conformal intervals, which are wider where the stand-in's errors tend to be."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxfid.standin.inputs import Column, Inputs

#: No segment's expected error is less than this share of the mean error.
_LEAST_ERROR = 0.1


@dataclass(frozen=True)
class Errors:
    """An interval reaches `multiple` times the expected error to each side."""

    weights: Float[np.ndarray, " sizes"]
    least: float
    multiple: float

    def expected(self, inputs: Inputs, predicted: Column) -> Column:
        return np.maximum(_sizes(inputs, predicted) @ self.weights, self.least)


def calibrate(
    inputs: Inputs, held_out: Column, target: Column, coverage: float, prompts: int
) -> Errors:
    """From predictions that were made without their own prompts."""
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
    own, prompt = np.abs(predicted), inputs.prompt
    of_prompt = np.bincount(prompt, own)[prompt] / np.bincount(prompt)[prompt]
    lean = np.abs(np.nan_to_num(inputs.lean))
    return np.column_stack([np.ones_like(own), own, np.sqrt(own), of_prompt, lean])
