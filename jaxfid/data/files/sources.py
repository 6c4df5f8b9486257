"""Where a task's rows come from: a file, the data folder or the Hugging Face hub."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from jaxfid.config import limits
from jaxfid.config.presets import Presets
from jaxfid.config.settings import TaskSettings
from jaxfid.data.files.cells import Numeral, Table, check_size, table_of, table_of_grid
from jaxfid.data.files.delimited import decoded, grid_of
from jaxfid.data.files.workbooks import sheet_of
from jaxfid.errors import JaxfidError, first_line, listed, unknown

_SHIPPED = Path(__file__).resolve().parent.parent / "shipped"
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON = (".json", ".jsonl", ".ndjson")
_DELIMITED = (".csv", ".tsv", ".tab", ".txt")


def read_rows(task: TaskSettings, wanted: Sequence[str]) -> Table:
    """The task's rows. `wanted` names the columns in use, which locates a file's header."""
    path = task.path or _local_copy(task)
    if path:
        try:
            # Unlike Path's method, this leaves an unknown ~user as it is.
            return _read_file(Path(os.path.expanduser(path)), task, wanted)  # noqa: PTH111
        except OSError as error:
            raise JaxfidError(f"Cannot read {path}: {error.strerror or error}.") from None
    if not task.dataset:
        raise JaxfidError(f"The task {task.name!r} has no rows: set task.path or task.dataset.")
    return _read_hub(task)


def _local_copy(task: TaskSettings) -> Path | None:
    """`<task>.jsonl` stands for a preset's own split, and not for one chosen in its place."""
    presets = Presets()
    if task.name in presets.files("task"):
        own = presets.task(task.name)
        if (own.dataset, own.subset, own.split) != (task.dataset, task.subset, task.split):
            return None
    folders = filter(None, [os.environ.get("JAXFID_DATA"), _SHIPPED])
    paths = (Path(str(folder)).expanduser() / f"{task.name}.jsonl" for folder in folders)
    return None if task.name == "custom" else next(filter(os.path.isfile, paths), None)


def _read_file(path: Path, task: TaskSettings, wanted: Sequence[str]) -> Table:
    if not path.is_file():
        raise JaxfidError(
            f"There is no file {path}. Check task.path; a hub data set goes in task.dataset."
        )
    check_size(path, path.stat().st_size)
    suffix = path.suffix.lower()
    if suffix in _WORKBOOKS:
        return table_of_grid(str(path), sheet_of(path, task.sheet, wanted), wanted)
    if suffix == ".parquet":
        return table_of(str(path), _parquet(path))
    if suffix not in _JSON + _DELIMITED:
        raise unknown("file type", suffix, [*_DELIMITED, *_WORKBOOKS, *_JSON, ".parquet"])
    data = path.read_bytes()
    if data.startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
        raise JaxfidError(f"{path} is a workbook or an archive, not text. Correct its ending.")
    text = decoded(data, str(path), task.encoding)
    if suffix in _JSON:
        return table_of(str(path), _json_records(text, path))
    grid = grid_of(text, str(path), task.delimiter, suffix != ".csv", wanted)
    return table_of_grid(str(path), grid, wanted)


def _check_distinct(names: Sequence[str], path: Path) -> None:
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise JaxfidError(f"{path} has two fields named {twice!r} in one row. Rename one.")


def _json_values(text: str, path: Path) -> Iterator[Any]:
    def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _check_distinct([name for name, _ in pairs], path)
        return dict(pairs)

    # Numbers stay as written: 1.50 is not 1.5 in a prompt.
    decoder = json.JSONDecoder(
        parse_float=Numeral, parse_int=Numeral, strict=False, object_pairs_hook=fields
    )
    position = 0
    while True:
        while position < len(text) and (text[position].isspace() or text[position] == "\ufeff"):
            position += 1
        if position == len(text):
            return
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise JaxfidError(
                f"Line {error.lineno} of {path} is not valid JSON: {error.msg} "
                f"(column {error.colno}). Mend or remove it."
            ) from None
        except RecursionError:
            raise JaxfidError(
                f"{path} is nested more than {limits.NESTING} deep. Flatten it."
            ) from None
        yield value


def _json_records(text: str, path: Path) -> list[Any]:
    values = list(_json_values(text, path))
    if len(values) != 1:
        return values
    (whole,) = values
    if isinstance(whole, list):
        return whole
    if isinstance(whole, dict) and path.suffix.lower() == ".json":
        tables = [
            key
            for key, value in whole.items()
            if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        if len(tables) == 1:
            return whole[tables[0]]
        if tables or all(isinstance(value, list | dict) for value in whole.values()):
            raise JaxfidError(
                f"{path} is an object with the keys {listed(list(whole))}. Save the rows as one "
                'list of objects (in pandas, orient="records").'
            )
    return values


def _parquet(path: Path) -> list[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_size(path, sum(group.total_byte_size for group in groups))
            _check_distinct(file.schema_arrow.names, path)
            return file.read().to_pylist()
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise JaxfidError(f"Cannot read {path} as Parquet: {first_line(error)}") from None


def _read_hub(task: TaskSettings) -> Table:
    import datasets

    try:
        rows = datasets.load_dataset(task.dataset, task.subset, split=task.split)
    except Exception as error:  # The hub's failures share no base class.
        raise JaxfidError(
            f"Cannot load the split {task.split!r} of {task.dataset} from the hub: "
            f"{first_line(error)} Check task.dataset, task.subset and task.split. Without a "
            f"network, set task.path, or JAXFID_DATA to a folder that holds {task.name}.jsonl."
        ) from None
    return table_of(str(task.dataset), islice(rows, task.limit))
