"""`command=run` and `command=compare`: score what is missing, compare, and report."""

import time
from pathlib import Path

from jaxfid import devices
from jaxfid.errors import JaxfidError
from jaxfid.report.files import write_results
from jaxfid.report.manifest import manifest_of
from jaxfid.report.terminal import print_results
from jaxfid.results import Results, analyse, requested
from jaxfid.workspace import Workspace


def main(workspace: Workspace, out: Path) -> None:
    settings, started = workspace.settings, time.perf_counter()
    chosen, extras = requested(settings)
    # Every task is read before any is scored, so that a mistake in the last shows at once.
    plans = [(task, workspace.plan(task)) for task in workspace.tasks()]
    results: list[Results] = []
    for task, plan in plans:
        if not devices.is_leader():
            workspace.follow(plan, extras)
            continue
        try:
            study = workspace.study(task, plan, extras)
        except JaxfidError as error:
            if not results or devices.several_hosts():
                raise
            workspace.scoring.failures[f"task={task.name}"] = JaxfidError(str(error))
            continue
        results.append(analyse(study, chosen, settings))
        print_results(results[-1])
    finish(workspace, out, results, started)


def finish(workspace: Workspace, out: Path, results: list[Results], started: float) -> None:
    if results:
        write_results(out, results, manifest_of(workspace, results, time.perf_counter() - started))
        print(f"\nReport: {out / 'report.html'}")
    workspace.raise_failures()
    for result in results:
        result.study.require_log_odds()
