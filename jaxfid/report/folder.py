"""The output folder. Every file of a run is written through it.

A record lists what jaxfid wrote there. Any other file, or one that was changed, is the user's.
"""

import gzip
import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from jaxfid.core.errors import JaxfidError, listed
from jaxfid.runtime import devices
from jaxfid.store.atomic import json_bytes, read_json, write_bytes, write_json

RECORD = ".jaxfid-written"
#: What a run spent that left no manifest.
SPEND = "spend.json"
#: Of a larger file, such as a model's weights, only the size and this much of each end is hashed.
_HASHED_BYTES = 16 << 20
_FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?\Z)\s*[=+\-@]|[\t\r]")


class OutputFolder:
    """Replaces and deletes only what jaxfid wrote.

    Names are relative to `path`, with forward slashes.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._inputs: list[Path] = []

    @cached_property
    def _ledger(self) -> "_Ledger":
        return _Ledger(self.path)

    def protect(self, inputs: Iterable[Path]) -> None:
        """These files and folders are read by the run, so they stay even if jaxfid wrote them."""
        self._inputs += [path.resolve() for path in inputs]

    def reserve(self, names: Iterable[str], folders: Sequence[str] = ()) -> None:
        """Refuses now if any of them could not be written later. Every host must call it."""
        refusal = None
        try:
            self._claim([*names, *(name for folder in folders for name in self._contents(folder))])
        except JaxfidError as error:
            refusal = error
        if devices.leaders(np.array([refusal is not None]))[0]:
            raise refusal or JaxfidError(
                "The first host cannot use its output folder; see its log."
            )

    def remove(self, is_old: Callable[[str], bool]) -> None:
        """Deletes those of jaxfid's files whose names are chosen."""
        old = [name for name in self._ledger.names() if is_old(name) and not self._is_input(name)]
        for name in old:
            if self._ledger.holds(name):
                (self.path / name).unlink()
        self._ledger.forget(old)

    def withdraw(self) -> None:
        """Deletes an earlier run's results before new ones are written, so that a kill never
        leaves some of each. The report and the manifest go first, as they are written last."""
        manifest = read_json(self.path / "manifest.json")
        files = manifest.get("files") if isinstance(manifest, dict) else None
        self.remove(("report.html", "manifest.json", SPEND).__contains__)
        if isinstance(files, list):
            self.remove(files.__contains__)

    def write(self, name: str, content: bytes) -> None:
        self._check([name])
        with self._ledger.writing(name, content):
            write_bytes(self.path / name, content)

    @contextmanager
    def filling(self, name: str) -> Iterator[Path]:
        """A subfolder that a library replaces whole, such as a checkpoint."""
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

    def _claim(self, names: Sequence[str]) -> None:
        self._check(names)
        self._ledger.save()

    def _contents(self, folder: str) -> list[str]:
        path = self.path / folder
        return (
            _files_under(self.path, folder) if path.is_dir() and not path.is_symlink() else [folder]
        )

    def _is_input(self, name: str) -> bool:
        path = (self.path / name).resolve()
        return any(path.is_relative_to(protected) for protected in self._inputs)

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


class _FollowerFolder(OutputFolder):
    """Of a host that helps the leader. It writes and deletes nothing."""

    def remove(self, is_old: Callable[[str], bool]) -> None:
        pass

    def write(self, name: str, content: bytes) -> None:
        pass

    @contextmanager
    def filling(self, name: str) -> Iterator[Path]:
        yield self.path / name

    def _claim(self, names: Sequence[str]) -> None:
        pass


def output_folder(path: Path) -> OutputFolder:
    """As this host may use it."""
    return OutputFolder(path) if devices.is_leader() else _FollowerFolder(path)


def inert(table: pd.DataFrame) -> pd.DataFrame:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def quoted(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    texts = table.select_dtypes(exclude=["number", "bool"])
    risky = [
        name for name in texts if any(quoted(cell) is not cell for cell in texts[name].unique())
    ]
    return table.assign(**{name: table[name].map(quoted) for name in risky})


class _Ledger:
    """An entry is saved before its file is written, so an interrupted run leaves no stray file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        #: Each file's hash. While one is being replaced, its old hash stands beside the new.
        self._hashes: dict[str, list[str]] = {}
        #: Subfolders that a library was filling. All that they hold is jaxfid's.
        self._unfinished: list[str] = []
        if (folder / RECORD).exists():
            self._load()

    def names(self) -> list[str]:
        return list(self._hashes)

    def holds(self, name: str) -> bool:
        """Whether the file is there just as jaxfid wrote it."""
        if any(name.startswith(f"{folder}/") for folder in self._unfinished):
            return True
        path = self.folder / name
        if name not in self._hashes or path.is_symlink() or not path.is_file():
            return False
        with path.open("rb") as file:
            return _hash_of(file) in self._hashes[name]

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            del self._hashes[name]
        self.save()

    @contextmanager
    def writing(self, name: str, content: bytes) -> Iterator[None]:
        new = _hash_of(io.BytesIO(content))
        self._hashes[name] = [*self._hashes.get(name, []), new]
        self.save()
        yield
        if self._hashes[name] != [new]:
            self._hashes[name] = [new]
            self.save()

    @contextmanager
    def filling(self, folder: str) -> Iterator[None]:
        self._unfinished = sorted({*self._unfinished, folder})
        self.save()
        yield
        self._adopt(_files_under(self.folder, folder))
        self._unfinished.remove(folder)
        self.save()

    def save(self) -> None:
        write_json(self.folder / RECORD, {"files": self._hashes, "unfinished": self._unfinished})

    def _load(self) -> None:
        match read_json(self.folder / RECORD):
            case {"files": dict(files), "unfinished": list(unfinished)} if all(
                isinstance(hashes, list) for hashes in files.values()
            ):
                self._hashes = {name: hashes for name, hashes in files.items() if _is_inside(name)}
                self._unfinished = unfinished
            case _:
                raise JaxfidError(
                    f"{self.folder / RECORD}, the list of the files that jaxfid wrote there, is "
                    "damaged. Remove it, or choose another `out` folder."
                )

    def _adopt(self, names: Iterable[str]) -> None:
        for name in names:
            with (self.folder / name).open("rb") as file:
                self._hashes[name] = [_hash_of(file)]


def _is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def _hash_of(file: BinaryIO) -> str:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    hashed = hashlib.sha256(str(size).encode())
    hashed.update(file.read(_HASHED_BYTES))
    file.seek(max(file.tell(), size - _HASHED_BYTES))
    hashed.update(file.read())
    return hashed.hexdigest()[:32]


def _files_under(root: Path, folder: str) -> list[str]:
    paths = (path for path in (root / folder).rglob("*") if path.is_symlink() or path.is_file())
    return sorted(path.relative_to(root).as_posix() for path in paths)
