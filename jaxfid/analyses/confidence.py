"""Fidelity in each quintile of confidence."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.analyses.base import Analysis, Models, pairs_of
from jaxfid.analyses.charts import Lines
from jaxfid.metrics.agreement import agree
from jaxfid.metrics.bootstrap import as_weights, mean_over
from jaxfid.records import Metric, log_odds_of
from jaxfid.signals.attention import MEAN
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import ModelScores

BINS = 5


def confidence_of(scores: ModelScores, pairwise: bool) -> Float[np.ndarray, " prompts"]:
    """|log-odds|; the top label's lead among several; or a completion's log-probability.

    Unlisted labels count at their bound, or the most confident prompts would be lost.
    """
    totals = scores.prediction("bounded")
    if pairwise:
        return np.diff(np.sort(totals, axis=1)[:, -2:])[:, 0]
    return np.abs(log_odds_of(totals)) if totals.shape[1] > 1 else totals[:, 0]


def quantile_bins(values: Float[np.ndarray, " prompts"], bins: int) -> Int[np.ndarray, " prompts"]:
    """From 1 for the lowest to `bins`; 0 where there is no value."""
    known = np.isfinite(values)
    if not known.any():
        return np.zeros(len(values), int)
    edges = np.quantile(values[known], np.linspace(0, 1, bins + 1)[1:-1])
    return np.where(known, 1 + np.searchsorted(edges, values), 0)


def confidence(comparison: Comparison, models: Models) -> pd.DataFrame:
    pairs, pairwise = pairs_of(models), comparison.study.task.pairwise
    each = {name: confidence_of(scores, pairwise) for name, scores in models.items()}
    # The mean is over the same models for every prompt; one with no scores at all is not one.
    scored = [values for values in each.values() if np.isfinite(values).any()]
    measures = {"mean": np.mean(scored or [*each.values()], axis=0)} | each
    bins = pd.MultiIndex.from_product([measures, range(1, BINS + 1)], names=["by", "bin"])
    binned = {by: quantile_bins(values, BINS) for by, values in measures.items()}
    # In place of a resample, each row of these weights picks out the prompts of one bin.
    members = np.array([binned[by] == number for by, number in bins])
    pickers, tables = as_weights(members), []
    for metric in (PRED, ATTR, Metric(MEAN, MEAN)):
        found = agree(comparison.sides(metric, pairs), comparison.prompt_of(metric), pickers)
        figures = found.draws[found.headline]
        counts = {"prompts": members.sum(1), "pairs": np.isfinite(figures).sum(0)}
        columns = {"metric": metric.name, "value": mean_over(figures)} | counts
        tables.append(pd.DataFrame(columns, bins))
    return pd.concat(tables).reset_index()


ANALYSES = [
    Analysis(
        "confidence",
        "Fidelity by confidence",
        (12,),
        "Prompts in five equal bins of |log-odds|, by the models' mean and by each model's own. "
        "The value is the mean over pairs. A narrow bin lowers r² by itself.",
        confidence,
        Lines(
            panel="by",
            x="bin",
            x_label="confidence quintile (5 is highest)",
            series="metric",
            value_label="mean r² (or RV)",
            shared_y=True,
        ),
    )
]
