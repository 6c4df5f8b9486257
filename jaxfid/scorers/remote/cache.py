"""An endpoint's stored replies. One that is asked for again is added, and the old one stays."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jaxfid.core import digest
from jaxfid.core.scorer import Served
from jaxfid.scorers.remote.wire import Json, Response
from jaxfid.store.atomic import storable
from jaxfid.store.store import Store

_REPLY_KEY = re.compile(r"[0-9a-f]{32}")
# Some servers write 0, or a count of milliseconds, for `created`.
_EARLIEST, _LATEST = (datetime(year, 1, 1, tzinfo=UTC).timestamp() for year in (2020, 2200))


class Cache:
    """Replies by their request's key, and facts about the server by keys of the form `kind:...`."""

    def __init__(self, store: Store, identity: list[Any]) -> None:
        self.replies = store.replies(digest(identity))

    def __contains__(self, key: str) -> bool:
        return key in self.replies

    def newest(self, key: str) -> Any:
        return self.replies[self._slots(key)[-1]]

    def add(self, key: str, content: Any) -> None:
        self.replies[_slot(key, len(self._slots(key)))] = content

    def remember(self, key: str, fact: Any = True) -> None:
        if key not in self or self.newest(key) != fact:
            self.add(key, fact)

    def response(self, key: str) -> Response:
        kept = self.newest(key)
        own = kept.get("headers", {})
        pinned = tuple(own.get("pinned", "").split())
        return Response(
            kept["status"], kept["body"], received=own.get("received", ""), pinned=pinned
        )

    def add_response(self, key: str, response: Response) -> None:
        # As headers, since a reader of format 1 accepts no other field.
        own = {"received": response.received, "pinned": " ".join(response.pinned)}
        self.add(key, {"status": response.status, "body": response.body, "headers": own})

    def arrival(self, key: str) -> tuple[str, str, tuple[float, int]]:
        """Sorts the newest reply last."""
        response = self.response(key)
        return (
            response.received,
            served_by(response).date,
            self.replies.position(self._slots(key)[-1]),
        )

    def everything_served(self) -> Iterator[Served]:
        for key in filter(_REPLY_KEY.fullmatch, self.replies):
            if (served := served_by(self.response(key))).version:
                yield served

    def _slots(self, key: str) -> list[str]:
        slots: list[str] = []
        while (slot := _slot(key, len(slots))) in self.replies:
            slots.append(slot)
        return slots


def folder_of(store: Store, identity: list[Any]) -> Path:
    """Where the replies lie. They are not read for this."""
    return store.root / "replies" / digest(identity)


def served_by(response: Response) -> Served:
    """From a reply in either format."""
    body = response.body if isinstance(response.body, dict) else {}
    return Served(
        version=storable(str(body.get("model") or body.get("modelVersion") or "")),
        pinned=" and ".join(response.pinned),
        date=_created(body) or response.received,
        backend=storable(str(body.get("system_fingerprint") or "")),
    )


def _slot(key: str, number: int) -> str:
    return f"{key}#{number}" if number else key


def _created(body: Json) -> str | None:
    seconds = body.get("created")
    if isinstance(seconds, int | float) and _EARLIEST < seconds < _LATEST:
        return datetime.fromtimestamp(seconds, UTC).isoformat()
    try:
        return datetime.fromisoformat(str(body.get("createTime"))).astimezone(UTC).isoformat()
    except (ValueError, OverflowError):
        return None
