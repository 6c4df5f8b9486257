"""Measurements of the device and the process."""

import resource
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxfid.models.parts.basic import product

#: Measures the matmul rates of a precision on a mesh.
Probe = Callable[[str, Mesh], list[float]]

_square = jax.jit(partial(product, "ij,jk->ik"))


def matmul_rates(
    dtype: str, mesh: Mesh, seconds: float = 0.7, sizes: Sequence[int] = ()
) -> list[float]:
    """FLOP/s of square products of several sizes, at the engine's precision, on all devices."""
    on_cpu, rates = jax.default_backend() == "cpu", []
    for size in sizes or ((1024, 2048, 3072) if on_cpu else (4096, 8192, 16384)):
        matrix = jax.random.normal(jax.random.key(0), (size, size), jnp.dtype(dtype))
        _square(matrix, matrix).block_until_ready()
        count, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            repeats = 1 if on_cpu else 8
            for _ in range(repeats):
                result = _square(matrix, matrix)
            result.block_until_ready()
            count += repeats
        rates.append(2 * size**3 * count / elapsed)
    return [rate * (1 if on_cpu else mesh.size) for rate in rates]


def peak_bytes() -> int:
    """The device's peak where it reports one, and otherwise the whole process's."""
    stats = jax.local_devices()[0].memory_stats() or {}
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return stats.get("peak_bytes_in_use", resident * (1 if sys.platform == "darwin" else 1024))


@contextmanager
def compilations() -> Iterator[list[float]]:
    """The seconds of each program that is compiled, or loaded from the cache."""
    seconds: list[float] = []

    def note(event: str, duration_secs: float, **_: str | int) -> None:
        if event.endswith("backend_compile_duration"):
            seconds.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seconds
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
