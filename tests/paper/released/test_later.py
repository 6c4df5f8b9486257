"""The authors' later layout: its scores, its failures, and the prompts that its text gives back."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax
from support.equations import equation_18, pairwise
from support.later_release import (
    LABELS,
    SYSTEM,
    read,
    segment_lines,
    sentences_of,
    write,
    write_release,
)
from support.made_up import logits
from support.studies import METRIC

from jaxfid import FunctionScorer, JaxfidError
from jaxfid.config.presets import Presets
from jaxfid.config.settings import Settings
from jaxfid.config.validation import validated
from jaxfid.run import Run
from jaxfid.study.fidelity import Comparison
from jaxfid.study.workspace import Workspace

GPT, OPEN = "published:gpt-4o", "published:open-7b"
QUICK = ("analyses=[]", "bootstrap.resamples=20")


@pytest.fixture(autouse=True)
def no_data_set(monkeypatch):
    monkeypatch.delenv("JAXFID_DATA", raising=False)
    monkeypatch.setattr("jaxfid.study.planning.load_task", None)


def study_in(root, task, models=("published:all",), changes=None, **ablation):
    values = {"published": {"path": str(root)}, "store": str(root / "store"), "ablation": ablation}
    settings = validated(Settings, values | {"bootstrap": {"resamples": 20}})
    settings.task = Presets().task(task, **changes or {})
    run = Run(Workspace(settings, models=models))
    return run.collect(*run.plan()).study


def codes(study):
    return {note.code for note in study.notes}


def listener(heard):
    """A model of two labels that notes what it is sent."""

    def score(prompt):
        heard.append((prompt.system, prompt.user))
        return dict(zip(["true", "false"], log_softmax(logits(prompt.user, 1)), strict=False))

    return FunctionScorer("new", score)


def drops(folder, name, labels):
    """Each label's fall in log-probability, by prompt and segment, straight from the file."""
    tokens = read(folder, f"{name}_tokens").fillna({"seg_idx": -1})
    table = tokens.pivot(index=["prompt_idx", "seg_idx"], columns="label", values="logprob")[labels]
    return (table.xs(-1, level="seg_idx") - table).drop(-1, level="seg_idx").sort_index()


def edit(folder, stem, change):
    write(folder, stem, change(read(folder, stem)))


@pytest.mark.parametrize("task", ["boolq", "anli_r3", "winogrande", "race"])
@pytest.mark.parametrize("scope", ["user", "all"])
def test_every_signal_belongs_to_the_segment_on_its_line(task, scope, tmp_path):
    folder = write_release(tmp_path, task)
    study, lines = study_in(tmp_path, task, scope=scope), read(folder, "open-7b_segment")
    kept = (lines["message_role"] == "user").to_numpy() | (scope == "all")
    assert study.segments["text"].tolist() == lines["segment_text"][kept].tolist()
    for name in (GPT, OPEN):
        expected = drops(folder, name[10:], LABELS[task][0])[kept]
        np.testing.assert_allclose(study.models[name].response(), expected)
    found = study.models[OPEN].edited["attention_mean"][:, 0]
    np.testing.assert_allclose(found, lines["attention_mean"][kept])
    assert list(study.answers.values())[:2] == study.task.labels[:2]
    assert not codes(study) & {"released_system_only", "released_without_text"}
    assert np.isnan(study.models[GPT].one_token.value()).all()


def test_a_failed_request_is_not_a_hidden_label(tmp_path):
    folder = write_release(tmp_path, "boolq")
    lines, tokens = read(folder, "gpt-4o_segment"), read(folder, "gpt-4o_tokens")
    # Row 0 hides a label at its segment 2, and fails at 3. Row 1 fails unedited, and keeps values.
    lines.loc[3, ["segment_result_available", "segment_request_status"]] = False, "content_filter"
    lines.loc[2, "segment_result_available"] = False
    lines.loc[lines["prompt_idx"] == 1, "original_request_status"] = "failed_call"
    gone = tokens.eval("prompt_idx == 0 and (seg_idx == 3 or (seg_idx == 2 and label == 'false'))")
    write(folder, "gpt-4o_segment", lines.astype({"prompt_idx": float}))
    write(folder, "gpt-4o_tokens", tokens.assign(logprob=tokens["logprob"].mask(gone, -np.inf)))
    study = study_in(tmp_path, "boolq")
    scores = study.models[GPT]
    assert np.isnan(scores.effect()[:3]).tolist() == [True, True, False]
    assert np.isnan(scores.effect("bounded")[:3]).tolist() == [False, True, False]
    assert np.flatnonzero(np.isnan(scores.value("bounded"))).tolist() == [1]
    filtered, failed, hidden = scores.info.notes
    assert [filtered.code, failed.code, hidden.code] == ["unanswered"] * 2 + ["unlisted_label"]
    assert "(content_filter), in rows 0" in filtered and "(failed_call), in rows 1" in failed
    assert "1 variant" in hidden and {"unanswered", "unlisted_label"} <= codes(study)


def test_a_new_model_is_sent_what_the_released_ones_were(tmp_path):
    write_release(tmp_path, "boolq")
    heard = []
    study = study_in(tmp_path, "boolq", [listener(heard), GPT], {"limit": 5}, scope="all")
    expected = set()
    for row in range(5):
        parts = [*SYSTEM, *sentences_of(row)]
        for gone in range(-1, len(parts)):
            left = ["" if index == gone else part for index, part in enumerate(parts)]
            expected.add(("".join(left[:2]), "".join(left[2:])))
    assert set(heard) == expected
    found = Comparison(study).agreement(METRIC["attr"], [("new", GPT)])
    assert found.n[0] == len(study.segments) == len(expected) - 5


def test_only_the_released_words_are_scored(tmp_path):
    folder, heard = write_release(tmp_path, "boolq", unit="word"), []
    with pytest.raises(JaxfidError, match="words leave out what stands between them"):
        study_in(tmp_path, "boolq", [listener(heard), GPT], unit="word")
    bare = study_in(tmp_path, "boolq", unit="word", scope="all")
    assert "released_prompts_absent" in codes(bare)
    write_release(tmp_path, "boolq")
    asked = read(folder, "gpt-4o_segment")["segment_text"].tolist()
    # The release's own list may hold more words than the models were asked about.
    write(folder, "segments", segment_lines("boolq", range(12), "word", share=1))
    study = study_in(tmp_path, "boolq", [listener(heard), GPT], unit="word", scope="all")
    assert study.segments["text"].tolist() == asked
    assert len(heard) == len(study.segments) + len(study.prompts)
    for one in (bare, study):
        expected = drops(folder, "gpt-4o", ["true", "false"])
        np.testing.assert_allclose(one.models[GPT].response(), expected)


def test_a_completion_is_the_rows_answer(tmp_path):
    lines = read(write_release(tmp_path, "lambada"), "gpt-4o_segment")
    study = study_in(tmp_path, "lambada", scope="all")
    assert [study.conversations[row].completion for row in (0, 1)] == ["home", "NA"]
    expected = lines["orig_completion_logprob"] - lines["ablated_completion_logprob"]
    np.testing.assert_allclose(study.models[GPT].attribution, expected)


@pytest.mark.parametrize("fault", ["recut", "lost sentence", "lost system prompt"])
def test_a_prompt_that_does_not_give_its_segments_back_is_never_scored(fault, tmp_path):
    folder = write_release(tmp_path, "boolq")

    def spoil(rows):
        def change(lines):
            hit = lines["prompt_idx"].isin(rows)
            if fault == "recut":
                lines.loc[hit & (lines["seg_idx"] == 2), "segment_text"] = "One. Two."
                return lines
            return lines[~(hit & lines["seg_idx"].isin([2] if "sentence" in fault else [0, 1]))]

        for stem in ("segments", "gpt-4o_segment", "open-7b_segment"):
            edit(folder, stem, change)

    spoil([4])
    study = study_in(tmp_path, "boolq", [listener([]), GPT])
    assert list(study.skipped) == [4] and len(study.prompts) == 11
    spoil([5, 6])
    with pytest.raises(JaxfidError, match="in the rows 4, 5, 6"):
        study_in(tmp_path, "boolq", [listener([]), GPT])
    assert len(study_in(tmp_path, "boolq").prompts) == 12


def test_a_prompt_that_a_run_omits_counts_against_its_coverage(tmp_path):
    folder = write_release(tmp_path, "boolq")
    for stem in ("gpt-4o_segment", "gpt-4o_tokens"):
        edit(folder, stem, lambda lines: lines[lines["prompt_idx"] != 11])
    comparison = Comparison(study_in(tmp_path, "boolq", [GPT]))
    assert comparison.scored_share(GPT, METRIC["pred"]) == 11 / 12
    assert comparison.study.answers[11] == "false"


_FIRST = ["prompt_idx", "answer", "seg_idx", "n_segments"]


@pytest.mark.parametrize(
    ("stem", "change", "message"),
    [
        ("segment", lambda t: t.rename(columns={"message_role": "speaker"}), "lacks message_role"),
        ("segment", lambda t: t[_FIRST].assign(part="user"), "does not know"),
        ("segment", lambda t: t.drop(columns="n_segments"), "lacks n_segments"),
        ("segment", lambda t: t[_FIRST], "mixes two releases"),
        ("segment", lambda t: t.replace({"system": "tool"}), "neither system nor user"),
        ("segment", lambda t: t.assign(message_seg_idx=t["seg_idx"] + 1), "do not count"),
        ("segment", lambda t: t.replace({SYSTEM[0]: "Other."}), "not of one release"),
        ("segment", lambda t: pd.concat([t, t.tail(1)]), "row 11 stands twice"),
        ("segment", lambda t: t.head(0), "no lines"),
        ("tokens", lambda t: pd.concat([t, t.tail(1)]), "row 11 stands twice"),
        ("segment", lambda t: t.assign(prompt_idx=t["prompt_idx"] / 2), "is not a count"),
        ("tokens", lambda t: t.assign(logprob=-t["logprob"]), "is above 0"),
        ("tokens", lambda t: t.drop(columns="label"), "'label' is absent"),
        ("tokens", lambda t: t.replace({"true": "yes"}), "not for the labels"),
    ],
)
def test_other_layouts_and_damaged_files_are_refused(stem, change, message, tmp_path):
    edit(write_release(tmp_path, "boolq"), f"gpt-4o_{stem}", change)
    with pytest.raises(JaxfidError, match=message):
        study_in(tmp_path, "boolq")


@pytest.mark.parametrize("change", [{"system": "Answer."}, {"path": "x.csv"}, {"variants": False}])
def test_a_setting_that_the_release_has_settled_is_refused(change, tmp_path):
    write_release(tmp_path, "boolq")
    with pytest.raises(JaxfidError, match=f"task.{next(iter(change))} cannot apply"):
        study_in(tmp_path, "boolq", changes=change)


def test_the_revised_presets_read_the_whole_dialog_with_rv(cli, tmp_path):
    folder = write_release(tmp_path, "anli_r3")
    sides = (drops(folder, name, LABELS["anli_r3"][0]).to_numpy() for name in ("gpt-4o", "open-7b"))
    expected = equation_18(*map(pairwise, sides))
    for preset in (["revised", "task=anli_r3"], ["paper_revised", "tasks=[anli_r3_rv]"]):
        arguments = (f"+experiment={preset[0]}", preset[1], f"published.path={tmp_path}")
        run = cli(*arguments, "models=[published:all]", f"target={GPT}", *QUICK)
        table = run.table("fidelity.csv").query("metric == 'attr' and statistic == 'rv'")
        assert table["value"].tolist() == pytest.approx([expected] * 2)
        assert "The ferry left at" in (run.out / "report.html").read_text()


@pytest.mark.parametrize("task", ["winogrande", "race"])
def test_an_export_of_it_reads_back(task, cli, tmp_path):
    folder = write_release(tmp_path, task)
    arguments = (f"task={task}", "models=[published:all]", f"published.path={tmp_path}")
    out = cli("command=export", *arguments, "ablation.scope=all").out
    exported = read(out / task / "sentence", "gpt-4o_segment")
    pd.testing.assert_frame_equal(exported[_FIRST], read(folder, "segments")[_FIRST])
    there, back = (study_in(root, task, scope="all") for root in (tmp_path, out))
    for name in (GPT, OPEN):
        np.testing.assert_allclose(back.models[name].response(), there.models[name].response())
