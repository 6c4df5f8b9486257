"""What is read from a model, and how its spellings add up to log-odds."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxfid.core.errors import JaxfidError
from jaxfid.core.hashing import digest

#: Groups of costly signals, which a model with weights adds to its pass only on request.
Extra = Literal["layers", "lens_kl", "residuals"]

#: Each label has this many spellings: four cases times three prefixes.
SPELLINGS = 12

_JSON_LITERAL = re.compile(r"true|false|-?(0|[1-9]\d*)(\.\d+)?")

#: The labels of an event. Every reply has one of them.
EVENT_LABELS = ("does", "does_not")


def compiled(setting: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise JaxfidError(f"The pattern of {setting} cannot be read: {error}.") from None


class Event(NamedTuple):
    """Something that a reply does: it "contains" a text, "matches" a pattern or "calls" a tool."""

    kind: str
    argument: str

    @classmethod
    def parse(cls, setting: str) -> "Event":
        kind, _, argument = setting.partition(":")
        if kind not in ("contains", "matches", "calls") or not argument.strip():
            raise JaxfidError(
                f"task.event is {setting[:60]!r}. Write contains:TEXT, matches:REGEX or "
                "calls:TOOL, such as 'task.event=contains:90 days'."
            )
        if kind == "matches":
            compiled("task.event", argument)
        return cls(kind, argument.strip() if kind == "calls" else argument)

    def __str__(self) -> str:
        return f"{self.kind}:{self.argument}"


@dataclass(frozen=True)
class Readout:
    """What to read from a model: its labels or, with none, each prompt's completion.

    `stems` are the labels' first tokens where those differ ("contr" for "contradiction").
    `rule` says which spellings a local model counts: all, each "whole"; those of "one_token"; or
    as the "paper" does, which is those of one token after a chat template.

    With `options`, each conversation brings its own labels, and `labels` only names their places.
    Each is scored whole, in its first slot. With `by_token`, a completion is a free-form response,
    and each of its tokens keeps its own log-probability. With `reply_field`, the label is that
    field of a JSON reply or of a tool call; `a.b` is `b` within `a`. With an `event`, the labels
    are `EVENT_LABELS`, which are no text to look for: they say whether a reply does it.

    `quantity` is what the run makes of the labels. It changes no score, only their gradients.
    """

    labels: tuple[str, ...] = ()
    stems: tuple[str, ...] = ()
    variants: bool = True
    extras: frozenset[Extra] = frozenset()
    rule: str = "whole"
    options: bool = False
    by_token: bool = False
    reply_field: str | None = None
    quantity: str = "log_odds"
    event: Event | None = None
    #: Its group holds the label of a reply that is read as text.
    label_pattern: str | None = None

    @cached_property
    def spellings(self) -> list[list[str | None]]:
        """The `SPELLINGS` slots of each label, the given spelling first.

        A slot is None where it repeats an earlier one, or could mean another label.
        """
        candidates = [
            [
                prefix + cased
                for prefix in ("", " ", "_")
                for cased in (stem, stem.lower(), stem.title(), stem.upper())
            ]
            for stem in self.stems or self.labels
        ]
        owners = Counter(text for texts in candidates for text in set(texts))
        return [
            [
                text
                if slot == 0 or (self.variants and owners[text] == 1 and text not in texts[:slot])
                else None
                for slot, text in enumerate(texts)
            ]
            for texts in candidates
        ]

    @property
    def key(self) -> str:
        """Extras are left out: they add numbers, and change none. So are the places of options,
        whose number depends on the rows that are loaded."""
        labels = () if self.options else self.labels
        read = [labels, self.stems or labels, self.variants]
        rule = [] if self.rule == "whole" else [self.rule]
        kinds = [kind for kind in ("options", "by_token") if getattr(self, kind)]
        field = [] if self.reply_field is None else [{"field": self.reply_field}]
        event = [{"event": str(self.event)}] if self.event else []
        pattern = [{"pattern": self.label_pattern}] if self.label_pattern else []
        return digest([*read, *rule, *kinds, *field, *event, *pattern])

    @property
    def reply_start(self) -> str:
        """A JSON reply up to its label. Numbers, `true` and `false` stand without quotes."""
        if self.reply_field is None:
            return ""
        keys = [json.dumps(key, ensure_ascii=False) for key in self.reply_field.split(".")]
        bare = not self.options and all(map(_JSON_LITERAL.fullmatch, self.labels))
        return " ".join(f"{{{key}:" for key in keys) + ("" if bare else ' "')

    def empty_log_probs(self) -> Float[np.ndarray, "labels spellings"]:
        return np.full((max(len(self.labels), 1), SPELLINGS), np.nan)


def label_totals(
    log_probs: Float[np.ndarray, "*rows labels spellings"],
) -> Float[np.ndarray, "*rows labels"]:
    """The log-sum-exp over each label's spellings; NaN where none was seen."""
    # NumPy is slow at reducing a short last axis.
    peak = reduce(np.fmax, np.moveaxis(log_probs, -1, 0))
    with np.errstate(divide="ignore", invalid="ignore"):
        return peak + np.log(total_probability(log_probs - peak[..., None]))


def total_probability(log_probs: Float[np.ndarray, "*rows slots"]) -> Float[np.ndarray, "*rows"]:
    """Of the values that were seen."""
    # A value too low to count takes the place of NaN, since a mask is several times slower.
    shares = np.fmax(log_probs, -700)
    return np.asarray(np.exp(shares, out=shares).sum(-1))


def log_odds_of(totals: Float[np.ndarray, "*rows labels"]) -> Float[np.ndarray, "*rows"]:
    """The first label against the second. A completion's log-probability stands alone."""
    return np.asarray(totals[..., 0] - totals[..., 1]) if totals.shape[-1] > 1 else totals[..., 0]
