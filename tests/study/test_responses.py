"""Free-form responses: their sentences, their length, and their generation."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from support.made_up import normal
from support.readers import LETTERS, Reader, figure, results_of, text_of

from jaxfid import Generated, JaxfidError
from jaxfid.report.folder import OutputFolder
from jaxfid.study.assemble import sentence_log_probs, sentence_of_characters
from jaxfid.study.baseline import beyond_length

TAG = "<script>alert(1)</script>"
ROWS = [
    {
        "key": f"q-{row}",
        "docs": [f"Cats purr{row} loudly.", f"Dogs bark. {TAG}", "Fish swim."],
        "reply": f"Dogs bark{'' if row % 2 else ' here'}. Cats purr{row}{' loudly' * (row % 3)}.",
    }
    for row in range(8)
]
TASK = {"template": "{docs}", "id": "key"}
GIVEN, BY_ITEM = TASK | {"response": "reply"}, {"unit": "item"}


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("given"), [Reader("a"), Reader("b", tokens=LETTERS)]
    out = OutputFolder(folder / "out")
    return results_of(folder, models, ROWS, GIVEN, out, ablation=BY_ITEM), out.path


def test_each_sentence_has_its_own_sources_whatever_the_tokens(given):
    result, out = given
    sources = pd.read_parquet(out / "sources.parquet")
    assert len(sources) == 2 * 8 * 2 * 3
    for line in sources.itertuples():
        assert line.id == ROWS[line.row]["key"]
        assert (
            line.sentence_text == ROWS[line.row]["reply"][line.sentence_start : line.sentence_end]
        )
        recalled = [word in line.text for word in re.findall(r"\w+", line.sentence_text)]
        assert line.attribution == pytest.approx(2 * sum(recalled), abs=1e-9)
    summed = sources.groupby(["model", "row", "ordinal"])["attribution"].sum()
    np.testing.assert_allclose(summed, pd.read_parquet(out / "segments.parquet")["attribution"])
    prompts = pd.read_parquet(out / "prompts.parquet")
    assert prompts["log_odds"].tolist()[:2] == pytest.approx([-7, -5])
    assert prompts[["label_mass", "chosen"]].isna().all(axis=None)
    assert json.loads(prompts["messages"][0]) == [{"role": "user", "content": prompts["user"][0]}]
    assert figure(result, "attr_sentence")["value"] == pytest.approx(1)


def test_the_report_paints_each_sentences_sources_as_inert_text(given):
    page = (given[1] / "report.html").read_text()
    assert "<script" not in page
    first = page.split('<div class="example">')[1]
    assert "Row q-0" in first
    dogs, cats = (re.findall("<table.*?</table>", s, re.S)[0] for s in first.split("<blockq")[1:])
    assert re.findall(r"docs\[\d\]", dogs + cats) == ["docs[1]", "docs[0]"]
    assert "&lt;script&gt;" in dogs


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ([2, 3, 6, 7], [2, 2]),
        ([2, 4, 6, 7], [2, 2]),  # The space goes with the stop.
        ([2, 3, 4, 6, 7], [2, 3]),  # It stands alone.
        ([2, 3, 3, 3, 5, 5, 7], [4, 3]),  # Characters are split.
        ([7], [1, np.nan]),
    ],
)
def test_a_token_counts_toward_the_sentence_in_which_it_starts(ends, expected):
    sentences = sentence_of_characters("ab。 cd。", [(0, 4), (4, 7)])
    found = sentence_log_probs(np.ones((1, len(ends))), np.array([ends], float), [sentences], 2)
    np.testing.assert_array_equal(found[0], expected)


def test_length_alone_makes_no_fidelity(tmp_path):
    def stranger(name):
        return Reader(name, word=lambda word, context: -3 + normal(name, word) / 2)

    lengths = np.random.default_rng(0).integers(2, 60, 60)
    rows = [
        {"text": f"Question {row}?", "reply": " ".join(f"w{row}x{at}" for at in range(length))}
        for row, length in enumerate(lengths)
    ]
    models, task = [stranger("a"), stranger("b")], {"template": "{text}", "response": "reply"}
    result = results_of(tmp_path, models, rows, task, target="b", ablation={"unit": "none"})
    sums = result.study.prompt_table().pivot(index="row", columns="model", values="log_odds")
    assert sums["a"].corr(sums["b"]) > 0.99
    assert figure(result, "pred")["value"] < 0.1
    assert result.verdict.levels["prediction"].outcome == "fails"


def test_too_few_responses_to_control_for_length_give_no_figure():
    lengths = np.array([[10.0, 2], [25, 4], [31, 9], [50, 11], [70, 12]])
    assert np.isnan(beyond_length(normal(1, size=4), lengths[:4])).all()
    assert not beyond_length(lengths @ [0.3, 2] + 5, lengths).any()


def test_an_audit_judges_attributions_by_sentence(tmp_path):
    """The candidate leans on the right documents, each for the wrong sentence."""
    rows = [
        {"docs": [f"A{row}.", f"B{row}."], "reply": f"A{row}. B{row}.", "key": row}
        for row in range(30)
    ]

    def model(name, swap):
        def word(text, context):
            source = text.strip().translate(swap)
            return -5 + abs(normal(source)) * (source in context)

        return Reader(name, word=word)

    models = [model("crossed", str.maketrans("AB", "BA")), model("target", {})]
    result = results_of(tmp_path, models, rows, GIVEN, target="target", ablation=BY_ITEM)
    assert figure(result, "attr")["value"] == pytest.approx(1)
    level = result.verdict.levels["attribution"]
    assert (level.metric.name, level.outcome) == ("attr_sentence", "fails")


def author(name="author"):
    def write(prompt):
        special = {
            "purr1": Generated("Dogs bark and", cut_short=True),
            "purr2": Generated(status="too_long", note="9 tokens"),
            "purr3": " ",
        }
        return next((one for key, one in special.items() if key in prompt.user), "Fish swim.")

    return Reader(name, write=write)


def test_a_response_is_generated_once_and_read_by_all(tmp_path):
    def run(model, rows, **settings):
        task = TASK | {"response_model": "author"}
        models = [Reader("other"), model]
        return results_of(tmp_path, models, rows, task, ablation=BY_ITEM, **settings).study

    first, again = author(), author()
    study = run(first, ROWS[:5])
    table = study.prompt_table()
    assert table["response"].tolist() == ["Fish swim.", "Dogs bark and", "Fish swim."] * 2
    assert table["cut_short"].tolist() == [False, True, False] * 2
    assert "9 tokens" in study.skipped[2]
    assert list(study.skipped) == [2, 3]
    pd.testing.assert_frame_equal(run(again, ROWS[:5], stored_only=True).prompt_table(), table)
    with pytest.raises(JaxfidError, match="lacks replies of author"):
        run(again, ROWS, stored_only=True)
    run(again, ROWS)
    assert (len(first.asked), len(again.asked)) == (5, 3)


def test_an_interrupted_generation_keeps_its_replies_and_retries_its_failures(tmp_path):
    def flaky(prompt):
        if "purr3" in prompt.user:
            raise KeyboardInterrupt
        return Generated(status="failed", note="busy") if "purr1" in prompt.user else "Cats."

    task, later = TASK | {"response_model": "m"}, Reader("m", write=lambda prompt: "Dogs.")
    with pytest.raises(KeyboardInterrupt):
        results_of(tmp_path, [Reader("m", write=flaky)], ROWS[:4], task)
    for _ in range(2):
        table = results_of(tmp_path, [later], ROWS[:4], task).study.prompt_table()
        assert table["response"].tolist() == ["Cats.", "Dogs.", "Cats.", "Dogs."]
    assert len(later.asked) == 2


def test_a_generated_response_is_found_under_its_earlier_key(tmp_path, monkeypatch):
    task = TASK | {"response_model": "m", "prefill": "Ca"}
    models = [Reader("m", write=lambda prompt: "ts purr.")]
    with monkeypatch.context() as earlier:
        earlier.setattr("jaxfid.study.collecting.Continuation", str)
        then = results_of(tmp_path, models, ROWS[:2], task).study
    now = results_of(tmp_path, models, ROWS[:2], task, stored_only=True).study
    pd.testing.assert_frame_equal(now.segment_table(), then.segment_table())
    assert "earlier_method" in [note.code for note in now.notes]


def test_a_generated_response_is_found_under_earlier_segments(tmp_path):
    task = {"template": "{text}", "response_model": "m"}
    models, rows = (
        [Reader("m", write=lambda prompt: "Cats.")],
        [{"text": "Pick:\nA. oak\nB. tin\nWell?"}],
    )
    then = results_of(tmp_path, models, rows, task, ablation={"rules": "legacy"}).study
    now = results_of(tmp_path, models, rows, task, stored_only=True).study
    pd.testing.assert_frame_equal(now.segment_table(), then.segment_table())
    assert "earlier_segments" in [note.code for note in now.notes]


def test_a_model_that_cannot_write_is_named(tmp_path):
    with pytest.raises(JaxfidError, match="mute cannot generate"):
        results_of(tmp_path, [Reader("mute")], ROWS, TASK | {"response_model": "mute"})


@pytest.mark.parametrize(
    ("replies", "fault"),
    [
        (["Cats.", "Dogs."], "1 was 'Cats.'"),
        ([Generated("Cats."), Generated(None)], "2 was Generated"),
        ([Generated("Cats.")], "2 was None"),
        ([Generated("Cats.")] * 3, "3 was Generated"),
    ],
)
def test_a_scorer_that_writes_the_wrong_things_is_told_what_to_yield(replies, fault, tmp_path):
    model = Reader("m", write=True)
    model._generate = lambda prompts, max_tokens: replies
    with pytest.raises(JaxfidError, match=rf"yield one jaxfid\.Generated.* 2 conv.*{fault}"):
        results_of(tmp_path, [model], ROWS[:2], TASK | {"response_model": "m"})


def test_the_label_is_read_after_generated_reasoning_whose_sentences_are_ablated(tmp_path):
    model = Reader(
        "m",
        labels=lambda prompt: [-1, -2 - 3 * ("It purrs." in text_of(prompt))],
        write=lambda prompt: "It is small. It purrs.",
    )
    task, out = TASK | {"reasoning_model": "m", "labels": ["cat", "dog"]}, tmp_path / "out"
    ablation = {"scope": "assistant"}
    results_of(tmp_path, [model], ROWS[:2], task, OutputFolder(out), ablation=ablation)
    segments = pd.read_parquet(out / "segments.parquet")
    found = segments[["id", "turn", "field", "attribution"]].to_numpy().tolist()
    assert found[:2] == [["q-0", 1, "reasoning", 0], ["q-0", 1, "reasoning", 3]]
    assert pd.read_parquet(out / "prompts.parquet")["reasoning"][0].startswith("It is small.")
    assert re.search(r'title="\+3.000">It purrs', (out / "report.html").read_text())
