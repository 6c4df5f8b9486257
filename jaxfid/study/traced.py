"""What a reader must know of a model's gradients and patches."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxfid.core import ModelInfo, Signal
from jaxfid.core.errors import listed
from jaxfid.signals import traced_among
from jaxfid.signals.gradients import CHANGE, GAP, INTEGRATED, STEPS
from jaxfid.study.scores import ModelScores

_NO_ENGINE = "only jaxfid's own engine gives gradients and patches, and transformers runs it"


def untraceable(info: ModelInfo, signals: Sequence[Signal]) -> dict[str, str]:
    """Why a model with weights lacks each of these signals."""
    foreign = info.details.get("engine") == "transformers"
    return {one.name: _NO_ENGINE for one in traced_among(signals) if foreign}


def given_by_none(signals: Sequence[Signal], models: Iterable[ModelScores]) -> list[str]:
    asked = [one.name for one in traced_among(signals)]
    if not asked or any(scores.ran_here for scores in models):
        return []
    return [f"No model gives {listed(asked)}, for which jaxfid must run its weights."]


def notes_on_traces(
    scores: ModelScores, signals: Sequence[Signal], segments: pd.DataFrame
) -> list[str]:
    asked = traced_among(signals)
    if not (asked and scores.ran_here and len(segments)):
        return []
    if foreign := untraceable(scores.info, signals):
        return [f"it has no {listed(list(foreign))}: {_NO_ENGINE}"]
    notes = []
    for signal in asked:
        known = np.isfinite(scores.by_segment(signal)).all(1)
        if lacking := (np.isfinite(scores.attribution) & ~known).sum():
            notes.append(
                f"{lacking:,} segments have no {signal.name}, since they have no token of their "
                "own, its value is not finite, or it is not in the store (command=run adds it)"
            )
    if scores.has(INTEGRATED) and len(first := paths_of(scores, segments)):
        gaps, changes, steps = (abs(scores.signal(one)[first]) for one in (GAP, CHANGE, STEPS))
        notes.append(
            f"its integrated gradients miss the change that they should add up to by "
            f"{np.median(gaps):.2g} at the median and {gaps.max():.2g} at most, where the median "
            f"change is {np.median(changes):.2g}; they took {steps.mean():.0f} steps on average"
        )
    return notes


def paths_of(scores: ModelScores, segments: pd.DataFrame) -> Int[np.ndarray, " paths"]:
    """One segment from each path of integrated gradients."""
    lines = segments[["row", "role"]].reset_index(drop=True)
    return lines[np.isfinite(scores.signal(GAP))].drop_duplicates().index.to_numpy()
