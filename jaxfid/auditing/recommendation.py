"""The one recommendation that a report leads with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from jaxfid.auditing import sentences, top_sentences
from jaxfid.auditing.decision import FEWEST_PROMPTS
from jaxfid.auditing.sentences import against, share

#: From the strongest claim to the weakest.
_USES = {
    "attribution": "Use {candidate} to explain which text drives {target}",
    "cross-level": "Use the internals of {candidate} to explain which text drives {target}",
    "prediction": "Use {candidate} to predict how {target} leans",
}
_NO_CAUTION = "This holds for prompts like these, and for this version of {target}."


@dataclass(frozen=True)
class Recommendation:
    """`model` is as typed. It and `level` are None where no candidate qualifies."""

    model: str | None
    level: str | None
    headline: str
    how_often: str | None
    caution: str | None

    def __str__(self) -> str:
        return " ".join(filter(None, (self.headline, self.how_often, self.caution)))


def leading_line(evidence: pd.DataFrame) -> pd.Series | None:
    """An open model's strongest claim; or any other's; or else the line that comes nearest."""
    measured = evidence.dropna(subset="value")
    order = measured["level"].map({level: at for at, level in enumerate(_USES)})
    measured = measured.iloc[order.argsort(kind="stable")]
    passed = measured[measured["outcome"] == "qualifies"]
    undecided = measured[measured["outcome"] == "undecided"]
    for lines in (passed[passed["open_weights"]], passed, undecided, measured):
        if len(lines):
            return lines.iloc[0]
    return None


def recommend(
    evidence: pd.DataFrame,
    top: pd.DataFrame,
    groups: pd.DataFrame,
    target: str,
    cautions: Sequence[str],
) -> Recommendation:
    """The tables have the names to be shown, and `typed` in `evidence` those as typed.
    `cautions` are the verdict's own that bear on the leading candidate."""
    if (line := leading_line(evidence)) is None:
        headline = f"No candidate could be compared with {target}: {evidence['reason'].iloc[0]}."
        return Recommendation(None, None, headline, None, None)
    own = evidence[evidence["candidate"] == line["candidate"]].set_index("level", drop=False)
    tops = top[(top["candidate"] == line["candidate"]) & (top["level"] == line["level"])]
    if line["outcome"] != "qualifies":
        return _none_qualifies(line, target)
    headline = _USES[line["level"]].format(candidate=line["candidate"], target=target)
    if line["level"] != "prediction" and own.loc["prediction", "outcome"] == "qualifies":
        headline += ", and to predict how it leans"
    headline += "." if line["open_weights"] else ". Its weights are not known to be open."
    found = _cautions(line, own, tops, groups, target, cautions)
    caution = next(found, _NO_CAUTION.format(target=target))
    how_often = _how_often(line, tops, target)
    return Recommendation(line["typed"], line["level"], headline, how_often, caution)


def _none_qualifies(line: pd.Series, target: str) -> Recommendation:
    name, undecided = line["candidate"], line["outcome"] == "undecided"
    headline = f"No candidate can stand in for {target}."
    if undecided:
        headline = f"No candidate is shown to stand in for {target} yet."
    if line["prompts"] < FEWEST_PROMPTS:
        need = f"A verdict needs {FEWEST_PROMPTS} distinct, usable prompts."
        return Recommendation(None, None, headline, None, need)
    nearest = None
    if line["r"] > 0 and not line["inverted"]:
        nearest = (
            f"For {line['level']}, {name} comes nearest, with a fidelity of "
            f"{against(line['value'], line['bar'])} against a bar of {line['bar']:g}."
        )
    caution = f"Do not take what these candidates do for what {target} does."
    if line["held_back"] == "same label":
        caution = sentences.held_by_labels(line)
    elif undecided:
        more = line["more_prompts"]
        caution = f"About {more:,} more prompts would probably settle it." if pd.notna(more) else ""
    return Recommendation(None, None, headline, nearest, caution or None)


def _how_often(line: pd.Series, tops: pd.DataFrame, target: str) -> str:
    if pd.notna(line["top1"]):
        return top_sentences.how_often(tops.iloc[0], target, "Its top segment")
    if pd.notna(line["same_label"]):
        ends = sentences.span(line["same_label_lo"], line["same_label_hi"])
        same = share(line["same_label"])
        return f"It prefers the same label as {target} on {same} of the prompts ({ends})."
    return f"Its fidelity is {against(line['value'], line['bar'])}, over a bar of {line['bar']:g}."


def _cautions(
    line: pd.Series,
    own: pd.DataFrame,
    tops: pd.DataFrame,
    groups: pd.DataFrame,
    target: str,
    general: Sequence[str],
) -> Iterator[str]:
    """The gravest first."""
    name, alone = line["candidate"], own.loc[[line["level"]]]
    answers = own.loc["prediction"]
    if line["coverage"] < sentences.THIN_COVERAGE:
        yield from sentences.gaps(alone)
    yield from general
    for at in top_sentences.unbeaten(tops).index:
        yield top_sentences.no_better(tops.loc[[at]])
    if line["lo"] <= line["floor_surface"]:
        yield from sentences.floors(alone)
    if answers["held_back"] == "same label":
        yield sentences.held_by_labels(answers)
    if answers["same_label"] < sentences.LOW_SAME_LABEL:
        same = share(answers["same_label"])
        yield f"Do not take answers from {name}: its label matches on only {same} of the prompts."
    if line["level"] == "prediction" and own.loc["attribution", "outcome"] != "not measured":
        edits = own.loc["attribution"]
        state = "is undecided" if edits["outcome"] == "undecided" else "fails"
        yield f"Do not use it to explain {target}: for attribution, it {state}."
    own_groups = groups[groups["metric"] == line["metric"]]
    yield from sentences.weakest_group(line, own_groups, target)
    for _, top in tops.dropna(subset=["without", "top1"]).iterrows():
        yield top_sentences.without_dominant(top)
    yield from sentences.gaps(alone)
