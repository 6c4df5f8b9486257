"""`audit.require`: a pass or a failure, for CI."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from jaxfid.auditing.words import joined

_WHY = {
    "undecided": "it is undecided",
    "fails": "every measured candidate fails",
    "not measured": "it was not measured",
}


@dataclass(frozen=True)
class Gate:
    passed: bool
    sentence: str


def gate(required: Sequence[str], evidence: pd.DataFrame, names: Mapping[str, str]) -> Gate | None:
    """Each level needs a candidate that qualifies, though not the same one."""
    if not required:
        return None
    met, unmet = [], []
    for level in dict.fromkeys(required):
        lines = evidence[evidence["level"] == level]
        if passed := [names[one] for one in lines["candidate"][lines["outcome"] == "qualifies"]]:
            met.append(f"for {level} by {joined(passed)}")
        else:
            why = next(why for outcome, why in _WHY.items() if outcome in set(lines["outcome"]))
            unmet.append(f"for {level} ({why})")
    if unmet:
        return Gate(False, f"audit.require is not met {joined(unmet)}.")
    return Gate(True, f"audit.require is met {'; '.join(met)}.")
