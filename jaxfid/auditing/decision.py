"""The decision rules, on bootstrap draws alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxfid.stats.bootstrap import FEWEST_PROMPTS, Agreement, Draws, fisher, widening
from jaxfid.stats.sampled import DenoisedAgreement

Outcome = Literal["qualifies", "fails", "undecided", "not measured"]
#: What can overrule a fidelity whose interval is clear of the bar.
Obstacle = Literal["sign", "early look", "same label"]

#: A need for more than this many times the prompts in hand means an estimate on the bar.
HOPELESS = 100
_Z_LEVEL, _Z_POWER = NormalDist().inv_cdf(0.975), NormalDist().inv_cdf(0.9)


@dataclass(frozen=True)
class Decision:
    """`lo` and `hi` bound the fidelity itself."""

    outcome: Outcome
    lo: float = math.nan
    hi: float = math.nan
    more_prompts: int | None = None
    inverted: bool = False
    held_back: Obstacle | None = None


class CorrelationScale(NamedTuple):
    """One on which the error of r is about the same at every size, and the way back from it."""

    of: Callable[[Any], Any]
    back: Callable[[Any], Any]

    def stretched(
        self, centre: Float[np.ndarray, " pairs"], end: Float[np.ndarray, " pairs"], by: float
    ) -> Float[np.ndarray, " pairs"]:
        return self.back(self.of(centre) + by * (self.of(end) - self.of(centre)))


FISHER = CorrelationScale(fisher, np.tanh)
#: For sampled fidelity, which reaches 1, where Fisher's scale ends.
LINEAR = CorrelationScale(np.asarray, np.asarray)


def signed_root(found: Agreement, swapped: Bool[np.ndarray, " pairs"] | bool = False) -> Draws:
    """r, or the like for RV: its square is the fidelity. `swapped` labels count as inverted."""
    if found.headline == "r2":
        return found.draws["r"]
    sign = np.where(np.reshape(swapped, (-1, 1)), -1, found.draws["r"])
    return np.copysign(np.sqrt(found.draws["rv"]), sign)


def decide(
    found: Agreement,
    bar: float,
    swapped: Bool[np.ndarray, " pairs"] | bool = False,
    offered: int | None = None,
    stretch: float = 1,
) -> list[Decision]:
    """Each pair's, by the figure's own interval, or by one that is `stretch` times as wide.

    `offered` prompts were tried, which tells how many new ones would give a value.
    """
    value, (lo, hi) = found.value(found.headline), found.interval(found.headline)
    scale = LINEAR if isinstance(found, DenoisedAgreement) else FISHER
    r_low, r_high = (scale.stretched(found.value("r"), end, stretch) for end in found.interval("r"))
    # RV's interval is built around its unbiased estimate.
    centre = np.sqrt(value if found.rv_unbiased is None else found.rv_unbiased[:, 0].clip(0))
    wide_lo, wide_hi = (scale.stretched(centre, end**0.5, stretch).clip(0) ** 2 for end in (lo, hi))
    inverted = swapped | (r_high < 0)
    usable = found.prompts / offered if offered else np.ones(len(value))
    columns = value, lo, hi, wide_lo, wide_hi, inverted, r_low > 0, found.prompts, usable
    figures = zip(*(column.tolist() for column in columns), strict=True)
    return [_decision(_Figure(*figure), bar, scale) for figure in figures]


class _Figure(NamedTuple):
    value: float
    lo: float
    hi: float
    #: The interval that decides.
    sure_lo: float
    sure_hi: float
    inverted: bool
    upright: bool
    prompts: int
    #: The share of the prompts tried that gave a value.
    usable: float


def _decision(figure: _Figure, bar: float, scale: CorrelationScale) -> Decision:
    """Qualifies or fails only where the whole interval is on that side of the bar."""
    value, lo, hi = figure.value, figure.lo, figure.hi
    prompts, usable = figure.prompts, figure.usable
    if math.isnan(value):
        return Decision("not measured")
    if prompts < FEWEST_PROMPTS:
        return Decision("undecided", lo, hi, math.ceil((FEWEST_PROMPTS - prompts) / usable))
    if figure.inverted or figure.sure_hi < bar:
        return Decision("fails", lo, hi, None, figure.inverted)
    if figure.sure_lo > bar and figure.upright:
        return Decision("qualifies", lo, hi)
    if lo > bar or hi < bar:
        obstacle: Obstacle = "sign" if figure.sure_lo > bar else "early look"
        return Decision("undecided", lo, hi, held_back=obstacle)
    z, threshold, near_end = (scale.of(x**0.5) for x in (value, bar, lo if value > bar else hi))
    gap, margin = abs(z - threshold), abs(z - near_end)
    # The margin shrinks with the root of the prompts. The gap is itself uncertain, so aiming
    # to settle it nine times in ten settles it about four times in five.
    factor = ((1 + _Z_POWER / _Z_LEVEL) * margin / max(gap, 1e-12)) ** 2
    if not 1 < factor < HOPELESS:
        return Decision("undecided", lo, hi)
    return Decision("undecided", lo, hi, _rounded_up(prompts * (factor - 1) / usable))


def _rounded_up(count: float) -> int:
    """To two digits, since it is a rough figure."""
    step = 10 ** max(int(math.log10(count)) - 1, 0)
    return math.ceil(count / step) * step


def surely_better(
    roots: Float[np.ndarray, "candidates rivals draws"],
    prompts: int,
    scale: CorrelationScale = FISHER,
) -> Bool[np.ndarray, "candidates rivals"]:
    """Whether each candidate is surely better than each rival.

    `roots[a, b]` is candidate a on the cases that it shares with b, or NaN if those are too few.
    Differences are paired by resample, and the 95% holds for all pairs at once.
    """
    z = np.asarray(scale.of(roots))
    differences = z - z.swapaxes(0, 1)
    deviations = np.nan_to_num(differences[..., 1:] - differences[..., :1])
    errors = np.maximum(np.sqrt(np.square(deviations).mean(-1)), 1e-6)
    largest = np.abs(deviations / errors[..., None]).max((0, 1))
    critical = max(np.quantile(largest, 0.95), _Z_LEVEL) * widening(prompts)
    # Fisher's scale magnifies rounding near 1, where exact copies must still tie.
    estimates = roots[..., 0].clip(-1, 1)
    apart = estimates - estimates.T > 1e-6
    return apart & (differences[..., 0] / errors > critical)
