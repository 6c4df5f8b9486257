"""A function as a model, on conversations, options and responses."""

import numpy as np
import pytest

from jaxfid import Conversation, Edit, FunctionScorer, JaxfidError, Job, Prompt, Readout
from jaxfid.scorers import counting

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


def test_stored_counts_were_read_by_todays_method():
    assert counting.METHOD == 1, "Add it to FunctionScorer.fingerprint, or stale counts are reused."
