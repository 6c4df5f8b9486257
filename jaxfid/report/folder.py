"""The output folder. Every file of a run is written through it.

A record lists what jaxfid wrote there. Any other file, or one that was changed, is the user's.
"""

import gzip
import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import pandas as pd

from jaxfid.core.errors import JaxfidError, listed
from jaxfid.runtime import devices
from jaxfid.store.atomic import json_bytes, read_json, write_bytes, write_json

#: A table, JSON, or the file's own bytes.
Content: TypeAlias = pd.DataFrame | Mapping[str, Any] | bytes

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

    def protect(self, inputs: Iterable[Path]) -> None:
        """These files and folders are read by the run, so they stay even if jaxfid wrote them."""
        self._inputs += [path.resolve() for path in inputs]

    def reserve(self, names: Iterable[str], folders: Sequence[str] = ()) -> None:
        """Refuses now if any of them could not be written later. Every host must call it."""
        refusal = None
        try:
            self._check([*names, *(name for folder in folders for name in self._contents(folder))])
            self._save()
        except JaxfidError as error:
            refusal = error
        if devices.leaders(np.array([refusal is not None]))[0]:
            raise refusal or JaxfidError(
                "The first host cannot use its output folder; see its log."
            )

    def remove(self, is_old: Callable[[str], bool]) -> None:
        """Deletes those of jaxfid's files whose names are chosen."""
        files = self._record["files"]
        for name in [name for name in files if is_old(name) and not self._is_input(name)]:
            if self._holds(name):
                (self.path / name).unlink()
            del files[name]
        self._save()

    def write(self, name: str, content: Content) -> None:
        """A table goes by the name's ending: .parquet, .tsv.gz or .csv.

        The record learns of a file first, so that an interrupted run leaves no stray file.
        """
        self._check([name])
        data, files = _encoded(name, content), self._record["files"]
        files[name] = [*files.get(name, []), _hash_of(io.BytesIO(data))]
        self._save()
        write_bytes(self.path / name, data)
        if len(files[name]) > 1:
            del files[name][:-1]
            self._save()

    @contextmanager
    def filling(self, folder: str) -> Iterator[Path]:
        """A subfolder that a library replaces whole, such as a checkpoint."""
        self._check(self._contents(folder))
        record = self._record
        record["unfinished"] = sorted({*record["unfinished"], folder})
        self._save()
        yield self.path / folder
        for name in _files_under(self.path, folder):
            with (self.path / name).open("rb") as file:
                record["files"][name] = [_hash_of(file)]
        record["unfinished"].remove(folder)
        self._save()

    @cached_property
    def _record(self) -> dict[str, Any]:
        """`files` has each file's hash, and while it is being replaced its old one too. All that
        the `unfinished` subfolders hold is jaxfid's, as a library was filling them."""
        if not (self.path / RECORD).exists():
            return {"files": {}, "unfinished": []}
        match read_json(self.path / RECORD):
            case {"files": dict(files), "unfinished": list(unfinished)} if all(
                isinstance(hashes, list) for hashes in files.values()
            ):
                inside = {name: hashes for name, hashes in files.items() if _is_inside(name)}
                return {"files": inside, "unfinished": unfinished}
        raise JaxfidError(
            f"{self.path / RECORD}, the list of the files that jaxfid wrote there, is damaged. "
            "Remove it, or choose another `out` folder."
        )

    def _save(self) -> None:
        write_json(self.path / RECORD, self._record)

    def _holds(self, name: str) -> bool:
        """Whether the file is there just as jaxfid wrote it."""
        if any(name.startswith(f"{folder}/") for folder in self._record["unfinished"]):
            return True
        path, hashes = self.path / name, self._record["files"].get(name)
        if not hashes or path.is_symlink() or not path.is_file():
            return False
        with path.open("rb") as file:
            return _hash_of(file) in hashes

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
        if others := [*in_the_way, *(name for name in present if not self._holds(name))]:
            raise JaxfidError(
                f"{self.path} holds {listed(others)}, which jaxfid did not write or which changed "
                "since, and this run would replace that. Choose another `out` folder, or move it."
            )


class _FollowerFolder(OutputFolder):
    """Of a host that helps the leader. It writes and deletes nothing."""

    def remove(self, is_old: Callable[[str], bool]) -> None:
        pass

    def write(self, name: str, content: Content) -> None:
        pass

    @contextmanager
    def filling(self, folder: str) -> Iterator[Path]:
        yield self.path / folder

    def _check(self, names: Sequence[str]) -> None:
        pass

    def _save(self) -> None:
        pass


def output_folder(path: Path) -> OutputFolder:
    """As this host may use it."""
    return OutputFolder(path) if devices.is_leader() else _FollowerFolder(path)


def _encoded(name: str, content: Content) -> bytes:
    if not isinstance(content, pd.DataFrame):
        return content if isinstance(content, bytes) else json_bytes(content)
    if name.endswith(".parquet"):
        return content.to_parquet(index=False)
    if name.endswith(".tsv.gz"):
        return gzip.compress(inert(content).to_csv(sep="\t", index=False).encode(), 3, mtime=0)
    return inert(content).to_csv(index=False).encode()


def inert(table: pd.DataFrame) -> pd.DataFrame:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def quoted(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    texts = table.select_dtypes(exclude=["number", "bool"])
    risky = [
        name for name in texts if any(quoted(cell) is not cell for cell in texts[name].unique())
    ]
    return table.assign(**{name: table[name].map(quoted) for name in risky})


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
