"""Runs a stream of branches through a decoder.

The programs that a chunk takes depend on the model's layers, and never on how many prompts it
holds. None of them makes the host wait.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxfid.engine import forward, readout, recurrence, rollout
from jaxfid.engine.attention.choice import Choice
from jaxfid.engine.forward import AttentionSpec, Trace
from jaxfid.engine.lanes import in_lanes
from jaxfid.engine.placement import Placement, compiled, flattened
from jaxfid.engine.tree import Branch, Chunk, Geometry, depth_first, pack, padded, require_readable
from jaxfid.models.architecture import Attention, DeltaRule, Mixer
from jaxfid.models.decoder import Decoder, Halves, Unfinished

Result = TypeVar("Result")
Path = forward.Path | recurrence.Path
#: Given a chunk, a layer's number and its input, returns the input that the layer gets.
Hook = Callable[[Chunk, int, Array], Array]

_PORTABLE = Choice("blocks")


class Activations(NamedTuple):
    """At the last token of each sequence.

    `attention` is that of the layers that attend, and is zero beyond a sequence's length.
    """

    logits: Float[np.ndarray, "sequences vocabulary"]
    residuals: Float[np.ndarray, "sequences depths width"]
    attention: Float[np.ndarray, "sequences layers heads longest"]


@dataclass
class Work:
    """What an engine has computed so far. `pairs` are of a token and a key, over all layers."""

    tokens: int = 0
    padding: int = 0
    pairs: int = 0
    dispatches: int = 0
    shapes: set[tuple[int, int]] = field(default_factory=set)

    def add(self, chunk: Chunk, windows: Sequence[int | None]) -> None:
        self.tokens += chunk.used
        self.padding += chunk.size - chunk.used
        self.shapes.add((chunk.size, chunk.capacity))
        depths = chunk.layout.positions[: chunk.used] + 1
        for window in set(windows):
            self.pairs += windows.count(window) * int(depths.clip(0, window).sum())


class Engine:
    def __init__(
        self,
        decoder: Decoder,
        mesh: Mesh,
        arithmetic: str,
        geometry: Geometry,
        attention_choice: Choice = _PORTABLE,
    ) -> None:
        self.decoder, self.geometry, self.attention_choice = decoder, geometry, attention_choice
        self.placement = Placement(mesh, arithmetic, jax.default_backend(), attention_choice.name)
        self.work = Work()
        self.blocks = flattened(decoder.blocks)
        attentions = decoder.config.attentions
        #: The layers whose keys and values later ones use.
        self.lenders = {kind.lender for kind in attentions}
        self.attention_specs = tuple(dict.fromkeys(map(AttentionSpec.of, attentions)))
        scales = (block.scale for block in decoder.blocks)
        self._scales = [scale.get_value() for scale in scales if scale is not None]

    def call(self, program: Callable[..., Result], *arrays: Any, **static: Any) -> Result:
        """Sends a program to the device, and compiles it first if need be."""
        self.work.dispatches += 1
        result = compiled(program, self.placement, **static)(*arrays)
        if self.placement.platform == "cpu" and self.placement.mesh.size > 1:
            # Each waiting collective holds a thread, and those of two programs could take them all.
            jax.block_until_ready(result)
        return result

    def run(
        self, branches: Iterable[Branch], every_layer: bool, before_layer: Hook | None = None
    ) -> Iterator[tuple[Chunk, Trace]]:
        """Each chunk, whose layers may still be running on the device.

        With `every_layer`, probes keep their residuals from all layers, and not just the last.
        """
        config = self.decoder.config
        step = partial(self.layers, every_layer=every_layer, before_layer=before_layer)
        chunks, no_paths = pack(branches, self.geometry), [None] * len(config.layers)
        for chunk, trace in in_lanes(step, chunks, no_paths, self.geometry.lanes):
            self.work.add(chunk, [kind.window for kind in config.attentions])
            yield chunk, trace
            del trace

    def layers(
        self,
        chunk: Chunk,
        paths: Iterable[Path | None],
        hand_on: Callable[[Path], None],
        every_layer: bool,
        before_layer: Hook | None = None,
    ) -> Trace:
        """Takes each layer's path from the chunk before, if any, and hands on that for the next."""
        layers, layout = self.decoder.config.layers, self.placement.replicated(chunk.layout)
        residual, stream, inputs_by_kind, layer_inputs = self.call(
            forward.enter, self.decoder.ends, layout, attention_specs=self.attention_specs
        )
        plans = {
            kind: self.placement.replicated(recurrence.plan(chunk, kind.taps, self.placement))
            for kind in {layer.mixer for layer in layers if isinstance(layer.mixer, DeltaRule)}
        }
        streams, probes = [stream], layout.probe_slots if every_layer else None
        traces, empty = [], cache(partial(self._empty_path, capacity=chunk.capacity))
        lent: dict[int | None, Any] = {}
        for at, (block, layer, path) in enumerate(zip(self.blocks, layers, paths, strict=True)):
            path = self._resized(path, layer.mixer, chunk.capacity) if path else empty(layer.mixer)
            if before_layer:
                residual = before_layer(chunk, at, residual)
            if isinstance(kind := layer.mixer, Attention):
                attention_inputs = inputs_by_kind[
                    self.attention_specs.index(AttentionSpec.of(kind))
                ]
                arrays = (
                    block,
                    residual,
                    path,
                    attention_inputs,
                    layout.carry,
                    lent.get(kind.lender),
                )
                mixed, trace, path, lent[at] = self.call(
                    forward.attend, *arrays, attends=True, lends=at in self.lenders
                )
                traces.append(trace)
            else:
                mixed, path = self.call(
                    recurrence.recur, block, residual, path, plans[kind], layout.carry
                )
            hand_on(path)
            unfinished = Unfinished(residual, mixed, layer_inputs[at] if layer_inputs else None)
            if at < len(layers) - 1:
                residual, kept = self.call(forward.complete, block, unfinished, probes)
                if kept is not None:
                    streams.append(kept)
        last: Unfinished | Halves = unfinished
        if layers[-1].experts:  # Even a few reads would go through most experts' weights.
            last = self.call(forward.finish, block, unfinished)
        last = self.call(forward.leave, last, traces[-1], layout)
        return Trace(traces, streams if every_layer else [], last)

    def log_probs(
        self, chunk: Chunk, trace: Trace, wanted: Int[np.ndarray, "reads wanted"]
    ) -> Float[Array, "rows wanted"]:
        """A row for each of the chunk's reads, and then some that mean nothing."""
        batch, ends = self.geometry.batch, self.decoder.ends
        rows = self.placement.room_for(len(wanted), batch, usual=self.geometry.chunk)
        slots = padded(chunk.read_slots, rows).reshape(-1, batch)
        tokens = np.pad(wanted, [(0, rows - len(wanted)), (0, 0)]).reshape(*slots.shape, -1)
        batches, block = -(-len(wanted) // batch), self.blocks[-1]
        return self.call(readout.log_probs, block, ends, trace.last, slots, tokens, batches)

    def states(self, chunk: Chunk, trace: Trace) -> readout.States:
        """A row for each of the chunk's probes, and then some that mean nothing."""
        few = len(chunk.probes) <= self.geometry.batch
        slots = chunk.layout.probe_slots[: self.geometry.batch if few else None]
        arrays = (trace.last, trace.streams, self._scales, slots)
        return self.call(readout.states, self.blocks[-1], self.decoder.ends, *arrays)

    def token_attention(
        self, chunk: Chunk, trace: Trace, sequences: Sequence[rollout.Wanted]
    ) -> tuple[Float[Array, "3 blocks block"], list[int]]:
        """The fields of `TokenAttention`, and where each sequence ends in them once flattened."""
        blocks, ends = rollout.blocks_of(sequences, chunk.size, self.placement)
        scores: Any = self.placement.replicated(rollout.at_the_top(blocks))
        blocks = self.placement.replicated(blocks)
        kinds = self.decoder.config.attentions
        for layer, kind in zip(reversed(trace.layers), reversed(kinds), strict=True):
            scores = self.call(
                rollout.descend,
                scores,
                layer,
                blocks,
                window=kind.window,
                cap=kind.cap,
                layers=len(kinds),
            )
        return scores, ends

    def __call__(self, sequences: Sequence[Sequence[int]]) -> Activations:
        """Everything at the last token of each sequence, such as a prompt and its ablations."""
        config = self.decoder.config
        branches = [Branch(np.asarray(s, np.int32), tag=i) for i, s in enumerate(sequences)]
        require_readable([branch.tokens for branch in branches], config.context, config.vocabulary)

        count, kinds = len(branches), config.attentions
        result = Activations(
            np.empty((count, config.vocabulary), np.float32),
            np.empty((count, len(config.layers) + 1, config.width), np.float32),
            np.zeros((count, len(kinds), kinds[0].heads, max(map(len, sequences))), np.float32),
        )
        # Equal sequences are computed once, so that their results are equal to the last bit.
        copies: dict[bytes, list[Branch]] = {}
        for branch in branches:
            copies.setdefault(branch.tokens.tobytes(), []).append(branch)
        distinct = depth_first(branches[0].tokens, (same[0] for same in copies.values()))
        for chunk, trace in self.run(distinct, every_layer=True):
            if not chunk.probes:
                continue
            logits, residuals, attention = self._activations(chunk, trace)
            for row, (branch, path) in enumerate(chunk.probes):
                same = [copy.tag for copy in copies[branch.tokens.tobytes()]]
                result.logits[same], result.residuals[same] = logits[row], residuals[row]
                result.attention[same, ..., : len(path)] = attention[row, ..., : len(path)]
        result.attention[np.isnan(result.residuals[:, -1, 0])] = np.nan
        return result

    def _empty_path(self, kind: Mixer, capacity: int) -> Path:
        if isinstance(kind, DeltaRule):
            return self.call(recurrence.empty_path, kind=kind, capacity=capacity)
        return self.call(forward.empty_path, kind=kind, capacity=capacity)

    def _resized(self, path: Path, kind: Mixer, capacity: int) -> Path:
        if jax.tree.leaves(path)[0].shape[1] == capacity:
            return path
        if isinstance(kind, DeltaRule):
            return self.call(recurrence.resized_path, path, kind=kind, capacity=capacity)
        return self.call(forward.resized_path, path, capacity=capacity)

    def _activations(self, chunk: Chunk, trace: Trace) -> Activations:
        states = self.states(chunk, trace)
        outputs = self.call(readout.whole_outputs, self.decoder.ends, states)
        paths = np.zeros((len(states.stream), chunk.capacity), np.int32)
        for row, probe in enumerate(chunk.probes):
            paths[row, : len(probe.path)] = probe.path
        lengths = padded([len(probe.path) for probe in chunk.probes], len(paths), filler=1)
        rows = (
            self.call(
                readout.attention_rows, layer, paths, lengths, window=kind.window, cap=kind.cap
            )
            for layer, kind in zip(trace.layers, self.decoder.config.attentions, strict=True)
        )
        used = len(chunk.probes)
        logits, residuals = (np.asarray(part)[:used] for part in outputs)
        return Activations(logits, residuals, np.stack([np.asarray(r)[:used] for r in rows], 1))
