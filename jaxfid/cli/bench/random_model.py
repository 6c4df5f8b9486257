"""The model under test: a checkpoint, or a shape with random weights."""

from functools import cached_property
from pathlib import Path

from jaxtyping import Array

from jaxfid.models.decoder import Decoder, weights_of
from jaxfid.models.loading import random_weight
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.tokens import PromptEncoder


class RandomScorer(LocalScorer):
    """Scores a folder that `synthetic.write_shape` made."""

    weights_hash = "0" * 32

    @cached_property
    def encoder(self) -> PromptEncoder:
        return PromptEncoder(Path(self.model.id) / "tokenizer", self.name)

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return {
            name: random_weight(name, weight, self.config, self.dtype, self.mesh)
            for name, weight in weights_of(self.config).items()
        }

    def _fetch_weights(self) -> None:
        """There are none to fetch."""

    def load_decoder(self) -> Decoder:
        return Decoder(self.config, lambda name, _: self.arrays[name])
