"""What a study shows: its fidelity, the analyses' findings and any verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from jaxfid.auditing.examples import Case, first_cases
from jaxfid.auditing.record import Record
from jaxfid.auditing.rounds import is_audit
from jaxfid.auditing.stopping import Stopping
from jaxfid.auditing.verdict import Verdict, judge
from jaxfid.config.settings import Settings
from jaxfid.paper.analyses import due
from jaxfid.paper.analyses.base import Analysis, Finding
from jaxfid.standin.trial import StandIn
from jaxfid.study.fidelity import Comparison, by_field
from jaxfid.study.study import Study


@dataclass(frozen=True)
class Summary:
    """Figures for the terminal. `table` has `keys`, and value, lo, hi, n and coverage."""

    title: str
    table: pd.DataFrame
    keys: tuple[str, ...]


@dataclass(frozen=True)
class Results:
    """One task's. An experiment adds `tables`, by the names of their files, and `summaries`."""

    comparison: Comparison
    findings: list[Finding]
    verdict: Verdict | None
    #: The prompts that the report paints.
    cases: Sequence[Case] = ()
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    summaries: Sequence[Summary] = ()
    #: Called only if the stand-in is asked for.
    fit_stand_in: Callable[[], StandIn] | None = None

    @property
    def study(self) -> Study:
        return self.comparison.study

    @cached_property
    def stand_in(self) -> StandIn | None:
        return self.fit_stand_in() if self.fit_stand_in else None

    @cached_property
    def by_field(self) -> pd.DataFrame:
        return by_field(self.comparison)

    @cached_property
    def pair_figures(self) -> pd.DataFrame:
        """Each measured r² or RV, once, with its signed r."""
        keys, table = ["surrogate", "target", "metric"], self.comparison.table
        signs = table[table["statistic"] == "r"].rename(columns={"value": "r"})[[*keys, "r"]]
        figures = self.comparison.headline.dropna(subset="value").merge(signs, on=keys)
        return self.comparison.once_per_pair(figures) if len(figures) else figures


def analyse(
    study: Study,
    analyses: Sequence[Analysis],
    settings: Settings,
    stopping: Stopping | None = None,
    earlier: Record | None = None,
) -> Results:
    comparison, target = Comparison(study, settings.target), settings.target
    verdict = None
    if target and is_audit(study, target):
        verdict = judge(comparison, target, settings, study.names, stopping, earlier)
    cases = verdict.worst if verdict else first_cases(study, settings.audit.examples)
    findings = [analysis.run(comparison) for analysis in due(analyses, study)]
    return Results(comparison, findings, verdict, cases)
