"""One served model behind its cache: a request is paid for once, and used only from disk."""

import uuid
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cached_property
from itertools import islice

from jaxfid.config.settings import ApiSettings, ModelSettings
from jaxfid.records import digest
from jaxfid.scorers.remote import failures
from jaxfid.scorers.remote.address import Address
from jaxfid.scorers.remote.budget import Budget
from jaxfid.scorers.remote.caller import Caller, Stopped
from jaxfid.scorers.remote.gemini_api import GeminiApi
from jaxfid.scorers.remote.openai_api import OpenAiApi
from jaxfid.scorers.remote.wire import Json, NoAnswer, Provider, Request, Response
from jaxfid.store.replies import Replies
from jaxfid.store.store import Store


class Endpoint:
    def __init__(
        self, model: ModelSettings, api: ApiSettings, store: Store, budget: Budget
    ) -> None:
        self.address = Address(model, api)
        kind = OpenAiApi if self.address.provider == "openai" else GeminiApi
        self.provider: Provider = kind(self.address, api)
        self._api, self._store, self._budget = api, store, budget
        self._caller = Caller(self.address, self.provider, api, budget)
        self._counted: set[str] = set()

    @cached_property
    def replies(self) -> Replies:
        return self._store.replies(digest(self.address.identity))

    def body(self, request: Request, response: Response | None = None) -> Json:
        """The reply, from the cache unless given. Raises `NoAnswer` if the prompt was refused."""
        if response is None:
            response = Response(**self.replies[request.key])
            if request.key not in self._counted:
                self._counted.add(request.key)
                self._budget.count_hit(self.address.name, self._api.input_price is not None)
        if response.status != 200:
            raise failures.prompt_fault(request, response) or NoAnswer(failures.gist(response))
        return response.body

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Hold while sending. Look in the cache again inside: another job may have filled it."""
        with self.replies.exclusively():
            self._caller.stopping.clear()
            yield

    def try_out(self, request: Request) -> Response:
        """Send a request whose reply is kept on disk, but answers it only after `accept`."""
        self._caller.connect()
        # In a thread, so that Ctrl-C waits for the reply here too.
        with self._workers() as pool:
            return pool.submit(self._send, request, f"trial:{uuid.uuid4().hex}").result()

    def accept(self, request: Request, response: Response) -> None:
        self._keep(request.key, response)

    def fetch(self, requests: Iterable[Request]) -> Generator[Request, None, None]:
        """Send `requests`, and yield each once its reply is in the cache."""
        self._caller.connect()
        waiting = iter(requests)
        running: dict[Future[Response], Request] = {}
        with self._workers() as pool:
            while True:
                for request in islice(waiting, self._api.concurrency - len(running)):
                    running[pool.submit(self._send, request, request.key)] = request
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
        with ThreadPoolExecutor(self._api.concurrency, "jaxfid-api") as pool:
            try:
                yield pool
            except BaseException:
                self._caller.stopping.set()
                raise

    def _send(self, request: Request, key: str) -> Response:
        try:
            response = self._caller(request)
            self._keep(key, response)
        except BaseException:
            self._caller.stopping.set()
            raise
        return response

    def _keep(self, key: str, response: Response) -> None:
        self.replies[key] = {"status": response.status, "body": response.body}
        self._counted.add(key)
