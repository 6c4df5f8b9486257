"""Runs a stream of branches through a decoder."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from jaxfid.engine import forward, readout
from jaxfid.engine.forward import Placement, States, Trace
from jaxfid.engine.tree import Branch, Geometry, Read, depth_first, pack, padded
from jaxfid.errors import JaxfidError
from jaxfid.models.decoder import Decoder, Projections


class Activations(NamedTuple):
    """At the last token of each sequence. Attention is zero beyond a sequence's length."""

    logits: Float[np.ndarray, "sequences vocabulary"]
    residuals: Float[np.ndarray, "sequences depths width"]
    attention: Float[np.ndarray, "sequences layers heads longest"]


@dataclass(frozen=True)
class Batch:
    """Up to `Geometry.batch` readouts, from number `start` of their chunk. Still on the device."""

    reads: list[Read]
    states: States
    trace: Trace
    start: int


@dataclass
class Work:
    """What an engine has computed so far."""

    tokens: int = 0
    padding: int = 0
    shapes: set[tuple[int, int]] = field(default_factory=set)


class Engine:
    def __init__(self, decoder: Decoder, mesh: Mesh, dtype: str, geometry: Geometry) -> None:
        self.decoder, self.geometry = decoder, geometry
        self.placement = Placement(mesh, dtype, geometry.batch)
        self.work = Work()

    def run(self, branches: Iterable[Branch]) -> Iterator[list[Batch]]:
        """The batches of each chunk. They may still be running on the device."""
        config, placement = self.decoder.config, self.placement
        paths: list[Projections] = []
        for chunk in pack(branches, self.geometry):
            if not paths:
                paths = [forward.empty_path(config, chunk.capacity, placement)] * len(config.layers)
            elif paths[0].keys.shape[1] != chunk.capacity:
                paths = [forward.resized_path(path, chunk.capacity, placement) for path in paths]
            # Staying half a chunk ahead keeps the device busy, and no more paths alive than that.
            jax.block_until_ready(paths[len(paths) // 2])
            layout = placement.replicated(chunk.layout)
            trace, paths = forward.run_chunk(self.decoder, layout, paths, placement)
            self.work.tokens += chunk.used
            self.work.padding += chunk.size - chunk.used
            self.work.shapes.add((chunk.size, chunk.capacity))
            yield [
                Batch(
                    chunk.reads[start : start + placement.batch],
                    forward.read_states(self.decoder, trace, start, placement),
                    trace,
                    start,
                )
                for start in range(0, len(chunk.reads), placement.batch)
            ]
            del trace

    def __call__(self, sequences: Sequence[Sequence[int]]) -> Activations:
        """Everything at the last token of each sequence, such as a prompt and its ablations."""
        config = self.decoder.config
        branches = [Branch(np.asarray(s, np.int32), tag=i) for i, s in enumerate(sequences)]
        if not branches or not all(0 < len(b.tokens) <= config.context for b in branches):
            raise JaxfidError(f"Give one or more sequences of 1 to {config.context:,} tokens.")
        if not all(b.tokens.min() >= 0 and b.tokens.max() < config.vocabulary for b in branches):
            raise JaxfidError(f"Token ids must lie between 0 and {config.vocabulary - 1:,}.")
        count, layers = len(branches), len(config.layers)
        result = Activations(
            np.empty((count, config.vocabulary), np.float32),
            np.empty((count, layers + 1, config.width), np.float32),
            np.zeros((count, layers, config.heads, max(map(len, sequences))), np.float32),
        )
        # Equal sequences are computed once, so that their results are equal to the last bit.
        copies: dict[bytes, list[Branch]] = {}
        for branch in branches:
            copies.setdefault(branch.tokens.tobytes(), []).append(branch)
        distinct = depth_first(branches[0].tokens, (same[0] for same in copies.values()))
        for batches in self.run(distinct):
            for batch in batches:
                logits = np.asarray(readout.logits(self.decoder.ends, batch.states, self.placement))
                residuals, attention = np.asarray(batch.states.normalised), self._attention(batch)
                for row, read in enumerate(batch.reads):
                    same = [branch.tag for branch in copies[read.branch.tokens.tobytes()]]
                    length = len(read.path)
                    result.logits[same], result.residuals[same] = logits[row], residuals[row]
                    result.attention[same, ..., :length] = attention[row, ..., :length]
        return result

    def _attention(self, batch: Batch) -> Float[np.ndarray, "rows layers heads capacity"]:
        trace, placement = batch.trace, self.placement
        paths = np.zeros((placement.batch, trace.layers[0].path.keys.shape[1]), np.int32)
        for row, read in enumerate(batch.reads):
            paths[row] = padded(read.path, paths.shape[1])
        layers = [
            forward.read_attention(layer, trace.read_slots, paths, batch.start, placement)
            for layer in trace.layers
        ]
        return np.stack(layers, axis=1)
