"""Divides a table into panels, and gathers those that belong in one grid."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxfid.paper.analyses.charts import Chart, Dots, Heatmaps, Lines, Plot, Scatter, ordered
from jaxfid.paper.analyses.printed import printed
from jaxfid.report.layout import Block, Panel
from jaxfid.report.lettering import TINY, widest
from jaxfid.report.marks import cell_texts

#: From this many on, the panels that share their first key stand under it as a heading.
_LEAST_HEADED = 3


def blocks_of(
    table: pd.DataFrame, chart: Chart, models: Sequence[str], width: float
) -> list[Block]:
    keys = chart.panel_columns
    parts: dict[Any, pd.DataFrame] = (
        dict(iter(table.groupby(keys, sort=False))) if keys else {(): table}
    )
    if len(keys) == 1:
        parts = {(one,): parts[one,] for one in ordered((key for (key,) in parts), models)}
    if isinstance(chart, Heatmaps) and chart.halves:
        parts = _halved(parts, chart, keys[0], models)
    panels = {key: _panel(own, key, table, chart, models) for key, own in parts.items()}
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
        return [Block(own, width, **options) for own in grids]
    shared: Any = "y" if isinstance(chart, Lines) and chart.shared_y else None
    firsts = list(dict.fromkeys(key[0] for key in parts)) if len(keys) == 2 else []
    if len(firsts) > 1 and len(parts) >= _LEAST_HEADED * len(firsts):
        return [
            Block(
                [
                    _panel(own, key[1:], table, chart, models)
                    for key, own in parts.items()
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
    own: pd.DataFrame, key: Any, table: pd.DataFrame, chart: Chart, models: Sequence[str]
) -> Panel:
    label = chart.value_label.format_map(own.iloc[0])
    x_label = chart.x_label.format_map(own.iloc[0]) if isinstance(chart, Plot) else label
    common: dict[str, Any] = {
        "table": own,
        "title": tuple(str(one) for one in key if one != x_label),
    }
    match chart:
        case Heatmaps():
            rows, columns = (_names(own[one], models) for one in (chart.row, chart.column))
            if "half" in own:
                rows = columns = ordered([*rows, *columns], models)
                common["joint"] = "    "
            cell = max(widest(cell_texts(own, chart), TINY) + 0.02, 0.19)
            # Where the order of a pair makes no difference, neither side is the surrogate.
            unordered = "half" in own or (chart.halves and _is_symmetric(own, chart))
            x_label, y_label = ("", "") if unordered else (chart.column, chart.row)
            height = 0.16 if len(rows) > 3 else 0.3
            shape: Any = {"width": max(cell * len(columns), 1.05), "height": height}
            return Panel(
                **common, x_label=x_label, y_label=y_label, rows=rows, columns=columns, **shape
            )
        case Dots():
            names = set(own[chart.category].map(str))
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
        alone = not panel.columns and [one.rows for one in panels].count(panel.rows) == 1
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
        if not all(one in parts and _is_symmetric(parts[one], chart) for one in (lower, upper)):
            continue
        both = pd.concat([parts[lower].assign(half=1), parts[upper].assign(half=-1)])
        side = np.sign(both[chart.row].map(place) - both[chart.column].map(place))
        title = (f"◣ {lower[0]}", f"◥ {upper[0]}")
        parts = {title if one == lower else one: own for one, own in parts.items() if one != upper}
        parts[title] = both[side == both["half"]]
    return parts


def _is_symmetric(table: pd.DataFrame, chart: Heatmaps) -> bool:
    grid = table.pivot_table(chart.value, chart.row, chart.column)
    return grid.index.equals(grid.columns) and np.allclose(grid, grid.T, atol=1e-5, equal_nan=True)
