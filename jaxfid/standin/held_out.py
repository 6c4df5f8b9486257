"""Five folds of prompts, each estimated from the other four.

All that a fit chooses, from its penalty to its threshold of trust, it chooses without the fold
that it is judged on.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.config.settings import StandInSettings
from jaxfid.runtime.remembered import remembered
from jaxfid.standin import figures
from jaxfid.standin.fit import Fit
from jaxfid.standin.inputs import Column, Inputs, Layout, Mask, Reader
from jaxfid.standin.predictor import usable, whole_prompts
from jaxfid.standin.regression import regress
from jaxfid.stats.held_out import folds_of


@dataclass(frozen=True)
class HeldOut:
    """`estimates` are indexed by segment, and `fit` is to all prompts."""

    estimates: pd.DataFrame
    lines: list[dict[str, object]]
    fit: Fit


def hold_out(
    reader: Reader, layout: Layout, target: str, calls: int, settings: StandInSettings
) -> HeldOut:
    study, wanted = reader.study, reader.study.applies(target)
    called = study.models[target].log_odds if calls else None
    everything = reader.inputs(layout, called)
    rows = usable(reader.informed(layout) & wanted, everything, calls)
    inputs, truth = everything[rows], attributions_of(reader, target)[rows]
    cluster, whole = study.cluster[inputs.prompt], whole_prompts(study, wanted, rows)
    fold = folds_of(study.cluster, seed=study.bootstrap.seed)[inputs.prompt]
    held = [fold == number for number in np.unique(fold)]

    estimates, places, fit = remembered(_fitted, inputs, truth, cluster, held, settings, whole)
    estimates = estimates.set_axis(np.flatnonzero(rows))

    def from_only(models: list[str]) -> Column:
        if models == list(layout.signals):
            return estimates["predicted"].to_numpy()
        fewer = reader.inputs(layout.only(models), called)[rows]
        return remembered(_predicted, fewer, truth, cluster, held)

    rivals = {
        figures.STAND_IN: list(layout.signals),
        figures.SINGLE: [_closest(reader, layout, truth, rows)],
        figures.NO_MODEL: [],
    }
    known = np.isfinite(truth)
    counts = {"n": int(known.sum()), "prompts": len(np.unique(cluster[known]))}
    draws = {
        name: figures.r2_draws(from_only(models), truth, cluster, study.weights)
        for name, models in rivals.items()
    }
    lines: list[dict[str, object]] = []
    for name, models in rivals.items():
        line: dict[str, object] = {"predictor": name, "calls": calls, **counts}
        line["models"] = ", ".join(models) or None
        line |= figures.columns_of("r2", draws[name], counts["prompts"])
        if name == figures.STAND_IN:
            line |= {"coverage": settings.coverage, "precision": settings.precision}
            line |= figures.of_intervals(estimates, truth)
            line |= figures.of_trust(
                estimates, truth, inputs.prompt, cluster, study.cluster.max() + 1
            )
            line["dominant"] = _named(places)
        else:
            lead = draws[figures.STAND_IN] - draws[name]
            line |= figures.columns_of("lead", lead, counts["prompts"])
        lines.append(line)
    return HeldOut(estimates, lines, fit)


def attributions_of(reader: Reader, target: str) -> Column:
    """As the target listed them. A bound is no value to learn from, or to be judged by."""
    values = reader.study.models[target].attribution
    return np.where(np.isfinite(values), values, np.nan)


def _fitted(
    inputs: Inputs,
    truth: Column,
    cluster: Int[np.ndarray, " segments"],
    held: list[Mask],
    settings: StandInSettings,
    whole: Int[np.ndarray, " prompts"],
) -> tuple[pd.DataFrame, set[str | None], Fit]:
    """The held-out estimates, the dominant place in each fold, and the fit to all prompts."""
    parts, places = [], set()
    for own in held:
        fit = Fit.of(inputs[~own], truth[~own], cluster[~own], settings, whole)
        places.add(fit.trust.dominant)
        parts.append(fit.estimate(inputs[own], whole).set_axis(np.flatnonzero(own)))
    return pd.concat(parts).sort_index(), places, Fit.of(inputs, truth, cluster, settings, whole)


def _predicted(
    inputs: Inputs, truth: Column, cluster: Int[np.ndarray, " segments"], held: list[Mask]
) -> Column:
    predicted = np.empty(len(truth))
    for own in held:
        predicted[own] = regress(inputs[~own], truth[~own], cluster[~own]).predict(inputs[own])
    return predicted


def _named(places: set[str | None]) -> str | None:
    """The folds may differ on a place that holds the top segment in about half of the prompts."""
    named = " or ".join(sorted(filter(None, places)))
    if not named:
        return None
    return f"the {named} segment (in some folds)" if None in places else f"the {named} segment"


def _closest(reader: Reader, layout: Layout, truth: Float[np.ndarray, " rows"], rows: Mask) -> str:
    """The candidate whose signal follows the attributions best, with their sign or without.

    It is chosen on all prompts, which can only flatter it beside the stand-in.
    """

    def closeness(model: str) -> float:
        own, best = reader.signals(model), 0.0
        for name in layout.signals[model]:
            values = own[name][rows]
            for x, y in ((values, truth), (np.abs(values), np.abs(truth))):
                both = np.isfinite(x + y)
                if both.any() and x[both].std() > 0 and y[both].std() > 0:
                    best = max(best, np.corrcoef(x[both], y[both])[0, 1] ** 2 * both.mean())
        return best

    return max(layout.signals, key=closeness)
