"""Models that give only text, through the real SDKs, against loopback servers."""

import json
import sys
from contextlib import suppress

import numpy as np
import pytest
from scipy.stats import chisquare
from support.api_models import QUEUES, chances, text_alone
from support.api_rig import LABELS, all_sdks, both_sdks, codes, jobs
from support.api_servers import KEY, ApiServer, Reply, error

from jaxfid.config.api import ApiSettings
from jaxfid.config.model import ModelSettings
from jaxfid.core import Conversation, Job, Message, Prompt, Readout, ToolCall
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.remote.address import Address

SAMPLED = {"readout": "sample", "samples": 8, "reply_tokens": None}
PRICES = {"input_price": 1.0, "output_price": 10.0}
SCHEMA = {"type": "object", "properties": {"queue": {"enum": list(QUEUES)}}}
TOOL = {"type": "function", "function": {"name": "route", "parameters": SCHEMA}}

only_anthropic = pytest.mark.parametrize("rig", ["anthropic"], indirect=True)


def sample(rig, work, readout=LABELS, /, **settings):
    return rig.run(work, readout, **SAMPLED | settings)


def counts(score):
    return [*map(int, score.values["label_counts"]), int(score.values["unlabelled"][0])]


def saying(*texts):
    """Gives the texts in turn, over all calls."""
    said = iter(texts * 1000)
    return lambda call: call.several([call.text(next(said)) for _ in range(call.choices)])


def drawn(rig):
    return sum(call.choices for call in rig.calls)


@all_sdks
def test_replies_are_counted_and_a_larger_number_draws_only_the_new_ones(rig):
    rig.server.respond = saying("Yes.", "**no**", "I think so.\n\nAnswer: yes", "Who knows")
    (score,) = sample(rig, jobs(1), concurrency=1)
    assert (counts(score), score.note) == ([4, 2, 2], "'Who knows'")
    assert len(rig.calls) == (8 if rig.service == "anthropic" else 1)
    assert not any(call.top_k for call in rig.calls)
    assert "log_probs" not in score.values and score.served.version == "m-1"

    rig.server.respond = saying("no")
    for samples, expected in [(20, [4, 14, 2]), (20, [4, 14, 2]), (3, [2, 1, 0]), (9, [4, 3, 2])]:
        before, quote = len(rig.calls), rig.scorer(**SAMPLED | {"samples": samples}).quote
        calls = quote(jobs(1), LABELS).calls
        assert counts(sample(rig, jobs(1), samples=samples)[0]) == expected
        made = len(rig.calls) - before
        assert drawn(rig) == 20 and made <= calls and bool(made) == bool(calls)


def test_frequencies_follow_the_models_probabilities(rig):
    rig.server.respond = text_alone(QUEUES)
    work = jobs(3)
    for score in sample(rig, work, Readout(QUEUES), samples=300):
        *found, unlabelled = counts(score)
        expected = 300 * np.array(list(chances(score.prompt.user, QUEUES).values()))
        assert unlabelled == 0 and chisquare(found, expected).pvalue > 0.001
    assert sorted(call.choices for call in rig.calls) == [44] * 3 + [128] * 6


@pytest.mark.parametrize(
    "refusal",
    [
        None,  # The server ignores `n`.
        error(400, "'n' : number must be at most 1"),
        error(400, "Invalid request"),
        error(500, "Only one completion choice is allowed"),
    ],
)
def test_a_server_without_n_is_asked_once_for_each_reply(rig, refusal):
    rig.server.respond = lambda call: (call.choices > 1 and refusal) or call.text("yes")
    scores = sample(rig, jobs(3), samples=4, retries=0)
    assert [counts(score) for score in scores] == [[4, 0, 0]] * 3
    answered = [call for call in rig.calls if call.choices == 1 or not refusal]
    assert len(answered) == 12 and all(call.body["temperature"] == 1 for call in answered)
    assert len(rig.calls) <= 12 + 3
    assert rig.scorer(**SAMPLED | {"samples": 4}).quote(jobs(5), LABELS).calls == 8


def test_a_server_that_gives_fewer_replies_than_asked_is_asked_for_the_rest(rig):
    rig.server.respond = lambda call: call.several([call.text("no")] * min(call.choices, 3))
    assert [counts(score) for score in sample(rig, jobs(2))] == [[0, 8, 0]] * 2
    assert sorted(call.choices for call in rig.calls) == [2, 2, 5, 5, 8, 8]


def test_one_prompt_with_a_lone_reply_does_not_end_the_use_of_n(rig):
    rig.server.respond = lambda call: call.text("no") if "01" in call.user else saying("no")(call)
    assert [counts(one) for one in sample(rig, jobs(4), concurrency=1)] == [[0, 8, 0]] * 4
    assert len(rig.calls) == 3 + 8


def test_the_servers_own_cuts_are_lifted_where_it_has_them(rig):
    rig.server.respond = saying("yes")
    sample(rig, jobs(1))
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    assert {key: rig.calls[0].body[key] for key in neutral} == neutral

    def strict(call):
        if unknown := [key for key in neutral if key in call.body and key != "temperature"]:
            return error(400, f"Unrecognized request argument supplied: {unknown[0]}")
        return saying("yes")(call)

    rig.server.respond = strict
    assert counts(sample(rig, jobs(2), reply_tokens=9)[1]) == [8, 0, 0]
    assert rig.calls[-1].body["temperature"] == 1
    assert (codes(rig.info.notes), rig.info.details["pinned"]) == (["unpinned"], ["temperature"])


@all_sdks
def test_the_quote_and_the_cap_count_reasoning(rig):
    rig.server.respond = text_alone(LABELS.labels, tokens=500)
    scorer = lambda: rig.scorer(**SAMPLED | PRICES)  # noqa: E731
    first = scorer().quote(jobs(4), LABELS)
    assert first.output_tokens == 4 * 8 * 1024 and first.note.code == "quote_by_limit"
    sample(rig, jobs(1), **PRICES)
    assert rig.budget.spend()["total"]["output_tokens"] == 8 * 500
    later = scorer().quote(jobs(4), LABELS)
    assert later.output_tokens == 3 * 8 * 500 and later.note.code == "quote_by_mean_length"

    rig.server.respond = text_alone(LABELS.labels, tokens=1024)
    before = drawn(rig)
    with pytest.raises(JaxfidError, match=r"Raise budget\.max_usd"):
        sample(rig, jobs(9), caps={"max_usd": 0.2}, **PRICES)
    assert 0.1 < (drawn(rig) - before) * 1024e-5 < rig.budget.spend()["total"]["usd"] <= 0.2


def test_reasoning_that_only_the_total_shows_is_charged(rig):
    def respond(call):
        reply = call.text("yes")
        reply.body["usage"]["total_tokens"] = 320
        return reply

    rig.server.respond = respond
    sample(rig, jobs(1), samples=1)
    assert rig.budget.spend()["total"]["output_tokens"] == 300


@all_sdks
def test_replies_that_end_in_their_reasoning_stop_at_the_probe(rig):
    rig.server.respond = lambda call: call.several([call.text("", cut_off=True)] * call.choices)
    with pytest.raises(JaxfidError, match=r"Raise api\.reply_tokens from 1024"):
        sample(rig, jobs(50))
    assert len(rig.calls) == (3 * 6 if rig.service == "anthropic" else 3)


@all_sdks
def test_replies_without_a_label_stop_the_run_and_a_pattern_reads_them_for_nothing(rig):
    rig.server.respond = saying("On balance => no")
    with pytest.raises(JaxfidError, match=r"'On balance => no'.*task\.label_pattern"):
        sample(rig, jobs(5))
    assert drawn(rig) <= 3 * 8
    for pattern in (r"=> (\w+)", r"(\w+)$"):
        scores = sample(rig, jobs(5), Readout(LABELS.labels, label_pattern=pattern))
        assert [counts(score) for score in scores] == [[0, 8, 0]] * 5 and drawn(rig) == 5 * 8


def test_a_few_first_replies_without_a_label_stop_nothing_and_are_counted(rig):
    said = iter(["Well"] * 5 + ["yes"] * 3)
    rig.server.respond = lambda call: call.text(next(said))
    assert counts(sample(rig, jobs(1))[0]) == [3, 0, 5]


def test_a_refused_reply_has_no_label_and_a_blocked_prompt_is_asked_once(rig):
    def respond(call):
        if "01" in call.user:
            return call.blocked()
        reply = saying("yes", "No")(call)
        reply.body["choices"][1]["finish_reason"] = "content_filter"
        return reply

    rig.server.respond = respond
    for _ in range(2):
        first, second = sample(rig, jobs(2), samples=4)
        assert (counts(first), first.note) == ([2, 1, 1], "blocked: content_filter")
        assert (second.status, len(rig.calls)) == ("unanswered", 2)


def test_draws_of_two_versions_are_never_pooled(rig):
    def newer(call):
        reply = saying("no")(call)
        reply.body["model"] = "m-2"
        return reply

    rig.server.respond = saying("yes")
    sample(rig, jobs(1))
    rig.server.respond = newer
    (score,) = sample(rig, jobs(1), samples=12)
    assert score.status == "unanswered" and "api.update_version" in score.note
    (score,) = sample(rig, jobs(1), samples=12, update_version=True)
    assert (counts(score), score.served.version, drawn(rig)) == ([0, 12, 0], "m-2", 20)


def test_each_rows_own_options_are_counted(rig):
    rig.server.respond = saying("New York", "new york.", "Rome")
    work = [Job(Conversation([("user", "Where?")], options=["Rome", "New York"]))]
    readout = Readout(("A", "B", "C"), variants=False, options=True)
    assert counts(sample(rig, work, readout, samples=3)[0]) == [1, 2, 0, 0]


@pytest.mark.parametrize(
    ("settings", "readout", "message"),
    [
        ({"extra": {"seed": 1}}, LABELS, "Take seed out"),
        ({"extra": {"n": 4}}, LABELS, "api.samples_per_call"),
        ({"repeat": True}, LABELS, "Raise api.samples"),
        ({}, Readout(), "gives only text"),
        ({"tools": [TOOL], "tool_choice": "rout"}, LABELS, "route"),
        ({"tools": [{"name": "a", "input_schema": {}}]}, LABELS, "OpenAI's format"),
        ({"tools": "absent.json"}, LABELS, "JSON file"),
        ({"tool_choice": "required"}, LABELS, "needs the tools"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_any_call(rig, settings, readout, message):
    with pytest.raises(JaxfidError, match=message):
        sample(rig, jobs(1), readout, **settings)
    assert not rig.calls


# A refusal of log-probabilities


@both_sdks
@pytest.mark.parametrize("respond", [text_alone(LABELS.labels), saying("yes")])
def test_a_refusal_of_log_probabilities_gives_the_setting_and_its_price(rig, respond):
    rig.server.respond = respond
    quote = rig.scorer(**SAMPLED | PRICES).quote(jobs(10), LABELS)
    assert quote.usd == pytest.approx(10 * 8 * (18 + 1024 * 10) / 1e6)
    with pytest.raises(JaxfidError, match=r"api\.readout=sample.*81 calls.*\$0\.8206"):
        rig.run(jobs(10), **PRICES)
    assert len(rig.calls) <= 3


@only_anthropic
def test_claude_is_not_asked_for_log_probabilities(rig):
    with pytest.raises(JaxfidError, match=r"no log-probabilities\..*api\.readout=sample.*4 calls"):
        rig.run(jobs(4), LABELS, readout="path")
    assert not rig.calls


# Tools


@all_sdks
def test_tools_are_sent_in_each_format_and_their_calls_are_read(rig, tmp_path):
    (path := tmp_path / "tools.json").write_text(json.dumps([TOOL]))
    rig.server.respond = text_alone(QUEUES)
    readout = Readout(QUEUES, reply_field="queue")
    for tools in ([TOOL], str(path)):
        (score,) = sample(rig, jobs(1), readout, tools=tools, tool_choice="route")
        assert (sum(counts(score)[:-1]), drawn(rig)) == (8, 8)
    expected = {
        "openai": {
            "tools": [TOOL],
            "tool_choice": {"type": "function", "function": {"name": "route"}},
        },
        "gemini": {
            "tools": [
                {"functionDeclarations": [{"name": "route", "parametersJsonSchema": SCHEMA}]}
            ],
            "toolConfig": {
                "functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["route"]}
            },
        },
        "anthropic": {
            "tools": [{"name": "route", "input_schema": SCHEMA}],
            "tool_choice": {"type": "tool", "name": "route"},
        },
    }[rig.service]
    assert {key: rig.calls[0].body[key] for key in expected} == expected


def test_a_tool_call_has_no_log_probabilities_and_the_message_says_what_to_do(rig):
    rig.server.respond = lambda call: call.tool_call("route", {"queue": "Billing"})
    with pytest.raises(JaxfidError, match=r"is a tool call.*api\.readout=sample"):
        rig.run(jobs(5), Readout(QUEUES, reply_field="queue"), tools=[TOOL])


# Anthropic and Azure


@only_anthropic
def test_anthropics_request_on_the_wire(rig, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "another-credential")
    calls = (ToolCall("a", "sky", '{"at": 1}'), ToolCall("b", "sky", ""))
    turns = [
        *(("system", "Be brief."), ("developer", "Be right."), ("user", "Wet?")),
        Message("assistant", "", calls),
        Message("tool", "Rain.", tool_call_id="a"),
        Message("tool", "", tool_call_id="b"),
        *(("assistant", " "), ("user", "Well?")),
    ]
    rig.run([Job(Conversation(turns, "Answer: "))], base_url=f"{rig.url}/v1", reply_tokens=None)
    (call,) = rig.calls
    assert call.path == "/v1/messages" and "anthropic-version" in call.headers
    assert KEY in str(call.headers) and "another-credential" not in str(call.headers)
    use, result = {"type": "tool_use", "name": "sky"}, {"type": "tool_result"}
    assert call.body == {
        "model": "m",
        "max_tokens": 1024,
        "system": "Be brief.\n\nBe right.",
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Wet?"}]},
            {
                "role": "assistant",
                "content": [use | {"id": "a", "input": {"at": 1}}, use | {"id": "b", "input": {}}],
            },
            {
                "role": "user",
                "content": [
                    result | {"tool_use_id": "a", "content": "Rain."},
                    result | {"tool_use_id": "b"},
                ],
            },
            {"role": "user", "content": [{"type": "text", "text": "Well?"}]},
            {"role": "assistant", "content": "Answer:"},
        ],
    }
    assert rig.budget.spend()["total"]["input_tokens"] == 20  # Of which 5 were cached.


@only_anthropic
def test_a_missing_sdk_is_named(rig, monkeypatch):
    monkeypatch.setitem(sys.modules, "anthropic", None)
    assert rig.scorer().quote(jobs(2), LABELS).calls == 2
    with pytest.raises(JaxfidError, match=r"jaxfid\[anthropic\]"):
        rig.run(jobs(2))


@pytest.mark.parametrize("rig", ["azure"], indirect=True)
@pytest.mark.parametrize(
    ("given", "path"),
    [
        ("/", "/openai/v1/chat/completions"),
        (
            "?api-version=2024-10-21",
            "/openai/deployments/m/chat/completions?api-version=2024-10-21",
        ),
        ("/openai/deployments/d/chat/completions?api-version=1", None),
    ],
)
def test_azure_gets_its_key_in_its_own_header(rig, monkeypatch, given, path):
    def respond(call):
        reply = call.listing([("yes", -0.1)])
        reply.body["model"] = "gpt-2024-10-21"
        return reply

    rig.server.respond = respond
    monkeypatch.setenv("OPENAI_API_KEY", "another-credential")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", rig.url + given)
    (score,) = rig.run([Job(Prompt(None, "Hi"))], base_url=None)
    (call,) = rig.calls
    assert (call.path, call.headers["api-key"], call.body["model"]) == (path or given, KEY, "m")
    assert "authorization" not in call.headers and "another-credential" not in str(call.headers)
    assert score.served.version == "gpt-2024-10-21"


def test_azure_has_no_default_address(rig):
    with pytest.raises(JaxfidError, match="AZURE_OPENAI_ENDPOINT"):
        Address(ModelSettings(id="azure:m"), ApiSettings())


@pytest.mark.parametrize("rig", ["openai", "gemini", "anthropic", "azure"], indirect=True)
def test_a_redirect_takes_no_key_to_another_server(rig):
    with ApiServer() as other, suppress(JaxfidError):
        rig.server.respond = lambda call: Reply({}, 307, {"Location": other.url + call.path})
        rig.run(jobs(1), retries=0)
    assert rig.calls and KEY not in str([call.headers for call in other.calls])
