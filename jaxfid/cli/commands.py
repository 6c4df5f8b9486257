"""What each value of `command` does."""

import logging
from functools import partial
from importlib import import_module

from jaxfid.cli.sweep import keep_for_sweep
from jaxfid.core.errors import JaxfidError, NotQualified, counted, listed
from jaxfid.report.estimates import audit_notes
from jaxfid.report.folder import OutputFolder
from jaxfid.report.manifest import recording_spend
from jaxfid.report.terminal import print_pages, print_results
from jaxfid.run import ApplyRun, ExplainRun, Run, doubts_about
from jaxfid.study.planning import beyond_the_release
from jaxfid.study.workspace import Workspace, inputs_of

log = logging.getLogger("jaxfid")

_ESTIMATES = "estimates.parquet"


def execute(workspace: Workspace, out: OutputFolder) -> None:
    name = "check" if workspace.settings.check else workspace.settings.command
    here = {"explain": explain, "run": report, "compare": report, "export": export, "apply": apply}
    # The others are slow to import, so each has a module of its name.
    (here.get(name) or import_module(f"jaxfid.cli.{name}").main)(workspace, out)


def explain(workspace: Workspace, out: OutputFolder) -> None:
    """Prints each reply's strongest sources."""
    run = ExplainRun(workspace)
    if results := run.execute(out):
        print(f"{run.view(results)}\nPage: {out.path / 'report.html'}")
    workspace.raise_failures()
    for result in results:
        result.study.require_log_odds()


def report(workspace: Workspace, out: OutputFolder) -> None:
    """`run` scores what is missing. `compare` reads stored scores, with no model and no key."""
    stored_only = workspace.settings.command == "compare"
    results = Run(workspace).execute(out, stored_only, show=partial(print_results, noted=set()))
    if results:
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
        out.write_table(name, table)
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
    out.write_table(_ESTIMATES, estimates.segments)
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
