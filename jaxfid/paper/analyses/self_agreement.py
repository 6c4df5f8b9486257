"""A model's agreement with a second call to itself."""

import pandas as pd

from jaxfid.core import Metric
from jaxfid.paper.analyses.base import Analysis, Models
from jaxfid.paper.analyses.charts import Dots
from jaxfid.signals.outputs import ATTR, PRED, REPEAT_LOG_PROBS
from jaxfid.stats.agreement import agree
from jaxfid.stats.bootstrap import Agreement
from jaxfid.study.fidelity import Comparison


def with_itself(comparison: Comparison, names: list[str], metric: Metric) -> Agreement:
    sides = [comparison.repeated(name, metric) for name in names]
    return agree(sides, comparison.cluster(metric), comparison.study.weights)


def self_agreement(comparison: Comparison, models: Models) -> pd.DataFrame:
    tables = []
    for metric in dict.fromkeys([PRED, ATTR, comparison.attribution]):
        found = with_itself(comparison, list(models), metric)
        tables.append(
            pd.DataFrame({"model": list(models), "metric": metric.name} | found.columns())
        )
    return pd.concat(tables)


ANALYSES = [
    Analysis(
        "self_agreement",
        "Agreement of a model with itself",
        (5, 6),
        "Two calls with the same prompts. Noise that a model does not share with itself, no "
        "surrogate can explain.",
        self_agreement,
        Dots(panel="metric", category="model", value_label="r² (or RV)"),
        needs=REPEAT_LOG_PROBS,
        unasked=True,
    )
]
