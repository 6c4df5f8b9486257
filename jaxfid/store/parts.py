"""One model's scores: a folder of immutable Parquet parts.

A part is named `<signals>.<checksum>.parquet`. Writers only add parts, so jobs can share a
folder without locks; a key that stands in two parts is read once. Scores that replace earlier
ones go in `<signals>+r<revision>` parts, and the highest revision is read first. Where a
correction has changed some prompts' scores, theirs count only in `<signals>+corrected` parts.
"""

import hashlib
import logging
import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import accumulate, chain, groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from jaxtyping import Bool, Float, Int, Shaped
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from jaxfid.core import Score
from jaxfid.core.scorer import Served
from jaxfid.store.atomic import storable, write_bytes

log = logging.getLogger(__name__)

SAVE_SECONDS = 2.0
CORRECTED, EVERY_PROMPT = "corrected", "*"
_MERGED_BYTES = 64 << 20
_MOST_SMALL_PARTS = 32
_SERVED_COLUMNS = tuple(column.name for column in fields(Served))
_TEXT_COLUMNS = ("status", "note", *_SERVED_COLUMNS)


@dataclass(frozen=True)
class Cells:
    """One value's cells, each of its own length. An absent cell has none."""

    flat: Float[np.ndarray, " numbers"]
    starts: Int[np.ndarray, " keys"]
    lengths: Int[np.ndarray, " keys"]

    def __getitem__(self, index: int) -> Float[np.ndarray, " length"]:
        return self.flat[self.starts[index] : self.starts[index] + self.lengths[index]]

    def padded(self) -> Float[np.ndarray, "keys width"]:
        """As wide as the longest cell, with NaN beyond each one's end."""
        block = np.full((len(self.lengths), self.lengths.max(initial=0)), np.nan, self.flat.dtype)
        for length in np.unique(self.lengths[self.lengths > 0]):
            rows = np.flatnonzero(self.lengths == length)
            block[rows, :length] = sliding_window_view(self.flat, length)[self.starts[rows]]
        return block


@dataclass(frozen=True)
class Records:
    """Stored scores in the order asked for. An absent status or note is None."""

    found: Bool[np.ndarray, " keys"]
    status: Shaped[np.ndarray, " keys"]
    note: Shaped[np.ndarray, " keys"]
    cells: dict[str, Cells]
    #: The fields of `Served`, by name. None where a score has no such record.
    served: dict[str, Shaped[np.ndarray, " keys"]] = field(default_factory=dict)

    @cached_property
    def values(self) -> dict[str, Float[np.ndarray, "keys _"]]:
        return {name: cells.padded() for name, cells in self.cells.items()}

    def without(self, dropped: Bool[np.ndarray, " keys"]) -> "Records":
        """As if these keys had got no answer."""
        if not dropped.any():
            return self
        cells = {
            name: replace(column, lengths=np.where(dropped, 0, column.lengths))
            for name, column in self.cells.items()
        }
        return replace(
            self,
            status=np.where(dropped, "unanswered", self.status),
            cells={name: column for name, column in cells.items() if column.lengths.any()},
        )


class Parts:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.damaged: list[str] = []
        #: Where a key was scored by several served versions, this one's score is read.
        self.preferred: Served | None = None
        #: The keys of the prompts whose scores count only in corrected parts, or `EVERY_PROMPT`.
        self.outdated: Collection[str] = ()

    def read(
        self, keys: Sequence[str], extras: Collection[str] = (), columns: Collection[str] = ()
    ) -> Records:
        """The `columns` of each key that was scored with all of `extras`."""
        distinct = pa.array(keys, pa.string()).dictionary_encode()
        size = len(distinct.dictionary)
        found = np.zeros(size, bool)
        texts = {name: np.full(size, None, object) for name in _TEXT_COLUMNS}
        pieces: dict[str, list[tuple[np.ndarray, pa.ListArray]]] = {}
        for table in chain(self._preferred_tables(extras, columns), self._tables(extras, columns)):
            slots = pc.index_in(table["key"], distinct.dictionary).fill_null(-1).to_numpy()
            fresh = np.flatnonzero(slots >= 0)
            fresh = fresh[~found[slots[fresh]]]
            table, slots = table.take(fresh), slots[fresh]
            found[slots] = True
            for name in table.column_names:
                column = table[name].combine_chunks()
                if name in texts:
                    texts[name][slots] = column.to_numpy(zero_copy_only=False)
                elif name != "key" and column.null_count < len(column):
                    pieces.setdefault(name, []).append((slots, column))
            if found.all():
                break
        order = distinct.indices.to_numpy()
        cells = {name: _cells(pieces.pop(name), size, order) for name in list(pieces)}
        served = {name: texts[name][order] for name in _SERVED_COLUMNS}
        return Records(found[order], texts["status"][order], texts["note"][order], cells, served)

    def holds(self, column: str) -> bool:
        """Whether any score has this value."""
        return any(column in table.column_names for table in self._tables((), [column]))

    @contextmanager
    def writer(
        self, extras: Collection[str], replacing: bool = False
    ) -> Iterator[Callable[[Score], None]]:
        """Yields a function that takes scores. A thread saves them every `SAVE_SECONDS`."""
        signals = "+".join(["base", *sorted(extras), *([CORRECTED] if self.outdated else [])])
        if replacing:
            signals += f"+r{1 + max(map(_revision, self.folder.glob('*.parquet')), default=0)}"
        waiting: list[Score] = []
        failures: list[Exception] = []
        finished = threading.Event()

        def save() -> None:
            if scores := waiting[:]:
                self._write(signals, _as_table(scores))
                del waiting[: len(scores)]

        def keep_saving() -> None:
            try:
                while not finished.wait(SAVE_SECONDS):
                    save()
            except Exception as error:
                failures.append(error)

        def add(score: Score) -> None:
            waiting.append(score)
            if failures:
                raise failures[0]

        thread = threading.Thread(target=keep_saving, daemon=True)
        thread.start()
        try:
            yield add
        finally:
            finished.set()
            thread.join()
            save()
        self._merge_small_parts(signals)

    def _preferred_tables(
        self, extras: Collection[str], columns: Collection[str]
    ) -> Iterator[pa.Table]:
        if self.preferred is None:
            return
        version = pc.field("version") == self.preferred.version
        pinned = pc.field("pinned") == self.preferred.pinned
        for table in self._tables(extras, columns):
            if "version" in table.column_names:
                yield table.filter(version & pinned)

    def _tables(self, extras: Collection[str], columns: Collection[str]) -> Iterator[pa.Table]:
        seen: set[Path] = set()
        # Listing again finds the part that another job has just merged others into.
        while paths := set(self.folder.glob("*.parquet")) - seen:
            seen |= paths
            for path in sorted(paths, key=_reading_order):
                if set(extras) <= set(path.name.split(".")[0].split("+")):
                    table = self._load(path, {"key", *_TEXT_COLUMNS, *columns})
                    if table is not None:
                        yield table if CORRECTED in path.name else self._still_valid(table)

    def _still_valid(self, table: pa.Table) -> pa.Table:
        if not self.outdated:
            return table
        prompts = pc.list_element(pc.split_pattern(table["key"], ":"), 0)
        valid = table.filter(pc.invert(pc.is_in(prompts, pa.array(list(self.outdated)))))
        return valid[:0] if EVERY_PROMPT in self.outdated else valid

    def _load(self, path: Path, columns: Collection[str] | None = None) -> pa.Table | None:
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return None
        if path.suffixes[-2:-1] != [f".{_checksum(content)}"]:
            self._set_aside(path)
            return None
        file = pq.ParquetFile(pa.BufferReader(content))
        names = file.schema_arrow.names
        return file.read([name for name in names if columns is None or name in columns])

    def _set_aside(self, path: Path) -> None:
        log.warning("%s is damaged. It is set aside; a run scores its rows again.", path)
        self.damaged.append(str(path))
        with suppress(OSError):
            path.rename(path.with_suffix(".damaged"))

    def _write(self, signals: str, table: pa.Table) -> Path:
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, compression="zstd", use_dictionary=["status"])
        content = sink.getvalue().to_pybytes()
        path = self.folder / f"{signals}.{_checksum(content)}.parquet"
        write_bytes(path, content)
        return path

    def _merge_small_parts(self, signals: str) -> None:
        sizes = {}
        for path in self.folder.glob(f"{signals}.*.parquet"):
            with suppress(FileNotFoundError):
                if (size := path.stat().st_size) < _MERGED_BYTES // 4:
                    sizes[path] = size
        if len(sizes) <= _MOST_SMALL_PARTS:
            return
        totals = dict(zip(sizes, accumulate(sizes.values()), strict=True))
        for _, paths in groupby(sizes, key=lambda path: totals[path] // _MERGED_BYTES):
            tables = {path: table for path in paths if (table := self._load(path)) is not None}
            if len(tables) > 1:
                joined = pa.concat_tables(tables.values(), promote_options="permissive")
                merged = self._write(signals, joined)
                for path in tables.keys() - {merged}:
                    path.unlink(missing_ok=True)


def _cells(
    pieces: Sequence[tuple[np.ndarray, pa.ListArray]], size: int, order: Int[np.ndarray, " keys"]
) -> Cells:
    """From each part's column, and the places of its lines among `size` distinct keys."""
    slots = np.concatenate([slots for slots, _ in pieces])
    sizes = np.concatenate([column.value_lengths().fill_null(0) for _, column in pieces], dtype=int)
    starts, lengths = np.zeros(size, int), np.zeros(size, int)
    starts[slots], lengths[slots] = sizes.cumsum() - sizes, sizes
    flat = np.concatenate([column.flatten().to_numpy() for _, column in pieces])
    return Cells(flat, starts[order], lengths[order])


def _reading_order(path: Path) -> tuple[int, bool, int, str]:
    return -_revision(path), CORRECTED not in path.name, len(path.name), path.name


def _revision(path: Path) -> int:
    match = re.search(r"\+r(\d+)\.", path.name)
    return int(match[1]) if match else 0


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _as_table(scores: Sequence[Score]) -> pa.Table:
    columns = {
        "key": pa.array([score.prompt.key(score.edit) for score in scores]),
        "status": pa.array([score.status for score in scores]),
        "note": pa.array([score.note and storable(score.note) for score in scores], pa.string()),
    }
    if any(score.served for score in scores):
        for name in _SERVED_COLUMNS:
            texts = [score.served and storable(getattr(score.served, name)) for score in scores]
            columns[name] = pa.array(texts, pa.string())
    for name in sorted({name for score in scores for name in score.values}):
        columns[name] = _as_column([score.values.get(name) for score in scores])
    return pa.table(columns)


def _as_column(values: Sequence[ArrayLike | None]) -> pa.ListArray:
    absent = np.array([value is None for value in values])
    cells = [np.asarray(value) for value in values if value is not None]
    sizes = np.zeros(len(values) + 1, np.int32)
    sizes[1:][~absent] = [cell.size for cell in cells]
    kind = np.float32 if {cell.dtype for cell in cells} <= {np.dtype(np.float32)} else np.float64
    flat = np.concatenate([np.empty(0), *cells], axis=None, dtype=kind, casting="unsafe")
    return pa.ListArray.from_arrays(sizes.cumsum(dtype=np.int32), flat, mask=pa.array(absent))
