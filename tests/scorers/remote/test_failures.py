"""A failure costs what it must: a retry, a row or a model, and only for as long as it lasts."""

import json
import logging
import math
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
from support.api_rig import LABELS, answer, assert_true_scores, both_sdks, codes, jobs, rows
from support.api_servers import Reply, error

import jaxfid
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.remote.scorer import RemoteScorer

FAULTS = {
    "empty": lambda call: Reply({}),
    "mute": lambda call: call.text("yes"),
    "500": lambda call: error(500, "Broken"),
    "403": lambda call: error(403, "Forbidden"),
    "400": lambda call: error(400, "Bad request"),
    "dropped": lambda call: None,
}


def failure_notes(found):
    """A sampled model always has a note on what its replies leave unseen."""
    return [note for note in found.notes if note.code != "sampled_model"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rig", "fault"),
    [*product(["openai", "gemini"], ["empty", "mute"]), ("anthropic", "empty")],
    indirect=["rig"],
)
def test_a_useless_reply_is_retried_and_not_stored(rig, fault):
    rig.server.respond = lambda call: (FAULTS[fault] if 1 <= call.number < 4 else answer)(call)
    for _ in range(2):
        found = rig.score(rows(2))
        assert_true_scores(found, rows(2))
        assert (failure_notes(found), len(rig.calls)) == ([], 9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rig", "fault"),
    [*product(["openai"], FAULTS), *product(["anthropic"], ["500", "403", "dropped"])],
    indirect=["rig"],
)
def test_a_lasting_failure_stops_the_model_and_poisons_nothing(rig, fault):
    rig.server.respond = lambda call: (FAULTS[fault] if call.number >= 4 else answer)(call)
    with pytest.raises(JaxfidError, match="Replies so far are kept"):
        rig.score(rows(4), retries=1, concurrency=1)
    spent = len(rig.calls)
    assert spent <= 4 + 2 + 1  # Two tries, and the control.
    rig.server.respond = answer
    assert_true_scores(rig.score(rows(4)), rows(4))
    assert len(rig.calls) == spent + 12 - 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rig", "fault", "bad"),
    [
        *(("openai", fault, 2) for fault in FAULTS if fault != "mute"),
        ("openai", "500", 0),
        ("gemini", "403", 0),
        ("anthropic", "500", 2),
    ],
    indirect=["rig"],
)
def test_a_row_that_always_fails_is_named_left_out_and_asked_again(rig, fault, bad):
    rig.server.respond = lambda call: (FAULTS[fault] if f" {bad} " in call.user else answer)(call)
    for _ in range(2):
        before = len(rig.calls)
        found = rig.score(rows(3), retries=1)
        assert_true_scores(found, rows(3), left_out={bad})
        (note,) = failure_notes(found)
        assert note.code == "no_score" and f"rows {bad}." in note and "retry_unanswered" not in note
    assert {call.user for call in rig.calls[before:]} == {rows(3)[bad]}
    rig.server.respond = answer
    found, before = rig.score(rows(3)), len(rig.calls)
    assert_true_scores(found, rows(3))
    assert not failure_notes(found) and not failure_notes(rig.score(rows(3)))
    assert len(rig.calls) == before


def test_a_row_that_never_gets_log_probabilities_is_not_paid_for_on_every_run(rig):
    rig.score(rows(1))
    rig.server.respond = lambda call: (FAULTS["mute"] if " 1 " in call.user else answer)(call)
    for _ in range(2):
        found = rig.score(rows(2), retries=1, concurrency=1)
        assert_true_scores(found, rows(2), left_out={1})
        assert codes(found.notes) == ["no_score"] and "api.retry_unanswered" in found.notes[0]
        # Two tries and one after the control for the row itself, then one for each edit.
        assert sum(" 1 " in call.user for call in rig.calls) == 3 + 2
    rig.server.respond = answer
    assert_true_scores(rig.score(rows(2), retry_unanswered=True), rows(2))


@pytest.mark.parametrize("rig", ["openai", "anthropic"], indirect=True)
def test_many_bad_rows_in_succession_do_not_stop_the_model(rig):
    bad = [f"{number:02}" for number in range(5, 30)]
    rig.server.respond = lambda call: (FAULTS["403"] if call.user[-3:-1] in bad else answer)(call)
    for _ in range(2):
        assert [one.status for one in rig.run(jobs(32))] == ["ok"] * 5 + ["failed"] * 25 + [
            "ok"
        ] * 2


@both_sdks
def test_unanswered_and_overlong_rows_are_asked_again_on_request(rig):
    texts = rows(4)
    rig.store_as_released(texts[:1], FAULTS["empty"])
    rig.store_as_released(texts[1:2], lambda call: call.too_long())
    rig.store_as_released(texts[2:3], lambda call: call.blocked())
    rig.store_as_released(texts[3:], answer)
    found = rig.score(texts, unit="none")
    assert found.prompts["log_odds"].notna().tolist() == [False, False, True]
    assert codes(found.notes).count("no_score") == 2
    assert (list(found.skipped), rig.calls) == ([1], [])
    for again in (True, True, False):
        found = rig.score(texts, unit="none", retry_unanswered=again)
        assert found.prompts["log_odds"].notna().tolist() == [True] * 4
        assert sorted(call.user for call in rig.calls) == texts[:3]


def test_models_that_cannot_run_do_not_block_the_others(rig, cli):
    broken = {
        "retired": lambda call: error(404, "The model does not exist"),
        "together": lambda call: error(400, "Unable to access non-serverless model"),
        "locked": lambda call: error(401, "No."),
        "thinker": lambda call: call.listing([("<think>", 0.0)]),
    }
    rig.server.respond = lambda call: broken.get(call.body["model"], answer)(call)
    Path("rows.json").write_text(json.dumps([{"text": text} for text in rows(3)]))
    run = cli(
        *("task=custom", "task.path=rows.json", "task.template={text}", "task.labels=[yes,no]"),
        f"models=[{','.join(f'openai:{name}' for name in [*broken, 'well'])}]",
        *(f"api.base_url={rig.url}", "analyses=[]", "bootstrap.resamples=20"),
        "target=openai:retired",
        fails=True,
    )
    assert run.code == 1
    assert (
        run.table("prompts.parquet").dropna(subset="log_odds")["model"].tolist()
        == ["openai:well"] * 3
    )
    failures = run.json()["failures"]
    assert list(failures) == [f"openai:{name}" for name in broken]
    assert "no longer offers this model" in failures["openai:together"]
    assert len(rig.calls) == 3 + 3 + 9


def test_a_presets_notice_explains_a_model_that_is_gone(rig, caplog):
    rig.server.respond = lambda call: error(404, "No such model")
    model, *rest = rig.parts()
    scorer = RemoteScorer(replace(model, notice="It retired in May."), *rest)
    with closing(scorer), pytest.raises(JaxfidError, match=r"No such model\. It retired in May"):
        scorer.prepare(jobs(2), LABELS)
    assert "It retired in May" in caplog.text


def test_a_search_for_system_prompts_passes_over_a_lost_model_and_names_versions(rig, cli):
    def respond(call):
        if call.body["model"] == "retired":
            return error(404, "The model does not exist")
        if call.body["model"] == "teacher":
            return call.text("```\nThink hard.\n```")
        reply = answer(call)
        reply.body["model"] = "m-1" if call.system == "Judge." else "m-2"
        return reply

    rig.server.respond = respond
    for name, texts in (("test", rows(3)), ("dev", rows(15)[3:])):
        Path(f"{name}.json").write_text(json.dumps([{"text": one, "ok": "no"} for one in texts]))
    own = (
        "dev_path=dev.json",
        "reflector=openai:teacher",
        "steps=1",
        "minibatch=6",
        "feedback=null",
    )
    run = cli(
        *("+experiment=system_prompts", "task=custom", "task.path=test.json", "task.answer=ok"),
        *("task.template={text}", "task.labels=[yes,no]", "task.system=Judge.", "analyses=[]"),
        *("models=[openai:m,openai:retired]", f"api.base_url={rig.url}", "bootstrap.resamples=20"),
        *(f"system_prompts.{setting}" for setting in own),
        fails=True,
    )
    assert list(run.json()["failures"]) == ["openai:retired"]
    assert run.table("prompts.parquet")["model"].tolist() == ["openai:m"] * 3
    assert "compared prompts on replies from m-1 (" in str(run.json()["tasks"]["custom"]["notes"])


@both_sdks
@pytest.mark.parametrize(
    ("token", "advice"),
    [
        ("<think>", "reasons before it answers"),
        ("<|channel|>", "reasons before it answers"),
        ('{"', "starts as JSON"),
        ("**", "markup"),
        ("The", "task.stems"),
    ],
)
def test_a_model_that_lists_no_label_stops_at_the_probe(rig, token, advice):
    rig.server.respond = lambda call: call.listing([(token, -0.01), ("Okay", -6.0)])
    with pytest.raises(JaxfidError, match=advice):
        rig.scorer().prepare(jobs(50), LABELS)
    assert len(rig.calls) == 3
    assert rig.scorer().quote(jobs(50), LABELS).cached == 0


def test_rows_without_a_label_pass_once_another_has_had_one(rig):
    rig.run(jobs(1))
    rig.server.respond = lambda call: call.listing([("The", -0.01)])
    assert [score.status for score in rig.run(jobs(5))] == ["ok"] * 5


@both_sdks
def test_a_lone_surrogate_is_stored_as_text(rig):
    def respond(call):
        if " 1 " in call.user and call.gemini:
            return Reply({"promptFeedback": {"blockReason": "no \ud83d"}})
        if " 1 " in call.user:
            return Reply({"choices": [{"message": {"refusal": "no \ud83d"}}]})
        if " 2 " in call.user:
            return error(403, "never \udc00")
        reply = call.listing([("\ud83d", -0.1), ("yes", -4.0), ("no", -5.0)])
        reply.body |= {"model": "m\ud83d", "system_fingerprint": "\ud83d"}
        return reply

    rig.server.respond = respond
    found = rig.score(rows(3))
    assert found.prompts["log_odds"].tolist() == pytest.approx([1, math.nan, math.nan], nan_ok=True)
    notes = " ".join(found.notes).encode()
    assert rb"no \ud83d" in notes and rb"never \udc00" in notes and rb"'\ud83d' 0.90" in notes


def test_only_an_api_is_given_advice_about_tokens(tmp_path, caplog):
    model = jaxfid.FunctionScorer("mine", lambda prompt: {"yes": -0.1})
    with caplog.at_level(logging.WARNING):
        jaxfid.score(model, rows(14), labels=["yes", "no"], store=tmp_path)
    assert "mine has given no finite value for no in its first 40 scores" in caplog.text
    assert "task.stems" not in caplog.text
