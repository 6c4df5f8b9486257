"""Decoders with their weights in place: from a checkpoint, at random, or as bare shapes."""

import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from jaxfid.core.errors import JaxfidError, first_line
from jaxfid.models import lora
from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.checkpoint import ORBAX_FOLDER, Checkpoint
from jaxfid.models.decoder import Decoder, weights_of
from jaxfid.models.family import read_config
from jaxfid.models.parts.basic import Weight
from jaxfid.models.sharding import AnyMesh, placed
from jaxfid.models.tensors import Tensor, has_own_head, locate, read_safetensors, tensors_in


def config_of(checkpoint: Checkpoint) -> DecoderConfig:
    """As in transformers, a head that differs from the embedding is used, tied or not."""
    try:
        config = read_config(checkpoint.folder)
    except JaxfidError as error:
        if not checkpoint.base_is_implied:
            raise
        raise JaxfidError(
            f"The adapter {checkpoint.id} names {checkpoint.base.id} as its base. {error} If that "
            f"is a quantised copy, give the original, as {{id:BASE,adapter:{checkpoint.id}}}."
        ) from None
    if checkpoint.is_orbax:
        if checkpoint.adapter:
            raise JaxfidError(
                f"command=convert wrote {checkpoint.base.id}, so it takes no adapter. Give the "
                "checkpoint that it was made from."
            )
        marker = checkpoint.conversion()
        return replace(config, **{k: marker[k] for k in ("tied", "vocabulary") if k in marker})
    if adapter := checkpoint.adapter:
        lora.check_options(adapter)
        config = replace(config, vocabulary=adapter.vocabulary or config.vocabulary)
    if config.tied and checkpoint.at_hand:
        own_head = has_own_head(_merged_tensors(checkpoint), config)
        return replace(config, tied=not own_head)
    return config


def check_tensors(checkpoint: Checkpoint, config: DecoderConfig) -> None:
    if not checkpoint.is_orbax:
        locate(_merged_tensors(checkpoint), config)


def stored_dtype(checkpoint: Checkpoint) -> str:
    """The narrowest type that holds every matrix exactly. Until they are here, the usual one."""
    if checkpoint.is_orbax:
        return str(checkpoint.conversion().get("dtype", "float32"))
    if checkpoint.adapter:
        return "float32"
    tensors = tensors_in(checkpoint.weight_files()).values() if checkpoint.at_hand else ()
    narrow = all(tensor.dtype == "BF16" for tensor in tensors if len(tensor.shape) > 1)
    return "bfloat16" if narrow else "float32"


def _merged_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    tensors = tensors_in(checkpoint.weight_files())
    if checkpoint.adapter is None:
        return tensors
    base = read_config(checkpoint.folder)
    tied = base.tied and not has_own_head(tensors, base)
    return lora.merged(tensors, checkpoint.adapter, replace(base, tied=tied))


def read_weights(
    checkpoint: Checkpoint, config: DecoderConfig, dtype: str, mesh: Mesh
) -> dict[str, Array]:
    if checkpoint.is_orbax:
        return _read_orbax(checkpoint.folder / ORBAX_FOLDER, config, dtype, mesh)
    return read_safetensors(_merged_tensors(checkpoint), config, dtype, mesh)


def write_orbax(folder: Path, arrays: dict[str, Array]) -> None:
    """Such a checkpoint restores straight onto any mesh."""
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve(), arrays, force=True)


def _read_orbax(folder: Path, config: DecoderConfig, dtype: str, mesh: Mesh) -> dict[str, Array]:
    import orbax.checkpoint as ocp

    targets = {name: placed(weight, dtype, mesh) for name, weight in weights_of(config).items()}
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(folder.resolve(), targets)
    except Exception as error:  # Orbax and TensorStore raise many types.
        raise JaxfidError(
            f"Cannot restore {folder}: {first_line(error)} Run command=convert again."
        ) from None


def load_decoder(checkpoint: Checkpoint, config: DecoderConfig, dtype: str, mesh: Mesh) -> Decoder:
    arrays = read_weights(checkpoint, config, dtype, mesh)
    return Decoder(config, lambda name, _: arrays[name])


def abstract_decoder(config: DecoderConfig, dtype: str, mesh: AnyMesh) -> Decoder:
    return Decoder(config, lambda _, weight: placed(weight, dtype, mesh))


def random_weight(
    name: str, weight: Weight, config: DecoderConfig, dtype: str, mesh: Mesh
) -> Array:
    """Seeded by name, with gains of one, so that activations keep a realistic size."""
    is_gain = name.endswith("norm.weight")
    mean = 1 - config.gain_offset if is_gain else 0.0
    return _normal(jnp.uint32(zlib.crc32(name.encode())), mean, placed(weight, dtype, mesh))


@partial(jax.jit, static_argnums=2)
def _normal(seed: Array, mean: float, target: jax.ShapeDtypeStruct) -> Array:
    values = mean + 0.02 * jax.random.normal(jax.random.key(seed), target.shape)
    return jax.lax.with_sharding_constraint(values.astype(target.dtype), target.sharding)
