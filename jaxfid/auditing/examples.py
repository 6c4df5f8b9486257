"""The single prompts that a report shows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.signals.outputs import PRED
from jaxfid.signals.response import SOURCES
from jaxfid.study.fidelity import Comparison
from jaxfid.study.old import for_chosen_label, on_sampled_scale
from jaxfid.study.study import Study

_MOST_SIDES = 3


class Case(NamedTuple):
    """A row, and the models that are shown side by side on it."""

    row: int
    models: Sequence[str]


def first_cases(study: Study, count: int) -> list[Case]:
    """For a run with no target: the first rows that have text and attributions."""
    rows = study.segments.dropna(subset="text")["row"].unique()[:count]
    return [Case(row, list(study.models)[:_MOST_SIDES]) for row in rows.tolist()]


def disagreements(comparison: Comparison, candidate: str, target: str, count: int) -> list[Case]:
    """The prompts on which the two differ most."""
    gaps = pd.Series(disagreement(comparison, candidate, target)).dropna()
    rows = comparison.study.prompts["row"].iloc[gaps.nlargest(count).index]
    return [Case(row, (target, candidate)) for row in rows.tolist()]


def disagreement(
    comparison: Comparison, candidate: str, target: str
) -> Float[np.ndarray, " prompts"]:
    """The RMS gap between attributions, once each model's are on a unit scale; with none, that
    between log-odds. Among many labels, it is about the one that the target chose."""
    study = for_chosen_label(on_sampled_scale(comparison.study, target), target)
    metric = comparison.attribution
    x, y = (
        study.sources(name) if metric == SOURCES else study.models[name].attribution
        for name in (candidate, target)
    )
    if not np.isfinite(x + y).any():
        x, y = (study.models[name].log_odds for name in (candidate, target))
        metric = PRED
    table = pd.DataFrame({"x": x, "y": y}, index=comparison.prompt_of(metric)).dropna()
    scaled = table / np.sqrt((table**2).mean())
    errors = np.sqrt(((scaled["x"] - scaled["y"]) ** 2).groupby(level=0).mean())
    return errors.reindex(range(len(study.answers))).to_numpy(float)
