"""What users wait for besides the device: the host's own work, and whole commands."""

import json
import os
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import psutil

from jaxfid.bench.children import last_words, python_for, started
from jaxfid.bench.synthetic import RandomScorer
from jaxfid.bench.timing import Line, Passes
from jaxfid.bench.workloads import Workload
from jaxfid.core.errors import JaxfidError
from jaxfid.engine.sizing import Memory, chunk_geometry
from jaxfid.models.architecture import Attention, DecoderConfig, Dense, Layer, Rope
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.tokens import PromptEncoder

LAYERS, WIDTH, CHUNK = 28, 8, 8192

_OVERRIDES = {
    "check": ["command=check"],
    "rerun": [],
    "rerun_subsets": ["ablation.method=subsets", "ablation.unit=word", "task.limit=10"],
}
_EXPLAIN = """
import sys, tempfile, jaxfid
text = "The soup was cold. The staff were kind. Was it a good meal?"
jaxfid.explain(sys.argv[1], text, labels=["yes", "no"], store=tempfile.mkdtemp(dir="."))
"""


class Spent(NamedTuple):
    """Seconds on the clock, and CPU seconds: of the calling thread, and of all Python's threads."""

    clock: float
    main_thread: float
    python: float | None


class _Hollow(RandomScorer):
    """A model's tokenizer in front of layers of negligible width, in an accelerator's chunks."""

    def __init__(self, like: LocalScorer) -> None:
        super().__init__(like.model, like.settings, like.store)
        self.like = like

    @cached_property
    def encoder(self) -> PromptEncoder:
        return self.like.encoder

    @cached_property
    def config(self) -> DecoderConfig:
        layer = Layer(Attention(1, 1, WIDTH, WIDTH**-0.5, Rope(1e4)), Dense(WIDTH, "silu"))
        return replace(
            self.like.config,
            layers=(layer,) * LAYERS,
            vocabulary=self.encoder.backend.get_vocab_size(),
            width=WIDTH,
            layer_inputs=None,
        )

    def memory(self) -> Memory:
        return super().memory()._replace(geometry=chunk_geometry(CHUNK, "gpu", self.mesh))


def host_alone(like: LocalScorer, workload: Workload, repeats: int) -> Line:
    """What it costs to feed an accelerator, against tokenising the same variants."""

    def tokenise() -> None:
        for job in workload.jobs:
            like.encoder.encode_many([job.prompt.edited(edit) for edit in job.variants])

    with closing(_Hollow(like)) as scorer, _tokenising_on_the_calling_thread():
        passes = Passes(scorer, workload)
        passes.first()
        rounds = [(spent(passes.timed), spent(tokenise).main_thread) for _ in range(repeats)]
    python = [(used.python, baseline) for used, baseline in rounds if used.python is not None]
    return replace(
        passes.line("jaxfid", median(used.clock for used, _ in rounds)),
        main_thread_seconds=median(used.main_thread for used, _ in rounds),
        main_thread_ratio=median(used.main_thread / baseline for used, baseline in rounds),
        python_seconds=median(seconds for seconds, _ in python) if python else None,
        python_ratio=median(seconds / baseline for seconds, baseline in python) if python else None,
        tokenising_seconds=median(baseline for _, baseline in rounds),
    )


def spent(work: Callable[[], object]) -> Spent:
    """Python's time is the process's, less that of XLA's threads, so ended threads count too."""
    native = _native_threads()
    clock, main_thread, process = time.perf_counter(), time.thread_time(), time.process_time()
    work()
    clock, main_thread = time.perf_counter() - clock, time.thread_time() - main_thread
    process = time.process_time() - process
    if sys.platform != "linux":  # Elsewhere, psutil and Python number threads differently.
        return Spent(clock, main_thread, None)
    # A Python thread lingers for a moment after its end, so only those from before count as XLA's.
    now = _native_threads()
    process -= sum(now[thread] - seconds for thread, seconds in native.items() if thread in now)
    # The kernel gives other threads' times in ticks, which can round to more than they took.
    return Spent(clock, main_thread, max(process, main_thread))


def _native_threads() -> dict[int, float]:
    """The CPU seconds of each thread that Python did not start."""
    if sys.platform != "linux":
        return {}
    # A native thread that has called into Python is listed too, as a dummy.
    pythons = {
        thread.native_id for thread in threading.enumerate() if not thread.name.startswith("Dummy-")
    }
    threads = psutil.Process().threads()
    return {
        thread.id: thread.user_time + thread.system_time
        for thread in threads
        if thread.id not in pythons
    }


@contextmanager
def _tokenising_on_the_calling_thread() -> Iterator[None]:
    """The tokenizer's own threads would otherwise take work off Python's clocks."""
    variable = "TOKENIZERS_PARALLELISM"
    before, os.environ[variable] = os.environ.get(variable), "false"
    try:
        yield
    finally:
        if before is None:
            del os.environ[variable]
        else:
            os.environ[variable] = before


def command(name: str, models: Iterable[str], repeats: int) -> Line:
    """A whole process, after one run that fills the store and the cache of compiled programs."""
    ids = [str(Path(model).resolve()) if Path(model).is_dir() else model for model in models]
    arguments, environment = python_for("jaxfid")
    if name == "explain":
        ids = ids[:1]
        arguments = [sys.executable, "-c", _EXPLAIN, *ids]
    else:
        arguments += [f"models={json.dumps(ids)}", *_OVERRIDES[name]]
    with tempfile.TemporaryDirectory() as folder:
        _, *rounds = (_seconds(arguments, Path(folder), environment) for _ in range(1 + repeats))
    clock, cpu = np.median(rounds, axis=0)
    return Line(
        workload=name, method="jaxfid", model=", ".join(ids), seconds=clock, cpu_seconds=cpu
    )


def _seconds(arguments: Sequence[str], folder: Path, environment: dict[str, str]) -> np.ndarray:
    """On the clock, and of the CPU."""

    def now() -> np.ndarray:
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return np.array([time.perf_counter(), used.ru_utime + used.ru_stime])

    before = now()
    with started(arguments, folder / "log", cwd=folder, env=environment) as process:
        if process.wait():
            raise JaxfidError(f"A timed command failed: {last_words(process, folder / 'log')}.")
    return now() - before
