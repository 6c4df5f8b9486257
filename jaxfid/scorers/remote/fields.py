"""Finds where a field's value starts in a JSON reply, which may be cut short or wrapped in text."""

import json
import re
from typing import NamedTuple

_THOUGHT = re.compile(rb"\A.*</(?:think|thinking|reasoning)>", re.DOTALL | re.IGNORECASE)
_OPEN_THOUGHT = re.compile(rb"<(?:think|thinking|reasoning)>", re.IGNORECASE)
#: A key with its colon and any opening quote ahead, another string, or a bracket.
_PIECE = re.compile(rb'("(?:[^"\\]|\\.)*+")(?:(\s*:)(?=(\s*")?))?|[{}\[\]]', re.DOTALL)


class Place(NamedTuple):
    #: Just after the opening quote or, for a number or a truth value, after the colon.
    start: int
    #: Whether another value stands before it.
    preceded: bool


def place_of(field: str, reply: bytes) -> Place | None:
    """`a.b` is `b` within `a`."""
    at = thought.end() if (thought := _THOUGHT.match(reply)) else 0
    if _OPEN_THOUGHT.search(reply, at):
        return None
    thought_first, keys, count = bool(thought), list[str | None](), 0
    while (at := at if keys else reply.find(b"{", at)) >= 0 and (piece := _PIECE.search(reply, at)):
        at = piece.end()
        if piece[0] in (b"{", b"["):
            keys.append(None)
        elif piece[0] in (b"}", b"]"):
            keys.pop()
        elif piece[2]:
            keys[-1], count = _text(piece[1]), count + 1
            if keys in ([field], field.split(".")):
                return Place(at + len(piece[3] or b""), thought_first or count > len(keys))
    return None


def _text(string: bytes) -> str | None:
    try:
        return json.loads(string, strict=False)
    except ValueError:
        return None
