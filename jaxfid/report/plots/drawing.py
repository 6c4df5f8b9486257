"""A whole figure: its panels in a grid, a key, and a note on what they show."""

import io
import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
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
    LINE,
    SIZE,
    SMALL,
    TINY,
    Grid,
    Panel,
    font_family,
    text_height,
    typeset,
    widest,
    wrapped,
)
from jaxfid.report.text import drawable

DPI = 300
#: In inches: one column of a two-column paper, and the width of its page.
COLUMN, PAGE = 3.25, 6.75
#: A figure that would be taller in one column takes the page's width.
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
    "legend.frameon": False,
    "legend.borderaxespad": 0.6,
    "legend.borderpad": 0,
    "legend.labelspacing": 0.3,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
    "legend.handlelength": 2.2,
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
        panels, whole = _panels(table, chart, models), _panel(table, (), chart, models)
        note = _note(panels, chart, names, coverage)
        least_width, bar = 1.1 if isinstance(chart, Dots) else 1.2, 0.0
        if isinstance(chart, Heatmaps):
            cell = max(widest(marks.cell_texts(table, chart), TINY) + 0.02, 0.19)
            least_width, bar = max(cell * len(whole.columns), 1.05), _COLOUR_BAR
        for width in (COLUMN, PAGE):
            # Only a heatmap of some 25 models or more is too wide for a page.
            grid = Grid(panels, whole, chart, width, least_width)
            key, key_height = _key(styles, series, width)
            foot = wrapped(note, grid.width - 0.15, TINY, " ")
            height = grid.height + key_height + bar + 0.85 * text_height(foot) + 0.05
            is_full = len(panels) in (grid.across, 2 * grid.across)
            if grid.width == COLUMN and is_full and height <= _TALLEST_COLUMN:
                break
        if not bar and _TALLEST < height < 1.25 * _TALLEST:
            height = _TALLEST

        figure = Figure((grid.width, height), DPI, layout="constrained")
        scale = marks.colour_scale(table, chart) if isinstance(chart, Heatmaps) else None
        for axes, panel in grid.place(figure):
            marks.KINDS[type(chart)](axes, panel, chart, scale or styles)
        if scale:
            figure.colorbar(
                scale,
                ax=figure.axes,
                location="bottom",
                shrink=2.4 / grid.width,
                pad=0.1 / height,
                aspect=25,
                label=typeset(chart.value_label),
                extend="max" if table[chart.value].max() > scale.get_clim()[1] else "neither",
            )
        if series:
            mark: Any = Patch if isinstance(chart, Histograms) else partial(Line2D, [], [])
            figure.legend(handles=[mark(**style) for style in styles.values()], **key)
        if foot:
            left = 0.05 / grid.width
            figure.supxlabel(typeset(foot), x=left, ha="left", size=TINY, color="#444444")
    return figure


def _small(image: Image.Image) -> Image.Image:
    """At half the size, in 256 colours."""
    small = image.reduce(2).quantize(method=Image.Quantize.FASTOCTREE)
    palette, paper = small.getpalette() or [], 3 * small.tobytes()[0]
    # The background was averaged with the palest greys, and would show as a box on the page.
    palette[paper : paper + 3] = [255] * 3
    small.putpalette(palette)
    return small


def _styled() -> Any:
    """A user's part matplotlibrc must not change the sizes, nor send text through LaTeX."""
    usual = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    return matplotlib.rc_context(usual | _STYLE | {"font.family": font_family()})


def _in_print(
    table: pd.DataFrame, chart: Chart, names: Mapping[str, str]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The lines to draw, with all text as it is to be drawn; and the models' names."""
    spelled, table = drawable(names.values()), table.copy()
    names = {name: spelled[short] for name, short in names.items()}
    for column in table.select_dtypes(exclude="number"):
        texts = (cell for cell in table[column].unique() if isinstance(cell, str))
        cells = {cell: printed(column, cell) for cell in texts if cell not in names}
        # The models come first, so that each has the same spelling in every figure.
        spelled = drawable([*names.values(), *cells.values()])
        known = {cell: spelled[text] for cell, text in cells.items()} | names
        table[column] = table[column].map(lambda cell, known=known: known.get(cell, cell))
    return table[_to_draw(table, chart)], names


def _to_draw(table: pd.DataFrame, chart: Chart) -> pd.Series:
    """A curve keeps its lines without a value, so that it is not drawn across them."""
    known = table[chart.value].notna()
    if not isinstance(chart, Lines):
        return known
    curves = [table[key] for key in (*chart.panel_columns, chart.series) if key]
    return known | (known.groupby(curves).transform("any").eq(True) if curves else known.any())


def _panels(table: pd.DataFrame, chart: Chart, models: Sequence[str]) -> list[Panel]:
    keys = chart.panel_columns
    parts: dict[Any, pd.DataFrame] = (
        dict(iter(table.groupby(keys, sort=False))) if keys else {(): table}
    )
    if len(keys) == 1:
        parts = {(title,): parts[title,] for title in ordered((key for (key,) in parts), models)}
    if isinstance(chart, Heatmaps) and chart.halves:
        parts = _halved(parts, chart, keys[0], models)
    return [_panel(part, key, chart, models) for key, part in parts.items()]


def _panel(table: pd.DataFrame, key: Any, chart: Chart, models: Sequence[str]) -> Panel:
    def categories(*columns: str) -> list[str]:
        return list(map(str, ordered(table[list(columns)].to_numpy().ravel(), models)))

    label, title = chart.value_label.format_map(table.iloc[0]), tuple(map(str, key))
    if isinstance(chart, Plot):
        x_label = chart.x_label.format_map(table.iloc[0])
        return Panel(table, tuple(part for part in title if part != x_label), x_label, label)
    if isinstance(chart, Dots):
        return Panel(table, title, label, "", categories(chart.category))
    assert isinstance(chart, Heatmaps)
    rows, columns = categories(chart.row), categories(chart.column)
    if chart.halves:
        rows = columns = categories(chart.row, chart.column)
    # Where the order of a pair makes no difference, neither side is the surrogate.
    if "half" in table or (chart.halves and _is_symmetric(table, chart)):
        return Panel(table, title, "", "", rows, columns)
    return Panel(table, title, chart.column, chart.row, rows, columns)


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


def _key(styles: marks.Styles, series: str | None, width: float) -> tuple[dict[str, Any], float]:
    """The legend's arguments and its height."""
    if not series:
        return {}, 0
    labels = [wrapped(str(name), width - 0.6, SMALL) for name in styles]
    widths, title = [widest([label]) + 0.36 for label in labels], _KEY_TITLES.get(series)
    fitting = len(labels) if sum(widths) < width - 0.1 else int((width - 0.1) / max(widths))
    rows = math.ceil(len(labels) / max(fitting, 1))
    key = {"labels": list(map(typeset, labels)), "title": title, "loc": "outside upper center"}
    height = rows * max(map(text_height, labels)) + (LINE if title else 0) + 0.12
    return key | {"ncols": math.ceil(len(labels) / rows)}, height


def _note(
    panels: Sequence[Panel], chart: Chart, names: Mapping[str, str], coverage: Coverage | None
) -> str:
    """Only of what is drawn."""
    table, notes = pd.concat([panel.table for panel in panels]), []
    if isinstance(chart, Lines | Dots) and table.filter(chart.band).notna().any(axis=None):
        marked = "Bars show" if isinstance(chart, Dots) else "Shading shows"
        notes.append(f"{marked} {BANDS[chart.band]}.")
    if isinstance(chart, Scatter) and any(marks.is_contoured(panel, chart) for panel in panels):
        notes.append("Contours enclose 50% and 90% of the points.")
    if isinstance(chart, Heatmaps):
        if "coverage" in table and (table["coverage"] < LOW_COVERAGE).any():
            notes.append(f"* The pair shares less than {LOW_COVERAGE:.0%} of its cases.")
        if "r" in table and (table["r"] < 0).any():
            notes.append("− The pair is inverted: its r is negative.")
        titles = {title.lstrip("◣◥ ") for panel in panels for title in panel.title}
        notes += [f"{name}: {meaning}." for name, meaning in _MEANINGS.items() if name in titles]
        if "half" in table:
            notes.append("◣ is below the diagonal, and ◥ above it.")
        notes.append("A grey cell has no value.")
    if coverage and coverage.scope:
        (scope,) = drawable([coverage.scope]).values()
        models = ", ".join(names[name] for name in coverage.shares)
        # A heatmap's axes name its models.
        notes.append(f"Task: {scope}." + ("" if panels[0].columns else f" Models: {models}."))
    if coverage and not coverage.is_whole:
        notes.append(_coverage_note(coverage, names))
    return " ".join(notes)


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
