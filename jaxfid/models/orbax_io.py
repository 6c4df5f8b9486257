"""Orbax checkpoints, which restore straight onto any mesh."""

from pathlib import Path

import orbax.checkpoint as ocp
from jax.sharding import Mesh
from jaxtyping import Array

from jaxfid.core.errors import JaxfidError, first_line
from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.decoder import weights_of
from jaxfid.models.sharding import placed


def write_weights(folder: Path, arrays: dict[str, Array]) -> None:
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve(), arrays, force=True)


def read_weights(folder: Path, config: DecoderConfig, dtype: str, mesh: Mesh) -> dict[str, Array]:
    targets = {name: placed(weight, dtype, mesh) for name, weight in weights_of(config).items()}
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(folder.resolve(), targets)
    except Exception as error:  # Orbax and TensorStore raise many types.
        raise JaxfidError(
            f"Cannot restore {folder}: {first_line(error)} Run command=convert again."
        ) from None
