"""Fidelity of pairs of models: as heatmaps and points, by kind of pair, and by training step."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.core import Metric, ModelInfo
from jaxfid.paper.analyses.base import (
    TOO_FEW_VALUES,
    Models,
    Unavailable,
    analysis,
    fidelity_lines,
    metrics_by_level,
    need_lone_deletions,
    need_two_models,
    require,
)
from jaxfid.paper.analyses.charts import Dots, Heatmaps, Lines, Scatter
from jaxfid.paper.analyses.pooling import among, pooled_median
from jaxfid.signals.internals import ALIGN, ALIGNMENT, MAG
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.stats.agreement import agree
from jaxfid.study.fidelity import Comparison, Pair

_MOST_POINTS = 1500
_QUANTITIES = {PRED: "predictions", ATTR: "attributions"}
Values = Float[np.ndarray, " rows"]

_GROUPS = [
    *("all pairs", "within a family", "across families"),
    *("open to open", "open to closed", "closed to closed"),
]
_R2 = Heatmaps(
    panel="metric",
    value_label="r² (RV for more than two labels)",
    halves=(("pred", "attr"), ("mag", "align"), ("attn_mean", "attn_max")),
)


# The fidelity table.


def _with_signs(comparison: Comparison, metrics: list[Metric]) -> pd.DataFrame:
    """Adds r, without which an inverted model would look like a copy."""
    keys, signs = ["surrogate", "target", "metric"], comparison.table.query("statistic == 'r'")
    signs = signs[[*keys, "value"]].rename(columns={"value": "r"})
    return fidelity_lines(comparison, metrics).merge(signs, "left", keys)


@analysis(
    "Fidelity of every pair",
    (5, 1),
    "How much of one model's variation the other explains.",
    _R2,
)
def heatmaps(comparison: Comparison, models: Models) -> pd.DataFrame:
    table = _with_signs(comparison, metrics_by_level(comparison, cross=False))
    if comparison.study.fitted or any(scores.withheld for scores in models.values()):
        return table[table.groupby("metric")["value"].transform("count") > 0]
    return table


@analysis(
    "Cross-level fidelity",
    (10, 1),
    "How well the surrogate's internal signals predict the target's attributions: signed, and "
    "by their size alone.",
    Heatmaps(panel="metric", value_label="r²"),
)
def cross(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    return _with_signs(comparison, metrics_by_level(comparison, cross=True))


@analysis(
    "Error in both directions",
    (13,),
    "The surrogate's error in units of the target's deviation. Above 1, the target's own mean "
    "is a better guess than the surrogate. This follows the paper's equation 15. Its prose "
    "divides by the surrogate's deviation, so its figures are the transpose of these.",
    Heatmaps(panel="metric", value_label="NRMSE", limits=(0, 2), centre=1),
)
def nrmse(comparison: Comparison, models: Models) -> pd.DataFrame:
    reason = "NRMSE compares one number a row, and this task has more than two labels"
    require(not comparison.study.objective.pairwise, reason)
    return fidelity_lines(comparison, [PRED, ATTR, comparison.attribution], "nrmse")


@analysis(
    "Magnitude against alignment",
    (14,),
    "An attribution is the size of the residual's change, times its cosine with the readout "
    "direction, times a constant. Models can agree on the size and not on the cosine.",
    _R2,
    needs=ALIGNMENT,
)
def magnitude_alignment(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    table = _with_signs(comparison, [ATTR, MAG, ALIGN])
    table = table[table["surrogate"].isin(models) & table["target"].isin(models)]
    signed = table[table["metric"] == ALIGN.name]
    cosines = {name: np.abs(scores.signal(ALIGNMENT)) for name, scores in models.items()}
    sides = [(cosines[s], cosines[t]) for s, t in signed[["surrogate", "target"]].to_numpy()]
    agreement = agree(sides, comparison.cluster(ALIGN), comparison.study.weights)
    low, high = agreement.interval("r2")
    unsigned = signed.assign(metric="align_unsigned", value=agreement.value("r2"), lo=low, hi=high)
    return pd.concat([table, unsigned.assign(r=agreement.value("r"))])


# The points behind it.


@analysis(
    "Each model against the target",
    (5, 2),
    f"Log-odds and attributions: at most {_MOST_POINTS:,} points a panel, drawn at random, "
    "with the r² of all. Without a target, the last closed model is used, or else the "
    "last model. A response's values are less what its length explains, and a choice's less "
    "the mean for the chosen label.",
    Scatter(
        panel=("quantity", "surrogate"),
        x="surrogate_value",
        x_label="{surrogate}",
        value="target_value",
        value_label="{target}",
        r2="r2",
    ),
)
def scatter(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_two_models(models)
    closed = [name for name, scores in models.items() if not scores.info.open_weights]
    audited = [name for name in models if name == comparison.target]
    target = (audited or closed or list(models))[-1]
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


# Its medians by kind of pair.


def groups_of(pair: Pair, infos: Mapping[str, ModelInfo]) -> list[str]:
    """The groups that an ordered pair belongs to."""
    surrogate, target = (infos[name] for name in pair)
    access = ["open" if info.open_weights else "closed" for info in (surrogate, target)]
    family = "within a family" if surrogate.family == target.family else "across families"
    return [group for group in ("all pairs", family, " to ".join(access)) if group in _GROUPS]


@analysis(
    "Fidelity by kind of pair",
    (5, 3),
    "The median over pairs, with a line from the lowest pair to the highest. Pairs that "
    "share only part of the prompt are kept apart.",
    Dots(
        panel="group",
        category="metric",
        value_label="median r² (or RV)",
        band=("lowest", "highest"),
    ),
)
def groups(comparison: Comparison, models: Models) -> pd.DataFrame:
    return medians(comparison).drop(columns=["statistic", "pairs"])


def medians(comparison: Comparison) -> pd.DataFrame:
    """A line for each metric and group."""
    infos = {name: scores.info for name, scores in comparison.study.models.items()}
    table = fidelity_lines(comparison, comparison.metrics.values()).dropna(subset="value")
    require(len(table), TOO_FEW_VALUES)
    table = table.assign(pool=comparison.pools(table))
    pairs = list(zip(table["surrogate"], table["target"], strict=True))
    table = table.assign(pair=pairs, group=[groups_of(pair, infos) for pair in pairs])
    lines = []
    for (pool, group), members in table.explode("group").groupby(["pool", "group"], sort=False):
        metric, values = comparison.metrics[members["metric"].iloc[0]], members["value"]
        chosen = among(comparison, members["pair"].tolist(), metric)
        median = pooled_median(comparison.of_all_pairs(metric), chosen)
        lines.append(
            {"metric": pool, "group": group, "value": median.value, "mean": values.mean()}
            | {"lowest": values.min(), "highest": values.max(), "ordered_pairs": len(members)}
            | {"least_coverage": members["coverage"].min(), "lo": median.lo, "hi": median.hi}
            | {"statistic": members["statistic"].iloc[0], "pairs": chosen.sum()}
        )
    return pd.DataFrame(lines).sort_values(
        "group", key=lambda column: column.map(_GROUPS.index), kind="stable"
    )


# Its course over the checkpoints of a run.


@analysis(
    "Fidelity by training step",
    (10, 9),
    "Each checkpoint as a surrogate for the target. With no target, for each model that is no "
    "checkpoint, or else for each run's last checkpoint.",
    Lines(
        panel=("target", "metric"),
        x="step",
        x_label="training step",
        series="series",
        value_label="r² (or RV)",
        shared_y=True,
    ),
)
def training(comparison: Comparison, models: Models) -> pd.DataFrame:
    facts = {name: scores.info.facts for name, scores in models.items()}
    checkpoints = pd.DataFrame(
        [(name, fact.series, fact.step) for name, fact in facts.items() if fact.step is not None],
        columns=["surrogate", "series", "step"],
    )
    if not checkpoints["series"].duplicated().any():
        raise Unavailable("it needs two checkpoints of one run; give `revisions`, or each a `step`")
    others = [name for name in models if facts[name].step is None]
    last = checkpoints.sort_values("step").groupby("series")["surrogate"].last()
    targets = [comparison.target] if comparison.target else others or list(last)
    lines = fidelity_lines(comparison, [PRED, comparison.attribution, MAG, ALIGN])
    lines = lines[lines["target"].isin(targets)]
    table = checkpoints.sort_values(["series", "step"]).merge(lines, on="surrogate")
    return table[table.groupby(["target", "metric"])["value"].transform("count") > 0]
