"""What fidelity should be read against: no model at all, and other statistics."""

from itertools import product

import pandas as pd

from jaxfid.core import Metric
from jaxfid.paper.analyses.base import (
    Models,
    analysis,
    fidelity_lines,
    inner_metrics,
    metrics_by_level,
    need_lone_deletions,
    need_two_labels,
)
from jaxfid.paper.analyses.charts import BEST_FIT, BEST_MODEL, BEYOND, Dots, Scatter
from jaxfid.signals import added_among
from jaxfid.signals.internals import DELTA_NORM, MAX, MEAN, PROJECTION, ROLLOUT
from jaxfid.signals.outputs import ATTR, ATTRIBUTION
from jaxfid.stats.agreement import agree, present
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import ModelScores

#: Each is set against the baseline fitted to the same target values.
_METRICS = (
    *(Metric(signal, signal) for signal in (DELTA_NORM, MEAN, MAX, ROLLOUT)),
    Metric(MEAN, ATTRIBUTION),
    Metric(MEAN, ATTRIBUTION, signed=False),
)
#: Those that are shown by themselves too.
_ALONE = ("length", "position", "being last")
_COLUMNS = ["metric", "target", "predictor", "value", "lo", "hi", "n", "surrogate", "features"]
_PAIR = ["surrogate", "target"]


@analysis(
    "With no model at all",
    (5, 4),
    "What a linear fit from a segment's length, place and words predicts of each model's "
    "signal, on prompts that it was not fitted to. Beside it, the best that another model "
    "achieves on the same segments, and what is left of that once the fit's features are "
    "removed from both. Agreement near the best fit says little about the models. In an "
    "audit, answers and attributions have the verdict's own baseline.",
    Dots(panel="metric", category="target", series="predictor", value_label="r²"),
)
def baselines(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    added = added_among(comparison.study.signals)
    metrics = [*_METRICS, *(m for m in comparison.metrics.values() if m.surrogate in added)]
    baseline, best = comparison.baseline(ATTR), _best_models(comparison, metrics)
    surrogates = best.set_index(["metric", "target"])["surrogate"].to_dict()
    lines, fits = [], []
    for name, metric in product(models, metrics):
        labels = {"metric": metric.name, "target": name}
        surrogate = surrogates.get((metric.name, name))
        if surrogate:
            ((other, target),) = comparison.sides(metric, [(surrogate, name)])
        else:
            other = target = comparison.series(name, metric)
        # All of one target's dots rest on the same rows.
        if not (rows := present(target) & present(other)).any():
            continue
        by_predictor = {feature: baseline.fit(target, rows, [feature]) for feature in _ALONE}
        by_predictor[BEST_FIT] = baseline.fit(target, rows)
        for predictor, fit in by_predictor.items():
            if fit.features:
                lines.append(labels | {"predictor": predictor})
                fits.append(fit)
        if surrogate and (features := by_predictor[BEST_FIT].features):
            lines.append(labels | {"predictor": BEYOND, "surrogate": surrogate})
            fits.append(baseline.removed(features, other, target, rows))
    table = pd.DataFrame(lines).join(baseline.table(fits, comparison.study.weights))
    table = pd.concat([table, best.assign(predictor=BEST_MODEL)]).reindex(columns=_COLUMNS)
    order = [*(metric.name for metric in metrics), *_ALONE, BEST_FIT, BEST_MODEL, BEYOND]
    return table.sort_values(["metric", "predictor"], key=lambda names: names.map(order.index))


def _best_models(comparison: Comparison, metrics: list[Metric]) -> pd.DataFrame:
    """The line of the fidelity table that is highest for each metric and target."""
    lines = comparison.headline.dropna(subset="value")
    lines = lines[lines["metric"].isin([metric.name for metric in metrics])]
    # One that covers only part of the prompt stands in only where there is no other.
    lines = lines.assign(whole=comparison.pools(lines) == lines["metric"])
    return lines.sort_values(["whole", "value"]).groupby(["metric", "target"]).tail(1)


# Checks on the metrics themselves.


@analysis(
    "Spearman against r²",
    (10, 4, 1),
    "A point for each pair. A high r² with a low rank correlation rests on a few large values.",
    Scatter(x="r2", x_label="r²", value="spearman", value_label="Spearman's ρ", series="metric"),
)
def spearman(comparison: Comparison, models: Models) -> pd.DataFrame:
    metrics, keys = metrics_by_level(comparison, cross=False), [*_PAIR, "metric"]
    r2, ranks = (fidelity_lines(comparison, metrics, statistic) for statistic in ("r2", "spearman"))
    table = r2[[*keys, "value", "n", "coverage"]].rename(columns={"value": "r2"})
    table = table.merge(ranks[[*keys, "value"]].rename(columns={"value": "spearman"}), on=keys)
    return comparison.once_per_pair(table).dropna(subset="r2")


@analysis(
    "Representation against cross-level fidelity",
    (10, 4, 2),
    "A point for each ordered pair. Models can agree on a signal that predicts no attribution.",
    Scatter(
        panel="against",
        x="f_repr",
        x_label="F_repr (r²)",
        value="f_cross",
        value_label="F_cross (r²)",
        series="signal",
        diagonal=True,
    ),
)
def repr_cross(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    same = fidelity_lines(comparison, metrics_by_level(comparison, cross=False))
    same = same.rename(columns={"metric": "signal", "value": "f_repr"})
    cross = fidelity_lines(comparison, metrics_by_level(comparison, cross=True))
    metrics = [comparison.metrics[name] for name in cross["metric"]]
    cross = cross.rename(columns={"value": "f_cross"}).assign(
        signal=[metric.same_level.name for metric in metrics],
        against=["attribution" if metric.signed else "|attribution|" for metric in metrics],
    )
    keys = [*_PAIR, "signal"]
    table = cross[[*keys, "against", "f_cross", "n"]].merge(same[[*keys, "f_repr"]], on=keys)
    return table.dropna(subset=["f_repr", "f_cross"])


@analysis(
    "One token against log-sum-exp",
    (10, 4, 3),
    "Only the difference of two tokens' logits is linear in the residual. This is how closely "
    "it follows the log-odds over all spellings.",
    Dots(panel="metric", category="model", value_label="Pearson's r", limits=None),
)
def one_token(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_two_labels(comparison.study)
    tables = []
    for metric in inner_metrics(comparison):
        sides = []
        for scores in models.values():
            read = ModelScores.value if metric.per_prompt else ModelScores.effect
            along_v = scores.by_prompt if metric.per_prompt else scores.change
            single = along_v(PROJECTION)[:, 0] if scores.has(PROJECTION) else read(scores.one_token)
            sides.append((single, read(scores)))
        agreement = agree(sides, comparison.cluster(metric), comparison.study.weights)
        labels = {"model": list(models), "metric": metric.name}
        tables.append(pd.DataFrame(labels | agreement.columns("r")))
    return pd.concat(tables)
