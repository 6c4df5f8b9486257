"""What a model with weights shows of its inside: activations, and gradients and patches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfid.core.conversation import Conversation, Edit, Variant
from jaxfid.core.errors import counted
from jaxfid.core.notes import plain_view


@dataclass(frozen=True, eq=False, repr=False)
class Ablations:
    """At the readout position of each variant. Variant 0 is the original, whose edit is None.

    `residuals` are after the final norm: the embedding's, and then each layer's. `attention[v]`
    runs over `tokens[v]`, and is zero beyond them.
    """

    edits: tuple[Variant, ...]
    tokens: list[Int[np.ndarray, " _length"]]
    logits: Float[np.ndarray, "variants vocabulary"]
    residuals: Float[np.ndarray, "variants depths width"]
    attention: Float[np.ndarray, "variants layers heads longest"]

    def _repr_html_(self) -> str:
        axes = {
            "logits": "variants × vocabulary",
            "residuals": "variants × depths × width",
            "attention": "variants × layers × heads × tokens",
        }
        shapes = [f"{name}: {getattr(self, name).shape}, {axis}" for name, axis in axes.items()]
        return plain_view(f"A prompt and {counted(len(self.edits) - 1, 'ablation')}", shapes)


class Internals(Protocol):
    def ablate(self, prompt: Conversation, edits: Sequence[Variant]) -> Ablations:
        """Runs the conversation as it stands, and under each of `edits`."""

    def tokens_of(self, prompt: Conversation, edits: Sequence[Edit]) -> list[slice]:
        """The tokens of the unedited conversation that overlap each edit's span."""


# Only jaxfid's own engine shows how a prompt's value comes about.

#: The value of each row, from its labels' log-probabilities.
Quantity = Callable[[Float[np.ndarray, "rows labels"]], Float[np.ndarray, " rows"]]


class FirstOrder(NamedTuple):
    """The value, and what it would lose with each token's embedding, or attention to it."""

    value: float
    embedding: Float[np.ndarray, " length"]
    attention: Float[np.ndarray, " length"]


class Integrated(NamedTuple):
    """Each token's part in the value's `change` along a path. They add up to `change + gap`."""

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
        """How far the original's residual, put in at each depth, raises each variant's value."""

    def tokens_of(self, edit: Edit) -> Bool[np.ndarray, " length"]:
        """Those whose first letter, or else first mark, is in the span. So none counts twice."""

    def passes_for(self, edits: Sequence[Variant]) -> Float[np.ndarray, " edits"]:
        """The tokens that each variant does not share with the prompt, as a share of its own."""


Tracer = Callable[[Conversation], Trace]
