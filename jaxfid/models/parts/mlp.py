"""The MLPs: dense, or experts behind a router. Grouping tokens by expert is left to the engine."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxfid.models.architecture import Dense, DenseAndExperts, Experts, Mlp
from jaxfid.models.parts.basic import ACTIVATIONS, Maker, Weight, product, rounded


class Bank(NamedTuple):
    """The weights of several experts, but for the bias of their outputs."""

    gate: Float[Array, "experts width hidden"]
    up: Float[Array, "experts width hidden"]
    down: Float[Array, "experts hidden width"]
    gate_bias: Float[Array, "experts hidden"] | None
    up_bias: Float[Array, "experts hidden"] | None


class Routes(NamedTuple):
    experts: Int[Array, "tokens active"]
    shares: Float[Array, "tokens active"]


#: For each token, the sum over its experts of `through_experts`, weighted by their shares.
Dispatch = Callable[[Bank, Dense, Array, Routes], Array]


def through_experts(
    bank: Bank, kind: Dense, x: Float[Array, "experts rows width"]
) -> Float[Array, "experts rows width"]:
    """Each expert on rows of its own."""

    def widened(kernel: Array, bias: Array | None) -> Array:
        y = product("erw,ewh->erh", x, kernel)
        return y if bias is None else y + bias[:, None]

    hidden = _gated(widened(bank.gate, bank.gate_bias), widened(bank.up, bank.up_bias), kind)
    return product("erh,ehw->erw", rounded(hidden, x.dtype), bank.down)


class DenseMlp(nnx.Module):
    def __init__(self, make: Maker, kind: Dense) -> None:
        self.kind = kind
        self.gate = make.widening("gate", kind.width, bias=kind.bias) if kind.gated else None
        self.up = make.widening("up", kind.width, bias=kind.bias)
        self.down = make.narrowing("down", kind.width, bias=kind.bias)

    def __call__(
        self, x: Float[Array, "tokens width"], dtype: str, dispatch: Dispatch
    ) -> Float[Array, "tokens width"]:
        up = self.up(x, dtype)
        if self.gate is None:
            return self.down(ACTIVATIONS[self.kind.activation](up), dtype)
        return self.down(_gated(self.gate(x, dtype), up, self.kind), dtype)


class ExpertMlp(nnx.Module):
    def __init__(self, make: Maker, kind: Experts) -> None:
        self.kind, width, each = kind, make.config.width, kind.each
        self.router = make.linear("router", Weight((width, kind.count)), each.bias)
        widening = Weight((kind.count, width, each.width), 2)
        self.gate = make.linear("experts.gate", widening, each.bias)
        self.up = make.linear("experts.up", widening, each.bias)
        self.down = make.linear(
            "experts.down", Weight((kind.count, each.width, width), 1), each.bias
        )
        self.shared = DenseMlp(make.within("shared"), kind.shared) if kind.shared else None
        self.shared_gate = make.linear("shared_gate", Weight((width, 1))) if kind.shared else None

    def routes(self, x: Float[Array, "tokens width"]) -> Routes:
        # In float32 whatever the dtype, since rounding here would choose other experts.
        scores = self.router(x, "float32")
        top, experts = jax.lax.top_k(scores, self.kind.active)
        among = top if self.kind.renormalised else scores
        return Routes(experts, jnp.exp(top - jax.nn.logsumexp(among, -1, keepdims=True)))

    def routed(
        self, x: Float[Array, "tokens width"], routes: Routes, dtype: str, dispatch: Dispatch
    ) -> Float[Array, "tokens width"]:
        parts = (self.gate.kernel, self.up.kernel, self.down.kernel, self.gate.bias, self.up.bias)
        bank = Bank._make(None if part is None else part[...] for part in parts)
        y = dispatch(bank, self.kind.each, x.astype(dtype), routes)
        if self.down.bias is not None:
            y += (routes.shares[..., None] * self.down.bias[...][routes.experts]).sum(1)
        return y

    def __call__(
        self, x: Float[Array, "tokens width"], dtype: str, dispatch: Dispatch
    ) -> Float[Array, "tokens width"]:
        y = self.routed(x, self.routes(x), dtype, dispatch)
        if self.shared is not None and self.shared_gate is not None:
            y += jax.nn.sigmoid(self.shared_gate(x, dtype)) * self.shared(x, dtype, dispatch)
        return y


class DenseAndExpertMlp(nnx.Module):
    def __init__(self, make: Maker, kind: DenseAndExperts) -> None:
        self.dense_norm = make.norm("mlp_norm")
        self.dense = DenseMlp(make, kind.dense)
        self.dense_output_norm = make.norm("dense_output_norm")
        self.router_norm = make.norm("router_norm")
        self.expert_scales = make.weight("expert_scales", Weight((kind.experts.count,)))
        self.experts_norm = make.norm("experts_norm")
        self.experts = ExpertMlp(make, kind.experts)
        self.experts_output_norm = make.norm("experts_output_norm")

    def __call__(
        self, x: Float[Array, "tokens width"], dtype: str, dispatch: Dispatch
    ) -> Float[Array, "tokens width"]:
        experts, shares = self.experts.routes(self.router_norm(x) * x.shape[-1] ** -0.5)
        routes = Routes(experts, shares * self.expert_scales[...][experts])
        routed = self.experts.routed(self.experts_norm(x), routes, dtype, dispatch)
        dense = self.dense(self.dense_norm(x), dtype, dispatch)
        return self.dense_output_norm(dense) + self.experts_output_norm(routed)


def mlp_of(make: Maker, kind: Mlp) -> DenseMlp | ExpertMlp | DenseAndExpertMlp:
    if isinstance(kind, Dense):
        return DenseMlp(make, kind)
    return ExpertMlp(make, kind) if isinstance(kind, Experts) else DenseAndExpertMlp(make, kind)


def _gated(
    gate: Float[Array, "*shape"], up: Float[Array, "*shape"], kind: Dense
) -> Float[Array, "*shape"]:
    if kind.limit is None:
        return ACTIVATIONS[kind.activation](gate) * up
    gate, up = jnp.minimum(gate, kind.limit), jnp.clip(up, -kind.limit, kind.limit)
    return gate * jax.nn.sigmoid(kind.slope * gate) * (up + 1)
