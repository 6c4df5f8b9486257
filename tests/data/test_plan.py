"""Segments that follow a prompt's lines, turns, fields and items."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxfid.config.settings import AblationSettings, TaskSettings
from jaxfid.core import Edit, variant_edits
from jaxfid.core.errors import JaxfidError
from jaxfid.data.plan import make_plan
from jaxfid.data.tasks import load_task

DOCS = [{"title": "Post", "text": "We ship. It is {free}."}, {"title": "Pay", "text": "Use cash"}]
RAG = {
    "template": "Read these.\n{docs}\nQ: {q} Be brief.",
    "item_template": "[{number}] {title}: {text}",
}
LOG = [
    {"role": role, "content": text}
    for role, text in [
        ("developer", "Sort."),
        ("user", "One. Two."),
        ("assistant", "yes"),
        ("user", "Three. Four."),
    ]
]


def plan_of(row, task, segmenter=None, **ablation):
    chosen = AblationSettings(**ablation)
    loaded = load_task(TaskSettings(labels=["yes", "no"], **task), [row], unit=chosen.unit)
    return make_plan(loaded, chosen, segmenter)


def rag(task=RAG, **ablation):
    return plan_of({"docs": DOCS, "q": "Why? How?", "log": LOG}, task, **ablation)


def edited(plan):
    return [plan.task.prompts[0].edited(variant) for variant in plan.design.variants]


FIRST, SECOND = "[1] Post: We ship. It is {free}.", "[2] Pay: Use cash"


@pytest.mark.parametrize(
    ("ablation", "expected"),
    [
        ({"unit": "item"}, [(FIRST, "docs", 0), (SECOND, "docs", 1)]),
        ({"unit": "field"}, [(f"{FIRST}\n\n{SECOND}", "docs", 0), ("Why? How?", "q", -1)]),
        ({"unit": "line", "fields": ["Docs"]}, [(FIRST, "docs", 0), (SECOND, "docs", 1)]),
        ({"fields": ["q"]}, [("Why? ", "q", -1), ("How?", "q", -1)]),
        (
            {"fields": ["docs.text"]},
            [
                ("We ship. ", "docs.text", 0),
                ("It is {free}.", "docs.text", 0),
                ("Use cash", "docs.text", 1),
            ],
        ),
        (
            {"unit": "line"},
            [
                *(("Read these.\n", "", -1), (f"{FIRST}\n", "docs", 0)),
                *((f"{SECOND}\n", "docs", 1), ("Q: Why? How? Be brief.", "q", -1)),
            ],
        ),
    ],
)
def test_each_unit_knows_its_field_and_item(ablation, expected):
    plan = rag(**ablation)
    message, segments = plan.task.prompts[0].user, plan.segments.fillna({"field": "", "item": -1})
    assert message == f"Read these.\n{FIRST}\n\n{SECOND}\nQ: Why? How? Be brief."
    assert list(segments[["text", "field", "item"]].itertuples(index=False)) == expected
    assert [message[one.start : one.end] for one in plan.edits] == segments["text"].tolist()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    lists=st.lists(
        st.lists(st.sampled_from(["a", "b, c", "{x}\n"]), min_size=1, max_size=4),
        min_size=2,
        max_size=2,
    ),
    separator=st.sampled_from([", ", "\n\n", ""]),
    method=st.sampled_from(["leave_one_out", "subsets"]),
)
def test_a_list_reads_as_if_it_never_held_the_deleted_items(lists, separator, method):
    row, task = (
        dict(zip("pq", lists, strict=True)),
        {"template": "<{p}|{q}>", "item_separator": separator},
    )
    plan = plan_of(row, task, unit="item", method=method)
    for variant, prompt in zip(plan.design.variants, edited(plan), strict=True):
        kept = {"p": [], "q": []}
        for one in plan.segments.itertuples():
            if not any(e.start <= one.start and one.end <= e.end for e in variant_edits(variant)):
                kept[one.field].append(row[one.field][one.item])
        assert prompt.user == f"<{separator.join(kept['p'])}|{separator.join(kept['q'])}>"


def test_items_need_no_template_and_can_be_replaced():
    plan = rag({"template": "{docs}"}, unit="item", replacement="...")
    assert edited(plan)[0].user == "...\n\ntitle: Pay\ntext: Use cash"
    assert plan.task.notes == ()


def test_each_list_may_have_a_template_of_its_own():
    task = {"template": "{a}/{b}", "item_template": {"a": "{meta.id}", "b": "-{item}"}}
    plan = plan_of({"a": [{"meta": {"id": 7}}, {}], "b": '["x", 1.50]'}, task, unit="item")
    assert plan.task.prompts[0].user == "7\n\n/-x\n\n-1.50"
    assert [note.code for note in plan.task.notes] == ["empty_cell"]


def test_numpys_spelling_of_a_list_is_not_read_as_one_item():
    with pytest.raises(JaxfidError, match=r"Row 0 .* not a list in JSON"):
        plan_of({"a": "['x' 'y']"}, {"template": "{a}", "item_template": {"a": "{item}"}})


@pytest.mark.parametrize(
    ("scope", "expected"),
    [
        ("user", [(1, 0, 4), (1, 1, 4), (3, 2, 4), (3, 3, 4)]),
        ("last_user", [(3, 0, 2), (3, 1, 2)]),
        ("system", [(0, 0, 1)]),
        ("assistant", [(2, 0, 2), (4, 1, 2)]),
    ],
)
def test_scopes_and_the_numbering_within_a_role(scope, expected):
    segments = rag({"messages": "log", "prefill": "So"}, scope=scope).segments
    assert list(segments[["turn", "ordinal", "count"]].itertuples(index=False)) == expected


def test_a_deleted_turn_is_gone():
    plan = rag({"messages": "log"}, unit="turn", scope="all")
    assert plan.segments["text"].tolist() == [message["content"] for message in LOG]
    assert [message.text for message in edited(plan)[2].messages] == [
        *("Sort.", "One. Two.\n\nThree. Four.")
    ]


SENT = {"to": "ann@example.com", "copies": 2, "body": "Tea is ready. Come."}


def agent(text="On it.", **ablation):
    calls = [("send", SENT), ("ping", {}), ("find", {"query": "tea"})]
    calls = [{"id": name, "name": name, "arguments": arguments} for name, arguments in calls]
    log = [LOG[1], {"role": "assistant", "content": text, "tool_calls": calls}, LOG[3]]
    return plan_of({"log": log}, {"messages": "log"}, scope="assistant", **ablation)


def arguments_in(prompt):
    return [json.loads(call.arguments) for call in prompt.messages[1].tool_calls]


@pytest.mark.parametrize("text", ["On it.", ""])
@pytest.mark.parametrize("more", [{}, {"replacement": '"'}, {"fields": ["log"]}])
def test_the_arguments_of_earlier_calls_are_segments(text, more):
    plan, found = agent(text, unit="auto", **more), {"query": "tea"}
    assert plan.segments["block"].dropna().tolist() == ["send"] * 4 + ["find"]
    assert set(plan.segments["field"]) == {"log"}
    prompts = edited(plan)[bool(text) :]
    assert {prompt.messages[1].text for prompt in prompts} == {text}
    assert list(map(arguments_in, prompts)) == [
        [{"copies": 2, "body": SENT["body"]}, {}, found],
        [{"to": SENT["to"], "body": SENT["body"]}, {}, found],
        [SENT | {"body": "Come."}, {}, found],
        [SENT | {"body": "Tea is ready. "}, {}, found],
        [SENT, {}, {"query": ""}],
    ]


@pytest.mark.parametrize("unit", ["auto", "block"])
def test_arguments_stay_json_under_any_set_of_deletions(unit):
    plan = agent(unit=unit, method="subsets")
    prompts = edited(plan)
    assert len({prompt.key() for prompt in prompts}) == 2 ** len(plan.edits) - 1 > 7
    assert all(len(arguments_in(prompt)) == 3 for prompt in prompts)


@pytest.mark.parametrize(
    "ablation", [{}, {"unit": "turn"}, {"unit": "auto", "segmenter": lambda text: [(0, len(text))]}]
)
def test_other_units_leave_calls_alone(ablation):
    plan = agent(**ablation)
    assert plan.segments["text"].tolist() == ["On it."]
    with pytest.raises(JaxfidError, match="needs the assistant's turns"):
        agent("", **ablation)
    with pytest.raises(JaxfidError, match="neither in a message's text"):
        plan.task.prompts[0].edited(Edit("assistant", 3, 12))


def test_fields_leave_the_few_shot_turns_alone():
    plan = rag({"template": "Q: {q}", "turns": LOG[1:3]}, fields=["q"], unit="word")
    assert [one.user for one in edited(plan)] == ["Q:  How?", "Q: Why?"]


@pytest.mark.parametrize(
    ("task", "ablation", "message"),
    [
        (RAG, {"fields": ["doc"]}, "Did you mean 'docs'"),
        (RAG, {"fields": ["q"], "unit": "item"}, r"No whole item of ablation.fields=\[q\]"),
        (RAG, {"fields": ["q"], "unit": "turn"}, "No whole turn"),
        (RAG, {"scope": "assistant"}, "needs the assistant's turns"),
        (RAG, {"unit": "item", "segmenter": str.split}, "cannot go together"),
        (RAG, {"method": "subsets", "sample": 5}, "cannot go together"),
        ({"template": "{q}"}, {"unit": "item"}, "needs a column of lists"),
        ({"messages": "log"}, {"unit": "field"}, "No whole field"),
        ({"messages": "log", "reasoning": "q"}, {"fields": ["q"]}, "outside ablation.scope=user"),
    ],
)
def test_settings_that_would_edit_nothing_are_refused(task, ablation, message):
    with pytest.raises(JaxfidError, match=message):
        rag(task, **ablation)


def test_an_item_that_no_prompt_can_hold_costs_one_row():
    rows = [{"docs": '["Tea."]'}, {"docs": '["Half \\ud83d"]'}]
    task = load_task(
        TaskSettings(template="{docs}", labels=["a", "b"], item_template="{item}"), rows
    )
    assert list(task.prompts) == [0] and "surrogate" in task.skipped[1]
