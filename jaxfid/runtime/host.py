"""What this process may take of the host's memory, and how it shares the cores."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

_PROC = Path("/proc/self")
#: For cgroup v2 and v1: the files of the limits, that of the use, and the caches in memory.stat.
_CGROUP_NAMES = {
    "cgroup2": (
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
    "cgroup": (
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}
#: Beyond this, threads mostly wait for the interpreter, and each holds arrays of its own.
_MOST_THREADS = 4

Item = TypeVar("Item")
Result = TypeVar("Result")


def free_memory() -> int:
    """The least that the host, the cgroups, a Slurm job and the process's own limits leave."""
    import psutil  # An accelerator's machine may lack it.

    left = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                left.append(limit - taken)
        if allotted := _slurm_bytes():
            left.append(allotted - used.rss)
        left += _left_in_cgroups()
    return max(min(left), 0)


def _slurm_bytes() -> int:
    """Not every cluster puts a job in a cgroup. 0 stands for no limit, as it does in Slurm."""
    node, cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0)
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return (node or cpu * cpus) << 20


def _left_in_cgroups() -> Iterator[int]:
    """Cached files count as free, as on the host: weights that were read twice stay `active`."""
    for kind, folder in _cgroups():
        limits, usage, caches = _CGROUP_NAMES[kind]
        for name in limits:
            if (limit := _read(folder / name)).isdigit():
                stats = dict(map(str.split, _read(folder / "memory.stat").splitlines()))
                cached = sum(int(stats.get(cache, 0)) for cache in caches)
                yield int(limit) - max(int(_read(folder / usage) or 0) - cached, 0)


def _cgroups() -> Iterator[tuple[str, Path]]:
    """This process's cgroup and those above it, since a pod's or a job's limit is on a parent."""
    paths = {}
    for line in _read(_PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read(_PROC / "mountinfo").splitlines():
        # A container's mount may show only the part of the hierarchy that is below `top`.
        _, _, _, top, mount, *_, kind, _, _ = line.split(" ")
        if kind in paths and paths[kind].is_relative_to(top):
            inner = paths[kind].relative_to(top)
            yield from ((kind, mount / level) for level in (inner, *inner.parents))


def _read(path: Path) -> str:
    """A level without the memory controller lacks its files."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def keep_freed_memory() -> None:
    """Stops glibc from returning each layer's scratch memory, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, most_mappings = -1, -2, -4
        for option, value in ((trim_threshold, 1 << 30), (top_pad, 64 << 20), (most_mappings, 0)):
            ctypes.CDLL(None).mallopt(option, value)


def release_memory() -> None:
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def side_by_side(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """As `map`. BLAS has a share of its threads meanwhile, since those spin between products."""
    from threadpoolctl import ThreadpoolController

    blas = ThreadpoolController().select(user_api="blas")
    cores = min((library["num_threads"] for library in blas.info()), default=os.cpu_count() or 1)
    threads = max(min(cores, len(items), _MOST_THREADS), 1)
    with blas.limit(limits=cores // threads), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))
