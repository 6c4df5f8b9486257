"""`command=bench`: the throughput of the first of `models`, or of `bench.shape`."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path

import pandas as pd

from jaxfid.bench import baselines, overhead, synthetic, timing, workloads
from jaxfid.bench.synthetic import RandomScorer
from jaxfid.bench.timing import Line, compare
from jaxfid.bench.workloads import Workload
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import COMMANDS, FEATURES, UNITS
from jaxfid.core.errors import JaxfidError, counted, listed
from jaxfid.data.plan import make_plan
from jaxfid.data.tasks import Task, load_task, task_readout
from jaxfid.report.folder import OutputFolder
from jaxfid.report.manifest import config_of, versions
from jaxfid.report.terminal import print_table
from jaxfid.runtime import devices
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.study.workspace import Workspace, inputs_of


def main(workspace: Workspace, out: OutputFolder) -> None:
    settings, bench = workspace.settings, workspace.settings.bench
    if bench.shape and (real := [n for n in bench.workloads if n in (*COMMANDS, "hf", "hf_2k")]):
        raise JaxfidError(f"bench.shape has no checkpoint for {listed(real)}. Leave it out.")
    if bench.baselines and set(bench.workloads) - {"host", *COMMANDS}:
        baselines.require(bench.baselines)
        # JAX would take most of a GPU's memory at once, and leave the baselines too little.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    out.protect(inputs_of(workspace))
    out.reserve(["bench.csv", "manifest.json"])
    lines = list(_measure(workspace))
    if not devices.is_leader():
        return
    out.write("bench.csv", pd.DataFrame(map(asdict, lines)))
    out.write("manifest.json", {"versions": versions(), "config": config_of(settings)})
    for name, group in groupby(lines, lambda line: line.workload):
        (_print_host if name == "host" else _print_command if name in COMMANDS else _print)(*group)
    print(f"Figures: {out.path / 'bench.csv'}")
    if differing := list(dict.fromkeys(line.method for line in lines if line.agrees is False)):
        raise JaxfidError(f"The answers of {listed(differing)} differ from jaxfid's.")


def _scorer(workspace: Workspace, shape: str | None, folder: str) -> LocalScorer:
    if shape:
        synthetic.write_shape(shape, Path(folder))
        return RandomScorer(ModelSettings(folder, shape), workspace.settings, workspace.store)
    if workspace.names[0] not in workspace.local:
        raise JaxfidError("command=bench needs a model with weights, or bench.shape=NAME.")
    return workspace.local[workspace.names[0]]


def _measure(workspace: Workspace) -> Iterator[Line]:
    bench = workspace.settings.bench
    chosen = dict.fromkeys(bench.workloads)
    for shape, names in groupby(chosen, lambda name: bench.shape or workloads.SHAPES.get(name)):
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(_scorer(workspace, shape, folder)) as scorer,
        ):
            yield from _measure_on(scorer, [n for n in names if n not in COMMANDS], workspace)
    models = [scorer.model.id for scorer in workspace.local.values()]
    yield from (overhead.command(n, models, bench.repeats) for n in chosen if n in COMMANDS)


def _measure_on(scorer: LocalScorer, names: list[str], workspace: Workspace) -> Iterator[Line]:
    bench = workspace.settings.bench
    chosen = {name: _workload(name, workspace, scorer) for name in names}
    host = chosen.pop("host", None)
    if chosen:
        exact = type(scorer)(replace(scorer.model, dtype="float32"), scorer.settings, scorer.store)
        rounds = (bench.baselines, bench.repeats, timing.matmul_rates)
        yield from compare(
            scorer, [*chosen.values()], *rounds, None if scorer.dtype == "float32" else exact
        )
    if host:
        yield overhead.host_alone(scorer, host, bench.repeats)


def _workload(name: str, workspace: Workspace, scorer: LocalScorer) -> Workload:
    settings, bench = workspace.settings, workspace.settings.bench
    if name in UNITS:
        # The default task's prompts are too short to time, so BoolQ's stand in.
        if settings.task.name != "reviews" and not bench.shape:
            task = load_task(settings.task, presets=workspace.presets)
        else:
            rows = max(bench.sentence_prompts, bench.word_prompts, 100)
            task = _at_hand(workspace, "boolq", synthetic.boolq_rows, rows)
        return _typical(name, workspace, task, name, getattr(bench, f"{name}_prompts"))
    if name == "host":
        task = _at_hand(workspace, "winogrande", synthetic.winogrande_rows, bench.host_prompts)
        return _typical(name, workspace, task, "sentence", bench.host_prompts)
    if name in FEATURES:
        return workloads.feature(name, scorer, bench)
    if name == "response":
        return workloads.responses(bench.document_prompts)
    return workloads.documents(name, scorer, bench.document_prompts)


def _at_hand(
    workspace: Workspace, name: str, made_up: Callable[[int], Sequence[object]], rows: int
) -> Task:
    """A benchmark's rows from `$JAXFID_DATA`, or else rows like them."""
    task, folder = workspace.presets.task(name), os.environ.get("JAXFID_DATA")
    if folder and Path(folder, f"{name}.jsonl").is_file() and not workspace.settings.bench.shape:
        return load_task(task)
    return load_task(replace(task, name="made-up", answer=None), made_up(rows))


def _typical(name: str, workspace: Workspace, task: Task, unit: str, count: int) -> Workload:
    """Prompts at evenly spaced quantiles of length, with all their segments."""
    rows = sorted(task.prompts, key=lambda row: task.prompts[row].length)
    chosen = [rows[int((index + 0.5) * len(rows) / count)] for index in range(count)]
    task = replace(task, prompts={row: task.prompts[row] for row in chosen})
    jobs = make_plan(task, replace(workspace.settings.ablation, unit=unit, sample=None)).jobs
    readout = replace(task_readout(task.settings), extras=workloads.EVERY_EXTRA)
    return Workload(name, unit, task.settings.name, jobs, readout)


#: The heading, column and format of each statistic that is printed.
_STATISTICS = (
    ("seconds", "seconds", "{:.2f}"),
    ("ablations/s", "ablations_per_second", "{:,.1f}"),
    ("tree tokens/s", "tree_tokens_per_second", "{:,.0f}"),
    ("jaxfid is", "jaxfid_speedup", "{:.2f}x"),
    ("of ceiling", "share_of_ceiling", "{:.0%}"),
    ("differs by", "largest_difference", "{:.1e}"),
    ("from float32", "float32_error", "{:.1e}"),
    ("at next token", "next_token_float32_error", "{:.1e}"),
)


def _print(ours: Line, *others: Line) -> None:
    cells = [
        {"method": line.method}
        | {
            heading: "" if (value := getattr(line, column)) is None else form.format(value)
            for heading, column, form in _STATISTICS
            if getattr(ours, column) is not None
        }
        for line in (ours, *others)
    ]
    print_table(_title(ours, ours.model), cells)
    print(f"Matmul rate {ours.matmul_gflops:,.0f} GFLOP/s; {_facts(ours)}")
    if not all(line.interleaved for line in others):
        print("Memory was short, so the baselines ran before jaxfid and not in turn with it.")


def _print_host(line: Line) -> None:
    cells = [
        {
            "CPU time of": name,
            "seconds": f"{seconds:.2f}",
            "tree tokens/s": f"{(line.tree_tokens or 0) / seconds:,.0f}",
            "against tokenising": f"{ratio:.2f}x",
        }
        for name, seconds, ratio in (
            ("the main thread", line.main_thread_seconds, line.main_thread_ratio),
            ("all Python threads", line.python_seconds, line.python_ratio),
            ("tokenising alone", line.tokenising_seconds, 1.0),
        )
        if seconds
    ]
    print_table(_title(line, f"{overhead.LAYERS} layers of negligible width"), cells)
    print(f"{line.seconds:.1f} s on the clock; {_facts(line)}")


def _print_command(line: Line) -> None:
    print(f"{line.workload}: {line.cpu_seconds:.1f} s of CPU, {line.seconds:.1f} s on the clock")


def _title(line: Line, model: str) -> str:
    work = counted(line.prompts or 0, f"{line.task} prompt")
    if line.ablations:
        work = f"{counted(line.ablations, str(line.unit))} of {work}"
    return f"{line.workload}: {work}; {model}, {line.dtype}, {line.device}"


def _facts(line: Line) -> str:
    facts = (
        f"{line.compilations} programs compiled or loaded in {line.compile_seconds:.1f} s; "
        f"peak memory {line.peak_memory_gb:.2f} GB."
    )
    if line.tree_tokens is None:
        return facts
    return (
        f"{line.tree_tokens:,} tree tokens; padding {line.padding:.1%}; "
        f"{counted(line.shapes or 0, 'chunk shape')}; "
        f"{line.dispatches:,} dispatches; attention by {line.attention}; {facts}"
    )
