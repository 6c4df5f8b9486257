"""The points behind prediction and attribution fidelity."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.core import Metric
from jaxfid.paper.analyses.base import Analysis, Models, need_two_models
from jaxfid.paper.analyses.charts import Scatter
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.study.fidelity import Comparison, Pair

_MOST_POINTS = 1500
_QUANTITIES = {PRED: "predictions", ATTR: "attributions"}

Values = Float[np.ndarray, " rows"]


def scatter(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_two_models(models)
    closed = [name for name, scores in models.items() if not scores.info.open_weights]
    target = comparison.target or ""
    if target not in models:
        target = (closed or list(models))[-1]
    study, tables = comparison.study, []
    for metric in (PRED, ATTR):
        rows = study.prompts["row"].to_numpy()[comparison.prompt_of(metric)]
        for name in (name for name in models if name != target):
            x, y = _points(comparison, metric, (name, target))
            shared = np.flatnonzero(np.isfinite(x + y))
            shown = np.sort(np.random.default_rng(0).permutation(shared)[:_MOST_POINTS])
            points = {"row": rows[shown], "surrogate_value": x[shown], "target_value": y[shown]}
            labels = {"metric": metric.name, "surrogate": name, "target": target}
            fit = {"quantity": _QUANTITIES[metric], "r2": _r2(x[shared], y[shared])}
            tables.append(pd.DataFrame(labels | points | fit))
    return study.with_ids(pd.concat(tables))


def _points(comparison: Comparison, metric: Metric, pair: Pair) -> tuple[Values, Values]:
    """One number a row, even where fidelity compares vectors."""
    if comparison.is_controlled(metric):
        return comparison.sides(metric, [pair])[0]
    both = (comparison.study.models[name] for name in pair)
    x, y = (scores.log_odds if metric.per_prompt else scores.attribution for scores in both)
    return x, y


def _r2(x: Values, y: Values) -> float:
    varies = len(x) > 2 and np.ptp(x) > 0 and np.ptp(y) > 0
    return np.corrcoef(x, y)[0, 1] ** 2 if varies else np.nan


ANALYSES = [
    Analysis(
        "scatter",
        "Each model against the target",
        (5, 2),
        f"Log-odds and attributions: at most {_MOST_POINTS:,} points a panel, drawn at random, "
        "with the r² of all. Without a target, the last closed model is used, or else the "
        "last model. A response's values are less what its length explains, and a choice's less "
        "the mean for the chosen label.",
        scatter,
        Scatter(
            panel=("quantity", "surrogate"),
            x="surrogate_value",
            x_label="{surrogate}",
            value="target_value",
            value_label="{target}",
            r2="r2",
        ),
    )
]
