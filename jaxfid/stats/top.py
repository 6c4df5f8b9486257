"""Whether a guess finds the segment that matters most to the target."""

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

#: Sizes that are closer than this share of a typical one differ by rounding alone.
_ROUNDING = 1e-6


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

    def _largest(self, values: Float[np.ndarray, " segments"]) -> Float[np.ndarray, " prompts"]:
        largest = np.full(self.count, -np.inf)
        np.fmax.at(largest, self.owner, values)
        return largest

    def _complete(self, values: Float[np.ndarray, " segments"]) -> Bool[np.ndarray, " prompts"]:
        return self.total(~np.isfinite(values)) == 0


def _tolerance(values: Float[np.ndarray, " segments"]) -> float:
    known = values[np.isfinite(values)]
    return _ROUNDING * float(np.abs(known).mean()) if len(known) else 0.0
