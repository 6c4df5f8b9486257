"""The commands that go through a `Run`: explain, run, compare, export and apply."""

import logging
from dataclasses import asdict, replace
from functools import partial

from jaxfid.auditing.stand_in.applying import audited_task
from jaxfid.auditing.stand_in.predictor import Predictor, task_wording
from jaxfid.cli.sweep import keep_for_sweep
from jaxfid.config.settings import Settings, TaskSettings
from jaxfid.core.errors import JaxfidError, NotQualified, counted, listed
from jaxfid.report.estimates import audit_notes
from jaxfid.report.folder import OutputFolder
from jaxfid.report.manifest import recording_spend
from jaxfid.report.terminal import print_pages, print_results
from jaxfid.run import ExplainRun, Run, apply_to
from jaxfid.study.planning import beyond_the_release
from jaxfid.study.workspace import Workspace, inputs_of

log = logging.getLogger("jaxfid")

_ESTIMATES = "estimates.parquet"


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
    settings = workspace.settings
    if not settings.stand_in.path:
        raise JaxfidError("Name the audit whose stand-in to use: stand_in.path=FOLDER.")
    predictor = Predictor.load(settings.stand_in.path)
    unset = [task_wording(task) for task in (workspace.presets.task("reviews"), TaskSettings())]
    if task_wording(settings.task) in unset:
        if not (settings.task.path or settings.task.dataset):
            raise JaxfidError("Name the rows to explain: task.path=FILE.")
        workspace.settings = replace(settings, task=audited_task(predictor, settings.task))
    out.protect(inputs_of(workspace))
    out.reserve([_ESTIMATES])
    # The default models are nobody's choice, and must not take the place of the audit's.
    entries = workspace.entries if settings.models != Settings().models else {}
    named = {name: asdict(entry) for name, entry in entries.items()}
    first = audit_notes(predictor)
    for doubt in first:  # Before any call is paid for.
        log.warning("Warning: %s", doubt)
    with recording_spend(workspace.budget, out):
        estimates = apply_to(predictor, workspace, named)
    if estimates is None:
        return
    out.write_table(_ESTIMATES, estimates.segments)
    notes = estimates.notes[len(first) :]
    if estimates.skipped:
        notes.append(
            f"Left out: {listed([f'row {r} ({why})' for r, why in estimates.skipped.items()])}."
        )
    for note in notes:
        log.warning("Warning: %s", note)
    prompts = estimates.segments["row"].nunique()
    calls = "one call to it for each" if settings.target else "no call to it"
    print(
        f"Estimated the attributions of {predictor.target} on "
        f"{counted(prompts, 'prompt')}, with {calls}. None was measured, and the intervals hold "
        "only for rows of the audit's kind."
        f"\n\nEstimates: {out.path / _ESTIMATES}"
    )
