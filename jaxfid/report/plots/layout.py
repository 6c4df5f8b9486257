"""The sizes of text in print, a figure's width, and how many panels stand in a row."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

import matplotlib
import pandas as pd
from fontTools.ttLib import TTFont
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.font_manager import FontEntry, FontProperties, fontManager
from matplotlib.textpath import text_to_path

#: In points: labels and titles; ticks, keys and notes; the numbers in a heatmap.
SIZE, SMALL, TINY = 7.5, 6.5, 6
#: The height of a line of text, in inches.
LINE = 0.125

_SUBSCRIPT = re.compile(r"(?<![\w\\])([FS])_(pred|attr|mag|align|attn|repr|cross)\b")
#: In inches: one column of a two-column paper, and the width of its page.
COLUMN, PAGE = 3.25, 6.75
_LONGEST_NAME = 1.8
_SLANT = 35
#: The room that numbered ticks take beside an axis.
_TICKS = 0.32


@dataclass(frozen=True, kw_only=True)
class Panel:
    """`rows` and `columns` name categories, which lie at 0, 1, 2 and so on."""

    table: pd.DataFrame
    #: Its parts stand on item line if they fit.
    title: tuple[str, ...]
    joint: str = " · "
    x_label: str
    y_label: str
    rows: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    #: The least width of the axes, in inches.
    width: float
    #: That of each of `rows`. Without rows, the axes' height as a share of their width.
    height: float


@dataclass(frozen=True)
class Block:
    """A grid of panels that have the same categories, and name them once."""

    panels: Sequence[Panel]
    figure_width: float
    heading: str = ""
    #: The axis whose scale all panels share.
    shared: Literal["x", "y"] | None = None
    #: So many panels belong side by side.
    together: int = 1
    #: The grid keeps so many places in a row, so that a lone small panel is not stretched.
    least_across: int = 1

    @property
    def fitting(self) -> int:
        """How many panels a row has room for."""
        room = self.figure_width - self._margin + self._gap
        return int(room / (max(panel.width for panel in self.panels) + self._gap))

    @property
    def least_width(self) -> float:
        """Of a figure that has room for item panel."""
        return self._margin + max(panel.width for panel in self.panels) + 0.01

    @property
    def across(self) -> int:
        step = self.together if self.fitting >= self.together else 1
        groups = math.ceil(len(self.panels) / step)
        down = math.ceil(groups / max(self.fitting // step, 1))
        least = min(self.least_across, self.fitting) if self.panels[0].width < _LONGEST_NAME else 1
        return max(step * math.ceil(groups / down), least)

    @property
    def down(self) -> int:
        return math.ceil(len(self.panels) / self.across)

    @property
    def height(self) -> float:
        first = self.panels[0]
        if first.rows:
            row = max(first.height, 0.02 + max(map(text_height, self._rows)) - LINE / 8)
            axes = max(row * len(first.rows), 0.4)
        else:
            axes = self._plot_height
        title = max(text_height(self._title(panel)) for panel in self.panels)
        x_label = max(text_height(self._x_label(panel)) for panel in self.panels)
        each = axes + title + (0.1 if first.columns else 0.25)
        labels = x_label * (self.down if self._x_labels_differ else 1)
        return self.down * each + labels + self._columns_height + 1.5 * text_height(self.heading)

    def axes_in(self, area: SubFigure) -> list[Axes]:
        """An axes for each panel, with its title and labels."""
        grid, placed = area.add_gridspec(self.down, self.across), list[Axes]()
        if self.heading:
            area.suptitle(typeset(self.heading), x=self._middle)
        for index, panel in enumerate(self.panels):
            row, place = divmod(index, self.across)
            shared = {f"share{self.shared}": placed[0]} if self.shared and placed else {}
            axes = area.add_subplot(grid[row, place], **shared)
            is_lowest = index + self.across >= len(self.panels)
            axes.set_title(typeset(self._title(panel)))
            if panel.rows:
                names = [] if place else list(map(typeset, self._rows))
                axes.set_yticks(range(len(names)), names, multialignment="right")
                axes.tick_params("y", length=0)
            elif self.shared == "y" and place:
                axes.tick_params("y", labelleft=False)
            if panel.columns:
                self._name_columns(axes, is_lowest, row, place)
            else:
                if is_lowest or self._x_labels_differ:
                    axes.set_xlabel(typeset(self._x_label(panel)))
                if not place or panel.y_label != self.panels[index - 1].y_label:
                    axes.set_ylabel(typeset(self._y_label(panel)))
            placed.append(axes)
        if labelled := next((item for item in self.panels if item.columns and item.x_label), None):
            area.supxlabel(labelled.x_label, x=self._middle)
            area.supylabel(labelled.y_label, y=0.5 + self._columns_height / self.height / 2)
        return placed

    def _name_columns(self, axes: Axes, is_lowest: bool, row: int, place: int) -> None:
        axes.set_xticks([])
        axes.tick_params("x", length=0)
        level = self._level_columns
        names = list(map(typeset, level or self._columns))
        slanted: Any = {"rotation": _SLANT, "rotation_mode": "anchor", "ha": "right", "va": "top"}
        if level and is_lowest:
            axes.set_xticks(range(len(names)), names)
        elif row == self.down - 1 and not place:
            axes.set_xticks(range(len(names)), names, **slanted)
        elif row == self.down - 1:
            # As ticks, they would push the panels apart, where they can run on under a neighbour.
            below: Any = {"xycoords": axes.get_xaxis_transform(), "textcoords": "offset points"}
            for at, name in enumerate(names):
                axes.annotate(
                    name, (at, 0), (0, -2), size=SMALL, in_layout=False, **below, **slanted
                )

    @property
    def _middle(self) -> float:
        """Of the panels, as a share of the figure's width."""
        return 0.5 + (self._margin - 0.1) / self.figure_width / 2

    @property
    def _rows(self) -> list[str]:
        return [wrapped(name, _LONGEST_NAME, SMALL) for name in self.panels[0].rows]

    @property
    def _columns(self) -> list[str]:
        return [wrapped(name, _LONGEST_NAME, SMALL) for name in self.panels[0].columns]

    @property
    def _level_columns(self) -> list[str]:
        """The columns' names, broken to stand level under their cells; none if they cannot."""
        columns = self.panels[0].columns
        cell = self._panel_width / max(len(columns), 1) - 0.05
        names = [wrapped(name, cell, SMALL) for name in columns]
        fit = widest(names) <= cell and all(name.count("\n") < 3 for name in names)
        return names if fit else []

    @property
    def _columns_height(self) -> float:
        if level := self._level_columns:
            return max(map(text_height, level))
        slant = math.radians(_SLANT)
        return max(
            (widest([item]) * math.sin(slant) + text_height(item) for item in self._columns),
            default=0,
        )

    @property
    def _margin(self) -> float:
        label = LINE + 0.05 if any(panel.y_label for panel in self.panels) else 0
        return 0.15 + (widest(self._rows) or _TICKS) + label

    @property
    def _gap(self) -> float:
        return 0.12 if self.panels[0].rows or self.shared == "y" else 0.08 + _TICKS

    @property
    def _panel_width(self) -> float:
        return (self.figure_width - self._margin + self._gap) / self.across - self._gap

    @property
    def _plot_height(self) -> float:
        return min(self.panels[0].height * self._panel_width, 1.9)

    @property
    def _x_labels_differ(self) -> bool:
        return len({panel.x_label for panel in self.panels}) > 1

    def _title(self, panel: Panel) -> str:
        if widest([whole := panel.joint.join(panel.title)], SIZE) <= self._panel_width:
            return whole
        return "\n".join(wrapped(part, self._panel_width) for part in panel.title)

    def _x_label(self, panel: Panel) -> str:
        return wrapped(panel.x_label, self._panel_width)

    def _y_label(self, panel: Panel) -> str:
        tall = len(panel.rows) * panel.height or self._plot_height
        return wrapped(panel.y_label, tall + 0.25)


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
    for piece in _pieces(text, max(inches, 1.0), size, after):
        if lines[-1] and text_width(lines[-1] + piece, size) > inches:
            lines.append("")
        lines[-1] += piece
    return "\n".join(line.rstrip() for line in lines)


def _pieces(text: str, inches: float, size: float, after: str) -> Iterator[str]:
    for piece in re.findall(f"[^{after}]+[{after}]*|[{after}]+", text):
        yield from piece if text_width(piece, size) > inches else [piece]


@cache
def _advance(character: str) -> float:
    """As a share of the font's size. Measured between two bars, since a space has no ink."""
    font = FontProperties(size=100)
    full, bare = (
        text_to_path.get_text_width_height_descent(text, font, False)[0]
        for text in (f"|{character}|", "||")
    )
    return (full - bare) / 100
