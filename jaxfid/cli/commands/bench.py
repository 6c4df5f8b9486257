"""`command=bench`: the throughput of the first of `models`, or of `bench.shape`."""

import os
import tempfile
from contextlib import closing
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

import jax
import pandas as pd

from jaxfid import devices
from jaxfid.cli.bench.random_model import RandomScorer
from jaxfid.cli.bench.synthetic import made_up_rows, write_shape
from jaxfid.cli.bench.timing import Baseline, Timing
from jaxfid.config.settings import ModelSettings
from jaxfid.data.plan import make_plan
from jaxfid.data.tasks import Task, load_task, readout_of
from jaxfid.errors import JaxfidError, listed
from jaxfid.records import Job, Readout
from jaxfid.report.folder import OutputFolder
from jaxfid.report.inputs import inputs_of
from jaxfid.report.manifest import config_of, versions
from jaxfid.report.terminal import print_table
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.workspace import Workspace


def main(workspace: Workspace, out: OutputFolder) -> None:
    settings, bench = workspace.settings, workspace.settings.bench
    needed = ["torch"] if bench.baselines else []
    if "captum" in bench.baselines:
        needed.append("captum")
    if absent := [name for name in needed if not find_spec(name)]:
        raise JaxfidError(
            f"The baselines need {listed(absent)}. Install jaxfid's `bench` extra, or set "
            "bench.baselines=[]."
        )
    out.protect(inputs_of(workspace))
    out.reserve(["bench.csv", "manifest.json"])
    with tempfile.TemporaryDirectory() as folder:
        if bench.shape:
            write_shape(bench.shape, Path(folder))
            scorer = RandomScorer(ModelSettings(folder, bench.shape), settings, workspace.store)
            table = _measure(workspace, scorer)
        elif workspace.names[0] in workspace.local:
            with closing(workspace.local[workspace.names[0]]) as local:
                table = _measure(workspace, local)
        else:
            raise JaxfidError("command=bench needs a model with weights, or bench.shape=NAME.")
    if not devices.is_leader():
        return
    out.write_table("bench.csv", table)
    out.write_json("manifest.json", {"versions": versions(), "config": config_of(settings)})
    _print(table)
    print(f"Figures: {out.path / 'bench.csv'}")
    if not table["agrees"].all():
        differing = table.loc[~table["agrees"], "method"].unique().tolist()
        raise JaxfidError(f"The answers of {listed(differing)} differ from jaxfid's.")


def _task(workspace: Workspace) -> Task:
    """The chosen task. The default's prompts are too short to time, so BoolQ's stand in."""
    settings, boolq = workspace.settings, workspace.presets.task("boolq")
    if settings.task.name != "reviews" and not settings.bench.shape:
        return load_task(settings.task, presets=workspace.presets)
    at_hand = (Path(os.environ.get("JAXFID_DATA", "")) / "boolq.jsonl").is_file()
    if at_hand and "JAXFID_DATA" in os.environ and not settings.bench.shape:
        return load_task(boolq)
    count = max(settings.bench.sentence_prompts, settings.bench.word_prompts, 100)
    return load_task(replace(boolq, name="made-up", answer=None), made_up_rows(count))


def _typical_jobs(workspace: Workspace, task: Task, unit: str) -> list[Job]:
    """Prompts at evenly spaced quantiles of length, with all their segments."""
    count = asdict(workspace.settings.bench)[f"{unit}_prompts"]
    rows = sorted(task.prompts, key=lambda row: len(task.prompts[row].user))
    chosen = [rows[int((index + 0.5) * len(rows) / count)] for index in range(count)]
    task = replace(task, prompts={row: task.prompts[row] for row in chosen})
    return make_plan(task, replace(workspace.settings.ablation, unit=unit, sample=None)).jobs


def _baselines(scorer: LocalScorer, readout: Readout, names: list[str]) -> dict[str, Baseline]:
    if not names:
        return {}
    from jaxfid.cli.bench.with_transformers import Baselines

    baselines = Baselines(scorer, readout)
    if jax.default_backend() != "cpu" and baselines.device == "cpu":
        raise JaxfidError("torch cannot use this accelerator. Set bench.baselines=[].")
    return {name: getattr(baselines, name) for name in names}


def _measure(workspace: Workspace, scorer: LocalScorer) -> pd.DataFrame:
    bench, task = workspace.settings.bench, _task(workspace)
    readout = replace(
        readout_of(task.settings), extras=frozenset({"layers", "lens_kl", "residuals"})
    )
    timings = {u: Timing(scorer, _typical_jobs(workspace, task, u), readout) for u in bench.units}
    if not timings:
        raise JaxfidError("bench.units is empty. Choose sentence, word or both.")
    scorer.longest = max(max(scorer.lengths(timing.jobs)) for timing in timings.values())
    scorer.engine()
    # jaxfid runs before the baselines load, so that the peak memory is its own.
    facts = {unit: timing.warm_up() for unit, timing in timings.items()}
    baselines = _baselines(scorer, readout, bench.baselines)
    tables = []
    for unit, timing in timings.items():
        table = timing.run(baselines, bench.repeats)
        table.insert(0, "unit", unit)
        table = table.join(pd.DataFrame([facts[unit]]))
        tables.append(
            table.assign(prompts=len(timing.jobs), ablations=sum(len(j.edits) for j in timing.jobs))
        )
    device = f"{scorer.mesh.size} x {jax.local_devices()[0].device_kind}"
    about = {"model": scorer.name, "task": task.settings.name, "dtype": scorer.dtype}
    return pd.concat(tables).assign(**about, device=device, chunk=scorer.engine().geometry.chunk)


def _print(table: pd.DataFrame) -> None:
    for unit, own in table.groupby("unit", sort=False):
        first = own.iloc[0]
        lines = [
            {
                "method": line.method,
                "seconds": f"{line.seconds:.2f}",
                "ablations/s": f"{line.ablations_per_second:,.1f}",
                "tree tokens/s": f"{line.tree_tokens_per_second:,.0f}",
                "jaxfid is": f"{line.jaxfid_speedup:.2f}x",
                "of ceiling": f"{line.share_of_ceiling:.0%}",
                "differs by": f"{line.largest_difference:.1e}",
            }
            for line in own.itertuples()
        ]
        work = f"{first.ablations:,} {unit}s of {first.prompts} {first.task} prompts"
        print_table(f"{first.model}, {first['dtype']}, {first.device}: {work}", lines)
        print(
            f"Matmul rate {first.matmul_gflops:,.0f} GFLOP/s; padding {first.padding:.1%}; "
            f"{first.shapes:.0f} chunk shapes; {first.compilations:.0f} programs compiled or "
            f"loaded in {first.compile_seconds:.1f} s; peak memory {first.peak_memory_gb:.2f} GB."
        )
