"""The caps on one run's calls and dollars, and the record of what it spent."""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from jaxfid.config.api import ApiSettings, BudgetSettings
from jaxfid.core.errors import JaxfidError

log = logging.getLogger(__name__)

_RESUME = "and repeat the command; replies so far are kept and are not paid for again."


@dataclass(frozen=True)
class Quote:
    """The most calls still to be made, retries apart, and those that the cache answers.

    The tokens and `usd` are estimates.
    """

    calls: int
    cached: int
    input_tokens: int
    output_tokens: int
    usd: float | None
    #: How the labels are read and what the output tokens rest on, where that needs saying.
    note: str = ""
    #: If every byte were a token, and every reply reached its limit.
    most_usd: float | None = None


def likely_tokens(prompt_bytes: int) -> int:
    return math.ceil(prompt_bytes / 4) + 12


@dataclass(frozen=True)
class Usage:
    input: int = 0
    output: int = 0

    def usd(self, api: ApiSettings) -> float | None:
        if api.input_price is None or api.output_price is None:
            return None
        return (self.input * api.input_price + self.output * api.output_price) / 1e6


@dataclass
class _Account:
    calls: int = 0
    cached: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = None


class Budget:
    """Shared by every API model of a run, and safe across threads."""

    def __init__(self, settings: BudgetSettings) -> None:
        self.settings = settings
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)
        self._reserved: list[float] = []
        self._planned: list[Quote] = []
        self._unpriced: set[str] = set()
        self._changed = threading.Condition()

    def expect(self, name: str, quote: Quote) -> None:
        """Warn before the work starts if the run, with this quote, would reach a cap."""
        with self._changed:
            self._planned.append(quote)
            calls = sum(planned.calls for planned in self._planned)
            usd = sum(planned.usd or 0 for planned in self._planned)
            if quote.usd is None and name not in self._unpriced:
                self._unpriced.add(name)
                log.warning(
                    f"No price is known for {name}, so only budget.max_calls="
                    f"{self.settings.max_calls} limits it. Set api.input_price and "
                    "api.output_price (USD per million tokens) to cap it in dollars."
                )
        if calls > self.settings.max_calls:
            log.warning(
                f"With {name}, this run needs {calls:,} calls and will stop at "
                f"budget.max_calls={self.settings.max_calls}. Raise that, or lower task.limit."
            )
        if quote.usd and usd > self.settings.max_usd:
            log.warning(
                f"With {name}, this run needs about ${usd:,.4g} and will stop at "
                f"budget.max_usd={self.settings.max_usd:g}. Raise that, or lower task.limit."
            )

    def reserve(self, name: str, worst_usd: float | None, woken: Callable[[], None]) -> None:
        """Count one call and set its worst case aside, or raise. `settle` must follow.

        `woken` is called after each wait for other calls, and may raise.
        """
        with self._changed:
            while True:
                if self._total("calls") >= self.settings.max_calls:
                    raise JaxfidError(
                        f"{name} stopped at the cap of {self.settings.max_calls:,} calls. "
                        f"Raise budget.max_calls {_RESUME}"
                    )
                spent = self._total("usd")
                if not worst_usd:
                    break
                if spent + sum(self._reserved) + worst_usd <= self.settings.max_usd:
                    self._reserved.append(worst_usd)
                    break
                if not self._reserved:
                    raise JaxfidError(
                        f"{name} stopped at the cap of ${self.settings.max_usd:g}: ${spent:.4g} "
                        f"is spent and the next call may cost ${worst_usd:.4g}. "
                        f"Raise budget.max_usd {_RESUME}"
                    )
                self._changed.wait()  # Calls in flight mostly cost less than was set aside.
                woken()
            self._accounts[name].calls += 1

    def settle(self, name: str, worst_usd: float | None, used: Usage, usd: float | None) -> None:
        with self._changed:
            if worst_usd:
                self._reserved.remove(worst_usd)
            account = self._accounts[name]
            account.input_tokens += used.input
            account.output_tokens += used.output
            if usd is not None:
                account.usd = (account.usd or 0) + usd
            self._changed.notify_all()

    def count_hit(self, name: str, priced: bool) -> None:
        with self._changed:
            account = self._accounts[name]
            account.cached += 1
            if priced and account.usd is None:
                account.usd = 0.0

    def spend(self) -> dict[str, Any]:
        """The total's `usd` is None once an unpriced model is called; `priced_usd` is the rest."""
        with self._changed:
            counts = ("calls", "cached", "input_tokens", "output_tokens")
            accounts = self._accounts.values()
            unknown = any(account.calls and account.usd is None for account in accounts)
            usd = float(self._total("usd"))
            return {
                "total": {key: self._total(key) for key in counts}
                | {"usd": None if unknown else usd, "priced_usd": usd},
                "models": {name: asdict(account) for name, account in self._accounts.items()},
                "caps": asdict(self.settings),
            }

    def _total(self, key: str) -> float:
        return sum(getattr(account, key) or 0 for account in self._accounts.values())
