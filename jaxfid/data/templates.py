"""Templates filled with a row's cells, and where in the text each cell went."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxfid.core.errors import JaxfidError
from jaxfid.data.files.cells import check_text

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class Field(NamedTuple):
    """The text [start, end) that the column `name` filled in.

    A list has an `inner` field for each item, and an item has one for each name in its template.
    """

    name: str
    start: int
    end: int
    inner: Sequence["Field"] = ()

    def overlap(self, start: int, end: int) -> int:
        return max(min(self.end, end) - max(self.start, start), 0)

    def moved(self, by: int) -> "Field":
        inner = [one.moved(by) for one in self.inner]
        return Field(self.name, self.start + by, self.end + by, inner)


#: A conversation's fields, by their turn.
Fields = Mapping[int, Sequence[Field]]


class Filled(NamedTuple):
    text: str
    fields: Sequence[Field] = ()


def names_in(template: str, key: str) -> list[str]:
    """The columns that a template names. `key` is its setting."""
    check_text(template, key)
    names = [match[1] for match in _FIELD.finditer(template) if match[1]]
    if literal := next((name for name in names if re.search(r"[\"']\s*:", name)), None):
        raise JaxfidError(
            f"{key} holds {{{literal}}}, which names no column. Write a brace that is meant as "
            "text twice: {{ and }}."
        )
    return names


def fill(template: str, values: Mapping[str, Filled]) -> Filled:
    """In one pass, so that braces inside a cell stay text."""
    text, fields, done = "", [], 0
    for match in _FIELD.finditer(template):
        text += template[done : match.start()]
        if name := match[1]:
            fields.append(_field(name, values[name], len(text)))
        text += values[name].text if name else match[0][0]
        done = match.end()
    return Filled(text + template[done:], fields)


def joined(name: str, items: Sequence[Filled], separator: str) -> Filled:
    fields, start = [], 0
    for item in items:
        fields.append(_field(name, item, start))
        start += len(item.text) + len(separator)
    return Filled(separator.join(item.text for item in items), fields)


def _field(name: str, value: Filled, start: int) -> Field:
    return Field(name, start, start + len(value.text), [one.moved(start) for one in value.fields])
