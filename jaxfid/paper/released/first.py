"""The true roles of the segments in the authors' first release (commit 43184f8).

Its `seg_idx` counts the system prompt's segments and then the user's in the files of API models.
In those of local models it counts the user's for attention, and the system prompt's for
everything else.
"""

import numpy as np
import pandas as pd

from jaxfid.core.errors import JaxfidError
from jaxfid.paper.released.layouts import ROLES, SEGMENT_KEY
from jaxfid.study.scores import Values

SYSTEM_SEGMENTS = {
    "boolq": {"sentence": 3, "word": 42},
    **{f"anli_r{number}": {"sentence": 4, "word": 45} for number in (1, 2, 3)},
    "winogrande": {"sentence": 5, "word": 62},
    # Inferred: 92% of the released counts exceed the passage's own by exactly this many words.
    "lambada": {"word": 21},
}


def system_count(task: str, unit: str) -> int:
    if unit not in SYSTEM_SEGMENTS.get(task, {}):
        raise JaxfidError(
            f"The length of the authors' {task} system prompt in {unit}s is not "
            "known, so its segments cannot be told from the user's. Use another task or unit."
        )
    return SYSTEM_SEGMENTS[task][unit]


def api_segments(lines: pd.DataFrame, system: int) -> pd.DataFrame:
    index = lines["seg_idx"].to_numpy()
    return pd.DataFrame(
        {
            "row": lines["prompt_idx"],
            "role": pd.Index(ROLES).take((index >= system).astype(int)),
            "count": np.where(index < system, system, lines["n_segments"] - system).astype(int),
            "ordinal": np.where(index < system, index, index - system),
        }
    )


def local_segments(
    lines: pd.DataFrame, count: int, ablated: Values, attention: Values
) -> tuple[pd.DataFrame, Values]:
    """Each line holds two segments: one of the system prompt's `count`, and one of the user's."""
    keys = pd.DataFrame({"row": lines["prompt_idx"], "ordinal": lines["seg_idx"]})
    system = np.flatnonzero(lines["seg_idx"] < count)
    user = np.flatnonzero(lines["seg_idx"] < lines["n_segments"])
    parts = [
        keys.iloc[system].assign(role="system", count=count),
        keys.iloc[user].assign(role="user", count=lines["n_segments"].iloc[user].astype(int)),
    ]
    values = {}
    for name, block in (ablated | attention).items():
        values[name] = np.full((len(system) + len(user), block.shape[1]), np.nan)
        if name in ablated:
            values[name][: len(system)] = block[system]
        else:
            values[name][len(system) :] = block[user]
    return pd.concat([part[SEGMENT_KEY] for part in parts], ignore_index=True), values
