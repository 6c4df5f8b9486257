"""Fidelity at each relative depth, with the random-direction control."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxfid.paper.analyses.base import (
    TOO_FEW_VALUES,
    Analysis,
    Models,
    Unavailable,
    need_lone_deletions,
    pairs_of,
)
from jaxfid.paper.analyses.charts import Lines
from jaxfid.paper.analyses.pooling import figure_of
from jaxfid.signals.layers import LAYER_DELTA_NORM, LENS, RANDOM_LENS
from jaxfid.signals.outputs import ATTR
from jaxfid.stats.agreement import agree
from jaxfid.stats.bootstrap import Agreement
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import ModelScores

GRID = np.linspace(0, 1, 64)
_RANDOM = "random direction"


def at_depth(values: Float[np.ndarray, "*rows layers"], depth: float) -> Float[np.ndarray, "*rows"]:
    """Linear interpolation in layer / L."""
    place = depth * (values.shape[-1] - 1)
    below = min(int(place), values.shape[-1] - 2)
    lower, upper = values[..., below].astype(float), values[..., below + 1].astype(float)
    return lower + (upper - lower) * (place - below)


def _signals(scores: ModelScores) -> dict[str, Float[np.ndarray, "draws segments layers"]]:
    norms = scores.by_segment(LAYER_DELTA_NORM)
    random = scores.change(RANDOM_LENS).reshape(len(norms), -1, norms.shape[1]).swapaxes(0, 1)
    signals = {"mag": norms[None], "attr": scores.change(LENS)[None], _RANDOM: random}
    # Where the residual did not move, as in most embeddings, two readings differ by rounding alone.
    return {name: np.where(norms == 0, 0, values) for name, values in signals.items()}


def _curves(
    comparison: Comparison, models: Models, metrics: Sequence[str]
) -> Iterator[tuple[list[Agreement], Bool[np.ndarray, "pairs directions"]]]:
    """For each metric, its agreement at every depth, and the figures that any depth has."""
    need_lone_deletions(comparison)
    pairs, signals = pairs_of(models), {name: _signals(scores) for name, scores in models.items()}
    cluster, weights = comparison.cluster(ATTR), comparison.study.weights
    for metric in metrics:
        curve = []
        for point in GRID:
            values = {name: list(at_depth(own[metric], point)) for name, own in signals.items()}
            sides = [two for s, t in pairs for two in zip(values[s], values[t], strict=True)]
            curve.append(agree(sides, cluster, weights))
        defined = np.isfinite([found.value("r2") for found in curve]).any(0)
        yield curve, defined.reshape(len(pairs), -1)


def depth(comparison: Comparison, models: Models) -> pd.DataFrame:
    lines, metrics = [], ("mag", "attr", _RANDOM)
    for metric, (curve, defined) in zip(metrics, _curves(comparison, models, metrics), strict=True):
        # A depth at which one of these has no figure has no mean, so all means are alike.
        chosen = defined.ravel()
        for point, found in zip(GRID, curve, strict=True):
            mean, n = found.mean(chosen), min(found.n[chosen], default=0)
            used = defined.any(1).sum() if np.isfinite(mean["value"]) else 0
            lines.append({"metric": metric, "depth": point, **mean, "n": n, "pairs": used})
    return pd.DataFrame(lines)


def depth_gain(comparison: Comparison, models: Models) -> pd.DataFrame:
    (along, has_own), (random, has_random) = _curves(comparison, models, ("attr", _RANDOM))
    pairs, lines = has_own.all(1) & has_random.all(1), []
    if not pairs.any():
        raise Unavailable(TOO_FEW_VALUES)
    for point, own, control in zip(GRID, along, random, strict=True):
        attr = own.draws["r2"][pairs].mean(0)
        chance = control.draws["r2"][pairs.repeat(has_random.shape[1])].mean(0)
        # As for one correlation, two prompts resample in too few ways.
        gain = figure_of(attr - chance, own.prompts[pairs].min() - 1)
        counts = {"n": own.n[pairs].min(), "pairs": pairs.sum() if np.isfinite(gain.value) else 0}
        lines.append(
            {"depth": point, **gain.columns(), "attr": attr[0], "random": chance[0]} | counts
        )
    return pd.DataFrame(lines)


ANALYSES = [
    Analysis(
        "depth",
        "Fidelity at depth",
        (11, 3),
        "F_mag and F_attr at 64 relative depths, averaged over the same pairs, with 95% "
        "intervals. A depth at which a pair has no figure is left out. The control reads each "
        "model along 5 random directions instead of its readout direction.",
        depth,
        Lines(x="depth", x_label="relative depth", series="metric", value_label="mean r²"),
        needs=LENS,
    ),
    Analysis(
        "depth_gain",
        "The gain over random directions",
        (11, 3, 1),
        "F_attr at each depth, less the same figure along 5 random directions, with the 95% "
        "interval of that difference. It is the agreement that is about the readout, and not "
        "about the residual's change as a whole.",
        depth_gain,
        Lines(x="depth", x_label="relative depth", value_label="gain in mean r²"),
        needs=LENS,
    ),
]
