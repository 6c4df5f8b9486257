"""Agreement between two models of which one, or both, gave only counts of replies.

Counts are put on a smoothed log-odds scale. A model with log-probabilities is fitted to the counts,
and given the values that it would be expected to show on that scale. The correlation of the two is
then freed of the noise of counting. Arrays hold the prompts first, and then the edited variants.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfid.stats import counts as counting
from jaxfid.stats.bootstrap import Draws, Weights
from jaxfid.stats.denoised import Noisy, denoised_r, telling_prompts
from jaxfid.stats.moments import FEWEST_ROWS
from jaxfid.stats.rescaling import Parameters, Rescaling

Counts = Int[np.ndarray, "variants labels"]
#: The step by which r's slope in each parameter of a fit is measured.
_NUDGE = 1e-3


class Scaled(NamedTuple):
    """`noise` is the variance of a row's values, summed."""

    values: Float[np.ndarray, "variants columns"]
    noise: Float[np.ndarray, " variants"]


@dataclass(frozen=True)
class Scale:
    """Each label's smoothed log-odds against the rest or, with `worth`, the mean score."""

    depth: int
    worth: Float[np.ndarray, " labels"] | None = None

    def of_counts(self, counts: Counts) -> Scaled:
        if self.worth is None:
            values, noise = counting.smoothed(counts, self.depth)
            return Scaled(values, noise.sum(1))
        replies = np.where(counts.sum(1) >= self.depth, counts.sum(1), np.nan)
        mean = (counts @ self.worth / replies)[:, None]
        squares = (counts * np.square(self.worth - mean)).sum(1)
        return Scaled(mean, squares / (replies - 1) / replies)

    def of_shares(self, shares: Float[np.ndarray, "variants labels"]) -> Scaled:
        if self.worth is None:
            return Scaled(counting.expected(shares, self.depth), np.zeros(len(shares)))
        return Scaled((shares @ self.worth)[:, None], np.zeros(len(shares)))


@dataclass(frozen=True)
class Layout:
    """`owner` gives each edit's prompt, and `cluster` each prompt's unit of resampling."""

    owner: Int[np.ndarray, " edits"]
    cluster: Int[np.ndarray, " prompts"]
    #: How many options each prompt has, where that varies.
    options: Int[np.ndarray, " prompts"] | None = None

    @cached_property
    def prompt_of(self) -> Int[np.ndarray, " variants"]:
        return np.r_[np.arange(len(self.cluster)), self.owner]

    def series(self, scaled: Scaled, per_prompt: bool) -> Noisy:
        """The prompts' own values, or how much of them each edit takes away."""
        (values, noise), prompts = scaled, len(self.cluster)
        if per_prompt:
            return Noisy(values[:prompts], np.zeros(prompts), noise[:prompts])
        return Noisy(values[self.owner] - values[prompts:], noise[prompts:], noise[self.owner])

    def compared(self, scaled: Scaled, per_prompt: bool, used: Bool[np.ndarray, " rows"]) -> Noisy:
        """The `used` rows of the series. All models give less to each of more options, and
        nothing to a place that is not filled, so what their number explains is taken out."""
        series = self.series(scaled, per_prompt).at(used)
        if not per_prompt or self.options is None:
            return series
        values, options = series.values.copy(), self.options[used]
        for number in np.unique(options):
            values[options == number] -= values[options == number].mean(0)
        sizes = np.bincount(options)[options]
        return Noisy(values, series.own, series.shared * (1 - 1 / sizes))

    def cluster_of(self, per_prompt: bool) -> Int[np.ndarray, " rows"]:
        return self.cluster if per_prompt else self.cluster[self.owner]


class SampledFigure(NamedTuple):
    """`telling` is as `telling_prompts` gives it."""

    r: Draws
    n: int
    prompts: int
    telling: float


@dataclass(frozen=True)
class Pairing:
    """A model's counts beside another's counts, or beside a fit to them."""

    layout: Layout
    scale: Scale
    counts: Counts
    other: Counts | Rescaling

    def sides(self, per_prompt: bool) -> tuple[Noisy, Noisy]:
        """The other model's series, and that of the counts."""
        other, own = (self.layout.series(one, per_prompt) for one in self.scaled)
        return other, own

    def figure(
        self, per_prompt: bool, weights: Weights, rows: Bool[np.ndarray, " rows"] | None = None
    ) -> SampledFigure:
        x, y = self.sides(per_prompt)
        used = np.isfinite(x.values + y.values).all(1)
        if rows is not None:
            used &= rows
        x, y = (self.layout.compared(one, per_prompt, used) for one in self.scaled)
        cluster = self.layout.cluster_of(per_prompt)[used]
        n, prompts = len(cluster), len(np.unique(cluster))
        if n < FEWEST_ROWS:
            return SampledFigure(np.full(len(weights), np.nan), n, prompts, 0.0)
        r = denoised_r(x, y, cluster, weights)
        if isinstance(fit := self.other, Rescaling):

            def r_at(parameters: Parameters) -> float:
                scaled = self.scale.of_shares(fit.shares(parameters))
                moved = self.layout.compared(scaled, per_prompt, used)
                return np.sign(parameters[0]) * denoised_r(moved, y, cluster, weights[:1])[0]

            # A model that leans the wrong way is fitted with a negative scale.
            r = np.sign(fit.fitted[0]) * r
            if len(weights) > 1:
                nudged = fit.fitted + _NUDGE * np.eye(len(fit.fitted))
                slopes = (np.array([r_at(one) for one in nudged]) - r[0]) / _NUDGE
                r = r + fit.moves(self.layout.cluster[self.layout.prompt_of], weights) @ slopes
        return SampledFigure(r, n, prompts, telling_prompts(y, cluster))

    @cached_property
    def scaled(self) -> tuple[Scaled, Scaled]:
        """The other model's values, and those of the counts."""
        own, other = self.scale.of_counts(self.counts), self.other
        if isinstance(other, Rescaling):
            return self.scale.of_shares(other.shares(other.fitted)), own
        return self.scale.of_counts(other), own
