"""Deleting whole turns, and editing the start of the reply."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.chats import chats, with_deletions

from jaxfid import Conversation, Edit, Prompt, Readout
from jaxfid.core import Message, Segment, ToolCall

WORDS = st.text("abcdefgh", min_size=1, max_size=3)


@given(with_deletions(chats(WORDS)))
def test_only_the_deleted_text_goes_and_the_speakers_stay_in_order(case):
    chat, edits = case
    left, dropped = chat.edited(edits).messages, {edit.turn for edit in edits}

    def words(messages):
        return [(one.role, word) for one in messages for word in one.text.split()]

    def tools(messages):
        return [(one.tool_calls, one.tool_call_id) for one in messages if not one.is_plain]

    assert words(left) == words(one for at, one in enumerate(chat.messages) if at not in dropped)
    assert tools(left) == tools(chat.messages)
    speakers = "".join("c" if one.tool_calls else one.role[0] for one in left)
    assert re.fullmatch(r"s?u(ct+)*(au(ct+)*)*", speakers)


@pytest.mark.parametrize(
    ("dropped", "expected"),
    [
        ([0], ["1", "2", "3", "4", "5"]),
        ([1], ["0", "", "2", "3", "4", "5"]),
        ([2], ["0", "1\n\n3", "4", "5"]),
        ([3], ["0", "1", "2\n\n4", "5"]),
        ([1, 2], ["0", "3", "4", "5"]),
        ([5], ["0", "1", "2", "3", "4", ""]),
        ([4, 5], ["0", "1", "2", "3"]),
    ],
)
def test_a_turn_stays_empty_only_where_the_order_needs_it(dropped, expected):
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    chat = Conversation(zip(roles, "012345", strict=True))
    edits = tuple(chat.edit(Segment(turn, 0, 1), drops_turn=True) for turn in dropped)
    assert [message.text for message in chat.edited(edits).messages] == expected


def test_a_prompt_loses_its_system_turn_and_keeps_an_empty_users():
    prompt = Prompt("a", "b", "c")
    assert prompt.edited(Edit("system", 0, 1, drops_turn=True)) == Prompt(None, "b", "c")
    assert prompt.edited(Edit("user", 0, 1, drops_turn=True)) == Prompt("a", "", "c")


def test_edits_of_the_prefill_keep_the_end_of_the_reasoning():
    chat = Prompt(None, "a").with_prefill(" So:", reasoning="One. Two.")
    for segments, replacement, reasoning, rest in [
        ([(0, 5)], "", "Two.", " So:"),
        ([(0, 5), (5, 9)], "", "", " So:"),
        ([(5, 9)], "Three.", "One. Three.", " So:"),
        ([(9, 12)], "", "One. Two.", ":"),
        ([(5, 12)], "", "One. ", ":"),
    ]:
        edits = tuple(chat.edit(Segment(1, *span), replacement) for span in segments)
        assert chat.edited(edits) == Prompt(None, "a").with_prefill(rest, reasoning)
    assert chat.edited(chat.edit(Segment(1, 0, 13), drops_turn=True)) == Prompt(None, "a")


def test_all_that_can_change_a_score_changes_the_key():
    user, call = Message("user", "a"), ToolCall("1", "f", "{}")
    prompt = Conversation([user])
    keys = [
        prompt.key(),
        prompt.key(Edit("user", 0, 1)),
        prompt.key(Edit("user", 0, 1, drops_turn=True)),
        Conversation([Message("user", "a", name="Ann")]).key(),
        Conversation([user], options=["x", "y"]).key(),
        Conversation([user], options=["y", "x"]).key(),
        prompt.with_prefill("bc").key(),
        prompt.with_prefill("c", reasoning="b").key(),
        Conversation([user, Message("assistant", "")]).key(),
        Conversation([user, Message("assistant", "", (call,))]).key(),
        Conversation([user, Message("assistant", "", (call._replace(arguments="[]"),))]).key(),
        *(Readout(("a", "b"), options=options).key for options in (False, True)),
        *(Readout(by_token=by_token).key for by_token in (False, True)),
    ]
    assert len(set(keys)) == len(keys)
