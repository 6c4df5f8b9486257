"""Brings each model's shelf up to date: only what is missing is scored."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import compress, islice

import numpy as np
from tqdm.auto import tqdm

from jaxfid import devices
from jaxfid.errors import JaxfidError, listed
from jaxfid.records import Edit, Job, Prompt, Readout, Score, Scorer
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.store.store import Shelf, Store

log = logging.getLogger(__name__)

_EARLY_SCORES = 40


def keys_of(jobs: Sequence[Job]) -> list[str]:
    return [job.prompt.key(edit) for job in jobs for edit in job.variants]


def pending(scorer: Scorer, shelf: Shelf, jobs: Sequence[Job], readout: Readout) -> list[Job]:
    """The jobs cut down to their missing edits. A prompt that is too long needs no edits."""
    records = shelf.read(keys_of(jobs), readout.extras)
    states = np.stack([~records.found, records.status == "too_long"], axis=1)
    flags, left = iter(_agreed(scorer, states).tolist()), []
    for job in jobs:
        missing, too_long = zip(*islice(flags, len(job.variants)), strict=True)
        if any(missing) and not too_long[0]:
            left.append(Job(job.prompt, tuple(compress(job.edits, missing[1:]))))
    return left


def readout_for(scorer: Scorer, readout: Readout) -> Readout:
    """Only a model with weights can supply extras, so no other is scored again for them."""
    return readout if isinstance(scorer, LocalScorer) else replace(readout, extras=frozenset())


def _agreed(scorer: Scorer, flags: np.ndarray) -> np.ndarray:
    """Hosts run a local model in step, so all of them go by the leader's store."""
    return devices.leaders(flags) if isinstance(scorer, LocalScorer) else flags


@dataclass
class Scoring:
    """Scores models one at a time. One that fails is noted, and the others go on."""

    store: Store
    failures: dict[str, JaxfidError] = field(default_factory=dict)
    timings: dict[str, dict[str, float]] = field(default_factory=dict)

    def shelf(self, scorer: Scorer, readout: Readout) -> Shelf:
        if devices.is_leader():
            self.store.mark()
        return self.store.shelf(scorer.fingerprint(), readout)

    def fill_all(
        self, scorers: Sequence[Scorer], jobs: Sequence[Job], readout: Readout
    ) -> dict[str, Shelf]:
        """The shelves of the models that finished."""
        # Local models go first: a prompt that is too long for one is then never paid for.
        ordered = sorted(scorers, key=lambda scorer: not isinstance(scorer, LocalScorer))
        ordered = [scorer for scorer in ordered if scorer.name not in self.failures]
        shelves = {scorer.name: self.shelf(scorer, readout) for scorer in ordered}
        if devices.several_hosts():
            local = [shelves[s.name].folder.name for s in ordered if isinstance(s, LocalScorer)]
            devices.require_same([local, keys_of(jobs)], "their models or their rows")
        try:
            for scorer in ordered:
                own = readout_for(scorer, readout)
                if left := _work_for(scorer, shelves[scorer.name], jobs, own):
                    scorer.prepare(left, own)
            for scorer in ordered:
                shelf = shelves[scorer.name]
                try:
                    with closing(scorer):
                        self.fill(scorer, shelf, jobs, readout_for(scorer, readout))
                except JaxfidError as error:
                    if devices.several_hosts() and isinstance(scorer, LocalScorer):
                        raise  # The other hosts are still inside this model's programs.
                    self.failures[scorer.name] = JaxfidError(str(error))
                    del shelves[scorer.name]
                    log.warning("%s stopped early: %s", scorer.name, error)
                    continue
                statuses = shelf.read([job.prompt.key() for job in jobs]).status
                jobs = list(compress(jobs, _agreed(scorer, statuses != "too_long")))
        finally:
            for scorer in ordered:
                scorer.close()
        return shelves

    def fill(
        self,
        scorer: Scorer,
        shelf: Shelf,
        jobs: Sequence[Job],
        readout: Readout,
        quiet: bool = False,
    ) -> None:
        started, scored = time.perf_counter(), 0
        if left := _work_for(scorer, shelf, jobs, readout):
            with self._saving(scorer.name, shelf, left, readout, quiet) as save:
                for score in _watched(scorer.name, scorer.score(left, readout), readout):
                    if not scored and devices.is_leader():
                        shelf.write_info(scorer.describe(readout))
                    save(score)
                    scored += 1
            if devices.is_leader():  # An API's description grows with its replies.
                shelf.write_info(scorer.describe(readout))
            if isinstance(scorer, LocalScorer) and "residuals" in readout.extras:
                sample = scorer.unembedding_sample()
                if devices.is_leader():
                    shelf.write_arrays("unembedding", sample)
        timing = self.timings.setdefault(scorer.name, {"scored": 0, "seconds": 0.0})
        timing["scored"] += scored
        timing["seconds"] += time.perf_counter() - started

    @contextmanager
    def _saving(
        self, name: str, shelf: Shelf, jobs: Sequence[Job], readout: Readout, quiet: bool
    ) -> Iterator[Callable[[Score], None]]:
        if not devices.is_leader():
            yield lambda score: None
            return
        bar = tqdm(
            total=sum(_cost(job.prompt, edit) for job in jobs for edit in job.variants),
            desc=f"{name}: {sum(len(job.variants) for job in jobs):,} variants",
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left",
            mininterval=0.2 if sys.stderr.isatty() else 10,
            smoothing=0,
            disable=quiet,
        )
        with shelf.writer(readout.extras) as add, bar:

            def save(score: Score) -> None:
                add(score)
                if not bar.n:
                    bar.reset()  # Loading the weights says nothing of the time left.
                bar.update(_cost(score.prompt, score.edit))

            yield save


def _work_for(scorer: Scorer, shelf: Shelf, jobs: Sequence[Job], readout: Readout) -> list[Job]:
    """What is pending; or one prompt again, if only the files beside the scores are lost."""
    if left := pending(scorer, shelf, jobs, readout):
        return left
    lost = shelf.read_info() is None or (
        "residuals" in readout.extras and shelf.read_arrays("unembedding") is None
    )
    return [Job(job.prompt) for job in jobs[:1]] if _agreed(scorer, np.array([lost]))[0] else []


def _watched(name: str, scores: Iterator[Score], readout: Readout) -> Iterator[Score]:
    """Warns early, while little is spent, of a label that a model never lists."""
    seen = np.zeros(len(readout.empty_log_probs()), bool)
    for count, score in enumerate(scores, 1):
        if count <= _EARLY_SCORES and "log_probs" in score.values:
            seen |= np.isfinite(np.reshape(score.values["log_probs"], (len(seen), -1))).any(1)
        if count == _EARLY_SCORES and (unseen := list(compress(readout.labels, ~seen))):
            log.warning(
                "%s has not listed %s in its first %d replies. If that label is several tokens, "
                "stop with Ctrl-C and name its first token in task.stems.",
                *(name, listed(unseen), count),
            )
        yield score


def _cost(prompt: Prompt, edit: Edit | None) -> int:
    """Roughly the characters to compute for a variant, which keeps the time left honest."""
    return 50 + len(prompt.user) - (edit.start if edit and edit.role == "user" else 0)
