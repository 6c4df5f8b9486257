"""Attention in portable XLA, whose cost follows the depth of the tree.

A *tile* of consecutive tokens lists the slots that it sees, and takes them a block at a time
under a running softmax. Tiles with lists of like length go through together, as a *team*.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxfid.engine.attention.sight import HIDDEN, Attended, Sight, Watched, Watchers
from jaxfid.engine.placement import Placement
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
        return 128, 128 if capacity <= 512 else 256, 64
    # Small blocks follow a short path closely, and large ones multiply faster.
    return (32, 64, 16) if capacity <= 512 else (64, 256, 4)


def plan(sight: Sight, capacity: int, placement: Placement) -> Plan:
    tokens = len(sight.tokens.slot)
    tile, block, members = sizes(capacity, placement.platform)
    tile = math.gcd(tile, tokens)
    seen = sight.by_tile(tile)
    # A tile sees no more than the path to its first token, and itself.
    blocks = -(-(capacity + tile) // block)
    slots = jax.vmap(lambda row: jnp.flatnonzero(row, size=blocks * block, fill_value=-1))(seen)
    steps = -(-seen.sum(-1) // block)
    tiles = jnp.argsort(steps).reshape(-1, math.gcd(members, len(seen)))
    return Plan(tiles, slots.reshape(-1, blocks, block)[tiles], steps[tiles].max(-1))


def attend(
    projections: Projections,
    sight: Sight,
    plan: Plan,
    placement: Placement,
    cap: float | None = None,
) -> Attended:
    kv_heads, tokens, group, head_size = projections.queries.shape
    count = plan.tiles.size
    by_tile = projections.queries.reshape(kv_heads, count, -1, head_size)
    watchers = [jnp.repeat(part, group).reshape(count, -1) for part in sight.tokens]

    def of_team(team: Plan) -> tuple[Array, Array]:
        queries = _taken(by_tile, team.tiles)
        own = Watchers(*(part[team.tiles] for part in watchers))

        def add_block(step: Array, before: _Running) -> _Running:
            slots = team.slots[:, step]
            watched = Watched(*(jnp.where(slots < 0, 0, part[slots]) for part in sight.slots))
            # Selecting the scores, where this adds to them, would take a fifth longer.
            bias = jnp.where(Sight(own, watched).visible, 0.0, HIDDEN)[:, None]
            scores = product("mhqe,mhke->mhqk", queries, _taken(projections.keys, slots))
            scores = capped(scores, cap) + bias
            peak = jnp.maximum(before.peak, scores.max(-1, keepdims=True))
            weights, kept = jnp.exp(scores - peak), jnp.exp(before.peak - peak)
            values = _taken(projections.values, slots)
            mixed = product("mhqk,mhke->mhqe", weights.astype(values.dtype), values)
            total = kept * before.total + weights.sum(-1, keepdims=True)
            return _Running(peak, total, kept * before.mixed + mixed)

        zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
        start = _Running(zeros + HIDDEN, zeros, jnp.zeros(queries.shape, jnp.float32))
        peak, total, mixed = placement.loop(team.steps, team.slots.shape[1], add_block, start)
        return mixed / total, peak + jnp.log(total)

    def in_order(part: Float[Array, "teams members kv_heads queries size"]) -> Array:
        part = part.reshape(count, *part.shape[2:])[jnp.argsort(plan.tiles.ravel())]
        return part.swapaxes(0, 1).reshape(kv_heads, tokens, group, -1)

    mixed, log_sums = map(in_order, jax.lax.map(of_team, plan))
    return Attended(mixed, log_sums[..., 0])


def _taken(by_head: Array, indices: Int[Array, "members *more"]) -> Array:
    """Entries of the second axis, with the members first and the heads next."""
    return by_head.at[:, jnp.maximum(indices, 0)].get(mode="promise_in_bounds").swapaxes(0, 1)
