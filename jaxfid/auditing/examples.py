"""The single prompts on which a candidate and the target disagree the most."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxfid.study.study import Study


@dataclass(frozen=True)
class Side:
    """One model on one prompt. `segments` are the study's, with its `attribution`."""

    model: str
    log_odds: float
    segments: pd.DataFrame
    #: The strongest attribution on either side, in this model's own units.
    scale: float


@dataclass(frozen=True)
class Disagreement:
    """`sides` are the target and the candidate."""

    row: int
    sides: list[Side]


def disagreements(study: Study, candidate: str, target: str, count: int) -> list[Disagreement]:
    """The prompts with the largest RMS gap, once each model's values are on a unit scale."""
    x, y = (study.models[name].attribution for name in (candidate, target))
    owner = study.owner
    if not np.isfinite(x + y).any():
        x, y = (study.models[name].log_odds for name in (candidate, target))
        owner = np.arange(len(x))
    table = pd.DataFrame({"x": x, "y": y}, index=owner).dropna()
    scaled = table / np.sqrt((table**2).mean())
    errors = np.sqrt(((scaled["x"] - scaled["y"]) ** 2).groupby(level=0).mean()).dropna()
    return [_side_by_side(study, at, [target, candidate]) for at in errors.nlargest(count).index]


def _side_by_side(study: Study, prompt: int, names: list[str]) -> Disagreement:
    own = study.owner == prompt
    values = pd.DataFrame({name: study.models[name].attribution for name in names})
    typical = np.sqrt((values**2).mean())
    scales = typical * (values[own] / typical).abs().max().max()
    sides = [
        Side(
            name,
            study.models[name].log_odds[prompt],
            study.segments.assign(attribution=values[name])[own & study.applies(name)],
            scales[name],
        )
        for name in names
    ]
    return Disagreement(int(study.prompts["row"].iloc[prompt]), sides)
