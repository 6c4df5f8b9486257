"""What explains a figure: its legend, its colour bar, and the note at its foot."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jaxfid.paper.analyses.base import Coverage
from jaxfid.paper.analyses.charts import (
    BANDS,
    LOW_COVERAGE,
    Chart,
    Dots,
    Heatmaps,
    Histograms,
    Lines,
    Scatter,
)
from jaxfid.report import marks
from jaxfid.report.layout import Block
from jaxfid.report.lettering import LINE, SMALL, height_of, typeset, widest, wrapped

_KEY_TITLES = {"answer": "true answer", "by": "whose confidence"}


def colour_bar(area: SubFigure, table: pd.DataFrame, chart: Heatmaps, width: float) -> None:
    scale, side = marks.colour_scale(table, chart), (width - 2) / 2
    axes = area.add_subplot(area.add_gridspec(1, 3, width_ratios=[side, 2, side])[1])
    beyond = "max" if table[chart.value].max() > scale.get_clim()[1] else "neither"
    label = typeset(chart.value_label.format_map(table.iloc[0]))
    area.colorbar(scale, axes, orientation="horizontal", label=label, extend=beyond)


class Key:
    """The legend, in as few rows as the figure's width allows."""

    def __init__(self, styles: marks.Styles, series: str | None, width: float) -> None:
        self.styles, self.title = styles, _KEY_TITLES.get(series or "")
        self.labels = [wrapped(str(name), width - 0.6, SMALL) for name in styles if series]
        self.rows = next(
            (rows for rows in range(1, len(styles)) if self._width(rows) <= width - 0.1),
            len(styles),
        )

    @property
    def height(self) -> float:
        if not self.labels:
            return 0
        title = LINE if self.title else 0
        return self.rows * max(map(height_of, self.labels)) + title + 0.12

    def draw(self, figure: Figure, chart: Chart) -> None:
        if not self.labels:
            return
        mark = Patch if isinstance(chart, Histograms) else lambda **style: Line2D([], [], **style)
        figure.legend(
            [mark(**style) for style in self.styles.values()],
            list(map(typeset, self.labels)),
            title=self.title,
            loc="outside upper center",
            ncols=math.ceil(len(self.labels) / self.rows),
            frameon=False,
            borderaxespad=0.6,
            borderpad=0,
            labelspacing=0.3,
            columnspacing=1.2,
            handletextpad=0.5,
            handlelength=2.2,
        )

    def _width(self, rows: int) -> float:
        """matplotlib fills the columns as evenly as it can."""
        columns = np.array_split(np.array(self.labels, object), math.ceil(len(self.labels) / rows))
        return sum(widest(column) + 0.36 for column in columns)


def note_on(
    blocks: Sequence[Block], chart: Chart, names: Mapping[str, str], coverage: Coverage | None
) -> str:
    panels, notes = [panel for block in blocks for panel in block.panels], []
    if isinstance(chart, Lines | Dots) and chart.band in BANDS:
        ends = (panel.table.get(chart.band[0]) for panel in panels)
        if any(end is not None and end.notna().any() for end in ends):
            marked = "Bars show" if isinstance(chart, Dots) else "Shading shows"
            notes.append(f"{marked} {BANDS[chart.band]}.")
    if isinstance(chart, Scatter) and any(marks.is_contoured(one, chart) for one in panels):
        notes.append("Contours enclose 50% and 90% of the points.")
    if isinstance(chart, Heatmaps) and any(
        text.endswith("*") for panel in panels for text in marks.cell_texts(panel.table, chart)
    ):
        notes.append(f"* The pair shares less than {LOW_COVERAGE:.0%} of its cases.")
    if coverage:
        notes.append(_coverage_note(coverage, names))
    return " ".join(notes)


def _coverage_note(coverage: Coverage, names: Mapping[str, str]) -> str:
    def percent(share: float) -> str:
        # Rounded down, so that only full coverage reads 100%.
        return "none" if math.isnan(share) else f"{math.floor(share * 1000 + 1e-9) / 10:g}%"

    short = {name: own for name, own in coverage.shares.items() if any(s != 1 for s in own)}
    entries = [f"{names[name]} {'/'.join(map(percent, own))}" for name, own in short.items()]
    if len(short) < len(coverage.shares):
        entries.append("the others 100%" if short else "100% for every model")
    what = "prompts/ablations" if max(map(len, coverage.shares.values())) > 1 else "prompts"
    note = f"Coverage, the share of {what} with log-odds: {', '.join(entries)}."
    if partial := ", ".join(names[name] for name in coverage.system_only):
        note += f" The first release's ablations of {partial} are of the system prompt only."
    return note
