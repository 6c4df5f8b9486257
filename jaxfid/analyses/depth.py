"""Fidelity at each relative depth, with the random-direction control."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.analyses.base import Analysis, Models, need_segments, pairs_of
from jaxfid.analyses.charts import Lines
from jaxfid.metrics.agreement import agree
from jaxfid.metrics.bootstrap import mean_over, squared_interval
from jaxfid.study.fidelity import Comparison
from jaxfid.study.study import ModelScores

GRID = np.linspace(0, 1, 64)


def at_depth(values: Float[np.ndarray, "*rows layers"], depth: float) -> Float[np.ndarray, "*rows"]:
    """Linear interpolation in layer / L."""
    place = depth * (values.shape[-1] - 1)
    below = min(int(place), values.shape[-1] - 2)
    lower, upper = values[..., below].astype(float), values[..., below + 1].astype(float)
    return lower + (upper - lower) * (place - below)


def _signals(scores: ModelScores) -> dict[str, Float[np.ndarray, "draws segments layers"]]:
    norms = scores.edited["layer_delta_norm"]
    random = scores.change("random_lens").reshape(len(norms), -1, norms.shape[1]).swapaxes(0, 1)
    signals = {"mag": norms[None], "attr": scores.change("lens")[None], "random direction": random}
    # Where the residual did not move, as in most embeddings, two readings differ by rounding alone.
    return {name: np.where(norms == 0, 0, values) for name, values in signals.items()}


def depth(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_segments(comparison)
    pairs, signals = pairs_of(models), {name: _signals(scores) for name, scores in models.items()}
    cluster, weights, lines = comparison.cluster("attr"), comparison.study.weights, []
    for metric in signals[pairs[0][0]]:
        for point in GRID:
            values = {name: list(at_depth(own[metric], point)) for name, own in signals.items()}
            sides = [two for s, t in pairs for two in zip(values[s], values[t], strict=True)]
            found = agree(sides, cluster, weights)
            draws = mean_over(found.draws["r2"])
            low, high = found.interval("r2") if len(sides) == 1 else squared_interval(draws)
            # One prompt resamples only to itself, which would look like certainty.
            bounds = (low.item(), high.item()) if found.prompts.max() > 1 else (np.nan, np.nan)
            defined = np.isfinite(found.value("r2")).reshape(len(pairs), -1).any(1).sum()
            lines.append((metric, point, draws[0], *bounds, found.n.min(), defined))
    return pd.DataFrame(lines, columns=["metric", "depth", "value", "lo", "hi", "n", "pairs"])


ANALYSES = [
    Analysis(
        "depth",
        "Fidelity at depth",
        (11, 3),
        "F_mag and F_attr at 64 relative depths, averaged over pairs, with 95% intervals. The "
        "control reads each model along 5 random directions instead of its readout direction.",
        depth,
        Lines(x="depth", x_label="relative depth", series="metric", value_label="mean r²"),
        needs="lens",
        extra="layers",
    )
]
