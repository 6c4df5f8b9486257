"""Conversations and their variants: the text that results, and the keys that name it."""

import pickle
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxfid import Conversation, Edit, JaxfidError, Prompt
from jaxfid.core import Segment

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
