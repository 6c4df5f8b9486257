"""A model's shape with random weights, for jaxfid and as a checkpoint for the baselines."""

import json
import shutil
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
from jaxtyping import Array
from safetensors.numpy import save_file

from jaxfid.bench.synthetic import WordTokenizer
from jaxfid.models.decoder import Decoder, weights_of
from jaxfid.models.loading import random_weight
from jaxfid.models.naming import Spot, spots_of
from jaxfid.models.parts.basic import Weight
from jaxfid.models.tensors import FILTERS
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.tokens import PromptEncoder

#: These multiply, so near zero they would switch their parts off.
_FACTORS = ("delta.norm.weight", ".scale", ".expert_scales")
_PREFIXES = {"gpt2": "transformer.", "gpt_neox": "gpt_neox."}


class RandomScorer(LocalScorer):
    """Scores a folder that `synthetic.write_shape` made."""

    weights_hash = "0" * 32

    @cached_property
    def encoder(self) -> PromptEncoder:
        return PromptEncoder(Path(self.model.id), self.name, tokenizer=WordTokenizer())

    @cached_property
    def stored_dtype(self) -> str:
        return "float32" if self.dtype == "float32" else "bfloat16"

    def _fetch_weights(self) -> None:
        """There are none to fetch."""

    def check_tensors(self) -> None:
        """There are no files to check."""

    def weight(self, name: str, weight: Weight) -> Array:
        values = random_weight(name, weight, self.config, self.stored_dtype, self.mesh)
        return values + 1 if name.endswith(_FACTORS) else values

    def load_decoder(self) -> Decoder:
        return Decoder(self.config, self.weight)

    def save(self, folder: Path) -> None:
        """Writes the same weights as a Hugging Face checkpoint, a layer at a time."""
        shutil.copyfile(Path(self.model.id) / "config.json", folder / "config.json")
        weights, spots = weights_of(self.config), spots_of(self.config)
        prefix = _PREFIXES.get(self.config.family, "model.")
        files: dict[str, str] = {}
        for number, (_, names) in enumerate(groupby(weights, lambda name: name.split(".")[:2])):
            tensors: dict[str, np.ndarray] = {}
            for name in names:
                values = np.asarray(self.weight(name, weights[name]))
                _put(values, spots[name][0], "" if name == "unembedding" else prefix, tensors)
            save_file(tensors, folder / f"{number}.safetensors", {"format": "pt"})
            files |= dict.fromkeys(tensors, f"{number}.safetensors")
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _put(values: np.ndarray, spot: Spot, prefix: str, tensors: dict[str, np.ndarray]) -> None:
    """Lays a weight in its place among the `tensors` of a checkpoint."""
    values = values.swapaxes(-1, -2) if spot.transposed else values
    for key, own in zip(spot.keys, values if spot.stacked else [values], strict=True):
        shape = (spot.shape[0], 1, spot.shape[1]) if key.endswith(FILTERS) else spot.shape
        tensor = tensors.setdefault(prefix + key, np.zeros(shape, values.dtype)).reshape(spot.shape)
        places = slice(None) if spot.outputs is None else spot.outputs
        np.moveaxis(tensor, spot.output_axis, 0)[places] = np.moveaxis(own, spot.output_axis, 0)
