"""One sweep of the engine over many jobs: variants in as branches, scores out."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache
from itertools import groupby

import jax
import numpy as np

from jaxfid.core import Job, Readout, Score
from jaxfid.engine.engine import Engine
from jaxfid.engine.tree import Reads
from jaxfid.scorers.local.leaves import ATTENTION, note_on_likeliest, scores_of
from jaxfid.scorers.local.reading import Arrays, Reader, Reading
from jaxfid.scorers.local.tokens import PromptEncoder
from jaxfid.scorers.local.variants import Leaf, Variants
from jaxfid.signals import layers


class Sweep:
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
            yield from scores_of(trunk, list(leaves), self.readout)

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
                leaf.values[layers.LENS_KL.name] = lens_kl
            if end := reading.attention_ends.get(leaf.trunk):
                own = arrays.attention.reshape(len(ATTENTION), -1)[:, max(end - len(path), 0) : end]
                # Before its first segment lie other prompts' values, which no segment sums.
                leaf.trunk.attention = np.zeros((len(own), len(path)), np.float32)
                leaf.trunk.attention[:, -own.shape[1] :] = own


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
