"""The recurrence and the experts of one prompt's tree, in forms that can be differentiated.

The forward pass loops for as long as it has work, which has no transpose. These loops have fixed
lengths, and compute each step again on the way back, so that they hold one step at a time.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxfid.engine.placement import Placement
from jaxfid.engine.recurrence import CELL
from jaxfid.engine.routing import on_own_units, tiles_of
from jaxfid.engine.tree import Chunk, power_of_two
from jaxfid.models.architecture import Dense
from jaxfid.models.parts.delta_rule import DeltaMixer, Signals, advance
from jaxfid.models.parts.mlp import Bank, Routes, through_experts

_EXPERTS_AT_ONCE = 4


class Cells(NamedTuple):
    """A recurrent layer goes through a tree's trunk, and then through each path from its end.

    Each cell lists the slots that the convolution reaches back to and then its own, or -1.
    `places` give each slot's output among those of all cells.
    """

    trunk: Int[np.ndarray, "cells reach"]
    paths: Int[np.ndarray, "paths path_cells path_reach"]
    places: Int[np.ndarray, " tokens"]


def cells_of(chunk: Chunk, length: int, taps: int) -> Cells:
    """For a chunk whose first `length` tokens lead to all of its others."""
    lead, layout, slots = taps - 1, chunk.layout, np.arange(length, chunk.used)
    ends = slots[layout.until[slots] == slots + 1]
    paths = [slots[(slots <= end) & (layout.until[slots] > end)] for end in ends]
    longest = power_of_two(max(map(len, paths), default=1))
    trunk = np.full(lead + chunk.size, -1)
    trunk[lead : lead + length] = range(length)
    onward = np.full((power_of_two(len(paths)), lead + longest), -1)
    onward[:, :lead] = trunk[length : lead + length]
    places = np.arange(chunk.size)
    for number, path in enumerate(paths):
        onward[number, lead : lead + len(path)] = path
        places[path] = chunk.size + number * longest + np.arange(len(path))

    def in_cells(row: np.ndarray, cell: int) -> np.ndarray:
        starts = np.arange(0, row.shape[-1] - lead, cell)
        return row[..., starts[:, None] + np.arange(lead + cell)]

    return Cells(in_cells(trunk, CELL), in_cells(onward, min(longest, CELL)), places)


def recurrence(mixer: DeltaMixer, signals: Signals, cells: Cells) -> Float[Array, "tokens mixed"]:
    kind, weights = mixer.kind, mixer.filter

    @jax.checkpoint
    def through_cell(state: Array, reach: Array) -> tuple[Array, Array]:
        earlier, slots = jnp.split(reach, [kind.taps - 1])
        before = jnp.where(earlier[:, None] >= 0, signals.inputs[:, earlier], 0)
        own = jax.tree.map(lambda part: part[:, slots], signals)
        outputs, state = advance(state, before, own, slots >= 0, weights, kind)
        return state, outputs.swapaxes(0, 1)

    empty = jnp.zeros((kind.key_heads, kind.group, kind.key_size, kind.value_size), jnp.float32)
    state, trunk = jax.lax.scan(through_cell, empty, cells.trunk)
    paths = jax.lax.map(lambda path: jax.lax.scan(through_cell, state, path)[1], cells.paths)
    width = kind.value_heads * kind.value_size
    return jnp.concatenate([trunk.reshape(-1, width), paths.reshape(-1, width)])[cells.places]


def dispatch(
    bank: Bank, kind: Dense, x: Float[Array, "tokens width"], routes: Routes, placement: Placement
) -> Float[Array, "tokens width"]:
    """The shares of a token's experts have a gradient. The choice of them has none."""
    return on_own_units(partial(_mixed, kind), kind, PartitionSpec(), placement)(bank, x, routes)


def _mixed(
    kind: Dense, bank: Bank, x: Float[Array, "tokens width"], routes: Routes
) -> Float[Array, "tokens width"]:
    (tokens, active), count = routes.experts.shape, len(bank.gate)
    rows = max(tokens * active // count // 2, 8)
    tiles = tiles_of(routes.experts, count, rows, _EXPERTS_AT_ONCE)

    @jax.checkpoint
    def multiplied(step: tuple[Array, Array]) -> Array:
        experts, inputs = step
        return through_experts(jax.tree.map(lambda part: part[experts], bank), kind, inputs)

    owners = tiles.pairs // active
    outputs = jax.lax.map(multiplied, (tiles.experts, x.at[owners].get(mode="clip")))
    shares = routes.shares.ravel().at[tiles.pairs].get(mode="clip")
    return jnp.zeros(x.shape, jnp.float32).at[owners].add(shares[..., None] * outputs, mode="drop")
