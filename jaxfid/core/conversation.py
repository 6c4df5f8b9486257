"""What a model is asked: its messages, their edits, and the keys that name them in the store."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any, NamedTuple, Self, TypeAlias

from jaxfid.core.errors import JaxfidError
from jaxfid.core.hashing import digest

SYSTEM_ROLES = ("system", "developer")
#: The role of a tool's definition among a conversation's `turns`. No message has it.
DEFINITION = "tool_definition"

# Segments, which get attributions, and variants, which get scored

#: `count` is the number of the role's segments in the row, and `item` a place in a list.
#: Released scores have nothing from `start` on. Where a segment has a `block`, that column follows.
SEGMENT_COLUMNS = {
    "row": "int64",
    "role": "string",
    "ordinal": "int64",
    "count": "int64",
    "start": "Int64",
    "end": "Int64",
    "text": "string",
    "turn": "Int64",
    "field": "string",
    "item": "Int64",
}


@dataclass(frozen=True)
class Segment:
    """The span [start, end) of the message at `turn`, and the template's field that filled it.

    `block` names what it lies in: a document's id, a tag, a heading, a JSON key or a tool.
    """

    turn: int
    start: int
    end: int
    field: str | None = None
    block: str | None = None


@dataclass(frozen=True)
class Edit:
    """The span [start, end) of one message, and the text that takes its place.

    `turn` is the message's index in the conversation. None means the last message of `role`.
    With `drops_turn` the whole message is deleted, and the span only says where its text stood.
    """

    role: str
    start: int
    end: int
    replacement: str = ""
    turn: int | None = None
    drops_turn: bool = False


#: A conversation as it stands, under one edit, or under several that do not overlap.
Variant: TypeAlias = Edit | tuple[Edit, ...] | None


def variant_edits(variant: Variant) -> tuple[Edit, ...]:
    if variant is None:
        return ()
    return (variant,) if isinstance(variant, Edit) else variant


# Messages


class Tool(NamedTuple):
    """A function that the model may call. `parameters` is a JSON Schema, as JSON text."""

    name: str
    description: str = ""
    parameters: str = '{"type": "object", "properties": {}}'

    @classmethod
    def from_text(cls, text: str) -> "Tool":
        try:
            fields = json.loads(text)
            schema = json.dumps(fields["parameters"], ensure_ascii=False)
            return cls(fields["name"], fields["description"], schema)
        except (ValueError, KeyError, TypeError):
            raise JaxfidError(
                f"An edit breaks the JSON of a tool's definition: {text[:80]!r}. Edit only its "
                "descriptions, or delete it whole with drops_turn."
            ) from None

    @property
    def text(self) -> str:
        """The definition as JSON, which is what edits count their offsets in."""
        return json.dumps(self.as_openai()["function"], ensure_ascii=False)

    def as_openai(self) -> dict[str, Any]:
        function = self._asdict() | {"parameters": json.loads(self.parameters)}
        return {"type": "function", "function": function}


class ToolCall(NamedTuple):
    """`arguments` is JSON text, as in OpenAI's format."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Message:
    """It unpacks as `role, text`. Only the text and the calls' arguments are ever edited."""

    role: str
    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    #: For a tool's result: the call that it answers.
    tool_call_id: str | None = None
    name: str | None = None
    #: What the assistant thought before it wrote this message.
    reasoning: str = ""

    def __iter__(self) -> Iterator[str]:
        return iter((self.role, self.text))

    @property
    def is_plain(self) -> bool:
        """Whether the role and the text are all that it holds."""
        has_more = self.tool_calls or self.reasoning
        return not has_more and self.tool_call_id is None and self.name is None

    def with_text(self, text: str) -> "Message":
        return Message(
            self.role, text, self.tool_calls, self.tool_call_id, self.name, self.reasoning
        )

    @property
    def shown(self) -> str:
        """The text, and then a line for each call. Edits count their offsets in this."""
        calls = (f"→ {call.name}({call.arguments})" for call in self.tool_calls)
        return "\n".join(filter(None, [self.text, *calls]))

    def argument_spans(self) -> Iterator[tuple[ToolCall, int, int]]:
        """Each call, with the start and the end of its arguments in `shown`."""
        for count, call in enumerate(self.tool_calls, 1):
            end = len(replace(self, tool_calls=self.tool_calls[:count]).shown) - len(")")
            yield call, end - len(call.arguments), end

    def edited(self, edit: Edit) -> "Message":
        if not self.tool_calls or edit.end <= len(self.text):
            return self.with_text(_spliced(self.text, edit))
        calls = list(self.tool_calls)
        for at, (call, start, end) in enumerate(self.argument_spans()):
            if start <= edit.start and edit.end <= end:
                calls[at] = call._replace(arguments=_spliced(call.arguments, edit, start))
                return replace(self, tool_calls=tuple(calls))
        raise JaxfidError(f"{edit} is neither in a message's text nor in one call's arguments.")

    def as_openai(self) -> dict[str, Any]:
        """The message in OpenAI's format."""
        fields: dict[str, Any] = {"role": self.role, "content": self.text}
        if self.tool_calls:
            fields["content"] = self.text or None
            fields["tool_calls"] = [
                {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id_, name, arguments in self.tool_calls
            ]
        if self.tool_call_id is not None:
            fields["tool_call_id"] = self.tool_call_id
        if self.name is not None:
            fields["name"] = self.name
        if self.reasoning:
            fields["reasoning_content"] = self.reasoning
        return fields


# Conversations


class Continuation(str):
    """A reply as a model wrote it. After a prefill, it has brought any space that it needs."""


class Conversation:
    """Messages of any role, in order. `prefill` starts the reply, and `completion` is scored in it.

    The first `reasoning_end` characters of the prefill are reasoning. `options` are the labels of
    this conversation alone, and `tools` what the model may call. `system` and `user` are the last
    messages of those roles.
    """

    system: str | None
    user: str
    completion: str | None
    prefill: str = ""
    reasoning_end: int = 0
    options: tuple[str, ...] = ()
    tools: tuple[Tool, ...] = ()

    def __init__(
        self,
        messages: Iterable[Message | tuple[str, str]],
        prefill: str = "",
        completion: str | None = None,
        *,
        reasoning_end: int = 0,
        options: Iterable[str] = (),
        tools: Iterable[Tool] = (),
    ) -> None:
        self.messages = tuple(
            turn if isinstance(turn, Message) else Message(*turn) for turn in messages
        )
        self.prefill, self.completion = prefill, completion
        self.reasoning_end, self.options, self.tools = reasoning_end, tuple(options), tuple(tools)
        last = {message.role: message.text for message in self.messages}
        self.system, self.user = last.get("system"), last.get("user", "")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Conversation) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Conversation{tuple(self._fields.values())!r}"

    @cached_property
    def is_prompt(self) -> bool:
        """Whether a `Prompt` can hold it."""
        roles = [message.role for message in self.messages]
        plain = all(message.is_plain for message in self.messages)
        has_more = self.prefill or self.options or self.tools
        return roles in (["user"], ["system", "user"]) and plain and not has_more

    @cached_property
    def turns(self) -> tuple[Message, ...]:
        """All that can be edited: the messages as `shown`, the prefill, and each tool's definition.

        Before definitions even an empty prefill has a turn, so that adding one moves nothing.
        """
        turns = tuple(
            replace(message, text=message.shown, tool_calls=()) if message.tool_calls else message
            for message in self.messages
        )
        if not (self.prefill or self.tools):
            return turns
        definitions = (Message(DEFINITION, tool.text, name=tool.name) for tool in self.tools)
        return (*turns, Message("assistant", self.prefill), *definitions)

    @property
    def instructions(self) -> tuple[Message, ...]:
        """The system and developer messages that open it, which a system prompt replaces."""
        return tuple(takewhile(lambda message: message.role in SYSTEM_ROLES, self.messages))

    @property
    def question(self) -> tuple[tuple[Message, ...], tuple[str, ...]]:
        """All but the reply. Rows that share it are not independent, and count as one prompt."""
        return self.messages, self.options

    @property
    def dialogue(self) -> tuple[Message, ...]:
        """The messages apart from the system's."""
        return tuple(message for message in self.messages if message.role != "system")

    @property
    def length(self) -> int:
        """The characters of the dialogue and the prefill."""
        return sum(len(message.text) for message in self.dialogue) + len(self.prefill)

    def message(self, role: str) -> str:
        """The last message of a role; empty if there is none."""
        return self.messages[self._last_turns[role]].text if role in self._last_turns else ""

    def turn_of(self, edit: Edit) -> int | None:
        """The index of the message that an edit is in, if there is such a message."""
        if edit.turn is None:
            return self._last_turns.get(edit.role)
        turns = self.turns
        exists = 0 <= edit.turn < len(turns) and turns[edit.turn].role == edit.role
        return edit.turn if exists else None

    def edit(self, segment: Segment, replacement: str = "", drops_turn: bool = False) -> Edit:
        """The edit that puts `replacement` in a segment's place, or deletes its whole turn."""
        role = self.turns[segment.turn].role
        turn = None if self._last_turns.get(role) == segment.turn else segment.turn
        return Edit(role, segment.start, segment.end, replacement, turn, drops_turn)

    def edited(self, edit: Variant) -> Self:
        if not (edits := variant_edits(edit)):
            return self
        messages, prefill, reasoning_end = list(self.messages), self.prefill, self.reasoning_end
        tools, dropped = dict(enumerate(self.tools, len(messages) + 1)), set()
        # From the end, so that each edit's offsets still hold when it is made.
        for turn, change in reversed(self._placed(edits)):
            if change.role == DEFINITION and change.drops_turn:
                del tools[turn]
            elif change.role == DEFINITION:
                tools[turn] = Tool.from_text(_spliced(tools[turn].text, change))
            elif change.drops_turn:
                dropped.add(turn)
            elif turn < len(messages):
                messages[turn] = messages[turn].edited(change)
            else:
                prefill = _spliced(prefill, change)
                if change.start < reasoning_end:
                    after = max(reasoning_end - change.end, 0)
                    reasoning_end = change.start + len(change.replacement) + after
        if len(messages) in dropped:
            dropped.remove(len(messages))
            prefill, reasoning_end = "", 0
        kept = _without_turns(messages, dropped) if dropped else messages
        return self._with(
            messages=kept, prefill=prefill, reasoning_end=reasoning_end, tools=tools.values()
        )

    def with_completion(self, completion: str | None) -> Self:
        return self._with(completion=completion)

    def with_prefill(self, prefill: str, reasoning: str = "") -> "Conversation":
        """The same messages, with a reply that starts with `reasoning` and then `prefill`."""
        start: dict[str, Any] = {"prefill": reasoning + prefill, "reasoning_end": len(reasoning)}
        return Conversation(**self._fields | start)

    def with_system(self, system: str) -> Self:
        """With one system message in place of its `instructions`."""
        dialogue = self.messages[len(self.instructions) :]
        return self._with(messages=[Message("system", system), *dialogue])

    def key(self, edit: Variant = None) -> str:
        """Names this conversation, or one variant of it, by content."""
        if not (edits := variant_edits(edit)):
            return self._digest
        return f"{self._digest}:" + "+".join(sorted(map(self._edit_key, edits)))

    def _edit_key(self, edit: Edit) -> str:
        place = edit.role[0] if self.is_prompt else f"{self.turn_of(edit)}."
        if edit.drops_turn:
            return f"{place}drop"
        key = f"{place}{edit.start}-{edit.end}"
        return f"{key}:{digest(edit.replacement)}" if edit.replacement else key

    def _placed(self, edits: tuple[Edit, ...]) -> list[tuple[int, Edit]]:
        """Each edit with its turn, in the order of the text."""
        placed = []
        for edit in edits:
            if (turn := self.turn_of(edit)) is None:
                raise JaxfidError(f"{edit} names no message of the conversation. Correct it.")
            placed.append((turn, edit))
        placed.sort(key=lambda pair: (pair[0], pair[1].start, pair[1].end, pair[1].replacement))
        for (turn, first), (next_turn, second) in pairwise(placed):
            if turn == next_turn and second.start < first.end:
                raise JaxfidError(f"{first} and {second} overlap. Make them one edit.")
        return placed

    def _with(self, **changes: Any) -> Self:
        return type(self)(**self._fields | changes)

    @property
    def _fields(self) -> dict[str, Any]:
        names = "messages", "prefill", "completion", "reasoning_end", "options", "tools"
        return {name: getattr(self, name) for name in names}

    @cached_property
    def _last_turns(self) -> dict[str, int]:
        return {message.role: turn for turn, message in enumerate(self.messages)}

    @cached_property
    def _digest(self) -> str:
        if self.is_prompt:
            return digest([self.system, self.user, self.completion])
        messages = [list(turn) if turn.is_plain else turn.as_openai() for turn in self.messages]
        rare = [self.reasoning_end, self.options] if self.reasoning_end or self.options else []
        tools = [{"tools": self.tools}] if self.tools else []
        # A given reply may get a space after the prefill, and the same text from a model never.
        ends = self.prefill[-1:].strip(), (self.completion or "")[:1].strip()
        joint = ["carries on"] if isinstance(self.completion, Continuation) and all(ends) else []
        return digest([messages, self.prefill, self.completion, *rare, *tools, *joint])


def _spliced(text: str, edit: Edit, offset: int = 0) -> str:
    return text[: edit.start - offset] + edit.replacement + text[edit.end - offset :]


@dataclass(frozen=True, eq=False)
class Prompt(Conversation):
    """The simplest conversation. `system=None` sends no system turn; "" sends an empty one."""

    system: str | None
    user: str
    completion: str | None = None

    @cached_property
    def messages(self) -> tuple[Message, ...]:  # type: ignore[override]
        user = Message("user", self.user)
        return (user,) if self.system is None else (Message("system", self.system), user)

    def edited(self, edit: Variant) -> Self:
        # An edit of an absent system prompt writes one.
        if self.system is None and any(part.role == "system" for part in variant_edits(edit)):
            return self.with_system("").edited(edit)
        return super().edited(edit)

    def _with(self, **changes: Any) -> Self:
        texts = {message.role: message.text for message in changes.get("messages", self.messages)}
        completion = changes.get("completion", self.completion)
        return replace(self, system=texts.get("system"), user=texts["user"], completion=completion)


# Deleting whole turns

_SPEAKERS = ("user", "assistant", "tool")
#: Stand-ins for what surrounds the messages: the user speaks first, and the model replies last.
_START, _REPLY = Message("assistant", ""), Message("assistant", "")


def _without_turns(messages: Sequence[Message], dropped: Collection[int]) -> list[Message]:
    """What is left is a conversation that templates and APIs accept.

    Where a deletion leaves two turns of one speaker side by side, they are joined. A turn that the
    order of speakers cannot do without stays, and is empty.
    """
    kept: list[Message] = []
    gap: set[str] = set()  # The roles deleted since the last speaker that was kept.
    for turn, message in enumerate([*messages, _REPLY]):
        if turn in dropped:
            if message.role != "tool" and not message.tool_calls:
                gap.add(message.role)
                continue
            message = message.with_text("")  # A call and its result need each other.
        if message.role in _SPEAKERS and gap:
            last = next((past for past in reversed(kept) if past.role in _SPEAKERS), _START)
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
    """Some templates leave out the text beside a tool call, so none is moved there.

    Nor is a turn joined to the next if that would lose its reasoning.
    """
    same = (first.role, first.name) == (second.role, second.name)
    has_more = first.tool_calls or second.tool_calls or first.reasoning
    return same and second is not _REPLY and not has_more
