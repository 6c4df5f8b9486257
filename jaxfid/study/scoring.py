"""Brings each model's shelf up to date: only what is missing is scored."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, islice

import numpy as np

from jaxfid.core import (
    Job,
    Readout,
    Score,
    Scorer,
    Signal,
    capabilities_of,
)
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.core.scorer import ServerFailure, cost_of
from jaxfid.runtime import devices
from jaxfid.signals.outputs import LOG_PROBS
from jaxfid.store.store import Shelf, Store
from jaxfid.study.measuring import measure
from jaxfid.study.progress import progress_bar
from jaxfid.study.reply_start import as_given, scores_of

log = logging.getLogger(__name__)

_EARLY_SCORES = 40


def keys_of(jobs: Sequence[Job]) -> list[str]:
    return [job.prompt.key(edit) for job in jobs for edit in job.variants]


def pending(scorer: Scorer, shelf: Shelf, jobs: Sequence[Job], readout: Readout) -> list[Job]:
    """The jobs cut down to their missing edits. A prompt that is too long needs no edits."""
    if capabilities_of(scorer).reviews:
        return list(jobs)
    records = shelf.read(keys_of(jobs), readout.extras)
    wanted = ~records.found | (records.status == "failed")
    states = np.stack([wanted, records.status == "too_long"], axis=1)
    flags, left = iter(_agreed(scorer, states).tolist()), []
    for job in jobs:
        missing, too_long = zip(*islice(flags, len(job.variants)), strict=True)
        if any(missing) and not too_long[0]:
            left.append(Job(job.prompt, tuple(compress(job.edits, missing[1:]))))
    return left


def readout_for(scorer: Scorer, readout: Readout) -> Readout:
    """A model is never scored again for extras that it cannot supply, or a rule of tokens."""
    rule = readout.rule if is_local(scorer) else Readout.rule
    return replace(readout, extras=readout.extras & capabilities_of(scorer).extras, rule=rule)


def is_local(scorer: Scorer) -> bool:
    return capabilities_of(scorer).local


def _agreed(scorer: Scorer, flags: np.ndarray) -> np.ndarray:
    """Hosts run a local model in step, so all of them go by the leader's store."""
    return devices.leaders(flags) if is_local(scorer) else flags


@dataclass
class Scoring:
    """Scores models one at a time. One that fails is noted, and the others go on."""

    store: Store
    signals: Sequence[Signal] = ()
    failures: dict[str, JaxfidError] = field(default_factory=dict)
    timings: dict[str, dict[str, float]] = field(default_factory=dict)

    def shelf(self, scorer: Scorer, readout: Readout) -> Shelf:
        if devices.is_leader():
            self.store.mark()
        return self.store.shelf(scorer.fingerprint(), readout_for(scorer, readout))

    def fill_all(
        self, scorers: Sequence[Scorer], jobs: Sequence[Job], readout: Readout
    ) -> dict[str, Shelf]:
        """The shelves of the models that finished."""
        # Local models go first: a prompt that is too long for one is then never paid for.
        ordered = sorted(scorers, key=lambda scorer: not is_local(scorer))
        ordered = [scorer for scorer in ordered if scorer.name not in self.failures]
        shelves = {scorer.name: self.shelf(scorer, readout) for scorer in ordered}
        if devices.several_hosts():
            local = [shelves[s.name].folder.name for s in ordered if is_local(s)]
            devices.require_same([local, keys_of(jobs)], "their models or their rows")
        try:
            for scorer in ordered:
                _require_readable(scorer, jobs, readout)
                own = readout_for(scorer, readout)
                if left := _work_for(scorer, shelves[scorer.name], jobs, own):
                    try:
                        scorer.prepare(as_given(scorer, left, own), own)
                    except ServerFailure as error:  # Any other error is the user's to mend first.
                        self.give_up(scorer, error)
                        del shelves[scorer.name]
            for scorer in ordered:
                if (shelf := shelves.get(scorer.name)) is None:
                    continue
                try:
                    with closing(scorer):
                        self.fill(scorer, shelf, jobs, readout_for(scorer, readout))
                        agreed = partial(_agreed, scorer)
                        measure(self.signals, scorer, shelf, jobs, readout, agreed)
                except JaxfidError as error:
                    if devices.several_hosts() and is_local(scorer):
                        raise  # The other hosts are still inside this model's programs.
                    self.give_up(scorer, error)
                    del shelves[scorer.name]
                    continue
                statuses = shelf.read([job.prompt.key() for job in jobs]).status
                jobs = list(compress(jobs, _agreed(scorer, statuses != "too_long")))
        finally:
            for scorer in ordered:
                scorer.close()
        return shelves

    def give_up(self, scorer: Scorer, error: JaxfidError) -> None:
        self.failures[scorer.name] = JaxfidError(str(error))
        log.warning("%s stopped early: %s", scorer.name, error)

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
            with self._saving(scorer, shelf, left, readout, quiet) as save:
                for score in _watched(scorer, scores_of(scorer, left, readout), readout):
                    if not scored and devices.is_leader():
                        shelf.write_info(scorer.describe(readout))
                    save(score)
                    scored += 1
            if devices.is_leader():  # An API's description grows with its replies.
                shelf.write_info(scorer.describe(readout))
            if "residuals" in readout.extras and (draw := capabilities_of(scorer).unembedding):
                sample = draw()
                if devices.is_leader():
                    shelf.write_arrays("unembedding", sample)
        timing = self.timings.setdefault(scorer.name, {"scored": 0, "seconds": 0.0})
        timing["scored"] += scored
        timing["seconds"] += time.perf_counter() - started

    @contextmanager
    def _saving(
        self, scorer: Scorer, shelf: Shelf, jobs: Sequence[Job], readout: Readout, quiet: bool
    ) -> Iterator[Callable[[Score], None]]:
        if not devices.is_leader():
            yield lambda score: None
            return
        costs = [cost_of(job.prompt, edit) for job in jobs for edit in job.variants]
        bar = progress_bar(scorer.name, f"{len(costs):,} variants", sum(costs), quiet)
        stored = shelf.read(keys_of(jobs), readout.extras)
        reviewed = capabilities_of(scorer).reviews and stored.found.any()
        replacing = bool(reviewed or (stored.status == "failed").any())
        with shelf.writer(readout.extras, replacing) as add, bar:

            def save(score: Score) -> None:
                add(score)
                if not bar.n:
                    bar.reset()  # Loading the weights says nothing of the time left.
                bar.update(cost_of(score.prompt, score.edit))

            yield save


def _require_readable(scorer: Scorer, jobs: Sequence[Job], readout: Readout) -> None:
    """A scorer that reads `system` and `user` alone would silently lose the other turns."""
    able = capabilities_of(scorer)
    if readout.options and not able.options:
        raise JaxfidError(
            f"{scorer.name} does not score each row's own options. Make it read `options`, and "
            "give it Capabilities(options=True)."
        )
    if readout.by_token and not able.responses:
        raise JaxfidError(
            f"{scorer.name} does not score a given response. Make it give `token_log_probs` and "
            "`token_ends` for the `completion`, and give it Capabilities(responses=True)."
        )
    if not (able.conversations or all(job.prompt.is_prompt for job in jobs)):
        raise JaxfidError(
            f"{scorer.name} reads one system message and one user message, and these prompts "
            "hold more. Make it read `messages`, and give it Capabilities(conversations=True)."
        )


def _work_for(scorer: Scorer, shelf: Shelf, jobs: Sequence[Job], readout: Readout) -> list[Job]:
    """What is pending; or one prompt again, if only the files beside the scores are lost."""
    if left := pending(scorer, shelf, jobs, readout):
        return left
    sampled = "residuals" in readout.extras and capabilities_of(scorer).unembedding is not None
    lost = shelf.read_info() is None or (sampled and shelf.read_arrays("unembedding") is None)
    return [Job(job.prompt) for job in jobs[:1]] if _agreed(scorer, np.array([lost]))[0] else []


def _watched(scorer: Scorer, scores: Iterator[Score], readout: Readout) -> Iterator[Score]:
    """Warns early, while little is spent, of a label that a model never lists."""
    # A place for an option is rightly empty in rows that have fewer.
    seen = np.full(len(readout.empty_log_probs()), readout.options)
    if capabilities_of(scorer).top_k:
        warning = (
            "%s has not listed %s in its first %d replies. If that label is several tokens, "
            "stop with Ctrl-C and name its start in task.stems, or set api.readout=path or sample."
        )
    else:
        warning = "%s has given no finite value for %s in its first %d scores."
    count = 0
    for score in scores:
        if count < _EARLY_SCORES and LOG_PROBS.name in score.values:
            count += 1
            seen |= np.isfinite(np.reshape(score.values[LOG_PROBS.name], (len(seen), -1))).any(1)
            if count == _EARLY_SCORES and (unseen := list(compress(readout.labels, ~seen))):
                log.warning(warning, scorer.name, listed(unseen), count)
        yield score
