"""The host alone: what it costs to feed an accelerator, against tokenising the same variants."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from statistics import median
from typing import NamedTuple

import psutil

from jaxfid.bench.lines import Line
from jaxfid.bench.random_model import RandomScorer
from jaxfid.bench.timing import Passes
from jaxfid.bench.workloads import Workload
from jaxfid.engine.sizing import Memory, geometry_of
from jaxfid.models.architecture import Attention, DecoderConfig, Dense, Layer
from jaxfid.models.rope import Rope
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.tokens import PromptEncoder

LAYERS, WIDTH, CHUNK = 28, 8, 8192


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
        return super().memory()._replace(geometry=geometry_of(CHUNK, "gpu", self.mesh))


def host_alone(like: LocalScorer, workload: Workload, repeats: int) -> Line:
    def tokenise() -> None:
        for job in workload.jobs:
            like.encoder.encode_many([job.prompt.edited(edit) for edit in job.variants])

    with closing(_Hollow(like)) as scorer, _tokenising_on_the_calling_thread():
        passes = Passes(scorer, workload)
        passes.first()
        rounds = [(spent(passes.timed), spent(tokenise).main_thread) for _ in range(repeats)]
    python = [(own.python, floor) for own, floor in rounds if own.python is not None]
    return replace(
        passes.line("jaxfid", median(own.clock for own, _ in rounds)),
        main_thread_seconds=median(own.main_thread for own, _ in rounds),
        main_thread_ratio=median(own.main_thread / floor for own, floor in rounds),
        python_seconds=median(seconds for seconds, _ in python) if python else None,
        python_ratio=median(seconds / floor for seconds, floor in python) if python else None,
        tokenising_seconds=median(floor for _, floor in rounds),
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
    own = {one.native_id for one in threading.enumerate() if not one.name.startswith("Dummy-")}
    threads = psutil.Process().threads()
    return {one.id: one.user_time + one.system_time for one in threads if one.id not in own}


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
