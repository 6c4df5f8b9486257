"""What a run found, ready to be shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from jaxfid.analyses import chosen
from jaxfid.analyses.base import Analysis, Finding, once_per_pair
from jaxfid.auditing.evidence import levels
from jaxfid.auditing.verdict import Verdict, judge
from jaxfid.config.settings import Settings
from jaxfid.records import Extra
from jaxfid.study.fidelity import Comparison
from jaxfid.study.names import short_names
from jaxfid.study.study import Study


@dataclass(frozen=True)
class Results:
    """One task's."""

    comparison: Comparison
    findings: list[Finding]
    verdict: Verdict | None

    @property
    def study(self) -> Study:
        return self.comparison.study

    @cached_property
    def pair_figures(self) -> pd.DataFrame:
        """Each measured r² or RV, once, with its signed r."""
        keys, table = ["surrogate", "target", "metric"], self.comparison.table
        signs = table[table["statistic"] == "r"].rename(columns={"value": "r"})[[*keys, "r"]]
        figures = self.comparison.headline.dropna(subset="value").merge(signs, on=keys)
        return once_per_pair(self.comparison, figures) if len(figures) else figures


def requested(settings: Settings) -> tuple[list[Analysis], frozenset[Extra]]:
    """The analyses and the costly signals that they need. A wrong name fails here, early."""
    levels(settings.audit)
    analyses = chosen(settings.analyses)
    return analyses, frozenset(analysis.extra for analysis in analyses if analysis.extra)


def analyse(study: Study, analyses: Sequence[Analysis], settings: Settings) -> Results:
    comparison, target = Comparison(study, settings.target), settings.target
    if any("repeat_log_probs" in scores.original for scores in study.models.values()):
        analyses = chosen([*(analysis.name for analysis in analyses), "self_agreement"])
    audits = target in study.models and len(study.models) > 1
    names = short_names(list(study.models))
    verdict = judge(comparison, target, settings.audit, names) if target and audits else None
    return Results(comparison, [analysis.run(comparison) for analysis in analyses], verdict)
