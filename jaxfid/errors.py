"""The one error that users are meant to read, and helpers for wording it."""

import difflib
from collections.abc import Iterable, Sequence


class JaxfidError(Exception):
    """A mistake or an outside failure. The message names the cause and the fix."""


class NotQualified(Exception):
    """The run went well, and its verdict does not meet `audit.require`."""


def unknown(kind: str, name: object, known: Iterable[str]) -> JaxfidError:
    """An error for a name that is not among `known`, with the nearest one."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return JaxfidError(f"Unknown {kind} {name!r}.{guess} Choose from: {listed(names, 40)}.")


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
    return lines[0][:300] if lines else type(error).__name__
