"""The programs of the forward pass over one chunk.

Layers of one kind call the same two programs. They compile in the time of a single layer, and
unlike `lax.scan` they copy no weights.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jaxfid.engine import routing
from jaxfid.engine.attention import attention_backend
from jaxfid.engine.attention.mask import Mask, tree_mask
from jaxfid.engine.placement import Placement
from jaxfid.engine.tree import Layout
from jaxfid.models.architecture import Attention, Rope, Rotation
from jaxfid.models.decoder import Block, Ends, Halves, Unfinished
from jaxfid.models.parts.attention import AttentionMixer, Lent, Projections
from jaxfid.models.parts.basic import rounded

#: Far beyond any sound model's. The score of a larger one could outweigh cuDNN's mask, of -2e12.
_LARGEST_KEY = 1e9

_WHOLE, _BY_TOKEN = PartitionSpec(), PartitionSpec("data")
_MASK = Mask(_BY_TOKEN, _WHOLE)  # type: ignore[arg-type]


class AttentionSpec(NamedTuple):
    """All that an attention layer's `AttentionInputs` depends on."""

    rope: Rope | None
    window: int | None
    head_size: int

    @classmethod
    def of(cls, kind: Attention) -> "AttentionSpec":
        return cls(kind.rope, kind.window, kind.head_size)

    def rotation(self, positions: Int[Array, " tokens"]) -> Rotation | None:
        return None if self.rope is None else self.rope.rotation(positions, self.head_size)


class AttentionInputs(NamedTuple):
    """How one kind of layer sees a chunk. It is computed once for all layers of that kind."""

    rotation: Rotation | None
    mask: Mask
    plan: Any


class Queries(NamedTuple):
    """With the keys, these give back any attention weight."""

    vectors: Float[Array, "kv_heads *tokens group head_size"]
    log_sums: Float[Array, "kv_heads *tokens group"]


class Path(NamedTuple):
    """What one layer carries from chunk to chunk, by position."""

    queries: Queries
    keys: Float[Array, "kv_heads capacity head_size"]
    values: Float[Array, "kv_heads capacity head_size"]


class LayerTrace(NamedTuple):
    """The chunk's `own` queries are split over `data`, and every device holds the rest."""

    own: Queries
    carried: Queries
    keys: Float[Array, "kv_heads slots head_size"]
    sinks: Float[Array, "kv_heads 1 group"] | None = None


class Entered(NamedTuple):
    residual: Float[Array, "chunk width"]
    stream: Float[Array, "probes 1 width"]
    inputs_by_kind: list[AttentionInputs]
    layer_inputs: list[Float[Array, "chunk small"]]


class Trace(NamedTuple):
    """What a chunk leaves behind, with `layers` for those that attend.

    `streams` are the probes' residuals before the last layer. Only the tokens that are read need
    the rest of the `last` layer, so it may be left unfinished.
    """

    layers: list[LayerTrace]
    streams: list[Float[Array, "probes _states width"]]
    last: Unfinished | Halves


def empty_path(kind: Attention, capacity: int, placement: Placement) -> Path:
    shape = (kind.kv_heads, capacity, kind.group, kind.head_size)
    queries = Queries(jnp.zeros(shape, placement.dtype), jnp.zeros(shape[:-1], jnp.float32))
    keys = queries.vectors[:, :, 0]
    return placement.split(Path(queries, keys, keys), "model")


def resized_path(path: Path, capacity: int, placement: Placement) -> Path:
    """Positions that are cut off or added lie beyond the next chunk's fork."""
    positions = jnp.minimum(jnp.arange(capacity), path.keys.shape[1] - 1)
    return placement.split(jax.tree.map(lambda part: part[:, positions], path), "model")


def enter(
    ends: Ends, layout: Layout, attention_specs: tuple[AttentionSpec, ...], placement: Placement
) -> Entered:
    tokens = jnp.asarray(layout.tokens)
    positions = placement.split(jnp.asarray(layout.positions)[: len(tokens)])
    residual = placement.split(ends.embed(tokens, positions), "data")

    def plan(mask: Mask) -> Any:
        return attention_backend(placement).plan(mask, len(layout.carry), placement)

    def inputs_for(spec: AttentionSpec) -> AttentionInputs:
        rotation = placement.split(spec.rotation(positions), "data")
        mask = placement.split(tree_mask(layout, spec.window))
        mask = mask._replace(tokens=placement.split(mask.tokens, "data"))
        return AttentionInputs(
            rotation, mask, placement.each_device(plan, (_MASK,), _BY_TOKEN)(mask)
        )

    return Entered(
        residual,
        _at_probes([residual], layout.probe_slots, placement),
        [inputs_for(spec) for spec in attention_specs],
        placement.split(ends.layer_inputs(tokens, residual, placement.dtype), "data"),
    )


def attend(
    block: Block,
    residual: Float[Array, "chunk width"],
    path: Path,
    attention_inputs: AttentionInputs,
    carry: Int[Array, " capacity"],
    lent: Lent | None,
    lends: bool,
    placement: Placement,
) -> tuple[Float[Array, "chunk mixed"], LayerTrace, Path, Lent | None]:
    """A layer up to its attention. Also returns the path for the next chunk."""
    mixer = block.mixer
    assert isinstance(mixer, AttentionMixer)

    def on_device(
        own: Projections, path: Path, sinks: Array | None, mask: Mask, plan: Any, carry: Array
    ) -> Any:
        queries, keys, values = _contained(own)
        keys, values = (
            jnp.concatenate([_from_all_devices(part), carried], axis=1)
            for part, carried in ((keys, path.keys), (values, path.values))
        )
        with jax.named_scope("attention"):
            attended = attention_backend(placement).attend(
                Projections(queries, keys, values), mask, plan, placement, mixer.kind.cap
            )
        attended = attended.with_sinks(sinks)
        trace = LayerTrace(Queries(queries, attended.log_sums), path.queries, keys)
        onward, _ = held_queries(trace, carry)
        if jax.lax.axis_size("data") > 1:
            onward = jax.lax.psum(onward, "data")
        return (
            rounded(attended.by_token, placement.dtype),
            trace.own,
            keys,
            Path(onward, at_slots(keys, carry), at_slots(values, carry)),
        )

    heads = placement.head_axis(mixer.kind.kv_heads)
    by_head, by_both = PartitionSpec(heads), PartitionSpec(heads, "data")
    parts = mixer.project(
        block.mixer_input(residual), attention_inputs.rotation, lent, placement.dtype
    )
    attended, own, keys, onward = placement.each_device(
        on_device,
        (by_both, by_head, by_head, _MASK, _BY_TOKEN, _WHOLE),
        (PartitionSpec("data", heads), by_both, by_head, by_head),
    )(parts, path, mixer.sinks, attention_inputs.mask, attention_inputs.plan, carry)
    lent = Lent(parts.keys, parts.values) if lends else None
    return attended, LayerTrace(own, path.queries, keys, mixer.sinks), onward, lent


def finish(block: Block, unfinished: Unfinished, placement: Placement) -> Halves:
    """The rest of a layer."""
    dispatch = partial(routing.dispatch, placement=placement)
    return placement.split(block.complete(unfinished, placement.dtype, dispatch), "data")


def complete(
    block: Block,
    unfinished: Unfinished,
    probe_slots: Int[Array, " probes"] | None,
    placement: Placement,
) -> tuple[Float[Array, "chunk width"], Float[Array, "probes 2 width"] | None]:
    """The rest of a layer, and any probes' residuals after each of its halves."""
    halves = finish(block, unfinished, placement)
    return halves.final, None if probe_slots is None else _at_probes(halves, probe_slots, placement)


def leave(
    last: Unfinished | Halves, layer: LayerTrace, layout: Layout, placement: Placement
) -> Unfinished | Halves:
    """Spoils every token that has a broken one on its path. See `_contained`."""
    log_sums = jnp.concatenate(placement.split([layer.own.log_sums, layer.carried.log_sums]), 1)
    until = jnp.where(jnp.isfinite(log_sums).all((0, 2)), 0, layout.until)
    size = len(layout.tokens)
    spoiled = jnp.maximum(jax.lax.cummax(until[:size]), until[size:].max()) > jnp.arange(size)
    last = placement.split(last)
    if isinstance(last, Halves):
        return Halves(*(jnp.where(spoiled[:, None], jnp.nan, half) for half in last))
    return last._replace(residual=jnp.where(spoiled[:, None], jnp.nan, last.residual))


def held_queries(
    layer: LayerTrace, slots: Int[Array, "*shape"]
) -> tuple[Queries, Bool[Array, "*shape"]]:
    """On one device of `data`: the queries that it holds of these slots, with zeros for the rest.

    The first device answers for the carried path.
    """
    device, share = jax.lax.axis_index("data"), layer.own.vectors.shape[1]
    size = share * jax.lax.axis_size("data")
    is_own = slots // share == device
    is_carried = (slots >= size) & (device == 0)

    def held(own: Array, carried: Array) -> Array:
        shape = slots.shape + (1,) * (own.ndim - 2)
        older = at_slots(carried, slots - size)
        return jnp.where(
            is_own.reshape(shape),
            at_slots(own, slots % share),
            jnp.where(is_carried.reshape(shape), older, 0),
        )

    return jax.tree.map(held, layer.own, layer.carried), is_own | is_carried


def at_slots(by_head: Array, slots: Int[Array, "*shape"]) -> Array:
    """`by_head[:, slots]`, for which XLA would transpose all of it there and back."""
    heads = jnp.arange(len(by_head)).reshape(-1, *[1] * slots.ndim)
    return by_head.at[heads, slots].get(mode="clip", wrap_negative_indices=False)


def _from_all_devices(
    own: Float[Array, "kv_heads tokens head_size"],
) -> Float[Array, "kv_heads chunk head_size"]:
    # Even on one device, a collective would cost a copy.
    alone = jax.lax.axis_size("data") == 1
    return own if alone else jax.lax.all_gather(own, "data", axis=1, tiled=True)


def _at_probes(
    residuals: Sequence[Float[Array, "chunk width"]], slots: Any, placement: Placement
) -> Float[Array, "probes residuals width"]:
    whole = placement.split(jnp.stack([residual[slots] for residual in residuals], axis=1))
    # Split at once, the slots themselves would be sent between the devices.
    return placement.split(whole, "data")


def _contained(own: Projections) -> Projections:
    """A key or value that is not finite would reach other branches, as 0 times NaN.

    So it is zeroed, and its token's query is spoiled instead. That token stays broken up to the
    last attention, where `leave` passes the fault on to just those tokens that come after it.
    """
    sound = ((abs(own.keys) < _LARGEST_KEY) & jnp.isfinite(own.values)).all(-1, keepdims=True)
    return Projections(
        jnp.where(sound[..., None], own.queries, jnp.nan),
        jnp.where(sound, own.keys, 0),
        jnp.where(sound, own.values, 0),
    )
