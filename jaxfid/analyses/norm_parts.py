"""The direct and indirect parts of the final norm (equation 7)."""

import numpy as np
import pandas as pd

from jaxfid.analyses.base import Analysis, Models, need_segments
from jaxfid.analyses.charts import Dots
from jaxfid.metrics.agreement import agree
from jaxfid.metrics.bootstrap import interval, weighted_mean
from jaxfid.study.fidelity import Comparison


def norm_parts(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_segments(comparison)
    cluster, weights, lines = comparison.cluster("attr"), comparison.study.weights, []
    for name, scores in models.items():
        direct, indirect = scores.signal("direct"), scores.signal("indirect")
        total = direct + indirect
        with np.errstate(invalid="ignore"):
            shares = np.abs(indirect) / (np.abs(direct) + np.abs(indirect))
        share = weighted_mean(shares, cluster, weights)
        known = np.isfinite(shares)
        # One prompt resamples only to itself, which would look like certainty.
        bounds = interval(share) if len(set(cluster[known])) > 1 else (np.nan, np.nan)
        lines.append((name, "mean share that is indirect", share[0], *bounds, known.sum()))
        found = agree([(direct, total), (indirect, total)], cluster, weights)
        parts = ("r of direct with total", "r of indirect with total")
        for figures in zip(parts, found.value("r"), *found.interval("r"), found.n, strict=True):
            lines.append((name, *figures))
    table = pd.DataFrame(lines, columns=["model", "quantity", "value", "lo", "hi", "n"])
    return table.astype({"lo": float, "hi": float})


ANALYSES = [
    Analysis(
        "norm_parts",
        "Direct and indirect parts of the final norm",
        (5, 5),
        "An edit moves the residual (direct), and also changes the scale that the final norm "
        "divides it by (indirect). The share is |indirect| / (|direct| + |indirect|).",
        norm_parts,
        Dots(panel="quantity", category="model", value_label="share, or r"),
        needs="direct",
    )
]
