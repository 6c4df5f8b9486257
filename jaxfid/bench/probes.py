"""Measurements of the device and the process."""

import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import jax
from jax.sharding import Mesh

from jaxfid.engine.rates import matmul_rate

#: Measures the matmul rates of a precision on a mesh.
Probe = Callable[[str, Mesh], list[float]]


def matmul_rates(
    dtype: str, mesh: Mesh, seconds: float = 0.7, sizes: Sequence[int] = ()
) -> list[float]:
    """FLOP/s of several square products, on all devices. `auto` is set against bfloat16."""
    on_cpu, dtype = jax.default_backend() == "cpu", "float32" if dtype == "float32" else "bfloat16"
    sizes = sizes or ((1024, 2048, 3072) if on_cpu else (4096, 8192, 16384))
    return [matmul_rate(dtype, size, seconds) * (1 if on_cpu else mesh.size) for size in sizes]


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
