"""The periods of a run's API models: which one each reads, and when a refresh is over."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from jaxfid.core import Job, Readout
from jaxfid.study.scoring import Scoring, readout_for

if TYPE_CHECKING:
    from jaxfid.scorers.remote import RemoteScorer


def choose(
    scorers: Iterable["RemoteScorer"], jobs: Sequence[Job], readout: Readout, stored_only: bool
) -> None:
    """Each period has a shelf of its own, and which holds the most depends on the jobs."""
    for scorer in scorers:
        scorer.choose_period(jobs, readout_for(scorer, readout), stored_only)


@contextmanager
def as_one_refresh(scorers: Collection["RemoteScorer"], scoring: Scoring) -> Iterator[None]:
    """A refresh ends only once all of its run has succeeded. Otherwise the same command, repeated
    for the sake of one model or task, would pay for the others again."""
    for scorer in scorers:
        scorer.periods.hold()
    yield
    if not scoring.failures:
        for scorer in scorers:
            scorer.periods.release()


def notes_on(scorers: Iterable["RemoteScorer"], readout: Readout) -> list[str]:
    return [
        f"{one.name}: {note}." for one in scorers for note in one.notes(readout_for(one, readout))
    ]
