"""`command=compare`: report from stored scores, with no model and no key."""

from jaxfid.cli.commands import run
from jaxfid.report.folder import OutputFolder
from jaxfid.study.workspace import Workspace


def main(workspace: Workspace, out: OutputFolder) -> None:
    run.main(workspace, out, stored_only=True)
