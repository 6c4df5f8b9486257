"""Where JSON values stand in a text. Python's spelling counts too, since tools often print it."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxfid.data.tables import MAX_NESTING

_WORD = r"-?\d[\d.eE+-]*+|[Tt]rue|[Ff]alse|null|None|NaN|-?Infinity"
_OPENING = re.compile(rf"""\{{\s*+["']|\[\n|\[\s*+(?:(?:{_WORD}),\s*+)*+["'{{\[]""")
_STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'"""
_SCALAR = re.compile(rf"{_STRING}|{_WORD}", re.DOTALL)
_KEY = re.compile(rf"({_STRING})\s*+:\s*+")
_SPACE = re.compile(r"\s*+")
_CHARACTER = re.compile(
    r"(?P<escape>\\u[dD][89abAB][\da-fA-F]{2}\\u[dD][c-fC-F][\da-fA-F]{2}"
    r'|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}|\\["\\/bfnrt])|\\u[0-9a-fA-F]{4}|\\?(?P<plain>.)',
    re.DOTALL | re.ASCII,
)


class Value(NamedTuple):
    """The text [start, end), whose first character is `kind`. A member's `key` starts at `lead`."""

    kind: str
    start: int
    end: int
    lead: int
    key: str | None
    children: Sequence["Value"] = ()

    @property
    def is_string(self) -> bool:
        return self.kind in "\"'"

    @property
    def length(self) -> int:
        return self.end - self.start

    def descendants(self) -> Iterator["Value"]:
        for child in self.children:
            yield child
            yield from child.descendants()

    def decoded(self, text: str) -> tuple[str, Sequence[int]]:
        """What a string says, and where in `text` each of its characters, and its end, stand."""
        start, end = self.start + 1, self.end - 1
        if "\\" not in text[start:end]:
            return text[start:end], range(start, end + 1)
        matches = list(_CHARACTER.finditer(text, start, end))
        return "".join(map(_character, matches)), [*(match.start() for match in matches), end]


def _character(match: re.Match[str]) -> str:
    """Half of a surrogate pair, as cutting an emoji leaves it, is no character."""
    return json.loads(f'"{match[0]}"') if match["escape"] else match["plain"] or "\ufffd"


class _NotJson(Exception):
    """Holds the offset at which that showed."""


def json_values(text: str) -> Iterator[Value]:
    """The outermost objects, and lists of more than a line of numbers, in linear time."""
    done = 0
    while opening := _OPENING.search(text, done):
        try:
            value = _value(text, opening.start(), is_member=False, depth=0)
        except _NotJson as failure:
            done = max(failure.args[0], opening.start() + 1)
        else:
            yield value
            done = value.end


def _value(text: str, lead: int, is_member: bool, depth: int) -> Value:
    start, key = lead, None
    if is_member:
        if not (named := _KEY.match(text, lead)):
            raise _NotJson(lead)
        start, key = named.end(), named[1][1:-1]
    kind = text[start : start + 1]
    if scalar := _SCALAR.match(text, start):
        return Value(kind, start, scalar.end(), lead, key)
    if kind not in ("{", "[") or depth > MAX_NESTING:
        raise _NotJson(start)
    children, at = [], _past_space(text, start + 1)
    while not text.startswith("}" if kind == "{" else "]", at):
        children.append(_value(text, at, kind == "{", depth + 1))
        at = _past_space(text, children[-1].end)
        if text.startswith(",", at):
            at = _past_space(text, at + 1)
        elif not text.startswith(("}", "]"), at):
            raise _NotJson(at)
    return Value(kind, start, at + 1, lead, key, children)


def _past_space(text: str, at: int) -> int:
    return match.end() if (match := _SPACE.match(text, at)) else at
