"""The rule, and each candidate's outcome by it at each level. A candidate qualifies if:

1. its fidelity on the text that varies between rows is surely above the bar;
2. its fidelity beyond the baseline is surely above half of the bar;
3. both hold without the text that recurs in some rows, and however missing values are treated;
4. it does not lose to a rule with no model, on the top segment or, for prediction, on labels;
5. there are enough distinct prompts, and "surely" holds for the whole audit at once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxfid.auditing import decision as rules
from jaxfid.auditing.beyond import AgainstBaseline, Beside, estimates
from jaxfid.auditing.decision import OUTCOMES, Decision, Obstacle, Outcome, decide, provided
from jaxfid.auditing.top import TopMatch, TopSegments
from jaxfid.config.settings import Settings
from jaxfid.core import Metric
from jaxfid.core.errors import unknown
from jaxfid.signals import chosen, compared_metrics
from jaxfid.signals.outputs import ATTR, PRED, is_sampled
from jaxfid.stats.agreement import FEWEST_ROWS, Series, present, shuffled_rv
from jaxfid.stats.bootstrap import FEWEST_PROMPTS, Agreement
from jaxfid.stats.shares import Estimate, wilson_share
from jaxfid.study.attributions import Attributions
from jaxfid.study.fidelity import NO_LONE_DELETIONS, Comparison, Pair
from jaxfid.study.scores import Imputation
from jaxfid.study.study import Study

_SHUFFLES = 40
#: By default, labels must agree this part of the way from chance to always, up to a limit.
_BEYOND_CHANCE, _HIGHEST_LABEL_BAR = 0.25, 0.75
#: One label throughout is constant where the target gives another on so many prompts.
_LEAST_OTHER_LABELS = 3
#: With so many subsets a segment, what a fit misses is not for want of more.
SUBSETS_A_SEGMENT = 2


class Gap(Enum):
    """Why a candidate was not measured, where the study has no reason of its own."""

    NO_EDITS = auto()
    ONLY_TEXT = auto()
    NO_INTERNALS = auto()
    SYSTEM_ONLY = auto()
    ONLY_FIXED_TEXT = auto()
    CONSTANT = auto()


class Rival(NamedTuple):
    """The best-placed candidate that is surely better, or else the best-placed other. Both
    fidelities are of the `n` cases that the two share."""

    name: str
    value: float
    rival_value: float
    n: int


class Labels(NamedTuple):
    """How often a candidate gives the target's label, and how often it must."""

    same: Estimate = Estimate()
    bar: float = math.nan
    #: The label that it gives on every prompt, though the target does not.
    constant: str | None = None


@dataclass(frozen=True, kw_only=True)
class Candidate(Decision):
    """At one level, on the text that varies. Models are named as they were typed."""

    name: str
    open_weights: bool
    reason: Gap | str | None
    rank: int | None
    rival: Rival | None
    labels: Labels
    #: Each group of labels that changed places.
    swapped: list[list[str]]
    #: What shuffled values reach one time in twenty, and what the baseline does on its cases.
    shuffled: float
    floor: Beside
    #: Its fidelity beyond the baseline, on the fixed text, and without any other that recurs.
    beyond: Estimate
    fixed: Estimate
    unshared: Estimate
    coverage: float
    #: With unlisted labels at their bound, if that adds any cases; and the share then known.
    bounded: Decision | None
    known: float
    label_mass: float
    #: Again without a kind of segment that dominates. Prediction has none.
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
    #: The r between two calls to the target. A noiseless copy reaches that, and not its square.
    repeat_r: float
    target_label_mass: float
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
    audit, metrics = settings.audit, compared_metrics(chosen(settings))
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


def level_tests(
    comparison: Comparison, target: str, settings: Settings, look: float = 1
) -> dict[str, "LevelTest"]:
    """Every outcome of an audit shares one chance of a false pass. An early look decides by
    intervals that are `look` times as wide to begin with."""
    shown = Attributions.of(comparison.study, target)
    tests = {name: LevelTest(name, comparison, shown, settings) for name in levels(settings)}
    count = sum(np.isfinite(test.agreement.value("r")).sum() for test in tests.values())
    for test in tests.values():
        test.stretch = rules.stretch_for(int(count), look)
    return tests


class _Treatment(NamedTuple):
    """The fidelities that decide, with the missing values treated in one way."""

    fidelity: Agreement
    beyond: Agreement
    #: The same two without the text that recurs, if any does.
    unshared: Agreement | None = None
    unshared_beyond: Agreement | None = None


class LevelTest:
    """All candidates at one level. It decides by intervals `stretch` times as wide as at 95%."""

    def __init__(
        self, name: str, comparison: Comparison, shown: Attributions, settings: Settings
    ) -> None:
        self.name, self.target, self.stretch = name, shown.reference, 1.0
        metric, self.bar = levels(settings)[name]
        metric = comparison.attribution if metric == ATTR else metric
        self.metric = comparison.fair(metric, self.target)
        self.comparison, self.study = comparison, comparison.study
        self._against = AgainstBaseline(comparison, self.metric, shown)
        self._rows = comparison.varying(self.metric)
        self._offered = len(np.unique(comparison.cluster(self.metric)))
        self.pairs = [pair for pair in comparison.pairs if pair[1] == self.target]
        self.agreement = comparison.agreement(self.metric, self.pairs, rows=self._rows)
        self._labels = [_labels(self.study, p, settings.audit.same_label_bar) for p in self.pairs]
        shares, self._obstacles = zip(*map(self._unknown, self.pairs), strict=True)
        self._known = np.array(shares)

    @cached_property
    def decisions(self) -> list[Decision]:
        """By all of the rule but the top segment, which can only fail and is slow to count."""
        listed, decisions = self._decided(self._listed), []
        filled = self._decided(self._bounded, self._known)
        # To delete a lone segment leaves the same text of every prompt, so its attribution only
        # restates the answer. Even a copy of the target cannot show that it tells segments apart.
        least = min(FEWEST_PROMPTS, self._offered / 2)
        is_lone = not self.metric.per_prompt and self._with_several() < least
        for at, labels in enumerate(self._labels):
            decision = rules.either_way(listed[at], filled[at], self.bar, self._obstacles[at])
            if self.metric.per_prompt and labels.constant:
                decision = provided(decision, "constant", "fails")
            elif self.metric.per_prompt and not math.isnan(labels.bar):
                marks = same_labels(self.study, self.pairs[at])
                same = wilson_share(marks, self.study.cluster, self.stretch)
                decision = provided(decision, "same label", rules.share_outcome(same, labels.bar))
            elif labels.constant and decision.outcome == "undecided" and decision.value < self.bar:
                decision = replace(decision, held_back="constant", more_prompts=None)
            decision = rules.on_enough_prompts(decision, self.bar, self._offered)
            if decision.outcome == "undecided" and is_lone:
                decision = replace(decision, held_back="one segment", more_prompts=None)
            decisions.append(decision)
        return decisions

    @property
    def could_qualify(self) -> Bool[np.ndarray, " pairs"]:
        """On more such prompts: not with so much unknown, or with nothing beyond the baseline."""
        return (self._known**2 > self.bar) & (self._listed.beyond.n > 0)

    def result(self, top_segments: TopSegments) -> Level:
        """With all of the evidence, which an early look does not wait for."""
        comparison, metric, pairs = self.comparison, self.metric, self.pairs
        decisions, names = self.decisions, [name for name, _ in pairs]
        roots = rules.signed_root(self.agreement, self._swapped)[:, 0]
        by_fidelity = np.argsort(-roots, kind="stable").tolist()
        measured = [at for at in by_fidelity if decisions[at].measured]
        ranked = [at for at in measured if decisions[at].prompts >= FEWEST_PROMPTS]
        ranks, rivals = self._ranks([at for at in ranked if not self._labels[at].constant])
        listed = [names[at] for at in measured]
        floors = dict(zip(listed, self._against.beside(listed, self._rows), strict=True))
        tops, bounded = top_segments.matches(self._against, floors), self._decided(self._bounded)
        beyond = estimates(self._listed.beyond)
        unshared = self._listed.unshared and estimates(self._listed.unshared)
        fixed = estimates(comparison.agreement(metric, pairs, rows=~self._rows))
        coverage = comparison.coverage(metric, pairs, self.agreement.n, self._rows)

        def candidate(at: int) -> Candidate:
            decision, name, labels = decisions[at], names[at], self.study.objective.labels
            if name in tops and tops[name][0].loses:
                decision = provided(decision, "top segment", "fails")
            swaps = (self._swaps[at] or []) if decision.inverted else []
            return Candidate(
                **vars(decision),
                name=name,
                open_weights=self.study.models[name].info.open_weights,
                reason=None if decision.measured else self._why_not(pairs[at], decision.n),
                rank=ranks.get(at),
                rival=rivals.get(at),
                labels=self._labels[at],
                swapped=[[labels[label] for label in group] for group in swaps],
                shuffled=self._shuffled(pairs[at]),
                floor=floors.get(name, Beside()),
                beyond=beyond[at],
                fixed=fixed[at],
                unshared=unshared[at] if unshared else Estimate(),
                coverage=coverage[at] if decision.measured else math.nan,
                bounded=bounded[at] if bounded[at].n > decision.n else None,
                known=float(self._known[at]) if decision.measured else math.nan,
                label_mass=float(self.study.overview["label_mass"][name]),
                tops=tops.get(name, ()),
            )

        order = sorted(by_fidelity, key=lambda at: ranks.get(at, math.inf))
        repeated = comparison.self_agreement([self.target], metric, self._rows)
        return Level(
            name=self.name,
            metric=metric,
            statistic=self.agreement.headline,
            bar=self.bar,
            repeat_r=float(rules.signed_root(repeated)[0, 0]),
            target_label_mass=float(self.study.overview["label_mass"][self.target]),
            candidates=[candidate(at) for at in order],
        )

    def _decided(
        self, treatment: _Treatment, known: Float[np.ndarray, " pairs"] | float = 1.0
    ) -> list[Decision]:
        terms = self._swapped, self._offered, self.stretch, known
        decisions = decide(treatment.fidelity, self.bar, *terms)
        conditions: list[tuple[Obstacle, Agreement | None, float]] = [
            ("recurring text", treatment.unshared, self.bar),
            ("baseline", treatment.beyond, self.bar / 2),
            ("recurring text", treatment.unshared_beyond, self.bar / 2),
        ]
        for obstacle, agreement, bar in conditions:
            for at, part in enumerate(decide(agreement, bar, *terms) if agreement else ()):
                # Some noise of counting is left in what is beyond the baseline, so it cannot fail.
                spared = is_sampled(self.metric) and bar < self.bar and part.outcome == "fails"
                outcome = "undecided" if spared else part.outcome
                # More rows of the same texts would settle nothing.
                more = part.more_prompts if obstacle == "baseline" else None
                decisions[at] = provided(decisions[at], obstacle, outcome, more)
        return decisions

    @cached_property
    def _listed(self) -> _Treatment:
        return self._treated("listed", self.agreement)

    @cached_property
    def _bounded(self) -> _Treatment:
        agreement = self.comparison.agreement(self.metric, self.pairs, "bounded", self._rows)
        if (agreement.n == self.agreement.n).all():
            return self._listed
        return self._treated("bounded", agreement)

    def _treated(self, imputation: Imputation, fidelity: Agreement) -> _Treatment:
        beyond = partial(self._against.beyond, [name for name, _ in self.pairs])
        treatment = _Treatment(fidelity, beyond(self._rows, imputation))
        if ((rows := self.comparison.varying(self.metric, unshared=True)) == self._rows).all():
            return treatment
        unshared = self.comparison.agreement(self.metric, self.pairs, imputation, rows)
        # Beyond the baseline, a segment is set against the others of its prompt.
        several = 2 * self._with_several(unshared=True) >= self._offered
        rest = beyond(rows, imputation) if several else None
        return treatment._replace(unshared=unshared, unshared_beyond=rest)

    def _with_several(self, unshared: bool = False) -> int:
        """The distinct prompts that have more than one segment that varies."""
        study, rows = self.study, self.comparison.varying(ATTR, unshared)
        return len(np.unique(study.cluster[np.bincount(study.owner, rows, len(study.cluster)) > 1]))

    def _unknown(self, pair: Pair) -> tuple[float, Obstacle]:
        """The share of the cases that is known with labels at their bound, and why no more is."""
        comparison, metric = self.comparison, self.metric
        if not (possible := comparison.possible(metric, pair) & self._rows).any():
            return 1.0, "missing values"
        if is_sampled(metric):
            x, y = comparison.seen(metric, pair, "bounded")
        else:  # Each is controlled on its own rows, so that those which the other lacks remain.
            x = comparison.series(pair[0], metric.surrogate_side, "bounded")
            y = comparison.series(pair[1], metric, "bounded")
        shared = (present(x) & present(y))[possible]
        # The missing cases may be few, and yet hold most of what a model varies by.
        parts = [float(shared.mean()), *(_variation_in(side[possible], shared) for side in (x, y))]
        shares: dict[Obstacle, float] = {"missing values": min(parts)}
        if is_sampled(metric) and not metric.per_prompt:
            owner = self.study.owner[possible]
            moved = np.bincount(owner, np.nan_to_num(y[possible]).any(1)) > 0
            shares["silent prompts"] = float((moved[owner] & shared).mean())
        if self.study.fitted and not metric.per_prompt:
            shares["few subsets"] = min(_share_fitted(self.study, name) for name in pair)
        obstacle = min(shares, key=shares.__getitem__)
        return shares[obstacle], obstacle

    @cached_property
    def _swaps(self) -> list[Sequence[Sequence[int]] | None]:
        if not self.study.objective.pairwise or self.metric.cross:
            return [None] * len(self.pairs)
        rows = self._rows
        cluster = self.comparison.cluster(self.metric)[rows]
        return [
            rules.swapped_labels(x[rows], y[rows], cluster, self.study.weights, self.stretch)
            for x, y in self.comparison.sides(self.metric, self.pairs)
        ]

    @property
    def _swapped(self) -> Bool[np.ndarray, " pairs"]:
        return np.array([swaps is not None for swaps in self._swaps])

    def _shuffled(self, pair: Pair) -> float:
        ((x, y),) = self.comparison.sides(self.metric, [pair])
        rows = self._rows & present(x) & present(y)
        left, right = (np.column_stack([side[rows]]) for side in (x, y))
        generator = np.random.default_rng(self.study.bootstrap.seed)
        return float(np.quantile(shuffled_rv(left, right, _SHUFFLES, generator), 0.95))

    def _ranks(self, ranked: list[int]) -> tuple[dict[int, int], dict[int, Rival]]:
        """Of the pairs of these indices, which come with the highest fidelity first. Each two are
        compared on the cases that both have, so that missing the hard ones is no gain."""
        if not ranked:
            return {}, {}
        pairs, swapped = [self.pairs[at] for at in ranked], self._swapped[ranked]
        sides = (self.comparison.seen(self.metric, pair) for pair in pairs)
        cases = [self._rows & present(x) & present(y) for x, y in sides]
        distinct = {rows.tobytes(): rows for rows in cases}  # Most have the same cases.
        on_cases = partial(self.comparison.agreement, self.metric, pairs, "listed")
        agreements = {key: on_cases(rows) for key, rows in distinct.items()}
        shared = [agreements[rows.tobytes()] for rows in cases]
        roots = np.stack([rules.roots_to_rank(agreement, swapped) for agreement in shared], axis=1)
        prompts = np.array([agreement.prompts for agreement in shared])
        fewest = prompts[prompts >= FEWEST_PROMPTS].min()
        better = rules.surely_better(roots, fewest, self.agreement.straightened)
        ranks, values, rivals = 1 + better.sum(0), roots[..., 0].clip(-1, 1) ** 2, {}
        for a, at in enumerate(ranked):
            others = [b for b in np.argsort(ranks, kind="stable") if np.isfinite(values[a, b])]
            if choices := [b for b in others if better[b, a]] or [b for b in others if b != a]:
                b = choices[0]
                rivals[at] = Rival(pairs[b][0], values[a, b], values[b, a], int(shared[b].n[a]))
        return dict(zip(ranked, ranks.tolist(), strict=True)), rivals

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
        if not self._rows.any():
            return Gap.ONLY_FIXED_TEXT
        if n >= FEWEST_ROWS and not (surrogate.sampled or metric.cross):
            values = surrogate.log_odds if metric.per_prompt else surrogate.attribution
            if np.nanmax(values, initial=-np.inf) == np.nanmin(values, initial=np.inf):
                return Gap.CONSTANT
        return self.comparison.why_not(metric, pair, n)


def _labels(study: Study, pair: Pair, bar: float | None) -> Labels:
    marks, labels = same_labels(study, pair), study.objective.labels
    if not (rows := np.isfinite(marks)).any():
        return Labels(bar=bar or math.nan)
    given, wanted = (study.models[name].choice[rows].astype(int) for name in pair)
    shares = (np.bincount(side, minlength=len(labels)) / len(side) for side in (given, wanted))
    chance, same = float(np.dot(*shares)), wilson_share(marks, study.cluster)
    bar = bar or min(chance + _BEYOND_CHANCE * (1 - chance), _HIGHEST_LABEL_BAR)
    differs = same.prompts >= FEWEST_PROMPTS and (given != wanted).sum() >= _LEAST_OTHER_LABELS
    return Labels(same, bar, labels[given[0]] if differs and not np.ptp(given) else None)


def _variation_in(values: Series, part: Bool[np.ndarray, " rows"]) -> float:
    """The share of a series' sum of squares that lies in those rows."""
    rows = present(values)
    squares = np.square(values[rows] - values[rows].sum(0) / max(rows.sum(), 1))
    return float(squares[part[rows]].sum() / squares.sum()) if squares.any() else 1.0


def _share_fitted(study: Study, name: str) -> float:
    """Where a prompt has too few subsets, only what their fit foretells of others is known."""
    owners = study.owner, study.models[name].owner
    segments, subsets = (np.bincount(owner, minlength=len(study.answers)) for owner in owners)
    few = (subsets < SUBSETS_A_SEGMENT * segments) & (np.log2(subsets + 1) < segments)
    quality = np.nan_to_num(study.fit_quality(name)).clip(0)
    return float(np.average(np.where(few, quality, 1), weights=segments))
