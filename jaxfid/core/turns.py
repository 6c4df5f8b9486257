"""Deleting whole turns, so that what is left is a conversation that templates and APIs accept.

Only the deleted turns' own text goes. Where a deletion leaves two turns of one speaker side by
side, they are joined. A turn that the order of speakers cannot do without stays, and is empty.
"""

from collections.abc import Collection, Sequence

from jaxfid.core.message import Message

_SPEAKERS = ("user", "assistant", "tool")
#: Stand-ins for what surrounds the messages: the user speaks first, and the model replies last.
_START, _REPLY = Message("assistant", ""), Message("assistant", "")


def without_turns(messages: Sequence[Message], dropped: Collection[int]) -> list[Message]:
    kept: list[Message] = []
    gap: set[str] = set()  # The roles deleted since the last speaker that was kept.
    for turn, message in enumerate([*messages, _REPLY]):
        if turn in dropped:
            if message.role != "tool" and not message.tool_calls:
                gap.add(message.role)
                continue
            message = message.with_text("")  # A call and its result need each other.
        if message.role in _SPEAKERS and gap:
            last = next((one for one in reversed(kept) if one.role in _SPEAKERS), _START)
            due = "user" if last.role == "assistant" else "assistant"
            in_order, gap = message.role == due or due not in gap, set()
            if not in_order:
                if kept and last is kept[-1] and _can_join(last, message):
                    texts = filter(None, [kept.pop().text, message.text])
                    message = message.with_text("\n\n".join(texts))
                else:
                    kept.append(Message(due, ""))
        kept.append(message)
    return kept[:-1]


def _can_join(first: Message, second: Message) -> bool:
    """Some templates leave out the text beside a tool call, so none is moved there."""
    same = (first.role, first.name) == (second.role, second.name)
    return same and second is not _REPLY and not (first.tool_calls or second.tool_calls)
