"""Hugging Face safetensors, read shard by shard. An absent or unknown tensor is an error."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxfid.core.errors import JaxfidError, listed
from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.decoder import weights_of
from jaxfid.models.family import USE_TRANSFORMERS, all_families
from jaxfid.models.naming import NOT_FOR_TEXT, Spot, spots_of, stored_name
from jaxfid.models.sharding import placed
from jaxfid.models.tensors import Index, Tensor

_COMPARED_ROWS = 8192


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

        def of(tensor: Tensor) -> np.ndarray:
            part = tensor.read(tuple(bounds))
            return part if spot.outputs is None else part.take(wanted - wanted[0], spot.output_axis)

        return np.stack([of(tensor) for tensor in tensors]) if spot.stacked else of(tensors[0])


def locate(stored: Mapping[str, Tensor], config: DecoderConfig) -> dict[str, Source]:
    """Matches the tensors to the architecture, and reads none of them."""
    located, folder = {}, next((one.path.parent for one in stored.values()), "given")
    used = {stored_name("unembedding", config)}  # In a tied model, a copy of the embedding.
    for name, spots in spots_of(config).items():
        spot = next((one for one in spots if one.keys[0] in stored), spots[0])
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


def read_weights(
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
        first, second = (one.read(rows).astype(np.float32) for one in (head, embedding))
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
    own = all_families()[config.family].unused
    return bool(NOT_FOR_TEXT.search(key) or (own and re.search(own, key)))


@partial(jax.jit, static_argnums=(1, 2))
def _arranged(stored: Array, transposed: bool, target: jax.ShapeDtypeStruct) -> Array:
    array = (stored.mT if transposed else stored).astype(target.dtype)
    return jax.lax.with_sharding_constraint(array, target.sharding)
