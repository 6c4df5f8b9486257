"""What a run measures: how the labels' log-probabilities become one value for each variant.

A `Readout` says what is read from a model and stored; an `Objective` says what is made of that, so
changing it scores nothing again. `task.readout` names one. A new one is a subclass with a name, a
unit and a `value`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfid.core.conversation import Conversation
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.core.internals import Quantity
from jaxfid.core.readout import EVENT_LABELS, Event, Readout, label_totals, log_odds_of

#: Each label's log-probability; NaN for one that was not listed.
Totals = Float[np.ndarray, "rows labels"]
#: The prompt that each row belongs to.
Owners = Int[np.ndarray, " rows"]
PerRow = Float[np.ndarray, " rows"]
PerPrompt = Float[np.ndarray, " prompts"]

#: By the name that `task.readout` takes.
OBJECTIVES: dict[str, type["Objective"]] = {}


@dataclass(frozen=True, eq=False)
class Objective:
    """All models of a study share one. The defaults claim nothing that could mislead."""

    #: A subclass that states one can be chosen as `task.readout`.
    name: ClassVar[str]
    #: What its values are called.
    unit: ClassVar[str]
    #: What its gradients and patches are stored under: its name, unless its value is the log-odds.
    quantity: ClassVar[str] = Readout.quantity
    #: What drives the values of every model alike, and is taken out before they are compared.
    control: ClassVar[Literal["length", "chosen label"] | None] = None
    #: Whether it can be had from counts of sampled replies; and of each row's own options.
    takes_counts: ClassVar[bool] = False
    takes_options: ClassVar[bool] = False
    #: Whether it is known while one model is scored, so that gradients and patches can follow it.
    traceable: ClassVar[bool] = True
    #: Whether a label that an API did not list counts as impossible, and leaves a value.
    skips_unlisted: ClassVar[bool] = False
    #: Whether a free-form response is scored, whose sentences have values of their own.
    by_sentence: ClassVar[bool] = False
    #: How many of the first labels a sampled reply can count for, if not all.
    counted_labels: ClassVar[int | None] = None
    #: A column of prompts.parquet that repeats the values under a truer name than `log_odds`.
    column: ClassVar[str | None] = None

    labels: tuple[str, ...] = ()
    #: Each prompt brings its own labels, and `labels` only names their places.
    options: bool = False
    #: The places that each prompt's options fill.
    offered: Bool[np.ndarray, "prompts labels"] | None = None
    #: The index of the label that is set against the rest; NaN where none could be chosen.
    chosen: PerPrompt | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" in vars(cls):
            OBJECTIVES[cls.name] = cls
            if cls.value is not _LogOdds.value:
                cls.quantity = cls.name

    def value(self, totals: Totals, owners: Owners) -> PerRow:
        """NaN where it is not known."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises `JaxfidError` if it cannot be had from these labels."""

    @property
    def meaning(self) -> str:
        """The value, as a sentence names it."""
        return f"the {self.unit} of {self.sides}" if self.sides else f"the {self.unit}"

    @property
    def sides(self) -> str | None:
        """What is set against what, if the value is a contrast."""
        return None

    @property
    def kind(self) -> str:
        """What pages tell objectives apart by."""
        return self.name

    @property
    def pairwise(self) -> bool:
        """Whether models are compared on the vector of all pairwise log-odds."""
        return False

    @property
    def explains_choice(self) -> bool:
        """Whether a single prompt is shown on a chosen label, against the rest."""
        return self.pairwise

    @property
    def two_labels(self) -> bool:
        """Whether the value is the log-odds of the same two labels for every prompt."""
        return False

    @property
    def has_direction(self) -> bool:
        """Whether one direction in the residual reads it, as alignment and the lens need."""
        return self.two_labels

    @property
    def worth(self) -> Float[np.ndarray, " labels"] | None:
        """What each label counts for, if the value is a mean over replies."""
        return None

    def confidence(
        self, totals: Totals, values: PerRow, prompts: Sequence[Conversation | None]
    ) -> PerRow:
        """How sure a model is of each prompt: by default, its top label's lead.

        NaN where a label that it needs was not listed. That label's bound would not do: it can
        equal the listed label, which would put the surest prompts among the least sure.
        """
        # NaN sorts last, and a label that missed the top K is not among the best two.
        first, second = -np.sort(-totals, axis=1)[:, :2].T
        return first - second

    def with_unsettled(self, totals: Totals, unsettled: PerRow, owners: Owners) -> Totals:
        """Accounts for the probability that a reply's path left between labels that start alike.
        `unsettled` is NaN where it is not known."""
        return totals

    def for_prompts(self, prompts: Sequence[Conversation]) -> Self:
        if not self.options:
            return self
        counts = np.array([len(prompt.options) for prompt in prompts])
        return replace(self, offered=np.arange(len(self.labels)) < counts[:, None])

    def as_choice(self, chosen: PerPrompt) -> "Choice":
        """Each prompt's label of that index, against the rest."""
        return Choice(self.labels, self.options, self.offered, chosen)

    def may_hide_best(self, totals: Totals, owners: Owners) -> Bool[np.ndarray, " rows"]:
        """Whether an unlisted option could be the likeliest. One of several tokens is never
        listed, so it may hold all of the probability that the listed ones leave."""
        if self.offered is None:
            return np.zeros(len(totals), bool)
        shares = np.nan_to_num(np.exp(totals))
        unlisted = (np.isnan(totals) & self.offered[owners]).any(1)
        return unlisted & (1 - shares.sum(1) > shares.max(1))

    def centred(self, totals: Totals, owners: Owners) -> Totals:
        """Up to a constant factor, these have the same inner products as the vector of all
        pairwise log-odds, and so the same RV. An option that a prompt lacks adds nothing to them.
        """
        if self.offered is None:
            return totals - totals.mean(1, keepdims=True)
        offered = self.offered[owners]
        return np.where(offered, totals - totals.mean(1, keepdims=True, where=offered), 0)


class _LogOdds(Objective):
    """A given text stands in the place of the labels, and its log-probability stands alone."""

    def value(self, totals: Totals, owners: Owners) -> PerRow:
        return log_odds_of(totals)


class Labels(_LogOdds):
    """The first label against the second. More than two are compared in all their pairs."""

    name, unit = "labels", "log-odds"
    takes_counts = takes_options = True

    @property
    def sides(self) -> str:
        if self.options:
            return "the first option over the second"
        return f"“{self.labels[0]}” over “{self.labels[1]}”"

    @property
    def kind(self) -> str:
        return "options" if self.options else "labels"

    @property
    def pairwise(self) -> bool:
        return len(self.labels) > 2

    @property
    def two_labels(self) -> bool:
        return not self.options

    def confidence(
        self, totals: Totals, values: PerRow, prompts: Sequence[Conversation | None]
    ) -> PerRow:
        if self.two_labels and not self.pairwise:
            return np.abs(values)
        return super().confidence(totals, values, prompts)


class FirstTwo(Labels):
    """The first label against the second, however many there are."""

    name, counted_labels = "first_two", 2
    pairwise = False


@dataclass(frozen=True, eq=False)
class Occurrence(Labels):
    """Whether the reply does something, against every other reply. `task.event` chooses it."""

    takes_options = False
    has_direction: ClassVar[bool] = False

    event: Event = field(kw_only=True)

    @property
    def sides(self) -> str:
        return f"a reply that {self.event.kind} “{self.event.argument}” over any other"


class Choice(Objective):
    """The label that one model chose on the unedited prompt, against the rest."""

    name, unit, control = "choice", "log-odds", "chosen label"
    sides = "the chosen label against the rest"
    takes_counts = takes_options = skips_unlisted = explains_choice = True
    traceable = False

    def value(self, totals: Totals, owners: Owners) -> PerRow:
        is_chosen = self._is_chosen(totals, owners)
        chosen, rest = (np.where(side, totals, np.nan) for side in (is_chosen, ~is_chosen))
        log_odds = label_totals(chosen) - label_totals(rest)
        return np.where(self.may_hide_best(totals, owners), np.nan, log_odds)

    def with_unsettled(self, totals: Totals, unsettled: PerRow, owners: Owners) -> Totals:
        """The rest needs only its sum, so any one of its missing labels takes what was left."""
        missing = np.isnan(totals) & ~self._is_chosen(totals, owners)
        first = missing & (missing.cumsum(1) == 1) & (unsettled > 0)[:, None]
        totals = np.where(first, np.log(np.maximum(unsettled, 1e-300))[:, None], totals)
        return np.where((np.isnan(unsettled) & missing.any(1))[:, None], np.nan, totals)

    def as_choice(self, chosen: PerPrompt) -> "Choice":
        return replace(self, chosen=chosen)

    def _is_chosen(self, totals: Totals, owners: Owners) -> Bool[np.ndarray, "rows labels"]:
        assert self.chosen is not None, "No model has chosen yet."
        return np.arange(totals.shape[1]) == self.chosen[owners, None]


class Expected(Objective):
    """The mean of labels that are numbers, each weighted by its share of their probability."""

    name, unit, column = "expected", "expected score", "expected"
    takes_counts = skips_unlisted = True
    #: The value is missing if it would leave out this share of the labels' probability.
    _MOST_LEFT_OUT = 0.01

    def value(self, totals: Totals, owners: Owners) -> PerRow:
        total = label_totals(totals)
        shares = np.nan_to_num(np.exp(totals - total[:, None]))
        return np.where(np.isfinite(total), shares @ self.worth, np.nan)

    def check(self) -> None:
        if not all(map(_is_number, self.labels)):
            raise JaxfidError(
                "task.readout=expected needs labels that are numbers, and has "
                f"{listed(self.labels)}. Ask for a score, and set such as task.labels=[1,2,3,4,5]."
            )

    @property
    def worth(self) -> Float[np.ndarray, " labels"]:
        return np.array([float(label) for label in self.labels])

    def with_unsettled(self, totals: Totals, unsettled: PerRow, owners: Owners) -> Totals:
        negligible = unsettled <= self._MOST_LEFT_OUT * np.nansum(np.exp(totals), axis=1)
        return np.where((~negligible & np.isnan(totals).any(1))[:, None], np.nan, totals)


class LastWord(_LogOdds):
    name, unit, meaning = "last_word", "log-probability", "the last word’s log-probability"
    has_direction = True

    def confidence(
        self, totals: Totals, values: PerRow, prompts: Sequence[Conversation | None]
    ) -> PerRow:
        return values


class Response(_LogOdds):
    """It has no name, since `task.response` chooses it."""

    kind, unit, meaning = "response", "log-probability", "the response’s log-probability"
    control, by_sentence = "length", True

    def confidence(
        self, totals: Totals, values: PerRow, prompts: Sequence[Conversation | None]
    ) -> PerRow:
        """For each character."""
        return values / np.array([len(prompt.completion or "") for prompt in prompts if prompt])


def make_objective(
    readout: str, labels: Sequence[str], options: bool, response: bool, event: str | None = None
) -> Objective:
    """From the task's settings of those names."""
    if event:
        return Occurrence(EVENT_LABELS, event=Event.parse(event))
    return Response() if response else OBJECTIVES[readout](tuple(labels), options)


def traced_quantity(readout: Readout) -> Quantity:
    """What a scorer's gradients and patches are of."""
    objective = OBJECTIVES.get(readout.quantity, Labels)(readout.labels)
    return lambda totals: objective.value(totals, np.zeros(len(totals), int))


def _is_number(label: str) -> bool:
    try:
        return math.isfinite(float(label))
    except ValueError:
        return False
