"""The decision rules, on bootstrap draws alone."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np
from jaxtyping import Int

from jaxfid.metrics.bootstrap import Agreement, Draws, interval

Outcome = Literal["qualifies", "fails", "undecided", "not measured"]

#: With fewer prompts, bootstrap intervals are too narrow to decide by.
FEWEST_PROMPTS = 30
#: More than this many times the prompts in hand means that the estimate is on the bar.
_HOPELESS = 100
_Z_LEVEL, _Z_POWER = NormalDist().inv_cdf(0.975), NormalDist().inv_cdf(0.8)


@dataclass(frozen=True)
class Decision:
    outcome: Outcome
    more_prompts: int | None = None


def signed_root(found: Agreement) -> Draws:
    """r, or the like for RV: its square is the fidelity, and it is negative when inverted."""
    if found.headline == "r2":
        return found.draws["r"]
    return np.sign(found.draws["r"]) * np.sqrt(found.draws["rv"])


def _fisher(r: Draws) -> Draws:
    return np.arctanh(np.clip(r, -1 + 1e-12, 1 - 1e-12))


def decide(root: Draws, prompts: int, bar: float) -> Decision:
    """Qualifies or fails only where the whole 95% interval is on that side of the bar."""
    if not np.isfinite(root[0]):
        return Decision("not measured")
    low, high = interval(root)
    threshold = math.sqrt(bar)
    if prompts >= FEWEST_PROMPTS and low > threshold:
        return Decision("qualifies")
    if prompts >= FEWEST_PROMPTS and high < threshold:
        return Decision("fails")
    # The error shrinks with the root of the prompts. Aim to settle it four times in five.
    z = _fisher(root)
    gap = abs(z[0] - math.atanh(threshold))
    factor = ((_Z_LEVEL + _Z_POWER) * np.nanstd(z[1:]) / max(gap, 1e-12)) ** 2
    if not factor < _HOPELESS:
        return Decision("undecided")
    more = max(prompts * factor, FEWEST_PROMPTS, prompts * 1.1) - prompts
    step = 10 ** max(int(math.log10(max(more, 1))) - 1, 0)
    return Decision("undecided", math.ceil(more / step) * step)


def ranks(roots: Draws) -> Int[np.ndarray, " candidates"]:
    """1 plus the number of candidates that are surely better, so that ties share a rank.

    Differences are paired by resample, and the 95% holds for all pairs of candidates at once.
    """
    z = _fisher(roots)
    differences = z[:, None] - z[None]
    usable = np.isfinite(z[:, 1:]).all(0)
    if not usable.any():
        return np.ones(len(roots), int)
    deviations = differences[..., 1:][..., usable] - differences[..., :1]
    errors = np.maximum(np.sqrt(np.square(deviations).mean(-1)), 1e-9)
    critical = np.quantile(np.abs(deviations / errors[..., None]).max((0, 1)), 0.95)
    return 1 + (differences[..., 0] / errors > max(critical, _Z_LEVEL)).sum(0)
