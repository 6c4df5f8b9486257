"""An audit's tables and its verdict.json, made from the verdict when they are asked for."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import pandas as pd

from jaxfid.auditing.change import EVIDENCE, Change
from jaxfid.auditing.stopping import Stopping
from jaxfid.auditing.top import TopMatch
from jaxfid.auditing.verdict import Verdict
from jaxfid.paper.analyses.base import Finding
from jaxfid.paper.analyses.charts import BEST_FIT, BEST_MODEL, BEYOND
from jaxfid.report.columns import line
from jaxfid.report.sections import (
    TOP_GAPS,
    by_contest,
    by_share,
    grouping_name,
    kind_name,
    rule_name,
    why_not_compared,
)
from jaxfid.report.wording import AuditView

Line = dict[str, Any]

_FORMAT_VERSION = 1
_SECTIONS = ("top", "drivers", "confusion", "accuracy", "change", "stopping")
#: Every file that a verdict may have.
VERDICT_FILES = (
    *("verdict.json", "verdict.tex", EVIDENCE),
    *(f"{name}.csv" for name in ("verdict", "breakdown", *_SECTIONS)),
)
#: These tables have their columns even with no line.
_BREAKDOWN = [
    *("by", "group", "candidate", "metric", "outcome"),
    *("value", "lo", "hi", "r", "inverted", "n", "prompts", "in_group"),
]
_CHANGE = [
    *("level", "figure", "candidate", "earlier_candidate", "earlier", "now"),
    *("difference", "lo", "hi", "prompts", "change", "reason"),
]
#: The order that programs may rely on. Newer columns follow, in their own order.
_RELEASED = [
    *("level", "candidate", "open_weights", "outcome", "rank", "metric", "statistic", "bar"),
    *("value", "lo", "hi", "r", "inverted", "n", "prompts", "more_prompts", "same_label"),
    *("floor_shuffled", "floor_surface", "surface", "ceiling", "self_agreement", "coverage"),
    *("bounded", "bounded_outcome", "label_mass", "target_label_mass", "reason", "beyond_floor"),
    *("beyond_floor_lo", "beyond_floor_hi", "rival", "shared_value", "rival_value", "shared_n"),
    *("same_label_lo", "same_label_hi", "same_label_bar", "held_back", "swapped"),
    *("top1", "top1_lo", "top1_hi", "top1_baseline", "top3", "top3_lo", "top3_hi"),
    *("top3_baseline", "beats_baseline"),
]
_NULLABLE: dict[type, str] = {float: "float", int: "Int64"}
_BEATS = {"beats_baseline": "boolean"}


def audit_tables(verdict: Verdict) -> dict[str, pd.DataFrame]:
    """Those that apply, by the stems of their files. Models are named as they were typed."""
    levels = verdict.levels.values()
    candidates = pd.DataFrame(
        line(candidate, level) for level in levels for candidate in level.candidates
    )
    candidates = candidates[_RELEASED].join(candidates.drop(columns=_RELEASED))
    counts = dict.fromkeys(("rank", "more_prompts", "shared_n"), "Int64")
    tops = [
        _top(level.name, name, match)
        for level in levels
        for contest in by_contest(level)
        for name, match in contest.items()
    ]
    blank = _top("", "", TopMatch())  # It gives the columns and their types, even with no line.
    types = {name: _NULLABLE.get(type(value), "object") for name, value in blank.items()}
    tables = {
        "verdict": candidates.astype(counts | _BEATS),
        "breakdown": pd.DataFrame(_groups(verdict), columns=_BREAKDOWN),
        "top": pd.DataFrame(tops, columns=list(blank)).astype(types | _BEATS),
    }
    if verdict.drivers:
        drivers = [driver for group in by_share(verdict.drivers) for driver in group]
        kinds = pd.DataFrame([driver.kind for driver in drivers], columns=["kind", "name"])
        tables["drivers"] = kinds.join(pd.DataFrame(drivers).drop(columns="kind"))
    if verdict.confusions:
        tables["confusion"] = pd.DataFrame(
            {"candidate": name, "target_label": right, "candidate_label": given, "prompts": count}
            for name, counts in verdict.confusions.items()
            for (right, given), count in counts.items()
        )
    if verdict.accuracies:
        tables["accuracy"] = pd.DataFrame(
            {"model": name, "accuracy": right.value, "lo": right.lo, "hi": right.hi, "n": n}
            for name, (right, n) in verdict.accuracies.items()
        )
    if verdict.change:
        differences = pd.DataFrame(_differences(verdict.change), columns=_CHANGE)
        tables["change"] = differences.astype({"prompts": "Int64"})
    if verdict.stopping:
        tables["stopping"] = pd.DataFrame(
            {"round": number, "prompts": look.prompts, "open": left, "stretch": look.stretch}
            for number, (look, left) in enumerate(verdict.stopping.looks, 1)
        )
    return tables


def with_levels(finding: Finding, verdict: Verdict) -> Finding:
    """The plot of baselines opens with prediction and attribution, in the verdict's own figures."""
    if finding.analysis.name != "baselines" or finding.table is None:
        return finding
    lines = []
    for level in verdict.levels.values():
        if level.metric.cross or not level.measured:
            continue
        best = level.measured[0]
        shared = {"metric": level.metric.name, "target": verdict.target, "n": best.n}
        model, features = shared | {"surrogate": best.name}, ", ".join(best.floor.features)
        beyond = dict(zip(("value", "lo", "hi"), best.beyond, strict=False))
        lines += [
            shared | {"predictor": BEST_FIT, "value": best.floor.baseline, "features": features},
            model | {"predictor": BEST_MODEL, "value": best.value, "lo": best.lo, "hi": best.hi},
            model | {"predictor": BEYOND, **beyond},
        ]
    table = pd.DataFrame([*lines, *finding.table.to_dict("records")], columns=finding.table.columns)
    return replace(finding, table=table)


def verdict_json(audit: AuditView, tables: dict[str, pd.DataFrame]) -> dict[str, Any]:
    verdict, candidates = audit.verdict, tables["verdict"].set_index("level")
    sections: dict[str, Any] = dict.fromkeys(_SECTIONS) | {
        name: {"sentences": audit.sections.sentences.get(name, []), "lines": _records(table)}
        for name, table in tables.items()
        if name in _SECTIONS
    }
    if verdict.stopping:
        sections["stopping"] |= _stopping(verdict.stopping)
    return {
        "format_version": _FORMAT_VERSION,
        "target": verdict.target,
        "recommendation": asdict(audit.recommendation),
        "levels": {
            name: {
                "outcome": view.level.outcome,
                "answer": view.answer,
                "details": view.details,
                "candidates": _records(candidates.loc[[name]]),
            }
            for name, view in audit.levels.items()
        },
        "cautions": audit.cautions,
        **sections,
        "gate": {"passed": verdict.gate.passed, "sentence": audit.gate} if verdict.gate else None,
        "figures": [figure._asdict() for figure in audit.figures],
    }


def _top(level: str, candidate: str, match: TopMatch) -> Line:
    counted = match.gap != "only text"
    return {
        "level": level,
        "candidate": candidate,
        "without": match.without and kind_name(match.without),
        "prompts": match.top1.prompts if counted else None,
        "coverage": match.coverage,
        **match.top1.columns("top1"),
        "top1_baseline": match.top1_baseline,
        "top1_chance": match.top1_chance,
        **match.gain.columns("gain"),
        "beats_baseline": match.beats_baseline,
        "rule": match.rule and rule_name(match.rule),
        **match.top3.columns("top3"),
        "top3_baseline": match.top3_baseline,
        "top3_prompts": match.top3.prompts if counted else None,
        **match.pooled.fidelity.columns("fidelity"),
        "fidelity_baseline": match.pooled.baseline,
        **match.within.fidelity.columns("within"),
        "within_baseline": match.within.baseline,
        "reason": match.gap and TOP_GAPS[match.gap],
        "unanswered": match.unanswered if counted else None,
    }


def _groups(verdict: Verdict) -> Iterator[Line]:
    for grouping in verdict.groupings:
        shared = {"by": grouping_name(grouping, verdict), "metric": grouping.level.metric.name}
        for group, size in grouping.sizes.items():
            for name, decisions in grouping.decisions.items():
                place = {"group": group, "candidate": name, "in_group": size}
                yield shared | place | vars(decisions[group])


def _differences(change: Change) -> Iterator[Line]:
    for difference in change.differences:
        gain = difference.gain
        paired = difference.obstacle not in ("other task", "absent", "sampled")
        yield {
            "level": difference.level,
            "figure": difference.statistic,
            "candidate": difference.candidate,
            "earlier_candidate": difference.earlier_candidate,
            "earlier": difference.earlier,
            "now": difference.now,
            "difference": gain.value,
            "lo": gain.lo,
            "hi": gain.hi,
            "prompts": gain.prompts if paired else None,
            "change": difference.trend,
            "reason": why_not_compared(difference, change),
        }


def _stopping(stopping: Stopping) -> dict[str, object]:
    saving, left = stopping.saving, stopping.available - stopping.prompts
    return {
        "settled": stopping.settled,
        "prompts": stopping.prompts,
        "available": stopping.available,
        "seed": stopping.seed,
        "saved": {"prompts": left, **saving._asdict()} if saving else None,
    }


def _records(table: pd.DataFrame) -> Any:
    return json.loads(table.to_json(orient="records", double_precision=15))
