"""A scorer that the caller has loaded, and that a run must leave loaded."""

from collections.abc import Iterator, Sequence

from jaxfid.config.model import ModelSettings
from jaxfid.core import Capabilities, Job, ModelInfo, Readout, Score, Scorer, capabilities_of


class Borrowed:
    """`entry` is what it was loaded from, if it has such settings."""

    def __init__(self, scorer: Scorer, entry: ModelSettings | None = None) -> None:
        self.name, self.scorer, self.entry = scorer.name, scorer, entry

    @property
    def capabilities(self) -> Capabilities:
        return capabilities_of(self.scorer)

    def fingerprint(self) -> str:
        return self.scorer.fingerprint()

    def prepare(self, jobs: Sequence[Job], readout: Readout) -> None:
        self.scorer.prepare(jobs, readout)

    def score(self, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        return self.scorer.score(jobs, readout)

    def describe(self, readout: Readout) -> ModelInfo:
        return self.scorer.describe(readout)

    def close(self) -> None:
        """Its owner closes it."""
