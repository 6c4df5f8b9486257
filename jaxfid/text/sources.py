"""Where a task's rows come from: a file, the data folder or the Hugging Face hub."""

import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from jaxfid import limits
from jaxfid.errors import JaxfidError, first_line, listed, unknown
from jaxfid.settings import TaskSettings
from jaxfid.text.cells import Table, as_text, header_line, table_of, table_of_grid
from jaxfid.text.delimited import decoded, grid_of

_SHIPPED = Path(__file__).resolve().parent.parent / "data"
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON = (".json", ".jsonl", ".ndjson")
_DELIMITED = (".csv", ".tsv", ".tab", ".txt")


def read_rows(task: TaskSettings, wanted: Sequence[str]) -> Table:
    """The task's rows. `wanted` names the columns in use, which locates a file's header."""
    if task.path:
        return read_file(Path(task.path).expanduser(), task, wanted)
    folders = [Path(folder) for folder in [os.environ.get("JAXFID_DATA")] if folder]
    for folder in [*folders, _SHIPPED] if task.name != "custom" else []:
        if (path := folder / f"{task.name}.jsonl").is_file():
            return read_file(path, task, wanted)
    if not task.dataset:
        raise JaxfidError(f"The task {task.name!r} has no rows: set task.path or task.dataset.")
    return _read_hub(task)


def read_file(path: Path, task: TaskSettings, wanted: Sequence[str]) -> Table:
    if not path.is_file():
        raise JaxfidError(
            f"There is no file {path}. Check task.path; a hub data set goes in task.dataset."
        )
    _check_size(path, path.stat().st_size)
    suffix = path.suffix.lower()
    if suffix in _WORKBOOKS:
        return table_of_grid(str(path), _sheet(path, task.sheet, wanted), wanted)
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


def _check_size(path: Path, size: int) -> None:
    if size > limits.FILE_BYTES:
        raise JaxfidError(
            f"{path} holds {size / 2**30:.1f} GiB of data; the limit is "
            f"{limits.FILE_BYTES >> 30} GiB. Split it, or keep only the columns in use."
        )


def _json_values(text: str, path: Path) -> Iterator[Any]:
    # Numbers stay as written: 1.50 is not 1.5 in a prompt.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, strict=False)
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
            _check_size(path, sum(group.total_byte_size for group in groups))
            return file.read().to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise JaxfidError(f"Cannot read {path} as Parquet: {first_line(error)}") from None


def _sheet(path: Path, name: str | None, wanted: Sequence[str]) -> list[list[str]]:
    """The named sheet, or else the only one that has the wanted columns."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _check_size(path, sum(entry.file_size for entry in archive.infolist()))
        book = CalamineWorkbook.from_path(path)
        if name is not None and name not in book.sheet_names:
            raise unknown("sheet", name, book.sheet_names)
        grids = {}
        for title in [name] if name else book.sheet_names:
            sheet = book.get_sheet_by_name(title)
            if sheet.height * sheet.width > limits.WORKBOOK_CELLS:
                raise JaxfidError(
                    f"The sheet {title!r} of {path} spans more than {limits.WORKBOOK_CELLS:,} "
                    "cells. Delete the stray ones far from the table."
                )
            lines = ([as_text(cell) for cell in line] for line in sheet.to_python())
            if grid := [line for line in lines if any(cell.strip() for cell in line)]:
                grids[title] = grid
    except (CalamineError, zipfile.BadZipFile) as error:
        raise JaxfidError(
            f"Cannot read {path} as a workbook: {first_line(error)}. Save it again, without a "
            "password."
        ) from None
    found = {title: header_line(grid, wanted)[1] for title, grid in grids.items()}
    best = [title for title in grids if found[title] == max(found.values())]
    if len(best) > 1 and found[best[0]]:
        raise JaxfidError(f"The sheets {listed(best)} of {path} all fit. Choose with task.sheet.")
    return grids[best[0]] if best else []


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
