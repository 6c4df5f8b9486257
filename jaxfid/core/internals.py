"""What a model with weights shows of its inside."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Float, Int

from jaxfid.core.conversation import Conversation
from jaxfid.core.errors import counted
from jaxfid.core.variant import Edit, Variant
from jaxfid.core.views import plain_view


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
