"""Each level's verdict in words that need no knowledge of the paper.

`lines` are one level's, the best first.
"""

from collections.abc import Iterator

from jaxfid.auditing.cautions import THIN_COVERAGE, floors, gaps, held_by_labels, reservations
from jaxfid.auditing.decision import HOPELESS
from jaxfid.auditing.words import (
    Line,
    Lines,
    against,
    cases_of,
    figure_of,
    grouped,
    known,
    measured_of,
    names_of,
    verb,
    with_outcome,
)
from jaxfid.core.digits import share, with_interval, written
from jaxfid.stats.bootstrap import FEWEST_PROMPTS

QUESTIONS = {
    "prediction": "Does a candidate lean the way {} does, prompt by prompt?",
    "attribution": "Does editing a part of the prompt move a candidate as it moves {}?",
    "cross-level": "Do a candidate's internal signals show which parts {} relies on?",
}
_CLAIMS = {
    "prediction": "To predict how {} leans",
    "attribution": "To explain which text drives {}",
    "cross-level": "To explain {} by another model's internals",
}
#: Within an interval wider than this, the truth may be far from the bar.
_WIDE = 0.2
_HELD_BACK = {
    "sign": "it is above the bar, but may be inverted",
    "early look": "it is clear of the bar, but not by the margin that an early look needs",
}


def headline(level: str, lines: Lines, target: str) -> str:
    """One level's answer."""
    claim, measured = _CLAIMS[level].format(target), measured_of(lines)
    passed = with_outcome(lines, "qualifies")
    kind = "measured candidates" if len(measured) < len(lines) else "candidates"
    count = f"{len(measured)} {kind}"
    if not measured:
        return f"{claim}: not measured, since {lines[0].reason}."
    if (coverage := measured[0].coverage) < THIN_COVERAGE:
        claim += f" (judged on as few as {share(coverage)} of the cases)"
    if len(passed) > 3:
        return f"{claim}, {len(passed)} of the {count} qualify."
    if passed:
        return f"{claim}, {verb(passed, 'qualifies', 'qualify')}."
    if with_outcome(lines, "undecided"):
        return f"{claim}, none qualifies yet: these prompts do not settle it."
    if len(measured) == 1:
        return f"{claim}, none qualifies."
    return f"{claim}, none of the {count} qualifies."


def details(lines: Lines, groups: Lines, target: str) -> list[str]:
    """What stands behind the answer, and what qualifies it. `groups` is the breakdown."""
    if not (measured := measured_of(lines)):
        return []
    said = [
        *_standing(measured, target),
        *_inverted(measured, target),
        *(held_by_labels(line) for line in measured if line.held_back == "same label"),
        *_undecided(with_outcome(lines, "undecided")),
        *floors(measured),
        *reservations(measured, groups, target),
        *gaps(measured),
    ]
    for own in grouped(with_outcome(lines, "not measured"), "reason"):
        who = names_of(own) if len(own) < 3 else f"{len(own)} candidates"
        said.append(f"Not measured for {who}: {own[0].reason}.")
    return said


def _standing(measured: Lines, target: str) -> Iterator[str]:
    best, ranked = measured[0], [line for line in measured if known(line.rank)]
    if not best.r > 0 or best.inverted:
        if not all(line.inverted for line in measured):
            yield f"No candidate is seen to move with {target}."
        return
    leaders = _first_placed(ranked)
    if len(leaders) > 1:
        yield f"{names_of(leaders)} are tied for first place."
    lead = " is the best, and" if len(ranked) > 1 and len(leaders) == 1 else ""
    value, lo, hi = with_interval(best.value, best.lo, best.hi, bar=best.bar)
    ends = f" (95% interval {lo} to {hi})" if lo else ""
    who, figure = best.candidate + lead, figure_of(best)
    yield f"{who} has a {figure} of {value}{ends}, against a bar of {best.bar:g}."
    if known(best.same_label):
        yield f"It prefers the same label as {target} on {share(best.same_label)} of the prompts."
    yield from _outranked(ranked)
    first = _first_placed([line for line in ranked if line.open_weights and not line.inverted])
    if first and not any(line.open_weights for line in leaders):
        value = against(max(line.value for line in first), best.bar)
        yield (
            f"Of those known to be open, {verb(first, 'ranks', 'rank')} highest, "
            f"with {f'a {figure} of' if len(first) == 1 else 'up to'} {value}."
        )


def _first_placed(ranked: Lines) -> list[Line]:
    return [line for line in ranked if line.rank == min(one.rank for one in ranked)]


def _inverted(measured: Lines, target: str) -> Iterator[str]:
    for line in measured:
        if line.swapped:
            yield f"{line.candidate} swaps {line.swapped}, which never qualifies."
    if opposed := [line for line in measured if line.inverted and not line.swapped]:
        yield f"{verb(opposed, 'moves', 'move')} opposite to {target}, which never qualifies."


def _outranked(ranked: Lines) -> Iterator[str]:
    """Why a higher figure than the best's has a lower rank."""
    upright = [line for line in ranked if not line.inverted and line.r > 0 and line.rival]
    higher = [line for line in upright if line.value > ranked[0].value]
    if higher := [line for line in higher if written(line.value) != written(ranked[0].value)]:
        line = max(higher, key=lambda one: one.value)
        yield (
            f"Ranks compare each two candidates on the {cases_of(line)} that both have: "
            f"{line.candidate} reaches {written(line.value)} on its own {line.n:,}, but "
            f"on the {line.shared_n:,} that it shares with {line.rival} it has "
            f"{against(line.shared_value, line.rival_value)} against "
            f"{against(line.rival_value, line.shared_value)}."
        )


def _undecided(lines: Lines) -> Iterator[str]:
    if few := [line for line in lines if line.prompts < FEWEST_PROMPTS]:
        more = max(line.more_prompts for line in few)
        yield (
            f"A verdict needs {FEWEST_PROMPTS} distinct, usable prompts, and "
            f"{verb(few, 'has', 'have')} fewer: add at least {more:,}."
        )
    for line in lines:
        if line.prompts >= FEWEST_PROMPTS and line.held_back != "same label":
            yield f"{line.candidate} is undecided: {why_undecided(line)}."


def why_undecided(line: Line) -> str:
    if line.held_back:
        return _HELD_BACK[line.held_back]
    if known(line.more_prompts):
        return f"about {line.more_prompts:,} more prompts would probably settle it"
    if line.hi - line.lo > _WIDE:
        return (
            "the estimate is near the bar, but its interval is too wide to say how many more "
            "prompts would settle it; four times as many would about halve the interval"
        )
    return f"it is so near the bar that even {HOPELESS} times the prompts may not settle it"
