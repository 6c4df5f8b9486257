"""The output folder. Every file of a run is written through it."""

import gzip
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxfid.core.errors import JaxfidError, listed
from jaxfid.report.ledger import Ledger
from jaxfid.report.unrecorded import files_under
from jaxfid.runtime import devices
from jaxfid.store.atomic import json_bytes, write_bytes

_FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?\Z)\s*[=+\-@]|[\t\r]")


def inert(table: pd.DataFrame) -> pd.DataFrame:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def quoted(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    texts = table.select_dtypes(exclude=["number", "bool"])
    risky = [name for name in texts if any(quoted(one) is not one for one in texts[name].unique())]
    return table.assign(**{name: table[name].map(quoted) for name in risky})


class OutputFolder:
    """Replaces and deletes only what jaxfid wrote. On a host that is not the leader, nothing.

    Names are relative to `path`, with forward slashes.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._inputs: list[Path] = []

    @cached_property
    def _ledger(self) -> Ledger:
        return Ledger(self.path)

    def protect(self, inputs: Iterable[Path]) -> None:
        """These files and folders are read by the run, so they stay even if jaxfid wrote them."""
        self._inputs += [path.resolve() for path in inputs]

    def reserve(self, names: Iterable[str], folders: Sequence[str] = ()) -> None:
        """Refuses now if any of them could not be written later. Every host must call it."""
        refusal = None
        if devices.is_leader():
            try:
                self._check([*names, *(n for one in folders for n in self._contents(one))])
                self._ledger.save()
            except JaxfidError as error:
                refusal = error
        if devices.leaders(np.array([refusal is not None]))[0]:
            raise refusal or JaxfidError(
                "The first host cannot use its output folder; see its log."
            )

    def remove(self, is_old: Callable[[str], bool]) -> None:
        """Deletes those of jaxfid's files whose names are chosen."""
        if not devices.is_leader():
            return
        old = [name for name in self._ledger.names() if is_old(name) and not self._is_input(name)]
        for name in old:
            if self._ledger.holds(name):
                (self.path / name).unlink()
        self._ledger.forget(old)

    def write(self, name: str, content: bytes) -> None:
        if devices.is_leader():
            self._check([name])
            with self._ledger.writing(name, content):
                write_bytes(self.path / name, content)

    @contextmanager
    def filling(self, name: str) -> Iterator[Path]:
        """A subfolder that a library replaces whole, such as a checkpoint."""
        if not devices.is_leader():
            yield self.path / name
            return
        self._check(self._contents(name))
        with self._ledger.filling(name):
            yield self.path / name

    def write_any(self, name: str, content: pd.DataFrame | dict[str, Any] | bytes) -> None:
        if isinstance(content, pd.DataFrame):
            self.write_table(name, content)
        else:
            self.write(name, content if isinstance(content, bytes) else json_bytes(content))

    def write_json(self, name: str, content: Any) -> None:
        self.write(name, json_bytes(content))

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        """As .parquet, .tsv.gz or .csv."""
        if name.endswith(".parquet"):
            self.write(name, table.to_parquet(index=False))
        elif name.endswith(".tsv.gz"):
            text = inert(table).to_csv(sep="\t", index=False)
            self.write(name, gzip.compress(text.encode(), 3, mtime=0))
        else:
            self.write(name, inert(table).to_csv(index=False).encode())

    def _contents(self, folder: str) -> list[str]:
        path = self.path / folder
        return (
            files_under(self.path, folder) if path.is_dir() and not path.is_symlink() else [folder]
        )

    def _is_input(self, name: str) -> bool:
        path = (self.path / name).resolve()
        return any(path.is_relative_to(one) for one in self._inputs)

    def _check(self, names: Sequence[str]) -> None:
        present = [name for name in names if os.path.lexists(self.path / name)]
        if inputs := [name for name in present if self._is_input(name)]:
            raise JaxfidError(
                f"This run reads {listed(inputs)} in {self.path}, and would replace what it reads. "
                "Choose another `out` folder, or read from a copy."
            )
        folders = {str(parent) for name in names for parent in Path(name).parents[:-1]}
        in_the_way = [name for name in sorted(folders) if (self.path / name).is_file()]
        if others := [*in_the_way, *(name for name in present if not self._ledger.holds(name))]:
            raise JaxfidError(
                f"{self.path} holds {listed(others)}, which jaxfid did not write or which changed "
                "since, and this run would replace that. Choose another `out` folder, or move it."
            )
