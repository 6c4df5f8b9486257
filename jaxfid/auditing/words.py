"""What all of a verdict's sentences are made with."""

import math
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import pandas as pd

from jaxfid.core.digits import share, with_interval
from jaxfid.core.errors import listed
from jaxfid.signals.response import SOURCES
from jaxfid.signals.sampled import SAMPLED_ATTR, SAMPLED_PRED

#: A line of a table. `candidate` and `rival` are the names to be shown, and `typed` is the
#: candidate's as typed. A missing number is NaN, and anything else that is missing is None.
Line = SimpleNamespace
Lines = Sequence[Line]

_QUOTED = 50


def lines_of(table: pd.DataFrame, names: Mapping[str, str]) -> list[Line]:
    numbers = {name for name, kind in table.dtypes.items() if kind.kind in "fi"}
    lines = []
    for values in table.to_numpy(object):
        line: dict[str, Any] = {
            name: (math.nan if name in numbers else None) if pd.isna(value) else value
            for name, value in zip(table.columns, values, strict=True)
        }
        shown = {key: names.get(line[key]) for key in ("candidate", "rival") if key in line}
        lines.append(Line(**line | shown, typed=line["candidate"]))
    return lines


def grouped(lines: Iterable[Line], *keys: str) -> list[list[Line]]:
    """In the order in which the groups first appear."""
    groups: dict[tuple[object, ...], list[Line]] = {}
    for line in lines:
        groups.setdefault(tuple(getattr(line, key) for key in keys), []).append(line)
    return list(groups.values())


def with_outcome(lines: Lines, outcome: str) -> list[Line]:
    return [line for line in lines if line.outcome == outcome]


def measured_of(lines: Lines) -> list[Line]:
    return [line for line in lines if line.outcome != "not measured"]


def known(number: float) -> bool:
    return not math.isnan(number)


def joined(items: Sequence[str]) -> str:
    if 1 < len(items) <= 4:
        return f"{', '.join(items[:-1])} and {items[-1]}"
    return listed(items, 3)


def names_of(lines: Lines) -> str:
    return joined([line.candidate for line in lines])


def verb(lines: Lines, one: str, several: str) -> str:
    return f"{names_of(lines)} {one if len(lines) == 1 else several}"


def figure_of(line: Line) -> str:
    """That of a target that gives only text must not be taken for the paper's."""
    return "sampled fidelity" if is_of_replies(line.metric) else "fidelity"


def cases_of(line: Line) -> str:
    if line.level == "prediction":
        return "prompts"
    return "attributions" if line.metric == SOURCES.name else "edits"


def is_of_replies(metric: str) -> bool:
    return metric in (SAMPLED_PRED.name, SAMPLED_ATTR.name)


def against(value: float, bar: float) -> str:
    """With the digits that tell it from the bar."""
    return with_interval(value, None, None, bar=bar)[0]


def span(lo: float, hi: float) -> str:
    return f"95% interval {share(lo)} to {share(hi)}"


def quoted(text: str) -> str:
    """A user's text, on one line and short."""
    text = " ".join(text.split())
    return f"“{text}”" if len(text) <= _QUOTED else f"“{text[:_QUOTED]}…”"
