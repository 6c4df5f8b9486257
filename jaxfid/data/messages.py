"""Conversations in OpenAI's format, read into messages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxfid.core import Message, ToolCall
from jaxfid.core.conversation import SYSTEM_ROLES
from jaxfid.core.errors import JaxfidError, unknown
from jaxfid.data.tables import Unusable, checked_text, fault_in, structure_in

_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
#: The kinds of content part that are text, and the key that holds it.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_SHAPE = '[{"role": "user", "content": "Hello"}]'


def conversation_in(cell: str, place: str) -> list[Message]:
    """From a list of messages, or from a request that holds one. A blank cell has none."""
    if not cell.strip():
        return []
    match structure_in(cell):
        case [*entries] | {"messages": [*entries]}:
            return read_messages(entries, place)
    raise JaxfidError(
        f"{place} is not a list of messages in JSON, such as {_SHAPE}: {fault_in(cell)}. "
        "Mend it; a column of plain text goes in task.template."
    )


def is_conversation(entries: Sequence[Any]) -> bool:
    return bool(entries) and all(isinstance(entry, dict) and "role" in entry for entry in entries)


def read_messages(entries: Sequence[Any], place: str) -> list[Message]:
    messages = [_message(entry, f"{place} message {turn},") for turn, entry in enumerate(entries)]
    return _paired(messages)


def _message(entry: Any, place: str) -> Message:
    if not isinstance(entry, dict) or not isinstance(entry.get("role"), str):
        raise JaxfidError(f"{place} has no role. Write a conversation as {_SHAPE}.")
    role = entry["role"].strip().lower()
    if role == "function" or entry.get("function_call"):
        raise Unusable("it holds a function_call, which tool_calls has replaced")
    if role not in _ROLES:
        raise JaxfidError(f"{place[:-1]}: {unknown('role', entry['role'], _ROLES)}")
    for kind in ("audio", "images"):
        if entry.get(kind):
            raise Unusable(f"a message holds {kind}, and only text can be scored")
    calls, content = entry.get("tool_calls") or [], entry.get("content")
    if not isinstance(calls, list) or (calls and role != "assistant"):
        raise JaxfidError(f"{place} has tool_calls, which must be a list, and the assistant's.")
    if "content" not in entry and not (calls or entry.get("refusal")):
        raise JaxfidError(f"{place} has no content. Write a conversation as {_SHAPE}.")
    return Message(
        role,
        _content(entry.get("refusal") if content is None else content, role, place),
        tuple(_call(call, place) for call in calls),
        checked_text(entry.get("tool_call_id"), place) or None,
        checked_text(entry.get("name"), place) or None,
    )


def _content(content: Any, role: str, place: str) -> str:
    parts = content if isinstance(content, list) else [content]
    if role == "tool" and not any(map(_is_part, parts)):
        return checked_text(content, place)  # A result that was logged as data, and not as text.
    return "\n".join(_part(part, place) for part in parts)


def _is_part(value: Any) -> bool:
    """A content part holds its payload under the name of its type, or as `text`."""
    kind = value.get("type") if isinstance(value, dict) else None
    return isinstance(kind, str) and (_TEXT_PARTS.get(kind, kind) in value or "image" in kind)


def _part(part: Any, place: str) -> str:
    if isinstance(part, bool):
        raise JaxfidError(f"{place} has the content {part}, which is no text. Put it in quotes.")
    if not isinstance(part, dict | list):
        return checked_text(part, place)
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(part, dict) and isinstance(kind, str):
        if kind not in _TEXT_PARTS:
            raise Unusable(f"a message holds a part of type {kind[:40]}; only text can be scored")
        if _TEXT_PARTS[kind] in part:
            return checked_text(part[_TEXT_PARTS[kind]], place)
    raise JaxfidError(
        f'{place} has content that is neither text nor parts such as {{"type": "text", "text": '
        '"Hello"}. Mend it.'
    )


def _call(call: Any, place: str) -> ToolCall:
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = checked_text(function.get("arguments"), place) or "{}"
            return ToolCall(
                checked_text(call.get("id"), place), checked_text(name, place), arguments
            )
    raise JaxfidError(
        f'{place} has a tool call that is not like {{"id": "1", "function": {{"name": "f", '
        '"arguments": "{}"}}. Mend it.'
    )


def _paired(messages: list[Message]) -> list[Message]:
    """APIs need ids, and some logs have none. Results then answer the calls in order."""
    paired: list[Message] = []
    waiting: list[str] = []
    for turn, message in enumerate(messages):
        if message.tool_calls:
            calls = tuple(
                # Mistral's templates take ids of nine letters and digits only.
                call._replace(id=call.id or f"call{turn:03d}{number:02d}")
                for number, call in enumerate(message.tool_calls)
            )
            message, waiting = replace(message, tool_calls=calls), [call.id for call in calls]
        elif message.role == "tool" and waiting:
            message = replace(message, tool_call_id=message.tool_call_id or waiting[0])
            waiting = [call_id for call_id in waiting if call_id != message.tool_call_id]
        paired.append(message)
    return paired
