"""A part of a verdict."""

from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True)
class VerdictPart:
    """The table names the models as they were typed, and the sentences as they are shown."""

    table: pd.DataFrame
    sentences: list[str]
