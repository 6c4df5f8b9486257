"""Renders a conversation as a model's text, knowing where each message was placed.

What a template writes around the messages is a frame. It is learnt by rendering stand-ins, once
for each shape of conversation.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

from jaxfid.core import Conversation, Message, Note, ToolCall
from jaxfid.core.conversation import Tool
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.local.tokenizer import (
    MODELS_TAG,
    OTHER_TEMPLATE,
    ChatTemplate,
    Ending,
    Places,
    Tokenizer,
    call_arguments,
    mark,
    uses_tools,
)
from jaxfid.scorers.plain_text import called_tool, plain_text, raw_text, space_between

#: Rows with tool calls have frames of their own, so the frames cannot all be kept.
KEPT_FRAMES = 1024
#: Each new frame is tried on this, which a template that rewrites text is likely to change.
_SAMPLE = 'Is  "Caf\u00e9 No. 7" <b>open</b> & cheap?\nIt\'s {said} to be \\ 100%, or [so]. ' * 4
#: A stand-in's padding shows whether a template trims.
_PAD = "\t "
_MARKED = re.compile(r'(\t |\\t )?\U000f0000(\\?)"(\d+)\U000f0001(\t |\\t )?')
#: Parts an assistant's message at its tags and first line breaks, where a template may cut it.
_AT_TAGS = re.compile(rf"(?i)(\A\n+|\s{{0,8}}{MODELS_TAG.pattern.removeprefix('(?i)')}\s{{0,8}})")
_DESCRIBING = re.compile(r'"(?:name|description)": "((?:[^"\\]|\\.)+)"')
#: In a call's arguments: a value with no quotes, a string, and a string's escapes and other parts.
_BARE = re.compile(r"(?i)-?\d[\d.e+-]*|true|false|null|none")
_VALUES = re.compile(rf'{_BARE.pattern}|"((?:[^"\\]|\\.)*)"')
_PARTS = re.compile(r"(?i)\\ud[89ab]..\\u....|\\u....|\\.|[^\\\s](?:[^\\]*[^\\\s])?")
#: Follows such a part. No template escapes it, and its space leaves sorted keys in their order.
_END, _ENDS = " @{}@f1d@", re.compile(r" @(\d+)@f1d@")

#: A message's text in parts, with None for each that a frame has a gap for. Templates treat blank
#: messages specially, so those are rendered as they are.
Outline = tuple[str | None, ...]
#: Each message's fields, with an outline for its text.
Shape = tuple[tuple[str, Outline, tuple[ToolCall, ...], str | None, str | None, str], ...]

_TRAILING_SPACE = Note(
    "trailing_space",
    "its prompt ends in a space, which most tokenizers join to the next word, so the reply is "
    "scored in tokens that the model seldom writes. Remove that space",
)
_REASONING_LEFT_OUT = Note(
    "reasoning_left_out",
    "its format leaves out the reasoning of some earlier turns, which then has no effect",
    "info",
)
_CALL_TEXT_LEFT_OUT = Note(
    "tool_call_text_left_out",
    "its template leaves out the text beside a tool call, so that text has no effect",
)
_ARGUMENTS_UNPLACED = Note(
    "arguments_unplaced",
    "its template rewrites the arguments of tool calls, so their attention and gradients are 0",
)


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class Piece(NamedTuple):
    """[start, end) of the text holds the turn's own text from its character `first` on."""

    start: int
    end: int
    #: A prefill counts as the turn after the last. None for text that no edit can name.
    turn: int | None = None
    first: int = 0
    #: The text as the user wrote it, where the template has escaped it.
    unescaped: str | None = None
    #: Whether it stays text throughout. What the model itself writes may hold control tokens.
    literal: bool = True

    def place(self, offset: int) -> int:
        """Where an offset in the turn's text lies, or the nearer end of this piece."""
        length = max(offset - self.first, 0)
        if self.unescaped is not None:
            length = len(escaped(self.unescaped[:length]))
        return min(self.start + length, self.end)


class Rendered(NamedTuple):
    text: str
    #: In the order of the text.
    pieces: tuple[Piece, ...] = ()

    def span(self, turn: int | None, start: int, end: int) -> tuple[int, int]:
        """Where a turn's span [start, end) lies in the text. Empty if the template left it out."""
        pieces = [piece for piece in self.pieces if piece.turn == turn and turn is not None]
        spans = [(piece.place(start), piece.place(end)) for piece in pieces]
        shown = [(left, right) for left, right in spans if left < right]
        return (min(shown)[0], max(shown)[1]) if shown else (0, 0)

    def followed_by(self, text: str, literal: bool = False) -> "Rendered":
        piece = Piece(len(self.text), len(self.text) + len(text), literal=literal)
        return Rendered(self.text + text, (*self.pieces, piece))

    def reframed(self, change: Callable[[str], str]) -> str:
        """The text, with `change` made to each stretch between the literal pieces."""
        parts, done = list[str](), 0
        for piece in self.pieces:
            if piece.literal:
                parts += change(self.text[done : piece.start]), self.text[piece.start : piece.end]
                done = piece.end
        return "".join(parts) + change(self.text[done:])


def _shape(messages: Sequence[Message]) -> Shape:
    return tuple(
        [(m.role, _outline(m), m.tool_calls, m.tool_call_id, m.name, m.reasoning) for m in messages]
    )


def _outline(message: Message) -> Outline:
    text = message.text
    if message.role == "assistant" and ("<" in text or "[" in text or text[:1] == "\n"):
        parts = enumerate(_AT_TAGS.split(text))
        return tuple(part if number % 2 or not part.strip() else None for number, part in parts)
    return (None,) if text.strip() else (text,)


@dataclass(frozen=True, slots=True)
class Gap:
    """Where a template puts a turn's text, or else a `fixed` text, and what it writes next."""

    turn: int | None
    #: Which part of the turn's outline, if it has several.
    part: int | None
    fixed: str
    trims_start: bool
    trims_end: bool
    escapes: bool
    following: str


@dataclass
class Frame:
    opening: str
    gaps: tuple[Gap, ...]
    #: Whether it gave the template's own text for sample messages.
    proven: bool = True

    def filled(self, messages: Sequence[Message]) -> Rendered:
        parts, pieces, start = [self.opening], [], len(self.opening)
        for gap in self.gaps:
            whole, first = gap.fixed if gap.turn is None else messages[gap.turn].text, 0
            if gap.part is not None:
                *before, whole = _AT_TAGS.split(whole)[: gap.part + 1]
                first = sum(map(len, before))
            kept = whole.lstrip() if gap.trims_start else whole
            first += len(whole) - len(kept)
            kept = kept.rstrip() if gap.trims_end else kept
            shown = escaped(kept) if gap.escapes else kept
            end = start + len(shown)
            # This runs for each turn of each variant, and `_make` is quicker than a call.
            unescaped = kept if gap.escapes else None
            pieces.append(Piece._make((start, end, gap.turn, first, unescaped, True)))
            parts += (shown, gap.following)
            start = end + len(gap.following)
        return Rendered("".join(parts), tuple(pieces))


def _messages(shape: Shape, text_for: Callable[[int, int | None], str]) -> list[Message]:
    """Messages of this shape, given the text of a turn or of one of its parts."""
    messages = []
    for turn, (role, outline, *fields) in enumerate(shape):
        parts = [
            text_for(turn, number if len(outline) > 1 else None) if part is None else part
            for number, part in enumerate(outline)
        ]
        messages.append(Message(role, "".join(parts), *fields))  # type: ignore[arg-type]
    return messages


def _learn_frame(
    shape: Shape,
    tools: Sequence[Tool],
    control_text: re.Pattern[str],
    write: Callable[[Sequence[Message], Sequence[Tool]], str],
) -> Frame:
    """A control token in a name, a call, reasoning or a definition gets a gap, so it stays text."""
    numbers: dict[tuple[int | None, int | None, str], int] = {}
    unsafe = re.compile(f"\U000f0000|{control_text.pattern}")

    def stand_in(turn: int | None, part: int | None, fixed: str = "") -> str:
        return _PAD + mark(numbers.setdefault((turn, part, fixed), len(numbers))) + _PAD

    def guarded(value: Any) -> Any:
        if isinstance(value, dict):
            return {guarded(key): guarded(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(guarded, value))
        if isinstance(value, str):
            return unsafe.sub(lambda match: stand_in(None, None, match[0]), value)
        return value

    def guarded_call(call: ToolCall) -> ToolCall:
        given = call_arguments(call)
        if (safe := guarded(given)) == given:
            arguments = call.arguments
        else:
            arguments = safe if isinstance(safe, str) else json.dumps(safe, ensure_ascii=False)
        return ToolCall(guarded(call.id), guarded(call.name), arguments)

    safe_shape: Any = tuple(
        (role, outline, tuple(map(guarded_call, calls)), *guarded(fields))
        for role, outline, calls, *fields in shape
    )
    safe_tools = [Tool.from_text(json.dumps(guarded(json.loads(tool.text)))) for tool in tools]
    text = write(_messages(safe_shape, stand_in), safe_tools)
    marks, contents = list(_MARKED.finditer(text)), list(numbers)
    starts = [*(match.start() for match in marks), len(text)]
    gaps = [
        Gap(*contents[int(m[3])], not m[1], not m[4], bool(m[2]), text[m.end() : end])
        for m, end in zip(marks, starts[1:], strict=True)
    ]
    return Frame(text[: starts[0]], tuple(gaps))


def _definitions(prompt: Conversation, rendered: Rendered) -> Iterator[Piece]:
    """Where each tool's definition stands: whole, or else its name and its descriptions."""
    characters = list(rendered.text)
    for piece in rendered.pieces:
        if piece.turn is not None:  # A message may quote a definition.
            characters[piece.start : piece.end] = "\0" * (piece.end - piece.start)
    frame, done = "".join(characters), 0
    for turn, tool in enumerate(prompt.tools, len(prompt.messages) + 1):
        texts = [(0, tool.text)]
        if tool.text not in frame:
            texts = [(match.start(1), match[1]) for match in _DESCRIBING.finditer(tool.text)]
        for first, text in texts:
            for shown in (text, json.loads(f'"{text}"') if first else text):
                if (start := frame.find(shown, done)) >= 0:
                    done = start + len(shown)
                    yield Piece(start, done, turn, first, literal=False)
                    break


def _arguments(
    messages: Sequence[Message], text: str, write: Callable[[Sequence[Message]], str]
) -> list[Piece] | None:
    """Where the calls' keys and values stand in `text`, by writing it with a mark after each.

    None if the marks change more than that.
    """
    marked, parts = list(messages), list[tuple[int, int, list[str]]]()
    for turn, message in enumerate(messages):
        calls = []
        for call, offset, _ in message.argument_spans():
            arguments, done = "", 0
            for start, end, forms in _argument_parts(call):
                arguments += call.arguments[done:end] + (_END.format(len(parts)) if forms else "")
                parts.append((turn, offset + start, forms))
                done = end
            calls.append(call._replace(arguments=arguments + call.arguments[done:]))
        marked[turn] = replace(message, tool_calls=tuple(calls))
    stretches = _ENDS.split(write(marked))
    if "".join(stretches[::2]) != text:
        return None
    ends = dict(zip(map(int, stretches[1::2]), accumulate(map(len, stretches[::2])), strict=False))
    pieces, end = [], 0
    for number, (turn, first, forms) in enumerate(parts):
        if forms and (end := ends.get(number, 0)):
            shown = next((form for form in forms if text.endswith(form, 0, end)), forms[-1])
            pieces.append(Piece(end - len(shown), end, turn, first, literal=False))
        elif not forms and end and (bare := _BARE.search(text, end)):
            pieces.append(Piece(bare.start(), end := bare.end(), turn, first, literal=False))
    return pieces


def _argument_parts(call: ToolCall) -> Iterator[tuple[int, int, list[str]]]:
    """Each one's span, and how a template may show it. A bare value takes no mark, and has none."""
    source = call.arguments
    if isinstance(call_arguments(call), str):
        # A template may put a backslash before each quotation mark, which moves all that follows.
        for word in re.finditer(r'[^\s"\\]+', source):
            yield *word.span(), [escaped(word[0]), word[0]]
        return
    for value in _VALUES.finditer(source):
        if value[1] is None:
            yield *value.span(), []
            continue
        for part in _PARTS.finditer(source, *value.span(1)):
            if (decoded := json.loads(f'"{part[0]}"')).strip():
                yield *part.span(), [part[0], escaped(decoded), decoded]


class ChatFormat:
    """A model's `template` setting at work: its chat template, the plain format, or raw text."""

    def __init__(self, tokenizer: Tokenizer, name: str, template: str = "auto") -> None:
        self.name, self._setting = name, template
        self.raw = template == "raw"
        #: Whether no chat template is used, as with raw text too.
        self.plain = template != "auto" or not tokenizer.chat_template
        self._template = chat = None if self.plain else ChatTemplate(tokenizer, name)
        self.merges_system = chat is not None and chat.merges_system
        self.closes_reasoning = chat is not None and chat.closes_reasoning
        self._block = chat.block if chat else None
        self._spaced = chat.spaces_replies if chat else not self.raw
        self._opening, self._control_text = tokenizer.opening, tokenizer.control_text
        self._frame = lru_cache(KEPT_FRAMES)(self._new_frame)
        #: Notes on the conversations that were rendered so far.
        self.noticed: set[Note] = set()

    @property
    def title(self) -> str:
        return "raw" if self.raw else "plain" if self.plain else "chat template"

    def notes(self) -> list[Note]:
        said = {}
        if self.plain and not self.raw:
            chosen = self._setting == "plain"
            why = "`template: plain` is set" if chosen else "it has no chat template"
            said["plain_format"] = f"{why}, so it is prompted in the plain format"
        if self.merges_system:
            said["system_merged"] = (
                "its template has no system turn, so that text opens the user's message"
            )
        if self.closes_reasoning:
            said["reasoning_closed"] = (
                "its template opens a block of reasoning, which is closed before the reply"
            )
        if self._template and self._template.names_channel:
            said["final_channel"] = (
                "its reply is read in the final channel, with no reasoning of its own"
            )
        elif self._template and (header := self._template.header.strip()):
            said["reply_header"] = (
                f"its reply is read after {header}, with which its template opens replies"
            )
        return [Note(code, text, "info") for code, text in said.items()] + sorted(self.noticed)

    def render(self, prompt: Conversation, verify: bool = False) -> Rendered:
        """Refuses a prompt that the template rejects, or whose text it rewrites.

        Finding that out takes Jinja. Without `verify`, it is done only for a frame that is not
        proven, and for a message that holds a text that the template looks for.
        """
        messages, chat = prompt.messages, self._template
        ending = (
            chat.ending_before(prompt.prefill + (prompt.completion or "")) if chat else "answer"
        )
        frame = self._frame(_shape(messages), prompt.tools, _is_cued(prompt), ending)
        rendered = frame.filled(messages)
        if (
            chat
            and (verify or not frame.proven or any(chat.triggers.search(m.text) for m in messages))
            and rendered.text != chat.write(messages, prompt.tools, ending)
        ):
            raise JaxfidError(
                f"The chat template of {self.name} rewrites the prompt, so its segments cannot be "
                f"placed. {OTHER_TEMPLATE}"
            )
        if verify and prompt.tools:
            rendered = Rendered(rendered.text, (*rendered.pieces, *_definitions(prompt, rendered)))
        if verify and any(message.tool_calls for message in messages):
            write = partial(self._write, tools=prompt.tools, cued=_is_cued(prompt), ending=ending)
            if (pieces := _arguments(messages, rendered.text, write)) is None:
                self.noticed.add(_ARGUMENTS_UNPLACED)
            rendered = Rendered(rendered.text, (*rendered.pieces, *(pieces or ())))
        rendered = self._with_prefill(rendered, prompt)
        if verify and (prompt.prefill or self.raw) and rendered.text.endswith(" "):
            self.noticed.add(_TRAILING_SPACE)
        return rendered

    def call_format(self, prompt: Conversation) -> tuple[str, str]:
        """What a reply that calls a tool has before the tool's name, and after it."""
        if self._template:
            return self._template.call_format(bool(prompt.tools))
        if self.raw:
            raise JaxfidError(f"{self.name} has `template: raw`, which has no form for a call.")
        return " ", '({"a": 1})'

    def lead(self, prompt: Conversation, text: str = "word") -> str:
        """What the model writes before `text`, or before any next word: a space, or nothing."""
        if self._block:
            return space_between(prompt.prefill[prompt.reasoning_end :].lstrip(), text)
        if self.raw:
            return space_between(raw_text(prompt.turns, self.name), text)
        if prompt.prefill:
            return space_between(prompt.prefill, text)
        return " " if self._spaced and not text[:1].isspace() else ""

    def _with_prefill(self, rendered: Rendered, prompt: Conversation) -> Rendered:
        if not (prefill := prompt.prefill):
            return rendered
        text, pieces, turn = rendered.text, list(rendered.pieces), len(prompt.messages)
        first = 0
        if (block := self._block) and text.endswith(block.empty):
            if reasoning := prefill[: prompt.reasoning_end].lstrip():
                text = text.removesuffix(block.empty) + block.opening
                start, text = len(text), text + reasoning.rstrip()
                first = prompt.reasoning_end - len(reasoning)
                pieces.append(Piece(start, len(text), turn, first, literal=False))
                text += block.closing
            first = len(prefill) - len(prefill[prompt.reasoning_end :].lstrip())
        elif self._spaced and not prefill[0].isspace():
            text += " "
        start, text = len(text), text + prefill[first:]
        return Rendered(text, (*pieces, Piece(start, len(text), turn, first, literal=False)))

    def _new_frame(
        self, shape: Shape, tools: tuple[Tool, ...], cued: bool, ending: Ending
    ) -> Frame:
        write = partial(self._write, cued=cued, ending=ending)
        frame = _learn_frame(shape, tools, self._control_text, write)
        sample = _messages(shape, lambda turn, part: _SAMPLE if part is None else _SAMPLE.strip())
        filled = frame.filled(sample).text
        shown = Counter(gap.turn for gap in frame.gaps)
        for turn, (role, outline, calls, *_, reasoning) in enumerate(shape):
            left_out = outline.count(None) - shown[turn]
            has_tags = any(part and part.strip() for part in outline)
            if left_out < 0 or (left_out and not (has_tags or calls)):
                raise JaxfidError(
                    f"The chat template of {self.name} drops or repeats a message, of the role "
                    f"{role!r}. {OTHER_TEMPLATE}"
                )
            if left_out:
                self.noticed.add(_REASONING_LEFT_OUT if has_tags else _CALL_TEXT_LEFT_OUT)
            if reasoning.strip() not in filled:
                self.noticed.add(_REASONING_LEFT_OUT)
        if self._template:
            frame.proven = filled == write(sample, tools)
            if uses_tools(sample, tools):
                self.noticed.update(_tools_as_text(self._template.places(bool(tools))))
        elif tools:
            self.noticed.update(_tools_as_text(Places(definitions=False, calls=True, results=True)))
        return frame

    def _write(
        self, messages: Sequence[Message], tools: Sequence[Tool], cued: bool, ending: Ending
    ) -> str:
        """Messages with no tool or tag are stand-ins, which hold none of the user's text."""
        if self._template:
            anonymous = not tools and all(
                message.is_plain and not MODELS_TAG.search(message.text) for message in messages
            )
            return self._template.write(messages, tools, ending, stand_ins=anonymous)
        if self.raw:
            return self._opening + raw_text(messages, self.name, tools)
        return self._opening + plain_text(messages, cued, tools)


def _tools_as_text(places: Places) -> Iterator[Note]:
    for kind, has_place in places._asdict().items():
        if not has_place:
            text = f"its format has no place for tools' {kind}, so it is shown them as plain text"
            yield Note(f"tool_{kind}_as_text", text)


def _is_cued(prompt: Conversation) -> bool:
    """In the plain format, a completion carries the last message on, and follows no cue."""
    return prompt.completion is None or bool(prompt.prefill or called_tool(prompt.completion))
