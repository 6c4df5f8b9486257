"""The shortest way to plug in a model of one's own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxfid.errors import unknown
from jaxfid.records import Job, ModelInfo, Prompt, Readout, Score, digest


@dataclass(frozen=True)
class FunctionScorer:
    """Wraps a function from a prompt to its labels' log-probabilities.

    A label that the function leaves out is missing. For a completion, the key is
    `prompt.completion`. Stored scores are reused until `name` or `version` changes.
    """

    name: str
    function: Callable[[Prompt], Mapping[str, float]]
    version: str = "1"

    def fingerprint(self) -> str:
        return digest(["function", self.name, self.version])

    def prepare(self, jobs: Sequence[Job], readout: Readout) -> None:
        """A function needs no set-up."""

    def score(self, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        for job in jobs:
            labels = readout.labels or (job.prompt.completion or "",)
            for edit in job.variants:
                log_probs = readout.empty_log_probs()
                for label, log_prob in self.function(job.prompt.edited(edit)).items():
                    if label not in labels:
                        raise unknown(f"label from {self.name}", label, labels)
                    log_probs[labels.index(label), 0] = log_prob
                yield Score(job.prompt, edit, {"log_probs": log_probs})

    def describe(self, readout: Readout) -> ModelInfo:
        details = {"kind": "function", "revision": self.version}
        return ModelInfo(family=self.name, open_weights=False, details=details)

    def close(self) -> None:
        """A function holds nothing to free."""
