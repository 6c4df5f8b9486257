"""Similarity of whole residuals, and of their projections."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.analyses.base import Analysis, Models, inner_metrics, pairs_of
from jaxfid.analyses.charts import Lines, Scatter
from jaxfid.metrics.agreement import present
from jaxfid.metrics.cka import growing_rv, linear_cka
from jaxfid.records import Metric
from jaxfid.signals.residual import RESIDUAL
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import ModelScores

_DRAWS = 5
#: Projections are repeated many times, so they use a seeded sample of the rows.
_PROJECTED_ROWS = 4096

Directions = Float[np.ndarray, "size width"]


def _residuals(scores: ModelScores, metric: Metric) -> Float[np.ndarray, "rows width"]:
    return scores.by_prompt(RESIDUAL) if metric.per_prompt else scores.change(RESIDUAL)


def cka(comparison: Comparison, models: Models) -> pd.DataFrame:
    pairs, tables = pairs_of(models), []
    for metric in inner_metrics(comparison):
        found = comparison.agreement(metric, pairs)
        values = [
            linear_cka(*(_residuals(models[name], metric) for name in pair)) for pair in pairs
        ]
        table = pd.DataFrame(pairs, columns=["surrogate", "target"])
        fidelity = found.value(found.headline)
        tables.append(table.assign(metric=metric.name, cka=values, fidelity=fidelity, n=found.n))
    return pd.concat(tables)


def _directions(
    pair: list[ModelScores], generator: np.random.Generator
) -> Iterator[tuple[str, list[Directions]]]:
    widths = [scores.by_prompt(RESIDUAL).shape[1] for scores in pair]
    size = min(widths)
    gaussian = [generator.standard_normal((size, width), np.float32) for width in widths]
    yield "gaussian", [one / np.linalg.norm(one, axis=1, keepdims=True) for one in gaussian]
    samples = [scores.unembedding for scores in pair if scores.unembedding is not None]
    if len(samples) < 2:
        return
    _, *places = np.intersect1d(samples[0]["tokens"], samples[1]["tokens"], return_indices=True)
    if count := min(size, len(places[0])):
        picked = generator.permutation(len(places[0]))[:count]
        yield "coupled", [s["rows"][at[picked]] for s, at in zip(samples, places, strict=True)]
    count = min(size, *(len(sample["rows"]) for sample in samples))
    yield "uncoupled", [s["rows"][generator.permutation(len(s["rows"]))[:count]] for s in samples]


def _curves(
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
    return pd.concat([*curves, curves[0].assign(projection="full CKA", rv=linear_cka(x, y))])


def projections(comparison: Comparison, models: Models) -> pd.DataFrame:
    generator, tables = np.random.default_rng(comparison.study.bootstrap.seed), []
    for surrogate, target in pairs_of(models):
        pair = [models[surrogate], models[target]]
        draws = [draw for _ in range(_DRAWS) for draw in _directions(pair, generator)]
        for metric in inner_metrics(comparison):
            rows = generator.permutation(len(comparison.prompt_of(metric)))[:_PROJECTED_ROWS]
            x, y = (_residuals(scores, metric)[rows] for scores in pair)
            curves = _curves(x, y, draws).groupby(["projection", "size"], sort=False)["rv"]
            table = curves.agg(value="mean", lowest="min", highest="max").reset_index()
            labels = {"surrogate": surrogate, "target": target, "metric": metric.name}
            n = (present(x) & present(y)).sum()
            tables.append(pd.DataFrame(labels | dict(table.items()) | {"n": n}))
    return pd.concat(tables)


ANALYSES = [
    Analysis(
        "cka",
        "Whole residuals against log-odds",
        (17, 1),
        "A point for each pair: linear CKA of the final residuals (pred) and of their changes "
        "(attr), against the fidelity of the log-odds alone. On few rows, CKA is high even for "
        "unrelated models.",
        cka,
        Scatter(
            x="fidelity",
            x_label="F_pred or F_attr (r² or RV)",
            value="cka",
            value_label="linear CKA",
            series="metric",
            diagonal=True,
            r2_by_series=True,
        ),
        needs=RESIDUAL,
    ),
    Analysis(
        "projections",
        "RV against projection size",
        (17, 2),
        "Residuals projected on random unit vectors, on the same tokens' unembeddings (coupled, "
        f"by token text), or on different tokens'. The mean and range of {_DRAWS} draws, on at "
        f"most {_PROJECTED_ROWS:,} rows.",
        projections,
        Lines(
            panel=("surrogate", "target", "metric"),
            x="size",
            x_label="directions",
            log_x=True,
            series="projection",
            value_label="RV",
            band=("lowest", "highest"),
            shared_y=True,
        ),
        needs=RESIDUAL,
    ),
]
