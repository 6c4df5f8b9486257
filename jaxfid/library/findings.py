"""The analyses of a call, as tables and figures."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from jaxfid.core.errors import JaxfidError, unknown
from jaxfid.paper.analyses import chosen
from jaxfid.paper.analyses.base import Finding
from jaxfid.report.notebook import finding_view
from jaxfid.report.results import Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class AnalysisResult:
    """`table` is that of figures/NAME.csv. Where there is none, it is empty and `reason` says why.

    `left_out` gives the reason for each model that could not supply it.
    """

    def __init__(self, finding: Finding, names: Mapping[str, str]) -> None:
        self._finding, self._names = finding, names
        self.name, self.title = finding.analysis.name, finding.analysis.title
        self.caption, self.reason = finding.analysis.caption, finding.reason
        self.table = pd.DataFrame() if finding.table is None else finding.table.copy()
        self.left_out = dict(finding.left_out)

    @cached_property
    def figure(self) -> "Figure":
        """A matplotlib figure, drawn when it is first asked for."""
        from jaxfid.report.figures import draw

        found = self._finding
        if found.table is None:
            raise JaxfidError(f"The analysis {self.name} has no figure: {self.reason}.")
        return draw(found.table, found.analysis.chart, self._names, found.coverage)

    def __repr__(self) -> str:
        return f"AnalysisResult({self.name}: {self.reason or f'{len(self.table):,} lines'})"

    def _repr_html_(self) -> str:
        return finding_view(self._finding, self._names)


class Analyses(Mapping[str, AnalysisResult]):
    """By name. Those of `later` cost nothing until they are read."""

    def __init__(self, results: Results, later: Sequence[str] = ()) -> None:
        self._comparison, self._names = results.comparison, results.study.names
        self._made = {
            one.analysis.name: AnalysisResult(one, self._names) for one in results.findings
        }
        self._all = list(dict.fromkeys([*later, *self._made]))

    def __getitem__(self, name: str) -> AnalysisResult:
        if name not in self:
            raise KeyError(f"{unknown('analysis', name, self._all)} Others need analyses=[...].")
        if name not in self._made:
            (analysis,) = chosen([name])
            self._made[name] = AnalysisResult(analysis.run(self._comparison), self._names)
        return self._made[name]

    def __contains__(self, name: object) -> bool:
        return name in self._all

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def __repr__(self) -> str:
        return f"Analyses({', '.join(self._all)})"

    def _repr_html_(self) -> str | None:
        return "".join(one._repr_html_() for one in self.values()) or None
