"""The verdict in words that need no knowledge of the paper."""

from typing import Any

import pandas as pd

from jaxfid.errors import listed
from jaxfid.verdict.decision import FEWEST_PROMPTS

QUESTIONS = {
    "prediction": "Does it lean the same way on each prompt?",
    "attribution": "Does it rely on the same parts of each prompt?",
    "cross-level": "Do its internal signals show which parts the target relies on?",
}
_CLAIMS = {
    "prediction": "predicting its answers",
    "attribution": "explaining which text drives its answers",
    "cross-level": "explaining it from a model's internals",
}
_LOW_MASS, _LOW_COVERAGE = 0.5, 0.95


def _names(lines: pd.DataFrame) -> str:
    names = lines["candidate"].tolist()
    if 1 < len(names) <= 4:
        return f"{', '.join(names[:-1])} and {names[-1]}"
    return listed(names, 3)


def _verb(lines: pd.DataFrame, one: str, several: str) -> str:
    return f"{_names(lines)} {one if len(lines) == 1 else several}"


def _figure(line: Any) -> str:
    return f"{line['value']:.0%} (95% interval {line['lo']:.0%} to {line['hi']:.0%})"


def headline(level: str, lines: pd.DataFrame, target: str) -> str:
    """One level's answer."""
    by_outcome = dict(list(lines.groupby("outcome")))
    claim = f"For {_CLAIMS[level]}"
    if "qualifies" in by_outcome:
        return f"{claim}, {_names(by_outcome['qualifies'])} can stand in for {target}."
    if "undecided" in by_outcome:
        return f"{claim}, no candidate qualifies yet: these prompts do not settle it."
    if "fails" in by_outcome:
        return f"{claim}, none qualifies."
    return f"{claim}, nothing could be measured: {lines['reason'].iloc[0]}."


def details(lines: pd.DataFrame) -> list[str]:
    """What stands behind the answer, and what qualifies it. `lines` has the best first."""
    measured = lines[lines["outcome"] != "not measured"]
    if measured.empty:
        return []
    best, leaders = measured.iloc[0], measured[measured["rank"] == 1]
    said = []
    if len(leaders) > 1:
        said.append(f"{_names(leaders)} are tied for first place.")
    if best["r"] > 0:
        lead = ", the best candidate," if len(measured) > 1 and len(leaders) == 1 else ""
        said.append(
            f"{best['candidate']}{lead} explains {_figure(best)} of the target's variation; the "
            f"bar is {best['bar']:.0%}."
        )
    if len(inverted := measured[(measured["r"] < 0) & (measured["lo"] > 0)]):
        said.append(
            f"{_verb(inverted, 'moves', 'move')} opposite to the target, which never qualifies."
        )
    elif best["r"] <= 0:
        said.append("No candidate moves with the target at all.")
    said += [_undecided(line) for _, line in measured.query("outcome == 'undecided'").iterrows()]
    passed = measured[measured["outcome"] == "qualifies"]
    if len(trivial := passed[passed["lo"] <= passed["floor_surface"]]):
        said.append(
            f"But length and position alone explain {trivial['floor_surface'].max():.0%}, and "
            f"{_verb(trivial, 'is', 'are')} not clearly better than that."
        )
    if best["ceiling"] < best["bar"]:
        said.append(f"The target agrees with itself only to {best['ceiling']:.0%}, below the bar.")
    if best["coverage"] < _LOW_COVERAGE:
        said.append(
            f"The best figure rests on {best['coverage']:.0%} of the cases; in the rest, a label "
            "was missing from a model's reply."
        )
    second = measured["bounded_outcome"]
    if len(fragile := measured[second.notna() & (second != measured["outcome"])]):
        said.append(
            f"With missing labels set to their bound, the outcome changes for {_names(fragile)}."
        )
    if len(unmeasured := lines[lines["outcome"] == "not measured"]):
        said.append(f"Not measured at this level: {_names(unmeasured)}.")
    return said


def _undecided(line: Any) -> str:
    name, more = line["candidate"], line["more_prompts"]
    if pd.isna(more):
        return f"{name} is so near the bar that no practical number of prompts would settle it."
    few = (
        f" (a verdict needs at least {FEWEST_PROMPTS})" if line["prompts"] < FEWEST_PROMPTS else ""
    )
    return f"{name} is undecided: about {more:,} more prompts would settle it{few}."


def cautions(table: pd.DataFrame, target: str) -> list[str]:
    masses = dict(zip(table["candidate"], table["label_mass"], strict=True))
    masses[target] = table["target_label_mass"].iloc[0]
    low = [f"{name} ({mass:.0%})" for name, mass in masses.items() if mass < _LOW_MASS]
    if not low:
        return []
    return [
        f"The labels hold less than half of the probability for {listed(low, 4)}, so the figures "
        "describe a preference among the labels, and not what the model would say."
    ]
