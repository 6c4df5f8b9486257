"""Templates filled with a row's cells and lists, and where in the text each of those went."""

import re
from collections.abc import Mapping, Sequence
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
        inner = [part.moved(by) for part in self.inner]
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
    return Field(name, 0, len(value.text), value.fields).moved(start)


# Columns that hold lists, written out item by item

_KEY = "task.item_template"
#: Text stays as it is, and an object has a line for each of its fields.
_PLAIN = "{item}"


class ListColumn:
    """Writes the lists of one column. `{item}` is a whole item, and `{number}` counts from 1."""

    def __init__(self, table: Table, name: str, template: str, separator: str) -> None:
        self._name, self._template, self._separator = name, template, separator
        self._table, column = table, table.column(name)
        self._wanted = Wanted(names_in(template, _KEY))
        if not self._wanted.columns:
            raise JaxfidError(f"{_KEY} must name a field in braces, such as '{{title}}: {{text}}'.")
        self._items = [self._read(table.cell(row, column), row) for row in range(len(table.rows))]
        known = {key: None for items in self._items for item in items for key in item}
        for field in self._wanted.columns:
            if known and normalised(field) not in known:
                raise JaxfidError(f"{_KEY}, for {name}: {unknown('field', field, known)}")

    def filled(self, row: int) -> Filled:
        items = [fill(self._template, self._cells(item, row)) for item in self._items[row]]
        return joined(self._name, items, self._separator)

    def has_gap(self, row: int) -> bool:
        """Whether an item lacks something that the template names."""
        cells = (cell for item in self._items[row] for cell in self._cells(item, row).values())
        return any(not cell.text.strip() for cell in cells)

    def _read(self, cell: str, row: int) -> list[dict[str, Any]]:
        if (items := list_in(cell) if cell.strip() else []) is None:
            raise JaxfidError(
                f"{self._place(row)} is not a list in JSON: {fault_in(cell)}. Mend it."
            )
        return [self._fields(item, number, row) for number, item in enumerate(items, 1)]

    def _fields(self, item: Any, number: int, row: int) -> dict[str, Any]:
        if not isinstance(item, dict):
            parts = (
                dotted_fields(item, self._wanted) if isinstance(item, list) else [("text", item)]
            )
            return {"item": item, "number": number, **dict(parts)}
        texts = {key: checked_text(value, self._place(row)) for key, value in item.items()}
        # Parquet gives every item the fields of all, so a blank one is not written.
        whole = "\n".join(f"{key}: {text}" for key, text in texts.items() if text)
        parts = ((normalised(key), value) for key, value in dotted_fields(item, self._wanted))
        return {"item": whole, "number": number, **dict(parts)}

    def _cells(self, item: Mapping[str, Any], row: int) -> dict[str, Filled]:
        return {
            field: Filled(checked_text(item.get(normalised(field)), self._place(row)))
            for field in self._wanted.columns
        }

    def _place(self, row: int) -> str:
        return self._table.place(row, self._name)


def list_columns(
    task: TaskSettings, table: Table, names: Sequence[str], by_item: bool
) -> tuple[dict[str, ListColumn], list[Note]]:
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
    columns = {
        name: ListColumn(table, name, template, task.item_separator)
        for name, template in templates.items()
    }
    return columns, [
        _advice(name, sample) for name, sample in samples.items() if name not in columns
    ]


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
