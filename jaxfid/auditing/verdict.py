"""An audit's whole result."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from jaxfid.auditing import labels, record, sentences, top_sentences
from jaxfid.auditing.breakdown import breakdown
from jaxfid.auditing.cautions import of_models
from jaxfid.auditing.change import change
from jaxfid.auditing.drivers import drivers
from jaxfid.auditing.evidence import evidence
from jaxfid.auditing.examples import Case, disagreements
from jaxfid.auditing.gate import Gate, gate
from jaxfid.auditing.part import VerdictPart
from jaxfid.auditing.recommendation import Recommendation, leading_line, recommend
from jaxfid.auditing.record import Record
from jaxfid.auditing.stopping import Stopping
from jaxfid.auditing.top import IN_VERDICT, TopSegments
from jaxfid.auditing.words import grouped, lines_of
from jaxfid.config.settings import Settings
from jaxfid.core import Metric
from jaxfid.study import old as saturation
from jaxfid.study import versions
from jaxfid.study.fidelity import Comparison

_FORMAT_VERSION = 1
_SECTIONS = ("top", "drivers", "confusion", "accuracy", "change", "stopping")
#: Every file that an audit may write.
FILES = (
    *("verdict.json", "verdict.csv", "breakdown.csv", record.FILE),
    *(f"{name}.csv" for name in _SECTIONS),
)


@dataclass(frozen=True)
class Level:
    name: str
    metric: Metric
    question: str
    answer: str
    details: list[str]
    table: pd.DataFrame

    @property
    def outcome(self) -> str:
        """The best outcome of any candidate."""
        outcomes = set(self.table["outcome"])
        order = ("qualifies", "undecided", "fails", "not measured")
        return next(outcome for outcome in order if outcome in outcomes)


@dataclass(frozen=True)
class Verdict:
    """`table` has a line for each level and candidate; `breakdown` one for each group too.

    `leader` is the recommended candidate, or else the one that comes nearest. The examples and
    the sentences of the sections are about it. A section that does not apply is None.
    """

    target: str
    levels: list[Level]
    table: pd.DataFrame
    breakdown: pd.DataFrame
    worst: list[Case]
    cautions: list[str]
    recommendation: Recommendation
    leader: str | None
    record: Record
    top: VerdictPart
    drivers: VerdictPart | None = None
    confusion: VerdictPart | None = None
    accuracy: VerdictPart | None = None
    change: VerdictPart | None = None
    stopping: Stopping | None = None
    gate: Gate | None = None

    def __str__(self) -> str:
        def said(*parts: VerdictPart | Stopping | None) -> str:
            return " ".join(sentence for part in parts if part for sentence in part.sentences)

        paragraphs = [
            str(self.recommendation),
            *(" ".join([level.answer, *level.details]) for level in self.levels),
            *(said(self.top), said(self.drivers), said(self.confusion, self.accuracy)),
            *self.cautions,
            *(said(self.change), said(self.stopping), self.gate.sentence if self.gate else ""),
        ]
        return "\n\n".join(filter(None, paragraphs))

    @property
    def sections(self) -> dict[str, VerdictPart | Stopping]:
        return {name: part for name in _SECTIONS if (part := getattr(self, name))}

    def files(self) -> dict[str, pd.DataFrame | bytes]:
        """All but verdict.json, by their names."""
        tables = {f"{name}.csv": part.table for name, part in self.sections.items()}
        return {
            "verdict.csv": self.table,
            "breakdown.csv": self.breakdown,
            **{name: table for name, table in tables.items() if len(table)},
            record.FILE: self.record.to_bytes(),
        }

    def to_json(self) -> dict[str, Any]:
        sections: dict[str, Any] = dict.fromkeys(_SECTIONS) | {
            name: {"sentences": part.sentences, "lines": _records(part.table)}
            for name, part in self.sections.items()
        }
        if self.stopping:
            sections["stopping"] |= self.stopping.to_json()
        return {
            "format_version": _FORMAT_VERSION,
            "target": self.target,
            "recommendation": asdict(self.recommendation),
            "levels": {
                level.name: {
                    "outcome": level.outcome,
                    "answer": level.answer,
                    "details": level.details,
                    "candidates": _records(level.table.drop(columns="level")),
                }
                for level in self.levels
            },
            "cautions": self.cautions,
            **sections,
            "gate": self.gate and asdict(self.gate),
        }


def judge(
    comparison: Comparison,
    target: str,
    settings: Settings,
    names: Mapping[str, str] | None = None,
    stopping: Stopping | None = None,
    earlier: Record | None = None,
) -> Verdict:
    """`names` are what the sentences call the models; the tables keep them as typed."""
    study, audit, segments = comparison.study, settings.audit, TopSegments(comparison, target)
    shown = dict(names or {name: name for name in study.models})
    table = evidence(comparison, target, settings, stopping.stretch if stopping else 1)
    top, groups = segments.table(table), breakdown(comparison, target, table)
    keys = ["level", "candidate"]
    table = table.merge(top.loc[top["without"].isna(), keys + IN_VERDICT], "left", on=keys)
    lines, top_lines, group_lines = (lines_of(one, shown) for one in (table, top, groups))
    leader = line.typed if (line := leading_line(lines)) else None

    levels = []
    for own in grouped(lines, "level"):
        name, metric = own[0].level, comparison.metrics[own[0].metric]
        question = sentences.QUESTIONS[name].format(shown[target])
        answer = sentences.headline(name, own, shown[target])
        details = sentences.details(own, group_lines, shown[target])
        levels.append(Level(name, metric, question, answer, details, table[table["level"] == name]))
    cautions = of_models(study, [*table["candidate"].unique(), target], shown)
    sampling = comparison.sampling
    cautions += [" ".join(saturation.sentences(sampling, name)) for name in sampling.names]
    cautions += versions.provenance(study)
    if audit.by and study.groups.empty:
        cautions.append(
            "audit.by was not applied: released scores have no columns without their data."
        )
    grave = of_models(study, [leader, target], shown) if leader else []
    values = record.record_of(segments, table)
    return Verdict(
        *(target, levels, table, groups),
        worst=disagreements(comparison, leader, target, audit.examples) if leader else [],
        cautions=cautions,
        recommendation=recommend(lines, top_lines, group_lines, shown[target], grave),
        leader=leader,
        record=values,
        top=VerdictPart(top, top_sentences.of(top_lines, leader, shown[target], segments.dominant)),
        drivers=drivers(segments.study, target, leader, shown),
        confusion=labels.confusion(study, target, leader, shown),
        accuracy=labels.accuracy(study, target, leader, shown),
        change=change(earlier, values, study, shown) if earlier else None,
        stopping=stopping,
        gate=gate(audit.require, table, shown),
    )


def _records(table: pd.DataFrame) -> Any:
    return json.loads(table.to_json(orient="records", double_precision=15))
