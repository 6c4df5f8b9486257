"""A task's rows, from a file, from the Hugging Face hub or from the caller."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from jaxfid.config.presets import Presets
from jaxfid.config.task import TaskSettings
from jaxfid.core.errors import JaxfidError, first_line, unknown
from jaxfid.data.files.cells import check_size
from jaxfid.data.files.delimited import delimited_table
from jaxfid.data.files.grids import table_of_grid
from jaxfid.data.files.json_rows import check_distinct, json_records
from jaxfid.data.files.places import file_of
from jaxfid.data.files.table import Table, Wanted, table_of
from jaxfid.data.files.text import TextFile
from jaxfid.data.files.workbooks import sheet_of

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON = (".json", ".jsonl", ".ndjson")
_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_BATCH = 1024


def read_rows(task: TaskSettings, wanted: Wanted, presets: Presets) -> Table:
    if path := file_of(task, presets):
        try:
            if not Path(path).is_file():
                raise JaxfidError(
                    f"There is no file {path}. Check task.path; a hub data set goes in "
                    "task.dataset."
                )
            return _read_file(Path(path), task, wanted)
        except OSError as error:
            raise JaxfidError(f"Cannot read {path}: {error.strerror or error}.") from None
    if not task.dataset:
        raise JaxfidError(f"The task {task.name!r} has no rows: set task.path or task.dataset.")
    return _read_hub(task, wanted)


def given_rows(rows: Iterable[Any], wanted: Wanted) -> Table:
    """A DataFrame, a `datasets.Dataset`, or any texts or mappings."""
    source = "the data"
    if hasattr(rows, "features") and hasattr(type(rows), "select_columns"):
        return _dataset_table(source, rows, wanted)
    if not isinstance(rows, pd.DataFrame):
        return table_of(source, rows, wanted)
    if len(twice := rows.columns[rows.columns.duplicated()]):
        raise JaxfidError(f"The DataFrame has two columns named {twice[0]!r}. Rename one.")
    # Unlike to_dict, this keeps a float32 as such, and so its short spelling.
    columns = {name: iter(rows[name].array) for name in wanted.among(rows.columns)}
    records = ({name: next(cells) for name, cells in columns.items()} for _ in range(len(rows)))
    return table_of(source, records, wanted, list(map(str, rows.columns)))


def _read_file(path: Path, task: TaskSettings, wanted: Wanted) -> Table:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _read_parquet(path, wanted)
    check_size(path, path.stat().st_size)
    if suffix in _WORKBOOKS:
        return table_of_grid(str(path), sheet_of(path, task.sheet, wanted.columns), wanted)
    if suffix not in _JSON + _DELIMITED:
        raise unknown("file type", suffix, [*_DELIMITED, *_WORKBOOKS, *_JSON, ".parquet"])
    file = TextFile(path, task.encoding)
    if suffix in _JSON:
        return table_of(str(path), json_records(file, wanted), wanted)
    return delimited_table(file, task.delimiter, task.quoting, wanted)


def _read_parquet(path: Path, wanted: Wanted) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            schema = file.schema_arrow
            check_distinct(schema.names, path)
            records = _parquet_records(file, path, wanted)
            table = table_of(str(path), records, wanted, schema.names)
            described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise JaxfidError(f"Cannot read {path} as Parquet: {first_line(error)}") from None
    match described:
        case {"info": {"features": features}}:
            return replace(table, classes=dict(_classes(features)))
    return table


def _parquet_records(file: Any, path: Path, wanted: Wanted) -> Iterator[dict[str, Any]]:
    columns, size = wanted.among(file.schema_arrow.names), 0
    for batch in file.iter_batches(min(wanted.limit or _BATCH, _BATCH), columns=columns):
        size += batch.nbytes
        check_size(path, size)
        yield from batch.to_pylist()


def _read_hub(task: TaskSettings, wanted: Wanted) -> Table:
    import datasets

    try:
        rows = datasets.load_dataset(task.dataset, task.subset, split=task.split)
    except Exception as error:  # The hub's failures share no base class.
        raise JaxfidError(
            f"Cannot load the split {task.split!r} of {task.dataset} from the hub: "
            f"{first_line(error)} Check task.dataset, task.subset and task.split. Without a "
            "network, set task.path; for a preset's own split, JAXFID_DATA may name a folder that "
            f"holds {task.name}.jsonl."
        ) from None
    return _dataset_table(str(task.dataset), rows, wanted)


def _dataset_table(source: str, rows: Any, wanted: Wanted) -> Table:
    if not getattr(rows, "features", None):  # A stream may not know its columns.
        return table_of(source, rows, wanted)
    header = list(rows.features)
    used = wanted.among(header) or header[:1]
    table = table_of(source, rows.select_columns(used), wanted, header)
    return replace(table, classes=dict(_classes(rows.features.to_dict())))


def _classes(feature: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """The names of each ClassLabel column, from features as `datasets` saves them."""
    match feature:
        case {"_type": "ClassLabel", "names": [*names]}:
            yield ".".join(path), list(map(str, names))
        case Mapping():
            for name, inner in feature.items():
                yield from _classes(inner, (*path, name))
