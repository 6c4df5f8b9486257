"""A candidate's columns, for verdict.csv and .json, the report, verdict.tex and the manual."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jaxfid.auditing.levels import Candidate, Gap, Labels, Level
from jaxfid.report.grids import Cell, estimate, percent
from jaxfid.report.text import fidelity, joined, number, quoted

_GAPS = {
    Gap.NO_EDITS: "no part of the prompts was edited (ablation.unit=none)",
    Gap.ONLY_TEXT: "the target gives only text, and no attributions",
    Gap.NO_INTERNALS: "only the outputs can be seen, and no internals",
    Gap.SYSTEM_ONLY: "the released run edited only the system prompt",
    Gap.ONLY_FIXED_TEXT: "all of the edited text is fixed text, which many rows share",
    Gap.CONSTANT: "it is constant: no prompt or edit changes its value",
}


class Column(NamedTuple):
    """One column, or a few whose `value` is a tuple. A page shows the first of them."""

    names: str
    value: Callable[[Candidate, Level], Any]
    #: For the manual, unless it describes these names for top.csv or for any table.
    about: str = ""
    #: The report shows those that have one, and verdict.tex those of them that `decide`.
    heading: str = ""
    cell: Callable[[Any], Cell | str] = estimate
    decides: bool = False

    def values(self, candidate: Candidate, level: Level) -> dict[str, Any]:
        value = self.value(candidate, level)
        parts = value if isinstance(value, tuple) else [value]
        return dict(zip(self.names.split(", "), parts, strict=False))


def reason_for(candidate: Candidate) -> str | None:
    """Why it was not measured."""
    return _GAPS[candidate.reason] if isinstance(candidate.reason, Gap) else candidate.reason


def swapped_labels(candidate: Candidate) -> str | None:
    return joined([" with ".join(map(quoted, group)) for group in candidate.swapped]) or None


def _labels(candidate: Candidate, level: Level) -> Labels:
    return candidate.labels if level.metric.per_prompt else Labels()


COLUMNS: Sequence[Column] = (
    Column("level, metric, statistic", lambda _, at: (at.name, at.metric.name, at.statistic)),
    Column("candidate, reason", lambda c, _: (c.name, reason_for(c))),
    Column("value, lo, hi", lambda c, _: (c.value, c.lo, c.hi)),
    Column(
        "outcome, bar",
        lambda c, level: (c.outcome, level.bar),
        "`qualifies`, `fails`, `undecided` or `not measured`, against this bar.",
    ),
    Column(
        "held_back, more_prompts",
        lambda c, _: (c.held_back, c.more_prompts),
        "The part of [the rule](method.md#the-verdict) that overruled the fidelity, and about how "
        "many more prompts would settle it.",
    ),
    Column(
        "inverted, swapped, constant",
        lambda c, _: (c.inverted, swapped_labels(c), c.labels.constant),
        "Whether it leans against the target, which labels it swaps, and its one label if it "
        "never gives another.",
    ),
    Column(
        "beyond_floor, beyond_floor_lo, beyond_floor_hi",
        lambda c, _: c.beyond,
        "Its fidelity beyond the baseline.",
        "Beyond the baseline",
        decides=True,
    ),
    Column(
        "top1, top1_lo, top1_hi",
        lambda c, _: c.top.top1,
        heading="Same top",
        cell=percent,
        decides=True,
    ),
    Column(
        "top1_baseline, beats_baseline",
        lambda c, _: (c.top.top1_baseline, c.top.beats_baseline),
        heading="Same top with no model",
        cell=percent,
        decides=True,
    ),
    Column(
        "top3_baseline, top3, top3_lo, top3_hi", lambda c, _: (c.top.top3_baseline, *c.top.top3)
    ),
    Column("coverage", lambda c, _: c.coverage, "", "Coverage", percent, decides=True),
    Column(
        "same_label, same_label_lo, same_label_hi, same_label_bar",
        lambda c, level: (*_labels(c, level).same[:3], _labels(c, level).bar),
        "The share of prompts on which both choose the same label, and any bar for that.",
        "Same label",
        percent,
        decides=True,
    ),
    Column(
        "n, prompts",
        lambda c, _: (c.n, c.prompts),
        "",
        "n",
        partial(number, form=","),
        decides=True,
    ),
    Column("r", lambda c, _: c.r, "", "r", partial(fidelity, sign="+")),
    Column(
        "rank, open_weights",
        lambda c, _: (c.rank, c.open_weights),
        "1 plus the number of candidates that are surely better; and whether it is open.",
        "Rank",
        partial(number, form="d"),
    ),
    Column(
        "rival, shared_value, rival_value, shared_n",
        lambda c, _: c.rival or (None, math.nan, math.nan, None),
        "The best other candidate, and both fidelities on the cases that they share.",
    ),
    Column(
        "floor_shuffled",
        lambda c, _: c.shuffled,
        "What shuffled values reach one time in twenty.",
        "Shuffled floor",
    ),
    Column(
        "floor_surface, surface",
        lambda c, _: (c.floor.baseline, ", ".join(c.floor.features) or None),
        "The baseline's fidelity and features.",
        "Baseline",
    ),
    Column(
        "fixed, fixed_lo, fixed_hi",
        lambda c, _: c.fixed,
        "Its fidelity on the text that many prompts share.",
        "On fixed text",
    ),
    Column(
        "unshared, unshared_lo, unshared_hi",
        lambda c, _: c.unshared,
        "Its fidelity without the other text that recurs, if any does.",
        "Without recurring text",
    ),
    Column(
        "ceiling, self_agreement",
        lambda _, level: (level.ceiling, level.repeat_r**2),
        "With `api.repeat`, the most that any candidate could reach, and the r² between the "
        "target's two calls.",
        "Ceiling",
    ),
    Column(
        "bounded, bounded_outcome, known",
        lambda c, _: (
            *((c.bounded.value, c.bounded.outcome) if c.bounded else (math.nan, None)),
            c.known,
        ),
        "The result with unlisted labels at their bound, and the share of cases that then have a "
        "value.",
        "With gaps filled",
    ),
    Column(
        "label_mass, target_label_mass",
        lambda c, level: (c.label_mass, level.target_label_mass),
        "The median probability that the labels hold.",
        "Label probability",
        percent,
    ),
)


def line(candidate: Candidate, level: Level) -> dict[str, Any]:
    """Of verdict.csv."""
    parts = (column.values(candidate, level) for column in COLUMNS)
    return {name: value for part in parts for name, value in part.items()}


def cells(candidate: Candidate, level: Level, deciding: bool = False) -> dict[str, Cell | str]:
    """What follows its name, outcome and fidelity, by heading: all, or the `deciding` alone."""
    return {
        column.heading: column.cell(next(iter(column.values(candidate, level).values())))
        for column in COLUMNS
        if column.heading and (column.decides or not deciding)
    }
