"""What users wait for besides the device: the host's own work, and whole commands."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import psutil

from jaxfid.bench.children import python
from jaxfid.bench.synthetic import RandomScorer
from jaxfid.bench.timing import Line, Passes
from jaxfid.bench.workloads import Workload
from jaxfid.core.errors import JaxfidError
from jaxfid.engine.sizing import Memory, chunk_geometry
from jaxfid.models.architecture import Attention, DecoderConfig, Dense, Layer, Rope
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.tokens import PromptEncoder

LAYERS, WIDTH, CHUNK = 28, 8, 8192
#: Elsewhere, psutil and Python number threads differently.
_HAS_THREAD_CLOCKS = sys.platform == "linux"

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
    python: float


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

    # The tokenizer's own threads would take work off Python's clocks.
    with closing(_Hollow(like)) as scorer, patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"):
        passes = Passes(scorer, workload)
        passes.first()
        rounds = [(*spent(passes.timed), spent(tokenise).main_thread) for _ in range(repeats)]
    seconds = np.array(rounds)
    clock, main_thread, in_python, tokenising = np.median(seconds, axis=0)
    _, main_thread_ratio, python_ratio, _ = np.median(seconds / seconds[:, -1:], axis=0)
    return replace(
        passes.line("jaxfid", clock),
        main_thread_seconds=main_thread,
        main_thread_ratio=main_thread_ratio,
        python_seconds=in_python if _HAS_THREAD_CLOCKS else None,
        python_ratio=python_ratio if _HAS_THREAD_CLOCKS else None,
        tokenising_seconds=tokenising,
    )


def spent(work: Callable[[], object]) -> Spent:
    """Python's time is the process's, less that of XLA's threads, so ended threads count too."""
    native = _native_threads()
    clock, main_thread, process = time.perf_counter(), time.thread_time(), time.process_time()
    work()
    clock, main_thread = time.perf_counter() - clock, time.thread_time() - main_thread
    process = time.process_time() - process
    # A Python thread lingers for a moment after its end, so only those from before count as XLA's.
    now = _native_threads()
    process -= sum(now[thread] - seconds for thread, seconds in native.items() if thread in now)
    # The kernel gives other threads' times in ticks, which can round to more than they took.
    return Spent(clock, main_thread, max(process, main_thread))


def _native_threads() -> dict[int, float]:
    """The CPU seconds of each thread that Python did not start."""
    # A native thread that has called into Python is listed too, as a dummy.
    pythons = {
        thread.native_id for thread in threading.enumerate() if not thread.name.startswith("Dummy-")
    }
    threads = psutil.Process().threads() if _HAS_THREAD_CLOCKS else []
    return {t.id: t.user_time + t.system_time for t in threads if t.id not in pythons}


def command(name: str, models: Iterable[str], repeats: int) -> Line:
    """A whole process, after one run that fills the store and the cache of compiled programs."""
    ids = [str(Path(model).resolve()) if Path(model).is_dir() else model for model in models]
    if name == "explain":
        ids = ids[:1]
        arguments = ["-c", _EXPLAIN, *ids]
    else:
        arguments = ["-m", "jaxfid", f"models={json.dumps(ids)}", *_OVERRIDES[name]]
    ends = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(1 + repeats):
            with python(arguments, {}, cwd=folder, stdout=subprocess.DEVNULL) as child:
                if child.wait():
                    raise JaxfidError(f"A timed command failed: {child.last_words()}.")
            now = os.times()
            ends.append((now.elapsed, now.children_user + now.children_system))
    clock, cpu = np.median(np.diff(ends, axis=0), axis=0)
    return Line(
        workload=name, method="jaxfid", model=", ".join(ids), seconds=clock, cpu_seconds=cpu
    )
