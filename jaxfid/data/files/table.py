"""The part of a source that a task uses, as text. Nothing else is converted."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaxfid.core.errors import JaxfidError, listed, unknown
from jaxfid.data.files.cells import as_json, as_text, check_text, normalised


@dataclass(frozen=True)
class Wanted:
    """The columns in use, such as `text` or `options.0`, and how many rows."""

    columns: Sequence[str]
    limit: int | None = None

    @cached_property
    def names(self) -> set[str]:
        return {normalised(name) for name in self.columns}

    @cached_property
    def _parents(self) -> set[str]:
        return {name[:at] for name in self.names for at, mark in enumerate(name) if mark == "."}

    def reaches_into(self, column: str) -> bool:
        return normalised(column) in self._parents

    def among(self, columns: Iterable[Any]) -> list[Any]:
        """The columns of a source that must be read."""
        return [
            column
            for column in columns
            if normalised(str(column)) in self.names or self.reaches_into(str(column))
        ]


@dataclass(frozen=True)
class Table:
    """`rows` hold the cells in use. `classes` has the names behind a column of class numbers."""

    source: str
    columns: list[str]
    rows: list[dict[str, str]]
    wanted: Wanted
    notes: tuple[str, ...] = ()
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def cell(self, row: int, column: str) -> str:
        text = self.rows[row].get(column, "")
        check_text(text, f"Row {row} of {self.source}, column {column!r},")
        return text

    def column(self, name: str) -> str:
        """The column that `name` means."""
        if name in self.columns:
            return name
        matches = [column for column in self.columns if normalised(column) == normalised(name)]
        if len(matches) > 1:
            raise JaxfidError(
                f"{name!r} could mean any of the columns {listed(matches)} in {self.source}. "
                "Write it exactly, or rename one."
            )
        if not matches:
            raise JaxfidError(f"{self.source}: {unknown('column', name, self.columns)}")
        return matches[0]


def table_of(
    source: str, records: Iterable[Any], wanted: Wanted, header: Sequence[str] = ()
) -> Table:
    """`header` names the columns, where the records hold only some of them."""
    rows: list[dict[str, str]] = []
    columns = dict.fromkeys(header)
    unseen = set(wanted.names)
    for index, record in enumerate(records):
        place = f"Row {index} of {source}"
        if isinstance(record, str):
            record = {"text": record}
        if not isinstance(record, Mapping):
            raise JaxfidError(f"{place} is not an object with named fields, nor text.")
        used = []
        for name, value in dotted_fields(record, wanted):
            columns[name] = None
            if (plain := normalised(name)) in wanted.names:
                used.append((name, value))
                unseen.discard(plain)
        if len(rows) != wanted.limit:
            rows.append(_row(used, place))
        # A field that most rows leave out may first appear past the limit.
        if len(rows) == wanted.limit and not unseen:
            break
    if not rows:
        raise JaxfidError(f"{source} has no data rows.")
    return Table(source, list(columns), rows, wanted)


def dotted_fields(value: Any, wanted: Wanted, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each field by its dotted name. Lists and objects are entered only where a name leads in."""
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        name = f"{prefix}{key}"
        yield name, item
        if wanted.reaches_into(name) and _is_nested(item):
            yield from dotted_fields(item, wanted, f"{name}.")


def _is_nested(value: Any) -> bool:
    if isinstance(value, str):
        return False
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Mapping | list | tuple)


def _row(fields: Iterable[tuple[str, Any]], place: str) -> dict[str, str]:
    row = {}
    for name, value in fields:
        if name in row:
            raise JaxfidError(f"{place} has two fields that {name!r} could mean. Rename one.")
        row[name] = as_json(value, place) if _is_nested(value) else as_text(value)
    return row
