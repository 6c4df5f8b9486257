"""A task's rows, from a file, from the Hugging Face hub or from the caller.

Libraries parse each format, and read no further than the rows in use where they can. What is done
here is to find the wanted columns, and to refuse a file that could be read in two ways.
"""

import csv
import json
import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, dropwhile, islice, tee
from pathlib import Path
from typing import Any

import pandas as pd
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from jaxfid.config.presets import Presets
from jaxfid.config.settings import TaskSettings
from jaxfid.core import Note
from jaxfid.core.errors import JaxfidError, counted, first_line, listed, unknown
from jaxfid.data.logs import logs_within
from jaxfid.data.tables import (
    EVERY_COLUMN,
    MAX_NESTING,
    TOP,
    Numeral,
    Table,
    Unusable,
    Wanted,
    as_text,
    from_grid,
    from_records,
    header_line,
)

MAX_FILE_BYTES = 1 << 30
MAX_WORKBOOK_CELLS = 50_000_000

_SHIPPED = Path(__file__).resolve().parent / "shipped"
_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON = (".json", ".jsonl", ".ndjson")


def read_rows(task: TaskSettings, wanted: Wanted, presets: Presets) -> Table:
    if path := task_file(task, presets):
        try:
            return _read_file(path, task, wanted)
        except OSError as error:
            raise JaxfidError(f"Cannot read {path}: {error.strerror or error}.") from None
    if not task.dataset:
        raise JaxfidError(f"The task {task.name!r} has no rows: set task.path or task.dataset.")
    return _read_hub(task, wanted)


def given_rows(rows: Iterable[Any], wanted: Wanted) -> Table:
    """A DataFrame, a `datasets.Dataset`, or any texts or mappings."""
    source = "the data"
    if hasattr(rows, "features") and hasattr(type(rows), "select_columns"):
        return _from_dataset(source, rows, wanted)
    if not isinstance(rows, pd.DataFrame):
        return from_records(source, rows, wanted)
    if len(twice := rows.columns[rows.columns.duplicated()]):
        raise JaxfidError(f"The DataFrame has two columns named {twice[0]!r}. Rename one.")
    # Unlike to_dict, this keeps a float32 as such, and so its short spelling.
    columns = {name: iter(rows[name].array) for name in wanted.among(rows.columns)}
    records = ({name: next(cells) for name, cells in columns.items()} for _ in range(len(rows)))
    return from_records(source, records, wanted, list(map(str, rows.columns)))


def task_file(task: TaskSettings, presets: Presets) -> str | None:
    """`<task>.jsonl` stands for a preset's own split, and not for one chosen in its place."""
    if task.path:
        # Unlike Path's method, this leaves an unknown ~user as it is.
        return os.path.expanduser(task.path)  # noqa: PTH111
    if task.name == "custom":
        return None
    preset = preset_named(task.name, presets) or TaskSettings(dataset=task.dataset)
    same = (preset.dataset, preset.subset, preset.split) == (task.dataset, task.subset, task.split)
    return in_data_folder(task.name) if same else None


def in_data_folder(name: str) -> str | None:
    folders = filter(None, [os.environ.get("JAXFID_DATA"), _SHIPPED])
    paths = (str(Path(str(folder)).expanduser() / f"{name}.jsonl") for folder in folders)
    return next(filter(os.path.isfile, paths), None)


def preset_named(name: str, presets: Presets) -> TaskSettings | None:
    """A preset's `name:` may differ from its file's. One that inherits a name does not own it."""
    for stem in sorted(presets.files("task"), key=lambda stem: stem != name):
        with suppress(JaxfidError):  # A mistake in another task's file is not this run's.
            if (preset := presets.task(stem)).name == name:
                return preset
    return None


def _read_file(name: str, task: TaskSettings, wanted: Wanted) -> Table:
    if not (path := Path(name)).is_file():
        raise JaxfidError(
            f"There is no file {name}. Check task.path; a hub data set goes in task.dataset."
        )
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _read_parquet(path, wanted)
    _check_size(path, path.stat().st_size)
    if suffix in _WORKBOOKS:
        return from_grid(str(path), _sheet(path, task.sheet, wanted.columns), wanted)
    if suffix in _JSON:
        return from_records(str(path), _json_records(path, task.encoding, wanted), wanted)
    if suffix not in _DELIMITED:
        raise unknown("file type", suffix, [*_DELIMITED, *_WORKBOOKS, *_JSON, ".parquet"])
    # Only a cell in use is held to a size. csv's own limit is shared by the whole process.
    csv_limit = csv.field_size_limit(MAX_FILE_BYTES)
    try:
        return _read_delimited(path, task, wanted)
    finally:
        csv.field_size_limit(csv_limit)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise JaxfidError(
            f"{path} holds {size / 2**30:.1f} GiB of data; the limit is "
            f"{MAX_FILE_BYTES >> 30} GiB. Split it, or keep only the columns in use."
        )


def _check_distinct(names: Sequence[str], path: Path) -> None:
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise JaxfidError(f"{path} has two fields named {twice!r} in one row. Rename one.")


def _text_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """With their line breaks. Older encodings cannot be told apart, so they must be named."""
    with path.open("rb") as start:
        encoding = encoding or json.detect_encoding(start.read(4))  # UTF-8, UTF-16 or UTF-32
    try:
        with path.open(encoding=encoding, newline="") as file:
            if re.fullmatch(r"```\w*\s*", first := file.readline().lstrip("\ufeff")):
                raise JaxfidError(f"{path} is in a Markdown fence. Remove the two lines of ```.")
            yield first
            yield from file
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 30, 0) : error.end + 10]
        raise JaxfidError(
            f"{path} is not {encoding} text, near {near!r}. Save it as UTF-8, or set "
            "task.encoding: Excel on Windows writes Western text as cp1252. If it is a workbook, "
            "correct its ending."
        ) from None
    except (LookupError, ValueError) as error:
        raise JaxfidError(f"Cannot use task.encoding={encoding} for {path}: {error}.") from None


# JSON and JSON Lines

_JSON_VALUE_START = re.compile(r"[^\s\ufeff]")
_ROW_ON_A_LINE = re.compile(r"(\{.*\}|\[\{.*\}\])\s*")


def _json_records(path: Path, encoding: str | None, wanted: Wanted) -> Iterator[Any]:
    values = _json_values(path, encoding)
    first = list(islice(values, 2))
    if len(first) == 1 and (path.suffix.lower() == ".json" or isinstance(first[0], list)):
        return iter(_rows_within(first[0], path, wanted))
    return chain(first, values)


def _json_values(path: Path, encoding: str | None) -> Iterator[Any]:
    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            _check_distinct([name for name, _ in pairs], path)
        return fields

    decoder = json.JSONDecoder(
        parse_float=Numeral, parse_int=Numeral, strict=False, object_pairs_hook=distinct
    )
    lines = _text_lines(path, encoding)
    top = list(islice(lines, 2))
    lines = chain(top, lines)
    # In JSON Lines the first line may be the one that is broken, so the second tells too.
    telling = top if path.suffix.lower() != ".json" and top[0][:1] != "[" else top[:1]
    has_a_row_a_line = any(_ROW_ON_A_LINE.fullmatch(line) for line in telling)
    for line, text in enumerate(lines if has_a_row_a_line else ["".join(lines)], 1):
        try:
            # Whole or not at all: the start of a broken line may be a value, and is no row.
            yield from list(_decoded(decoder, text))
            continue
        except json.JSONDecodeError as error:
            fault = (
                f"Line {line if has_a_row_a_line else error.lineno} of {path} is not valid JSON: "
                f"{error.msg} (column {error.colno}). Mend or remove it."
            )
        except RecursionError:
            fault = f"A value in {path} is nested more than {MAX_NESTING} deep. Flatten it."
        except JaxfidError as error:
            fault = str(error)
        if not has_a_row_a_line:
            raise JaxfidError(fault)
        yield Unusable(fault)


def _decoded(decoder: json.JSONDecoder, text: str) -> Iterator[Any]:
    end = 0
    while start := _JSON_VALUE_START.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield value


def _rows_within(whole: Any, path: Path, wanted: Wanted) -> list[Any]:
    """A file's one value may be the list of rows, an object that holds it, or the only row."""
    if wanted.beside == EVERY_COLUMN:
        return logs_within(whole)
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else [whole]
    tables = [
        value
        for value in whole.values()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    # One row, such as a saved request, whose own messages or documents would pass for the rows.
    named = replace(wanted, beside=None)
    if tables and named.among(whole) and not any(named.among(table[0]) for table in tables):
        return [whole]
    if len(tables) == 1:
        return tables[0]
    if tables or all(isinstance(value, list | dict) for value in whole.values()):
        raise JaxfidError(
            f"{path} is an object with the keys {listed(list(whole))}. Save the rows as one "
            'list of objects (in pandas, orient="records").'
        )
    return [whole]


# CSV and TSV

#: Stands for the delimiter of a file that has one column, in which a comma is part of the text.
_NO_DELIMITER = "\x1f"


class _BadQuoting(JaxfidError):
    pass


@dataclass(frozen=True)
class _Delimited:
    path: Path
    encoding: str | None
    delimiter: str
    header: list[str]
    is_tsv: bool

    @property
    def is_spaced(self) -> bool:
        """A space after every delimiter of the header marks a hand-typed file."""
        return len(self.header) > 1 and all(cell.startswith(" ") for cell in self.header[1:])

    def records(self, quoted: bool) -> Iterator[tuple[int, list[str], list[str]]]:
        """Of each that is not blank: the number of its first line, its lines, and its cells."""
        lines, copies = tee(_text_lines(self.path, self.encoding))
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=self.is_spaced,
            strict=True,
        )
        done = 0
        try:
            for cells in reader:
                record = done + 1, list(islice(copies, reader.line_num - done)), cells
                done = reader.line_num
                if any(cell.strip(" \t\xa0\x1a") for cell in cells):
                    yield record
        except csv.Error:
            raise _BadQuoting(
                f"Line {done + 1} of {self.path}: a quoted cell does not end properly. Write a "
                'quotation mark inside one as "", or set task.quoting=none if the file quotes '
                "nothing."
            ) from None

    def look_like_rows(self, lines: list[str]) -> bool:
        """If quotation marks are taken for text."""
        if len(self.header) == 1:  # Any line could be a row, so only a closing inch mark tells.
            return bool(re.search(r'\d"$', lines[-1]))
        fitting = [self._has_all_cells(line) for line in lines]
        return fitting[0] and fitting[-1] and 2 * sum(fitting) > len(lines)

    def _has_all_cells(self, line: str) -> bool:
        borders = line.count(self.delimiter)
        if self.delimiter in ",;":
            # "Dear Ann," is no row, and a comma before a space is punctuation.
            borders -= len(self.header) == 2 and line.endswith(self.delimiter)
            borders -= 0 if self.is_spaced else line.count(f"{self.delimiter} ")
        return borders == len(self.header) - 1


def _read_delimited(path: Path, task: TaskSettings, wanted: Wanted) -> Table:
    file = _with_delimiter(path, task, wanted)
    quoted, notes = task.quoting != "none", []
    try:
        notes = _check_quoting(file, wanted.limit) if task.quoting is None else []
    except _BadQuoting:
        # Plain TSV has no quoting, so a cell may start with a quotation mark.
        quoted = False
        widths = (len(cells) for *_, cells in file.records(quoted))
        under_title = dropwhile(lambda width: width != len(file.header), widths)
        if not file.is_tsv or len(set(under_title)) != 1:
            raise
    table = from_grid(str(path), (cells for *_, cells in file.records(quoted)), wanted)
    return replace(table, notes=(*table.notes, *notes))


def _with_delimiter(path: Path, task: TaskSettings, wanted: Wanted) -> _Delimited:
    """The delimiter is the one that reveals the wanted columns."""
    given = "\t" if task.delimiter in ("tab", "\\t") else task.delimiter
    if given is not None and (len(given) != 1 or given in '"\r\n\0'):
        raise JaxfidError(f"task.delimiter is {given!r}; give one character, or `tab`.")

    def header_under(delimiter: str) -> tuple[int, list[str]]:
        # Under a wrong delimiter, a quotation mark could take in the whole file.
        lines = islice(_text_lines(path, task.encoding), 100 * TOP)
        is_plain = task.quoting == "none"
        reader = csv.reader(lines, delimiter=delimiter, quotechar=None if is_plain else '"')
        top = list(islice(filter(any, reader), TOP)) or [[]]
        start, named = header_line(top, wanted.columns)
        return named, top[start if named else 0]

    usual = ",\t;|" if path.suffix.lower() == ".csv" else "\t,;|"
    headers = {delimiter: header_under(delimiter) for delimiter in given or usual}
    best = max(headers, key=lambda delimiter: (headers[delimiter][0], len(headers[delimiter][1])))
    header = headers[best][1]
    delimiter = given or (best if len(header) > 1 else _NO_DELIMITER)
    return _Delimited(path, task.encoding, delimiter, header, is_tsv=best == "\t")


def _check_quoting(file: _Delimited, limit: int | None) -> list[Note]:
    """A stray quotation mark makes valid CSV that has swallowed rows, so no parser objects."""
    doubt, joined, first_quoted, first_bare = None, [], None, None
    for count, (number, lines, cells) in enumerate(file.records(quoted=True), 1):
        if '"' in lines[0] and not doubt:
            texts = [line.rstrip("\r\n") for line in lines if line.strip()]
            if len(texts) > 1 and len(file.header) == 1:
                joined.append(number)
            if len(texts) > 1 and file.look_like_rows(texts):
                doubt = (
                    f"lines {number} to {number + len(lines) - 1} are either {len(texts)} rows, or "
                    "one row with a quoted cell of several lines"
                )
            elif len(cells) < len(file.header) and file.look_like_rows(texts):
                doubt = f"the quotation marks in line {number} either join cells or not"
            if texts[0].split(file.delimiter) != cells:
                first_quoted = first_quoted or number
            elif len(texts) == 1:
                first_bare = first_bare or number
        # Whether a TSV file quotes at all shows only in the whole of it.
        if limit and count >= TOP + limit and not (file.is_tsv and first_quoted):
            break
    # What writes quoted TSV quotes every cell that holds a quotation mark.
    if not doubt and file.delimiter == "\t" and first_quoted and first_bare:
        doubt = (
            f"line {first_quoted} seems to quote a cell, but line {first_bare} has quotation "
            "marks as plain text"
        )
    if doubt:
        raise JaxfidError(
            f"The quoting of {file.path} is ambiguous: {doubt}. Set task.quoting=none if its "
            "quotation marks are part of the text, or task.quoting=standard if they enclose cells."
        )
    if not joined:
        return []
    text = (
        f"{file.path}: quotation marks join lines in {counted(len(joined), 'row')}, first at line "
        f"{joined[0]}. Set task.quoting=none if each line is a row, or task.quoting=standard if "
        "this is right."
    )
    return [Note("joined_lines", text)]


# Workbooks

_FILLED_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]{1,3})(\d{1,9})"[^<>/]*>(?!</)')


def _sheet(path: Path, name: str | None, wanted: Sequence[str]) -> Iterator[list[Any]]:
    """The lines of the named sheet, or else of the only one that has the wanted columns."""
    if not path.stat().st_size:
        return iter(())
    try:
        _check_extent(path)
        with CalamineWorkbook.from_path(path) as book:
            if name is not None and name not in book.sheet_names:
                raise unknown("sheet", name, book.sheet_names)
            read = partial(book.get_sheet_by_name, load_merged_cells=False)
            sheets = {title: read(title) for title in ([name] if name else book.sheet_names)}
    # zipfile raises RuntimeError for a password, and for a compression that it lacks.
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise JaxfidError(
            f"Cannot read {path} as a workbook: {first_line(error)}. Check its ending, or save "
            "it again without a password."
        ) from None
    named = {}
    for title, sheet in sheets.items():
        if top := [[as_text(cell) for cell in line] for line in islice(_sheet_lines(sheet), TOP)]:
            named[title] = header_line(top, wanted)[1]
    best = [title for title in named if named[title] == max(named.values())]
    if len(best) > 1 and named[best[0]]:
        raise JaxfidError(f"The sheets {listed(best)} of {path} all fit. Choose with task.sheet.")
    return _sheet_lines(sheets[best[0]]) if best else iter(())


def _sheet_lines(sheet: CalamineSheet) -> Iterator[list[Any]]:
    """Those that are not blank. calamine cannot iterate over an empty sheet."""
    lines = sheet.iter_rows() if sheet.height else ()
    return (line for line in lines if any(as_text(cell).strip() for cell in line))


def _check_extent(path: Path) -> None:
    """calamine allocates the rectangle around a sheet's cells, and aborts if it cannot."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(entry.file_size for entry in archive.infolist()))
        for entry in archive.namelist():
            if not entry.startswith("xl/worksheets/"):
                continue
            height, columns = 0, set()
            for cell in _FILLED_CELL.finditer(archive.read(entry)):
                columns.add(cell[1])
                height = max(height, int(cell[2]))
            last = max(columns, key=lambda letters: (len(letters), letters), default=b"")
            width = sum((letter - 64) * 26**place for place, letter in enumerate(last[::-1]))
            if height * width > MAX_WORKBOOK_CELLS:
                raise JaxfidError(
                    f"A sheet of {path} reaches column {last.decode()} and row {height}; the "
                    f"limit is {MAX_WORKBOOK_CELLS:,} cells. Delete stray cells far from the table."
                )


# Parquet, and the data sets of the hub

_BATCH = 1024


def _read_parquet(path: Path, wanted: Wanted) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            schema = file.schema_arrow
            _check_distinct(schema.names, path)
            records = _parquet_records(file, path, wanted)
            table = from_records(str(path), records, wanted, schema.names)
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
        _check_size(path, size)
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
    return _from_dataset(str(task.dataset), rows, wanted)


def _from_dataset(source: str, rows: Any, wanted: Wanted) -> Table:
    if not getattr(rows, "features", None):  # A stream may not know its columns.
        return from_records(source, rows, wanted)
    header = list(rows.features)
    used = wanted.among(header) or header[:1]
    table = from_records(source, rows.select_columns(used), wanted, header)
    return replace(table, classes=dict(_classes(rows.features.to_dict())))


def _classes(feature: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """The names of each ClassLabel column, from features as `datasets` saves them."""
    match feature:
        case {"_type": "ClassLabel", "names": [*names]}:
            yield ".".join(path), list(map(str, names))
        case Mapping():
            for name, inner in feature.items():
                yield from _classes(inner, (*path, name))
