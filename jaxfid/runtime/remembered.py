"""Results that outlive a process, so that a rerun skips their work and the imports behind it."""

import gzip
import hashlib
import io
import os
import pickle
import sys
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")

#: Beyond this, those that were used longest ago go. Small ones count as larger, to keep them few.
_MOST_BYTES, _LEAST_SIZE = 512 << 20, 256 << 10


def remembered(
    function: Callable[..., Result], *arguments: Any, files: Iterable[Path] = ()
) -> Result:
    """`function(*arguments)`, which must depend on nothing but those, the `files` and the code."""
    call = function.__module__, function.__qualname__, arguments
    path = folder() / _hash_of([call, _contents(files), _CODE])
    # gzip's checksum tells a damaged or half-written file.
    with suppress(OSError, EOFError, zlib.error):
        pickled = gzip.decompress(path.read_bytes())
        path.touch()
        return pickle.loads(pickled)
    result = function(*arguments)
    with suppress(OSError):  # A full or read-only disk costs only time.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(pickle.dumps(result), 1))
        _forget_the_oldest()
    return result


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxfid"


def folder() -> Path:
    """Pickles run code, so they never lie in the store, which people share."""
    return cache_folder() / "remembered"


def _contents(files: Iterable[Path]) -> list[tuple[str, bytes]]:
    return [(str(path), hashlib.sha256(path.read_bytes()).digest()) for path in sorted(files)]


def _hash_of(content: Any) -> str:
    pickler = pickle.Pickler(sink := io.BytesIO())
    pickler.fast = True  # Equal objects are then written alike, whether or not they are the same.
    pickler.dump(content)
    return hashlib.sha256(sink.getbuffer()).hexdigest()


def _forget_the_oldest() -> None:
    stats, total = {path: path.stat() for path in folder().iterdir()}, 0
    for path in sorted(stats, key=lambda path: -stats[path].st_mtime_ns):
        total += max(stats[path].st_size, _LEAST_SIZE)
        if total > _MOST_BYTES:
            path.unlink()


#: jaxfid's source, and the versions of Python and of every installed package. They are read at
#: once, since a notebook goes on with the code that it has imported when the files change.
_CODE = _hash_of(
    [
        _contents(Path(__file__).parents[1].rglob("*.py")),
        sys.version,
        [info.name for place in sys.path for info in sorted(Path(place).glob("*.*-info"))],
    ]
)
