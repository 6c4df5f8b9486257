"""Sets the sampling options to neutral, for servers whose defaults scale or cut probabilities."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from jaxfid.config.api import PINS
from jaxfid.scorers.remote import failures
from jaxfid.scorers.remote.caller import CallFailed, Inspection
from jaxfid.scorers.remote.endpoint import Endpoint
from jaxfid.scorers.remote.wire import Request, Response

#: They cut what is drawn, and come with top_p. llama.cpp has both on by default.
_CUTS = ("top_k", "min_p")
# top_p is given up before temperature: some servers take either option, and not both.
_MENTIONS = {
    "top_k": r"top[_ -]?k\b",
    "min_p": r"min[_ -]?p\b",
    "top_p": r"top[_ -]?p\b",
    "temperature": r"temperature",
}


class Pins:
    """One shelf's. It goes on as it began, so that its replies can be compared."""

    def __init__(
        self, endpoint: Endpoint, shelf: str, asked: Collection[str], sampled: bool = False
    ) -> None:
        self._endpoint, self._key, self._sampled = endpoint, f"pinned:{shelf}", sampled
        if sampled and "top_p" in asked:
            asked = [*asked, *_CUTS]
        provider = endpoint.provider
        self._wanted = [
            one for one in provider.sampling_options if one in asked and not provider.sets(one)
        ]

    @property
    def names(self) -> tuple[str, ...]:
        cache = self._endpoint.cache
        allowed = cache.newest(self._key) if self._key in cache else self._wanted
        return tuple(one for one in self._wanted if one in allowed)

    def follow(self, keys: Iterable[str], begun_unpinned: bool) -> None:
        """A shelf that starts with stored replies to some of `keys` is asked as those were."""
        cache = self._endpoint.cache
        if self._key in cache:
            return
        if begun_unpinned:
            self._keep(())
        elif stored := next((key for key in keys if key in cache), None):
            self._keep(cache.response(stored).pinned)

    def on(self, request: Request) -> Request:
        return replace(request, pinned=self.names)

    def try_out(self, request: Request, inspect: Inspection | None) -> Response:
        """Gives up each option that the server rejects."""
        names = self.names
        while True:
            try:
                response = self._endpoint.try_out(replace(request, pinned=names), inspect)
            except CallFailed as failure:
                fewer = _fewer(names, failure.response)
                if fewer == names:
                    raise
                names = fewer
            else:
                self._keep(names)
                return response

    def notes(self) -> tuple[str, ...]:
        if not (loose := [one for one in PINS if one in self._wanted and one not in self.names]):
            return ()
        if self._sampled:
            return (f"its replies were drawn at the server's own {' and '.join(loose)}",)
        return (
            f"{' and '.join(loose)} stayed at the server's defaults, which on some servers scale "
            "or cut the log-probabilities. Either the server rejected 1, or the stored replies "
            "were asked for without it; in that case, setting 1 in api.extra asks for all anew",
        )

    def _keep(self, names: tuple[str, ...]) -> None:
        self._endpoint.cache.remember(self._key, list(names))


def _fewer(names: tuple[str, ...], refusal: Response) -> tuple[str, ...]:
    if refusal.status not in (400, 422):
        return names
    for name, mention in _MENTIONS.items():
        if name in names and re.search(mention, str(refusal.body), re.IGNORECASE):
            return tuple(one for one in names if one != name)
    # A refusal that names no cause may be of either.
    unexplained = failures.may_be_the_prompts(refusal) and not failures.names_a_setting(refusal)
    if not unexplained:
        return names
    usual = tuple(one for one in names if one not in _CUTS)
    return () if usual == names else usual
