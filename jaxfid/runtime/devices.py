"""The JAX runtime: compilation cache, precision, the mesh and several hosts.

JAX is imported where it is used, so that a run with no local model never waits for it.
"""

import ipaddress
import json
import sys
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool

from jaxfid.config.settings import DistributedSettings, MeshSettings
from jaxfid.core import digest
from jaxfid.core.errors import JaxfidError
from jaxfid.runtime import host
from jaxfid.runtime.remembered import cache_folder

if TYPE_CHECKING:
    from jax.sharding import Mesh


def keep_compilations() -> None:
    """Turn on JAX's persistent compilation cache, unless the user has placed it already."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def join_cluster(settings: DistributedSettings) -> None:
    """Connect to the other hosts. With no coordinator given, JAX detects Slurm and TPU pods."""
    if not (settings.enabled or settings.coordinator) or several_hosts():
        return
    import jax

    # The leader and the others reach a program through different calls. With those call stacks
    # compiled in, JAX 0.12 takes them for different programs, and each host waits for the other.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if settings.coordinator is None:
        try:
            jax.distributed.initialize()
        except ValueError:
            raise JaxfidError(
                "distributed.enabled found no Slurm job or TPU pod. Unset it, or give "
                "distributed.coordinator, distributed.processes and distributed.process_id."
            ) from None
        return
    if settings.processes is None or settings.process_id is None:
        raise JaxfidError(
            "distributed.coordinator needs distributed.processes and distributed.process_id."
        )
    jax.distributed.initialize(
        settings.coordinator,
        settings.processes,
        settings.process_id,
        coordinator_bind_address=_bind_address(settings.coordinator),
        cluster_detection_method="deactivate",
    )


def _bind_address(coordinator: str) -> str | None:
    """A machine may resolve its own name to loopback, so a name listens on every interface."""
    name = coordinator.rpartition(":")[0].strip("[]")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return coordinator if name == "localhost" else None
    return coordinator


def several_hosts() -> bool:
    if "jax" not in sys.modules:
        return False
    import jax  # Waits, if another thread is importing it.

    return jax.distributed.is_initialized()


def is_leader() -> bool:
    """Whether this process owns the store and the output files."""
    if not several_hosts():
        return True
    import jax

    return jax.process_index() == 0


def leaders(flags: Bool[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape"]:
    """The leader's flags on every host, so that all of them run the same programs."""
    if not several_hosts():
        return flags
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.broadcast_one_to_all(flags.astype(np.int32))) > 0


def leaders_value(content: Any) -> Any:
    """The leader's value on every host, for anything that JSON can hold."""
    if not several_hosts():
        return content
    from jax.experimental.multihost_utils import broadcast_one_to_all

    encoded = np.frombuffer(json.dumps(content).encode(), np.uint8).astype(np.int32)
    size = int(broadcast_one_to_all(np.int32(len(encoded))))
    sent = broadcast_one_to_all(np.resize(encoded, size))
    return json.loads(np.asarray(sent).astype(np.uint8).tobytes())


def unanimous(flags: Bool[np.ndarray, " flags"]) -> Bool[np.ndarray, " flags"]:
    """Those that are set on every host."""
    if not several_hosts():
        return flags
    from jax.experimental.multihost_utils import process_allgather

    return np.asarray(process_allgather(flags.astype(np.int32))).min(0) > 0


def require_same(content: object, what: str) -> None:
    """Hosts that differ in weights or rows would mix them into plausible wrong numbers."""
    from jax.experimental import multihost_utils

    hashed = np.frombuffer(bytes.fromhex(digest(content)), np.int32)
    if (multihost_utils.process_allgather(hashed) != hashed).any():
        raise JaxfidError(f"The hosts differ in {what}. Give each the same files.")


def default_dtype() -> str:
    # JAX reaches an accelerator only through a plugin, and a finished run need not import it.
    if not (entry_points(group="jax_plugins") or find_spec("jax_plugins") or find_spec("libtpu")):
        return "float32"
    import jax

    return "float32" if jax.default_backend() == "cpu" else "auto"


def make_mesh(settings: MeshSettings) -> "Mesh":
    """By default, every device that the `model` axis leaves over goes to `data`."""
    import jax
    from jax.sharding import AxisType, Mesh

    devices = jax.devices()
    data = settings.data or max(len(devices) // settings.model, 1)
    if data * settings.model > len(devices):
        raise JaxfidError(
            f"mesh.data={data} times mesh.model={settings.model} needs {data * settings.model} "
            f"devices, and JAX sees {len(devices)}. Lower one of them."
        )
    grid = np.array(devices[: data * settings.model]).reshape(data, settings.model)
    if len({device.process_index for device in grid.flat}) < jax.process_count():
        raise JaxfidError("The mesh leaves a host idle. Raise mesh.data, or leave it unset.")
    return Mesh(grid, ("data", "model"), axis_types=(AxisType.Auto, AxisType.Auto))


def free_bytes(mesh: "Mesh") -> int:
    """Memory left on each device of the mesh. CPU devices share the host's."""
    stats = mesh.local_devices[0].memory_stats()
    if stats and "bytes_limit" in stats:
        free = stats["bytes_limit"] - stats["bytes_in_use"]
    else:
        free = host.free_memory() // len(mesh.local_devices)
    if several_hosts():
        from jax.experimental import multihost_utils

        free = int(multihost_utils.process_allgather(np.int32(free >> 20)).min()) << 20
    return free
