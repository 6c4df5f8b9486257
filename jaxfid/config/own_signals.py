"""The entries of `signals` that are a researcher's own, and not the names of jaxfid's."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxfid.config.choices import one_of
from jaxfid.core.errors import JaxfidError

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


@dataclass
class OwnSignalSettings:
    """A table in the file `path`. With no path, a table or a function that Python brings."""

    name: str = ""
    path: str | None = None
    column: str | None = None
    model: str | None = None
    field: str | None = None
    combine: str = "sum"
    sparse: bool = False

    def __post_init__(self) -> None:
        self.name = self.name or re.sub(r"[-. ]", "_", Path(self.path or "").stem)
        one_of("a signal's combine", self.combine, "sum", "mean", "max")
        if not _NAME.fullmatch(self.name):
            raise JaxfidError(
                f"{self.name!r} cannot name a signal's column and metrics. Give it a `name` of "
                "Latin letters, digits and underscores that starts with a letter."
            )


def is_own(entry: Any) -> bool:
    """A file's name has a dot, and that of one of jaxfid's signals has none."""
    return not isinstance(entry, str) or "." in entry


def own_signals(entries: Iterable[Any]) -> list[OwnSignalSettings]:
    from jaxfid.config.validation import validated  # `make accelerator` runs without OmegaConf.

    found: dict[str, OwnSignalSettings] = {}
    for entry in filter(is_own, entries):
        if not isinstance(entry, str | Mapping):
            raise JaxfidError(
                f"{entry!r:.80} is no signal. Give a name or a file; in Python, wrap a function "
                "as FunctionSignal(name, function), and a table as TableSignal(name, table)."
            )
        keys = {"path": entry} if isinstance(entry, str) else entry
        one = validated(OwnSignalSettings, keys, "signals.")
        if found.setdefault(one.name, one) is not one:
            raise JaxfidError(f"Two of `signals` are called {one.name}. Give each its own `name`.")
    return list(found.values())
