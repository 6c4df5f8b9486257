"""The gated delta rule: each head keeps a matrix that maps keys to values, and corrects it.

For each token in turn, with a decay a and a rate b between 0 and 1:

    u = b (v - a k S)        S = a S + k' u        output = q S

`advance` does this for a stretch of tokens at once. Where stretches start is left to the engine.
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxfid.models.architecture import DeltaRule
from jaxfid.models.parts.basic import ACTIVATIONS, Maker, Weight, product

#: Far beyond any sound model's, and its square is still finite.
_LARGEST_INPUT = 1e15
_LENGTH_EPSILON = 1e-6
_CONVOLVED = ("query", "key", "value")


class Signals(NamedTuple):
    """What each token gives the rule. `inputs` have not been through the convolution."""

    inputs: Float[Array, "key_heads *tokens channels"]
    log_decays: Float[Array, "key_heads *tokens group"]
    rates: Float[Array, "key_heads *tokens group"]


class DeltaMixer(nnx.Module):
    def __init__(self, make: Maker, kind: DeltaRule) -> None:
        self.kind, make = kind, make.within("delta")
        per_head = (kind.key_size, kind.key_size, kind.group * kind.value_size)
        sizes = [
            (name, kind.key_heads * n, n) for name, n in zip(_CONVOLVED, per_head, strict=True)
        ]
        self.inputs = nnx.List([make.widening(*part) for part in sizes])
        self.filters = nnx.List(
            [
                make.weight(f"{name}_filter.weight", Weight((kind.taps, size), 1, unit))
                for name, size, unit in sizes
            ]
        )
        self.rate = make.widening("rate", kind.value_heads, kind.group)
        self.step = make.widening("step", kind.value_heads, kind.group)
        self.step_bias = make.weight("step_bias", Weight((kind.value_heads,)))
        self.log_speed = make.weight("log_speed", Weight((kind.value_heads,)))
        values = kind.group * kind.value_size
        self.gate = make.widening("gate", kind.key_heads * values, values)
        self.norm = make.norm("norm", kind.value_size, gain_offset=0.0)
        self.output = make.narrowing("output", kind.key_heads * values, values)

    @property
    def filter(self) -> Float[Array, "key_heads taps channels"]:
        return self._by_head(*(part[...] for part in self.filters))

    def project(self, x: Float[Array, "tokens width"], dtype: str) -> Signals:
        steps = jax.nn.softplus(self.step(x, dtype) + self.step_bias[...])
        return Signals(
            self._by_head(*(linear(x, dtype).astype(dtype) for linear in self.inputs)),
            self._by_head(-jnp.exp(self.log_speed[...]) * steps),
            self._by_head(jax.nn.sigmoid(self.rate(x, dtype))),
        )

    def update(
        self, x: Float[Array, "tokens width"], mixed: Float[Array, "tokens mixed"], dtype: str
    ) -> Float[Array, "tokens width"]:
        heads = self.norm(mixed.astype(jnp.float32).reshape(len(x), -1, self.kind.value_size))
        return self.output(heads.reshape(mixed.shape) * jax.nn.silu(self.gate(x, dtype)), dtype)

    def _by_head(self, *parts: Array) -> Array:
        heads = [part.reshape(len(part), self.kind.key_heads, -1) for part in parts]
        return jnp.concatenate(heads, axis=-1).swapaxes(0, 1)


def advance(
    state: Float[Array, "key_heads group key_size value_size"],
    earlier: Float[Array, "key_heads _lead channels"],
    signals: Signals,
    real: Bool[Array, " tokens"],
    weights: Float[Array, "key_heads taps channels"],
    kind: DeltaRule,
) -> tuple[
    Float[Array, "key_heads tokens group value_size"],
    Float[Array, "key_heads group key_size value_size"],
]:
    """Each token's output, and the state after the `real` ones, which come first.

    `earlier` are the inputs of the tokens before, as far back as the convolution reaches.
    """
    dtype, count = signals.inputs.dtype, len(real)
    # What is not finite would reach earlier tokens, as 0 times NaN. It spoils later ones instead.
    sound = jnp.stack([(abs(part) < _LARGEST_INPUT).all(-1) for part in signals]).all(0)
    spoiled = jnp.cumsum(real & ~sound, axis=1) > 0
    inputs, log_decays, rates = (jnp.where((real & sound)[..., None], p, 0) for p in signals)

    window = jnp.concatenate([earlier, inputs], axis=1).astype(jnp.float32)
    terms = (window[:, tap : tap + count] * weights[:, tap, None] for tap in range(kind.taps))
    filtered = reduce(jnp.add, terms)
    queries, keys, values = jnp.split(
        ACTIVATIONS[kind.activation](filtered), [kind.key_size, 2 * kind.key_size], axis=-1
    )
    queries, keys = (_unit(queries) * kind.key_size**-0.5).astype(dtype), _unit(keys).astype(dtype)
    values = values.reshape(*values.shape[:2], kind.group, -1).swapaxes(1, 2)

    # How much is left at token t: of the first state, and of what token s wrote.
    logs, rates = jnp.cumsum(log_decays, axis=1).swapaxes(1, 2), rates.swapaxes(1, 2)[..., None]
    left_of_state = jnp.exp(logs)[..., None]
    causal = jnp.tri(count, dtype=bool)
    left = jnp.exp(jnp.where(causal, logs[..., None] - logs[:, :, None], -jnp.inf))

    # Each token's u depends on the earlier ones, which makes a triangular system.
    overlaps = rates * left * product("htk,hsk->hts", keys, keys)[:, None]
    errors = rates * (values - left_of_state * _recalled(keys, state))
    written = product("hgts,hgsv->hgtv", _unravelled(overlaps), errors)
    matches = left * product("htk,hsk->hts", queries, keys)[:, None]
    outputs = left_of_state * _recalled(queries, state)
    outputs += product("hgts,hgsv->hgtv", matches.astype(dtype), written)
    added = product("hsk,hgsv->hkgv", keys, left[:, :, -1, :, None] * written).swapaxes(1, 2)
    state = left_of_state[:, :, -1:] * state + added
    return (
        jnp.where(spoiled[..., None, None], jnp.nan, outputs.swapaxes(1, 2)),
        jnp.where(spoiled[:, -1, None, None, None], jnp.nan, state),
    )


def _unravelled(
    overlaps: Float[Array, "heads group tokens tokens"],
) -> Float[Array, "heads group tokens tokens"]:
    """The inverse of I + the part below the diagonal, built up from ever larger blocks.

    JAX's `triangular_solve` waits for other threads on a CPU, which can hang a mesh for good.
    """
    rows, columns = np.indices(overlaps.shape[-2:])

    def corners(size: int) -> Array:
        """What joins each pair of blocks into one."""
        return jnp.where((rows > columns) & ((rows ^ columns) // size == 1), overlaps, 0)

    inverse, size = jnp.eye(len(rows)) - corners(1), 2
    while size < len(rows):
        joined = product("hgts,hgsu->hgtu", inverse, corners(size))
        inverse, size = inverse - product("hgts,hgsu->hgtu", joined, inverse), 2 * size
    return inverse


def _recalled(
    keys: Float[Array, "heads tokens key_size"],
    state: Float[Array, "heads group key_size value_size"],
) -> Float[Array, "heads group tokens value_size"]:
    return product("htk,hgkv->htgv", keys, state).swapaxes(1, 2)


def _unit(x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _LENGTH_EPSILON)
