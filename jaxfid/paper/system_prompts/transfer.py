"""Prompt transfer: what a donor's best prompt does to a recipient's answers."""

from collections.abc import Callable
from contextlib import suppress
from itertools import product

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.paper.analyses.answers import correctness
from jaxfid.paper.analyses.base import Unavailable, need_answers
from jaxfid.paper.system_prompts.columns import estimate
from jaxfid.paper.system_prompts.conditions import Conditions
from jaxfid.paper.system_prompts.prompts import best_of
from jaxfid.stats.bootstrap import mean_over, weighted_mean
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import ModelScores

#: A value for each prompt, from a model's scores before and after; NaN where either has none.
Contrast = Callable[[ModelScores, ModelScores], Float[np.ndarray, " prompts"]]


def need_donors(conditions: Conditions) -> list[str]:
    if not conditions.donors:
        raise Unavailable("it needs a model's best prompt, and there is none")
    return conditions.donors


def accuracy_change(conditions: Conditions) -> pd.DataFrame:
    return _cells(conditions, _gain(conditions)).drop(columns="draws")


def agreement(conditions: Conditions) -> pd.DataFrame:
    return _cells(conditions, _kept(conditions)).drop(columns="draws")


def means(conditions: Conditions) -> pd.DataFrame:
    """Each matrix's mean off its diagonal, and on it. All cells share the resamples."""
    contrasts, lines = {"share of answers kept": _kept(conditions)}, []
    with suppress(Unavailable):
        contrasts = {"change in accuracy": _gain(conditions)} | contrasts
    for measure, contrast in contrasts.items():
        cells = _cells(conditions, contrast).dropna(subset="value")
        own = cells["donor"] == cells["recipient"]
        for whose, chosen in {"another model's": cells[~own], "its own": cells[own]}.items():
            if len(chosen):
                n = int(chosen["n"].min())
                lines.append(
                    {"measure": measure, "whose_prompt": whose}
                    | estimate(mean_over(np.stack(list(chosen["draws"]))), n)
                    | {"cells": len(chosen), "n": n, "coverage": chosen["coverage"].min()}
                )
    if not lines:
        raise Unavailable("no model chose a label under both prompts")
    return pd.DataFrame(lines)


def _gain(conditions: Conditions) -> Contrast:
    study = conditions.baseline
    need_answers(Comparison(study))
    return lambda old, new: correctness(study, new) - correctness(study, old)


def _kept(conditions: Conditions) -> Contrast:
    if not conditions.baseline.task.labels:
        raise Unavailable("it needs a task with labels")
    return lambda old, new: np.where(
        np.isnan(old.choice + new.choice), np.nan, old.choice == new.choice
    )


def _cells(conditions: Conditions, contrast: Contrast) -> pd.DataFrame:
    study, lines = conditions.baseline, []
    for donor, recipient in product(need_donors(conditions), study.models):
        steered = conditions.studies[best_of(donor)].models[recipient]
        values = contrast(study.models[recipient], steered)
        n = int(np.isfinite(values).sum())
        draws = weighted_mean(values, study.cluster, study.weights)
        lines.append(
            {"donor": donor, "recipient": recipient}
            | estimate(draws, n)
            | {"n": n, "coverage": n / len(values), "draws": draws}
        )
    return pd.DataFrame(lines)
