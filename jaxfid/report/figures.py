"""An analysis's table as a figure for print: a key, its panels, and a note on what they show."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from PIL import Image

from jaxfid.analyses.base import Coverage, Finding
from jaxfid.analyses.charts import Chart, Dots, Heatmaps, Histograms, Lines, Plot, Scatter
from jaxfid.analyses.printed import printed
from jaxfid.report import marks
from jaxfid.report.layout import COLUMN, PAGE, Block, Panel
from jaxfid.report.lettering import LINE, SIZE, SMALL, TINY, height_of, typeset, widest, wrapped
from jaxfid.report.panels import blocks_of, ordered
from jaxfid.report.scripts import drawable

DPI = 300
#: In inches. A figure that would be taller in one column takes the page's width.
_TALLEST_COLUMN = 4.6
#: Plots are flattened a little, if they then fit on one page.
_TALLEST = 8.8
_COLOUR_BAR = 0.42
#: So many figures repay the start of a process.
_FOR_A_WORKER, _MOST_WORKERS = 12, 8
_STYLE: Any = {
    **dict.fromkeys(("font.size", "axes.titlesize", "axes.labelsize"), SIZE),
    **dict.fromkeys(("xtick.labelsize", "ytick.labelsize"), SMALL),
    **dict.fromkeys(("legend.fontsize", "legend.title_fontsize"), SMALL),
    **dict.fromkeys(("axes.linewidth", "xtick.major.width", "ytick.major.width"), 0.5),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 2),
    **dict.fromkeys(("xtick.major.pad", "ytick.major.pad", "axes.labelpad"), 2),
    "figure.titlesize": SIZE + 0.5,
    "figure.labelsize": SIZE,
    "axes.titlepad": 3,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eeeeee",
    "grid.linewidth": 0.5,
    "hatch.linewidth": 0.4,
    "lines.linewidth": 1.0,
    "lines.markersize": 2.8,
    "lines.markeredgewidth": 0.4,
    "figure.constrained_layout.hspace": 0,
    "figure.constrained_layout.wspace": 0,
    # Italics would be one more font to embed in each PDF, which is slow.
    "mathtext.default": "regular",
    # TrueType, since publishers refuse Type 3 fonts.
    "pdf.fonttype": 42,
}
_BANDS = {
    ("lo", "hi"): "95% intervals",
    ("q25", "q75"): "quartiles",
    ("lowest", "highest"): "the range",
}
_KEY_TITLES = {"answer": "true answer", "by": "whose confidence"}


def render_all(figures: Sequence[tuple[Finding, Mapping[str, str]]]) -> Iterator[dict[str, bytes]]:
    """`render` for each finding with its models' names, in order; on several cores if many."""
    jobs = [(one.table, one.analysis.chart, names, one.coverage) for one, names in figures]
    if len(jobs) < 2 * _FOR_A_WORKER:
        return starmap(render, jobs)
    import joblib

    workers = min(len(jobs) // _FOR_A_WORKER, joblib.cpu_count(), _MOST_WORKERS)
    # Workers would otherwise stay for minutes in a notebook's memory.
    with joblib.parallel_config("loky", idle_worker_timeout=5):
        return iter(joblib.Parallel(workers)(starmap(joblib.delayed(render), jobs)))


def render(
    table: pd.DataFrame, chart: Chart, names: Mapping[str, str], coverage: Coverage | None = None
) -> dict[str, bytes]:
    """As `png` and `pdf`, and as a small image for the report's `page`.

    `names` shortens the models' names, and orders them.
    """
    files = {key: io.BytesIO() for key in ("png", "pdf", "page")}
    with _styled():
        figure = draw(table, chart, names, coverage)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        image = Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba())
        image = image.convert("RGB")
        image.save(files["png"], "png", dpi=(DPI, DPI), compress_level=3)
        image.reduce(2).quantize(method=Image.Quantize.FASTOCTREE).save(files["page"], "png")
        # The places that were found for the image serve the PDF too.
        figure.set_layout_engine(None)
        figure.savefig(files["pdf"], format="pdf", dpi=DPI, metadata={"CreationDate": None})
    return {key: file.getvalue() for key, file in files.items()}


def draw(
    table: pd.DataFrame, chart: Chart, names: Mapping[str, str], coverage: Coverage | None = None
) -> Figure:
    """As wide as a column of a paper where it fits one, and otherwise as its page."""
    with _styled():
        table, names = _in_print(table, chart, names)
        models, series = list(names.values()), getattr(chart, "series", None)
        lead = (
            printed(series, chart.lead)
            if isinstance(chart, Lines) and series and chart.lead
            else None
        )
        styles = marks.styles_for(ordered(table[series], models) if series else [None], chart, lead)
        for width in (COLUMN, PAGE):
            blocks = blocks_of(table, chart, models, width)
            note = wrapped(_note(blocks, chart, names, coverage), width - 0.15, TINY, " ")
            key = _Key(styles if series else {}, _KEY_TITLES.get(series or ""), width)
            heights = [block.height for block in blocks] + [_COLOUR_BAR] * isinstance(
                chart, Heatmaps
            )
            height = sum(heights) + key.height + 0.85 * height_of(note) + 0.05
            narrow = all(b.suits_a_column for b in blocks) and sum(b.down for b in blocks) <= 2
            if narrow and height <= _TALLEST_COLUMN:
                break
        if isinstance(chart, Plot) and _TALLEST < height < 1.25 * _TALLEST:
            height = _TALLEST
        figure = Figure((width, height), DPI, layout="constrained")
        areas = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        for block, area in zip(blocks, areas, strict=False):
            for panel, axes in zip(block.panels, block.axes_in(area), strict=True):
                _draw_panel(axes, panel, table, chart, styles)
        if isinstance(chart, Heatmaps):
            _colour_bar(areas[-1], table, chart, width)
        key.draw(figure, chart)
        if note:
            figure.supxlabel(typeset(note), x=0.05 / width, ha="left", size=TINY, color="#444444")
    return figure


def _styled() -> Any:
    """A user's own matplotlibrc must not change the sizes, nor send text through LaTeX."""
    usual = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    return matplotlib.rc_context(usual | _STYLE)


def _in_print(
    table: pd.DataFrame, chart: Chart, names: Mapping[str, str]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The lines that have a value, with all text as it is to be drawn; and the models' names."""
    texts = table.select_dtypes(exclude="number").columns
    cells = {
        column: {
            cell: printed(column, cell)
            for cell in table[column].unique()
            if isinstance(cell, str) and cell not in names
        }
        for column in texts
    }
    # The models come first, so that each has the same spelling in every figure.
    spelled = drawable(names.values())
    names = {name: spelled[short] for name, short in names.items()}
    written = drawable([*names.values(), *(one for own in cells.values() for one in own.values())])
    table = table.copy()
    for column, own in cells.items():
        known = {cell: written[one] for cell, one in own.items()} | names
        table[column] = table[column].map(lambda cell, known=known: known.get(cell, cell))
    return table.dropna(subset=chart.value), names


def _draw_panel(
    axes: Axes, panel: Panel, table: pd.DataFrame, chart: Chart, styles: marks.Styles
) -> None:
    match chart:
        case Heatmaps():
            marks.heatmap(axes, panel, chart, marks.colour_scale(table, chart))
        case Dots():
            marks.dots(axes, panel, chart, styles)
        case Lines():
            marks.lines(axes, panel, chart, styles)
        case Histograms():
            marks.histogram(axes, panel, chart, styles)
        case Scatter():
            marks.scatter(axes, panel, chart, styles)


def _colour_bar(area: SubFigure, table: pd.DataFrame, chart: Heatmaps, width: float) -> None:
    scale, side = marks.colour_scale(table, chart), (width - 2) / 2
    axes = area.add_subplot(area.add_gridspec(1, 3, width_ratios=[side, 2, side])[1])
    beyond = "max" if table[chart.value].max() > scale.get_clim()[1] else "neither"
    label = typeset(chart.value_label.format_map(table.iloc[0]))
    area.colorbar(scale, axes, orientation="horizontal", label=label, extend=beyond)


class _Key:
    """The legend, in as few rows as the figure's width allows."""

    def __init__(self, styles: marks.Styles, title: str | None, width: float) -> None:
        self.styles, self.title = styles, title
        self.labels = [wrapped(str(name), width - 0.6, SMALL) for name in styles]
        self.rows = next(
            (rows for rows in range(1, len(styles)) if self._width(rows) <= width - 0.1),
            len(styles),
        )

    @property
    def height(self) -> float:
        if not self.labels:
            return 0
        return self.rows * max(map(height_of, self.labels)) + LINE * bool(self.title) + 0.12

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
            **{"borderaxespad": 0.6, "borderpad": 0, "labelspacing": 0.3},
            **{"columnspacing": 1.2, "handletextpad": 0.5, "handlelength": 2.2},
        )

    def _width(self, rows: int) -> float:
        """matplotlib fills the columns as evenly as it can."""
        columns = np.array_split(np.array(self.labels, object), math.ceil(len(self.labels) / rows))
        return sum(widest(column) + 0.36 for column in columns)


def _note(
    blocks: Sequence[Block], chart: Chart, names: Mapping[str, str], coverage: Coverage | None
) -> str:
    panels, notes = [panel for block in blocks for panel in block.panels], []
    if isinstance(chart, Lines | Dots) and chart.band in _BANDS:
        ends = (panel.table.get(chart.band[0]) for panel in panels)
        if any(end is not None and end.notna().any() for end in ends):
            marked = "Bars show" if isinstance(chart, Dots) else "Shading shows"
            notes.append(f"{marked} {_BANDS[chart.band]}.")
    if isinstance(chart, Scatter) and any(marks.is_contoured(one, chart) for one in panels):
        notes.append("Contours enclose 50% and 90% of the points.")
    if isinstance(chart, Heatmaps) and any(
        text.endswith("*") for panel in panels for text in marks.cell_texts(panel.table, chart)
    ):
        notes.append(f"* The pair shares less than {marks.LOW_COVERAGE:.0%} of its cases.")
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
