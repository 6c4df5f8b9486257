"""`explain` with no settings, on made-up models whose true sources are known."""

import json
import math
import random
from pathlib import Path

import pandas as pd
import pytest

import jaxfid
from jaxfid.core import Conversation, Prompt
from jaxfid.study.logged import key_event

SYSTEM = "You work at a library. Be brief."
QUESTION = (
    '<doc id="loans">Books are lent for 21 days. Maps stay here.</doc>\n'
    '<doc id="fines">A late book costs $2. Children pay nothing.</doc>\n\nWhat are the rules?'
)
REPLY = "You have 21 days. Then it is $2."
CHAT = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
ANSWERED = [*CHAT, {"role": "assistant", "content": REPLY}]


def parts(text):
    return [{"type": "text", "content": text}]


FORMATS = {
    "chat": {"messages": ANSWERED},
    "responses": {
        "request": {"model": "m", "instructions": SYSTEM, "input": QUESTION},
        "response": {
            "output": [
                {
                    "type": "message",
                    "role": "assistant",
                    "content": [{"type": "output_text", "text": REPLY}],
                }
            ]
        },
    },
    "anthropic": {
        "request": {"system": SYSTEM, "messages": CHAT[1:]},
        "response": {"role": "assistant", "content": [{"type": "text", "text": REPLY}]},
    },
    "gemini": {
        "request": {
            "systemInstruction": {"parts": [{"text": SYSTEM}]},
            "contents": [{"role": "user", "parts": [{"text": QUESTION}]}],
        },
        "response": {"candidates": [{"content": {"role": "model", "parts": [{"text": REPLY}]}}]},
    },
    "opentelemetry": {
        "attributes": {
            "gen_ai.system_instructions": json.dumps(parts(SYSTEM)),
            "gen_ai.input.messages": json.dumps([{"role": "user", "parts": parts(QUESTION)}]),
            "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts(REPLY)}]),
        }
    },
    "sharegpt": {
        "conversations": [
            {"from": "system", "value": SYSTEM},
            {"from": "human", "value": QUESTION},
            {"from": "gpt", "value": REPLY},
        ]
    },
}


def seen(prompt):
    return " ".join(turn.text for turn in prompt.turns)


def copying(prompt):
    """A word of the reply costs 5 nats unless the prompt has it, and every deletion a little."""
    words, text = prompt.completion.replace(" ", "\0 ").split("\0"), seen(prompt)
    noise = len(text) % 7 / 100
    return [(word, -noise - (0 if word.strip(" .") in text else 5)) for word in words]


COPIER = jaxfid.FunctionScorer("copier", copying)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(*rows):
    Path("log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "log.jsonl"


def test_each_sentence_of_a_logged_reply_is_printed_with_its_source():
    lines = str(jaxfid.explain(COPIER, ANSWERED)).splitlines()
    assert lines[0] == "“You have 21 days.”"
    assert lines[1].split(None, 2)[1:] == ["loans", "Books are lent for 21 days."]
    assert float(lines[1].split()[0]) == pytest.approx(10, abs=0.3)
    after = lines[lines.index("“Then it is $2.”") + 1]
    assert after.split(None, 2)[1:] == ["fines", "A late book costs $2."]
    assert "Maps" not in "".join(lines)
    assert "These are the sources for copier. The log does not say which model wrote" in lines[-1]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_segments_and_scores(name):
    expected = jaxfid.explain(COPIER, ANSWERED)
    assert set(expected.segments["role"]) == {"system", "user"}
    for prompt in (FORMATS[name], saved(FORMATS[name])):
        explained = jaxfid.explain(jaxfid.FunctionScorer("copier", copying), prompt)
        for table in ("segments", "sources"):
            wanted = getattr(expected, table)
            pd.testing.assert_frame_equal(getattr(explained, table)[wanted.columns], wanted)


def test_noise_is_neither_named_nor_painted():
    explanation = jaxfid.explain(COPIER, [*CHAT, {"role": "assistant", "content": "Hello!"}])
    assert explanation.segments["attribution"].abs().max() > 0
    assert "Nothing in the prompt stands out from noise." in str(explanation)
    assert "<mark id=" not in explanation._repr_html_()


def test_bare_markup_is_no_sentence_to_explain():
    reply = {"role": "assistant", "content": "<think>\nMaps stay.\n</think>\n\nNo."}
    lines = str(jaxfid.explain(COPIER, [*CHAT, reply])).splitlines()
    assert [line for line in lines if line.startswith("“")] == ["“Maps stay.”", "“No.”"]


def test_users_text_stays_text():
    hostile = "<script>alert(1)</script> \x1b[31m wombat"
    chat = [("user", f"Hello there.\n\n{hostile}"), ("assistant", hostile)]
    explanation = jaxfid.explain(COPIER, chat)
    assert "wombat" in str(explanation).splitlines()[1]
    assert "\x1b" not in str(explanation) + explanation._repr_html_()
    assert "<script" not in explanation._repr_html_()


def test_labels_keep_the_scope_that_they_had():
    model = jaxfid.FunctionScorer("even", lambda _: {"a": -1.0, "b": -2.0})
    assert set(jaxfid.explain(model, CHAT, labels=["a", "b"]).segments["role"]) == {"user"}


def test_the_chosen_label_is_explained_whatever_its_place():
    def model(prompt):
        shares = [0.05, 0.05, 0.9] if "Maps" in prompt.user else [0.45, 0.45, 0.1]
        return dict(zip("abc", map(math.log, shares), strict=True))

    explanation = jaxfid.explain(jaxfid.FunctionScorer("f", model), CHAT, labels=list("abc"))
    heading, source = str(explanation).splitlines()[:2]
    assert heading == "“c” (probability 90%)"
    assert source.startswith(f"  +{math.log(81):.2f}")
    assert source.endswith("Maps stay here.")


def test_an_event_has_an_effect_and_an_interval_that_holds_it():
    dice = random.Random(0)

    def model(prompt):
        return "Within 21 days." if dice.random() < (0.9 if "21" in seen(prompt) else 0.1) else "?"

    explanation = jaxfid.explain(jaxfid.FunctionScorer("f", model), CHAT, event="contains:21 days")
    segments = explanation.segments
    truth = 0.8 * segments["text"].str.contains("21").to_numpy(bool)
    assert ((segments["effect_low"] <= truth) & (truth <= segments["effect_high"])).all()
    assert segments["effect"].idxmax() == truth.argmax()
    assert [line[-27:] for line in str(explanation).splitlines() if line.startswith("  ")] == [
        "Books are lent for 21 days."
    ]


def test_variants_that_needed_few_replies_still_count_in_a_comparison():
    def model(prompt):
        return "Maps!" if "Maps" in prompt.user else "No."

    models = [jaxfid.FunctionScorer(name, model) for name in "ab"]
    rows = [f"{'Maps' if n % 2 else 'Books'} stay on shelf {n}. Be quiet." for n in range(12)]
    compared = jaxfid.compare(models, rows, event="contains:Maps")
    segments = compared.segments
    assert (segments["count_does"] + segments["count_does_not"]).min() == 8
    assert ((segments["sampled_change"] > 0) == (segments["effect"] == 1)).all()
    assert segments["sampled_change"].notna().all()


def test_a_reply_with_no_label_counts_as_something_else():
    model = jaxfid.FunctionScorer("f", lambda p: "yes" if "Maps" in p.user else "Hm.", samples=16)
    with pytest.warns(UserWarning, match="label"):
        lines = str(jaxfid.explain(model, CHAT, labels=["yes", "no"])).splitlines()
    assert lines[1].startswith("  +1.00")
    assert lines[1].endswith("Maps stay here.")


def test_a_system_prompts_lines_are_ranked_over_all_rows():
    rules = "Route the ticket.\nBe kind.\nRefunds go to billing.\nErasure goes to legal.\nThanks."
    topics = ["refund"] * 5 + ["erasure"] * 2 + ["crash"] * 3
    pd.DataFrame({"text": [f"Ticket {n}: {t}" for n, t in enumerate(topics)]}).to_csv("rows.csv")

    def router(prompt):
        topic = prompt.user.rpartition(" ")[2]
        lead = 4 if topic and topic in prompt.system.lower() else 1
        return {"near": -math.log1p(math.exp(-lead)), "far": -math.log1p(math.exp(lead))}

    model = jaxfid.FunctionScorer("router", router)
    explained = jaxfid.explain(model, Path("rows.csv"), system=rules, labels=["near", "far"])
    table = explained.recurring
    assert table["text"].tolist()[:2] == ["Refunds go to billing.", "Erasure goes to legal."]
    assert table["source_in"].tolist() == [5, 2, 0, 0, 0]
    assert table["mean_size"].tolist()[:2] == pytest.approx([3, 3])
    assert explained.summary.splitlines()[1] == "  +3.00  5 of 10 rows  Refunds go to billing."


@pytest.mark.parametrize(
    ("method", "calls"), [({}, range(42)), ({"method": "leave_one_out"}, [152])]
)
def test_a_long_prompt_is_searched_unless_told_otherwise(method, calls):
    lines = [f"Shelf {number} is dusty." for number in range(150)]
    lines.insert(97, "The key is under the wombat.")
    asked = set()

    def model(prompt):
        asked.add(prompt.user)
        return [(prompt.completion, 0 if "wombat" in prompt.user else -9)]

    chat = [("user", " ".join(lines)), ("assistant", "Wombat.")]
    explanation = jaxfid.explain(jaxfid.FunctionScorer("f", model), chat, **method)
    assert str(explanation).splitlines()[1] == "  +9.00  user  The key is under the wombat."
    assert len(asked) in calls


def test_many_sentences_and_rows_fit_a_screen():
    long = {"messages": [*CHAT, {"role": "assistant", "content": "Maps stay here. " * 30 + REPLY}]}
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"Case{n}."},
                {"role": "assistant", "content": f"Case{n}."},
            ]
        }
        for n in range(30)
    ]
    for log in ([long], rows):
        assert len(jaxfid.explain(COPIER, saved(*log)).summary.splitlines()) <= 18


def test_a_conversation_keeps_its_tools():
    tool = jaxfid.Tool("find", "Finds a wombat. Is slow.")
    prompt = Conversation([("user", "Go."), ("assistant", "wombat")], tools=[tool])
    assert "tool find  Finds a wombat." in str(jaxfid.explain(COPIER, prompt))


@pytest.mark.parametrize(
    ("reply", "event"),
    [
        ("It is 40 days now, and you have 90 days.", "contains:90 days"),
        ("That will be $12.50 in all.", "contains:$12.50"),
        ("You should certainly contact Wilhelmina about it.", "contains:Wilhelmina"),
        ("No.", r"matches:(?i)\bNo\b"),
        ("<think>It is 90 days.</think>\nYes.", r"matches:(?i)\bYes\b"),
        ("1. Write to Wilhelmina [2].", "contains:Wilhelmina"),
        ("👍", "contains:👍"),
    ],
)
def test_a_text_becomes_the_event_of_what_it_cites(reply, event):
    prompt = Prompt(
        "1. Returns take 90 days, and cost $12.50. Ask Wilhelmina.", "It has been 40 days."
    )
    assert str(key_event(reply, prompt)) == event
