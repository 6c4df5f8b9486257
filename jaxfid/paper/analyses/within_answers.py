"""Prediction fidelity among the prompts that have the same true answer.

Two models that both know the task agree on the answer, and that alone gives a high F_pred. What
is left within one answer is their agreement on how sure to be.
"""

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxfid.paper.analyses.answers import correctness
from jaxfid.paper.analyses.base import (
    Analysis,
    Models,
    Unavailable,
    need_answers,
    need_two_models,
    pairs_of,
)
from jaxfid.paper.analyses.charts import Dots, Heatmaps
from jaxfid.paper.analyses.pooling import ample
from jaxfid.signals.outputs import PRED
from jaxfid.stats.agreement import agree_by_name
from jaxfid.stats.bootstrap import Agreement
from jaxfid.study.fidelity import Comparison, Pair

ALL, BOTH_RIGHT, ANY_ANSWER = "all prompts", "both right", "any answer"
#: Each takes two heatmaps.
_MOST_LABELS = 6

#: By the prompts that count, and their true answer.
Strata = dict[tuple[str, str], Agreement]


def strata_of(comparison: Comparison, pairs: list[Pair]) -> Strata:
    study, answers = comparison.study, need_answers(comparison)
    values, sides = comparison.named_sides(PRED, pairs)
    right = {side: one.copy() for side, one in values.items()}
    for (name, *_), one in right.items():
        one[correctness(study, study.models[name]) != 1] = np.nan
    cluster, weights = study.cluster, study.weights
    found = {(ALL, ANY_ANSWER): agree_by_name(values, sides, cluster, weights)}
    for prompts, series in {ALL: values, BOTH_RIGHT: right}.items():
        for label in study.task.labels:
            if (rows := (answers == label).to_numpy(bool)).any():
                own = {side: one[rows] for side, one in series.items()}
                found[prompts, label] = agree_by_name(own, sides, cluster[rows], weights)
    return found


def common_pairs(strata: Strata) -> Bool[np.ndarray, " pairs"]:
    """Those that have a figure wherever any pair has, so that the means compare."""
    measured = [found for found in strata.values() if np.isfinite(found.value("r")).any()]
    measured = measured or list(strata.values())
    defined = np.isfinite([found.value("r") for found in measured])
    return ample(np.asarray(defined.all(0)), measured)


def within_answers(comparison: Comparison, models: Models) -> pd.DataFrame:
    strata = strata_of(comparison, pairs_of(models))
    chosen, lines = common_pairs(strata), []
    for (prompts, answer), found in strata.items():
        mean = found.mean(chosen)
        pairs = chosen.sum() if np.isfinite(mean["value"]) else 0
        counts = {"n": min(found.n[chosen], default=0), "pairs": pairs}
        lines.append({"answer": answer, "prompts": prompts} | mean | counts)
    return pd.DataFrame(lines)


def within_answers_pairs(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_two_models(models)
    if len(comparison.study.task.labels) > _MOST_LABELS:
        raise Unavailable(f"with over {_MOST_LABELS} labels, see the means in within_answers")
    table = pd.DataFrame(comparison.pairs, columns=["surrogate", "target"])
    return pd.concat(
        table.assign(answer=answer, prompts=prompts, **found.columns(), r=found.value("r"))
        for (prompts, answer), found in strata_of(comparison, comparison.pairs).items()
    )


ANALYSES = [
    Analysis(
        "within_answers",
        "Prediction fidelity within each true answer",
        (5, 1, 1),
        "F_pred on all prompts, on those with one true answer, and on those of them that both "
        "models get right: the mean over the same pairs, with its 95% interval. What is lost is "
        "agreement that comes only from knowing the answer. A narrower range lowers r² by itself.",
        within_answers,
        Dots(category="answer", series="prompts", value_label="mean F_pred (r² or RV)"),
    ),
    Analysis(
        "within_answers_pairs",
        "Prediction fidelity within each true answer, for every pair",
        (5, 1, 2),
        "F_pred on all prompts, on those with one true answer, and on those of them that both "
        "models get right.",
        within_answers_pairs,
        Heatmaps(panel=("prompts", "answer"), value_label="F_pred (r² or RV)"),
    ),
]
