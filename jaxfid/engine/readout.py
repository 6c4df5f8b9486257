"""Reductions of a batch of readouts, in float32 on the device."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxfid.engine.forward import Placement, States
from jaxfid.models.decoder import Ends, product
from jaxfid.models.sharding import constrained
from jaxfid.signals import layers, residual

TOP_TOKENS = 5
RANDOM_DIRECTIONS = 5
#: A smaller relative change is float32 rounding, whose direction means nothing.
_ROUNDING = 1e-5


class Predictions(NamedTuple):
    wanted: Float[Array, "rows wanted"]
    top_log_probs: Float[Array, "rows top"]
    top_tokens: Int[Array, "rows top"]


@partial(jax.jit, static_argnames="placement")
def logits(ends: Ends, states: States, placement: Placement) -> Float[Array, "rows vocabulary"]:
    return constrained(ends.logits(states.normalised[:, -1]), placement.mesh)


@partial(jax.jit, static_argnames="placement")
def predictions(
    ends: Ends, states: States, wanted: Int[Array, "rows wanted"], placement: Placement
) -> Predictions:
    """The log-probabilities of the wanted tokens, and the likeliest tokens."""
    log_probs = _log_softmax(ends.logits(states.normalised[:, -1]))
    parts = (jnp.take_along_axis(log_probs, wanted, -1), *jax.lax.top_k(log_probs, TOP_TOKENS))
    return Predictions(*(constrained(part, placement.mesh) for part in parts))


@jax.jit
def added(
    totals: Float[Array, "2 spellings"],
    wanted: Float[Array, "rows wanted"],
    columns: Int[Array, "rows 2 spellings"],
) -> Float[Array, "2 spellings"]:
    """`totals`, and the log-probabilities that `columns` pick from each row. -1 picks none."""
    picked = wanted[jnp.arange(len(wanted))[:, None, None], columns]
    return totals + jnp.where(columns >= 0, picked, 0).sum(0)


@jax.jit
def row_of(states: States, row: int) -> States:
    return States(*(part[row] for part in states))


@partial(jax.jit, static_argnames="placement")
def lens_kl(ends: Ends, states: States, placement: Placement) -> Float[Array, " depths"]:
    """KL(final || lens) over the whole vocabulary, for one readout."""
    log_probs = _log_softmax(ends.logits(states.normalised))
    terms = jnp.exp(log_probs[-1]) * (log_probs[-1] - log_probs)
    divergence = jnp.where(log_probs[-1] == -jnp.inf, 0, terms).sum(-1)
    return constrained(divergence, placement.mesh)


@partial(jax.jit, static_argnames=("extras", "placement"))
def contrast(
    ends: Ends,
    states: States,
    original: States,
    direction_tokens: Int[Array, "2 spellings"],
    direction_log_probs: Float[Array, "2 spellings"],
    random_directions: Float[Array, "directions width"],
    extras: frozenset[str],
    placement: Placement,
) -> dict[str, Float[Array, "rows ..."]]:
    """Each readout's geometry along v, and its change from the original's."""
    v = _direction(ends, direction_tokens, direction_log_probs)
    v_norm = jnp.linalg.norm(v)

    def along(x: Float[Array, "*rows width"]) -> Float[Array, "*rows"]:
        return (x * v).sum(-1)

    change = original.normalised[-1] - states.normalised[:, -1]
    change_norm = jnp.linalg.norm(change, axis=-1)
    moved = change_norm > _ROUNDING * jnp.linalg.norm(original.normalised[-1])
    before, after = original.stream[-1], states.stream[:, -1]
    scale, new_scale = ends.norm.scale(before)[0], ends.norm.scale(after)[:, 0]
    values = {
        residual.PROJECTION.name: along(states.normalised[:, -1]),
        residual.DIRECTION_NORM.name: jnp.broadcast_to(v_norm, change_norm.shape),
        residual.DELTA_NORM.name: change_norm,
        residual.ALIGNMENT.name: jnp.where(moved, along(change) / (change_norm * v_norm), jnp.nan),
        residual.DIRECT.name: along(ends.norm.linear(before - after)) / scale,
        residual.INDIRECT.name: along(ends.norm.linear(after))
        * (new_scale - scale)
        / (scale * new_scale),
    }
    if "layers" in extras:
        updates = jnp.diff(states.stream, axis=1, prepend=0.0)
        terms = along(ends.norm.linear(updates)) / new_scale[:, None]
        norm_bias = along(ends.norm(jnp.zeros_like(v)))
        random = product("rlw,dw->rdl", states.normalised, random_directions)
        values |= {
            layers.LENS.name: along(states.normalised),
            layers.RANDOM_LENS.name: v_norm * random,
            layers.LAYER_DELTA_NORM.name: jnp.linalg.norm(
                original.normalised - states.normalised, axis=-1
            ),
            layers.DLA_EMBEDDING.name: terms[:, 0] + norm_bias,
            layers.DLA_ATTENTION.name: terms[:, 1::2],
            layers.DLA_MLP.name: terms[:, 2::2],
        }
    if "residuals" in extras:
        values[residual.RESIDUAL.name] = states.normalised[:, -1]
    return {name: constrained(value, placement.mesh) for name, value in values.items()}


def _log_softmax(logits: Float[Array, "rows vocabulary"]) -> Float[Array, "rows vocabulary"]:
    """One token's broken unembedding must not spoil every other token's probability."""
    return jax.nn.log_softmax(jnp.where(jnp.isfinite(logits), logits, -jnp.inf))


def _direction(
    ends: Ends, tokens: Int[Array, "2 spellings"], log_probs: Float[Array, "2 spellings"]
) -> Float[Array, " width"]:
    """The first label's unembedding rows minus the second's, each weighted by its spelling's
    share of the label. That is the gradient of the log-odds. -1 stands for no token."""
    given = tokens >= 0
    rows = jnp.where(given[..., None], ends.unembedding[tokens].astype(jnp.float32), 0)
    shares = jax.nn.softmax(log_probs, where=given)
    first, second = (jnp.where(given, shares, 0)[..., None] * rows).sum(1)
    return jnp.where(given[0].any(), first - second, jnp.nan)


@partial(jax.jit, static_argnames="placement")
def unembedding_rows(
    ends: Ends, tokens: Int[Array, " tokens"], placement: Placement
) -> Float[Array, "tokens width"]:
    return constrained(ends.unembedding[tokens].astype(jnp.float32), placement.mesh)
