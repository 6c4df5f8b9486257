"""The API scorers, through both real SDKs, against loopback servers."""

import json
import logging
import math
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
from support.api_rig import (
    LABELS,
    all_sdks,
    all_services,
    answer,
    both_sdks,
    every_service,
    jobs,
    odds,
)
from support.api_servers import AMBIENT, KEY, Reply, error, log_odds

import jaxfid
from jaxfid.config.api import ApiSettings, BudgetSettings
from jaxfid.config.model import ModelSettings
from jaxfid.config.presets import Presets
from jaxfid.config.validation import validated
from jaxfid.core import Conversation, Edit, Job, Prompt, Readout, Scorer
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.remote.budget import Budget, Quote
from jaxfid.scorers.remote.scorer import RemoteScorer
from jaxfid.scorers.remote.writing import ChatModel
from jaxfid.store.store import Store

WORD = Readout()
PRICES = {"input_price": 1000.0, "output_price": 2000.0}  # A reply costs $0.022.


# Requests and readings


@every_service
def test_every_variant_is_scored_and_a_finished_run_makes_no_call(rig, monkeypatch):
    prompt = Prompt("Be brief.", "One two. Three.")
    work = [Job(prompt, (Edit("user", 0, 4), Edit("user", 8, 15), Edit("system", 0, 3)))]
    scores = rig.run(work)
    expected = [log_odds(prompt.edited(edit).user) for edit in work[0].variants]
    assert [odds(score) for score in scores] == pytest.approx(expected)
    assert [score.note is None for score in scores] == [False, True, True, True]
    assert sorted(call.system for call in rig.calls) == ["Be brief."] * 3 + ["brief."]
    assert rig.budget.spend()["models"][rig.id] == {
        "calls": 4, "cached": 0, "input_tokens": 80, "output_tokens": 4, "usd": None,
    }  # fmt: skip
    assert {score.served.version for score in scores} == {"m-1"}
    assert not rig.info.open_weights

    monkeypatch.setattr("jaxfid.scorers.remote.address.Address.key", lambda _: pytest.fail("key"))
    assert [odds(score) for score in rig.run(work)] == pytest.approx(expected)
    assert len(rig.calls) == 4
    assert rig.budget.spend()["total"]["cached"] == 4


@every_service
def test_the_request_on_the_wire(rig):
    (score,) = rig.run([Job(Prompt(None, "Hi"))], top_k=7)
    (call,) = rig.calls
    if rig.service == "openai":
        assert (call.path, call.headers["authorization"]) == (
            "/v1/chat/completions",
            f"Bearer {KEY}",
        )
        assert call.body == {
            "model": "m",
            "messages": [{"role": "user", "content": "Hi"}],
            "logprobs": True,
            "top_logprobs": 7,
            "max_tokens": 1,
            "temperature": 1,
            "top_p": 1,
        }
        assert score.served.backend == "fp_1"
    else:
        assert call.path.endswith("/models/m:generateContent")
        assert ("/publishers/google/" in call.path) == (rig.service == "vertex")
        assert call.headers["x-goog-api-key"] == KEY
        assert call.body == {
            "contents": [{"role": "user", "parts": [{"text": "Hi"}]}],
            "generationConfig": {
                "maxOutputTokens": 1,
                "responseLogprobs": True,
                "logprobs": 7,
                "thinkingConfig": {"thinkingBudget": 0},
                "temperature": 1,
                "topP": 1,
            },
        }


@both_sdks
def test_every_turn_of_a_conversation_is_sent(rig):
    turns = [("system", "Be brief."), ("user", "One"), ("assistant", "yes"), ("user", "Two")]
    rig.run([Job(Conversation(turns))])
    (call,) = rig.calls
    if call.gemini:
        sent = [(turn["role"], turn["parts"][0]["text"]) for turn in call.body["contents"]]
        assert (call.system, sent) == ("Be brief.", [turns[1], ("model", "yes"), turns[3]])
    else:
        assert [(turn["role"], turn["content"]) for turn in call.body["messages"]] == turns


@pytest.mark.parametrize("rig", ["gemini"], indirect=True)
def test_extra_merges_at_depth_and_cannot_lift_the_output_limit(rig):
    rig.run(jobs(1), extra={"generationConfig": {"thinkingConfig": None, "seed": 3}}, pin=[])
    config = rig.calls[0].body["generationConfig"]
    assert config == {"maxOutputTokens": 1, "responseLogprobs": True, "logprobs": 20, "seed": 3}
    with pytest.raises(JaxfidError, match="without a limit"):
        rig.run(jobs(1), extra={"generationConfig": {"maxOutputTokens": None}})


@every_service
def test_labels_outside_the_top_k_are_missing_and_bounded(rig):
    score = rig.read([("yes", -0.5), ("The", -2.0), ("I", -3.0), ("no", -9999.0)])
    assert score.values["log_probs"][0, 0] == -0.5
    assert np.isfinite(score.values["log_probs"]).sum() == 1
    assert score.values["floor"] == -3.0
    assert score.note == "'yes' 0.61, 'The' 0.14, 'I' 0.05"


@every_service
def test_repeated_tokens_are_summed_and_space_signs_read_as_spaces(rig):
    score = rig.read([("yes", -1), ("yes", -2), ("ĠNo", -3), ("▁No", -4), ("no ", -5)])
    table = score.values["log_probs"]
    assert table[0, 0] == pytest.approx(np.logaddexp(-1, -2))
    assert table[1, LABELS.spellings[1].index(" No")] == pytest.approx(np.logaddexp(-3, -4))
    assert np.isfinite(table).sum() == 2


@pytest.mark.parametrize(("lone", "bound"), [(1.0, 1e-7), (0.9, 0.1), (0.3, 0.3)])
def test_a_lone_token_bounds_the_rest_by_what_is_left(rig, lone, bound):
    assert rig.read([("yes", math.log(lone))]).values["floor"] == pytest.approx(math.log(bound))


@pytest.mark.parametrize("rig", ["vertex"], indirect=True)
def test_gemini_leaves_out_a_log_probability_of_zero(rig):
    assert odds(rig.read([("yes", None), ("no", -20.0)])) == pytest.approx(20)


@pytest.mark.parametrize(
    ("top", "floor"), [({"top_logprobs": [{"yes": -1.0, "no": -2.0}]}, -2.0), ({}, -0.458675)]
)
def test_together(rig, monkeypatch, top, floor):
    scores = {"content": None, "tokens": ["yes"], "token_logprobs": [-1.0]} | top
    rig.server.respond = lambda call: Reply({"choices": [{"logprobs": scores}]})
    monkeypatch.setenv("OPENAI_ORG_ID", "org-private")
    (score,) = rig.run(jobs(1), **Presets().model("llama-3.3-70b-api").api | {"base_url": rig.url})
    assert score.values["log_probs"][0, 0] == -1.0
    assert score.values["floor"] == pytest.approx(floor)
    (call,) = rig.calls
    assert call.body.keys() == {"model", "messages", "logprobs", "max_tokens", "temperature"}
    assert (call.body["logprobs"], call.body["max_tokens"]) == (20, 1)
    assert KEY not in str(call.headers) and "org-private" not in str(call.headers)


def test_identical_requests_are_sent_once(rig):
    work = [
        Job(Prompt(None, "a a a"), (Edit("user", 0, 2), Edit("user", 1, 3), Edit("user", 3, 5)))
    ]
    rig.run([*work, Job(Prompt(None, "a a"))])
    assert sorted(call.user for call in rig.calls) == ["a a", "a a a"]


def test_repeat_makes_a_second_call_and_reuses_the_first(rig):
    rig.server.respond = lambda call: call.listing([("yes", -1), ("no", -2 - call.number)])
    rig.run(jobs(1))
    (score,) = rig.run(jobs(1), repeat=True)
    assert (odds(score), odds(score, "repeat_log_probs")) == pytest.approx((1, 2))
    assert all(odds(one) != odds(one, "repeat_log_probs") for one in rig.run(jobs(6), repeat=True))
    assert len(rig.calls) == 12


@pytest.mark.parametrize(
    "body",
    [{}, {"choices": None}, {"choices": [7]}, {"choices": [{"logprobs": {"content": [{"x": 1}]}}]}],
)
def test_a_reply_of_any_shape_costs_only_its_prompt(rig, body):
    rig.server.respond = lambda call: Reply(body) if "01" in call.user else answer(call)
    status = "unanswered" if body.get("choices") else "failed"
    assert [score.status for score in rig.run(jobs(2), retries=1)] == ["ok", status]


# Completions


@both_sdks
@pytest.mark.parametrize(("word", "value"), [("signs", -1.0), ("omens", math.nan)])
def test_a_completion_from_the_top_k(rig, word, value):
    score = rig.read([("it", -0.8), (" signs", -1.0), ("sign", -2.0)], WORD, word)
    assert score.values["log_probs"][0, 0] == pytest.approx(value, nan_ok=True)
    assert score.status == "ok" and math.isnan(score.values["floor"])
    assert word not in json.dumps(rig.calls[0].body)


TOKENS, VALUES = ["I", " like", " sig", "ns"], [None, -5.0, -1.0, -0.25]
COMPLETION = [Job(Prompt(None, "I like", "signs"))]


@pytest.mark.parametrize(
    "body",
    [
        {
            "choices": [{"logprobs": {"tokens": [*TOKENS, "."], "token_logprobs": [*VALUES, -3]}}],
            "usage": {"prompt_tokens": 4},
        },
        {"prompt": [{"logprobs": {"tokens": TOKENS, "token_logprobs": VALUES}}]},
    ],
)
def test_a_completion_by_echo(rig, body):
    rig.server.respond = lambda call: Reply(body)
    assert rig.run(COMPLETION, WORD, continuation="echo")[0].values["log_probs"][0, 0] == -1.25
    (call,) = rig.calls
    assert (call.path, call.user, call.body["echo"]) == ("/v1/completions", "I like signs", True)


def test_a_completion_by_prompt_logprobs(rig):
    tokens = [("assistant", -7.0), ("\n", -2.0), ("sig", -1.0), ("ns", -0.25)]
    positions = [{"9": {"decoded_token": token, "logprob": value}} for token, value in tokens]
    rig.server.respond = lambda call: Reply({"prompt_logprobs": [None, *positions]})
    (score,) = rig.run(COMPLETION, WORD, continuation="prompt_logprobs")
    assert score.values["log_probs"][0, 0] == -1.25
    assert rig.calls[0].body["messages"][-1] == {"role": "assistant", "content": "signs"}


@pytest.mark.parametrize("method", ["echo", "prompt_logprobs"])
def test_a_server_that_does_not_score_the_prompt_stops_the_run(rig, method):
    written = {"tokens": [" signs"], "token_logprobs": [-0.1]}
    body = {"choices": [{"logprobs": written}], "usage": {"prompt_tokens": 4}}
    rig.server.respond = lambda call: Reply(body)
    with pytest.raises(JaxfidError, match=r"did not score the prompt.*api\.continuation=top_k"):
        rig.run(COMPLETION, WORD, continuation=method)


# Prompts without an answer, and the probe


@all_services
def test_blocked_and_overlong_prompts_are_recorded_and_cached(rig):
    def respond(call):
        odd = {"00": call.blocked(), "04": call.too_long()}
        return odd.get(call.user[-3:-1]) or answer(call)

    rig.server.respond = respond
    for _ in range(2):
        scores = rig.run(jobs(5))
        assert [score.status for score in scores] == [
            "unanswered", "ok", "ok", "ok", "too_long",
        ]  # fmt: skip
        assert "blocked" in scores[0].note
        assert len(rig.calls) == 5


@every_service
def test_the_probe_stops_a_hopeless_run_and_does_not_poison_the_next(rig):
    rig.server.respond = lambda call: call.text("mute reply")
    with pytest.raises(JaxfidError, match="3 trial prompts: the reply has no log-probabilities"):
        rig.scorer().prepare(jobs(10), LABELS)
    assert len({call.user for call in rig.calls}) == len(rig.calls) == 3
    assert rig.stored().count("mute reply") == 3
    rig.server.respond = answer
    assert {score.status for score in rig.run(jobs(10))} == {"ok"}
    assert len(rig.calls) == 13


def test_a_run_with_only_blocked_prompts_left_finishes(rig):
    rig.run(jobs(1))
    rig.server.respond = lambda call: call.blocked()
    assert [score.status for score in rig.run(jobs(6))] == ["ok"] + ["unanswered"] * 5


@all_sdks
def test_a_message_emptied_by_its_ablation_does_not_stop_the_run(rig):
    rig.server.respond = lambda call: answer(call) if call.user else error(400, "Text is empty.")
    scores = rig.run([Job(Prompt(None, "Hi"), (Edit("user", 0, 2),))])
    assert [score.status for score in scores] == ["ok", "unanswered"]


@pytest.mark.parametrize(
    ("rig", "reply", "advice"),
    [
        ("openai", error(403, "You are not allowed to request logprobs"), "api.readout=sample"),
        ("openai", error(400, "top_logprobs must be less than or equal to 5"), "api.top_k=5"),
        ("openai", error(400, "Could not finish the message"), "api.max_tokens=8"),
        ("openai", error(404, "No such model"), "model's name"),
        ("gemini", error(400, "Logprobs is not enabled for this model"), "api.vertex=true"),
        ("gemini", error(400, "API key not valid."), "GOOGLE_API_KEY"),
    ],
    indirect=["rig"],
)
def test_a_refused_setting_stops_at_the_first_call_and_names_the_fix(rig, reply, advice):
    rig.server.respond = lambda call: reply
    with pytest.raises(JaxfidError, match=advice):
        rig.run(jobs(5))
    assert len(rig.calls) == 1


# Retries and fatal errors


@all_services
def test_rate_limits_server_errors_hangs_and_dropped_connections_are_retried(rig, pauses):
    faults = [
        lambda: error(429, "Slow down", headers={"Retry-After": "90"}),
        lambda: Reply("<html>Bad gateway</html>", 502),
        lambda: error(503, "Overloaded"),
        rig.server.hang,
        lambda: None,
    ]
    rig.server.respond = lambda call: faults[call.number]() if call.number < 5 else answer(call)
    assert rig.run(jobs(1), timeout=1.0, retries=8)[0].status == "ok"
    assert rig.budget.spend()["total"]["calls"] == len(rig.calls) == 6
    assert max(pauses) == 90


@all_sdks
@pytest.mark.parametrize("reply", [error(500, "Broken"), Reply({"error": {"message": "Broken"}})])
def test_retries_are_bounded(rig, reply):
    rig.server.respond = lambda call: reply
    with pytest.raises(JaxfidError, match=r"Broken\. Gave up after 2 retries"):
        rig.run(jobs(5), retries=2)
    assert [call.user for call in rig.calls] == ["Question 00?"] * 3 + ["Say hello"]


@all_sdks
@pytest.mark.parametrize(
    "asked",
    [
        {"headers": {"Retry-After": "121"}},
        {"headers": {"retry-after-ms": "121000"}},
        {"headers": {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}},
        {"details": [{"retryDelay": "121s"}]},
    ],
)
def test_a_wait_beyond_two_minutes_stops_the_run(rig, asked):
    rig.server.respond = lambda call: error(429, "Slow down", **asked)
    with pytest.raises(JaxfidError, match="asks for a wait"):
        rig.run(jobs(2))
    assert len(rig.calls) == 1


@all_services
@pytest.mark.parametrize("status", [401, 429])
def test_a_bad_key_or_spent_quota_stops_at_once_and_keeps_what_it_has(rig, status):
    quota = "GenerateRequestsPerDay" if rig.id == "gemini:m" else "insufficient_quota"
    fatal = error(status, "No.", type=quota if status == 429 else "invalid_api_key")
    if (rig.service, status) == ("anthropic", 429):
        fatal = error(400, "Your credit balance is too low to access the Anthropic API.")
    rig.server.respond = lambda call: fatal if call.number == 3 else answer(call)
    with pytest.raises(JaxfidError, match="quota" if status == 429 else "Check the key"):
        rig.run(jobs(8), concurrency=1)
    assert len(rig.calls) == 4
    assert rig.scorer().quote(jobs(8), LABELS).cached == 3


@all_sdks
@pytest.mark.parametrize("ending", [JaxfidError, KeyboardInterrupt])
def test_replies_in_flight_reach_the_cache_when_the_run_ends(rig, ending):
    scorer = rig.scorer(concurrency=4)
    together = threading.Barrier(4, timeout=30)

    def respond(call):
        if call.number and together.wait() == 0:
            if ending is JaxfidError:
                return error(401, "No.")
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if call.number:
            scorer.client._stopping.wait(30)
        return answer(call)

    rig.server.respond = respond
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(ending):
            list(scorer.score(jobs(20), LABELS))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(rig.calls) == 5
    assert rig.scorer().quote(jobs(20), LABELS).cached == (4 if ending is JaxfidError else 5)


# Keys


@all_services
def test_the_key_reaches_no_log_error_cache_or_info(rig, caplog):
    def respond(call):
        if call.number == 0:
            return error(500, f"Trouble with {KEY}", headers={"x-request-id": KEY})
        if call.number == 2:
            return error(400, f"The context length is too much for {KEY}")
        reply = answer(call)
        reply.body |= {"system_fingerprint": KEY, KEY: [call.headers]}
        return reply if call.number == 1 else error(401, f"{'x' * 290}{KEY}")

    caplog.set_level(logging.DEBUG)
    rig.server.respond = respond
    scores = rig.run(jobs(2))
    with pytest.raises(JaxfidError) as caught:
        rig.run(jobs(3))
    shown = [caplog.text, rig.stored(), scores, rig.info, traceback.format_exception(caught.value)]
    assert "[hidden]" in rig.stored()
    assert KEY[:9] not in str(shown)


def test_credentials_in_the_base_url_stay_private(rig, caplog):
    caplog.set_level(logging.DEBUG)
    url = rig.url.replace("//", "//user:url-password@") + "?token=query-secret"
    rig.run(jobs(1), base_url=url)
    assert rig.calls[0].path == "/v1/chat/completions?token=query-secret"
    assert rig.info.details["base_url"] == rig.url
    shown = caplog.text + rig.stored() + str(rig.info)
    assert "url-password" not in shown and "query-secret" not in shown


@all_services
def test_loopback_needs_no_key(rig, monkeypatch):
    for name in AMBIENT:
        monkeypatch.delenv(name, raising=False)
    assert rig.run(jobs(1))[0].status == "ok"


@pytest.mark.parametrize("name", ["llama-3.1-70b-api", "llama-3.3-70b-api", "llama-4-maverick-api"])
def test_a_missing_key_is_named_and_no_other_takes_its_place(rig, monkeypatch, name):
    monkeypatch.setattr("jaxfid.scorers.remote.address._is_loopback", lambda host: False)
    with pytest.raises(JaxfidError, match="Set TOGETHER_API_KEY"):
        rig.run(jobs(1), **Presets().model(name).api | {"base_url": rig.url})
    assert not rig.calls


@pytest.mark.parametrize("setting", [{"key_env": KEY}, {"base_url": f"{KEY}:80/v1"}])
def test_a_misplaced_key_is_not_quoted(rig, setting):
    with pytest.raises(JaxfidError) as caught:
        rig.scorer(**setting)
    assert KEY not in str(caught.value)


# Money


def test_the_quote_counts_only_what_is_not_cached(rig):
    rig.run(jobs(2))
    assert rig.scorer().quote(jobs(5), LABELS) == Quote(3, 2, 54, 3, None)
    assert rig.scorer(**PRICES).quote(jobs(5), LABELS).usd == pytest.approx(0.06)
    assert rig.scorer(repeat=True).quote(jobs(5), LABELS).calls == 8
    assert len(rig.calls) == 2


@all_sdks
def test_the_run_warns_then_stops_at_the_cap_on_calls_and_resumes(rig, caplog):
    with pytest.raises(JaxfidError, match=r"Raise budget\.max_calls"):
        rig.run(jobs(20), caps={"max_calls": 7})
    assert len(rig.calls) == 7
    assert "needs 20 calls" in caplog.text and "No price is known" in caplog.text
    rig.run(jobs(20))
    assert len(rig.calls) == 20


@all_sdks
def test_the_cap_on_dollars_holds_under_concurrency(rig):
    with pytest.raises(JaxfidError, match=r"Raise budget\.max_usd"):
        rig.run(jobs(60), caps={"max_usd": 1.0}, **PRICES)
    spent = json.loads(json.dumps(rig.budget.spend()))["total"]["usd"]
    assert spent == pytest.approx(0.022 * len(rig.calls))
    assert 0.4 < spent <= 1.0  # A call's worst case is about $0.5.


@pytest.mark.parametrize("rig", ["openai", "anthropic"], indirect=True)
def test_a_call_of_unknown_cost_is_charged_its_worst_case(rig):
    rig.server.respond = lambda call: None
    with pytest.raises(JaxfidError, match=r"Raise budget\.max_usd"):
        rig.run(jobs(1), caps={"max_usd": 1.0}, **PRICES)
    assert len(rig.calls) == 2


def test_one_budget_caps_all_models_and_counts_retries(rig):
    rig.server.respond = lambda call: error(500, "Broken") if call.number == 0 else answer(call)
    model, api, store, budget = rig.parts(caps={"max_calls": 3})
    RemoteScorer(model, api, store, budget).prepare(jobs(1), LABELS)
    chat = ChatModel(ModelSettings(id="openai:other"), api, store, budget, 50)
    chat("one")
    with pytest.raises(JaxfidError, match="cap of 3 calls"):
        chat("two")
    assert [one["calls"] for one in budget.spend()["models"].values()] == [2, 1]


def test_concurrency_is_reached_and_not_exceeded(rig):
    together = threading.Barrier(3, timeout=30)

    def respond(call):
        if call.number:
            together.wait()
        return answer(call)

    rig.server.respond = respond
    rig.run(jobs(13), concurrency=3)
    assert rig.server.most_at_once == 3


def test_calls_are_spaced_by_the_rate(rig, pauses):
    rig.run(jobs(5), calls_per_minute=30)
    assert sorted(pauses) == [0, 2, 4, 6, 8]


# The cache


def test_a_corrected_reading_is_redone_from_stored_replies(rig, monkeypatch):
    def log_odds_under(method):
        monkeypatch.setattr("jaxfid.scorers.remote.scorer.METHOD", method)
        options = {"store": rig.store, "settings": {"api.base_url": rig.url}}
        return jaxfid.explain(rig.id, "One. Two.", labels=["yes", "no"], **options).log_odds

    first, paid = log_odds_under(100), len(rig.calls)
    other = {"yes": "no", "no": "yes"}
    swapped = lambda entries: [(other.get(e.token, e.token), e.log_prob) for e in entries]  # noqa: E731
    monkeypatch.setattr("jaxfid.scorers.remote.readers.usable_tokens", swapped)
    monkeypatch.setattr("jaxfid.scorers.remote.address.Address.key", lambda _: pytest.fail("key"))
    assert (log_odds_under(100), log_odds_under(101)) == (first, -first)
    assert len(rig.calls) == paid == 3


def test_a_torn_or_damaged_line_costs_only_its_own_call(rig):
    rig.run(jobs(5))
    (log,) = rig.store.glob("replies/*/*.log")
    log.write_bytes(log.read_bytes().replace(b"assistant", b"assistent", 1)[:-20])
    for _ in range(2):
        scores = rig.run(jobs(5))
        assert [odds(one) for one in scores] == pytest.approx(
            [log_odds(one.prompt.user) for one in scores]
        )
        assert len(rig.calls) == 7


@all_sdks
def test_two_jobs_on_one_store_pay_once(rig):
    scorers = [rig.scorer(), rig.scorer()]
    with ThreadPoolExecutor(2) as pool:
        counts = list(pool.map(lambda one: len(list(one.score(jobs(30), LABELS))), scorers))
    assert counts == [30, 30] and len(rig.calls) == 30


def test_closing_a_half_read_run_frees_the_endpoint(rig):
    scorer = rig.scorer()
    run = scorer.score(jobs(20), LABELS)
    next(run), next(run)
    scorer.close()
    rig.run(jobs(20))
    assert len(rig.calls) == 20


CHILD = """
import json, sys
from jaxfid.core import Job, Prompt, Readout
from jaxfid.scorers.remote.budget import Budget
from jaxfid.scorers.remote.scorer import RemoteScorer
from jaxfid.config.api import ApiSettings
from jaxfid.config.api import BudgetSettings
from jaxfid.config.model import ModelSettings
from jaxfid.store.store import Store

limit = json.loads(sys.argv[4])
api = ApiSettings(base_url=sys.argv[2], concurrency=3, samples=1, reply_tokens=limit)
model, budget = ModelSettings(id=sys.argv[1]), Budget(BudgetSettings())
scorer = RemoteScorer(model, api, Store(sys.argv[3]), budget)
jobs = [Job(Prompt("Be brief.", f"Question {number:02}?")) for number in range(20)]
scorer.fingerprint(), scorer.quote(jobs, Readout(("yes", "no")))
assert not {"openai", "google.genai", "anthropic", "jax"} & set(sys.modules)
list(scorer.score(jobs, Readout(("yes", "no"))))
"""


@pytest.mark.slow
@all_sdks
def test_after_kill_9_no_cached_call_is_made_again(rig):
    stuck = threading.Event()

    def respond(call):
        if call.number == 10:  # All three workers are held, so eight replies are on disk.
            stuck.set()
        return answer(call) if call.number < 8 else rig.server.hang()

    rig.server.respond = respond
    own = [rig.id, rig.url, rig.store, json.dumps(rig.api.get("reply_tokens"))]
    with subprocess.Popen([sys.executable, "-c", CHILD, *own]) as child:
        try:
            while not stuck.wait(0.1):
                assert child.poll() is None
        finally:
            child.kill()
    rig.server.respond = answer
    rig.run(jobs(20))
    paid = [call.user for call in rig.calls[:8] + rig.calls[11:]]
    assert sorted(paid) == [job.prompt.user for job in jobs(20)]


def test_the_fingerprint_holds_what_changes_the_numbers(rig, monkeypatch):
    def fingerprint(**api):
        return rig.scorer(**api).fingerprint()

    assert isinstance(rig.scorer(), Scorer)
    assert fingerprint() == fingerprint(concurrency=2, retries=0, key_env="OTHER", **PRICES)
    changes = [
        {},
        {"top_k": 5},
        {"max_tokens": 8},
        {"extra": {"seed": 1}},
        {"continuation": "echo"},
        {"repeat": True},
        {"base_url": f"{rig.url}/other"},
    ]
    assert len({fingerprint(**change) for change in changes}) == len(changes)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{rig.url}/")
    assert fingerprint(base_url=None) == fingerprint()


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in Presets().files("model")
        if Presets().model(name).id.startswith(("openai:", "gemini:", "anthropic:"))
    ],
)
def test_api_presets_make_a_request(rig, name):
    model = Presets().model(name)
    api = validated(ApiSettings, model.api | {"base_url": rig.server.url})
    scorer = RemoteScorer(model, api, Store(rig.store), Budget(BudgetSettings()))
    assert [score.status for score in scorer.score(jobs(1), LABELS)] == ["ok"]
    assert json.dumps(asdict(scorer.describe(LABELS)))
    assert api.input_price is None


# Text


@all_services
def test_chat_replies_are_cached_and_bad_ones_raise_and_are_not(rig):
    chat = ChatModel(*rig.parts(), max_tokens=77)
    for respond, reason in [
        (lambda call: call.text(" "), "empty"),
        (lambda call: call.text("Half a", cut_off=True), "cut off"),
        (lambda call: call.blocked(), "blocked"),
        (lambda call: error(401, "No."), "Check the key"),
    ]:
        rig.server.respond = respond
        with pytest.raises(JaxfidError, match=reason):
            chat("Improve this.")
    rig.server.respond = lambda call: call.text("Better.")
    assert chat("Improve this.") == "Better."
    chat.close()
    assert ChatModel(*rig.parts(), max_tokens=77)("Improve this.") == "Better."
    sent = json.dumps(rig.calls[-1].body)
    assert len(rig.calls) == 5 and "77" in sent and "logprobs" not in sent.lower()


# The command line


@pytest.mark.slow
def test_a_run_from_the_command_line(rig, tmp_path):
    def respond(call):
        reply = answer(call)
        reply.body["system_fingerprint"] = call.headers["authorization"]
        return reply

    def run(out):
        arguments = [
            *("task=custom", f"task.path={rows}", "task.template={text}", "task.labels=[yes,no]"),
            *("models=[openai:x]", f"api.base_url={rig.url}", f"store={rig.store}", f"out={out}"),
        ]
        command = [sys.executable, "-m", "jaxfid", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        assert KEY not in done.stdout + done.stderr
        return json.loads((out / "manifest.json").read_bytes())["api_spend"]["total"]

    rows = tmp_path / "rows.csv"
    rows.write_text("text\n" + "".join(f"Row {n} is here. Is {n} even?\n" for n in range(6)))
    rig.server.respond = respond
    assert run(tmp_path / "first")["calls"] == len(rig.calls) == 18
    assert run(tmp_path / "second")["calls"] == 0
    assert len(rig.calls) == 18
    for path in tmp_path.rglob("*"):
        assert path.is_dir() or KEY.encode() not in path.read_bytes(), path
