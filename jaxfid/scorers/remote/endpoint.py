"""One served model behind its cache: a request is paid for once, and used only from disk."""

import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import TypeVar

from jaxfid.config.api import ApiSettings
from jaxfid.config.model import ModelSettings
from jaxfid.scorers.remote import failures
from jaxfid.scorers.remote.address import Address
from jaxfid.scorers.remote.anthropic_api import AnthropicApi
from jaxfid.scorers.remote.budget import Budget
from jaxfid.scorers.remote.cache import Cache
from jaxfid.scorers.remote.caller import Caller, CallFailed, Inspection, Stopped
from jaxfid.scorers.remote.gemini_api import GeminiApi
from jaxfid.scorers.remote.openai_api import OpenAiApi
from jaxfid.scorers.remote.wire import Provider, Request, Response
from jaxfid.store.replies import Replies
from jaxfid.store.store import Store

Result = TypeVar("Result")

_FORMATS: dict[str, Callable[[Address, ApiSettings, bool], Provider]] = {
    "openai": OpenAiApi,
    "azure": OpenAiApi,
    "gemini": GeminiApi,
    "anthropic": AnthropicApi,
}


class Endpoint:
    def __init__(
        self, model: ModelSettings, api: ApiSettings, store: Store, budget: Budget
    ) -> None:
        self.address = Address(model, api)
        kind = _FORMATS[self.address.provider]
        self.provider: Provider = kind(self.address, api, model.template == "raw")
        self._caller = Caller(self.address, self.provider, api, budget)
        self._api, self._store, self._budget = api, store, budget
        self._used: set[str] = set()
        self._disowned: set[str] = set()
        self._fetched: set[str] = set()

    @cached_property
    def cache(self) -> Cache:
        return Cache(self._store, self.address.identity)

    @property
    def replies(self) -> Replies:
        return self.cache.replies

    def has(self, request: Request) -> bool:
        return request.key in self.cache and request.key not in self._disowned

    def had(self, request: Request) -> bool:
        """Whether its reply is from an earlier run."""
        return self.has(request) and request.key not in self._fetched

    def stored(self, request: Request) -> Response:
        if request.key not in self._used:
            self._used.add(request.key)
            self._budget.count_hit(self.address.name, self._api.input_price is not None)
        return self.cache.response(request.key)

    def disown(self, request: Request) -> None:
        """Have a stored reply asked for again, unless this run has fetched or used it."""
        if request.key not in self._used:
            self._disowned.add(request.key)

    def accept(self, request: Request, response: Response) -> None:
        self.cache.add_response(request.key, response)
        self._used.add(request.key)
        self._fetched.add(request.key)
        self._disowned.discard(request.key)

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Hold while sending. Look in the cache again inside: another job may have filled it."""
        with self.replies.exclusively():
            self._caller.stopping.clear()
            yield

    def call(self, request: Request, inspect: Inspection | None) -> Response:
        """Nothing is kept before `accept`."""
        return self._caller(request, inspect)

    def answers(self, request: Request, inspect: Inspection) -> bool:
        """Whether the server answers right now. Only a rate limit is waited out."""
        try:
            self._caller(request, inspect, retry_if=failures.is_rate_limit)
        except CallFailed:
            return False
        return True

    def try_out(self, request: Request, inspect: Inspection | None = None) -> Response:
        """Send a request whose reply is kept on disk, but answers it only after `accept`."""
        response = self._caller(request, inspect)
        self.keep_aside(response)
        return response

    def keep_aside(self, response: Response) -> None:
        self.cache.add_response(f"trial:{uuid.uuid4().hex}", response)

    def alone(self, call: Callable[[], Result]) -> Result:
        """Make `call` in a thread, so that Ctrl-C waits for its reply too."""
        with self._workers() as pool:
            return pool.submit(call).result()

    def fetch(
        self, requests: Iterable[Request], ask: Callable[[Request], None]
    ) -> Generator[Request, None, None]:
        """Run `ask` on several of `requests` at a time, and yield each when that is done."""
        waiting = iter(requests)
        running: dict[Future[None], Request] = {}
        with self._workers() as pool:
            while True:
                for request in islice(waiting, self._api.concurrency - len(running)):
                    running[pool.submit(self._ask_or_stop, ask, request)] = request
                if not running:
                    return
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    request = running.pop(future)
                    # The error that stopped this one is in another future.
                    if not isinstance(future.exception(), Stopped):
                        future.result()
                        yield request

    def close(self) -> None:
        self._caller.close()

    @contextmanager
    def _workers(self) -> Iterator[ThreadPoolExecutor]:
        """However it is left, no new call starts and those in flight reach the cache."""
        self._caller.connect()
        with ThreadPoolExecutor(self._api.concurrency, "jaxfid-api") as pool:
            try:
                yield pool
            except BaseException:
                self._caller.stopping.set()
                raise

    def _ask_or_stop(self, ask: Callable[[Request], None], request: Request) -> None:
        try:
            ask(request)
        except BaseException:
            self._caller.stopping.set()
            raise
