"""Segmenters, and the plan that is made from them."""

import json
import time
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxfid.config.presets import Presets
from jaxfid.config.settings import AblationSettings, TaskSettings
from jaxfid.core.errors import JaxfidError
from jaxfid.data import segments, tables
from jaxfid.data.plan import make_plan
from jaxfid.data.segments import published_sentences, published_words, sampled, sentences, words
from jaxfid.data.tasks import load_task

SEGMENTERS = [words, sentences, published_words, published_sentences]
PIECES = [*"aAé1 .;!?-,'\"()$。🙂\n\r\t\xa0\u2028\0", "Dr. ", ". ", "\n\n", "\n1. ", "e.g."]
TEXTS = st.text() | st.lists(st.sampled_from(PIECES), max_size=40).map("".join)


def pieces(segmenter, text):
    return [text[start:end] for start, end in segmenter(text)]


def gaps(spans, text):
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def task_of(*texts, system=None):
    return load_task(TaskSettings(system=system, template="{text}", labels=["a", "b"]), texts)


@pytest.mark.parametrize("segmenter", SEGMENTERS)
@given(text=TEXTS)
def test_spans_are_ordered_disjoint_and_rebuild_the_text(segmenter, text):
    spans = segmenter(text)
    assert all(0 <= start < end <= len(text) for start, end in spans)
    assert all(before[1] <= after[0] for before, after in pairwise(spans))
    parts = zip(gaps(spans, text), [*pieces(segmenter, text), ""], strict=True)
    assert "".join(gap + piece for gap, piece in parts) == text


@pytest.mark.parametrize("language", ["en", "de", "ru", "zh", "unheard-of"])
@given(text=TEXTS)
@example(text="A\xa0\t\xa0.Dr.?1")  # sentencex alone panics on these two.
@example(text='e.g.A\xa0.ADr."')
def test_standard_segments_hold_all_the_text_and_never_only_whitespace(language, text):
    for spans in (words(text), sentences(text, language)):
        assert not "".join(gaps(spans, text)).strip()
        assert all(text[start:end].strip() for start, end in spans)


@given(text=TEXTS)
def test_words_are_the_whitespace_delimited_tokens(text):
    assert [word.strip() for word in pieces(words, text)] == text.split()


@given(text=TEXTS)
def test_published_sentences_leave_no_gap(text):
    assert "".join(pieces(published_sentences, text)) == text


@pytest.mark.parametrize(
    ("segmenter", "expected"),
    [
        (words, ["Fine", " .", " Fine", " .", " Café", " 🙂", " ?"]),
        (sentences, ["Fine . ", "Fine . ", "Café 🙂 ?"]),
        (sentences, ["Dr. Ruiz left. ", "她笑了。", "好。"]),
        (sentences, ["Café\xa0🙂 is shut. ", "Go home."]),
        (published_sentences, [". Dr.", " Ruiz;", " why?!\n\n-", " one\n2)", " 3.5 it is."]),
        (published_words, ["It", "'s", " $1,200.50", " well-spent"]),
    ],
)
def test_examples(segmenter, expected):
    assert pieces(segmenter, "".join(expected)) == expected


def test_line_breaks_belong_to_no_word():
    assert pieces(words, "a  b\n\n c\r\nd") == ["a", "  b", " c", "d"]


def test_a_long_text_splits_as_its_parts_do():
    parts = ["Dr. Ruiz paid 3.5 € at the café. ", 'She said "Stop. Go." and left. ', "Why? "] * 500
    assert pieces(sentences, "".join(parts)) == pieces(sentences, "".join(parts[:3])) * 500
    assert sentences("a" * 20_000) == [(0, 20_000)]


@pytest.mark.slow
@pytest.mark.parametrize("segmenter", SEGMENTERS)
@pytest.mark.parametrize("unit", [" ", "\n ", "a.b", '"(', "Le café 🙂 est fermé. "])
def test_time_is_linear_on_the_largest_cell(segmenter, unit):
    text = unit * (tables.MAX_CELL_CHARACTERS // len(unit))
    start = time.process_time()
    segmenter(text)
    assert time.process_time() - start < 10  # Quadratic time would be minutes.


def test_repeated_words_get_their_own_spans_in_their_own_message():
    task = task_of("Fine . Fine", system="Be Fine")
    plan = make_plan(task, AblationSettings(unit="word", scope="all"))
    assert plan.segments.drop(columns=["turn", "field", "item"]).to_numpy().tolist() == [
        [0, "system", 0, 2, 0, 2, "Be"],
        [0, "system", 1, 2, 2, 7, " Fine"],
        [0, "user", 0, 3, 0, 4, "Fine"],
        [0, "user", 1, 3, 4, 6, " ."],
        [0, "user", 2, 3, 6, 11, " Fine"],
    ]
    last = task.prompts[0].edited(plan.edits[-1])
    assert (last.system, last.user) == ("Be Fine", "Fine .")


def test_a_segment_knows_its_turn_and_the_field_that_filled_most_of_it():
    template = "Read this. {{Title}}: {title}, {body} Done?"
    settings = TaskSettings(system="Be fair.", template=template, labels=["a", "b"])
    task = load_task(settings, [{"title": "A long title", "body": "short. More {body}."}])
    for own in (task, load_task(replace(settings, system=None), task.table.rows).with_system("Hi")):
        segments = make_plan(own, AblationSettings(scope="all")).segments
        assert segments["turn"].tolist() == [0, 1, 1, 1, 1]
        assert segments["field"].fillna("").tolist() == ["", "", "title", "body", ""]


def test_one_segment_and_a_repeated_prompt_make_one_job():
    plan = make_plan(task_of("Good.", "Good."), AblationSettings())
    assert plan.segments["row"].tolist() == [0, 1]
    (job,) = plan.jobs
    assert [job.prompt.edited(edit).user for edit in job.variants] == ["Good.", ""]


def test_no_unit_scores_the_prompts_alone():
    plan = make_plan(task_of("One.", "Two."), AblationSettings(unit="none"))
    assert plan.segments.empty
    assert [(job.prompt.user, job.edits) for job in plan.jobs] == [("One.", ()), ("Two.", ())]


def test_a_replacement_keeps_words_apart_and_an_intervention_has_the_last_word():
    task, ablation = task_of("a b"), AblationSettings(unit="word", replacement="X")
    for intervention, expected in [(None, ["X b", "a X"]), (str.upper, ["A b", "a B"])]:
        edits = make_plan(task, ablation, intervention=intervention).edits
        assert [task.prompts[0].edited(edit).user for edit in edits] == expected


def test_the_sample_is_a_seeded_subset_that_keeps_every_prompt():
    task = task_of(*(f"w{row} x y z" for row in range(30)))
    whole = make_plan(task, AblationSettings(unit="word")).segments
    plan = make_plan(task, AblationSettings(unit="word", sample=7, seed=3))
    chosen = np.sort(np.argsort(np.random.default_rng(3).random(120))[:7])
    pd.testing.assert_frame_equal(plan.segments, whole.iloc[chosen].reset_index(drop=True))
    assert len(plan.jobs) == 30
    larger = sampled(200, plan.ablation)
    assert set(larger[larger < 120]) <= set(chosen)
    assert sampled(3, AblationSettings(sample=9)).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segmenter": lambda text: [(0, 2), (1, 3)]}, "in order, disjoint"),
        ({"segmenter": lambda text: [(0, 9)]}, "inside the text"),
        ({"segmenter": str.split}, "pairs of integers"),
        ({"intervention": lambda text: None}, "must return text"),
        ({"ablation": AblationSettings(scope="system")}, "set task.system"),
    ],
)
def test_plans_that_cannot_work_are_refused(options, message):
    with pytest.raises(JaxfidError, match=message):
        make_plan(task_of("ab cd"), **{"ablation": AblationSettings()} | options)


def test_the_limit_on_segments():
    task = task_of("fine", "a " * (segments.MAX_SEGMENTS + 1))
    with pytest.raises(JaxfidError, match="Row 1 has 50,001 segments; the limit is 50,000"):
        make_plan(task, AblationSettings(unit="word"))


@pytest.fixture
def boolq(data_dir):
    return load_task(Presets().task("boolq", path=str(data_dir / "boolq.jsonl")))


def released(published_dir, unit, model):
    return pd.read_csv(published_dir / "boolq" / unit / f"{model}_segment.tsv.gz", sep="\t")


def published_counts(task, scope):
    plan = make_plan(task, AblationSettings(rules="published", scope=scope))
    return plan.segments.groupby("row").size()


def test_the_published_rules_give_the_released_spans(boolq, published_dir):
    lines = (published_dir / "boolq_spans.jsonl").read_text().splitlines()
    assert len(lines) == 201
    for line in map(json.loads, lines):
        text = boolq.prompts[line.get("row", 0)].message(line["role"])
        assert published_words(text) == list(map(tuple, line["word"]))
        assert published_sentences(text) == list(map(tuple, line["sentence"]))


def test_the_published_rules_give_the_released_word_sample(boolq, published_dir):
    system = len(published_words(boolq.settings.system))
    total = sum(system + len(published_words(prompt.user)) for prompt in boolq.prompts.values())
    assert total == 476_154
    ablation = AblationSettings(unit="word", rules="published", scope="all", sample=10_000)
    ours = make_plan(boolq, ablation).segments
    index = ours["ordinal"] + np.where(ours["role"] == "user", system, 0)
    theirs = released(published_dir, "word", "llama3.1-70b-instruct")
    pairs = sorted(zip(theirs["prompt_idx"], theirs["seg_idx"], strict=True))
    assert len(pairs) == 10_000
    assert list(zip(ours["row"], index, strict=True)) == pairs


def test_the_published_rules_give_the_released_sentence_counts(boolq, data_dir, published_dir):
    def counts(model):
        return released(published_dir, "sentence", model).groupby("prompt_idx").n_segments.first()

    path = str(data_dir / "boolq_superglue.jsonl")
    titled = load_task(Presets().task("boolq", path=path, answer="label"))
    assert published_counts(titled, "user").tolist() == counts("qwen2.5-7b-instruct").tolist()

    # Three passages open with "U.S." or "A.D.". At the start of a line that is a list marker,
    # as in the released spans; the API models' counts are those of a one-line template.
    api = counts("llama3.1-70b-instruct")
    surplus = published_counts(boolq, "all") - api
    assert surplus[surplus != 0].to_dict() == {42: 1, 676: 1, 2345: 1}
    template = "Context: {passage}.\n\nQuestion: {question}."
    inline = load_task(Presets().task("boolq", path=boolq.settings.path, template=template))
    assert published_counts(inline, "all").tolist() == api.tolist()
