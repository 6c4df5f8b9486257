"""Figures as text."""

from typing import Any

import numpy as np
import pandas as pd

from jaxfid.metrics.digits import decimals

MISSING = "–"


def plain(value: Any) -> Any:
    """A value of Python's own, and None for what was not measured."""
    if pd.isna(value):
        return None
    return value.item() if isinstance(value, np.generic) else value


def number(value: Any, form: str = ".2f") -> str:
    """What was not measured shows as a dash."""
    return MISSING if pd.isna(value) else format(value, form)


def fidelity(value: Any, least: int = 2, sign: str = "") -> str:
    """With the digits that tell a near-copy from a copy."""
    return MISSING if pd.isna(value) else f"{value:{sign}.{decimals(value, least=least)}f}"


def shortened(text: str, most: int = 60) -> str:
    text = " ".join(text.split())
    return text if len(text) <= most else text[: most - 1] + "…"
