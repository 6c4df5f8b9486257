"""The shortest way to plug in a model of one's own."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
from jaxtyping import Float

from jaxfid.errors import JaxfidError, unknown
from jaxfid.records import Job, ModelInfo, Prompt, Readout, Score, digest
from jaxfid.signals.outputs import LOG_PROBS

#: Rounding can leave a certain label's log-probability just above 0.
_ROUNDING = 1e-3


@dataclass(frozen=True)
class FunctionScorer:
    """Wraps a function from a prompt to its labels' log-probabilities.

    A label that the function leaves out is missing. For a completion, the key is
    `prompt.completion`. With a `version`, stored scores are reused until it or `name` changes.
    With none they serve this object alone, so that an edited function gets no stale scores.
    """

    name: str
    function: Callable[[Prompt], Mapping[str, float]]
    version: str | None = None
    _identity: str = field(default_factory=lambda: uuid.uuid4().hex, init=False, repr=False)

    def fingerprint(self) -> str:
        return digest(["function", self.name, self.version or self._identity])

    def prepare(self, jobs: Sequence[Job], readout: Readout) -> None:
        """A function needs no set-up."""

    def score(self, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        for job in jobs:
            for edit in job.variants:
                # Without `Capabilities.conversations`, a scorer is given only prompts.
                log_probs = self._log_probs(cast(Prompt, job.prompt.edited(edit)), readout)
                yield Score(job.prompt, edit, {LOG_PROBS.name: log_probs})

    def describe(self, readout: Readout) -> ModelInfo:
        details = {"kind": "function", "revision": self.version}
        return ModelInfo(family=self.name, open_weights=False, details=details)

    def close(self) -> None:
        """A function holds nothing to free."""

    def _log_probs(self, prompt: Prompt, readout: Readout) -> Float[np.ndarray, "labels spellings"]:
        labels, found = readout.labels or (prompt.completion or "",), self.function(prompt)
        if not isinstance(found, Mapping):
            raise JaxfidError(
                f"The function must return a dict of labels and their log-probabilities, and "
                f"gave {found!r:.60}."
            )
        table = readout.empty_log_probs()
        places = {label: place for place, label in enumerate(labels)}
        for label, log_prob in found.items():
            if label not in places:
                raise unknown("label", label, labels)
            table[places[label], 0] = log_prob
        if (table > _ROUNDING).any():
            raise JaxfidError(
                f"The function gave {found!r:.80}, but a log-probability is at most 0. Take the "
                "log of probabilities, or the log-softmax of logits."
            )
        return table
