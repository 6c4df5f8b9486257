"""How often a candidate's top segment is the target's, against the best rule with no model."""

import math
from collections.abc import Mapping
from functools import cache, cached_property
from itertools import combinations, product
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxfid.auditing.beyond import AgainstBaseline, Beside
from jaxfid.core import Metric
from jaxfid.signals.outputs import ATTR, is_sampled
from jaxfid.stats.bootstrap import FEWEST_PROMPTS
from jaxfid.stats.held_out import FOLDS, assign_folds, standardised, within
from jaxfid.stats.shares import Choices, Estimate, paired_gain, wilson_share
from jaxfid.study.baseline import (
    LENGTH,
    RESPONSE_LENGTH,
    SHARED_WORDS,
    Features,
    recurring_text,
)
from jaxfid.study.fidelity import Comparison, field_groups
from jaxfid.study.study import Study

Mask = Bool[np.ndarray, " segments"]
#: The segment with the largest is taken for the top.
Guesses = Float[np.ndarray, " segments"]
#: From 0 to 1; NaN for a prompt that does not count.
Marks = Float[np.ndarray, " prompts"]

#: These are the same for all segments of a message, or say too little alone.
_ONLY_TOGETHER = ("segment count", "being first", "being last", RESPONSE_LENGTH)
_RIDGE = 1.0


class Kind(NamedTuple):
    """The segments of one field, role, recurring text or end of the prompt."""

    group: Literal["field", "role", "recurring text", "position"]
    name: str


class Rule(NamedTuple):
    """For the top segment, with no model. A fit is to one `feature`, or else to all."""

    picks: Literal["last", "first", "longest", "shared words", "fit"]
    feature: str | None = None


class TopMatch(NamedTuple):
    """A candidate's, among the segments that vary, or those `without` one kind. Every prompt that
    has a top segment counts, and one that the candidate left `unanswered` is a miss."""

    without: Kind | None = None
    #: Why nothing was counted.
    gap: Literal["only text", "no choice"] | None = None
    #: Of the prompts of several segments, the share on which both models have a top.
    coverage: float = math.nan
    unanswered: int = 0
    top1: Estimate = Estimate()
    top1_baseline: float = math.nan
    top1_chance: float = math.nan
    rule: Rule | None = None
    #: How far `top1` is above the rule's.
    gain: Estimate = Estimate()
    top3: Estimate = Estimate()
    top3_baseline: float = math.nan
    #: On these segments: as it is, and once each prompt's mean is taken from its values.
    pooled: Beside = Beside()
    within: Beside = Beside()

    @property
    def beats_baseline(self) -> bool | None:
        return self.gain.lo > 0 if self.gain.prompts >= FEWEST_PROMPTS else None

    @property
    def loses(self) -> bool:
        """Surely, even if it were right on every prompt that lacks a value."""
        return self.gain.prompts >= FEWEST_PROMPTS and self.gain.hi < self.coverage - 1


class TopSegments:
    """Of one target. Among many labels, they are those of the label that the target chose."""

    def __init__(self, comparison: Comparison, target: str) -> None:
        self.comparison, self.target = comparison, target
        self.study = comparison.study.on_choice_of(target)
        self.applies = self.study.applies(target)

    @cached_property
    def kinds(self) -> dict[Kind, Mask]:
        return segment_kinds(self.study) if len(self.study.segments) else {}

    @cached_property
    def choices(self) -> Choices:
        """Among all segments, fixed text too."""
        return self.among(self.applies)

    def among(self, kept: Mask) -> Choices:
        attributions = self.study.models[self.target].attribution
        return choices_among(self.study, self.target, kept, attributions)

    def dominant(self, kept: Mask) -> Kind | None:
        kinds = {kind: members[kept] for kind, members in self.kinds.items()}
        return self.among(kept).dominant(kinds, self.study.cluster)

    def hits(self, candidate: str, metric: Metric) -> Marks:
        return self.choices.hits(self._guesses(candidate, metric)[self.applies])

    def matches(
        self, against: AgainstBaseline, pooled: Mapping[str, Beside]
    ) -> dict[str, list[TopMatch]]:
        """Each candidate's, and again without a kind that dominates. `pooled` has their fidelities
        on all the text that varies."""
        metric, names = against.metric, list(pooled)
        if metric.per_prompt or not names:
            return {}
        if is_sampled(metric):
            return {name: [TopMatch(gap="only text")] for name in names}
        matches: dict[str, list[TopMatch]] = {name: [] for name in names}
        for without, kept, choices, best in self._contests:
            rows = kept[self.comparison.segment_of(metric)]
            wholes = against.beside(names, rows) if without else pooled.values()
            parts = against.beside(names, rows, within=True)
            for name, whole, part in zip(names, wholes, parts, strict=True):
                match = _match(self.study, choices, best, self._guesses(name, metric)[kept])
                matches[name].append(match._replace(without=without, pooled=whole, within=part))
        return matches

    @cached_property
    def _contests(self) -> list[tuple[Kind | None, Mask, Choices, "BestRule"]]:
        """Among the segments that vary, and again without a kind that dominates them."""
        study, features = self.study, self.comparison.features(ATTR)
        rules = {
            Rule("last"): at_end(study, "last").astype(float),
            Rule("first"): at_end(study, "first").astype(float),
            Rule("longest"): np.nan_to_num(features[LENGTH][:, 0]),
            Rule("shared words"): np.nan_to_num(features[SHARED_WORDS][:, 0]),
        }
        varying, contests = self.applies & self.comparison.varying(ATTR), []
        for without in dict.fromkeys([None, self.dominant(varying)]):
            kept = varying & ~self.kinds[without] if without else varying
            # Released scores have no text, and what was left out cannot be picked.
            fixed = {rule: guesses[kept] for rule, guesses in rules.items() if guesses[kept].any()}
            choices, surface = self.among(kept), {name: x[kept] for name, x in features.items()}
            best = best_rule(choices, fixed, surface, study.cluster)
            contests.append((without, kept, choices, best))
        return contests

    def _guesses(self, candidate: str, metric: Metric) -> Guesses:
        scores = self.study.models[candidate]
        if not metric.cross:
            return np.abs(scores.attribution)
        values = scores.signal(metric.surrogate)
        return values if metric.surrogate.keeps_sign and not metric.signed else np.abs(values)


def segment_kinds(study: Study) -> dict[Kind, Mask]:
    segments, kinds = study.segments, dict[Kind, Mask]()
    if (fields := field_groups(study)) is not None:
        kinds |= {Kind("field", name): np.asarray(fields == name) for name in fields.categories}
    if len(roles := segments["role"].unique()) > 1:
        kinds |= {Kind("role", role): (segments["role"] == role).to_numpy(bool) for role in roles}
    texts = recurring_text(segments["text"])
    for text in texts.dropna().unique():
        kinds[Kind("recurring text", text)] = (texts == text).to_numpy(bool, na_value=False)
    return kinds | {Kind("position", end): at_end(study, end) for end in ("last", "first")}


def at_end(study: Study, end: str) -> Mask:
    """Each prompt's first or last segment. Released scores have system text, and then user text."""
    segments, last = study.segments, end == "last"
    turn = segments["turn"].fillna((segments["role"] != "system").astype(int)).to_numpy(int)
    ordinal = segments["ordinal"].to_numpy(int)
    # Runs that cut one message in different ways each have a last segment.
    from_edge = segments["count"].to_numpy(int) - ordinal if last else ordinal
    place = from_edge + (from_edge.max(initial=0) + 1) * (-turn if last else turn)
    nearest = np.full(len(study.answers), np.inf)
    np.minimum.at(nearest, study.owner, place)
    return place == nearest[study.owner]


def choices_among(study: Study, model: str, kept: Mask, attributions: Guesses) -> Choices:
    """Guesses must be cut down to `kept` too. A prompt of which the model scored only some
    segments offers no choice."""
    segments, applies = study.segments, study.applies(model)
    keys = [segments["row"], segments["role"]]
    scored = pd.Series(applies).groupby(keys).transform("sum").to_numpy()
    partial = applies & (scored < segments["count"].to_numpy())
    if study.ablation.sample:
        # A sample can miss a whole message, and leave no trace of it.
        roles = segments["role"][applies].groupby(segments["row"]).nunique()
        partial |= (segments["row"].map(roles) < roles.max()).to_numpy()
    sizes = np.where(partial, np.nan, np.abs(attributions))
    return Choices(study.owner[kept], sizes[kept], len(study.answers))


def _match(study: Study, choices: Choices, best: "BestRule", guesses: Guesses) -> TopMatch:
    if not choices.offered.any():
        return TopMatch(gap="no choice")
    answered, cluster = choices.hits(guesses), study.cluster
    first, three = (
        np.nan_to_num(marks) + np.where(choices.offered & (choices.segments > k), 0, np.nan)
        for k, marks in ((1, answered), (3, choices.hits(guesses, 3)))
    )
    return TopMatch(
        coverage=np.isfinite(answered).sum() / (choices.segments > 1).sum(),
        unanswered=int((choices.offered & np.isnan(answered)).sum()),
        top1=wilson_share(first, cluster),
        top1_baseline=wilson_share(best.top1, cluster).value,
        top1_chance=wilson_share(choices.chance(), cluster).value,
        rule=best.rule,
        gain=paired_gain(first, best.top1, cluster, study.weights),
        top3=wilson_share(three, cluster),
        top3_baseline=wilson_share(best.top3, cluster).value,
    )


class BestRule(NamedTuple):
    """Each prompt's marks come from a choice and a fit that did not see it."""

    rule: Rule | None
    top1: Marks
    top3: Marks


def best_rule(
    choices: Choices,
    fixed: Mapping[Rule, Guesses],
    features: Features,
    cluster: Int[np.ndarray, " prompts"],
) -> BestRule:
    """`fixed` rules need no fit. The others are linear, in one feature or in all of them.

    For each fold, the rule is the one that does best on the other folds, each held out in turn.
    Taking the best on all prompts would credit the rules with their luck.
    """
    marks = {k: np.full(choices.count, np.nan) for k in (1, 3)}
    if len(np.unique(cluster[choices.offered])) < FOLDS:
        return BestRule(None, marks[1], marks[3])
    fold = np.full(choices.count, -1)
    fold[choices.offered] = assign_folds(cluster[choices.offered])
    fits = _Fits(choices, features, fold)
    rules = [*fixed, *fits.columns]

    @cache
    def marked(rule: Rule, without: tuple[int, ...], k: int) -> Marks:
        return choices.hits(fixed[rule] if rule in fixed else fits.guesses(rule, without), k)

    for k, held_out in marks.items():
        # Wins of each rule on the other folds, when a fold is set aside.
        wins = np.zeros((FOLDS, len(rules)))
        for (at, rule), (a, b) in product(enumerate(rules), combinations(range(FOLDS), 2)):
            hits = marked(rule, () if rule in fixed else (a, b), k)
            wins[a, at] += np.nansum(hits[fold == b])
            wins[b, at] += np.nansum(hits[fold == a])
        # Of rules that tie, the first is the simplest.
        for number, best in enumerate(wins.round(6).argmax(1)):
            held_out[fold == number] = marked(rules[best], (number,), k)[fold == number]
        if k == 1:
            winner = rules[wins.sum(0).round(6).argmax()]
    return BestRule(winner, marks[1], marks[3])


class _Fits:
    """Ridge regressions of being on top, on each segment's features less its prompt's means."""

    def __init__(
        self, choices: Choices, features: Features, fold: Int[np.ndarray, " prompts"]
    ) -> None:
        blocks, width = [np.empty((len(choices.owner), 0))], 0
        self.columns: dict[Rule, slice] = {}
        for name, values in features.items():
            block = within(standardised(values), choices.owner)
            if (block := block[:, np.abs(block).max(0) > 1e-6]).size:
                blocks.append(block)
                if name not in _ONLY_TOGETHER:
                    self.columns[Rule("fit", name)] = slice(width, width + block.shape[1])
                width += block.shape[1]
        if width:
            self.columns[Rule("fit")] = slice(0, width)
        self._design = np.asfortranarray(np.hstack(blocks))
        on_top = choices.is_top / choices.tops.clip(1)[choices.owner]
        rows = [fold[choices.owner] == number for number in range(FOLDS)]
        self._squares = np.array([self._design[at].T @ self._design[at] for at in rows])
        self._products = np.array([self._design[at].T @ on_top[at] for at in rows])

    def guesses(self, rule: Rule, without: tuple[int, ...]) -> Guesses:
        at, kept = self.columns[rule], [n for n in range(FOLDS) if n not in without]
        squares, products = self._squares[kept].sum(0)[at, at], self._products[kept].sum(0)[at]
        weights = np.linalg.solve(squares + _RIDGE * np.eye(len(squares)), products)
        return self._design[:, at] @ weights
