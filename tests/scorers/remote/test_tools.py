"""A conversation's own tools and reasoning reach each variant's request, or a note names them."""

import json
from dataclasses import replace

import pytest
from support.api_rig import LABELS, all_sdks, answer, codes
from support.api_servers import error

from jaxfid import Conversation, Edit, Job
from jaxfid.core import Message, ToolCall
from jaxfid.core.conversation import DEFINITION, Tool
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.remote.scorer import RemoteScorer

SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}}
POLICY = Tool("policy", "Looks up a rule. Use it first.", json.dumps(SCHEMA))
THOUGHT = "Code 7 would mean no."
MESSAGES = [
    Message("user", "Can I return paint?"),
    Message("assistant", "", (ToolCall("c1", "policy", '{"item": "paint"}'),), reasoning=THOUGHT),
    Message("tool", "code 7", tool_call_id="c1"),
]
AGENT = Conversation(MESSAGES, tools=[POLICY])
START = POLICY.text.index(" Use it")
SHORTER = Edit(DEFINITION, START, START + len(" Use it first."), turn=4)
WITHOUT = Edit(DEFINITION, 0, len(POLICY.text), turn=4, drops_turn=True)


def offered(call):
    """Each tool's name, description and schema."""
    tools = call.body.get("tools", [])
    if call.gemini and tools:
        tools = tools[0]["functionDeclarations"]
    return [list(tool.get("function", tool).values()) for tool in tools]


@all_sdks
def test_each_variant_is_sent_its_own_tools(rig):
    rig.run([Job(AGENT, (SHORTER, WITHOUT))], concurrency=1)
    assert list(map(offered, rig.calls)) == [
        [["policy", "Looks up a rule. Use it first.", SCHEMA]],
        [["policy", "Looks up a rule.", SCHEMA]],
        [],
    ]
    assert "tools" not in rig.calls[-1].body


@all_sdks
def test_a_model_that_writes_sees_them_too(rig):
    list(rig.scorer().generate([AGENT], 9))
    assert offered(rig.calls[0])[0][0] == "policy"


@all_sdks
def test_shared_tools_join_them_and_never_put_a_deleted_one_back(rig):
    shared = [{"name": "policy", "description": "Old."}, {"name": "route", "description": "New."}]
    rig.run([Job(AGENT)], tools=shared)
    assert [tool[1] for tool in offered(rig.calls[0])] == [POLICY.description, "New."]
    with pytest.raises(JaxfidError, match=r"Leave out api\.tools"):
        rig.run([Job(AGENT, (WITHOUT,))], tools=shared)


@pytest.mark.parametrize(
    ("rig", "is_sent"),
    [("openai", True), ("gemini", True), ("anthropic", False), ("azure", False)],
    indirect=["rig"],
)
def test_reasoning_is_sent_or_named(rig, is_sent):
    for _ in range(2):  # Also when every reply is stored.
        rig.run([Job(AGENT)])
        assert codes(rig.notes) == ([] if is_sent else ["not_sent"])
    assert (THOUGHT in json.dumps(rig.calls[0].body)) == is_sent
    assert is_sent or "reasoning, in 1 prompt" in rig.notes[0]


def test_a_server_that_refuses_reasoning_is_asked_once_with_it(rig):
    refusal = error(400, "'messages.1': property 'reasoning_content' is unsupported")
    rig.server.respond = lambda call: refusal if THOUGHT in str(call.body) else answer(call)
    for job in (Job(AGENT), Job(AGENT, (SHORTER,))):
        assert {score.status for score in rig.run([job], retries=0)} == {"ok"}
        assert codes(rig.notes) == ["not_sent"]
    assert len(rig.calls) == 1 + 2


def test_tools_are_quoted_once(rig):
    bare, whole = (Conversation(MESSAGES, tools=tools) for tools in ([], [POLICY]))
    less, more = (rig.scorer().quote([Job(prompt)], LABELS) for prompt in (bare, whole))
    added = more.input_tokens - less.input_tokens
    assert added == pytest.approx(len(json.dumps([POLICY.as_openai()])) / 4, abs=1)


def test_bare_text_shows_the_tools_or_refuses_them(rig):
    request = rig.scorer(continuation="echo").client.provider.scoring_request
    assert POLICY.text in request(AGENT.with_completion("No."), " ").body["prompt"]
    model, *others = rig.parts()
    raw = RemoteScorer(replace(model, template="raw"), *others)
    with pytest.raises(JaxfidError, match="no place for a tool"):
        raw.quote([Job(Conversation(MESSAGES[:1], tools=[POLICY]))], LABELS)
