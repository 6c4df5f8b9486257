"""Greedy decoding of several prompts at once, with a plain cache for each layer.

Each row of a batch has its own positions, from 0. Padding is written beyond a row's end, where
real tokens overwrite it before they can see it, and it never enters a recurrent state. A layer is
compiled twice for each capacity, which is a power of two: for a stretch of the prompts, and for
one new token.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jaxfid.engine.attention import blocks
from jaxfid.engine.attention.mask import KeyPlaces, Mask, QueryPlaces
from jaxfid.engine.engine import Engine
from jaxfid.engine.forward import AttentionInputs, AttentionSpec, finish
from jaxfid.engine.placement import Placement, flattened
from jaxfid.engine.tree import power_of_two
from jaxfid.models.architecture import Attention, Mixer
from jaxfid.models.decoder import Block, Ends, Unfinished
from jaxfid.models.parts.attention import AttentionMixer, Lent, Projections
from jaxfid.models.parts.delta_rule import DeltaMixer, advance
from jaxfid.runtime import devices

#: Ends a reply whose logits were not finite.
BROKEN = -1

_LEAST_CAPACITY = 128
#: Prompts are sorted by length among this many batches, so that replies still arrive steadily.
_SORTED_BATCHES = 8


class Cache(NamedTuple):
    keys: Float[Array, "rows kv_heads capacity head_size"]
    values: Float[Array, "rows kv_heads capacity head_size"]


class Memory(NamedTuple):
    """A recurrent layer's state, and the latest inputs of its convolution."""

    state: Float[Array, "rows key_heads group key_size value_size"]
    earlier: Float[Array, "rows key_heads lead channels"]


class Span(NamedTuple):
    """A stretch of each row. Its `real` tokens come first."""

    tokens: Int[Array, "rows span"]
    positions: Int[Array, "rows span"]
    real: Bool[Array, "rows span"]


def greedy(
    engine: Engine,
    prompts: Sequence[Int[np.ndarray, " _length"]],
    limits: Sequence[int],
    end_tokens: Collection[int],
) -> Iterator[list[int]]:
    """Each prompt's reply in turn, without its end token. One that reaches its limit was cut."""
    if not prompts:
        return
    lengths = [len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True)]
    rows = _batch_rows(engine, len(prompts), _capacity(max(lengths)))
    batcher = _Batcher(engine, rows, frozenset([*end_tokens, BROKEN]))
    for first in range(0, len(prompts), rows * _SORTED_BATCHES):
        group = range(len(prompts))[first : first + rows * _SORTED_BATCHES]
        order = sorted(group, key=lambda at: -lengths[at])
        replies: dict[int, list[int]] = {}
        for start in range(0, len(order), rows):
            batch = order[start : start + rows]
            written = batcher.replies([prompts[at] for at in batch], [limits[at] for at in batch])
            replies |= dict(zip(batch, written, strict=True))
        yield from (replies[at] for at in group)


class _Batcher:
    def __init__(self, engine: Engine, rows: int, stops: frozenset[int]) -> None:
        self.engine, self.rows, self.stops = engine, rows, stops
        self.mixers = [layer.mixer for layer in engine.decoder.config.layers]
        (self.ends,) = flattened([engine.decoder.ends])

    def replies(
        self, prompts: Sequence[Int[np.ndarray, " _length"]], limits: Sequence[int]
    ) -> list[list[int]]:
        call = self.engine.call
        lengths = (len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True))
        capacity = _capacity(max(lengths))
        caches = [
            call(_empty, kind=kind, rows=self.rows, capacity=capacity) for kind in self.mixers
        ]
        written, last = np.zeros((self.rows, capacity), np.int32), np.zeros(self.rows, np.int32)
        for row, prompt in enumerate(prompts):
            written[row, : len(prompt)], last[row] = prompt, len(prompt) - 1

        span, run = self._span(), partial(self._run, caches=caches, capacity=capacity)
        for start in range(0, last.max(), span):
            run(written[:, start : start + span], np.full_like(last, start), last)

        replies: list[list[int]] = [[] for _ in prompts]
        active = [row for row, limit in enumerate(limits) if limit > 0]
        while active:
            newest = np.take_along_axis(written, last[:, None], 1)
            residual = run(newest, last, last + 1)
            chosen = np.asarray(call(_likeliest, self.ends, residual)).tolist()
            for row in active:
                if chosen[row] == BROKEN or chosen[row] not in self.stops:
                    replies[row].append(chosen[row])
                    last[row] += 1
                    written[row, last[row]] = max(chosen[row], 0)
            active = [
                row
                for row in active
                if chosen[row] not in self.stops and len(replies[row]) < limits[row]
            ]
        return replies

    def _span(self) -> int:
        """How many tokens of each prompt go into one call. It divides any capacity."""
        placement = self.engine.placement
        tokens = (512 if placement.platform == "cpu" else 2048) * placement.mesh.shape["data"]
        return min(1 << (max(tokens // self.rows, 1).bit_length() - 1), _LEAST_CAPACITY)

    def _run(
        self,
        tokens: Int[np.ndarray, "rows span"],
        starts: Int[np.ndarray, " rows"],
        stops: Int[np.ndarray, " rows"],
        caches: list[Any],
        capacity: int,
    ) -> Float[Array, "tokens width"]:
        """The last layer's residuals. Each row's tokens before its stop go into `caches`."""
        engine = self.engine
        positions = starts[:, None] + np.arange(tokens.shape[1], dtype=np.int32)
        # A copy, since the caller writes on while the device may still be reading.
        parts = engine.placement.replicated((tokens.copy(), positions, positions < stops[:, None]))
        span = Span._make(parts)
        residual, layer_inputs, inputs_by_kind = engine.call(
            _enter, self.ends, span, attention_specs=engine.attention_specs, capacity=capacity
        )
        lent: dict[int | None, Lent | None] = {}
        for at, (block, kind) in enumerate(zip(engine.blocks, self.mixers, strict=True)):
            arrays = (caches[at], block, residual, layer_inputs[at] if layer_inputs else None, span)
            if isinstance(kind, Attention):
                attention_inputs = inputs_by_kind[
                    engine.attention_specs.index(AttentionSpec.of(kind))
                ]
                residual, caches[at], lent[at] = engine.call(
                    _attending,
                    *(*arrays, attention_inputs, lent.get(kind.lender)),
                    donated=0,
                    lends=at in engine.lenders,
                )
            else:
                residual, caches[at] = engine.call(_recurring, *arrays, donated=0)
        return residual


def _batch_rows(engine: Engine, count: int, capacity: int) -> int:
    """Batches of even size, whose caches take at most half of the free memory."""
    placement, ways = engine.placement, engine.placement.mesh.shape["data"]

    def row_bytes(part: jax.ShapeDtypeStruct) -> int:
        split = placement.mesh.shape["model"] if placement.head_axis(part.shape[1]) else 1
        return part.size * part.dtype.itemsize // split

    layers = engine.decoder.config.layers
    caches = [_shapes(layer.mixer, 1, capacity, placement.dtype) for layer in layers]
    needed = sum(map(row_bytes, chain.from_iterable(caches)))
    fitting = devices.free_bytes(cast(Mesh, placement.mesh)) // (2 * needed)
    most = max(min(fitting, 8 if placement.platform == "cpu" else 64), 1) * ways
    batches = -(-count // most)
    return -(-count // (batches * ways)) * ways


def _capacity(length: int) -> int:
    return max(power_of_two(length), _LEAST_CAPACITY)


def _shapes(kind: Mixer, rows: int, capacity: int, dtype: str) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Of the fields of a `Cache` or a `Memory`."""
    if isinstance(kind, Attention):
        return (jax.ShapeDtypeStruct((rows, kind.kv_heads, capacity, kind.head_size), dtype),) * 2
    heads = (rows, kind.key_heads)
    return (
        jax.ShapeDtypeStruct((*heads, kind.group, kind.key_size, kind.value_size), jnp.float32),
        jax.ShapeDtypeStruct((*heads, kind.taps - 1, kind.channels), dtype),
    )


def _empty(kind: Mixer, rows: int, capacity: int, placement: Placement) -> Cache | Memory:
    zeros = map(jnp.zeros_like, _shapes(kind, rows, capacity, placement.dtype))
    cache = Cache(*zeros) if isinstance(kind, Attention) else Memory(*zeros)
    return placement.split(cache, "data", "model")


def _enter(
    ends: Ends,
    span: Span,
    attention_specs: tuple[AttentionSpec, ...],
    capacity: int,
    placement: Placement,
) -> tuple[Float[Array, "tokens width"], list[Float[Array, "tokens small"]], list[AttentionInputs]]:
    """Each row is a tree of one branch, whose slots are its positions."""
    tokens, slots = span.tokens.ravel(), jnp.arange(capacity)
    residual = ends.embed(tokens, span.positions.ravel())

    def of_row(positions: Array, window: int | None) -> tuple[Mask, blocks.Plan]:
        queries = QueryPlaces(positions, (positions - (window or capacity) + 1).clip(0))
        mask = Mask(queries, KeyPlaces(slots, slots, jnp.full_like(slots, capacity)))
        return mask, blocks.plan(mask, capacity, placement)

    def inputs_for(spec: AttentionSpec) -> AttentionInputs:
        by_row = jax.vmap(partial(of_row, window=spec.window))(span.positions)
        return AttentionInputs(spec.rotation(span.positions.ravel()), *by_row)

    layer_inputs = ends.layer_inputs(tokens, residual, placement.dtype)
    return placement.split(
        (residual, layer_inputs, [inputs_for(spec) for spec in attention_specs]), "data"
    )


def _attending(
    cache: Cache,
    block: Block,
    residual: Float[Array, "tokens width"],
    layer_input: Float[Array, "tokens small"] | None,
    span: Span,
    attention_inputs: AttentionInputs,
    lent: Lent | None,
    lends: bool,
    placement: Placement,
) -> tuple[Float[Array, "tokens width"], Cache, Lent | None]:
    mixer = block.mixer
    assert isinstance(mixer, AttentionMixer)
    projected = mixer.project(
        block.mixer_input(residual), attention_inputs.rotation, lent, placement.dtype
    )
    queries, *fresh = _by_row(projected, span)

    def written(old: Array, new: Array) -> Array:
        # Padding that is not finite would reach the real tokens, as 0 times NaN.
        new = jnp.where(span.real[:, None, :, None], new, 0)
        write = jax.vmap(partial(jax.lax.dynamic_update_slice_in_dim, axis=1))
        return write(old, new, span.positions[:, 0])

    cache = placement.split(jax.tree.map(written, cache, Cache(*fresh)), "data", "model")
    by_row = PartitionSpec("data")
    by_both = PartitionSpec("data", placement.head_axis(mixer.kind.kv_heads))
    attend = jax.vmap(partial(blocks.attend, placement=placement, cap=mixer.kind.cap))
    attended = placement.each_device(attend, (by_both, by_row, by_row), by_both)(
        Projections(queries, *cache), attention_inputs.mask, attention_inputs.plan
    )
    mixed = jax.vmap(lambda row: row.with_sinks(mixer.sinks).by_token)(attended)
    residual = _finished(block, residual, mixed, layer_input, placement)
    return residual, cache, Lent(projected.keys, projected.values) if lends else None


def _recurring(
    memory: Memory,
    block: Block,
    residual: Float[Array, "tokens width"],
    layer_input: Float[Array, "tokens small"] | None,
    span: Span,
    placement: Placement,
) -> tuple[Float[Array, "tokens width"], Memory]:
    mixer = block.mixer
    assert isinstance(mixer, DeltaMixer)
    signals = _by_row(mixer.project(block.mixer_input(residual), placement.dtype), span)
    advance_each = jax.vmap(partial(advance, weights=mixer.filter, kind=mixer.kind))
    outputs, state = advance_each(*memory, signals, span.real)
    latest = partial(jax.lax.dynamic_slice_in_dim, slice_size=mixer.kind.taps - 1, axis=1)
    inputs = jnp.concatenate([memory.earlier, signals.inputs], axis=2)
    memory = Memory(state, jax.vmap(latest)(inputs, span.real.sum(1)))
    residual = _finished(block, residual, outputs.swapaxes(1, 2), layer_input, placement)
    return residual, placement.split(memory, "data", "model")


def _by_row(parts: Any, span: Span) -> Any:
    """From [heads, tokens, ...] to [rows, heads, span, ...]."""
    return jax.tree.map(
        lambda part: part.reshape(len(part), *span.tokens.shape, *part.shape[2:]).swapaxes(0, 1),
        parts,
    )


def _finished(
    block: Block,
    residual: Float[Array, "tokens width"],
    mixed: Float[Array, "rows span *mixed"],
    layer_input: Float[Array, "tokens small"] | None,
    placement: Placement,
) -> Float[Array, "tokens width"]:
    by_token = placement.split(mixed.reshape(len(residual), -1), "data", "model")
    return finish(block, Unfinished(residual, by_token, layer_input), placement).final


def _likeliest(
    ends: Ends, residual: Float[Array, "rows width"], placement: Placement
) -> Int[Array, " rows"]:
    logits = ends.logits(ends.norm(residual))
    return placement.split(jnp.where(jnp.isfinite(logits.max(-1)), logits.argmax(-1), BROKEN))
