"""Chunk sizes that suit the device, and the memory that they need."""

import os
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp

from jaxfid.engine import recurrence, routing
from jaxfid.engine.attention import blocks
from jaxfid.engine.placement import Placement
from jaxfid.engine.tree import Geometry, capacity_for
from jaxfid.models.architecture import (
    Attention,
    DecoderConfig,
    DeltaRule,
    Dense,
    DenseAndExperts,
    Mixer,
    Mlp,
)
from jaxfid.models.sharding import AnyMesh, ways_of, weight_bytes

#: Each takes memory, and XLA still spreads its operations over any further cores.
_MOST_LANES = 4


def chunk_geometry(chunk: int, platform: str, mesh: AnyMesh) -> Geometry:
    """`chunk` tokens for each device of the `data` axis, rounded up to whole tiles."""
    tile, ways = 32 if platform == "cpu" else 128, mesh.shape["data"]
    size = -(-chunk // tile) * tile * ways
    batch = (32 if platform == "cpu" else 128) * ways
    return Geometry(size, tile * ways, probes=-(-size // 8 // batch) * batch, batch=batch)


@dataclass(frozen=True)
class _Pass:
    """The bytes that each part takes on one device, for a chunk of `chunk` tokens in all."""

    width: int
    item: int
    mesh: AnyMesh
    platform: str
    chunk: int
    capacity: int

    @property
    def tokens(self) -> int:
        return self.chunk // self.mesh.shape["data"]

    def mixer(self, kind: Mixer) -> tuple[int, int]:
        """What outlasts the layer, and what it needs while it runs."""
        return self._attention(kind) if isinstance(kind, Attention) else self._recurrence(kind)

    def mlp(self, kind: Mlp) -> int:
        ways = self.mesh.shape["model"]
        if isinstance(kind, Dense):
            return 4 * self.tokens * (3 * kind.width // ways + 4 * self.width)
        if isinstance(kind, DenseAndExperts):
            return self.mlp(kind.dense) + self.mlp(kind.experts)
        lengths, members = routing.sizes(self.tokens, kind.active, kind.count, self.platform)
        hidden = kind.each.width // ways
        step = 4 * members * (3 * hidden * self.width + 3 * lengths[-1] * (hidden + self.width))
        outputs = 4 * self.tokens * self.width * (kind.active + 4)
        return step + outputs + (self.mlp(kind.shared) if kind.shared else 0)

    def _attention(self, kind: Attention) -> tuple[int, int]:
        ways = self.mesh.shape["model"] if kind.kv_heads % self.mesh.shape["model"] == 0 else 1
        heads, capacity = kind.heads // ways, self.capacity
        query = heads * (kind.head_size * self.item + 4)
        key = kind.kv_heads // ways * kind.head_size * self.item
        held = self.tokens * query + (self.chunk + capacity) * key + capacity * (query + 2 * key)
        tile, block, tiles = blocks.sizes(capacity, self.platform)
        return held, 8 * min(self.tokens, tile * tiles) * block * heads

    def _recurrence(self, kind: DeltaRule) -> tuple[int, int]:
        heads = kind.key_heads // ways_of(recurrence.head_axis(kind, self.mesh), self.mesh)
        token = heads * (kind.channels * self.item + 8 * kind.group)
        state = 4 * heads * kind.group * kind.key_size * kind.value_size
        held = self.capacity * token + (self.capacity // recurrence.CELL + 1) * state
        members = recurrence.members_for(self.capacity, self.platform)
        states = 2 * self.chunk // recurrence.CELL + 8 * members
        return held, held + 2 * self.chunk * token + states * state


def working_bytes(
    config: DecoderConfig,
    dtype: str,
    mesh: AnyMesh,
    geometry: Geometry,
    length: int,
    platform: str,
) -> int:
    """An estimate, for each device, of what a pass over prompts of `length` tokens holds."""
    item, layers, probes = jnp.dtype(dtype).itemsize, len(config.layers), geometry.probes
    ways, shares = mesh.shape["model"], mesh.shape["data"]
    sizes = _Pass(config.width, item, mesh, platform, geometry.chunk, capacity_for(length))
    held, scratch = zip(*(sizes.mixer(layer.mixer) for layer in config.layers), strict=True)
    streams = 8 * layers * config.width * probes // shares
    inputs = 4 * layers * sizes.tokens * config.layer_inputs.width if config.layer_inputs else 0
    # The next chunk is dispatched while this one is still being read.
    traces = 2 * (sum(held) + streams + inputs)
    layer = max(scratch) + max(sizes.mlp(layer.mlp) for layer in config.layers)
    logits = 8 * geometry.batch // shares * config.vocabulary // ways
    inner_states = 3 * streams + 8 * layers * config.width * probes
    return traces + max(layer, logits + inner_states)


def choose_geometry(
    config: DecoderConfig, dtype: str, mesh: AnyMesh, platform: str, length: int, free: int
) -> Geometry:
    """The device's preferred chunk, halved until it fits in half of the `free` bytes."""
    chunk = 1024 if platform == "cpu" else 8192
    while True:
        geometry = chunk_geometry(chunk, platform, mesh)
        needed = working_bytes(config, dtype, mesh, geometry, length, platform)
        if chunk <= 128 or needed <= free // 2:
            return geometry
        chunk //= 2


class Memory(NamedTuple):
    """The weights' `dtype`, the chunk, and the bytes that each takes on one device."""

    dtype: str
    geometry: Geometry
    weights: int
    working: int
    free: int


def plan_memory(
    config: DecoderConfig, dtype: str, on: Placement, length: int, free: int, chunk: int | None
) -> Memory:
    weights, shape = weight_bytes(config, dtype, on.mesh), (config, on.dtype, on.mesh)
    # A device with no instructions for bfloat16 widens each matrix as it is used.
    widened = 0 if dtype == "float32" else 4 * config.vocabulary * config.width
    widened //= on.mesh.shape["model"]
    geometry = (
        chunk_geometry(chunk, on.platform, on.mesh)
        if chunk
        else choose_geometry(*shape, on.platform, length, free - weights - widened)
    )
    lane = working_bytes(*shape, geometry, length, on.platform)
    # One lane more than cores keeps them busy while another lane waits for Python.
    wanted = (os.cpu_count() or 1) + 1 if on.platform == "cpu" and on.mesh.size == 1 else 1
    lanes = max(min(wanted, _MOST_LANES, (free - weights - widened) // (2 * lane)), 1)
    return Memory(dtype, replace(geometry, lanes=lanes), weights, lanes * lane + widened, free)
