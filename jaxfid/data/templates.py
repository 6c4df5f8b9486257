"""Templates filled with a row's cells and lists, and where in the text each of those went."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxfid.config.settings import TaskSettings
from jaxfid.core import Note
from jaxfid.core.errors import JaxfidError, listed, unknown
from jaxfid.data.messages import is_conversation
from jaxfid.data.tables import (
    Table,
    Wanted,
    check_text,
    checked_text,
    dotted_fields,
    fault_in,
    list_in,
    normalised,
)

_FIELD = re.compile(r"(\{\{|\}\}|\{[^{}]+\})")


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
        inner = [part.moved(by) for part in self.inner]
        return Field(self.name, self.start + by, self.end + by, inner)


#: A conversation's fields, by their turn.
Fields = Mapping[int, Sequence[Field]]


class Filled(NamedTuple):
    text: str
    fields: Sequence[Field] = ()

    @property
    def has_gap(self) -> bool:
        """Whether a cell is blank, or an item lacks something that its template names."""
        parts = [part for field in self.fields for item in field.inner for part in item.inner]
        return not all(self.text[part.start : part.end].strip() for part in [*self.fields, *parts])


def names_in(template: str, key: str) -> list[str]:
    """The columns that a template names. `key` is its setting."""
    check_text(template, key)
    names = [field[1:-1] for field in _FIELD.findall(template) if field[1:-1]]
    if literal := next((name for name in names if re.search(r"[\"']\s*:", name)), None):
        raise JaxfidError(
            f"{key} holds {{{literal}}}, which names no column. Write a brace that is meant as "
            "text twice: {{ and }}."
        )
    return names


def fill(template: str, values: Mapping[str, Filled]) -> Filled:
    """In one pass, so that braces inside a cell stay text."""
    pieces: list[tuple[str | None, Filled]] = []
    for at, piece in enumerate(_FIELD.split(template)):
        if at % 2 and (name := piece[1:-1]):
            pieces.append((name, values[name]))
        else:
            pieces.append((None, Filled(piece[0] if at % 2 else piece)))
    return _concatenated(pieces)


def _concatenated(pieces: Iterable[tuple[str | None, Filled]]) -> Filled:
    """Each piece that has a name becomes a field."""
    text, fields = "", []
    for name, piece in pieces:
        if name:
            fields.append(Field(name, 0, len(piece.text), piece.fields).moved(len(text)))
        text += piece.text
    return Filled(text, fields)


# Columns that hold lists, written out item by item

_KEY = "task.item_template"
#: Text stays as it is, and an object has a line for each of its fields.
_PLAIN = "{item}"


def list_columns(
    task: TaskSettings, table: Table, names: Sequence[str], by_item: bool
) -> tuple[dict[str, Callable[[int], Filled]], list[Note]]:
    """The template's columns that are written item by item, and notes on those left as JSON."""
    samples = {name: sample for name in names if (sample := _sample(table, name)) is not None}
    templates = dict.fromkeys(samples, _PLAIN) if by_item else {}
    if isinstance(task.item_template, Mapping):
        for column, template in task.item_template.items():
            same = [name for name in names if normalised(name) == normalised(str(column))]
            if not same:
                raise JaxfidError(f"{_KEY}: {unknown('column of task.template', column, names)}")
            templates |= dict.fromkeys(same, str(template))
    elif task.item_template:
        templates = dict.fromkeys(samples, task.item_template)
    if not templates and (by_item or task.item_template):
        raise JaxfidError(
            f"{_KEY if task.item_template else 'ablation.unit=item'} needs a column of lists in "
            f"task.template, which names {listed(names) or 'none'}. In a CSV file, write a list as "
            'JSON: ["one", "two"]. For the messages of a conversation, use ablation.unit=turn.'
        )
    notes = [_advice(name, sample) for name, sample in samples.items() if name not in templates]
    separator = task.item_separator
    return {name: _writer(table, name, templates[name], separator) for name in templates}, notes


def _writer(table: Table, name: str, template: str, separator: str) -> Callable[[int], Filled]:
    """Writes a row's list. `{item}` is a whole item, and `{number}` counts from 1."""
    if not (names := names_in(template, _KEY)):
        raise JaxfidError(f"{_KEY} must name a field in braces, such as '{{title}}: {{text}}'.")
    lists, wanted, column = [], Wanted(names), table.column(name)
    for row in range(len(table.rows)):
        cell, place = table.cell(row, column), table.place(row, name)
        if (items := list_in(cell)) is None:
            raise JaxfidError(f"{place} is not a list in JSON: {fault_in(cell)}. Mend it.")
        numbered = enumerate(items, 1)
        lists.append([{"number": at} | _item_parts(item, wanted, place) for at, item in numbered])
    known = {key: None for items in lists for parts in items for key in parts}
    for key in names:
        if known and normalised(key) not in known:
            raise JaxfidError(f"{_KEY}, for {name}: {unknown('field', key, known)}")

    def written(row: int) -> Filled:
        pieces: list[tuple[str | None, Filled]] = []
        place = table.place(row, name)
        for parts in lists[row]:
            cells = {key: Filled(checked_text(parts.get(normalised(key)), place)) for key in names}
            pieces += (None, Filled(separator)), (name, fill(template, cells))
        return _concatenated(pieces[1:])

    return written


def _item_parts(item: Any, wanted: Wanted, place: str) -> dict[str, Any]:
    if not isinstance(item, dict | list):
        return {"item": item, "text": item}
    parts = {normalised(key): value for key, value in dotted_fields(item, wanted)}
    if isinstance(item, dict):
        texts = {key: checked_text(value, place) for key, value in item.items()}
        # Parquet gives every item the fields of all, so a blank one is not written.
        item = "\n".join(f"{key}: {text}" for key, text in texts.items() if text)
    return {"item": item} | parts


def _sample(table: Table, name: str) -> list[Any] | None:
    """One of a column's lists, if most of its cells hold one."""
    column = table.column(name)
    cells = [cell for row in table.rows if (cell := row.get(column, "").strip())]
    lists = [items for items in map(list_in, cells) if items is not None]
    return max(lists, key=len) if 2 * len(lists) > len(cells) else None


def _advice(name: str, sample: list[Any]) -> Note:
    if is_conversation(sample):
        return Note(
            "conversation_as_json",
            f"{{{name}}} holds a conversation, and goes out as JSON in one message. To send its "
            f"turns, set task.messages={name} in place of task.template.",
        )
    keys = list(sample[0])[:2] if sample and isinstance(sample[0], dict) else []
    example = ": ".join(f"{{{key}}}" for key in keys) or _PLAIN
    return Note(
        "list_as_json",
        f"{{{name}}} holds a list, and goes out as JSON. To write its items as text, set "
        f"'{_KEY}={example}'; ablation.unit=item then deletes one at a time.",
        "info",
    )
