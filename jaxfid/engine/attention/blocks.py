"""Attention in portable XLA, whose cost follows the depth of the tree, forwards and backwards.

Each *tile* of consecutive tokens lists the slots that it sees. It copies their keys side by side,
a block at a time, and takes them under a running softmax. Those that all its tokens see come first.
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

#: A polynomial that is within 9e-8 of 2 ** x between 0 and 1, from its highest power down.
_POWER_OF_TWO = (0.001867129, 0.009017032, 0.055799912, 0.24016445, 0.693151312, 1.0)


class Plan(NamedTuple):
    """Tiles go through in batches. Only a batch's first `steps` blocks hold any slot but -1.

    Every token sees the whole of the first `clear` blocks, which therefore need no mask.
    """

    slots: Int[Array, "*batches tiles blocks block"]
    steps: Int[Array, "*batches"]
    clear: Int[Array, "*batches"] | None


class _Block(NamedTuple):
    keys: Float[Array, "kv_heads tiles block head_size"]
    values: Float[Array, "kv_heads tiles block head_size"]
    bias: Float[Array, "tiles queries block"] | None


class _Running(NamedTuple):
    peak: Float[Array, "kv_heads tiles queries"]
    total: Float[Array, "kv_heads tiles queries"]
    mixed: Float[Array, "kv_heads tiles queries head_size"]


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
    slots, counts, common = mask.listed(tile, blocks * block)
    steps = -(-counts.reshape(-1, math.gcd(together, len(counts))) // block)
    # A second loop repays its compiling only on long paths, and a fixed one would run in full.
    is_long = capacity > 512 and not placement.fixed_loops
    clear = common.reshape(steps.shape).min(-1) // block if is_long else None
    return Plan(slots.reshape(*steps.shape, blocks, block), steps.max(-1), clear)


def attend(
    projections: Projections,
    mask: Mask,
    plan: Plan,
    placement: Placement,
    cap: float | None = None,
) -> Attended:
    block_at = _blocks(projections, mask, plan)
    exp = _quick_exp if placement.platform == "cpu" else jnp.exp

    def of_batch(number: Array) -> tuple[Array, Array]:
        queries = _batch(projections.queries, plan, number)

        def add_block(step: Array, before: _Running, masked: bool = True) -> _Running:
            block = block_at(number, step, masked)
            scores = _scores(queries, block, cap)
            peak = jnp.maximum(before.peak, scores.max(-1))
            mixed, total = _weighed(scores - peak[..., None], block, exp)
            kept = jnp.exp(before.peak - peak)
            return _Running(
                peak, kept * before.total + total, kept[..., None] * before.mixed + mixed
            )

        zeros = jnp.zeros(queries.shape[:-1], jnp.float32)
        running = _Running(zeros + HIDDEN, zeros, jnp.zeros(queries.shape, jnp.float32))
        if plan.clear is None:
            running = placement.loop(plan.steps[number], plan.slots.shape[2], add_block, running)
        else:
            clear = plan.clear[number]
            running = jax.lax.fori_loop(0, clear, partial(add_block, masked=False), running)
            running = jax.lax.fori_loop(clear, plan.steps[number], add_block, running)
        peak, total, mixed = running
        mixed *= (1 / total)[..., None]
        return _by_token(mixed, group), _by_token((peak + jnp.log(total))[..., None], group)

    group = projections.queries.shape[2]
    mixed, log_sums = map(_by_head, jax.lax.map(of_batch, jnp.arange(len(plan.steps))))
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

    def of_batch(by_slot: list[Array], number: Array) -> tuple[list[Array], Array]:
        queries, log_sums, of_mixed, of_total = (_batch(part, plan, number) for part in by_query)

        def shares(queries: Array, block: _Block, log_seen: Array) -> tuple[Array, Array]:
            return _weighed(_scores(queries, block, cap) + log_seen - log_sums, block)

        def add_block(step: Array, before: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            block = block_at(number, step, True)
            log_seen = jnp.zeros(block.keys.shape[:-1], jnp.float32)[:, :, None]
            _, pull = jax.vjp(shares, queries, block, log_seen)
            of_queries, of_block, of_seen = pull((of_mixed, of_total[..., 0]))
            places = _places(projections.keys, plan.slots[number, :, step])
            new = (of_block.keys, of_block.values, of_seen[:, :, 0])
            sums = [old.at[places].add(term) for old, term in zip(before[0], new, strict=True)]
            return sums, before[1] + of_queries

        start = (by_slot, jnp.zeros(queries.shape, jnp.float32))
        sums, of_queries = placement.loop(plan.steps[number], plan.slots.shape[2], add_block, start)
        return sums, _by_token(of_queries, group)

    queries, keys, _ = projections
    group, of_total = queries.shape[2], slope.log_sums - (slope.mixed * attended.mixed).sum(-1)
    by_query = (queries, attended.log_sums[..., None], slope.mixed, of_total[..., None])
    zeros = [jnp.zeros(shape, jnp.float32) for shape in (keys.shape, keys.shape, keys.shape[:2])]
    numbers = jnp.arange(len(plan.steps))
    (of_keys, of_values, of_seen), of_queries = jax.lax.scan(of_batch, zeros, numbers)
    parts = (_by_head(of_queries), of_keys, of_values)
    return Projections(*(part.astype(keys.dtype) for part in parts)), of_seen


differentiable.defvjp(_forwards, _backwards)


def _blocks(projections: Projections, mask: Mask, plan: Plan) -> Callable[..., _Block]:
    """Gives a block by the number of its batch and its step."""
    group, shape = projections.queries.shape[2], (*plan.slots.shape[:2], -1)
    by_query = jax.tree.map(lambda part: jnp.repeat(part, group).reshape(shape), mask.tokens)

    def block_at(number: Array, step: Array, masked: bool) -> _Block:
        slots = plan.slots[number, :, step]
        places = _places(projections.keys, slots)
        keys, values = (part.at[places].get(mode="promise_in_bounds") for part in projections[1:])
        if not masked:
            return _Block(keys, values, None)
        tokens = jax.tree.map(lambda part: part[number], by_query)
        # Selecting the scores, where this adds to them, would take a fifth longer.
        bias = jnp.where(mask.at(slots)._replace(tokens=tokens).visible, 0.0, HIDDEN)
        return _Block(keys, values, bias)

    return block_at


def _places(by_head: Array, slots: Int[Array, "tiles block"]) -> tuple[Array, Array]:
    return jnp.arange(len(by_head))[:, None, None], slots.clip(0)


def _scores(queries: Array, block: _Block, cap: float | None) -> Array:
    scores = capped(product("htqe,htke->htqk", queries, block.keys), cap)
    return scores if block.bias is None else scores + block.bias


def _weighed(
    log_weights: Array, block: _Block, exp: Callable[[Array], Array] = jnp.exp
) -> tuple[Array, Array]:
    """The weighted sum of the values, and the sum of the weights."""
    weights = exp(log_weights)
    mixed = product("htqk,htke->htqe", rounded(weights, block.values.dtype), block.values)
    return mixed, weights.sum(-1)


def _quick_exp(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Of `x` <= 0. XLA's own also guards against overflow, and takes a CPU half as long again."""
    power = x * math.log2(math.e)
    power = jnp.where(power < -127, -127, power)
    whole = jnp.floor(power)
    fraction = jnp.full_like(x, _POWER_OF_TWO[0])
    for coefficient in _POWER_OF_TWO[1:]:
        fraction = fraction * (power - whole) + coefficient
    # Adding 2 ** 23 leaves a whole number in the lowest bits, whence it moves to the exponent.
    return fraction * ((whole + (2**23 + 127)).view(jnp.uint32) << 23).view(jnp.float32)


def _batch(
    part: Float[Array, "kv_heads tokens group size"], plan: Plan, number: Array
) -> Float[Array, "kv_heads tiles queries size"]:
    return part.reshape(len(part), *plan.slots.shape[:2], -1, part.shape[-1])[:, number]


def _by_token(
    part: Float[Array, "kv_heads tiles queries size"], group: int
) -> Float[Array, "tokens kv_heads group size"]:
    """The order in which a layer goes on. A CPU turns one batch far sooner than the whole."""
    return part.reshape(len(part), -1, group, part.shape[-1]).swapaxes(0, 1)


def _by_head(
    part: Float[Array, "batches batch kv_heads group size"],
) -> Float[Array, "kv_heads tokens group size"]:
    return part.reshape(-1, *part.shape[2:]).swapaxes(0, 1)
