"""A logged call to a model, found wherever a row holds it.

Tracing tools wrap requests and responses in keys of their own, and often write them as JSON in a
string. So the row is searched for the messages, and then near them for all that goes with them.
"""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from jaxfid.core import Message
from jaxfid.core.conversation import SYSTEM_ROLES, Tool
from jaxfid.data.messages import (
    MessageReader,
    as_list,
    fields_in,
    is_conversation,
    joined,
    paired,
    role_in,
    snake_case,
)
from jaxfid.data.tables import (
    MAX_NESTING,
    TOP,
    Nested,
    Unusable,
    fault_in,
    normalised,
    structure_in,
)

#: As `task.messages` or `task.response`, it stands for the whole row.
WHOLE_ROW = "*"
#: The columns that may belong with a column of messages.
BESIDE_MESSAGES = re.compile(
    r"(?i)system|instruction|tool|function|model|config|response.?(format|id)"
)

_REQUESTS = ("input", "contents", "prompt")
#: Beside a history, each is the message that follows it.
_QUESTIONS = ("input", "question", "query", "message", "user_input", "user_message", "prompt")
_OUTPUTS = re.compile(
    r"((model|llm|assistant|actual)_)?(outputs?|response|completion|reply)(_messages|_text)?"
)
#: Replies that a row holds for comparison or as a review, and that the model did not write.
_REFERENCES = re.compile(r"expected|reference|ideal|gold|rejected|example|^eval|judge|feedback")
#: SDKs and tracing tools keep some of a request in these.
_OPTIONS = re.compile(r"(generation_)?config|(model|invocation)_(param(eter)?s|kwargs)")
_SYSTEM_INSTRUCTIONS = ("system_instruction", "system_instructions")
_MODELS = ("model", "model_version", "model_name", "model_id")
#: Each points to text that the vendor kept, and that the log therefore lacks.
_ELSEWHERE = ("previous_response_id", "cached_content")
_KEPT_BY_OPENAI = re.compile(r"\b(conv|pmpt)_")
#: What a service or an application may have put into the prompt, at a place that is not logged.
_ATTACHED = ("images", "data_sources")
_ADDED_TEXT = re.compile(r"system|preamble|instruction|context|document|passage|history|question")
#: A text is in the messages if so many of its first letters are.
_SAME_START = 20
_PROSE = re.compile(r"(\S++\s++){3}\S|[^\0-\x7f]{8}")
_DEFINING = {"description", "parameters", "input_schema"}
_FORMATS = ("response_format", "response_schema", "response_json_schema", "output_format")


@dataclass(frozen=True)
class Log:
    """`model` wrote `reply` after `messages` and `prefill`.

    `left_out` names what else it saw, which no conversation can hold.
    """

    messages: tuple[Message, ...] = ()
    tools: tuple[Tool, ...] = ()
    prefill: str = ""
    reply: Message | None = None
    model: str | None = None
    left_out: tuple[str, ...] = ()


class NoConversation(Unusable):
    pass


def read_log(row: Mapping[str, Any], column: str = WHOLE_ROW) -> Log:
    """The conversation in `column`, with the system prompt and the tools that stand beside it."""
    nodes, inside = list(_nodes(row)), _path(column) if column != WHOLE_ROW else ()
    requests = _requests([node for node in nodes if node.is_under(inside)], inside)
    if not requests:
        cell = row.get(column)
        raise NoConversation(
            f"{column} is not a list of messages, nor a request: {fault_in(cell)}"
            if isinstance(cell, str)
            else "the row holds no conversation"
        )
    # An agent's last call holds all of its earlier ones.
    request = max(requests, key=_size)
    others = [node for node in requests if _ending(node) != _ending(request)]
    near = _nearest_first(nodes, request, others)
    beside = {node.key: node for node in reversed(near) if _is_beside(node, request)}
    for key, node in beside.items():
        is_kept = key in ("conversation", "prompt") and node is not request
        if (key in _ELSEWHERE and node.value) or (
            is_kept and _KEPT_BY_OPENAI.search(str(node.value))
        ):
            raise Unusable(f"the log lacks the earlier text that its {key} stands for")

    reader = MessageReader()
    messages = reader.messages(_entries(request))
    asked = next(filter(None, (beside[key].text for key in _QUESTIONS if key in beside)), None)
    if asked and "history" in request.key and messages[-1].text != asked:
        messages += reader.messages([{"role": "user", "content": asked}])
    system = reader.system(_instructions(near, beside, request, messages[0].role in SYSTEM_ROLES))
    if system != messages[:1]:
        messages = [*system, *messages]
    outside = [node for node in near if node.is_under(inside) and not node.is_under(request.path)]
    messages, prefill = _continued(messages, _output(outside, reader, request))
    messages = paired(messages)
    reply = messages.pop() if messages[-1].role == "assistant" else None
    tools = tuple(reader.tools(next(filter(None, map(_tools, near)), ())))
    left_out = [*reader.left_out, *_constraints({key: beside[key].value for key in beside})]
    left_out += _unplaced([node for node in near if node is not request], request, messages)
    left_out += ["the row's other conversations"] if others else []
    return Log(tuple(messages), tools, prefill, reply, _model(near), tuple(left_out))


def read_reply(cell: str) -> Message:
    """A vendor's response, or an assistant's message. Any other text is the reply as it stands."""
    if isinstance(value := structure_in(cell), dict) and value.keys() == {"error"}:
        return Message("assistant", "" if isinstance(value["error"], dict) else cell)
    nodes = list(_nodes({"": value})) if value else []
    _refuse_chunks(nodes)
    reply = next((node for node in nodes if _is_reply(node.value)), None)
    return _reply(reply, MessageReader())[-1] if reply else Message("assistant", cell)


def is_log(row: Mapping[str, Any]) -> bool:
    return bool(_requests(list(_nodes(row)), ()))


def logs_within(whole: Any) -> list[Any]:
    """The rows of a file's one JSON value, which is one call unless it holds a list of them."""
    for value in whole.values() if isinstance(whole, dict) else ():
        if _is_list_of_rows(value) and any(is_log({"row": item}) for item in value[:TOP]):
            return list(value)
    return whole if _is_list_of_rows(whole) else [whole]


def _is_list_of_rows(value: Any) -> bool:
    items = _unpacked(value) if isinstance(value, list) else None
    return isinstance(items, list) and not is_conversation(items)


# The values of a row

Path = tuple[str, ...]
#: OpenInference puts the name of its kind before each field of a message, a part or a tool.
_KIND = r"(?:message|message_content|tool_call|tool)"
_PREFIX = re.compile(rf"\A(?:{_KIND}\.)?(?:function\.)?")
_INDEXED = re.compile(r"(.+?)\.(\d{1,6})\.(.+)")


class _Node(NamedTuple):
    """`text` is the string that the log has here, which `value` may be parsed from."""

    path: Path
    value: Any
    text: str | None = None

    @property
    def key(self) -> str:
        return self.path[-1]

    @property
    def has_messages(self) -> bool:
        return is_conversation(as_list(self.value))

    def is_under(self, path: Path) -> bool:
        return self.path[: len(path)] == path

    def shared(self, other: "_Node") -> int:
        pairs = zip(self.path, other.path, strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    def apart_from(self, other: "_Node") -> Path:
        return self.path[self.shared(other) :]

    def is_output_of(self, request: "_Node") -> bool:
        return any(map(_OUTPUTS.fullmatch, self.apart_from(request)))


@lru_cache(maxsize=4096)
def _path(name: str) -> Path:
    return tuple(normalised(snake_case(name)).replace(" ", "_").split("."))


def _nodes(row: Mapping[str, Any]) -> Iterator[_Node]:
    """Every value, the outermost first. What messages and tools hold is not the log's own."""
    waiting: deque[tuple[Path, Any]] = deque([((), dict(row))])
    while waiting:
        path, given = waiting.popleft()
        is_text = isinstance(given, str) and not isinstance(given, Nested)
        node = _Node(path, _unpacked(given), given if is_text else None)
        if path:
            yield node
            if node.has_messages or _tools(node) or len(path) > MAX_NESTING:
                continue
        if isinstance(value := node.value, dict | list):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += (((*path, *_path(str(key))), item) for key, item in pairs if item)


def _unpacked(value: Any) -> Any:
    """Undoes how tracing tools store a structure."""
    if isinstance(value, str) and (structure := structure_in(value)) is not None:
        value = structure
    if isinstance(value, list):
        if not all(isinstance(item, dict) and {*item} == {"key", "value"} for item in value):
            return list(map(_unwrapped, value))
        value = {str(item["key"]): _attribute(item["value"]) for item in value}
    return _unwrapped(_unflattened(value)) if isinstance(value, dict) else value


def _unwrapped(value: Any) -> Any:
    """LangChain and OpenInference keep a message's fields one level down."""
    if not (isinstance(value, dict) and value):
        return value
    match value:
        case {"lc": _, "id": [*_, str(name)], "kwargs": {"content": _} as fields}:
            return {"role": name.partition("Message")[0]} | fields
        case {"type": "system" | "human" | "ai" | "tool" as role, "data": {"content": _} as fields}:
            return {"role": role} | fields
    (key, inner), *rest = value.items()
    if not rest and isinstance(inner, dict) and re.fullmatch(_KIND, str(key)):
        fields = inner
    elif all(re.match(rf"{_KIND}\.", str(key)) for key in value):
        fields = {_PREFIX.sub("", key): item for key, item in value.items()}
    else:
        return value
    lists = (key for key in ("tool_calls", "contents") if isinstance(fields.get(key), list))
    return fields | {key: list(map(_unwrapped, fields[key])) for key in lists}


def _attribute(value: Any) -> Any:
    """OTLP wraps each value in the name of its type."""
    match fields_in(value):
        case {"array_value": {"values": [*items]}}:
            return list(map(_attribute, items))
        case {"kvlist_value": {"values": [*pairs]}}:
            return {
                str(pair.get("key")): _attribute(pair.get("value"))
                for pair in map(fields_in, pairs)
            }
    return next(iter(fields_in(value).values()), value)


def _unflattened(fields: dict[Any, Any]) -> dict[Any, Any]:
    """Older spans have an attribute for each field, such as `gen_ai.prompt.0.role`."""
    lists: dict[str, dict[int, dict[str, Any]]] = {}
    plain = {}
    for key, value in fields.items():
        if indexed := _INDEXED.fullmatch(str(key)):
            item = lists.setdefault(indexed[1], {}).setdefault(int(indexed[2]), {})
            item[_PREFIX.sub("", indexed[3])] = value
        else:
            plain[key] = value
    for key, items in lists.items():
        plain.setdefault(key, [_unflattened(items[index]) for index in sorted(items)])
    return plain


# The parts of a call


def _is_reply(value: Any) -> bool:
    """Anthropic's response is a message, and the other vendors' hold one."""
    return set(map(role_in, as_list(value))) - {None} == {"assistant"}


def _requests(nodes: Sequence[_Node], column: Path) -> list[_Node]:
    """Lists of messages. Failing those, a lone message, or a text beside a model's name."""
    start = _Node(column, None)
    lists = [node for node in nodes if is_conversation(node.value) and not _is_reply(node.value)]
    named = {node.path[:-1] for node in nodes if node.key in ("model", "instructions")}
    asked = [node for node in nodes if node.key in _REQUESTS]
    choices = (
        [node for node in lists if not node.is_output_of(start)],
        lists,
        [node for node in nodes if node.path == column and isinstance(node.value, list)],
        [node for node in asked if node.has_messages or (node.path[:-1] in named and _texts(node))],
    )
    return next(filter(None, choices), [])


def _texts(node: _Node) -> list[str]:
    values = as_list(node.value)
    return [node.text] if node.text else values * all(isinstance(text, str) for text in values)


def _entries(request: _Node) -> list[Any]:
    if request.key in _REQUESTS and not request.has_messages and _texts(request):
        return [{"role": "user", "content": _texts(request)}]
    return as_list(request.value)


def _size(request: _Node) -> tuple[int, int, int]:
    """Of two texts, the longer is the prompt that the shorter was filled into."""
    return len(_entries(request)), len(request.path), len(request.text or "")


def _ending(request: _Node) -> tuple[int, Any]:
    """A log may hold one request twice, in two forms."""
    entries = _entries(request)
    return len(entries), fields_in(entries[-1]).get("content", entries[-1])


def _nearest_first(nodes: Sequence[_Node], request: _Node, others: Sequence[_Node]) -> list[_Node]:
    """Without those that belong to another request of the row."""
    theirs = {other.path[: other.shared(request) + 1] for other in others}
    near = [node for node in nodes if node.path[: node.shared(request) + 1] not in theirs]
    return sorted(near, key=lambda node: -node.shared(request))


def _is_beside(node: _Node, request: _Node) -> bool:
    parent = tuple(key for key in node.path[:-1] if not _OPTIONS.fullmatch(key))
    return parent == request.path[:-1]


def _instructions(
    near: Sequence[_Node], beside: Mapping[str, _Node], request: _Node, has_system: bool
) -> Any:
    """In a span's attributes, `gen_ai.system` and `llm.system` name the vendor."""
    is_span = request.path[-2:] in (("gen_ai", "prompt"), ("llm", "input_messages"))
    key = "instructions" if request.key == "input" and "instructions" in beside else "system"
    # Beside a system message, a `system_prompt` is only a copy, a template or a version's name.
    keys = _SYSTEM_INSTRUCTIONS if has_system else (*_SYSTEM_INSTRUCTIONS, "system_prompt")
    named = (node for node in near if node.key in keys)
    if not (node := beside[key] if key in beside and not is_span else next(named, None)):
        return ""
    parts = as_list(fields_in(node.value).get("parts", node.value))
    are_parts = all(fields_in(part).keys() & {"text", "content", "cache_point"} for part in parts)
    return node.value if are_parts or node.text is None else node.text


def _tools(node: _Node) -> list[Any]:
    """The definitions that it lists, if any. The Vercel AI SDK has each under its name."""
    if node.key not in ("tools", "functions") and node.path[-2:] != ("tool", "definitions"):
        return []
    if isinstance(node.value, dict):
        named = [fields_in(tool) | {"name": name} for name, tool in node.value.items()]
        return named if any(map(_DEFINING.intersection, named)) else []
    tools = node.value if isinstance(node.value, list) else []
    parsed = (structure_in(tool) if isinstance(tool, str) else tool for tool in tools)
    return tools if any(isinstance(tool, dict) for tool in parsed) else []


def _output(nodes: Sequence[_Node], reader: MessageReader, request: _Node) -> list[Message]:
    """What followed the request. A bare text counts only where there is no message."""
    nodes = [node for node in nodes if not any(map(_REFERENCES.search, node.apart_from(request)))]
    _refuse_chunks(nodes)
    outputs = [node for node in nodes if node.is_output_of(request)]
    for node in [*outputs, *nodes]:
        if _is_reply(node.value):
            return _reply(node, reader)
        if node.is_output_of(request) and is_conversation(node.value):
            return reader.messages(node.value)
    texts = [node.text for node in outputs if node.text and _is_bare_reply(node)]
    return [Message("assistant", text) for text in texts[:1]]


def _is_bare_reply(node: _Node) -> bool:
    if node.path[-3:] == ("choices", "0", "text"):
        return True
    name = node.path[-2:-1] if node.key in ("text", "content", "value") else node.path[-1:]
    is_response = fields_in(node.value).keys() & {"error", "usage", "choices"}
    return any(map(_OUTPUTS.fullmatch, name)) and not is_response


def _refuse_chunks(nodes: Sequence[_Node]) -> None:
    """The first chunk of a stream would pass for the whole reply."""
    geminis = {
        str(node.value) for node in nodes if node.path[-3:] == ("candidates", "0", "content")
    }
    partial = (fields for node in nodes if (fields := fields_in(node.value)).get("done") is False)
    ollamas = any(fields.keys() & {"message", "response"} for fields in partial)
    openais = any(node.path[-3:] == ("choices", "0", "delta") for node in nodes)
    if len(geminis) > 1 or ollamas or openais:
        raise Unusable("the reply is logged as a stream of chunks")


def _continued(messages: list[Message], output: list[Message]) -> tuple[list[Message], str]:
    """The messages with their output, and any start of the reply that the request itself wrote."""
    last = messages[-1]
    if not output or last == output[-1]:
        return messages, ""
    if last in output:  # Some tools log the whole history as the output.
        return [*messages, *output[len(output) - output[::-1].index(last) :]], ""
    if last.role == "assistant" and last.is_plain:
        is_copy = last.text.strip() == output[-1].text.strip()
        return [*messages[:-1], *output], "" if is_copy else last.text
    return [*messages, *output], ""


def _reply(node: _Node, reader: MessageReader) -> list[Message]:
    """Of several choices, the first. The Responses API's items are all one reply."""
    entries = as_list(node.value)
    are_items = all("type" in fields_in(entry) for entry in entries)
    return joined(reader.messages(entries if are_items else entries[:1]))


def _model(near: Sequence[_Node]) -> str | None:
    """A response names the very version that wrote it."""
    names = [node for node in near if node.key in _MODELS]
    names.sort(key=lambda node: not any(map(_OUTPUTS.fullmatch, node.path)))
    signed = [fields_in(node.value).get("model") for node in near if _is_reply(node.value)]
    texts = (name for name in [*signed, *(node.value for node in names)] if isinstance(name, str))
    return next(texts, "").removeprefix("models/") or None


def _constraints(beside: Mapping[str, Any]) -> Iterator[str]:
    formats = [*map(beside.get, _FORMATS), fields_in(beside.get("text")).get("format")]
    if any(form and fields_in(form) != {"type": "text"} for form in formats):
        yield "the format required of the reply"
    if beside.get("tool_choice", "auto") not in ("auto", {"type": "auto"}):
        yield "tool_choice"
    config = fields_in(beside.get("tool_config"))
    mode = fields_in(config.get("function_calling_config")).get("mode", "AUTO")
    if mode != "AUTO" or fields_in(config.get("tool_choice")).keys() - {"auto"}:
        yield "tool_config"


def _unplaced(near: Sequence[_Node], request: _Node, messages: Sequence[Message]) -> Iterator[str]:
    """What the model may have seen too, by its key, unless the messages hold it already."""
    for node in near:
        if node.key in _ATTACHED and node.value and _is_beside(node, request):
            yield f"the row's {node.key}"
        elif node.key == "system" or (_ADDED_TEXT.search(node.key) and _is_beside(node, request)):
            texts = [text for text in _strings(node.value) if _PROSE.match(text.strip())]
            seen = _letters("".join(message.text for message in messages)) if texts else ""
            forms = [*texts, *map(json.dumps, texts)]
            if texts and not any(_letters(text)[:_SAME_START] in seen for text in forms):
                yield f"the row's {node.key}, whose place in the prompt is not logged"


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _letters(text: str) -> str:
    """So that a text is known again where it was escaped, or wrapped otherwise."""
    return re.sub(r"\\[nt]|\W", "", text)
