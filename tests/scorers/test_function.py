"""A function as a model, on conversations, options and responses."""

import numpy as np
import pytest

import jaxfid
from jaxfid import (
    Conversation,
    Edit,
    FunctionScorer,
    JaxfidError,
    Job,
    Message,
    Prompt,
    Readout,
    ToolCall,
)

LABELS, RESPONSE = Readout(("yes", "no")), Readout(by_token=True)
CHAT = Conversation([("user", "a b"), ("assistant", "c"), ("user", "d")], "So:")


def scored(function, prompt, readout, *edits):
    scorer = FunctionScorer("m", function)
    return [score.values for score in scorer.score([Job(prompt, edits)], readout)]


def test_a_function_gets_the_whole_edited_conversation():
    def by_length(prompt):
        return {"yes": -len("".join(text for _, text in prompt.turns))}

    values = scored(by_length, CHAT, LABELS, Edit("user", 0, 2, turn=0))
    assert [one["log_probs"][0, 0] for one in values] == [-8, -6]


def test_options_are_the_keys():
    prompt = Conversation([("user", "a")], options=["up", "down", "up"])
    readout = Readout(("0", "1", "2", "3"), options=True)
    (values,) = scored(lambda _: {"down": -2, "up": -1}, prompt, readout)
    np.testing.assert_equal(values["log_probs"][:, 0], [-1, -2, -1, np.nan])


def test_a_response_comes_whole_or_by_token():
    prompt = Prompt(None, "a", "Hi🙂.")
    tokens = [("Hi", -1), ("", -0.5), ("🙂", -0.25), (".", 0)]
    (values,) = scored(lambda _: tokens, prompt, RESPONSE)
    assert values["token_log_probs"].tolist() == [-1, -0.5, -0.25, 0]
    assert (values["token_ends"].tolist(), values["log_probs"][0, 0]) == ([2, 3, 3, 4], -1.75)
    (values,) = scored(lambda one: {one.completion: -3}, prompt, RESPONSE)
    assert list(values) == ["log_probs"] and values["log_probs"][0, 0] == -3


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([("It", -1), ("is", -1)], "spaces included"),
        ([-1, -1], "each token's text"),
        ([], "each token's text"),
        ([("It", -3), (" is", 0.5)], "at most 0"),
    ],
)
def test_wrong_tokens_are_refused(tokens, message):
    with pytest.raises(JaxfidError, match=message):
        scored(lambda _: tokens, Prompt(None, "a", "It is"), RESPONSE)


def test_a_function_is_asked_more_often_where_an_events_effect_is_undecided(tmp_path):
    asked = []

    def agent(prompt):
        asked.append(prompt.user)
        if "Send" not in prompt.user or ("Now" not in prompt.user and len(asked) % 4 == 0):
            return "Here is the summary."
        return Message("assistant", "", (ToolCall("1", "send", "{}"),))

    for _ in range(2):
        scorer = FunctionScorer("m", agent, "1")
        result = jaxfid.score(scorer, ["Hello. Send it. Now."], event="calls:send", store=tmp_path)
        counts = result.segments[["count_does", "count_does_not"]].to_numpy().tolist()
        assert (counts, len(asked)) == ([[8, 0], [0, 8], [24, 8]], 32 + 48)


def test_a_function_whose_first_replies_have_no_label_stops(tmp_path):
    asked, texts = set(), list("abcdefgh")
    scorer = FunctionScorer("m", lambda prompt: asked.add(prompt.user) or "So => no", "1")
    options = {"labels": ["yes", "no"], "unit": "none", "store": tmp_path}
    with pytest.raises(JaxfidError, match=r"'So => no'.*task\.label_pattern"):
        jaxfid.score(scorer, texts, **options)
    assert len(asked) == 3
    result = jaxfid.score(scorer, texts, label_pattern=r"=> (\w+)", **options)
    assert result.prompts["count_no"].tolist() == [8] * 8


@pytest.mark.parametrize(("answer", "again"), [("no", True), ({"yes": -1, "no": -1}, False)])
def test_only_counts_are_made_anew_when_the_reader_changes(tmp_path, monkeypatch, answer, again):
    def calls():
        asked = []
        scorer = FunctionScorer("m", lambda prompt: asked.append(prompt) or answer, "1")
        jaxfid.score(scorer, ["a"], labels=["yes", "no"], unit="none", store=tmp_path)
        return bool(asked)

    with monkeypatch.context() as earlier:
        earlier.setattr("jaxfid.scorers.counting.METHOD", 1)
        assert [calls(), calls()] == [True, False]
    assert [calls(), calls()] == [again, False]
