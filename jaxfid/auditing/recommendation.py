"""The one recommendation that a report leads with."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxfid.auditing import cautions, sentences, top_sentences
from jaxfid.auditing.words import (
    Line,
    Lines,
    against,
    figure_of,
    is_of_replies,
    known,
    measured_of,
    span,
)
from jaxfid.core.digits import share
from jaxfid.stats.bootstrap import FEWEST_PROMPTS

#: From the strongest claim to the weakest.
_USES = {
    "attribution": "Use {candidate} to explain which text drives {target}",
    "cross-level": "Use the internals of {candidate} to explain which text drives {target}",
    "prediction": "Use {candidate} to predict how {target} leans",
}
_ONLY_WHERE_IT_VARIES = (
    "This holds only where the replies of {target} vary: text that moves it while it stays sure "
    "is unseen."
)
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


def leading_line(lines: Lines) -> Line | None:
    """An open model's strongest claim; or any other's; or else the line that comes nearest.

    Among those that qualify for a claim, one that does not beat the rule with no model goes last,
    and so does one that leans like the target and yet gives other labels.
    """

    def standing(line: Line) -> tuple[int, bool, int, bool]:
        passed = line.outcome == "qualifies"
        return (
            ("qualifies", "undecided", "fails").index(line.outcome),
            passed and not line.open_weights,
            list(_USES).index(line.level),
            passed and (line.beats_baseline is False or _answers_otherwise(line)),
        )

    return min(measured_of(lines), key=standing, default=None)


def _answers_otherwise(line: Line) -> bool:
    return bool(line.same_label < cautions.LOW_SAME_LABEL)


def recommend(
    lines: Lines, top: Lines, groups: Lines, target: str, general: Sequence[str]
) -> Recommendation:
    """From the lines of verdict.csv, top.csv and breakdown.csv. `general` are the cautions of
    the verdict that bear on the leading candidate."""
    if (line := leading_line(lines)) is None:
        headline = f"No candidate could be compared with {target}: {lines[0].reason}."
        return Recommendation(None, None, headline, None, None)
    if line.outcome != "qualifies":
        return _none_qualifies(line, lines, target)
    levels = {one.level: one for one in lines if one.typed == line.typed}
    tops = [o for o in top if (o.typed, o.level) == (line.typed, line.level) and known(o.top1)]
    headline = _USES[line.level].format(candidate=line.candidate, target=target)
    answers = levels["prediction"]
    if answers.outcome == "qualifies":
        headline += "" if line is answers else ", and to predict how it leans"
        headline += ", but not which label it gives" if _answers_otherwise(answers) else ""
    headline += "." if line.open_weights else ". Its weights are not known to be open."
    found = _cautions(line, levels, tops, groups, target, general)
    caution = next(found, _NO_CAUTION.format(target=target))
    how_often = _how_often(line, answers, tops, target)
    return Recommendation(line.typed, line.level, headline, how_often, caution)


def _none_qualifies(line: Line, lines: Lines, target: str) -> Recommendation:
    headline = f"No candidate is a faithful surrogate for {target}."
    if any(one.outcome == "not measured" for one in lines):
        headline = f"No candidate is a faithful surrogate for {target} in what was measured."
    caution = f"Do not take what these candidates do for what {target} does."
    if line.outcome == "undecided":
        headline = f"No candidate is shown to be a faithful surrogate for {target} yet."
    if line.prompts < FEWEST_PROMPTS:
        caution = f"A verdict needs {FEWEST_PROMPTS} distinct, usable prompts."
        return Recommendation(None, None, headline, None, caution)
    if line.held_back == "same label":
        caution = cautions.held_by_labels(line)
    elif line.outcome == "undecided":
        caution = f"It is too soon to rely on {line.candidate}: {sentences.why_undecided(line)}."
    nearest = (
        f"For {line.level}, {line.candidate} comes nearest, with a {figure_of(line)} of "
        f"{against(line.value, line.bar)} against a bar of {line.bar:g}."
    )
    upright = line.r > 0 and not line.inverted
    return Recommendation(None, None, headline, nearest if upright else None, caution)


def _how_often(line: Line, answers: Line, tops: Lines, target: str) -> str:
    """`answers` is the candidate's line for prediction."""
    if known(line.top1):
        return top_sentences.how_often(tops[0], target)
    said = []
    if line is not answers or not known(answers.same_label):
        value = against(line.value, line.bar)
        said.append(f"Its {figure_of(line)} is {value}, over a bar of {line.bar:g}.")
    if known(answers.same_label):
        said.append(
            f"It prefers the same label as {target} on {share(answers.same_label)} of the prompts "
            f"({span(answers.same_label_lo, answers.same_label_hi)})."
        )
    return " ".join(said)


def _cautions(
    line: Line,
    levels: Mapping[str, Line],
    tops: Lines,
    groups: Lines,
    target: str,
    general: Sequence[str],
) -> Iterator[str]:
    """The gravest first. `levels` has the candidate's line at each."""
    answers, edits = levels["prediction"], levels["attribution"]
    if line.coverage < cautions.THIN_COVERAGE:
        yield from cautions.gaps([line])
    yield from (said for top in tops if not top.without for said in top_sentences.few(top))
    if answers.held_back == "same label":
        yield cautions.held_by_labels(answers)
    yield from (top_sentences.no_better([top]) for top in tops if top.beats_baseline is False)
    if line.lo <= line.floor_surface:
        yield from cautions.floors([line])
    if _answers_otherwise(answers):
        same = share(answers.same_label)
        yield f"Do not take answers from it: its label matches on only {same} of the prompts."
    yield from general
    if is_of_replies(line.metric):
        yield _ONLY_WHERE_IT_VARIES.format(target=target)
    if line.level == "prediction" and edits.outcome != "not measured":
        state = "is undecided" if edits.outcome == "undecided" else "fails"
        yield f"Do not use it to explain {target}: for attribution, it {state}."
    yield from cautions.weakest_group(line, groups, target)
    yield from (top_sentences.without_dominant(top) for top in tops if top.without)
    yield from cautions.gaps([line])
