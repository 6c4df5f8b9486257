"""Conversations and their variants: the text that results, and the keys that name it."""

import pickle
import re
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.chats import chats, with_deletions

from jaxfid import Conversation, Edit, JaxfidError, Prompt, Readout
from jaxfid.core import Message, Segment, ToolCall
from jaxfid.core.conversation import Continuation, Tool

CHAT = Conversation([("system", "Be brief."), ("user", "a b"), ("assistant", "c"), ("user", "d e")])

ROLES = st.sampled_from(["system", "user", "assistant", "tool"])
TEXTS = st.text("ab", max_size=6)
CONVERSATIONS = st.builds(
    Conversation,
    st.lists(st.tuples(ROLES, TEXTS), min_size=1, max_size=4),
    st.text("a", max_size=1),
)


@st.composite
def variants(draw):
    """A conversation, and edits of single characters in any order."""
    chat = draw(CONVERSATIONS)
    places = [(t, at) for t, (_, text) in enumerate(chat.messages) for at in range(len(text))]
    chosen = draw(st.lists(st.sampled_from(places), unique=True)) if places else []
    new = {place: draw(st.text("XY", max_size=2)) for place in chosen}
    return chat, new, tuple(chat.edit(Segment(t, at, at + 1), new[t, at]) for t, at in chosen)


@given(variants())
def test_every_edit_lands_where_it_stood_in_the_original(case):
    chat, new, edits = case
    expected = [
        (role, "".join(new.get((turn, at), letter) for at, letter in enumerate(text)))
        for turn, (role, text) in enumerate(chat.messages)
    ]
    assert chat.edited(edits) == Conversation(expected, chat.prefill)
    assert chat.key(edits) == chat.key(edits[::-1])


@given(st.lists(variants(), min_size=2, max_size=12))
def test_different_variants_never_share_a_key(cases):
    distinct = {(chat, frozenset(edits)): chat.key(edits) for chat, _, edits in cases}
    assert len(set(distinct.values())) == len(distinct)


def test_what_a_prompt_can_express_has_the_prompts_key():
    prompt, edit = Prompt("Be brief.", "a b", "c"), Edit("user", 0, 2, "z")
    same = Conversation([("system", "Be brief."), ("user", "a b")], completion="c")
    assert same == prompt and hash(same) == hash(prompt)
    assert same.key((Edit("user", 0, 2, "z", turn=1),)) == prompt.key(edit)
    assert same.key(()) == prompt.key()
    assert Conversation(prompt.messages, "So:", "c").key() != prompt.key()


def test_an_edit_without_a_turn_is_in_the_last_message_of_its_role():
    assert [one.text for one in CHAT.edited(Edit("user", 0, 2)).messages[1::2]] == ["a b", "e"]
    assert CHAT.edited(Edit("user", 0, 2, turn=1)).messages[1].text == "b"
    assert CHAT.key(Edit("user", 0, 2)) == CHAT.key(Edit("user", 0, 2, turn=3))
    assert (CHAT.system, CHAT.user, CHAT.message("tool")) == ("Be brief.", "d e", "")


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (Edit("tool", 0, 1), "names no message"),
        (Edit("user", 0, 1, turn=2), "names no message"),
        (Edit("user", 0, 1, turn=-1), "names no message"),
        ((Edit("user", 0, 2), Edit("user", 1, 3)), "overlap"),
    ],
)
def test_impossible_variants_are_refused(variant, message):
    with pytest.raises(JaxfidError, match=message):
        CHAT.edited(variant)


def test_a_prompt_stays_a_plain_record():
    edited = Prompt(None, "a").edited(Edit("system", 0, 0, "Hello."))
    assert asdict(edited) == {"system": "Hello.", "user": "a", "completion": None}
    assert pickle.loads(pickle.dumps(edited)) == edited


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


def test_a_reply_that_carries_a_word_on_is_not_the_same_text_given():
    def both(prefill, reply):
        return [Conversation([("user", "a")], prefill, kind(reply)) for kind in (str, Continuation)]

    given, written = both("Par", "is")
    assert given != written and given.key() != written.key()
    assert written.edited(Edit("user", 0, 1)) != given.edited(Edit("user", 0, 1))
    for given, written in (both("Par", " is"), both("Par ", "is"), both("", "is")):
        assert given == written and given.key() == written.key()


TOOLS = Tool("look", "Finds it. Is slow."), Tool("send", 'Sends "it".')


def test_tools_and_reasoning_are_part_of_the_key_and_survive_every_change():
    chat = Conversation([("user", "a b")], tools=TOOLS)
    thought = Conversation([Message("assistant", "c", reasoning="Hm."), ("user", "a b")])
    bare = [Conversation([("user", "a b")]), Conversation([("assistant", "c"), ("user", "a b")])]
    assert len({prompt.key() for prompt in (chat, thought, *bare)}) == 4
    changed = chat.with_system("s").with_prefill("p").with_completion("c")
    assert changed.edited(Edit("user", 0, 1)).tools == TOOLS
    assert thought.edited(Edit("assistant", 0, 1)).messages[0].reasoning == "Hm."


@pytest.mark.parametrize("prefill", ["", "So"])
def test_a_definition_is_edited_or_deleted_as_a_turn(prefill):
    chat = Conversation([("user", "a b")], prefill, tools=TOOLS)
    start = chat.turns[2].text.index("Finds")
    shortened = chat.edit(Segment(2, start, start + len("Finds it. ")))
    deleted = chat.edit(Segment(3, 0, len(chat.turns[3].text)), drops_turn=True)
    expected = Conversation([("user", "a b")], prefill, tools=[Tool("look", "Is slow.")])
    assert chat.edited((shortened, deleted)) == expected
    with pytest.raises(JaxfidError, match="breaks the JSON"):
        chat.edited(chat.edit(Segment(2, 0, 1)))
