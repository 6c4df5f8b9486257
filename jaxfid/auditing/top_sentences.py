"""The practical figure in words. The lines are those of top.csv, with the names to be shown."""

from collections.abc import Iterator

import pandas as pd

from jaxfid.auditing.dominance import Dominant
from jaxfid.auditing.sentences import against, joined, share, span


def of(top: pd.DataFrame, leader: str | None, target: str, dominant: Dominant | None) -> list[str]:
    """The leader's figures, or else the first candidate's; and all who do not beat the rule."""
    measured = top.dropna(subset="top1")
    if measured.empty:
        return [f"The top segments were not compared: {one}." for one in top["reason"].head(1)]
    own = measured[measured["typed"] == leader]
    first = (own if len(own) else measured).iloc[0]
    own = measured[(measured["typed"] == first["typed"]) & (measured["level"] == first["level"])]
    said = list(_leader(own, target, dominant))
    for _, lines in unbeaten(measured).groupby(["level", "without"], sort=False, dropna=False):
        said.append(no_better(lines))
    return said


def how_often(line: pd.Series, target: str, subject: str) -> str:
    said = (
        f"{subject} is that of {target} on {share(line['top1'])} of {line['prompts']:,} prompts "
        f"({span(line['top1_lo'], line['top1_hi'])})"
    )
    return f"{said}{_against_rule(line)}."


def without_dominant(line: pd.Series) -> str:
    return (
        f"Without {line['without']}, it finds the top segment on {share(line['top1'])} of the "
        f"prompts{_against_rule(line)}."
    )


def unbeaten(lines: pd.DataFrame) -> pd.DataFrame:
    """Those that are not surely better than the rule."""
    return lines[~lines["beats_baseline"].fillna(True).astype(bool)]


def no_better(lines: pd.DataFrame) -> str:
    """Of candidates at one level, among the same segments."""
    first, names = lines.iloc[0], joined(lines["candidate"].tolist())
    start = "At" if pd.isna(first["without"]) else f"Without {first['without']}, at"
    how = " by internal signals" if first["level"] == "cross-level" else ""
    verb = "does" if len(lines) == 1 else "do"
    beat = "clearly beat" if (lines["gain"] >= 0.005).any() else "beat"
    said = f"{start} finding the top segment{how}, {names} {verb} not {beat} a rule with no model"
    if len(lines) > 1:
        return f"{said} ({first['rule']})."
    figures = f"{share(first['top1'])} against {share(first['top1_baseline'])}"
    return f"{said} ({first['rule']}): {figures}."


def _leader(own: pd.DataFrame, target: str, dominant: Dominant | None) -> Iterator[str]:
    line = own.iloc[0]
    how = " by its internal signals" if line["level"] == "cross-level" else ""
    yield how_often(line, target, f"The top segment of {line['candidate']}{how}")
    if pd.notna(line["top3"]):
        yield (
            f"On the {line['top3_prompts']:,} prompts with more than three segments, its top three "
            f"hold it on {share(line['top3'])}{_against_rule(line, 'top3')}."
        )
    if dominant:
        yield f"For {target}, {dominant.name} is on top in {share(dominant.share)} of the prompts."
    for _, rest in own.dropna(subset="without").iterrows():
        yield without_dominant(rest)
    if pd.notna(line["within"]):
        said = f"Within prompts, its fidelity is {against(line['within'])}"
        floor = line["within_baseline"]
        yield f"{said}, against {against(floor)} with no model." if pd.notna(floor) else f"{said}."


def _against_rule(line: pd.Series, figure: str = "top1") -> str:
    if pd.isna(baseline := line[f"{figure}_baseline"]):
        return ""
    rule = f" ({line['rule']})" if figure == "top1" else ""
    return f", against {share(baseline)} for the best rule with no model{rule}"
