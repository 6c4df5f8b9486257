"""How much more of the host's memory this process may take."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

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


def available() -> int:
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
