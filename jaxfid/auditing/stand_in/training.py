"""Fits an audit's stand-in, and tries it on five folds of prompts, each from the other four.

All that a fit chooses, from its penalty to its intervals, it chooses without the fold
that it is judged on.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from jaxfid.auditing.beyond import AgainstBaseline
from jaxfid.auditing.decision import OUTCOMES, Outcome
from jaxfid.auditing.stand_in.fit import Fit, Truth, regress
from jaxfid.auditing.stand_in.inputs import Column, Inputs, Layout, Reader, kind_tag
from jaxfid.auditing.stand_in.predictor import Predictor, Recipe, estimates_table, usable
from jaxfid.auditing.top import Kind, Mask, TopSegments, choices_among
from jaxfid.auditing.verdict import Verdict
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.core.errors import unknown
from jaxfid.runtime.remembered import remembered
from jaxfid.signals.outputs import ATTR
from jaxfid.stats.agreement import Series, agree
from jaxfid.stats.bootstrap import FEWEST_PROMPTS, Draws, Weights, interval, weighted_mean
from jaxfid.stats.held_out import assign_folds
from jaxfid.stats.shares import Estimate, paired_difference
from jaxfid.study.attributions import Attributions
from jaxfid.study.baseline import Baseline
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


class Share(NamedTuple):
    """Of all prompts, and of those on which the target is known to be wrong."""

    overall: float
    where_wrong: float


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
    #: The prompts of which they hold every value, and those whose top segment is the target's.
    covered_prompts: Share
    same_top: Share


@dataclass(frozen=True, eq=False)
class Trained:
    predictor: Predictor
    #: A line for each of the target's segments, from a fit that did not see its prompt.
    estimates: pd.DataFrame
    #: By the number of calls.
    held_out: dict[int, HeldOut]
    dominant: Kind | None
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
    verdict: Verdict,
    settings: Settings,
    entries: Mapping[str, ModelSettings],
    plugged_in: Sequence[str] = (),
) -> Trained | Declined:
    """`entries` are the models' settings, and `plugged_in` the caller's own functions."""
    target, coverage = verdict.target, settings.stand_in.coverage
    study = comparison.study.on_choice_of(target)
    if study.segments.empty:
        return Declined("no_ablations")
    if study.models[target].sampled:
        return Declined("sampled")
    reader, wanted = Reader(study, comparison.features(ATTR)), study.applies(target)
    layout, left_out = _layout(reader, target, settings.stand_in.models)
    # A bound is no value to learn from, or to be judged by.
    listed = study.models[target].attribution
    truth = Truth(
        np.where(np.isfinite(listed), listed, np.nan),
        study.cluster[study.owner],
        (study.correctness(target) == 0)[study.owner],
    )
    learnt = truth.known
    if layout.signals:
        learnt &= reader.informed(layout)
    if (prompts := len(np.unique(truth.cluster[learnt]))) < FEWEST_PROMPTS:
        return Declined("few_prompts", prompts)
    if not layout.signals:
        return Declined("no_signal")
    if np.ptp(truth.attribution[learnt]) == 0:
        return Declined("constant")

    kind = _set_aside(TopSegments(comparison, target))
    tag = kind_tag(kind) if kind else None
    dominant = reader.tagged(tag)
    called = AgainstBaseline(comparison, ATTR, Attributions.of(comparison.study, target))
    baselines = {0: comparison.baseline(ATTR), 1: called.baseline()}
    trial = _Trial(reader, layout, target, truth, dominant, baselines)
    fits, estimates, held_out = {}, {}, {}
    # Where the candidates are read on the label that the target chose, that takes a call.
    for calls in [1, 0] if study.objective.chosen is None else [1]:
        fits[calls], estimates[calls], held_out[calls] = trial.run(calls, coverage)
    table = estimates_table(study, estimates, dominant)
    table.insert(table.columns.get_loc("calls"), "actual", truth.attribution)
    recipe = Recipe.of(comparison.study, [*layout.signals, target], settings, entries, plugged_in)
    predictor = Predictor(target, recipe, layout, fits, coverage, tag, _outcome(verdict, layout))
    table = table[wanted].reset_index(drop=True)
    return Trained(predictor, table, held_out, kind, learnt.sum() / wanted.sum(), left_out)


def _outcome(verdict: Verdict, layout: Layout) -> Outcome:
    """Whether a model that it reads explains the target. To predict it is not enough."""
    if verdict.gate and not verdict.gate.passed:
        return "fails"
    outcomes = {
        candidate.outcome
        for level in ("attribution", "cross-level")
        for candidate in verdict.levels[level].measured
        if candidate.name in layout.signals
    }
    return min(outcomes, key=OUTCOMES.index, default="undecided")


def _set_aside(top: TopSegments) -> Kind | None:
    """The kind that dominates all segments, if most prompts still offer a choice without it."""
    if (kind := top.dominant(top.applies)) is None:
        return None
    left = top.among(top.applies & ~top.kinds[kind])
    return kind if 2 * left.offered.sum() > top.choices.offered.sum() else None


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


@dataclass(frozen=True)
class _Trial:
    """The stand-in against the same fit to its best single model, and against the baseline."""

    reader: Reader
    layout: Layout
    target: str
    truth: Truth
    dominant: Mask
    #: By the calls to the target: with one, the baseline has its log-odds too.
    baselines: Mapping[int, Baseline]

    def run(self, calls: int, coverage: float) -> tuple[Fit, pd.DataFrame, HeldOut]:
        """The fit to all prompts, the held-out estimates by segment, and how good those are."""
        reader, layout, study = self.reader, self.layout, self.reader.study
        called = study.models[self.target].log_odds if calls else None
        everything = reader.inputs(layout, called)
        rows = usable(reader.informed(layout) & study.applies(self.target), everything, calls)
        inputs, truth = everything[rows], self.truth[rows]
        fold = assign_folds(study.cluster, seed=study.bootstrap.seed)[inputs.prompt]
        folds = [fold == number for number in np.unique(fold)]
        estimates, fit = remembered(_cross_fitted, inputs, truth, folds, coverage)
        estimates = estimates.set_axis(np.flatnonzero(rows))
        predicted = estimates["predicted"].to_numpy()
        draws = _r2_draws(predicted, truth, study.weights)
        prompts = len(np.unique(truth.cluster[truth.known]))

        def performance(models: list[str], guesses: Column) -> Performance:
            theirs = _r2_draws(guesses, truth, study.weights)
            low, high = interval(theirs, prompts)
            r2 = Estimate(float(theirs[0]), float(low), float(high), prompts)
            return Performance(models, r2, paired_difference(draws - theirs, prompts))

        closest, alone = [_closest(reader, layout, truth.attribution, rows)], predicted
        if len(layout.signals) > 1:
            fewer = reader.inputs(layout.only(closest), called)[rows]
            alone = remembered(_cross_predicted, fewer, truth, folds)
        centred = self.baselines[calls].fit(self.truth.attribution, rows & self.truth.known).x
        no_model = centred[rows] + np.nanmean(truth.attribution)
        known = estimates.assign(actual=truth.attribution, prompt=inputs.prompt)[truth.known]
        inside = known["actual"].between(known["lo"], known["hi"])
        held_out = HeldOut(
            n=len(known),
            prompts=prompts,
            stand_in=performance(list(layout.signals), predicted),
            single_model=performance(closest, alone),
            no_model=performance([], no_model),
            covered=inside.mean(),
            half_width=(known["hi"] - known["lo"]).median() / 2,
            covered_prompts=self._share(inside.groupby(known["prompt"]).all()),
            same_top=self._share(self._top_hits(estimates["predicted"])),
        )
        return fit, estimates, held_out

    def _top_hits(self, predicted: pd.Series) -> pd.Series:
        study = self.reader.study
        among = study.applies(self.target) & ~self.dominant
        choices = choices_among(study, self.target, among, self.truth.attribution)
        return pd.Series(choices.hits(predicted.abs().reindex(np.flatnonzero(among)).to_numpy()))

    def _share(self, by_prompt: pd.Series) -> Share:
        wrong = self.reader.study.owner[self.truth.wrong]
        return Share(by_prompt.mean(), by_prompt[by_prompt.index.isin(wrong)].mean())


def _cross_fitted(
    inputs: Inputs, truth: Truth, folds: list[Mask], coverage: float
) -> tuple[pd.DataFrame, Fit]:
    """The held-out estimates, and the fit to all prompts."""
    parts = []
    for held in folds:
        fit = Fit.of(inputs[~held], truth[~held], coverage)
        parts.append(fit.estimate(inputs[held]).set_axis(np.flatnonzero(held)))
    return pd.concat(parts).sort_index(), Fit.of(inputs, truth, coverage)


def _cross_predicted(inputs: Inputs, truth: Truth, folds: list[Mask]) -> Column:
    predicted = np.empty(len(inputs.prompt))
    for held in folds:
        predicted[held] = regress(inputs[~held], truth[~held])[0].predict(inputs[held])
    return predicted


def _r2_draws(predicted: Column, truth: Truth, weights: Weights) -> Draws:
    """One less the share of the variance that is left. A wrong scale or sign counts against it."""
    centred = truth.attribution - np.nanmean(truth.attribution)
    error, square, mean = (
        weighted_mean(terms, truth.cluster, weights)
        for terms in (np.square(predicted - truth.attribution), np.square(centred), centred)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        draws = 1 - error / (square - mean**2)
    return np.where(np.isfinite(draws), draws, np.nan)


def _closest(reader: Reader, layout: Layout, truth: Series, rows: Mask) -> str:
    """The candidate whose signal follows the attributions best, with their sign or without.

    It is chosen on all prompts, which can only flatter it beside the stand-in.
    """

    def closeness(model: str) -> float:
        signals = reader.signals(model)
        sides = [(signals[name][rows], truth) for name in layout.signals[model]]
        sides += [(np.abs(x), np.abs(y)) for x, y in sides]
        agreement = agree(sides, np.zeros(len(truth), int), np.ones((1, 1)))
        return np.nan_to_num(agreement.value("r2") * agreement.n).max()

    return max(layout.signals, key=closeness)
