"""Text that an API model writes, under the same cache, retries and caps as its scores."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxfid.config.api import ApiSettings
from jaxfid.config.model import ModelSettings
from jaxfid.core import Conversation, Generated, Prompt
from jaxfid.core.errors import JaxfidError
from jaxfid.core.scorer import ServerFailure
from jaxfid.scorers.remote import failures
from jaxfid.scorers.remote.budget import Budget, Quote
from jaxfid.scorers.remote.client import Client
from jaxfid.scorers.remote.provider import NoAnswer, Request, Response
from jaxfid.scorers.remote.quotes import Bill
from jaxfid.scorers.remote.readers import control_prompt
from jaxfid.store.atomic import storable
from jaxfid.store.store import Store

#: Replies are handed over after this many rounds of calls, with no lock held.
_ROUNDS = 8


class Writer:
    """A greedy reply to each conversation. To the client, it is the reader of these replies."""

    pinned = ()

    def __init__(
        self, client: Client, conversations: Sequence[Conversation], max_tokens: int
    ) -> None:
        self._client, self._max_tokens, self._has_worked = client, max_tokens, False
        self._requests = list(map(self._request, conversations))
        if client.api.retry_unanswered:
            for request in filter(client.has, self._requests):
                if self.problem(request, client.cache[request.key]):
                    client.ask_again(request)

    def quote(self) -> Quote:
        """If every reply ran to its limit."""
        bill, waiting = Bill(self._client), self._waiting(self._requests)
        bill.add(waiting)
        bill.add_cached(len({request.key for request in self._requests}) - len(waiting))
        bill.add_prefill_checks(request.prompt for request in waiting)
        return bill.quote()

    def replies(self) -> Iterator[Generated]:
        size = self._client.api.concurrency * _ROUNDS
        for start in range(0, len(self._requests), size):
            requests = self._requests[start : start + size]
            if self._waiting(requests):
                with self._client.calling():
                    self._fetch(requests)
            yield from map(self._outcome, requests)

    def control(self, like: Conversation) -> Request:
        return self._request(control_prompt(like))

    def problem(self, request: Request, response: Response) -> NoAnswer | None:
        try:
            self._read(request, response)
        except NoAnswer as reason:
            return reason
        return None

    def _request(self, conversation: Conversation) -> Request:
        prompt = conversation.with_completion(None)
        request = self._client.provider.greedy_request(prompt, self._max_tokens)
        return replace(request, row=prompt.key())

    def _waiting(self, requests: Sequence[Request]) -> list[Request]:
        distinct = {request.key: request for request in requests}.values()
        return [request for request in distinct if not self._client.is_settled(request)]

    def _fetch(self, requests: Sequence[Request]) -> None:
        waiting = self._waiting(requests)
        if any(request.prompt.prefill for request in waiting):
            self._client.require_prefills()
        if waiting and not self._has_worked:
            self._try_out(waiting[0])
        list(self._client.fetch(self._waiting(requests), self))

    def _try_out(self, request: Request) -> None:
        """The first call goes alone, so that a rejected setting costs one call."""
        try:
            response = self._client.try_out(request, self, has_worked=False)
        except failures.CallFailed as failure:
            if "temperature" not in (gist := failures.gist(failure.response)).lower():
                raise
            raise ServerFailure(
                f"{self._client.name} cannot write at temperature 0. {gist}. Choose another "
                "model, or set api.extra.temperature to null to take a sampled reply."
            ) from None
        if response is not None:
            self._client.accept(request, response)
            self._has_worked = True

    def _outcome(self, request: Request) -> Generated:
        if failure := self._client.failed.get(request.key):
            return Generated(status="failed", note=str(failure))
        try:
            return self._read(request, self._client.use(request))
        except NoAnswer as reason:
            return Generated(status=reason.status, note=str(reason))

    def _read(self, request: Request, response: Response) -> Generated:
        provider = self._client.provider
        reply = provider.reply(failures.answer_body(request, response))
        # llama.cpp repeats the prefill.
        text = reply.text if provider.raw else reply.text.removeprefix(request.prompt.prefill)
        if not text.strip():
            why = "; its tokens may all have gone on reasoning" if reply.cut_short else ""
            raise NoAnswer(f"the reply has no text{why}", of_prompt=True)
        return replace(reply, text=storable(text))


class ChatModel:
    """Answers one message at a time."""

    def __init__(
        self, model: ModelSettings, api: ApiSettings, store: Store, budget: Budget, max_tokens: int
    ) -> None:
        self.name, self._max_tokens = model.name, max_tokens
        self._client = Client(model, api, store, budget)

    def __call__(self, text: str) -> str:
        """The whole reply. One that is refused, empty or cut off raises, and is asked again."""
        client = self._client
        request = client.provider.text_request(Prompt(None, text), self._max_tokens)
        if not client.has(request):
            with client.calling():
                if not client.has(request):
                    response = client.call_aside(request)
                    self._read(request, response)  # Raises, so that a bad reply is not accepted.
                    client.accept(request, response)
        return self._read(request, client.use(request))

    def require_key(self) -> None:
        """Raises now if a call would fail for want of a key."""
        self._client.address.key()

    def close(self) -> None:
        self._client.close()

    def _read(self, request: Request, response: Response) -> str:
        try:
            reply = self._client.provider.reply(failures.answer_body(request, response))
            if reply.cut_short:
                raise NoAnswer("the reply was cut off at the token limit")
            if not reply.text.strip():
                raise NoAnswer("the reply is empty")
        except NoAnswer as reason:
            advice = (
                "Choose another model."
                if reason.of_prompt
                else "Raise system_prompts.reflector_max_tokens, or choose another model."
            )
            raise JaxfidError(f"{self.name} gave no usable text: {reason}. {advice}") from None
        return storable(reply.text)
