"""Fidelity in each quintile of confidence."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.analyses.base import Analysis, Models, pairs_of
from jaxfid.analyses.charts import Lines
from jaxfid.metrics.agreement import agree
from jaxfid.metrics.bootstrap import as_weights, mean_over
from jaxfid.records import log_odds_of
from jaxfid.study.fidelity import Comparison
from jaxfid.study.study import ModelScores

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
    measures = {
        "mean": np.mean(
            [v for v in each.values() if np.isfinite(v).any()] or [*each.values()], axis=0
        )
    } | each
    # With the bins as clusters, each row of these weights picks out one bin.
    pickers = as_weights(np.eye(BINS + 1)[1:])
    tables = []
    for metric in ("pred", "attr", "attn_mean"):
        sides = comparison.sides(metric, pairs)
        for by, values in measures.items():
            bins = quantile_bins(values, BINS)
            found = agree(sides, bins[comparison.prompt_of(metric)], pickers)
            figures = found.draws[found.headline]
            columns = {"by": by, "bin": 1 + np.arange(BINS), "metric": metric}
            counts = {
                "prompts": np.bincount(bins, minlength=BINS + 1)[1:],
                "pairs": np.isfinite(figures).sum(0),
            }
            tables.append(pd.DataFrame(columns | {"value": mean_over(figures)} | counts))
    return pd.concat(tables)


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
