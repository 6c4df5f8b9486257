"""One model under one readout: from jobs, through the cache and the server, to scores."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from numpy.typing import ArrayLike

from jaxfid.config.api import ApiSettings
from jaxfid.errors import JaxfidError
from jaxfid.records import Conversation, Job, Readout, Score
from jaxfid.records.scorer import Served
from jaxfid.scorers.remote import review
from jaxfid.scorers.remote.asker import Asker
from jaxfid.scorers.remote.cache import served_by
from jaxfid.scorers.remote.endpoint import Endpoint
from jaxfid.scorers.remote.pins import Pins
from jaxfid.scorers.remote.probe import Probe
from jaxfid.scorers.remote.questions import Calls, Case, Questions
from jaxfid.scorers.remote.reading import LabelValues, as_repeat
from jaxfid.scorers.remote.truncation import CountCheck
from jaxfid.scorers.remote.wire import NoAnswer, Request, Response
from jaxfid.signals.outputs import FLOOR, LOG_PROBS, PROMPT_TOKENS

log = logging.getLogger(__name__)


class Interview:
    """`asking` names the server and the request options."""

    def __init__(self, endpoint: Endpoint, api: ApiSettings, readout: Readout, asking: str) -> None:
        self._endpoint, self._api = endpoint, api
        self._questions = Questions(endpoint.provider, api, readout)
        # No sampling option touches the scores of a given text.
        pinned = api.pin if self._questions.method == "top_k" else []
        self.pins = Pins(endpoint, f"{asking}:{readout.key}", pinned)
        self._asker = Asker(endpoint, self._questions, self.pins)
        self.probe = Probe(endpoint.address.name, self._asker, asking)
        self.versions: set[str] = set()
        self.backends: set[str] = set()
        self._counts, self._control_key = CountCheck(), f"control:{asking}"
        #: Rows whose unedited prompt has failed. Their edits would be paid for in vain.
        self._lost: dict[Conversation, NoAnswer] = {}

    @property
    def control_tokens(self) -> int | None:
        cache = self._endpoint.cache
        return cache.newest(self._control_key) if self._control_key in cache else None

    def plan(self, jobs: Sequence[Job], begun_unpinned: bool) -> Calls:
        calls, again = self._questions.calls(jobs), []
        self.pins.follow(calls, begun_unpinned)
        if self._api.retry_unanswered:
            again += review.unanswered(self._asker, calls)
            again += review.cut_short(self._asker, jobs, calls, self.control_tokens)
        if self._api.update_version:
            again += review.outdated(self._asker, calls)
        for request in again:
            self._endpoint.disown(request)
        return calls

    def waiting(self, calls: Calls) -> Iterator[Request]:
        for cases in calls.values():
            if not all(case.prompt in self._lost for case in cases):
                for request in self._questions.draws(cases[0]):
                    if not self._asker.is_settled(request):
                        yield request

    def scores(self, calls: Calls) -> Generator[Score, None, None]:
        yield from self._finished(calls, list(calls))
        if not (self.probe.passed or any(self.waiting(calls))):
            yield from self._of_lost_rows(calls)
            return
        with self._endpoint.calling():
            self.probe.run(calls)
            yield from self._finished(calls, list(calls))
            if any(self.waiting(calls)):
                arrivals = self._endpoint.fetch(self.waiting(dict(calls)), self._asker.ask)
                with closing(arrivals):
                    for request in arrivals:
                        yield from self._finished(calls, [replace(request, draw=0).key])
            yield from self._of_lost_rows(calls)
            self._count_a_short_prompt()

    def _finished(self, calls: Calls, keys: list[str]) -> Iterator[Score]:
        """Score those of `keys` whose requests are all settled, and strike them off."""
        for key in keys:
            if key in calls and (key in self._endpoint.cache or key in self._asker.failed):
                requests = self._questions.draws(calls[key][0])
                if all(map(self._asker.is_settled, requests)):
                    for case in calls.pop(key):
                        yield self._score(case, requests)

    def _of_lost_rows(self, calls: Calls) -> Iterator[Score]:
        for cases in calls.values():
            for prompt, edit in cases:
                yield Score(prompt, edit, status="failed", note=str(self._lost[prompt]))

    def _score(self, case: Case, requests: list[Request]) -> Score:
        prompt, edit = case
        for request in requests:
            if failure := self._asker.failed.get(request.key):
                if edit is None:
                    self._lost[prompt] = failure
                return Score(prompt, edit, status="failed", note=str(failure))
        response = self._endpoint.stored(requests[0])
        served = served_by(response)
        try:
            reading = self._questions.read(requests[0], response, prompt)
        except NoAnswer as reason:
            return Score(prompt, edit, status=reason.status, note=str(reason))
        self._note_source(served)
        values: dict[str, ArrayLike] = {
            LOG_PROBS.name: reading.log_probs,
            FLOOR.name: reading.floor,
            **reading.by_token,
        }
        if count := self._endpoint.provider.tokens_read(response.body):
            values[PROMPT_TOKENS.name] = count
            self._counts.add(requests[0], count)
        for again in requests[1:]:
            values |= as_repeat(self._repeated(again, response, prompt), reading)
        return Score(
            prompt, edit, values, note=reading.top if edit is None else None, served=served
        )

    def _note_source(self, served: Served) -> None:
        self.backends.add(served.backend)
        if served.version not in self.versions:
            self.versions.add(served.version)
            if len(self.versions) == 2:  # Said at once, while stopping still saves money.
                log.warning(
                    "%s is answering as %s. The figures will rest on one version alone.",
                    self._endpoint.address.name,
                    " and as ".join(sorted(one or "no version" for one in self.versions)),
                )

    def _repeated(
        self, request: Request, first: Response, prompt: Conversation
    ) -> LabelValues | None:
        """Missing if another version gave it: that would pass a change off as noise."""
        again = self._endpoint.stored(request)
        if (served_by(again).version, again.pinned) != (served_by(first).version, first.pinned):
            return None
        try:
            return self._questions.read(request, again, prompt)
        except NoAnswer:
            return None

    def _count_a_short_prompt(self) -> None:
        """Tells a server that cuts every prompt from one that reports a made-up count."""
        suspect = self._counts.suspect()
        if suspect is None or self._control_key in self._endpoint.cache:
            return
        control = self.pins.on(self._questions.control(suspect))
        try:
            reply = self._endpoint.alone(lambda: self._endpoint.try_out(control))
        except JaxfidError as error:  # The scores are all in, and are still worth reporting.
            log.warning("Could not check whether the server cuts long prompts: %s", error)
            return
        if reply.status == 200:
            count = self._endpoint.provider.tokens_read(reply.body)
            self._endpoint.cache.remember(self._control_key, count)
