"""An analysis's table as a figure for print: a key, its panels, and a note on what they show."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from jaxfid.paper.analyses.base import Coverage
from jaxfid.paper.analyses.charts import Chart, Dots, Heatmaps, Histograms, Lines, Scatter, ordered
from jaxfid.paper.analyses.printed import printed
from jaxfid.report import marks
from jaxfid.report.keys import Key, colour_bar, note_on
from jaxfid.report.layout import COLUMN, PAGE, Block, Panel
from jaxfid.report.lettering import SIZE, SMALL, TINY, font_family, height_of, typeset, wrapped
from jaxfid.report.panels import blocks_of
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


def render_all(jobs: Sequence[tuple[Any, ...]]) -> list[dict[str, bytes]]:
    """`render` for each set of its arguments, in order; on several cores if many."""
    if len(jobs) < 2 * _FOR_A_WORKER:
        return list(starmap(render, jobs))
    import joblib

    workers = min(len(jobs) // _FOR_A_WORKER, joblib.cpu_count(), _MOST_WORKERS)
    # Workers would otherwise stay for minutes in a notebook's memory.
    with joblib.parallel_config("loky", idle_worker_timeout=5):
        return joblib.Parallel(workers)(starmap(joblib.delayed(render), jobs))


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
        _small(image).save(files["page"], "png")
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
        styles = marks.styles_for(ordered(table[series], models) if series else [None], chart)
        blocks = blocks_of(table, chart, models, PAGE)
        note = note_on(blocks, chart, names, coverage)
        bar = [_COLOUR_BAR] if isinstance(chart, Heatmaps) else []
        # Only a heatmap of some 25 models or more is too wide for a page.
        for width in (COLUMN, max(PAGE, *(block.least_width for block in blocks))):
            blocks = [replace(block, figure_width=width) for block in blocks]
            key, foot = Key(styles, series, width), wrapped(note, width - 0.15, TINY, " ")
            heights = [block.height for block in blocks] + bar
            height = sum(heights) + key.height + 0.85 * height_of(foot) + 0.05
            if _suit_a_column(blocks, height):
                break
        if not isinstance(chart, Heatmaps) and _TALLEST < height < 1.25 * _TALLEST:
            height = _TALLEST

        figure = Figure((width, height), DPI, layout="constrained")
        areas = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        for block, area in zip(blocks, areas, strict=False):
            for panel, axes in zip(block.panels, block.axes_in(area), strict=True):
                _draw_panel(axes, panel, table, chart, styles)
        if isinstance(chart, Heatmaps):
            colour_bar(areas[-1], table, chart, width)
        key.draw(figure, chart)
        if foot:
            figure.supxlabel(typeset(foot), x=0.05 / width, ha="left", size=TINY, color="#444444")
    return figure


def _small(image: Image.Image) -> Image.Image:
    """At half the size, in 256 colours."""
    small = image.reduce(2).quantize(method=Image.Quantize.FASTOCTREE)
    palette, paper = small.getpalette() or [], 3 * small.tobytes()[0]
    # The background was averaged with the palest greys, and would show as a box on the page.
    palette[paper : paper + 3] = [255] * 3
    small.putpalette(palette)
    return small


def _suit_a_column(blocks: Sequence[Block], height: float) -> bool:
    """In one or two full rows."""
    full = all(one.fitting and one.across * one.down == len(one.panels) for one in blocks)
    return full and sum(block.down for block in blocks) <= 2 and height <= _TALLEST_COLUMN


def _styled() -> Any:
    """A user's own matplotlibrc must not change the sizes, nor send text through LaTeX."""
    usual = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    return matplotlib.rc_context(usual | _STYLE | {"font.family": font_family()})


def _in_print(
    table: pd.DataFrame, chart: Chart, names: Mapping[str, str]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The lines to draw, with all text as it is to be drawn; and the models' names."""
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
    return table[_to_draw(table, chart)], names


def _to_draw(table: pd.DataFrame, chart: Chart) -> pd.Series:
    """A curve keeps its lines without a value, so that it is not drawn across them."""
    known = table[chart.value].notna()
    if not isinstance(chart, Lines):
        return known
    curves = [table[key] for key in (*chart.panel_columns, chart.series) if key]
    return known | (known.groupby(curves).transform("any").eq(True) if curves else known.any())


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
