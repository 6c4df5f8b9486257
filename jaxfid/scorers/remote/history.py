"""A served model changes, so a run's figures rest on one snapshot of it.

Three things tell snapshots apart. The user starts a new *period* with `api.refresh=true`, and each
period has its own replies and scores. Within a period, a reply's `Snapshot` holds the *version*
that the server names, and the sampling parameters that were *pinned*. `History` keeps a run's calls
to one snapshot as far as it can; `study/versions.py` leaves out the scores of any other.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from itertools import chain

import numpy as np
from jaxtyping import Float, Int

from jaxfid.config.api import PINS
from jaxfid.core import Job, Note, Score, label_totals
from jaxfid.core.errors import JaxfidError, counted
from jaxfid.scorers.remote.batch import Batch
from jaxfid.scorers.remote.client import Client
from jaxfid.scorers.remote.provider import NoAnswer, Request, Snapshot
from jaxfid.scorers.remote.readers import Answers, Case, LabelReader, LogProbReader, SampledReader
from jaxfid.store.atomic import read_json, write_json

log = logging.getLogger(__name__)

#: In nats. A smaller mean move is no change; a larger one is set against the model's own noise.
_ROUNDING = 0.05
_TIMES_THE_NOISE = 3
#: Counts have changed if chance alone gives their gap more seldom than this.
_LEVEL = 0.01
_SHUFFLES = 2000


@dataclass(frozen=True)
class Drift:
    """What `api.refresh=N` found."""

    prompts: int
    #: None if nothing could be compared.
    changed: bool | None
    evidence: str
    date: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    @property
    def note(self) -> Note:
        if self.changed is None:
            return Note("drift_unchecked", f"api.refresh could check nothing: {self.evidence}")
        finding = f"{counted(self.prompts, 'prompt')} asked again: {self.evidence}"
        if not self.changed:
            return Note("no_drift", f"no change shows in {finding}", "info")
        return Note(
            "drift",
            f"it has changed, by {finding}. The figures rest on the stored replies; "
            "api.refresh=true asks for all of them again",
        )


class History:
    """Of one model in one run. It reads no reply until it has periods to choose between."""

    def __init__(self, client: Client) -> None:
        self._client, self._api = client, client.api
        self._record = client.folder / "periods.json"
        #: Whether this run asks for every reply again, or else how many prompts it checks.
        self._renews = self._api.refresh is True
        self._prompts_to_check = 0 if self._renews else int(self._api.refresh)
        self._chosen: int | None = None
        self._begun = False
        self._versions: dict[int, set[str]] = {}
        #: By the reader's key.
        self.drifts: dict[str, Drift] = {}

    # Which period

    @cached_property
    def _recorded(self) -> tuple[int, bool]:
        """The newest period as this run found it, and whether its refresh was interrupted."""
        match read_json(self._record):
            case {"newest": int(newest), "unfinished": bool(unfinished)}:
                return newest, unfinished
        # With no reply yet, a refresh has no period to end.
        return 1, not any(self._client.folder.glob("*.log"))

    @property
    def newest(self) -> int:
        """With the one that this run starts."""
        newest, unfinished = self._recorded
        return newest + 1 if self._renews and not unfinished else newest

    @property
    def period(self) -> int:
        if (asked := self._api.period) and asked > self.newest:
            raise JaxfidError(
                f"api.period is {asked}, and the store has {counted(self.newest, 'period')} of "
                f"{self._client.name}. api.refresh=true starts the next."
            )
        return asked or self._chosen or self.newest

    def choose(
        self, reader_in: Callable[[int], LabelReader], jobs: Sequence[Job], stored_only: bool
    ) -> None:
        """Turns to the period that holds the most of `jobs`, or the newest of those."""
        self._renews &= not stored_only
        if self.newest > 1 and not self._api.period and not self._renews:
            periods = range(self.newest, 0, -1)
            self._chosen = max(periods, key=lambda period: self._held(reader_in(period), jobs))

    def _held(self, reader: LabelReader, jobs: Sequence[Job]) -> int:
        """The variants that have a reply, of `api.version` if that is set. Rows that have ever
        failed are not counted, so that a few of those do not tell against a whole period."""
        cache, version = self._client.cache, self._api.version
        sound = [
            job
            for job in reader.as_asked(jobs)
            if job.prompt.key() not in cache.profile.failed_rows
        ]
        keys = filter(cache.__contains__, Batch(reader, sound).cases)
        return sum(not version or cache[key].snapshot.version == version for key in keys)

    def begin(self, reader: LabelReader) -> None:
        """Records the snapshot, so that later runs carry it on. Until `finish`, so does another
        refresh, and it pays for nothing twice."""
        client, pinned = self._client, list(reader.pinned)
        if pinned != reader.wanted_pins and reader.key not in client.profile.pinned:
            with client.cache.locked():
                client.profile.pinned.setdefault(reader.key, pinned)
        self._begun, state = True, {"newest": self.newest, "unfinished": True}
        if self._is_refreshing and read_json(self._record) != state:
            write_json(self._record, state)
            if self.newest > 1:
                log.info(
                    "%s: the new replies are period %d. The earlier ones stay, under api.period.",
                    self._client.name,
                    self.newest,
                )

    def finish(self) -> None:
        resumed = self._api.period == self.newest and self._record.exists()
        if self._begun and (self._is_refreshing or resumed):
            write_json(self._record, {"newest": self.newest, "unfinished": False})

    @property
    def _is_refreshing(self) -> bool:
        return self._renews and self.period == self.newest

    # Which snapshot within it

    def batch(self, reader: LabelReader, jobs: Sequence[Job]) -> Batch:
        """Pinned as its stored replies were, and without those that the settings ask for again."""
        client, batch = self._client, Batch(reader, jobs, ended=reader.period < self.newest)
        if reader.stored_pins is None:
            stored = (client.cache[key] for key in batch.cases if key in client.cache)
            reader.stored_pins = next((response.pinned for response in stored), None)
        if not batch.ended:
            again = list(batch.unanswered()) if self._api.retry_unanswered else []
            again += self._outdated(batch) if self._api.update_version else []
            for request in again:
                client.ask_again(request)
        return batch

    def _outdated(self, batch: Batch) -> list[Request]:
        """Those of another version than the newest reply's, or pinned otherwise than new ones."""
        answered = [
            (request, response.snapshot)
            for request, response in batch.stored()
            if not batch.reader.problem(request, response)
        ]
        if len({snapshot for _, snapshot in answered}) < 2:
            return []
        _, newest = max(answered, key=lambda answer: self._client.cache.arrival(answer[0].key))
        current = Snapshot(newest.version, batch.reader.pinned)
        return [request for request, snapshot in answered if snapshot != current]

    def watch(self, score: Score) -> None:
        """Warns of a second version at once, while stopping still saves money."""
        versions = self._versions.setdefault(self.period, set())
        if score.served and score.served.version not in versions:
            versions.add(score.served.version)
            if len(versions) == 2:
                log.warning(
                    "%s is answering as %s. The figures will rest on one version alone.",
                    self._client.name,
                    " and as ".join(sorted(version or "no version" for version in versions)),
                )

    def drift_check(self, batch: Batch) -> "DriftCheck | None":
        """The one that `api.refresh=N` asks for, until it has been made."""
        if not self._prompts_to_check or self._api.period or batch.reader.key in self.drifts:
            return None
        return DriftCheck(batch, self._prompts_to_check)

    def notes(self, reader: LabelReader) -> list[Note]:
        notes, (_, unfinished), newest = [], self._recorded, self.newest
        if newest > 1 and self._is_refreshing and unfinished:
            text = (
                f"api.refresh carried on period {newest}, whose first run did not finish, and "
                "kept that run's replies"
            )
            notes.append(Note("refresh_resumed", text, "info"))
        elif newest > 1 and not self._api.period:
            why = "" if self.period == newest else ", which holds the most of this run"
            text = f"its replies are those of period {self.period} of {newest}{why}"
            notes.append(Note("period", f"{text}; api.period chooses another", "info"))
        if self._prompts_to_check and self._api.period:
            notes.append(Drift(0, None, "api.period is set; leave it out to check the model").note)
        elif drift := self.drifts.get(reader.key):
            notes.append(drift.note)
        return notes


def notes_on_pins(reader: LabelReader) -> list[Note]:
    wanted, pinned = reader.wanted_pins, reader.pinned
    if not (loose := " and ".join(name for name in PINS if name in wanted and name not in pinned)):
        return []
    if isinstance(reader, SampledReader):
        return [Note("unpinned", f"its replies were drawn at the server's own {loose}")]
    text = (
        f"{loose} stayed at the server's defaults, which on some servers scale or cut the "
        "log-probabilities. Either the server rejected 1, or the stored replies were asked for "
        "without it; in that case, setting 1 in api.extra asks for all anew"
    )
    return [Note("unpinned", text)]


class DriftCheck:
    """Asks a few stored prompts again. The new replies are kept, and enter no figure."""

    def __init__(self, batch: Batch, prompts: int) -> None:
        self._reader, self._client = batch.reader, batch.client
        originals = (
            next((case for case in cases if case.edit is None), None)
            for cases in batch.cases.values()
        )
        stored = [case for case in originals if case and self._was_answered(case)]
        count = min(prompts, len(stored))
        self._cases = [stored[place * len(stored) // count] for place in range(count)]

    def most_requests(self) -> list[Request]:
        """Log-probabilities that have moved are asked for once more, to measure their noise."""
        requests = [request for case in self._cases for request in self._reader.afresh(case)]
        return requests if isinstance(self._reader, SampledReader) else 2 * requests

    def run(self) -> Drift:
        if not self._cases:
            return Drift(0, None, "none of these prompts has a stored reply")
        old, new = list(map(self._stored, self._cases)), self._asked()
        if isinstance(self._reader, SampledReader):
            changed, evidence = self._by_counts(self._reader, old, new)
        else:
            changed, evidence = self._by_log_probs(old, new)
        before, now = _versions(old), _versions(new)
        if now - before:
            is_now, was = (" and ".join(sorted(names)) or "no version" for names in (now, before))
            changed, evidence = True, f"it now answers as {is_now}, not {was}; {evidence}"
        return Drift(len(self._cases), changed, evidence)

    def _by_counts(
        self, reader: SampledReader, old: list[Answers], new: list[Answers]
    ) -> tuple[bool | None, str]:
        first, second = (np.array([*map(reader.counts, self._cases, time)]) for time in (old, new))
        if not (both := second.any(1)).any():
            return None, "the new calls got no reply"
        chance = chance_of_gap(first[both], second[both])
        shares = [counts[both] / counts[both].sum(1, keepdims=True) for counts in (first, second)]
        moved = np.abs(shares[0] - shares[1]).sum(1).mean() / 2
        return chance < _LEVEL, (
            f"{moved:.0%} of the answers moved, and chance alone gives that much with "
            f"probability {chance:.2g}"
        )

    def _by_log_probs(self, old: list[Answers], new: list[Answers]) -> tuple[bool | None, str]:
        first, second = self._totals(old), self._totals(new)
        if np.isnan(moved := _mean_move(first, second)):
            return None, "no label has a value both then and now"
        evidence = f"the labels' log-probabilities moved by {moved:.2f} on average"
        if moved < _ROUNDING:
            return False, evidence
        noise = float(np.nan_to_num(_mean_move(second, self._totals(self._asked()))))
        changed = moved > _TIMES_THE_NOISE * noise + _ROUNDING
        return changed, f"{evidence}, and by {noise:.2f} between two calls now"

    def _totals(self, by_case: list[Answers]) -> Float[np.ndarray, "prompts labels"]:
        assert isinstance(self._reader, LogProbReader)
        tables = [self._reader.readout.empty_log_probs() for _ in by_case]
        for place, (case, answers) in enumerate(zip(self._cases, by_case, strict=True)):
            with suppress(NoAnswer):
                tables[place] = self._reader.read(*answers[0], case.prompt).log_probs
        return label_totals(np.array(tables))

    def _asked(self) -> list[Answers]:
        by_case = list(map(self._reader.afresh, self._cases))
        replies = self._client.fetch_aside(chain.from_iterable(by_case), self._reader)
        return [[(request, replies[request.key]) for request in draws] for draws in by_case]

    def _was_answered(self, case: Case) -> bool:
        """In an earlier run."""
        client, draws = self._client, self._reader.draws(case)
        held = all(client.has(draw) and draw.key not in client.fetched for draw in draws)
        return held and not any(self._reader.problem(*answer) for answer in self._stored(case))

    def _stored(self, case: Case) -> Answers:
        return [(draw, self._client.cache[draw.key]) for draw in self._reader.draws(case)]


def chance_of_gap(
    first: Int[np.ndarray, "prompts answers"], second: Int[np.ndarray, "prompts answers"]
) -> float:
    """A permutation test: each prompt's replies are dealt out again between the two times."""
    generator, seen, dealt = np.random.default_rng(0), 0.0, np.zeros(_SHUFFLES)
    for counts, pooled in zip(first, first + second, strict=True):
        deals = generator.multivariate_hypergeometric(pooled, counts.sum(), _SHUFFLES)
        expected = pooled * counts.sum() / pooled.sum()
        gaps = (np.vstack([counts, deals]) - expected) ** 2 / np.maximum(expected, 1e-9)
        seen, dealt = seen + gaps[0].sum(), dealt + gaps[1:].sum(1)
    return float((1 + (dealt >= seen - 1e-9).sum()) / (1 + _SHUFFLES))


def _mean_move(
    first: Float[np.ndarray, "prompts labels"], second: Float[np.ndarray, "prompts labels"]
) -> float:
    moves = np.abs(first - second)
    return float(moves[np.isfinite(moves)].mean()) if np.isfinite(moves).any() else np.nan


def _versions(by_case: Sequence[Answers]) -> set[str]:
    return {response.snapshot.version for answers in by_case for _, response in answers} - {""}
