"""The store: whatever was saved comes back, through damage, merges and other writers."""

import json
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxfid.core import Edit, Facts, ModelInfo, Note, Prompt, Readout, Score
from jaxfid.core.errors import JaxfidError
from jaxfid.core.scorer import Served
from jaxfid.store import parts
from jaxfid.store.parts import Parts
from jaxfid.store.store import FORMAT_VERSION, Store

STORED = Path(__file__).parent.parent / "stores"

PROMPTS = st.builds(Prompt, st.none() | st.text(max_size=3), st.text(max_size=3))
EDITS = st.none() | st.builds(
    Edit,
    st.sampled_from(["system", "user"]),
    st.integers(0, 12),
    st.integers(0, 12),
    st.text(max_size=1),
)
VECTORS = st.lists(st.floats(), min_size=1, max_size=4)


def save(folder, scores, extras=()):
    with Parts(folder).writer(extras) as add:
        for score in scores:
            add(score)


def numbered(numbers):
    return [Score(Prompt(None, str(n)), None, {"x": np.float32([n, -n])}) for n in numbers]


def keys(scores):
    return [score.prompt.key(score.edit) for score in scores]


@settings(max_examples=50)
@given(
    st.dictionaries(st.tuples(PROMPTS, EDITS), st.none() | VECTORS, min_size=1, max_size=12),
    st.data(),
)
def test_what_is_saved_comes_back_in_any_order(content, data):
    scores = [
        Score(*key, {"x": np.array(x)}) if x else Score(*key, status="unanswered", note="blocked")
        for key, x in content.items()
    ]
    assert len(set(keys(scores))) == len(scores)
    with tempfile.TemporaryDirectory() as folder:
        cut = data.draw(st.integers(0, len(scores)))
        save(Path(folder), scores[:cut])
        save(Path(folder), scores[cut // 2 :])
        asked = data.draw(st.lists(st.sampled_from(scores), min_size=1))
        records = Parts(Path(folder)).read([*keys(asked), "absent"], columns=["x"])
    assert records.found.tolist() == [True] * len(asked) + [False]
    for index, score in enumerate(asked):
        assert (records.status[index], records.note[index]) == (score.status, score.note)
        if "x" in records.values:
            saved = score.values.get("x", [])
            np.testing.assert_array_equal(records.cells["x"][index], saved)
            np.testing.assert_array_equal(records.values["x"][index, : len(saved)], saved)
            assert np.isnan(records.values["x"][index, len(saved) :]).all()


def test_values_of_varying_length_and_precision_keep_both(tmp_path):
    values = [np.float32([1, 2]), np.float32([3, 4, 5, 6]), np.float32([]), np.float64([0.1])]
    scores = [Score(Prompt(None, str(n)), None, {"x": x}) for n, x in enumerate(values)]
    save(tmp_path, scores[:3])
    save(tmp_path, scores[3:])
    cells = Parts(tmp_path).read(keys(scores), columns=["x"]).cells["x"]
    assert [cells[index].tolist() for index in range(4)] == [[1, 2], [3, 4, 5, 6], [], [0.1]]


def test_scores_are_saved_while_the_scorer_is_still_busy(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "SAVE_SECONDS", 0.01)
    written, write = threading.Event(), parts.write_bytes
    monkeypatch.setattr(parts, "write_bytes", lambda *arguments: (write(*arguments), written.set()))
    with Parts(tmp_path).writer(()) as add:
        add(*numbered([1]))
        assert written.wait(60)
        assert Parts(tmp_path).read(keys(numbered([1]))).found.all()


def test_extras_satisfy_a_plain_request_but_not_the_reverse(tmp_path):
    save(tmp_path, numbered([1]))
    save(tmp_path, numbered([2]), ["layers", "residuals"])
    both = keys(numbered([1, 2]))
    assert Parts(tmp_path).read(both).found.tolist() == [True, True]
    assert Parts(tmp_path).read(both, ["layers"]).found.tolist() == [False, True]


def test_a_replacing_score_is_read_first_and_the_old_one_by_its_version(tmp_path):
    def score(version):
        return Score(Prompt(None, "a"), None, {"x": [version]}, served=Served(f"m-{version}"))

    cache = Parts(tmp_path)
    for version in range(12):
        with cache.writer((), replacing=version > 0) as add:
            add(score(version))
        assert cache.read(keys([score(0)]), columns=["x"]).values["x"].tolist() == [[version]]
    cache.preferred = Served("m-3")
    save(tmp_path, numbered([7]))
    records = cache.read(keys([score(0), *numbered([7])]), columns=["x"])
    assert records.values["x"][:, 0].tolist() == [3, 7]
    assert records.served["version"].tolist() == ["m-3", None]


def test_a_lone_surrogate_in_a_note_is_stored_as_its_escape(tmp_path):
    scores = [Score(Prompt(None, "a"), None, status="unanswered", note="no \ud83d")]
    save(tmp_path, scores)
    assert Parts(tmp_path).read(keys(scores)).note.tolist() == ["no \\ud83d"]


def test_writers_that_merge_at_the_same_time_lose_nothing(tmp_path):
    def write(numbers):
        for number in numbers:
            save(tmp_path, numbered([number]))
            assert Parts(tmp_path).read(keys(numbered(range(numbers[0], number + 1)))).found.all()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, [range(40), range(40, 80), range(80, 120)]))
    records = Parts(tmp_path).read(keys(numbered(range(120))), columns=["x"])
    assert records.values["x"][:, 0].tolist() == list(range(120))
    assert len(list(tmp_path.glob("*.parquet"))) < 40


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-20], lambda b: b"", lambda b: b[:50] + b"?" + b[51:]]
)
def test_a_damaged_part_is_named_and_the_rest_kept(damage, tmp_path, caplog):
    save(tmp_path, numbered([1]))
    (first,) = tmp_path.glob("*.parquet")
    save(tmp_path, numbered([2]))
    first.write_bytes(damage(first.read_bytes()))
    assert Parts(tmp_path).read(keys(numbered([1, 2]))).found.tolist() == [False, True]
    assert first.name in caplog.text
    assert first.with_suffix(".damaged").exists()


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    (tmp_path / "format.json").write_text(json.dumps({"format": FORMAT_VERSION + 1}))
    with pytest.raises(JaxfidError, match="Upgrade jaxfid"):
        Store(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["format.json"]


@pytest.mark.slow
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_the_store_of_each_format_opens_whole(version, cli, tmp_path):
    """With no model and no key, it gives the tables that it gave when it was written."""
    folder = STORED / f"format{version}"
    store = shutil.copytree(folder / "store", tmp_path / "store")
    arguments = json.loads((folder / "arguments.json").read_text())
    outcome = cli(
        "command=compare", f"store={store}", f"task.path={folder / 'rows.jsonl'}", *arguments
    )
    for path in (folder / "expected").glob("*.csv"):
        name = {"prompts": "prompts.parquet", "segments": "segments.parquet"}.get(path.stem)
        expected = pd.read_csv(path)
        found = outcome.table(name or f"figures/{path.name}")[expected.columns]
        numbers = expected.select_dtypes("number").columns
        np.testing.assert_allclose(
            found[numbers].astype(float), expected[numbers], rtol=1e-5, atol=1e-6
        )
    assert len(list((folder / "expected").glob("*.csv"))) >= 5
    (endpoint,) = (store / "replies").iterdir()
    lines = [
        line.split("\t") for log in endpoint.glob("*.log") for line in log.read_text().splitlines()
    ]
    replies = Store(store).replies(endpoint.name)
    assert lines
    assert all(replies[key] == json.loads(body) for key, _, body in lines)
    assert not list(store.rglob("*.damaged"))


def test_a_models_notes_keep_their_codes_beside_an_unchanged_model_json(tmp_path):
    cache = Store(tmp_path).scores("model", Readout(("yes", "no")))
    notes = (Note("rounded", "it rounds", "info"), "a user's own words")
    cache.write_info(ModelInfo("family", True, notes=notes, details={"kind": "api", "other": 1}))
    info = cache.read_info()
    assert [(note.code, note.severity) for note in info.notes] == [
        ("rounded", "info"),
        ("remark", "warning"),
    ]
    assert info.facts == Facts(kind="api")
    stored = json.loads((cache.folder / "model.json").read_text())
    assert ModelInfo(**stored).notes == list(notes)
