"""Renders a conversation as a model's text, knowing where each message was placed."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any

import jinja2

from jaxfid.errors import JaxfidError, first_line
from jaxfid.records import Conversation, Message
from jaxfid.scorers.local.tokenizer_files import chosen_template

#: Templates that read the clock get this day, so that tokens are the same tomorrow.
_TODAY = datetime(2024, 7, 26)
_DIRECTIVES = {f"%{code}": _TODAY.strftime(f"%{code}") for code in "aAbBdHIjmMpSyY"}
_DIRECTIVES |= {"%-d": "26", "%e": "26", "%-m": "7", "%F": "2024-07-26"}
#: transformers passes no functions to a template, so a macro shadows its own.
_STOPPED_CLOCK = (
    "{% macro strftime_now(form) %}{{ form"
    + "".join(f" | replace({code!r}, {text!r})" for code, text in _DIRECTIVES.items())
    + " }}{% endmacro %}{{ '' }}"
)

#: Stand-ins for the messages are padded, which shows whether a template trims.
_PAD = "\t "
_MARKED = re.compile(rf"({_PAD})?\U000f0000(\d+)\U000f0001({_PAD})?")
_OTHER_TEMPLATE = "Give the model `template: plain`, or another chat_template.jinja."


def _mark(turn: int) -> str:
    return f"\U000f0000{turn}\U000f0001"


_QUESTION = (Message("user", _mark(0)),)
_REASONING = "think|thought|reason|analysis"
#: Such as <think> and [THINK], which a slash closes.
_OPENS_REASONING = re.compile(rf"(?i)([<\[])([\w:]*(?:{_REASONING})\w*[>\]])\s*\Z")
#: Such as <|begin_of_thought|>, whose end is not known.
_UNKNOWN_REASONING = re.compile(rf"(?i)<\|(?!end|no|/)\w*(?:{_REASONING})(?!\w*end)\w*\|>\s*\Z")


@dataclass(frozen=True)
class Placed:
    """A message lies at [start, end) of the text, less the `trimmed` characters of its start."""

    start: int
    end: int
    trimmed: int = 0

    def span(self, start: int, end: int) -> tuple[int, int]:
        """Where the message's own span [start, end) lies in the text."""
        shift = self.start - self.trimmed
        return max(start + shift, self.start), min(end + shift, self.end)


@dataclass(frozen=True)
class Rendered:
    """`messages` is keyed by turn. A prefill counts as the turn after the last."""

    text: str
    messages: dict[int, Placed]


@dataclass(frozen=True)
class _Gap:
    """Where a template puts a message, and its own text that follows."""

    turn: int
    trims_start: bool
    trims_end: bool
    following: str


@dataclass(frozen=True)
class _Frame:
    opening: str
    gaps: list[_Gap]


class ChatFormat:
    """A chat template, or the plain format where `plain` is set.

    The template is rendered around stand-ins, and the messages are then put in their places.
    """

    def __init__(self, tokenizer: Any, name: str, plain: bool) -> None:
        self.tokenizer, self.name = tokenizer, name
        self.plain = plain or not tokenizer.chat_template
        self._source = "" if self.plain else _STOPPED_CLOCK + chosen_template(tokenizer, name)
        adds_bos = (
            tokenizer("a")["input_ids"][:1] != tokenizer.encode("a", add_special_tokens=False)[:1]
        )
        self._opening = tokenizer.bos_token or "" if adds_bos else ""
        self._frame: Callable[[tuple[Message, ...], bool], _Frame] = cache(self._frame_around)
        self.merges_system = not self.plain and not self._takes_system()
        #: Whether the template opens a block of reasoning, which is then closed at once.
        self.closes_reasoning = not self.plain and bool(self._closing(self._template(_QUESTION)))
        self._spaced = self.plain or self._spaces_replies()

    def render(self, prompt: Conversation) -> Rendered:
        # Templates treat blank messages specially, so those are rendered as they are.
        stand_ins = tuple(
            Message(role, _PAD + _mark(turn) + _PAD if text and not text.isspace() else text)
            for turn, (role, text) in enumerate(prompt.messages)
        )
        frame = self._frame(stand_ins, prompt.completion is not None)
        text, messages = frame.opening, {}
        for gap in frame.gaps:
            whole = prompt.messages[gap.turn].text
            message = whole.lstrip() if gap.trims_start else whole
            trimmed = len(whole) - len(message)
            message = message.rstrip() if gap.trims_end else message
            messages[gap.turn] = Placed(len(text), len(text) + len(message), trimmed)
            text += message + gap.following
        if prefill := self._prefill(prompt):
            messages[len(prompt.messages)] = Placed(len(text), len(text) + len(prefill))
        return Rendered(text + prefill, messages)

    def verified(self, prompt: Conversation) -> Rendered:
        """Refuses a template that does more to a message than trim it."""
        direct = self._apply(prompt.messages, prompt.completion is not None)
        if (rendered := self.render(prompt)).text != direct + self._prefill(prompt):
            raise JaxfidError(
                f"The chat template of {self.name} rewrites the prompt that starts "
                f"{prompt.user[:40]!r}, so its segments cannot be placed. {_OTHER_TEMPLATE}"
            )
        return rendered

    def lead(self, prompt: Conversation) -> str:
        """What the model writes before its next word: a space, or nothing."""
        if prompt.prefill:
            return "" if prompt.prefill[-1].isspace() else " "
        return " " if self._spaced else ""

    def _prefill(self, prompt: Conversation) -> str:
        return f" {prompt.prefill}" if prompt.prefill and self._spaced else prompt.prefill

    def _frame_around(self, stand_ins: tuple[Message, ...], completes: bool) -> _Frame:
        text = self._apply(stand_ins, completes)
        marks = list(_MARKED.finditer(text))
        wanted = [turn for turn, message in enumerate(stand_ins) if _mark(turn) in message.text]
        if sorted(int(mark[2]) for mark in marks) != wanted:
            raise JaxfidError(
                f"The chat template of {self.name} drops or repeats a message. {_OTHER_TEMPLATE}"
            )
        starts = [*(mark.start() for mark in marks), len(text)]
        gaps = [
            _Gap(int(mark[2]), not mark[1], not mark[3], text[mark.end() : end])
            for mark, end in zip(marks, starts[1:], strict=True)
        ]
        return _Frame(text[: starts[0]], gaps)

    def _apply(self, messages: Sequence[Message], completes: bool) -> str:
        if self.plain:
            text = self._opening + "\n\n".join(message.text for message in messages)
            return text if completes else text + "\n\nAnswer:"
        if self.merges_system and len(messages) > 1 and messages[0].role == "system":
            system, first, *rest = messages
            messages = [Message(first.role, f"{system.text}\n\n{first.text}"), *rest]
        text = self._template(messages)
        return text + self._closing(text) if self.closes_reasoning else text

    def _closing(self, text: str) -> str:
        """The end of a block of reasoning that `text` has just opened; otherwise nothing."""
        if opened := _OPENS_REASONING.search(text):
            return f"\n{opened[1]}/{opened[2]}\n\n"
        if mark := _UNKNOWN_REASONING.search(text):
            raise JaxfidError(
                f"The chat template of {self.name} ends in {mark[0].strip()}, so the labels would "
                f"be read inside the model's reasoning. {_OTHER_TEMPLATE}"
            )
        return ""

    def _spaces_replies(self) -> bool:
        """Whether the template writes a space between its prompt and a reply, as Llama 2's does."""
        try:
            replied = self._raw([*_QUESTION, Message("assistant", _mark(1))])
        except jinja2.TemplateError:
            return False
        return replied.startswith(f"{self._template(_QUESTION)} {_mark(1)}")

    def _template(self, messages: Sequence[Message]) -> str:
        try:
            return self._raw(messages)
        except jinja2.TemplateError as error:
            raise JaxfidError(
                f"The chat template of {self.name} fails: {first_line(error)}. {_OTHER_TEMPLATE}"
            ) from None

    def _raw(self, messages: Sequence[Message]) -> str:
        return self.tokenizer.apply_chat_template(
            [{"role": role, "content": text} for role, text in messages],
            chat_template=self._source,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            date_string=_TODAY.strftime("%d %b %Y"),
        )

    def _takes_system(self) -> bool:
        try:
            text = self._raw([Message("system", _mark(0)), Message("user", _mark(1))])
        except jinja2.TemplateError:
            return False
        return _mark(0) in text
