"""Attention's weights. Which tokens see which is left to the engine, which knows the token tree."""

from dataclasses import replace
from typing import NamedTuple

import jax
from flax import nnx
from jaxtyping import Array, Float

from jaxfid.models.architecture import Attention, Rotation, rotated
from jaxfid.models.parts.basic import Linear, Maker, Norm, Weight, normed, root_mean_square, rounded


class Projections(NamedTuple):
    """Queries (already scaled), keys and values, after rotation."""

    queries: Float[Array, "kv_heads tokens group head_size"]
    keys: Float[Array, "kv_heads tokens head_size"]
    values: Float[Array, "kv_heads tokens head_size"]


class Lent(NamedTuple):
    """One layer's keys and values, for the later layers that have none."""

    keys: Float[Array, "kv_heads tokens head_size"]
    values: Float[Array, "kv_heads tokens head_size"]


class AttentionMixer(nnx.Module):
    def __init__(self, make: Maker, kind: Attention) -> None:
        # Layers that differ only in what the engine hands them then share compiled programs.
        self.kind = replace(kind, rope=None, window=None, lender=None)
        self.epsilon, head = make.config.norm_epsilon, kind.head_size

        def projection(name: str, heads: int, present: bool = True) -> Linear | None:
            return make.widening(name, heads * head, head, kind.qkv_bias) if present else None

        def norm(name: str, heads: int, present: bool = True) -> Norm | None:
            size = heads * head if kind.qk_norm == "whole" else head
            return make.norm(name, size) if present and kind.qk_norm else None

        has_keys = kind.lender is None
        self.query = make.widening("query", kind.heads * head, head, kind.qkv_bias)
        self.gate = projection("output_gate", kind.heads, kind.gated)
        self.key = projection("key", kind.kv_heads, has_keys)
        self.value = projection("value", kind.kv_heads, has_keys and not kind.keys_as_values)
        self.query_norm = norm("query_norm", kind.heads)
        self.key_norm = norm("key_norm", kind.kv_heads, has_keys)
        self.sink_scores = make.weight("sinks", Weight((kind.heads,))) if kind.sinks else None
        self.output = make.narrowing("output", kind.heads * head, head, kind.output_bias)

    @property
    def sinks(self) -> Float[Array, "kv_heads 1 group"] | None:
        scores = self.sink_scores
        return None if scores is None else scores[...].reshape(self.kind.kv_heads, 1, -1)

    def project(
        self,
        x: Float[Array, "tokens width"],
        rotation: Rotation | None,
        lent: Lent | None,
        dtype: str,
    ) -> Projections:
        kind = self.kind

        def in_heads(y: Array, norm: Norm | None, rotation: Rotation | None) -> Array:
            shape = (len(x), -1, kind.head_size)
            y = normed(norm, y if kind.qk_norm == "whole" else y.reshape(shape)).reshape(shape)
            return y if rotation is None else rotated(y, rotation)

        def heads_first(y: Array) -> Array:
            return rounded(y.swapaxes(0, 1), dtype)

        queries = in_heads(self.query(x, dtype), self.query_norm, rotation) * kind.scale
        if rotation is not None and rotation.query_scale is not None:
            queries *= rotation.query_scale[:, None, None]
        queries = heads_first(queries.reshape(len(x), kind.kv_heads, kind.group, -1))
        if self.key is None:
            assert lent is not None
            return Projections(queries, *lent)
        keys = self.key(x, dtype)
        values = in_heads(keys if self.value is None else self.value(x, dtype), None, None)
        if kind.value_norm:
            values /= root_mean_square(values, self.epsilon)
        keys = in_heads(keys, self.key_norm, rotation)
        return Projections(queries, heads_first(keys), heads_first(values))

    def update(
        self, x: Float[Array, "tokens width"], mixed: Float[Array, "tokens mixed"], dtype: str
    ) -> Float[Array, "tokens width"]:
        if self.gate is not None:
            mixed *= jax.nn.sigmoid(self.gate(x, dtype))
        return self.output(mixed, dtype)
