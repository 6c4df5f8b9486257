"""Attention as one fused Pallas kernel, for TPUs.

Each program takes one head of one tile of tokens. It walks the blocks of consecutive slots that
the tile sees, under a running softmax, so scores never reach the device's main memory.
A CPU can only interpret it, which is slow.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jaxtyping import Array, Int

from jaxfid.engine.attention.mask import HIDDEN, Attended, KeyPlaces, Mask, QueryPlaces, sees
from jaxfid.engine.placement import Placement
from jaxfid.models.parts.attention import Projections
from jaxfid.models.parts.basic import capped

_TILE = 128
#: A program holds all the keys and values of one head.
_MEMORY = 96 << 20


class Plan(NamedTuple):
    """Each tile's blocks, with the `counts` that it sees first."""

    blocks: Int[Array, "tiles blocks"]
    counts: Int[Array, " tiles"]


def plan(mask: Mask, capacity: int, placement: Placement) -> Plan:
    seen = mask.by_tile(math.gcd(_TILE, len(mask.tokens.slot)))
    block = math.gcd(_TILE, seen.shape[1])
    needed = seen.reshape(len(seen), -1, block).any(-1)
    return Plan(jnp.argsort(~needed, axis=-1), needed.sum(-1))


def attend(
    projections: Projections,
    mask: Mask,
    plan: Plan,
    placement: Placement,
    cap: float | None = None,
) -> Attended:
    (queries, keys, values), (tiles, blocks) = projections, plan.blocks.shape
    kv_heads, tokens, group, size = queries.shape
    tile, block = tokens // tiles, keys.shape[1] // blocks

    def of_tile(width: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, None, tile, width), lambda head, at, member: (head, member, at, 0)
        )

    scalars = pl.BlockSpec(memory_space=tpu.SMEM)
    by_token = pl.BlockSpec((tile, 1), lambda head, at, member: (at, 0))
    of_head = pl.BlockSpec((None, blocks, block, size), lambda head, at, member: (head, 0, 0, 0))
    mixed, log_sums = pl.pallas_call(
        partial(_kernel, blocks=blocks, cap=cap),
        out_shape=[
            jax.ShapeDtypeStruct((kv_heads, group, tokens, width), jnp.float32)
            for width in (size, 1)
        ],
        grid=(kv_heads, tiles, group),
        in_specs=[scalars] * 2
        + [(by_token,) * 2, (pl.BlockSpec(),) * 3, of_tile(size)]
        + [of_head] * 2,
        out_specs=[of_tile(size), of_tile(1)],
        compiler_params=tpu.CompilerParams(vmem_limit_bytes=_MEMORY),
        interpret=placement.platform == "cpu",
        name="tree_attention",
    )(
        plan.blocks.ravel(),
        plan.counts,
        tuple(part[:, None] for part in mask.tokens),
        tuple(part.reshape(blocks, 1, block) for part in mask.slots),
        queries.swapaxes(1, 2),
        keys.reshape(kv_heads, blocks, block, size),
        values.reshape(kv_heads, blocks, block, size),
    )
    return Attended(mixed.swapaxes(1, 2), log_sums[..., 0].swapaxes(1, 2))


def _kernel(*references: Any, blocks: int, cap: float | None) -> None:
    order, counts, tokens, slots, queries, keys, values, mixed_out, log_sums_out = references
    at, query, places = pl.program_id(1), queries[...], QueryPlaces(*(part[...] for part in tokens))
    multiply = partial(
        jax.lax.dot_general,
        precision="highest" if query.dtype == jnp.float32 else "default",
        preferred_element_type=jnp.float32,
    )

    def add_block(step: Array, before: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (old_peak, total, mixed), block = before, order[at * blocks + step]
        scores = capped(multiply(query, keys[block], (((1,), (1,)), ((), ()))), cap)
        visible = sees(places, KeyPlaces(*(part[block] for part in slots)))
        scores = jnp.where(visible, scores, HIDDEN)
        peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
        weights, kept = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        added = multiply(weights.astype(query.dtype), values[block], (((1,), (0,)), ((), ())))
        return peak, kept * total + weights.sum(-1, keepdims=True), kept * mixed + added

    zeros = jnp.zeros((len(query), 1), jnp.float32)
    start = (zeros + HIDDEN, zeros, jnp.zeros(query.shape, jnp.float32))
    peak, total, mixed = jax.lax.fori_loop(0, counts[at], add_block, start)
    mixed_out[...], log_sums_out[...] = mixed / total, peak + jnp.log(total)
