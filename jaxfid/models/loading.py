"""A checkpoint's architecture and its weights on the mesh: from safetensors, or from Orbax."""

from dataclasses import replace
from pathlib import Path

from jax.sharding import Mesh
from jaxtyping import Array

from jaxfid.core.errors import JaxfidError, first_line
from jaxfid.models import lora
from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.checkpoint import ORBAX_FOLDER, Checkpoint
from jaxfid.models.decoder import Decoder, weights_of
from jaxfid.models.family import read_config
from jaxfid.models.sharding import placed
from jaxfid.models.tensors import Tensor, has_own_head, locate, read_safetensors, tensors_in


def load_config(checkpoint: Checkpoint) -> DecoderConfig:
    """As in transformers, a head that differs from the embedding is used, tied or not."""
    folder = checkpoint.folder
    with checkpoint.reading_base():
        config = read_config(folder)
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
    if not checkpoint.is_orbax:
        return read_safetensors(_merged_tensors(checkpoint), config, dtype, mesh)
    import orbax.checkpoint as ocp

    folder = checkpoint.folder / ORBAX_FOLDER
    targets = {name: placed(weight, dtype, mesh) for name, weight in weights_of(config).items()}
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(folder.resolve(), targets)
    except Exception as error:  # Orbax and TensorStore raise many types.
        raise JaxfidError(
            f"Cannot restore {folder}: {first_line(error)} Run command=convert again."
        ) from None


def write_orbax(folder: Path, arrays: dict[str, Array]) -> None:
    """Such a checkpoint restores straight onto any mesh."""
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve(), arrays, force=True)


def load_decoder(checkpoint: Checkpoint, config: DecoderConfig, dtype: str, mesh: Mesh) -> Decoder:
    arrays = read_weights(checkpoint, config, dtype, mesh)
    return Decoder(config, lambda name, _: arrays[name])
