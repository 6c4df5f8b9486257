"""Draws the data of one panel. Series differ in marker and dash as well as in colour."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from jaxfid.core.digits import decimals, written
from jaxfid.paper.analyses.charts import (
    LOW_COVERAGE,
    Chart,
    Dots,
    Heatmaps,
    Histograms,
    Lines,
    Scatter,
    printed,
)
from jaxfid.report.plots.layout import SMALL, TINY, Panel, typeset

#: Okabe and Ito's palette, which colour-blind readers can tell apart. Its yellow is too pale.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555"]
_MARKERS = "osD^vPX<>*hp"
_DASHES = ["-", "--", "-.", ":"]
_HATCHES = ["", "////", "....", "xxxx"]
_RULE = "#e6e6e6"
#: From this many points on, a scatter is drawn as an image, under contours.
_CROWD = 400

Styles = Mapping[Any, dict[str, Any]]


def styles_for(series: Sequence[Any], chart: Chart) -> Styles:
    styles: dict[Any, dict[str, Any]] = {}
    lead = isinstance(chart, Lines) and chart.lead and printed(chart.series or "", chart.lead)
    if lead and lead in series:
        styles[lead] = {"color": "black", "marker": "o", "linewidth": 1.6, "zorder": 3}
    for index, name in enumerate(name for name in series if name not in styles):
        colour, lap = COLOURS[index % len(COLOURS)], index // len(COLOURS)
        if isinstance(chart, Histograms):
            hatch = _HATCHES[(index + lap) % len(_HATCHES)]
            styles[name] = {"facecolor": colour, "hatch": hatch, "edgecolor": "white", "lw": 0}
        else:
            dash = _DASHES[index % len(_DASHES)] if isinstance(chart, Lines) else ""
            marker = _MARKERS[index % len(_MARKERS)]
            styles[name] = {"color": colour, "marker": marker, "linestyle": dash}
    return styles


def colour_scale(table: pd.DataFrame, chart: Heatmaps) -> ScalarMappable:
    reach = max(table[chart.value].abs().max(), 1e-9)
    colours = matplotlib.colormaps["viridis" if chart.centre is None else "RdBu_r"]
    limits = Normalize(*chart.limits or (-reach, reach))
    # A diverging scale has a pale centre, which an empty cell must not resemble.
    empty = "#e4e4e4" if chart.centre is None else "#c8c8c8"
    return ScalarMappable(limits, colours.with_extremes(bad=empty))


def cell_texts(table: pd.DataFrame, chart: Heatmaps) -> list[str]:
    """As the paper writes them, with no zero before the point."""
    thin = table["coverage"] < LOW_COVERAGE if "coverage" in table else [False] * len(table)
    texts = []
    for value, starred in zip(chart.shown(table), thin, strict=True):
        if chart.centre is None and abs(value) < 1:
            places = decimals(abs(value))
        elif abs(value) < 10:
            places = 2
        else:
            places = 1 if abs(value) < 100 else 0
        digits = f"{abs(value):.{places}f}"
        sign = "−" if value < 0 and float(digits) else ""
        texts.append(sign + digits.removeprefix("0") + ("*" if starred else ""))
    return texts


def heatmap(axes: Axes, panel: Panel, chart: Heatmaps, scale: ScalarMappable) -> None:
    table, rows, columns = panel.table, panel.rows, panel.columns
    y = pd.Index(rows).get_indexer(table[chart.row].map(str))
    x = pd.Index(columns).get_indexer(table[chart.column].map(str))
    values, grid = chart.shown(table).to_numpy(), np.full((len(rows), len(columns)), np.nan)
    grid[y, x] = values
    edges = (np.arange(len(names) + 1) - 0.5 for names in (columns, rows))
    axes.grid(False)
    low, high = scale.get_clim()
    axes.pcolormesh(*edges, grid, cmap=scale.get_cmap(), vmin=low, vmax=high, ec="white", lw=0.3)
    light = scale.to_rgba(values)[:, :3] @ (0.3, 0.59, 0.11) > 0.5
    look: Any = {"ha": "center", "va": "center_baseline", "size": TINY, "parse_math": False}
    for across, down, text, is_light in zip(x, y, cell_texts(table, chart), light, strict=True):
        colour = "black" if is_light else "white"
        axes.add_artist(
            Text(across, down, text, color=colour, in_layout=False, clip_on=False, **look)
        )
    axes.spines[:].set_visible(False)
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))


def dots(axes: Axes, panel: Panel, chart: Dots, styles: Styles) -> None:
    offsets = np.linspace(-0.5, 0.5, len(styles) + 2)[1:-1]
    axes.update_datalim([(limit, 0) for limit in chart.limits or ()])
    for offset, (part, style) in zip(offsets, _series(panel, chart.series, styles), strict=True):
        places = pd.Index(panel.rows).get_indexer(part[chart.category].map(str)) + offset
        axes.plot(part[chart.value].to_numpy(float), places, **style)
        if band := _band(part, chart):
            # The bars of several dots in one row would hide them.
            alpha = 1 if part[chart.category].is_unique else 0.1
            axes.hlines(places, band[0], band[1], color=style["color"], linewidth=0.8, alpha=alpha)
    rules = [[(0, at - 0.5), (1, at - 0.5)] for at in range(1, len(panel.rows))]
    across = {"transform": axes.get_yaxis_transform(), "color": _RULE, "linewidth": 0.5}
    axes.add_collection(LineCollection(rules, zorder=1, **across), autolim=False)
    axes.set_ylim(len(panel.rows) - 0.5, -0.5)
    axes.grid(False, axis="y")
    _numbered(axes.xaxis)


def lines(axes: Axes, panel: Panel, chart: Lines, styles: Styles) -> None:
    for part, style in _series(panel, chart.series, styles):
        part = part.dropna(subset=chart.x).sort_values(chart.x)
        x, y = part[chart.x].to_numpy(float), part[chart.value].to_numpy(float)
        axes.plot(x, y, **style, markevery=max(len(part) // 8, 1))
        band = _band(part, chart)
        if band and np.isfinite(y).sum() > 1 and part[chart.x].is_unique:
            # Many bands at the usual strength would hide their curves.
            alpha = 0.18 if len(styles) <= 4 or "zorder" in style else 0.07
            axes.fill_between(x, band[0], band[1], color=style["color"], alpha=alpha, linewidth=0)
        elif band:
            axes.vlines(x, band[0], band[1], color=style["color"], alpha=0.25, linewidth=4)
    places = panel.table[chart.x].dropna()
    if chart.log_x:
        axes.set_xscale("log")
    _numbered(axes.xaxis, whole=pd.api.types.is_integer_dtype(places))
    _numbered(axes.yaxis)
    if chart.log_x and len(places):
        axes.set_xticks(_spaced(np.unique(places.to_numpy(float))))
        axes.xaxis.set_minor_locator(NullLocator())


def histogram(axes: Axes, panel: Panel, chart: Histograms, styles: Styles) -> None:
    centres = np.unique(panel.table[chart.x])
    half = (centres[1] - centres[0]) / 2 if len(centres) > 1 else 0.5
    edges, below = np.append(centres - half, centres[-1] + half), np.zeros(len(centres))
    for part, style in _series(panel, chart.series, styles):
        counts = part.groupby(chart.x)[chart.value].sum().reindex(centres, fill_value=0)
        axes.stairs(below + counts.to_numpy(), edges, baseline=below, fill=True, **style)
        below = below + counts.to_numpy()
    _numbered(axes.xaxis)
    _numbered(axes.yaxis, whole=True)


def scatter(axes: Axes, panel: Panel, chart: Scatter, styles: Styles) -> None:
    table = panel.table
    look: dict[str, Any] = {"markeredgewidth": 0, "markersize": 3.5, "alpha": 0.8}
    if len(table) >= _CROWD:
        look |= {"markersize": 1.8, "alpha": 0.35, "rasterized": True}
    for part, style in _series(panel, chart.series, styles):
        axes.plot(part[chart.x].to_numpy(float), part[chart.value].to_numpy(float), **style | look)
    if chart.diagonal:
        axes.plot([0, 1], [0, 1], color="#999999", linewidth=0.6, zorder=1)
    if is_contoured(panel, chart):
        _contours(axes, table[chart.x].to_numpy(float), table[chart.value].to_numpy(float))
    _numbered(axes.xaxis)
    _numbered(axes.yaxis)
    groups = table.groupby(chart.series, sort=False) if chart.r2_by_series else [("", table)]
    fits = [(name, _r2(part, chart)) for name, part in groups]
    text = "\n".join(f"{name}: r² = {r2}" if name else f"r² = {r2}" for name, r2 in fits if r2)
    box = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 1}
    place: Any = {"transform": axes.transAxes, "va": "top", "in_layout": False}
    axes.text(0.04, 0.97, typeset(text), size=SMALL, bbox=box, **place)


KINDS: dict[type[Chart], Callable[..., None]] = {
    Heatmaps: heatmap,
    Dots: dots,
    Lines: lines,
    Histograms: histogram,
    Scatter: scatter,
}


def is_contoured(panel: Panel, chart: Scatter) -> bool:
    return len(panel.table) >= _CROWD and not chart.series


def _r2(table: pd.DataFrame, chart: Scatter) -> str | None:
    points = table[[chart.x, chart.value]].astype(float).dropna()
    if chart.r2:
        value = table[chart.r2].iloc[0]
    elif len(points.drop_duplicates()) > 2 and (points.nunique() > 1).all():
        value = points.corr().iloc[0, 1] ** 2
    else:
        return None
    return None if pd.isna(value) else written(value)


def _contours(axes: Axes, x: Float[np.ndarray, " points"], y: Float[np.ndarray, " points"]) -> None:
    """Around the densest half of the points, and the densest nine tenths."""
    counts, *edges = np.histogram2d(x, y, 48, [axes.get_xlim(), axes.get_ylim()])
    steps = np.arange(len(counts))
    blur = np.exp(-0.5 * ((steps[:, None] - steps) / 1.5) ** 2)
    density = blur @ counts @ blur
    at = [np.digitize(values, part[1:-1]) for values, part in zip((x, y), edges, strict=True)]
    levels = np.unique(np.quantile(density[*at], [0.1, 0.5]))
    centres = [(part[1:] + part[:-1]) / 2 for part in edges]
    axes.contour(*centres, density.T, levels, colors="black", linewidths=0.5, zorder=3)


def _series(
    panel: Panel, series: str | None, styles: Styles
) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    for name, style in styles.items():
        yield (panel.table[panel.table[series] == name] if series else panel.table), style


def _band(table: pd.DataFrame, chart: Chart) -> list[Float[np.ndarray, " lines"]]:
    return [table[key].to_numpy(float) for key in chart.band if key in table]


def _numbered(axis: Axis, whole: bool = False) -> None:
    steps = [1, 2, 5, 10]
    axis.set_major_locator(
        MaxNLocator(5 if whole else 4, steps=steps, integer=whole, min_n_ticks=1 if whole else 3)
    )
    axis.set_major_formatter(FuncFormatter(lambda number, _: _compact(number)))


def _spaced(sizes: Float[np.ndarray, " sizes"]) -> list[float]:
    """Those of the sorted sizes whose labels have room on a log scale."""
    gap, kept = np.log(sizes[-1] / sizes[0]) / 4.5, [sizes[0]]
    for size in sizes[1:]:
        if np.log(size / kept[-1]) >= gap:
            kept.append(size)
    return [*kept[:-1], sizes[-1]]


def _compact(number: float) -> str:
    for least, size, suffix in ((5e8, 1e9, "B"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if number >= least:
            return f"{number / size:.3g}{suffix}"
    return f"{round(number, 12):zg}".replace("-", "−")
