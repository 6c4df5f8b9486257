"""Every token against every slot, under a mask. The other back ends must give the same."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxfid.engine.attention.mask import HIDDEN, Attended, Mask
from jaxfid.engine.placement import Placement
from jaxfid.models.parts.attention import Projections
from jaxfid.models.parts.basic import capped, product


def plan(mask: Mask, capacity: int, placement: Placement) -> Bool[Array, "tokens slots"]:
    return mask.visible


def attend(
    projections: Projections,
    mask: Mask,
    visible: Bool[Array, "tokens slots"],
    placement: Placement,
    cap: float | None = None,
) -> Attended:
    queries, keys, values = projections
    scores = capped(product("htge,hse->htgs", queries, keys), cap)
    scores = jnp.where(visible[:, None], scores, HIDDEN)
    log_sums = jax.nn.logsumexp(scores, axis=-1)
    weights = jnp.exp(scores - log_sums[..., None]).astype(values.dtype)
    return Attended(product("htgs,hse->htge", weights, values), log_sums)
