"""A table: the rows and columns that a task uses, as text. Nothing else is converted."""

import ast
import datetime
import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd

from jaxfid.core import Note
from jaxfid.core.errors import JaxfidError, listed, unknown

# Well above real use, so that a wrong file fails at once.
MAX_CELL_CHARACTERS = 1_000_000
MAX_NESTING = 32
#: The header is among this many lines.
TOP = 50
_LONGEST_NAME = 1000
EVERY_COLUMN = re.compile("")


class Unusable(Exception):
    """Why one row cannot be scored. It is named, and the other rows go on."""


@lru_cache(maxsize=4096)
def normalised(name: str) -> str:
    """Headers and answers match whatever their case and spacing."""
    return " ".join(name.replace("_", " ").replace("\ufeff", "").split()).casefold()


@dataclass(frozen=True)
class Wanted:
    """The columns in use, such as `text` or `options.0`, and how many rows.

    Logs also need whichever columns the source has that match `beside`.
    """

    columns: Sequence[str]
    limit: int | None = None
    beside: re.Pattern[str] | None = None

    @cached_property
    def names(self) -> set[str]:
        return {normalised(name) for name in self.columns}

    @cached_property
    def _parents(self) -> set[str]:
        return {name[:at] for name in self.names for at, mark in enumerate(name) if mark == "."}

    def reaches_into(self, column: str) -> bool:
        return normalised(column) in self._parents

    def takes(self, column: str) -> bool:
        return normalised(column) in self.names or bool(self.beside and self.beside.search(column))

    def among(self, columns: Iterable[Any]) -> list[Any]:
        """The columns of a source that must be read."""
        return [name for name in columns if self.takes(str(name)) or self.reaches_into(str(name))]


@dataclass(frozen=True)
class Table:
    """`rows` hold the cells in use. `classes` has the names behind a column of class numbers.

    `faults` say why a row could not be read, and so has no cells.
    """

    source: str
    columns: list[str]
    rows: list[dict[str, str]]
    wanted: Wanted
    notes: tuple[Note, ...] = ()
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    faults: Mapping[int, str] = field(default_factory=dict)

    def cell(self, row: int, column: str) -> str:
        return check_text(str(self.rows[row].get(column, "")), self.place(row, column))

    def place(self, row: int, column: str) -> str:
        """How a message about a cell begins."""
        return f"Row {row} of {self.source}, column {column!r},"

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


# From records


def from_records(
    source: str, records: Iterable[Any], wanted: Wanted, header: Sequence[str] = ()
) -> Table:
    """`header` names the columns, where the records hold only some of them.

    A reader gives an `Unusable` in the place of a record that it could not parse.
    """
    rows: list[dict[str, str]] = []
    columns, faults = dict.fromkeys(header), {}
    unseen = set(wanted.names)
    for index, record in enumerate(records):
        try:
            row = _row(record, wanted, columns)
        except (Unusable, JaxfidError) as fault:
            row, faults[index] = {}, str(fault)
        unseen -= set(map(normalised, row))
        if len(rows) != wanted.limit:
            rows.append(row)
        # A field that most rows leave out may first appear past the limit.
        if len(rows) == wanted.limit and not unseen:
            break
    if not rows:
        raise JaxfidError(f"{source} has no data rows.")
    if (broken := sum(row < len(rows) for row in faults)) == len(rows):
        raise no_usable_row(source, faults)
    if 2 * broken > len(rows):  # Then the rest are scraps of rows, as likely as not.
        reason = faults[first := min(faults)].rstrip(".")
        raise JaxfidError(f"Most rows of {source} cannot be read. Row {first}: {reason}.")
    return Table(source, list(columns), rows, wanted, faults=faults)


def no_usable_row(source: str, reasons: Mapping[int, str]) -> JaxfidError:
    return JaxfidError(f"No row of {source} is usable. Row 0: {reasons[0].rstrip('.')}.")


def _row(record: Any, wanted: Wanted, columns: dict[str, None]) -> dict[str, str]:
    """The cells in use. Every field's name is added to `columns`."""
    if isinstance(record, Unusable):
        raise record
    if isinstance(record, str):
        record = {"text": record}
    elif isinstance(record, list) and wanted.beside:
        record = {"messages": record}
    if not isinstance(record, Mapping):
        raise Unusable("it is not an object with named fields, nor text")
    row = {}
    for name, value in dotted_fields(record, wanted):
        columns[name] = None
        if not wanted.takes(name):
            continue
        if name in row:
            raise Unusable(f"it has two fields that {name!r} could mean. Rename one")
        is_nested = _is_nested(value)
        row[name] = Nested(_as_json(value, f"The field {name!r}")) if is_nested else as_text(value)
    return row


def dotted_fields(value: Any, wanted: Wanted, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each field by its dotted name. Lists and objects are entered only where a name leads in."""
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        name = f"{prefix}{key}"
        yield name, item
        if wanted.reaches_into(name) and _is_nested(item):
            yield from dotted_fields(item, wanted, f"{name}.")


# From the lines of a sheet or of a delimited file


def from_grid(source: str, grid: Iterable[Sequence[Any]], wanted: Wanted) -> Table:
    """`grid` has no blank lines. Only `TOP` lines are read beyond the rows in use."""
    lines = iter(grid)
    top = [[as_text(cell) for cell in line] for line in islice(lines, TOP)]
    if not top:
        raise JaxfidError(f"{source} is empty.")
    start, named = header_line(top, wanted.columns)
    header = [cell.strip() for cell in top[start]]
    names = [name for name in header if name]
    for name in wanted.columns:
        same = [cell for cell in header if normalised(cell) == normalised(name)]
        if len(same) > len(set(same)):
            raise JaxfidError(f"{source} has two columns named {same[0]!r}. Rename one.")
    if not named and wanted.columns:
        Table(source, names, [], wanted).column(wanted.columns[0])
    rows = islice(chain(top[start + 1 :], lines), wanted.limit)
    table = from_records(source, _under_header(source, rows, header, wanted), wanted, names)
    if not start:
        return table
    title = " ".join(top[0]).strip()[:40]
    text = f"{source}: left out {start} line(s) above the header, from {title!r}."
    return replace(table, notes=(Note("lines_above_header", text),))


def header_line(grid: Sequence[Sequence[str]], wanted: Sequence[str]) -> tuple[int, int]:
    """The line that names the most `wanted` columns, and how many it names.

    Lines above it are a title. If none is named, it is the first of the widest lines.
    """
    names = {normalised(name[:_LONGEST_NAME]) for name in wanted}
    top = grid[:TOP]
    named = [len(names & {normalised(cell[:_LONGEST_NAME]) for cell in line}) for line in top]
    filled = [sum(bool(cell.strip()) for cell in line) for line in top]
    # In a wide table, a line with one filled cell is a title even if it reads like a column.
    wide = 2 * sum(count > 1 for count in filled) > len(top)

    def merit(line: int) -> tuple[int, int, int]:
        width = int(wide and filled[line] > 1) if named[line] else filled[line]
        return named[line], width, -line

    best = max(range(len(top)), key=merit)
    return best, named[best]


def _under_header(
    source: str, lines: Iterable[Sequence[Any]], header: list[str], wanted: Wanted
) -> Iterator[dict[str, Any]]:
    places = {name: header.index(name) for name in wanted.among(header)}
    for row, line in enumerate(lines):
        starts_alike = len(header) > 1 and str(line[0]).strip() == header[0]
        if starts_alike and [str(cell).strip() for cell in line] == header:
            raise JaxfidError(
                f"{source} repeats its header after data row {row - 1}. Remove that line."
            )
        if len(line) > len(header) and any(str(cell).strip() for cell in line[len(header) :]):
            raise JaxfidError(
                f"Data row {row} of {source} has {len(line)} cells under {len(header)} headers: "
                f"{str(line[0])[:40]!r}. Quote cells that hold the delimiter, or set "
                "task.delimiter."
            )
        yield {name: line[place] for name, place in places.items() if place < len(line)}


# Values as text


class Numeral(str):
    """A JSON number, as it was written: 1.50 is not 1.5 in a prompt."""


class Nested(str):
    """A list or an object of the source, written as JSON. It was no text there."""


def as_text(value: Any) -> str:
    """A value as a spreadsheet would show it, with line ends as \\n."""
    if type(value) is str and "\r" not in value:
        return value
    if isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    if isinstance(value, np.generic):
        # Through its shortest spelling, a float32 0.1 stays 0.1.
        value = float(str(value)) if isinstance(value, np.floating) else value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and (math.isnan(value) or (value % 1 == 0 and abs(value) < 1e16)):
        return "" if math.isnan(value) else str(int(value))
    if isinstance(value, datetime.datetime) and value.timetz() == datetime.time():
        return value.date().isoformat()
    return str(value)


def checked_text(value: Any, place: str) -> str:
    """A part of a list or an object, as a cell would show it."""
    is_nested = isinstance(value, list | dict)
    return check_text(_as_json(value, place) if is_nested else as_text(value), place)


def plain_json(value: Any) -> str:
    """With each number as Python writes it, so that equal values give equal texts."""
    try:
        return json.dumps(json.loads(checked_text([value], "A tool"))[0], ensure_ascii=False)
    except ValueError as error:
        raise Unusable(f"a tool's definition is not JSON ({error})") from None


def check_text(text: str, place: str) -> str:
    """The text itself, if a prompt can hold it."""
    if len(text) > MAX_CELL_CHARACTERS:
        raise JaxfidError(
            f"{place} has {len(text):,} characters; the limit is {MAX_CELL_CHARACTERS:,}. "
            "Shorten it."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise JaxfidError(
            f"{place} holds {text[error.start]!a}, which is a stray byte or half of a Unicode "
            "surrogate pair. Remove it."
        ) from None
    return text


def _is_nested(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return not isinstance(value, str) and isinstance(value, Mapping | list | tuple)


def _as_json(value: Any, place: str, depth: int = 1) -> str:
    if depth > MAX_NESTING:
        raise JaxfidError(f"{place} is nested more than {MAX_NESTING} deep. Flatten it.")
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, Mapping):
        fields = (
            f"{_as_json(str(key), place)}: {_as_json(item, place, depth + 1)}"
            for key, item in value.items()
        )
        return "{" + ", ".join(fields) + "}"
    if isinstance(value, list | tuple | np.ndarray):
        return "[" + ", ".join(_as_json(item, place, depth + 1) for item in value) + "]"
    if isinstance(value, Numeral):
        return str(value)
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return json.dumps(value, ensure_ascii=False, default=as_text)


# The lists and objects in a cell


def structure_in(cell: str) -> list[Any] | dict[str, Any] | None:
    """From JSON, or from Python's spelling, which pandas writes to a CSV file."""
    text = cell.strip()
    if not text.startswith(("[", "{")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=Numeral, parse_int=Numeral, strict=False)  # type: ignore[no-any-return]
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
    # NumPy writes no commas, and Python would read ['a' 'b'] as one item.
    return value if isinstance(value, list | dict) and repr(value) == text else None


def list_in(cell: str) -> list[Any] | None:
    """A blank cell is an empty list."""
    return value if isinstance(value := structure_in(cell.strip() or "[]"), list) else None


def fault_in(cell: str) -> str:
    """What to tell of a cell that does not hold the structure that it should."""
    try:
        json.loads(cell, parse_int=Numeral, strict=False)
    except json.JSONDecodeError as error:
        if cell.lstrip().startswith(("[", "{")):
            near = cell[error.pos : error.pos + 20]
            return f"its JSON breaks at character {error.pos:,}, {near!r} ({error.msg})"
    except RecursionError:
        return "it is nested too deeply"
    return f"it starts with {cell[:40]!r}"
