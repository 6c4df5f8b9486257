"""Conversations, replies and options: from a file's cells to what a model is asked."""

import json

import pandas as pd
import pytest

from jaxfid.config.presets import CONF, Presets
from jaxfid.config.settings import AblationSettings, TaskSettings
from jaxfid.core import Conversation, Message, Prompt, Readout, ToolCall
from jaxfid.core.errors import JaxfidError
from jaxfid.data.plan import make_plan
from jaxfid.data.tasks import load_task, task_readout


def load(records=None, **settings):
    return load_task(TaskSettings(**{"labels": ["yes", "no"]} | settings), records)


def chat(*turns):
    roles = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


def logs(*conversations, **settings):
    return load([{"log": one} for one in conversations], messages="log", **settings)


def texts(prompt):
    return [f"{message.role[0]} {message.text}" for message in prompt.messages]


CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"n": 1.50}'}}
AGENT = [
    {"role": "developer", "content": 'Be "brief"; Zoë\'s rule.'},
    {"role": "user", "content": "Where is\nit?", "name": "ann"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "In transit."},
]


@pytest.mark.parametrize(
    "kind", ["python", "json", "jsonl", "parquet", "csv", "pandas_csv", "request"]
)
def test_a_conversation_is_the_same_from_every_source(kind, tmp_path):
    frame, path = pd.DataFrame({"id": ["a"], "log": [AGENT]}), tmp_path / "rows.csv"
    if kind == "json":
        (path := tmp_path / "row.json").write_text(json.dumps({"id": "a", "log": AGENT}))
    elif kind == "jsonl":
        frame.to_json(path := tmp_path / "rows.jsonl", orient="records", lines=True)
    elif kind == "parquet":
        frame.to_parquet(path := tmp_path / "rows.parquet")
    else:
        cell = {"csv": json.dumps(AGENT), "request": json.dumps({"messages": AGENT})}
        frame.assign(log=[cell.get(kind, AGENT)]).to_csv(path, index=False)
    task = load(frame if kind == "python" else None, path=str(path), messages="log", id="id")
    assert [message.as_openai() for message in task.prompts[0].messages] == AGENT
    assert (task.ids, task.notes) == ({0: "a"}, ())


def test_a_logged_prompt_shares_its_scores_with_the_same_template():
    logged = logs(chat("s Be brief.", "u Hi")).prompts[0]
    assert type(logged) is Prompt
    assert logged.key() == load(["Hi"], template="{text}", system="Be brief.").prompts[0].key()


def test_text_parts_are_joined_and_other_parts_refuse_their_row_alone():
    text = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    image = {"type": "image_url", "image_url": {"url": "data:" + "x" * 2_000_000}}
    task = logs(*([{"role": "user", "content": parts}] for parts in ([*text, image], text)), [])
    assert task.prompts == {1: Prompt(None, "One.\nTwo.")}
    assert "image_url" in task.skipped[0]
    assert task.skipped[2] == "empty cell in log"


def test_calls_without_ids_are_answered_in_order():
    calls = [{"function": {"name": name, "arguments": {"n": 1}}} for name in "fg"]
    results = [{"role": "tool", "content": one} for one in ({"type": "car"}, [1, 2])]
    prompt = logs([*chat("u Go"), {"role": "assistant", "tool_calls": calls}, *results]).prompts[0]
    first, second = prompt.messages[1].tool_calls
    assert first == ToolCall(first.id, "f", '{"n": 1}')
    assert first.id != second.id
    assert prompt.messages[2:] == (
        Message("tool", '{"type": "car"}', tool_call_id=first.id),
        Message("tool", "[1, 2]", tool_call_id=second.id),
    )


def test_a_logged_reply_is_never_shown_to_the_model():
    rows = chat("u Spam?", "a Yes"), chat("u Ham?")
    left_out, answer = logs(*rows), logs(*rows, answer="log")
    response = logs(*rows, response="log", labels=[])
    assert left_out.prompts == answer.prompts == {0: Prompt(None, "Spam?"), 1: Prompt(None, "Ham?")}
    assert [note.code for note in left_out.notes] == ["reply_left_out"]
    assert answer.answers == {0: "yes", 1: None}
    assert response.prompts == {0: Prompt(None, "Spam?", "Yes")}
    assert response.skipped == {1: "no response in log"}


def test_the_parts_of_a_conversation_come_in_order():
    settings = {"system": "New.", "turns": chat("u {x}", "a no"), "template": "Was it good?"}
    task = logs(chat("d Old.", "u Hi", "a Hello"), prefill='{"ok": ', **settings)
    assert texts(task.prompts[0]) == [
        "s New.",
        "u {x}",
        "a no",
        "u Hi",
        "a Hello",
        "u Was it good?",
    ]
    assert task.prompts[0].prefill == '{"ok": '
    assert [note.code for note in task.notes] == ["system_replaced"]


def test_few_shot_replies_in_yaml_stay_text(tmp_path):
    (tmp_path / "task").mkdir()
    turns = "".join(
        f"- {{role: {r}, content: {c}}}\n" for r, c in [("user", "007"), ("assistant", "yes")]
    )
    (tmp_path / "task/own.yaml").write_text(
        f"template: '{{text}}'\nlabels: [yes, no]\nturns:\n{turns}"
    )
    task = load_task(Presets([tmp_path, CONF]).task("own"), ["Hi"])
    assert texts(task.prompts[0]) == ["u 007", "a yes", "u Hi"]


def test_fields_follow_their_turns_under_another_system_prompt():
    task = load([{"q": "Hi", "why": "So."}], template="{q}", reasoning="why").with_system("New.")
    segments = make_plan(task, AblationSettings(scope="all")).segments
    assert segments[["turn", "text"]].to_numpy().tolist() == [[0, "New."], [1, "Hi"], [2, "So."]]
    assert segments["field"].fillna("").tolist() == ["", "q", "why"]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("Hello", "not a list of messages"),
        ('[{"role": "user", "content": "cut', "breaks at character 29"),
        ("[" * 5000, "not a list of messages"),
        ([{"who": "human", "value": "Hi"}], "has no role"),
        ([{"role": "usr", "content": "Hi"}], "Did you mean 'user'"),
        ([{"role": "user", "text": "Hi"}], "has no content"),
        ([{"role": "user", "content": {"a": 1}}], "neither text nor parts"),
        ([{"role": "assistant", "tool_calls": [{"id": "f"}]}], "tool call is not like"),
        ('[{"role": "user", "content": "\\ud800"}]', "surrogate"),
    ],
    ids=range(9),
)
def test_a_broken_conversation_is_named_and_left_out(cell, message):
    task = logs(chat("u Hi"), cell)
    assert list(task.prompts) == [0] and message in task.skipped[1]


def test_ids_may_be_blank_but_not_shared():
    rows = [{"text": str(row), "id": one} for row, one in enumerate(["007", " ", 7, "7 "])]
    task = load(rows, template="{text}", id="ID", limit=3)
    assert task.ids == {0: "007", 2: "7"}
    assert [note.code for note in task.notes] == ["no_id"] and task.notes[0].endswith(" 1.")
    with pytest.raises(JaxfidError, match=r"Rows 2 and 3 .* share the id '7'"):
        load(rows, template="{text}", id="id")


def test_a_responses_sentences_cover_all_of_it():
    response = "\nDr. Lee left. It rained.\n\n- one\n- two\n"
    task = load([{"q": "Why?", "r": response}], template="{q}", response="r")
    spans = make_plan(task, AblationSettings()).task.response_spans[0]
    assert [response[start:end] for start, end in spans] == [
        *("\nDr. Lee left. ", "It rained.\n\n", "- one\n", "- two\n")
    ]
    assert (task.settings.labels, task_readout(task.settings)) == ([], Readout(by_token=True))


def test_reasoning_is_ablated_and_its_cue_is_not():
    task = load([{"q": "Odd?", "why": "It is 3. So odd."}], template="{q}", reasoning="why")
    (job,) = make_plan(task, AblationSettings(scope="assistant")).jobs
    assert [job.prompt.edited(one).prefill for one in job.variants] == [
        *("It is 3. So odd.\n\nAnswer:", "So odd.\n\nAnswer:", "It is 3. \n\nAnswer:")
    ]


def test_generated_texts_give_the_prompts_of_given_ones():
    rows = [{"q": q, "why": "Think.", "r": "Fine."} for q in "abc"]
    task = load(rows, template="{q}", reasoning_model="m", response_model="n")
    assert make_plan(task, AblationSettings(scope="assistant", fields=["reasoning"])).edits == []
    assert (task.unwritten.model, task.unwritten.prompts[0]) == ("m", Prompt(None, "a"))
    task = task.with_written({0: "Think.", 1: "Think.", 2: " "}, cut_short={1})
    assert (task.unwritten.model, task.unwritten.prompts[0].prefill) == ("n", "Think.\n\n")
    task = task.with_written({0: "Fine.", 1: "Fine."})
    assert task.prompts == load(rows[:2], template="{q}", reasoning="why", response="r").prompts
    assert (task.unwritten, task.cut_short) == (None, {1})
    assert task.skipped == {2: "m wrote no reasoning"}
    assert task.notes[-1].code == "cut_short"


@pytest.mark.parametrize(
    ("answers", "values"),
    [
        (["dog", "ant"], []),
        ([1, 0], []),
        (["B", "a"], []),
        (["1.0", "0.0"], []),
        ([2, 1], ["1", "2", "3"]),
    ],
)
def test_an_answer_names_an_option_by_text_place_or_letter(answers, values):
    options = [["cat", "dog"], ["ant", "bee", "fly"]]
    rows = [{"q": "?", "o": o, "y": y} for o, y in zip(options, answers, strict=True)]
    task = load(rows, template="{q}", options="o", answer="y", answer_values=values, labels=[])
    assert task.prompts[1] == Conversation([("user", "?")], options=options[1])
    assert (task.answers, task.notes) == ({0: "option_1", 1: "option_0"}, ())
    assert task_readout(task.settings).labels == ("option_0", "option_1", "option_2")


def test_options_from_columns_and_answers_that_may_count_from_one():
    cells = [("x", "y", "", 1), ("x", "", "z", 1), ("x", "x", "", 1), ("x", "y", "z", 3)]
    rows = [dict(zip("abcn", line, strict=True)) for line in cells]
    settings = {"template": "{a}", "options": ["a", "b", "c"], "answer": "n", "labels": []}
    task = load(rows, limit=3, **settings)
    assert task.prompts[0].options == ("x", "y")
    assert task.skipped == {1: "an option is empty", 2: "two options are the same"}
    assert task.notes[0].code == "answers_from_zero"
    with pytest.raises(JaxfidError, match=r"Row 3 has the answer '3', .* task.answer_values"):
        load(rows, **settings)


def test_what_would_go_out_as_json_or_braces_gets_a_note():
    row = {"log": chat("u Hi"), "docs": [{"title": "A", "text": "B"}], "cite": "[1] says so"}
    task = load([row], template="{log} {docs} {cite}", labels=["{a}", "{b}"])
    assert task.prompts[0].user.startswith(json.dumps(row["log"]))
    assert [note.code for note in task.notes] == [
        "braced_labels",
        "conversation_as_json",
        "list_as_json",
    ]
    # The settings that they suggest are made from the data.
    advice = ["task.options=[a,b]", "task.messages=log", "task.item_template={title}: {text}"]
    assert all(one in note for one, note in zip(advice, task.notes, strict=True))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"response": "q", "response_model": "m"}, "task.response and task.response_model"),
        ({"reasoning": "q", "reasoning_model": "m"}, "task.reasoning and task.reasoning_model"),
        ({"response": "q", "options": "q"}, "task.response and task.options"),
        ({"response": "q", "readout": "choice"}, "task.response and task.readout=choice"),
        ({"options": "q"}, "task.options and task.labels"),
        ({"options": "q", "labels": []}, "not a list of texts"),
        ({"readout": "expected"}, "labels that are numbers"),
        ({"readout": "last_word", "prefill": "So"}, "last_word and task.prefill"),
        ({"messages": "log"}, "task.template would add another"),
        ({"turns": chat("u Hi")}, "must end with the assistant's"),
        ({"turns": chat("s Hi")}, "task.system"),
        ({"turns": [{"role": "assistant", "content": True}]}, "in quotes"),
        ({"item_template": "{item}"}, "needs a column of lists"),
        ({"item_template": {"title": None}}, "in quotes"),
        ({"item_template": "{rol}", "template": "{log}"}, "Did you mean 'role'"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(JaxfidError, match=message):
        load([{"q": "Hi there", "log": chat("u Hi")}], **{"template": "{q}"} | settings)
