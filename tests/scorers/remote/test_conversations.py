"""API models on conversations, prefills, raw text, options and responses, and their own replies."""

import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from support import scoring_server as made_up
from support.api_rig import LABELS, answer, both_sdks, codes
from support.api_servers import error

from jaxfid import Conversation, Edit, JaxfidError, Job, Prompt, Readout
from jaxfid.core import Generated, Message, ToolCall
from jaxfid.core.scorer import ServerFailure
from jaxfid.scorers.remote import openai_api
from jaxfid.scorers.remote.scorer import RemoteScorer

CALLS = (ToolCall("a", "find_order", '{"order_id": 7}'), ToolCall("b", "clock", ""))
TOOLS = Conversation(
    [
        Message("developer", "Be brief."),
        Message("user", "Late?"),
        Message("assistant", "", CALLS),
        Message("tool", "Due Monday.", tool_call_id="a"),
        Message("tool", "Friday.", tool_call_id="b"),
    ]
)
RESPONSE, OPTIONS = Readout(by_token=True), Readout(("first", "second", "third"), options=True)
TURNS, CUT = [("user", "It rained. Why stay?")], Edit("user", 0, 11)


def raw_run(rig, jobs, readout=LABELS, **api):
    model, *rest = rig.parts(**api)
    with closing(RemoteScorer(replace(model, template="raw"), *rest)) as scorer:
        assert scorer.fingerprint() != rig.scorer(**api).fingerprint()
        return list(scorer.score(jobs, readout))


def generated(rig, conversations, max_tokens=9, **settings):
    with closing(rig.scorer(**settings)) as scorer:
        return list(scorer.capabilities.generate(conversations, max_tokens))


def counting(honours_options):
    def respond(call):
        tokens = made_up.tokens_of(made_up.text_of(call, honours_options))
        return call.counted(answer(call), len(tokens))

    return respond


def test_tool_turns_go_to_openai_as_they_came(rig):
    rig.run([Job(TOOLS)])
    _, _, calling, result, _ = rig.calls[0].body["messages"]
    function = {"name": "find_order", "arguments": '{"order_id": 7}'}
    assert calling["content"] is None
    assert calling["tool_calls"][0] == {"id": "a", "type": "function", "function": function}
    assert result == {"role": "tool", "content": "Due Monday.", "tool_call_id": "a"}


@pytest.mark.parametrize("rig", ["gemini", "vertex"], indirect=True)
def test_tool_turns_become_geminis_function_parts(rig):
    rig.run([Job(TOOLS.edited(Edit("user", 0, 5, drops_turn=True)))])
    (call,) = rig.calls
    asked, calling, results = call.body["contents"]
    assert (call.system, asked) == ("Be brief.", {"role": "user", "parts": [{"text": " "}]})
    assert calling["role"] == "model"
    assert [part["functionCall"] for part in calling["parts"]] == [
        {"name": "find_order", "args": {"order_id": 7}},
        {"name": "clock", "args": {}},
    ]
    assert [part["functionResponse"] for part in results["parts"]] == [
        {"name": "find_order", "response": {"output": "Due Monday."}},
        {"name": "clock", "response": {"output": "Friday."}},
    ]


def test_a_rejected_call_is_not_stored_as_an_empty_message(rig):
    rig.server.respond = lambda call: error(400, "Unexpected content.")
    with pytest.raises(ServerFailure, match="Unexpected content"):
        rig.run([Job(TOOLS)])


def test_a_prefill_is_carried_on_and_the_server_is_checked_once(rig):
    rig.server.respond = counting(honours_options=True)
    prompt = Conversation(TURNS).with_prefill("\n\nSo:", reasoning="Wet. Cold.")
    scores = rig.run([Job(prompt, (Edit("assistant", 0, 5, turn=1),))])
    assert [score.status for score in scores] == ["ok", "ok"] and not rig.info.notes
    assert [made_up.text_of(call).partition("<assistant>\n")[2] for call in rig.calls] == [
        *("", "I"),
        *("Wet. Cold.\n\nSo:", "Cold.\n\nSo:"),
    ]
    rig.run([Job(Conversation(TURNS, "Well:"))])
    assert len(rig.calls) == 5


def rejecting(call):
    unknown = "continue_final_message" in call.body
    return error(400, "Unknown parameter: continue_final_message") if unknown else answer(call)


@pytest.mark.parametrize("respond", [counting(honours_options=False), rejecting])
def test_a_server_that_starts_a_new_reply_is_refused(rig, respond):
    rig.server.respond = respond
    for run in (rig.run, lambda jobs: generated(rig, [jobs[0].prompt])):
        with pytest.raises(ServerFailure, match="cannot be given the start of its reply"):
            run([Job(Conversation(TURNS, "So:"))])
    assert {call.user for call in rig.calls} == {"Say hello"}


def test_a_server_whose_counts_say_nothing_gets_a_note(rig):
    rig.run([Job(Conversation(TURNS, "So:"))])
    assert codes(rig.info.notes) == ["prefill_unchecked"]


@both_sdks
def test_what_a_service_cannot_do_is_refused_by_its_quote(rig, monkeypatch):
    monkeypatch.setattr(openai_api, "_OPENAI_HOSTS", ("127.0.0.1",))
    for prompt, readout, message in [
        (Conversation(TURNS, "So:"), LABELS, "start of its reply"),
        (Prompt(None, "Why?", "Rain."), RESPONSE, "cannot score a given response.*vLLM"),
        (Conversation(TURNS, options=["a", "b c"]), OPTIONS, "cannot score the option 'b c'"),
    ]:
        with pytest.raises(JaxfidError, match=message):
            rig.scorer().quote([Job(prompt)], readout)
        if not readout.options:  # That depends on the rows.
            with pytest.raises(JaxfidError, match=message):
                rig.scorer().require_possible(readout, bool(prompt.prefill))
    rig.scorer().require_possible(OPTIONS)
    assert not rig.calls


@both_sdks
def test_one_row_with_a_prefill_that_cannot_be_sent_costs_that_row(rig, monkeypatch):
    monkeypatch.setattr(openai_api, "_OPENAI_HOSTS", ("127.0.0.1",))
    work = [Job(Conversation(TURNS, "So:"), (CUT,)), Job(Conversation(TURNS), (CUT,))]
    assert rig.scorer().quote(work, LABELS).calls == 2
    scores = rig.run(work)
    assert [score.status for score in scores] == ["unanswered", "unanswered", "ok", "ok"]
    assert "start of its reply" in scores[0].note and len(rig.calls) == 2


@pytest.mark.parametrize(
    ("prefill", "response", "whole"),
    [("In 19", "84.", "In 1984."), ("A well-", "known", "A well-known"), ("It is", "9", "It is 9")],
)
def test_a_response_that_carries_on_a_number_or_a_compound_gets_no_space(
    rig, prefill, response, whole
):
    rig.server.respond = lambda call: error(500, "Seen.")
    with pytest.raises(ServerFailure):
        work = [Job(Conversation(TURNS, prefill, response))]
        rig.run(work, RESPONSE, continuation="prompt_logprobs", retries=0)
    assert rig.calls[0].body["messages"][-1]["content"] == whole


def test_raw_text_goes_to_the_completions_endpoint(rig):
    (score,) = raw_run(rig, [Job(Conversation([("system", "Q"), ("user", ": Wet?")], "\nA:"))])
    (call,) = rig.calls
    assert (call.path, call.user, call.body["logprobs"]) == ("/v1/completions", "Q: Wet?\nA:", 20)
    assert call.body["max_tokens"] == 1 and np.isfinite(score.values["log_probs"][:, 0]).all()
    with pytest.raises(JaxfidError, match="no place for a tool call"):
        raw_run(rig, [Job(TOOLS)])


@pytest.mark.parametrize("rig", ["gemini"], indirect=True)
def test_gemini_takes_no_raw_text(rig):
    with pytest.raises(JaxfidError, match="no raw text"):
        raw_run(rig, [])


@pytest.mark.parametrize(
    ("method", "raw", "prefill", "context", "lead"),
    [
        ("prompt_logprobs", False, "", "<user>\n{}<end><assistant>\n", ""),
        ("prompt_logprobs", False, "So:", "<user>\n{}<end><assistant>\nSo:", " "),
        ("prompt_logprobs", True, "", "{}", " "),
        ("echo", False, "", "{}\n\nAnswer:", " "),
        ("echo", True, '\n"', '{}\n"', ""),
    ],
)
def test_a_response_is_scored_token_by_token(rig, method, raw, prefill, context, lead):
    rig.server.respond, response = made_up.scoring, "Café 🙂 is dry."
    job = Job(Conversation(TURNS, prefill, response), (CUT,))
    run = (lambda *given, **api: raw_run(rig, *given, **api)) if raw else rig.run
    scores = {one.edit: one.values for one in run([job], RESPONSE, continuation=method)}
    for edit, user in ((None, "It rained. Why stay?"), (CUT, "Why stay?")):
        expected = made_up.after(context.format(user), lead + response)
        assert scores[edit]["token_log_probs"].tolist() == expected
        assert scores[edit]["log_probs"][0, 0] == pytest.approx(sum(expected))
        # Caf, the two bytes of é, the emoji with its space in three tokens, is, dry and the stop.
        assert scores[edit]["token_ends"].tolist() == [3, 4, 4, 6, 6, 6, 9, 13, 14]


@pytest.mark.parametrize(
    ("respond", "message"),
    [
        (answer, "did not score the prompt"),
        (lambda call: made_up.scoring(call, honours_options=False), "do not end with the given"),
    ],
)
def test_a_server_that_cannot_score_a_response_stops_at_the_probe(rig, respond, message):
    rig.server.respond = respond
    jobs = [Job(Prompt(None, f"Row {number}?", "Yes.")) for number in range(9)]
    with pytest.raises(ServerFailure, match=f"{message}.*vLLM"):
        rig.run(jobs, RESPONSE, continuation="prompt_logprobs")
    assert len(rig.calls) == 3


def test_options_are_scored_whole_and_shared_between_rows(rig):
    rig.server.respond = made_up.scoring
    rows = [("too wet", "too wet.", "café"), ("café", "no")]
    jobs = [Job(Conversation(TURNS, options=row), (CUT,)) for row in rows]
    settings = {"continuation": "prompt_logprobs", "repeat": True}
    assert rig.scorer(**settings).quote(jobs, OPTIONS).calls == 16
    for score in rig.run(jobs, OPTIONS, **settings):
        context = made_up.chat_text(score.prompt.edited(score.edit).messages)
        expected = [sum(made_up.after(context, option)) for option in score.prompt.options]
        if len(expected) == 3:  # The first option begins the second.
            expected[0] = np.log(np.exp(expected[0]) - np.exp(expected[1]))
        for name in ("log_probs", "repeat_log_probs"):
            np.testing.assert_allclose(score.values[name][:, 0], [*expected, np.nan][:3])
    assert len(rig.calls) == 16


def test_a_variant_that_lacks_one_option_has_no_score(rig):
    rig.server.respond = lambda call: (
        call.blocked() if made_up.text_of(call).endswith("\nbad") else made_up.scoring(call)
    )
    jobs = [Job(Conversation(TURNS, options=row)) for row in (("a", "b"), ("a", "bad"))]
    good, spoilt = rig.run(jobs, OPTIONS, continuation="prompt_logprobs")
    assert (good.status, spoilt.status, dict(spoilt.values)) == ("ok", "unanswered", {})


@both_sdks
def test_options_of_one_token_are_read_from_one_listing(rig):
    rig.server.respond = lambda call: call.listing([("rain", -0.5), ("sun", -1.5), ("first", -2)])
    rows = [("sun", "snowdrift", "rain"), ("rain", "sun")]
    first, second = rig.run([Job(Conversation(TURNS, options=row)) for row in rows], OPTIONS)
    np.testing.assert_equal(first.values["log_probs"][:, 0], [-1.5, np.nan, -0.5])
    np.testing.assert_equal(second.values["log_probs"][:, 0], [-0.5, -1.5, np.nan])
    assert math.isnan(first.values["floor"]) and len(rig.calls) == 1


@both_sdks
def test_greedy_replies_come_in_order_and_are_paid_for_once(rig):
    def respond(call):
        special = {"long": call.too_long(), "blank": call.text(" "), "down": error(500, "Oh.")}
        return special.get(call.user) or call.text(f"Re: {call.user}", cut_off=call.user == "cut")

    rig.server.respond = respond
    prompts = [Prompt(None, text) for text in ("a", "cut", "long", "a", "blank", "down")]
    settings = {"retries": 0, "input_price": 0, "output_price": 1000}
    quote = rig.scorer(**settings).quote_replies(prompts, 9)
    assert (quote.calls, quote.output_tokens, quote.usd) == (5, 45, 0.045)
    replies = generated(rig, prompts, **settings)
    assert replies[:2] == [Generated("Re: a"), Generated("Re: cut", cut_short=True)]
    assert [one.status for one in replies[2:]] == ["too_long", "ok", "unanswered", "failed"]
    options = rig.calls[0].body.get("generationConfig") or rig.calls[0].body
    assert options["temperature"] == 0 and "logprobs" not in options
    assert options.get("maxOutputTokens", options.get("max_tokens")) == 9
    rig.calls.clear()
    assert generated(rig, prompts[:5]) == replies[:5] and not rig.calls
    assert rig.scorer().quote_replies(prompts, 9).calls == 1
    assert rig.scorer(retry_unanswered=True).quote_replies(prompts, 9).calls == 3


def test_replies_stop_at_the_budget_and_resume(rig):
    rig.server.respond = lambda call: call.text(call.user)
    prompts = [Prompt(None, str(number)) for number in range(12)]
    with pytest.raises(JaxfidError, match=r"budget\.max_calls"):
        generated(rig, prompts, caps={"max_calls": 10}, concurrency=1)
    assert [one.text for one in generated(rig, prompts)] == [one.user for one in prompts]
    assert len(rig.calls) == 12


def test_a_model_that_rejects_temperature_zero_says_what_to_do(rig):
    rig.server.respond = lambda call: (
        error(400, "Unsupported value: 'temperature'")
        if "temperature" in call.body
        else answer(call)
    )
    with pytest.raises(ServerFailure, match=r"api\.extra\.temperature to null"):
        generated(rig, [Prompt(None, "a"), Prompt(None, "b")], extra={"temperature": 1})
    assert [call.body["temperature"] for call in rig.calls] == [0]
    assert generated(rig, [Prompt(None, "a")], extra={"temperature": None})[0].status == "ok"
