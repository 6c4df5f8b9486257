"""Packs token sequences into fixed-size chunks, computing each shared prefix once.

Each sequence forks from the one before it at their first differing token, so the stream of
new tokens is a depth-first walk of a tree. Two things follow. Between chunks, only the *path*
from the root to the newest token has to be kept. And a tile of consecutive tokens can attend
to nothing but the path to its first token, and itself.

A *slot* names a key: slots below the chunk's size are its own tokens, and the rest are the
positions of the path that was carried in.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

Tokens = Int[np.ndarray, " _length"]

_SMALL_CAPACITIES = (192, 256, 320, 384)


@dataclass(frozen=True)
class Geometry:
    """Tokens in a chunk and in a tile, and readouts in a chunk and in a batch."""

    chunk: int
    tile: int
    reads: int
    batch: int

    def capacity(self, keys: int) -> int:
        """The few key counts that get compiled: the small ones, then 512, 768, 1024, 1536..."""
        power = max(512, 1 << (keys - 1).bit_length())
        eighths = (6, 8) if power <= 2048 else (5, 6, 7, 8)
        sizes = (*_SMALL_CAPACITIES, *(power * part // 8 for part in eighths))
        return min(size for size in sizes if size >= keys)


@dataclass(frozen=True)
class Branch:
    """A whole sequence, of which the last `reads` positions are read out."""

    tokens: Tokens
    reads: int = 1
    tag: Any = None


@dataclass(frozen=True)
class Read:
    """One readout. `path` holds the slot of each of its sequence's tokens, itself last."""

    branch: Branch
    ordinal: int
    path: Int[np.ndarray, " depth"]


class Layout(NamedTuple):
    """A chunk as the device takes it. Token t sees slot s while since[s] <= t < until[s]."""

    tokens: Int[np.ndarray, " chunk"]
    positions: Int[np.ndarray, " slots"]
    since: Int[np.ndarray, " slots"]
    until: Int[np.ndarray, " slots"]
    tile_slots: Int[np.ndarray, "tiles capacity"]
    carry: Int[np.ndarray, " capacity"]
    read_slots: Int[np.ndarray, " reads"]


@dataclass(frozen=True)
class Chunk:
    layout: Layout
    reads: list[Read]
    used: int

    @property
    def size(self) -> int:
        return len(self.layout.tokens)

    @property
    def capacity(self) -> int:
        return len(self.layout.carry)


def shared_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if differences.size else length


def depth_first(trunk: Tokens, branches: Iterable[Branch]) -> list[Branch]:
    """The order that shares the most: the latest forks from the trunk first."""
    return sorted(
        branches, key=lambda branch: (-shared_length(trunk, branch.tokens), branch.tokens.tobytes())
    )


def pack(branches: Iterable[Branch], geometry: Geometry) -> Iterator[Chunk]:
    """Exact for any order of branches; the order only decides how much is shared."""
    previous = np.empty(0, np.int32)
    filling = _Filling(geometry, depth=0)
    for branch in branches:
        first_read = len(branch.tokens) - branch.reads
        position = min(shared_length(previous, branch.tokens), first_read)
        filling.fork(position)
        while position < len(branch.tokens):
            if filling.full:
                yield filling.chunk()
                filling = _Filling(geometry, depth=position)
            position = filling.extend(branch, first_read)
        previous = branch.tokens
    if filling.used:
        yield _shortened(filling.chunk(), geometry)


def _shortened(chunk: Chunk, geometry: Geometry) -> Chunk:
    """The last chunk without its empty quarters, which saves a short run from padding."""
    whole, quarter = geometry.chunk, geometry.chunk // 4
    if not quarter or quarter % geometry.tile:
        return chunk
    size, layout = -(-chunk.used // quarter) * quarter, chunk.layout

    def renumbered(slots: np.ndarray) -> np.ndarray:
        return np.where(slots >= whole, slots - (whole - size), slots)

    layout = layout._replace(
        tokens=layout.tokens[:size],
        positions=np.delete(layout.positions, slice(size, whole)),
        since=np.delete(layout.since, slice(size, whole)),
        until=np.delete(layout.until, slice(size, whole)),
        tile_slots=renumbered(layout.tile_slots[: size // geometry.tile]),
        carry=renumbered(layout.carry),
    )
    reads = [replace(read, path=renumbered(read.path)) for read in chunk.reads]
    return Chunk(layout, reads, chunk.used)


class _Filling:
    """A chunk under construction."""

    def __init__(self, geometry: Geometry, depth: int) -> None:
        self.geometry, self.used = geometry, 0
        size = geometry.chunk
        self.tokens, self.positions = np.zeros(size, np.int32), np.zeros(size, np.int32)
        self.path = np.arange(size, size + depth, dtype=np.int32)
        self.until = np.full(size + depth, size, np.int32)
        self.tile_paths: list[np.ndarray] = []
        self.reads: list[Read] = []

    @property
    def full(self) -> bool:
        return self.used == self.geometry.chunk or len(self.reads) == self.geometry.reads

    def fork(self, position: int) -> None:
        self.until[self.path[position:]] = self.used
        self.path = self.path[:position]

    def extend(self, branch: Branch, first_read: int) -> int:
        """Take as much of the branch as fits, and return the position reached."""
        start, tile = len(self.path), self.geometry.tile
        stop = min(
            len(branch.tokens),
            start + self.geometry.chunk - self.used,
            max(start, first_read) + self.geometry.reads - len(self.reads),
        )
        slots = np.arange(self.used, self.used + stop - start, dtype=np.int32)
        self.tokens[slots], self.positions[slots] = branch.tokens[start:stop], range(start, stop)
        self.path = np.concatenate([self.path, slots])
        self.tile_paths += [self.path[:at] for at in range(start + -self.used % tile, stop, tile)]
        self.reads += [
            Read(branch, at - first_read, self.path[: at + 1])
            for at in range(max(start, first_read), stop)
        ]
        self.used += len(slots)
        return stop

    def chunk(self) -> Chunk:
        size, tile = self.geometry.chunk, self.geometry.tile
        capacity = self.geometry.capacity(max(map(len, self.tile_paths)) + tile)
        tile_slots = np.full((size // tile, capacity), -1, np.int32)
        for index, slots in enumerate(tile_slots):
            path = self.tile_paths[index] if index < len(self.tile_paths) else self.path[:0]
            slots[: len(path)] = path
            slots[len(path) : len(path) + tile] = range(index * tile, (index + 1) * tile)
        depths = np.arange(capacity, dtype=np.int32)
        layout = Layout(
            tokens=self.tokens,
            positions=np.concatenate([self.positions, depths]),
            since=np.concatenate([np.arange(size, dtype=np.int32), np.zeros_like(depths)]),
            until=padded(self.until, size + capacity),
            tile_slots=tile_slots,
            carry=padded(self.path, capacity),
            read_slots=padded([read.path[-1] for read in self.reads], self.geometry.reads),
        )
        return Chunk(layout, self.reads, self.used)


def padded(values: Any, size: int) -> Int[np.ndarray, " size"]:
    """The first `size` values, then zeros."""
    result = np.zeros(size, np.int32)
    result[: len(values)] = values[:size]
    return result
