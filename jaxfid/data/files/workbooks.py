"""Spreadsheets: which sheet holds the rows, and its cells as text."""

import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from jaxfid.config import limits
from jaxfid.data.files.cells import as_text, check_size, header_line
from jaxfid.errors import JaxfidError, first_line, listed, unknown

_FILLED_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]{1,3})(\d{1,9})"[^<>/]*>(?!</)')


def sheet_of(path: Path, name: str | None, wanted: Sequence[str]) -> list[list[str]]:
    """The lines of the named sheet, or else of the only one that has the wanted columns."""
    if not path.stat().st_size:
        return []
    try:
        _check_extent(path)
        with CalamineWorkbook.from_path(path) as book:
            if name is not None and name not in book.sheet_names:
                raise unknown("sheet", name, book.sheet_names)
            grids = {}
            for title in [name] if name else book.sheet_names:
                cells = book.get_sheet_by_name(title).to_python()
                lines = ([as_text(cell) for cell in line] for line in cells)
                if grid := [line for line in lines if any(cell.strip() for cell in line)]:
                    grids[title] = grid
    # zipfile raises RuntimeError for a password, and for a compression that it lacks.
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise JaxfidError(
            f"Cannot read {path} as a workbook: {first_line(error)}. Check its ending, or save "
            "it again without a password."
        ) from None
    found = {title: header_line(grid, wanted)[1] for title, grid in grids.items()}
    best = [title for title in grids if found[title] == max(found.values())]
    if len(best) > 1 and found[best[0]]:
        raise JaxfidError(f"The sheets {listed(best)} of {path} all fit. Choose with task.sheet.")
    return grids[best[0]] if best else []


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
