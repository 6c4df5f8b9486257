"""Each probe's geometry along the readout direction v, and its change from its original's.

An original can lie chunks before its variants, so its states wait on the device in `Originals`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxfid.engine.placement import Placement
from jaxfid.engine.readout import States
from jaxfid.models.decoder import Ends
from jaxfid.models.parts.basic import product
from jaxfid.signals import internals

RANDOM_DIRECTIONS = 5
#: A smaller relative change is float32 rounding, whose direction means nothing.
LEAST_CHANGE = 1e-5


class Originals(NamedTuple):
    """A table whose places are used in turn. `spellings` add up until the original is probed."""

    final: Float[Array, "places width"]
    normalised: Float[Array, "places depths width"]
    direction: Float[Array, "places width"]
    spellings: Float[Array, "places 2 spellings"]


class Probed(NamedTuple):
    """For each probe: its original's place, whether it is that, and then v's tokens or -1."""

    places: Int[np.ndarray, " rows"]
    is_original: Bool[np.ndarray, " rows"]
    direction_tokens: Int[np.ndarray, "rows 2 spellings"]


def no_originals(
    places: int, depths: int, width: int, spellings: int, placement: Placement
) -> Originals:
    shapes = ((width,), (depths, width), (width,), (2, spellings))
    return placement.split(Originals(*(jnp.zeros((places, *s), jnp.float32) for s in shapes)))


def add_spellings(
    spellings: Float[Array, "places 2 spellings"],
    log_probs: Float[Array, "rows wanted"],
    places: Int[Array, " rows"],
    columns: Int[Array, "rows 2 spellings"],
    placement: Placement,
) -> Float[Array, "places 2 spellings"]:
    """Adds the log-probabilities that `columns` pick from each read. -1 picks none."""
    picked = log_probs[jnp.arange(len(log_probs))[:, None, None], columns]
    return placement.split(spellings.at[places].add(jnp.where(columns >= 0, picked, 0)))


def contrast(
    ends: Ends,
    states: States,
    originals: Originals,
    probed: Probed,
    random_directions: Float[Array, "directions width"],
    extras: frozenset[str],
    placement: Placement,
) -> tuple[dict[str, Float[Array, "rows ..."]], Originals]:
    """The signals of each probe, and the table with this chunk's originals in it."""
    places, is_original, tokens = map(jnp.asarray, probed)
    spellings = originals.spellings[places]
    directions = _directions(ends, placement.split(tokens, "data"), spellings)
    new = Originals(states.stream[:, -1], states.normalised, directions, jnp.zeros_like(spellings))
    targets = jnp.where(is_original, places, len(originals.final))
    originals = jax.tree.map(
        lambda table, rows: table.at[targets].set(rows, mode="drop"),
        originals,
        placement.split(new),
    )
    originals = placement.split(originals)
    own = placement.split(jax.tree.map(lambda table: table[places], originals), "data")
    values = _final_signals(ends, states, own)
    if "layers" in extras:
        values |= _layer_signals(ends, states, own, random_directions)
    if "residuals" in extras:
        values[internals.RESIDUAL.name] = states.normalised[:, -1]
    return placement.split(placement.split(values, "data")), originals


def _final_signals(ends: Ends, states: States, original: Originals) -> dict[str, Array]:
    def along(x: Float[Array, "rows width"]) -> Float[Array, " rows"]:
        return (x * original.direction).sum(-1)

    v_norm = jnp.linalg.norm(original.direction, axis=-1)
    change = original.normalised[:, -1] - states.normalised[:, -1]
    change_norm = jnp.linalg.norm(change, axis=-1)
    moved = change_norm > LEAST_CHANGE * jnp.linalg.norm(original.normalised[:, -1], axis=-1)
    before, after = original.final, states.stream[:, -1]
    scale, new_scale = ends.norm.scale(before)[:, 0], ends.norm.scale(after)[:, 0]
    rescaling = (new_scale - scale) / (scale * new_scale)
    return {
        internals.PROJECTION.name: along(states.normalised[:, -1]),
        internals.DIRECTION_NORM.name: v_norm,
        internals.DELTA_NORM.name: change_norm,
        internals.ALIGNMENT.name: jnp.where(moved, along(change) / (change_norm * v_norm), jnp.nan),
        internals.DIRECT.name: along(ends.norm.linear(before - after)) / scale,
        internals.INDIRECT.name: along(ends.norm.linear(after)) * rescaling,
    }


def _layer_signals(
    ends: Ends,
    states: States,
    original: Originals,
    random_directions: Float[Array, "directions width"],
) -> dict[str, Array]:
    v = original.direction

    def along(x: Float[Array, "rows entries width"]) -> Float[Array, "rows entries"]:
        return (x * v[:, None]).sum(-1)

    updates = jnp.diff(states.stream, axis=1, prepend=0.0)
    terms = along(ends.norm.linear(updates)) / ends.norm.scale(states.stream[:, -1])
    norm_bias = (ends.norm(jnp.zeros_like(v)) * v).sum(-1)
    random = product("rlw,dw->rdl", states.normalised, random_directions)
    changes = original.normalised - states.normalised
    return {
        internals.LENS.name: along(states.normalised),
        internals.RANDOM_LENS.name: jnp.linalg.norm(v, axis=-1)[:, None, None] * random,
        internals.LAYER_DELTA_NORM.name: jnp.linalg.norm(changes, axis=-1),
        internals.DLA_EMBEDDING.name: terms[:, 0] + norm_bias,
        internals.DLA_ATTENTION.name: terms[:, 1::2],
        internals.DLA_MLP.name: terms[:, 2::2],
    }


def _directions(
    ends: Ends,
    tokens: Int[Array, "rows 2 spellings"],
    log_probs: Float[Array, "rows 2 spellings"],
) -> Float[Array, "rows width"]:
    """The first label's unembedding rows minus the second's, each weighted by its spelling's
    share of the label. That is the gradient of the log-odds. -1 stands for no token."""
    given = tokens >= 0
    rows = jnp.where(given[..., None], ends.unembedding[tokens].astype(jnp.float32), 0)
    shares = jnp.where(given, jax.nn.softmax(log_probs, where=given), 0)
    sides = (shares[..., None] * rows).sum(2)
    return jnp.where(given[:, 0].any(-1, keepdims=True), sides[:, 0] - sides[:, 1], jnp.nan)
