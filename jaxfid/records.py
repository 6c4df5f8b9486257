"""What passes between tasks, scorers and the store."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

Role = Literal["system", "user"]
ROLES: tuple[Role, ...] = ("system", "user")

Status = Literal["ok", "unanswered", "too_long"]

#: Costly signals, computed only on request.
Extra = Literal["layers", "lens_kl", "residuals"]

#: Each label has this many spellings: four cases times three prefixes.
SPELLINGS = 12


def digest(content: Any) -> str:
    """A 128-bit name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Edit:
    """The span [start, end) of one message, and the text that takes its place."""

    role: Role
    start: int
    end: int
    replacement: str = ""


@dataclass(frozen=True)
class Prompt:
    """One conversation. `system=None` sends no system turn; "" sends an empty one."""

    system: str | None
    user: str
    completion: str | None = None

    def message(self, role: Role) -> str:
        return self.user if role == "user" else self.system or ""

    def edited(self, edit: Edit | None) -> "Prompt":
        if edit is None:
            return self
        text = self.message(edit.role)
        text = text[: edit.start] + edit.replacement + text[edit.end :]
        return replace(self, user=text) if edit.role == "user" else replace(self, system=text)

    def key(self, edit: Edit | None = None) -> str:
        """Names this prompt, or one edit of it, by content."""
        if edit is None:
            return self._digest
        key = f"{self._digest}:{edit.role[0]}{edit.start}-{edit.end}"
        return f"{key}:{digest(edit.replacement)}" if edit.replacement else key

    @cached_property
    def _digest(self) -> str:
        return digest([self.system, self.user, self.completion])


@dataclass(frozen=True)
class Job:
    """A prompt to score, as it stands and under each edit."""

    prompt: Prompt
    edits: tuple[Edit, ...] = ()

    @property
    def variants(self) -> tuple[Edit | None, ...]:
        return (None, *self.edits)


@dataclass(frozen=True)
class Readout:
    """What to read from a model: its labels or, with none, each prompt's completion.

    `stems` are the labels' first tokens where those differ ("contr" for "contradiction").
    """

    labels: tuple[str, ...] = ()
    stems: tuple[str, ...] = ()
    variants: bool = True
    extras: frozenset[Extra] = frozenset()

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
        table: list[list[str | None]] = []
        for own in candidates:
            rivals = {text for other in candidates if other is not own for text in other}
            table.append(
                [
                    text
                    if slot == 0 or (self.variants and text not in {*rivals, *own[:slot]})
                    else None
                    for slot, text in enumerate(own)
                ]
            )
        return table

    @property
    def key(self) -> str:
        """Extras are left out: they add numbers, and change none."""
        return digest([self.labels, self.stems or self.labels, self.variants])

    def empty_log_probs(self) -> Float[np.ndarray, "labels spellings"]:
        return np.full((max(len(self.labels), 1), SPELLINGS), np.nan)


def label_totals(
    log_probs: Float[np.ndarray, "*rows labels spellings"],
) -> Float[np.ndarray, "*rows labels"]:
    """The log-sum-exp over each label's spellings; NaN where none was seen."""
    peak = np.fmax.reduce(log_probs, axis=-1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return peak + np.log(np.nansum(np.exp(log_probs - peak[..., None]), axis=-1))


def log_odds_of(totals: Float[np.ndarray, "*rows labels"]) -> Float[np.ndarray, "*rows"]:
    """The first label against the second. A completion's log-probability stands alone."""
    return totals[..., 0] - totals[..., 1] if totals.shape[-1] > 1 else totals[..., 0]


@dataclass(frozen=True)
class Score:
    """The raw numbers of one prompt (`edit=None`) or one edit of it.

    `values["log_probs"]` has the shape of `Readout.empty_log_probs()`, with NaN for a spelling
    that was not seen. `note` gives the reason for a status other than "ok"; otherwise it may
    show the model's most likely tokens.
    """

    prompt: Prompt
    edit: Edit | None
    values: Mapping[str, ArrayLike] = field(default_factory=dict)
    status: Status = "ok"
    note: str | None = None


@dataclass(frozen=True)
class ModelInfo:
    """What analyses and the manifest know of a model."""

    family: str
    open_weights: bool
    parameters: float | None = None
    instruct: bool | None = None
    notes: tuple[str, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)


@runtime_checkable
class Scorer(Protocol):
    """A source of label log-probabilities."""

    name: str

    def fingerprint(self) -> str:
        """Changes whenever the scores would. Keys the store, so it should be quick."""

    def prepare(self, jobs: Sequence[Job], readout: Readout) -> None:
        """Raise `JaxfidError` if the jobs could never be scored. Runs before any model works."""

    def score(self, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        """Yield a score for every variant of every job, in any order."""

    def describe(self, readout: Readout) -> ModelInfo:
        """Called once the first score has arrived."""

    def close(self) -> None:
        """Free memory and connections."""
