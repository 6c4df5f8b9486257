"""Prompts that a server cuts are found from its counts of tokens."""

import numpy as np
import pytest
from support.api_rig import answer, assert_true_scores, jobs, rows
from support.api_servers import log_odds

from jaxfid.core import Conversation, Edit, Job, Prompt
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.remote.truncation import cut_prompts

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
