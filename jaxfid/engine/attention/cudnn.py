"""Attention by cuDNN, for GPUs. Each tile of tokens is a sequence of its batch."""

import math
from typing import NamedTuple

import jax.numpy as jnp

# `jax.nn` calls this, but rounds its log-sums to bfloat16, which moves attention weights by 3%.
from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention
from jaxtyping import Array, Bool, Int

from jaxfid.core.errors import JaxfidError
from jaxfid.engine.attention.mask import Attended, Mask
from jaxfid.engine.placement import Placement
from jaxfid.models.parts.attention import Projections


class Plan(NamedTuple):
    """Only the first `counts` of a tile's `slots` are attended to."""

    slots: Int[Array, "tiles listed"]
    counts: Int[Array, " tiles"]
    visible: Bool[Array, "tiles 1 tile listed"]


def plan(mask: Mask, capacity: int, placement: Placement) -> Plan:
    # Each tile copies its keys, so long paths take larger tiles.
    tile = math.gcd(128 if capacity <= 1024 else 256, len(mask.tokens.slot))
    slots, counts, _ = mask.listed(tile, capacity + tile)
    visible = mask.in_tiles(tile).at(slots).visible
    return Plan(slots.clip(0), counts, visible[:, None])


def attend(
    projections: Projections,
    mask: Mask,
    plan: Plan,
    placement: Placement,
    cap: float | None = None,
) -> Attended:
    if cap is not None or placement.dtype != "bfloat16":
        raise JaxfidError("cuDNN takes only bfloat16, and scores with no soft cap")
    queries, keys, values = (part.swapaxes(0, 1) for part in projections)
    keys, values = (part.at[plan.slots].get(mode="promise_in_bounds") for part in (keys, values))
    tokens, kv_heads, group, head_size = queries.shape
    tiles, tile = plan.visible.shape[::2]
    mixed, log_sums = dot_product_attention(
        queries.reshape(tiles, tile, kv_heads * group, head_size),
        keys,
        values,
        mask=plan.visible,
        q_seqlen=jnp.full(tiles, tile, jnp.int32),
        kv_seqlen=plan.counts,
        mask_type=MaskType.PADDING,
        return_residual=True,
    )
    parts = (mixed.astype(jnp.float32), log_sums.swapaxes(1, 2))
    mixed, log_sums = (part.reshape(tokens, kv_heads, group, -1).swapaxes(0, 1) for part in parts)
    return Attended(mixed, log_sums[..., 0])
