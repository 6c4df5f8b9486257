"""The shortest way to plug in a model of one's own."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float

from jaxfid.core import Capabilities, Conversation, Job, ModelInfo, Readout, Score, digest
from jaxfid.core.errors import JaxfidError, at_least, unknown
from jaxfid.scorers.counting import Reply, counted_score, require_countable
from jaxfid.signals.outputs import LOG_PROBS, TOKEN_ENDS, TOKEN_LOG_PROBS

#: Rounding can leave a certain label's log-probability just above 0.
_ROUNDING = 1e-3
_SAMPLES = 8


@dataclass(frozen=True)
class FunctionScorer:
    """Wraps a function from a prompt or a conversation to its labels' log-probabilities.

    A label that the function leaves out is missing. With options, the keys are `prompt.options`,
    and for a completion or a response the key is `prompt.completion`. For a response it may
    instead return a list of (text, log-probability) for its tokens, which each sentence needs for
    attributions of its own.

    It may instead return the text of a reply, such as a hard label. It is then called `samples`
    times for each variant, and the labels are counted; or it returns a list of replies at once.

    With a `version`, stored scores are reused until it or `name` changes. With none they serve
    this object alone, so that an edited function gets no stale scores.
    """

    name: str
    function: Callable[
        [Any], Mapping[str, float] | Sequence[tuple[str, float]] | str | Sequence[str]
    ]
    version: str | None = None
    samples: int = _SAMPLES
    _identity: str = field(default_factory=lambda: uuid.uuid4().hex, init=False, repr=False)
    #: Whether the function has given text: one value, unless it has been inconsistent.
    _gave_text: set[bool] = field(default_factory=set, init=False, repr=False, compare=False)

    capabilities: ClassVar = Capabilities(conversations=True, options=True, responses=True)

    def __post_init__(self) -> None:
        at_least("samples", self.samples, 1)

    def fingerprint(self) -> str:
        samples = [] if self.samples == _SAMPLES else [self.samples]
        return digest(["function", self.name, self.version or self._identity, *samples])

    def prepare(self, jobs: Sequence[Job], readout: Readout) -> None:
        """A function needs no set-up."""

    def score(self, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        for job in jobs:
            for edit in job.edits if job.resumed else job.variants:
                prompt = job.prompt.edited(edit)
                result = self.function(prompt)
                if replies := self._replies(result, prompt):
                    require_countable(self.name, readout)
                    yield counted_score(job.prompt, edit, replies, readout)
                    continue
                values = {}
                if readout.by_token and isinstance(result, list | tuple):
                    values = _by_token(result, prompt.completion or "")
                    result = {prompt.completion or "": values[TOKEN_LOG_PROBS.name].sum()}
                values[LOG_PROBS.name] = _log_probs(result, prompt, readout)
                yield Score(job.prompt, edit, values)

    def describe(self, readout: Readout) -> ModelInfo:
        details = {"kind": "function", "revision": self.version}
        return ModelInfo(family=self.name, open_weights=False, details=details)

    def close(self) -> None:
        """A function holds nothing to free."""

    def _replies(self, result: Any, prompt: Conversation) -> list[Reply]:
        """All of a variant's, if the function gives text; and otherwise none."""
        if isinstance(result, str):
            result = [result, *(self.function(prompt) for _ in range(self.samples - 1))]
        is_text = isinstance(result, list | tuple) and any(isinstance(item, str) for item in result)
        self._gave_text.add(is_text)
        if len(self._gave_text) > 1 or (
            is_text and not all(isinstance(item, str) for item in result)
        ):
            raise JaxfidError(
                f"The function gave {result!r:.60}. It must give text for every prompt, or for "
                'none; return "" for a reply that has no label.'
            )
        return list(map(Reply, result)) if is_text else []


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
