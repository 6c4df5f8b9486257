"""Recurrent layers on the token tree. A branch forks from a saved state, and shares its prefix.

A state is far larger than a key and a value, so one is saved only every `CELL` positions of the
path. A *piece* is a run of a chunk's tokens that lie in one cell of one branch. It starts from the
state at the start of its cell, and goes through that cell's earlier tokens again. Cells lie at
fixed positions, so a token's arithmetic does not depend on what its prefix is shared with.

A broken token spoils its own state, and with that just the tokens that come after it.
"""

from collections import defaultdict
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxfid.engine.placement import Placement
from jaxfid.engine.tree import Chunk
from jaxfid.models.architecture import DeltaRule
from jaxfid.models.decoder import Block
from jaxfid.models.parts.delta_rule import DeltaMixer, Signals, advance
from jaxfid.models.sharding import AnyMesh, Axis

CELL = 64


class Path(NamedTuple):
    """What one layer carries from chunk to chunk: by position, and at the start of each cell."""

    signals: Signals
    states: Float[Array, "key_heads cells group key_size value_size"]


class Plan(NamedTuple):
    """The pieces, in `steps` groups of which each needs only the states of earlier groups.

    States have places in a table, which starts with those of the carried path. `slots` cover a
    piece's cell and the convolution's reach before it, with -1 for no token. Of those in the cell,
    `own` keeps the piece's. A slot or a place of -1 is never written.
    """

    slots: Int[np.ndarray, "groups members reach"]
    own: Int[np.ndarray, "groups members cell"]
    sources: Int[np.ndarray, "groups members"]
    targets: Int[np.ndarray, "groups members"]
    steps: Int[np.ndarray, ""]
    #: The places of the states that this chunk adds, and of those on the path that it passes on.
    added: Int[np.ndarray, " added"]
    onward: Int[np.ndarray, " cells"]


def members_for(capacity: int, platform: str) -> int:
    """The pieces that go through together. Few branches of a long prompt fit in a chunk."""
    if platform == "cpu":
        return 1
    return 16 if capacity <= 1024 else 2


def head_axis(kind: DeltaRule, mesh: AnyMesh) -> Axis:
    """Tokens depend on each other, so the heads are split over all devices if they can be."""
    if kind.key_heads % mesh.size == 0:
        return ("model", "data")
    return None if kind.key_heads % mesh.shape["model"] else "model"


def plan(chunk: Chunk, taps: int, placement: Placement) -> Plan:
    positions, lead = chunk.layout.positions[: chunk.used], taps - 1
    starts = np.flatnonzero((np.diff(positions, prepend=-2) != 1) | (positions % CELL == 0))
    path = np.concatenate([np.full(lead, -1), chunk.size + np.arange(chunk.capacity)])
    cells = chunk.capacity // CELL + 1
    places, free = np.arange(cells, dtype=np.int32), cells
    by_cell = defaultdict(list)
    for start, stop in pairwise([*starts.tolist(), chunk.used]):
        first = int(positions[start])
        cell, end, target = first // CELL, first + stop - start, -1
        path[lead + first : lead + end] = range(start, stop)
        if end % CELL == 0:
            places[cell + 1] = target = free
            free += 1
        by_cell[cell].append((path[cell * CELL : lead + end].copy(), first, places[cell], target))

    members = members_for(chunk.capacity, placement.platform)
    groups = [
        pieces[at : at + members]
        for _, pieces in sorted(by_cell.items())
        for at in range(0, len(pieces), members)
    ]
    shape = (placement.room_for(len(groups), 4, usual=chunk.size // members), members)
    slots, own = (np.full((*shape, size), -1, np.int32) for size in (lead + CELL, CELL))
    sources, targets = np.zeros(shape, np.int32), np.full(shape, -1, np.int32)
    for step, group in enumerate(groups):
        for member, (seen, first, source, target) in enumerate(group):
            slots[step, member, : len(seen)] = seen
            own[step, member, first % CELL : len(seen) - lead] = seen[lead + first % CELL :]
            sources[step, member], targets[step, member] = source, target
    room = placement.room_for(free - cells, 4, usual=2 * chunk.size // CELL)
    added = cells + np.arange(room, dtype=np.int32)
    return Plan(slots, own, sources, targets, np.array(len(groups), np.int32), added, places)


def empty_path(kind: DeltaRule, capacity: int, placement: Placement) -> Path:
    by_position = (kind.key_heads, capacity)
    gates = jnp.zeros((*by_position, kind.group), jnp.float32)
    signals = Signals(jnp.zeros((*by_position, kind.channels), placement.dtype), gates, gates)
    shape = (kind.key_heads, capacity // CELL + 1, kind.group, kind.key_size, kind.value_size)
    path = Path(signals, jnp.zeros(shape, jnp.float32))
    return placement.split(path, head_axis(kind, placement.mesh))


def resized_path(path: Path, kind: DeltaRule, capacity: int, placement: Placement) -> Path:
    """Positions that are cut off or added lie beyond the next chunk's fork."""

    def resized(part: Array, size: int) -> Array:
        return part[:, jnp.minimum(jnp.arange(size), part.shape[1] - 1)]

    signals = Signals(*(resized(part, capacity) for part in path.signals))
    path = Path(signals, resized(path.states, capacity // CELL + 1))
    return placement.split(path, head_axis(kind, placement.mesh))


def recur(
    block: Block,
    residual: Float[Array, "chunk width"],
    path: Path,
    plan: Plan,
    carry: Int[Array, " capacity"],
    placement: Placement,
) -> tuple[Float[Array, "chunk mixed"], Path]:
    """A layer up to its recurrence. Also returns the path for the next chunk."""
    mixer, size = block.mixer, len(residual)
    assert isinstance(mixer, DeltaMixer)
    kind, lead = mixer.kind, mixer.kind.taps - 1
    advance_each = jax.vmap(partial(advance, kind=kind), (1, 1, 1, 0, None), 1)

    def on_device(own: Signals, path: Path, weights: Array, plan: Plan, carry: Array) -> tuple:
        signals = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), own, path.signals)

        def add_pieces(step: Array, before: tuple[Array, Array]) -> tuple[Array, Array]:
            (mixed, table), (earlier, slots) = before, jnp.split(plan.slots[step], [lead], axis=1)
            outputs, states = advance_each(
                table[:, plan.sources[step]],
                jnp.where(earlier[..., None] >= 0, signals.inputs[:, earlier], 0),
                jax.tree.map(lambda part: part[:, slots], signals),
                slots >= 0,
                weights,
            )
            outputs = jnp.moveaxis(outputs, 0, 2).astype(mixed.dtype)
            return (
                mixed.at[plan.own[step]].set(outputs, mode="drop", wrap_negative_indices=False),
                table.at[:, plan.targets[step]].set(
                    states, mode="drop", wrap_negative_indices=False
                ),
            )

        table = jnp.pad(path.states, [(0, 0), (0, len(plan.added)), (0, 0), (0, 0), (0, 0)])
        mixed = jnp.zeros((size, len(table), kind.group, kind.value_size), placement.dtype)
        with jax.named_scope("recurrence"):
            steps = jnp.asarray(plan.steps)
            mixed, table = placement.loop(steps, len(plan.slots), add_pieces, (mixed, table))
        onward = Path(jax.tree.map(lambda part: part[:, carry], signals), table[:, plan.onward])
        return mixed.reshape(size, -1), onward

    heads, whole = head_axis(kind, placement.mesh), PartitionSpec()
    by_head = PartitionSpec(heads)
    own = mixer.project(block.mixer_input(residual), placement.dtype)
    mixed, onward = placement.each_device(
        on_device, (by_head, by_head, by_head, whole, whole), (PartitionSpec(None, heads), by_head)
    )(own, path, mixer.filter, plan, carry)
    return placement.split(mixed, "data", placement.head_axis(kind.key_heads)), onward
