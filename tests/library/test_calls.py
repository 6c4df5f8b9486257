import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from support.made_up import LABELS, logits, model, rows
from support.reference import reference

import jaxfid
from jaxfid import Edit, FunctionScorer, JaxfidError, Prompt

TEXT = "It rained. We stayed in. The <b>tea</b> was good."


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def odds(text):
    return np.subtract(*logits(text))


@pytest.mark.slow
def test_the_import_is_light_and_the_api_needs_no_hydra():
    code = (
        "import sys, jaxfid\n"
        "assert not {'jax', 'numpy', 'pandas'} & set(sys.modules)\n"
        "jaxfid.Prompt, jaxfid.Scorer, jaxfid.JaxfidError\n"
        "assert 'jax' not in sys.modules\n"
        "from jaxfid import *\n"
        "assert not {'hydra', 'torch'} & set(sys.modules)\n"
        "import jax._src.xla_bridge as bridge\n"
        "assert not bridge.backends_are_initialized()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_export_is_found():
    assert [getattr(jaxfid, name).__name__ for name in jaxfid.__all__] == jaxfid.__all__
    assert jaxfid.Model.__module__ == "jaxfid.library.model"
    assert set(jaxfid.__all__) <= set(dir(jaxfid))
    assert not hasattr(jaxfid, "explian")


def test_explain_gives_each_sentence_its_own_term():
    found = jaxfid.explain(model("<i>m"), TEXT, labels=LABELS, system="Be brief.")
    assert found.prompt == Prompt("Be brief.", TEXT)
    assert found.log_odds == pytest.approx(odds(TEXT), abs=1e-5)
    expected = [odds(text) for text in found.segments["text"]]
    np.testing.assert_allclose(found.segments["attribution"], expected, atol=1e-5)
    page = found._repr_html_()
    assert page.count(" title=") == 3
    assert "&lt;b&gt;tea" in page
    assert "<i>" not in page


def test_explain_a_completion():
    scorer = FunctionScorer("m", lambda prompt: {prompt.completion: -len(prompt.user) / 10})
    settings = {"task.readout": "last_word"}
    found = jaxfid.explain(scorer, "one two three", unit="word", settings=settings)
    assert found.prompt == Prompt(None, "one two", "three")
    np.testing.assert_allclose(found.segments["attribution"], [-0.3, -0.4], atol=1e-6)
    assert "“three”" in found._repr_html_()


def test_every_form_of_data_gives_the_same_scores(tmp_path):
    frame = pd.DataFrame(rows(4), index=[9, 7, 7, 1])
    before = frame.copy()
    frame.to_csv(tmp_path / "rows.csv", index=False)
    forms = [frame, rows(4), frame["text"], iter(frame["text"]), "rows.csv", tmp_path / "rows.csv"]
    first, *others = (jaxfid.score(model("m"), data, labels=LABELS) for data in forms)
    assert first.prompts["row"].tolist() == [0, 1, 2, 3]
    for other in others:
        pd.testing.assert_frame_equal(other.prompts, first.prompts)
        pd.testing.assert_frame_equal(other.segments, first.segments)
    pd.testing.assert_frame_equal(frame, before)


def test_a_dataframes_cells_read_as_they_show():
    frame = pd.DataFrame({"a": np.float32([0.1]), "b": [7], "c": [pd.Timestamp("2024-02-01")]})
    found = jaxfid.score(model("m"), frame, template="{a} {b} {c}", labels=LABELS)
    assert found.prompts["user"].tolist() == ["0.1 7 2024-02-01"]


def test_notes_and_skipped_rows_are_warnings_at_the_callers_line():
    data = ["One.", " ", "One.", "Two."]
    for call, models in ((jaxfid.score, model("m")), (jaxfid.compare, [model("a"), model("b")])):
        with pytest.warns(UserWarning) as caught:
            found = call(models, data, labels=LABELS)
        assert [warning.filename for warning in caught] == [__file__] * 2
        assert {note: note.code for note in found.notes}[
            str(caught[0].message)
        ] == "repeated_prompts"
        assert "row 1 (empty cell in text)" in str(caught[1].message)
        assert found.skipped == {1: "empty cell in text"}


def test_a_failed_model_raises_though_the_others_finish():
    def broken(prompt):
        raise JaxfidError("Out of credit.")

    with pytest.raises(JaxfidError, match="bad: Out of credit"):
        jaxfid.compare(
            [model("a"), model("b"), FunctionScorer("bad", broken)], ["A"], labels=LABELS
        )


def test_a_function_is_reused_only_under_a_version():
    def log_odds(value, version):
        scorer = FunctionScorer("m", lambda prompt: {"yes": -1, "no": -1 - value}, version)
        return jaxfid.explain(scorer, "A.", labels=LABELS).log_odds

    assert [log_odds(1, None), log_odds(2, None)] == [1, 2]
    assert [log_odds(3, "1"), log_odds(4, "1"), log_odds(4, "2")] == [3, 3, 4]


def test_an_own_segmenter_and_intervention(tmp_path):
    def halves(text):
        return [(0, len(text) // 2), (len(text) // 2, len(text))]

    options = {"labels": LABELS, "segmenter": halves, "intervention": str.upper}
    found = jaxfid.explain(model("m"), "abcd", **options)
    expected = [odds("abcd") - odds(text) for text in ("ABcd", "abCD")]
    np.testing.assert_allclose(found.segments["attribution"], expected, atol=1e-5)
    settings = {"analyses": []}
    jaxfid.compare([model("a"), model("b")], rows(3), out="out", settings=settings, **options)
    page = " ".join((tmp_path / "out" / "report.html").read_text().split())
    assert "one segment at a time edited" in page
    assert "halves" in page


def test_an_own_scorer_class():
    class Length:
        name = "length"

        def fingerprint(self):
            return "length-1"

        def prepare(self, jobs, readout): ...

        def score(self, jobs, readout):
            for job in jobs:
                for edit in job.variants:
                    table = readout.empty_log_probs()
                    table[:, 0] = [-0.5, -1 - len(job.prompt.edited(edit).user)]
                    yield jaxfid.Score(job.prompt, edit, {"log_probs": table})

        def describe(self, readout):
            return jaxfid.ModelInfo("length", open_weights=True)

        def close(self): ...

    found = jaxfid.explain(Length(), "a bcd", labels=LABELS, unit="word")
    assert found.segments["attribution"].tolist() == [1, 4]


def test_a_preset_supplies_the_rows():
    scorer = model("m", labels=["positive", "negative"])
    found = jaxfid.score(scorer, task="reviews", unit="none", settings={"task.limit": 2})
    assert found.prompts["answer"].tolist() == ["positive", "negative"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lables": LABELS}, "Did you mean 'labels'"),
        ({"labels": "yes,no"}, "list of strings"),
        ({"labels": [True, False]}, "list of strings"),
        ({"unit": "letter"}, "ablation.unit"),
        ({"settings": {"ablation.sampel": 3}}, "Did you mean 'ablation.sample'"),
        ({"settings": {"target": "m"}}, "the call itself"),
        ({"data": {"text": ["One."]}}, "must be rows"),
        ({"data": []}, "no data rows"),
        ({"data": pd.DataFrame([[1, 2]], columns=["text", "text"])}, "two columns"),
        ({"data": "Is this a prompt?"}, "There is no file"),
        ({"model": len}, "FunctionScorer"),
        ({"model": FunctionScorer("m", lambda p: 0.5)}, "must return a dict"),
        ({"model": FunctionScorer("m", lambda p: {"yes": 0.7, "no": 0.3})}, "at most 0"),
        ({"model": FunctionScorer("m", lambda p: {"Yes": -1})}, "Unknown label 'Yes'"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(JaxfidError, match=message):
        jaxfid.score(**{"model": model("m"), "data": ["One."], "labels": LABELS} | changes)


def test_the_engine_call_equals_transformers(tiny_models):
    truth, prompt = reference(tiny_models[0]), Prompt("Be brief.", TEXT)
    with jaxfid.load(tiny_models[0], settings={"engine.chunk": 128}) as loaded:
        found = loaded.ablate(prompt, scope="all")
        replaced = loaded.ablate(TEXT, [Edit("user", 3, 9, "snowed")])
        assert "It snowed." in loaded.tokenizer.decode(replaced.tokens[1])
        with pytest.raises(JaxfidError, match="outside"):
            loaded.ablate(TEXT, [Edit("user", 3, 900)])
    assert [edit and edit.role for edit in found.edits] == [None, "system", "user", "user", "user"]
    for at, edit in enumerate(found.edits):
        edited = prompt.edited(edit)
        ids = truth.ids(truth.text(edited.system, edited.user))
        expected_logits, residuals, attention = truth.forward(ids)
        assert found.tokens[at].tolist() == ids
        np.testing.assert_allclose(found.logits[at], expected_logits, atol=1e-4)
        np.testing.assert_allclose(found.residuals[at], residuals, atol=1e-4)
        np.testing.assert_allclose(
            found.attention[at, ..., : len(ids)], attention[:, :, -1], atol=1e-4
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_subsets_leave_the_store_fit_for_leave_one_out(tiny_models):
    jaxfid.explain(tiny_models[0], TEXT, labels=LABELS, method="subsets")
    attention = jaxfid.explain(tiny_models[0], TEXT, labels=LABELS).segments["attention_mean"]
    assert (attention > 0).tolist() == [True] * 3


def test_an_api_model_cannot_be_loaded():
    with pytest.raises(JaxfidError, match="no weights"):
        jaxfid.load("published:gpt-4o")
