"""The middle and the spread of each column, with intervals that resample whole prompts."""

from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.stats.bootstrap import Weights, interval


def summary_of(
    values: Float[np.ndarray, "rows columns"],
    cluster: Int[np.ndarray, " rows"],
    weights: Weights,
    middle: Literal["median", "mean"] = "median",
) -> pd.DataFrame:
    """A line for each column. `lo` and `hi` are the 95% interval of its median, or of its mean.

    The median's is Woodruff's: the interval of the share of values below it, read back through
    the quantiles. That needs no sorting of each resample.
    """
    known = np.isfinite(values)
    table = pd.DataFrame(np.where(known, values, np.nan), dtype=float)
    found = {"n": table.count(), "mean": table.mean(), "median": table.median()}
    found |= {"q25": table.quantile(0.25), "q75": table.quantile(0.75)}

    terms = table.fillna(0) if middle == "mean" else table <= found["median"]
    sums, counts = (one.astype(float).groupby(cluster).sum() for one in (terms, table.notna()))
    used = weights[:, sums.index].T
    with np.errstate(invalid="ignore"):
        draws = (sums.to_numpy().T @ used) / (counts.to_numpy().T @ used)
    low, high = np.asarray(interval(draws, (counts > 0).sum().to_numpy()))
    if middle == "median":
        shares = np.clip(0.5 + draws[:, 0] - np.array([high, low]), 0, 1)
        low, high = np.transpose(
            [
                table[column].quantile(own) if np.isfinite(own).all() else own
                for column, own in zip(table, shares.T, strict=True)
            ]
        )
    return pd.DataFrame(found | {"lo": low, "hi": high})
