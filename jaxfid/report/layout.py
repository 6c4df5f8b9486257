"""Places panels on a page, in inches from its top left corner.

Margins come from measured text. matplotlib's layout engines would draw every label several
times over, which took most of the time of a whole run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.transforms import Affine2D

from jaxfid.report.lettering import LINE, SMALL, height_of, width_of, wrapped
from jaxfid.report.panels import Panel

PAD = 0.1
_PAGE_WIDTH = 14
_SLANT = math.radians(40)


@dataclass(frozen=True)
class _Box:
    """A panel, with the room that the labels of its rows and columns take beside and below it."""

    panel: Panel
    beside: float
    below: float
    #: How far text reaches beyond the axes on the left and the right.
    overhang: tuple[float, float]

    @property
    def left(self) -> float:
        return PAD + max(self.beside + height_of(self.panel.y_label), self.overhang[0])

    @property
    def width(self) -> float:
        return self.left + self.panel.width + self.overhang[1]


class Page:
    """`width` and `height` grow as things are placed; `close` then sizes the figure."""

    def __init__(self, figure: Figure) -> None:
        self.figure, self.width, self.height = figure, 0.0, PAD
        self._flip = Affine2D()
        self.inches = self._flip + figure.dpi_scale_trans
        self._frames: list[tuple[Any, tuple[float, float, float, float]]] = []

    def write(self, x: float, y: float, text: str, **look: Any) -> None:
        self.figure.text(x, y, text, transform=self.inches, **look)

    def frame(self, axes: Any, x: float, y: float, width: float, height: float) -> None:
        self._frames.append((axes, (x, y, width, height)))

    def place(self, panels: Sequence[Panel]) -> None:
        for row in _rows(panels):
            top = self.height + max(height_of(box.panel.title) for box in row) + 0.05
            x = 0.0
            for box in row:
                self._label(box, x + box.left, top)
                self.frame(box.panel.axes, x + box.left, top, box.panel.width, box.panel.height)
                x += box.width
            depths = (box.panel.height + box.below + height_of(box.panel.x_label) for box in row)
            self.width, self.height = max(self.width, x), top + max(depths) + 1.5 * PAD

    def close(self) -> None:
        self.figure.set_size_inches(self.width, self.height)
        self._flip.scale(1, -1).translate(0, self.height)
        for axes, (x, y, width, height) in self._frames:
            corner = (x / self.width, 1 - (y + height) / self.height)
            axes.set_position((*corner, width / self.width, height / self.height))

    def _label(self, box: _Box, x: float, y: float) -> None:
        panel = box.panel
        middle, bottom = x + panel.width / 2, y + panel.height
        self.write(middle, y - 0.05, panel.title, ha="center", va="bottom")
        self.write(middle, bottom + box.below, panel.x_label, ha="center", va="top")
        upright = {"rotation": 90, "ha": "right", "va": "center", "multialignment": "center"}
        self.write(x - box.beside, y + panel.height / 2, panel.y_label, **upright)
        for index, name in enumerate(panel.rows):
            at = y + (index + 0.5) * panel.height / len(panel.rows)
            self.write(x - 0.05, at, name, size=SMALL, ha="right", va="center")
        slanted = {"rotation": math.degrees(_SLANT), "rotation_mode": "anchor", "ha": "right"}
        for index, name in enumerate(panel.columns):
            at = x + (index + 0.5) * panel.width / len(panel.columns)
            self.write(at, bottom + 0.04, name, size=SMALL, va="top", **slanted)


def _rows(panels: Sequence[Panel]) -> list[list[_Box]]:
    """As few rows as the page's width allows, and as evenly filled."""
    fewest = len(_filled(panels, len(panels)))
    trials = (_filled(panels, most) for most in range(len(panels) // fewest, len(panels) + 1))
    return next(rows for rows in trials if len(rows) <= fewest)


def _filled(panels: Sequence[Panel], most: int) -> list[list[_Box]]:
    ticks = max(_tick_width(panel.axes.yaxis) for panel in panels) if not panels[0].rows else 0
    rows: list[list[_Box]] = []
    for index, panel in enumerate(panels):
        # Beside a panel with the same rows, their names need not be repeated.
        repeats = index and panel.rows and panel.rows == panels[index - 1].rows
        box = _boxed(replace(panel, rows=[], y_label="") if repeats else panel, ticks)
        if rows and len(rows[-1]) < most and sum(b.width for b in [*rows[-1], box]) <= _PAGE_WIDTH:
            rows[-1].append(box)
        else:
            rows.append([_boxed(panel, ticks)])
    return rows


def _boxed(panel: Panel, ticks: float) -> _Box:
    title, x_label = (wrapped(text, panel.width) for text in (panel.title, panel.x_label))
    y_label = wrapped(panel.y_label, panel.height + 2 * LINE)
    beside = max((width_of(name, SMALL) for name in panel.rows), default=ticks) + 0.12
    spill = (max(width_of(title), width_of(x_label)) - panel.width) / 2
    below, reach = 0.27, 0.0
    if widths := [width_of(name, SMALL) for name in panel.columns]:
        below, cell = 0.17 + max(widths) * math.sin(_SLANT), panel.width / len(widths)
        reach = max(w * math.cos(_SLANT) - (at + 0.5) * cell for at, w in enumerate(widths))
    panel = replace(panel, title=title, x_label=x_label, y_label=y_label)
    return _Box(panel, beside, below, (max(spill, reach), max(spill, PAD) + PAD))


def _tick_width(axis: Axis) -> float:
    labels = axis.get_major_formatter().format_ticks(list(axis.get_major_locator()()))
    return max(width_of(label, SMALL) for label in labels)
