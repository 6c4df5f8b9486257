"""`command=run`: score what is missing, compare, and report."""

from jaxfid.core.errors import NotQualified
from jaxfid.report.folder import OutputFolder
from jaxfid.report.terminal import print_pages, print_results
from jaxfid.run import Run
from jaxfid.study.workspace import Workspace


def main(workspace: Workspace, out: OutputFolder, stored_only: bool = False) -> None:
    results = Run(workspace).execute(out, stored_only, show=print_results)
    if results:
        print_pages(out.path)
    workspace.raise_failures()
    for result in results:
        result.study.require_log_odds()
    gates = [result.verdict.gate for result in results if result.verdict]
    if any(gate and not gate.passed for gate in gates):
        raise NotQualified
