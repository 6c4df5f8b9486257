"""One figure for several pairs, and the difference of two such figures, with their intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from jaxfid.stats.bootstrap import FEWEST_PROMPTS, Agreement, Bound, Correction, Draws, interval
from jaxfid.stats.sampled import DenoisedAgreement


@dataclass(frozen=True)
class PooledFigure:
    """`draws` come from the study's resamples, so any two figures of a study are paired."""

    value: float
    lo: float
    hi: float
    draws: Draws
    prompts: int

    def columns(self) -> dict[str, float]:
        return {"value": self.value, "lo": self.lo, "hi": self.hi}


def median_of(found: Agreement, chosen: Bool[np.ndarray, " pairs"]) -> PooledFigure:
    """Of pairs that each have a figure."""
    value = float(np.median(found.value(found.headline)[chosen]))
    draws = _medians(_fair_draws(found)[chosen])
    prompts = int(found.prompts[chosen].min())
    if chosen.sum() == 1:
        low, high = (end[chosen].item() for end in found.interval(found.headline))
    elif isinstance(found, DenoisedAgreement):  # Its resamples alone would claim too much.
        low = high = np.nan
    else:
        correction = Correction.SHIFTED if found.rv_unbiased is None else None
        # As for one pair, two prompts resample in too few ways.
        low, high = interval(draws, prompts - 1, correction, (0, 1))
    return _holding(value, low, high, draws, prompts)


def _holding(
    value: float, low: Bound | float, high: Bound | float, draws: Draws, prompts: int
) -> PooledFigure:
    ends = float(np.minimum(low, value)), float(np.maximum(high, value))
    return PooledFigure(value, *ends, draws, prompts)


def _medians(draws: Float[np.ndarray, "pairs draws"]) -> Draws:
    """As `np.nanmedian` over the pairs, which takes many times as long."""
    ordered, count = np.sort(draws, axis=0), np.isfinite(draws).sum(0)  # NaN comes last.
    middle = np.maximum([(count - 1) // 2, count // 2], 0)
    return np.take_along_axis(ordered, middle, axis=0).mean(0)


def ample(
    chosen: Bool[np.ndarray, " pairs"], found: Sequence[Agreement]
) -> Bool[np.ndarray, " pairs"]:
    """Without the pairs that have only a few prompts for some figure, if any others are left."""
    enough = chosen & np.all([one.prompts >= FEWEST_PROMPTS for one in found], axis=0)
    return enough if enough.any() else chosen


def _fair_draws(found: Agreement) -> Draws:
    """r², or RV without the part that chance gives it."""
    return found.draws["r2"] if found.rv_unbiased is None else found.rv_unbiased


def lead_over(first: PooledFigure, second: PooledFigure) -> PooledFigure:
    """Chance raises two medians of r² unequally, so this interval is moved, and not widened."""
    return figure_of(
        first.draws - second.draws, min(first.prompts, second.prompts), first.value - second.value
    )


def figure_of(draws: Draws, prompts: int, value: float | None = None) -> PooledFigure:
    """The interval is moved against the resamples' own bias, and still holds the value."""
    value = float(draws[0] if value is None else value)
    low, high = interval(draws, prompts, Correction.SHIFTED)
    return _holding(value, low, high, draws, prompts)
