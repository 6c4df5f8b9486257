"""Spreadsheets: which sheet holds the rows, and its lines."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from jaxfid.config import limits
from jaxfid.core.errors import JaxfidError, first_line, listed, unknown
from jaxfid.data.files.cells import as_text, check_size
from jaxfid.data.files.grids import TOP, header_line

_FILLED_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]{1,3})(\d{1,9})"[^<>/]*>(?!</)')


def sheet_of(path: Path, name: str | None, wanted: Sequence[str]) -> Iterator[list[Any]]:
    """The lines of the named sheet, or else of the only one that has the wanted columns."""
    if not path.stat().st_size:
        return iter(())
    try:
        _check_extent(path)
        with CalamineWorkbook.from_path(path) as book:
            if name is not None and name not in book.sheet_names:
                raise unknown("sheet", name, book.sheet_names)
            titles = [name] if name else book.sheet_names
            sheets = {
                title: book.get_sheet_by_name(title, load_merged_cells=False) for title in titles
            }
    # zipfile raises RuntimeError for a password, and for a compression that it lacks.
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise JaxfidError(
            f"Cannot read {path} as a workbook: {first_line(error)}. Check its ending, or save "
            "it again without a password."
        ) from None
    found = {}
    for title, sheet in sheets.items():
        if top := [[as_text(cell) for cell in line] for line in islice(_lines(sheet), TOP)]:
            found[title] = header_line(top, wanted)[1]
    best = [title for title in found if found[title] == max(found.values())]
    if len(best) > 1 and found[best[0]]:
        raise JaxfidError(f"The sheets {listed(best)} of {path} all fit. Choose with task.sheet.")
    return _lines(sheets[best[0]]) if best else iter(())


def _lines(sheet: CalamineSheet) -> Iterator[list[Any]]:
    """Those that are not blank. calamine cannot iterate over an empty sheet."""
    lines = sheet.iter_rows() if sheet.height else ()
    return (line for line in lines if any(as_text(cell).strip() for cell in line))


def _check_extent(path: Path) -> None:
    """calamine allocates the rectangle around a sheet's cells, and aborts if it cannot."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        check_size(path, sum(entry.file_size for entry in archive.infolist()))
        for entry in archive.namelist():
            if not entry.startswith("xl/worksheets/"):
                continue
            height, columns = 0, set()
            for cell in _FILLED_CELL.finditer(archive.read(entry)):
                columns.add(cell[1])
                height = max(height, int(cell[2]))
            last = max(columns, key=lambda letters: (len(letters), letters), default=b"")
            width = sum((letter - 64) * 26**place for place, letter in enumerate(last[::-1]))
            if height * width > limits.WORKBOOK_CELLS:
                raise JaxfidError(
                    f"A sheet of {path} reaches column {last.decode()} and row {height}; the "
                    f"limit is {limits.WORKBOOK_CELLS:,} cells. Delete stray cells far from the "
                    "table."
                )
