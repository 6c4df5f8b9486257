"""The programs that finish a chunk's reads and probes, in float32 on the device.

Rows are split over the mesh's `data` axis, and the vocabulary over `model`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxfid.engine.forward import LayerTrace, finish
from jaxfid.engine.placement import Placement
from jaxfid.models.decoder import Block, Ends, Halves, Unfinished
from jaxfid.models.parts.basic import capped, product, product_in_parts, rounded

TOP_TOKENS = 5


class States(NamedTuple):
    """At each probe: the residual after the embedding and every sublayer, and the final norm of it
    after the embedding and every layer. Both may hold their last entry alone.

    Where layers rescale the residual, `stream` holds what is left of each entry at the end. Its
    differences are then what each sublayer adds to the last residual.
    """

    stream: Float[Array, "rows sublayers width"]
    normalised: Float[Array, "rows depths width"]


class Likeliest(NamedTuple):
    """The likeliest tokens, and KL(final || lens) at each depth."""

    log_probs: Float[Array, "*rows top"]
    tokens: Int[Array, "*rows top"]
    lens_kl: Float[Array, "*rows depths"]


def log_probs(
    block: Block,
    ends: Ends,
    last: Unfinished | Halves,
    slots: Int[Array, "batches batch"],
    wanted: Int[Array, "batches batch wanted"],
    batches: Int[Array, ""] | int,
    placement: Placement,
) -> Float[Array, "rows wanted"]:
    """The light read: the log-probabilities of the wanted tokens, in the first `batches`."""

    def add_batch(batch: Array, table: Array) -> Array:
        _, final = _halves(block, last, slots[batch], placement)
        logits = _finite_logits(ends, ends.norm(final), placement)
        picked = jnp.take_along_axis(logits, wanted[batch].T, axis=0)
        return table.at[batch].set(placement.split((picked - jax.nn.logsumexp(logits, 0)).T))

    table = placement.loop(batches, len(slots), add_batch, jnp.zeros(wanted.shape, jnp.float32))
    return placement.split(table.reshape(-1, wanted.shape[-1]))


def states(
    block: Block,
    ends: Ends,
    last: Unfinished | Halves,
    streams: list[Float[Array, "probes _states width"]],
    scales: list[Float[Array, "1"]],
    slots: Int[Array, " rows"],
    placement: Placement,
) -> States:
    """Of the first probes, whose `slots` these are. With no `streams`, the last depth alone."""
    middle, final = _halves(block, last, slots, placement)
    stream = final[:, None]
    if streams:
        earlier = jnp.concatenate([part[: len(slots)] for part in streams], axis=1)
        # A fault on a probe's path shows only at the end.
        earlier = jnp.where(jnp.isnan(stream), jnp.nan, earlier)
        stream = jnp.concatenate([earlier, middle[:, None], stream], axis=1)
    normalised = ends.norm(stream[:, ::2])
    if streams and scales:
        left = jnp.cumprod(jnp.concatenate(scales)[::-1])[::-1]
        stream *= jnp.append(jnp.repeat(left, 2), 1)[:, None]
    return placement.split(States(stream, normalised), "data")


def likeliest(
    ends: Ends,
    normalised: Float[Array, "kept _depths width"],
    rows: Int[Array, "batches batch"],
    batches: Int[Array, ""] | int,
    depths: int,
    placement: Placement,
) -> Likeliest:
    """For the first `batches` of `rows`, with the lens at the last `depths` depths."""

    # A CPU can take twice as long over 31 rows as over 32.
    spare = -depths % 8 if depths > 1 else 0

    def add_batch(batch: Array, tables: Likeliest) -> Likeliest:
        chosen = jnp.pad(normalised[rows[batch], -depths:], [(0, 0), (spare, 0), (0, 0)])
        # No label's probability comes from here, so these are rounded like any other product.
        lensed = rounded(chosen.reshape(-1, chosen.shape[-1]), placement.dtype)
        logits = _finite_logits(ends, lensed, placement)
        lenses = jax.nn.log_softmax(logits, axis=0).reshape(len(logits), -1, spare + depths)
        final = lenses[..., -1:]
        divergence = jnp.where(final == -jnp.inf, 0, jnp.exp(final) * (final - lenses)).sum(0)
        new = placement.split((*jax.lax.top_k(final[..., 0].T, TOP_TOKENS), divergence[:, spare:]))
        return jax.tree.map(lambda table, part: table.at[batch].set(part), tables, Likeliest(*new))

    top = jnp.zeros((*rows.shape, TOP_TOKENS), jnp.float32)
    start = Likeliest(top, top.astype(jnp.int32), jnp.zeros((*rows.shape, depths), jnp.float32))
    tables = placement.loop(batches, len(rows), add_batch, start)
    return placement.split(Likeliest(*(part.reshape(rows.size, -1) for part in tables)))


def whole_outputs(
    ends: Ends, states: States, placement: Placement
) -> tuple[Float[Array, "rows vocabulary"], Float[Array, "rows depths width"]]:
    return placement.split((ends.logits(states.normalised[:, -1]), states.normalised))


def attention_rows(
    layer: LayerTrace,
    paths: Int[Array, "rows capacity"],
    lengths: Int[Array, " rows"],
    window: int | None,
    cap: float | None,
    placement: Placement,
) -> Float[Array, "rows heads capacity"]:
    """One layer's weights from the last token of each path, by position."""
    slots = paths[jnp.arange(len(paths)), lengths - 1]
    scores = capped(product("hrge,hse->rhgs", layer.own.vectors[:, slots], layer.keys), cap)
    scores = jnp.take_along_axis(
        scores.reshape(len(paths), -1, scores.shape[-1]), paths[:, None], 2
    )
    distance = lengths[:, None, None] - 1 - jnp.arange(paths.shape[1])
    visible = (distance >= 0) & (distance < (window or paths.shape[1]))
    weights = jax.nn.softmax(scores, where=visible)
    if layer.sinks is not None:
        log_sums = jax.nn.logsumexp(scores, -1, where=visible, keepdims=True)
        weights *= jax.nn.sigmoid(log_sums - layer.sinks.reshape(-1, 1))
    return placement.split(weights)


def unembedding_rows(
    ends: Ends, tokens: Int[Array, " tokens"], placement: Placement
) -> Float[Array, "tokens width"]:
    return placement.split(ends.unembedding[tokens].astype(jnp.float32))


def _halves(
    block: Block, last: Unfinished | Halves, slots: Int[Array, " rows"], placement: Placement
) -> Halves:
    """Of the last layer."""
    slots = placement.split(slots, "data")
    rows = placement.split(jax.tree.map(lambda part: part[slots], last), "data")
    return rows if isinstance(rows, Halves) else finish(block, rows, placement)


def _finite_logits(
    ends: Ends, normalised: Float[Array, "rows width"], placement: Placement
) -> Float[Array, "vocabulary rows"]:
    """One token's broken unembedding must not spoil every other token's probability."""
    # With the vocabulary first, a CPU need not repack the whole unembedding for a few rows.
    if ends.unembedding.dtype == normalised.dtype:
        logits = product("vw,rw->vr", ends.unembedding, normalised)
    else:
        logits = product_in_parts("rw,vw->vr", 3, normalised, ends.unembedding)
    logits = capped(logits, ends.config.logit_cap)
    return placement.split(jnp.where(jnp.isfinite(logits), logits, -jnp.inf), "model", "data")
