"""Sends one request: within the rate and the budget, and again if it fails in passing."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime

import tenacity

from jaxfid.config.api import ApiSettings
from jaxfid.core.errors import JaxfidError
from jaxfid.core.scorer import ServerFailure
from jaxfid.scorers.remote import failures
from jaxfid.scorers.remote.address import Address
from jaxfid.scorers.remote.budget import Budget, Usage
from jaxfid.scorers.remote.wire import Json, Provider, Request, Response

log = logging.getLogger(__name__)

LONGEST_WAIT = 120.0
BACKOFF = tenacity.wait_exponential(multiplier=0.5, max=30) + tenacity.wait_random(0, 0.25)

_KEPT = "Replies so far are kept."
_SDKS = ("openai", "google_genai", "anthropic")

#: Says why the reply to a request is of no use, if it is not.
Inspection = Callable[[Request, Json], str | None]


class CallFailed(ServerFailure):
    """One request got no answer, after any retries. `response` is the last that came."""

    def __init__(self, message: str, response: Response) -> None:
        super().__init__(message)
        self.response = response


class Stopped(Exception):
    """The run is ending, so this request was not sent."""


class Pace:
    """Spaces calls evenly, across threads."""

    def __init__(
        self, per_minute: float | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._gap = 60 / per_minute if per_minute else 0.0
        self._clock = clock
        self._next = clock()
        self._lock = threading.Lock()

    def claim(self) -> float:
        """Take the next free turn; returns the seconds until it comes."""
        with self._lock:
            now = self._clock()
            turn = max(now, self._next)
            self._next = turn + self._gap
            return turn - now

    def hold(self, seconds: float) -> None:
        with self._lock:
            self._next = max(self._next, self._clock() + seconds)


class Caller:
    def __init__(
        self, address: Address, provider: Provider, api: ApiSettings, budget: Budget
    ) -> None:
        self._address, self._provider, self._api, self._budget = address, provider, api, budget
        self._pace = Pace(api.calls_per_minute)
        self._connected = False
        self.stopping = threading.Event()

    def connect(self) -> None:
        if self._connected:
            return
        try:
            self._provider.connect(self._address.http_options())
        except JaxfidError:
            raise
        except Exception as error:
            raise self._unexpected(error) from None
        # These log each URL and, when debugging, each header. An SDK sets levels as it is imported.
        for name in ("httpx", "httpx2", "httpcore", "httpcore2", *_SDKS):
            logging.getLogger(name).setLevel(logging.WARNING)
        self._connected = True

    def close(self) -> None:
        if self._connected:
            self._connected = False
            self._provider.close()

    def __call__(
        self,
        request: Request,
        inspect: Inspection | None = None,
        retry_if: Callable[[Response], bool] = failures.is_transient,
    ) -> Response:
        """An answer, or a refusal of this one prompt. Anything else raises."""
        response = tenacity.Retrying(
            retry=tenacity.retry_if_result(retry_if),
            stop=tenacity.stop_after_attempt(self._api.retries + 1),
            wait=BACKOFF,
            sleep=self._pause,
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )(self._attempt, request, inspect)
        answered = response.status == 200 and not response.flaw
        if answered or failures.prompt_fault(request, response):
            now = datetime.now(UTC).isoformat(timespec="microseconds")
            return replace(response, received=now, pinned=request.pinned)
        raise CallFailed(self._message(response, self._advice(response)), response)

    def _advice(self, response: Response) -> str:
        if not failures.is_transient(response):
            notice = self._address.notice if failures.is_gone(response) else None
            return notice or failures.fix(response, self._address.key_envs)
        if response.status == 429:
            advice = "Lower api.concurrency or api.calls_per_minute"
        elif response.status is None:
            advice = "Check the server and api.base_url, or raise api.timeout or api.retries"
        else:
            advice = "Repeat the command once the server is well again, or raise api.retries"
        return f"Gave up after {self._api.retries} retries. {advice}."

    def _attempt(self, request: Request, inspect: Inspection | None) -> Response:
        self._pause(self._pace.claim())
        worst = request.most_tokens.usd(self._api)
        self._budget.reserve(self._address.name, worst)
        # A call with no reply, or no usage in it, may have been billed in full.
        used: Usage | None = None
        try:
            response = self._send(request)
            if response.status is not None:
                used = self._provider.usage(response.body) if response.status == 200 else Usage()
        finally:
            usd = worst if used is None else used.usd(self._api)
            self._budget.settle(self._address.name, worst, used or Usage(), usd)
        if inspect and response.status == 200 and not response.flaw:
            response = replace(response, flaw=inspect(request, response.body))
        if failures.is_transient(response):
            log.debug("%s: %s", self._address.name, failures.gist(response))
            if seconds := failures.retry_after(response):
                if seconds > LONGEST_WAIT:
                    advice = f"The server asks for a wait of {seconds:,.0f} s; try again then."
                    raise ServerFailure(self._message(response, advice))
                self._pace.hold(seconds)  # The limit is the account's, so every thread waits.
        return response

    def _send(self, request: Request) -> Response:
        try:
            raw = self._provider.send(request)
            body = self._address.echoes.removed_from(raw.body)
        except Exception as error:
            raise self._unexpected(error) from None
        return failures.normalised(Response(raw.status, body, raw.headers))

    def _pause(self, seconds: float) -> None:
        if self.stopping.wait(seconds):
            raise Stopped

    def _unexpected(self, error: Exception) -> ServerFailure:
        text = self._address.echoes.removed_from(f"{type(error).__name__}: {error}")
        advice = "Check the credentials and the api settings."
        return ServerFailure(self._message(Response(None, text), advice))

    def _message(self, response: Response, advice: str) -> str:
        where = f"{self._address.name} at {self._address.url}"
        return f"{where} failed. {failures.gist(response)}. {advice} {_KEPT}"
