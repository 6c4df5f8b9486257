"""Servers whose numbers are not what they seem: doubled, scaled, or of a prompt cut short."""

import math

import numpy as np
import pytest
from support.api_rig import LABELS, answer, assert_true_scores, both_sdks, jobs, odds, rows
from support.api_servers import error, log_odds

from jaxfid.core import Conversation, Edit, Job, Prompt, Readout
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.remote.truncation import cut_prompts
from jaxfid.store.store import Store

# Tokens that are listed twice


@both_sdks
@pytest.mark.parametrize(
    ("masses", "ids", "total"),
    [
        ((0.3, 0.3), (None, None), 0.3),
        ((0.3, 0.3), (0, 0), 0.3),
        ((0.3, 0.3), (0, 7), 0.6),
        ((0.3, 0.2), (None, None), 0.5),
    ],
)
def test_a_token_listed_twice_counts_once(rig, masses, ids, total):
    def respond(call):
        tokens = [*(("yes", math.log(mass)) for mass in masses), ("no", math.log(0.35))]
        return call.listing(tokens, ids=[*ids, 9])

    rig.server.respond = respond
    assert odds(rig.run(jobs(1))[0]) == pytest.approx(math.log(total / 0.35))


@pytest.mark.parametrize("values", [(-0.1, -0.2), (0.0, 0.0), (12.5, -3.0), (math.inf, -3.0)])
def test_a_total_above_one_is_never_accepted(rig, values):
    def respond(call):
        return call.listing(list(zip(("yes", "no"), values, strict=True)))

    rig.server.respond = respond
    with pytest.raises(JaxfidError, match=r"more than 1.*raw log-probabilities"):
        rig.run(jobs(5))
    rig.server.respond = lambda call: (respond if "01" in call.user else answer)(call)
    assert [score.status for score in rig.run(jobs(2), retries=0)] == ["ok", "unanswered"]


def test_rounding_may_lift_the_total_above_one(rig):
    assert odds(rig.read([("yes", 0.0), ("no", -5.5)])) == pytest.approx(5.5)


# Temperature and top_p


def pins(call):
    options = call.body["generationConfig"] if call.gemini else call.body
    return options.get("temperature"), options.get("topP" if call.gemini else "top_p")


def tempered(call):
    """Lists its values after the temperature, which is 0.5 unless it is set."""
    value = log_odds(call.user) / (pins(call)[0] or 0.5)
    return call.listing([("yes", -np.logaddexp(0, -value)), ("no", -np.logaddexp(0, value))])


@both_sdks
def test_a_new_shelf_pins_both(rig):
    rig.server.respond = tempered
    assert_true_scores(rig.score(rows(2)), rows(2))
    assert {pins(call) for call in rig.calls} == {(1, 1)}


@both_sdks
def test_extra_outranks_the_pins(rig):
    own = {"temperature": 0.2, "top_p": None}
    if rig.service == "gemini":
        own = {"generationConfig": {"temperature": 0.2, "topP": None}}
    assert rig.score(rows(1), extra=own).notes == []
    assert {pins(call) for call in rig.calls} == {(0.2, None)}


@pytest.mark.parametrize(
    ("rig", "rejected", "message", "sent"),
    [
        ("openai", [(1, 1), (1, None)], "Unsupported parameter: 'temperature'", (None, 1)),
        ("openai", [(1, 1)], "`temperature` and `top_p` cannot both be specified", (1, None)),
        ("gemini", [(1, 1)], 'Unknown name "topP"', (1, None)),
        ("openai", [(1, 1)], "Bad request", (None, None)),
    ],
    indirect=["rig"],
)
def test_a_rejected_pin_is_given_up_once_and_named(rig, rejected, message, sent):
    rig.server.respond = lambda call: (
        error(400, message) if pins(call) in rejected else answer(call)
    )
    for count in (1, 2):
        found = rig.score(rows(count))
        assert_true_scores(found, rows(count))
        assert "stayed at the server's defaults" in found.notes[0]
    assert [pins(call) for call in rig.calls] == [(1, 1)] + [sent] * 6


@both_sdks
def test_a_released_store_is_extended_as_it_began(rig):
    texts = rows(4)
    rig.server.respond = tempered
    rig.store_as_released(texts[:2], tempered)
    for count, calls in [(2, 0), (3, 1), (4, 2)]:
        found = rig.score(texts[:count], unit="none")
        np.testing.assert_allclose(
            found.prompts["log_odds"] / 2, list(map(log_odds, texts[:count]))
        )
        assert [pins(call) for call in rig.calls] == [(None, None)] * calls
        (note,) = found.notes
        assert "temperature and top_p stayed at the server's defaults" in note


def test_a_released_shelf_stays_unpinned_for_new_rows_and_a_new_shelf_does_not(rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jaxfid.scorers.remote.scorer.METHOD", 1)
        Store(rig.store).shelf(rig.scorer().fingerprint(), LABELS).folder.mkdir(parents=True)
    rig.run(jobs(1))
    rig.run(jobs(2)[1:], Readout(("no", "yes")))
    assert [pins(call) for call in rig.calls] == [(None, None), (1, 1)]


def test_pinned_and_unpinned_replies_are_not_pooled(rig):
    texts = rows(3)
    rig.server.respond = tempered
    rig.score(texts[:2], unit="none")
    rig.store_as_released(texts[2:], tempered)
    found = rig.score(texts, unit="none")
    np.testing.assert_allclose(found.prompts["log_odds"], [*map(log_odds, texts[:2]), math.nan])
    assert "m-1 with nothing pinned (1 score, undated)" in found.notes[0]
    assert len(rig.calls) == 2
    found = rig.score(texts, unit="none", update_version=True)
    np.testing.assert_allclose(found.prompts["log_odds"], list(map(log_odds, texts)))


# Prompts that are cut short

LONG = " ".join(f"Sentence number {n} says rather little about anything at all." for n in range(6))


def cutting(context):
    """Reads the last `context` words, and reports how many it read."""

    def respond(call):
        words = call.user.split()[-context:]
        value = log_odds(" ".join(words))
        reply = call.listing([("yes", -np.logaddexp(0, -value)), ("no", -np.logaddexp(0, value))])
        return call.counted(reply, len(words))

    return respond


@pytest.mark.parametrize(
    ("rig", "unit"),
    [("openai", "sentence"), ("gemini", "sentence"), ("openai", "none")],
    indirect=["rig"],
)
def test_a_prompt_that_the_server_cuts_is_named_and_can_be_asked_again(rig, unit):
    texts = [*rows(2), LONG]
    rig.server.respond = cutting(30)
    found = rig.score(texts, unit)
    assert list(found.skipped) == [2] and "read 30 tokens and dropped" in found.skipped[2]
    np.testing.assert_allclose(found.prompts["log_odds"], list(map(log_odds, texts[:2])))
    rig.server.respond, before = cutting(1000), len(rig.calls)
    found = rig.score(texts, unit, retry_unanswered=True)
    np.testing.assert_allclose(found.prompts["log_odds"], list(map(log_odds, texts)))
    assert all("Sentence" in call.user for call in rig.calls[before:])


def test_one_short_prompt_tells_a_limit_from_a_made_up_count(rig, tmp_path):
    rig.server.respond = cutting(30)
    for _ in range(2):
        with pytest.raises(JaxfidError, match="read 30 tokens and dropped"):
            rig.score([LONG])
        assert len(rig.calls) == 7 + 1
    rig.store = tmp_path / "other"
    rig.server.respond = lambda call: call.counted(answer(call), 30)
    assert_true_scores(rig.score([LONG]), [LONG])


def by_word(text):
    spaces = [index for index, letter in enumerate(text) if letter == " "]
    spans = zip([0, *spaces], [*spaces, len(text)], strict=True)
    return Job(Prompt(None, text), tuple(Edit("user", *span) for span in spans))


def cut_among(texts, count):
    work = list(map(by_word, texts))
    counts = {
        job.prompt.key(edit): count(job.prompt.edited(edit).user)
        for job in work
        for edit in job.variants
    }
    return [prompt.user for prompt in cut_prompts(work, counts)]


HONEST = [
    LONG,
    "a b c d e f g h i j k l m n o p q r s t u v w x y z " * 3,
    "今天天气很好。 我们一起去公园散步吧。 " * 20,
    "def f(x):\n" + " " * 400 + "return {x: [x]}  # " + "=" * 300,
    "Short.",
]


@pytest.mark.parametrize(
    "count",
    [
        lambda text: 100,
        lambda text: 30 + len(text) // 4,
        lambda text: 30 + len(text.split()),
        lambda text: len(text.encode()),
    ],
)
def test_honest_and_constant_counts_raise_no_alarm(count):
    assert cut_among(HONEST, count) == []
    assert [cut_among([text], count) for text in HONEST] == [[]] * len(HONEST)


@pytest.mark.parametrize(("context", "kept"), [(350, 350), (350, 260)])
def test_a_cut_is_found_by_word_and_below_the_highest_count(context, kept):
    def count(text):
        return len(text.split()) if len(text.split()) <= context else kept

    assert cut_among([LONG * 5, LONG * 6 + " more" * 5, "Short."], count) == [
        LONG * 6 + " more" * 5
    ]


@pytest.mark.parametrize("limit", [None, 40])
def test_text_that_a_template_leaves_out_of_earlier_replies_is_no_cut(limit):
    thought, question = "Let me think this over. " * 40, "Now answer this one. " * 12
    prompt = Conversation([("user", "Hello"), ("assistant", thought), ("user", question)])
    edits = [Edit("assistant", at, at + 24) for at in range(0, 480, 24)]
    job = Job(prompt, (*edits, *(Edit("user", at, at + 21) for at in (0, 21, 42))))
    counts = {
        prompt.key(edit): min(len(prompt.edited(edit).user.split()), limit or 999)
        for edit in job.variants
    }
    assert cut_prompts([job], counts, control=5) == ({prompt: limit} if limit else {})


def test_cached_tokens_that_the_count_leaves_out_are_added(rig):
    def respond(call):
        reply = call.counted(answer(call), 30)
        reply.body["usage"]["prompt_tokens_details"] = {"cached_tokens": 10 + 90 * call.number}
        return reply

    rig.server.respond = respond
    assert [score.values["prompt_tokens"] for score in rig.run(jobs(2))] == [30, 130]
