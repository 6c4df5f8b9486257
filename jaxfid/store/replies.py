"""Raw API replies of one endpoint, in logs that only grow.

A line is `key<TAB>crc32<TAB>json`. Each writer has a log of its own, so a torn line is always
a last line, and is passed over. A key's later replies are filed as `key#1`, `key#2` and so on.
"""

import json
import logging
import os
import threading
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxfid.store.atomic import write_failure

log = logging.getLogger(__name__)


class Replies:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._log = folder / f"{uuid.uuid4().hex}.log"
        self._places: dict[str, tuple[Path, int]] = {}
        self._read_to: dict[Path, int] = {}
        self._writing = threading.Lock()
        self._index()

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def __iter__(self) -> Iterator[str]:
        """Each key once, however many replies it has."""
        return iter([key for key in self._places if "#" not in key])

    def add(self, key: str, reply: Any) -> None:
        """Keeps the key's earlier replies."""
        self[_slot(key, self._count(key))] = reply

    def newest(self, key: str) -> Any:
        return self[_slot(key, self._count(key) - 1)]

    def place(self, key: str) -> tuple[Path, int]:
        """The file and the offset of the key's newest reply."""
        return self._places[_slot(key, self._count(key) - 1)]

    def __getitem__(self, key: str) -> Any:
        path, offset = self._places[key]
        with path.open("rb") as file:
            file.seek(offset)
            return json.loads(file.readline().split(b"\t", 2)[2])

    def __setitem__(self, key: str, reply: Any) -> None:
        """Returns once the reply is on disk."""
        body = json.dumps(reply).encode() + b"\n"
        line = b"%s\t%d\t%s" % (key.encode(), zlib.crc32(key.encode() + body), body)
        with self._writing:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                with self._log.open("ab") as file:
                    offset = file.tell()
                    file.write(line)
                    file.flush()
                    os.fsync(file.fileno())
            except OSError as error:
                self._log = self.folder / f"{uuid.uuid4().hex}.log"
                raise write_failure(self.folder, error) from None
            self._places[key] = (self._log, offset)

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Hold the endpoint, so that two jobs never pay for the same call."""
        from filelock import FileLock, Timeout  # Slow to import, and most runs lock nothing.

        lock = FileLock(self.folder / "lock", thread_local=False)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=1)
        except Timeout:
            log.info("Waiting for another job that is calling the same model.")
            lock.acquire()
        except OSError as error:
            raise write_failure(self.folder, error) from None
        try:
            self._index()
            yield
        finally:
            lock.release()

    def _count(self, key: str) -> int:
        count = 0
        while _slot(key, count) in self._places:
            count += 1
        return count

    def _index(self) -> None:
        for path in sorted(self.folder.glob("*.log")):
            offset = self._read_to.get(path, 0)
            with path.open("rb") as file:
                file.seek(offset)
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    key, checksum, body = [*line.split(b"\t", 2), b"", b""][:3]
                    if checksum == b"%d" % zlib.crc32(key + body):
                        self._places.setdefault(key.decode(), (path, offset))
                    else:
                        log.warning("A reply in %s is damaged, and is passed over.", path)
                    offset += len(line)
            self._read_to[path] = offset


def _slot(key: str, number: int) -> str:
    return f"{key}#{number}" if number else key
