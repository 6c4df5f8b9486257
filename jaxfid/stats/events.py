"""How many replies an event's effect needs, and its interval.

Counts have three columns: the replies that do it, those that do not, and those that were cut short
before they showed which.
"""

from statistics import NormalDist

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxfid.stats.shares import wilson_low

#: A variant is looked at when it has these multiples of its first replies.
LOOKS = (1, 2, 4)

_MISS = 0.05
#: No more replies are drawn for an effect that is surely smaller than this,
_SMALL = 1 / 3
#: or for one that would stand out even among so many segments.
_MANY_SEGMENTS = 50

Bounds = tuple[Float[np.ndarray, "*rows"], Float[np.ndarray, "*rows"]]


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
