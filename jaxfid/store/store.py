"""The store's layout and its format version.

scores/HASH/   a score cache: one model's scores under one readout
names/         which cache a model's settings last stood for
replies/HASH/  an API's raw replies
hashes/        the hashes of large files
"""

import hashlib
import io
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from jaxfid.core import ModelInfo, Note, Readout, Score, Signal, digest
from jaxfid.core.errors import JaxfidError
from jaxfid.core.notes import as_note
from jaxfid.store.atomic import read_json, write_bytes, write_json
from jaxfid.store.earlier import without_rule
from jaxfid.store.parts import Parts
from jaxfid.store.replies import Replies

FORMAT_VERSION = 1


class ScoreCache(Parts):
    """The scores of one model under one readout, with what is known of the model."""

    def parts_of(self, signal: Signal, readout: Readout) -> Parts:
        """A signal that is measured apart has parts of its own, so asking for it only adds."""
        name = signal.key
        # Gradients and patches are of the readout's quantity, which the cache's name leaves out.
        if signal.needs == "engine" and readout.quantity != Readout.quantity:
            name += f".{readout.quantity}"
        parts = type(self)(self.folder / "signals" / name)
        parts.outdated = self.outdated
        return parts

    def generated(self) -> Replies:
        """The text that the model wrote."""
        return Replies(self.folder / "generated")

    def read_info(self) -> ModelInfo | None:
        content = read_json(self.folder / "model.json")
        codes = read_json(self.folder / "note_codes.json") or {}
        try:
            notes = tuple(
                Note(text=text, **codes[text]) if text in codes else as_note(text)
                for text in content["notes"]
            )
            return ModelInfo(**content | {"notes": notes})
        except (TypeError, KeyError):
            return None

    def write_info(self, info: ModelInfo) -> None:
        # The codes have a file of their own, since every release reads model.json as a ModelInfo.
        notes = [note for note in info.notes if isinstance(note, Note)]
        if codes := {note: {"code": note.code, "severity": note.severity} for note in notes}:
            write_json(self.folder / "note_codes.json", codes)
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
    _cache_type = ScoreCache

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser()
        self._marker = self.root / "format.json"
        content = read_json(self._marker)
        version = content.get("format") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise JaxfidError(
                f"The store {self.root} has format {version}, and this jaxfid reads formats up "
                f"to {FORMAT_VERSION}. Upgrade jaxfid, or choose another store=DIR."
            )
        self._marked = version == FORMAT_VERSION

    def scores(self, fingerprint: str, readout: Readout) -> ScoreCache:
        """The cache of this exact model."""
        return self._cache_type(self.root / "scores" / digest([fingerprint, readout.key]))

    def register(self, alias: Any, readout: Readout, cache: ScoreCache) -> None:
        """Lets `lookup` find a cache from a model's settings, with no model and no key."""
        path, entry = self._name_file(alias, readout), {"model": alias, "shelf": cache.folder.name}
        if read_json(path) != entry:
            write_json(path, entry)

    def lookup(self, alias: Any, readout: Readout) -> ScoreCache | None:
        entry = read_json(self._name_file(alias, readout))
        known = isinstance(entry, dict) and "shelf" in entry
        return self._cache_type(self.root / "scores" / entry["shelf"]) if known else None

    def replies(self, endpoint: str) -> Replies:
        self.mark()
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
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        if stat.st_size > 1 << 24:
            write_json(memo, sha256)
        return sha256

    def _name_file(self, alias: Any, readout: Readout) -> Path:
        return self.root / "names" / f"{digest([alias, without_rule(readout).key])}.json"

    def mark(self) -> None:
        """States the format. Called before anything is written."""
        if not self._marked:
            write_json(self._marker, {"format": FORMAT_VERSION})
            self._marked = True


class _ReadOnlyReplies(Replies):
    def __setitem__(self, key: str, reply: Any) -> None:
        pass

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        yield


class _ReadOnlyCache(ScoreCache):
    @contextmanager
    def writer(
        self, extras: Collection[str], replacing: bool = False
    ) -> Iterator[Callable[[Score], None]]:
        yield lambda score: None

    def generated(self) -> Replies:
        return _ReadOnlyReplies(self.folder / "generated")

    def write_info(self, info: ModelInfo) -> None:
        pass

    def write_arrays(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        pass

    def _set_aside(self, path: Path) -> None:
        pass


class FollowerStore(Store):
    """For a host that helps the leader to score. It drops all that it is given to keep.

    It does note the hashes of large files, which are this host's own and slow to take.
    """

    _cache_type = _ReadOnlyCache

    def register(self, alias: Any, readout: Readout, cache: ScoreCache) -> None:
        pass

    def mark(self) -> None:
        pass
