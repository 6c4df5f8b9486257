"""A model's inside at the readout position: attention, the final norm, and whole residuals."""

from collections.abc import Iterator
from itertools import combinations, permutations, product
from math import factorial

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.core import Metric, Signal
from jaxfid.paper.analyses.base import (
    Models,
    Unavailable,
    analysis,
    inner_metrics,
    need_lone_deletions,
    pairs_of,
)
from jaxfid.paper.analyses.charts import Dots, Lines, Scatter
from jaxfid.signals.gradients import DELETION_PASSES, INTEGRATED, PASSES, STEPS
from jaxfid.signals.internals import DIRECT, INDIRECT, MAX, MEAN, RESIDUAL, ROLLOUT
from jaxfid.signals.outputs import ATTR, ATTRIBUTION
from jaxfid.stats.agreement import FEWEST_ROWS, agree, growing_rv, linear_cka, present
from jaxfid.stats.bootstrap import Agreement, interval, weighted_mean
from jaxfid.study.fidelity import Comparison
from jaxfid.study.notes import integrated_paths
from jaxfid.study.scores import ModelScores
from jaxfid.study.study import Study

_METHODS = {MEAN: "mean", MAX: "max", ROLLOUT: "rollout"}
_DRAWS = 5
#: Up to seven models, that is every order.
_SHUFFLES = 5040
#: Projections are repeated many times, so they use a seeded sample of the rows.
_PROJECTED_ROWS = 4096
Directions = Float[np.ndarray, "size width"]


# Ways of summing attention, and attention and gradients against attributions.


def between(comparison: Comparison, models: Models, first: Signal, second: Signal) -> Agreement:
    """A figure for each model."""
    sides = [(scores.signal(first), scores.signal(second)) for scores in models.values()]
    return agree(sides, comparison.cluster(ATTR), comparison.study.weights)


@analysis(
    "Ways of summing attention, against each other",
    (5, 3, 1),
    "Within each model, how well the mean, the maximum and the rollout of attention agree on "
    "the segments, with 95% intervals. Where they do not, a finding about attention holds "
    "only for its own method.",
    Dots(category="model", series="methods", value_label="r²"),
    needs=MEAN,
)
def attention_methods(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    tables = []
    for first, second in combinations(_METHODS, 2):
        methods = f"{_METHODS[first]} and {_METHODS[second]}"
        agreement = between(comparison, models, first, second)
        tables.append(_by_model(agreement, models, methods=methods))
    return pd.concat(tables)


@analysis(
    "A model's attention and gradients against its own attributions",
    (5, 3, 2),
    "How well a model's attention, and any gradient signals, predict its own attributions, "
    "signed and by their size alone, with 95% intervals. Read the cross-level fidelity "
    "between models beside this.",
    Dots(panel="against", category="model", series="signal", value_label="r²"),
    needs=MEAN,
    comes_with=DELETION_PASSES,
)
def own_attention(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    if all(scores.system_only for scores in models.values()):
        raise Unavailable("these released runs measured attention and attributions on other text")
    study, tables = comparison.study, []
    signals = [signal for signal in study.signals if signal.on == "segment" and signal.metric]
    for signed, signal in product((True, False), signals):
        metric = Metric(signal, ATTRIBUTION, signed)
        agreement = comparison.agreement(metric, [(name, name) for name in models])
        against = "attribution" if signed else "|attribution|"
        table = _by_model(agreement, models, signal=metric.same_level.name, against=against)
        if DELETION_PASSES in study.signals:
            table["passes"] = [_passes(study, scores, signal) for scores in models.values()]
            table["deletion_passes"] = [
                _for_a_prompt(study, scores.signal(DELETION_PASSES)) for scores in models.values()
            ]
        tables.append(table)
    return pd.concat(tables)


def _passes(study: Study, scores: ModelScores, signal: Signal) -> float:
    """What the signal costs for a prompt, in forward passes of it."""
    if not scores.has(signal):
        return np.nan
    if signal == INTEGRATED:
        steps, first = np.full(len(study.owner), np.nan), integrated_paths(scores, study.segments)
        steps[first] = scores.signal(STEPS)[first]
        return PASSES * _for_a_prompt(study, steps)
    if DELETION_PASSES in signal.brings:
        return PASSES
    return 1 if signal in _METHODS else np.nan


def _for_a_prompt(study: Study, values: Float[np.ndarray, " segments"]) -> float:
    return float(pd.Series(values).groupby(study.owner).sum(min_count=1).mean())


def _by_model(agreement: Agreement, models: Models, **labels: str) -> pd.DataFrame:
    return pd.DataFrame(
        {"model": list(models), **labels, **agreement.columns(), "r": agreement.value("r")}
    )


# The direct and indirect parts of the final norm (equation 7).


def indirect_shares(scores: ModelScores) -> Float[np.ndarray, " segments"]:
    direct, indirect = np.abs(scores.signal(DIRECT)), np.abs(scores.signal(INDIRECT))
    with np.errstate(invalid="ignore"):
        return indirect / (direct + indirect)


@analysis(
    "Direct and indirect parts of the final norm",
    (5, 5),
    "An edit moves the residual (direct), and also changes the scale that the final norm "
    "divides it by (indirect). The share is |indirect| / (|direct| + |indirect|).",
    Dots(panel="quantity", category="model", value_label="share, or r"),
    needs=DIRECT,
)
def norm_parts(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    cluster, weights, tables = comparison.cluster(ATTR), comparison.study.weights, []
    for name, scores in models.items():
        direct, indirect = scores.signal(DIRECT), scores.signal(INDIRECT)
        total = direct + indirect
        shares = indirect_shares(scores)
        share, known = weighted_mean(shares, cluster, weights), np.isfinite(shares)
        low, high = interval(share, len(set(cluster[known])))
        labels = {"model": name, "quantity": ["mean share that is indirect"]}
        columns = {"value": share[0], "lo": low, "hi": high, "n": known.sum()}
        tables.append(pd.DataFrame(labels | columns))
        agreement = agree([(direct, total), (indirect, total)], cluster, weights)
        labels["quantity"] = ["r of direct with total", "r of indirect with total"]
        tables.append(pd.DataFrame(labels | agreement.columns("r")))
    return pd.concat(tables)


# Similarity of whole residuals, and of their projections.


def _residuals(scores: ModelScores, metric: Metric) -> Float[np.ndarray, "rows width"]:
    return scores.by_prompt(RESIDUAL) if metric.per_prompt else scores.change(RESIDUAL)


@analysis(
    "Whole residuals against log-odds",
    (17, 1),
    "A point for each pair: linear CKA of the final residuals (pred) and of their changes "
    "(attr), against the fidelity of the log-odds alone. It is scaled so that shuffled rows "
    "give 0. The table has the plain CKA too, its chance level, and its correlation with "
    "fidelity over pairs.",
    Scatter(
        x="fidelity",
        x_label="F_pred or F_attr (r² or RV)",
        value="beyond_chance",
        value_label="linear CKA beyond chance",
        series="metric",
        diagonal=True,
        r2_by_series=True,
    ),
    needs=RESIDUAL,
)
def cka(comparison: Comparison, models: Models) -> pd.DataFrame:
    pairs, tables = pairs_of(models), []
    for metric in inner_metrics(comparison):
        agreement = comparison.agreement(metric, pairs)
        values = [
            linear_cka(*(_residuals(models[name], metric) for name in pair)) for pair in pairs
        ]
        table = pd.DataFrame(pairs, columns=["surrogate", "target"])
        fidelity = agreement.value(agreement.headline)
        plain, chance = np.reshape(values, (-1, 2)).T
        table = table.assign(metric=metric.name, cka=plain, fidelity=fidelity, n=agreement.n)
        table = table.assign(**_over_pairs(table, comparison.study.bootstrap.seed), chance=chance)
        tables.append(table.assign(beyond_chance=[value.beyond_chance for value in values]))
    return pd.concat(tables)


def _over_pairs(table: pd.DataFrame, seed: int) -> dict[str, float]:
    """The correlation of CKA with fidelity. Pairs share their models, and are no independent
    points, so its two-sided p-value is Mantel's: it shuffles the models, and not the pairs."""
    points = table[["cka", "fidelity"]].dropna()
    if len(points) < FEWEST_ROWS or (points.nunique() < 2).any():
        return dict.fromkeys(("r", "spearman", "p_value"), np.nan)
    ends, names = pd.factorize(table[["surrogate", "target"]].to_numpy().ravel())
    (first, second), count = ends.reshape(-1, 2).T, len(names)
    square = np.full((count, count), np.nan)
    square[first, second] = square[second, first] = table["fidelity"]
    if factorial(count) <= _SHUFFLES:
        orders = np.array(list(permutations(range(count))))
    else:
        orders = np.tile(np.arange(count), (_SHUFFLES, 1))
        orders[1:] = np.random.default_rng(seed).permuted(orders[1:], axis=1)
    x, y = table["cka"].to_numpy(), square[orders[:, first], orders[:, second]]
    x, y = (np.ma.array(side, mask=np.isnan(x + y)) for side in np.broadcast_arrays(x, y))
    x, y = (side - side.mean(1, keepdims=True) for side in (x, y))
    r = ((x * y).sum(1) / np.ma.sqrt((x * x).sum(1) * (y * y).sum(1))).compressed()
    return {
        "r": r[0],
        "spearman": points.rank().corr().iloc[0, 1],
        "p_value": np.mean(np.abs(r) >= abs(r[0]) - 1e-12),
    }


def _directions(
    pair: list[ModelScores], generator: np.random.Generator
) -> Iterator[tuple[str, list[Directions]]]:
    widths = [scores.by_prompt(RESIDUAL).shape[1] for scores in pair]
    size = min(widths)
    gaussian = [generator.standard_normal((size, width), np.float32) for width in widths]
    yield "gaussian", [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in gaussian]
    samples = [scores.unembedding for scores in pair if scores.unembedding is not None]
    if len(samples) < 2:
        return
    _, *places = np.intersect1d(samples[0]["tokens"], samples[1]["tokens"], return_indices=True)
    if count := min(size, len(places[0])):
        picked = generator.permutation(len(places[0]))[:count]
        yield "coupled", [s["rows"][at[picked]] for s, at in zip(samples, places, strict=True)]
    count = min(size, *(len(sample["rows"]) for sample in samples))
    yield "uncoupled", [s["rows"][generator.permutation(len(s["rows"]))[:count]] for s in samples]


def _rv_curves(
    x: Float[np.ndarray, "rows p"],
    y: Float[np.ndarray, "rows q"],
    draws: list[tuple[str, list[Directions]]],
) -> pd.DataFrame:
    """RV at a dozen sizes for each draw, and the CKA that it may approach."""
    curves = []
    for kind, (first, second) in draws:
        sizes = np.unique(np.geomspace(1, len(first), 12).round().astype(int))
        rv = growing_rv(x @ first.T, y @ second.T, sizes)
        curves.append(pd.DataFrame({"projection": kind, "size": sizes, "rv": rv}))
    levels = zip(("full CKA", "full CKA by chance"), linear_cka(x, y), strict=True)
    return pd.concat(curves + [curves[0].assign(projection=name, rv=rv) for name, rv in levels])


@analysis(
    "RV against projection size",
    (17, 2),
    "Residuals projected on random unit vectors, on the same tokens' unembeddings (coupled, "
    f"by token text), or on different tokens'. The mean of {_DRAWS} draws, on at most "
    f"{_PROJECTED_ROWS:,} rows. Its interval is over the directions alone.",
    Lines(
        panel=("surrogate", "target", "metric"),
        x="size",
        x_label="directions",
        log_x=True,
        series="projection",
        value_label="RV",
        shared_y=True,
    ),
    needs=RESIDUAL,
)
def projections(comparison: Comparison, models: Models) -> pd.DataFrame:
    from scipy.special import stdtrit  # Slow to import.

    generator, tables = np.random.default_rng(comparison.study.bootstrap.seed), []
    for surrogate, target in pairs_of(models):
        pair = [models[surrogate], models[target]]
        draws = [draw for _ in range(_DRAWS) for draw in _directions(pair, generator)]
        for metric in inner_metrics(comparison):
            rows = generator.permutation(len(comparison.prompt_of(metric)))[:_PROJECTED_ROWS]
            x, y = (_residuals(scores, metric)[rows] for scores in pair)
            curves = _rv_curves(x, y, draws).groupby(["projection", "size"], sort=False)["rv"]
            table = curves.agg(value="mean", lowest="min", highest="max").reset_index()
            labels = {"surrogate": surrogate, "target": target, "metric": metric.name}
            n = (present(x) & present(y)).sum()
            reach = stdtrit(_DRAWS - 1, 0.975) * curves.sem().to_numpy()
            low, high = np.clip([table["value"] - reach, table["value"] + reach], 0, 1)
            tables.append(pd.DataFrame(labels | dict(table.items())).assign(n=n, lo=low, hi=high))
    return pd.concat(tables)
