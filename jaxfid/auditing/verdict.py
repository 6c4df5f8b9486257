"""An audit's whole result."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from jaxfid.auditing import sentences
from jaxfid.auditing.breakdown import breakdown
from jaxfid.auditing.evidence import evidence
from jaxfid.auditing.examples import Case, disagreements
from jaxfid.config.audit import AuditSettings
from jaxfid.config.settings import Settings
from jaxfid.records import Metric
from jaxfid.study.fidelity import Comparison
from jaxfid.study.study import Study

_FORMAT_VERSION = 1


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
    """`table` has a line for each level and candidate; `breakdown` one for each group too."""

    target: str
    levels: list[Level]
    table: pd.DataFrame
    breakdown: pd.DataFrame
    worst: list[Case]
    cautions: list[str]

    def __str__(self) -> str:
        paragraphs = [" ".join([level.answer, *level.details]) for level in self.levels]
        return "\n\n".join(paragraphs + self.cautions)

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": _FORMAT_VERSION,
            "target": self.target,
            "levels": {
                level.name: {
                    "outcome": level.outcome,
                    "answer": level.answer,
                    "details": level.details,
                    "candidates": json.loads(
                        level.table.drop(columns="level").to_json(
                            orient="records", double_precision=15
                        )
                    ),
                }
                for level in self.levels
            },
            "cautions": self.cautions,
        }


def judge(
    comparison: Comparison,
    target: str,
    settings: Settings,
    names: Mapping[str, str] | None = None,
) -> Verdict:
    """`names` are what the sentences call the models; the tables keep them as typed."""
    study, audit = comparison.study, settings.audit
    table = evidence(comparison, target, settings)
    groups = breakdown(comparison, target, table)
    shown = dict(names or {name: name for name in study.models})

    def renamed(lines: pd.DataFrame) -> pd.DataFrame:
        models = lines.columns.intersection(["candidate", "rival"])
        return lines.assign(**{column: lines[column].map(shown) for column in models})

    levels = []
    for name, lines in table.groupby("level", sort=False):
        metric = comparison.metrics[lines["metric"].iloc[0]]
        own = groups[groups["metric"] == metric.name]
        question = sentences.QUESTIONS[name].format(shown[target])
        answer = sentences.headline(name, renamed(lines), shown[target])
        details = sentences.details(renamed(lines), renamed(own), shown[target])
        levels.append(Level(name, metric, question, answer, details, lines))
    whole = [name for name, scores in study.models.items() if scores.scored_options_whole]
    masses = study.overview["label_mass"][[*table["candidate"].unique(), target]].drop(whole)
    cautions = sentences.low_mass(masses.rename(shown)) if study.task.labels else []
    cautions += sentences.poor_fits(study.overview["fit"].rename(shown))
    cautions += _of_released(study, audit, shown)
    worst = _worst(comparison, table, target, audit)
    return Verdict(target, levels, table, groups, worst, cautions)


def _worst(
    comparison: Comparison, table: pd.DataFrame, target: str, audit: AuditSettings
) -> list[Case]:
    """Against the candidate that explains the target best, or else predicts it best."""
    for level in ("attribution", "prediction"):
        lines = table[table["level"] == level].dropna(subset="value")
        if len(lines):
            return disagreements(comparison, lines["candidate"].iloc[0], target, audit.examples)
    return []


def _of_released(study: Study, audit: AuditSettings, shown: Mapping[str, str]) -> list[str]:
    said = []
    local = [shown[n] for n, one in study.models.items() if one.system_only]
    if local and (study.segments["role"] == "system").any():
        said.append(
            f"The released attributions of {', '.join(local)} are of the system prompt alone, so "
            "their outcomes say nothing of the user's text."
        )
    if audit.by and study.groups.empty:
        said.append("audit.by was not applied: released scores have no columns without their data.")
    return said
