"""What one task gives the claims and the medians: its resampled figures, and its findings."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxfid.core import Metric
from jaxfid.paper.analyses.base import Finding, Unavailable
from jaxfid.stats.bootstrap import Agreement
from jaxfid.study.fidelity import Comparison, Pair


class Evidence:
    """Every mask and agreement is over `comparison.pairs_for(metric)`."""

    def __init__(self, comparison: Comparison, findings: Sequence[Finding] = ()) -> None:
        self.comparison = comparison
        self._findings = {finding.analysis.name: finding for finding in findings}

    def agreement(self, metric: Metric) -> Agreement:
        return self.comparison.of_all_pairs(metric)

    def among(self, pairs: Sequence[Pair], metric: Metric) -> Bool[np.ndarray, " pairs"]:
        """Under a symmetric metric, a pair and its mirror image count once."""
        order = list(self.comparison.study.models).index
        wanted = {one if metric.cross else tuple(sorted(one, key=order)) for one in pairs}
        return np.array([pair in wanted for pair in self.comparison.pairs_for(metric)], bool)

    def table(self, analysis: str, how: str | None = None) -> pd.DataFrame:
        """Of an analysis that is too costly to run unasked. `how` says how to ask for it."""
        if (finding := self._findings.get(analysis)) is None:
            raise Unavailable(how or f"it needs {analysis} among the analyses")
        if finding.table is None:
            raise Unavailable(finding.reason)
        return finding.table
