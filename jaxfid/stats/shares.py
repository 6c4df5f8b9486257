"""Shares with their intervals: paired leads, an event's effect, and how often a guess is on top."""

from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike

from jaxfid.stats.bootstrap import Draws, Weights, interval, weighted_mean, widening

_Z = NormalDist().inv_cdf(0.975)
#: Sizes that are closer than this share of a typical one differ by rounding alone.
_ROUNDING = 1e-6
#: A kind dominates if it holds this share of the tops, and this many times its share by chance.
_LEAST_SHARE, _TIMES_CHANCE = 1 / 3, 1.5
#: Many kinds are tried, so the interval that must clear chance is this much wider than at 95%.
_STRETCH = 1.5

#: A variant is looked at when it has these multiples of its first replies.
LOOKS = (1, 2, 4)
_MISS = 0.05
#: No more replies are drawn for an effect that is surely smaller than this,
_SMALL = 1 / 3
#: or for one that would stand out even among so many segments.
_MANY_SEGMENTS = 50

Bounds = tuple[Float[np.ndarray, "*rows"], Float[np.ndarray, "*rows"]]
Key = TypeVar("Key")


class Estimate(NamedTuple):
    """With its 95% interval, and the distinct prompts that it rests on."""

    value: float = np.nan
    lo: float = np.nan
    hi: float = np.nan
    prompts: int = 0

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_lo": self.lo, f"{name}_hi": self.hi}


def wilson_low(count: ArrayLike, n: ArrayLike, z: float) -> Float[np.ndarray, "..."]:
    """The lower end of Wilson's interval for `count` of `n`."""
    count, n = np.asarray(count), np.asarray(n)
    spread = z * np.sqrt(np.maximum(count * (1 - count / n), 0) + z**2 / 4)
    return np.asarray((count + z**2 / 2 - spread) / (n + z**2))


def wilson_share(
    marks: Float[np.ndarray, " rows"], cluster: Int[np.ndarray, " rows"], stretch: float = 1
) -> Estimate:
    """The mean of marks from 0 to 1. The interval is Wilson's, since resampling collapses at a
    share of 1. Rows that repeat a prompt count as one."""
    known = np.isfinite(marks)
    if not known.any():
        return Estimate()
    sizes, z = np.bincount(cluster[known]), _Z * stretch
    n, share = sizes.sum() ** 2 / np.square(sizes).sum(), float(marks[known].mean())
    low = np.clip(wilson_low(share * n, n, z), 0, share)
    high = np.clip(1 - wilson_low((1 - share) * n, n, z), share, 1)
    return Estimate(share, float(low), float(high), int(np.count_nonzero(sizes)))


def paired_gain(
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
    lead = paired_difference(weighted_mean(gains, cluster, weights), prompts)
    # One prompt more each way, or a lead of four prompts to none would pass for sure.
    low, high = np.clip([lead.lo - 1 / prompts, lead.hi + 1 / prompts], -1, 1).tolist()
    return lead._replace(lo=low, hi=high)


def paired_difference(draws: Draws, prompts: int) -> Estimate:
    """From the draws of a paired difference. It is widened, as every fidelity's interval is."""
    value = float(draws[0])
    low, high = (value + (end - value) * widening(prompts) for end in interval(draws, prompts))
    return Estimate(value, float(np.minimum(low, value)), float(np.maximum(high, value)), prompts)


# An event's effect. Counts have three columns: the replies that do it, those that do not, and
# those that were cut short before they showed which.


def effect_interval(with_it: ArrayLike, without_it: ArrayLike, comparisons: int = 1) -> Bounds:
    """For the event's probability with a segment, minus that without it.

    It holds 95% of the time, at whichever look the draws stopped. Of so many `comparisons` with
    no effect, all hold 0 that often. A reply that was cut short may count either way.
    """
    miss = _MISS / len(LOOKS) / max(comparisons, 1)
    # Without the correction, it holds only 92% of the time for chances near 0 and 1.
    return _difference(with_it, without_it, miss, continuity=0.5)


def is_decided(with_it: ArrayLike, without_it: ArrayLike) -> bool:
    """Whether an effect is plainly there, or plainly small. More replies would be cut short as
    often, so those are left aside."""
    shown = np.array([with_it, without_it]) * [1, 1, 0]
    if not shown.any(1).all():
        return True
    low, high = effect_interval(shown[0], shown[1], _MANY_SEGMENTS)
    least, most = _difference(shown[0], shown[1], _MISS, continuity=0)
    return bool(low > 0 or high < 0 or max(-least, most) < _SMALL)


def _difference(first: ArrayLike, second: ArrayLike, miss: float, continuity: float) -> Bounds:
    """Newcombe's interval, which joins Wilson's for the two shares."""
    z = NormalDist().inv_cdf(1 - miss / 2)

    def share(counts: np.ndarray, column: int) -> tuple[ArrayLike, ArrayLike]:
        """The share, and how far below it Wilson's interval reaches."""
        replies = np.maximum(counts.sum(-1), 1)
        count = np.maximum(counts[..., column] - continuity, 0)
        seen = counts[..., column] / replies
        return seen, seen - wilson_low(count, replies, z)

    def lowest(minuend: ArrayLike, subtrahend: ArrayLike) -> np.ndarray:
        does, below = share(np.asarray(minuend, float), 0)
        does_not, above = share(np.asarray(subtrahend, float), 1)
        return np.asarray(np.add(does, does_not) - 1 - np.hypot(below, above))

    return lowest(first, second), np.asarray(-lowest(second, first))


# The top segment.


class Choices:
    """Each prompt's segments, of which those of the largest size are the target's top.

    Where several tie for the top, any of them is right. A prompt offers no choice if a size is
    missing or if all tie, as a lone segment does.
    """

    def __init__(
        self, owner: Int[np.ndarray, " segments"], sizes: Float[np.ndarray, " segments"], count: int
    ) -> None:
        self.owner, self.count = owner, count
        self.segments = np.bincount(owner, minlength=count)
        self.is_top = sizes >= self._largest(sizes)[owner] - _tolerance(sizes)
        self.tops = self.total(self.is_top)
        self.offered = self._complete(sizes) & (self.tops < self.segments)

    def total(self, values: Shaped[np.ndarray, " segments"]) -> Float[np.ndarray, " prompts"]:
        return np.bincount(self.owner, values, self.count).astype(float)

    def hits(
        self, guesses: Float[np.ndarray, " segments"], k: int = 1
    ) -> Float[np.ndarray, " prompts"]:
        """The chance that the `k` largest guesses hold a top segment, if their ties are broken
        at random. NaN with no choice, a missing guess, or `k` segments or fewer."""
        usable = self.offered & self._complete(guesses) & (self.segments > k)
        best = self._largest(np.where(self.is_top, guesses, -np.inf))[self.owner]
        tolerance = _tolerance(guesses)
        above = guesses > best + tolerance
        level = (guesses >= best - tolerance) & ~above
        # The places that the larger guesses leave are drawn from those that tie with the best top.
        places = k - self.total(above)
        tied, right = self.total(level), self.total(level & self.is_top)
        missed = np.ones(self.count)
        for draw in range(k):
            wrong = (tied - right - draw).clip(0) / (tied - draw).clip(1)
            missed *= np.where(draw < places, wrong, 1)
        return np.where(usable, 1 - missed, np.nan)

    def chance(self, k: int = 1) -> Float[np.ndarray, " prompts"]:
        return self.hits(np.zeros(len(self.owner)), k)

    def held_by(self, chosen: Bool[np.ndarray, " segments"]) -> Float[np.ndarray, " prompts"]:
        """The share of each prompt's top segments that are among the chosen."""
        return np.where(self.offered, self.total(chosen & self.is_top) / self.tops.clip(1), np.nan)

    def first_top(self) -> Bool[np.ndarray, " segments"]:
        """One segment of each prompt: its top, or the first of those that tie for it."""
        tops, first = np.flatnonzero(self.is_top), np.zeros(len(self.owner), bool)
        first[tops[np.unique(self.owner[tops], return_index=True)[1]]] = True
        return first

    def dominant(
        self, kinds: Mapping[Key, Bool[np.ndarray, " segments"]], cluster: Int[np.ndarray, " rows"]
    ) -> Key | None:
        """The kind of segment that is on top most often beyond chance, such as a question after
        its passage. `cluster` is each prompt's unit of resampling."""
        dominant, widest = None, 0.0
        for kind, members in kinds.items() if self.offered.any() else ():
            held = wilson_share(self.held_by(members), cluster, _STRETCH)
            chance = (self.total(members) / self.segments.clip(1))[self.offered].mean()
            often = held.value >= max(_LEAST_SHARE, _TIMES_CHANCE * chance)
            # Of two names for nearly the same segments, the earlier kind says more.
            if often and held.lo > chance and held.value - chance > widest + 0.01:
                dominant, widest = kind, held.value - chance
        return dominant

    def _largest(self, values: Float[np.ndarray, " segments"]) -> Float[np.ndarray, " prompts"]:
        largest = np.full(self.count, -np.inf)
        np.fmax.at(largest, self.owner, values)
        return largest

    def _complete(self, values: Float[np.ndarray, " segments"]) -> Bool[np.ndarray, " prompts"]:
        return self.total(~np.isfinite(values)) == 0


def _tolerance(values: Float[np.ndarray, " segments"]) -> float:
    known = values[np.isfinite(values)]
    return _ROUNDING * float(np.abs(known).mean()) if len(known) else 0.0
