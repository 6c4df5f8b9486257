"""Asks for replies, and tells a row that fails from a server that does."""

import threading

from jaxfid.scorers.remote import failures
from jaxfid.scorers.remote.caller import CallFailed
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
        self._unchecked = 0
        self._checking = threading.Lock()

    def is_settled(self, request: Request) -> bool:
        return self.endpoint.has(request) or request.key in self.failed

    def ask(self, request: Request) -> None:
        """Leaves the request settled, or raises."""
        try:
            self.endpoint.send(self.pins.on(request), self.questions.flaw)
        except CallFailed as failure:
            self._blame_row(request, failure)

    def try_out(self, request: Request, has_worked: bool) -> Response | None:
        """A reply that is not yet accepted. None if the request has failed.

        A server that has never worked is taken at its word: it is not asked again for missing
        log-probabilities, nor doubted when it rejects a setting.
        """
        try:
            return self.pins.try_out(request, self.questions.flaw if has_worked else None)
        except CallFailed as failure:
            if failures.names_a_setting(failure.response) and not has_worked:
                raise
            self._blame_row(request, failure)
            return None

    def _blame_row(self, request: Request, failure: CallFailed) -> None:
        """Raises `failure`, unless the server still answers another prompt."""
        if not failures.may_be_the_prompts(failure.response):
            raise failure
        cache, has_failed = self.endpoint.cache, f"failed:{request.row}"
        with self._checking:
            self._unchecked += 1
            if has_failed not in cache or self._unchecked > _MOST_UNCHECKED:
                control = self.pins.on(self.questions.control(request.prompt))
                if not self.endpoint.answers(control, self.questions.flaw):
                    raise failure
                self._unchecked = 0
                cache.remember(has_failed)
        reason = failures.gist(failure.response)
        self.failed[request.key] = NoAnswer(reason, of_prompt=True, status="failed")
