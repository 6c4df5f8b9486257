"""What only stand-ins that were saved in format 2 need."""

from typing import Any

import pandas as pd

from jaxfid.auditing.top import Mask


def from_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    """It did not record how its audit ended."""
    return saved | {
        "coverage": saved["promises"]["coverage"],
        "dominant": saved["fits"]["1"]["trust"]["dominant"],
        "outcome": None,
    }


def at_place(segments: pd.DataFrame, end: str, role: str) -> Mask:
    """Their dominant segment is the "first" or the "last" in each message of one role."""
    ordinal = 0 if end == "first" else segments["count"] - 1
    return ((segments["ordinal"] == ordinal) & (segments["role"] == role)).to_numpy(bool)
