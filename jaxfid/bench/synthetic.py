"""Real models' shapes with random weights, and made-up prompts: a benchmark with no network."""

import json
import shutil
import zlib
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tokenizers
from jaxtyping import Array
from safetensors.numpy import save_file

from jaxfid.core.errors import unknown
from jaxfid.models.decoder import Decoder, weights_of
from jaxfid.models.parts.basic import Weight
from jaxfid.models.sharding import placed
from jaxfid.models.tensors import FILTERS, Spot, possible_spots
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.tokenizer import Tokenizer
from jaxfid.scorers.local.tokens import PromptEncoder

_SMOLLM_2 = {
    "model_type": "llama",
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_QWEN_2_5 = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
_LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_QWEN_3_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
#: transformers' defaults are the rest of these two.
_GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 32}
_QWEN_3_5 = {
    "model_type": "qwen3_5_text",
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads"),
)
_SHAPES: dict[str, tuple[dict[str, Any], tuple[int, ...]]] = {
    "tiny": (_SMOLLM_2 | {"max_position_embeddings": 32768}, (48, 96, 3, 4, 2)),
    "smollm2-135m": (_SMOLLM_2, (576, 1536, 30, 9, 3)),
    "smollm2-1.7b": (_SMOLLM_2, (2048, 8192, 24, 32, 32)),
    "qwen2.5-0.5b": (_QWEN_2_5, (896, 4864, 24, 14, 2)),
    "qwen2.5-7b": (
        _QWEN_2_5 | {"vocab_size": 152064, "tie_word_embeddings": False},
        (3584, 18944, 28, 28, 4),
    ),
    "llama-3.1-8b": (_LLAMA_3, (4096, 14336, 32, 32, 8)),
    "llama-3.1-70b": (_LLAMA_3, (8192, 28672, 80, 64, 8)),
    "qwen3-30b-a3b": (_QWEN_3_MOE, (2048, 6144, 48, 32, 4)),
    # No released model: the one above at half its width and with four layers, to fit a laptop.
    "qwen3-moe-small": (
        _QWEN_3_MOE | {"moe_intermediate_size": 384, "tie_word_embeddings": True},
        (1024, 3072, 4, 16, 2),
    ),
    "gpt-oss-20b": (_GPT_OSS, (2880, 2880, 24, 64, 8)),
    "qwen3.5-0.8b": (
        _QWEN_3_5 | {"linear_num_value_heads": 16, "tie_word_embeddings": True},
        (1024, 3584, 24, 8, 2),
    ),
    "qwen3.5-9b": (_QWEN_3_5, (4096, 12288, 32, 16, 4)),
}
_SIGNS = ("?", "true", "false", ".", "1", "2")
WORDS = (  # noqa: SIM905
    "the of and in to a was is for as on by with from at that it an first new city state river "
    "film season game law water team year world music school name part time house light road"
).split()

#: These multiply, so near zero they would switch their parts off.
_FACTORS = ("delta.norm.weight", ".scale", ".expert_scales")
_PREFIXES = {"gpt2": "transformer.", "gpt_neox": "gpt_neox."}


def shape_fields(shape: str) -> dict[str, Any]:
    """The config.json of a known shape."""
    fields, sizes = _SHAPES[shape]
    return fields | dict(zip(_SIZES, sizes, strict=True))


def write_shape(shape: str, folder: Path) -> None:
    """A checkpoint without weights. `shape` is a known name, or a folder with a config.json."""
    config = Path(shape).expanduser() / "config.json"
    if shape in _SHAPES:
        (folder / config.name).write_text(json.dumps(shape_fields(shape)))
    elif config.is_file():
        shutil.copyfile(config, folder / config.name)
    else:
        raise unknown("bench.shape", shape, _SHAPES)


class Writer:
    """Seeded sentences of common words, each of which is one token for most models."""

    def __init__(self) -> None:
        self.generator = np.random.default_rng(0)

    def words(self, count: int) -> str:
        return " ".join(self.generator.choice(WORDS, count)).capitalize()

    def sentences(self, count: int) -> list[str]:
        """Each with its full stop and a space."""
        return [f"{self.words(words)}. " for words in self.generator.integers(15, 35, count)]

    def passage(self) -> list[str]:
        """About as long as one of BoolQ's."""
        return self.sentences(int(self.generator.integers(2, 8)))


def boolq_rows(count: int) -> list[dict[str, str]]:
    """Rows with BoolQ's columns, and about its lengths."""
    writer = Writer()
    return [
        {"passage": "".join(writer.passage()).rstrip(". "), "question": writer.words(9)}
        for _ in range(count)
    ]


def winogrande_rows(count: int) -> list[dict[str, str]]:
    """Rows with WinoGrande's columns, and about its lengths."""
    writer = Writer()
    return [
        {
            "sentence": f"{writer.words(13)} _ {writer.words(6).lower()}.",
            "option1": writer.words(1),
            "option2": writer.words(1),
        }
        for _ in range(count)
    ]


def _word_tokenizer() -> Tokenizer:
    """A token for each word that `Writer` uses."""
    vocabulary = {word: index for index, word in enumerate([*_SIGNS, *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.normalizer = tokenizers.normalizers.Lowercase()
    return Tokenizer(backend)


class RandomScorer(LocalScorer):
    """Scores a folder that `write_shape` made, with random weights."""

    weights_hash = "0" * 32

    @cached_property
    def encoder(self) -> PromptEncoder:
        return PromptEncoder(Path(self.model.id), self.name, tokenizer=_word_tokenizer())

    @cached_property
    def stored_dtype(self) -> str:
        return "float32" if self.dtype == "float32" else "bfloat16"

    def _fetch_weights(self) -> None:
        """There are none to fetch."""

    def check_tensors(self) -> None:
        """There are no files to check."""

    def weight(self, name: str, weight: Weight) -> Array:
        """Seeded by name, with gains of one, so that activations keep a realistic size."""
        mean = 1 - self.config.gain_offset if name.endswith("norm.weight") else 0.0
        seed = np.uint32(zlib.crc32(name.encode()))
        values = _normal(seed, mean, placed(weight, self.stored_dtype, self.mesh))
        return values + 1 if name.endswith(_FACTORS) else values

    def load_decoder(self) -> Decoder:
        return Decoder(self.config, self.weight)

    def save(self, folder: Path) -> None:
        """Writes the same weights as a Hugging Face checkpoint, a layer at a time."""
        shutil.copyfile(Path(self.model.id) / "config.json", folder / "config.json")
        weights, spots = weights_of(self.config), possible_spots(self.config)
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


@partial(jax.jit, static_argnums=2)
def _normal(seed: Array, mean: float, target: jax.ShapeDtypeStruct) -> Array:
    values = mean + 0.02 * jax.random.normal(jax.random.key(seed), target.shape)
    return jax.lax.with_sharding_constraint(values.astype(target.dtype), target.sharding)


def _put(values: np.ndarray, spot: Spot, prefix: str, tensors: dict[str, np.ndarray]) -> None:
    """Lays a weight in its place among the `tensors` of a checkpoint."""
    values = values.swapaxes(-1, -2) if spot.transposed else values
    for key, matrix in zip(spot.keys, values if spot.stacked else [values], strict=True):
        shape = (spot.shape[0], 1, spot.shape[1]) if key.endswith(FILTERS) else spot.shape
        tensor = tensors.setdefault(prefix + key, np.zeros(shape, values.dtype)).reshape(spot.shape)
        places = slice(None) if spot.outputs is None else spot.outputs
        np.moveaxis(tensor, spot.output_axis, 0)[places] = np.moveaxis(matrix, spot.output_axis, 0)
