"""Renders a conversation as a model's text, knowing where each message was placed.

What a template writes around the messages is a frame. It is learnt by rendering stand-ins, once
for each shape of conversation.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from jaxfid.core import Conversation, Message, Note, ToolCall
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.local.tokenizer import (
    OTHER_TEMPLATE,
    ChatTemplate,
    Tokenizer,
    call_arguments,
    mark,
)
from jaxfid.scorers.plain_text import plain_text, raw_text, space_between

#: Rows with tool calls have frames of their own, so the frames cannot all be kept.
KEPT_FRAMES = 1024
#: Each new frame is tried on this, which a template that rewrites text is likely to change.
_SAMPLE = 'Is  "Caf\u00e9 No. 7" <b>open</b> & cheap?\nIt\'s {said} to be \\ 100%, or [so]. ' * 4
#: A stand-in's padding shows whether a template trims.
_PAD = "\t "
_MARKED = re.compile(r'(\t |\\t )?\U000f0000(\\?)"(\d+)\U000f0001(\t |\\t )?')
#: Control tokens start with one of these.
_MAY_CONTROL = re.compile(r"[<\[]")

#: All that a frame depends on: each message's fields, with None for a text that is not blank.
#: Templates treat blank messages specially, so those are rendered as they are.
Shape = tuple[tuple[str, str | None, tuple[ToolCall, ...], str | None, str | None], ...]


_TRAILING_SPACE = Note(
    "trailing_space",
    "its prompt ends in a space, which most tokenizers join to the next word, so the reply is "
    "scored in tokens that the model seldom writes. Remove that space",
)
_CALLS_LEFT_OUT = Note(
    "tool_calls_left_out", "its template leaves tool calls out, so it sees only their results"
)
_CALL_TEXT_LEFT_OUT = Note(
    "tool_call_text_left_out",
    "its template leaves out the text beside a tool call, so that text has no effect",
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
        return (shown[0][0], shown[-1][1]) if shown else (0, 0)

    def followed_by(self, text: str) -> "Rendered":
        """With more of the user's text at its end."""
        piece = Piece(len(self.text), len(self.text) + len(text))
        return Rendered(self.text + text, (*self.pieces, piece))

    def reframed(self, change: Callable[[str], str]) -> "Rendered":
        """With `change` made to each stretch of the template's own text."""
        text, pieces, done = "", [], 0
        for piece in self.pieces:
            text += change(self.text[done : piece.start])
            start, text = len(text), text + self.text[piece.start : piece.end]
            pieces.append(piece._replace(start=start, end=len(text)))
            done = piece.end
        return Rendered(text + change(self.text[done:]), tuple(pieces))


def _shape(messages: Sequence[Message]) -> Shape:
    return tuple(
        (m.role, None if m.text.strip() else m.text, m.tool_calls, m.tool_call_id, m.name)
        for m in messages
    )


class Gap(NamedTuple):
    """Where a template puts a turn's text, or else a `fixed` text, and what it writes next."""

    turn: int | None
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
            whole = gap.fixed if gap.turn is None else messages[gap.turn].text
            kept = whole.lstrip() if gap.trims_start else whole
            first = len(whole) - len(kept)
            kept = kept.rstrip() if gap.trims_end else kept
            shown = escaped(kept) if gap.escapes else kept
            end = start + len(shown)
            pieces.append(Piece(start, end, gap.turn, first, kept if gap.escapes else None))
            parts += (shown, gap.following)
            start = end + len(gap.following)
        return Rendered("".join(parts), tuple(pieces))


def _learn_frame(shape: Shape, write: Callable[[Sequence[Message]], str]) -> Frame:
    """Names and arguments that could spell a control token get gaps too, and so stay text."""
    fixed: dict[int, str] = {}

    def guarded(value: Any) -> Any:
        if isinstance(value, dict):
            return {guarded(key): guarded(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(guarded, value))
        if not (isinstance(value, str) and _MAY_CONTROL.search(value)):
            return value
        number = next((n for n, text in fixed.items() if text == value), len(shape) + len(fixed))
        fixed[number] = value
        return _PAD + mark(number) + _PAD

    def guarded_call(call: ToolCall) -> ToolCall:
        given = call_arguments(call)
        if (safe := guarded(given)) == given:
            arguments = call.arguments
        else:
            arguments = safe if isinstance(safe, str) else json.dumps(safe, ensure_ascii=False)
        return ToolCall(guarded(call.id), guarded(call.name), arguments)

    stand_ins = [
        Message(
            role,
            _PAD + mark(turn) + _PAD if blank is None else blank,
            tuple(map(guarded_call, calls)),
            guarded(call_id),
            guarded(name),
        )
        for turn, (role, blank, calls, call_id, name) in enumerate(shape)
    ]
    text = write(stand_ins)
    marks = list(_MARKED.finditer(text))
    starts = [*(match.start() for match in marks), len(text)]
    gaps = []
    for match, end in zip(marks, starts[1:], strict=True):
        number, following = int(match[3]), text[match.end() : end]
        turn = None if number in fixed else number
        trims = (not match[1], not match[4])
        gaps.append(Gap(turn, fixed.get(number, ""), *trims, bool(match[2]), following))
    return Frame(text[: starts[0]], tuple(gaps))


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
        self._opening = tokenizer.opening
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
        """Refuses a template that does more to a message than trim or escape it.

        Finding that out takes Jinja. Without `verify`, it is done only for a frame that is not
        proven, and for a message that holds a text that the template looks for.
        """
        messages = prompt.messages
        frame = self._frame(_shape(messages), _is_cued(prompt))
        rendered = frame.filled(messages)
        if (chat := self._template) and (
            verify or not frame.proven or any(chat.triggers.search(m.text) for m in messages)
        ):
            written = chat.write(messages)
            if rendered.text != written:
                raise JaxfidError(
                    f"The chat template of {self.name} rewrites the prompt that starts "
                    f"{prompt.user[:40]!r}, so its segments cannot be placed. {OTHER_TEMPLATE}"
                )
        rendered = self._with_prefill(rendered, prompt)
        if verify and (prompt.prefill or self.raw) and rendered.text.endswith(" "):
            self.noticed.add(_TRAILING_SPACE)
        return rendered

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
                pieces.append(Piece(start, len(text), turn, prompt.reasoning_end - len(reasoning)))
                text += block.closing
            first = len(prefill) - len(prefill[prompt.reasoning_end :].lstrip())
        elif self._spaced and not prefill[0].isspace():
            text += " "
        start, text = len(text), text + prefill[first:]
        return Rendered(text, (*pieces, Piece(start, len(text), turn, first)))

    def _new_frame(self, shape: Shape, cued: bool) -> Frame:
        frame = _learn_frame(shape, partial(self._write, cued=cued))
        shown = Counter(gap.turn for gap in frame.gaps)
        for turn, (role, blank, calls, *_) in enumerate(shape):
            if calls and self._template and not self._template.shows_calls:
                self.noticed.add(_CALLS_LEFT_OUT)
            if blank is not None or shown[turn] == 1:
                continue
            if shown[turn] or not calls:
                raise JaxfidError(
                    f"The chat template of {self.name} drops or repeats a message, of the role "
                    f"{role!r}. {OTHER_TEMPLATE}"
                )
            self.noticed.add(_CALL_TEXT_LEFT_OUT)
        if self._template:
            sample = [
                Message(role, _SAMPLE if blank is None else blank, calls, call_id, name)
                for role, blank, calls, call_id, name in shape
            ]
            frame.proven = frame.filled(sample).text == self._write(sample, cued)
        return frame

    def _write(self, messages: Sequence[Message], cued: bool) -> str:
        """Of stand-ins, which keep the names and the calls of the user's messages."""
        if self._template:
            anonymous = not any(m.name or m.tool_calls or m.tool_call_id for m in messages)
            return self._template.write(messages, stand_ins=anonymous)
        text = raw_text(messages, self.name) if self.raw else plain_text(messages, cued)
        return self._opening + text


def _is_cued(prompt: Conversation) -> bool:
    """In the plain format, a completion carries the last message on, and follows no cue."""
    return prompt.completion is None or bool(prompt.prefill)
