"""Checks that a server carries a reply on, rather than close it and start another.

A server that does not know the request's options may ignore them, and answer all the same. Its
count of the prompt's tokens tells: the end of a turn would add to it.
"""

from functools import partial

from jaxfid.core import Prompt
from jaxfid.core.scorer import ServerFailure
from jaxfid.scorers.remote import failures
from jaxfid.scorers.remote.caller import CallFailed
from jaxfid.scorers.remote.endpoint import Endpoint
from jaxfid.scorers.remote.wire import cannot_continue

_QUESTION = Prompt(None, "Say hello")
#: One token in any vocabulary.
_START = "I"


class PrefillCheck:
    """`asking` names the server and the request options."""

    def __init__(self, endpoint: Endpoint, asking: str) -> None:
        self._endpoint, self._key = endpoint, f"continues:{asking}"

    def run(self) -> None:
        """Makes two calls, once for a store. A failure is not remembered."""
        endpoint = self._endpoint
        if endpoint.provider.raw or endpoint.provider.heeds_prefills or self._key in endpoint.cache:
            return
        before = self._tokens_read("")
        try:
            after = self._tokens_read(_START)
        except CallFailed as failure:
            if failure.response.status not in (400, 422):
                raise
            raise self._refusal(f"it answers {failures.gist(failure.response)}") from None
        added = after - before if before and after else 0
        if added > 1:
            raise self._refusal(
                f"a start of one token made the prompt {added} tokens longer, so the server closes "
                "the turn, or adds a block of reasoning that api.extra can turn off"
            )
        endpoint.cache.remember(self._key, bool(added))

    def notes(self) -> tuple[str, ...]:
        cache = self._endpoint.cache
        if self._key not in cache or cache.newest(self._key):
            return ()
        return (
            "its server's token counts do not show whether it carries a prefill on. If it starts "
            "a new reply instead, the labels are read in the wrong place",
        )

    def _tokens_read(self, prefill: str) -> int | None:
        endpoint = self._endpoint
        request = endpoint.provider.text_request(_QUESTION.with_prefill(prefill), 1)
        reply = endpoint.alone(partial(endpoint.try_out, request))
        return endpoint.provider.tokens_read(reply.body) if reply.status == 200 else None

    def _refusal(self, why: str) -> ServerFailure:
        return ServerFailure(cannot_continue(self._endpoint.address.name, why))
