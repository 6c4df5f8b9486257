"""The tensors in safetensors files, and where each of the decoder's weights lies among them.

Any slice can be read by itself. An absent or unknown tensor is an error.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int
from safetensors import safe_open

from jaxfid.core.errors import JaxfidError, listed
from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.checkpoint import header
from jaxfid.models.decoder import weights_of
from jaxfid.models.family import USE_TRANSFORMERS, Stored, all_families
from jaxfid.models.parts.basic import Weight
from jaxfid.models.sharding import placed

#: A slice for each axis.
Index = tuple[slice, ...]

#: Ends the name of a convolution's weights.
FILTERS = "conv1d.weight"

#: MXFP4 packs two of these in a byte, low half first. Each block of 32 has a power of two.
_FP4 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], "f4")
_FP4_PAIRS = np.stack([_FP4[np.arange(256) % 16], _FP4[np.arange(256) // 16]], axis=1)
_BLOCK, _EXPONENT_BIAS = 32, 127
_COMPARED_ROWS = 8192

_PREFIXES = re.compile(r"^((model|transformer|language_model|gpt_neox)\.)+")

#: A buffer that holds no learned value, and the parts of a multimodal model that text never meets.
NOT_FOR_TEXT = re.compile(
    r"rotary_emb\.inv_freq$|^(vision_tower|vision_embedder|visual|audio_tower"
    r"|multi_modal_projector|embed_vision|embed_audio)\."
)


@dataclass(frozen=True)
class Tensor:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[Index], np.ndarray]

    def whole(self) -> np.ndarray:
        return self.read((slice(None),) * len(self.shape)).astype(np.float32)


def tensor_key(name: str) -> str:
    """A tensor's name, less the prefixes that depend on the class that saved it."""
    return _PREFIXES.sub("", name)


def tensors_in(files: Sequence[Path]) -> dict[str, Tensor]:
    """By key, from the files' headers alone."""
    tensors: dict[str, Tensor] = {}
    for path in files:
        for name, shape, dtype in header(path):
            if (key := tensor_key(name)) in tensors:
                raise JaxfidError(f"{path.parent} holds the tensor {name} twice.")
            tensors[key] = Tensor(path, name, shape, dtype, partial(_read, path, name))
    for key, tensor in list(tensors.items()):
        scales = key.removesuffix("blocks") + "scales"
        if key.endswith(FILTERS) and tensor.shape[1:-1] == (1,):
            tensors[key] = replace(tensor, shape=tensor.shape[::2], read=partial(_filters, tensor))
        elif key.endswith("_blocks") and _is_mxfp4(tensor, tensors.get(scales)):
            shape = (*tensor.shape[:2], tensor.shape[2] * _BLOCK)
            read = partial(_unpacked, tensor, tensors.pop(scales))
            tensors[key] = replace(tensor, shape=shape, dtype="BF16", read=read)
    return tensors


def _read(path: Path, name: str, index: Index) -> np.ndarray:
    with safe_open(path, framework="numpy") as file:
        return file.get_slice(name)[index]


def _filters(convolution: Tensor, index: Index) -> np.ndarray:
    """Of each channel by itself, so without the middle axis of one."""
    return convolution.read((index[0], slice(None), index[1]))[:, 0]


def _unpacked(blocks: Tensor, scales: Tensor, index: Index) -> np.ndarray:
    """Experts' matrices from blocks of four-bit numbers. bfloat16 holds their values exactly."""
    experts, rows, columns = index
    start, stop, _ = columns.indices(blocks.shape[2] * _BLOCK)
    matrices = []
    for expert in range(blocks.shape[0])[experts]:
        where = (slice(expert, expert + 1), rows, slice(start // _BLOCK, -(-stop // _BLOCK)))
        packed, exponents = blocks.read((*where, slice(None)))[0], scales.read(where)[0]
        powers = exponents.astype(np.int32)[..., None, None] - _EXPONENT_BIAS
        matrix = np.ldexp(_FP4_PAIRS[packed], powers).reshape(len(packed), -1)
        matrices.append(matrix[:, start % _BLOCK :][:, : stop - start].astype(jnp.bfloat16))
    return np.stack(matrices)


def _is_mxfp4(blocks: Tensor, scales: Tensor | None) -> bool:
    if scales is None or (blocks.dtype, scales.dtype, len(scales.shape)) != ("U8", "U8", 3):
        return False
    return blocks.shape == (*scales.shape, _BLOCK // 2)


@dataclass(frozen=True)
class Spot:
    """The tensor of this `shape` that holds a weight. If `stacked`, each expert has its own.

    In a tensor that holds several weights, `outputs` are the places of this one's.
    """

    keys: tuple[str, ...]
    shape: tuple[int, ...]
    stacked: bool
    transposed: bool
    outputs: Int[np.ndarray, " _outputs"] | None

    @property
    def output_axis(self) -> int:
        return -2 if self.transposed else -1

    def read(self, stored: Mapping[str, Tensor], index: Index) -> np.ndarray:
        """A shard of the weight, with its axes in the stored order."""
        bounds = list(index)
        keys = self.keys[bounds.pop(0)] if self.stacked else self.keys
        if self.outputs is not None:
            wanted = self.outputs[bounds[self.output_axis]]
            bounds[self.output_axis] = slice(int(wanted[0]), int(wanted[-1]) + 1)
        parts = (stored[key].read(tuple(bounds)) for key in keys)
        if self.outputs is not None:
            parts = (part.take(wanted - wanted[0], self.output_axis) for part in parts)
        return np.stack(list(parts)) if self.stacked else next(parts)


def possible_spots(config: DecoderConfig) -> dict[str, list[Spot]]:
    """For each weight, the spots that checkpoints of its family may have it in."""
    weights = weights_of(config)
    spellings = {name: _spellings(name, config) for name in weights}
    sharing: dict[Stored, dict[str, Weight]] = defaultdict(dict)
    for name, ways in spellings.items():
        for stored in ways:
            sharing[stored][name] = weights[name]
    return {
        name: [_spot(name, stored, sharing[stored]) for stored in ways]
        for name, ways in spellings.items()
    }


def _spellings(name: str, config: DecoderConfig) -> list[Stored]:
    """The usual one is the first."""
    names, before, after = all_families()[config.family].names, "", ""
    if name.startswith("blocks."):
        _, number, name = name.split(".", 2)
        before = f"{names['blocks']}.{number}."
    if name not in names:
        name, kind = name.rsplit(".", 1)
        after = f".{kind}"
    given = names[name]
    ways = given if isinstance(given, tuple) else (given,)
    stored = (Stored(way) if isinstance(way, str) else way for way in ways)
    return [replace(way, name=before + way.name + after) for way in stored]


def _spot(name: str, stored: Stored, sharing: dict[str, Weight]) -> Spot:
    weight, outputs = sharing[name], None
    sizes = [other.shape[-1] for other in sharing.values()]
    if len(sharing) > 1:
        turns = weight.shape[-1] // weight.split_unit if stored.interleaved else 1
        owners = np.tile(np.repeat(range(len(sizes)), [size // turns for size in sizes]), turns)
        outputs = np.flatnonzero(owners == list(sharing).index(name))
    shape = (*weight.shape[:-1], sum(sizes))
    transposed = name.endswith(".weight") and len(shape) > 1 and not stored.inputs_first
    if transposed:
        shape = (*shape[:-2], shape[-1], shape[-2])
    if "{}" in stored.name:
        keys = tuple(map(stored.name.format, range(shape[0])))
        return Spot(keys, shape[1:], True, transposed, outputs)
    return Spot((stored.name,), shape, False, transposed, outputs)


def locate(stored: Mapping[str, Tensor], config: DecoderConfig) -> dict[str, Spot]:
    """Matches the tensors to the architecture, and reads none of them."""
    located, folder = {}, next((tensor.path.parent for tensor in stored.values()), "given")
    used = {_spellings("unembedding", config)[0].name}  # In a tied model, a copy of the embedding.
    for name, spots in possible_spots(config).items():
        located[name] = spot = next((way for way in spots if way.keys[0] in stored), spots[0])
        for key in spot.keys:
            if key not in stored:
                raise JaxfidError(f"The checkpoint {folder} lacks the tensor {key}.")
            _check(stored[key], spot.shape)
        used.update(spot.keys)
    idle = re.compile(f"{NOT_FOR_TEXT.pattern}|{all_families()[config.family].unused or '(?!)'}")
    if extra := [stored[key].name for key in stored if not (key in used or idle.search(key))]:
        raise JaxfidError(
            f"The checkpoint {folder} has tensors that a {config.family} model does "
            f"not: {listed(extra, 4)}. {USE_TRANSFORMERS}"
        )
    return located


def read_safetensors(
    tensors: Mapping[str, Tensor], config: DecoderConfig, dtype: str, mesh: Mesh
) -> dict[str, Array]:
    """Each host reads only the shards of its own devices."""
    spots, arrays = locate(tensors, config), {}
    for name, weight in weights_of(config).items():
        spot, target = spots[name], placed(weight, dtype, mesh)
        shape, spec = weight.shape, tuple(target.sharding.spec)
        if spot.transposed:
            shape, spec = ((*axes[:-2], axes[-1], axes[-2]) for axes in (shape, spec))
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        stored = jax.make_array_from_callback(shape, sharding, partial(spot.read, tensors))
        arrays[name] = _arranged(stored, spot.transposed, target).block_until_ready()
    return arrays


def has_own_head(stored: Mapping[str, Tensor], config: DecoderConfig) -> bool:
    """Whether there is an unembedding that is not, in every row, the embedding."""
    head, embedding = (
        stored.get(_spellings(name, config)[0].name) for name in ("unembedding", "embedding")
    )
    if head is None or embedding is None:
        return False
    if head.shape != embedding.shape:
        return True
    for start in range(0, head.shape[0], _COMPARED_ROWS):
        rows = (slice(start, min(start + _COMPARED_ROWS, head.shape[0])), slice(None))
        first, second = (table.read(rows).astype(np.float32) for table in (head, embedding))
        if not np.array_equal(first, second, equal_nan=True):
            return True
    return False


def _check(tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.dtype not in ("F32", "F16", "BF16"):
        raise JaxfidError(
            f"The tensor {tensor.name} in {tensor.path} is {tensor.dtype}, so the checkpoint is "
            f"quantised. {USE_TRANSFORMERS}"
        )
    if tensor.shape != shape:
        raise JaxfidError(
            f"The tensor {tensor.name} in {tensor.path} has the shape {tensor.shape}, and "
            f"config.json implies {shape}. They are not from the same model."
        )


@partial(jax.jit, static_argnums=(1, 2))
def _arranged(stored: Array, transposed: bool, target: jax.ShapeDtypeStruct) -> Array:
    array = (stored.mT if transposed else stored).astype(target.dtype)
    return jax.lax.with_sharding_constraint(array, target.sharding)
