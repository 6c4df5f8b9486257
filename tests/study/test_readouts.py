"""Choices, expected scores, own options and subsets, against values worked out by hand."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, logit, softmax
from support.made_up import logits, normal, rows
from support.readers import Reader, figure, results_of, text_of

from jaxfid import FunctionScorer
from jaxfid.paper.analyses import chosen
from jaxfid.report.folder import OutputFolder

LABELS = ["1", "2", "3", "5"]
ROWS = rows(12)
TASK = {"template": "{text}", "labels": LABELS}


def judge(name, top_k=4):
    def labels(prompt):
        found = log_softmax(logits(prompt.user, name, 4)) - 0.2
        return np.where(found >= np.sort(found)[-top_k], found, np.nan)

    return Reader(name, labels)


def notes_with(code, study):
    return [note for note in study.notes if note.code == code]


def texts_of(line):
    text = ROWS[line.row]["text"]
    return text, text[: line.start] + text[line.end :]


def test_all_models_are_read_on_the_label_that_the_target_chose(tmp_path):
    task = TASK | {"readout": "choice"}
    study = results_of(tmp_path, [judge("a"), judge("b")], ROWS, task, target="b").study
    picks = [logits(row["text"], "b", 4).argmax() for row in ROWS]
    for line in study.segment_table().itertuples():
        odds = [logit(softmax(logits(t, line.model, 4))[picks[line.row]]) for t in texts_of(line)]
        assert line.attribution == pytest.approx(odds[0] - odds[1])
    a, b = (table for _, table in study.prompt_table().groupby("model"))
    assert a["explained"].tolist() == b["chosen"].tolist() == [LABELS[at] for at in picks]
    assert a["chosen"].tolist() != b["chosen"].tolist()


def ticket_reader(name, reads):
    """It leans to the first label, the more so the longer the text."""

    def labels(prompt):
        row, parts = prompt.user.split()[1], prompt.user.count("part")
        queue = 0 if int(row) % 5 else 1 + int(row) % 2
        leaning = np.eye(3)[queue] * (2 if queue == 0 else 0.8) if reads else np.array([1.0, 0, 0])
        found = log_softmax(parts * leaning + 0.03 * logits(prompt.user, reads or name, 3))
        return found[["abc".index(option) for option in prompt.options or "abc"]]

    return Reader(name, labels)


@pytest.mark.parametrize("own", [{"labels": [*"abc"]}, {"options": "queues"}])
def test_a_leaning_to_one_label_makes_no_fidelity_of_a_choice(own, tmp_path):
    random = np.random.default_rng(0)
    data = [row | {"queues": random.permutation([*"abc"]).tolist()} for row in rows(200)]
    models = [ticket_reader("blind", None), ticket_reader("t", "t"), ticket_reader("twin", "t")]
    task = {"template": "{text}", "readout": "choice", **own}
    result = results_of(tmp_path, models, data, task, target="t")
    blind, target, _ = result.study.models.values()
    assert np.corrcoef(blind.log_odds, target.log_odds)[0, 1] > 0.95
    assert np.corrcoef(blind.attribution, target.attribution)[0, 1] > 0.95
    for level in ("prediction", "attribution"):
        lines = (
            result.audit_tables["verdict"].set_index(["level", "candidate"]).sort_index().loc[level]
        )
        assert lines["outcome"].to_dict() == {"twin": "qualifies", "blind": "fails"}
        assert lines["value"]["blind"] < 0.1


def test_equal_choices_agree_whichever_rows_one_of_them_lacks(tmp_path):
    whole = judge("a")
    gappy = Reader("b", lambda one: whole.labels(one) + (np.nan if len(one.user) % 5 == 0 else 0))
    result = results_of(tmp_path, [whole, gappy], rows(40), TASK | {"readout": "choice"})
    lines = result.comparison.headline.query("metric in ['pred', 'attr']")
    assert (lines["coverage"] < 1).any()
    np.testing.assert_allclose(lines[["value", "lo"]], 1, atol=1e-6)


def test_a_constant_model_has_no_fidelity_of_a_choice(tmp_path):
    models = [Reader("fixed", lambda prompt: log_softmax([2.0, 0, 0])), ticket_reader("t", "t")]
    task = {"template": "{text}", "readout": "choice", "labels": [*"abc"]}
    result = results_of(tmp_path, models, rows(40), task, target="t", ablation={"unit": "none"})
    line = result.audit_tables["verdict"].iloc[0]
    assert line["outcome"] == "not measured"
    assert line["reason"].startswith(("it is constant", "a signal is constant"))


def test_a_choice_survives_labels_outside_the_top_k(tmp_path):
    narrow = judge("a", top_k=3)
    narrow.name = "narrow"
    models = [judge("a"), narrow]
    assert figure(results_of(tmp_path, models, ROWS, TASK), "pred")["n"] == 0
    found = figure(results_of(tmp_path, models, ROWS, TASK | {"readout": "choice"}), "pred")
    assert found["coverage"] == 1
    assert found["value"] > 0.99


def test_the_expected_score_and_its_attributions(tmp_path):
    study = results_of(tmp_path, [judge("a")], ROWS, TASK | {"readout": "expected"}).study

    def expected(text):
        return softmax(logits(text, "a", 4)) @ [1, 2, 3, 5]

    np.testing.assert_allclose(
        study.prompt_table()["expected"], [expected(r["text"]) for r in ROWS]
    )
    for line in study.segment_table().itertuples():
        whole, cut = map(expected, texts_of(line))
        assert line.attribution == pytest.approx(whole - cut)


def test_a_label_that_is_never_listed_is_named(tmp_path):
    blind = Reader("a", lambda prompt: [*log_softmax(logits(prompt.user, labels=3)), np.nan])
    study = results_of(tmp_path, [blind], ROWS, TASK | {"readout": "expected"}).study
    (note,) = notes_with("never_listed", study)
    assert " 5 " in note


def examinee(name, per_character=0.0):
    def labels(prompt):
        own = logits(prompt.user, name, len(prompt.options)) - 20
        return own - per_character * np.array([len(option) for option in prompt.options])

    return Reader(name, labels)


def questions(count):
    lengths = np.random.default_rng(0).integers(1, 40, (count, 4))
    return [
        row
        | {"endings": [c * n for c, n in zip("abcd", own, strict=True)][: 3 + at % 2], "gold": 2}
        for at, (row, own) in enumerate(zip(rows(count), lengths, strict=True))
    ]


def test_rows_with_fewer_options_count_with_all_their_pairs(tmp_path):
    data, task = questions(12), {"template": "{text}", "options": "endings", "answer": "gold"}
    result = results_of(tmp_path, [examinee("a"), examinee("b")], data, task)

    def centred(name):
        table = np.zeros((12, 4))
        for own, row in zip(table, data, strict=True):
            values = logits(row["text"], name, len(row["endings"]))
            own[: len(values)] = values - values.mean()
        table -= table.mean(0)
        return table @ table.T

    x, y = centred("a"), centred("b")
    found = figure(result, "pred")
    assert found["value"] == pytest.approx((x * y).sum() / np.linalg.norm(x) / np.linalg.norm(y))
    assert found["coverage"] == figure(result, "attr")["coverage"] == 1
    for line, row in zip(result.study.prompt_table().itertuples(), data, strict=False):
        assert json.loads(line.options) == row["endings"]
        assert line.chosen == row["endings"][logits(row["text"], "a", len(row["endings"])).argmax()]
        assert line.answer == row["endings"][2]
    assert not notes_with("low_label_mass", result.study)


def test_rows_with_more_options_leave_the_stored_ones_in_use(tmp_path):
    asked, task = [], {"template": "{text}", "options": "endings", "readout": "choice"}
    model = Reader("a", lambda prompt: asked.append(prompt.options) or examinee("a").labels(prompt))
    short, long = questions(2)

    def odds(store, data, **settings):
        study = results_of(tmp_path / store, [model], data, task, **settings).study
        return [study.prompt_table()["log_odds"][0], *study.segment_table()["attribution"][:3]]

    alone = odds("grown", [short])
    assert odds("grown", [short, long]) == alone
    assert list(map(len, asked)) == [3] * 4 + [4] * 4
    assert odds("shrunk", [short, long]) == odds("shrunk", [short], stored_only=True) == alone


def test_agreement_from_the_options_lengths_shows_in_the_floor(tmp_path):
    models, task = (
        [examinee("a", 1), examinee("b", 1)],
        {"template": "{text}", "options": "endings"},
    )
    result = results_of(
        tmp_path, models, questions(40), task, target="b", ablation={"unit": "none"}
    )
    line = result.audit_tables["verdict"].iloc[0]
    assert min(line["value"], line["floor_surface"]) > 0.9
    assert line["beyond_floor"] < 0.3


@pytest.mark.parametrize("name", ["histograms", "scaling", "one_token"])
def test_analyses_of_two_fixed_labels_refuse_another_readout(name, tmp_path):
    data, task = [row | {"gold": "2"} for row in ROWS], {"readout": "expected", "answer": "gold"}
    result = results_of(tmp_path, [judge("a")], data, TASK | task)
    (finding,) = (analysis.run(result.comparison) for analysis in chosen([name]))
    assert finding.table is None
    assert "two fixed labels" in finding.reason


def test_the_fit_to_subsets_is_judged_for_each_model(tmp_path):
    additive = Reader("additive", lambda prompt: log_softmax(logits(prompt.user)))
    erratic = Reader("erratic", lambda prompt: log_softmax(normal(prompt.user, size=2)))
    task = {"template": "{text}", "labels": ["yes", "no"]}
    ablation = {"method": "subsets", "subsets": 40}
    result = results_of(
        tmp_path, [additive, erratic], rows(3, 6), task, ablation=ablation, target="additive"
    )
    quality = result.study.prompt_table().groupby("model")["fit_r2"]
    assert quality.min()["additive"] > 0.99
    assert quality.max()["erratic"] < 0.5
    assert [note.split(":")[0] for note in notes_with("poor_fit", result.study)] == ["erratic"]
    own = result.study.segment_table().query("model == 'additive'")
    truth = [-np.diff(logits(text))[0] for text in own["text"]]
    np.testing.assert_allclose(own["attribution"], truth, atol=0.05)
    (cross,) = chosen(["cross"])
    assert "deleted alone" in cross.run(result.comparison).reason


def test_a_rerun_fits_no_subset_again(tmp_path, monkeypatch):
    def attributions():
        result = results_of(
            tmp_path, [judge("a")], rows(3, 6), TASK, ablation={"method": "subsets"}
        )
        return result.study.segment_table()

    first = attributions()
    monkeypatch.setattr("jaxfid.data.variants._fit", lambda *_: pytest.fail("fitted again"))
    pd.testing.assert_frame_equal(attributions(), first)


def test_a_fit_that_lacks_a_segment_has_no_quality(tmp_path):
    """Without its main segment, the model no longer lists the first label."""

    def labels(prompt):
        found = log_softmax(logits(prompt.user))
        return found if "part 0" in prompt.user else [np.nan, found[1]]

    task, ablation = {"template": "{text}", "labels": ["yes", "no"]}, {"method": "subsets"}
    study = results_of(tmp_path, [Reader("m", labels)], rows(8, 9), task, ablation=ablation).study
    lacking = study.segment_table()["attribution"].isna().groupby(study.owner).sum()
    assert (lacking == 1).any()
    assert study.prompt_table()["fit_r2"].isna().all()
    (note,) = notes_with("partial_fit", study)
    assert "8 rows (0, 1," in note


def test_subsets_with_an_unlisted_label_are_counted(tmp_path):
    model = Reader("m", lambda prompt: [-1, -len(prompt.user) if prompt.user else np.nan])
    task = {"template": "{text}", "labels": ["yes", "no"]}
    study = results_of(tmp_path, [model], rows(2), task, ablation={"method": "subsets"}).study
    (note,) = notes_with("unscored_subsets", study)
    assert "2 of the 14" in note


def test_fidelity_is_broken_down_by_field(tmp_path):
    def model(name, seed):
        def labels(prompt):
            first, _, second = text_of(prompt).partition("\n\n")
            return log_softmax(logits(first) + logits(second, seed))

        return Reader(name, labels)

    data = [{"a": row["text"], "b": row["text"].replace("Item", "Thing")} for row in rows(30)]
    task = {"template": "{a}\n\n{b}", "labels": ["yes", "no"]}
    models = [model("x", 1), model("y", 2)]
    result = results_of(tmp_path, models, data, task, target="y", ablation={"unit": "field"})
    wide = result.study.segment_table().pivot(index=["field", "row"], columns="model")
    truth = {f: own["x"].corr(own["y"]) ** 2 for f, own in wide["attribution"].groupby("field")}
    assert truth["a"] > 0.99 > 0.3 > truth["b"]
    fields = result.by_field.query("target == 'y'").set_index("field")["value"]
    groups = result.audit_tables["breakdown"].query("by == 'field'").set_index("group")
    assert fields.to_dict() == groups["value"].to_dict() == pytest.approx(truth)
    pd.testing.assert_series_equal(groups["in_group"], groups["prompts"], check_names=False)


def test_a_system_prompts_shift_is_of_the_label_chosen_under_the_baseline(tmp_path):
    def labels(prompt):
        return log_softmax(logits(prompt.user, labels=4) * (-1 if prompt.system == "Flip." else 1))

    (tmp_path / "given.yaml").write_text("candidates: [Flip.]")
    experiment = {"enabled": True, "path": str(tmp_path / "given.yaml")}
    task = TASK | {"readout": "choice", "system": "Judge."}
    result = results_of(tmp_path, [Reader("a", labels)], ROWS, task, system_prompts=experiment)
    for line in result.tables["conditions.parquet"].itertuples():
        before = logits(ROWS[line.row]["text"], labels=4)
        odds = [logit(softmax(sign * before)[before.argmax()]) for sign in (1, -1)]
        assert line.shift == pytest.approx(odds[1] - odds[0])


def test_a_conversation_keeps_its_tool_turns_and_its_prefill(tmp_path):
    call = {
        "id": "c",
        "type": "function",
        "function": {"name": "find", "arguments": '{"q": "<b>"}'},
    }
    messages = [
        {"role": "user", "content": "Look it up."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "It is open. It is far.", "tool_call_id": "c"},
        {"role": "user", "content": "Is it open?"},
    ]
    model = Reader("m", lambda prompt: [-1, -1 - 2 * ("It is open." in text_of(prompt))])
    task = {"messages": "log", "id": "key", "prefill": "I say", "labels": ["yes", "no"]}
    out, data = OutputFolder(tmp_path / "out"), [{"log": messages, "key": "<i>"}]
    study = results_of(tmp_path, [model], data, task, out, ablation={"scope": "all"}).study
    (line,) = study.prompt_table().itertuples()
    assert (json.loads(line.messages), line.prefill, line.chosen) == (messages, "I say", "yes")
    found = study.segment_table()[["turn", "attribution"]].to_numpy().tolist()
    assert found == [[0, 0], [2, 2], [2, 0], [3, 0], [4, 0]]
    page = (out.path / "report.html").read_text()
    assert 'title="+2.000">It is open. <' in page
    assert "Row &lt;i&gt;" in page
    assert "find({&#34;q&#34;: &#34;&lt;b&gt;&#34;})" in page


def test_a_line_names_the_label_that_its_sampled_change_is_of(tmp_path):
    first = FunctionScorer("first", lambda _: {"a": -0.1, "b": -3.0, "c": -4.0})
    speaker = FunctionScorer("speaker", lambda prompt: "c" if "Rain" in prompt.user else "a")
    task = {"template": "{text}", "labels": ["a", "b", "c"]}
    table = results_of(
        tmp_path, [first, speaker], [{"text": "Rain. Sun."}], task
    ).study.segment_table()
    assert table["explained"].tolist() == ["a", "a", "c", "c"]
    assert table["sampled_change"][2] > 0 == table["sampled_change"][3]
