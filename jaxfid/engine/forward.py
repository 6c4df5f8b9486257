"""The forward pass over one chunk.

Each layer is its own call to one compiled program. That compiles in the time of a single layer,
and unlike `lax.scan` it copies no weights. The functions also trace whole under `jax.jit`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from jaxfid.engine.attention import View, attend_reads, attend_tiles, contained, gathered, view_of
from jaxfid.engine.tree import Layout
from jaxfid.models.config import DecoderConfig, LayerKind
from jaxfid.models.decoder import Block, Decoder, Ends, Projections
from jaxfid.models.sharding import AnyMesh, constrained

Tree = TypeVar("Tree")

#: From this many keys on, all tiles' scores together would be the largest array of the pass.
_LONG = 1024


@dataclass(frozen=True)
class Placement:
    """What the compiled programs are specialised to."""

    mesh: AnyMesh
    dtype: str
    batch: int

    def replicated(self, arrays: Tree) -> Tree:
        """Host arrays on every device. Each host holds the same values, so none are sent."""
        sharding = NamedSharding(self.mesh, PartitionSpec())
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, lambda _: x), arrays
        )

    def paced(self, arrays: Tree) -> Tree:
        """Waits for `arrays` on a mesh of CPUs, where XLA can deadlock on many programs at once."""
        if self.mesh.size > 1 and jax.default_backend() == "cpu":
            jax.block_until_ready(arrays)
        return arrays

    def by_heads(self, projections: Projections) -> Projections:
        return Projections(*(constrained(part, self.mesh, "model") for part in projections))

    def rows(self, array: Array, start: Int[Array, ""] | int) -> Array:
        """One batch of a chunk's readouts."""
        return jax.lax.dynamic_slice_in_dim(array, start, self.batch)


class LayerTrace(NamedTuple):
    own: Projections
    path: Projections
    view: View


class Trace(NamedTuple):
    """What a chunk leaves for its readouts. `streams` stops short of the last layer."""

    layers: list[LayerTrace]
    streams: list[Float[Array, "reads states width"]]
    read_slots: Int[Array, " reads"]


class States(NamedTuple):
    """At each readout: the residual after the embedding and every sublayer, and the final
    norm of it after the embedding and every layer."""

    stream: Float[Array, "*rows sublayers width"]
    normalised: Float[Array, "*rows depths width"]


def run_chunk(
    decoder: Decoder, layout: Layout, paths: Sequence[Projections], placement: Placement
) -> tuple[Trace, list[Projections]]:
    """Returns the chunk's trace, and each layer's path for the next chunk."""
    kinds = tuple(dict.fromkeys(decoder.config.layers))
    residual, stream, views = _enter(decoder.ends, layout, kinds, placement)
    trace, carried = Trace([], [stream], jnp.asarray(layout.read_slots)), []
    for index, (block, path) in enumerate(zip(decoder.blocks, paths, strict=True)):
        view = views[kinds.index(decoder.config.layers[index])]
        if index < len(paths) - 1:
            residual, stream, own, onward = _layer(block, residual, path, view, layout, placement)
            trace.streams.append(stream)
        else:  # In the last layer, only the readouts need more than keys and values.
            own, onward = _project(block, residual, path, view, layout, placement)
        trace.layers.append(LayerTrace(own, path, view))
        carried.append(placement.paced(onward))
    return trace, carried


def read_states(decoder: Decoder, trace: Trace, start: int, placement: Placement) -> States:
    """Finish one batch of a chunk's readouts."""
    last = _last_layer(
        decoder.blocks[-1], trace.streams[-1], trace.layers[-1], trace.read_slots, start, placement
    )
    return placement.paced(_states(decoder.ends, trace.streams, last, start, placement))


@partial(jax.jit, static_argnames="placement")
def read_attention(
    layer: LayerTrace,
    read_slots: Int[Array, " reads"],
    paths: Int[Array, "rows capacity"],
    start: int,
    placement: Placement,
) -> Float[Array, "rows heads capacity"]:
    """A batch's attention weights in one layer, ordered by position."""
    _, weights = _attend_batch(layer, read_slots, start, placement)
    return constrained(jnp.take_along_axis(weights, paths[:, None], axis=-1), placement.mesh)


@partial(jax.jit, static_argnames=("config", "capacity", "placement"))
def empty_path(config: DecoderConfig, capacity: int, placement: Placement) -> Projections:
    keys = jnp.zeros((config.kv_heads, capacity, config.head_size), placement.dtype)
    queries = jnp.repeat(keys[:, :, None], config.heads // config.kv_heads, axis=2)
    return placement.by_heads(Projections(queries, keys, keys))


@partial(jax.jit, static_argnames=("capacity", "placement"))
def resized_path(path: Projections, capacity: int, placement: Placement) -> Projections:
    """Positions that are cut off or added lie beyond the next chunk's fork."""
    positions = jnp.minimum(jnp.arange(capacity), path.keys.shape[1] - 1)
    return placement.by_heads(Projections(*(part[:, positions] for part in path)))


@partial(jax.jit, static_argnames=("kinds", "placement"))
def _enter(
    ends: Ends, layout: Layout, kinds: tuple[LayerKind, ...], placement: Placement
) -> tuple[Float[Array, "chunk width"], Float[Array, "reads 1 width"], list[View]]:
    config, mesh = ends.config, placement.mesh
    tokens = jnp.asarray(layout.tokens)
    residual = ends.embed(tokens, jnp.asarray(layout.positions)[: len(tokens)])
    views = [view_of(layout, k, config.head_size, config.heads // config.kv_heads) for k in kinds]
    return (
        constrained(residual, mesh, "data"),
        constrained(residual[layout.read_slots, None], mesh),
        [view._replace(tile_bias=constrained(view.tile_bias, mesh, "data")) for view in views],
    )


@partial(jax.jit, static_argnames="placement")
def _project(
    block: Block,
    residual: Float[Array, "chunk width"],
    path: Projections,
    view: View,
    layout: Layout,
    placement: Placement,
) -> tuple[Projections, Projections]:
    own = contained(block.project(residual, view.rotation, placement.dtype))
    own = Projections(*(constrained(part, placement.mesh, "model", "data") for part in own))
    carry = jnp.asarray(layout.carry)
    onward = Projections(*(gathered(*pair, carry) for pair in zip(own, path, strict=True)))
    return own, placement.by_heads(onward)


@partial(jax.jit, static_argnames="placement")
def _layer(
    block: Block,
    residual: Float[Array, "chunk width"],
    path: Projections,
    view: View,
    layout: Layout,
    placement: Placement,
) -> tuple[Float[Array, "chunk width"], Float[Array, "reads 2 width"], Projections, Projections]:
    own, onward = _project(block, residual, path, view, layout, placement)
    long_on_one_device = len(layout.carry) >= _LONG and placement.mesh.size == 1
    at_once = max(placement.batch // 8, 1) if long_on_one_device else None
    with jax.named_scope("attention"):
        attended = attend_tiles(own, path, jnp.asarray(layout.tile_slots), view.tile_bias, at_once)
    attended = constrained(attended, placement.mesh, "data", "model")
    middle, residual = block.complete(residual, attended, placement.dtype)
    stream = jnp.stack([middle[layout.read_slots], residual[layout.read_slots]], axis=1)
    mesh = placement.mesh
    return constrained(residual, mesh, "data"), constrained(stream, mesh), own, onward


def _attend_batch(
    layer: LayerTrace, read_slots: Int[Array, " reads"], start: int, placement: Placement
) -> tuple[Float[Array, "rows mixed"], Float[Array, "rows heads slots"]]:
    slots, bias = placement.rows(read_slots, start), placement.rows(layer.view.read_bias, start)
    return attend_reads(layer.own, layer.path, slots, bias)


@partial(jax.jit, static_argnames="placement")
def _last_layer(
    block: Block,
    stream: Float[Array, "reads states width"],
    layer: LayerTrace,
    read_slots: Int[Array, " reads"],
    start: int,
    placement: Placement,
) -> Float[Array, "rows 2 width"]:
    attended, _ = _attend_batch(layer, read_slots, start, placement)
    states = block.complete(placement.rows(stream, start)[:, -1], attended, placement.dtype)
    return constrained(jnp.stack(states, axis=1), placement.mesh)


@partial(jax.jit, static_argnames="placement")
def _states(
    ends: Ends,
    streams: list[Float[Array, "reads states width"]],
    last: Float[Array, "rows 2 width"],
    start: int,
    placement: Placement,
) -> States:
    stream = jnp.concatenate([*(placement.rows(part, start) for part in streams), last], axis=1)
    states = States(stream, ends.norm(stream[:, ::2]))
    return States(*(constrained(part, placement.mesh) for part in states))
