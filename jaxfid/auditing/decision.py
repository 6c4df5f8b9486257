"""The decision rules, on bootstrap draws alone.

They work on the signed root of the fidelity, which is negative for an inverted model.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfid.metrics.bootstrap import Agreement, Correction, Draws, interval, squared

Outcome = Literal["qualifies", "fails", "undecided", "not measured"]

#: With fewer prompts, no bootstrap interval is sound enough to decide by.
FEWEST_PROMPTS = 30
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


def signed_root(found: Agreement, swapped: Bool[np.ndarray, " pairs"] | bool = False) -> Draws:
    """r, or the like for RV: its square is the fidelity. `swapped` labels count as inverted."""
    if found.headline == "r2":
        return found.draws["r"]
    sign = np.where(np.reshape(swapped, (-1, 1)), -1, found.draws["r"])
    return np.copysign(np.sqrt(found.draws["rv"]), sign)


def _fisher(r: Draws) -> Draws:
    return np.arctanh(np.clip(r, -1 + 1e-12, 1 - 1e-12))


def _widening(prompts: int) -> float:
    """Small samples miss the rare large disagreements, so their resamples vary too little."""
    return 1 + 1 / math.sqrt(prompts)


def _margins(z: Float[np.ndarray, " draws"], prompts: int) -> tuple[float, float]:
    """How far the 95% interval reaches below and above the estimate."""
    low, high = interval(z, prompts, Correction.WIDENED)
    return (z[0] - low) * _widening(prompts), (high - z[0]) * _widening(prompts)


def decide(
    root: Float[np.ndarray, " draws"], prompts: int, bar: float, usable: float = 1
) -> Decision:
    """Qualifies or fails only where the whole 95% interval is on that side of the bar.

    `usable` is the share of new prompts that can be expected to give a value.
    """
    if not np.isfinite(root[0]):
        return Decision("not measured")
    shortfall = math.ceil((FEWEST_PROMPTS - prompts) / usable)
    if prompts < 3 or not np.isfinite(root[1:]).any():
        return Decision("undecided", more_prompts=max(shortfall, 1))
    z, threshold = _fisher(root), math.atanh(math.sqrt(bar))
    below, above = _margins(z, prompts)
    low, high = math.tanh(z[0] - below), math.tanh(z[0] + above)
    lo, hi = map(float, squared(low, high))
    if prompts < FEWEST_PROMPTS:
        return Decision("undecided", lo, hi, shortfall)
    gap, margin = abs(z[0] - threshold), below if z[0] > threshold else above
    if gap > margin:
        return Decision("qualifies" if z[0] > threshold else "fails", lo, hi, None, high < 0)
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


def ranks(
    roots: Float[np.ndarray, "candidates rivals draws"], prompts: int
) -> Int[np.ndarray, " candidates"]:
    """1 plus the number of candidates that are surely better, so that ties share a rank.

    `roots[a, b]` is candidate a on the cases that it shares with b, or NaN if those are too few.
    Differences are paired by resample, and the 95% holds for all pairs at once.
    """
    z = _fisher(roots)
    differences = z - z.swapaxes(0, 1)
    deviations = np.nan_to_num(differences[..., 1:] - differences[..., :1])
    errors = np.maximum(np.sqrt(np.square(deviations).mean(-1)), 1e-6)
    largest = np.abs(deviations / errors[..., None]).max((0, 1))
    critical = max(np.quantile(largest, 0.95), _Z_LEVEL) * _widening(prompts)
    # Fisher's scale magnifies rounding near 1, where exact copies must still tie.
    apart = roots[..., 0] - roots[..., 0].T > 1e-6
    return 1 + (apart & (differences[..., 0] / errors > critical)).sum(0)
