"""An audit's whole result."""

import json
from dataclasses import dataclass
from typing import Any

import pandas as pd

from jaxfid.settings import AuditSettings
from jaxfid.study.fidelity import Comparison
from jaxfid.verdict import sentences
from jaxfid.verdict.breakdown import Disagreement, breakdown, disagreements
from jaxfid.verdict.evidence import evidence


@dataclass(frozen=True)
class Level:
    name: str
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
    table: pd.DataFrame
    breakdown: pd.DataFrame
    worst: list[Disagreement]
    cautions: list[str]

    @property
    def levels(self) -> list[Level]:
        return [
            Level(
                str(name),
                sentences.QUESTIONS[str(name)],
                sentences.headline(str(name), lines, self.target),
                sentences.details(lines),
                lines,
            )
            for name, lines in self.table.groupby("level", sort=False)
        ]

    def __str__(self) -> str:
        paragraphs = [" ".join([level.answer, *level.details]) for level in self.levels]
        return "\n\n".join(paragraphs + self.cautions)

    def to_json(self) -> dict[str, Any]:
        return {
            "target": self.target,
            "levels": {
                level.name: {
                    "answer": level.answer,
                    "details": level.details,
                    "candidates": json.loads(
                        level.table.drop(columns="level").to_json(orient="records")
                    ),
                }
                for level in self.levels
            },
            "cautions": self.cautions,
        }


def judge(comparison: Comparison, target: str, audit: AuditSettings) -> Verdict:
    table, study = evidence(comparison, target, audit), comparison.study
    # The examples set the target against the candidate that explains it best.
    ranked = table.query("level != 'cross-level'").dropna(subset="value")
    best = ranked.sort_values("level", kind="stable")["candidate"].head(1)
    worst = [one for name in best for one in disagreements(study, name, target, audit.examples)]
    cautions = sentences.cautions(table, target) if study.task.labels else []
    return Verdict(target, table, breakdown(comparison, target), worst, cautions)
