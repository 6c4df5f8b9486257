"""How an analysis's table is to be drawn. Fields name its columns; the report does the rest."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Chart:
    value: str = "value"
    #: May name a column in braces, which is filled from the first line.
    value_label: str
    panel: str | tuple[str, ...] = ()
    #: The columns of an interval, drawn where the table has them.
    band: tuple[str, str] = ("lo", "hi")


@dataclass(frozen=True, kw_only=True)
class Heatmaps(Chart):
    row: str = "surrogate"
    column: str = "target"
    limits: tuple[float, float] | None = (0, 1)
    #: The value that a diverging scale is centred on.
    centre: float | None = None


@dataclass(frozen=True, kw_only=True)
class Dots(Chart):
    """A row for each category, with a dot for each series."""

    category: str
    series: str | None = None


@dataclass(frozen=True, kw_only=True)
class Lines(Chart):
    x: str
    x_label: str
    series: str | None = None
    log_x: bool = False
    steps: bool = False
    shared_y: bool = False


@dataclass(frozen=True, kw_only=True)
class Scatter(Chart):
    x: str
    x_label: str
    series: str | None = None
    diagonal: bool = False
