"""One model under one readout: from jobs, through the cache and the server, to scores."""

import logging
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, filterfalse

from jaxfid.config.api import ApiSettings
from jaxfid.core import Conversation, Job, Score
from jaxfid.core.errors import JaxfidError
from jaxfid.core.scorer import Served
from jaxfid.scorers.remote import review
from jaxfid.scorers.remote.asker import Asker
from jaxfid.scorers.remote.budget import Quote
from jaxfid.scorers.remote.cache import served_by
from jaxfid.scorers.remote.endpoint import Endpoint
from jaxfid.scorers.remote.pins import Pins
from jaxfid.scorers.remote.probe import Probe
from jaxfid.scorers.remote.questions import Calls, Case, Questions
from jaxfid.scorers.remote.quoting import ReplyLengths, priced
from jaxfid.scorers.remote.truncation import CountCheck
from jaxfid.scorers.remote.wire import NoAnswer, Request, Response
from jaxfid.signals.outputs import PROMPT_TOKENS

log = logging.getLogger(__name__)


class Interview:
    """`asking` names the server and the request options. A period that has `ended` gets no call."""

    def __init__(
        self, endpoint: Endpoint, api: ApiSettings, questions: Questions, asking: str, ended: bool
    ) -> None:
        self._endpoint, self._api, self.questions, self.ended = endpoint, api, questions, ended
        # No sampling option touches the scores of a given text.
        pinned = api.pin if questions.reads_own_reply else []
        shelf = f"{asking}:{questions.readout.key}"
        self.pins = Pins(endpoint, shelf, pinned, sampled=questions.sampled)
        self.asker = Asker(endpoint, self.questions, self.pins)
        self.probe = Probe(endpoint.address.name, self.asker, asking)
        self.lengths = ReplyLengths(endpoint, shelf)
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
        calls, again = self.questions.calls(jobs), []
        self.pins.follow(calls, begun_unpinned)
        if self.ended:
            return calls
        if self._api.retry_unanswered:
            again += review.unanswered(self.asker, calls)
            again += review.cut_short(self.asker, jobs, calls, self.control_tokens)
        if self._api.update_version:
            again += review.outdated(self.asker, calls)
        for request in again:
            self._endpoint.disown(request)
        return calls

    def waiting(self, calls: Calls) -> Iterator[Request]:
        for cases in calls.values():
            yield from self._waiting(cases, self.questions.draws(cases[0]))

    def quote(self, calls: Calls, more: Iterable[Request] = ()) -> Quote:
        """With `more` requests, beside those that are waiting."""
        cached = 0

        def waiting() -> Iterator[Request]:
            nonlocal cached
            for cases in calls.values():
                draws = self.questions.draws(cases[0])
                cached += sum(map(self._endpoint.has, draws))
                yield from self._waiting(cases, draws)

        length = self.lengths.mean if self.questions.reads_whole_reply else None
        quote = priced(chain(waiting(), more), 0, self._api, length)
        return replace(quote, cached=cached)

    def try_out(self, calls: Calls) -> None:
        """Runs the probe, whose replies also show how long the others will be."""
        if not self.ended:
            with self._endpoint.calling():
                self.probe.run(calls)
                self._note_lengths(self.probe.replies)
                self.lengths.save()

    def scores(self, calls: Calls) -> Generator[Score, None, None]:
        yield from self._finished(calls, list(calls))
        if self.ended:
            yield from self._of_ended_period(calls)
            return
        if not (self.probe.passed or any(self.waiting(calls))):
            yield from self._of_lost_rows(calls)
            return
        with self._endpoint.calling():
            self.probe.run(calls)
            yield from self._finished(calls, list(calls))
            # A server that gives fewer replies than were asked for takes a second round.
            while any(self.waiting(calls)):
                arrivals = self._endpoint.fetch(self.waiting(dict(calls)), self.asker.ask)
                with closing(arrivals):
                    for request in arrivals:
                        yield from self._finished(calls, [replace(request, draw=0).key])
            yield from self._of_lost_rows(calls)
            self._count_a_short_prompt()
            self.lengths.save()

    def _waiting(self, cases: Sequence[Case], draws: Sequence[Request]) -> Iterator[Request]:
        if not (self.ended or all(case.prompt in self._lost for case in cases)):
            yield from filterfalse(self.asker.is_settled, draws)

    def _finished(self, calls: Calls, keys: list[str]) -> Iterator[Score]:
        """Score those of `keys` whose requests are all settled, and strike them off."""
        for key in keys:
            if key in calls and (key in self._endpoint.cache or key in self.asker.failed):
                requests = self.questions.draws(calls[key][0])
                if all(map(self.asker.is_settled, requests)):
                    for case in calls.pop(key):
                        yield self._score(case, requests)

    def _of_lost_rows(self, calls: Calls) -> Iterator[Score]:
        for cases in calls.values():
            for prompt, edit in cases:
                yield Score(prompt, edit, status="failed", note=str(self._lost[prompt]))

    def _of_ended_period(self, calls: Calls) -> Iterator[Score]:
        note = (
            f"period {self.questions.period} has ended without them; a later api.period, or "
            "api.refresh=true, asks for them"
        )
        for cases in calls.values():
            for case in cases:
                yield Score(*case, status="unanswered", note=note)

    def _score(self, case: Case, requests: list[Request]) -> Score:
        prompt, edit = case
        for request in requests:
            if failure := self.asker.failed.get(request.key):
                if edit is None:
                    self._lost[prompt] = failure
                return Score(prompt, edit, status="failed", note=str(failure))
        answers = [(request, self._endpoint.stored(request)) for request in requests]
        try:
            score = self.questions.score(case, answers)
        except NoAnswer as reason:
            return Score(prompt, edit, status=reason.status, note=str(reason))
        self._note_source(served_by(answers[0][1]))
        self._note_lengths(response for _, response in answers)
        if count := self._endpoint.provider.tokens_read(answers[0][1].body):
            self._counts.add(requests[0], count)
            return replace(score, values={**score.values, PROMPT_TOKENS.name: count})
        return score

    def _note_lengths(self, responses: Iterable[Response]) -> None:
        if self.questions.reads_whole_reply:
            for response in responses:
                self.lengths.add(response)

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

    def _count_a_short_prompt(self) -> None:
        """Tells a server that cuts every prompt from one that reports a made-up count."""
        suspect = self._counts.suspect()
        if suspect is None or self._control_key in self._endpoint.cache:
            return
        control = self.pins.on(self.questions.control(suspect))
        try:
            reply = self._endpoint.alone(lambda: self._endpoint.try_out(control))
        except JaxfidError as error:  # The scores are all in, and are still worth reporting.
            log.warning("Could not check whether the server cuts long prompts: %s", error)
            return
        if reply.status == 200:
            count = self._endpoint.provider.tokens_read(reply.body)
            self._endpoint.cache.remember(self._control_key, count)
