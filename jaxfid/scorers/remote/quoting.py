"""What the calls that are still to be made would cost."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from jaxfid.config.api import ApiSettings
from jaxfid.core.errors import counted
from jaxfid.scorers.remote.budget import Quote, Usage
from jaxfid.scorers.remote.endpoint import Endpoint
from jaxfid.scorers.remote.wire import NoAnswer, Request, Response

#: The length of replies is remembered from so many, which is enough for a quote.
_ENOUGH = 400


class _Tally(NamedTuple):
    tokens: int = 0
    replies: int = 0


class ReplyLengths:
    """How long a model's replies are, reasoning included. `key` names it and what it is asked."""

    def __init__(self, endpoint: Endpoint, key: str) -> None:
        self._endpoint, self._key = endpoint, f"lengths:{key}"
        self._own = _Tally()

    @property
    def mean(self) -> float | None:
        tokens, replies = max(self._stored, self._own, key=lambda one: one.replies)
        return tokens / replies if replies else None

    def add(self, response: Response) -> None:
        provider = self._endpoint.provider
        if response.status == 200 and self._own.replies < _ENOUGH:
            try:
                count = len(provider.choices(response.body))
            except NoAnswer:
                return
            if used := provider.usage(response.body):
                self._own = _Tally(self._own.tokens + used.output, self._own.replies + count)

    def save(self) -> None:
        if self._own.replies > self._stored.replies:
            self._endpoint.cache.remember(self._key, list(self._own))

    @property
    def _stored(self) -> _Tally:
        cache = self._endpoint.cache
        return _Tally(*cache.newest(self._key)) if self._key in cache else _Tally()


def priced(
    waiting: Iterable[Request], cached: int, api: ApiSettings, length: float | None = None
) -> Quote:
    """A reply is taken to have `length` tokens, or else to reach its limit."""
    calls, inputs, outputs = 0, 0, 0.0
    for request in waiting:
        size = request.likely_tokens
        calls, inputs = calls + 1, inputs + size.input
        outputs += size.output if length is None else min(size.output, length * request.choices)
    tokens = Usage(inputs, math.ceil(outputs))
    return Quote(calls, cached, tokens.input, tokens.output, tokens.usd(api))


def basis_of(samples: int | None, length: float | None) -> str:
    """What the quote rests on, where replies are read beyond their first token."""
    how = "Labels are read along each reply's path."
    if samples:
        how = f"Labels are read from the text of api.samples={samples} replies a variant."
    if length is not None:
        return f"{how} Stored replies have {length:,.0f} tokens on average, reasoning included."
    return (
        f"{how} The quote takes each to reach its limit (api.reply_tokens), reasoning included; "
        "after a run of a few rows, it goes by their length."
    )


def offer_of(quote: Quote) -> str:
    """For a model that gives no log-probabilities."""
    price = "api.input_price and api.output_price would give the price"
    if quote.usd is not None:
        price = f"about ${quote.usd:,.4f}"
    return (
        f"To read its text, set api.readout=sample. That takes {counted(quote.calls, 'call')}, "
        f"with about {quote.input_tokens:,} input and {quote.output_tokens:,} output tokens; "
        f"{price}. {quote.note}"
    )
