"""One fit: a regression, with the intervals and the trust that its own held-out errors earn."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxfid.config.settings import StandInSettings
from jaxfid.standin import intervals, trust
from jaxfid.standin.inputs import Column, Inputs
from jaxfid.standin.regression import Regression, regress_and_try


@dataclass(frozen=True)
class Fit:
    regression: Regression
    errors: intervals.Errors
    trust: trust.Trust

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
        regression, held_out = regress_and_try(inputs, target, cluster)
        prompts = len(np.unique(cluster[np.isfinite(target)]))
        errors = intervals.calibrate(inputs, held_out, target, settings.coverage, prompts)
        # A repeated prompt is no further evidence.
        distinct = inputs.prompt[np.unique(cluster, return_index=True)[1]]
        counted = np.isin(inputs.prompt, np.intersect1d(distinct, whole))
        expected = errors.expected(inputs, held_out)
        marks = trust.calibrate(inputs, held_out, expected, target, settings.precision, counted)
        return cls(regression, errors, marks)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Fit":
        def arrays(part: str) -> dict[str, Any]:
            return {k: np.array(v) if isinstance(v, list) else v for k, v in saved[part].items()}

        parts = Regression(**arrays("regression")), intervals.Errors(**arrays("errors"))
        return cls(*parts, trust.Trust(**saved["trust"]))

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
