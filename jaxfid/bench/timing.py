"""Times jaxfid and the baselines in turn on the same prompts, after compilation."""

import logging
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxfid.bench import baselines
from jaxfid.bench.children import Baseline
from jaxfid.bench.workloads import Workload
from jaxfid.core.errors import JaxfidError
from jaxfid.engine.engine import Work
from jaxfid.engine.rates import matmul_rate
from jaxfid.models.sharding import active_parameters
from jaxfid.scorers.local.scorer import LocalScorer

log = logging.getLogger(__name__)

#: The largest difference in log-odds that counts as agreement. bfloat16 has 8 bits.
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.5}

#: A first pass that is this long, and all but free of compiling, counts as a round.
_LONG_SECONDS, _NEGLIGIBLE = 60, 0.02

#: Measures the matmul rates of a precision on a mesh.
RateMeter = Callable[[str, Mesh], list[float]]


@dataclass(frozen=True, kw_only=True)
class Line:
    """A line of bench.csv: one method on one workload. What was not measured is None."""

    unit: str | None = None
    method: str
    seconds: float
    ablations_per_second: float | None = None
    tree_tokens_per_second: float | None = None
    jaxfid_speedup: float | None = None
    share_of_ceiling: float | None = None
    matmul_gflops: float | None = None
    largest_difference: float | None = None
    agrees: bool | None = None
    tree_tokens: int | None = None
    padding: float | None = None
    shapes: int | None = None
    compilations: int | None = None
    compile_seconds: float | None = None
    peak_memory_gb: float | None = None
    prompts: int | None = None
    ablations: int | None = None
    model: str
    task: str | None = None
    dtype: str | None = None
    device: str | None = None
    chunk: int | None = None
    workload: str
    attention: str | None = None
    dispatches: int | None = None
    interleaved: bool | None = None
    main_thread_seconds: float | None = None
    python_seconds: float | None = None
    tokenising_seconds: float | None = None
    main_thread_ratio: float | None = None
    python_ratio: float | None = None
    float32_error: float | None = None
    next_token_float32_error: float | None = None
    cpu_seconds: float | None = None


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


def compare(
    scorer: LocalScorer,
    workloads: Sequence[Workload],
    names: Sequence[str],
    repeats: int,
    meter: RateMeter,
    exact: LocalScorer | None = None,
) -> Iterator[Line]:
    """A line for each workload and method, with its error against `exact` if that is given."""
    timings = [Timing(scorer, workload, names, meter) for workload in workloads]
    finished = _rounds(scorer, timings, names, repeats)
    # float32 waits until all are timed, so that its memory is in no figure.
    for timing in list(finished) if exact else finished:
        yield from timing.lines(exact)


def _rounds(
    scorer: LocalScorer, timings: Sequence["Timing"], names: Sequence[str], repeats: int
) -> Iterator["Timing"]:
    """Each once it is done. Where memory is short, the baselines go first."""
    names = [name for name in names if any(name in timing.baselines for timing in timings)]
    together = baselines.fit_beside_jaxfid(scorer, names)
    longest = max(max(scorer.lengths(timing.workload.jobs)) for timing in timings)
    with baselines.running(scorer, names, longest) as running:
        for timing in timings:
            timing.run(repeats, running, with_jaxfid=together)
            if together:
                yield timing
    if not together:
        for timing in timings:
            timing.run(repeats, {}, with_jaxfid=True)
            yield timing


class Passes:
    """jaxfid on one workload, with an engine sized for it as a run's would be."""

    def __init__(self, scorer: LocalScorer, workload: Workload) -> None:
        self.scorer, self.workload = scorer, workload

    def first(self) -> tuple[float, list[Any]]:
        """The pass that compiles. It notes the work that each pass does."""
        self.scorer.prepare(self.workload.jobs, self.workload.readout)
        engine = self.scorer.engine()
        with compilations() as compiled:
            result = self.timed()
        self.work, self.chunk = engine.work, engine.geometry.chunk
        self.facts: dict[str, Any] = {
            "compilations": len(compiled),
            "compile_seconds": sum(compiled),
            "peak_memory_gb": peak_bytes() / 1e9,
        }
        if not self.workload.set_up:
            self.facts |= {
                "tree_tokens": self.work.tokens,
                "padding": self.work.padding / (self.work.tokens + self.work.padding),
                "shapes": len(self.work.shapes),
                "attention": engine.attention_choice.name,
                "dispatches": self.work.dispatches,
            }
        return result

    def timed(self) -> tuple[float, list[Any]]:
        """Everything that a run does between text and scores."""
        if self.workload.set_up:
            call, started = self.workload.set_up(self.scorer), time.perf_counter()
            parts = call()
            return time.perf_counter() - started, parts
        engine = self.scorer.engine()
        engine.work = Work()
        started = time.perf_counter()
        scores = list(self.scorer.sweep(engine, self.workload.jobs, self.workload.readout))
        seconds = time.perf_counter() - started
        if failed := next((score for score in scores if score.status != "ok"), None):
            raise JaxfidError(f"A benchmark prompt cannot be scored: {failed.note}.")
        return seconds, scores

    def line(self, method: str, seconds: float) -> Line:
        workload, scorer = self.workload, self.scorer
        return Line(
            unit=workload.unit,
            method=method,
            seconds=seconds,
            ablations_per_second=workload.ablations / seconds or None,
            tree_tokens_per_second=None if workload.set_up else self.work.tokens / seconds,
            prompts=len(workload.jobs),
            ablations=workload.ablations,
            model=scorer.name,
            task=workload.task,
            dtype=scorer.dtype,
            device=f"{scorer.mesh.size} x {jax.local_devices()[0].device_kind}",
            chunk=self.chunk,
            workload=workload.name,
            **(self.facts if method == "jaxfid" else {}),
        )


class Timing:
    """The rounds of one workload."""

    def __init__(
        self, scorer: LocalScorer, workload: Workload, names: Sequence[str], meter: RateMeter
    ) -> None:
        self.scorer, self.workload, self.passes = scorer, workload, Passes(scorer, workload)
        self.baselines = [name for name in names if name in workload.baselines]
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.answers: dict[str, np.ndarray] = {}
        self.rates: list[np.ndarray] = []
        self._rates = partial(meter, baselines.precision(scorer), scorer.mesh)

    def run(self, repeats: int, running: Mapping[str, Baseline], with_jaxfid: bool) -> None:
        rivals = {name: running[name] for name in self.baselines if name in running}
        with closing(self.scorer):
            for number in range(1, repeats + 1):
                if with_jaxfid:
                    self._jaxfids_turn()
                for name, baseline in rivals.items():
                    self._requests.prepare(baseline)
                    started = time.perf_counter()
                    self.answers[name] = self._requests.put_to(name, baseline)
                    self.seconds[name].append(time.perf_counter() - started)
                timed = ", ".join(f"{n} {s[number - 1]:.1f} s" for n, s in self.seconds.items())
                log.info("%s, round %d of %d: %s", self.workload.name, number, repeats, timed)
            if with_jaxfid:
                self.expected = self._expected(self.scorer, self.answers["jaxfid"])
                self.interleaved = bool(rivals)

    def lines(self, exact: LocalScorer | None) -> Iterator[Line]:
        """Ratios are taken within a round, and then their median."""
        rates = np.array(self.rates)[:, np.median(self.rates, axis=0).argmax()]
        least_seconds = self._operations() / rates
        errors = self._errors(exact) if exact else {}
        precision, is_scoring = baselines.precision(self.scorer), not self.workload.set_up
        # In bfloat16, gradients and greedy replies drift apart by no known bound.
        is_checked = is_scoring or precision == "float32"
        for name in ("jaxfid", *self.baselines):
            seconds = np.array(self.seconds[name])
            difference = _difference(self.answers[name], self.expected[name])
            yield replace(
                self.passes.line(name, float(np.median(seconds))),
                jaxfid_speedup=float(np.median(seconds / self.seconds["jaxfid"])),
                share_of_ceiling=float(np.median(least_seconds / seconds)) if is_scoring else None,
                matmul_gflops=float(np.median(rates)) / 1e9,
                largest_difference=difference,
                agrees=difference <= TOLERANCE[precision] if is_checked else None,
                interleaved=None if name == "jaxfid" else self.interleaved,
                float32_error=errors.get(name),
                next_token_float32_error=errors.get(f"{name} next token"),
            )

    def _expected(self, scorer: LocalScorer, answers: np.ndarray) -> dict[str, np.ndarray]:
        """What each method would give if it agreed with `scorer`, whose `answers` these are."""
        expected = dict.fromkeys(["jaxfid", *self.baselines], answers)
        if "openvino" in expected:
            expected["openvino"] = _likeliest(scorer, self.workload)
        return expected

    def _errors(self, exact: LocalScorer) -> dict[str, float]:
        with closing(exact):
            try:
                answers = self.workload.answers(Passes(exact, self.workload).first()[1])
            except JaxfidError as error:  # Such as too little memory. The timings still stand.
                log.warning("No error against float32 is given: %s", error)
                return {}
            expected = self._expected(exact, answers)
        errors = {
            name: _difference(self.answers[name], values) for name, values in expected.items()
        }
        if "openvino" in expected:
            errors["openvino next token"] = errors["openvino"]
            errors["jaxfid next token"] = _difference(
                self.expected["openvino"], expected["openvino"]
            )
        return errors

    @cached_property
    def _requests(self) -> baselines.Requests:
        return baselines.Requests(self.scorer, self.workload)

    def _jaxfids_turn(self) -> None:
        # A shared machine's rate drifts, so it is taken on both sides of jaxfid's turn.
        before, is_first = self._rates(), not self.rates
        seconds, scores = self.passes.first() if is_first else self.passes.timed()
        compiling = self.passes.facts["compile_seconds"]
        if is_first and (seconds < _LONG_SECONDS or compiling > _NEGLIGIBLE * seconds):
            before = self._rates()
            seconds, scores = self.passes.timed()
        self.rates.append(np.mean([before, self._rates()], axis=0))
        self.seconds["jaxfid"].append(seconds)
        self.answers["jaxfid"] = self.workload.answers(scores)

    def _operations(self) -> int:
        """What the layers need for the tree's tokens."""
        config, work = self.scorer.config, self.passes.work
        dense = 2 * active_parameters(config) * work.tokens
        attention = 4 * min(kind.heads * kind.head_size for kind in config.attentions) * work.pairs
        return dense + attention if self.workload.long else dense


def _difference(answers: np.ndarray, expected: np.ndarray) -> float:
    """The largest, or the share of texts that differ."""
    if answers.dtype.kind == "U":
        return float(np.mean(answers != expected))
    return float(np.abs(answers - expected).max())


def _likeliest(scorer: LocalScorer, workload: Workload) -> np.ndarray:
    """The log-probability of each variant's likeliest next token, which is all OpenVINO gives."""
    logits = (scorer.ablate(job.prompt, job.edits).logits.astype(float) for job in workload.jobs)
    return np.concatenate([rows.max(1) - np.logaddexp.reduce(rows, axis=1) for rows in logits])
