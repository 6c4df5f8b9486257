"""Which labels the models choose: against each other, and against the rows' answers."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from jaxfid.auditing.part import VerdictPart
from jaxfid.auditing.words import quoted
from jaxfid.core.digits import share
from jaxfid.paper.analyses.answers import correctness
from jaxfid.stats.shares import share_of
from jaxfid.study.study import Study

#: Fewer prompts than this make no pattern.
_LEAST_CONFUSED = 3


def confusion(
    study: Study, target: str, leader: str | None, names: Mapping[str, str]
) -> VerdictPart | None:
    """A line for each candidate and each two labels that met, where both models gave one."""
    if not study.task.labels:
        return None
    labels, lines = study.task.labels, []
    for name in _candidates(study, target):
        chosen = np.column_stack([study.models[one].choice for one in (target, name)])
        known = chosen[np.isfinite(chosen).all(1)].astype(int)
        cells, counts = np.unique(known, axis=0, return_counts=True)
        lines += [(name, labels[a], labels[b], n) for (a, b), n in zip(cells, counts, strict=True)]
    if not lines:
        return None
    table = pd.DataFrame(lines, columns=["candidate", "target_label", "candidate_label", "prompts"])
    own = table[table["candidate"] == leader]
    wrong = own[own["target_label"] != own["candidate_label"]]
    # A row's own options have only their places in common.
    if leader is None or study.task.options or not wrong["prompts"].max() >= _LEAST_CONFUSED:
        return VerdictPart(table, [])
    cell = wrong.loc[wrong["prompts"].idxmax()]
    of = own.loc[own["target_label"] == cell["target_label"], "prompts"].sum()
    said = (
        f"Where they differ, {names[leader]} most often says {quoted(cell['candidate_label'])} "
        f"for {quoted(cell['target_label'])}: on {cell['prompts']:,} of the {of:,} prompts that "
        f"{names[target]} labels so."
    )
    return VerdictPart(table, [said])


def accuracy(
    study: Study, target: str, leader: str | None, names: Mapping[str, str]
) -> VerdictPart | None:
    """Each model's, on the prompts that have an answer and on which it gave a label."""
    if not study.task.labels:
        return None
    models = [target, *_candidates(study, target)]
    marks = pd.DataFrame({name: correctness(study, study.models[name]) for name in models})
    if not marks.count().any():
        return None
    found = {name: share_of(marks[name].to_numpy(), study.cluster) for name in models}
    table = pd.DataFrame(
        [(name, one.value, one.lo, one.hi, marks[name].count()) for name, one in found.items()],
        columns=["model", "accuracy", "lo", "hi", "n"],
    )
    if leader is None or (both := marks[[target, leader]].dropna()).empty:
        return VerdictPart(table, [])
    said = (
        f"Against the answers of {len(both):,} rows, {names[target]} is right on "
        f"{share(both[target].mean())} and {names[leader]} on {share(both[leader].mean())}."
    )
    return VerdictPart(table, [said])


def _candidates(study: Study, target: str) -> Sequence[str]:
    return [name for name in study.models if name != target]
