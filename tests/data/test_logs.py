"""Logs as each vendor and tracing tool writes them."""

import json
import random
from dataclasses import replace

import pandas as pd
import pytest

from jaxfid.config.settings import AblationSettings, TaskSettings
from jaxfid.core import Conversation, Message, Prompt, ToolCall
from jaxfid.core.conversation import Tool
from jaxfid.core.errors import JaxfidError
from jaxfid.data.earlier import earlier_tasks
from jaxfid.data.messages import snake_case
from jaxfid.data.plan import make_plan
from jaxfid.data.tasks import holds_logs, load_task

SYSTEM, ASKED, THOUGHT = "You sell tea. Be brief.", "Is Assam in stock?", "I should look."
RESULT, REPLY = {"id": "t-7", "note": "Ten left.\nCall Zoë."}, "Yes. Ten are left."
ARGUMENTS = {"teaName": "Assam"}
SCHEMA = {"type": "object", "properties": {"teaName": {"type": "string", "maxLength": 20}}}
ABOUT = {"name": "stock", "description": "Counts the stock. It is slow."}
FUNCTION = ABOUT | {"parameters": SCHEMA}
ARGUMENTS_TEXT, RESULT_TEXT = json.dumps(ARGUMENTS), json.dumps(RESULT, ensure_ascii=False)
ID = "call00200"
EXPECTED = Conversation(
    [
        Message("system", SYSTEM),
        Message("user", ASKED),
        Message("assistant", "", (ToolCall(ID, "stock", ARGUMENTS_TEXT),), reasoning=THOUGHT),
        Message("tool", RESULT_TEXT, tool_call_id=ID),
    ],
    completion=REPLY,
    tools=[Tool(**ABOUT, parameters=json.dumps(SCHEMA))],
)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(role, *parts):
    return {"role": role, "parts": list(parts)}


def in_snake_case(value):
    if isinstance(value, dict):
        return {
            k if k in ("teaName", "maxLength") else snake_case(k): in_snake_case(v)
            for k, v in value.items()
        }
    return list(map(in_snake_case, value)) if isinstance(value, list) else value


CALL = {"id": ID, "type": "function", "function": {"name": "stock", "arguments": ARGUMENTS_TEXT}}
CHAT = {
    "model": "m",
    "tools": [{"type": "function", "function": FUNCTION}],
    "messages": [
        said("system", SYSTEM),
        said("user", ASKED),
        said("assistant", None, reasoning_content=THOUGHT, tool_calls=[CALL]),
        said("tool", RESULT_TEXT, tool_call_id=ID),
    ],
}
COMPLETION = {"model": "m-1", "choices": [{"message": said("assistant", REPLY, refusal=None)}]}
RESPONSES = {
    "model": "m",
    "instructions": SYSTEM,
    "tools": [{"type": "function", **FUNCTION}],
    "input": [
        said("user", [{"type": "input_text", "text": ASKED}], type="message"),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]},
        {"type": "function_call", "id": "fc_1", "call_id": ID, **CALL["function"]},
        {"type": "function_call_output", "call_id": ID, "output": RESULT_TEXT},
    ],
}
OUTPUT = [said("assistant", [{"type": "output_text", "text": REPLY}], type="message")]
ANTHROPIC = {
    "model": "m",
    "system": [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
    "tools": [ABOUT | {"input_schema": SCHEMA}],
    "messages": [
        said("user", ASKED),
        said(
            "assistant",
            [
                {"type": "thinking", "thinking": THOUGHT},
                {"type": "tool_use", "id": ID, "name": "stock", "input": ARGUMENTS},
            ],
        ),
        said("user", [{"type": "tool_result", "tool_use_id": ID, "content": RESULT_TEXT}]),
    ],
}
CITED = [{"type": "text", "text": REPLY[:8]}, {"type": "text", "text": REPLY[8:], "citations": [1]}]
CAPITALS = json.loads(json.dumps(FUNCTION).replace("object", "OBJECT").replace("string", "STRING"))
GEMINI = {
    "systemInstruction": {"parts": [{"text": SYSTEM}]},
    "tools": [{"functionDeclarations": [CAPITALS]}],
    "contents": [
        {"parts": [{"text": ASKED}]},
        parts(
            "model",
            {"text": THOUGHT, "thought": True},
            {"functionCall": {"name": "stock", "args": ARGUMENTS}},
        ),
        parts("user", {"functionResponse": {"name": "stock", "response": RESULT}}),
    ],
}
CANDIDATES = {"modelVersion": "m-1", "candidates": [{"content": parts("model", {"text": REPLY})}]}
GEMINI_SDK = {
    "contents": in_snake_case(GEMINI["contents"]),
    "config": {"system_instruction": SYSTEM, "tools": in_snake_case(GEMINI["tools"])},
}
BEDROCK = {
    "modelId": "m",
    "system": [{"text": SYSTEM}, {"cachePoint": {"type": "default"}}],
    "toolConfig": {
        "tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": SCHEMA}}}, {"cachePoint": {}}],
        "toolChoice": {"auto": {}},
    },
    "messages": [
        said("user", [{"text": ASKED}]),
        said(
            "assistant",
            [
                {"reasoningContent": {"reasoningText": {"text": THOUGHT}}},
                {"toolUse": {"toolUseId": ID, "name": "stock", "input": ARGUMENTS}},
            ],
        ),
        said("user", [{"toolResult": {"toolUseId": ID, "content": [{"json": RESULT}]}}]),
    ],
}
CONVERSED = {"modelId": "m-1", "output": {"message": said("assistant", [{"text": REPLY}])}}


def vercel(arguments, result):
    about = {"toolCallId": ID, "toolName": "stock"}
    call = {"type": "tool-call", **about, arguments: ARGUMENTS}
    request = {
        "system": SYSTEM,
        "tools": {"stock": {"description": ABOUT["description"], "inputSchema": SCHEMA}},
        "messages": [
            said("user", ASKED),
            said("assistant", [{"type": "reasoning", "text": THOUGHT}, call]),
            said("tool", [{"type": "tool-result", **about, **result}]),
        ],
    }
    reply = said("assistant", [{"type": "text", "text": REPLY}])
    return request, {"modelId": "m-1", "messages": [reply]}


PAIRS = {
    "bedrock": (BEDROCK, CONVERSED),
    "vercel_4": vercel("args", {"result": RESULT}),
    "vercel_5": vercel("input", {"output": {"type": "json", "value": RESULT}}),
    "chat": (CHAT, COMPLETION),
    "responses": (RESPONSES, {"model": "m-1", "object": "response", "output": OUTPUT}),
    "anthropic": (ANTHROPIC, said("assistant", CITED, type="message", model="m-1")),
    "gemini": (GEMINI, CANDIDATES),
    "gemini_sdk": (GEMINI_SDK, in_snake_case(CANDIDATES)),
}
SPAN = {
    "gen_ai.system": "openai",
    "gen_ai.request.model": "m",
    "gen_ai.response.model": "m-1",
}
OTEL = {
    "gen_ai.system_instructions": [{"type": "text", "content": SYSTEM}],
    "gen_ai.tool.definitions": RESPONSES["tools"],
    "gen_ai.input.messages": [
        parts("user", {"type": "text", "content": ASKED}),
        parts(
            "assistant",
            {"type": "reasoning", "content": THOUGHT},
            {"type": "tool_call", "id": ID, "name": "stock", "arguments": ARGUMENTS},
        ),
        parts("tool", {"type": "tool_call_response", "id": ID, "response": RESULT}),
    ],
    "gen_ai.output.messages": [parts("assistant", {"type": "text", "content": REPLY})],
}
AS_STRINGS = SPAN | {key: json.dumps(value) for key, value in OTEL.items()}
INDEXED = SPAN | {
    **{
        f"gen_ai.prompt.{turn}.{key}": value
        for turn, message in enumerate(CHAT["messages"])
        for key, value in message.items()
        if isinstance(value, str)
    },
    "gen_ai.prompt.2.tool_calls.0.name": "stock",
    "gen_ai.prompt.2.tool_calls.0.arguments": ARGUMENTS_TEXT,
    **{f"llm.request.functions.0.{key}": value for key, value in ABOUT.items()},
    "llm.request.functions.0.parameters": json.dumps(SCHEMA),
    "gen_ai.completion.0.role": "assistant",
    "gen_ai.completion.0.content": REPLY,
}
SHAREGPT = {
    "model": "m-1",
    "system": SYSTEM,
    "tools": json.dumps([FUNCTION]),
    "conversations": [
        {"from": "human", "value": ASKED},
        {
            "from": "function_call",
            "value": json.dumps({"name": "stock", "arguments": ARGUMENTS}),
            "reasoning": THOUGHT,
        },
        {"from": "observation", "value": RESULT_TEXT},
        {"from": "gpt", "value": REPLY},
    ],
}


def serialised(kind, content, **more):
    place = ["langchain", "schema", "messages", f"{kind}Message"]
    return {"lc": 1, "type": "constructor", "id": place, "kwargs": {"content": content, **more}}


CHAIN = [
    serialised("System", SYSTEM),
    serialised("Human", ASKED),
    serialised(
        "AI",
        "",
        tool_calls=[{"name": "stock", "args": ARGUMENTS, "id": ID, "type": "tool_call"}],
        additional_kwargs={"reasoning_content": THOUGHT, "refusal": None},
    ),
    serialised("Tool", RESULT_TEXT, tool_call_id=ID, status="success"),
]
LANGSMITH = {
    "inputs": {"messages": [CHAIN]},
    "outputs": {
        "generations": [[{"text": REPLY, "message": serialised("AI", REPLY, tool_calls=[])}]],
        "llm_output": {"model_name": "m-1"},
    },
    "extra": {"invocation_params": {"model": "m", "tools": CHAT["tools"]}},
}
CHAIN_AS_DICTS = [
    {"type": message["id"][-1].removesuffix("Message").lower(), "data": message["kwargs"]}
    for message in [*CHAIN, serialised("AI", REPLY)]
]
INFERENCE_MESSAGES = [
    {"message.role": "system", "message.content": SYSTEM},
    {
        "message.role": "user",
        "message.contents": [{"message_content.type": "text", "message_content.text": ASKED}],
    },
    {
        "message.role": "assistant",
        "message.reasoning": THOUGHT,
        "message.tool_calls": [
            {"tool_call.function.name": "stock", "tool_call.function.arguments": ARGUMENTS_TEXT}
        ],
    },
    {"message.role": "tool", "message.content": RESULT_TEXT},
]
OPENINFERENCE = {
    "llm.system": "openai",
    "llm.model_name": "m-1",
    "llm.input_messages": INFERENCE_MESSAGES,
    "llm.tools": [{"tool.json_schema": json.dumps(CHAT["tools"][0])}],
    "llm.output_messages": [{"message": said("assistant", REPLY)}],
}


def flattened(value, name=""):
    if isinstance(value, str):
        return {name[1:]: value}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in pairs for k, v in flattened(item, f"{name}.{key}").items()}


LOGS = {
    **{name: {"request": request, "response": reply} for name, (request, reply) in PAIRS.items()},
    "appended": CHAT | {"model": "m-1", "messages": [*CHAT["messages"], said("assistant", REPLY)]},
    "bare_text": {"input": CHAT, "output": REPLY, "response.model": "m-1"},
    "otel": {"attributes": SPAN | OTEL},
    "otel_strings": AS_STRINGS,
    "otlp": {
        "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in AS_STRINGS.items()]
    },
    "indexed": {"attributes": INDEXED},
    "sharegpt": SHAREGPT,
    "langsmith": LANGSMITH,
    "langchain": {"model": "m-1", "tools": CHAT["tools"], "messages": CHAIN_AS_DICTS},
    "openinference": {"attributes": OPENINFERENCE},
    "openinference_flat": {"attributes": flattened(OPENINFERENCE)},
    "system_among_parameters": {
        "model": "m-1",
        "prompt": {"id": "cm4", "name": "tea", "version": 3},
        "input": ANTHROPIC["messages"],
        "modelParameters": {"system": SYSTEM, "tools": ANTHROPIC["tools"]},
        "output": REPLY,
        "evaluation": said("assistant", "Score: 4"),
    },
}


def load(*rows, **settings):
    return load_task(TaskSettings(**settings), rows or None)


def codes(task):
    return [note.code for note in task.notes if note.code != "repeated_prompts"]


@pytest.mark.parametrize("ending", ["jsonl", "json", "csv"])
@pytest.mark.parametrize("name", LOGS)
def test_each_format_gives_the_same_conversation_and_segments(name, ending, tmp_path):
    path = tmp_path / f"log.{ending}"
    if ending == "csv":
        pd.DataFrame([LOGS[name]]).to_csv(path, index=False)
    else:
        path.write_text(json.dumps(LOGS[name], indent=2 if ending == "json" else None))
    task = load(path=str(path))
    assert (task.prompts, task.logs[0].model, codes(task)) == ({0: EXPECTED}, "m-1", [])
    segments = make_plan(task, AblationSettings(unit="auto", scope="all")).segments
    assert segments[["text", "block"]].fillna("").to_numpy().tolist() == [
        *(["You sell tea. ", ""], ["Be brief.", ""], [ASKED, ""], ["Assam", "stock"]),
        *(["Ten left.\\n", "t-7"], ["Call Zoë.", "t-7"]),
        *(["Counts the stock. ", "stock"], ["It is slow.", "stock"]),
    ]


@pytest.mark.parametrize("seed", range(60))
def test_any_wrapping_is_seen_through(seed):
    rng = random.Random(seed)

    def wrapped(value):
        for _ in range(rng.randint(0, 2)):
            key = rng.choice(["body", "data", "kwargs", "payload", "raw"])
            value = {key: json.dumps(value) if rng.random() < 0.4 else value, "ms": 3}
        return value

    first, second = rng.choice([("request", "response"), ("inputs", "outputs"), ("a", "b")])
    request, response = rng.choice(list(PAIRS.values()))
    noise = {"meta": {"system": "prod", "tools": ["x"], "users": [{"role": "admin"}]}}
    noise["expected"] = said("assistant", "No.")
    assert load(wrapped(noise | {first: wrapped(request), second: wrapped(response)})).prompts == {
        0: EXPECTED
    }


@pytest.mark.parametrize("name", PAIRS)
def test_columns_may_name_the_request_or_its_messages_and_the_response(name):
    key = next(key for key in ("messages", "input", "contents") if key in PAIRS[name][0])
    for messages in ("request", f"request.{key}"):
        task = load(LOGS[name], messages=messages, response="response")
        assert task.prompts == {0: EXPECTED}
    asked = load(PAIRS[name][0], labels=["yes", "no"])
    assert asked.prompts == {0: EXPECTED.with_completion(None)}


@pytest.mark.parametrize("shape", ["list", "object", "lines", "conversation", "conversations"])
def test_a_file_holds_one_call_or_many(shape, tmp_path):
    chat, path = [said("user", "Hi"), said("assistant", "Ho")], tmp_path / "log.json"
    calls = [{"messages": chat}] * 2
    whole = {"list": calls, "object": {"data": calls}, "conversation": chat}.get(shape, [chat] * 2)
    path.write_text("\n".join(map(json.dumps, whole if shape == "lines" else [whole])))
    rows = 1 if shape == "conversation" else 2
    assert [*load(path=str(path)).prompts.values()] == [Prompt(None, "Hi", "Ho")] * rows


def test_json_that_a_user_or_a_model_wrote_stays_text():
    text = '{"type": "api_call", "reply": "No", "parts": [{"sku": 1}]}'
    row = {"model": "m", "instructions": text, "input": text, "output": text}
    assert load(row).prompts == {0: Prompt(text, text, text)}
    assert load(row, template="{model}", response="output").prompts == {0: Prompt(None, "m", text)}


def test_a_request_that_starts_the_reply_keeps_its_prefill():
    request = {"messages": [said("user", "Hi"), said("assistant", "Well,")]}
    task = load({"request": request, "response": said("assistant", " ho.")})
    assert task.prompts[0] == Conversation([("user", "Hi")], "Well,", " ho.")
    twice = load(request | {"response": said("assistant", "Well,")})
    assert twice.prompts[0] == Prompt(None, "Hi", "Well,")


@pytest.mark.parametrize("key", ["input", "question", "message"])
def test_a_question_beside_a_history_follows_it(key):
    history = [said("user", "Hi"), said("assistant", "Ho")]
    expected = Conversation([("user", "Hi"), ("assistant", "Ho"), ("user", "Tea?")], "", "Yes.")
    for logged in (history, [*history, said("user", "Tea?")]):
        row = {key: "Tea?", "chat_history": logged, "model_output": "Yes."}
        assert load(row).prompts == {0: expected}


def test_of_a_question_and_the_prompt_that_it_fills_the_prompt_is_read():
    row = {"model": "m", "input": "Tea?", "prompt": "Be brief. Tea?", "output": "Yes."}
    assert load(row).prompts == {0: Prompt(None, "Be brief. Tea?", "Yes.")}


def test_the_parts_of_geminis_reply_are_one_text():
    reply = {"candidates": [{"content": parts("model", {"text": "Ten a"}, {"text": "re left."})}]}
    assert load({"request": GEMINI, "response": reply}).prompts[0].completion == "Ten are left."


@pytest.mark.parametrize("text", ["Tea is sold by the pound.", "Чай продаётся у нас на вес."])
def test_a_copy_of_what_the_messages_hold_is_not_missed(text):
    for content in (f"Given:\n{text}", json.dumps({"hit": text})):
        assert not load(asking(content, documents=[{"id": 1, "text": text}])).notes
    assert "documents" in load(asking(documents=[{"id": 1, "text": text}])).notes[0]


def test_an_output_may_repeat_the_history():
    history = [said("system", "Be brief."), said("user", "Hi")]
    row = {"inputs": history, "outputs": [*history, said("assistant", "Ho")], "system_prompt": "v3"}
    assert load(row).prompts == {0: Prompt("Be brief.", "Hi", "Ho")}


def test_the_replys_own_reasoning_is_named_or_used():
    row = {"messages": [said("user", "Hi"), said("assistant", "Ho", reasoning_content="Hm.")]}
    assert codes(load(row)) == ["reply_reasoning_left_out"]
    assert load(row, reasoning="*").prompts[0].prefill == "Hm.\n\n"


def test_a_logged_call_is_there_to_be_explained():
    row = CHAT | {"messages": CHAT["messages"][:3]}
    assert load(row, labels=["a", "b"]).logs[0].reply == EXPECTED.messages[2]
    with pytest.raises(JaxfidError, match="only a call of stock"):
        load(row)


def test_of_an_agents_calls_the_last_is_read_with_its_own_response():
    first = {"request": {"system": "Old.", "messages": [said("user", "Hi")]}, "response": "Ho"}
    task = load({"spans": [first, LOGS["chat"]]})
    assert task.prompts == {0: EXPECTED}
    assert "other conversations" in task.notes[0]


def test_a_text_document_is_carried_with_its_title():
    document = {
        "type": "document",
        "title": "Tea",
        "source": {"type": "text", "data": "It is hot."},
    }
    task = load([said("user", [document]), said("assistant", "Hot.")])
    assert task.prompts[0].user == '<document title="Tea">\nIt is hot.\n</document>'


def asking(*content, **more):
    return {"messages": [said("user", list(content) or "Hi"), said("assistant", "Ho")], **more}


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (asking(tools=[{"type": "web_search"}]), "the tool web_search"),
        (asking(tools=[{"googleSearch": {}}]), "the tool google_search"),
        (asking(tools=[{"type": "bash_20250124", "name": "bash"}]), "the tool bash"),
        (asking(tools=[{"name": "search", "ms": 30, "result": "None"}]), "the tool search"),
        (asking(toolConfig={"functionCallingConfig": {"mode": "ANY"}}), "tool_config"),
        (asking(toolConfig={"toolChoice": {"any": {}}}), "tool_config"),
        (asking({"toolResult": {"content": [{"text": "No"}], "status": "error"}}, "Hi"), "error"),
        (asking("Hi", {"reasoningContent": {"redactedContent": "x"}}), "encrypted reasoning"),
        ([said("user", "Hi", attachments=[{"url": "a"}]), said("assistant", "Ho")], "attachments"),
        (asking(data_sources=[{"type": "azure_search"}]), "data_sources"),
        (asking(metadata={"system": "You are a seller of tea."}), "row's system"),
        ({"model": "m", "prompt": "What?", "images": ["iVBO"], "response": "Tea"}, "images"),
        ({"model": "m", "input": "Hi", "context": "Tea is sold here.", "output": "Ho"}, "context"),
        (asking(response_format={"type": "json_object"}), "format"),
        (asking("Hi", {"type": "redacted_thinking", "data": "x"}), "encrypted reasoning"),
        (asking({"text": "Hi", "thoughtSignature": "x"}), "encrypted reasoning"),
    ],
)
def test_what_cannot_be_carried_is_named(row, named):
    (note,) = load(row).notes
    assert note.code == "log_left_out" and named in note


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (asking({"type": "image", "source": {"data": "x"}}), "image"),
        (asking({"inlineData": {"data": "x"}}), "inline_data"),
        (asking({"type": "tool_result", "content": [{"type": "image", "source": {}}]}), "image"),
        (asking("\ud800"), "surrogate"),
        (asking(previous_response_id="r"), "previous_response_id"),
        ({"request": CHAT, "response": {"error": {"message": "Busy"}}}, "no logged reply"),
        (asking(response=[{"choices": [{"delta": said("assistant", "H")}]}]), "chunks"),
        (asking(response=[{"message": said("assistant", "H"), "done": False}]), "chunks"),
        ({"model": "m", "input": "Hi", "prompt": {"id": "pmpt_1"}, "output": "Ho"}, "its prompt"),
        ('"role": "user",', "not valid JSON"),
        (json.dumps(asking()) + '{"messages": [', "not valid JSON"),
        ({"level": "info"}, "no conversation"),
        ('{"messages": [{"role": "us', "not valid JSON"),
        ('{"a": 1, "a": 2}', "two fields"),
        ('{"a": ' + "[" * 40 + "]" * 40 + "}", "nested"),
    ],
    ids=range(15),
)
@pytest.mark.parametrize("place", [0, 1])
def test_one_odd_row_costs_one_row(line, reason, place, tmp_path):
    lines = [json.dumps(asking())] * 2
    lines.insert(place, line if isinstance(line, str) else json.dumps(line))
    (path := tmp_path / "log.jsonl").write_text("\n".join(lines))
    task = load(path=str(path))
    assert len(task.prompts) == 2 and reason in task.skipped[place]


HIDDEN = {"hidden": "Unheard of"}
UNKNOWN_PARTS = [
    {"type": "hologram", **HIDDEN},
    {"hologram": HIDDEN},
    {"text": "Hi", "hologram": HIDDEN},
    {"type": "tool-stock", "toolCallId": "c", "output": HIDDEN},
    {"type": "document", "source": HIDDEN},
    {"type": "text", **HIDDEN},
    HIDDEN,
    [HIDDEN],
]
PLACES = {
    **{role: lambda given, role=role: said(role, given) for role in ("system", "user", "tool")},
    "assistant": lambda given: said("assistant", given),
    "parts": lambda given: parts("user", *given),
    "parts_beside_a_copy": lambda given: said("assistant", "Hi", parts=given),
    "reasoning": lambda given: said("assistant", "Hi", reasoning=given),
    "anthropic": lambda given: said("user", [{"type": "tool_result", "content": given}]),
    "bedrock": lambda given: said("user", [{"toolResult": {"content": given}}]),
    "vercel": lambda given: said(
        "tool",
        [{"type": "tool-result", "toolName": "f", "output": {"type": "content", "value": given}}],
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_an_unknown_part_reaches_the_model_or_refuses_its_row(place):
    for part in UNKNOWN_PARTS:
        message = PLACES[place]([{"type": "text", "text": "Hi"}, part])
        task = load(asking(), [message, *asking()["messages"]])
        assert list(task.skipped) == [1] and "part" in task.skipped[1]
        task = load(asking(), [PLACES[place]([part]), *asking()["messages"]])
        assert 1 in task.skipped or "Unheard of" in repr(task.prompts[1]), part


def test_every_call_is_read_once_wherever_a_message_has_it():
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    calls = [{"id": name, "name": "f", "args": {}} for name in "ab"]
    for message in (
        said("assistant", [use], tool_calls=calls),
        said("assistant", "", tool_calls=[], additional_kwargs={"tool_calls": calls}),
    ):
        read = load([message, *asking()["messages"]]).prompts[0].messages[0]
        assert [call.id for call in read.tool_calls] == ["a", "b"]
    assert "user's has tool calls" in load(asking(), asking(use)).skipped[1]


@pytest.mark.parametrize("more", [{}, {"type": "text"}])
def test_a_part_that_is_marked_as_a_thought_is_no_part_of_the_reply(more):
    thoughts = [{"text": THOUGHT, "thought": True}, {"thought": True, "thoughtSignature": "x"}]
    for thought, reasoning in zip(thoughts, [THOUGHT, ""], strict=True):
        log = load([said("user", "Hi"), parts("model", thought | more, {"text": REPLY})]).logs[0]
        assert (log.reply.text, log.reply.reasoning) == (REPLY, reasoning)


def test_geminis_calls_and_results_may_name_their_type_too():
    def history(is_typed):
        def part(kind, **fields):
            return {kind: {"name": "stock", **fields}} | ({"type": kind} if is_typed else {})

        call = parts("model", part("function_call", args=ARGUMENTS))
        result = parts("user", part("function_response", response={"output": "Ten left."}))
        return load([said("user", "Hi"), call, result, said("assistant", "Ho")]).prompts[0]

    assert history(True) == history(False) and history(True).messages[-1].text == "Ten left."


def test_a_result_within_the_reply_is_context_and_not_the_reply():
    request, _ = PAIRS["vercel_5"]
    _, call, result = request["messages"]
    reply = said("assistant", [*call["content"], *result["content"], REPLY])
    row = {"request": request | {"messages": [said("user", ASKED)]}, "response": reply}
    assert load(row).prompts == {0: EXPECTED}


def test_a_file_that_is_mostly_broken_is_one_error(tmp_path):
    row = {"text": "Tea?", "tags": ["hot", "black"]}
    (path := tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n{json.dumps(row, indent=1)}")
    with pytest.raises(JaxfidError, match=r"Most rows of .* Row 1: Line 2 of .* not valid JSON"):
        load(path=str(path), template="{text}", labels=["a", "b"])


def damaged(value, rng):
    if rng.random() < 0.04:
        return rng.choice([None, 1, True, "", "x", "[ ]", "{}", [], [[]], {}, [None], {"a": {}}])
    if isinstance(value, dict):
        return {key: damaged(item, rng) for key, item in value.items() if rng.random() > 0.02}
    return [damaged(item, rng) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("name", LOGS)
def test_no_damage_to_a_row_stops_the_others(name):
    rng = random.Random(name)
    task = load(LOGS[name], *(damaged(LOGS[name], rng) for _ in range(150)))
    assert task.prompts[0] == EXPECTED
    assert task.skipped and len(task.prompts) + len(task.skipped) == 151
    assert make_plan(task, AblationSettings(unit="auto", scope="all")).edits


def test_a_log_names_its_own_rows():
    assert load(asking(id=1, trace_id="a"), asking(id=1, trace_id="b")).ids == {0: "a", 1: "b"}


def test_rows_that_are_no_logs_still_ask_for_a_template():
    with pytest.raises(JaxfidError, match=r"task\.template must name"):
        load({"body": "Hi"}, labels=["a", "b"])
    assert holds_logs(TaskSettings(), [asking()])
    assert not holds_logs(TaskSettings(), [asking(text="Hi")])


def test_a_column_with_another_use_is_no_system_prompt():
    settings = TaskSettings(messages="messages", response="messages")
    assert load_task(settings, [asking(system="Linux")], ["system"]).prompts[0].system is None


def test_logs_can_be_read_as_version_one_one_read_them():
    rows = [CHAT | {"system": "Beside."}, ANTHROPIC, PAIRS["vercel_5"][0]]
    task = load(*rows, messages="messages", labels=["a", "b"])
    earlier, _ = next(earlier_tasks(task, AblationSettings()))
    messages = [replace(message, reasoning="") for message in EXPECTED.messages]
    assert earlier.prompts == {0: Conversation(messages)}
