"""Figures as text."""

from typing import Any

import pandas as pd


def number(value: Any, form: str = ".2f") -> str:
    """What was not measured shows as a dash."""
    return "–" if pd.isna(value) else format(value, form)
