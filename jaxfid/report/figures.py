"""An analysis's table as a figure: its panels, then a key and the coverage."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxfid.analyses.base import Coverage
from jaxfid.analyses.charts import Chart, Dots, Heatmaps, Lines, Scatter
from jaxfid.report import panels
from jaxfid.report.layout import PAD, Page
from jaxfid.report.lettering import LINE, SIZE, SMALL, height_of, width_of, wrapped
from jaxfid.report.scripts import drawable

_STYLE: Any = {
    "font.size": SIZE,
    "xtick.labelsize": SMALL,
    "ytick.labelsize": SMALL,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titley": 1.0,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "grid.color": "#eeeeee",
    "text.parse_math": False,
    "pdf.fonttype": 42,
}
_LEAST_WIDTH = 4.5
_FORMATS: dict[str, dict[str, Any]] = {
    "png": {"pil_kwargs": {"compress_level": 3}},
    "pdf": {"metadata": {"CreationDate": None}},
}


def render(
    table: pd.DataFrame, chart: Chart, names: Mapping[str, str], coverage: Coverage | None = None
) -> dict[str, bytes]:
    """The figure as `png` and `pdf`. `names` shortens the models' names, and orders them."""
    files = {}
    with matplotlib.rc_context(_STYLE):
        figure = draw(table, chart, names, coverage)
        for ending, options in _FORMATS.items():
            sink = io.BytesIO()
            figure.savefig(sink, format=ending, dpi=110, **options)
            files[ending] = sink.getvalue()
    return files


@matplotlib.rc_context(_STYLE)
def draw(
    table: pd.DataFrame, chart: Chart, names: Mapping[str, str], coverage: Coverage | None = None
) -> Figure:
    texts = table.select_dtypes(exclude="number").columns
    cells = (cell for column in texts for cell in table[column].unique() if isinstance(cell, str))
    # The models come first, so that each has the same spelling in every figure.
    spelled = drawable(names.values())
    names = {name: spelled[short] for name, short in names.items()}
    written = drawable([*names.values(), *(cell for cell in cells if cell not in names)]) | names
    table = table.assign(**{c: table[c].map(lambda x: written.get(x, x)) for c in texts})
    table, models = table.dropna(subset=chart.value), list(names.values())
    series = getattr(chart, "series", None)
    members = panels.ordered(table[series], models) if series else [None]
    styles = panels.styles_for(members, joined=isinstance(chart, Lines))
    page = Page(Figure())
    page.place(_panels(page.figure, table, chart, styles, models))
    page.width = max(page.width, _LEAST_WIDTH)
    notes = [_coverage_note(coverage, names)] if coverage else []
    if isinstance(chart, Heatmaps):
        _colour_bar(page, table, chart)
        if "coverage" in table and (table["coverage"] < panels.LOW_COVERAGE).any():
            notes.insert(0, f"* The pair shares less than {panels.LOW_COVERAGE:.0%} of its cases.")
    if series:
        _legend(page, styles, series)
    if notes:
        text = wrapped(" ".join(notes), page.width - 2 * PAD, SMALL)
        page.write(PAD, page.height, text, size=SMALL, color="#444444", va="top")
        page.height += height_of(text) + PAD / 2
    page.close()
    return page.figure


def _panels(
    figure: Figure, table: pd.DataFrame, chart: Chart, styles: panels.Styles, models: Sequence[str]
) -> list[panels.Panel]:
    keys = [chart.panel] if isinstance(chart.panel, str) else list(chart.panel)
    drawn = []
    for title, own in table.groupby(keys, sort=False) if keys else [((), table)]:
        panel = _panel(figure.add_axes((0, 0, 1, 1)), own, table, chart, styles, models)
        panel.title = " · ".join(map(str, title))
        for label in ("x_label", "y_label"):
            setattr(panel, label, getattr(panel, label).format_map(own.iloc[0]))
        drawn.append(panel)
    if isinstance(chart, Lines) and chart.shared_y:
        lows, highs = zip(*(panel.axes.get_ylim() for panel in drawn), strict=True)
        margin = 0.03 * (max(highs) - min(lows))
        for panel in drawn:
            panel.axes.set_ylim(min(lows) - margin, max(highs) + margin)
    if len(drawn) == 1 and isinstance(chart, Lines | Scatter):
        drawn[0].width, drawn[0].height = 4.8, 3.0
    return drawn


def _panel(
    axes: Axes,
    own: pd.DataFrame,
    table: pd.DataFrame,
    chart: Chart,
    styles: panels.Styles,
    models: Sequence[str],
) -> panels.Panel:
    # The page writes the labels; a fixed place stops matplotlib from searching for one.
    axes.xaxis.set_label_coords(0, 0)
    axes.yaxis.set_label_coords(0, 0)
    match chart:
        case Heatmaps():
            return panels.heatmap(axes, own, chart, models, panels.colour_scale(table, chart))
        case Dots():
            order = panels.ordered(table[chart.category], models)
            return panels.dots(axes, own, chart, styles, order)
        case Lines():
            return panels.lines(axes, own, chart, styles)
        case Scatter():
            return panels.scatter(axes, own, chart, styles)
    raise TypeError(f"{type(chart).__name__} cannot be drawn")


def _colour_bar(page: Page, table: pd.DataFrame, chart: Heatmaps) -> None:
    scale, axes = panels.colour_scale(table, chart), page.figure.add_axes((0, 0, 1, 1))
    beyond = "max" if table[chart.value].max() > scale.get_clim()[1] else "neither"
    label = chart.value_label.format_map(table.iloc[0])
    page.figure.colorbar(scale, axes, orientation="horizontal", label=label, extend=beyond)
    page.frame(axes, page.width / 2 - 1.5, page.height, 3, 0.12)
    page.height += 0.65


def _legend(page: Page, styles: panels.Styles, title: str) -> None:
    handles = [Line2D([], [], **style) for style in styles.values()]
    labels = [str(name) for name in styles]
    entry = max(map(width_of, labels)) + 0.65
    page.width = max(page.width, entry)
    rows = math.ceil(len(labels) / int(page.width / entry))
    page.figure.legend(
        handles,
        labels,
        title=title,
        loc="upper center",
        bbox_to_anchor=(page.width / 2, page.height),
        bbox_transform=page.inches,
        ncols=math.ceil(len(labels) / rows),
        frameon=False,
        borderaxespad=0,
        borderpad=0,
    )
    page.height += 1.2 * LINE * (rows + 1) + PAD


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
        note += f" The released ablations of {partial} are of the system prompt only."
    return note
