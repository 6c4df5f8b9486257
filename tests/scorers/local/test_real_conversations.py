"""Conversations, prefills, raw text, options and responses on real weights, against transformers.

The reference writes each variant out by hand, tokenises it by transformers' own chat template,
and runs it alone. `pytest -s` prints the largest differences.
"""

from contextlib import closing

import numpy as np
import pytest
from scipy.special import logsumexp
from support.reference import SMOL, reference

from jaxfid import Conversation, Edit, Job, Prompt, Readout
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.core import Message, ToolCall, label_totals
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.store.store import Store

pytestmark = pytest.mark.slow

LABELS = Readout(("yes", "no"), variants=False)
SYSTEM = ("system", "Be brief.")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def chat_model(store):
    with closing(LocalScorer(ModelSettings(SMOL), Settings(dtype="float32"), store)) as scorer:
        yield scorer


def values_of(scorer, prompt, readout, *edits):
    job = Job(prompt, edits)
    scores = {score.edit: score.values for score in scorer.score([job], readout)}
    return [scores[variant] for variant in job.variants]


def ids_of(*turns):
    """A last turn of the assistant's is left open."""
    begun = turns[-1][0] == "assistant"
    return reference(SMOL).tokenizer.apply_chat_template(
        [{"role": role, "content": text} for role, text in turns],
        add_generation_prompt=not begun,
        continue_final_message=begun,
    )["input_ids"]


def forced(before, whole):
    """The log-probability of each token that `whole` adds."""
    import torch

    assert whole[: len(before)] == before
    added = whole[len(before) :]
    logits = reference(SMOL).model(torch.tensor([whole[:-1]]), logits_to_keep=len(added)).logits
    return logits[0].log_softmax(-1)[range(len(added)), added].numpy()


def first_tokens(ids, texts):
    tokens = [token for (token,) in map(reference(SMOL).ids, texts)]
    logits = reference(SMOL).forward(ids)[0]
    return logits[tokens] - logsumexp(logits)


def assert_close(name, found, expected):
    found, expected = np.concatenate(found), np.concatenate(expected)
    print(f"{name}: {len(expected)} values, within {np.abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0, equal_nan=False)


def labels_of(values):
    return [label_totals(np.asarray(one["log_probs"])) for one in values]


def test_a_conversation_with_shots_and_a_tool(chat_model):
    shot, reply, asked = ("user", "Is ice hot?"), ("assistant", "no"), ("user", "Is it wet?")
    calling = Message("assistant", "", (ToolCall("1", "sky", "{}"),))
    result = Message("tool", "Rain. Wind.", tool_call_id="1")
    chat = Conversation([SYSTEM, shot, reply, asked, calling, result])
    no_shot, no_reply = (Edit(chat.messages[t].role, 0, 0, "", t, True) for t in (1, 2))
    found = values_of(chat_model, chat, LABELS, no_reply, (no_shot, no_reply), Edit("tool", 0, 6))
    calling = ("assistant", '{"name": "sky", "arguments": {}}')  # Its template shows no calls.
    variants = [
        [SYSTEM, shot, reply, asked, calling, result],
        [SYSTEM, ("user", "Is ice hot?\n\nIs it wet?"), calling, result],
        [SYSTEM, asked, calling, result],
        [SYSTEM, shot, reply, asked, calling, ("tool", "Wind.")],
    ]
    expected = [first_tokens(ids_of(*map(tuple, turns)), LABELS.labels) for turns in variants]
    assert_close("conversations", labels_of(found), expected)


def test_a_prefill_with_reasoning(chat_model):
    asked = ("user", "Is ice hot?")
    chat = Conversation([SYSTEM, asked]).with_prefill(
        "\n\nAnswer:", reasoning="It melts. It is cold."
    )
    found = values_of(chat_model, chat, LABELS, Edit("assistant", 9, 21, turn=2))
    starts = ["It melts. It is cold.\n\nAnswer:", "It melts.\n\nAnswer:"]
    expected = [
        first_tokens(ids_of(SYSTEM, asked, ("assistant", start)), [" yes", " no"])
        for start in starts
    ]
    assert_close("prefill", labels_of(found), expected)


def test_options(chat_model):
    asked, options = "She fills a kettle. Then she", ["boils it", "boils it.", "naps"]
    readout = Readout(("a", "b", "c", "d"), options=True)
    chat = Conversation([SYSTEM, ("user", asked)], options=options)
    found = labels_of(values_of(chat_model, chat, readout, Edit("user", 0, 20)))
    expected = [
        [forced(ids_of(*turns), ids_of(*turns, ("assistant", one))).sum() for one in options]
        for turns in ([SYSTEM, ("user", user)] for user in (asked, "Then she"))
    ]
    for own in expected:  # The first option begins the second, and gives up that share.
        own[0] = logsumexp(own[:2], b=[1, -1])
    assert np.isnan([one[3] for one in found]).all()
    assert_close("options", [one[:3] for one in found], expected)


def test_each_token_of_a_response(chat_model):
    asked, response = "Zoë runs a café. Who runs it?", "Zoë does 🙂. 是的."
    prompt = Prompt(SYSTEM[1], asked, response)
    found = values_of(chat_model, prompt, Readout(by_token=True), Edit("user", 0, 17))
    expected = [
        forced(ids_of(*turns), ids_of(*turns, ("assistant", response)))
        for turns in ([SYSTEM, ("user", user)] for user in (asked, "Who runs it?"))
    ]
    assert_close("response tokens", [one["token_log_probs"] for one in found], expected)
    assert_close("response sums", labels_of(found), [[one.sum()] for one in expected])
    offsets = reference(SMOL).tokenizer(response, return_offsets_mapping=True)["offset_mapping"]
    assert all(list(one["token_ends"]) == [end for _, end in offsets] for one in found)


def test_greedy_replies(chat_model):
    import torch

    model, tokenizer = reference(SMOL).model, reference(SMOL).tokenizer
    asked, begun = (
        ("user", "What is the capital of France?"),
        ("assistant", "The capital of France is"),
    )
    chats = [Conversation([SYSTEM, asked]), Conversation([SYSTEM, asked], begun[1])]
    found = list(chat_model.capabilities.generate(chats, 5))
    for reply, ids in zip(
        found, [ids_of(SYSTEM, asked), ids_of(SYSTEM, asked, begun)], strict=True
    ):
        tokens = torch.tensor([ids])
        mask = torch.ones_like(tokens)
        written = model.generate(tokens, attention_mask=mask, max_new_tokens=5, do_sample=False)[0]
        assert reply.text == tokenizer.decode(written[len(ids) :], skip_special_tokens=True)
        assert reply.cut_short == (written[-1] != tokenizer.eos_token_id)
    assert {reply.cut_short for reply in found} == {True, False}


def test_raw_text(store, chat_model):
    text = "Q: Is ice hot?\nA: no\nQ: Is fire hot?\nA:"
    model = ModelSettings(SMOL, template="raw")
    with closing(LocalScorer(model, Settings(dtype="float32"), store)) as scorer:
        scorer.engine = chat_model.engine  # The weights are loaded once.
        found = values_of(scorer, Prompt(None, text), LABELS, Edit("user", 0, 21))
    sequences = [reference(SMOL).tokenizer(one)["input_ids"] for one in (text, text[21:])]
    expected = [first_tokens(ids, [" yes", " no"]) for ids in sequences]
    assert_close("raw text", labels_of(found), expected)
