"""Fits an audit's stand-in, and tries it on five folds of prompts, each from the other four.

All that a fit chooses, from its penalty to its threshold of trust, it chooses without the fold
that it is judged on.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.auditing.stand_in.fit import Fit, regress
from jaxfid.auditing.stand_in.inputs import Column, Inputs, Layout, Reader, kind_tag
from jaxfid.auditing.stand_in.predictor import (
    Predictor,
    Recipe,
    estimates_table,
    usable,
    whole_prompts,
)
from jaxfid.auditing.stand_in.trust import Audited, hits, prompt_traits
from jaxfid.auditing.top import Kind, Mask, segment_kinds
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings, StandInSettings
from jaxfid.core.errors import unknown
from jaxfid.runtime.remembered import remembered
from jaxfid.signals.outputs import ATTR
from jaxfid.stats.bootstrap import FEWEST_PROMPTS, Draws, Weights, interval, weighted_mean
from jaxfid.stats.held_out import folds_of
from jaxfid.stats.shares import Estimate, paired_difference, share_of
from jaxfid.study.fidelity import Comparison


class Declined(NamedTuple):
    """Why the audit cannot support a stand-in. `prompts` have attributions, where too few do."""

    code: Literal["no_ablations", "sampled", "few_prompts", "no_signal", "constant"]
    prompts: int = 0


class Performance(NamedTuple):
    """Of a fit to these models' signals. `lead` is how far the stand-in is ahead of it."""

    models: list[str]
    r2: Estimate
    lead: Estimate = Estimate()


class Trusted(NamedTuple):
    """`share` is of all the audit's distinct prompts, also of those that have no estimate. `right`
    is of the trusted ones whose own top segment is known."""

    share: float
    right: Estimate


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """With one call to the target for each prompt, or with none."""

    n: int
    prompts: int
    stand_in: Performance
    single_model: Performance
    no_model: Performance
    #: The share of the true values that the intervals hold, and their median reach to each side.
    covered: float
    half_width: float
    trusted: Trusted
    trusted_overall: Trusted
    #: What each fold set aside. They may differ on a kind that barely dominates.
    dominant: set[Kind | None]


@dataclass(frozen=True, eq=False)
class Trained:
    predictor: Predictor
    #: A line for each of the target's segments, from a fit that did not see its prompt.
    estimates: pd.DataFrame
    #: By the number of calls.
    held_out: dict[int, HeldOut]
    #: The share of the segments that have a true value and a candidate's signal.
    learnt_share: float
    #: The candidates that are not known to be open, since ablating them costs what it saves.
    left_out: list[str]


def check_models(settings: Settings, names: Sequence[str]) -> None:
    """Before any work, since the stand-in is fitted last."""
    candidates = [name for name in names if name != settings.target]
    for name in settings.stand_in.models if settings.target else ():
        if name not in candidates:
            raise unknown("candidate in stand_in.models", name, candidates)


def fit_stand_in(
    comparison: Comparison,
    settings: Settings,
    entries: Mapping[str, ModelSettings],
    plugged_in: Sequence[str] = (),
) -> Trained | Declined:
    """`entries` are the models' settings, and `plugged_in` the caller's own functions."""
    target, promises = comparison.target or "", settings.stand_in
    study = comparison.study.on_choice_of(target)
    if study.segments.empty:
        return Declined("no_ablations")
    if study.models[target].sampled:
        return Declined("sampled")
    reader, wanted = Reader(study, comparison.baseline(ATTR).features), study.applies(target)
    layout, left_out = _layout(reader, target, promises.models)
    # A bound is no value to learn from, or to be judged by.
    listed = study.models[target].attribution
    truth, learnt = np.where(np.isfinite(listed), listed, np.nan), np.isfinite(listed)
    if layout.signals:
        learnt &= reader.informed(layout)
    if (prompts := len(np.unique(study.cluster[study.owner[learnt]]))) < FEWEST_PROMPTS:
        return Declined("few_prompts", prompts)
    if not layout.signals:
        return Declined("no_signal")
    if np.ptp(truth[learnt]) == 0:
        return Declined("constant")

    trial, fits, estimates, held_out = _Trial(reader, layout, target, truth, promises), {}, {}, {}
    # Where the candidates are read on the label that the target chose, that takes a call.
    for calls in [1, 0] if study.objective.chosen is None else [1]:
        fits[calls], estimates[calls], held_out[calls] = trial.run(calls)
    table = estimates_table(study, estimates, asked=True)
    table.insert(table.columns.get_loc("calls"), "actual", truth)
    traits = prompt_traits(reader, layout, wanted)
    traits[f"readout of {target}"] = study.models[target].log_odds
    predictor = Predictor(
        target,
        Recipe.of(comparison.study, [*layout.signals, target], settings, entries, plugged_in),
        layout,
        fits,
        Audited.of(study, traits, np.isin(range(len(study.prompts)), study.owner[wanted])),
        {"coverage": promises.coverage, "precision": promises.precision},
    )
    table = table[wanted].reset_index(drop=True)
    return Trained(predictor, table, held_out, learnt.sum() / wanted.sum(), left_out)


def _layout(reader: Reader, target: str, named: Sequence[str]) -> tuple[Layout, list[str]]:
    """With the candidates that were left out."""
    models = reader.study.models
    candidates = [name for name in models if name != target and (name in named or not named)]
    candidates = [name for name in candidates if not models[name].sampled]
    layout = reader.layout(candidates, reader.study.applies(target))
    closed = [
        name
        for name in layout.signals
        if not models[name].info.open_weights
        and models[name].info.facts.kind in ("api", "published")
    ]
    if named or len(closed) == len(layout.signals):
        return layout, []
    return layout.only([name for name in layout.signals if name not in closed]), closed


class _Trial:
    """The stand-in against the same fit to its best single model, and to no model."""

    def __init__(
        self, reader: Reader, layout: Layout, target: str, truth: Column, settings: StandInSettings
    ) -> None:
        self.reader, self.layout, self.target, self.truth = reader, layout, target, truth
        self.settings, self.kinds = settings, segment_kinds(reader.study)

    def run(self, calls: int) -> tuple[Fit, pd.DataFrame, HeldOut]:
        """The fit to all prompts, the held-out estimates by segment, and how good those are."""
        reader, layout, study = self.reader, self.layout, self.reader.study
        wanted = study.applies(self.target)
        called = study.models[self.target].log_odds if calls else None
        kinds = {kind_tag(kind): members for kind, members in self.kinds.items()}
        everything = replace(reader.inputs(layout, called), kinds=kinds)
        rows = usable(reader.informed(layout) & wanted, everything, calls)
        inputs, truth = everything[rows], self.truth[rows]
        cluster, whole = study.cluster[inputs.prompt], whole_prompts(study, wanted, rows)
        fold = folds_of(study.cluster, seed=study.bootstrap.seed)[inputs.prompt]
        folds = [fold == number for number in np.unique(fold)]
        estimates, tags, fit = remembered(
            _cross_fitted, inputs, truth, cluster, folds, self.settings, whole
        )
        predicted, known = estimates["predicted"].to_numpy(), np.isfinite(truth)
        draws = _r2_draws(predicted, truth, cluster, study.weights)
        prompts = len(np.unique(cluster[known]))

        def r2(draws: Draws) -> Estimate:
            low, high = interval(draws, prompts)
            return Estimate(float(draws[0]), float(low), float(high), prompts)

        def rival(models: list[str]) -> Performance:
            theirs = draws
            if models != list(layout.signals):
                fewer = reader.inputs(layout.only(models), called)[rows]
                guessed = remembered(_cross_predicted, fewer, truth, cluster, folds)
                theirs = _r2_draws(guessed, truth, cluster, study.weights)
            return Performance(models, r2(theirs), paired_difference(draws - theirs, prompts))

        def trusted(mark: str, among: Mask) -> Trusted:
            distinct = inputs.prompt[np.unique(cluster, return_index=True)[1]]
            marked = np.intersect1d(distinct, inputs.prompt[estimates[mark].to_numpy()])
            right = share_of(hits(inputs.prompt, predicted, truth, among)[marked], marked)
            return Trusted(len(marked) / (study.cluster.max() + 1), right)

        low, high = (estimates[end].to_numpy()[known] for end in ("lo", "hi"))
        by_tag = {kind_tag(kind): kind for kind in self.kinds}
        held_out = HeldOut(
            n=int(known.sum()),
            prompts=prompts,
            stand_in=Performance(list(layout.signals), r2(draws)),
            single_model=rival([_closest(reader, layout, truth, rows)]),
            no_model=rival([]),
            covered=((low <= truth[known]) & (truth[known] <= high)).mean(),
            half_width=np.median(high - low) / 2,
            trusted=trusted("trusted", ~estimates["dominant"].to_numpy()),
            trusted_overall=trusted("trusted_overall", np.ones(len(truth), bool)),
            dominant={by_tag[tag] if tag else None for tag in tags},
        )
        return fit, estimates.set_axis(np.flatnonzero(rows)), held_out


def _cross_fitted(
    inputs: Inputs,
    truth: Column,
    cluster: Int[np.ndarray, " segments"],
    folds: list[Mask],
    settings: StandInSettings,
    whole: Int[np.ndarray, " prompts"],
) -> tuple[pd.DataFrame, set[str | None], Fit]:
    """The held-out estimates, the dominant kind in each fold, and the fit to all prompts."""
    parts, tags = [], set()
    for held in folds:
        fit = Fit.of(inputs[~held], truth[~held], cluster[~held], settings, whole)
        tags.add(fit.trust.dominant)
        parts.append(fit.estimate(inputs[held], whole).set_axis(np.flatnonzero(held)))
    return pd.concat(parts).sort_index(), tags, Fit.of(inputs, truth, cluster, settings, whole)


def _cross_predicted(
    inputs: Inputs, truth: Column, cluster: Int[np.ndarray, " segments"], folds: list[Mask]
) -> Column:
    predicted = np.empty(len(truth))
    for held in folds:
        predicted[held] = regress(inputs[~held], truth[~held], cluster[~held]).predict(inputs[held])
    return predicted


def _r2_draws(
    predicted: Column, target: Column, cluster: Int[np.ndarray, " segments"], weights: Weights
) -> Draws:
    """One less the share of the variance that is left. A wrong scale or sign counts against it."""
    centred = target - np.nanmean(target)
    error, square, mean = (
        weighted_mean(terms, cluster, weights)
        for terms in (np.square(predicted - target), np.square(centred), centred)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        draws = 1 - error / (square - mean**2)
    return np.where(np.isfinite(draws), draws, np.nan)


def _closest(reader: Reader, layout: Layout, truth: Float[np.ndarray, " rows"], rows: Mask) -> str:
    """The candidate whose signal follows the attributions best, with their sign or without.

    It is chosen on all prompts, which can only flatter it beside the stand-in.
    """

    def closeness(model: str) -> float:
        signals, best = reader.signals(model), 0.0
        for name in layout.signals[model]:
            values = signals[name][rows]
            for x, y in ((values, truth), (np.abs(values), np.abs(truth))):
                both = np.isfinite(x + y)
                if both.any() and x[both].std() > 0 and y[both].std() > 0:
                    best = max(best, np.corrcoef(x[both], y[both])[0, 1] ** 2 * both.mean())
        return best

    return max(layout.signals, key=closeness)
