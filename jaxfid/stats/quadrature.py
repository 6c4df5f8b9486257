"""The integral of a function's partial derivatives along a path, checked against the function."""

from collections.abc import Callable
from heapq import nlargest
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Parts = Float[np.ndarray, " parts"]
Points = Float[np.ndarray, " points"]

#: A panel with a jump in it misses at any width, and float32 could not tell closer points apart.
_NARROWEST = 2**-22


class Integral(NamedTuple):
    """With no error, the `parts` add up to the `change` of the function from 0 to 1."""

    parts: Parts
    change: float
    steps: int

    @property
    def gap(self) -> float:
        return float(self.parts.sum() - self.change)


def integrate(
    evaluate: Callable[[Points], tuple[Points, Float[np.ndarray, "points parts"]]],
    tolerance: float,
    max_steps: int,
    at_once: int = 1,
) -> Integral:
    """`evaluate` gives the function at `at_once` points, and the parts of its derivative there.

    Simpson's rule, on panels. Those that most miss their own change are halved, until the misses
    add up to no more than `tolerance` of the function's range. They count without their signs, so
    that two cannot hide each other.
    """
    values: dict[float, float] = {}
    slopes: dict[float, Parts] = {}

    def take_new_steps() -> None:
        points = {point for start, end in panels for point in (start, (start + end) / 2, end)}
        new = sorted(points - values.keys())
        for first in range(0, len(new), at_once):
            batch = np.resize(new[first : first + at_once], at_once)
            for point, value, slope in zip(batch, *evaluate(batch), strict=True):
                values[point], slopes[point] = value, slope

    def parts(start: float, end: float) -> Parts:
        return (slopes[start] + 4 * slopes[(start + end) / 2] + slopes[end]) * (end - start) / 6

    def miss(panel: tuple[float, float]) -> float:
        return abs(parts(*panel).sum() - (values[panel[1]] - values[panel[0]]))

    def unsettled() -> list[tuple[float, float]]:
        """The panels that can be halved, unless they miss by little enough or by NaN."""
        wide = [(start, end) for start, end in panels if end - start > _NARROWEST]
        span = np.ptp([values[point] for panel in panels for point in panel])
        return wide if sum(map(miss, wide)) > tolerance * span else []

    panels = [(0.0, 0.25), (0.25, 0.5), (0.5, 0.75), (0.75, 1.0)]
    take_new_steps()
    # Halving a panel takes two more steps.
    while (room := (max_steps - len(values)) // 2) > 0 and (wide := unsettled()):
        for start, end in nlargest(min(max(at_once // 2, 1), room), wide, key=miss):
            panels.remove((start, end))
            panels += [(start, (start + end) / 2), ((start + end) / 2, end)]
        take_new_steps()
    total = np.sum([parts(*panel) for panel in panels], axis=0)
    return Integral(total, float(values[1.0] - values[0.0]), len(values))
