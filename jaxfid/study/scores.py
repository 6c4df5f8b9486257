"""One model's values in a study, and the attributions that follow from them.

A model gives its labels' log-probabilities or, if it gives only text, `LabelCounts`. The study's
objective makes one value of a variant's log-probabilities, and its estimator makes attributions
of those.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfid.core import SPELLINGS, ModelInfo, Signal, label_totals
from jaxfid.core.objective import FirstTwo, Objective, Occurrence, Owners, PerPrompt, PerRow, Totals
from jaxfid.data.variants import Estimator, LeaveOneOut
from jaxfid.signals.internals import DELTA_NORM
from jaxfid.signals.outputs import (
    FLOOR,
    LABEL_COUNTS,
    LOG_PROBS,
    ORIGINAL_LOG_PROBS,
    REPEAT_LOG_PROBS,
    REPEAT_SENTENCE_LOG_PROBS,
    SENTENCE_LOG_PROBS,
    UNLABELLED,
    UNSETTLED,
)
from jaxfid.stats.sampled import usual_depth
from jaxfid.stats.shares import effect_interval

#: What a label that an API did not list is taken for: missing, or at its upper bound.
Imputation = Literal["listed", "bounded"]
#: What is read off the labels' log-probabilities, and attributed.
_Quantity = Literal["value", "totals", "centred"]
#: By the name of the signal.
Values = dict[str, Float[np.ndarray, "_ _"]]

#: The objective of scores that belong to no study yet.
UNBOUND = FirstTwo()


@dataclass(frozen=True)
class _LogProbs:
    """Each label's log-probability, in rows of which `owners` gives the prompts."""

    objective: Objective
    totals: Totals
    owners: Owners
    #: What a reply's path left between labels, such as two that start alike.
    unsettled: PerRow | None = None

    @property
    def value(self) -> PerRow:
        totals = self.totals
        if self.unsettled is not None:
            totals = self.objective.with_unsettled(totals, self.unsettled, self.owners)
        return self.objective.value(totals, self.owners)

    @property
    def centred(self) -> Totals:
        return self.objective.centred(self.totals, self.owners)

    @property
    def choice(self) -> PerRow:
        """The index of the likeliest label. A fixed one that missed the top K is not it."""
        totals = self.totals
        unknown = np.isnan(totals).all(1) | self.objective.may_hide_best(totals, self.owners)
        if self.unsettled is not None:
            unknown |= self.unsettled > np.nan_to_num(np.exp(totals)).max(1)
        return np.where(unknown, np.nan, np.nan_to_num(totals, nan=-np.inf).argmax(1))


@dataclass(frozen=True)
class LabelCounts:
    """How many sampled replies gave each label. The first `prompts` variants are the unedited
    ones, and a variant with no score has zeros."""

    counts: Int[np.ndarray, "variants labels"]
    unlabelled: Int[np.ndarray, " variants"]
    prompts: int
    #: Further replies went only to the variants that were unsure, so the fewest are enough.
    adaptive: bool = False

    @cached_property
    def labelled(self) -> Int[np.ndarray, " variants"]:
        return self.counts.sum(1)

    @cached_property
    def replies(self) -> Int[np.ndarray, " variants"]:
        return self.labelled + self.unlabelled

    @cached_property
    def depth(self) -> int:
        """The number of replies that its smoothed log-odds are taken at."""
        drawn = self.replies[self.replies > 0]
        most = drawn.min() if self.adaptive and len(drawn) else self.labelled.max()
        return usual_depth(np.minimum(self.labelled, most))

    @property
    def usable(self) -> Bool[np.ndarray, " variants"]:
        return self.labelled >= self.depth

    @property
    def saturated(self) -> Bool[np.ndarray, " variants"]:
        """Those that gave one label every time."""
        return self.usable & (self.counts.max(1) == self.labelled)

    @property
    def choice(self) -> PerPrompt:
        """The index of each prompt's commonest label; NaN where two are level."""
        counts = self.counts[: self.prompts]
        level = (counts == counts.max(1, keepdims=True)).sum(1) > 1
        return np.where(level, np.nan, counts.argmax(1))

    def compared(self, objective: Objective) -> "LabelCounts":
        """A reply with a label that the objective ignores counts as having none."""
        if (labels := objective.counted_labels) is None:
            return self
        ignored = self.counts[:, labels:].sum(1)
        return LabelCounts(self.counts[:, :labels], self.unlabelled + ignored, self.prompts)

    def explained(self, objective: Objective) -> Int[np.ndarray, " prompts"]:
        """The label that each prompt's smoothed counts are of: among many, the commonest."""
        if objective.explains_choice:
            return self.counts[: self.prompts].argmax(1)
        return np.zeros(self.prompts, int)


@dataclass(frozen=True)
class CoverageMask:
    """Masks over a study's segments, for a model that was not run on all of them."""

    #: Those that the model's own run cut the text into.
    own: Bool[np.ndarray, " segments"]
    #: Those that it could have given a value for: when edited, and in the unedited text.
    edited: Bool[np.ndarray, " segments"]
    read: Bool[np.ndarray, " segments"]
    #: Its edits were all in the system prompt, whatever the study's scope.
    system_only: bool = False
    #: Why it lacks a signal, where no run could add one.
    final: str | None = None


@dataclass(frozen=True)
class ModelScores:
    """Raw values for each prompt and each variant; `owner` gives a variant's prompt."""

    info: ModelInfo
    original: Values
    edited: Values
    owner: Int[np.ndarray, " variants"]
    unembedding: dict[str, np.ndarray] | None = None
    estimator: Estimator = field(default_factory=LeaveOneOut)
    mask: CoverageMask | None = None
    objective: Objective = UNBOUND
    #: Why each signal that would mislead under this objective was taken away, by its name.
    withheld: Mapping[str, str] = field(default_factory=dict)

    # What it gave.

    def has(self, signal: Signal) -> bool:
        return signal.name in self.original or signal.name in self.edited

    @property
    def sampled(self) -> bool:
        """Whether it gave only text. It then has `counts`, and no log-odds or attributions."""
        return self.has(LABEL_COUNTS)

    @property
    def ran_here(self) -> bool:
        """Whether jaxfid ran its weights, so that no label can have missed a top K."""
        return self.has(DELTA_NORM) and not self.final

    @property
    def final(self) -> str | None:
        """Why no run could add to its scores, if none can."""
        return self.mask.final if self.mask else None

    @property
    def system_only(self) -> bool:
        return self.mask is not None and self.mask.system_only

    def why_without(self, signal: Signal) -> str:
        if signal.name in self.withheld:
            return self.withheld[signal.name]
        if signal.needs == "repeat":
            return "it was not called twice (api.repeat=true)"
        if self.final:
            return self.final
        if self.sampled:
            return "it gives only text"
        if signal.name in self.info.facts.unexposed:
            return "transformers does not expose this signal"
        if self.ran_here and signal.measure:
            return f"command=run measures this signal only with signals=[{signal.name}]"
        if self.ran_here:
            return "this signal is not in the store; command=run computes it"
        return "it gives log-probabilities only, and no layers"

    # The objective's values, and attributions.

    @cached_property
    def log_odds(self) -> PerPrompt:
        """The column of that name: `value()`, in the objective's unit."""
        return self.value()

    @cached_property
    def attribution(self) -> Float[np.ndarray, " segments"]:
        return self.effect()

    def value(self, imputation: Imputation = "listed") -> PerPrompt:
        return self._log_probs(imputation)[0].value

    def effect(self, imputation: Imputation = "listed") -> Float[np.ndarray, " segments"]:
        """How much of the value a segment's edit takes away."""
        return self._attributed("value", imputation)[:, 0]

    def prediction(self, imputation: Imputation = "listed") -> Float[np.ndarray, "prompts labels"]:
        """Each label's log-probability."""
        return self._log_probs(imputation)[0].totals

    def response(self, imputation: Imputation = "listed") -> Float[np.ndarray, "segments labels"]:
        """How much of each label's log-probability a segment's edit takes away."""
        return self._attributed("totals", imputation)

    def leanings(self, imputation: Imputation) -> Float[np.ndarray, "prompts labels"]:
        """All pairwise log-odds, as `Objective.centred` holds them."""
        return self._log_probs(imputation)[0].centred

    def leaning_effects(self, imputation: Imputation) -> Float[np.ndarray, "segments labels"]:
        return self._attributed("centred", imputation)

    def sources(self) -> Float[np.ndarray, "segments sentences"]:
        """How much of each sentence's log-probability a segment's edit takes away."""
        if (signal := SENTENCE_LOG_PROBS) not in self._fits:
            self._fits[signal] = self.estimator.attributions(self._signal_drops(signal))
        return self._fits[signal]

    @cached_property
    def fit_quality(self) -> dict[int, float]:
        """By data row, the held-out R² of the fit that gave `attribution`."""
        by_row = self.estimator.quality(self._drops("value", "listed"))
        return {row: float(r2[0]) for row, r2 in by_row.items()}

    @property
    def unscored_variants(self) -> int:
        return int(np.isnan(self._drops("value", "listed")).sum())

    @cached_property
    def label_mass(self) -> PerPrompt:
        """A response has no labels."""
        mass = np.exp(label_totals(self.prediction()))
        return np.full_like(mass, np.nan) if self.objective.by_sentence else mass

    @cached_property
    def choice(self) -> PerPrompt:
        """The index of each prompt's likeliest label; NaN where that is not known."""
        return self.counts.choice if self.sampled else self._listed[0].choice

    @property
    def scored_options_whole(self) -> bool:
        """If so, they may be long texts, of which a small share of the probability is no fault."""
        offered, totals = self.objective.offered, self.prediction()
        if offered is None or self.info.facts.continuation == "top_k":
            return False
        return not (np.isnan(totals) & offered)[~np.isnan(totals).all(1)].any()

    # A sampled model's replies.

    @cached_property
    def counts(self) -> LabelCounts:
        counts, unlabelled = (
            np.nan_to_num(self.by_variant(signal)).astype(int)
            for signal in (LABEL_COUNTS, UNLABELLED)
        )
        adaptive = isinstance(self.objective, Occurrence)
        return LabelCounts(counts, unlabelled[:, 0], len(counts) - len(self.owner), adaptive)

    @property
    def replies(self) -> int:
        """How many it gave to each variant."""
        return int(self.counts.replies.max())

    # Other readings of the same model.

    @cached_property
    def second_call(self) -> "ModelScores":
        """Its answers to the same requests again; NaN if it was not asked twice."""
        again = {LOG_PROBS: REPEAT_LOG_PROBS, SENTENCE_LOG_PROBS: REPEAT_SENTENCE_LOG_PROBS}

        def repeated(values: Values) -> Values:
            # A second call took a path of its own, so what it left unsettled is not known.
            names = [s.name for s in (*again, UNSETTLED) if s.name in values]
            unknown = {name: np.full_like(values[name], np.nan) for name in names}
            known = {s.name: values[r.name] for s, r in again.items() if r.name in values}
            kept = {name: values[name] for name in values if name != ORIGINAL_LOG_PROBS.name}
            return kept | unknown | known

        return replace(self, original=repeated(self.original), edited=repeated(self.edited))

    @cached_property
    def one_token(self) -> "ModelScores":
        """With each label read by its given spelling alone."""

        def given(values: Values) -> Values:
            return values | {
                name: np.where(np.arange(block.shape[1]) % SPELLINGS, np.nan, block)
                for name, block in values.items()
                if name in (LOG_PROBS.name, ORIGINAL_LOG_PROBS.name)
            }

        return replace(self, original=given(self.original), edited=given(self.edited))

    # Any signal.

    def by_prompt(self, signal: Signal) -> Float[np.ndarray, "prompts width"]:
        return self.original[signal.name]

    def by_variant(self, signal: Signal) -> Float[np.ndarray, "variants width"]:
        """The prompts first, and then the edited variants."""
        return np.concatenate([self.original[signal.name], self.edited[signal.name]])

    def by_segment(self, signal: Signal) -> Float[np.ndarray, "segments width"]:
        """All NaN for a model that has no such thing."""
        absent = np.full((len(self.owner), 1), np.nan)
        return self.estimator.alone(self.edited.get(signal.name, absent))

    def signal(self, signal: Signal) -> Float[np.ndarray, " segments"]:
        """Of one number a segment."""
        return self.by_segment(signal)[:, 0].astype(float)

    def change(self, signal: Signal) -> Float[np.ndarray, "segments width"]:
        """How far each segment's edit lowers the signal."""
        return self.estimator.alone(self._signal_drops(signal))

    def _signal_drops(self, signal: Signal) -> Float[np.ndarray, "variants width"]:
        return self.by_prompt(signal)[self.owner] - self.edited[signal.name]

    def _attributed(self, of: _Quantity, imputation: Imputation) -> Float[np.ndarray, "segments _"]:
        """An estimator need not be linear, so each quantity is fitted for itself."""
        imputation = imputation if self.has(FLOOR) else "listed"
        if (key := (of, imputation)) not in self._fits:
            self._fits[key] = self.estimator.attributions(self._drops(of, imputation))
        return self._fits[key]

    @cached_property
    def _fits(self) -> dict[object, np.ndarray]:
        return {}

    def _drops(self, of: _Quantity, imputation: Imputation) -> Float[np.ndarray, "variants _"]:
        prompts, variants = self._log_probs(imputation)
        if (repeated := self.edited.get(ORIGINAL_LOG_PROBS.name)) is None:
            before = getattr(prompts, of)[self.owner]
        else:
            # The original as the edit's own pass scored it, so that a resumed run's rounding
            # never enters a difference.
            before = getattr(_LogProbs(self.objective, _totals(repeated), self.owner), of)
        return np.column_stack([before - getattr(variants, of)])

    def _log_probs(self, imputation: Imputation) -> list[_LogProbs]:
        """Those of the prompts, and those of the edited variants."""
        return self._bounded if imputation == "bounded" else self._listed

    @cached_property
    def _listed(self) -> list[_LogProbs]:
        def part(values: Values, owners: Owners) -> _LogProbs:
            unsettled = values[UNSETTLED.name][:, 0] if UNSETTLED.name in values else None
            return _LogProbs(self.objective, _totals(values[LOG_PROBS.name]), owners, unsettled)

        prompts = np.arange(len(self.original[LOG_PROBS.name]))
        return [part(self.original, prompts), part(self.edited, self.owner)]

    @cached_property
    def _bounded(self) -> list[_LogProbs]:
        # A label that is never listed may be several tokens long, and then has no such bound.
        seen = np.isfinite(np.concatenate([part.totals for part in self._listed])).any(0)

        def part(listed: _LogProbs, values: Values) -> _LogProbs:
            totals, offered = listed.totals, self.objective.offered
            bounded = np.isnan(totals) & seen & np.isfinite(totals).any(1, keepdims=True)
            if offered is not None:
                bounded &= offered[listed.owners]
            totals = np.where(bounded, values.get(FLOOR.name, np.nan), totals)
            return _LogProbs(self.objective, totals, listed.owners)

        return list(map(part, self._listed, (self.original, self.edited)))


def _totals(flat: Float[np.ndarray, "rows slots"]) -> Totals:
    shape = len(flat), flat.shape[1] // SPELLINGS, SPELLINGS
    return label_totals(flat.reshape(shape).astype(float))


# How much likelier each segment makes one label, such as an event, as a probability.


PerSegment = Float[np.ndarray, " segments"]
#: The replies that gave the label, those that did not, and those that ended before they showed.
Tallies = Float[np.ndarray, "rows 3"]


class Effects(NamedTuple):
    """The probability with a segment minus that without it, and its 95% interval.

    The fields are columns of segments.parquet. Where nothing is sampled, the interval is a point.
    """

    effect: PerSegment
    effect_low: PerSegment
    effect_high: PerSegment

    @classmethod
    def of_event(cls, scores: ModelScores, owner: Owners) -> "Effects":
        """`owner` gives each segment's prompt."""
        if scores.sampled:
            before, after = tallies(scores, np.zeros(len(scores.log_odds), int))
            return cls.of_tallies(before[owner], after)
        log_odds = scores.log_odds[owner]
        effect = probability(log_odds) - probability(log_odds - scores.attribution)
        return cls(effect, effect, effect)

    @classmethod
    def of_tallies(cls, before: Tallies, after: Tallies, comparisons: int = 1) -> "Effects":
        """The intervals of so many `comparisons` hold all at once."""
        effect = share(before) - share(after)
        interval = effect_interval(before, np.nan_to_num(after), comparisons)
        return cls(effect, *np.where(np.isfinite(effect), interval, np.nan))


def tallies(
    scores: ModelScores, label: Int[np.ndarray, " prompts"]
) -> tuple[Float[np.ndarray, "prompts 3"], Float[np.ndarray, "segments 3"]]:
    """For each prompt, and for each segment's deletion, of the prompt's label of that index.

    A reply with no label did something else. Under an event, though, it was cut short.
    """
    counts = scores.counts
    cut_short = counts.unlabelled * isinstance(scores.objective, Occurrence)
    gave = counts.counts[np.arange(len(cut_short)), np.r_[label, label[scores.owner]]]
    table = np.c_[gave, counts.replies - gave - cut_short, cut_short].astype(float)
    return table[: len(label)], scores.estimator.alone(table[len(label) :])


def share(replies: Tallies) -> Float[np.ndarray, " rows"]:
    with np.errstate(invalid="ignore"):
        return np.asarray(replies[:, 0] / replies[:, :2].sum(1))


def probability(log_odds: Float[np.ndarray, "*rows"]) -> Float[np.ndarray, "*rows"]:
    with np.errstate(invalid="ignore"):  # A search leaves most segments without a value.
        return np.exp(-np.logaddexp(0, -log_odds))
