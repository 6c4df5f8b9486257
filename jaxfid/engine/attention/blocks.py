"""Attention in portable XLA, whose cost follows the depth of the tree, forwards and backwards.

Each *tile* of consecutive tokens lists the slots that it sees. It copies their keys side by side,
a block at a time, and takes them under a running softmax.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxfid.engine.attention.mask import HIDDEN, Attended, Mask
from jaxfid.engine.placement import Placement
from jaxfid.engine.tape import KEPT
from jaxfid.models.parts.attention import Projections
from jaxfid.models.parts.basic import capped, product, rounded


class Plan(NamedTuple):
    """Tiles go through in batches. Only a batch's first `steps` blocks hold any slot but -1."""

    slots: Int[Array, "*batches tiles blocks block"]
    steps: Int[Array, "*batches"]


class _Block(NamedTuple):
    keys: Float[Array, "tiles kv_heads block head_size"]
    values: Float[Array, "tiles kv_heads block head_size"]
    bias: Float[Array, "tiles 1 queries block"]


class _Running(NamedTuple):
    peak: Float[Array, "tiles kv_heads queries 1"]
    total: Float[Array, "tiles kv_heads queries 1"]
    mixed: Float[Array, "tiles kv_heads queries head_size"]


def sizes(capacity: int, platform: str) -> tuple[int, int, int]:
    """The tokens of a tile, the keys of a block, and the tiles of a batch."""
    if platform != "cpu":
        # Equal blocks of at most 1,024 keys, which leave none of the longest list unused.
        blocks = -(-(capacity + 128) // 1024)
        return 128, -(-(capacity + 128) // (64 * blocks)) * 64, 64
    # Small blocks follow a short path closely, and their scores stay in a core's own cache.
    # On a long one, larger blocks save steps.
    side = 64 if capacity <= 512 else 128 if capacity <= 4096 else 256
    return side, side, 1


def plan(mask: Mask, capacity: int, placement: Placement) -> Plan:
    tile, block, together = sizes(capacity, placement.platform)
    tile = math.gcd(tile, len(mask.tokens.slot))
    blocks = -(-(capacity + tile) // block)
    slots, counts = mask.listed(tile, blocks * block)
    steps = -(-counts.reshape(-1, math.gcd(together, len(counts))) // block)
    return Plan(slots.reshape(*steps.shape, blocks, block), steps.max(-1))


def attend(
    projections: Projections,
    mask: Mask,
    plan: Plan,
    placement: Placement,
    cap: float | None = None,
) -> Attended:
    block_at = _blocks(projections, mask, plan)

    def of_batch(batch: tuple[Array, Array]) -> tuple[Array, Array]:
        number, queries = batch

        def add_block(step: Array, before: _Running) -> _Running:
            block = block_at(number, step)
            scores = _scores(queries, block, cap)
            peak = jnp.maximum(before.peak, scores.max(-1, keepdims=True))
            mixed, total = _weighed(scores - peak, block)
            kept = jnp.exp(before.peak - peak)
            return _Running(peak, kept * before.total + total, kept * before.mixed + mixed)

        zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
        start = _Running(zeros + HIDDEN, zeros, jnp.zeros(queries.shape, jnp.float32))
        peak, total, mixed = placement.loop(
            plan.steps[number], plan.slots.shape[2], add_block, start
        )
        return mixed * (1 / total), peak + jnp.log(total)

    queries = projections.queries
    found = jax.lax.map(of_batch, (jnp.arange(len(plan.steps)), _by_tile(queries, plan)))
    mixed, log_sums = (_by_head(part, queries) for part in found)
    return Attended(mixed, log_sums[..., 0])


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def differentiable(
    projections: Projections,
    seen: Float[Array, " slots"],
    mask: Mask,
    plan: Plan,
    placement: Placement,
    cap: float | None,
) -> Attended:
    """`attend`, with a gradient. `seen` is a factor on each key's weight, and must be all ones."""
    return _forwards(projections, seen, mask, plan, placement, cap)[0]


def _forwards(
    projections: Projections,
    seen: Array,
    mask: Mask,
    plan: Plan,
    placement: Placement,
    cap: float | None,
) -> tuple[Attended, Any]:
    forwards = partial(attend, placement=placement, cap=cap)
    attended = checkpoint_name(_on_own_heads(forwards, projections, mask, plan, placement), KEPT)
    return attended, (projections, mask, plan, attended)


def _backwards(placement: Placement, cap: float | None, kept: Any, slope: Attended) -> Any:
    projections, mask, plan, attended = kept
    backwards = partial(_slopes, placement=placement, cap=cap)
    by_head = (projections, attended, slope)
    of_projections, of_seen = _on_own_heads(backwards, by_head, mask, plan, placement)
    return of_projections, of_seen.sum(0), None, None


def _on_own_heads(
    function: Callable[..., Any], by_head: Any, mask: Mask, plan: Plan, placement: Placement
) -> Any:
    """Left to itself, XLA would send every block of keys between the devices."""
    heads = PartitionSpec(placement.head_axis(len(jax.tree.leaves(by_head)[0])))
    whole = PartitionSpec()
    return placement.each_device(function, (heads, whole, whole), heads)(by_head, mask, plan)


def _slopes(
    by_head: Any, mask: Mask, plan: Plan, placement: Placement, cap: float | None
) -> tuple[Projections, Float[Array, "kv_heads slots"]]:
    """Rebuilds each block's weights from the log-sums, so that it holds one block at a time."""
    projections, attended, slope = by_head
    block_at = _blocks(projections, mask, plan)

    def of_batch(by_slot: list[Array], batch: list[Array]) -> tuple[list[Array], Array]:
        number, queries, log_sums, *slopes = batch

        def shares(queries: Array, block: _Block, log_seen: Array) -> tuple[Array, Array]:
            return _weighed(_scores(queries, block, cap) + log_seen - log_sums, block)

        def add_block(step: Array, before: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            block = block_at(number, step)
            log_seen = jnp.zeros(block.keys.shape[:-1], jnp.float32)[:, :, None]
            _, pull = jax.vjp(shares, queries, block, log_seen)
            of_queries, of_block, of_seen = pull(tuple(slopes))
            places = _places(projections.keys, plan.slots[number, :, step])
            new = (of_block.keys, of_block.values, of_seen[:, :, 0])
            sums = [old.at[places].add(one) for old, one in zip(before[0], new, strict=True)]
            return sums, before[1] + of_queries

        start = (by_slot, jnp.zeros(queries.shape, jnp.float32))
        return placement.loop(plan.steps[number], plan.slots.shape[2], add_block, start)

    queries, keys, _ = projections
    of_total = slope.log_sums - (slope.mixed * attended.mixed).sum(-1)
    by_query = (queries, attended.log_sums[..., None], slope.mixed, of_total[..., None])
    batches = [jnp.arange(len(plan.steps)), *(_by_tile(part, plan) for part in by_query)]
    zeros = [jnp.zeros(shape, jnp.float32) for shape in (keys.shape, keys.shape, keys.shape[:2])]
    (of_keys, of_values, of_seen), of_queries = jax.lax.scan(of_batch, zeros, batches)
    parts = (_by_head(of_queries, queries), of_keys, of_values)
    return Projections(*(part.astype(keys.dtype) for part in parts)), of_seen


differentiable.defvjp(_forwards, _backwards)


def _blocks(projections: Projections, mask: Mask, plan: Plan) -> Callable[[Array, Array], _Block]:
    """Gives a block by the number of its batch and its step."""
    group, shape = projections.queries.shape[2], (*plan.slots.shape[:2], -1)
    by_query = jax.tree.map(lambda part: jnp.repeat(part, group).reshape(shape), mask.tokens)

    def block_at(number: Array, step: Array) -> _Block:
        slots, own = plan.slots[number, :, step], jax.tree.map(lambda part: part[number], by_query)
        # Selecting the scores, where this adds to them, would take a fifth longer.
        bias = jnp.where(mask.at(slots)._replace(tokens=own).visible, 0.0, HIDDEN)[:, None]
        places = _places(projections.keys, slots)
        keys, values = (part.at[places].get(mode="promise_in_bounds") for part in projections[1:])
        return _Block(keys, values, bias)

    return block_at


def _places(by_head: Array, slots: Int[Array, "tiles block"]) -> tuple[Array, Array]:
    return jnp.arange(len(by_head))[:, None], slots.clip(0)[:, None]


def _scores(queries: Array, block: _Block, cap: float | None) -> Array:
    return capped(product("thqe,thke->thqk", queries, block.keys), cap) + block.bias


def _weighed(log_weights: Array, block: _Block) -> tuple[Array, Array]:
    """The weighted sum of the values, and the sum of the weights."""
    weights = jnp.exp(log_weights)
    mixed = product("thqk,thke->thqe", rounded(weights, block.values.dtype), block.values)
    return mixed, weights.sum(-1, keepdims=True)


def _by_tile(
    part: Float[Array, "kv_heads tokens group size"], plan: Plan
) -> Float[Array, "batches tiles kv_heads queries size"]:
    return jnp.moveaxis(part.reshape(len(part), *plan.slots.shape[:2], -1, part.shape[-1]), 0, 2)


def _by_head(
    part: Float[Array, "batches tiles kv_heads queries size"], queries: Array
) -> Float[Array, "kv_heads tokens group size"]:
    return jnp.moveaxis(part, 2, 0).reshape(*queries.shape[:3], -1)
