"""Attention over the token tree, in portable XLA."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxfid.engine.tree import Layout
from jaxfid.models.config import LayerKind
from jaxfid.models.decoder import Projections, Rotation, product

#: Finite, so that a padding token with nothing to see yields no NaN.
HIDDEN = -1e30


class View(NamedTuple):
    """How one kind of layer sees a chunk. It is computed once for all layers of that kind."""

    rotation: Rotation | None
    tile_bias: Float[Array, "tiles queries capacity"]
    read_bias: Float[Array, "reads slots"]


def view_of(layout: Layout, kind: LayerKind, head_size: int, group: int) -> View:
    positions, since, until = map(jnp.asarray, (layout.positions, layout.since, layout.until))

    def bias(tokens: Int[Array, "*b t 1"], slots: Int[Array, "*b 1 s"]) -> Float[Array, "*b t s"]:
        visible = (slots >= 0) & (since[slots] <= tokens) & (tokens < until[slots])
        if kind.window is not None:
            visible &= positions[tokens] - positions[slots] < kind.window
        return jnp.where(visible, 0.0, HIDDEN).astype(jnp.float32)

    size = len(layout.tokens)
    rotation = None
    if kind.rope is not None:
        angles = positions[:size, None].astype(jnp.float32) * kind.rope.frequencies(head_size)
        rotation = (jnp.cos(angles), jnp.sin(angles))
    queries = jnp.repeat(jnp.arange(size), group).reshape(len(layout.tile_slots), -1, 1)
    return View(
        rotation,
        bias(queries, jnp.asarray(layout.tile_slots)[:, None]),
        bias(jnp.asarray(layout.read_slots)[:, None], jnp.arange(len(positions))[None]),
    )


def masked(scores: Array, bias: Array) -> Array:
    """Unlike adding the bias, this keeps a key that is not finite from those who cannot see it."""
    return jnp.where(bias == 0, scores, HIDDEN)


def contained(own: Projections) -> Projections:
    """A value that is not finite would reach every token of its tile, as 0 times NaN. Its key
    carries the fault instead, to just those tokens that see it."""
    sound = jnp.isfinite(own.values).all(-1, keepdims=True)
    return own._replace(
        keys=jnp.where(sound, own.keys, jnp.nan), values=jnp.where(sound, own.values, 0)
    )


def gathered(own: Array, carried: Array, slots: Int[Array, "*shape"]) -> Array:
    """The given slots of a chunk's own projections and the path's, heads first."""
    return _taken(jnp.concatenate([own, carried], axis=1), slots)


def _taken(pool: Array, slots: Int[Array, "*shape"]) -> Array:
    return pool.at[:, jnp.maximum(slots, 0)].get(mode="promise_in_bounds")


def attend_tiles(
    own: Projections,
    path: Projections,
    slots: Int[Array, "tiles capacity"],
    bias: Float[Array, "tiles queries capacity"],
    at_once: int | None = None,
) -> Float[Array, "tokens mixed"]:
    """Every token's attention output. A tile never touches the keys of other branches.

    `at_once` bounds how many tiles hold their scores at the same time.
    """
    kv_heads, tokens, group, head_size = own.queries.shape
    keys = jnp.concatenate([own.keys, path.keys], axis=1)
    values = jnp.concatenate([own.values, path.values], axis=1)
    # `masked` would make a layer an eighth slower. So a broken key is zeroed, and whoever
    # sees it is found apart from the scores.
    broken = ~jnp.isfinite(keys).all(-1)
    keys = jnp.where(broken[..., None], 0, keys)
    visible = (bias[:, ::group] == 0).astype(jnp.float32)
    spoiled = product("tqk,htk->thq", visible, _taken(broken.astype(jnp.float32), slots)) > 0

    def attend(queries: Array, slots: Array, bias: Array) -> Float[Array, "t h q e"]:
        scores = product("thqe,thke->thqk", queries, _taken(keys, slots).swapaxes(0, 1))
        scores = scores + bias[:, None]
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        seen = _taken(values, slots).swapaxes(0, 1)
        # Dividing after the product touches head_size values a query, not `capacity`.
        mixed = product("thqk,thke->thqe", weights.astype(seen.dtype), seen)
        return mixed / weights.sum(-1, keepdims=True)

    tiles = (own.queries.reshape(kv_heads, len(slots), -1, head_size).swapaxes(0, 1), slots, bias)
    if at_once is None:
        mixed = attend(*tiles)
    else:
        size = math.gcd(at_once, len(slots))
        groups = [part.reshape(-1, size, *part.shape[1:]) for part in tiles]
        mixed = jax.lax.map(lambda parts: attend(*parts), groups)
    mixed = mixed.reshape(len(slots), kv_heads, -1, group * head_size)
    by_token = jnp.where(spoiled[..., None], jnp.nan, mixed).swapaxes(1, 2)
    return by_token.reshape(tokens, -1)


def attend_reads(
    own: Projections,
    path: Projections,
    slots: Int[Array, " rows"],
    bias: Float[Array, "rows slots"],
) -> tuple[Float[Array, "rows mixed"], Float[Array, "rows heads slots"]]:
    """Plain masked attention from a few tokens to every slot: the output and the weights."""
    keys = jnp.concatenate([own.keys, path.keys], axis=1)
    values = jnp.concatenate([own.values, path.values], axis=1)
    weights = softmax(masked(product("hrge,hse->hrgs", own.queries[:, slots], keys), bias[:, None]))
    mixed = product("hrgs,hse->hrge", weights.astype(values.dtype), values)
    return (
        mixed.swapaxes(0, 1).reshape(len(slots), -1),
        weights.swapaxes(0, 1).reshape(len(slots), -1, keys.shape[1]),
    )


def softmax(scores: Float[Array, "*rows keys"]) -> Float[Array, "*rows keys"]:
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
