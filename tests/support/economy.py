"""Settings that spare the tests time. Small models compile for far longer than they run."""

import gc
import os
import ssl
import sys
from functools import cache
from importlib.metadata import version

_FLAGS = "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_use_fusion_emitters=false"
_QUICK_COMPILING = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
# XLA aborts on a flag that it does not know.
if version("jaxlib").startswith("0.10."):
    _QUICK_COMPILING["XLA_FLAGS"] = _FLAGS

#: Each worker has a core to itself, so more threads would only wait for the others' cores.
_ONE_THREAD = {
    "NPROC": "1",  # XLA's
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def economise():
    """Call this before JAX, NumPy and torch are imported."""
    for name, value in (_QUICK_COMPILING | _ONE_THREAD).items():
        os.environ.setdefault(name, value)
    # Without kept bytecode, every child process would compile the whole package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    gc.set_threshold(100_000)
    # Every API client would read all the system's certificates again.
    ssl.create_default_context = cache(ssl.create_default_context)


def as_for_users():
    """The environment for a child process that compiles as a user's would."""
    return {name: value for name, value in os.environ.items() if name not in _QUICK_COMPILING}
