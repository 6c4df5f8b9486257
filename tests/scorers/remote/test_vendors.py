"""Each vendor's rules are kept from the first call, and a quote bounds what is then spent."""

import json
from contextlib import closing
from functools import partial

import pytest
from support import vendors
from support.api_rig import LABELS, codes, jobs, odds, rows
from support.api_servers import Reply, error

from jaxfid import Conversation, Edit, Job, Prompt
from jaxfid.config.api import API_PROVIDERS, ApiSettings, BudgetSettings
from jaxfid.config.presets import Presets
from jaxfid.config.validation import validated
from jaxfid.core import Generated, Message, ToolCall
from jaxfid.core.conversation import Tool
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.remote.budget import Budget
from jaxfid.scorers.remote.scorer import RemoteScorer
from jaxfid.store.store import Store

MODELS = [Presets().model(name) for name in Presets().files("model")]
SERVED = {model.name: model for model in MODELS if model.provider in API_PROVIDERS}
PRICES = {"input_price": 1.0, "output_price": 4.0}
CALL = ToolCall("c1", "policy", '{"item": "paint"}')
AGENT = Conversation(
    [
        Message("system", "Be brief."),
        Message("user", "Can I return paint? Say yes or no."),
        Message("assistant", "", (CALL,), reasoning="I must look."),
        Message("tool", "code 7", tool_call_id="c1"),
    ],
    tools=[Tool("policy", "Looks up a rule.")],
)


def paths(rig):
    return [call.path.rpartition("/")[2] for call in rig.calls]


@pytest.mark.parametrize("name", SERVED)
def test_every_call_of_a_preset_is_accepted_and_quoted(rig, name):
    model, statuses = SERVED[name], []

    def respond(call):
        statuses.append((reply := vendors.vendor_of(model)(call)).status)
        return reply

    rig.server.respond = respond
    api = model.api | PRICES | {"base_url": rig.server.url, "samples": 2}
    budget = Budget(BudgetSettings())
    scorer = RemoteScorer(model, validated(ApiSettings, api), Store(rig.store), budget)
    work = [*jobs(1), Job(AGENT, (Edit("user", 0, 4),))]
    quotes = [scorer.quote(work, LABELS), scorer.quote_replies([AGENT], 9)]
    with closing(scorer):
        scorer.prepare(work, LABELS)
        assert [score.status for score in scorer.score(work, LABELS)] == ["ok"] * 3
        assert list(scorer.generate([AGENT], 9)) == [Generated("yes")]
    assert set(statuses) == {200} and len(statuses) == len(rig.calls)
    assert len(rig.calls) <= sum(quote.calls for quote in quotes)
    assert budget.spend()["total"]["usd"] <= sum(quote.most_usd for quote in quotes)


@pytest.mark.parametrize("most", [None, 1, 3, 8])
def test_a_quote_holds_however_many_replies_a_call_gives(rig, most):
    def respond(call):
        if most is None and call.choices > 1:
            return error(400, "Unsupported parameter: 'n'")
        return call.several([call.text("yes")] * min(call.choices, most or 1))

    rig.server.respond = respond
    first = rig.scorer(readout="sample").quote(jobs(11), LABELS)
    rig.run(jobs(11), readout="sample")
    assert len(rig.calls) <= first.calls == 1 + 88
    rig.calls.clear()
    later = rig.scorer(readout="sample").quote(jobs(13), LABELS)
    rig.run(jobs(13), readout="sample")
    assert later.calls - 1 <= len(rig.calls) <= later.calls


def test_a_quote_counts_the_calls_that_try_a_prefill(rig):
    work = [Job(Prompt(None, "Hi").with_prefill("So:"))]
    quote = rig.scorer().quote(work, LABELS)
    rig.run(work)
    assert quote.calls == len(rig.calls) == 3


# OpenAI


def test_tools_go_through_the_responses_api_in_its_own_form(rig):
    rig.id, rig.server.respond = "openai:gpt-6.2-sol", vendors.openai
    schema = {"name": "s", "schema": {"type": "object"}}
    extra = {"reasoning_effort": "low", "verbosity": "low"}
    extra["response_format"] = {"type": "json_schema", "json_schema": schema}
    route = {"name": "route", "strict": True}
    api = {"extra": extra, "tools": [route], "tool_choice": "route", "samples": 1}
    (score,) = rig.run([Job(AGENT)], readout="sample", **api)
    policy = {"strict": False} | AGENT.tools[0].as_openai()["function"]
    assert rig.calls[0].body == {
        "model": "gpt-6.2-sol",
        "input": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": AGENT.user},
            {"type": "function_call", "call_id": "c1", "name": "policy", "arguments": CALL[2]},
            {"type": "function_call_output", "call_id": "c1", "output": "code 7"},
        ],
        "tools": [{"type": "function", "parameters": None} | tool for tool in (policy, route)],
        "tool_choice": {"type": "function", "name": "route"},
        "text": {"verbosity": "low", "format": {"type": "json_schema", **schema}},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 1024,
        "store": False,
    }
    assert (score.served.version, score.served.date[:10]) == ("m-1", "2027-01-15")
    assert rig.budget.spend()["total"]["output_tokens"] == 7 and codes(rig.notes) == ["not_sent"]


def test_every_kind_of_its_replies_is_read(rig):
    called = {"type": "function_call", "call_id": "c", "name": "route", "arguments": '{"a": "no"}'}
    refused = vendors.said("") | {"content": [{"type": "refusal", "refusal": "Never."}]}
    cut, filtered = (
        {"status": "incomplete", "incomplete_details": {"reason": reason}}
        for reason in ("max_output_tokens", "content_filter")
    )
    replies = [
        vendors.output(vendors.said("yes")),
        vendors.output(called),
        vendors.output(refused),
        vendors.output(**cut),
        vendors.output(vendors.said("ye"), **filtered),
    ]
    rig.id, rig.server.respond = "openai:gpt-5.2-pro", lambda call: replies[call.number]
    with closing(rig.scorer().client) as client, client.calling():
        request = client.provider.request(Prompt(None, "Hi"), 20, "text")
        choices = [client.provider.choices(client.call_aside(request).body)[0] for _ in replies]
    assert [(one.text, one.tool_calls, one.cut_short, one.refusal) for one in choices] == [
        ("yes", (), False, ""),
        ("", (ToolCall("", "route", '{"a": "no"}'),), False, ""),
        ("", (), False, "the model refused: Never."),
        ("", (), True, ""),
        ("ye", (), False, "blocked: content_filter"),
    ]


def test_log_probabilities_come_through_it_too(rig):
    rig.id, rig.server.respond = "openai:gpt-5.2-pro", vendors.openai
    assert rig.scorer().quote(jobs(1), LABELS).output_tokens == 16
    assert odds(rig.run(jobs(1))[0]) == pytest.approx(1.8) and paths(rig) == ["responses"]


@pytest.mark.parametrize("rig", ["openai", "azure"], indirect=True)
def test_a_model_under_another_name_is_refused_once_for_each_rule(rig):
    rig.server.respond = partial(vendors.openai, name="gpt-6.2-sol")
    api = {"readout": "sample", "samples": 2, "tools": [{"name": "route"}]}
    assert {score.status for score in rig.run(jobs(2), **api)} == {"ok"}
    rig.calls.clear()
    rig.run(jobs(3), **api)
    assert paths(rig) == ["responses"] * 2


@pytest.mark.parametrize("rig", ["azure"], indirect=True)
@pytest.mark.parametrize(
    ("query", "path"),
    [("", "/openai/v1/responses"), ("?api-version=2025-04-01", "/openai/responses")],
)
def test_azure_has_it_in_both_of_its_interfaces(rig, query, path):
    rig.id, rig.server.respond = "azure:gpt-6-luna", lambda _: vendors.output(vendors.said("yes"))
    rig.run([Job(AGENT)], readout="sample", samples=1, base_url=rig.url + query)
    assert [call.path for call in rig.calls] == [path + query]


def test_an_effort_that_the_model_lacks_is_not_advised_again(rig):
    rig.id, rig.server.respond = "openai:gpt-6.2-sol", vendors.openai
    with pytest.raises(JaxfidError, match=r"Take reasoning_effort out of api\.extra"):
        rig.run([Job(AGENT)], readout="sample", extra={"reasoning_effort": "none"})


# Compatible servers


@pytest.mark.parametrize("name", ["qwen3:8b", "openai/gpt-4o", "gpt-oss:20b"])
def test_ollama_and_openrouter_get_the_limit_under_the_name_that_they_read(rig, name):
    rig.id = f"openai:{name}"
    rig.run(jobs(1))
    assert rig.calls[0].body["max_tokens"] == 1 and "max_completion_tokens" not in rig.calls[0].body


def test_openrouters_404_for_an_option_is_not_blamed_on_the_models_name(rig):
    refusal = error(404, "No endpoints found that can handle the requested parameters.")
    rig.server.respond = lambda call: refusal
    with pytest.raises(JaxfidError, match="takes all of the request's options"):
        rig.run(jobs(1))


def test_ollamas_own_cuts_are_named(rig):
    def respond(call):
        return Reply(call.text("yes").body | {"system_fingerprint": "fp_ollama"})

    rig.server.respond = respond
    assert any(
        "Modelfile" in note for note in rig.score(rows(1), readout="sample", samples=1).notes
    )


def test_replies_that_were_drawn_under_a_checkpoints_penalty_say_so(rig, monkeypatch):
    rig.server.respond = lambda call: call.text("yes")
    with monkeypatch.context() as patch:
        patch.setattr("jaxfid.scorers.remote.failures.CUTS", ("top_k", "min_p"))
        rig.run(jobs(1), readout="sample", samples=1)
    rig.run(jobs(2), readout="sample", samples=1)
    assert len(rig.calls) == 2 and "own repetition_penalty" in rig.info.notes[0]


# Gemini


@pytest.mark.parametrize("rig", ["gemini"], indirect=True)
@pytest.mark.parametrize(
    ("name", "chosen", "sent"),
    [
        ("gemini-2.5-flash", {}, {"thinkingBudget": 0}),
        ("gemini-3.5-flash-lite", {}, {"thinkingLevel": "MINIMAL"}),
        ("gemini-flash-latest", {}, {"thinkingLevel": "LOW"}),
        ("gemini-3.8-flash", {"thinkingLevel": "HIGH"}, {"thinkingLevel": "HIGH"}),
        ("tuned", {"thinkingLevel": "HIGH"}, {"thinkingLevel": "HIGH"}),
        ("gemini-3.8-flash", {"thinkingBudget": 9}, {"thinkingBudget": 9}),
    ],
)
def test_thinking_is_set_in_one_way_that_the_model_takes(rig, name, chosen, sent):
    rig.id, extra = f"gemini:{name}", {"generationConfig": {"thinkingConfig": chosen}}
    list(rig.scorer(extra=extra).generate([AGENT], 9))
    assert rig.calls[0].body["generationConfig"]["thinkingConfig"] == sent


@pytest.mark.parametrize("rig", ["gemini"], indirect=True)
def test_a_reply_that_could_be_continued_is_cut_short_and_not_blocked(rig):
    def respond(call):
        return Reply(json.dumps(call.text("So").body).replace("STOP", "CONTINUATION"))

    rig.server.respond = respond
    assert list(rig.scorer().generate([AGENT], 9)) == [Generated("So", cut_short=True)]
