"""Each candidate's outcome at each level, with the evidence that it should be read against."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxfid.auditing.decision import (
    OUTCOMES,
    Decision,
    Outcome,
    correlation_scale,
    decide,
    roots_to_rank,
    signed_root,
    surely_better,
    swapped_labels,
    with_label_bar,
)
from jaxfid.auditing.top import TopMatch, TopSegments, beside_baselines
from jaxfid.config.settings import Settings
from jaxfid.core import Metric
from jaxfid.core.errors import unknown
from jaxfid.signals import chosen, metrics_of
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.stats.agreement import present, shuffled_rv
from jaxfid.stats.bootstrap import FEWEST_PROMPTS, Agreement
from jaxfid.stats.shares import Estimate, share_of
from jaxfid.study.fidelity import NO_LONE_DELETIONS, Comparison, Pair
from jaxfid.study.study import Study

_SHUFFLES = 40


class Gap(Enum):
    """Why a candidate was not measured, where the study has no reason of its own."""

    NO_EDITS = auto()
    ONLY_TEXT = auto()
    NO_INTERNALS = auto()
    SYSTEM_ONLY = auto()


class Rival(NamedTuple):
    """The best-placed candidate that is surely better, or else the best-placed other. Both
    fidelities are of the `n` cases that the two share."""

    name: str
    value: float
    rival_value: float
    n: int


class Baselines(NamedTuple):
    """On a candidate's own cases."""

    #: What shuffled values reach one time in twenty.
    shuffled: float
    #: The fidelity of the best fit with no model, and what that is fitted from.
    fitted: float
    features: list[str]
    #: The candidate's fidelity with those features removed from both models.
    beyond: Estimate


@dataclass(frozen=True, kw_only=True)
class Candidate(Decision):
    """At one level. Models are named as they were typed."""

    name: str
    open_weights: bool
    reason: Gap | str | None
    rank: int | None
    rival: Rival | None
    same_label: Estimate
    #: Each group of labels that changed places.
    swapped: list[list[str]]
    baselines: Baselines
    coverage: float
    #: With unlisted labels at their bound, if that adds any cases.
    bounded: Decision | None
    label_mass: float
    #: Among all segments, and again without a kind that dominates. Prediction has none.
    tops: Sequence[TopMatch]

    @property
    def top(self) -> TopMatch:
        return self.tops[0] if self.tops else TopMatch()


@dataclass(frozen=True, kw_only=True)
class Level:
    name: str
    metric: Metric
    statistic: str
    bar: float
    same_label_bar: float | None
    #: The r between two calls to the target. A noiseless copy reaches that, and not its square.
    repeat_r: float
    #: The best first.
    candidates: list[Candidate]

    @property
    def outcome(self) -> Outcome:
        """The best of any candidate."""
        return min((candidate.outcome for candidate in self.candidates), key=OUTCOMES.index)

    @property
    def ceiling(self) -> float:
        return float(np.maximum(self.repeat_r, 0))

    @property
    def measured(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.measured]

    def with_outcome(self, outcome: Outcome) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.outcome == outcome]

    def candidate(self, name: str) -> Candidate:
        return next(candidate for candidate in self.candidates if candidate.name == name)


def levels(settings: Settings) -> dict[str, tuple[Metric, float]]:
    """Each level's metric and bar. They are fixed before the data are seen."""
    audit, metrics = settings.audit, metrics_of(chosen(settings))
    cross = {name: metric for name, metric in metrics.items() if metric.cross}
    if audit.cross_metric not in cross:
        raise unknown("audit.cross_metric", audit.cross_metric, cross)
    return {
        "prediction": (PRED, audit.pred_bar or audit.bar),
        "attribution": (ATTR, audit.attr_bar or audit.bar),
        "cross-level": (cross[audit.cross_metric], audit.cross_bar or audit.bar),
    }


def same_labels(study: Study, pair: Pair) -> Float[np.ndarray, " prompts"]:
    """r² ignores a shift, so a candidate can track the target and still answer otherwise."""
    x, y = (study.models[name].choice for name in pair)
    return np.where(np.isfinite(x + y) & bool(study.objective.labels), x == y, np.nan)


class LevelTest:
    """All candidates at one level. An early look decides by intervals `stretch` times as wide."""

    def __init__(
        self, name: str, comparison: Comparison, target: str, settings: Settings, stretch: float = 1
    ) -> None:
        metric, self.bar = levels(settings)[name]
        self.metric = comparison.fair(comparison.attribution if metric == ATTR else metric, target)
        self.same_label_bar = settings.audit.same_label_bar if metric == PRED else None
        self.name, self.target, self.stretch = name, target, stretch
        self.comparison, self.study = comparison, comparison.study
        self.pairs = [pair for pair in comparison.pairs if pair[1] == target]
        self.agreement = comparison.agreement(self.metric, self.pairs)

    def decisions(self, agreement: Agreement) -> list[Decision]:
        """Under every rule that applies."""
        offered = len(np.unique(self.comparison.cluster(self.metric)))
        decisions = decide(agreement, self.bar, self._swapped, offered, self.stretch)
        if self.same_label_bar is None:
            return decisions
        return [
            with_label_bar(decision, self._same_label(pair, self.stretch), self.same_label_bar)
            for decision, pair in zip(decisions, self.pairs, strict=True)
        ]

    def result(self, top_segments: TopSegments) -> Level:
        """With all of the evidence, which an early look does not wait for."""
        comparison, metric, pairs = self.comparison, self.metric, self.pairs
        decisions = self.decisions(self.agreement)
        roots = signed_root(self.agreement, self._swapped)
        bounded = self.decisions(comparison.agreement(metric, pairs, "bounded"))
        coverage = comparison.coverage(metric, pairs, self.agreement.n)
        baselines = self._baselines()
        by_fidelity = np.argsort(-roots[:, 0], kind="stable").tolist()
        measured = [at for at in by_fidelity if decisions[at].measured]
        ranks, rivals = self._ranks(
            [at for at in measured if decisions[at].prompts >= FEWEST_PROMPTS]
        )
        fidelities = beside_baselines(self.agreement, [line.fitted for line in baselines])
        tops = top_segments.matches(metric, {pairs[at][0]: fidelities[at] for at in measured})

        def candidate(at: int) -> Candidate:
            decision, name, labels = decisions[at], pairs[at][0], self.study.objective.labels
            swaps = (self._swaps[at] or []) if decision.inverted else []
            return Candidate(
                **vars(decision),
                name=name,
                open_weights=self.study.models[name].info.open_weights,
                reason=None if decision.measured else self._why_not(pairs[at], decision.n),
                rank=ranks.get(at),
                rival=rivals.get(at),
                same_label=self._same_label(pairs[at]),
                swapped=[[labels[label] for label in group] for group in swaps],
                baselines=baselines[at],
                coverage=float(coverage[at]) if decision.measured else math.nan,
                bounded=bounded[at] if bounded[at].n > decision.n else None,
                label_mass=float(self.study.overview["label_mass"][name]),
                tops=tops.get(name, ()),
            )

        order = sorted(by_fidelity, key=lambda at: ranks.get(at, math.inf))
        return Level(
            name=self.name,
            metric=metric,
            statistic=self.agreement.headline,
            bar=self.bar,
            same_label_bar=self.same_label_bar,
            repeat_r=float(signed_root(comparison.self_agreement([self.target], metric))[0, 0]),
            candidates=[candidate(at) for at in order],
        )

    @cached_property
    def _swaps(self) -> list[Sequence[Sequence[int]] | None]:
        if not self.study.objective.pairwise or self.metric.cross:
            return [None] * len(self.pairs)
        cluster = self.comparison.cluster(self.metric)
        return [
            swapped_labels(x, y, cluster, self.study.weights, self.stretch)
            for x, y in self.comparison.sides(self.metric, self.pairs)
        ]

    @property
    def _swapped(self) -> Bool[np.ndarray, " pairs"]:
        return np.array([swaps is not None for swaps in self._swaps])

    def _same_label(self, pair: Pair, stretch: float = 1) -> Estimate:
        if not self.metric.per_prompt:
            return Estimate()
        return share_of(same_labels(self.study, pair), self.study.cluster, stretch)

    def _baselines(self) -> list[Baselines]:
        baseline, weights = self.comparison.baseline(self.metric), self.study.weights
        generator = np.random.default_rng(self.study.bootstrap.seed)
        shuffled, fits, rests = [], [], []
        for x, y in self.comparison.sides(self.metric, self.pairs):
            rows = present(x) & present(y)
            left, right = (np.column_stack([side[rows]]) for side in (x, y))
            shuffled.append(np.quantile(shuffled_rv(left, right, _SHUFFLES, generator), 0.95))
            fits.append(baseline.fit(y, rows))
            rests.append(baseline.removed(fits[-1].features, x, y, rows))
        fitted = baseline.table(fits, weights[:1])["value"].tolist()
        beyond = baseline.table(rests, weights)[["value", "lo", "hi"]].to_numpy().tolist()
        return [
            Baselines(float(shuffled[at]), fitted[at], fit.features, Estimate(*beyond[at]))
            for at, fit in enumerate(fits)
        ]

    def _ranks(self, ranked: list[int]) -> tuple[dict[int, int], dict[int, Rival]]:
        """Of the pairs of these indices, which come with the highest fidelity first. Each two are
        compared on the cases that both have, so that missing the hard ones is no gain."""
        if not ranked:
            return {}, {}
        pairs, swapped = [self.pairs[at] for at in ranked], self._swapped[ranked]
        shared = self._on_cases_of_each(pairs)
        roots = np.stack([roots_to_rank(agreement, swapped) for agreement in shared], axis=1)
        prompts = np.array([agreement.prompts for agreement in shared])
        fewest = prompts[prompts >= FEWEST_PROMPTS].min()
        better = surely_better(roots, fewest, correlation_scale(self.agreement))
        ranks, values, rivals = 1 + better.sum(0), roots[..., 0].clip(-1, 1) ** 2, {}
        for a, at in enumerate(ranked):
            others = [b for b in np.argsort(ranks, kind="stable") if np.isfinite(values[a, b])]
            if choices := [b for b in others if better[b, a]] or [b for b in others if b != a]:
                b = choices[0]
                rivals[at] = Rival(pairs[b][0], values[a, b], values[b, a], int(shared[b].n[a]))
        return dict(zip(ranked, ranks.tolist(), strict=True)), rivals

    def _on_cases_of_each(self, pairs: list[Pair]) -> list[Agreement]:
        """For each pair, the agreement of all pairs on that one's cases."""
        comparison, metric = self.comparison, self.metric
        cases = comparison.cases(metric, pairs)
        # Most have the same cases.
        distinct = {rows.tobytes(): rows for rows in cases}
        by_cases = {
            key: comparison.agreement(metric, pairs, rows=rows) for key, rows in distinct.items()
        }
        return [by_cases[rows.tobytes()] for rows in cases]

    def _why_not(self, pair: Pair, n: int) -> Gap | str:
        study, metric = self.study, self.metric
        surrogate, target = (study.models[name] for name in pair)
        if not metric.per_prompt and study.segments.empty:
            return Gap.NO_EDITS
        if metric.cross and target.sampled:
            return Gap.ONLY_TEXT
        if metric.cross and study.fitted:
            return NO_LONE_DELETIONS
        if metric.cross and not surrogate.has(metric.surrogate):
            return (
                surrogate.why_without(metric.surrogate) if surrogate.ran_here else Gap.NO_INTERNALS
            )
        edited = [target] if metric.surrogate.on == "segment" else [surrogate, target]
        if not n and any(scores.system_only for scores in edited):
            return Gap.SYSTEM_ONLY
        return self.comparison.why_not(metric, pair, n)
