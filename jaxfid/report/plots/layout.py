"""The sizes of text in print, and a grid of panels. Constrained layout does the placing."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from fontTools.ttLib import TTFont
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontEntry, FontProperties, fontManager
from matplotlib.textpath import text_to_path

from jaxfid.paper.analyses.charts import Chart, Dots, Lines, Scatter

#: In points: labels and titles; ticks, keys and notes; the numbers in a heatmap.
SIZE, SMALL, TINY = 7.5, 6.5, 6
#: In inches, as are all other lengths: a line of text, and the longest line of a name.
LINE, _LONGEST_NAME = 0.125, 1.8
#: The room that numbered ticks take beside an axis.
_TICKS = 0.32
_SLANT = 35
_SUBSCRIPT = re.compile(r"(?<![\w\\])([FS])_(pred|attr|mag|align|attn|repr|cross)\b")


@dataclass(frozen=True)
class Panel:
    """`rows` and `columns` name categories, which lie at 0, 1, 2 and so on."""

    table: pd.DataFrame
    #: Its parts stand on one line if they fit.
    title: tuple[str, ...]
    x_label: str
    y_label: str
    rows: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)


class Grid:
    """Shelves of panels. Those on one shelf have the same categories, and name them once.

    `whole` has all categories in their order, and each panel is at least `least_width` wide.
    """

    def __init__(
        self, panels: Sequence[Panel], whole: Panel, chart: Chart, width: float, least_width: float
    ) -> None:
        self.chart, self.shares_y = chart, isinstance(chart, Lines) and chart.shared_y
        names = [wrapped(name, _LONGEST_NAME, SMALL) for name in whole.rows]
        margin = 0.15 + (widest(names) or _TICKS) + (LINE + 0.05 if whole.y_label else 0)
        gap = 0.12 if names or self.shares_y else 0.08 + _TICKS
        self.width = max(width, margin + least_width + 0.01)
        room = self.width - margin + gap
        shelves = _shelved(panels, int(room / (least_width + gap)))
        self.shelves, self.across = [_alike(shelf, whole) for shelf in shelves], len(shelves[0])
        self._panel_width = room / self.across - gap
        self._x_labels_differ = len({panel.x_label for panel in panels}) > 1
        if whole.columns:
            row_height = 0.16 if len(names) > 3 else 0.3
        else:
            series = getattr(chart, "series", None)
            row_height = 0.09 + 0.04 * (whole.table[series].nunique() if series else 1)
        self._row_height = max([row_height, *(text_height(name) + 0.005 for name in names)])

    @property
    def height(self) -> float:
        """An estimate: what the text takes more or less than this, the axes give or gain."""
        height = 0.0
        for number, shelf in enumerate(self.shelves):
            height += self._axes_height(shelf[0]) + (0.1 if shelf[0].columns else 0.25)
            height += max(text_height(self._title(panel)) for panel in shelf)
            if self._ends_a_run(number):
                height += text_height(wrapped(shelf[0].x_label, self._panel_width))
                names, slant = self._column_names(shelf[0])
                height += max(map(text_height, names), default=0)
                height += widest(names) * math.sin(math.radians(slant))
        return height

    def place(self, figure: Figure) -> Iterator[tuple[Axes, Panel]]:
        """An axes for each panel, with its title and labels."""
        heights = [self._axes_height(shelf[0]) for shelf in self.shelves]
        cells = figure.add_gridspec(len(heights), self.across, height_ratios=heights)
        shares_x = isinstance(self.chart, Dots) and self.chart.limits
        for number, shelf in enumerate(self.shelves):
            below = max(map(len, self.shelves[number + 1 :]), default=0)
            for place, panel in enumerate(shelf):
                first = next(iter(figure.axes), None)
                axes = figure.add_subplot(
                    cells[number, place],
                    sharex=first if shares_x else None,
                    sharey=first if self.shares_y else None,
                    title=typeset(self._title(panel)),
                )
                self._label_y(axes, panel, shelf[place - 1] if place else None)
                if panel.columns:
                    axes.set_xticks([])
                if panel.columns and self._ends_a_run(number):
                    self._name_columns(axes, panel, is_first=not place)
                elif not panel.columns and (self._x_labels_differ or place >= below):
                    axes.set_xlabel(typeset(wrapped(panel.x_label, self._panel_width)))
                yield axes, panel

    def _label_y(self, axes: Axes, panel: Panel, left: Panel | None) -> None:
        if panel.rows:
            names = [typeset(wrapped(name, _LONGEST_NAME, SMALL)) for name in panel.rows]
            names = [] if left else names
            axes.set_yticks(range(len(names)), names, multialignment="right")
            axes.tick_params("y", length=0)
        elif self.shares_y and left:
            axes.tick_params("y", labelleft=False)
        if not left or panel.y_label != left.y_label:
            axes.set_ylabel(typeset(wrapped(panel.y_label, self._axes_height(panel) + 0.25)))

    def _name_columns(self, axes: Axes, panel: Panel, is_first: bool) -> None:
        names, slant = self._column_names(panel)
        look: Any = {"rotation": slant, "rotation_mode": "anchor", "ha": "right", "va": "top"}
        axes.tick_params("x", length=0)
        if is_first or not slant:
            axes.set_xticks(range(len(names)), map(typeset, names), **(look if slant else {}))
            axes.set_xlabel(panel.x_label)
            return
        # As ticks, they would push the panels apart, where they can run on under a neighbour.
        look |= {"xycoords": axes.get_xaxis_transform(), "textcoords": "offset points"}
        for at, name in enumerate(names):
            axes.annotate(typeset(name), (at, 0), (0, -2), size=SMALL, in_layout=False, **look)

    def _column_names(self, panel: Panel) -> tuple[list[str], int]:
        """With their slant. They are broken to stand level under their cells, if they can."""
        cell = self._panel_width / max(len(panel.columns), 1) - 0.05
        names = [wrapped(name, cell, SMALL) for name in panel.columns]
        if widest(names) <= cell and all(name.count("\n") < 3 for name in names):
            return names, 0
        return [wrapped(name, _LONGEST_NAME, SMALL) for name in panel.columns], _SLANT

    def _ends_a_run(self, number: int) -> bool:
        """Of shelves that have the same x axis, of which only the last names it."""
        shelf, *below = self.shelves[number : number + 2]
        return not below or self._x_labels_differ or shelf[0].columns != below[0][0].columns

    def _axes_height(self, panel: Panel) -> float:
        if panel.rows:
            return max(self._row_height * len(panel.rows), 0.4)
        return min((0.85 if isinstance(self.chart, Scatter) else 0.75) * self._panel_width, 1.9)

    def _title(self, panel: Panel) -> str:
        whole = ("    " if "half" in panel.table else " · ").join(panel.title)
        if text_width(whole) <= self._panel_width:
            return whole
        return "\n".join(wrapped(part, self._panel_width) for part in panel.title)


def _shelved(panels: Sequence[Panel], fitting: int) -> list[Sequence[Panel]]:
    """The shelves are about equally full. Panels of one kind stand side by side, or on shelves of
    their own: their titles differ only in the last part, or as an attribution from its size."""
    kinds = {panel.title[:-1] or "".join(panel.title).replace("|", "") for panel in panels}
    step = 1 if len(panels) % len(kinds) else len(panels) // len(kinds)
    if step > fitting:
        runs, step = [panels[at : at + step] for at in range(0, len(panels), step)], 1
    else:
        runs = [panels]
    groups = len(runs[0]) // step
    across = step * math.ceil(groups / math.ceil(groups / (fitting // step)))
    return [run[at : at + across] for run in runs for at in range(0, len(run), across)]


def _alike(shelf: Sequence[Panel], whole: Panel) -> list[Panel]:
    rows = [name for name in whole.rows if any(name in panel.rows for panel in shelf)]
    columns = [name for name in whole.columns if any(name in panel.columns for panel in shelf)]
    return [replace(panel, rows=rows, columns=columns) for panel in shelf]


@cache
def font_family() -> str:
    """matplotlib's own font, less its tables for ligatures and for shaping other scripts.

    Every PDF would read those anew to embed the font, for a third of the time that a figure takes.
    """
    path = Path(matplotlib.get_cachedir(), f"jaxfid-sans-{matplotlib.__version__}.ttf")
    if not path.exists():
        with TTFont(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")) as font:
            for table in {"GDEF", "GPOS", "GSUB", "MATH"} & {*font.keys()}:
                del font[table]
            # Another process may be reading the file.
            font.save(part := path.with_suffix(f".{os.getpid()}"))
        part.replace(path)
    fontManager.ttflist.append(FontEntry(str(path), name="jaxfid sans", size="scalable"))
    return "jaxfid sans"


def typeset(text: str) -> str:
    """F_attr gets its subscript, and no other text is taken for a formula."""
    return _SUBSCRIPT.sub(r"$\1_{\2}$", text.replace("$", r"\$"))


def text_width(text: str, size: float = SIZE) -> float:
    return max(sum(map(_advance, line.rstrip())) for line in text.split("\n")) * size / 72


def widest(texts: Iterable[str], size: float = SMALL) -> float:
    return max((text_width(text, size) for text in texts), default=0)


def text_height(text: str) -> float:
    return LINE * len(text.splitlines())


def wrapped(text: str, inches: float, size: float = SIZE, after: str = " /-") -> str:
    """Broken `after` these characters, and inside a word only where that is too wide by itself."""
    lines = [""]
    for word in re.findall(f"[^{after}]+[{after}]*|[{after}]+", text):
        for piece in word if text_width(word, size) > max(inches, 1.0) else [word]:
            if lines[-1] and text_width(lines[-1] + piece, size) > inches:
                lines.append("")
            lines[-1] += piece
    return "\n".join(line.rstrip() for line in lines)


@cache
def _advance(character: str) -> float:
    """As a share of the font's size. Measured between two bars, since a space has no ink."""
    font = FontProperties(size=100)
    full, bare = (
        text_to_path.get_text_width_height_descent(text, font, False)[0]
        for text in (f"|{character}|", "||")
    )
    return (full - bare) / 100
