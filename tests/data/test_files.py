"""Files as people save them give the clean file's rows, or a message that names the cause."""

import csv
import datetime
import io
import json
import zipfile
from contextlib import suppress

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxfid.config.settings import TaskSettings
from jaxfid.core.errors import JaxfidError
from jaxfid.data import files, tables
from jaxfid.data.tasks import load_task

HEADER = ["id", "text", "label"]
ROWS = [
    ["007", 'Great café, "really" good.\nWould return.', "yes"],
    ["1.50", "NA", "no"],
    ["null", "=1+1; naïve – {id} ${oc.env:HOME}", "no"],
]
GRID = [HEADER, *ROWS]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
CLEAN = [(row, f"{key}: {text}", label) for row, (key, text, label) in enumerate(ROWS)]


def delimited(grid=GRID, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(grid)
    return text.getvalue()


def json_lines(records=RECORDS):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, grid in sheets.items():
        sheet = book.create_sheet(title)
        for row, line in enumerate(grid, 1):
            for column, value in line.items() if isinstance(line, dict) else enumerate(line, 1):
                cell = sheet.cell(row, column, value)
                if isinstance(value, str):
                    cell.data_type = "s"
    book.save(data := io.BytesIO())
    return data.getvalue()


def parquet(table):
    pq.write_table(table, data := io.BytesIO())
    return data.getvalue()


def answered(*answers):
    return [HEADER, *([*row[:2], answer] for row, answer in zip(ROWS, answers, strict=True))]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def load(name, content, **settings):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        defaults = {"template": "{id}: {text}", "labels": ["yes", "no"], "answer": "label"}
        return load_task(TaskSettings(path=str(folder / name), **defaults | settings))

    return load


def result(task):
    return [(row, prompt.user, task.answers[row]) for row, prompt in task.prompts.items()]


TITLED = [["Reviews, March"], ["Exported by", "Ann"], [], *GRID]
SAVED = {
    "clean.csv": delimited(lineterminator="\n"),
    "crlf.csv": delimited(lineterminator="\n").replace("\n", "\r\n"),
    "cr.csv": delimited(lineterminator="\n").replace("\n", "\r"),
    "UPPER.CSV": delimited(quoting=csv.QUOTE_ALL).rstrip(),
    "semicolons.csv": delimited(delimiter=";"),
    "tabs.csv": delimited(delimiter="\t"),
    "tabs.tsv": delimited(delimiter="\t"),
    "pipes.txt": delimited(delimiter="|"),
    "sep-line.csv": "sep=;\r\n" + delimited(delimiter=";"),
    "spaced.csv": delimited(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "bom.csv": delimited().encode("utf-8-sig"),
    "utf-16.txt": delimited(delimiter="\t").encode("utf-16"),
    "utf-16-be.csv": delimited().encode("utf-16-be"),
    "utf-32.csv": delimited().encode("utf-32"),
    "blank-rows.csv": delimited([[], HEADER, ROWS[0], ["", "", ""], [" "], *ROWS[1:], [], []]),
    "title.csv": delimited(TITLED),
    "title-semicolons.csv": delimited(TITLED, delimiter=";"),
    "header-case.csv": delimited([[" ID", "Text ", "LABEL"], *ROWS]),
    "index-and-trailing.csv": delimited([["", *HEADER, ""], *(["0", *row, ""] for row in ROWS)]),
    "words.csv": delimited(answered("Yes", " NO", "n")),
    "booleans.csv": delimited(answered("TRUE", "FALSE", "false")),
    "digits.csv": delimited(answered("1", "0", "0.0")),
    "clean.jsonl": json_lines(),
    "bom-and-blanks.jsonl": json_lines().replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "numbers.jsonl": json_lines().replace('"1.50"', "1.50").replace('"yes"', "true"),
    "lines.json": json_lines(),
    "list.json": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "indented.jsonl": "".join(json.dumps(record, indent=2) + "\n" for record in RECORDS),
    "list.jsonl": json.dumps(RECORDS),
    "clean.xlsx": workbook(Rows=GRID),
    "typed.xlsx": workbook(Rows=answered(True, 0, False)),
    "later-sheet.xlsx": workbook(Notes=[["Read me"]], Rows=[["", *line] for line in TITLED]),
    "clean.parquet": parquet(pa.Table.from_pylist(RECORDS)),
    "images.parquet": parquet(pa.Table.from_pylist([r | {"image": b"\xff"} for r in RECORDS])),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_saved_form_gives_the_clean_result(load, name):
    task = load(name, SAVED[name])
    assert result(task) == CLEAN
    assert task.data_hash == load("reference.jsonl", json_lines()).data_hash


RUSSIAN = delimited([HEADER, ["1", "Очень хорошая книга", "yes"]]).encode("cp1251")
REFUSED = {
    "empty.csv": ("", "is empty"),
    "empty.xlsx": (b"", "is empty"),
    "empty.jsonl": ("\n", "no data rows"),
    "header-only.csv": ("id,text,label\n", "no data rows"),
    "column.csv": ("id,txt,label\n1,a,no\n", "Unknown column 'text'. Did you mean 'txt'"),
    "twice.csv": ("id,text,text,label\n1,a,b,no\n", "two columns named 'text'"),
    "cases.csv": ("id,Text,TEXT,label\n1,a,b,no\n", "any of the columns Text, TEXT"),
    "unquoted.csv": ("id,label,text\n1,no,Well, no\n", "row 0 .* 4 cells under 3 headers"),
    "open-quote.csv": ('id,text,label\n1,a,no\n2,"b,no\n3,c,no\n', "Line 3 .* does not end"),
    "joined.csv": (delimited(GRID * 2), "repeats its header after data row 2"),
    "answer.csv": (delimited(answered("yes", "maybe", "no")), "Row 1 has the answer 'maybe'"),
    "russian.csv": (RUSSIAN, "task.encoding"),
    "windows.csv": (delimited().encode("cp1252"), "task.encoding: Excel .* cp1252"),
    "damaged.csv": (delimited().encode() + b"4,\xff,no", r"not utf-8 text, near .*4,\\xff,no"),
    "fenced.csv": (f"```csv\n{delimited()}```\n", "Markdown fence"),
    "fenced.json": (f"```json\n{json.dumps(RECORDS)}\n```", "Markdown fence"),
    "workbook.csv": (SAVED["clean.xlsx"], "correct its ending"),
    "text.xlsx": (delimited(), "as a workbook"),
    "two-sheets.xlsx": (workbook(A=GRID, B=GRID), "sheets A, B .* task.sheet"),
    "twice.jsonl": ('{"id": 1, "text": "a", "text": "b"}', "two fields named 'text'"),
    "lists.jsonl": ("[1, 2]\n[3, 4]\n", "Row 0: .* not an object"),
    "surrogate.jsonl": ('{"id": 1, "text": "\\ud83d", "label": 1}', "'text', .* surrogate"),
    "columns.json": ('{"id": {"0": 1}, "text": {"0": "a"}}', 'orient="records"'),
    "torn.parquet": (SAVED["clean.parquet"][:-9], "as Parquet"),
    "twice.parquet": (parquet(pa.table([["a"], ["b"]], ["text"] * 2)), "two fields named"),
    "rows.docx": ("", "Unknown file type '.docx'"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_unreadable_or_ambiguous_file_gets_its_cause(load, name):
    content, message = REFUSED[name]
    with pytest.raises(JaxfidError, match=message):
        load(name, content)


def test_settings_settle_what_is_ambiguous(load):
    assert load("a.csv", RUSSIAN, encoding="cp1251").prompts[0].user == "1: Очень хорошая книга"
    assert result(load("a.csv", delimited().encode("cp1252"), encoding="cp1252")) == CLEAN
    assert result(load("a.csv", delimited(delimiter="~"), delimiter="~")) == CLEAN
    assert result(load("a.csv", delimited(delimiter="\t"), delimiter="tab")) == CLEAN
    assert result(load("a.xlsx", workbook(A=GRID[:2], B=GRID), sheet="B")) == CLEAN


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("clean.csv", {"encoding": "utf-9"}, "task.encoding=utf-9 .* unknown encoding"),
        ("clean.csv", {"delimiter": "comma"}, "give one character"),
        ("clean.csv", {"delimiter": '"'}, "give one character"),
        ("clean.xlsx", {"sheet": "Row"}, "Did you mean 'Rows'"),
    ],
)
def test_wrong_settings_are_named(load, name, settings, message):
    with pytest.raises(JaxfidError, match=message):
        load(name, SAVED[name], **settings)


@pytest.mark.parametrize("path", ["absent.csv", "~nobody-at-all/a.csv", ".", "a" * 300 + ".csv"])
def test_a_path_that_is_no_file(path):
    with pytest.raises(JaxfidError, match=r"There is no file|Cannot read"):
        load_task(TaskSettings(path=path, template="{text}", labels=["a", "b"]))


def test_a_title_is_noted_and_leaves_cells_alone(load):
    task = load("a.csv", "Reviews, March\nid,text,label\n1, indented,no\n")
    assert result(task) == [(0, "1:  indented", "no")]
    assert [note.code for note in task.notes] == ["lines_above_header"]


def test_one_column_needs_no_quotes(load):
    task = load("a.csv", 'text\nWell, no; never\n"Two\nlines"\n', template="{text}", answer=None)
    assert result(task) == [(0, "Well, no; never", None), (1, "Two\nlines", None)]


def test_plain_tsv_keeps_quotation_marks(load):
    task = load("a.tsv", 'id\ttext\tlabel\n1\t"Hi," she said\tno\n')
    assert result(task) == [(0, '1: "Hi," she said', "no")]


def test_typed_cells_read_as_they_are_shown(load):
    grid = [HEADER, [12, datetime.datetime(2024, 2, 1), True], [0.5, "x", False]]
    expected = [(0, "12: 2024-02-01", "yes"), (1, "0.5: x", "no")]
    assert result(load("a.xlsx", workbook(Rows=grid))) == expected


def test_the_limit_on_file_size(tmp_path):
    with (path := tmp_path / "huge.csv").open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    with pytest.raises(JaxfidError, match="the limit is 1 GiB"):
        load_task(TaskSettings(path=str(path), template="{text}", labels=["a", "b"]))


def test_the_limit_on_file_size_counts_unpacked_bytes(load, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 100_000)
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 200_000)
    table = parquet(pa.table({"text": [" " * 200_000]}))
    for name, content in [("a.xlsx", packed.getvalue()), ("a.parquet", table)]:
        assert len(content) < files.MAX_FILE_BYTES
        with pytest.raises(JaxfidError, match="of data; the limit is"):
            load(name, content)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_the_limit_on_cell_size(load, name):
    def content(size):
        text = "a" * size
        return f"text\n{text}" if name == "a.csv" else json.dumps({"text": text})

    settings = {"template": "{text}", "answer": None}
    task = load(name, content(tables.MAX_CELL_CHARACTERS), **settings)
    assert len(task.prompts[0].user) == tables.MAX_CELL_CHARACTERS
    with pytest.raises(JaxfidError, match=r"limit (is|of) 1,000,000"):
        load(name, content(tables.MAX_CELL_CHARACTERS + 1), **settings)


@pytest.mark.parametrize("depth", [tables.MAX_NESTING + 1, 100_000])
def test_the_limit_on_nesting(load, depth):
    with pytest.raises(JaxfidError, match="nested more than 32 deep"):
        load("a.jsonl", '{"text": ' + "[" * depth + "]" * depth + "}")


def test_the_limit_on_workbook_cells(load):
    stray = workbook(Rows=[*GRID, *[[]] * 999_995, {16_384: "stray"}])
    with pytest.raises(JaxfidError, match="column XFD and row 1000000; the limit is 50,000,000"):
        load("a.xlsx", stray)


WRITERS = {
    "a.csv": delimited,
    "b.csv": lambda grid: delimited(grid, delimiter=";").encode("utf-16"),
    "a.tsv": lambda grid: delimited(grid, delimiter="\t"),
    "a.jsonl": lambda grid: json_lines(records_of(grid)),
    "a.json": lambda grid: json.dumps(records_of(grid)),
    "a.parquet": lambda grid: parquet(pa.Table.from_pylist(records_of(grid))),
    "a.xlsx": lambda grid: workbook(Rows=grid),
}
TRICKY = [*",;|\t\n\"' \\=`é", "NA", "007", "text", "id", "\r\n", "sep=;"]


def records_of(grid):
    return [dict(zip(grid[0], line, strict=True)) for line in grid[1:]]


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
@given(data=st.data())
def test_any_cells_survive_a_round_trip(load, name, data):
    # XML cannot hold control characters and non-characters.
    barred = ["Cs", "Cc", "Cn"] if name == "a.xlsx" else ["Cs"]
    cell = st.text(st.characters(exclude_categories=barred), max_size=12)
    cell |= st.lists(st.sampled_from(TRICKY), max_size=6).map("".join)
    cells = data.draw(st.lists(cell, min_size=1, max_size=5))
    grid = [["id", "text"], *([str(row), text] for row, text in enumerate(cells))]
    task = load(name, WRITERS[name](grid), answer=None, quoting="standard")
    try:
        assert load(name, WRITERS[name](grid), answer=None).prompts == task.prompts
    except JaxfidError as error:
        assert "is ambiguous" in str(error) and any("\n" in c or "\r" in c for c in cells)
    expected = [text.replace("\r\n", "\n").replace("\r", "\n") for text in cells]
    if name == "a.xlsx":  # openpyxl does not mark a cell of whitespace alone as significant.
        expected = [text if text.strip(" \t\n") else "" for text in expected]
    assert task.column("text").tolist() == expected


@pytest.mark.parametrize("name", ["clean.csv", "tabs.tsv", "clean.jsonl", "clean.xlsx"])
@given(start=st.floats(0, 1), length=st.integers(0, 40), noise=st.binary(max_size=8))
def test_damage_raises_only_our_error(load, name, start, length, noise):
    content = SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name]
    at = int(start * len(content))
    with suppress(JaxfidError):
        assert load(name, content[:at] + noise + content[at + length :]).prompts


def test_numbers_in_a_json_list_stay_as_written(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"xs": [1, 2.50, "3", {"a": null}]}\n')
    settings = TaskSettings(path=str(path), template="{xs}", labels=["yes", "no"])
    assert load_task(settings).prompts[0].user == '[1, 2.50, "3", {"a": null}]'
