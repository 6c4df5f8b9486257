"""Shares of prompts, and the difference between two that were counted on the same prompts."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfid.stats.bootstrap import Draws, Weights, interval, weighted_mean, widening

_Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    """With its 95% interval, and the distinct prompts that it rests on."""

    value: float = np.nan
    lo: float = np.nan
    hi: float = np.nan
    prompts: int = 0

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_lo": self.lo, f"{name}_hi": self.hi}


def share_of(
    marks: Float[np.ndarray, " rows"], cluster: Int[np.ndarray, " rows"], stretch: float = 1
) -> Estimate:
    """The mean of marks from 0 to 1. The interval is Wilson's, since resampling collapses at a
    share of 1. Rows that repeat a prompt count as one."""
    known = np.isfinite(marks)
    if not known.any():
        return Estimate()
    sizes, z = np.bincount(cluster[known]), _Z * stretch
    n, share = sizes.sum() ** 2 / np.square(sizes).sum(), float(marks[known].mean())
    centre = (share + z**2 / (2 * n)) / (1 + z**2 / n)
    reach = z * np.sqrt(max(share * (1 - share), 0) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    low, high = np.clip(centre - reach, 0, share), np.clip(centre + reach, share, 1)
    return Estimate(share, float(low), float(high), int(np.count_nonzero(sizes)))


def gain_of(
    marks: Float[np.ndarray, " rows"],
    others: Float[np.ndarray, " rows"],
    cluster: Int[np.ndarray, " rows"],
    weights: Weights,
) -> Estimate:
    """How far the mean of `marks` is above that of `others`, on the rows that both have."""
    gains = marks - others
    prompts = len(np.unique(cluster[np.isfinite(gains)]))
    if not prompts:
        return Estimate()
    found = paired_difference(weighted_mean(gains, cluster, weights), prompts)
    # One prompt more each way, or a lead of four prompts to none would pass for sure.
    low, high = np.clip([found.lo - 1 / prompts, found.hi + 1 / prompts], -1, 1).tolist()
    return found._replace(lo=low, hi=high)


def paired_difference(draws: Draws, prompts: int) -> Estimate:
    """From the draws of a paired difference. It is widened, as every fidelity's interval is."""
    value = float(draws[0])
    low, high = (value + (end - value) * widening(prompts) for end in interval(draws, prompts))
    return Estimate(value, float(np.minimum(low, value)), float(np.maximum(high, value)), prompts)
