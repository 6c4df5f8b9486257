"""What a fidelity should be read against: chance, the text's surface, and the target's noise."""

import numpy as np
import pandas as pd

from jaxfid.analyses.self_agreement import with_itself
from jaxfid.auditing.decision import signed_root
from jaxfid.metrics.agreement import agree
from jaxfid.metrics.bootstrap import as_weights
from jaxfid.records import Metric
from jaxfid.study.fidelity import Comparison, Pair
from jaxfid.study.surface import surface_features, surface_fit

_SHUFFLES = 40


def floors(comparison: Comparison, pairs: list[Pair], metric: Metric) -> pd.DataFrame:
    """What shuffling reaches one time in twenty, and what length and position alone reach."""
    study, cluster = comparison.study, comparison.cluster(metric)
    generator = np.random.default_rng(study.bootstrap.seed)
    features = surface_features(study, metric)
    estimate_only = as_weights(np.ones((1, study.cluster.max() + 1)))
    lines = []
    for x, y in comparison.sides(metric, pairs):
        rows = np.isfinite(np.column_stack([x, y])).all(1)
        y = np.array(y)
        y[~rows] = np.nan
        trials = [surface_fit(features, y)]
        for _ in range(_SHUFFLES):
            trials.append(np.array(x))
            trials[-1][rows] = generator.permutation(x[rows])
        found = agree([(trial, y) for trial in trials], cluster, estimate_only)
        surface, *shuffled = found.value(found.headline)
        lines.append(
            {
                "floor_shuffled": np.quantile(shuffled, 0.95),
                "floor_surface": surface,
                "surface": " and ".join(features) or None,
            }
        )
    return pd.DataFrame(lines)


def ceiling(comparison: Comparison, target: str, metric: Metric) -> dict[str, float]:
    """Both calls are noisy, so a noiseless copy of the target reaches the root of their r²."""
    root = signed_root(with_itself(comparison, [target], metric))[0, 0]
    return {"ceiling": np.maximum(root, 0), "self_agreement": root**2}
