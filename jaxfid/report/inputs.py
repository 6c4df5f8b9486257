"""The files that a run reads, which its output must leave as they are."""

import os
from pathlib import Path

from jaxfid.config.settings import own_signals
from jaxfid.data.files import file_of
from jaxfid.workspace import Workspace


def inputs_of(workspace: Workspace) -> list[Path]:
    settings = workspace.settings
    named = [file_of(task, workspace.presets) for task in workspace.tasks()]
    named += [settings.system_prompts.path, settings.system_prompts.dev_path]
    named += [signal.path for signal in own_signals(settings.signals)]
    # Unlike Path's method, this leaves an unknown ~user for the reader to report.
    paths = [Path(os.path.expanduser(name)) for name in named if name]  # noqa: PTH111
    released = settings.published.path or os.environ.get("JAXFID_PUBLISHED")
    if workspace.published and released:
        paths += Path(released).expanduser().glob("*/*/*.tsv*")
    return [path for path in paths if not os.path.isdir(path)]  # noqa: PTH112
