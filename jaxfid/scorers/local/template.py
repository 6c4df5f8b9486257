"""A checkpoint's Jinja chat template, as transformers runs it."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import jinja2

from jaxfid.core import Message, ToolCall
from jaxfid.core.errors import JaxfidError, first_line
from jaxfid.scorers.local.frames import arguments_of, mark
from jaxfid.scorers.local.tokenizer_files import chosen_template
from jaxfid.scorers.local.triggers import triggers_of

OTHER_TEMPLATE = "Give the model `template: plain`, or another chat_template.jinja."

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

_QUESTION = (Message("user", mark(0)),)
_REASONING = "think|thought|reason|analysis"
#: Such as <think> and [THINK], which a slash closes.
_OPENING = rf"(?i)([<\[])([\w:]*(?:{_REASONING})\w*[>\]])"
_OPENS_REASONING = re.compile(rf"{_OPENING}\s*\Z")
_EMPTY_REASONING = re.compile(rf"{_OPENING}\s*?(\s?\1/\2\s*)\Z")
#: Such as <|begin_of_thought|>, whose end is not known.
_UNKNOWN_REASONING = re.compile(rf"(?i)<\|(?!end|no|/)\w*(?:{_REASONING})(?!\w*end)\w*\|>\s*\Z")
#: gpt-oss names a channel before each message, and its answer is in the final one.
_SPEAKER, _FINAL = "<|start|>assistant", "<|channel|>final<|message|>"
#: What some templates write between their prompt and a reply, such as ` to=user<|message|>`.
_HEADER = r"(.*<\|\w+\|>)"
#: A template also fails by adding text to what is not text.
_FAILURES = (jinja2.TemplateError, TypeError)


class Block(NamedTuple):
    """A prompt ends in `empty`. With reasoning, that gives way to `opening`, it, and `closing`."""

    empty: str
    opening: str
    closing: str


_CHANNELS = Block(_FINAL, "<|channel|>analysis<|message|>", f"<|end|>{_SPEAKER}{_FINAL}")
_GEMMA = Block("<|channel>thought\n<channel|>", "<|channel>thought\n", "\n<channel|>")


class ChatTemplate:
    def __init__(self, tokenizer: Any, name: str) -> None:
        self._tokenizer, self._name = tokenizer, name
        source = chosen_template(tokenizer, name)
        self._source, self.triggers = _STOPPED_CLOCK + source, triggers_of(source)
        self._developer = "developer" if "developer" in self._source else "system"
        system = self._tried([Message("system", mark(0)), Message("user", mark(1))])
        self.merges_system = mark(0) not in system
        question = self._checked(_QUESTION)
        replied = self._tried([*_QUESTION, Message("assistant", mark(1))])
        #: Whether the reply has to name its channel, which is then the final one.
        self.names_channel = question.endswith(_SPEAKER) and _FINAL in source
        found = re.match(re.escape(question) + _HEADER + re.escape(mark(1)), replied)
        #: The control tokens that open a reply, where the template leaves them to the model.
        self.header = _FINAL if self.names_channel else found[1] if found else ""
        #: Whether the template opens a block of reasoning, which is then closed at once.
        self.closes_reasoning = bool(self._closing(question))
        #: The place for reasoning, where the prompt ends in one.
        self.block = _block_in(self.write(_QUESTION))
        #: Whether a space stands between the prompt and a reply, as in Llama 2's template.
        self.spaces_replies = replied.startswith(f"{question} {mark(1)}")

    @cached_property
    def shows_calls(self) -> bool:
        call = ToolCall("call12345", "look_up", "{}")
        exchange = [Message("assistant", "", (call,)), Message("tool", "1", (), call.id)]
        return call.name in self._tried([*_QUESTION, *exchange])

    def write(self, messages: Sequence[Message]) -> str:
        """The messages, and the start of the assistant's turn."""
        if self.merges_system and len(messages) > 1 and self._role(messages[0]) == "system":
            system, first, *rest = messages
            messages = [first.with_text(f"{system.text}\n\n{first.text}"), *rest]
        text = self._checked(messages)
        if self.header:
            return text + self.header
        return text + self._closing(text) if self.closes_reasoning else text

    def _closing(self, text: str) -> str:
        """The end of a block of reasoning that `text` has just opened; otherwise nothing."""
        if opened := _OPENS_REASONING.search(text):
            return f"\n{opened[1]}/{opened[2]}\n\n"
        if found := _UNKNOWN_REASONING.search(text):
            raise JaxfidError(
                f"The chat template of {self._name} ends in {found[0].strip()}, so the labels "
                f"would be read inside the model's reasoning. {OTHER_TEMPLATE}"
            )
        return ""

    def _checked(self, messages: Sequence[Message]) -> str:
        try:
            return self._run(messages)
        except _FAILURES as error:
            roles = ", ".join(message.role for message in messages)
            raise JaxfidError(
                f"The chat template of {self._name} fails: {first_line(error).rstrip('.!')}. "
                f"The turns were: {roles}. {OTHER_TEMPLATE}"
            ) from None

    def _tried(self, messages: Sequence[Message]) -> str:
        try:
            return self._run(messages)
        except _FAILURES:
            return ""

    def _run(self, messages: Sequence[Message]) -> str:
        return self._tokenizer.apply_chat_template(
            list(map(self._fields, messages)),
            chat_template=self._source,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            date_string=_TODAY.strftime("%d %b %Y"),
        )

    def _fields(self, message: Message) -> dict[str, Any]:
        fields = message.as_openai()
        fields.update(role=self._role(message), content=message.text)
        for entry, call in zip(fields.get("tool_calls", ()), message.tool_calls, strict=True):
            entry["function"]["arguments"] = arguments_of(call)
        return fields

    def _role(self, message: Message) -> str:
        return self._developer if message.role == "developer" else message.role


def _block_in(text: str) -> Block | None:
    if found := _EMPTY_REASONING.search(text):
        return Block(found[3], "", found[3])
    return next((block for block in (_CHANNELS, _GEMMA) if text.endswith(block.empty)), None)
