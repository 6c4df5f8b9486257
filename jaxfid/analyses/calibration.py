"""Checks on the metrics themselves."""

import pandas as pd

from jaxfid.analyses.base import (
    Analysis,
    Models,
    Unavailable,
    figures_of,
    need_segments,
    once_per_pair,
)
from jaxfid.analyses.charts import Dots, Scatter
from jaxfid.metrics.agreement import agree
from jaxfid.records import log_odds_of
from jaxfid.study.fidelity import CROSS, SIGNALS, Comparison, surrogate_side

_PAIR = ["surrogate", "target"]


def spearman(comparison: Comparison, models: Models) -> pd.DataFrame:
    metrics, keys = ["pred", "attr", *SIGNALS], [*_PAIR, "metric"]
    r2, ranks = (figures_of(comparison, metrics, statistic) for statistic in ("r2", "spearman"))
    table = r2[[*keys, "value", "n", "coverage"]].rename(columns={"value": "r2"})
    table = table.merge(ranks[[*keys, "value"]].rename(columns={"value": "spearman"}), on=keys)
    return once_per_pair(comparison, table).dropna(subset="r2")


def repr_cross(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_segments(comparison)
    same = figures_of(comparison, SIGNALS).rename(columns={"metric": "signal", "value": "f_repr"})
    cross = figures_of(comparison, CROSS).rename(columns={"value": "f_cross"})
    cross = cross.assign(
        signal=cross["metric"].map(surrogate_side),
        against=["|attribution|" if m.endswith("_abs") else "attribution" for m in cross["metric"]],
    )
    keys = [*_PAIR, "signal"]
    table = cross[[*keys, "against", "f_cross", "n"]].merge(same[[*keys, "f_repr"]], on=keys)
    return table.dropna(subset=["f_repr", "f_cross"])


def one_token(comparison: Comparison, models: Models) -> pd.DataFrame:
    if not comparison.study.task.labels:
        raise Unavailable("it needs a task with labels")
    tables = []
    for metric, level in (("pred", "prediction"), ("attr", "response")):
        sides = []
        for scores in models.values():
            read = getattr(scores, level)
            single = log_odds_of(read("one_token"))
            if "projection" in scores.original:
                own = scores.original["projection"]
                single = (own if metric == "pred" else scores.change("projection"))[:, 0]
            sides.append((single, log_odds_of(read())))
        found = agree(sides, comparison.cluster(metric), comparison.study.weights)
        low, high = found.interval("r")
        figures = {"value": found.value("r"), "lo": low, "hi": high, "n": found.n}
        tables.append(pd.DataFrame({"model": list(models), "metric": metric} | figures))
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
        Dots(panel="metric", category="model", value_label="Pearson's r"),
    ),
]
