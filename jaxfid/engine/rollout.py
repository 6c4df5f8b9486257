"""Mean, max and rollout attention from one readout to each token of its sequence.

Rollout's last row is a chain of vector-matrix products from the top layer down. Each layer's
weights are rebuilt from its queries and keys a few rows at a time, and never held whole.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxfid.engine.attention import HIDDEN, gathered
from jaxfid.engine.forward import LayerTrace, Placement, Trace
from jaxfid.engine.tree import Read, padded
from jaxfid.models.config import DecoderConfig
from jaxfid.models.decoder import product
from jaxfid.models.sharding import constrained


class TokenAttention(NamedTuple):
    mean: Float[Array, " capacity"]
    max: Float[Array, " capacity"]
    rollout: Float[Array, " capacity"]


def token_attention(
    trace: Trace, read: Read, first: int, config: DecoderConfig, placement: Placement
) -> TokenAttention:
    """Exact from position `first` on: attention never flows back up from earlier tokens."""
    capacity, length = trace.layers[0].path.keys.shape[1], len(read.path)
    at_readout = np.arange(capacity) == length - 1
    scores = _started(at_readout, placement)
    slots = padded(read.path, capacity)
    for layer, kind in zip(reversed(trace.layers), reversed(config.layers), strict=True):
        # In the top layer, all of the flow is still at the readout.
        top = layer is trace.layers[-1]
        bounds = (length - 1 if top else first, length, kind.window or capacity)
        scores = _descend(scores, layer, slots, *bounds, len(config.layers), placement)
        placement.paced(scores)
    return scores


@partial(jax.jit, static_argnames="placement")
def _started(at_readout: Bool[Array, " capacity"], placement: Placement) -> TokenAttention:
    flow = constrained(at_readout.astype(jnp.float32), placement.mesh)
    return TokenAttention(0 * flow, 0 * flow, flow)


@partial(jax.jit, static_argnames=("layers", "placement"))
def _descend(
    scores: TokenAttention,
    layer: LayerTrace,
    slots: Int[Array, " capacity"],
    first: int,
    length: int,
    window: int,
    layers: int,
    placement: Placement,
) -> TokenAttention:
    keys = gathered(layer.own.keys, layer.path.keys, slots)
    queries = gathered(layer.own.queries, layer.path.queries, slots)
    kv_heads, capacity, group, head_size = queries.shape
    # The padding holds another prompt's key, which may not be finite.
    keys = jnp.where(jnp.arange(capacity)[:, None] < length, keys, 0)
    stride = 2 * placement.batch

    def exponentials(rows: Int[Array, " rows"]) -> Float[Array, "kv_heads queries capacity"]:
        distance = jnp.repeat(rows, group)[:, None] - jnp.arange(capacity)
        bias = jnp.where((distance >= 0) & (distance < window), 0.0, HIDDEN)
        chosen = queries[:, jnp.maximum(rows, 0)].reshape(kv_heads, -1, head_size)
        logits = product("hqe,hke->hqk", chosen, keys) + bias
        return jnp.exp(logits - logits.max(-1, keepdims=True))

    def spread(step: Array, flow: Float[Array, " capacity"]) -> Float[Array, " capacity"]:
        rows = length - 1 - step * stride - jnp.arange(stride)
        weights = exponentials(rows)
        sources = jnp.repeat(jnp.where(rows >= 0, scores.rollout[rows], 0), group)
        return flow + product("hq,hqk->hk", sources / weights.sum(-1), weights).sum(0)

    steps = (length - first + stride - 1) // stride
    flow = jax.lax.fori_loop(0, steps, spread, jnp.zeros(capacity, jnp.float32))
    last = exponentials(jnp.reshape(length - 1, 1))
    last = last / last.sum(-1, keepdims=True)
    scores = TokenAttention(
        mean=scores.mean + last.mean((0, 1)) / layers,
        max=jnp.maximum(scores.max, last.max((0, 1))),
        rollout=(scores.rollout + flow / (kv_heads * group)) / 2,
    )
    return TokenAttention(*(constrained(part, placement.mesh) for part in scores))
