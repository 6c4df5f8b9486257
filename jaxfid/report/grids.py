"""Tables whose cells are already text: for the terminal, the pages, notebooks and LaTeX alike."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
from anyascii import anyascii

from jaxfid.core.digits import decimals, share, with_interval
from jaxfid.core.errors import visible
from jaxfid.paper.analyses.charts import (
    BANDS,
    LOW_COVERAGE,
    Chart,
    Dots,
    Heatmaps,
    ordered,
    printed,
)
from jaxfid.report.text import MISSING, number

_SPELLINGS = str.maketrans(
    {special: "\\" + special for special in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "²": "$^2$"}
    # At the start of a line, these would be read as the options of the line break before it.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
    | {
        "–": "--",
        "−": "$-$",
        "→": r"$\to$",
        "·": r"$\cdot$",
        "“": "``",
        "”": "''",
        "’": "'",
        "†": r"\dag{}",
    }
    | {"Δ": r"$\Delta$", "ρ": r"$\rho$", "‖": r"$\|$", "≥": r"$\ge$", "≤": r"$\le$"}
)
#: pdflatex stops at these, unless the document loads packages for them.
_FOREIGN = re.compile("[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]+")
_SUBSCRIPT = re.compile(r"\b([FS])\\_(pred|attr|mag|align|attn|repr|cross)\b")
#: A column with a longer text than this wraps.
_LONG = 45
#: A heading wraps at this length; a matrix with more columns than this has its headings upright.
_HEADING, _MOST_LEVEL = 12, 5
_PACKAGES = r"% Needs \usepackage{booktabs,graphicx}."
_NO_WIDER_THAN_THE_TEXT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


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
    #: A value, the ends of its interval and its bar, to draw on a scale from 0 to 1.
    gauge: tuple[float, float, float, float] | None = None

    def __str__(self) -> str:
        return f"{self.text} {self.aside}".strip()


@dataclass(frozen=True)
class Grid:
    title: str
    headings: list[str]
    lines: list[list[Cell]]
    #: The first so many columns are words, and the rest numbers.
    texts: int = 1
    #: Whether the columns are alike, so that they stay side by side on a narrow screen.
    matrix: bool = False

    def without(self, *headings: str) -> "Grid":
        kept = [at for at, heading in enumerate(self.headings) if heading not in headings]
        return replace(
            self,
            headings=[self.headings[at] for at in kept],
            lines=[[line[at] for at in kept] for line in self.lines],
            texts=sum(at < self.texts for at in kept),
        )


@dataclass(frozen=True)
class Section:
    """A few sentences above their tables."""

    title: str
    sentences: list[str]
    grids: list[Grid]
    #: How to read the tables.
    key: str = ""
    #: What to type next.
    command: str = ""
    #: A shorter title, for the contents.
    name: str = ""
    #: Tables that few readers need.
    folded: list[Grid] = field(default_factory=list)
    folded_title: str = ""
    #: Whether only its title shows at first.
    is_closed: bool = False


def make_grid(title: str, lines: Iterable[Mapping[str, object]], texts: int = 1) -> Grid:
    """Cells are keyed by their heading. A column of numbers in which none was measured goes."""
    cells = [
        {key: cell if isinstance(cell, Cell) else Cell(str(cell)) for key, cell in line.items()}
        for line in lines
    ]
    headings = [
        key
        for at, key in enumerate(cells[0] if cells else ())
        if at < texts or any(line[key].text != MISSING for line in cells)
    ]
    return Grid(title, headings, [[line[key] for key in headings] for line in cells], texts)


def estimate(
    value: Any, lo: Any = None, hi: Any = None, least: int = 2, bar: float | None = None
) -> Cell:
    if pd.isna(value):
        return Cell(MISSING)
    if pd.isna(lo) or pd.isna(hi):
        lo = hi = None
    text, low, high = with_interval(value, lo, hi, least, bar)
    return Cell(text, f"[{low}, {high}]" if low else "")


def percent(value: Any, lo: Any = None, hi: Any = None, bar: bool = False) -> Cell:
    if pd.isna(value):
        return Cell(MISSING)
    aside = "" if pd.isna(lo) or pd.isna(hi) else f"[{share(lo)}, {share(hi)}]"
    return Cell(share(value), aside, size=float(value) if bar else None)


def pivoted(table: pd.DataFrame, chart: Chart, names: Mapping[str, str]) -> list[Grid]:
    """A table for each panel of a heatmap or a dot plot. Curves and scatters make none."""
    if isinstance(chart, Heatmaps):
        down, across = chart.row, chart.column
        table = table.assign(**{chart.value: chart.shown(table)})
    elif isinstance(chart, Dots):
        down, across = chart.category, chart.series or ""
    else:
        return []
    panels: dict[tuple[Any, ...], list[dict[Any, Any]]] = {}
    for line in table.dropna(subset=[chart.value, *chart.panel_columns]).to_dict("records"):
        panels.setdefault(tuple(line[key] for key in chart.panel_columns), []).append(line)
    return [_panel(lines, chart, down, across, names) for lines in panels.values()]


def _panel(
    table: Sequence[dict[str, Any]], chart: Chart, down: str, across: str, names: Mapping[str, str]
) -> Grid:
    def shown(column: str, value: Any) -> str:
        return names.get(value) or printed(column, str(value))

    label = chart.value_label.format_map(table[0])
    places = decimals(*(line[chart.value] for line in table), least=3)
    form, matrix = f".{places}f", isinstance(chart, Heatmaps)

    def cell(line: Mapping[Any, Any]) -> Cell:
        lo, hi = (number(line.get(end), form) for end in chart.band)
        # A matrix has no room for intervals.
        interval = "" if matrix or MISSING in (lo, hi) else f"[{lo}, {hi}]"
        thin = line.get("coverage", 1) < LOW_COVERAGE
        return Cell(number(line[chart.value], form) + ("*" if thin else ""), interval)

    cells = {(line[down], line.get(across, label)): cell(line) for line in table}
    rows, columns = (ordered(keys, names) for keys in zip(*cells, strict=True))
    lines = [
        [Cell(shown(down, row)), *(cells.get((row, column), Cell(MISSING)) for column in columns)]
        for row in rows
    ]
    caption = ", ".join([*(shown(key, table[0][key]) for key in chart.panel_columns), label])
    if any(entry.aside for entry in cells.values()):
        caption += f"; brackets hold the {BANDS[chart.band].removeprefix('the ')}"
    if any(entry.text.endswith("*") for entry in cells.values()):
        caption += f"; * rests on under {LOW_COVERAGE:.0%} of the cases"
    headings = [down, *(shown(across, column) for column in columns)]
    return Grid(caption, headings, lines, matrix=matrix)


def to_latex(grids: Iterable[Grid], key: str = "") -> bytes:
    """A `tabular` for each, and then how to read them, for a document that uses booktabs and
    graphicx. Floats and captions are the paper's."""
    parts = [_PACKAGES, *(_tabular(grid) for grid in grids if grid.headings)]
    if key:
        parts.append(rf"\noindent{{\footnotesize {_text(key)}}}")
    return "\n\n".join(parts).encode() + b"\n"


def _text(text: str) -> str:
    escaped = " ".join(visible(text).split()).translate(_SPELLINGS)
    return _FOREIGN.sub(_by_engine, _SUBSCRIPT.sub(r"$\1_{\\mathrm{\2}}$", escaped))


def _by_engine(letters: re.Match[str]) -> str:
    """Only XeLaTeX and LuaLaTeX know \\Umathcode. pdflatex gets Latin letters."""
    latin = visible(anyascii(letters[0]) or ascii(letters[0])[1:-1]).translate(_SPELLINGS)
    return rf"{{\ifdefined\Umathcode {letters[0]}\else {' '.join(latin.split())}\fi}}"


def _cell(cell: Cell) -> str:
    parts = [
        _text(cell.text),
        *(rf"{{\scriptsize {_text(aside)}}}" for aside in cell.aside.splitlines()),
    ]
    return _stacked(parts) if len(parts) > 2 else " ".join(parts)


def _stacked(lines: Iterable[str]) -> str:
    return r"\begin{tabular}[c]{@{}r@{}}" + r"\\".join(lines) + r"\end{tabular}"


def _line(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _alignment(grid: Grid, at: int) -> str:
    if any(len(str(line[at])) > _LONG for line in grid.lines):
        return r"p{0.38\linewidth}"
    return "l" if at < grid.texts else "r"


def _heading(grid: Grid, at: int) -> str:
    heading, is_text = grid.headings[at], at < grid.texts
    wide = len(grid.headings) > _MOST_LEVEL and max(map(len, grid.headings)) > _HEADING
    if grid.matrix and wide and not is_text:
        return rf"\rotatebox{{90}}{{{_text(heading)}}}"
    lines = textwrap.wrap(heading, _HEADING, break_long_words=False, break_on_hyphens=False)
    if is_text or len(lines) < 2:
        return _text(heading)
    return _stacked(map(_text, lines))


def _tabular(grid: Grid) -> str:
    columns = range(len(grid.headings))
    alignments = "".join(_alignment(grid, at) for at in columns)
    lines = [rf"\noindent{{\small {_text(grid.title)}}}\par\nobreak"] if grid.title else []
    lines += [r"\noindent" + _NO_WIDER_THAN_THE_TEXT, rf"\begin{{tabular}}{{{alignments}}}"]
    lines += [r"\toprule", _line(_heading(grid, at) for at in columns), r"\midrule"]
    lines += [_line(map(_cell, line)) for line in grid.lines]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}\par\medskip"])
