"""When a call may start, and when it is given up."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from queue import Empty, SimpleQueue

from jaxfid.scorers.remote.provider import Request, Response

#: A server is too slow once it has had so many timeouts, in more than this share of its calls.
_FEW_TIMEOUTS, _RARE = 3, 0.05


class Stopped(Exception):
    """The run is ending, so this request was not sent, or its reply is not waited for."""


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


class Deadline:
    """Gives each call so many seconds in all.

    An SDK times only the silences, and cannot be interrupted. So it runs in a daemon thread, which
    neither the run nor Python's exit waits for.
    """

    def __init__(self, seconds: float, concurrency: int) -> None:
        self._seconds, self._concurrency = seconds, concurrency
        self._awaited: set[SimpleQueue[Response | Exception]] = set()
        self._calls = 0
        #: The timeouts of each row and request.
        self._timeouts: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()

    @property
    def in_flight(self) -> int:
        return len(self._awaited)

    def send(self, send: Callable[[Request], Response], request: Request) -> Response:
        mailbox: SimpleQueue[Response | Exception] = SimpleQueue()

        def deliver() -> None:
            try:
                mailbox.put(send(request))
            except Exception as error:
                mailbox.put(error)

        late = Response(None, f"No whole reply came within api.timeout={self._seconds:g} s")
        started = time.monotonic()
        self._awaited.add(mailbox)
        threading.Thread(target=deliver, name="jaxfid-call", daemon=True).start()
        try:
            outcome = mailbox.get(timeout=self._seconds)
        except Empty:
            outcome = late
        finally:
            self._awaited.discard(mailbox)
        if isinstance(outcome, Exception):
            raise outcome
        with self._lock:
            self._calls += 1
            # The SDK's own timeout may come first.
            if outcome.status is None and time.monotonic() - started >= self._seconds:
                self._timeouts[request.row, request.key] += 1
                return replace(late, timed_out=True)
        return outcome

    def abandon(self) -> None:
        for mailbox in list(self._awaited):
            mailbox.put(Stopped())

    def has_had_two(self, request: Request) -> bool:
        return bool(self._timeouts) and self._timeouts[request.row, request.key] >= 2

    def too_many(self) -> int:
        """The number of timeouts, unless chance or a single row can explain them."""
        with self._lock:
            count, rows = self._timeouts.total(), {row for row, _ in self._timeouts}
            of_one_row = len(rows) == 1 and count <= 2 * self._concurrency
            is_rare = count < _FEW_TIMEOUTS or count <= _RARE * self._calls
            return 0 if of_one_row or is_rare else count
