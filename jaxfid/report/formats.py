"""Figures as text."""

from typing import Any

import pandas as pd

from jaxfid.metrics.digits import decimals


def number(value: Any, form: str = ".2f") -> str:
    """What was not measured shows as a dash."""
    return "–" if pd.isna(value) else format(value, form)


def fidelity(value: Any, least: int = 2, sign: str = "") -> str:
    """With the digits that tell a near-copy from a copy."""
    return "–" if pd.isna(value) else f"{value:{sign}.{decimals(value, least=least)}f}"
