"""Agreement between two models of which one, or both, gave only counts of replies.

Counts are put on a smoothed log-odds scale. A model with log-probabilities is fitted to the counts,
and given the values that it would be expected to show on that scale. The correlation of the two is
then freed of the noise of counting. Arrays hold the prompts first, and then the edited variants.

Smoothed log-odds depend on the number of replies, so all of a model's are taken at one number, the
`depth`. A variant that has more replies gives the mean over every way to choose that many of them.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfid.stats.agreement import FEWEST_ROWS
from jaxfid.stats.bootstrap import Agreement, Draws, Weights, interval, resampled_sums

#: With fewer, nothing shows how much the replies vary.
FEWEST_REPLIES = 2
_LOGITS = np.linspace(-16, 16, 1281)
#: How much the estimate of the noise minds its own variance, against its squared bias.
_STEADINESS = 1e-3
#: Of a `Rescaling`: the scale, and then the shifts.
Parameters = Float[np.ndarray, " parameters"]

#: Keeps the fit finite where the log-odds foretell every reply, or a label is never given.
_RIDGE = 1e-3
_MOST_STEPS, _SETTLED = 100, 1e-9
#: A figure that turns on fewer prompts than this could be anything.
_FEWEST_TELLING = 5
#: Where a model is nearly always sure, disagreements are rare and large, and a sample may hold
#: none to resample. The interval allows for this many; simulations then give it 95% coverage.
_UNSEEN_DISAGREEMENTS = 1.5
Counts = Int[np.ndarray, "variants labels"]
#: The step by which r's slope in each parameter of a fit is measured.
_NUDGE = 1e-3


def usual_depth(replies: Int[np.ndarray, " variants"]) -> int:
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


@dataclass(frozen=True)
class Rescaling:
    """One scale, and a shift for each label, from a model's log-odds to another's counts, by
    maximum likelihood. A variant with NaN for a label that it `offered` is left out."""

    log_probs: Float[np.ndarray, "variants labels"]
    counts: Int[np.ndarray, "variants labels"]
    offered: Bool[np.ndarray, "variants labels"]

    @cached_property
    def fitted(self) -> Parameters:
        """By Newton's method, with each step halved until it gains."""
        now = np.zeros(1 + self.counts.shape[1])
        for _ in range(_MOST_STEPS):
            gradient = self._gradients(now).sum(0) - _RIDGE * now
            step, loss = np.linalg.solve(self._curvature(now), gradient), self._loss(now)
            while gradient @ step > _SETTLED and self._loss(now + step) > loss:
                step /= 2
            now = now + step
            if gradient @ step <= _SETTLED:
                break
        return now

    def shares(self, parameters: Parameters) -> Float[np.ndarray, "variants labels"]:
        return np.where(self._known[:, None], np.exp(self._log_shares(parameters)), np.nan)

    def moves(
        self, cluster: Int[np.ndarray, " variants"], weights: Weights
    ) -> Float[np.ndarray, "draws parameters"]:
        """How far each resample would move the fit, to first order."""
        pulls = resampled_sums(self._gradients(self.fitted).T, cluster, weights)
        return np.linalg.solve(self._curvature(self.fitted), pulls - pulls[:, :1]).T

    @cached_property
    def _known(self) -> Bool[np.ndarray, " variants"]:
        return (np.isfinite(self.log_probs) | ~self.offered).all(1)

    @cached_property
    def _leanings(self) -> Float[np.ndarray, "variants labels"]:
        """Centred and of unit size, so that the ridge means the same for every model."""
        used = self.offered & self._known[:, None]
        values = np.where(used, self.log_probs, 0)
        centred = np.where(used, values - values.mean(1, keepdims=True, where=self.offered), 0)
        return np.asfortranarray(centred / (np.sqrt(np.square(centred).mean()) or 1))

    @cached_property
    def _barred(self) -> Float[np.ndarray, "variants labels"]:
        """Like the others, it is kept by column: NumPy is slow at reducing a short last axis."""
        return np.asfortranarray(np.where(self.offered, 0, -np.inf))

    @cached_property
    def _seen(self) -> Int[np.ndarray, "variants labels"]:
        return np.asfortranarray(np.where(self._known[:, None], self.counts, 0))

    def _log_shares(self, parameters: Parameters) -> Float[np.ndarray, "variants labels"]:
        logits = parameters[0] * self._leanings + parameters[1:] + self._barred
        logits -= logits.max(1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))

    def _loss(self, parameters: Parameters) -> float:
        likelihood = np.sum(self._seen * np.where(self.offered, self._log_shares(parameters), 0))
        return float(_RIDGE / 2 * parameters @ parameters - likelihood)

    def _gradients(self, parameters: Parameters) -> Float[np.ndarray, "variants parameters"]:
        """Of each variant's log-likelihood."""
        surplus = self._seen - self._seen.sum(1)[:, None] * np.exp(self._log_shares(parameters))
        return np.column_stack([(surplus * self._leanings).sum(1), surplus])

    def _curvature(self, parameters: Parameters) -> Float[np.ndarray, "parameters parameters"]:
        shares = np.exp(self._log_shares(parameters))
        foretold = self._seen.sum(1)[:, None] * shares
        apart = self._leanings - (shares * self._leanings).sum(1, keepdims=True)
        mixed = (foretold * apart).sum(0, keepdims=True)
        shifts = np.diag(foretold.sum(0)) - foretold.T @ shares
        whole = np.block([[(foretold * apart**2).sum(), mixed], [mixed.T, shifts]])
        return whole + _RIDGE * np.eye(len(whole))


class Noisy(NamedTuple):
    """Values, NaN where missing, with the variances of their noise summed over the columns.

    `own` noise is a row's alone. `shared` noise is the same in all rows of one `draw`.
    """

    values: Float[np.ndarray, "rows columns"]
    own: Float[np.ndarray, " rows"]
    shared: Float[np.ndarray, " rows"]
    draw: Int[np.ndarray, " rows"]

    def at(self, rows: Bool[np.ndarray, " rows"]) -> "Noisy":
        return Noisy(*(part[rows] for part in self))


@dataclass(frozen=True, kw_only=True)
class DenoisedAgreement(Agreement):
    """Its draws can reach 1, where Fisher's scale ends. So its interval is on that of r itself."""

    #: The draws of r before they were held within -1 and 1.
    unbounded: Draws
    telling: Float[np.ndarray, " pairs"]

    @classmethod
    def of(
        cls,
        r: Draws,
        n: Int[np.ndarray, " pairs"],
        prompts: Int[np.ndarray, " pairs"],
        telling: Float[np.ndarray, " pairs"],
    ) -> "DenoisedAgreement":
        held = np.clip(r, -1, 1)
        return cls(n, prompts, {"r2": held**2, "r": held}, unbounded=r, telling=telling)

    def straightened(self, r: Any) -> Any:
        return r

    def stretched(self, r: Any, end: Any, by: float) -> Any:
        return r + by * (end - r)

    def interval(
        self, statistic: str
    ) -> tuple[Float[np.ndarray, " pairs"], Float[np.ndarray, " pairs"]]:
        if statistic != "r":
            return super().interval(statistic)
        value, (low, high) = self.value("r"), interval(self.unbounded, self.prompts)
        allowance = _UNSEEN_DISAGREEMENTS * value / np.maximum(self.telling, 1)
        low = np.clip(np.minimum(low, value) - np.maximum(allowance, 0), -1, 1)
        high = np.clip(np.maximum(high, value) - np.minimum(allowance, 0), -1, 1)
        # Resamples have no figure where the noise may be all there is.
        vague = (np.isnan(self.unbounded).mean(-1) > 0.025) | (self.telling < _FEWEST_TELLING)
        vague &= np.isfinite(value)
        return np.where(vague, -1, low), np.where(vague, 1, high)


def denoised_r(x: Noisy, y: Noisy, cluster: Int[np.ndarray, " rows"], weights: Weights) -> Draws:
    """The correlation that complete rows would have without their known noise. It may pass 1 by
    chance, and is NaN where noise is all that is seen."""
    true = [np.subtract(*spreads(side, cluster, weights)) for side in (x, y)]
    scale = np.sqrt(np.prod(np.where(np.array(true) > 1e-9, true, np.nan), axis=0))
    return _co_spread(x.values, y.values, cluster, weights) / scale


def spreads(
    series: Noisy, cluster: Int[np.ndarray, " rows"], weights: Weights
) -> tuple[Draws, Draws]:
    """Sums of squares about the mean: as seen, and what the noise adds to that."""
    sizes = np.bincount(series.draw)[series.draw]
    terms = [np.ones(len(cluster)), series.own + series.shared, series.own + sizes * series.shared]
    n, noise, in_mean = resampled_sums(terms, cluster, weights)
    seen = _co_spread(series.values, series.values, cluster, weights)
    return seen, noise - in_mean / np.maximum(n, 1)


def telling_prompts(series: Noisy, cluster: Int[np.ndarray, " rows"]) -> float:
    """Kish's effective number of clusters. It is small where a few hold all of the variation."""
    shares = np.bincount(cluster, np.square(series.values - series.values.mean(0)).sum(1))
    return float(shares.sum() ** 2 / (shares @ shares)) if shares.any() else 0.0


def _co_spread(
    x: Float[np.ndarray, "rows columns"],
    y: Float[np.ndarray, "rows columns"],
    cluster: Int[np.ndarray, " rows"],
    weights: Weights,
) -> Draws:
    x, y = x - x[0], y - y[0]  # So that a constant gives exactly zero.
    terms = [np.ones(len(x)), np.einsum("rc,rc->r", x, y), *x.T, *y.T]
    n, products, *totals = resampled_sums(terms, cluster, weights)
    x_sums, y_sums = np.split(np.array(totals), 2)
    return products - (x_sums * y_sums).sum(0) / np.maximum(n, 1)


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
            values, noise = smoothed(counts, self.depth)
            return Scaled(values, noise.sum(1))
        replies = np.where(counts.sum(1) >= self.depth, counts.sum(1), np.nan)
        mean = (counts @ self.worth / replies)[:, None]
        squares = (counts * np.square(self.worth - mean)).sum(1)
        return Scaled(mean, squares / (replies - 1) / replies)

    def of_shares(self, shares: Float[np.ndarray, "variants labels"]) -> Scaled:
        if self.worth is None:
            return Scaled(expected(shares, self.depth), np.zeros(len(shares)))
        return Scaled((shares @ self.worth)[:, None], np.zeros(len(shares)))


@dataclass(frozen=True)
class Layout:
    """`owner` gives each edit's prompt, and `cluster` each prompt's unit of resampling."""

    owner: Int[np.ndarray, " edits"]
    cluster: Int[np.ndarray, " prompts"]
    #: How many options each prompt has, where that varies.
    options: Int[np.ndarray, " prompts"] | None = None
    #: Numbers the prompts that were asked once, where near-copies make clusters of several.
    draw: Int[np.ndarray, " prompts"] | None = None

    @cached_property
    def prompt_of(self) -> Int[np.ndarray, " variants"]:
        return np.r_[np.arange(len(self.cluster)), self.owner]

    def series(self, scaled: Scaled, per_prompt: bool) -> Noisy:
        """The prompts' own values, or how much of them each edit takes away."""
        (values, noise), prompts = scaled, len(self.cluster)
        draw, owner = self.cluster if self.draw is None else self.draw, self.owner
        if per_prompt:
            return Noisy(values[:prompts], np.zeros(prompts), noise[:prompts], draw)
        return Noisy(values[owner] - values[prompts:], noise[prompts:], noise[owner], draw[owner])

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
        return series._replace(values=values, shared=series.shared * (1 - 1 / sizes))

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
        other, counted = (self.layout.series(side, per_prompt) for side in self.scaled)
        return other, counted

    def figure(
        self, per_prompt: bool, weights: Weights, rows: Bool[np.ndarray, " rows"] | None = None
    ) -> SampledFigure:
        x, y = self.sides(per_prompt)
        used = np.isfinite(x.values + y.values).all(1)
        if rows is not None:
            used &= rows
        x, y = (self.layout.compared(side, per_prompt, used) for side in self.scaled)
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
                slopes = (np.array([r_at(parameters) for parameters in nudged]) - r[0]) / _NUDGE
                r = r + fit.moves(self.layout.cluster[self.layout.prompt_of], weights) @ slopes
        return SampledFigure(r, n, prompts, telling_prompts(y, cluster))

    @cached_property
    def scaled(self) -> tuple[Scaled, Scaled]:
        """The other model's values, and those of the counts."""
        counted, other = self.scale.of_counts(self.counts), self.other
        if isinstance(other, Rescaling):
            return self.scale.of_shares(other.shares(other.fitted)), counted
        return self.scale.of_counts(other), counted
