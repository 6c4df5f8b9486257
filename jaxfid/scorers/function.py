"""The shortest way to plug in a model of one's own."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float, Int

from jaxfid.core import (
    Capabilities,
    Conversation,
    Job,
    Message,
    ModelInfo,
    Readout,
    Score,
    Variant,
    digest,
)
from jaxfid.core.errors import JaxfidError, at_least, unknown
from jaxfid.scorers import counting
from jaxfid.scorers.counting import Reply, counted_score, require_countable, tally
from jaxfid.signals.outputs import LOG_PROBS, TOKEN_ENDS, TOKEN_LOG_PROBS
from jaxfid.stats.shares import LOOKS, is_decided

#: Rounding can leave a certain label's log-probability just above 0.
_ROUNDING = 1e-3
_SAMPLES = 8
#: A function stops if so many of its first prompts give no label.
_TRIAL_PROMPTS = 3

Said = str | Message


@dataclass(frozen=True)
class FunctionScorer:
    """Wraps a function from a prompt or a conversation to its labels' log-probabilities.

    A label that the function leaves out is missing. With options, the keys are `prompt.options`,
    and for a completion or a response the key is `prompt.completion`. For a response it may
    instead return a list of (text, log-probability) for its tokens, which each sentence needs for
    attributions of its own.

    It may instead return the text of a reply, such as a hard label. It is then called `samples`
    times for each variant, and the labels are counted; or it returns a list of replies at once.
    For an event it is called up to four times as often, where the effect is undecided. A reply
    that calls a tool is a `Message`.

    With a `version`, stored scores are reused until it or `name` changes. With none they serve
    this object alone, so that an edited function gets no stale scores.
    """

    name: str
    function: Callable[
        [Any], Mapping[str, float] | Sequence[tuple[str, float]] | Said | Sequence[Said]
    ]
    version: str | None = None
    samples: int = _SAMPLES
    _identity: str = field(default_factory=lambda: uuid.uuid4().hex, init=False, repr=False)
    #: Whether the function has given text: one value, unless it has been inconsistent.
    _gave_text: set[bool] = field(default_factory=set, init=False, repr=False, compare=False)
    #: An event's counts, by the unedited prompt and the readout's key.
    _tallies: dict[tuple[Conversation, str], np.ndarray] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    #: The keys of the readouts under which some reply has held a label.
    _labelled: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    capabilities: ClassVar = Capabilities(
        conversations=True, options=True, responses=True, events=counting.EVENTS
    )

    def __post_init__(self) -> None:
        at_least("samples", self.samples, 1)

    def fingerprint(self) -> str:
        samples = [] if self.samples == _SAMPLES else [self.samples]
        return digest(["function", self.name, self.version or self._identity, *samples])

    def prepare(self, jobs: Sequence[Job], readout: Readout) -> None:
        """A function needs no set-up."""

    def score(self, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        for done, job in enumerate(jobs, 1):
            score = None
            for edit in job.edits if job.resumed else job.variants:
                prompt = job.prompt.edited(edit)
                result: Any = self.function(prompt)
                if self._is_text(result):
                    require_countable(self.name, readout)
                    yield (score := self._counted(result, job.prompt, edit, readout))
                    continue
                values = {}
                if readout.by_token and isinstance(result, list | tuple):
                    values = _by_token(result, prompt.completion or "")
                    result = {prompt.completion or "": values[TOKEN_LOG_PROBS.name].sum()}
                values[LOG_PROBS.name] = _log_probs(result, prompt, readout)
                yield Score(job.prompt, edit, values)
            is_last_trial = done == _TRIAL_PROMPTS < len(jobs)
            if score and is_last_trial and readout.key not in self._labelled:
                raise JaxfidError(
                    f"{self.name} gave no label for its first {done} prompts: none can be read "
                    f"from {score.note}. {counting.ADVICE}"
                )

    def describe(self, readout: Readout) -> ModelInfo:
        details = {"kind": "function", "revision": self.version, "reader": counting.METHOD}
        return ModelInfo(family=self.name, open_weights=False, details=details)

    def close(self) -> None:
        """A function holds nothing to free."""

    def _counted(self, first: Any, prompt: Conversation, edit: Variant, readout: Readout) -> Score:
        """A list of replies is all that its variant gets."""
        said = [first] if isinstance(first, Said) else list(first)
        for look in LOOKS if readout.event else LOOKS[:1]:
            while isinstance(first, Said) and len(said) < look * self.samples:
                if not isinstance(reply := self.function(prompt.edited(edit)), Said):
                    raise _inconsistent(reply)
                said.append(reply)
            score = counted_score(prompt, edit, list(map(_as_reply, said)), readout)
            if readout.event and edit and is_decided(self._unedited(prompt, readout), tally(score)):
                break
        if readout.event and edit is None:
            self._tallies[prompt, readout.key] = tally(score)
        if tally(score)[:-1].any():
            self._labelled.add(readout.key)
        return score

    def _unedited(self, prompt: Conversation, readout: Readout) -> Int[np.ndarray, " answers"]:
        """A run that resumes another has not seen the replies to the unedited prompt."""
        if (prompt, readout.key) not in self._tallies:
            self._counted(self.function(prompt), prompt, None, readout)
        return self._tallies[prompt, readout.key]

    def _is_text(self, result: object) -> bool:
        items = result if isinstance(result, list | tuple) else [result]
        kinds = {isinstance(item, Said) for item in items} or {False}
        self._gave_text.update(kinds)
        if len(self._gave_text) > 1:
            raise _inconsistent(result)
        return kinds.pop()


def _as_reply(said: Said) -> Reply:
    return Reply(said) if isinstance(said, str) else Reply(said.text, said.tool_calls)


def _inconsistent(result: object) -> JaxfidError:
    return JaxfidError(
        f"The function gave {result!r:.60}. It must give text for every prompt, or for none; "
        'return "" for a reply that has no label.'
    )


def _log_probs(
    result: object, prompt: Conversation, readout: Readout
) -> Float[np.ndarray, "labels spellings"]:
    if not isinstance(result, Mapping):
        raise JaxfidError(
            f"The function must return a dict of labels and their log-probabilities, or "
            f"the text of a reply, and gave {result!r:.60}."
        )
    labels = prompt.options or readout.labels or (prompt.completion or "",)
    for label in result:
        if label not in labels:
            raise unknown("label", label, labels)
    table = readout.empty_log_probs()
    table[: len(labels), 0] = [result.get(label, np.nan) for label in labels]
    _require_log_probs(table, result)
    return table


def _by_token(tokens: Sequence[Any], response: str) -> dict[str, np.ndarray]:
    try:
        texts, given = zip(*tokens, strict=True)
        spelt, log_probs = "".join(texts), np.array(given, float)
    except (TypeError, ValueError):
        raise JaxfidError(
            "For a response, the function must return a list of each token's text and "
            f"log-probability, or a dict, and gave {tokens!r:.60}."
        ) from None
    if spelt != response:
        raise JaxfidError(
            f"The function's tokens spell {spelt!r:.60}, and must spell the whole response "
            f"{response!r:.60}, spaces included."
        )
    _require_log_probs(log_probs, tokens)
    ends = np.fromiter(accumulate(map(len, texts)), int)
    # A token with no text is the first part of the next character.
    ends[[not text for text in texts]] += 1
    return {TOKEN_LOG_PROBS.name: log_probs, TOKEN_ENDS.name: np.minimum(ends, len(response))}


def _require_log_probs(values: Float[np.ndarray, "*shape"], result: object) -> None:
    if (values > _ROUNDING).any():
        raise JaxfidError(
            f"The function gave {result!r:.80}, but a log-probability is at most 0. Take the "
            "log of probabilities, or the log-softmax of logits."
        )
