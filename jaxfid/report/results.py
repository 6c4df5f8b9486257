"""One task's results, and the views of them that all pages share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxfid.auditing.breakdown import Case
from jaxfid.auditing.stand_in.training import Declined, Trained
from jaxfid.auditing.verdict import Verdict
from jaxfid.paper.analyses.base import Finding
from jaxfid.report.estimates import StandIn
from jaxfid.report.tables import audit_tables
from jaxfid.report.wording import AuditView
from jaxfid.signals.outputs import ATTR
from jaxfid.study.attributions import Attributions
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
    fit_stand_in: Callable[[], Trained | Declined] | None = None

    @property
    def study(self) -> Study:
        return self.comparison.study

    @cached_property
    def attributions(self) -> Attributions:
        return Attributions.of(self.study, self.comparison.target)

    @property
    def eligible(self) -> Bool[np.ndarray, " segments"]:
        """The segments that may be marked as the top. An audit leaves fixed text aside."""
        every = np.ones(len(self.study.segments), bool)
        return self.comparison.varying(ATTR) if self.verdict else every

    @cached_property
    def audit(self) -> AuditView | None:
        return AuditView(self.verdict, self.comparison) if self.verdict else None

    @cached_property
    def audit_tables(self) -> dict[str, pd.DataFrame]:
        return audit_tables(self.verdict) if self.verdict else {}

    @cached_property
    def stand_in(self) -> StandIn | None:
        return StandIn.of(self.fit_stand_in(), self.study) if self.fit_stand_in else None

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
