"""The direct and indirect parts of the final norm (equation 7)."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.paper.analyses.base import Analysis, Models, need_lone_deletions
from jaxfid.paper.analyses.charts import Dots
from jaxfid.signals.outputs import ATTR
from jaxfid.signals.residual import DIRECT, INDIRECT
from jaxfid.stats.agreement import agree
from jaxfid.stats.bootstrap import interval, weighted_mean
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import ModelScores


def indirect_shares(scores: ModelScores) -> Float[np.ndarray, " segments"]:
    direct, indirect = np.abs(scores.signal(DIRECT)), np.abs(scores.signal(INDIRECT))
    with np.errstate(invalid="ignore"):
        return indirect / (direct + indirect)


def norm_parts(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    cluster, weights, tables = comparison.cluster(ATTR), comparison.study.weights, []
    for name, scores in models.items():
        direct, indirect = scores.signal(DIRECT), scores.signal(INDIRECT)
        total = direct + indirect
        shares = indirect_shares(scores)
        share = weighted_mean(shares, cluster, weights)
        known = np.isfinite(shares)
        low, high = interval(share, len(set(cluster[known])))
        labels = {"model": name, "quantity": ["mean share that is indirect"]}
        figures = {"value": share[0], "lo": low, "hi": high, "n": known.sum()}
        tables.append(pd.DataFrame(labels | figures))
        found = agree([(direct, total), (indirect, total)], cluster, weights)
        labels["quantity"] = ["r of direct with total", "r of indirect with total"]
        tables.append(pd.DataFrame(labels | found.columns("r")))
    return pd.concat(tables)


ANALYSES = [
    Analysis(
        "norm_parts",
        "Direct and indirect parts of the final norm",
        (5, 5),
        "An edit moves the residual (direct), and also changes the scale that the final norm "
        "divides it by (indirect). The share is |indirect| / (|direct| + |indirect|).",
        norm_parts,
        Dots(panel="quantity", category="model", value_label="share, or r"),
        needs=DIRECT,
    )
]
