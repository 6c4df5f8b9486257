"""One pass of the engine over many jobs: variants in as branches, scores out."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxfid.core import SPELLINGS, Extra, Job, Readout, Score
from jaxfid.engine import contrast, readout, rollout
from jaxfid.engine.engine import Engine
from jaxfid.engine.forward import Trace
from jaxfid.engine.tree import Chunk, Reads, padded, wanted_width
from jaxfid.scorers.local.tokens import PromptEncoder
from jaxfid.scorers.local.variants import (
    ATTENTION,
    WINDOW,
    Leaf,
    Trunk,
    Variants,
    leaf_scores,
    note_on_likeliest,
)
from jaxfid.signals import internals


class Arrays(NamedTuple):
    """By read, by probe, by original, and by the tokens of `Reading.attention_ends`."""

    log_probs: Any = None
    contrasts: Any = None
    likeliest: Any = None
    attention: Any = None


@dataclass(frozen=True)
class Reading:
    chunk: Chunk
    arrays: Arrays
    attention_ends: dict[Trunk, int]


class Reader:
    """Asks the device for everything that a chunk's reads and probes give.

    It serves one pass, since it keeps the originals that later chunks are compared with.
    """

    def __init__(self, engine: Engine, extras: frozenset[Extra], seed: int) -> None:
        self.engine, self.extras, config = engine, extras, engine.decoder.config
        self.depths = len(config.layers) + 1 if extras & {"layers", "lens_kl"} else 1
        # An original is needed until its window ends, which a chunk's new ones may all follow.
        self.places = WINDOW + engine.geometry.probes + 2
        self.originals = engine.call(
            contrast.no_originals,
            places=self.places,
            depths=self.depths,
            width=config.width,
            spellings=SPELLINGS,
        )
        shape = (contrast.RANDOM_DIRECTIONS, config.width)
        directions = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
        self.random_directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)

    def read(self, chunk: Chunk, trace: Trace) -> Reading:
        """Returns before the device has finished."""
        arrays, ends = Arrays(), {}
        if chunk.reads:
            arrays = Arrays(self._log_probs(chunk, trace))
        if chunk.probes:
            arrays = arrays._replace(contrasts=self._contrasts(chunk, trace))
        probes = {probe.branch.tag: probe.path for probe in chunk.probes}
        originals = {leaf.trunk: path for leaf, path in probes.items() if leaf.is_original}
        if originals:
            arrays = arrays._replace(likeliest=self._likeliest(list(originals)))
        wanted = {
            trunk: rollout.Wanted(path, min(span.start for span in trunk.segments.values()))
            for trunk, path in originals.items()
            if trunk.segments
        }
        if wanted:
            attention, stops = self.engine.token_attention(chunk, trace, list(wanted.values()))
            arrays = arrays._replace(attention=attention)
            ends = dict(zip(wanted, stops, strict=True))
        for array in jax.tree.leaves(arrays):
            array.copy_to_host_async()
        return Reading(chunk, arrays, ends)

    def _log_probs(self, chunk: Chunk, trace: Trace) -> Float[Array, "rows wanted"]:
        leaves: list[Leaf] = [reads.branch.tag for reads in chunk.reads]
        width = max(leaf.trunk.targets.steps.wanted.shape[1] for leaf in leaves)
        wanted = np.zeros((len(chunk.read_slots), wanted_width(width)), np.int32)
        weighing = []
        for reads, leaf in zip(chunk.reads, leaves, strict=True):
            tokens = leaf.trunk.targets.steps.wanted[reads.first : reads.first + reads.size]
            wanted[reads.row : reads.row + reads.size, : tokens.shape[1]] = tokens
            second_time = leaf.probed_apart and reads.branch.probed
            if leaf.is_original and leaf.trunk.targets.weighs_spellings and not second_time:
                weighing.append(reads)
        log_probs = self.engine.log_probs(chunk, trace, wanted)
        if weighing:
            places = np.zeros(len(log_probs), np.int32)
            columns = np.full((len(log_probs), 2, SPELLINGS), -1, np.int32)
            for reads in weighing:
                trunk, rows = reads.branch.tag.trunk, slice(reads.row, reads.row + reads.size)
                places[rows] = self._place(trunk)
                columns[rows] = trunk.targets.direction_columns[reads.first :][: reads.size]
            spellings = self.engine.call(
                contrast.add_spellings, self.originals.spellings, log_probs, places, columns
            )
            self.originals = self.originals._replace(spellings=spellings)
        return log_probs

    def _contrasts(self, chunk: Chunk, trace: Trace) -> dict[str, Array]:
        states = self.engine.states(chunk, trace)
        leaves: list[Leaf] = [probe.branch.tag for probe in chunk.probes]
        rows = len(states.stream)
        is_original = padded([leaf.is_original for leaf in leaves], rows) > 0
        tokens = np.full((rows, 2, SPELLINGS), -1, np.int32)
        for row in np.flatnonzero(is_original):
            tokens[row] = leaves[row].trunk.targets.direction_tokens
        places = padded([self._place(leaf.trunk) for leaf in leaves], rows)
        values, self.originals = self.engine.call(
            contrast.contrast,
            self.engine.decoder.ends,
            states,
            self.originals,
            contrast.Probed(places, is_original, tokens),
            self.random_directions,
            extras=self.extras,
        )
        return values

    def _likeliest(self, trunks: list[Trunk]) -> readout.Likeliest:
        engine, depths = self.engine, self.depths if "lens_kl" in self.extras else 1
        ways = engine.placement.mesh.shape["data"]
        batch = max(engine.geometry.batch // ways // depths, 1) * ways
        room = engine.placement.room_for(len(trunks), batch, usual=engine.geometry.probes)
        rows = padded([self._place(trunk) for trunk in trunks], room).reshape(-1, batch)
        arrays = (engine.decoder.ends, self.originals.normalised, rows, -(-len(trunks) // batch))
        return engine.call(readout.likeliest, *arrays, depths=depths)

    def _place(self, trunk: Trunk) -> int:
        return trunk.number % self.places


class ScoringPass:
    def __init__(self, engine: Engine, encoder: PromptEncoder, readout: Readout, seed: int) -> None:
        self.engine, self.readout = engine, readout
        self.variants = Variants(encoder, readout, engine.decoder.config)
        self.reader = Reader(engine, readout.extras, seed)
        self._text_of = cache(encoder.text_of)

    def scores(self, jobs: Sequence[Job]) -> Iterator[Score]:
        # A chunk's results are fetched while the next one's layers run, so the device never waits.
        waiting = None
        with closing(self.variants.branches(jobs)) as branches:
            for chunk, trace in self.engine.run(branches, every_layer=self.reader.depths > 1):
                yield from self._collect(waiting)
                waiting = self.reader.read(chunk, trace)
                del trace
        yield from self._collect(waiting)

    def _collect(self, reading: Reading | None) -> Iterator[Score]:
        while self.variants.refused:
            yield self.variants.refused.popleft()
        if reading is None:
            return
        arrays = jax.tree.map(np.asarray, reading.arrays)
        self._take_probes(reading, arrays)
        finished = [r.branch.tag for r in reading.chunk.reads if _take_reads(r, arrays.log_probs)]
        for trunk, leaves in groupby(finished, key=lambda leaf: leaf.trunk):
            yield from leaf_scores(trunk, list(leaves), self.readout)

    def _take_probes(self, reading: Reading, arrays: Arrays) -> None:
        originals = 0
        for row, (branch, path) in enumerate(reading.chunk.probes):
            leaf: Leaf = branch.tag
            leaf.values = {name: part[row] for name, part in arrays.contrasts.items()}
            if not leaf.is_original:
                continue
            log_probs, tokens, lens_kl = (part[originals] for part in arrays.likeliest)
            originals += 1
            leaf.note = note_on_likeliest(tokens, log_probs, self._text_of)
            if "lens_kl" in self.readout.extras:
                leaf.values[internals.LENS_KL.name] = lens_kl
            if end := reading.attention_ends.get(leaf.trunk):
                rows = arrays.attention.reshape(len(ATTENTION), -1)[
                    :, max(end - len(path), 0) : end
                ]
                # Before its first segment lie other prompts' values, which no segment sums.
                leaf.trunk.attention = np.zeros((len(rows), len(path)), np.float32)
                leaf.trunk.attention[:, -rows.shape[1] :] = rows


def _take_reads(reads: Reads, log_probs: np.ndarray) -> bool:
    """Gives a leaf its part of a chunk's log-probabilities. Returns whether it now has them all."""
    leaf: Leaf = reads.branch.tag
    steps = leaf.trunk.targets.steps
    if reads.size == len(steps):
        leaf.log_probs = log_probs[reads.row + steps.rows, steps.columns]
    else:
        rows = steps.rows - reads.first
        here = (rows >= 0) & (rows < reads.size)
        leaf.log_probs[here] = log_probs[reads.row + rows[here], steps.columns[here]]
    leaf.unread -= reads.size
    return not leaf.unread
