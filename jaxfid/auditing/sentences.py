"""Each level's verdict in words that need no knowledge of the paper.

`lines` are one level's, the best first.
"""

import math
from collections.abc import Iterator

import pandas as pd

from jaxfid.auditing.breakdown import CONFIDENCE, THIRDS
from jaxfid.auditing.decision import FEWEST_PROMPTS, HOPELESS
from jaxfid.auditing.words import (
    Line,
    Lines,
    against,
    figure_of,
    grouped,
    is_of_replies,
    joined,
    known,
    names_of,
    quoted,
    share,
    span,
    verb,
)
from jaxfid.metrics.digits import with_interval
from jaxfid.study.cautions import POOR_FIT
from jaxfid.study.responses import SOURCES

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
_LOW_MASS, _LOW_COVERAGE, LOW_SAME_LABEL = 0.5, 0.95, 0.75
#: An outcome that rests on fewer of the cases than this says so in the answer itself.
THIN_COVERAGE = 0.5
_NOTABLE_FLOOR = 0.1


def with_outcome(lines: Lines, outcome: str) -> list[Line]:
    return [line for line in lines if line.outcome == outcome]


def measured_of(lines: Lines) -> list[Line]:
    return [line for line in lines if line.outcome != "not measured"]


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
        *_reservations(measured, groups, target),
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
    if higher := [line for line in higher if against(line.value) != against(ranked[0].value)]:
        line = max(higher, key=lambda one: one.value)
        yield (
            f"Ranks compare each two candidates on the {_cases(line)} that both have: "
            f"{line.candidate} reaches {against(line.value)} on its own {line.n:,}, but "
            f"on the {line.shared_n:,} that it shares with {line.rival} it has "
            f"{against(line.shared_value, line.rival_value)} against "
            f"{against(line.rival_value, line.shared_value)}."
        )


def _cases(line: Line) -> str:
    if line.level == "prediction":
        return "prompts"
    return "attributions" if line.metric == SOURCES.name else "edits"


def floors(measured: Lines) -> Iterator[str]:
    """For the best, and for any that qualifies without being clearly above its floor."""
    best, passed = measured[0], with_outcome(measured, "qualifies")
    trivial = [line for line in passed if line.lo <= line.floor_surface]
    line = max(trivial, key=lambda one: one.floor_surface, default=best)
    if trivial or line.floor_surface >= max(line.value / 2, _NOTABLE_FLOOR):
        names = line.surface.split(", ")
        features = joined(names) if len(names) < 3 else "a fit to the text's surface"
        said = f"With no model at all, {features} alone can reach {against(line.floor_surface)}"
        if trivial:
            said += f"; {verb(trivial, 'is', 'are')} not clearly better than that"
        yield f"{said}."
        if known(line.beyond_floor):
            yield f"With that removed, {line.candidate} has {against(line.beyond_floor)}."
    if best.statistic == "rv" and best.floor_shuffled >= _NOTABLE_FLOOR:
        yield (
            "With so many labels for so few prompts, even shuffled values reach "
            f"{against(best.floor_shuffled)}; the lower end of the interval allows for that."
        )


def held_by_labels(line: Line) -> str:
    state = "fails" if line.outcome == "fails" else "is undecided"
    return (
        f"{line.candidate} {state} by its labels: they match on {share(line.same_label)} of "
        f"the prompts ({span(line.same_label_lo, line.same_label_hi)}), against a bar of "
        f"{100 * line.same_label_bar:g}%."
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


def _reservations(measured: Lines, groups: Lines, target: str) -> Iterator[str]:
    best, passed = measured[0], with_outcome(measured, "qualifies")
    if shifted := [line for line in passed if line.same_label < LOW_SAME_LABEL]:
        yield (
            f"Do not take answers from {names_of(shifted)}: the leaning is alike, but the label "
            f"matches on as few as {share(min(one.same_label for one in shifted))} of the prompts."
        )
    yield from weakest_group(best, groups, target)
    if best.ceiling < best.bar:
        yield (
            f"{target} varies so much from call to call that even a perfect copy would reach "
            f"only about {best.ceiling:.2f}."
        )


def weakest_group(line: Line, groups: Lines, target: str) -> Iterator[str]:
    """Where a candidate that qualifies as a whole fails."""
    failed = [
        one
        for one in with_outcome(groups, "fails")
        if (one.typed, one.metric) == (line.typed, line.metric)
        # The surer thirds can be so narrow that a low r² there says nothing of the candidate.
        and (one.by != CONFIDENCE or one.group == THIRDS[0])
    ]
    if line.outcome == "qualifies" and failed:
        weakest = min(failed, key=lambda one: math.copysign(one.value, one.r))
        where = (
            f"On the third of the prompts where {target} is least sure"
            if weakest.by == CONFIDENCE
            else f"Where {weakest.by} is {quoted(weakest.group)}"
        )
        if weakest.inverted:
            yield f"{where}, {line.candidate} is inverted."
        else:
            drop = f"{against(line.value)} to {weakest.value:.2f}"
            yield f"{where}, the {figure_of(line)} of {line.candidate} drops from {drop}."


def gaps(measured: Lines) -> Iterator[str]:
    # The best candidate's gaps, or a qualifying one's if those are much larger.
    thin = [one for one in with_outcome(measured, "qualifies") if one.coverage < THIN_COVERAGE]
    line = min(thin, key=lambda one: one.coverage, default=measured[0])
    if line.coverage < _LOW_COVERAGE:
        why = "a model gave no probability for some label"
        if is_of_replies(line.metric):
            why = f"too few replies gave a label, or {why}"
        yield (
            f"The figure for {line.candidate} rests on {share(line.coverage)} of the "
            f"{_cases(line)}; on the rest, {why}."
        )
    if fragile := [one for one in measured if one.bounded_outcome not in (None, one.outcome)]:
        yield (
            f"The outcome for {names_of(fragile)} hangs on the missing values: a rough guess at "
            "them changes it."
        )


def poor_fits(fits: pd.Series) -> list[str]:
    """`fits` has each model's typical held-out R²."""
    poor = [f"{name} ({fit:.2f})" for name, fit in fits.items() if fit < POOR_FIT]
    if not poor:
        return []
    return [
        f"The fit to the subsets has a low held-out R² for {joined(poor)}, so the attribution "
        "level compares noisy estimates. More ablation.subsets, or a coarser unit, may help."
    ]


def low_mass(masses: pd.Series) -> list[str]:
    """`masses` has the share of the probability that each model typically gives the labels."""
    low = [f"{name} ({mass:.1%})" for name, mass in masses.items() if mass < _LOW_MASS]
    if not low:
        return []
    return [
        f"The labels hold less than half of the probability for {joined(low)}, so the figures "
        "describe a preference among the labels, and not what the model would say."
    ]
