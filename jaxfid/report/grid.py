"""A table whose cells are already text, for the page, the terminal and LaTeX alike."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from jaxfid.core.digits import share, with_interval
from jaxfid.report.formats import MISSING


@dataclass(frozen=True)
class Cell:
    text: str
    #: Less important, such as an interval. It may have several lines.
    aside: str = ""
    #: An outcome, such as "qualifies" or "fails", whose colour the cell takes.
    tone: str = ""
    #: From 0 to 1, shown as a bar, or in a matrix as a shade.
    size: float | None = None
    #: A place on the page, or a file beside it.
    link: str = ""

    def __str__(self) -> str:
        return f"{self.text} {self.aside}".strip()


@dataclass(frozen=True)
class Grid:
    title: str
    headings: list[str]
    lines: list[list[Cell]]
    #: The first so many columns are words, and the rest figures.
    texts: int = 1
    #: Whether the columns are alike, so that they stay side by side on a narrow screen.
    matrix: bool = False


def grid_of(title: str, lines: Iterable[Mapping[str, object]], texts: int = 1) -> Grid:
    """Cells are keyed by their heading. A column of figures in which none was measured goes."""
    cells = [
        {key: one if isinstance(one, Cell) else Cell(str(one)) for key, one in line.items()}
        for line in lines
    ]
    headings = [
        key
        for at, key in enumerate(cells[0] if cells else ())
        if at < texts or any(line[key].text != MISSING for line in cells)
    ]
    return Grid(title, headings, [[line[key] for key in headings] for line in cells], texts)


def estimate(value: Any, lo: Any = None, hi: Any = None) -> Cell:
    if pd.isna(value):
        return Cell(MISSING)
    if pd.isna(lo) or pd.isna(hi):
        lo = hi = None
    figure, low, high = with_interval(value, lo, hi)
    return Cell(figure, f"[{low}, {high}]" if low else "")


def percent(value: Any, lo: Any = None, hi: Any = None, bar: bool = False) -> Cell:
    if pd.isna(value):
        return Cell(MISSING)
    aside = "" if pd.isna(lo) or pd.isna(hi) else f"[{share(lo)}, {share(hi)}]"
    return Cell(share(value), aside, size=float(value) if bar else None)
