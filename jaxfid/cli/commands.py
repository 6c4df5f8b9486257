"""What each value of `command` does."""

import logging
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from jaxfid.cli.sweep import keep_for_sweep
from jaxfid.core.errors import JaxfidError, NotQualified, counted, listed
from jaxfid.models.checkpoint import ORBAX_FOLDER, ORBAX_MARKER
from jaxfid.report.estimates import audit_notes
from jaxfid.report.folder import OutputFolder
from jaxfid.report.manifest import recording_spend
from jaxfid.report.terminal import print_pages, print_results
from jaxfid.run import ApplyRun, ExplainRun, Run, doubts_about, make_run
from jaxfid.runtime import devices
from jaxfid.study.planning import beyond_the_release
from jaxfid.study.study import file_names
from jaxfid.study.workspace import Workspace, inputs_of

if TYPE_CHECKING:
    from jaxfid.scorers.local.scorer import LocalScorer

log = logging.getLogger("jaxfid")

_ESTIMATES = "estimates.parquet"


def execute(workspace: Workspace, out: OutputFolder) -> None:
    name = "check" if workspace.settings.check else workspace.settings.command
    if name in ("check", "bench"):  # Each has a module of its name, which is slow to import.
        import_module(f"jaxfid.cli.{name}").main(workspace, out)
    else:
        {"export": export, "apply": apply, "convert": convert}.get(name, report)(workspace, out)


def report(workspace: Workspace, out: OutputFolder) -> None:
    """`run` scores what is missing, and `compare` reads stored scores, with no model and no key.
    `explain` prints each reply's strongest sources."""
    if isinstance(run := make_run(workspace), ExplainRun):
        if results := run.execute(out):
            print(f"{run.view(results)}\nPage: {out.path / 'report.html'}")
    else:
        stored_only = workspace.settings.command == "compare"
        if results := run.execute(out, stored_only, partial(print_results, noted=set())):
            print_pages(out.path)
            keep_for_sweep(results, out.path)
    workspace.raise_failures()
    for result in results:
        result.study.require_log_odds()
    gates = [result.verdict.gate for result in results if result.verdict]
    if any(gate and not gate.passed for gate in gates):
        raise NotQualified


def export(workspace: Workspace, out: OutputFolder) -> None:
    """Stored scores in the TSV layout of the authors' release."""
    from jaxfid.paper.released.export import tables_of

    run = Run(workspace)
    tables, models = {}, {}
    for work in run.plan(stored_only=True):
        if keys := beyond_the_release(work.task, workspace.settings.ablation):
            raise JaxfidError(
                f"The authors' layout has no place for {listed(keys)}. Read prompts.parquet and "
                "segments.parquet, which command=compare writes."
            )
        study = run.collector.collect(work, stored_only=True)
        assert study is not None
        folder = f"{study.task.name}/{study.ablation.unit}"
        models[folder] = len(study.models)
        for name, table in tables_of(study):
            tables[f"{folder}/{name}"] = study.with_ids(table, "prompt_idx")
    out.protect(inputs_of(workspace))
    out.reserve(tables)
    # published:all would read an earlier export's models as part of this one.
    out.remove(lambda name: name.rpartition("/")[0] in models)
    for name, table in tables.items():
        out.write(name, table)
    for folder, count in models.items():
        print(f"Exported {count} models to {out.path / folder}")


def apply(workspace: Workspace, out: OutputFolder) -> None:
    """Estimates the target's attributions on new rows, from an audit's stand-in."""
    run = ApplyRun(workspace)
    out.protect(inputs_of(run.workspace))
    out.reserve([_ESTIMATES])
    with recording_spend(workspace.budget, out):
        estimates = run.estimates()
    if estimates is None:
        return
    out.write(_ESTIMATES, estimates.segments)
    # Those about the audit itself were logged before any call was paid for.
    for doubt in doubts_about(estimates)[len(audit_notes(run.predictor)) :]:
        log.warning("Warning: %s", doubt)
    prompts = estimates.segments["row"].nunique()
    calls = "one call to it for each" if workspace.settings.target else "no call to it"
    print(
        f"Estimated the attributions of {run.predictor.target} on "
        f"{counted(prompts, 'prompt')}, with {calls}. None was measured, and the intervals hold "
        "only for rows of the audit's kind."
        f"\n\nEstimates: {out.path / _ESTIMATES}"
    )


def convert(workspace: Workspace, out: OutputFolder) -> None:
    """Each local model as an Orbax checkpoint, usable as an entry of `models`."""
    scorers, folders = workspace.local, file_names(workspace.names)
    if len(scorers) < len(workspace.names):
        raise JaxfidError("Only models with weights can be converted. Remove the others.")
    sources = {name: scorer.checkpoint.folder.resolve() for name, scorer in scorers.items()}
    out.protect(source for source in sources.values() if out.path.resolve() in source.parents)
    for name, folder in folders.items():
        if (out.path / folder).resolve() == sources[name]:
            raise JaxfidError(f"{out.path / folder} is the model itself. Choose another out=DIR.")
        files = [*scorers[name].checkpoint.gathered_files(), ORBAX_MARKER]
        out.reserve([f"{folder}/{file}" for file in files], folders=[f"{folder}/{ORBAX_FOLDER}"])
    for name, folder in folders.items():
        _convert(scorers[name], out, folder)


def _convert(scorer: "LocalScorer", out: OutputFolder, folder: str) -> None:
    from jaxfid.models.loading import read_weights, write_orbax

    scorer.memory()
    marker: dict[str, object] = {"source": scorer.model.id, "weights": scorer.weights_hash}
    marker["dtype"] = dtype = scorer.stored_dtype if scorer.dtype == "auto" else scorer.dtype
    marker |= {"tied": scorer.config.tied, "vocabulary": scorer.config.vocabulary}
    weights = read_weights(scorer.checkpoint, scorer.config, dtype, scorer.mesh)
    # The marker goes first and comes back last, so that half a conversion never loads.
    out.remove(lambda old: old == f"{folder}/{ORBAX_MARKER}")
    out.remove(lambda old: old.startswith(f"{folder}/"))
    for file, path in scorer.checkpoint.gathered_files().items():
        out.write(f"{folder}/{file}", path.read_bytes())
    with out.filling(f"{folder}/{ORBAX_FOLDER}") as path:
        write_orbax(path, weights)
    out.write(f"{folder}/{ORBAX_MARKER}", marker)
    if devices.is_leader():
        print(f"{scorer.name} in {dtype}: use it as models=[{out.path / folder}]")
