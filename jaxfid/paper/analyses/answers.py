"""Log-odds against the true answers, and fidelity within each answer and by confidence."""

from collections.abc import Iterable, Mapping
from itertools import compress, product

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxfid.core import Metric
from jaxfid.paper.analyses.base import (
    Models,
    analysis,
    need_answers,
    need_two_labels,
    need_two_models,
    pairs_of,
    require,
)
from jaxfid.paper.analyses.charts import Dots, Heatmaps, Histograms, Lines
from jaxfid.paper.analyses.pooling import Pairs, ample, defined, mean_line, summarise
from jaxfid.signals.internals import MEAN
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.stats.agreement import Series, agree_by_name, present
from jaxfid.stats.bootstrap import Agreement
from jaxfid.stats.shares import wilson_share
from jaxfid.study.fidelity import Comparison, Pair, Side, quantile_bins
from jaxfid.study.study import Study

_HISTOGRAM_BINS = 24
_OF_SCALING = ("model", "answer", "value", "q25", "q75", "n")

ALL, BOTH_RIGHT, ANY_ANSWER = "all prompts", "both right", "any answer"
#: Each takes two heatmaps.
_MOST_LABELS = 6
#: By the prompts that count, and their true answer.
Strata = dict[tuple[str, str], Agreement]

BINS = 5
_OF_CONFIDENCE = ["by", "bin", "metric", "value", "prompts", "pairs", "lo", "hi", "n", "in_bin"]


@analysis(
    "Accuracy",
    (10, 3, 1),
    "How often the likeliest label is the true one, with Wilson's 95% interval. Behind an "
    "API, a prompt counts if any label is in the top K.",
    Dots(category="model", value_label="accuracy"),
)
def accuracy(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_answers(comparison.study)
    study, lines = comparison.study, []
    for name in models:
        marks = study.correctness(name)
        share, n = wilson_share(marks, study.cluster), np.isfinite(marks).sum()
        lines.append((name, share.value, share.lo, share.hi, n, n / len(marks)))
    return pd.DataFrame(lines, columns=["model", "value", "lo", "hi", "n", "coverage"])


@analysis(
    "Log-odds by true answer",
    (10, 3),
    "A model that knows the task keeps the answers apart. The log-odds are of the first label "
    "against the second.",
    Histograms(
        panel="model",
        x="log_odds",
        x_label="log-odds (nats)",
        series="answer",
        value_label="prompts",
    ),
)
def histograms(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_two_labels(comparison.study)
    answers, tables = need_answers(comparison.study), []
    for name, scores in models.items():
        log_odds = pd.Series(scores.log_odds, answers.index).dropna()
        edges = np.histogram_bin_edges(log_odds, _HISTOGRAM_BINS)
        for answer, values in log_odds.groupby(answers):
            labels = {"model": name, "answer": answer, "log_odds": (edges[:-1] + edges[1:]) / 2}
            tables.append(pd.DataFrame(labels | {"value": np.histogram(values, edges)[0]}))
    return pd.concat(tables) if tables else pd.DataFrame()


@analysis(
    "Log-odds by model size",
    (10, 2),
    "The median for each true answer, for base and instruct models. Models of "
    "unknown size are left out.",
    Lines(
        panel=("family", "tuning"),
        x="parameters",
        x_label="parameters",
        log_x=True,
        series="answer",
        value_label="log-odds (nats)",
        shared_y=True,
    ),
)
def scaling(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_two_labels(comparison.study)
    sized = {name: scores for name, scores in models.items() if scores.info.parameters}
    require(sized, "no model's size is known; set `parameters` in its preset")
    study, answers, lines = comparison.study, need_answers(comparison.study), []
    for answer, (name, scores) in product(sorted(set(answers)), sized.items()):
        info, rows = scores.info, (answers == answer).to_numpy(bool) & np.isfinite(scores.log_odds)
        if rows.any():
            line = summarise(scores.log_odds[rows, None], study.cluster[rows], study.weights)
            tuning = "base" if info.instruct is False else "instruct"
            line = line.assign(family=info.family, tuning=tuning, parameters=info.parameters)
            lines.append(line.assign(model=name, answer=answer, value=line["median"]))
    require(lines, "no model of known size has log-odds")
    return pd.concat(lines)[[*_OF_SCALING, "family", "tuning", "parameters", "lo", "hi"]]


# Two models that both know the task agree on the answer, and that alone gives a high F_pred. What
# is left within one answer is their agreement on how sure to be.


def stratify(comparison: Comparison, pairs: list[Pair]) -> Strata:
    study, answers = comparison.study, need_answers(comparison.study)
    values, sides = comparison.named_sides(PRED, pairs)
    right = {side: series.copy() for side, series in values.items()}
    for (name, *_), masked in right.items():
        masked[study.correctness(name) != 1] = np.nan
    cluster, weights = study.cluster, study.weights
    strata = {(ALL, ANY_ANSWER): agree_by_name(values, sides, cluster, weights)}
    for prompts, series in {ALL: values, BOTH_RIGHT: right}.items():
        for label in study.task.labels:
            if (rows := (answers == label).to_numpy(bool)).any():
                kept = {side: x[rows] for side, x in series.items()}
                strata[prompts, label] = agree_by_name(kept, sides, cluster[rows], weights)
    return strata


def common_pairs(strata: Strata) -> Pairs:
    """Those that have a figure wherever any pair has, so that the means compare."""
    every = list(strata.values())
    measured = [stratum for stratum in every if np.isfinite(stratum.value("r")).any()] or every
    has_figure = np.isfinite([stratum.value("r") for stratum in measured])
    return ample(np.asarray(has_figure.all(0)), measured)


@analysis(
    "Prediction fidelity within each true answer",
    (5, 1, 1),
    "F_pred on all prompts, on those with one true answer, and on those of them that both "
    "models get right: the mean over the same pairs, with its 95% interval. What is lost is "
    "agreement that comes only from knowing the answer. A narrower range lowers r² by itself.",
    Dots(category="answer", series="prompts", value_label="mean F_pred (r² or RV)"),
)
def within_answers(comparison: Comparison, models: Models) -> pd.DataFrame:
    strata = stratify(comparison, pairs_of(models))
    chosen = common_pairs(strata)
    return pd.DataFrame(
        {"answer": answer, "prompts": prompts} | mean_line(agreement, chosen)
        for (prompts, answer), agreement in strata.items()
    )


@analysis(
    "Prediction fidelity within each true answer, for every pair",
    (5, 1, 2),
    "F_pred on all prompts, on those with one true answer, and on those of them that both "
    "models get right.",
    Heatmaps(panel=("prompts", "answer"), value_label="F_pred (r² or RV)"),
)
def within_answers_pairs(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_two_models(models)
    reason = f"with over {_MOST_LABELS} labels, see the means in within_answers"
    require(len(comparison.study.task.labels) <= _MOST_LABELS, reason)
    table = pd.DataFrame(comparison.pairs, columns=["surrogate", "target"])
    return pd.concat(
        table.assign(answer=answer, prompts=prompts, **agreement.columns(), r=agreement.value("r"))
        for (prompts, answer), agreement in stratify(comparison, comparison.pairs).items()
    )


# Fidelity in each quintile of confidence.


def mean_confidence(study: Study, names: Iterable[str]) -> Float[np.ndarray, " prompts"]:
    """Over the same models for every prompt; one with no scores at all is not among them."""
    each = [study.confidence(name) for name in names]
    return np.mean([values for values in each if np.isfinite(values).any()] or each, axis=0)


@analysis(
    "Fidelity by confidence",
    (12,),
    "Prompts in five equal bins of |log-odds|, by the models' mean and by each model's own. "
    "The value is the mean over the same pairs in every bin, with its 95% interval. A prompt "
    "with an unlisted label has no known confidence, and no bin; the table counts those. A "
    "narrow bin lowers r² by itself.",
    Lines(
        panel="metric",
        x="bin",
        x_label="confidence quintile",
        series="by",
        lead="mean",
        value_label="mean r² (or RV)",
        shared_y=True,
    ),
)
def confidence(comparison: Comparison, models: Models) -> pd.DataFrame:
    all_pairs = pairs_of(models)
    each = {name: comparison.study.confidence(name) for name in models}
    measures = {"mean": mean_confidence(comparison.study, models)} | each
    binned = {by: quantile_bins(values, BINS) for by, values in measures.items()}
    lines = []
    for metric in (PRED, ATTR, Metric(MEAN, MEAN)):
        series, sides = comparison.named_sides(metric, all_pairs)
        measured = [(present(series[x]) & present(series[y])).any() for x, y in sides]
        pairs, sides = list(compress(all_pairs, measured)), list(compress(sides, measured))
        figures = pd.DataFrame(pairs, columns=["surrogate", "target"]).assign(metric=metric.name)
        pools = comparison.pools(figures).to_numpy()
        for by, bins in binned.items():
            # Bin 0 holds the prompts of unknown confidence.
            numbers = [*range(1, BINS + 1), *np.unique(bins[bins == 0])]
            by_bin = {n: _within(comparison, metric, series, sides, bins == n) for n in numbers}
            for pool, chosen in _pooled(pools, [by_bin[n] for n in range(1, BINS + 1)]).items():
                for number, agreement in by_bin.items():
                    line = {"by": by, "bin": number or None, "metric": pool or metric.name}
                    line["prompts"] = min(agreement.prompts[chosen], default=0)
                    line["in_bin"] = (bins == number).sum()
                    lines.append(line | mean_line(agreement, chosen))
    return pd.DataFrame(lines)[_OF_CONFIDENCE].astype({"bin": "Int64"})


def _within(
    comparison: Comparison,
    metric: Metric,
    series: Mapping[Side, Series],
    sides: list[tuple[Side, Side]],
    prompts: Bool[np.ndarray, " prompts"],
) -> Agreement:
    rows = prompts[comparison.prompt_of(metric)]
    # There are many bins, so each takes only its own prompts' weights.
    used, cluster = np.unique(comparison.cluster(metric)[rows], return_inverse=True)
    weights = comparison.study.weights.take(used, axis=1)
    return agree_by_name({name: x[rows] for name, x in series.items()}, sides, cluster, weights)


def _pooled(pools: np.ndarray, bins: list[Agreement]) -> dict[str | None, Pairs]:
    """Each pool's pairs that have a figure in every bin where any has, so that bins compare."""
    has_figure = np.array([defined(agreement) for agreement in bins])
    chosen: dict[str | None, Pairs] = {}
    for pool in dict.fromkeys(pools[has_figure.any(0)]):
        pooled = has_figure & (pools == pool)
        chosen[pool] = pooled[pooled.any(1)].all(0)
    return chosen or {None: np.zeros(len(pools), bool)}
