"""A served model changes, so a run's figures rest on one snapshot of it.

Three things tell snapshots apart. The user starts a new *period* with `api.refresh=true`, and each
period has its own replies and scores. Within a period, a reply's snapshot is the *version*
that the server names, and the sampling parameters that were *pinned*. `History` keeps a run's calls
to one snapshot as far as it can; `study/versions.py` leaves out the scores of any other.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property

from jaxfid.config.api import PINS
from jaxfid.core import Job, Note, Score
from jaxfid.core.errors import JaxfidError, counted
from jaxfid.scorers.remote.batch import Batch
from jaxfid.scorers.remote.client import Client
from jaxfid.scorers.remote.drift import Drift, DriftCheck
from jaxfid.scorers.remote.provider import Json, Request
from jaxfid.scorers.remote.readers import LabelReader, SampledReader
from jaxfid.store.atomic import read_json, write_json

log = logging.getLogger(__name__)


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
        self._drifts: dict[str, Drift] = {}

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
        return sum(not version or cache[key].version == version for key in keys)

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
        _, (newest, _) = max(answered, key=lambda answer: self._client.cache.arrival(answer[0].key))
        current = newest, batch.reader.pinned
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

    def drift_check(self, batch: Batch) -> DriftCheck | None:
        """The one that `api.refresh=N` asks for, until it has been made."""
        if not self._prompts_to_check or self._api.period or batch.reader.key in self._drifts:
            return None
        return DriftCheck(batch, self._prompts_to_check)

    def check(self, batch: Batch) -> None:
        """Makes that check. What it finds stands until the next, or until a new period."""
        if check := self.drift_check(batch):
            with self._client.calling():
                drift = self._drifts[batch.reader.key] = check.run()
                if drift.changed is not None:
                    self._client.profile.checks[f"{batch.reader.key}:{self.period}"] = asdict(drift)

    def last_check(self, reader: LabelReader) -> Json | None:
        return self._client.profile.checks.get(f"{reader.key}:{reader.period}")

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
        drift = self._drifts.get(reader.key)
        if self._prompts_to_check and self._api.period:
            drift = Drift(0, None, "api.period is set; leave it out to check the model")
        if drift and drift.changed is None:
            text = f"api.refresh could check nothing: {drift.evidence}"
            notes.append(Note("drift_unchecked", text))
        return notes


def notes_on_pins(reader: LabelReader) -> list[Note]:
    wanted, pinned = reader.wanted_pins, reader.pinned
    # A server that takes top_k may take a penalty from the checkpoint, as vLLM does.
    named = [*PINS, "repetition_penalty"] if "top_k" in pinned else PINS
    if not (loose := " and ".join(name for name in named if name in wanted and name not in pinned)):
        return []
    if isinstance(reader, SampledReader):
        return [Note("unpinned", f"its replies were drawn at the server's own {loose}")]
    text = (
        f"{loose} stayed at the server's defaults, which on some servers scale or cut the "
        "log-probabilities. Either the server rejected 1, or the stored replies were asked for "
        "without it; in that case, setting 1 in api.extra asks for all anew"
    )
    return [Note("unpinned", text)]
