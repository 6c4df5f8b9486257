"""Fits an audit's stand-in, and tries it on five folds of prompts, each from the other four.

All that a fit chooses, from its penalty to its intervals, it chooses without the fold
that it is judged on.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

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

#: The fits that are judged: the stand-in, the same from its best candidate, and the baseline.
STAND_IN, SINGLE_MODEL, NO_MODEL = "stand-in", "best single model", "no model"


class Declined(NamedTuple):
    """Why the audit cannot support a stand-in. `prompts` have attributions, where too few do."""

    code: Literal["no_ablations", "sampled", "few_prompts", "no_signal", "constant"]
    prompts: int = 0


@dataclass(frozen=True, eq=False)
class Trained:
    predictor: Predictor
    #: A line for each of the target's segments, from a fit that did not see its prompt.
    estimates: pd.DataFrame
    #: A line for each fit and number of calls, with the columns of stand_in.csv that it measures.
    figures: pd.DataFrame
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
    trial = _Trial(reader, layout, target, truth, dominant, coverage)
    fits, estimates, figures = {}, {}, []
    # Where the candidates are read on the label that the target chose, that takes a call.
    for calls in [1, 0] if study.objective.chosen is None else [1]:
        # With a call, the baseline has the target's log-odds too.
        baseline = called.baseline() if calls else comparison.baseline(ATTR)
        fits[calls], estimates[calls], lines = trial.run(calls, baseline)
        figures += lines
    table = estimates_table(study, estimates, dominant)
    table.insert(table.columns.get_loc("calls"), "actual", truth.attribution)
    recipe = Recipe.of(comparison.study, [*layout.signals, target], settings, entries, plugged_in)
    predictor = Predictor(target, recipe, layout, fits, coverage, tag, _outcome(verdict, layout))
    table, share = table[wanted].reset_index(drop=True), learnt.sum() / wanted.sum()
    return Trained(predictor, table, pd.DataFrame(figures), kind, share, left_out)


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
    coverage: float

    def run(self, calls: int, baseline: Baseline) -> tuple[Fit, pd.DataFrame, list[dict[str, Any]]]:
        """The fit to all prompts, the held-out estimates by segment, and how good those are."""
        reader, layout, study = self.reader, self.layout, self.reader.study
        called = study.models[self.target].log_odds if calls else None
        everything = reader.inputs(layout, called)
        rows = usable(reader.informed(layout) & study.applies(self.target), everything, calls)
        inputs, truth = everything[rows], self.truth[rows]
        fold = assign_folds(study.cluster, seed=study.bootstrap.seed)[inputs.prompt]
        folds = [fold == number for number in np.unique(fold)]
        estimates, fit = remembered(_cross_fitted, inputs, truth, folds, self.coverage)
        estimates = estimates.set_axis(np.flatnonzero(rows))
        predicted = alone = estimates["predicted"].to_numpy()
        closest = [_closest(reader, layout, truth.attribution, rows)]
        if len(layout.signals) > 1:
            fewer = reader.inputs(layout.only(closest), called)[rows]
            alone = remembered(_cross_predicted, fewer, truth, folds)
        centred = baseline.fit(self.truth.attribution, rows & self.truth.known).x
        guesses = {
            STAND_IN: (list(layout.signals), predicted),
            SINGLE_MODEL: (closest, alone),
            NO_MODEL: ([], centred[rows] + np.nanmean(truth.attribution)),
        }
        n, prompts = int(truth.known.sum()), len(np.unique(truth.cluster[truth.known]))
        draws, lines = _r2_draws(predicted, truth, study.weights), []
        for name, (models, guessed) in guesses.items():
            theirs = _r2_draws(guessed, truth, study.weights)
            low, high = interval(theirs, prompts)
            r2 = Estimate(theirs[0], float(low), float(high)).columns("r2")
            lead = paired_difference(draws - theirs, prompts).columns("lead")
            line = {"predictor": name, "calls": calls, "models": ", ".join(models) or None}
            checks = self._checks(estimates) if name == STAND_IN else lead
            lines.append({**line, **r2, "n": n, "prompts": prompts, **checks})
        return fit, estimates, lines

    def _checks(self, estimates: pd.DataFrame) -> dict[str, float]:
        """Of the intervals and the top segments: on all prompts, and where the target is wrong."""
        study, actual = self.reader.study, pd.Series(self.truth.attribution)
        known = estimates.assign(actual=actual, prompt=pd.Series(study.owner)).dropna()
        inside = known["actual"].between(known["lo"], known["hi"])
        whole = inside.groupby(known["prompt"]).all()
        among = study.applies(self.target) & ~self.dominant
        sizes = estimates["predicted"].abs().reindex(np.flatnonzero(among)).to_numpy()
        hits = pd.Series(choices_among(study, self.target, among, actual.to_numpy()).hits(sizes))
        wrong = study.owner[self.truth.wrong]
        return {
            "coverage": self.coverage,
            "covered": inside.mean(),
            "half_width": (known["hi"] - known["lo"]).median() / 2,
            "covered_prompts": whole.mean(),
            "covered_prompts_wrong": whole[whole.index.isin(wrong)].mean(),
            "top1": hits.mean(),
            "top1_wrong": hits[hits.index.isin(wrong)].mean(),
        }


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
