"""One statistic for several pairs or rows, with its interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxfid.core import Metric
from jaxfid.stats.bootstrap import (
    FEWEST_PROMPTS,
    Agreement,
    Correction,
    Draws,
    Weights,
    interval,
)
from jaxfid.stats.sampled import DenoisedAgreement
from jaxfid.study.fidelity import Comparison, Pair

#: A choice among the pairs of an `Agreement`.
Pairs = Bool[np.ndarray, " pairs"]


@dataclass(frozen=True)
class Pooled:
    """`draws` come from the study's resamples, so any two statistics of a study are paired."""

    value: float
    lo: float
    hi: float
    draws: Draws
    prompts: int


def among(comparison: Comparison, pairs: Sequence[Pair], metric: Metric) -> Pairs:
    """A mask over `pairs_for(metric)`. If that is symmetric, a pair and its mirror count once."""
    order = list(comparison.study.models).index
    wanted = {pair if metric.cross else tuple(sorted(pair, key=order)) for pair in pairs}
    return np.array([pair in wanted for pair in comparison.pairs_for(metric)], bool)


def pooled_median(agreement: Agreement, chosen: Pairs) -> Pooled:
    """Of pairs that each have a value."""
    value = float(np.median(agreement.value(agreement.headline)[chosen]))
    draws = _medians(fair_draws(agreement)[chosen])
    prompts = int(agreement.prompts[chosen].min())
    if chosen.sum() == 1:
        low, high = (end[chosen].item() for end in agreement.interval(agreement.headline))
    elif isinstance(agreement, DenoisedAgreement):  # Its resamples alone would claim too much.
        low = high = np.nan
    else:
        correction = Correction.SHIFTED if agreement.rv_unbiased is None else None
        # As for one pair, two prompts resample in too few ways.
        low, high = interval(draws, prompts - 1, correction, (0, 1))
    return Pooled(value, np.minimum(low, value), np.maximum(high, value), draws, prompts)


def _medians(draws: Float[np.ndarray, "pairs draws"]) -> Draws:
    """As `np.nanmedian` over the pairs, which takes many times as long."""
    ordered, count = np.sort(draws, axis=0), np.isfinite(draws).sum(0)  # NaN comes last.
    middle = np.maximum([(count - 1) // 2, count // 2], 0)
    return np.take_along_axis(ordered, middle, axis=0).mean(0)


def mean_line(agreement: Agreement, chosen: Pairs) -> dict[str, float]:
    """The mean over pairs, as columns. `n` is that of the pair that has the fewest rows."""
    mean = agreement.mean(chosen)
    pairs = chosen.sum() if np.isfinite(mean["value"]) else 0
    return mean | {"n": min(agreement.n[chosen], default=0), "pairs": pairs}


def defined(agreement: Agreement) -> Pairs:
    return np.isfinite(agreement.value(agreement.headline))


def ample(chosen: Pairs, agreements: Sequence[Agreement]) -> Pairs:
    """Without the pairs that have only a few prompts for some statistic, if any others are left."""
    enough = chosen & np.all([each.prompts >= FEWEST_PROMPTS for each in agreements], axis=0)
    return enough if enough.any() else chosen


def fair_draws(agreement: Agreement) -> Draws:
    """r², or RV without the part that chance gives it."""
    return agreement.draws["r2"] if agreement.rv_unbiased is None else agreement.rv_unbiased


def from_draws(draws: Draws, prompts: int, value: float | None = None) -> Pooled:
    """The interval is moved against the resamples' own bias, and still holds the value."""
    value = float(draws[0] if value is None else value)
    low, high = map(float, interval(draws, prompts, Correction.SHIFTED))
    return Pooled(value, np.minimum(low, value), np.maximum(high, value), draws, prompts)


def summarise(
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
    columns = {"n": table.count(), "mean": table.mean(), "median": table.median()}
    columns |= {"q25": table.quantile(0.25), "q75": table.quantile(0.75)}

    terms = table.fillna(0) if middle == "mean" else table <= columns["median"]
    sums, counts = (x.astype(float).groupby(cluster).sum() for x in (terms, table.notna()))
    used = weights[:, sums.index].T
    with np.errstate(invalid="ignore"):
        draws = (sums.to_numpy().T @ used) / (counts.to_numpy().T @ used)
    low, high = np.asarray(interval(draws, (counts > 0).sum().to_numpy()))
    if middle == "median":
        shares = np.clip(0.5 + draws[:, 0] - np.array([high, low]), 0, 1)
        low, high = np.transpose(
            [
                table[column].quantile(ends) if np.isfinite(ends).all() else ends
                for column, ends in zip(table, shares.T, strict=True)
            ]
        )
    return pd.DataFrame(columns | {"lo": low, "hi": high})
