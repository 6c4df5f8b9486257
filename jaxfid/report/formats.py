"""Figures as text."""

import base64
from typing import Any

import numpy as np
import pandas as pd

from jaxfid.core.digits import written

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
    return MISSING if pd.isna(value) else written(value, least, sign)


def data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def shortened(text: str, most: int = 60) -> str:
    text = " ".join(text.split())
    return text if len(text) <= most else text[: most - 1] + "…"
