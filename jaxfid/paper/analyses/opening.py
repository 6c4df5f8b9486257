"""What opens a report: fidelity across the tasks, and the paper's claims beside this run."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from jaxfid.paper.analyses.base import Finding, Unavailable
from jaxfid.paper.analyses.claims import by_claim, by_task
from jaxfid.paper.analyses.evidence import Evidence
from jaxfid.paper.analyses.groups import medians
from jaxfid.study.fidelity import Comparison

FILES = ("tasks.csv", "claims.csv")
_MAIN = (
    *("pred", "attr", "attr_sentence", "sampled_pred", "sampled_attr", "mag", "align"),
    *("attn_mean", "attn_max", "attn_rollout", "cross_attn_mean", "cross_attn_mean_abs"),
)
_COLUMNS = [
    *("task", "group", "metric", "statistic", "value", "lo", "hi"),
    *("lowest", "highest", "pairs", "least_coverage"),
]


@dataclass(frozen=True)
class Opening:
    #: The median over pairs, for each task, kind of pair and metric.
    fidelity: pd.DataFrame
    #: A line for each claim, and one for each claim and task.
    claims: pd.DataFrame
    claims_by_task: pd.DataFrame

    @property
    def metrics(self) -> list[str]:
        """Those of `fidelity` that a table across tasks shows, in order."""
        found = self.fidelity["metric"].unique()
        return [name for main in _MAIN for name in found if name.split()[0] == main]

    def files(self) -> dict[str, pd.DataFrame]:
        return dict(zip(FILES, (self.fidelity, self.claims_by_task), strict=True))


def opening_of(tasks: Sequence[tuple[Comparison, Sequence[Finding]]]) -> Opening | None:
    """None where no task has two models."""
    if not any(comparison.pairs for comparison, _ in tasks):
        return None
    tables, claims = [], []
    for comparison, findings in tasks:
        evidence = Evidence(comparison, findings)
        claims.append(by_task(evidence))
        try:
            tables.append(medians(evidence).assign(task=comparison.study.task.name))
        except Unavailable:
            continue
    lines = pd.concat(claims, ignore_index=True)
    fidelity = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
    return Opening(fidelity.reindex(columns=_COLUMNS), by_claim(lines), lines)
