"""Cells as text, whatever type their file gave them."""

import datetime
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxfid.config import limits
from jaxfid.errors import JaxfidError, listed, unknown


class Numeral(str):
    """A JSON number, as it was written."""


def normalised(name: str) -> str:
    """Headers and answers match whatever their case and spacing."""
    return " ".join(name.replace("_", " ").replace("\ufeff", "").split()).casefold()


@dataclass(frozen=True)
class Table:
    """Data rows, with lists and objects also flattened to columns such as `options.0`."""

    source: str
    columns: list[str]
    rows: list[dict[str, str]]
    notes: tuple[str, ...] = ()

    def cell(self, row: int, column: str) -> str:
        """Cells are checked as they are used, so a column of images does no harm."""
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


def check_size(path: Path, size: int) -> None:
    if size > limits.FILE_BYTES:
        raise JaxfidError(
            f"{path} holds {size / 2**30:.1f} GiB of data; the limit is "
            f"{limits.FILE_BYTES >> 30} GiB. Split it, or keep only the columns in use."
        )


def check_text(text: str, place: str) -> None:
    if len(text) > limits.CELL_CHARACTERS:
        raise JaxfidError(
            f"{place} has {len(text):,} characters; the limit is {limits.CELL_CHARACTERS:,}. "
            "Shorten it."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise JaxfidError(
            f"{place} holds {text[error.start]!a}, which is a stray byte or half of a Unicode "
            "surrogate pair. Remove it."
        ) from None


def table_of(source: str, records: Iterable[Any]) -> Table:
    rows: list[dict[str, str]] = []
    columns: dict[str, None] = {}
    for index, record in enumerate(records):
        place = f"Row {index} of {source}"
        if isinstance(record, str):
            record = {"text": record}
        if not isinstance(record, Mapping):
            raise JaxfidError(f"{place} is not an object with named fields, nor text.")
        row: dict[str, str] = {}
        for name, value in record.items():
            _flatten(str(name), value, row, place, depth=1)
        columns |= dict.fromkeys(row)
        rows.append(row)
    if not rows:
        raise JaxfidError(f"{source} has no data rows.")
    return Table(source, list(columns), rows)


def _flatten(name: str, value: Any, row: dict[str, str], place: str, depth: int) -> None:
    if depth > limits.NESTING:
        raise JaxfidError(f"{place} is nested more than {limits.NESTING} deep. Flatten it.")
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            _flatten(f"{name}.{key}", item, row, place, depth + 1)
        row[name] = _as_json(value)
    else:
        row[name] = as_text(value)


def _as_json(value: Any) -> str:
    if isinstance(value, Mapping):
        fields = (f"{_as_json(str(key))}: {_as_json(item)}" for key, item in value.items())
        return "{" + ", ".join(fields) + "}"
    if isinstance(value, list | tuple | np.ndarray):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    if isinstance(value, Numeral):
        return str(value)
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return json.dumps(value, ensure_ascii=False, default=as_text)


def as_text(value: Any) -> str:
    """A value as a spreadsheet would show it, with line ends as \\n."""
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


def header_line(grid: Sequence[Sequence[str]], wanted: Sequence[str]) -> tuple[int, int]:
    """The line that names the most `wanted` columns, and how many it names.

    Lines above it are a title. If none is named, it is the first of the widest lines.
    """
    names = {normalised(name) for name in wanted}
    top = grid[:50]
    found = [len(names & {normalised(cell) for cell in line}) for line in top]
    filled = [sum(bool(cell.strip()) for cell in line) for line in top]
    # In a wide table, a line with one filled cell is a title even if it reads like a column.
    wide = 2 * sum(count > 1 for count in filled) > len(top)

    def merit(line: int) -> tuple[int, int, int]:
        width = int(wide and filled[line] > 1) if found[line] else filled[line]
        return found[line], width, -line

    best = max(range(len(top)), key=merit)
    return best, found[best]


def table_of_grid(source: str, grid: Sequence[Sequence[str]], wanted: Sequence[str]) -> Table:
    """A sheet or a delimited file, less its blank lines, as a table."""
    if not grid:
        raise JaxfidError(f"{source} is empty.")
    start, found = header_line(grid, wanted)
    header = [cell.strip() for cell in grid[start]]
    for name in wanted:
        same = [cell for cell in header if normalised(cell) == normalised(name)]
        if len(same) > len(set(same)):
            raise JaxfidError(f"{source} has two columns named {same[0]!r}. Rename one.")
    if not found and wanted:
        Table(source, [name for name in header if name], []).column(wanted[0])
    records: list[dict[str, str]] = []
    for line in grid[start + 1 :]:
        if [cell.strip() for cell in line] == header and len(header) > 1:
            raise JaxfidError(
                f"{source} repeats its header after data row {len(records) - 1}. Remove that line."
            )
        if any(cell.strip() for cell in line[len(header) :]):
            raise JaxfidError(
                f"Data row {len(records)} of {source} has {len(line)} cells under "
                f"{len(header)} headers: {line[0][:40]!r}. Quote cells that hold the delimiter, "
                "or set task.delimiter."
            )
        records.append({name: cell for name, cell in zip(header, line, strict=False) if name})
    table = table_of(source, records)
    if not start:
        return table
    title = " ".join(grid[0]).strip()[:40]
    note = f"{source}: left out {start} line(s) above the header, from {title!r}."
    return replace(table, notes=(note,))
