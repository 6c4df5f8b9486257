"""Finds a field's value in a JSON reply, which may be cut short or wrapped in text."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

_TAG = rb"(?:think|thinking|thought|reasoning|scratchpad)"
_THOUGHT = re.compile(rb"\A.*(?:</%s>|\[/think\])" % _TAG, re.DOTALL | re.IGNORECASE)
_OPEN_THOUGHT = re.compile(rb"<%s>|\[think\]" % _TAG, re.IGNORECASE)
#: A key with its colon and any opening quote ahead, another string, or a bracket.
_PIECE = re.compile(rb'("(?:[^"\\]|\\.)*+")(?:(\s*:)(?=(\s*")?))?|[{}\[\]]', re.DOTALL)


class Place(NamedTuple):
    #: Just after the opening quote or, for a number or a truth value, after the colon.
    start: int
    #: Whether another value stands before it.
    preceded: bool


def answer_start(reply: bytes) -> int | None:
    """Where any reasoning ends. None if it never does."""
    at = thought.end() if (thought := _THOUGHT.match(reply)) else 0
    return None if _OPEN_THOUGHT.search(reply, at) else at


def place_of(field: str, reply: bytes) -> Place | None:
    """`a.b` is `b` within `a`."""
    return next(_places(field, reply), None)


def values_of(field: str, text: str) -> list[Any]:
    """The field's value in each object that has it; None where it is cut or is no JSON."""
    reply = text.encode(errors="replace")
    places = (place.start for place in _places(field, reply))
    starts = (at - 1 if reply.endswith(b'"', 0, at) else at for at in places)
    return [_first_value(reply[start:].decode().lstrip()) for start in starts]


def _places(field: str, reply: bytes) -> Iterator[Place]:
    if (at := answer_start(reply)) is None:
        return
    thought_first, keys, count = at > 0, list[str | None](), 0
    while True:
        if not keys:  # Outside an object, quotes and brackets are prose.
            at = reply.find(b"{", at)
        if at < 0 or not (piece := _PIECE.search(reply, at)):
            return
        at = piece.end()
        if piece[0] in (b"{", b"["):
            keys.append(None)
        elif piece[0] in (b"}", b"]"):
            keys.pop()
        elif piece[2]:
            keys[-1], count = _first_value(piece[1].decode(errors="replace")), count + 1
            if keys in ([field], field.split(".")):
                yield Place(at + len(piece[3] or b""), thought_first or count > len(keys))


def _first_value(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        value, end = json.JSONDecoder(strict=False).raw_decode(text)
        # A number that was cut may have gone on.
        if isinstance(value, str) or text[end:].lstrip().startswith((",", "}")):
            return value
    return None
