"""Fidelity by kind of pair."""

from collections.abc import Mapping

import pandas as pd

from jaxfid.analyses.base import Analysis, Models, figures_of
from jaxfid.analyses.charts import Dots
from jaxfid.records import ModelInfo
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
    infos = {name: scores.info for name, scores in models.items()}
    table = figures_of(comparison, comparison.metrics.values()).dropna(subset="value")
    table = table.assign(metric=comparison.pools(table))
    pairs = zip(table["surrogate"], table["target"], strict=True)
    table = table.assign(group=[groups_of(pair, infos) for pair in pairs]).explode("group")
    summary = table.groupby(["metric", "group"], sort=False).agg(
        value=("value", "median"),
        mean=("value", "mean"),
        lowest=("value", "min"),
        highest=("value", "max"),
        ordered_pairs=("value", "size"),
        least_coverage=("coverage", "min"),
    )
    return summary.reset_index().sort_values(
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
