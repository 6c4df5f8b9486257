"""Hugging Face safetensors, read shard by shard. An absent or unknown tensor is an error."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array
from safetensors import SafetensorError, safe_open

from jaxfid.errors import JaxfidError, first_line, listed
from jaxfid.models.config import DecoderConfig
from jaxfid.models.decoder import weights_of
from jaxfid.models.sharding import placed

_LLAMA_NAMES = {
    "embedding": "embed_tokens.weight",
    "unembedding": "lm_head.weight",
    "final_norm": "norm",
    "blocks": "layers",
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_NAMES = {
    "gemma3": _LLAMA_NAMES
    | {
        "output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "down_norm": "post_feedforward_layernorm",
    },
    "gpt2": {
        "embedding": "wte.weight",
        "positions": "wpe.weight",
        "unembedding": "lm_head.weight",
        "final_norm": "ln_f",
        "blocks": "h",
        "attention_norm": "ln_1",
        "query": "attn.c_attn",
        "key": "attn.c_attn",
        "value": "attn.c_attn",
        "output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
}
_COMPARED_ROWS = 8192
_FUSED = ("query", "key", "value")
_PREFIXES = re.compile(r"^((model|transformer|language_model)\.)+")
#: Buffers that hold no learned value, and Gemma's image encoder.
_UNUSED = re.compile(
    r"\.attn\.(masked_)?bias$|rotary_emb\.inv_freq$|^(vision_tower|multi_modal_projector)\."
)


@dataclass(frozen=True)
class _Tensor:
    path: Path
    name: str
    shape: tuple[int, ...]
    transposed: bool = False
    first_column: int = 0

    def read(self, shape: tuple[int, ...], index: tuple[slice, ...]) -> np.ndarray:
        bounds = [part.indices(size)[:2] for part, size in zip(index, shape, strict=True)]
        bounds[-1] = (bounds[-1][0] + self.first_column, bounds[-1][1] + self.first_column)
        with safe_open(self.path, framework="numpy") as file:
            return file.get_slice(self.name)[tuple(slice(*bound) for bound in bounds)]


def stored_name(name: str, config: DecoderConfig) -> str:
    """A weight's name in a Hugging Face checkpoint, less its `model.` prefix."""
    names = _NAMES.get(config.family, _LLAMA_NAMES)
    return ".".join(names.get(part, part) for part in name.split("."))


def locate(files: Sequence[Path], config: DecoderConfig) -> dict[str, _Tensor]:
    """Match the files' tensors to the architecture, reading headers only."""
    stored = _headers(files)
    located, used = {}, set()
    for name, weight in weights_of(config).items():
        parts, key = name.split("."), stored_name(name, config)
        if key not in stored:
            raise JaxfidError(f"The checkpoint {files[0].parent} lacks the tensor {key}.")
        shape, first_column = weight.shape, 0
        in_block = parts[0] == "blocks"
        # torch.nn.Linear stores [out, in]; GPT-2 stores [in, out], with q, k and v side by side.
        transposed = in_block and len(shape) == 2 and config.family != "gpt2"
        if transposed:
            shape = shape[::-1]
        elif in_block and config.family == "gpt2" and parts[2] in _FUSED:
            shape, first_column = (*shape[:-1], 3 * shape[-1]), _FUSED.index(parts[2]) * shape[-1]
        tensor = stored[key]
        if tensor.shape != shape:
            raise JaxfidError(
                f"The tensor {tensor.name} in {tensor.path} has the shape {tensor.shape}, and "
                f"config.json implies {shape}. They are not from the same model."
            )
        located[name] = _Tensor(tensor.path, tensor.name, shape, transposed, first_column)
        used.add(key)
    used.add(stored_name("unembedding", config))  # In a tied model, a copy of the embedding.
    if extra := [t.name for key, t in stored.items() if not (key in used or _UNUSED.search(key))]:
        raise JaxfidError(
            f"The checkpoint {files[0].parent} has tensors that a {config.family} model does "
            f"not: {listed(extra, 4)}. Merge any adapters into the weights first."
        )
    return located


def read_weights(
    files: Sequence[Path], config: DecoderConfig, dtype: str, mesh: Mesh
) -> dict[str, Array]:
    """Each host reads only the shards of its own devices."""
    tensors, arrays = locate(files, config), {}
    for name, weight in weights_of(config).items():
        tensor, target = tensors[name], placed(weight, dtype, mesh)
        order = -1 if tensor.transposed else 1
        shape = weight.shape[::order]
        sharding = NamedSharding(mesh, PartitionSpec(*tuple(target.sharding.spec)[::order]))
        stored = jax.make_array_from_callback(shape, sharding, partial(tensor.read, shape))
        arrays[name] = _arranged(stored, tensor.transposed, target).block_until_ready()
    return arrays


@partial(jax.jit, static_argnums=(1, 2))
def _arranged(stored: Array, transposed: bool, target: jax.ShapeDtypeStruct) -> Array:
    array = (stored.T if transposed else stored).astype(target.dtype)
    return jax.lax.with_sharding_constraint(array, target.sharding)


def _headers(files: Sequence[Path]) -> dict[str, _Tensor]:
    stored: dict[str, _Tensor] = {}
    for path in files:
        try:
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    key, part = _PREFIXES.sub("", name), file.get_slice(name)
                    if key in stored:
                        raise JaxfidError(f"{path.parent} holds the tensor {name} twice.")
                    if not (part.get_dtype() in ("F32", "F16", "BF16") or _UNUSED.search(key)):
                        raise JaxfidError(
                            f"The tensor {name} in {path} is {part.get_dtype()}. Use a "
                            "checkpoint that is not quantised."
                        )
                    stored[key] = _Tensor(path, name, tuple(part.get_shape()))
        except SafetensorError as error:
            raise JaxfidError(
                f"{path} is damaged ({first_line(error)}). Download it again."
            ) from None
    return stored


def has_own_head(files: Sequence[Path], config: DecoderConfig) -> bool:
    """Whether the files hold an unembedding that is not, in every row, the embedding."""
    stored = _headers(files)
    head, embedding = (
        stored.get(stored_name(name, config)) for name in ("unembedding", "embedding")
    )
    if head is None or embedding is None:
        return False
    if head.shape != embedding.shape:
        return True
    for start in range(0, head.shape[0], _COMPARED_ROWS):
        rows = (slice(start, start + _COMPARED_ROWS), slice(None))
        first, second = (one.read(one.shape, rows).astype(np.float32) for one in (head, embedding))
        if not np.array_equal(first, second, equal_nan=True):
            return True
    return False
