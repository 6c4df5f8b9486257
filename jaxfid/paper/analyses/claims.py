"""What a run says of the paper's claims, task by task and over all, and the table across tasks."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import starmap

import numpy as np
import pandas as pd

from jaxfid.core.errors import counted, listed
from jaxfid.paper.analyses.base import Finding, Unavailable
from jaxfid.stats.bootstrap import FEWEST_PROMPTS
from jaxfid.study.fidelity import Comparison

BORNE_OUT, NOT_BORNE_OUT, MIXED = "borne out", "not borne out", "mixed"
UNDECIDED, NOT_TESTED = "undecided", "not tested by this run"
FILES = ("tasks.csv", "claims.csv")
_MAIN = (
    *("pred", "attr", "attr_sentence", "sampled_pred", "sampled_attr", "mag", "align"),
    *("attn_mean", "attn_max", "attn_rollout", "cross_attn_mean", "cross_attn_mean_abs"),
)
_OF_FIDELITY = [
    *("task", "group", "metric", "statistic", "value", "lo", "hi"),
    *("lowest", "highest", "pairs", "least_coverage"),
]
_OF_A_CLAIM = ["claim", "section", "statement", "paper", "rule"]


def by_task(comparison: Comparison, findings: Sequence[Finding]) -> pd.DataFrame:
    """A line for each claim. `margin` is positive in the claim's favour."""
    from jaxfid.paper.analyses.checks import CLAIMS, Evidence  # They import the analyses.

    evidence, lines = Evidence(comparison, findings), []
    for stated, check in CLAIMS:
        try:
            margin = check(evidence)
            outcome = {True: BORNE_OUT, False: NOT_BORNE_OUT, None: UNDECIDED}[margin.holds]
            measured = outcome, margin.found, margin.value, margin.lo, margin.hi
            if margin.prompts < FEWEST_PROMPTS:
                few = f"{margin.found}, on only {counted(margin.prompts, 'prompt')}"
                measured = UNDECIDED, few, *measured[2:]
        except Unavailable as reason:
            measured = NOT_TESTED, str(reason), np.nan, np.nan, np.nan
        lines.append((*stated, comparison.study.task.name, *measured))
    columns = [*_OF_A_CLAIM, "task", "outcome", "found", "margin", "lo", "hi"]
    return pd.DataFrame(lines, columns=columns)


def by_claim(lines: pd.DataFrame) -> pd.DataFrame:
    """Over all tasks, with the claims that none tested last."""
    claims = pd.DataFrame(
        tasks.iloc[0][_OF_A_CLAIM].to_dict() | _overall(tasks)
        for _, tasks in lines.groupby("claim", sort=False)
    )
    last = claims["outcome"] == NOT_TESTED
    return pd.concat([claims[~last], claims[last]], ignore_index=True)


def _overall(lines: pd.DataFrame) -> dict[str, str]:
    tested = lines[lines["outcome"] != NOT_TESTED]
    if tested.empty or len(lines) == 1:
        return {"outcome": lines["outcome"].iloc[0], "found": lines["found"].iloc[0]}
    tasks = {
        outcome: lines["task"][lines["outcome"] == outcome].tolist()
        for outcome in (BORNE_OUT, NOT_BORNE_OUT, UNDECIDED, NOT_TESTED)
    }
    decided = [outcome for outcome in (BORNE_OUT, NOT_BORNE_OUT) if tasks[outcome]]
    settled = tested[tested["outcome"] != UNDECIDED]
    first = (settled if decided else tested).iloc[0]
    said = [f"On {first['task']}: {first['found']}"]
    said += [
        f"{outcome.removesuffix(' by this run').capitalize()} on {listed(names)}"
        for outcome, names in tasks.items()
        if names
    ]
    if len(decided) > 1:
        overall = MIXED
    else:  # It takes most of the tasks that tested it.
        overall = decided[0] if 2 * len(settled) > len(tested) else UNDECIDED
    return {"outcome": overall, "found": ". ".join(said)}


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
        pools = self.fidelity["metric"].unique()
        return [name for main in _MAIN for name in pools if name.split()[0] == main]

    def files(self) -> dict[str, pd.DataFrame]:
        return dict(zip(FILES, (self.fidelity, self.claims_by_task), strict=True))


def opening_of(tasks: Sequence[tuple[Comparison, Sequence[Finding]]]) -> Opening | None:
    """None where no task has two models."""
    if not any(comparison.pairs for comparison, _ in tasks):
        return None
    from jaxfid.paper.analyses.pairs import medians  # Most runs have no use for the analyses.

    lines, tables = pd.concat(starmap(by_task, tasks), ignore_index=True), []
    for comparison, _ in tasks:
        with suppress(Unavailable):
            tables.append(medians(comparison).assign(task=comparison.study.task.name))
    fidelity = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
    return Opening(fidelity.reindex(columns=_OF_FIDELITY), by_claim(lines), lines)
