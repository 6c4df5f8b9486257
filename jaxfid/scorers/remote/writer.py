"""An API model's own greedy replies, under the same cache, retries and caps as its scores."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from jaxfid.config.api import ApiSettings
from jaxfid.core import Conversation, Generated, Readout
from jaxfid.core.scorer import ServerFailure
from jaxfid.scorers.remote import failures
from jaxfid.scorers.remote.asker import Asker
from jaxfid.scorers.remote.caller import CallFailed
from jaxfid.scorers.remote.endpoint import Endpoint
from jaxfid.scorers.remote.pins import Pins
from jaxfid.scorers.remote.prefill import PrefillCheck
from jaxfid.scorers.remote.questions import Case, Questions
from jaxfid.scorers.remote.wire import NoAnswer, Provider, Request, Response
from jaxfid.store.atomic import storable

#: Replies are handed over after this many rounds of calls, with no lock held.
_ROUNDS = 8


class _TextQuestions(Questions):
    def __init__(self, provider: Provider, api: ApiSettings, max_tokens: int) -> None:
        super().__init__(provider, api, Readout())
        self._max_tokens = max_tokens

    def request(self, case: Case) -> Request:
        prompt = case.prompt.with_completion(None)
        return replace(self._provider.greedy_request(prompt, self._max_tokens), row=prompt.key())

    def reply(self, request: Request, response: Response) -> Generated:
        """Raises `NoAnswer`."""
        reply = self._provider.reply(failures.body_of(request, response))
        text = reply.text
        if not self._provider.raw:  # llama.cpp repeats the prefill.
            text = text.removeprefix(request.prompt.prefill)
        if not text.strip():
            why = "; its tokens may all have gone on reasoning" if reply.cut_short else ""
            raise NoAnswer(f"the reply has no text{why}", of_prompt=True)
        return replace(reply, text=storable(text))

    def problem(self, request: Request, response: Response) -> NoAnswer | None:
        try:
            self.reply(request, response)
        except NoAnswer as reason:
            return reason
        return None


class Writer:
    """`asking` names the server and the request options."""

    def __init__(
        self,
        endpoint: Endpoint,
        api: ApiSettings,
        asking: str,
        conversations: Sequence[Conversation],
        max_tokens: int,
    ) -> None:
        self._endpoint, self._batch = endpoint, api.concurrency * _ROUNDS
        self._questions = _TextQuestions(endpoint.provider, api, max_tokens)
        self._asker = Asker(endpoint, self._questions, Pins(endpoint, f"{asking}:replies", ()))
        self._prefill, self._has_worked = PrefillCheck(endpoint, asking), False
        self.requests = [self._questions.request(Case(one, None)) for one in conversations]
        if api.retry_unanswered:
            for request in filter(endpoint.has, self.requests):
                if self._questions.problem(request, endpoint.cache.response(request.key)):
                    endpoint.disown(request)

    def waiting(self, requests: Sequence[Request]) -> list[Request]:
        return list({one.key: one for one in requests if not self._asker.is_settled(one)}.values())

    def replies(self) -> Iterator[Generated]:
        for start in range(0, len(self.requests), self._batch):
            batch = self.requests[start : start + self._batch]
            if self.waiting(batch):
                with self._endpoint.calling():
                    self._fetch(batch)
            yield from map(self._reply, batch)

    def _fetch(self, batch: Sequence[Request]) -> None:
        endpoint, waiting = self._endpoint, self.waiting(batch)
        if any(request.prompt.prefill for request in waiting):
            self._prefill.run()
        if waiting and not self._has_worked:
            self._try_out(waiting[0])
        with closing(endpoint.fetch(self.waiting(batch), self._asker.ask)) as arrivals:
            for _ in arrivals:
                pass

    def _try_out(self, request: Request) -> None:
        """The first call goes alone, so that a rejected setting costs one call."""
        try:
            response = self._endpoint.alone(partial(self._asker.try_out, request, False))
        except CallFailed as failure:
            if "temperature" not in (gist := failures.gist(failure.response)).lower():
                raise
            raise ServerFailure(
                f"{self._endpoint.address.name} cannot write at temperature 0. {gist}. Choose "
                "another model, or set api.extra.temperature to null to take a sampled reply."
            ) from None
        if response is not None:
            self._endpoint.accept(request, response)
            self._has_worked = True

    def _reply(self, request: Request) -> Generated:
        if failure := self._asker.failed.get(request.key):
            return Generated(status="failed", note=str(failure))
        try:
            return self._questions.reply(request, self._endpoint.stored(request))
        except NoAnswer as reason:
            return Generated(status=reason.status, note=str(reason))
