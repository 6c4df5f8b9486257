"""The tensors in safetensors files, and where each of the decoder's weights lies among them.

Any slice can be read by itself. An absent or unknown tensor is an error.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int
from safetensors import SafetensorError, safe_open

from jaxfid.core.errors import JaxfidError, first_line, listed
from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.decoder import weights_of
from jaxfid.models.family import USE_TRANSFORMERS, Stored, all_families
from jaxfid.models.parts.basic import Weight
from jaxfid.models.sharding import placed

#: Each slice has a start and a stop.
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

    def read(self, index: Index) -> np.ndarray:
        with safe_open(self.path, framework="numpy") as file:
            return file.get_slice(self.name)[index]


@dataclass(frozen=True)
class _Filters(Tensor):
    """A convolution of each channel by itself, without its middle axis of one."""

    def read(self, index: Index) -> np.ndarray:
        return super().read((index[0], slice(0, 1), index[1]))[:, 0]


@dataclass(frozen=True)
class _Mxfp4(Tensor):
    """Experts' matrices in blocks of four-bit numbers. bfloat16 holds their values exactly."""

    scales: Tensor

    def read(self, index: Index) -> np.ndarray:
        experts, rows, columns = index
        blocks = slice(columns.start // _BLOCK, -(-columns.stop // _BLOCK))
        values = np.empty([part.stop - part.start for part in index], jnp.bfloat16)
        for expert, matrix in enumerate(values, experts.start):
            where = (slice(expert, expert + 1), rows, blocks)
            packed = super().read((*where, slice(0, _BLOCK // 2)))[0]
            exponents = self.scales.read(where)[0].astype(np.int32) - _EXPONENT_BIAS
            whole = np.ldexp(_FP4_PAIRS[packed], exponents[..., None, None]).reshape(
                len(matrix), -1
            )
            matrix[:] = whole[:, columns.start % _BLOCK :][:, : matrix.shape[1]]
        return values


def key_of(name: str) -> str:
    """A tensor's name, less the prefixes that depend on the class that saved it."""
    return _PREFIXES.sub("", name)


def tensors_in(files: Sequence[Path]) -> dict[str, Tensor]:
    """By key, from the files' headers alone."""
    tensors: dict[str, Tensor] = {}
    for path in files:
        try:
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    key, part = key_of(name), file.get_slice(name)
                    if key in tensors:
                        raise JaxfidError(f"{path.parent} holds the tensor {name} twice.")
                    tensors[key] = Tensor(path, name, tuple(part.get_shape()), part.get_dtype())
        except SafetensorError as error:
            raise JaxfidError(
                f"{path} is damaged ({first_line(error)}). Download it again."
            ) from None
    for key, tensor in list(tensors.items()):
        of_scales = key.removesuffix("blocks") + "scales"
        if key.endswith(FILTERS) and tensor.shape[1:-1] == (1,):
            channels, _, taps = tensor.shape
            tensors[key] = _Filters(tensor.path, tensor.name, (channels, taps), tensor.dtype)
        elif key.endswith("_blocks") and _is_mxfp4(tensor, tensors.get(of_scales)):
            shape = (*tensor.shape[:2], tensor.shape[2] * _BLOCK)
            tensors[key] = _Mxfp4(tensor.path, tensor.name, shape, "BF16", tensors.pop(of_scales))
    return tensors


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


def stored_name(name: str, config: DecoderConfig) -> str:
    """The key of the tensor that usually holds a weight."""
    return _spellings(name, config)[0].name


def spots_of(config: DecoderConfig) -> dict[str, list[Spot]]:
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


@dataclass(frozen=True)
class Source:
    """The tensors at a weight's spot."""

    spot: Spot
    tensors: Sequence[Tensor]

    def read(self, shape: tuple[int, ...], index: Index) -> np.ndarray:
        """A shard of the weight. `shape` and `index` have their axes in the stored order."""
        spot = self.spot
        bounds = [slice(*part.indices(size)[:2]) for part, size in zip(index, shape, strict=True)]
        tensors = self.tensors[bounds.pop(0)] if spot.stacked else self.tensors
        if spot.outputs is not None:
            wanted = spot.outputs[bounds[spot.output_axis]]
            bounds[spot.output_axis] = slice(int(wanted[0]), int(wanted[-1]) + 1)

        def shard(tensor: Tensor) -> np.ndarray:
            part = tensor.read(tuple(bounds))
            return part if spot.outputs is None else part.take(wanted - wanted[0], spot.output_axis)

        return np.stack(list(map(shard, tensors))) if spot.stacked else shard(tensors[0])


def locate(stored: Mapping[str, Tensor], config: DecoderConfig) -> dict[str, Source]:
    """Matches the tensors to the architecture, and reads none of them."""
    located, folder = {}, next((tensor.path.parent for tensor in stored.values()), "given")
    used = {stored_name("unembedding", config)}  # In a tied model, a copy of the embedding.
    for name, spots in spots_of(config).items():
        spot = next((way for way in spots if way.keys[0] in stored), spots[0])
        if absent := [key for key in spot.keys if key not in stored]:
            raise JaxfidError(f"The checkpoint {folder} lacks the tensor {absent[0]}.")
        located[name] = Source(spot, [_checked(stored[key], spot.shape) for key in spot.keys])
        used.update(spot.keys)
    if extra := [t.name for key, t in stored.items() if not (key in used or _idle(key, config))]:
        raise JaxfidError(
            f"The checkpoint {folder} has tensors that a {config.family} model does "
            f"not: {listed(extra, 4)}. {USE_TRANSFORMERS}"
        )
    return located


def read_safetensors(
    tensors: Mapping[str, Tensor], config: DecoderConfig, dtype: str, mesh: Mesh
) -> dict[str, Array]:
    """Each host reads only the shards of its own devices."""
    sources, arrays = locate(tensors, config), {}
    for name, weight in weights_of(config).items():
        source, target = sources[name], placed(weight, dtype, mesh)
        shape, spec = weight.shape, tuple(target.sharding.spec)
        if transposed := source.spot.transposed:
            shape, spec = ((*axes[:-2], axes[-1], axes[-2]) for axes in (shape, spec))
        stored = jax.make_array_from_callback(
            shape, NamedSharding(mesh, PartitionSpec(*spec)), partial(source.read, shape)
        )
        arrays[name] = _arranged(stored, transposed, target).block_until_ready()
    return arrays


def has_own_head(stored: Mapping[str, Tensor], config: DecoderConfig) -> bool:
    """Whether there is an unembedding that is not, in every row, the embedding."""
    head, embedding = (
        stored.get(stored_name(name, config)) for name in ("unembedding", "embedding")
    )
    if head is None or embedding is None:
        return False
    if head.shape != embedding.shape:
        return True
    for start in range(0, head.shape[0], _COMPARED_ROWS):
        rows = (slice(start, min(start + _COMPARED_ROWS, head.shape[0])), slice(0, head.shape[1]))
        first, second = (table.read(rows).astype(np.float32) for table in (head, embedding))
        if not np.array_equal(first, second, equal_nan=True):
            return True
    return False


def _checked(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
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
    return tensor


def _idle(key: str, config: DecoderConfig) -> bool:
    unused = all_families()[config.family].unused
    return bool(NOT_FOR_TEXT.search(key) or (unused and re.search(unused, key)))


@partial(jax.jit, static_argnums=(1, 2))
def _arranged(stored: Array, transposed: bool, target: jax.ShapeDtypeStruct) -> Array:
    array = (stored.mT if transposed else stored).astype(target.dtype)
    return jax.lax.with_sharding_constraint(array, target.sharding)
