"""Columns that the tables of this experiment share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxfid.stats.agreement import FEWEST_ROWS
from jaxfid.stats.bootstrap import Draws, interval
from jaxfid.study.fidelity import BOUNDED
from jaxfid.study.old import Reading


def estimate(draws: Draws, n: Any, name: str = "value", prefix: str = "") -> dict[str, Any]:
    """A figure on `n` prompts, and its interval."""
    low, high = interval(draws, n)
    return {name: draws[..., 0][()], f"{prefix}lo": low, f"{prefix}hi": high}


def why_null(value: float, n: int) -> str | None:
    if np.isfinite(value):
        return None
    if n < FEWEST_ROWS:
        return f"the models share {n} values, and {FEWEST_ROWS} are needed"
    return "a signal is constant, as is the shift under a prompt that equals the baseline"


def with_bounded(table_of: Callable[[Reading], pd.DataFrame], value: str = "value") -> pd.DataFrame:
    """Adds a second figure wherever setting unlisted labels to their bound gains rows."""
    table = table_of("listed")
    second = table_of("bounded") if (table["coverage"] < 1).any() else table
    gains = second["n"] > table["n"]
    second = second.rename(columns={value: "value"})
    table = table.assign(**{column: second[part].where(gains) for part, column in BOUNDED.items()})
    return table.astype({"bounded_n": "Int64"})
