"""Draws the data of one panel. Series differ in marker and dash as well as in colour."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PathCollection
from matplotlib.colors import Normalize
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from jaxfid.analyses.charts import Chart, Dots, Heatmaps, Lines, Scatter
from jaxfid.metrics.digits import decimals
from jaxfid.report.lettering import outline_of

LOW_COVERAGE = 0.95

#: Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MARKERS = "osD^vPX<>*hp"
_DASHES = ["-", "--", "-.", ":"]

Styles = Mapping[Any, dict[str, Any]]


@dataclass
class Panel:
    """Drawn axes, their size in inches, and the text that is to stand around them.

    `rows` and `columns` name categories, which lie at 0, 1, 2 and so on.
    """

    axes: Axes
    width: float
    height: float
    x_label: str
    y_label: str
    rows: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    title: str = ""


def ordered(column: pd.Series, models: Sequence[str]) -> list[Any]:
    """A column's values: models in the study's order, and anything else as it comes."""
    values = list(column.unique())
    return [name for name in models if name in values] if set(values) <= set(models) else values


def styles_for(series: Sequence[Any], joined: bool) -> Styles:
    looks = zip(series, cycle(_COLOURS), cycle(_MARKERS), cycle(_DASHES if joined else [""]))
    return {name: {"color": c, "marker": m, "linestyle": d} for name, c, m, d in looks}


def colour_scale(table: pd.DataFrame, chart: Heatmaps) -> ScalarMappable:
    reach = max(table[chart.value].abs().max(), 1e-9)
    colours = matplotlib.colormaps["viridis" if chart.centre is None else "RdBu_r"]
    limits = Normalize(*chart.limits or (-reach, reach))
    return ScalarMappable(limits, colours.with_extremes(bad="#f2f2f2"))


def heatmap(
    axes: Axes, table: pd.DataFrame, chart: Heatmaps, models: Sequence[str], scale: ScalarMappable
) -> Panel:
    rows, columns = (ordered(table[key], models) for key in (chart.row, chart.column))
    y = pd.Index(rows).get_indexer(table[chart.row])
    x = pd.Index(columns).get_indexer(table[chart.column])
    values, grid = table[chart.value].to_numpy(float), np.full((len(rows), len(columns)), np.nan)
    grid[y, x] = values
    edges = (np.arange(len(names) + 1) - 0.5 for names in (columns, rows))
    low, high = scale.get_clim()
    axes.pcolormesh(*edges, grid, cmap=scale.get_cmap(), vmin=low, vmax=high)
    light = scale.to_rgba(values)[:, :3] @ (0.3, 0.59, 0.11) > 0.5
    thin = table["coverage"] < LOW_COVERAGE if "coverage" in table else [False] * len(table)
    texts = [
        f"{value:.{decimals(value) if abs(value) < 10 else 0}f}{'*' if starred else ''}"
        for value, starred in zip(values, thin, strict=True)
    ]
    # Hundreds of numbers are drawn far faster as one collection of outlines than as text.
    numbers = PathCollection(
        [outline_of(text, 7.5) for text in texts],
        offsets=np.column_stack([x, y]),
        offset_transform=axes.transData,
        transform=axes.figure.dpi_scale_trans,
        facecolors=np.where(light, "black", "white"),
        linewidths=0,
    )
    axes.add_collection(numbers, autolim=False)
    axes.set_axis_off()
    axes.invert_yaxis()
    cell = max(0.38, 0.07 * max(map(len, texts)))
    width, height = max(cell * len(columns), 1.4), max(0.26 * len(rows), 0.9)
    return Panel(axes, width, height, chart.column, chart.row, _texts(rows), _texts(columns))


def dots(axes: Axes, table: pd.DataFrame, chart: Dots, styles: Styles, order: list[Any]) -> Panel:
    order = [name for name in order if name in set(table[chart.category])]
    offsets = np.linspace(-0.5, 0.5, len(styles) + 2)[1:-1]
    for offset, (own, style) in zip(offsets, _series(table, chart.series, styles), strict=True):
        places = pd.Index(order).get_indexer(own[chart.category]) + offset
        axes.plot(own[chart.value].to_numpy(), places, **style, markersize=4.5)
        if band := _band(own, chart):
            axes.hlines(places, band[0], band[1], color=style["color"], linewidth=1)
    low, high = axes.get_xlim()
    axes.set(xlim=(min(low, -0.04), max(high, 1.04)), ylim=(len(order) - 0.5, -0.5))
    axes.hlines(np.arange(1, len(order)) - 0.5, *axes.get_xlim(), color="#eeeeee", linewidth=0.8)
    _numbered(axes)
    axes.yaxis.set_visible(False)
    height = max((0.14 + 0.07 * len(styles)) * len(order), 0.6)
    return Panel(axes, 2.2, height, chart.value_label, "", _texts(order))


def lines(axes: Axes, table: pd.DataFrame, chart: Lines, styles: Styles) -> Panel:
    table = table.dropna(subset=chart.x).sort_values(chart.x)
    for own, style in _series(table, chart.series, styles):
        x, y = own[chart.x].to_numpy(float), own[chart.value].to_numpy(float)
        every, steps = max(len(own) // 8, 1), "steps-mid" if chart.steps else "default"
        axes.plot(x, y, **style, markevery=every, markersize=3.5, linewidth=1.2, drawstyle=steps)
        band = _band(own, chart)
        if band and len(own) > 4:
            axes.fill_between(x, band[0], band[1], color=style["color"], alpha=0.13, linewidth=0)
        elif band:
            axes.vlines(x, band[0], band[1], color=style["color"], alpha=0.5)
    if chart.log_x:
        axes.set_xscale("log")
    _numbered(axes)
    if chart.log_x:
        axes.set_xticks(_spaced(np.unique(table[chart.x])))
        axes.xaxis.set_minor_locator(NullLocator())
    elif pd.api.types.is_integer_dtype(table[chart.x]):
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if pd.api.types.is_integer_dtype(table[chart.value]):
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    return Panel(axes, 2.4, 1.8, chart.x_label, chart.value_label)


def scatter(axes: Axes, table: pd.DataFrame, chart: Scatter, styles: Styles) -> Panel:
    crowded = len(table) > 600
    look: dict[str, Any] = {"markeredgewidth": 0, "rasterized": crowded}
    look |= {"markersize": 2.5, "alpha": 0.3} if crowded else {"markersize": 5, "alpha": 0.8}
    for own, style in _series(table, chart.series, styles):
        axes.plot(own[chart.x].to_numpy(float), own[chart.value].to_numpy(float), **style | look)
    if chart.diagonal:
        axes.plot([0, 1], [0, 1], color="#999999", linewidth=0.8, zorder=0)
    _numbered(axes)
    return Panel(axes, 2.4, 1.8, chart.x_label, chart.value_label)


def _texts(values: Sequence[Any]) -> list[str]:
    return [str(value) for value in values]


def _series(
    table: pd.DataFrame, series: str | None, styles: Styles
) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    for name, style in styles.items():
        yield (table[table[series] == name] if series else table), style


def _band(table: pd.DataFrame, chart: Chart) -> list[np.ndarray]:
    return [table[key].to_numpy(float) for key in chart.band if key in table]


def _numbered(axes: Axes) -> None:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        axis.set_major_formatter(FuncFormatter(lambda number, _: _compact(number)))


def _spaced(sizes: np.ndarray) -> list[float]:
    """Those of the sorted sizes whose labels have room on a log scale."""
    gap, kept = np.log(sizes[-1] / sizes[0]) / 6, [sizes[0]]
    for size in sizes[1:]:
        if np.log(size / kept[-1]) >= gap:
            kept.append(size)
    return kept


def _compact(number: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M")):
        if number >= size:
            return f"{number / size:.3g}{suffix}"
    return f"{round(number, 12) + 0:g}"
