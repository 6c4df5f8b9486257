"""Tables as LaTeX, to be read with \\input in a document that uses booktabs."""

from collections.abc import Iterable

from jaxfid.report.grid import Cell, Grid
from jaxfid.report.scripts import visible

_SPELLINGS = str.maketrans(
    {special: "\\" + special for special in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "²": "$^2$"}
    # At the start of a line, these would be read as the options of the line break before it.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
    | {"–": "--", "−": "$-$", "→": r"$\to$", "·": r"$\cdot$", "“": "``", "”": "''", "’": "'"}
    | {"Δ": r"$\Delta$", "ρ": r"$\rho$", "‖": r"$\|$", "≥": r"$\ge$", "≤": r"$\le$"}
)
#: A column with a longer text than this wraps.
_LONG = 45


def latex_of(grids: Iterable[Grid]) -> bytes:
    """A `tabular` for each, under its title as a comment. Floats and captions are the paper's."""
    return "\n\n".join(["% Needs \\usepackage{booktabs}.", *map(_tabular, grids)]).encode() + b"\n"


def _text(text: str) -> str:
    return " ".join(visible(text).split()).translate(_SPELLINGS)


def _cell(cell: Cell) -> str:
    return _text(cell.text) + (rf" {{\scriptsize {_text(cell.aside)}}}" if cell.aside else "")


def _line(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _alignment(grid: Grid, at: int) -> str:
    if any(len(str(line[at])) > _LONG for line in grid.lines):
        return r"p{0.27\linewidth}"
    return "l" if at < grid.texts else "r"


def _tabular(grid: Grid) -> str:
    columns = "".join(_alignment(grid, at) for at in range(len(grid.headings)))
    lines = [f"% {_text(grid.title)}"] if grid.title else []
    lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", _line(map(_text, grid.headings))]
    lines += [r"\midrule", *(_line(map(_cell, line)) for line in grid.lines)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])
