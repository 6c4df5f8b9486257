"""CSV and TSV files: their delimiter, and their lines as a table."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

from jaxfid.config import limits
from jaxfid.core.errors import JaxfidError
from jaxfid.data.files.grids import TOP, header_line, table_of_grid
from jaxfid.data.files.quoting import NO_DELIMITER, QuotingDoubts, Record
from jaxfid.data.files.table import Table, Wanted
from jaxfid.data.files.text import TextFile

_DELIMITERS = (",", "\t", ";", "|")
_DECLARED = re.compile(r'"?sep=(.)"?[ \t]*(\r\n|\r|\n)', re.IGNORECASE)


class _BadQuoting(JaxfidError):
    pass


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: list[str]
    is_tsv: bool

    @property
    def spaced(self) -> bool:
        """A space after every delimiter of the header marks a hand-typed file."""
        return len(self.header) > 1 and all(cell.startswith(" ") for cell in self.header[1:])


def delimited_table(
    file: TextFile, delimiter: str | None, quoting: str | None, wanted: Wanted
) -> Table:
    """`quoting` is `standard`, `none`, or None to refuse a file that could be either."""
    with _cells_of_any_size():
        layout = _layout_of(file, delimiter, quoting != "none", wanted.columns)
        if quoting == "none":
            return _table(file, _records(file, layout, quoted=False), wanted)
        try:
            notes = _vetted(file, layout, wanted.limit, doubts_count=quoting is None)
        except _BadQuoting:
            # Plain TSV has no quoting, so a cell may start with a quotation mark.
            if not (layout.is_tsv and _is_even_unquoted(file, layout, wanted)):
                raise
            return _table(file, _records(file, layout, quoted=False), wanted)
        table = _table(file, _records(file, layout, quoted=True), wanted)
        return replace(table, notes=(*table.notes, *notes))


@contextmanager
def _cells_of_any_size() -> Iterator[None]:
    """Only a cell in use is held to a size. csv's own limit is shared by the whole process."""
    before = csv.field_size_limit(limits.FILE_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _table(file: TextFile, records: Iterable[Record], wanted: Wanted) -> Table:
    return table_of_grid(str(file.path), (record.cells for record in records), wanted)


def _vetted(file: TextFile, layout: _Layout, limit: int | None, doubts_count: bool) -> list[str]:
    """Raises unless quotation marks can be read as quoting. Returns any notes."""
    doubts = QuotingDoubts(str(file.path), layout.delimiter, layout.header, layout.spaced)
    for count, record in enumerate(_records(file, layout, quoted=True), 1):
        doubts.consider(record)
        # Whether a TSV file quotes at all shows only in the whole of it.
        if limit and count >= TOP + limit and not (layout.is_tsv and doubts.first_quoted):
            break
    return doubts.conclusion() if doubts_count else []


def _is_even_unquoted(file: TextFile, layout: _Layout, wanted: Wanted) -> bool:
    lines = (record.cells for record in _records(file, layout, quoted=False))
    top = list(islice(lines, TOP))
    start, _ = header_line(top, wanted.columns)
    return len({*map(len, top[start:]), *map(len, lines)}) == 1


def _layout_of(
    file: TextFile, delimiter: str | None, quoted: bool, wanted: Sequence[str]
) -> _Layout:
    """The delimiter is the one that reveals the wanted columns."""
    if declared := _DECLARED.match(next(file.lines())):
        delimiter = delimiter or declared[1]
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n\0'):
        raise JaxfidError(f"task.delimiter is {delimiter!r}; give one character, or `tab`.")
    tabs = file.path.suffix.lower() != ".csv"
    choices = sorted(_DELIMITERS, key=lambda choice: not (tabs and choice == "\t"))
    headers = {choice: _header(file, choice, quoted, wanted) for choice in delimiter or choices}
    best = max(headers, key=lambda choice: (headers[choice][0], len(headers[choice][1])))
    header = headers[best][1]
    # Under a header of one column, a comma is part of the text.
    return _Layout(delimiter or (best if len(header) > 1 else NO_DELIMITER), header, best == "\t")


def _header(
    file: TextFile, delimiter: str, quoted: bool, wanted: Sequence[str]
) -> tuple[int, list[str]]:
    """How many wanted columns the header names under this delimiter, and its cells."""
    lines = csv.reader(
        # Under a wrong delimiter, a quotation mark could take in the whole file.
        islice(_lines(file), 100 * TOP),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    top = list(islice(filter(any, lines), TOP))
    if not top:
        return 0, []
    start, found = header_line(top, wanted)
    return found, top[start if found else 0]


def _lines(file: TextFile) -> Iterator[str]:
    lines = file.lines()
    first = next(lines)
    yield "\n" if _DECLARED.match(first) else first
    yield from lines


def _records(file: TextFile, layout: _Layout, quoted: bool) -> Iterator[Record]:
    """Those that are not blank."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for line in _lines(file):
            taken.append(line)
            yield line

    reader = csv.reader(
        lines(),
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.spaced,
        strict=True,
    )
    done = 0
    try:
        for cells in reader:
            if any(cell.strip(" \t\xa0\x1a") for cell in cells):
                yield Record(done + 1, taken.copy(), cells)
            done = reader.line_num
            taken.clear()
    except csv.Error:
        raise _BadQuoting(
            f"Line {done + 1} of {file.path}: a quoted cell does not end properly. Write a "
            'quotation mark inside one as "", or set task.quoting=none if the file quotes nothing.'
        ) from None
