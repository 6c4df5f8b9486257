"""`command=run` and `command=compare`: score what is missing, compare, and report."""

import time
from pathlib import Path

from jaxfid import analyses, devices
from jaxfid.report.files import write_results
from jaxfid.report.manifest import manifest_of
from jaxfid.report.results import Results, analyse
from jaxfid.report.terminal import print_results
from jaxfid.study.workspace import Workspace
from jaxfid.verdict.evidence import levels


def main(workspace: Workspace, out: Path) -> None:
    settings, started = workspace.settings, time.perf_counter()
    chosen = analyses.chosen(settings.analyses)
    levels(settings.audit)
    extras = frozenset(analysis.extra for analysis in chosen if analysis.extra)
    # Every task is read before any is scored, so that a mistake in the last shows at once.
    plans = [(task, workspace.plan(task)) for task in workspace.tasks()]
    results: list[Results] = []
    for task, plan in plans:
        if not devices.is_leader():
            workspace.follow(plan, extras)
            continue
        study = workspace.study(task, plan, extras)
        results.append(analyse(study, chosen, settings))
        print_results(results[-1])
    finish(workspace, out, results, started)


def finish(workspace: Workspace, out: Path, results: list[Results], started: float) -> None:
    if results:
        write_results(out, results, manifest_of(workspace, results, time.perf_counter() - started))
        print(f"\nReport: {out / 'report.html'}")
    workspace.raise_failures()
