"""Fidelity at each relative depth, with the random-direction control."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.analyses.base import Analysis, Models, need_segments, pairs_of
from jaxfid.analyses.charts import Lines
from jaxfid.metrics.agreement import agree
from jaxfid.metrics.bootstrap import Correction, interval, mean_over
from jaxfid.signals.layers import LAYER_DELTA_NORM, LENS, RANDOM_LENS
from jaxfid.signals.outputs import ATTR
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import ModelScores

GRID = np.linspace(0, 1, 64)


def at_depth(values: Float[np.ndarray, "*rows layers"], depth: float) -> Float[np.ndarray, "*rows"]:
    """Linear interpolation in layer / L."""
    place = depth * (values.shape[-1] - 1)
    below = min(int(place), values.shape[-1] - 2)
    lower, upper = values[..., below].astype(float), values[..., below + 1].astype(float)
    return lower + (upper - lower) * (place - below)


def _signals(scores: ModelScores) -> dict[str, Float[np.ndarray, "draws segments layers"]]:
    norms = scores.by_segment(LAYER_DELTA_NORM)
    random = scores.change(RANDOM_LENS).reshape(len(norms), -1, norms.shape[1]).swapaxes(0, 1)
    signals = {"mag": norms[None], "attr": scores.change(LENS)[None], "random direction": random}
    # Where the residual did not move, as in most embeddings, two readings differ by rounding alone.
    return {name: np.where(norms == 0, 0, values) for name, values in signals.items()}


def depth(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_segments(comparison)
    pairs, signals = pairs_of(models), {name: _signals(scores) for name, scores in models.items()}
    cluster, weights, lines = comparison.cluster(ATTR), comparison.study.weights, []
    for metric in signals[pairs[0][0]]:
        for point in GRID:
            values = {name: list(at_depth(own[metric], point)) for name, own in signals.items()}
            sides = [two for s, t in pairs for two in zip(values[s], values[t], strict=True)]
            found = agree(sides, cluster, weights)
            draws = mean_over(found.draws["r2"])
            if len(sides) == 1:
                low, high = (end.item() for end in found.interval("r2"))
            else:
                low, high = interval(draws, found.prompts.max(), Correction.SHIFTED, (0, 1))
            defined = np.isfinite(found.value("r2")).reshape(len(pairs), -1).any(1).sum()
            figures = {"value": draws[0], "lo": low, "hi": high, "n": found.n.min()}
            lines.append({"metric": metric, "depth": point, **figures, "pairs": defined})
    return pd.DataFrame(lines)


ANALYSES = [
    Analysis(
        "depth",
        "Fidelity at depth",
        (11, 3),
        "F_mag and F_attr at 64 relative depths, averaged over pairs, with 95% intervals. The "
        "control reads each model along 5 random directions instead of its readout direction.",
        depth,
        Lines(x="depth", x_label="relative depth", series="metric", value_label="mean r²"),
        needs=LENS,
    )
]
