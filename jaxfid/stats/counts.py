"""Smoothed log-odds of counted replies: their value, their noise, and what a probability leads to.

They depend on the number of replies, so all of a model's are taken at one number, the `depth`. A
variant that has more replies gives the mean over every way to choose that many of them.
"""

from functools import lru_cache

import numpy as np
from jaxtyping import Float, Int

#: With fewer, nothing shows how much the replies vary.
FEWEST_REPLIES = 2
_LOGITS = np.linspace(-16, 16, 1281)
#: How much the estimate of the noise minds its own variance, against its squared bias.
_STEADINESS = 1e-3


def depth_of(replies: Int[np.ndarray, " variants"]) -> int:
    """What nineteen in twenty reach, of the variants that have at least half as many as any."""
    usual = replies[2 * replies >= replies.max()]
    depth = int(np.quantile(usual, 0.05, method="lower"))
    # Three replies cannot tell the noise of their own log-odds to within a fifth.
    return depth if depth > 3 else FEWEST_REPLIES


def smoothed(
    counts: Int[np.ndarray, "variants labels"], depth: int
) -> tuple[Float[np.ndarray, "variants labels"], Float[np.ndarray, "variants labels"]]:
    """Each label against the rest, and the variance of that. NaN with too few replies."""
    replies = counts.sum(1)
    values, noise = np.full((2, *counts.shape), np.nan)
    for number in np.unique(replies[replies >= depth]).tolist():
        rows = replies == number
        values[rows], noise[rows] = (table[counts[rows]] for table in _tables(number, depth))
    return values, noise


def expected(shares: Float[np.ndarray, "*shape"], depth: int) -> Float[np.ndarray, "*shape"]:
    """The mean of `smoothed` for a label of this probability."""
    with np.errstate(divide="ignore"):
        return np.interp(np.log(shares) - np.log1p(-shares), _LOGITS, _means(depth))


def saturated_at(counts: Int[np.ndarray, "variants labels"], fewer: int) -> float:
    """How many variants would be expected to give one label throughout, with so few replies."""
    drawn = np.arange(fewer)[:, None, None]
    chances = np.maximum(counts - drawn, 0) / (counts.sum(1, keepdims=True) - drawn)
    return float(chances.prod(0).sum())


def _log_odds(depth: int) -> Float[np.ndarray, " counts"]:
    counts = np.arange(depth + 1)
    return np.log((counts + 0.5) / (depth - counts + 0.5))


@lru_cache
def _means(depth: int) -> Float[np.ndarray, " logits"]:
    return _binomial(depth) @ _log_odds(depth)


@lru_cache(1024)
def _tables(
    replies: int, depth: int
) -> tuple[Float[np.ndarray, " counts"], Float[np.ndarray, " counts"]]:
    """By a label's count: the value, and an estimate of its variance."""
    values = _log_odds(depth)
    for number in range(depth + 1, replies + 1):  # The mean over the reply that is left out.
        share = np.arange(number + 1) / number
        values = share * np.r_[0, values] + (1 - share) * np.r_[values, 0]
    # The variance at the observed share is too low by up to half. So solve for the
    # table whose mean is the true variance at every probability. Replies that all agree get 0.
    chances = _binomial(replies)
    variance = (chances * np.square(values - (chances @ values)[:, None])).sum(1)
    mixed = chances[:, 1:-1]
    weighted = mixed.T / variance
    normal = weighted @ mixed + _STEADINESS * np.diag(weighted.sum(1))
    noise = np.linalg.solve(normal, (1 + _STEADINESS) * weighted @ variance)
    return values, np.r_[0, noise, 0]


def _binomial(replies: int) -> Float[np.ndarray, "logits counts"]:
    counts = np.arange(replies + 1)
    ways = np.r_[0, np.log(counts[:0:-1] / counts[1:]).cumsum()]
    return np.exp(ways + np.outer(_LOGITS, counts) - replies * np.logaddexp(0, _LOGITS)[:, None])
