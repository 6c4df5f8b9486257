"""What every part is built from: weights, products, linear maps and norms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxfid.models.architecture import DecoderConfig

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


@dataclass(frozen=True)
class Weight:
    """A weight's shape, the axis that the mesh may split, and the unit of that split."""

    shape: tuple[int, ...]
    split_axis: int | None = None
    split_unit: int = 1


#: Supplies each weight by name: from a checkpoint, at random, or as a bare shape.
Supply = Callable[[str, Weight], Any]


#: JAX's name for float32 products in bfloat16 parts. Its `default_matmul_precision` turns them on.
SPLIT = "BF16_BF16_F32_X3"


def product(subscripts: str, left: Array, right: Array) -> Array:
    """An einsum in the type of `left` that accumulates in float32, and never rounds to TF32."""
    precision = "highest" if left.dtype == jnp.float32 else "default"
    if precision == "highest" and jax.default_matmul_precision.value == SPLIT:
        if right.dtype == jnp.bfloat16:
            return product_in_parts(subscripts, 2, left, right)
        precision = SPLIT
    right = right.astype(left.dtype)
    return jnp.einsum(
        subscripts, left, right, precision=precision, preferred_element_type=jnp.float32
    )


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def product_in_parts(subscripts: str, count: int, left: Array, right: Array) -> Array:
    """Of float32 and bfloat16 at the latter's speed. Each part keeps 8 more bits of `left`."""
    parts = []
    for _ in range(count):
        # XLA would drop a cast that is undone at once.
        parts.append(jax.lax.reduce_precision(left, exponent_bits=8, mantissa_bits=7))
        left -= parts[-1]
    if left.size > right.size // 8:
        return reduce(jnp.add, (product(subscripts, rounded(p, right.dtype), right) for p in parts))
    # With few rows, the time goes into reading `right`, so the parts share one product.
    inputs, output = subscripts.split("->")
    axis = output.index(inputs[0])
    stacked = f"P{inputs}->{output[:axis]}P{output[axis:]}"
    return product(stacked, jnp.stack(parts).astype(right.dtype), right).sum(axis)


@product_in_parts.defjvp
def _slope(subscripts: str, count: int, values: Any, slopes: Any) -> tuple[Array, Array]:
    """Through the parts, a gradient would be rounded to bfloat16. `right` is a weight."""
    left, right = values
    slope = product(subscripts, slopes[0], right.astype(jnp.float32))
    return product_in_parts(subscripts, count, left, right), slope


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def rounded(x: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """`x.astype(dtype)`, which for bfloat16 takes XLA twice as long on a CPU."""
    if (x.dtype, jnp.dtype(dtype)) != (jnp.float32, jnp.bfloat16):
        return x.astype(dtype)

    def upper_half(x: Array) -> Array:
        bits = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7).view(jnp.uint32)
        return (bits >> 16).astype(jnp.uint16).view(dtype)

    return jax.lax.platform_dependent(x, cpu=upper_half, default=lambda x: x.astype(dtype))


@rounded.defjvp
def _rounded_slope(dtype: DTypeLike, values: Any, slopes: Any) -> tuple[Array, Array]:
    return rounded(values[0], dtype), slopes[0].astype(dtype)


def capped(x: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    """A soft cap. What is not finite stays so."""
    return x if cap is None else jnp.where(jnp.isinf(x), x, cap * jnp.tanh(x / cap))


def root_mean_square(x: Float[Array, "*rows size"], epsilon: float) -> Float[Array, "*rows 1"]:
    return jnp.sqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


class Linear(nnx.Module):
    def __init__(self, kernel: nnx.Param, bias: nnx.Param | None) -> None:
        self.kernel, self.bias = kernel, bias

    def __call__(self, x: Float[Array, "tokens inputs"], dtype: str) -> Float[Array, "tokens out"]:
        y = product("ti,io->to", rounded(x, dtype), self.kernel[...])
        return y if self.bias is None else y + self.bias[...]


class Norm(nnx.Module):
    """RMSNorm or LayerNorm, in the parts that attribution needs: linear(x) / scale(x) + bias."""

    def __init__(
        self, gain: nnx.Param, bias: nnx.Param | None, epsilon: float, gain_offset: float
    ) -> None:
        self.gain, self.bias, self.epsilon, self.gain_offset = gain, bias, epsilon, gain_offset

    def linear(self, x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
        return self._centred(x) * (self.gain[...] + self.gain_offset)

    def scale(self, x: Float[Array, "*rows size"]) -> Float[Array, "*rows 1"]:
        return root_mean_square(self._centred(x), self.epsilon)

    def __call__(self, x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
        y = self.linear(x) * (1 / self.scale(x))
        return y if self.bias is None else y + self.bias[...]

    def _centred(self, x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
        return x if self.bias is None else x - x.mean(-1, keepdims=True)


def normed(norm: Norm | None, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return x if norm is None else norm(x)


@dataclass(frozen=True)
class Maker:
    """Makes the pieces of one part, and asks `supply` for their weights under `prefix`."""

    supply: Supply
    config: DecoderConfig
    prefix: str = ""

    def within(self, name: str) -> "Maker":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def weight(self, name: str, weight: Weight) -> nnx.Param:
        return nnx.Param(self.supply(self.prefix + name, weight))

    def linear(self, name: str, kernel: Weight, bias: bool = False) -> Linear:
        offsets = Weight((*kernel.shape[:-2], kernel.shape[-1]), split_unit=kernel.split_unit)
        return Linear(
            self.weight(f"{name}.weight", kernel),
            self.weight(f"{name}.bias", offsets) if bias else None,
        )

    def widening(self, name: str, size: int, unit: int = 1, bias: bool = False) -> Linear:
        """From the residual stream. The mesh splits its outputs, in whole `unit`s."""
        return self.linear(name, Weight((self.config.width, size), 1, unit), bias)

    def narrowing(self, name: str, size: int, unit: int = 1, bias: bool = False) -> Linear:
        """Back to the residual stream. The mesh splits its inputs."""
        return self.linear(name, Weight((size, self.config.width), 0, unit), bias)

    def norm(self, name: str, size: int = 0, gain_offset: float | None = None) -> Norm:
        config, weight = self.config, Weight((size or self.config.width,))
        return Norm(
            self.weight(f"{name}.weight", weight),
            self.weight(f"{name}.bias", weight) if config.layer_norm else None,
            config.norm_epsilon,
            config.gain_offset if gain_offset is None else gain_offset,
        )
