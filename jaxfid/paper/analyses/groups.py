"""Fidelity by kind of pair."""

from collections.abc import Mapping

import pandas as pd

from jaxfid.core import ModelInfo
from jaxfid.paper.analyses.base import TOO_FEW_VALUES, Analysis, Models, Unavailable, figures_of
from jaxfid.paper.analyses.charts import Dots
from jaxfid.paper.analyses.evidence import Evidence
from jaxfid.paper.analyses.pooling import median_of
from jaxfid.study.fidelity import Comparison, Pair

_ORDER = [
    *("all pairs", "within a family", "across families"),
    *("open to open", "open to closed", "closed to closed"),
]


def groups_of(pair: Pair, infos: Mapping[str, ModelInfo]) -> list[str]:
    """The groups that an ordered pair belongs to."""
    surrogate, target = (infos[name] for name in pair)
    access = ["open" if info.open_weights else "closed" for info in (surrogate, target)]
    family = "within a family" if surrogate.family == target.family else "across families"
    if access == ["closed", "open"]:
        return ["all pairs", family]
    return ["all pairs", family, " to ".join(access)]


def groups(comparison: Comparison, models: Models) -> pd.DataFrame:
    return medians(Evidence(comparison)).drop(columns=["statistic", "pairs"])


def medians(evidence: Evidence) -> pd.DataFrame:
    """A line for each metric and group."""
    comparison = evidence.comparison
    infos = {name: scores.info for name, scores in comparison.study.models.items()}
    table = figures_of(comparison, comparison.metrics.values()).dropna(subset="value")
    if table.empty:
        raise Unavailable(TOO_FEW_VALUES)
    table = table.assign(pool=comparison.pools(table))
    pairs = list(zip(table["surrogate"], table["target"], strict=True))
    table = table.assign(pair=pairs, group=[groups_of(pair, infos) for pair in pairs])
    lines = []
    for (pool, group), own in table.explode("group").groupby(["pool", "group"], sort=False):
        metric, values = comparison.metrics[own["metric"].iloc[0]], own["value"]
        chosen = evidence.among(own["pair"].tolist(), metric)
        median = median_of(evidence.agreement(metric), chosen)
        lines.append(
            {"metric": pool, "group": group, "value": median.value, "mean": values.mean()}
            | {"lowest": values.min(), "highest": values.max(), "ordered_pairs": len(own)}
            | {"least_coverage": own["coverage"].min(), "lo": median.lo, "hi": median.hi}
            | {"statistic": own["statistic"].iloc[0], "pairs": chosen.sum()}
        )
    return pd.DataFrame(lines).sort_values(
        "group", key=lambda column: column.map(_ORDER.index), kind="stable"
    )


ANALYSES = [
    Analysis(
        "groups",
        "Fidelity by kind of pair",
        (5, 3),
        "The median over pairs, with a line from the lowest pair to the highest. Pairs that "
        "share only part of the prompt are kept apart.",
        groups,
        Dots(
            panel="group",
            category="metric",
            value_label="median r² (or RV)",
            band=("lowest", "highest"),
        ),
    )
]
