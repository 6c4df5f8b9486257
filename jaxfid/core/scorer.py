"""What a scorer is given, what it gives back, and what more it may be able to do."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from jaxfid.core.conversation import Conversation, Variant, variant_edits
from jaxfid.core.errors import JaxfidError
from jaxfid.core.internals import Internals, Quantity, Tracer
from jaxfid.core.notes import Note, as_note
from jaxfid.core.readout import Extra, Readout

#: A variant that "failed" may well work later, so the next run scores it again.
Status = Literal["ok", "unanswered", "too_long", "failed"]


class ServerFailure(JaxfidError):
    """A model's server cannot be used. This never stops the other models of a run."""


@dataclass(frozen=True)
class Served:
    """What gave a score. Scores are pooled only if they agree in `version` and `pinned`."""

    #: The model's name in the reply; empty if it has none.
    version: str = ""
    #: The sampling options that were set to 1, such as "temperature and top_p".
    pinned: str = ""
    #: In ISO form and UTC; empty if unknown.
    date: str = ""
    #: OpenAI's `system_fingerprint`, which tells one model's machines and builds apart.
    backend: str = ""


@dataclass(frozen=True)
class Job:
    """A conversation to score, as it stands and under each of `edits`."""

    prompt: Conversation
    edits: tuple[Variant, ...] = ()
    #: The conversation as it stands has a score already, so a scorer may leave it out.
    resumed: bool = field(default=False, compare=False)

    @property
    def variants(self) -> tuple[Variant, ...]:
        return (None, *self.edits)


@dataclass(frozen=True)
class Score:
    """The raw numbers of one conversation (`edit=None`) or one variant of it.

    `values["log_probs"]` has the shape of `Readout.empty_log_probs()`, with NaN for a spelling
    that was not seen. `note` gives the reason for a status other than "ok"; otherwise it may
    show the model's most likely tokens.
    """

    prompt: Conversation
    edit: Variant
    values: Mapping[str, ArrayLike] = field(default_factory=dict)
    status: Status = "ok"
    note: str | None = None
    served: Served | None = None


def note_on(tokens: Iterable[tuple[str, float]]) -> str:
    """A score's note, from each token's text and probability. Equal ones keep their order."""
    likeliest = sorted(tokens, key=lambda token: -token[1])[:5]
    return ", ".join(f"{text!r} {probability:.2f}" for text, probability in likeliest)


@dataclass(frozen=True)
class Generated:
    """A model's greedy reply, after any prefill. With a status other than "ok", `note` says why."""

    text: str = ""
    #: It was stopped by the limit on tokens, or by the model's context.
    cut_short: bool = False
    status: Status = "ok"
    note: str | None = None


@dataclass(frozen=True, kw_only=True)
class Facts:
    """The entries of `ModelInfo.details` that decide behaviour. Each field has its key's name."""

    #: "local", "api", "function" or "published". A user's own scorer may say anything.
    kind: str = ""
    #: The version of the measuring method that gave the scores.
    method: int = 1
    #: The version of the reader of its replies, if it is an API or a function.
    reader: int = 1
    #: Its place in a training run.
    series: str | None = None
    step: int | None = None

    # Of a model with weights.
    id: str | None = None
    adapter: str | None = None
    revision: str | None = None
    architecture: str | None = None
    dtype: str | None = None
    #: "transformers" if that runs it, and then that package's version.
    engine: str | None = None
    transformers: str | None = None
    #: The names of the signals that it cannot give.
    unexposed: Sequence[str] = ()
    label_rule: str | None = None
    label_tokens: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: Each label's spellings were scored whole, and not by their first tokens.
    whole_names: bool = False

    # Of a model behind an API.
    provider: str | None = None
    model: str | None = None
    base_url: str | None = None
    period: int = 1
    #: How a given text is scored.
    continuation: str | None = None
    #: The server's count of the tokens of a very short prompt, if one was sent.
    control_prompt_tokens: int | None = None
    served_as: Sequence[str] = ()
    system_fingerprints: Sequence[str] = ()
    #: The version and the sampling parameters that a study's scores rest on.
    served_version: str | None = None
    served_pins: str | None = None
    served_periods: Sequence[Mapping[str, Any]] = ()
    #: What `api.refresh=N` last found, and whether that was a change since the stored replies.
    last_check: Mapping[str, Any] | None = None
    has_changed: bool = False

    #: Released scores that hold one total for each label, in place of its spellings.
    label_aggregates: bool = False


@dataclass(frozen=True)
class ModelInfo:
    """What analyses and the manifest know of a model. Code reads `facts`, and not `details`."""

    family: str
    open_weights: bool
    parameters: float | None = None
    instruct: bool | None = None
    notes: tuple[str, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def facts(self) -> Facts:
        stated = {fact.name: self.details.get(fact.name) for fact in fields(Facts)}
        return Facts(**{name: value for name, value in stated.items() if value is not None})

    def notes_about(self, model: str) -> list[Note]:
        """Its notes, as sentences of the run."""
        return [as_note(note).about(model) for note in self.notes]


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a scorer can supply beyond the labels' log-probabilities of a `Prompt`."""

    #: It reads `messages`, `prefill` and `tools`. Any other is refused such a conversation.
    conversations: bool = False
    #: It scores each conversation's own `options`.
    options: bool = False
    #: It scores a given response token by token, as `Readout.by_token` asks.
    responses: bool = False
    #: The kinds of `Readout.event` that it can score, such as "calls".
    events: frozenset[str] = frozenset()
    #: Yields each conversation's reply, in order, given the most tokens that one may have.
    generate: Callable[[Sequence[Conversation], int], Iterator[Generated]] | None = None
    #: It runs on this run's own devices, so every host takes part and nothing is paid.
    local: bool = False
    #: It sees only the likeliest single tokens, so a label can go unlisted.
    top_k: bool = False
    #: It is given the stored variants too, and decides itself which of them to ask for again.
    reviews: bool = False
    #: The entries of `Readout.extras` that it honours.
    extras: frozenset[Extra] = frozenset()
    #: Serves the signals that have a `measure` of their own.
    internals: Internals | None = None
    #: Serves those of them that need the engine: gradients and patches.
    tracer: Callable[[Readout, Quantity], Tracer] | None = None
    #: Gives `tokens` and their `rows`, which are stored beside the residuals.
    unembedding: Callable[[], dict[str, np.ndarray]] | None = None


@runtime_checkable
class Scorer(Protocol):
    """A source of label log-probabilities. It may also have `capabilities`."""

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


def score_keys(jobs: Sequence[Job]) -> list[str]:
    return [job.prompt.key(edit) for job in jobs for edit in job.variants]


def cost_of(prompt: Conversation, variant: Variant) -> int:
    """Roughly the characters that a local model computes for a variant."""
    shared = min(
        (0 if edit.role == "system" else edit.start for edit in variant_edits(variant)), default=0
    )
    return 50 + prompt.length - shared


def capabilities_of(scorer: Scorer) -> Capabilities:
    # They are optional, so a scorer may use the name for something else.
    stated = getattr(scorer, "capabilities", None)
    return stated if isinstance(stated, Capabilities) else Capabilities()
