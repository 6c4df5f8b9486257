"""How an analysis's table is drawn, and what print calls the code names in it.

A chart's fields name the table's columns; the report does the rest. A subscript is written as in
F_attr.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd

from jaxfid.signals import catalogue

#: A value that rests on a smaller share of its cases gets a star.
LOW_COVERAGE = 0.95
#: What each `band` is called.
BANDS = {("lo", "hi"): "95% intervals", ("lowest", "highest"): "the range"}
#: Series of the analysis `baselines`, to which an audit adds lines of its own.
BEST_FIT, BEST_MODEL, BEYOND = "best fit", "best other model", "that model beyond the fit"
_RV_ASIDE = re.compile(r" \((or RV|RV for more than two labels)\)| or RV\b")

_METRICS = {
    **{name: f"F_{name}" for name in ("pred", "attr", "mag", "align")},
    "align_unsigned": "unsigned F_align",
    "attr_sentence": "F_attr by sentence",
    "sampled_pred": "S_pred",
    "sampled_attr": "S_attr",
}
_SIGNALS = {"mag": "magnitude", "align": "alignment"}
_CROSS = re.compile(r"cross_(\w+?)(_abs)?")


def ordered(values: Iterable[Any], models: Collection[str]) -> list[Any]:
    """Each once: models in the study's order, and anything else as it comes."""
    distinct = list(dict.fromkeys(values))
    return (
        [name for name in models if name in distinct] if set(distinct) <= set(models) else distinct
    )


@dataclass(frozen=True, kw_only=True)
class Chart:
    value: str = "value"
    #: May name a column in braces, which is filled from the panel's first line.
    value_label: str
    panel: str | tuple[str, ...] = ()
    #: The columns of an interval, drawn where the table has them.
    band: tuple[str, str] = ("lo", "hi")

    @property
    def panel_columns(self) -> list[str]:
        return [self.panel] if isinstance(self.panel, str) else list(self.panel)

    def without_rv(self) -> Self:
        """For a task that has r² alone: its labels lose asides such as "(or RV)"."""
        keys = [key for key in ("value_label", "x_label") if hasattr(self, key)]
        labels: dict[str, Any] = {key: _RV_ASIDE.sub("", getattr(self, key)) for key in keys}
        return replace(self, **labels)


@dataclass(frozen=True, kw_only=True)
class Heatmaps(Chart):
    row: str = "surrogate"
    column: str = "target"
    limits: tuple[float, float] | None = (0, 1)
    #: The value that a diverging scale is centred on.
    centre: float | None = None
    #: Panels that share one square, below and above its diagonal, if both are symmetric.
    halves: tuple[tuple[str, str], ...] = ()

    def shown(self, table: pd.DataFrame) -> pd.Series:
        """Each value, with the sign of its `r` where the table has one."""
        values = table[self.value].astype(float)
        return values.mask(table["r"] < 0, -values.abs()) if "r" in table else values


@dataclass(frozen=True, kw_only=True)
class Dots(Chart):
    """A row for each category, with a dot for each series."""

    category: str
    series: str | None = None
    #: What the axis spans at the least.
    limits: tuple[float, float] | None = (0, 1)


@dataclass(frozen=True, kw_only=True)
class Plot(Chart):
    """Values against a numeric axis."""

    x: str
    x_label: str
    series: str | None = None


@dataclass(frozen=True, kw_only=True)
class Lines(Plot):
    log_x: bool = False
    shared_y: bool = False
    #: The series that sums the others up, and is drawn over them.
    lead: str | None = None


@dataclass(frozen=True, kw_only=True)
class Histograms(Plot):
    """`x` holds the centres of equal bins. Each bar is divided among the series."""


@dataclass(frozen=True, kw_only=True)
class Scatter(Plot):
    """Each panel states the r² of its points."""

    diagonal: bool = False
    #: The column with the r² of all points, where the table holds only a sample of them.
    r2: str | None = None
    #: Whether r² is stated for each series, and not for all together.
    r2_by_series: bool = False


_OTHERS: Mapping[str, Mapping[str, str]] = {
    "sublayer": {"mlp": "MLP"},
    "projection": {
        "gaussian": "random Gaussian",
        "coupled": "coupled unembeddings",
        "uncoupled": "uncoupled unembeddings",
    },
    "quantity": {"delta norm": "‖Δz‖", "delta log-odds": "Δz · v", "cosine": "cos(Δz, v)"},
    "whose_prompt": {"another model's": "another model’s prompt", "its own": "its own prompt"},
    "by": {"mean": "the models’ mean"},
}


def printed(column: str, value: str) -> str:
    """Only a column of jaxfid's own names is changed, so a user's label "pred" stays as it is."""
    if column == "metric":
        return metric_name(value)
    if column == "signal":
        return signal_name(value)
    return _OTHERS.get(column, {}).get(value, value)


def metric_name(code: str) -> str:
    """Whatever follows the name, such as "(system only)", is kept."""
    name, space, rest = code.partition(" ")
    if cross := _CROSS.fullmatch(name):
        name = f"{signal_name(cross[1])} → {'|attribution|' if cross[2] else 'attribution'}"
    return (_METRICS.get(name) or signal_name(name)) + space + rest


def signal_name(code: str) -> str:
    """From the name of the signal's own metric, such as attn_mean."""
    titles = {
        signal.metric: signal.title
        for signal in catalogue().values()
        if signal.metric and signal.title
    }
    return _SIGNALS.get(code) or titles.get(code, code)
