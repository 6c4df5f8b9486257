"""Which variants are scored, and how their scores become the attributions of segments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Float

from jaxfid.core import Edit, Variant

PerVariant = Float[np.ndarray, "variants width"]
PerSegment = Float[np.ndarray, "segments width"]


class Estimator(Protocol):
    def attributions(self, drops: PerVariant) -> PerSegment:
        """Each segment's part in how far the variants fall below their originals."""

    def alone(self, values: PerVariant) -> PerSegment:
        """The values of the variant that edits each segment alone; NaN where there is none."""

    def quality(self, drops: PerVariant) -> dict[int, Float[np.ndarray, " width"]]:
        """Each row's R² on variants that its fit did not see. Empty where nothing is fitted."""


class LeaveOneOut:
    """Each segment has a variant of its own, in the same order."""

    def attributions(self, drops: PerVariant) -> PerSegment:
        return drops

    def alone(self, values: PerVariant) -> PerSegment:
        return values

    def quality(self, drops: PerVariant) -> dict[int, Float[np.ndarray, " width"]]:
        return {}


@dataclass(frozen=True)
class Design:
    """`rows` gives the data row of each of `variants`."""

    rows: Sequence[int]
    variants: Sequence[Variant]
    estimator: Estimator


#: From each segment's row and edit. A row's variants must not depend on the other rows.
Method = Callable[[Sequence[int], Sequence[Edit]], Design]


def leave_one_out(rows: Sequence[int], edits: Sequence[Edit]) -> Design:
    return Design(rows, edits, LeaveOneOut())
