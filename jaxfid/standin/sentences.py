"""A stand-in's figures in words."""

from collections.abc import Mapping, Sequence

import pandas as pd

from jaxfid.core.digits import decimals, share, with_interval
from jaxfid.core.errors import listed
from jaxfid.standin.figures import NO_MODEL, SINGLE, STAND_IN

_WITH = {0: "no call to the target", 1: "one call to the target a prompt"}


def described(
    figures: pd.DataFrame, target: str, models: Sequence[str], names: Mapping[str, str]
) -> list[str]:
    """Of the fit with one call. The fit with none gets a sentence of its own."""
    lines = figures.set_index(["calls", "predictor"])
    own, single, bare = (lines.loc[1, name] for name in (STAND_IN, SINGLE, NO_MODEL))
    alone = f"{names[single['models']]} alone reaches {_r2(single)}, and " if models[1:] else ""
    value, low, high = with_interval(own["r2"], own["r2_lo"], own["r2_hi"])
    headline = (
        f"With {_WITH[1]}, a fit estimates the attributions of {names[target]} from "
        f"{listed([names[one] for one in models], 4)} with an R² of {value} ({low} to {high}) on "
        f"held-out prompts. For comparison, {alone}a fit with no model reaches {_r2(bare)}."
    )
    if not bare["lead_lo"] > 0:
        headline += " This stand-in is not surely better than that."
    said = [headline, _intervals(own), _trust(own)]
    stand_ins = figures[figures["predictor"] == STAND_IN]
    if (stand_ins[["trusted_right", "trusted_overall_right"]] < own["precision"]).any(axis=None):
        said[-1] += (
            " Some marks fell short of that precision, so audit more prompts to rely on them."
        )
    if (0, STAND_IN) in lines.index:
        free = lines.loc[0, STAND_IN]
        said.append(
            f"With {_WITH[0]}, R² is {_r2(free)} against {_r2(lines.loc[0, NO_MODEL])} with no "
            f"model, and {share(free['trusted_share'])} of prompts are trusted."
        )
    return said


def _r2(line: pd.Series) -> str:
    return f"{line['r2']:z.{decimals(max(line['r2'], 0))}f}"


def _intervals(line: pd.Series) -> str:
    return (
        f"Its {100 * line['coverage']:g}% intervals hold {share(line['covered'])} of the true "
        f"values, and typically reach {line['half_width']:.2g} to each side."
    )


def _trust(line: pd.Series) -> str:
    asked = f"At a precision of {100 * line['precision']:g}%, the top segment"
    if pd.isna(line["dominant"]):
        return f"{asked} {_trusted(line, 'trusted')}."
    return (
        f"{asked} apart from {line['dominant']} {_trusted(line, 'trusted')}. The top "
        f"one of all {_trusted(line, 'trusted_overall')}."
    )


def _trusted(line: pd.Series, mark: str) -> str:
    trusted, right = line[f"{mark}_share"], line[f"{mark}_right"]
    if not trusted:
        return "is trusted on no prompt"
    often = share(trusted) if trusted >= 0.01 else f"{trusted:.2%}"
    said = f"is trusted on {often} of prompts"
    if judged := line[f"{mark}_judged"]:
        said += f", and is the target's on {share(right)} of the {judged:,} that can be checked"
    return said
