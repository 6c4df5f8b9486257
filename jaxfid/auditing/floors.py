"""What a fidelity should be read against: chance, the text's surface, and the target's noise."""

import numpy as np
import pandas as pd

from jaxfid.auditing.decision import signed_root
from jaxfid.core import Metric
from jaxfid.paper.analyses.self_agreement import with_itself
from jaxfid.stats.agreement import present, shuffled_rv
from jaxfid.study.fidelity import Comparison, Pair
from jaxfid.study.old import Floor

_SHUFFLES = 40


def floors(comparison: Comparison, pairs: list[Pair], metric: Metric) -> pd.DataFrame:
    """On each pair's own rows: what shuffling reaches one time in twenty, the best fit with no
    model, and the pair's figure without that fit's features."""
    study = comparison.study
    generator, floor = np.random.default_rng(study.bootstrap.seed), Floor(comparison, metric)
    estimate_only = study.weights[:1]
    shuffled, fits, rests = [], [], []
    for x, y in comparison.sides(metric, pairs):
        rows = present(x) & present(y)
        left, right = (np.column_stack([one[rows]]) for one in (x, y))
        shuffled.append(np.quantile(shuffled_rv(left, right, _SHUFFLES, generator), 0.95))
        fits.append(floor.fit(y, rows))
        rests.append(floor.removed(fits[-1].features, x, y, rows))
    fitted, beyond = floor.figures(fits, estimate_only), floor.figures(rests, study.weights)
    return pd.DataFrame(
        {
            "floor_shuffled": shuffled,
            "floor_surface": fitted["value"],
            "surface": fitted["features"],
            "beyond_floor": beyond["value"],
            "beyond_floor_lo": beyond["lo"],
            "beyond_floor_hi": beyond["hi"],
        }
    )


def ceiling(comparison: Comparison, target: str, metric: Metric) -> dict[str, float]:
    """Both calls are noisy, so a noiseless copy of the target reaches the root of their r²."""
    root = signed_root(with_itself(comparison, [target], metric))[0, 0]
    return {"ceiling": np.maximum(root, 0), "self_agreement": root**2}
