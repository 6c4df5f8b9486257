"""Fidelity in each quintile of confidence."""

from collections.abc import Iterable, Mapping
from itertools import compress

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxfid.core import Metric
from jaxfid.paper.analyses.base import Analysis, Models, pairs_of
from jaxfid.paper.analyses.charts import Lines
from jaxfid.signals.attention import MEAN
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.stats.agreement import Series, agree_by_name, present
from jaxfid.stats.bootstrap import Agreement
from jaxfid.study.fidelity import Comparison, Side, quantile_bins
from jaxfid.study.study import Study

BINS = 5
_COLUMNS = ["by", "bin", "metric", "value", "prompts", "pairs", "lo", "hi", "n", "in_bin"]


def confidence_of(study: Study, name: str) -> Float[np.ndarray, " prompts"]:
    return study.confidence(name)


def mean_confidence(study: Study, names: Iterable[str]) -> Float[np.ndarray, " prompts"]:
    """Over the same models for every prompt; one with no scores at all is not among them."""
    each = [confidence_of(study, name) for name in names]
    return np.mean([one for one in each if np.isfinite(one).any()] or each, axis=0)


def confidence(comparison: Comparison, models: Models) -> pd.DataFrame:
    all_pairs = pairs_of(models)
    each = {name: confidence_of(comparison.study, name) for name in models}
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
            found = {n: _within(comparison, metric, series, sides, bins == n) for n in numbers}
            for pool, chosen in _pooled(pools, [found[n] for n in range(1, BINS + 1)]).items():
                for number, own in found.items():
                    labels = {"by": by, "bin": number or None, "metric": pool or metric.name}
                    lines.append(labels | _mean(own, chosen) | {"in_bin": (bins == number).sum()})
    return pd.DataFrame(lines)[_COLUMNS].astype({"bin": "Int64"})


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
    return agree_by_name({name: one[rows] for name, one in series.items()}, sides, cluster, weights)


def _pooled(
    pools: np.ndarray, bins: list[Agreement]
) -> dict[str | None, Bool[np.ndarray, " pairs"]]:
    """Each pool's pairs that have a figure in every bin where any has, so that bins compare."""
    defined = np.isfinite([found.value(found.headline) for found in bins])
    chosen: dict[str | None, np.ndarray] = {}
    for pool in dict.fromkeys(pools[defined.any(0)]):
        own = defined & (pools == pool)
        chosen[pool] = own[own.any(1)].all(0)
    return chosen or {None: np.zeros(len(pools), bool)}


def _mean(found: Agreement, chosen: Bool[np.ndarray, " pairs"]) -> dict[str, float]:
    """The counts are those of the pair that has the fewest."""
    mean = found.mean(chosen)
    return mean | {
        "prompts": min(found.prompts[chosen], default=0),
        "n": min(found.n[chosen], default=0),
        "pairs": chosen.sum() if np.isfinite(mean["value"]) else 0,
    }


ANALYSES = [
    Analysis(
        "confidence",
        "Fidelity by confidence",
        (12,),
        "Prompts in five equal bins of |log-odds|, by the models' mean and by each model's own. "
        "The value is the mean over the same pairs in every bin, with its 95% interval. A prompt "
        "with an unlisted label has no known confidence, and no bin; the table counts those. A "
        "narrow bin lowers r² by itself.",
        confidence,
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
]
