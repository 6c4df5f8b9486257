"""What limits an outcome, in words. The lines are one level's, the best first."""

import math
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from jaxfid.auditing.breakdown import CONFIDENCE, THIRDS
from jaxfid.auditing.words import (
    Line,
    Lines,
    cases_of,
    figure_of,
    is_of_replies,
    joined,
    known,
    names_of,
    quoted,
    span,
    verb,
    with_outcome,
)
from jaxfid.core.digits import share, written
from jaxfid.study.notes import POOR_FIT
from jaxfid.study.study import Study

_LOW_MASS, _LOW_COVERAGE, LOW_SAME_LABEL = 0.5, 0.95, 0.75
#: An outcome that rests on fewer of the cases than this says so in the answer itself.
THIN_COVERAGE = 0.5
_NOTABLE_FLOOR = 0.1


def floors(measured: Lines) -> Iterator[str]:
    """For the best, and for any that qualifies without being clearly above its floor."""
    best, passed = measured[0], with_outcome(measured, "qualifies")
    trivial = [line for line in passed if line.lo <= line.floor_surface]
    line = max(trivial, key=lambda one: one.floor_surface, default=best)
    if trivial or line.floor_surface >= max(line.value / 2, _NOTABLE_FLOOR):
        names = line.surface.split(", ")
        features = joined(names) if len(names) < 3 else "a fit to the text's surface"
        said = f"With no model at all, {features} alone can reach {written(line.floor_surface)}"
        if trivial:
            said += f"; {verb(trivial, 'is', 'are')} not clearly better than that"
        yield f"{said}."
        if known(line.beyond_floor):
            yield f"With that removed, {line.candidate} has {written(line.beyond_floor)}."
    if best.statistic == "rv" and best.floor_shuffled >= _NOTABLE_FLOOR:
        yield (
            "With so many labels for so few prompts, even shuffled values reach "
            f"{written(best.floor_shuffled)}; the lower end of the interval allows for that."
        )


def held_by_labels(line: Line) -> str:
    state = "fails" if line.outcome == "fails" else "is undecided"
    return (
        f"{line.candidate} {state} by its labels: they match on {share(line.same_label)} of "
        f"the prompts ({span(line.same_label_lo, line.same_label_hi)}), against a bar of "
        f"{100 * line.same_label_bar:g}%."
    )


def reservations(measured: Lines, groups: Lines, target: str) -> Iterator[str]:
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
            f"only about {written(best.ceiling)}."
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
            drop = f"{written(line.value)} to {written(weakest.value)}"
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
            f"{cases_of(line)}; on the rest, {why}."
        )
    if fragile := [one for one in measured if one.bounded_outcome not in (None, one.outcome)]:
        yield (
            f"The outcome for {names_of(fragile)} hangs on the missing values: a rough guess at "
            "them changes it."
        )


def of_models(study: Study, models: Sequence[str], shown: Mapping[str, str]) -> list[str]:
    labelled = [name for name in models if not study.models[name].scored_options_whole]
    masses = study.overview["label_mass"][labelled].rename(shown)
    said = _low_mass(masses) if study.task.labels else []
    said += _poor_fits(study.overview["fit"][list(models)].rename(shown))
    local = [shown[name] for name in models if study.models[name].system_only]
    if local and (study.segments["role"] == "system").any():
        said.append(
            f"The released attributions of {', '.join(local)} are of the system prompt alone, so "
            "their outcomes say nothing of the user's text."
        )
    return said


def _poor_fits(fits: pd.Series) -> list[str]:
    """`fits` has each model's typical held-out R²."""
    poor = [f"{name} ({fit:.2f})" for name, fit in fits.items() if fit < POOR_FIT]
    if not poor:
        return []
    return [
        f"The fit to the subsets has a low held-out R² for {joined(poor)}, so the attribution "
        "level compares noisy estimates. More ablation.subsets, or a coarser unit, may help."
    ]


def _low_mass(masses: pd.Series) -> list[str]:
    """`masses` has the share of the probability that each model typically gives the labels."""
    low = [f"{name} ({mass:.1%})" for name, mass in masses.items() if mass < _LOW_MASS]
    if not low:
        return []
    return [
        f"The labels hold less than half of the probability for {joined(low)}, so the figures "
        "describe a preference among the labels, and not what the model would say."
    ]
