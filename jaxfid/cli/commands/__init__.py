"""What each value of `command` does."""

from importlib import import_module

from jaxfid.report.folder import OutputFolder
from jaxfid.study.workspace import Workspace

#: Each command's module and function. Only the one that is used is imported.
_COMMANDS = {
    "explain": ("run", "explain"),
    "run": ("run", "report"),
    "compare": ("run", "report"),
    "export": ("run", "export"),
    "apply": ("run", "apply"),
    "check": ("check", "of_run"),
    "bench": ("bench", "main"),
    "convert": ("convert", "main"),
}


def execute(workspace: Workspace, out: OutputFolder) -> None:
    module, function = _COMMANDS[workspace.settings.command]
    getattr(import_module(f"{__name__}.{module}"), function)(workspace, out)


def check_explanation(workspace: Workspace, out: OutputFolder) -> None:
    import_module(f"{__name__}.check").of_explanation(workspace, out)
