"""Tables as LaTeX, to be read with \\input in a document that uses booktabs and graphicx."""

import re
import textwrap
from collections.abc import Iterable

from anyascii import anyascii

from jaxfid.core.errors import visible
from jaxfid.report.grid import Cell, Grid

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


def latex_of(grids: Iterable[Grid], key: str = "") -> bytes:
    """A `tabular` for each, and then how to read them. Floats and captions are the paper's."""
    parts = [_PACKAGES, *(_tabular(grid) for grid in grids if grid.headings)]
    if key:
        parts.append(rf"\noindent{{\footnotesize {_text(key)}}}")
    return "\n\n".join(parts).encode() + b"\n"


def _text(text: str) -> str:
    escaped = " ".join(visible(text).split()).translate(_SPELLINGS)
    return _FOREIGN.sub(_by_engine, _SUBSCRIPT.sub(r"$\1_{\\mathrm{\2}}$", escaped))


def _by_engine(found: re.Match[str]) -> str:
    """Only XeLaTeX and LuaLaTeX know \\Umathcode. pdflatex gets Latin letters."""
    latin = visible(anyascii(found[0]) or ascii(found[0])[1:-1]).translate(_SPELLINGS)
    return rf"{{\ifdefined\Umathcode {found[0]}\else {' '.join(latin.split())}\fi}}"


def _cell(cell: Cell) -> str:
    parts = [
        _text(cell.text),
        *(rf"{{\scriptsize {_text(one)}}}" for one in cell.aside.splitlines()),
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
