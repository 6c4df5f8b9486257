"""Mean, max and rollout attention from the ends of many sequences to each of their tokens.

Rollout's last row is a chain of vector-matrix products from the top layer down. The sequences
are cut into blocks, and each layer's weights are rebuilt a few pairs of blocks at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jaxfid.engine.forward import LayerTrace, at_slots, held_queries
from jaxfid.engine.placement import Placement
from jaxfid.models.parts.basic import capped, product

BLOCK = 64


class Wanted(NamedTuple):
    """A sequence's slots. No position before `first` is needed, as nothing flows back from it."""

    path: Int[np.ndarray, " _length"]
    first: int


class Blocks(NamedTuple):
    """Each sequence's blocks end at its last token, and -1 pads their start.

    For each device of `data`, `pairs` has a block of queries and one of keys, in `steps` groups.
    The last block is empty, and pads them.
    """

    slots: Int[np.ndarray, "blocks block"]
    positions: Int[np.ndarray, "blocks block"]
    is_last: Bool[np.ndarray, " blocks"]
    pairs: Int[np.ndarray, "devices groups pairs 2"]
    steps: Int[np.ndarray, " devices"]


class TokenAttention(NamedTuple):
    mean: Float[Array, "blocks block"]
    max: Float[Array, "blocks block"]
    rollout: Float[Array, "blocks block"]


def blocks_of(
    sequences: Sequence[Wanted], chunk: int, placement: Placement
) -> tuple[Blocks, list[int]]:
    """Also returns where each sequence ends, with the blocks laid end to end."""
    counts = np.array([max(-(-(len(path) - first) // BLOCK), 1) for path, first in sequences])
    stops, room = counts.cumsum(), placement.room_for(counts.sum() + 1, 8, usual=chunk // 8)
    slots, positions = np.full((2, room * BLOCK), -1, np.int32)
    for (path, _), count, stop in zip(sequences, counts.tolist(), stops * BLOCK, strict=True):
        kept = min(count * BLOCK, len(path))
        slots[stop - kept : stop] = path[-kept:]
        positions[stop - kept : stop] = np.arange(len(path) - kept, len(path))
    slots, positions = slots.reshape(room, BLOCK), positions.reshape(room, BLOCK)

    # Each block of queries meets itself, and every earlier block of its sequence.
    blocks = np.arange(stops[-1])
    partners = blocks - np.repeat(stops - counts, counts) + 1
    queries = np.repeat(blocks, partners)
    keys = queries - (np.arange(len(queries)) - np.repeat(partners.cumsum() - partners, partners))
    devices = placement.mesh.shape["data"]
    holders = np.where(slots >= chunk, 0, slots // (chunk // devices))
    shares = [np.flatnonzero((holders == device).any(1)[queries]) for device in range(devices)]
    together = 4 if placement.platform == "cpu" else 128
    steps = np.array([-(-len(share) // together) for share in shares], np.int32)
    groups = placement.room_for(steps.max(), 1, usual=chunk // together)
    pairs = np.full((devices, groups * together, 2), room - 1, np.int32)
    for own, share in zip(pairs, shares, strict=True):
        own[: len(share)] = np.stack([queries[share], keys[share]], axis=1)
    is_last = np.isin(np.arange(room), stops - 1)
    pairs = pairs.reshape(devices, groups, together, 2)
    return Blocks(slots, positions, is_last, pairs, steps), (stops * BLOCK).tolist()


def at_the_top(blocks: Blocks) -> np.ndarray:
    """The fields of `TokenAttention` above the top layer: all flow is at each sequence's end."""
    start = np.zeros((len(TokenAttention._fields), *blocks.slots.shape), np.float32)
    start[-1, :, -1] = blocks.is_last
    return start


def descend(
    above: Float[Array, "3 blocks block"],
    layer: LayerTrace,
    blocks: Blocks,
    window: int | None,
    cap: float | None,
    layers: int,
    placement: Placement,
) -> Float[Array, "3 blocks block"]:
    """The fields of `TokenAttention` below one more of the model's attention `layers`."""
    kv_heads, _, group, head_size = layer.own.vectors.shape
    heads = placement.head_axis(kv_heads)
    axes = ("data", heads) if heads else ("data",)
    before = TokenAttention(*above)

    def on_device(flow: Array, layer: LayerTrace, blocks: Blocks) -> tuple[Array, TokenAttention]:
        slots, positions, is_last, (pairs,), (steps,) = blocks
        if layer.sinks is not None:
            # Rollout makes each row add up to one again, without the sinks' share.
            queries, held = held_queries(layer, jnp.asarray(slots))
            sunk = jnp.where(held[..., None], jnp.exp(layer.sinks[:, None] - queries.log_sums), 0)
            flow /= 1 - jax.lax.psum(sunk.sum((0, 3)), axes) / (2 * kv_heads * group)

        def add_pairs(step: Array, sums: TokenAttention) -> TokenAttention:
            rows, columns = pairs[step].T
            queries, held = held_queries(layer, slots[rows])
            distance = positions[rows][:, :, None] - positions[columns][:, None]
            visible = held[..., None] & (positions[columns][:, None] >= 0) & (distance >= 0)
            if window is not None:
                visible &= distance < window
            shape = (-1, len(rows), BLOCK * group)
            vectors = queries.vectors.reshape(*shape, head_size)
            scores = product("hpqe,hpke->hpqk", vectors, at_slots(layer.keys, slots[columns]))
            weights = jnp.exp(capped(scores, cap) - queries.log_sums.reshape(*shape, 1))
            weights = jnp.where(jnp.repeat(visible, group, axis=1), weights, 0)
            sources = jnp.repeat(flow[rows], group, axis=1)
            spread = (weights * sources[..., None]).sum((0, 2))
            at_end = jnp.where(is_last[rows, None, None], weights[:, :, -group:], 0)
            return TokenAttention(
                sums.mean.at[columns].add(at_end.sum((0, 2))),
                sums.max.at[columns].max(at_end.max((0, 2))),
                sums.rollout.at[columns].add(spread),
            )

        zeros = jnp.zeros_like(flow)
        sums = placement.loop(steps, len(pairs), add_pairs, TokenAttention(zeros, zeros, zeros))
        mean, rollout = jax.lax.psum(jnp.stack([sums.mean, sums.rollout]), axes)
        return flow, TokenAttention(mean, jax.lax.pmax(sums.max, axes), rollout)

    whole, by_head, by_device = PartitionSpec(), PartitionSpec(heads), PartitionSpec("data")
    traces = LayerTrace(PartitionSpec(heads, "data"), *[by_head] * 3)  # type: ignore[arg-type]
    tables = Blocks(whole, whole, whole, by_device, by_device)  # type: ignore[arg-type]
    flow, sums = placement.each_device(on_device, (whole, traces, tables), whole)(
        before.rollout, layer, blocks
    )
    below = TokenAttention(
        mean=before.mean + sums.mean / (kv_heads * group * layers),
        max=jnp.maximum(before.max, sums.max),
        rollout=(flow + sums.rollout / (kv_heads * group)) / 2,
    )
    return placement.split(jnp.stack(below))
