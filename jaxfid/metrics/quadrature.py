"""The integral of a function's partial derivatives along a path, checked against the function."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Parts = Float[np.ndarray, " parts"]


class Integral(NamedTuple):
    """With no error, the `parts` add up to the `change` of the function from 0 to 1."""

    parts: Parts
    change: float
    steps: int

    @property
    def gap(self) -> float:
        return float(self.parts.sum() - self.change)


def integrate(
    evaluate: Callable[[float], tuple[float, Parts]], tolerance: float, most_steps: int
) -> Integral:
    """`evaluate` gives the function at a point, and the parts of its derivative there.

    Simpson's rule, on panels. The one that most misses its own change is halved, until the misses
    add up to no more than `tolerance` of the function's range. They count without their signs, so
    that two cannot hide each other.
    """
    at = cache(evaluate)

    def parts(start: float, end: float) -> Parts:
        return (at(start)[1] + 4 * at((start + end) / 2)[1] + at(end)[1]) * (end - start) / 6

    def miss(panel: tuple[float, float]) -> float:
        return abs(parts(*panel).sum() - (at(panel[1])[0] - at(panel[0])[0]))

    def settled() -> bool:
        # What is not finite will not become so.
        span = np.ptp([at(point)[0] for panel in panels for point in panel])
        return not sum(map(miss, panels)) > tolerance * span

    panels = [(0.0, 0.25), (0.25, 0.5), (0.5, 0.75), (0.75, 1.0)]
    # n panels take 2n + 1 steps, and halving one takes two more.
    while 2 * len(panels) + 3 <= most_steps and not settled():
        start, end = max(panels, key=miss)
        panels.remove((start, end))
        panels += [(start, (start + end) / 2), ((start + end) / 2, end)]
    total = np.sum([parts(*panel) for panel in panels], axis=0)
    return Integral(total, at(1.0)[0] - at(0.0)[0], 2 * len(panels) + 1)
