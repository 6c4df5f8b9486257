"""Resampling of whole prompts, as a matrix of weights over per-prompt sums."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

#: Row 0 gives the estimate, and each further row one resample.
Weights = Float[np.ndarray, "draws clusters"]
Draws = Float[np.ndarray, "*figures draws"]
#: One end of each figure's interval.
Bound = Float[np.ndarray, "*figures"] | np.floating

#: With fewer distinct prompts, no interval is sound enough to decide by.
FEWEST_PROMPTS = 30
#: If one prompt in fifty disagrees wildly, so many hold none of them less than 3% of the time.
FEWEST_TO_QUALIFY = 180


def resample(clusters: int, resamples: int, seed: int) -> Weights:
    generator = np.random.default_rng(seed)
    counts = np.ones((1 + resamples, clusters))
    for row in counts[1:]:
        row[:] = np.bincount(generator.integers(clusters, size=clusters), minlength=clusters)
    return counts


class Correction(Enum):
    """What becomes of the upper end of a figure that is made of squares.

    Noise raises such a figure above the truth, and its resamples as much again. So the lower end
    falls by twice the bias that the resamples show, and the upper end by this many times.
    """

    #: The whole interval moves, which makes it cover 95%.
    SHIFTED = 2
    #: A mean over figures that may all be zero. The interval still reaches above the estimate.
    CENTRED = 1
    #: One correlation, which must not fail a candidate on account of the correction.
    WIDENED = 0


def interval(
    draws: Draws,
    prompts: ArrayLike = 2,
    correction: Correction | None = None,
    limits: tuple[float, float] = (-np.inf, np.inf),
) -> tuple[Bound, Bound]:
    """The 95% percentile interval, for figures that rest on so many distinct `prompts`."""
    value, resampled = draws[..., 0], draws[..., 1:]
    low, high = _percentiles(resampled) if resampled.size else (value, value)
    if correction is not None:
        bias = mean_over(np.moveaxis(resampled, -1, 0)) - value
        shift = correction.value * bias
        low = np.minimum(low - shift - (2 - correction.value) * np.maximum(bias, 0), value)
        high = np.maximum(high - shift, value)
    # One prompt resamples only to itself, which would look like certainty.
    low, high = np.where(np.asarray(prompts) > 1, np.clip([low, high], *limits), np.nan)
    return low, high


def _percentiles(resampled: Draws) -> Float[np.ndarray, "2 *figures"]:
    """As `np.nanpercentile`, which takes many times as long."""
    ordered = np.sort(resampled, axis=-1)  # NaN comes last.
    last = np.maximum(np.count_nonzero(~np.isnan(ordered), axis=-1, keepdims=True) - 1, 0)
    places = last * np.array([0.025, 0.975])
    below, above = (
        np.take_along_axis(ordered, rounded(places).astype(int), -1)
        for rounded in (np.floor, np.ceil)
    )
    return np.moveaxis(below + (above - below) * (places % 1), -1, 0)


def fisher(r: Float[np.ndarray, "*shape"] | float) -> Float[np.ndarray, "*shape"] | np.floating:
    """The scale on which a correlation's error is about the same at every size."""
    return np.arctanh(np.clip(r, -1 + 1e-12, 1 - 1e-12))


def widening(prompts: ArrayLike) -> Bound:
    """Small samples miss the rare large disagreements, so their resamples vary too little."""
    return 1 + 1 / np.sqrt(np.maximum(prompts, 1))


def correlation_interval(
    r: Draws, prompts: ArrayLike, correction: Correction | None = Correction.WIDENED
) -> tuple[Bound, Bound]:
    """`interval` on Fisher's scale, widened. Every correlation and fidelity has this one."""
    sign = np.where(r[..., 0] < 0, -1, 1)
    z = fisher(r) * sign[..., None]
    # Two prompts resample in too few ways.
    ends = np.where(np.asarray(prompts) > 2, interval(z, prompts, correction), np.nan)
    ends = np.sort(sign * np.tanh(z[..., 0] + (ends - z[..., 0]) * widening(prompts)), axis=0)
    return np.minimum(ends[0], r[..., 0]), np.maximum(ends[1], r[..., 0])


def squared(low: Bound | float, high: Bound | float) -> tuple[Bound, Bound]:
    """The interval of r², from that of r. It starts at 0 where that of r spans 0."""
    squares = np.square(np.array([low, high]))
    return np.where(low * high < 0, 0, squares.min(0))[()], squares.max(0)


def resampled_sums(
    terms: Iterable[np.ndarray], cluster: Int[np.ndarray, " rows"], weights: Weights
) -> Float[np.ndarray, "terms draws"]:
    return np.array([np.bincount(cluster, term, weights.shape[1]) for term in terms]) @ weights.T


def weighted_mean(
    values: Float[np.ndarray, " rows"], cluster: Int[np.ndarray, " rows"], weights: Weights
) -> Draws:
    """The mean of the values that are present, in each draw."""
    present = np.isfinite(values)
    total, count = resampled_sums([values[present], present[present]], cluster[present], weights)
    return np.divide(total, count, out=np.full_like(total, np.nan), where=count > 0)


def mean_over(draws: Float[np.ndarray, "several *rest"]) -> Float[np.ndarray, "*rest"]:
    """The mean of the first axis's defined figures, draw by draw."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(draws, axis=0) / np.count_nonzero(~np.isnan(draws), axis=0))


@dataclass(frozen=True)
class Agreement:
    """Each statistic's draws for a list of (surrogate, target) pairs. NaN where undefined."""

    n: Int[np.ndarray, " pairs"]
    prompts: Int[np.ndarray, " pairs"]
    draws: dict[str, Draws]
    #: RV without the part that any two models reach on few prompts with many labels.
    rv_unbiased: Draws | None = None

    def straightened(self, r: Any) -> Any:
        """On a scale where its error is about the same at every size."""
        return fisher(r)

    def stretched(self, r: Any, end: Any, by: float) -> Any:
        """An end of the interval of r, so many times as far from it on that scale."""
        return np.tanh(fisher(r) + by * (fisher(end) - fisher(r)))

    @property
    def headline(self) -> str:
        return "rv" if "rv" in self.draws else "r2"

    def value(self, statistic: str) -> Float[np.ndarray, " pairs"]:
        return self.draws[statistic][:, 0]

    def interval(
        self, statistic: str
    ) -> tuple[Float[np.ndarray, " pairs"], Float[np.ndarray, " pairs"]]:
        if statistic == "r2":
            ends = squared(*self.interval("r"))
        elif statistic == "rv":
            ends = self._rv_interval()
        else:
            ends = self._own_interval(statistic)
        return np.asarray(ends[0]), np.asarray(ends[1])

    def _own_interval(self, statistic: str) -> tuple[Bound, Bound]:
        """Most pairs lack most signals, and have no draws to sort."""
        rule, draws = correlation_interval if statistic == "r" else interval, self.draws[statistic]
        drawn, ends = ~np.isnan(draws).all(1), np.full((2, len(draws)), np.nan)
        ends[:, drawn] = rule(draws[drawn], self.prompts[drawn])
        return ends[0], ends[1]

    def _rv_interval(self) -> tuple[Bound, Bound]:
        """Around the unbiased RV, and stretched to hold the plain one."""
        assert self.rv_unbiased is not None
        value, roots = self.value("rv"), np.sqrt(np.maximum(self.rv_unbiased, 0))
        low, high = squared(*correlation_interval(roots, self.prompts, None))
        # So few prompts that resamples often have no figure say nothing of it.
        vague = np.isnan(roots).mean(-1) > 0.025
        low, high = np.where(vague, 0, low), np.where(vague, 1, high)
        value = np.where(self.prompts > 2, value, np.nan)
        return np.minimum(low, value), np.maximum(high, value)

    def mean(self, chosen: Bool[np.ndarray, " pairs"]) -> dict[str, float]:
        """The chosen pairs' mean headline, with its interval. NaN unless each has a figure."""
        draws = self.draws[self.headline][chosen]
        if not len(draws) or np.isnan(draws[:, 0]).any():
            return dict.fromkeys(("value", "lo", "hi"), np.nan)
        value, prompts = draws[:, 0].mean(), self.prompts[chosen].max()
        if len(draws) == 1:
            low, high = (end[chosen].item() for end in self.interval(self.headline))
        elif self.rv_unbiased is None:
            low, high = interval(mean_over(draws), prompts, Correction.SHIFTED, (0, 1))
        else:
            low, high = interval(mean_over(self.rv_unbiased[chosen]), prompts, limits=(0, 1))
        return {"value": value, "lo": np.minimum(low, value), "hi": np.maximum(high, value)}

    def columns(self, statistic: str | None = None) -> dict[str, np.ndarray]:
        """A statistic as the columns of a table; by default, the headline."""
        statistic = statistic or self.headline
        low, high = self.interval(statistic)
        return {"value": self.value(statistic), "lo": low, "hi": high, "n": self.n}
