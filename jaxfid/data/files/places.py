"""Which file holds a task's rows, if any does."""

import os
from contextlib import suppress
from pathlib import Path

from jaxfid.config.presets import Presets
from jaxfid.config.task import TaskSettings
from jaxfid.core.errors import JaxfidError

_SHIPPED = Path(__file__).resolve().parent.parent / "shipped"


def file_of(task: TaskSettings, presets: Presets) -> str | None:
    """`<task>.jsonl` stands for a preset's own split, and not for one chosen in its place."""
    if task.path:
        # Unlike Path's method, this leaves an unknown ~user as it is.
        return os.path.expanduser(task.path)  # noqa: PTH111
    if task.name == "custom":
        return None
    own = preset_named(task.name, presets) or TaskSettings(dataset=task.dataset)
    is_own = (own.dataset, own.subset, own.split) == (task.dataset, task.subset, task.split)
    return in_data_folder(task.name) if is_own else None


def in_data_folder(name: str) -> str | None:
    folders = filter(None, [os.environ.get("JAXFID_DATA"), _SHIPPED])
    paths = (str(Path(str(folder)).expanduser() / f"{name}.jsonl") for folder in folders)
    return next(filter(os.path.isfile, paths), None)


def preset_named(name: str, presets: Presets) -> TaskSettings | None:
    """A preset's `name:` may differ from its file's. One that inherits a name does not own it."""
    for stem in sorted(presets.files("task"), key=lambda stem: stem != name):
        with suppress(JaxfidError):  # A mistake in another task's file is not this run's.
            if (preset := presets.task(stem)).name == name:
                return preset
    return None
