"""Checks on the metrics themselves."""

import pandas as pd

from jaxfid.paper.analyses.base import (
    Analysis,
    Models,
    cross_level_metrics,
    figures_of,
    inner_metrics,
    need_lone_deletions,
    need_two_labels,
    same_level_metrics,
)
from jaxfid.paper.analyses.charts import Dots, Scatter
from jaxfid.signals.residual import PROJECTION
from jaxfid.stats.agreement import agree
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import ModelScores

_PAIR = ["surrogate", "target"]


def spearman(comparison: Comparison, models: Models) -> pd.DataFrame:
    metrics, keys = same_level_metrics(comparison), [*_PAIR, "metric"]
    r2, ranks = (figures_of(comparison, metrics, statistic) for statistic in ("r2", "spearman"))
    table = r2[[*keys, "value", "n", "coverage"]].rename(columns={"value": "r2"})
    table = table.merge(ranks[[*keys, "value"]].rename(columns={"value": "spearman"}), on=keys)
    return comparison.once_per_pair(table).dropna(subset="r2")


def repr_cross(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    same = figures_of(comparison, same_level_metrics(comparison))
    same = same.rename(columns={"metric": "signal", "value": "f_repr"})
    cross = figures_of(comparison, cross_level_metrics(comparison))
    metrics = [comparison.metrics[name] for name in cross["metric"]]
    cross = cross.rename(columns={"value": "f_cross"}).assign(
        signal=[metric.same_level.name for metric in metrics],
        against=["attribution" if metric.signed else "|attribution|" for metric in metrics],
    )
    keys = [*_PAIR, "signal"]
    table = cross[[*keys, "against", "f_cross", "n"]].merge(same[[*keys, "f_repr"]], on=keys)
    return table.dropna(subset=["f_repr", "f_cross"])


def one_token(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_two_labels(comparison)
    tables = []
    for metric in inner_metrics(comparison):
        sides = []
        for scores in models.values():
            read = ModelScores.value if metric.per_prompt else ModelScores.effect
            along_v = scores.by_prompt if metric.per_prompt else scores.change
            single = along_v(PROJECTION)[:, 0] if scores.has(PROJECTION) else read(scores.one_token)
            sides.append((single, read(scores)))
        found = agree(sides, comparison.cluster(metric), comparison.study.weights)
        labels = {"model": list(models), "metric": metric.name}
        tables.append(pd.DataFrame(labels | found.columns("r")))
    return pd.concat(tables)


ANALYSES = [
    Analysis(
        "spearman",
        "Spearman against r²",
        (10, 4, 1),
        "A point for each pair. A high r² with a low rank correlation rests on a few large values.",
        spearman,
        Scatter(
            x="r2", x_label="r²", value="spearman", value_label="Spearman's ρ", series="metric"
        ),
    ),
    Analysis(
        "repr_cross",
        "Representation against cross-level fidelity",
        (10, 4, 2),
        "A point for each ordered pair. Models can agree on a signal that predicts no attribution.",
        repr_cross,
        Scatter(
            panel="against",
            x="f_repr",
            x_label="F_repr (r²)",
            value="f_cross",
            value_label="F_cross (r²)",
            series="signal",
            diagonal=True,
        ),
    ),
    Analysis(
        "one_token",
        "One token against log-sum-exp",
        (10, 4, 3),
        "Only the difference of two tokens' logits is linear in the residual. This is how closely "
        "it follows the log-odds over all spellings.",
        one_token,
        Dots(panel="metric", category="model", value_label="Pearson's r", limits=None),
    ),
]
