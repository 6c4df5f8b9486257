"""The fidelity table as heatmaps."""

import numpy as np
import pandas as pd

from jaxfid.paper.analyses.base import (
    Analysis,
    Models,
    Unavailable,
    cross_level_metrics,
    figures_of,
    need_lone_deletions,
    same_level_metrics,
)
from jaxfid.paper.analyses.charts import Heatmaps
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.signals.residual import ALIGN, ALIGNMENT, MAG
from jaxfid.stats.agreement import agree
from jaxfid.study.fidelity import Comparison


def same_level(comparison: Comparison, models: Models) -> pd.DataFrame:
    table = figures_of(comparison, same_level_metrics(comparison))
    if comparison.study.fitted or any(scores.withheld for scores in models.values()):
        return table[table.groupby("metric")["value"].transform("count") > 0]
    return table


def cross_level(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    return figures_of(comparison, cross_level_metrics(comparison))


def nrmse(comparison: Comparison, models: Models) -> pd.DataFrame:
    if not comparison.study.objective.pairwise:
        return figures_of(comparison, [PRED, ATTR, comparison.attribution], "nrmse")
    raise Unavailable("NRMSE compares one number a row, and this task has more than two labels")


def magnitude_alignment(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    table = figures_of(comparison, [ATTR, MAG, ALIGN])
    table = table[table["surrogate"].isin(models) & table["target"].isin(models)]
    signed = table[table["metric"] == ALIGN.name]
    cosines = {name: np.abs(scores.signal(ALIGNMENT)) for name, scores in models.items()}
    sides = [
        (cosines[s], cosines[t]) for s, t in zip(signed["surrogate"], signed["target"], strict=True)
    ]
    found = agree(sides, comparison.cluster(ALIGN), comparison.study.weights)
    low, high = found.interval("r2")
    unsigned = signed.assign(metric="align_unsigned", value=found.value("r2"), lo=low, hi=high)
    return pd.concat([table, unsigned])


_R2 = Heatmaps(
    panel="metric",
    value_label="r² (RV for more than two labels)",
    halves=(("pred", "attr"), ("mag", "align"), ("attn_mean", "attn_max")),
)

ANALYSES = [
    Analysis(
        "heatmaps",
        "Fidelity of every pair",
        (5, 1),
        "How much of one model's variation the other explains: in answers (F_pred), in which "
        "text matters (F_attr), in the size and direction of the internal change (F_mag, F_align), "
        "and in attention. A square with two titles has one below its diagonal, and one above. r² "
        "ignores the sign, which the tables give as r.",
        same_level,
        _R2,
    ),
    Analysis(
        "cross",
        "Cross-level fidelity",
        (10, 1),
        "How well the surrogate's internal signals predict the target's attributions: signed, and "
        "by their size alone.",
        cross_level,
        Heatmaps(panel="metric", value_label="r²"),
    ),
    Analysis(
        "nrmse",
        "Error in both directions",
        (13,),
        "The surrogate's error in units of the target's deviation. Above 1, the target's own mean "
        "is a better guess than the surrogate. This follows the paper's equation 15. Its prose "
        "divides by the surrogate's deviation, so its figures are the transpose of these.",
        nrmse,
        Heatmaps(panel="metric", value_label="NRMSE", limits=(0, 2), centre=1),
    ),
    Analysis(
        "magnitude_alignment",
        "Magnitude against alignment",
        (14,),
        "An attribution is the size of the residual's change, times its cosine with the readout "
        "direction, times a constant. Models can agree on the size and not on the cosine.",
        magnitude_alignment,
        _R2,
        needs=ALIGNMENT,
    ),
]
