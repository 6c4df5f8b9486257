"""An analysis's long table, arranged as a paper would print it."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from jaxfid.core.digits import decimals
from jaxfid.paper.analyses.charts import BANDS, LOW_COVERAGE, Chart, Dots, Heatmaps, ordered
from jaxfid.paper.analyses.printed import printed
from jaxfid.report.formats import MISSING, number
from jaxfid.report.grid import Cell, Grid


def pivoted(table: pd.DataFrame, chart: Chart, names: Mapping[str, str]) -> list[Grid]:
    """A table for each panel of a heatmap or a dot plot. Curves and scatters make none."""
    if isinstance(chart, Heatmaps):
        down, across = chart.row, chart.column
    elif isinstance(chart, Dots):
        down, across = chart.category, chart.series or ""
    else:
        return []
    table = table.dropna(subset=chart.value)
    keys = chart.panel_columns
    panels = table.groupby(keys, sort=False) if keys else [((), table)]
    titled = ((dict(zip(keys, title, strict=True)), own) for title, own in panels)
    return [_panel(title, own, chart, down, across, names) for title, own in titled]


def _panel(
    title: Mapping[str, Any],
    table: pd.DataFrame,
    chart: Chart,
    down: str,
    across: str,
    names: Mapping[str, str],
) -> Grid:
    def shown(column: str, value: Any) -> str:
        return names.get(value) or printed(column, str(value))

    label = chart.value_label.format_map(table.iloc[0])
    form, matrix = f".{decimals(*table[chart.value], least=3)}f", isinstance(chart, Heatmaps)

    def cell(line: Mapping[Any, Any]) -> Cell:
        lo, hi = (number(line.get(end), form) for end in chart.band)
        # A matrix has no room for intervals.
        interval = "" if matrix or MISSING in (lo, hi) else f"[{lo}, {hi}]"
        thin = line.get("coverage", 1) < LOW_COVERAGE
        return Cell(number(line[chart.value], form) + ("*" if thin else ""), interval)

    cells = {(one[down], one.get(across, label)): cell(one) for one in table.to_dict("records")}
    rows, columns = (ordered(keys, names) for keys in zip(*cells, strict=True))
    lines = [
        [Cell(shown(down, row)), *(cells.get((row, column), Cell(MISSING)) for column in columns)]
        for row in rows
    ]
    said = ", ".join([*(shown(*part) for part in title.items()), label])
    if any(one.aside for one in cells.values()):
        said += f"; brackets hold the {BANDS[chart.band].removeprefix('the ')}"
    if any(one.text.endswith("*") for one in cells.values()):
        said += f"; * rests on under {LOW_COVERAGE:.0%} of the cases"
    headings = [down, *(shown(across, column) for column in columns)]
    return Grid(said, headings, lines, matrix=matrix)
