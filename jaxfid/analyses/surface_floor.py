"""What segment length and position achieve, beside what the models do."""

from itertools import product

import numpy as np
import pandas as pd

from jaxfid.analyses.base import Analysis, Models, need_segments
from jaxfid.analyses.charts import Dots
from jaxfid.metrics.agreement import agree
from jaxfid.records import Metric
from jaxfid.signals.attention import MAX, MEAN, ROLLOUT
from jaxfid.signals.outputs import ATTR, ATTRIBUTION
from jaxfid.signals.residual import DELTA_NORM
from jaxfid.study.fidelity import Comparison
from jaxfid.study.surface import surface_features, surface_fit

#: Each is set against the surface fit to the same target values.
_METRICS = (
    *(Metric(signal, signal) for signal in (DELTA_NORM, MEAN, MAX, ROLLOUT)),
    Metric(MEAN, ATTRIBUTION),
    Metric(MEAN, ATTRIBUTION, signed=False),
)


def baselines(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_segments(comparison)
    known = surface_features(comparison.study, ATTR)
    sets = {name: {name: known[name]} for name in known if name != "role"}
    if len(known) > 1:
        sets[" + ".join(known)] = known
    lines, sides = [], []
    for metric, name in product(_METRICS, models):
        if np.isfinite(target := comparison.series(name, metric)).any():
            for predictor, features in sets.items():
                lines.append({"metric": metric.name, "target": name, "predictor": predictor})
                sides.append((surface_fit(features, target), target))
    found = agree(sides, comparison.cluster(ATTR), comparison.study.weights)
    table = pd.DataFrame(lines, columns=["metric", "target", "predictor"]).assign(**found.columns())
    figures = comparison.headline.dropna(subset="value").sort_values("value")
    figures = figures[figures["metric"].isin([metric.name for metric in _METRICS])]
    best = figures.groupby(["metric", "target"]).tail(1)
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
