"""Random conversations that are in order, with and without tools."""

import json

from hypothesis import strategies as st

from jaxfid.core import Conversation, Edit, Message, ToolCall

TEXTS = st.text('ab "\\\né', min_size=1, max_size=5)


@st.composite
def chats(draw, texts=TEXTS, most_calls=2):
    """The user starts and the assistant is due. Each round may hold calls and their results."""
    messages = [Message("system", draw(texts))] if draw(st.booleans()) else []
    for number in range(draw(st.integers(1, 3))):
        messages += [Message("assistant", draw(texts))] if number else []
        messages.append(Message("user", draw(texts)))
        calls = tuple(
            ToolCall(f"call{number}{at}", "find", json.dumps({"what": [draw(texts), 1]}))
            for at in range(draw(st.integers(0, most_calls)))
        )
        if calls:
            messages.append(Message("assistant", draw(st.just("") | texts), calls))
            messages += [Message("tool", draw(texts), tool_call_id=call.id) for call in calls]
    return Conversation(messages)


@st.composite
def with_deletions(draw, conversations):
    """A conversation, and edits that delete some of its turns."""
    chat = draw(conversations)
    turns = draw(st.sets(st.sampled_from(range(len(chat.messages)))))
    return chat, tuple(
        Edit(chat.messages[turn].role, 0, len(chat.messages[turn].text), "", turn, True)
        for turn in sorted(turns)
    )
