"""Lines of cells, from a sheet or a delimited file: their header, and the rows under it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from jaxfid.core.errors import JaxfidError
from jaxfid.data.files.cells import as_text, normalised
from jaxfid.data.files.table import Table, Wanted, table_of

#: The header is among this many lines.
TOP = 50
_LONGEST_NAME = 1000


def header_line(grid: Sequence[Sequence[str]], wanted: Sequence[str]) -> tuple[int, int]:
    """The line that names the most `wanted` columns, and how many it names.

    Lines above it are a title. If none is named, it is the first of the widest lines.
    """
    names = {normalised(name[:_LONGEST_NAME]) for name in wanted}
    top = grid[:TOP]
    found = [len(names & {normalised(cell[:_LONGEST_NAME]) for cell in line}) for line in top]
    filled = [sum(bool(cell.strip()) for cell in line) for line in top]
    # In a wide table, a line with one filled cell is a title even if it reads like a column.
    wide = 2 * sum(count > 1 for count in filled) > len(top)

    def merit(line: int) -> tuple[int, int, int]:
        width = int(wide and filled[line] > 1) if found[line] else filled[line]
        return found[line], width, -line

    best = max(range(len(top)), key=merit)
    return best, found[best]


def table_of_grid(source: str, grid: Iterable[Sequence[Any]], wanted: Wanted) -> Table:
    """`grid` has no blank lines. Only `TOP` lines are read beyond the rows in use."""
    lines = iter(grid)
    top = [[as_text(cell) for cell in line] for line in islice(lines, TOP)]
    if not top:
        raise JaxfidError(f"{source} is empty.")
    start, found = header_line(top, wanted.columns)
    header = [cell.strip() for cell in top[start]]
    names = [name for name in header if name]
    for name in wanted.columns:
        same = [cell for cell in header if normalised(cell) == normalised(name)]
        if len(same) > len(set(same)):
            raise JaxfidError(f"{source} has two columns named {same[0]!r}. Rename one.")
    if not found and wanted.columns:
        Table(source, names, [], wanted).column(wanted.columns[0])
    rows = islice(chain(top[start + 1 :], lines), wanted.limit)
    table = table_of(source, _records(source, rows, header, wanted), wanted, names)
    if not start:
        return table
    title = " ".join(top[0]).strip()[:40]
    note = f"{source}: left out {start} line(s) above the header, from {title!r}."
    return replace(table, notes=(note,))


def _records(
    source: str, lines: Iterable[Sequence[Any]], header: list[str], wanted: Wanted
) -> Iterator[dict[str, Any]]:
    places = {name: header.index(name) for name in wanted.among(header)}
    for row, line in enumerate(lines):
        if _repeats(header, line):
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


def _repeats(header: list[str], line: Sequence[Any]) -> bool:
    if len(header) < 2 or str(line[0]).strip() != header[0]:
        return False
    return [str(cell).strip() for cell in line] == header
