"""Attention in portable XLA, whose cost follows the depth of the tree, forwards and backwards.

A *tile* of consecutive tokens lists the slots that it sees, and takes them a block at a time
under a running softmax. Tiles with lists of like length go through together, as a *team*.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxfid.engine.attention.sight import HIDDEN, Attended, Sight, Watchers
from jaxfid.engine.placement import Placement
from jaxfid.engine.tape import KEPT
from jaxfid.models.parts.attention import Projections
from jaxfid.models.parts.basic import capped, product


class Plan(NamedTuple):
    """`slots` is padded with -1, and only the first `steps` blocks of a team hold any."""

    tiles: Int[Array, "*teams members"]
    slots: Int[Array, "*teams members blocks block"]
    steps: Int[Array, "*teams"]


class _Running(NamedTuple):
    peak: Float[Array, "members kv_heads queries 1"]
    total: Float[Array, "members kv_heads queries 1"]
    mixed: Float[Array, "members kv_heads queries head_size"]


def sizes(capacity: int, platform: str) -> tuple[int, int, int]:
    """The tokens of a tile, the keys of a block, and the tiles of a team."""
    if platform != "cpu":
        # Equal blocks of at most 1,024 keys, which leave none of the longest list unused.
        blocks = -(-(capacity + 128) // 1024)
        return 128, -(-(capacity + 128) // (64 * blocks)) * 64, 64
    # Small blocks follow a short path closely, and large ones multiply faster.
    return (32, 64, 16) if capacity <= 512 else (64, 256, 4)


def plan(sight: Sight, capacity: int, placement: Placement) -> Plan:
    tile, block, members = sizes(capacity, placement.platform)
    tile = math.gcd(tile, len(sight.tokens.slot))
    blocks = -(-(capacity + tile) // block)
    slots, counts = sight.listed(tile, blocks * block)
    steps = -(-counts // block)
    tiles = jnp.argsort(steps).reshape(-1, math.gcd(members, len(steps)))
    return Plan(tiles, slots.reshape(-1, blocks, block)[tiles], steps[tiles].max(-1))


def attend(
    projections: Projections,
    sight: Sight,
    plan: Plan,
    placement: Placement,
    cap: float | None = None,
) -> Attended:
    def of_team(team: Plan) -> tuple[Array, Array]:
        queries = _of_tiles(projections.queries, team, plan)

        def add_block(step: Array, before: _Running) -> _Running:
            keys, values, bias = _block(projections, sight, team, step, plan)
            scores = _scores(queries, keys, bias, cap)
            peak = jnp.maximum(before.peak, scores.max(-1, keepdims=True))
            mixed, total = _weighed(scores - peak, values)
            kept = jnp.exp(before.peak - peak)
            return _Running(peak, kept * before.total + total, kept * before.mixed + mixed)

        zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
        start = _Running(zeros + HIDDEN, zeros, jnp.zeros(queries.shape, jnp.float32))
        peak, total, mixed = placement.loop(team.steps, team.slots.shape[1], add_block, start)
        return mixed / total, peak + jnp.log(total)

    shape = projections.queries.shape
    mixed, log_sums = (_in_order(part, plan, shape) for part in jax.lax.map(of_team, plan))
    return Attended(mixed, log_sums[..., 0])


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def differentiable(
    projections: Projections,
    seen: Float[Array, " slots"],
    sight: Sight,
    plan: Plan,
    placement: Placement,
    cap: float | None,
) -> Attended:
    """`attend`, with a gradient. `seen` is a factor on each key's weight, and must be all ones."""
    return attend(projections, sight, plan, placement, cap)


def _forwards(
    projections: Projections,
    seen: Array,
    sight: Sight,
    plan: Plan,
    placement: Placement,
    cap: float | None,
) -> tuple[Attended, Any]:
    attended = checkpoint_name(attend(projections, sight, plan, placement, cap), KEPT)
    return attended, (projections, sight, plan, attended)


def _backwards(placement: Placement, cap: float | None, kept: Any, slope: Attended) -> Any:
    """Rebuilds each block's weights from the log-sums, so that it holds one block at a time."""
    projections, sight, plan, attended = kept
    of_total = slope.log_sums - (slope.mixed * attended.mixed).sum(-1)
    by_query = (projections.queries, attended.log_sums[..., None], slope.mixed, of_total[..., None])

    def of_team(by_slot: Any, team: Plan) -> tuple[Any, Array]:
        queries, log_sums, *slopes = (_of_tiles(part, team, plan) for part in by_query)

        def add_block(step: Array, before: Any) -> Any:
            keys, values, bias = _block(projections, sight, team, step, plan)

            def shares(queries: Array, keys: Array, values: Array, log_seen: Array) -> Any:
                return _weighed(_scores(queries, keys, bias, cap) + log_seen - log_sums, values)

            log_seen = jnp.zeros((*keys.shape[:2], 1, keys.shape[2]), jnp.float32)
            of_queries, *new = jax.vjp(shares, queries, keys, values, log_seen)[1](tuple(slopes))
            new[-1] = new[-1].swapaxes(2, 3)
            slots = team.slots[:, step].clip(0)
            sums = [
                old.at[:, slots].add(part.swapaxes(0, 1).astype(jnp.float32))
                for old, part in zip(before[0], new, strict=True)
            ]
            return sums, before[1] + of_queries

        start = (by_slot, jnp.zeros(queries.shape, jnp.float32))
        return placement.loop(team.steps, team.slots.shape[1], add_block, start)

    *by_head, head_size = projections.keys.shape
    zeros = [jnp.zeros((*by_head, size), jnp.float32) for size in (head_size, head_size, 1)]
    (of_keys, of_values, of_seen), of_queries = jax.lax.scan(of_team, zeros, plan)
    parts = (_in_order(of_queries, plan, projections.queries.shape), of_keys, of_values)
    of_projections = Projections(*(part.astype(projections.keys.dtype) for part in parts))
    return of_projections, of_seen.sum((0, 2)), None, None


differentiable.defvjp(_forwards, _backwards)


def _block(
    projections: Projections, sight: Sight, team: Plan, step: Array, plan: Plan
) -> tuple[Array, Array, Float[Array, "members 1 queries block"]]:
    """Its keys and values, and the bias that hides a key."""
    slots, group = team.slots[:, step], projections.queries.shape[2]
    by_tile = (jnp.repeat(part, group).reshape(plan.tiles.size, -1) for part in sight.tokens)
    own = sight.at(slots)._replace(tokens=Watchers(*(part[team.tiles] for part in by_tile)))
    # Selecting the scores, where this adds to them, would take a fifth longer.
    bias = jnp.where(own.visible, 0.0, HIDDEN)[:, None]
    return _taken(projections.keys, slots), _taken(projections.values, slots), bias


def _scores(queries: Array, keys: Array, bias: Array, cap: float | None) -> Array:
    return capped(product("mhqe,mhke->mhqk", queries, keys), cap) + bias


def _weighed(log_weights: Array, values: Array) -> tuple[Array, Array]:
    """The weighted sum of the values, and the sum of the weights."""
    weights = jnp.exp(log_weights)
    mixed = product("mhqk,mhke->mhqe", weights.astype(values.dtype), values)
    return mixed, weights.sum(-1, keepdims=True)


def _of_tiles(
    part: Float[Array, "kv_heads tokens group size"], team: Plan, plan: Plan
) -> Float[Array, "members kv_heads queries size"]:
    return _taken(part.reshape(len(part), plan.tiles.size, -1, part.shape[-1]), team.tiles)


def _in_order(
    part: Float[Array, "teams members kv_heads queries size"], plan: Plan, shape: tuple[int, ...]
) -> Float[Array, "kv_heads tokens group size"]:
    part = part.reshape(-1, *part.shape[2:])[jnp.argsort(plan.tiles.ravel())]
    return part.swapaxes(0, 1).reshape(*shape[:3], -1)


def _taken(by_head: Array, indices: Int[Array, "members *more"]) -> Array:
    """Entries of the second axis, with the members first and the heads next."""
    return by_head.at[:, jnp.maximum(indices, 0)].get(mode="promise_in_bounds").swapaxes(0, 1)
