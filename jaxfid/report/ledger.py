"""The record of what jaxfid wrote in a folder. A file that has changed since is the user's."""

import hashlib
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from jaxfid.core.errors import JaxfidError
from jaxfid.report.unrecorded import files_under, written_without_record
from jaxfid.store.atomic import read_json, write_json

RECORD = ".jaxfid-written"
#: Of a larger file, such as a model's weights, only the size and this much of each end is hashed.
_HASHED_BYTES = 16 << 20


class Ledger:
    """An entry is saved before its file is written, so an interrupted run leaves no stray file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        #: Each file's hash. While one is being replaced, its old hash stands beside the new.
        self._hashes: dict[str, list[str]] = {}
        #: Subfolders that a library was filling. All that they hold is jaxfid's.
        self._unfinished: list[str] = []
        if (folder / RECORD).exists():
            self._load()
        else:
            self._adopt(written_without_record(folder))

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
        self._adopt(files_under(self.folder, folder))
        self._unfinished.remove(folder)
        self.save()

    def save(self) -> None:
        write_json(self.folder / RECORD, {"files": self._hashes, "unfinished": self._unfinished})

    def _load(self) -> None:
        match read_json(self.folder / RECORD):
            case {"files": dict(files), "unfinished": list(unfinished)} if all(
                isinstance(hashes, list) for hashes in files.values()
            ):
                self._hashes = {name: one for name, one in files.items() if _is_inside(name)}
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
