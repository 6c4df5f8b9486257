"""Files that could be misread, and how little of a file is converted."""

import csv
import io
import json
import random

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxfid.config.presets import CONF, Presets
from jaxfid.config.settings import SystemPromptSettings, TaskSettings
from jaxfid.core.errors import JaxfidError
from jaxfid.data import files, tables
from jaxfid.data.tasks import load_task
from jaxfid.paper.system_prompts.search import load_development


def load(source, **settings):
    defaults = {"template": "{text}", "labels": ["yes", "no"], "answer": "ok"}
    if hasattr(source, "is_file"):
        return load_task(TaskSettings(path=str(source), **defaults | settings))
    return load_task(TaskSettings(**defaults | settings), source)


def texts(task):
    return [prompt.user for prompt in task.prompts.values()]


def saved(path, text):
    path.write_text(text)
    return path


@pytest.mark.parametrize("seed", range(30))
def test_stray_quotation_marks_never_merge_rows_silently(tmp_path, seed):
    rng = random.Random(seed)
    name, delimiter = rng.choice([("a.tsv", "\t"), ("a.csv", ","), ("a.csv", ";")])
    header = rng.sample(["text", "ok", "id"][: (width := rng.randint(2, 3))], width)
    cells = [f"Item {row} works" for row in range(8)]
    first, last = sorted(rng.sample(range(8), 2))
    cells[first], cells[last] = '"Best buy ever', 'It measures 9"'
    rows = [{"text": text, "ok": "yes", "id": str(row)} for row, text in enumerate(cells)]
    lines = [header, *([row[column] for column in header] for row in rows)]
    path = saved(tmp_path / name, "".join(delimiter.join(line) + "\n" for line in lines))
    with pytest.raises(JaxfidError, match=rf"lines {first + 2} to {last + 2} .*task.quoting=none"):
        load(path, limit=rng.choice([None, 1]))
    assert texts(load(path, quoting="none")) == cells
    assert len(load(path, quoting="standard").prompts) == 8 - (last - first)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", 'text,ok\n"Good, he said,yes\nBad,no\nIt is 9",no\n', "lines 2 to 4"),
        ("a.tsv", 'text\tok\n"Good"\tyes\nIt is 9" wide\tno\n', "line 2 seems to quote"),
        ("a.tsv", 'text\tsize\tok\n"Good\t9"\tyes\n', "line 2 either join"),
        ("a.txt", 'text\n"Good\nBad\nIt is 9"\n', "lines 2 to 4"),
    ],
)
def test_other_ambiguous_quoting_is_refused(tmp_path, name, content, cause):
    with pytest.raises(JaxfidError, match=f"is ambiguous: .*{cause}"):
        load(saved(tmp_path / name, content), answer=None)


def test_a_quoted_letter_is_not_ambiguous(tmp_path):
    letters = ["Dear Ann,\nit broke, sadly.\nBo", 'Well, "no"\nthanks', "One\n\nTwo"]
    for delimiter in ",\t":
        csv.writer(content := io.StringIO(), delimiter=delimiter).writerows(
            [["text", "ok"], *([letter, "no"] for letter in letters)]
        )
        assert texts(load(saved(tmp_path / "a.csv", content.getvalue()))) == letters


def test_joined_lines_in_one_column_are_noted(tmp_path):
    path = saved(tmp_path / "a.txt", 'text\n"Good\nBad"\n')
    (note,) = load(path, answer=None).notes
    assert (note.code, note.severity) == ("joined_lines", "warning")
    assert load(path, answer=None, quoting="standard").notes == ()


def test_a_limit_does_not_change_how_a_tsv_is_quoted(tmp_path):
    content = 'text\tok\n"Good"\tyes\n' + "Fine\tyes\n" * 99 + '"Oh," he said\tno\n'
    path = saved(tmp_path / "a.tsv", content)
    assert texts(load(path, limit=1)) == texts(load(path))[:1] == ['"Good"']


def classed(names, numbers):
    import datasets

    features = {"text": datasets.Value("string"), "ok": datasets.ClassLabel(names=names)}
    columns = {"text": [f"t{row}" for row in range(len(numbers))], "ok": numbers}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


@pytest.fixture(params=["parquet", "hub", "object"])
def answers(request, tmp_path, monkeypatch):
    """The answers of class numbers, by each way that they can arrive."""
    import datasets

    def answers(names, numbers, **settings):
        rows = classed(names, numbers)
        if request.param == "parquet":
            rows.to_parquet(tmp_path / "a.parquet")
            rows = tmp_path / "a.parquet"
        elif request.param == "hub":
            monkeypatch.setattr(datasets, "load_dataset", lambda *_, own=rows, **__: own)
            rows, settings = None, settings | {"dataset": "some/rows"}
        return list(load(rows, **settings).answers.values())

    return answers


def test_class_names_beat_the_guess_that_one_means_yes(answers):
    assert answers(["yes", "no"], [0, 1, -1]) == ["yes", "no", None]
    assert answers(["True", "False"], [0, 1]) == ["yes", "no"]
    assert answers(["2", "1"], [0, 1], labels=["1", "2"]) == ["2", "1"]
    assert answers(["neg", "pos"], [0, 1], labels=["1", "0"]) == ["0", "1"]


def test_classes_with_other_names_need_answer_values(answers):
    with pytest.raises(JaxfidError, match=r"classes spam, ham, .* task.answer_values"):
        answers(["spam", "ham"], [0, 1])
    for values in (["spam", "ham"], ["0", "1"]):
        assert answers(["spam", "ham"], [0, 1], answer_values=values) == ["yes", "no"]


def test_anlis_numbering_holds_on_class_labels_unless_they_contradict_it(answers):
    anli = Presets().task("anli_r1")
    settings = {"labels": anli.labels, "answer_values": anli.answer_values}
    names = ["entailment", "neutral", "contradiction"]
    assert answers(names, [0, 1, 2, -1], **settings) == [*names, None]
    with pytest.raises(JaxfidError, match="reads 0 as 'entailment', but the data calls"):
        answers(names[::-1], [0], **settings)


@pytest.fixture
def local_and_hub(tmp_path, monkeypatch):
    import datasets

    def from_hub(dataset, subset, split):
        rows = [{"text": f"hub {split} {row}", "ok": "yes"} for row in range(4)]
        return datasets.Dataset.from_list(rows)

    monkeypatch.setattr(datasets, "load_dataset", from_hub)
    monkeypatch.setenv("JAXFID_DATA", str(tmp_path))
    for name in ("spam", "spam_dev", "anli_r1_dev"):
        lines = (json.dumps({"text": f"{name} {row}", "ok": "yes"}) + "\n" for row in range(4))
        saved(tmp_path / f"{name}.jsonl", "".join(lines))


@pytest.mark.usefixtures("local_and_hub")
@pytest.mark.parametrize(
    ("changed", "first"),
    [
        ({}, "spam 0"),
        ({"split": "train"}, "hub train 0"),
        ({"split": "test"}, "hub test 0"),
        ({"subset": "other"}, "hub validation 0"),
        ({"dataset": "other/rows"}, "hub validation 0"),
    ],
)
def test_the_data_folder_stands_only_for_a_users_own_split(tmp_path, changed, first):
    (tmp_path / "task").mkdir()
    own = "name: spam\ndataset: my/rows\nsplit: validation\ntemplate: '{text}'\nlabels: [yes, no]"
    saved(tmp_path / "task/mail.yaml", own)
    presets = Presets([tmp_path, CONF])
    assert texts(load_task(presets.task("mail", **changed), presets=presets))[0] == first


@pytest.mark.usefixtures("local_and_hub")
@pytest.mark.parametrize(
    ("split", "start"), [("test_r1", "anli_r1_dev"), ("test_r2", "hub dev_r2")]
)
def test_local_development_rows_belong_to_the_presets_own_split(split, start):
    own = {"template": "{text}", "answer": "ok", "labels": ["yes", "no"], "stems": []}
    task = Presets().task("anli_r1", split=split, answer_values=[], **own)
    rows = load_development(task, SystemPromptSettings(minibatch=1, feedback=None))
    assert [example.user.startswith(start) for example in rows.training] == [True, True]


ROWS = [{"text": f"row {row}", "ok": "yes", "unused": "unused"} for row in range(300)]


def workbook(path):
    book = openpyxl.Workbook()
    for line in [list(ROWS[0]), *(list(row.values()) for row in ROWS)]:
        book.active.append(line)
    book.save(path)


WRITERS = {
    "a.csv": lambda path: pd.DataFrame(ROWS).to_csv(path, index=False),
    "a.jsonl": lambda path: pd.DataFrame(ROWS).to_json(path, orient="records", lines=True),
    "a.json": lambda path: path.write_text(json.dumps(ROWS, indent=1)),
    "a.parquet": lambda path: pd.DataFrame(ROWS).to_parquet(path),
    "a.xlsx": workbook,
}


@pytest.mark.parametrize("name", [*WRITERS, "frame"])
def test_only_the_rows_and_columns_in_use_are_converted(tmp_path, monkeypatch, name):
    if name in WRITERS:
        WRITERS[name](tmp_path / name)
    converted = []
    monkeypatch.setattr(tables, "as_text", lambda cell: converted.append(cell) or cell)
    task = load(tmp_path / name if name in WRITERS else pd.DataFrame(ROWS), limit=2)
    assert texts(task) == ["row 0", "row 1"]
    searched_for_a_header = 3 * tables.TOP if name in ("a.csv", "a.xlsx") else 0
    assert converted[searched_for_a_header:] == ["row 0", "yes", "row 1", "yes"]


@pytest.mark.parametrize(("name", "torn"), [("a.csv", '"torn'), ("a.jsonl", "{")])
def test_a_file_is_not_read_far_past_the_limit(tmp_path, name, torn):
    WRITERS[name](path := tmp_path / name)
    saved(path, path.read_text() + torn)
    task = load(path, limit=2)
    assert (len(task.prompts), task.table.faults) == (2, {})
    if name == "a.jsonl":
        assert "not valid JSON" in load(path).skipped[len(ROWS)]
    else:
        with pytest.raises(JaxfidError, match=r"Line \d+"):
            load(path)


def test_a_deep_cell_that_is_not_used_does_no_harm(tmp_path):
    depth = 10 * tables.MAX_NESTING
    deep = '[{"a": "]", "b":\n' * depth + "1" + "}]" * depth
    path = saved(tmp_path / "a.jsonl", f'{{"deep": {deep}, "text": "a", "ok": 1}}\n' * 2)
    assert texts(load(path)) == ["a", "a"]
    with pytest.raises(JaxfidError, match="nested more than"):
        load(path, template="{deep}")


def test_a_large_cell_that_is_not_used_does_no_harm(tmp_path, monkeypatch):
    large, before = "x" * (tables.MAX_CELL_CHARACTERS + 1), csv.field_size_limit()
    path = saved(tmp_path / "a.csv", f"text,ok,large\na,yes,{large}\n")
    assert texts(load(path)) == ["a"]
    with pytest.raises(JaxfidError, match="column 'large', has 1,000,001 characters"):
        load(path, template="{large}")
    assert csv.field_size_limit() == before
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    pq.write_table(pa.table({"text": ["a"], "ok": [1], "large": [large]}), tmp_path / "a.parquet")
    assert texts(load(tmp_path / "a.parquet")) == ["a"]


def test_a_field_may_first_appear_past_the_limit():
    task = load([{"text": "a"}, {"text": "b", "ok": "no"}], limit=1)
    assert task.answers == {0: None}


def test_a_dotted_name_with_two_meanings_is_refused():
    with pytest.raises(JaxfidError, match=r"two fields that 'a\.b' could mean"):
        load([{"a.b": "x", "a": {"b": "y"}}], template="{a.b}", answer=None)


def test_an_accent_late_in_a_file_is_not_misread(tmp_path):
    content = "text,ok\n" + f"{'plain ' * 100},yes\n" * 300 + "café,no\n"
    (tmp_path / "a.csv").write_bytes(content.encode("cp1252"))
    with pytest.raises(JaxfidError, match=r"near .*caf.*task\.encoding"):
        load(tmp_path / "a.csv")
    assert texts(load(tmp_path / "a.csv", encoding="cp1252"))[-1] == "café"
