"""Asks for replies, and tells a row that fails from a server that does."""

import threading
from functools import partial

from jaxfid.scorers.remote import failures
from jaxfid.scorers.remote.caller import CallFailed, Inspection
from jaxfid.scorers.remote.endpoint import Endpoint
from jaxfid.scorers.remote.pins import Pins
from jaxfid.scorers.remote.questions import Questions
from jaxfid.scorers.remote.wire import NoAnswer, Request, Response

#: Even among rows that are known to fail, the server is checked after this many failures.
_MOST_UNCHECKED = 16


class Asker:
    def __init__(self, endpoint: Endpoint, questions: Questions, pins: Pins) -> None:
        self.endpoint, self.questions, self.pins = endpoint, questions, pins
        #: By the request's key. They are not cached, so the next run asks again.
        self.failed: dict[str, NoAnswer] = {}
        #: Rows whose unedited prompt gets unreadable replies. Their edits are not retried.
        self._unreadable: set[str] = set()
        self._unchecked = 0
        self._checking = threading.Lock()

    def is_settled(self, request: Request) -> bool:
        return self.endpoint.has(request) or request.key in self.failed

    def ask(self, request: Request) -> None:
        """Leaves the request settled, or raises."""
        inspect = None if request.row in self._unreadable else self.questions.flaw
        try:
            self.endpoint.accept(request, self.call(request, inspect))
        except CallFailed as failure:
            self._settle(request, failure)

    def call(self, request: Request, inspect: Inspection | None) -> Response:
        """The reply is not kept."""
        return self.questions.sent(
            self.pins.on(request), partial(self.endpoint.call, inspect=inspect)
        )

    def try_out(self, request: Request, has_worked: bool) -> Response | None:
        """A reply that is not yet accepted. None if the request was settled without one.

        A server that has never worked is taken at its word: it is not asked again for missing
        log-probabilities, nor doubted when it rejects a setting.
        """
        if request.row in self._unreadable:
            self.ask(request)
            return None
        inspect = self.questions.flaw if has_worked else None
        try:
            return self.questions.sent(request, partial(self.pins.try_out, inspect=inspect))
        except CallFailed as failure:
            if failures.names_a_setting(failure.response) and not has_worked:
                raise
            self._settle(request, failure)
            return None

    def _settle(self, request: Request, failure: CallFailed) -> None:
        """Puts a failure down to its prompt if the server answers another. Otherwise raises it."""
        if not failures.may_be_the_prompts(failure.response):
            raise failure
        if failures.is_unreadable(failure.response):
            self._require_server(request, failure)
            self._take_last_reply(request)
        else:
            self._fail(request, failure)

    def _take_last_reply(self, request: Request) -> None:
        """What a sound server now says is its answer, and every rerun would pay to hear it."""
        try:
            self.endpoint.accept(request, response := self.call(request, None))
        except CallFailed as failure:
            self._settle(request, failure)
            return
        if request.prompt.key() == request.row and self.questions.problem(request, response):
            self._unreadable.add(request.row)

    def _fail(self, request: Request, failure: CallFailed) -> None:
        cache, has_failed = self.endpoint.cache, f"failed:{request.row}"
        with self._checking:
            self._unchecked += 1
            if has_failed not in cache or self._unchecked > _MOST_UNCHECKED:
                self._require_server(request, failure)
                self._unchecked = 0
                cache.remember(has_failed)
        reason = failures.gist(failure.response)
        self.failed[request.key] = NoAnswer(reason, of_prompt=True, status="failed")

    def _require_server(self, request: Request, failure: CallFailed) -> None:
        control = self.pins.on(self.questions.control(request.prompt))
        if not self.endpoint.answers(control, self.questions.flaw):
            raise failure
