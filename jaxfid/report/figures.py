"""Draws an analysis's chart. Series differ in marker and dash as well as in colour."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from jaxfid.analyses.charts import Chart, Dots, Heatmaps, Lines, Scatter

#: Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MARKERS = "osD^vPX<>*hp"
_DASHES = ["-", "--", "-.", ":"]
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,
    "pdf.fonttype": 42,
}
_PAGE_INCHES = 13
_LOW_COVERAGE = 0.95

Styles = Mapping[Any, dict[str, Any]]


def render(table: pd.DataFrame, chart: Chart, names: Mapping[str, str]) -> dict[str, bytes]:
    """The figure as `png` and `pdf`. `names` shortens the models' names, and orders them."""
    texts = table.select_dtypes(exclude="number").columns
    table = table.assign(**{c: table[c].map(lambda x: names.get(x, x)) for c in texts})
    table = table.dropna(subset=chart.value)
    files = {}
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = _figure(table, chart, list(names.values()))
        for ending, metadata in (("png", None), ("pdf", {"CreationDate": None})):
            sink = io.BytesIO()
            figure.savefig(sink, format=ending, dpi=110, metadata=metadata)
            figure.set_layout_engine("none")
            files[ending] = sink.getvalue()
    return files


def _ordered(column: pd.Series, models: list[str]) -> list[Any]:
    values = list(column.unique())
    return [name for name in models if name in values] if set(values) <= set(models) else values


def _figure(table: pd.DataFrame, chart: Chart, models: list[str]) -> Figure:
    keys = [chart.panel] if isinstance(chart.panel, str) else list(chart.panel)
    panels = list(table.groupby(keys, sort=False)) if keys else [((), table)]
    series = getattr(chart, "series", None)
    looks = zip(cycle(_COLOURS), cycle(_MARKERS), cycle(_DASHES))
    styles = {
        name: {"color": colour, "marker": marker, "linestyle": dash}
        for name, (colour, marker, dash) in zip(
            _ordered(table[series], models) if series else [None], looks, strict=False
        )
    }
    width, height = _panel_inches(table, chart, len(panels))
    rows = math.ceil(len(panels) / max(int(_PAGE_INCHES / width), 1))
    columns = math.ceil(len(panels) / rows)
    legend_columns = min(len(styles), max(int(columns * width / 2.2), 2))
    legend_inches = 0.22 * math.ceil(len(styles) / legend_columns) + 0.2 if series else 0
    size = (max(columns * width + 0.6, 5.5), rows * height + legend_inches + 0.2)
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, sharey=getattr(chart, "shared_y", False))
    label = chart.value_label.format_map(table.iloc[0])
    for axes, (title, lines) in zip(grid.flat, panels, strict=False):
        axes.set_title(textwrap.fill(" · ".join(map(str, title)), 34, break_on_hyphens=False))
        if isinstance(chart, Heatmaps):
            mesh = _heatmap(axes, lines, chart, models, _colour_limits(table, chart))
        elif isinstance(chart, Dots):
            _dots(axes, lines, chart, styles, _ordered(table[chart.category], models))
            axes.set_xlabel(label)
        elif isinstance(chart, Lines | Scatter):
            (_lines if isinstance(chart, Lines) else _scatter)(axes, lines, chart, styles)
            axes.set(xlabel=chart.x_label, ylabel=label)
    for axes in grid.flat[len(panels) :]:
        axes.set_visible(False)
    if isinstance(chart, Heatmaps):
        if "coverage" in table and (table["coverage"] < _LOW_COVERAGE).any():
            label += f"\n* on less than {_LOW_COVERAGE:.0%} of the cases"
        beyond = table[chart.value].max() > mesh.norm.vmax
        figure.colorbar(
            mesh, ax=grid, label=label, shrink=0.9 / rows, extend="max" if beyond else "neither"
        )
    if series:
        _legend(figure, styles, series, isinstance(chart, Lines), legend_columns)
    return figure


def _legend(figure: Figure, styles: Styles, title: str, lines: bool, columns: int) -> None:
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], **s | ({} if lines else {"linestyle": ""})) for s in styles.values()]
    labels = [str(name) for name in styles]
    figure.legend(
        handles, labels, title=title, loc="outside lower center", ncols=columns, frameon=False
    )


def _panel_inches(table: pd.DataFrame, chart: Chart, panels: int) -> tuple[float, float]:
    def margin(column: str) -> float:
        return 0.07 * table[column].astype(str).str.len().max()

    if isinstance(chart, Heatmaps):
        width = max(0.33 * table[chart.column].nunique(), 1.3) + margin(chart.row) + 0.3
        height = max(0.26 * table[chart.row].nunique(), 0.9) + 0.65 * margin(chart.column) + 0.7
        return width, height
    if isinstance(chart, Dots):
        each = 0.14 + 0.07 * (table[chart.series].nunique() if chart.series else 1)
        return 2.5 + margin(chart.category), 1.1 + each * table[chart.category].nunique()
    return (5.5, 3.6) if panels == 1 else (3.1, 2.5)


def _colour_limits(table: pd.DataFrame, chart: Heatmaps) -> tuple[float, float]:
    reach = max(table[chart.value].abs().max(), 1e-9)
    return chart.limits or (-reach, reach)


def _heatmap(
    axes: Axes, lines: pd.DataFrame, chart: Heatmaps, models: list[str], limits: tuple[float, float]
) -> Any:
    rows, columns = (_ordered(lines[key], models) for key in (chart.row, chart.column))
    grid = lines.pivot(index=chart.row, columns=chart.column, values=chart.value)
    colours = matplotlib.colormaps["viridis" if chart.centre is None else "RdBu_r"]
    mesh = axes.imshow(
        grid.loc[rows, columns].to_numpy(float),
        cmap=colours.with_extremes(bad="#f2f2f2"),
        vmin=limits[0],
        vmax=limits[1],
        aspect="auto",
        interpolation="nearest",
    )
    small = max(len(rows), len(columns)) > 6
    for line in lines.to_dict("records"):
        value = line[chart.value]
        light = np.dot(mesh.to_rgba(value)[:3], (0.3, 0.59, 0.11)) > 0.5
        text = f"{value:.2f}" if abs(value) < 10 else f"{value:.0f}"
        axes.text(
            columns.index(line[chart.column]),
            rows.index(line[chart.row]),
            (text.replace("0.", ".") if small else text)
            + "*" * (line.get("coverage", 1) < _LOW_COVERAGE),
            color="black" if light else "white",
            fontsize=7.5 if small else 9,
            ha="center",
            va="center",
            in_layout=False,
        )
    axes.set_xticks(range(len(columns)), columns, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(rows)), rows)
    axes.tick_params(length=0, labelsize=8)
    axes.spines[:].set_visible(False)
    axes.set(xlabel=chart.column, ylabel=chart.row)
    return mesh


def _each_series(
    lines: pd.DataFrame, series: str | None, styles: Styles
) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    for name, style in styles.items():
        yield (lines[lines[series] == name] if series else lines), style


def _band(lines: pd.DataFrame, chart: Chart) -> list[np.ndarray]:
    return [lines[key].to_numpy(float) for key in chart.band if key in lines]


def _dots(axes: Axes, lines: pd.DataFrame, chart: Dots, styles: Styles, order: list[Any]) -> None:
    order = [name for name in order if name in set(lines[chart.category])]
    offsets = np.linspace(-0.4, 0.4, len(styles) + 2)[1:-1]
    for offset, (own, style) in zip(
        offsets, _each_series(lines, chart.series, styles), strict=True
    ):
        places = np.array([order.index(name) for name in own[chart.category]]) + offset
        axes.plot(own[chart.value], places, **style | {"linestyle": ""}, markersize=4.5)
        if band := _band(own, chart):
            axes.hlines(places, band[0], band[1], color=style["color"], linewidth=1)
    axes.set_yticks(range(len(order)), order, fontsize=8)
    axes.set_ylim(len(order) - 0.5, -0.5)
    low, high = axes.get_xlim()
    axes.set_xlim(min(low, -0.03), max(high, 1.03))
    axes.grid(axis="x", color="#e6e6e6")
    axes.set_axisbelow(True)


def _lines(axes: Axes, lines: pd.DataFrame, chart: Any, styles: Styles) -> None:
    for own, style in _each_series(lines.sort_values(chart.x), chart.series, styles):
        x, steps = own[chart.x].to_numpy(float), "steps-mid" if chart.steps else "default"
        every = max(len(own) // 8, 1)
        axes.plot(x, own[chart.value], **style, markersize=3.5, markevery=every, drawstyle=steps)
        band = _band(own, chart)
        if band and len(own) > 4:
            axes.fill_between(x, band[0], band[1], color=style["color"], alpha=0.13, linewidth=0)
        elif band:
            axes.vlines(x, band[0], band[1], color=style["color"], alpha=0.5)
    if chart.log_x:
        axes.set_xscale("log")
        sizes = np.unique(lines[chart.x])
        if len(sizes) <= 6:
            axes.set_xticks(sizes)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: _compact(x)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    elif pd.api.types.is_integer_dtype(lines[chart.x]):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)


def _compact(number: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M")):
        if number >= size:
            return f"{number / size:.3g}{suffix}"
    return f"{number:g}"


def _scatter(axes: Axes, lines: pd.DataFrame, chart: Any, styles: Styles) -> None:
    crowded = len(lines) > 300
    look = {"linestyle": "", "markeredgewidth": 0, "rasterized": crowded}
    look |= {"markersize": 2.5, "alpha": 0.3} if crowded else {"markersize": 5, "alpha": 0.8}
    for own, style in _each_series(lines, chart.series, styles):
        axes.plot(own[chart.x], own[chart.value], **style | look)
    if chart.diagonal:
        axes.plot([0, 1], [0, 1], color="#999999", linewidth=0.8, zorder=0)
