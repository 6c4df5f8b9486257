"""The practical figure in words. The lines are those of top.csv."""

from collections.abc import Iterator

from jaxfid.auditing.cautions import THIN_COVERAGE
from jaxfid.auditing.dominance import DominantKind
from jaxfid.auditing.words import Line, Lines, grouped, known, span, verb
from jaxfid.core.digits import share, written

#: A lead of less than this is lost in rounding.
_VISIBLE = 0.005


def of(lines: Lines, leader: str | None, target: str, dominant: DominantKind | None) -> list[str]:
    """The leader's figures, or else the first candidate's; and all who do not beat the rule."""
    measured = [line for line in lines if known(line.top1)]
    if not measured:
        return [f"The top segments were not compared: {line.reason}." for line in lines[:1]]
    each = grouped(measured, "level", "typed")
    own = next((one for one in each if one[0].typed == leader), each[0])
    unbeaten = [line for line in measured if line.beats_baseline is False]
    # One that loses on all segments needs no second mention.
    once = [lines[0] for lines in grouped(unbeaten, "level", "typed")]
    return [*_leader(own, target, dominant), *map(no_better, grouped(once, "level", "without"))]


def how_often(line: Line, target: str, name: str = "it") -> str:
    ranks = f"moves {name} most" if line.level == "attribution" else f"{name} ranks first"
    return (
        f"The part of the prompt that {ranks}{_how(line)} is also the one that moves {target} most "
        f"on {share(line.top1)} of {line.prompts:,} prompts ({span(line.top1_lo, line.top1_hi)})"
        f"{_against_rule(line.top1_baseline, line.rule)}."
    )


def few(line: Line) -> Iterator[str]:
    """The prompts that have all their values may well be the easier ones."""
    if line.coverage < THIN_COVERAGE:
        yield (
            f"Only {share(line.coverage)} of the prompts could be counted for the top segment; the "
            "rest lack a value for some segment, or have none that stands out."
        )


def without_dominant(line: Line) -> str:
    return (
        f"Without {line.without}, it finds the top segment on {share(line.top1)} of the "
        f"prompts{_against_rule(line.top1_baseline)}."
    )


def no_better(lines: Lines) -> str:
    """Of candidates at one level, among the same segments."""
    first = lines[0]
    start = f"Without {first.without}, at" if first.without else "At"
    beat = "clearly beat" if any(line.gain >= _VISIBLE for line in lines) else "beat"
    said = (
        f"{start} finding the top segment{_how(first)}, {verb(lines, 'does', 'do')} not {beat} a "
        "rule with no model"
    )
    if len(lines) > 1:
        return f"{said}."
    return f"{said}: {share(first.top1)} against {share(first.top1_baseline)}."


def _leader(own: Lines, target: str, dominant: DominantKind | None) -> Iterator[str]:
    for line in own:
        if line.without and dominant:
            often = share(dominant.share)
            yield f"On {often} of the prompts, {dominant.name} moves {target} most."
            yield without_dominant(line)
            continue
        yield how_often(line, target, line.candidate)
        yield from few(line)
        if known(line.top3):
            yield (
                f"That top segment is among its first three on {share(line.top3)} of the "
                f"{line.top3_prompts:,} prompts that have more{_against_rule(line.top3_baseline)}."
            )
        if known(line.within):
            floor = line.within_baseline
            beside = f", against {written(floor)} with no model" if known(floor) else ""
            yield f"Within prompts, its fidelity is {written(line.within)}{beside}."


def _how(line: Line) -> str:
    return " by internal signals" if line.level == "cross-level" else ""


def _against_rule(baseline: float, rule: str | None = None) -> str:
    if not known(baseline):
        return ""
    how = f"for the best rule with no model ({rule})" if rule else "with no model"
    return f", against {share(baseline)} {how}"
