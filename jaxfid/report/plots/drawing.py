"""A whole figure: its panels in their grids, a key, and a note on what they show."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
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

from jaxfid.paper.analyses.base import Coverage
from jaxfid.paper.analyses.charts import (
    BANDS,
    LOW_COVERAGE,
    Chart,
    Dots,
    Heatmaps,
    Histograms,
    Lines,
    Plot,
    Scatter,
    ordered,
    printed,
)
from jaxfid.report.plots import marks
from jaxfid.report.plots.layout import (
    COLUMN,
    LINE,
    PAGE,
    SIZE,
    SMALL,
    TINY,
    Block,
    Panel,
    font_family,
    text_height,
    typeset,
    widest,
    wrapped,
)
from jaxfid.report.text import drawable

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
#: From this many on, the panels that share their first key stand under it as a heading.
_LEAST_HEADED = 3
_MEANINGS = {
    "F_pred": "answers",
    "F_attr": "which text matters",
    "F_mag": "the size of the internal change",
    "F_align": "the direction of the internal change",
}
_KEY_TITLES = {"answer": "true answer", "by": "whose confidence"}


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
        blocks = _blocks(table, chart, models, PAGE)
        note = _note(blocks, chart, names, coverage)
        bar = [_COLOUR_BAR] if isinstance(chart, Heatmaps) else []
        # Only a heatmap of some 25 models or more is too wide for a page.
        for width in (COLUMN, max(PAGE, *(block.least_width for block in blocks))):
            blocks = [replace(block, figure_width=width) for block in blocks]
            key, foot = _Key(styles, series, width), wrapped(note, width - 0.15, TINY, " ")
            heights = [block.height for block in blocks] + bar
            height = sum(heights) + key.height + 0.85 * text_height(foot) + 0.05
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
            _colour_bar(areas[-1], table, chart, width)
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
    full = all(block.fitting and block.across * block.down == len(block.panels) for block in blocks)
    return full and sum(block.down for block in blocks) <= 2 and height <= _TALLEST_COLUMN


def _styled() -> Any:
    """A user's part matplotlibrc must not change the sizes, nor send text through LaTeX."""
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
    written = drawable(
        [*names.values(), *(text for part in cells.values() for text in part.values())]
    )
    table = table.copy()
    for column, part in cells.items():
        known = {cell: written[text] for cell, text in part.items()} | names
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


def _blocks(table: pd.DataFrame, chart: Chart, models: Sequence[str], width: float) -> list[Block]:
    keys = chart.panel_columns
    parts: dict[Any, pd.DataFrame] = (
        dict(iter(table.groupby(keys, sort=False))) if keys else {(): table}
    )
    if len(keys) == 1:
        parts = {(title,): parts[title,] for title in ordered((key for (key,) in parts), models)}
    if isinstance(chart, Heatmaps) and chart.halves:
        parts = _halved(parts, chart, keys[0], models)
    panels = {key: _panel(part, key, table, chart, models) for key, part in parts.items()}
    if isinstance(chart, Heatmaps | Dots):
        whole = [_panel(table, (), table, chart, models)] if isinstance(chart, Dots) else []
        grids = _with_the_same_categories(list(panels.values()), whole)
        # A signal against the attribution stands beside the same against its size.
        by_size = sum(key[-1].endswith("|") for key in parts if key and isinstance(key[-1], str))
        options: dict[str, Any] = {
            "together": 2 if 2 * by_size == len(parts) else 1,
            "least_across": min(len(grids), 2),
            "shared": "x" if isinstance(chart, Dots) and chart.limits else None,
        }
        return [Block(part, width, **options) for part in grids]
    shared: Any = "y" if isinstance(chart, Lines) and chart.shared_y else None
    firsts = list(dict.fromkeys(key[0] for key in parts)) if len(keys) == 2 else []
    if len(firsts) > 1 and len(parts) >= _LEAST_HEADED * len(firsts):
        return [
            Block(
                [
                    _panel(part, key[1:], table, chart, models)
                    for key, part in parts.items()
                    if key[0] == first
                ],
                width,
                heading=str(first),
                shared=shared,
            )
            for first in firsts
        ]
    leading = {key[:-1] for key in parts}
    together = len(parts) // len(leading) if len(keys) > 1 and len(parts) % len(leading) == 0 else 1
    return [Block(list(panels.values()), width, shared=shared, together=together)]


def _panel(
    part: pd.DataFrame, key: Any, table: pd.DataFrame, chart: Chart, models: Sequence[str]
) -> Panel:
    label = chart.value_label.format_map(part.iloc[0])
    x_label = chart.x_label.format_map(part.iloc[0]) if isinstance(chart, Plot) else label
    common: dict[str, Any] = {
        "table": part,
        "title": tuple(str(name) for name in key if name != x_label),
    }
    match chart:
        case Heatmaps():
            rows, columns = (_names(part[name], models) for name in (chart.row, chart.column))
            if "half" in part:
                rows = columns = ordered([*rows, *columns], models)
                common["joint"] = "    "
            cell = max(widest(marks.cell_texts(part, chart), TINY) + 0.02, 0.19)
            # Where the order of a pair makes no difference, neither side is the surrogate.
            unordered = "half" in part or (chart.halves and _is_symmetric(part, chart))
            x_label, y_label = ("", "") if unordered else (chart.column, chart.row)
            height = 0.16 if len(rows) > 3 else 0.3
            shape: Any = {"width": max(cell * len(columns), 1.05), "height": height}
            return Panel(
                **common, x_label=x_label, y_label=y_label, rows=rows, columns=columns, **shape
            )
        case Dots():
            names = set(part[chart.category].map(str))
            rows = [name for name in _names(table[chart.category], models) if name in names]
            height = 0.09 + 0.04 * (table[chart.series].nunique() if chart.series else 1)
            return Panel(**common, x_label=label, y_label="", rows=rows, width=1.1, height=height)
        case Plot():
            height = 0.85 if isinstance(chart, Scatter) else 0.75
            return Panel(**common, x_label=x_label, y_label=label, width=1.2, height=height)
    raise TypeError(f"{type(chart).__name__} cannot be drawn")


def _names(column: pd.Series, models: Sequence[str]) -> list[str]:
    return [str(value) for value in ordered(column.unique(), models)]


def _with_the_same_categories(panels: Sequence[Panel], more: Sequence[Panel]) -> list[list[Panel]]:
    """A panel that has most of the categories of another, or of one of `more`, takes them all and
    leaves some empty. So does a panel of dots that would otherwise stand alone."""

    def size(panel: Panel) -> int:
        return len(panel.rows) * max(len(panel.columns), 1)

    grids: dict[tuple[tuple[str, ...], ...], list[Panel]] = {}
    for panel in panels:
        alone = not panel.columns and [other.rows for other in panels].count(panel.rows) == 1
        hosts = (
            other
            for other in (*panels, *more)
            if {*panel.rows} <= {*other.rows}
            and {*panel.columns} <= {*other.columns}
            and (alone or 2 * size(panel) > size(other))
        )
        host = max(hosts, key=size)
        shape: Any = {"width": max(panel.width, host.width), "height": host.height}
        widened = replace(panel, rows=host.rows, columns=host.columns, **shape)
        grids.setdefault((tuple(host.rows), tuple(host.columns)), []).append(widened)
    return list(grids.values())


def _halved(
    parts: dict[Any, pd.DataFrame], chart: Heatmaps, key: str, models: Sequence[str]
) -> dict[Any, pd.DataFrame]:
    place = {name: index for index, name in enumerate(models)}
    for codes in chart.halves:
        lower, upper = ((printed(key, code),) for code in codes)
        if not all(half in parts and _is_symmetric(parts[half], chart) for half in (lower, upper)):
            continue
        both = pd.concat([parts[lower].assign(half=1), parts[upper].assign(half=-1)])
        side = np.sign(both[chart.row].map(place) - both[chart.column].map(place))
        title = (f"◣ {lower[0]}", f"◥ {upper[0]}")
        parts = {
            title if half == lower else half: part for half, part in parts.items() if half != upper
        }
        parts[title] = both[side == both["half"]]
    return parts


def _is_symmetric(table: pd.DataFrame, chart: Heatmaps) -> bool:
    grid = table.pivot_table(chart.value, chart.row, chart.column)
    return grid.index.equals(grid.columns) and np.allclose(grid, grid.T, atol=1e-5, equal_nan=True)


def _colour_bar(area: SubFigure, table: pd.DataFrame, chart: Heatmaps, width: float) -> None:
    scale, side = marks.colour_scale(table, chart), (width - 2) / 2
    axes = area.add_subplot(area.add_gridspec(1, 3, width_ratios=[side, 2, side])[1])
    beyond = "max" if table[chart.value].max() > scale.get_clim()[1] else "neither"
    label = typeset(chart.value_label.format_map(table.iloc[0]))
    area.colorbar(scale, axes, orientation="horizontal", label=label, extend=beyond)


class _Key:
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
        return self.rows * max(map(text_height, self.labels)) + title + 0.12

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


def _note(
    blocks: Sequence[Block], chart: Chart, names: Mapping[str, str], coverage: Coverage | None
) -> str:
    panels, notes = [panel for block in blocks for panel in block.panels], []
    if isinstance(chart, Lines | Dots) and chart.band in BANDS:
        ends = (panel.table.get(chart.band[0]) for panel in panels)
        if any(end is not None and end.notna().any() for end in ends):
            marked = "Bars show" if isinstance(chart, Dots) else "Shading shows"
            notes.append(f"{marked} {BANDS[chart.band]}.")
    if isinstance(chart, Scatter) and any(marks.is_contoured(panel, chart) for panel in panels):
        notes.append("Contours enclose 50% and 90% of the points.")
    if isinstance(chart, Heatmaps) and any(
        text.endswith("*") for panel in panels for text in marks.cell_texts(panel.table, chart)
    ):
        notes.append(f"* The pair shares less than {LOW_COVERAGE:.0%} of its cases.")
    if isinstance(chart, Heatmaps) and any(
        "r" in panel.table and (panel.table["r"] < 0).any() for panel in panels
    ):
        notes.append("− The pair is inverted: its r is negative.")
    if isinstance(chart, Heatmaps):
        notes += _heatmap_notes(panels)
    if coverage and coverage.scope:
        (scope,) = drawable([coverage.scope]).values()
        models = ", ".join(names[name] for name in coverage.shares)
        # A heatmap's axes name its models.
        notes.append(f"Task: {scope}." + ("" if panels[0].columns else f" Models: {models}."))
    if coverage and not coverage.is_whole:
        notes.append(_coverage_note(coverage, names))
    return " ".join(notes)


def _heatmap_notes(panels: Sequence[Panel]) -> list[str]:
    """Only of what is drawn."""
    titles = {title.lstrip("◣◥ ") for panel in panels for title in panel.title}
    notes = [f"{metric}: {meaning}." for metric, meaning in _MEANINGS.items() if metric in titles]
    if any("half" in panel.table for panel in panels):
        notes.append("◣ is below the diagonal, and ◥ above it.")
    return [*notes, "A grey cell has no value."]


def _coverage_note(coverage: Coverage, names: Mapping[str, str]) -> str:
    def percent(share: float) -> str:
        # Rounded down, so that only full coverage reads 100%.
        return "none" if math.isnan(share) else f"{math.floor(share * 1000 + 1e-9) / 10:g}%"

    short = {name: part for name, part in coverage.shares.items() if any(s != 1 for s in part)}
    entries = [f"{names[name]} {'/'.join(map(percent, part))}" for name, part in short.items()]
    if len(short) < len(coverage.shares):
        entries.append("the others 100%" if short else "100% for every model")
    what = "prompts/ablations" if max(map(len, coverage.shares.values())) > 1 else "prompts"
    note = f"Coverage, the share of {what} with log-odds: {', '.join(entries)}."
    if partial := ", ".join(names[name] for name in coverage.system_only):
        note += f" The first release's ablations of {partial} are of the system prompt only."
    return note
