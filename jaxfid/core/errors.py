"""The one error that users are meant to read, and helpers for wording what they are shown."""

import difflib
import re
from collections.abc import Iterable, Sequence
from urllib.parse import SplitResult, urlsplit

HIDDEN = "[hidden]"
URL = re.compile(r"https?://\S*[^\s.,:;'\")]")
#: Controls other than tabs and line ends, halves of a character, and orders to turn text around.
_UNSAFE = re.compile(
    r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]"
)


class JaxfidError(Exception):
    """A mistake or an outside failure. The message names the cause and the fix."""

    def __str__(self) -> str:
        return with_public_urls(super().__str__())


class NotQualified(Exception):
    """The run went well, and its verdict does not meet `audit.require`."""


def unknown(kind: str, name: object, known: Iterable[str]) -> JaxfidError:
    """An error for a name that is not among `known`, with the nearest one."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return JaxfidError(f"Unknown {kind} {name!r}.{guess} Choose from: {listed(names, 40)}.")


def one_of(key: str, value: object, *choices: str) -> None:
    if value is not None and value not in choices:
        raise unknown(key, value, choices)


def at_least(key: str, value: float | None, least: float) -> None:
    if value is not None and not value >= least:
        raise JaxfidError(f"{key} is {value}; it must be at least {least}.")


def listed(items: Sequence[object], most: int = 8) -> str:
    """The first few items, and a count of the rest."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest


def counted(count: int, noun: str) -> str:
    """Such as "1 row" and "1,200 rows"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def first_line(error: BaseException) -> str:
    """The gist of a library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return with_public_urls(lines[0])[:300] if lines else type(error).__name__


def visible(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def url_parts(url: str) -> SplitResult | None:
    """None unless it is clear where a password would end and the host begin."""
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return None
    is_cut = re.search(r"[^/]@", parts.path) or "@" in parts.fragment  # At a password's / or #.
    return parts if usable and not is_cut else None


def public_url(url: str) -> str:
    """The scheme, host and path, and the date that chooses among Azure's interfaces."""
    if not (parts := url_parts(url)):
        return HIDDEN
    dated = re.search(r"(?<![^&])api-version=[\d-]{10}(-preview)?(?![^&])", parts.query)
    host, query = parts.netloc.rpartition("@")[2], dated[0] if dated else ""
    return parts._replace(netloc=host, query=query, fragment="").geturl()


def with_public_urls(text: str) -> str:
    return URL.sub(lambda match: public_url(match[0]), text)
