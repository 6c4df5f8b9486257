"""Activation patching: the depth at which an ablation's effect reaches the readout position."""

from itertools import combinations

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.paper.analyses.base import Analysis, Models, need_lone_deletions
from jaxfid.paper.analyses.charts import Lines
from jaxfid.paper.analyses.depth import GRID, at_depth
from jaxfid.signals.outputs import ATTR
from jaxfid.signals.patching import PATCHING
from jaxfid.stats.agreement import agree
from jaxfid.stats.bootstrap import interval, weighted_mean
from jaxfid.study.fidelity import Comparison

_SHARE, _AGREEMENT = "share of the change that comes back", "r² between models"
#: Less than this share of a model's largest change is rounding, which must not be correlated.
_ROUNDING = 1e-4


def patching(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    restored = {name: scores.by_segment(PATCHING) for name, scores in models.items()}
    tables = [
        _shares(comparison, restored[name], scores.attribution).assign(model=name)
        for name, scores in models.items()
    ]
    if len(models) > 1:
        tables.append(_agreement(comparison, restored).assign(model="mean of the pairs"))
    return pd.concat(tables)[["quantity", "model", "layer", "depth", "value", "lo", "hi", "n"]]


def _shares(
    comparison: Comparison,
    restored: Float[np.ndarray, "segments depths"],
    change: Float[np.ndarray, " segments"],
) -> pd.DataFrame:
    """The slope of one on the other. A mean of ratios would be ruled by changes near zero."""
    cluster, weights = comparison.cluster(ATTR), comparison.study.weights
    known = np.isfinite(restored).all(1) & np.isfinite(change)
    change = np.where(known, change, np.nan)
    products = np.array([weighted_mean(own * change, cluster, weights) for own in restored.T])
    with np.errstate(invalid="ignore", divide="ignore"):
        draws = products / weighted_mean(change**2, cluster, weights)
    low, high = interval(draws, len(np.unique(cluster[known])))
    layers = np.arange(len(draws))
    figures = {"value": draws[:, 0], "lo": low, "hi": high, "n": known.sum()}
    return pd.DataFrame(
        {"quantity": _SHARE, "layer": layers, "depth": layers / layers[-1]} | figures
    )


def _agreement(
    comparison: Comparison, restored: dict[str, Float[np.ndarray, "segments _depths"]]
) -> pd.DataFrame:
    cleaned, lines = [], []
    for values in restored.values():
        sizes = np.nan_to_num(abs(values)).max(0)
        cleaned.append(np.where(np.isnan(values) | (sizes > _ROUNDING * sizes.max()), values, 0))
    for point in GRID:
        sides = list(combinations([at_depth(values, point) for values in cleaned], 2))
        found = agree(sides, comparison.cluster(ATTR), comparison.study.weights)
        mean = found.mean(np.ones(len(sides), bool))
        lines.append({"quantity": _AGREEMENT, "depth": point, **mean, "n": found.n.min()})
    return pd.DataFrame(lines)


ANALYSES = [
    Analysis(
        "patching",
        "Activation patching",
        (11, 4),
        "Each ablated prompt is given the original's residual at the readout position, at one "
        "depth. The share is the slope of what comes back on the whole change, so large changes "
        "count the most. r² is how well two models agree on what comes back for each segment, at "
        "the same relative depth. Both have 95% intervals.",
        patching,
        Lines(
            panel="quantity",
            x="depth",
            x_label="relative depth",
            series="model",
            value_label="{quantity}",
        ),
        needs=PATCHING,
        comes_with=PATCHING,
    )
]
