"""What only stand-ins that were saved in format 2 need."""

import pandas as pd

from jaxfid.auditing.top import Mask


def at_place(segments: pd.DataFrame, end: str, role: str) -> Mask:
    """Their dominant segment is the "first" or the "last" in each message of one role."""
    ordinal = 0 if end == "first" else segments["count"] - 1
    return ((segments["ordinal"] == ordinal) & (segments["role"] == role)).to_numpy(bool)
