"""Experts as grouped products: each expert multiplies only the tokens that are routed to it.

The pairs of a token and an expert are sorted by expert, and cut into *tiles* of one expert each.
No token is ever dropped, however uneven the routing. Each device of `data` routes its own tokens,
and each device of `model` holds a share of every expert's hidden units.

`jax.lax.ragged_dot` would do this in one line, but on a CPU it runs every expert on every token.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxfid.engine.placement import Placement
from jaxfid.models.architecture import Dense
from jaxfid.models.parts.mlp import Bank, Routes, through_experts


class Tiles(NamedTuple):
    """`pairs` are numbered token by token. A number beyond the last pads a tile."""

    experts: Int[Array, "steps members"]
    pairs: Int[Array, "steps members tile"]
    filled: Int[Array, "steps members"]


def sizes(tokens: int, active: int, count: int, platform: str) -> tuple[list[int], int]:
    """The numbers of rows that a tile can be multiplied at, and the tiles of one step."""
    usual = tokens * active / count
    if platform != "cpu":
        # Many small products at once keep an accelerator busy.
        rows = 16
        while rows < min(usual / 2, 512):
            rows *= 2
        return [rows], min(16, count)
    # A CPU pays for every row and for every copy of the weights, so a tile has several lengths.
    grain = min(8 * max(round(usual / 32), 1), 128)
    return [rows for rows in range(grain, 7 * grain, grain) if rows - grain < tokens], 1


def dispatch(
    bank: Bank, kind: Dense, x: Float[Array, "tokens width"], routes: Routes, placement: Placement
) -> Float[Array, "tokens width"]:
    """A `Dispatch`, once it has its `placement`."""

    def mixed(bank: Bank, x: Array, routes: Routes) -> Array:
        outputs = _grouped(bank, kind, x, routes.experts, placement)
        return (routes.shares[..., None] * outputs).sum(1)

    return on_own_units(mixed, kind, PartitionSpec("data"), placement)(bank, x, routes)


def on_own_units(
    mixed: Callable[[Bank, Array, Routes], Array],
    kind: Dense,
    by_token: PartitionSpec,
    placement: Placement,
) -> Callable[[Bank, Array, Routes], Array]:
    """Each device takes its share of the hidden units, and they add up once, after the loop.

    Two loops that hold collectives can start in either order on a mesh of CPUs, and then hang.
    """
    hidden = None if kind.width % placement.mesh.shape["model"] else "model"

    def on_device(bank: Bank, x: Array, routes: Routes) -> Array:
        total = mixed(bank, x, routes)
        return jax.lax.psum(total, hidden) if hidden else total

    widening, second = PartitionSpec(None, None, hidden), PartitionSpec(None, hidden)
    shares = Bank(widening, widening, second, second, second)  # type: ignore[arg-type]
    return placement.each_device(on_device, (shares, by_token, by_token), by_token)


def tiles_of(experts: Int[Array, "tokens active"], count: int, tile: int, members: int) -> Tiles:
    """The tiles that hold any pairs come first."""
    order, loads = jnp.argsort(experts.ravel()), jnp.bincount(experts.ravel(), length=count)
    needed = -(-loads // tile)
    most = min(experts.size // tile + count, experts.size)
    numbers = jnp.arange(-(-most // members) * members).reshape(-1, members)
    owners = (numbers[..., None] >= needed.cumsum()[:-1]).sum(-1)
    skipped = (numbers - (needed.cumsum() - needed)[owners]) * tile
    filled = jnp.clip(loads[owners] - skipped, 0, tile)
    places = ((loads.cumsum() - loads)[owners] + skipped)[..., None] + jnp.arange(tile)
    held = jnp.arange(tile) < filled[..., None]
    return Tiles(owners, jnp.where(held, order.at[places].get(mode="clip"), experts.size), filled)


def _grouped(
    bank: Bank,
    kind: Dense,
    x: Float[Array, "tokens width"],
    experts: Int[Array, "tokens active"],
    placement: Placement,
) -> Float[Array, "tokens active width"]:
    (tokens, active), count = experts.shape, len(bank.gate)
    lengths, members = sizes(tokens, active, count, placement.platform)
    tiles = tiles_of(experts, count, lengths[-1], members)

    def multiplied(rows: int, step: Array) -> Array:
        weights = jax.tree.map(lambda part: part.at[tiles.experts[step]].get(mode="clip"), bank)
        routed = x.at[tiles.pairs[step, :, :rows] // active].get(mode="clip")
        y = through_experts(weights, kind, routed)
        return jnp.pad(y, [(0, 0), (0, lengths[-1] - rows), (0, 0)])

    def add_tiles(step: Array, outputs: Array) -> Array:
        shortest = (tiles.filled[step].max() > jnp.array(lengths)).sum()
        y = jax.lax.switch(shortest, [partial(multiplied, rows) for rows in lengths], step)
        return outputs.at[tiles.pairs[step]].set(y, mode="drop")

    steps, start = tiles.filled.any(1).sum(), jnp.zeros((experts.size, x.shape[1]), jnp.float32)
    return placement.loop(steps, len(tiles.pairs), add_tiles, start).reshape(tokens, active, -1)
