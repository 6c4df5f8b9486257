"""Messages and tools as each vendor writes them, read into one form.

No format is detected: no two of them give one key different meanings, so each entry and each part
is read by what it holds.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any

from jaxfid.core import Message, ToolCall
from jaxfid.core.conversation import SYSTEM_ROLES, Tool
from jaxfid.core.errors import unknown
from jaxfid.data.tables import Unusable, checked_text, plain_json, structure_in

_ROLES = {
    **{role: role for role in (*SYSTEM_ROLES, "user", "assistant", "tool")},
    **dict.fromkeys(("model", "gpt", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response"), "tool"),
    "human": "user",
}
#: The types of the entries that have no role, and the keys that one of them must have.
_UNSPOKEN = {
    **dict.fromkeys(("function_call", "reasoning", "ai"), "assistant"),
    "function_call_output": "tool",
    "human": "user",
}
_ITEM_KEYS = {"call_id", "summary", "content"}
_CONTENTS = ("content", "contents", "parts", "value")
#: Beside its content, these hold more of a message that the model may have seen.
_UNREAD = re.compile(r"attachment|^(image|video|file|document)s?$|^tool_(invocations|results|plan)")

# The kinds of parts. Any other refuses its row.
_TEXTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_CALLS = ("tool_use", "tool_call", "function_call")
_RESULTS = ("tool_result", "tool_call_response", "function_call_output", "function_response")
_THOUGHTS = ("thinking", "reasoning", "reasoning_content", "redacted_thinking")
_DOCUMENTS = ("document", "search_result")
#: Orders to a service or to an SDK, and remarks on a text, which no model sees.
_UNSEEN = re.compile(r"cache_(point|control)|step_start|citations|annotations|\w*metadata")

_SEALED = ("signature", "thought_signature", "encrypted_content", "reasoning_details")
_CALL_IDS = ("tool_use_id", "tool_call_id", "call_id", "id")
_TEXT_PART = '{"type": "text", "text": "Hi"}'
_PLACE = "a message"


@lru_cache(maxsize=4096)
def snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()


def fields_in(value: Any) -> dict[str, Any]:
    """An object's fields that are set, in snake_case. Parquet and SDKs write the others as null."""
    pairs = value.items() if isinstance(value, Mapping) else ()
    return {snake_case(str(key)): item for key, item in pairs if item is not None}


def role_in(entry: Any) -> str | None:
    """None unless it is plainly a message, which other data with a `type` or `parts` is not."""
    fields = fields_in(entry)
    if "role" not in fields and "from" not in fields:
        parts = fields["parts"] if isinstance(fields.get("parts"), list) else []
        if any(fields_in(part).keys() & {"text", "inline_data", "file_data"} for part in parts):
            return "user"
        return _UNSPOKEN.get(str(fields.get("type"))) if fields.keys() & _ITEM_KEYS else None
    has_content = fields.keys() & {*_CONTENTS, "tool_calls", "function_call"}
    return _ROLES.get(_speaker(fields).lower()) if has_content else None


def is_conversation(entries: Any) -> bool:
    return isinstance(entries, list) and any(map(role_in, entries))


def _speaker(fields: Mapping[str, Any]) -> str:
    """Gemini lets the user go unnamed."""
    default = "user" if "parts" in fields else ""
    return str(_first(fields, "role", "from", "type") or default).strip()


def _is_item(fields: Mapping[str, Any]) -> bool:
    """The Responses API lists calls, results and reasoning beside the messages."""
    kind = str(fields.get("type"))
    is_part = kind.endswith(("_call", "_call_output")) or kind in ("reasoning", "item_reference")
    return is_part and "role" not in fields


def _first(fields: Mapping[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _payloads(part: Any) -> list[tuple[str, Any]]:
    """What a part holds, by kind. Gemini and Bedrock name no type, and make the kind a key."""
    fields = fields_in(part)
    is_thought = fields.get("thought") is True
    if "type" in fields and fields.keys().isdisjoint(["function_call", "function_response"]):
        return [("reasoning" if is_thought else str(fields["type"]).replace("-", "_"), part)]
    text = [("reasoning" if is_thought else "text", part)] * (is_thought or "text" in fields)
    others = (pair for pair in fields.items() if pair[0] != "text")
    return text + [(key, item) for key, item in others if isinstance(item, dict | list)]


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    return checked_text(value, _PLACE)


class MessageReader:
    """Raises `Unusable` for what cannot be scored. `left_out` names what it did without."""

    def __init__(self) -> None:
        self.left_out: dict[str, None] = {}

    def messages(self, entries: Sequence[Any]) -> list[Message]:
        messages: list[Message] = []
        was_item = False
        for entry in entries:
            fields = fields_in(entry)
            is_item = _is_item(fields)
            read = self._spoken("assistant", entry) if is_item else self._message(entry, fields)
            # The items of one turn are one message.
            is_more = (is_item or was_item) and messages and messages[-1].role == "assistant"
            if is_more and read[0].role == "assistant":
                read[:1] = joined([messages.pop(), read[0]])
            messages += read
            was_item = is_item
        return messages

    def system(self, instructions: Any) -> list[Message]:
        """From a text, from parts, or from messages."""
        if is_conversation(instructions) and "role" in fields_in(instructions[0]):
            return self.messages(instructions)
        content = fields_in(instructions).get("parts", instructions)
        return [message for message in self._spoken("system", content) if message.text]

    def tools(self, entries: Iterable[Any]) -> Iterator[Tool]:
        for entry in entries:
            fields = fields_in(_parsed(entry))
            fields = fields_in(_parsed(fields.get("json_schema", fields)))
            function = fields_in(_first(fields, "function", "tool_spec") or fields)
            schema = _first(function, "parameters", "input_schema", "parameters_json_schema")
            schema = _parsed(fields_in(schema).get("json", schema))
            # A trace may also list, as its `tools`, the runs of each with their times and results.
            is_function = fields.get("type") == "function" or (
                "type" not in fields and ("description" in function or len(function) == 1)
            )
            if "function_declarations" in fields:
                yield from self.tools(as_list(fields.pop("function_declarations")))
                self.left_out |= {f"the tool {name}": None for name in fields}
            elif "name" in function and (schema or is_function):
                tool = Tool(_text(function["name"]), _text(function.get("description")))
                yield tool._replace(parameters=plain_json(_schema(schema))) if schema else tool
            elif "cache_point" not in fields:
                name = _first(function, "name", "type") or next(iter(fields), entry)
                self.left_out[f"the tool {name!s:.40}"] = None

    def _message(self, entry: Any, fields: dict[str, Any]) -> list[Message]:
        if not (speaker := _speaker(fields)):
            raise Unusable('a message has no role, as in {"role": "user", "content": "Hello"}')
        if not (role := _ROLES.get(speaker.lower())):
            raise Unusable(str(unknown("role", speaker[:40], dict.fromkeys(_ROLES.values()))))
        if fields.keys() == {"role", "content"} and isinstance(fields["content"], str):
            return [Message(role, _text(fields["content"]))]
        # LangChain keeps here what it has no field for.
        more = fields_in(fields.get("additional_kwargs"))
        fields = fields | {key: item for key, item in more.items() if not fields.get(key)}
        for key in filter(fields.get, fields):
            if key in ("audio", "images"):
                raise Unusable(f"a message holds {key}, and only text can be scored")
            if _UNREAD.search(key):
                self.left_out[f"a message's {key}"] = None
        # Some SDKs keep a copy of the text beside the parts.
        has_parts = isinstance(fields.get("parts"), list) and fields["parts"]
        content = fields["parts"] if has_parts else _first(fields, *_CONTENTS, "refusal")
        calls = fields.get("tool_calls") or fields.get("function_call") or []
        if speaker == "function_call":
            content, calls = None, _parsed(content)
        if calls and role != "assistant":
            raise Unusable(f"a message of the {role}'s has tool calls")
        is_blank = "content" in entry or fields.keys() & {"finish_reason", "reasoning_content"}
        if content is None and not (calls or is_blank):
            raise Unusable("a message has no content")
        kinds = {kind for part in as_list(content) for kind, _ in _payloads(part)}
        if role == "tool" and "parts" not in fields and kinds.isdisjoint(_RESULTS):
            first, rest = Message(role, self._result(content)), list[Message]()
        else:
            first, *rest = self._spoken(role, content, is_one_text="parts" in fields)
        # LangChain lists again the calls that are among the parts.
        among_parts = {call.id for call in first.tool_calls}
        calls = [call for call in map(_call, as_list(calls)) if call.id not in among_parts]
        thought = self._thought(fields, "reasoning_content", "reasoning", "thinking")
        first = replace(
            first,
            tool_calls=(*first.tool_calls, *calls),
            tool_call_id=first.tool_call_id or _text(fields.get("tool_call_id")) or None,
            name=None if speaker == "function" else _text(fields.get("name")) or None,
            reasoning=first.reasoning or thought,
        )
        return [first, *rest]

    def _spoken(self, role: str, content: Any, is_one_text: bool = False) -> list[Message]:
        """One message, unless it holds tools' results, each of which is a message of its own."""
        parts = as_list(content)
        # Gemini cuts a reply's text anywhere, and Anthropic around each claim that cites.
        is_one_text |= any(fields_in(part).get("citations") for part in parts)
        pieces = [piece for part in parts for piece in self._pieces(role, part)]
        if role != "assistant" and any(piece.tool_calls or piece.reasoning for piece in pieces):
            raise Unusable(f"a message of the {role}'s has tool calls or reasoning")
        separator = "" if is_one_text and role == "assistant" else "\n"
        return joined(pieces or [Message(role, "")], separator)

    def _pieces(self, role: str, part: Any) -> Iterator[Message]:
        if isinstance(part, bool):
            raise Unusable(f"a message has the content {part}, which is no text; put it in quotes")
        if not isinstance(part, dict | list):
            yield Message(role, _text(part))
            return
        if not (payloads := _payloads(part)):
            raise Unusable(f"a message is neither text nor parts such as {_TEXT_PART}")
        self._thought(fields_in(part))
        for kind, payload in payloads:
            fields = fields_in(payload)
            text = _first(fields, "text", "content", "refusal")
            if kind in _THOUGHTS:
                fields = fields_in(fields.get("reasoning_text", fields))
                thought = self._thought(fields, "text", "thinking", "content", "summary")
                self.left_out |= {} if thought else {"encrypted reasoning": None}
                yield Message(role, "", reasoning=thought)
            elif kind in (*_TEXTS, "refusal") and text is not None:
                yield Message(role, _text(text))
            elif kind == "json" and role == "tool":
                yield Message(role, _text(payload))
            elif kind in _CALLS:
                yield Message(role, "", (_call(payload),))
            elif kind in _RESULTS:
                yield self._tool_message(kind, fields)
            elif kind in _DOCUMENTS and (document := self._document(fields)):
                yield Message(role, document)
            elif not _UNSEEN.fullmatch(kind):
                raise Unusable(
                    f"a message holds a part of type {kind[:40]}; only text, reasoning, and tools' "
                    "calls and results can be scored"
                )

    def _thought(self, fields: Mapping[str, Any], *keys: str) -> str:
        """The reasoning under the first of these keys that has any."""
        if any(map(fields.get, _SEALED)):
            self.left_out["encrypted reasoning"] = None
        if not (thought := next(filter(None, map(fields.get, keys)), None)):
            return ""
        read = self._spoken("assistant", thought)[0]
        return read.text or read.reasoning

    def _tool_message(self, kind: str, fields: Mapping[str, Any]) -> Message:
        if fields.get("parts"):
            raise Unusable("a tool's result holds media, and only text can be scored")
        result = _first(fields, "experimental_content", "content", "output", "response", "result")
        wrapper, state = fields_in(result), str(fields.get("status"))
        are_parts = kind == "tool_result" and "type" not in fields  # As Bedrock's always are.
        if kind == "function_response" and wrapper.keys() in ({"output"}, {"result"}, {"content"}):
            (result,) = wrapper.values()  # Gemini takes only objects, so a text is wrapped in one.
        elif "tool_name" in fields and "output" in fields and wrapper.keys() >= {"type", "value"}:
            result, state = wrapper["value"], str(wrapper["type"])  # The Vercel AI SDK's.
            are_parts = state == "content"
        if fields.get("is_error") or state.startswith("error"):
            self.left_out["the mark that a tool's result is an error"] = None
        call_id = _text(_first(fields, *_CALL_IDS))
        return Message("tool", self._result(result, are_parts), tool_call_id=call_id or None)

    def _result(self, content: Any, are_parts: bool = False) -> str:
        """It may have been logged as data, and not as text or parts."""
        if are_parts or any(map(_is_part, as_list(content))):
            return "\n".join(message.text for message in self._spoken("tool", content))
        return _text(content)

    def _document(self, fields: Mapping[str, Any]) -> str | None:
        """Anthropic's documents and search results, if they are text, as a tagged block."""
        source = fields_in(fields.get("source"))
        content = source.get("data") if source.get("type") == "text" else source.get("content")
        if not (content := content or fields.get("content")):
            return None
        names = {key: fields.get(key) for key in ("source", "title", "name", "context")}
        attributes = (
            f" {key}={plain_json(name)}" for key, name in names.items() if isinstance(name, str)
        )
        return f"<document{''.join(attributes)}>\n{self._result(content)}\n</document>"


def _is_part(value: Any) -> bool:
    """A part holds its payload under the name of its type, as `text` or as a `source`."""
    fields = fields_in(value)
    kind = str(fields.get("type"))
    payload = "text" if kind in _TEXTS else "source" if kind in _DOCUMENTS else kind
    return payload in fields or "image" in kind or kind == "input_file"


def joined(pieces: Sequence[Message], separator: str = "\n") -> list[Message]:
    """What one speaker says in a row is one message. Each result of a tool stays its own."""
    messages: list[Message] = []
    for role, group in groupby(pieces, lambda piece: piece.role):
        run = list(group)
        texts = [
            piece.text for piece in run if piece.text or not (piece.tool_calls or piece.reasoning)
        ]
        calls = tuple(call for piece in run for call in piece.tool_calls)
        reasoning = "\n".join(piece.reasoning for piece in run if piece.reasoning)
        whole = Message(role, separator.join(texts), calls, reasoning=reasoning)
        messages += run if role == "tool" else [whole]
    return messages


def _call(call: Any) -> ToolCall:
    fields = fields_in(call)
    function = fields_in(fields.get("function", fields))
    if not isinstance(name := _first(function, "name", "tool_name"), str):
        raise Unusable('a tool call is not like {"function": {"name": "f", "arguments": "{}"}}')
    arguments = _text(_first(function, "arguments", "input", "args")) or "{}"
    return ToolCall(_text(_first(fields, *_CALL_IDS)), _text(name), arguments)


def _parsed(value: Any) -> Any:
    return structure_in(value) if isinstance(value, str) else value


def _schema(schema: Any) -> Any:
    """Gemini writes types in capitals, and its SDK writes null for each keyword that is unset."""
    if not isinstance(schema, dict):
        return [_schema(item) for item in schema] if isinstance(schema, list) else schema
    kind = schema.get("type")
    if isinstance(kind, str) and kind.isupper():
        schema = {key: item for key, item in schema.items() if item is not None}
        schema["type"] = kind.lower()
    return {key: _schema(item) for key, item in schema.items()}


def paired(messages: Iterable[Message]) -> list[Message]:
    """APIs need ids, and some logs have none. Results then answer the calls in order."""
    answered: list[Message] = []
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
        answered.append(message)
    return answered
