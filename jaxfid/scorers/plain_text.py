"""Conversations as text with no chat template, the same for local models and for servers."""

import re
from collections.abc import Sequence

from jaxfid.core import Message
from jaxfid.core.conversation import Continuation, Tool
from jaxfid.core.errors import JaxfidError

CUE = "Answer:"
_CALL = "\u27e8call\u27e9 "
#: Thai, Lao, and the scripts and punctuation of Chinese and Japanese.
_UNSPACED = "\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"
_NO_SPACE_AFTER = re.compile(rf"""[\s(\[{{<>/{_UNSPACED}]|[\s:(\[{{=]["'`“‘]""")
_NO_SPACE_BEFORE = re.compile(rf"[\s)\]}}{_UNSPACED}]|[.,;:!?]+(?!\w)|['’](s|t|d|m|re|ve|ll)\b")
#: Where a prefill meets a reply inside a number or a compound.
_INSIDE = re.compile(r"\d\.?\0\d|\w[-_]\0\w")
#: Where it meets one between two runs of letters.
_LETTERS = re.compile(r"([^\W\d_]+)\0([^\W\d_]+)")


def call_to(tool: str) -> str:
    """A completion that stands for the start of a call, in each model's own format."""
    return _CALL + tool


def called_tool(completion: str | None) -> str | None:
    return completion[len(_CALL) :] if completion and completion.startswith(_CALL) else None


def tools_text(tools: Sequence[Tool], call_form: str = "NAME(ARGUMENTS)") -> str:
    """Their definitions, for a format that has no place for them."""
    heading = f"You can call these tools. To call one, reply with {call_form}."
    return "\n".join([heading, *(tool.text for tool in tools)])


def plain_text(messages: Sequence[Message], cued: bool, tools: Sequence[Tool] = ()) -> str:
    """A paragraph a turn. Earlier replies follow the same cue as the one that is asked for."""
    paragraphs = [tools_text(tools)] if tools else []
    for message in messages:
        calls = [f"{call.name}({call.arguments})" for call in message.tool_calls]
        cue = [CUE] if message.role == "assistant" else []
        paragraphs.append(" ".join(filter(None, [*cue, message.text, *calls])))
    return "\n\n".join([*paragraphs, CUE] if cued else paragraphs)


def raw_text(messages: Sequence[Message], model: str, tools: Sequence[Tool] = ()) -> str:
    if tools or any(message.tool_calls for message in messages):
        raise JaxfidError(
            f"{model} has `template: raw`, which has no place for a tool call or definition. Use "
            "`template: plain`, or the model's chat template."
        )
    return "".join(message.text for message in messages)


def carries_on(prefill: str, reply: str) -> bool:
    """Whether the two texts alone show that no space belongs between them."""
    is_inside = _INSIDE.search(f"{prefill[-2:]}\0{reply[:1]}")
    return bool(prefill and (is_inside or isinstance(reply, Continuation)))


def word_forms(prefill: str, reply: str) -> tuple[str, ...]:
    """Where only a vocabulary can tell if the two meet inside a word, the texts to tokenise."""
    if not (letters := _LETTERS.search(f"{prefill[-40:]}\0{reply[:40]}")):
        return ()
    head, tail = letters.groups()
    if (len(head) == 1 and head.islower()) or (tail[0].isupper() and not head.isupper()):
        return ()
    return f" {head}{tail}", f" {head}", f" {tail}", tail


def is_one_word(forms: Sequence[str], counts: Sequence[int]) -> bool:
    """By the token count of each of `word_forms`: so are `Par` `is`, and not `is` `yes`."""
    whole, start, apart, suffix = counts
    return whole < start + apart and (whole < start + suffix or suffix == 1 < len(forms[-1]))


def space_between(before: str, after: str = "word") -> str:
    """The space that a writer would put between two texts, if any."""
    closed_up = (
        not before
        or _NO_SPACE_AFTER.fullmatch(before[-1])
        or _NO_SPACE_AFTER.fullmatch(f" {before}"[-2:])
        or _NO_SPACE_BEFORE.match(after)
    )
    return "" if closed_up else " "
