"""Packs token sequences into fixed-size chunks, computing each shared prefix once.

Each sequence forks from the one before it at their first differing token, so the stream of
new tokens is a depth-first walk of a tree. Two things follow. Between chunks, only the *path*
from the root to the newest token has to be kept. And the tokens that see a key are consecutive:
they run from the key's own token until the walk leaves its branch.

A *slot* names a key: slots below the chunk's size are its own tokens, and the rest are the
positions of the path that was carried in. A *read* gives the next token's log-probabilities.
A *probe* is a read that gives the model's inner states as well.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxfid.core.errors import JaxfidError

Tokens = Int[np.ndarray, " _length"]


@dataclass(frozen=True)
class Geometry:
    """A chunk's tokens, which come in multiples of `grain`, and the most probes that it holds.

    `batch` reads go through the unembedding together, and `lanes` chunks through the layers.
    """

    chunk: int
    grain: int
    probes: int
    batch: int
    lanes: int = 1


class Reply(NamedTuple):
    """Tokens that follow a sequence and the first `shared` tokens of the reply before."""

    shared: int
    tokens: Tokens


class Branch(NamedTuple):
    """A whole sequence. Its last token is read, and then each token of its replies."""

    tokens: Tokens
    replies: Sequence[Reply] = ()
    probed: bool = True
    tag: Any = None


@dataclass(slots=True)
class Reads:
    """`size` of a branch's reads, from its number `first`. They start at the chunk's read `row`."""

    branch: Branch
    first: int
    size: int
    row: int


class Probe(NamedTuple):
    """`path` holds the slot of each of the branch's tokens."""

    branch: Branch
    path: Int[np.ndarray, " _depth"]


class Layout(NamedTuple):
    """A chunk as the device takes it. Token t sees slot s while since[s] <= t < until[s]."""

    tokens: Int[np.ndarray, " chunk"]
    positions: Int[np.ndarray, " slots"]
    since: Int[np.ndarray, " slots"]
    until: Int[np.ndarray, " slots"]
    carry: Int[np.ndarray, " capacity"]
    probe_slots: Int[np.ndarray, " probes"]


@dataclass(frozen=True)
class Chunk:
    layout: Layout
    reads: list[Reads]
    read_slots: list[int]
    probes: list[Probe]
    used: int

    @property
    def size(self) -> int:
        return len(self.layout.tokens)

    @property
    def capacity(self) -> int:
        return len(self.layout.carry)


def power_of_two(least: int) -> int:
    """The smallest that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()


def wanted_width(tokens: int) -> int:
    """Room for the tokens that one read wants. Few widths occur, so few programs are compiled."""
    return -(-tokens // 32) * 32


def capacity_for(depth: int) -> int:
    """The few path lengths that get compiled: 256, 512, 1024, 2048, 3072, 4096, 6144..."""
    power = max(256, power_of_two(depth))
    return power * 3 // 4 if 2048 < depth <= power * 3 // 4 else power


def require_readable(sequences: Sequence[Tokens], context: int, vocabulary: int) -> None:
    if not sequences or not all(0 < len(tokens) <= context for tokens in sequences):
        raise JaxfidError(f"Give one or more sequences of 1 to {context:,} tokens.")
    if not all(tokens.min() >= 0 and tokens.max() < vocabulary for tokens in sequences):
        raise JaxfidError(f"Token ids must lie between 0 and {vocabulary - 1:,}.")


def shared_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = first[:length] != second[:length]
    at = int(differs.argmax())
    return at if differs[at] else length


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
        length = len(branch.tokens)
        fork = min(shared_length(previous, branch.tokens), length - 1)
        # Tokens are numbered from the first that is read, so earlier ones are negative.
        number = fork - (length - 1)
        runs = [(fork, branch.tokens[fork:]), *((length + n, run) for n, run in branch.replies)]
        for position, run in runs:
            while len(run):
                if filling.full:
                    yield filling.chunk(geometry.chunk)
                    filling = _Filling(geometry, depth=position)
                taken = filling.extend(branch, position, run, number)
                position, run, number = position + taken, run[taken:], number + taken
        previous = branch.tokens
    if filling.used:
        yield filling.chunk(_last_size(filling.used, geometry))


def _last_size(used: int, geometry: Geometry) -> int:
    """The last chunk goes without its empty quarters, which saves a short run from padding."""
    quarter = geometry.chunk // 4
    if not quarter or quarter % geometry.grain:
        return geometry.chunk
    return -(-used // quarter) * quarter


class _Filling:
    """A chunk under construction. `path[:top]` leads to its newest token."""

    def __init__(self, geometry: Geometry, depth: int) -> None:
        self.geometry, self.used, self.top = geometry, 0, depth
        size = geometry.chunk
        self.tokens, self.positions = np.zeros(size, np.int32), np.zeros(size, np.int32)
        self.counting = np.arange(size + depth, dtype=np.int32)
        self.path = padded(self.counting[size:], size + depth)
        self.until = np.zeros(size + depth, np.int32)
        self.reads: list[Reads] = []
        self.read_slots: list[int] = []
        self.probes: list[Probe] = []

    @property
    def full(self) -> bool:
        return self.used == self.geometry.chunk or len(self.probes) == self.geometry.probes

    def extend(self, branch: Branch, position: int, run: Tokens, number: int) -> int:
        """Forks at `position`, and returns how many of the run's tokens fitted."""
        start = self.used
        taken = min(len(run), self.geometry.chunk - start)
        if position < self.top:
            self.until[self.path[position : self.top]] = start
        self.used, self.top = start + taken, position + taken
        self.tokens[start : self.used] = run[:taken]
        self.positions[start : self.used] = self.counting[position : self.top]
        self.path[position : self.top] = self.counting[start : self.used]
        before_first_read = max(-number, 0)
        if (read := taken - before_first_read) > 0:
            if number > 0 and self.reads:
                self.reads[-1].size += read
            else:
                self.reads.append(Reads(branch, max(number, 0), read, len(self.read_slots)))
            self.read_slots += range(self.used - read, self.used)
            if number <= 0 and branch.probed:
                self.probes.append(Probe(branch, self.path[: self.top].copy()))
        return taken

    def chunk(self, size: int) -> Chunk:
        whole, used = self.geometry.chunk, self.used
        capacity = capacity_for(int(self.positions.max()) + 1)
        self.until[self.path[: self.top]] = used
        self.until[used:size] = range(used + 1, size + 1)  # Padding sees itself alone.

        def renumbered(slots: np.ndarray) -> np.ndarray:
            return slots if size == whole else np.where(slots < whole, slots, slots - whole + size)

        layout = Layout(
            tokens=self.tokens[:size],
            positions=np.concatenate([self.positions[:size], np.arange(capacity, dtype=np.int32)]),
            since=padded(self.counting[:size], size + capacity),
            until=np.concatenate([self.until[:size], padded(self.until[whole:], capacity)]),
            carry=padded(renumbered(self.path[: self.top]), capacity),
            probe_slots=padded([probe.path[-1] for probe in self.probes], self.geometry.probes),
        )
        probes = [Probe(branch, renumbered(path)) for branch, path in self.probes]
        return Chunk(layout, self.reads, self.read_slots, probes, used)


def padded(values: Any, size: int, filler: int = 0) -> Int[np.ndarray, " size"]:
    """`values`, and then `filler`."""
    result = np.full(size, filler, np.int32)
    result[: len(values)] = values
    return result
