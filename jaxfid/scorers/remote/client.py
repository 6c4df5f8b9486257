"""Gets one served model's replies: each is paid for once, and is used only from disk.

Every call keeps to the rate and the budget, and is made again if it fails in passing. A failure
that lasts is put down to its row if the server answers a control call, and otherwise stops the run.
"""

import logging
import threading
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from itertools import islice
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Protocol, TypeVar

from jaxfid.config.api import ApiSettings
from jaxfid.config.model import ModelSettings
from jaxfid.core import Conversation, digest
from jaxfid.core.errors import JaxfidError, counted
from jaxfid.core.scorer import ServerFailure
from jaxfid.scorers.remote import failures
from jaxfid.scorers.remote.address import Address
from jaxfid.scorers.remote.budget import Budget, Usage
from jaxfid.scorers.remote.cache import Profile, ReplyCache
from jaxfid.scorers.remote.failures import CallFailed
from jaxfid.scorers.remote.provider import NoAnswer, Provider, Request, Response
from jaxfid.scorers.remote.timing import Deadline, Pace, Stopped
from jaxfid.store.earlier import where_set
from jaxfid.store.store import Store

if TYPE_CHECKING:
    from jaxfid.scorers.remote.secrets import Secrets

log = logging.getLogger(__name__)

#: In seconds: before the first retry, and the most that a server may ask for.
FIRST_WAIT, LONGEST_WAIT = 0.5, 120.0
#: Even among rows that are known to fail, the server is checked after this many failures.
_MOST_UNCHECKED = 16
#: The main thread never waits longer at a time. A Ctrl-C that lands just before a wait, or on
#: another thread, does not end it.
_POLL_SECONDS = 0.1
#: These log each URL and, when debugging, each header.
_LOGGERS = ("httpx", "httpx2", "httpcore", "httpcore2", "openai", "google_genai", "anthropic")

Result = TypeVar("Result")


class Reader(Protocol):
    """What the client needs of whoever reads its replies."""

    @property
    def pinned(self) -> tuple[str, ...]:
        """The sampling parameters to send as neutral."""

    def control(self, like: Conversation) -> Request:
        """A short and harmless request, which shows the server apart from any row."""

    def problem(self, request: Request, response: Response) -> NoAnswer | None: ...


class Client:
    def __init__(
        self, model: ModelSettings, api: ApiSettings, store: Store, budget: Budget
    ) -> None:
        self.name, self.address = model.name, Address(model, api)
        kind = resolve_name(f"{__package__}.{self.address.service.format}")
        self.provider: Provider = kind(self.address, api, model.template == "raw")
        if api.readout == "auto" and not self.provider.has_log_probs:
            api = replace(api, readout="sample")
        self.api, self.budget, self._store = api, budget, store
        self.folder = store.root / "replies" / digest(self.address.identity)
        #: By the request's key. They are not cached, so the next run asks again.
        self.failed: dict[str, NoAnswer] = {}
        #: The keys of the replies that this run has paid for, has read, and is to ask for again.
        self.fetched: set[str] = set()
        self._used: set[str] = set()
        self._stale: set[str] = set()
        #: Rows whose unedited prompt gets unreadable replies. Their edits are not retried.
        self._unreadable: set[tuple[Reader, str]] = set()
        self._unchecked, self._checking = 0, threading.Lock()
        self._pace, self._stopping = Pace(api.calls_per_minute), threading.Event()
        self._deadline = Deadline(api.timeout, api.concurrency)
        self._connected = False

    @cached_property
    def asking(self) -> str:
        """Names the server and the request options, whatever is made of the replies."""
        api, tools = self.api, self.provider.tools
        always = [api.top_k, api.extra, api.max_tokens, api.continuation, api.repeat]
        raw = ["raw"] if self.provider.raw else []
        optional = where_set(
            readout=None if api.readout == "auto" else api.readout,
            reply_tokens=api.reply_tokens,
            tools=tools and asdict(tools),
        )
        named = [{key: value} for key, value in optional.items()]
        return digest([self.address.identity, [*always, *raw, *named]])

    # Stored replies

    @cached_property
    def cache(self) -> ReplyCache:
        return ReplyCache(self._store.replies(self.folder.name))

    @property
    def profile(self) -> Profile:
        return self.cache.profile

    def has(self, request: Request) -> bool:
        return request.key in self.cache and request.key not in self._stale

    def is_settled(self, request: Request) -> bool:
        return self.has(request) or request.key in self.failed

    def use(self, request: Request) -> Response:
        """The stored reply, which counts as a hit unless this run paid for it."""
        if request.key not in self._used:
            self._used.add(request.key)
            self.budget.count_hit(self.name, self.api.input_price is not None)
        return self.cache[request.key]

    def ask_again(self, request: Request) -> None:
        """Passes over its stored reply, unless this run has fetched or used it."""
        if request.key not in self._used:
            self._stale.add(request.key)

    def accept(self, request: Request, response: Response) -> None:
        self.cache.add(request.key, response)
        self._used.add(request.key)
        self.fetched.add(request.key)
        self._stale.discard(request.key)

    # New replies. All of these are called within `calling`.

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Look in the cache again inside: another job may have filled it."""
        with self.cache.locked():
            self._stopping.clear()
            yield

    def fetch(
        self, requests: Iterable[Request], reader: Reader
    ) -> Generator[tuple[Request, None], None, None]:
        """Yields each request once it is settled."""
        return self._concurrently(partial(self._ask, reader=reader), requests)

    def fetch_aside(self, requests: Iterable[Request], reader: Reader) -> dict[str, Response]:
        """New replies by their request's key, whatever is stored. None of them is accepted."""
        arrivals = self._concurrently(
            lambda request: self.cache.set_aside(self._call_for(reader, request)), requests
        )
        return {request.key: response for request, response in arrivals}

    def call_aside(self, request: Request) -> Response:
        """One reply, which answers its request only after `accept`."""
        return self._alone(lambda request: self.cache.set_aside(self._call(request)), request)

    def try_out(self, request: Request, reader: Reader, has_worked: bool) -> Response | None:
        """Like `call_aside`, but gives up each pin that the server rejects. None if the request
        was settled without a reply to accept.

        A server that has never worked is taken at its word: it is not asked again for missing
        log-probabilities, nor doubted when it rejects a setting.
        """

        def with_fewer_pins(request: Request) -> Response:
            try:
                return self.cache.set_aside(self._call(request, reader if has_worked else None))
            except CallFailed as failure:
                fewer = failures.fewer_pins(request.pinned, failure.response)
                if fewer == request.pinned:
                    raise
                return with_fewer_pins(replace(request, pinned=fewer))

        def trial(request: Request) -> Response | None:
            if (reader, request.row) in self._unreadable:
                self._ask(request, reader)
                return None
            try:
                return self._with_choices(replace(request, pinned=reader.pinned), with_fewer_pins)
            except CallFailed as failure:
                if failures.names_a_setting(failure.response) and not has_worked:
                    raise
                self._blame(request, reader, failure)
                return None

        return self._alone(trial, request)

    def count_tokens(self, request: Request) -> int:
        """The length of a request's prompt by the server's own count, or 0. It takes a call."""
        response = self.call_aside(request)
        return self.provider.tokens_read(response.body) if response.status == 200 else 0

    def close(self) -> None:
        if self._connected:
            self._connected = False
            self.provider.close()

    # A row that fails, or a server that does

    def _ask(self, request: Request, reader: Reader) -> None:
        """Leaves the request settled, or raises."""
        inspect = (reader, request.row) not in self._unreadable
        try:
            self.accept(request, self._call_for(reader, request, inspect))
        except CallFailed as failure:
            self._blame(request, reader, failure)

    def _blame(self, request: Request, reader: Reader, failure: CallFailed) -> None:
        """Puts a failure down to its prompt if the server answers another. Otherwise raises it."""
        if not failures.may_be_the_prompts(failure.response):
            raise failure
        if failures.is_unreadable(failure.response):
            self._require_server(request, reader, failure)
            self._take_last_reply(request, reader)
            return
        with self._checking:
            self._unchecked += 1
            if request.row not in self.profile.failed_rows or self._unchecked > _MOST_UNCHECKED:
                self._require_server(request, reader, failure)
                self._unchecked = 0
                self.profile.failed_rows.add(request.row)
        reason = failures.gist(failure.response)
        self.failed[request.key] = NoAnswer(reason, of_prompt=True, status="failed")

    def _take_last_reply(self, request: Request, reader: Reader) -> None:
        """What a sound server now says is its answer, and every rerun would pay to hear it."""
        try:
            self.accept(request, response := self._call_for(reader, request, inspect=False))
        except CallFailed as failure:
            self._blame(request, reader, failure)
            return
        if request.prompt.key() == request.row and reader.problem(request, response):
            self._unreadable.add((reader, request.row))

    def _require_server(self, request: Request, reader: Reader, failure: CallFailed) -> None:
        """Raises `failure` unless the server answers right now. Only a rate limit is waited out."""
        control = replace(reader.control(request.prompt), pinned=reader.pinned)
        try:
            self._call(control, reader, retry_if=failures.is_rate_limit)
        except CallFailed:
            raise failure from None

    # Several replies to one call

    @property
    def choices_per_call(self) -> int:
        refused = self._choices_wanted in self.profile.refused_choices
        return 1 if refused or self.provider.most_choices == 1 else self._choices_wanted

    @property
    def _choices_wanted(self) -> int:
        return self.api.samples_per_call or self.provider.most_choices

    def count_choices(self, response: Response) -> int:
        try:
            return len(self.provider.choices(response.body)) if response.status == 200 else 0
        except NoAnswer:
            return 0

    def _with_choices(self, request: Request, call: Callable[[Request], Response]) -> Response:
        """Falls back on one reply a call, where the server refuses or ignores `n`."""
        if request.choices == 1:
            return call(request)
        try:
            response = call(request)
            given = self.count_choices(response)
            self.profile.most_given = max(self.profile.most_given, given)
            # A filter may leave one reply of several, which says nothing of other prompts.
            refused = given == self.profile.most_given == 1
        except CallFailed as failure:
            if not failures.may_refuse_choices(failure.response):
                raise
            response = call(replace(request, choices=1))
            refused = response.status == 200
        if refused:
            self.profile.refused_choices.add(self._choices_wanted)
        return response

    # One call

    def _call_for(self, reader: Reader, request: Request, inspect: bool = True) -> Response:
        call = partial(self._call, reader=reader if inspect else None)
        return self._with_choices(replace(request, pinned=reader.pinned), call)

    def _call(
        self,
        request: Request,
        reader: Reader | None = None,
        retry_if: Callable[[Response], bool] = failures.is_transient,
    ) -> Response:
        """An answer that `reader` can read, or a refusal of this one prompt. All else raises."""
        import tenacity  # Like all that only a call needs, a run from the store never imports it.

        if needs := self.profile.needs:
            request = replace(request, needs=frozenset(needs))

        def is_over(state: tenacity.RetryCallState) -> bool:
            return state.attempt_number > self.api.retries or self._deadline.has_had_two(request)

        response = tenacity.Retrying(
            retry=tenacity.retry_if_result(retry_if),
            stop=is_over,
            wait=tenacity.wait_exponential_jitter(FIRST_WAIT, max=30, jitter=FIRST_WAIT / 2),
            sleep=self._pause,
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )(self._attempt, request, reader)
        if need := failures.new_need(request, response):
            self.profile.needs.add(need)
            return self._call(request, reader, retry_if)
        answered = response.status == 200 and not response.flaw
        if answered or failures.prompt_fault(request, response):
            now = datetime.now(UTC).isoformat(timespec="microseconds")
            return replace(response, received=now, pinned=request.pinned)
        advice = failures.advice(response, self.address, self.api.retries)
        raise CallFailed(self._message(response, advice), response)

    def _attempt(self, request: Request, reader: Reader | None) -> Response:
        self._pause(self._pace.claim())
        worst = request.most_tokens.usd(self.api)
        self.budget.reserve(self.name, worst, partial(self._pause, 0))
        # A call with no reply, or no usage in it, may have been billed in full.
        used: Usage | None = None
        try:
            response = self._deadline.send(self._send, request)
            if response.status is not None:
                used = self.provider.usage(response.body) if response.status == 200 else Usage()
        finally:
            usd = worst if used is None else used.usd(self.api)
            self.budget.settle(self.name, worst, used or Usage(), usd)
        if response.timed_out and (count := self._deadline.too_many()):
            advice = f"{count:,} calls have ended so. {failures.TIMEOUT_ADVICE}"
            raise ServerFailure(self._message(response, advice))
        if reader and response.status == 200 and not response.flaw:
            problem = reader.problem(request, response)
            if problem and not problem.of_prompt:
                response = replace(response, flaw=str(problem))
        if failures.is_transient(response):
            log.debug("%s: %s", self.name, failures.gist(response))
            if seconds := failures.retry_after(response):
                if seconds > LONGEST_WAIT:
                    advice = f"The server asks for a wait of {seconds:,.0f} s; try again then."
                    raise ServerFailure(self._message(response, advice))
                self._pace.hold(seconds)  # The limit is the account's, so every thread waits.
        return response

    @cached_property
    def _secrets(self) -> "Secrets":
        from jaxfid.scorers.remote.secrets import Secrets

        return Secrets(self.address, self.api.extra)

    def _send(self, request: Request) -> Response:
        try:
            raw = self.provider.send(request)
            body = self._secrets.echoes.removed_from(raw.body)
        except Exception as error:
            raise self._unexpected(error) from None
        return failures.normalised(Response(raw.status, body, raw.headers))

    def _unexpected(self, error: Exception) -> ServerFailure:
        text = self._secrets.echoes.removed_from(f"{type(error).__name__}: {error}")
        advice = "Check the credentials and the api settings."
        return ServerFailure(self._message(Response(None, text), advice))

    def _message(self, response: Response, advice: str) -> str:
        where = f"{self.name} at {self.address.url}"
        return f"{where} failed. {failures.gist(response)}. {advice} Replies so far are kept."

    # Threads

    def _alone(self, ask: Callable[[Request], Result], request: Request) -> Result:
        """In a thread, so that Ctrl-C waits for its reply too."""
        ((_, result),) = self._concurrently(ask, [request])
        return result

    def _concurrently(
        self, ask: Callable[[Request], Result], requests: Iterable[Request]
    ) -> Generator[tuple[Request, Result], None, None]:
        """However it is left, no new call starts and those in flight reach the cache."""

        def ask_or_stop(request: Request) -> Result:
            try:
                return ask(request)
            except BaseException:
                self._stopping.set()
                raise

        if not self._connected:
            self._connect()
        waiting, running = iter(requests), dict[Future[Result], Request]()
        with ThreadPoolExecutor(self.api.concurrency, "jaxfid-api") as pool:
            try:
                while True:
                    for request in islice(waiting, self.api.concurrency - len(running)):
                        running[pool.submit(ask_or_stop, request)] = request
                    if not running:
                        return
                    for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                        request = running.pop(future)
                        # The error that stopped this one is in another future.
                        if not isinstance(future.exception(), Stopped):
                            yield request, future.result()
            except BaseException as ending:
                self._stopping.set()
                self._wait_for(running, quietly=isinstance(ending, JaxfidError))
                raise

    def _wait_for(self, running: Collection[Future[Result]], quietly: bool) -> None:
        try:
            if (count := self._deadline.in_flight) and not quietly:
                log.warning(
                    f"Waiting up to {self.api.timeout:g} s for {counted(count, 'call')} to "
                    f"{self.name}, to keep what is paid for. Ctrl-C again gives that up."
                )
            while wait(running, _POLL_SECONDS).not_done:
                pass
        except KeyboardInterrupt:
            while wait(running, _POLL_SECONDS).not_done:  # A call may be only just starting.
                self._deadline.abandon()
            raise

    def _connect(self) -> None:
        # A redirect would take the request to another server.
        http = {"event_hooks": {"request": [self._secrets.sign]}, "follow_redirects": False}
        try:
            self.provider.connect(http)
        except JaxfidError:
            raise
        except Exception as error:
            raise self._unexpected(error) from None
        for name in _LOGGERS:  # Only now, since an SDK sets levels as it is imported.
            logging.getLogger(name).setLevel(logging.WARNING)
        self._connected = True

    def _pause(self, seconds: float) -> None:
        if self._stopping.wait(seconds):
            raise Stopped
