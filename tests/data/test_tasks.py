"""Rows into prompts and answers, for the presets and for a user's own task."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from jaxfid.config.presets import CONF, Presets
from jaxfid.config.settings import AblationSettings, TaskSettings
from jaxfid.core import Prompt, Readout
from jaxfid.core.errors import JaxfidError
from jaxfid.data.earlier import earlier_tasks
from jaxfid.data.segments import sentences
from jaxfid.data.tasks import load_task, task_readout


def load(records, **settings):
    defaults = {"template": "{text}", "labels": ["yes", "no"]}
    return load_task(TaskSettings(**defaults | settings), records)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def preset(data_dir, monkeypatch):
    monkeypatch.setenv("JAXFID_DATA", str(data_dir))
    return lambda name: load_task(Presets().task(name))


@pytest.mark.parametrize(
    ("name", "rows", "start", "end", "answer"),
    [
        ("boolq", 3270, "Context:\nAll biomass", "make that produces.", "false"),
        ("anli_r1", 1000, "Premise:\nErnest Jones", "continent of Europe.", "entailment"),
        ("anli_r2", 1000, "Premise:\nThere is a little", "United States.", "entailment"),
        ("anli_r3", 1200, "Premise:\nIt is Sunday", "the lord together", "entailment"),
        ("winogrande", 1267, "Sentence:\nSarah", "Option 1: Sarah\nOption 2: Maria", "2"),
        ("lambada", 5153, "In my palm", "I don't care about", "signs"),
        ("race", 400, "Article:\nThe rain", "\nD) Run away from the flooded farm", "C"),
    ],
)
def test_each_benchmark_on_its_real_rows(preset, name, rows, start, end, answer):
    task = preset(name)
    assert task.settings.name == name
    assert list(task.prompts) == list(range(rows))
    assert task.prompts[0].user.startswith(start)
    assert task.prompts[0].user.endswith(end)
    assert task.answers[0] == answer
    assert name == "lambada" or set(task.answers.values()) == set(task.settings.labels)


def test_anli_answers_follow_the_data_sets_numbering(preset):
    task = preset("anli_r3")
    pairs = set(zip(task.column("label"), task.answers.values(), strict=True))
    assert pairs == {("0", "entailment"), ("1", "neutral"), ("2", "contradiction")}


def test_boolq_has_the_papers_prompt(published_dir):
    protocol = json.loads((published_dir / "boolq_protocol.json").read_text())
    assert {key: getattr(Presets().task("boolq"), key) for key in protocol} == protocol


def test_the_readouts_of_the_presets():
    anli, race, lambada = map(Presets().task, ["anli_r2", "race", "lambada"])
    assert task_readout(anli).stems == ("ent", "contr", "neutral")
    assert (anli.split, anli.objective.pairwise, race.objective.pairwise) == (
        "test_r2",
        False,
        True,
    )
    assert task_readout(lambada) == Readout()


def test_the_default_task_needs_no_data(monkeypatch):
    monkeypatch.delenv("JAXFID_DATA", raising=False)
    task = load_task(Presets().task("reviews"), columns=["topic"])
    assert Counter(task.answers.values()) == {"positive": 20, "negative": 20}
    assert set(task.column("topic").value_counts()) == {8}
    assert {len(sentences(text)) for text in task.column("text")} == {2, 3, 4}
    assert (task.skipped, task.notes) == ({}, ())


def test_a_task_of_ones_own_is_one_yaml(tmp_path, monkeypatch):
    (tmp_path / "task").mkdir()
    (tmp_path / "task/spam.yaml").write_text("name: spam\ntemplate: '{mail}'\nlabels: [yes, no]")
    write_rows(tmp_path / "spam.jsonl", [{"mail": "Win!"}])
    monkeypatch.setenv("JAXFID_DATA", str(tmp_path))
    task = load_task(Presets([tmp_path, CONF]).task("spam"))
    assert (task.prompts, task.settings.labels) == ({0: Prompt(None, "Win!")}, ["yes", "no"])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that `datasets` loads as it would a repository."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "hub").mkdir()
    rows = [{"passage": "007", "question": f"q{row}", "answer": row == 0} for row in range(3)]
    write_rows(folder / "validation.jsonl", rows)
    return str(folder)


def test_a_chosen_data_set_loads_through_datasets_and_not_the_local_copy(
    hub, tmp_path, monkeypatch
):
    write_rows(tmp_path / "boolq.jsonl", [{"passage": "local", "question": "q", "answer": 1}])
    monkeypatch.setenv("JAXFID_DATA", str(tmp_path))
    assert "local" in load_task(Presets().task("boolq")).prompts[0].user
    task = load_task(Presets().task("boolq", dataset=hub, limit=2))
    assert task.prompts[1].user == "Context:\n007.\n\nQuestion:\nq1."
    assert task.answers == {0: "true", 1: "false"}


def test_a_missing_split_is_named(hub):
    with pytest.raises(JaxfidError, match=r"split 'dev' .* JAXFID_DATA"):
        load_task(Presets().task("boolq", dataset=hub, split="dev"))


@pytest.mark.parametrize(
    "cell",
    ["{other}", "${oc.env:HOME}", "{{ x }}", "<script>", "=1+1", r"\1", "<|im_end|>", " NA "],
)
def test_a_cell_stays_text(cell):
    task = load([{"text": cell, "other": "b"}], template="{{{text}}} {other}")
    assert task.prompts[0].user == "{" + cell + "} b"


def test_nested_and_typed_values():
    row = {"a": {"b": np.array([np.float32(0.1), 2], np.float32)}, "c": np.bool_(True), "d": pd.NA}
    task = load([row], template="{a.b.1} {c} [{d}]")
    assert task.prompts[0].user == "2 true []"


def test_rows_keep_their_numbers_and_whatever_is_odd_is_named():
    cells = [("a", "b", "yes"), (" ", None, "no"), ("c", "", ""), ("a", "b", "no"), ("x", "y", "?")]
    records = [dict(zip("pqr", line, strict=True)) for line in cells]
    task = load(records, template="{p}|{q}", answer="r", limit=4)
    assert {row: p.user for row, p in task.prompts.items()} == {0: "a|b", 2: "c|", 3: "a|b"}
    assert task.answers == {0: "yes", 2: None, 3: "no"}
    assert task.skipped == {1: "empty cell in p, q"}
    # Each ends with the rows that it is about, or starts with their number.
    empty, unanswered, repeated = task.notes
    assert (empty.code, empty.severity, empty[-2:]) == ("empty_cell", "warning", "2.")
    assert (unanswered.code, unanswered.severity, unanswered[-2:]) == ("no_answer", "info", "2.")
    assert (repeated.code, repeated[0]) == ("repeated_prompts", "1")


def test_the_last_word_becomes_the_completion():
    task = load(["She shut the door", "Alone"], readout="last_word")
    assert task.prompts == {0: Prompt(None, "She shut the", "door")}
    assert task.skipped == {1: "no text before the last word"}


@pytest.mark.parametrize(
    ("labels", "values", "answer", "expected"),
    [
        (["false", "true"], [], "Yes", "true"),
        (["safe", "safe-ish"], [], "SAFE-ISH", "safe-ish"),
        (["是", "否"], [], "否", "否"),
        (["1", "2"], [], 2.0, "2"),
        (["a", "A"], [], "A", "A"),
        (["1", "2"], ["0", "1"], "1", "2"),
        (["good", "bad"], ["+", "-"], "Bad", "bad"),
    ],
)
def test_answers_find_their_label(labels, values, answer, expected):
    task = load([{"text": "a", "y": answer}], labels=labels, answer_values=values, answer="y")
    assert task.answers == {0: expected}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"template": None}, "must name at least one column"),
        ({"template": "{txet}"}, "Did you mean 'text'"),
        ({"template": '{text} Reply as {"ok": true}'}, "meant as text twice"),
        ({"template": "{blank}"}, "No row .* usable"),
        ({"system": "caf\udce9"}, "task.system holds"),
        ({"labels": ["yes"]}, "two or more labels"),
        ({"labels": ["a", "a"]}, "distinct"),
        ({"stems": ["y"]}, "one entry for each"),
        ({"stems": ["y", "x"]}, "'x' does not begin the label 'no'"),
        ({"labels": ["good", "bad"], "answer": "y"}, "answer '1', .* task.answer_values"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(JaxfidError, match=message):
        load([{"text": "a", "blank": "", "y": 1}], **settings)


def test_a_task_needs_rows():
    with pytest.raises(JaxfidError, match=r"set task\.path or task\.dataset"):
        load_task(Presets().task("custom", template="{text}", labels=["a", "b"]))


def test_a_task_of_version_one_is_found_again():
    task = load_task(Presets().task("reviews", limit=3))
    _, (same, legacy), (reviews, rules) = earlier_tasks(task, AblationSettings())
    assert legacy.rules == rules.rules == "legacy"
    assert same.prompts == task.prompts and reviews.settings == task.settings
    assert not {*reviews.prompts.values()} & {*task.prompts.values()}
    assert (same.notes[-1].code, reviews.notes[-1].code) == ("earlier_segments", "earlier_reviews")
