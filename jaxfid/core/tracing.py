"""What jaxfid's own engine shows of how one prompt's readout comes about."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float

from jaxfid.core.conversation import Conversation
from jaxfid.core.variant import Edit, Variant

#: The readout of each row, from its labels' log-probabilities.
Quantity = Callable[[Float[np.ndarray, "rows labels"]], Float[np.ndarray, " rows"]]


class FirstOrder(NamedTuple):
    """The readout, and what it would lose with each token's embedding, or attention to it."""

    value: float
    embedding: Float[np.ndarray, " length"]
    attention: Float[np.ndarray, " length"]


class Integrated(NamedTuple):
    """Each token's part in the readout's `change` along a path. They add up to `change + gap`."""

    parts: Float[np.ndarray, " length"]
    change: float
    gap: float
    steps: int


class Trace(Protocol):
    """Of one prompt. Whatever takes a pass is computed once."""

    @property
    def first_order(self) -> FirstOrder: ...

    @property
    def integrated(self) -> Callable[[str, float, int], Integrated]:
        """For the text of one role, given the tolerance and the most steps."""

    def restored(self, edits: Sequence[Variant]) -> Float[np.ndarray, "edits depths"]:
        """How far the original's residual, put in at each depth, raises each variant's readout."""

    def tokens_of(self, edit: Edit) -> Bool[np.ndarray, " length"]:
        """Those whose first letter, or else first mark, is in the span. So none counts twice."""

    def passes_for(self, edits: Sequence[Variant]) -> Float[np.ndarray, " edits"]:
        """The tokens that each variant does not share with the prompt, as a share of its own."""


Tracer = Callable[[Conversation], Trace]
