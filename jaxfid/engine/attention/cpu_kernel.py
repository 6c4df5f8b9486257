"""Fused attention for CPUs, where XLA writes every block of scores to memory and reads it back.

The machine's own C++ compiler builds `cpu_kernel.cc` at first use.
"""

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

from jaxfid import devices
from jaxfid.engine.attention.sight import Attended, Sight
from jaxfid.engine.placement import Placement
from jaxfid.errors import JaxfidError
from jaxfid.models.parts.attention import Projections
from jaxfid.records import digest
from jaxfid.store.atomic import write_bytes

_SOURCE = Path(__file__).with_suffix(".cc")
_FLAGS = ("-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fPIC")


def plan(sight: Sight, capacity: int, placement: Placement) -> None:
    """Each tile finds its own keys."""


def attend(
    projections: Projections,
    sight: Sight,
    plan: None,
    placement: Placement,
    cap: float | None = None,
) -> Attended:
    shape = projections.queries.shape
    results = [jax.ShapeDtypeStruct(one, jnp.float32) for one in (shape, shape[:-1])]
    numbers = (part.astype(jnp.float32) for part in projections)
    indices = (part.astype(jnp.int32) for part in (*sight.tokens, *sight.slots))
    call = jax.ffi.ffi_call(_target(), results)
    return Attended(*call(*numbers, *indices, cap=np.float32(cap or 0)))


@cache
def version() -> str:
    """All that a build depends on. Machines that share a home folder may differ in their CPUs."""
    cpu_and_compiler = sorted(_run_compiler("-dM", "-E", "-xc++", os.devnull).splitlines())
    return digest([_SOURCE.read_text(), _FLAGS, cpu_and_compiler, jaxlib.__version__])


@cache
def _target() -> str:
    """Hands the kernel to XLA, and returns its name there."""
    kept = devices.cache_folder() / "attention" / f"{version()}.so"
    try:
        library = ctypes.CDLL(str(kept))
    except OSError:
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, kept.name)
            headers = jax.ffi.include_dir()
            _run_compiler("-shared", "-isystem", headers, str(_SOURCE), "-o", str(built))
            library = ctypes.CDLL(str(built))
            with suppress(JaxfidError):  # Without a cache, the next run builds it again.
                write_bytes(kept, built.read_bytes())
    name = "jaxfid_tree_attention"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library.TreeAttention))
    return name


def _run_compiler(*arguments: str) -> str:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not compiler or not shutil.which(compiler[0]):
        raise JaxfidError("no C++ compiler was found; install GCC or Clang, or name one in CXX")
    command = [*compiler, *_FLAGS, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        errors = (line for line in done.stderr.splitlines() if "error" in line)
        raise JaxfidError(f"{compiler[0]} could not build it: {next(errors, done.returncode)}")
    return done.stdout
