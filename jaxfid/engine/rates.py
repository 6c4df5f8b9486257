"""How fast the device multiplies matrices."""

import time
from functools import cache, partial

import jax
import jax.numpy as jnp

from jaxfid.models.parts.basic import product
from jaxfid.runtime import devices

_square = jax.jit(partial(product, "ij,jk->ik"))


def matmul_rate(dtype: str, size: int, seconds: float) -> float:
    """FLOP/s of square products on one device, at the engine's precision."""
    matrix = jax.random.normal(jax.random.key(0), (size, size), jnp.dtype(dtype))
    _square(matrix, matrix).block_until_ready()
    repeats = 1 if jax.default_backend() == "cpu" else 8
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds or not count:
        for _ in range(repeats):
            result = _square(matrix, matrix)
        result.block_until_ready()
        count += repeats
    return 2 * size**3 * count / elapsed


@cache
def bfloat16_gain() -> float:
    """Over float32. It is about 1 on a device that has no instructions for bfloat16."""
    size = 1024 if jax.default_backend() == "cpu" else 4096
    gain = matmul_rate("bfloat16", size, 0.1) / matmul_rate("float32", size, 0.1)
    return float(devices.leaders_value(gain))
