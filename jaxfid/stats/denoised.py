"""The correlation that two series would have without the known noise in them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfid.stats.bootstrap import Agreement, Draws, Weights, interval

#: A figure that turns on fewer prompts than this could be anything.
_FEWEST_TELLING = 5
#: Where a model is nearly always sure, disagreements are rare and large, and a sample may hold
#: none to resample. The interval allows for this many; simulations then give it 95% coverage.
_UNSEEN_DISAGREEMENTS = 1.5


class Noisy(NamedTuple):
    """Values, NaN where missing, with the variances of their noise summed over the columns.

    `own` noise is a row's alone. `shared` noise is the same draw in all rows of one cluster.
    """

    values: Float[np.ndarray, "rows columns"]
    own: Float[np.ndarray, " rows"]
    shared: Float[np.ndarray, " rows"]

    def at(self, rows: Bool[np.ndarray, " rows"]) -> "Noisy":
        return Noisy(*(part[rows] for part in self))


class Spreads(NamedTuple):
    """Sums of squares about the mean: as seen, and what the noise adds to that."""

    seen: Draws
    noise: Draws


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
    """Of complete rows. It may pass 1 by chance, and is NaN where noise is all that is seen."""
    true = [np.subtract(*spreads(one, cluster, weights)) for one in (x, y)]
    scale = np.sqrt(np.prod(np.where(np.array(true) > 1e-9, true, np.nan), axis=0))
    return _co_spread(x.values, y.values, cluster, weights) / scale


def spreads(series: Noisy, cluster: Int[np.ndarray, " rows"], weights: Weights) -> Spreads:
    sizes = np.bincount(cluster)[cluster]
    terms = [np.ones(len(cluster)), series.own + series.shared, series.own + sizes * series.shared]
    n, noise, in_mean = _sums(np.column_stack(terms), cluster, weights).T
    seen = _co_spread(series.values, series.values, cluster, weights)
    return Spreads(seen, noise - in_mean / np.maximum(n, 1))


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
    terms = np.column_stack([np.ones(len(x)), np.einsum("rc,rc->r", x, y), x, y])
    n, products, *totals = _sums(terms, cluster, weights).T
    of_x, of_y = np.split(np.array(totals), 2)
    return products - (of_x * of_y).sum(0) / np.maximum(n, 1)


def _sums(
    terms: Float[np.ndarray, "rows terms"], cluster: Int[np.ndarray, " rows"], weights: Weights
) -> Float[np.ndarray, "draws terms"]:
    return weights @ np.transpose([np.bincount(cluster, one, weights.shape[1]) for one in terms.T])
