"""One model's values in a study, and the log-odds and attributions that follow from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfid.core import SPELLINGS, ModelInfo, Signal, label_totals
from jaxfid.data.variants import Estimator, LeaveOneOut
from jaxfid.signals.outputs import FLOOR, LOG_PROBS, ORIGINAL_LOG_PROBS, REPEAT_LOG_PROBS
from jaxfid.signals.paths import UNSETTLED
from jaxfid.signals.residual import DELTA_NORM
from jaxfid.signals.sampled import LABEL_COUNTS, UNLABELLED
from jaxfid.study.contrast import Contrast, Owners, Totals
from jaxfid.study.responses import REPEAT_SENTENCE_LOG_PROBS, SENTENCE_LOG_PROBS
from jaxfid.study.tally import Tally
from jaxfid.study.unsettled import accounted_for

#: How labels are read: as listed, with unlisted ones at their bound, from a repeated call,
#: or by the one token of the label as given.
Reading = Literal["listed", "bounded", "repeat", "one_token"]
#: By the name of the signal.
Values = dict[str, Float[np.ndarray, "_ _"]]
#: One or more numbers for each row, from its labels' log-probabilities.
Quantity = Callable[[Totals, Owners], np.ndarray]


@dataclass(frozen=True)
class Reach:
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
    reach: Reach | None = None
    contrast: Contrast = field(default_factory=Contrast)
    #: Why each signal that would mislead under this readout was taken away, by its name.
    withheld: Mapping[str, str] = field(default_factory=dict)

    def has(self, signal: Signal) -> bool:
        return signal.name in self.original or signal.name in self.edited

    @property
    def sampled(self) -> bool:
        """Whether it gave only text. It then has counts, and no log-odds or attributions."""
        return self.has(LABEL_COUNTS)

    @cached_property
    def tally(self) -> Tally:
        """Of a sampled model."""
        counts, unlabelled = (
            np.nan_to_num(np.concatenate([self.original[name], self.edited[name]])).astype(int)
            for name in (LABEL_COUNTS.name, UNLABELLED.name)
        )
        return Tally(counts, unlabelled[:, 0], len(self._prompts))

    @property
    def replies(self) -> int:
        """How many a sampled model gave to each variant."""
        return int(self.tally.replies.max())

    @property
    def system_only(self) -> bool:
        return self.reach is not None and self.reach.system_only

    @property
    def ran_here(self) -> bool:
        """Whether jaxfid ran its weights, so that no label can have missed a top K."""
        return self.has(DELTA_NORM) and not (self.reach and self.reach.final)

    def why_without(self, signal: Signal) -> str:
        if signal.name in self.withheld:
            return self.withheld[signal.name]
        if signal.needs == "repeat":
            return "it was not called twice (api.repeat=true)"
        if self.reach and self.reach.final:
            return self.reach.final
        if self.sampled:
            return "it gives only text"
        if signal.name in self.info.details.get("unexposed", ()):
            return "transformers does not expose this signal"
        if self.ran_here and signal.measure:
            return f"command=run measures this signal only with signals=[{signal.name}]"
        if self.ran_here:
            return "this signal is not in the store; command=run computes it"
        return "it gives log-probabilities only, and no layers"

    def prediction(self, reading: Reading = "listed") -> Float[np.ndarray, "prompts labels"]:
        """Each label's log-probability."""
        return self._read(reading)[0]

    def response(self, reading: Reading = "listed") -> Float[np.ndarray, "segments labels"]:
        """How much of each label's log-probability a segment's edit takes away."""
        return self._attributed(_each_label, reading)

    def value(self, reading: Reading = "listed") -> Float[np.ndarray, " prompts"]:
        """The readout: log-odds, an expected score, or a reply's log-probability."""
        return self.contrast.value(self._contrasted(reading)[0], self._prompts)

    def effect(self, reading: Reading = "listed") -> Float[np.ndarray, " segments"]:
        """How much of the readout a segment's edit takes away."""
        return self._attributed(self.contrast.value, reading)[:, 0]

    def leanings(self, reading: Reading = "listed") -> Float[np.ndarray, "prompts labels"]:
        """All pairwise log-odds, as `Contrast.centred` holds them."""
        return self.contrast.centred(self.prediction(reading), self._prompts)

    def leaning_effects(self, reading: Reading = "listed") -> Float[np.ndarray, "segments labels"]:
        return self._attributed(self.contrast.centred, reading)

    @cached_property
    def log_odds(self) -> Float[np.ndarray, " prompts"]:
        return self.value()

    @cached_property
    def attribution(self) -> Float[np.ndarray, " segments"]:
        return self.effect()

    def sources(self, reading: Reading = "listed") -> Float[np.ndarray, "segments sentences"]:
        """How much of each sentence's log-probability a segment's edit takes away."""
        signal = REPEAT_SENTENCE_LOG_PROBS if reading == "repeat" else SENTENCE_LOG_PROBS
        if (key := (signal.name, reading)) not in self._fits:
            drops = np.full_like(self.edited[SENTENCE_LOG_PROBS.name], np.nan)
            if self.has(signal):
                drops = self.by_prompt(signal)[self.owner] - self.edited[signal.name]
            self._fits[key] = self.estimator.attributions(drops)
        return self._fits[key]

    @cached_property
    def fit_quality(self) -> dict[int, float]:
        """By data row, the held-out R² of the fit that gave `attribution`."""
        found = self.estimator.quality(self._drops(self.contrast.value, "listed"))
        return {row: float(r2[0]) for row, r2 in found.items()}

    @property
    def unscored_variants(self) -> int:
        return int(np.isnan(self._drops(self.contrast.value, "listed")).sum())

    @cached_property
    def label_mass(self) -> Float[np.ndarray, " prompts"]:
        return np.exp(label_totals(self.prediction()))

    @cached_property
    def choice(self) -> Float[np.ndarray, " prompts"]:
        """The index of the likeliest label. A fixed one that missed the top K is not it."""
        if self.sampled:
            return self.tally.choice
        totals = self.prediction()
        best = np.nan_to_num(totals, nan=-np.inf).argmax(1)
        unknown = np.isnan(totals).all(1) | self.contrast.may_hide_best(totals, self._prompts)
        if self.has(UNSETTLED):
            unknown |= self.by_prompt(UNSETTLED)[:, 0] > np.nan_to_num(np.exp(totals)).max(1)
        return np.where(unknown, np.nan, best)

    @property
    def scored_options_whole(self) -> bool:
        """If so, they may be long texts, of which a small share of the probability is no fault."""
        if self.contrast.offered is None or self.info.details.get("continuation") == "top_k":
            return False
        totals = self.prediction()
        answered = ~np.isnan(totals).all(1)
        return not (np.isnan(totals) & self.contrast.offered)[answered].any()

    def by_prompt(self, signal: Signal) -> Float[np.ndarray, "prompts width"]:
        return self.original[signal.name]

    def by_segment(self, signal: Signal) -> Float[np.ndarray, "segments width"]:
        """All NaN for a model that has no such thing."""
        absent = np.full((len(self.owner), 1), np.nan)
        return self.estimator.alone(self.edited.get(signal.name, absent))

    def signal(self, signal: Signal) -> Float[np.ndarray, " segments"]:
        """Of one number a segment."""
        return self.by_segment(signal)[:, 0].astype(float)

    def change(self, signal: Signal) -> Float[np.ndarray, "segments width"]:
        """How far each segment's edit lowers the signal."""
        return self.estimator.alone(self.by_prompt(signal)[self.owner] - self.edited[signal.name])

    @cached_property
    def _readings(self) -> dict[Reading, list[np.ndarray]]:
        return {}

    @cached_property
    def _fits(self) -> dict[tuple[str, Reading], np.ndarray]:
        return {}

    @property
    def _prompts(self) -> Int[np.ndarray, " prompts"]:
        return np.arange(len(self.original[LOG_PROBS.name]))

    def _attributed(self, quantity: Quantity, reading: Reading) -> Float[np.ndarray, "segments _"]:
        """An estimator need not be linear, so each quantity is fitted for itself."""
        if reading == "bounded" and not self.has(FLOOR):
            reading = "listed"
        if (key := (quantity.__name__, reading)) not in self._fits:
            self._fits[key] = self.estimator.attributions(self._drops(quantity, reading))
        return self._fits[key]

    def _drops(self, quantity: Quantity, reading: Reading) -> Float[np.ndarray, "variants _"]:
        read = self._contrasted if quantity == self.contrast.value else self._read
        original, edited = read(reading)
        if self.has(ORIGINAL_LOG_PROBS) and reading != "repeat":
            # The original as the edit's own pass scored it, so that a resumed run's rounding
            # never enters a difference.
            before = _totals(self.edited[ORIGINAL_LOG_PROBS.name], reading)
        else:
            before = original[self.owner]
        return np.column_stack([quantity(before, self.owner) - quantity(edited, self.owner)])

    def _read(self, reading: Reading) -> list[np.ndarray]:
        """The labels' totals for the prompts, and for the variants."""
        if reading not in self._readings:
            self._readings[reading] = (
                self._bounded()
                if reading == "bounded"
                else [_totals(_call(v, reading), reading) for v in (self.original, self.edited)]
            )
        return self._readings[reading]

    def _contrasted(self, reading: Reading) -> list[np.ndarray]:
        """As `_read`, with what a reply's path left unsettled, for `Contrast.value`."""
        if not self.has(UNSETTLED) or reading == "bounded":
            return self._read(reading)
        parts = self._read(reading), (self.original, self.edited), (self._prompts, self.owner)
        known = np.nan if reading == "repeat" else 1.0  # A second call took a path of its own.
        return [
            accounted_for(totals, known * values[UNSETTLED.name][:, 0], self.contrast, owners)
            for totals, values, owners in zip(*parts, strict=True)
        ]

    def _bounded(self) -> list[np.ndarray]:
        listed = self._read("listed")
        # A label that is never listed may be several tokens long, and then has no such bound.
        seen = np.isfinite(np.concatenate(listed)).any(0)
        bounded = []
        parts = (self.original, self.edited), (self._prompts, self.owner)
        for totals, values, owners in zip(listed, *parts, strict=True):
            anchored = np.isfinite(totals).any(1, keepdims=True)
            if self.contrast.offered is not None:
                anchored = anchored & self.contrast.offered[owners]
            floor = values.get(FLOOR.name, np.nan)
            bounded.append(np.where(np.isnan(totals) & anchored & seen, floor, totals))
        return bounded


def _each_label(totals: Totals, owners: Owners) -> Totals:
    return totals


def _call(values: Values, reading: Reading) -> Float[np.ndarray, "rows slots"]:
    """The log-probabilities of the first call, or of the repeated one."""
    first = values[LOG_PROBS.name]
    if reading == "repeat":
        return values.get(REPEAT_LOG_PROBS.name, np.full_like(first, np.nan))
    return first


def _totals(
    flat: Float[np.ndarray, "rows slots"], reading: Reading
) -> Float[np.ndarray, "rows labels"]:
    table = flat.reshape(len(flat), flat.shape[1] // SPELLINGS, SPELLINGS).astype(float)
    return table[..., 0] if reading == "one_token" else label_totals(table)
