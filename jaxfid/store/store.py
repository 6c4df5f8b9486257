"""The store's layout and its format version."""

import hashlib
import io
import zipfile
from dataclasses import asdict
from pathlib import Path

import numpy as np

from jaxfid.errors import JaxfidError
from jaxfid.records import ModelInfo, Readout, digest
from jaxfid.store.atomic import read_json, write_bytes, write_json
from jaxfid.store.parts import Parts
from jaxfid.store.replies import Replies

FORMAT_VERSION = 1


class Shelf(Parts):
    """The scores of one model under one readout, with what is known of the model."""

    def read_info(self) -> ModelInfo | None:
        try:
            content = read_json(self.folder / "model.json")
            return ModelInfo(**content | {"notes": tuple(content["notes"])})
        except (TypeError, KeyError):
            return None

    def write_info(self, info: ModelInfo) -> None:
        write_json(self.folder / "model.json", asdict(info))

    def read_arrays(self, name: str) -> dict[str, np.ndarray] | None:
        try:
            with np.load(self.folder / f"{name}.npz") as arrays:
                return dict(arrays)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return None

    def write_arrays(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        sink = io.BytesIO()
        np.savez(sink, allow_pickle=False, **arrays)
        write_bytes(self.folder / f"{name}.npz", sink.getvalue())


class Store:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser()
        self._marker = self.root / "format.json"
        version = (
            content.get("format") if isinstance(content := read_json(self._marker), dict) else None
        )
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise JaxfidError(
                f"The store {self.root} has format {version}, and this jaxfid reads formats up "
                f"to {FORMAT_VERSION}. Upgrade jaxfid, or choose another store=DIR."
            )
        self._marked = version == FORMAT_VERSION

    def shelf(self, name: str, fingerprint: str, readout: Readout, dtype: str | None) -> Shelf:
        """The shelf of this exact model. `last_shelf` finds it again by name."""
        self._mark()
        shelf = self.peek(fingerprint, readout)
        for path in {self._name_file(name, readout, asked) for asked in (dtype, None)}:
            entry = {"name": name, "shelf": shelf.folder.name}
            if read_json(path) != entry:
                write_json(path, entry)
        return shelf

    def peek(self, fingerprint: str, readout: Readout) -> Shelf:
        """The same shelf, with no change to what `last_shelf` finds."""
        return Shelf(self.root / "scores" / digest([fingerprint, readout.key]))

    def last_shelf(self, name: str, readout: Readout, dtype: str | None) -> Shelf:
        """Where `name` was last scored; needs neither the model nor a key."""
        entry = read_json(self._name_file(name, readout, dtype))
        if not isinstance(entry, dict) or "shelf" not in entry:
            raise JaxfidError(
                f"The store {self.root} has no scores of {name} for these labels"
                f"{f' in {dtype}' if dtype else ''}. Score it with command=run, or check store=."
            )
        return Shelf(self.root / "scores" / entry["shelf"])

    def replies(self, endpoint: str) -> Replies:
        self._mark()
        return Replies(self.root / "replies" / endpoint)

    def file_hash(self, path: Path) -> str:
        """A file's SHA-256, remembered for as long as the file is untouched."""
        path = path.resolve()
        if path.parent.name == "blobs" and len(path.name) == 64:  # The hub's cache names by hash.
            return path.name
        stat = path.stat()
        state = [str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]
        memo = self.root / "hashes" / f"{digest(state)}.json"
        if isinstance(known := read_json(memo), str):
            return known
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if stat.st_size > 1 << 24:
            write_json(memo, found)
        return found

    def _name_file(self, name: str, readout: Readout, dtype: str | None) -> Path:
        return self.root / "names" / f"{digest([name, readout.key, dtype])}.json"

    def _mark(self) -> None:
        if not self._marked:
            write_json(self._marker, {"format": FORMAT_VERSION})
            self._marked = True
