"""Chunk sizes that suit the device, and the memory that they need."""

from dataclasses import replace

import jax.numpy as jnp

from jaxfid.engine.tree import Geometry
from jaxfid.models.config import DecoderConfig
from jaxfid.models.sharding import AnyMesh


def geometry_of(chunk: int, platform: str, mesh: AnyMesh) -> Geometry:
    """`chunk` tokens for each device of the `data` axis, rounded up to whole tiles."""
    tile = min(32 if platform == "cpu" else 128, chunk)
    size = -(-chunk // tile) * tile * mesh.shape["data"]
    batch = 16 if platform == "cpu" else max(size // 64, 16)
    return Geometry(size, tile, reads=-(-size // 4 // batch) * batch, batch=batch)


def reading_every_token(geometry: Geometry) -> Geometry:
    """For replies of several tokens, whose readouts would otherwise leave chunks mostly empty."""
    return replace(geometry, reads=-(-geometry.chunk // geometry.batch) * geometry.batch)


def working_bytes(
    config: DecoderConfig, dtype: str, mesh: AnyMesh, geometry: Geometry, length: int
) -> int:
    """An estimate, for each device, of what a pass over prompts of `length` tokens holds."""
    item, layers = jnp.dtype(dtype).itemsize, len(config.layers)
    ways = mesh.shape["model"]
    head_ways = ways if config.kv_heads % ways == 0 else 1
    tokens = geometry.chunk // mesh.shape["data"]
    capacity = geometry.capacity(length + geometry.tile)
    projected = (config.heads + 2 * config.kv_heads) * config.head_size * item // head_ways
    # The next chunk is dispatched while this one is still being read.
    traces = 2 * layers * ((tokens + 2 * capacity) * projected + geometry.reads * config.width * 8)
    scores = (
        4 * tokens * capacity * (2 * config.heads // head_ways + config.heads // config.kv_heads)
    )
    mlp = 4 * tokens * (3 * config.mlp_width // ways + 4 * config.width)
    readout = 4 * geometry.batch * (3 * config.vocabulary + 9 * layers * config.width)
    widened = 4 * config.vocabulary * config.width // ways if item < 4 else 0
    return traces + scores + mlp + readout + widened


def choose_geometry(
    config: DecoderConfig, dtype: str, mesh: AnyMesh, platform: str, length: int, free: int
) -> Geometry:
    """The device's preferred chunk, halved until it fits in half of the `free` bytes."""
    chunk = 1024 if platform == "cpu" else 8192
    while True:
        geometry = geometry_of(chunk, platform, mesh)
        if chunk <= 128 or working_bytes(config, dtype, mesh, geometry, length) <= free // 2:
            return geometry
        chunk //= 2
