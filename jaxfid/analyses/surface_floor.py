"""What segment length and position achieve, beside what the models do."""

import numpy as np
import pandas as pd

from jaxfid.analyses.base import Analysis, Models, need_segments
from jaxfid.analyses.charts import Dots
from jaxfid.metrics.agreement import agree
from jaxfid.study.fidelity import Comparison
from jaxfid.study.surface import surface_features, surface_fit

#: Each is set against the surface fit to the same target values.
_METRICS = (
    "mag",
    "attn_mean",
    "attn_max",
    "attn_rollout",
    "cross_attn_mean",
    "cross_attn_mean_abs",
)


def baselines(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_segments(comparison)
    known = surface_features(comparison.study, "attr")
    sets = {name: {name: known[name]} for name in known if name != "role"}
    if len(known) > 1:
        sets[" + ".join(known)] = known
    cases = [
        (metric, name, predictor, surface_fit(features, target), target)
        for metric in _METRICS
        for name in models
        if np.isfinite(target := comparison.series(name, metric)).any()
        for predictor, features in sets.items()
    ]
    found = agree(
        [case[3:] for case in cases], comparison.cluster("attr"), comparison.study.weights
    )
    low, high = found.interval("r2")
    table = pd.DataFrame([case[:3] for case in cases], columns=["metric", "target", "predictor"])
    table = table.assign(value=found.value("r2"), lo=low, hi=high, n=found.n)
    figures = comparison.headline.dropna(subset="value").sort_values("value")
    best = figures[figures["metric"].isin(_METRICS)].groupby(["metric", "target"]).tail(1)
    best = best.assign(predictor="best other model")[[*table.columns, "surrogate"]]
    return pd.concat([table, best]) if len(best) else table


ANALYSES = [
    Analysis(
        "baselines",
        "Length and position alone",
        (5, 4),
        "r² of a linear fit to each model's signal from the segment's length and position, beside "
        "the best that another model achieves. Agreement near this floor says little about the "
        "models: long segments draw more attention in all of them.",
        baselines,
        Dots(panel="metric", category="target", series="predictor", value_label="r²"),
    )
]
