"""Where weights and activations lie on the (`data`, `model`) mesh."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.decoder import weights_of
from jaxfid.models.parts.basic import Weight

AnyMesh = Mesh | AbstractMesh
#: The axes of the mesh that one dimension of an array is split over.
Axis = str | tuple[str, ...] | None


def placed(weight: Weight, dtype: str, mesh: AnyMesh) -> jax.ShapeDtypeStruct:
    """A weight's shape, type and place.

    Matrices split over `model`. Where heads or the vocabulary do not divide evenly, the other
    axis splits instead; failing that too, the matrix is replicated. Every expert is split along
    its hidden units, so each device has the same work however tokens are routed. Vectors stay
    float32.
    """
    spec: list[str | None] = [None] * len(weight.shape)
    if (axis := weight.split_axis) is not None:
        ways = mesh.shape["model"]
        if weight.shape[axis] % (ways * weight.split_unit) == 0:
            spec[axis] = "model"
        elif len(spec) == 2 and weight.shape[1 - axis] % ways == 0:
            spec[1 - axis] = "model"
    return jax.ShapeDtypeStruct(
        weight.shape,
        jnp.dtype(dtype if len(weight.shape) > 1 else "float32"),
        sharding=NamedSharding(mesh, PartitionSpec(*spec)),
    )


def ways_of(axis: Axis, mesh: AnyMesh) -> int:
    names = (axis,) if isinstance(axis, str) else axis or ()
    return math.prod(mesh.shape[name] for name in names)


def constrained(x: Array, mesh: AnyMesh, *axes: Axis) -> Array:
    """`x` with its leading dimensions split over `axes`, wherever they divide evenly."""
    if mesh.size == 1:
        return x
    spec = [
        axis if size % ways_of(axis, mesh) == 0 else None
        for axis, size in zip(axes, x.shape, strict=False)
    ]
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*spec)))


def replicated(array: np.ndarray, mesh: AnyMesh) -> Array:
    """A host array on every device. Each host holds the same values, so none are sent."""
    sharding = NamedSharding(mesh, PartitionSpec())
    return jax.make_array_from_callback(array.shape, sharding, lambda _: array)


def count_parameters(config: DecoderConfig, prefix: str = "") -> int:
    weights = weights_of(config).items()
    return sum(math.prod(weight.shape) for name, weight in weights if name.startswith(prefix))


def active_parameters(config: DecoderConfig) -> int:
    """Those of the layers that one token goes through."""
    total = count_parameters(config, "blocks")
    for layer in config.layers:
        if experts := layer.experts:
            total -= (experts.count - experts.active) * 3 * config.width * experts.each.width
    return total


def weight_bytes(config: DecoderConfig, dtype: str, mesh: AnyMesh) -> int:
    """What the weights take on each device."""
    shapes = (placed(weight, dtype, mesh) for weight in weights_of(config).values())
    return sum(math.prod(s.sharding.shard_shape(s.shape)) * s.dtype.itemsize for s in shapes)
