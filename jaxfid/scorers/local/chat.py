"""Renders a prompt as a model's text, knowing where each message was placed."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any

import jinja2

from jaxfid.errors import JaxfidError, first_line
from jaxfid.records import ROLES, Prompt, Role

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

#: Stand-ins for the messages. Their padding shows whether a template trims.
_MARKS: dict[Role, str] = {role: f"\U000f0000{role}\U000f0001" for role in ROLES}
_PAD = "\t "
_MARKED = re.compile(rf"({_PAD})?\U000f0000(\w+)\U000f0001({_PAD})?")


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
    text: str
    messages: dict[Role, Placed]


class ChatFormat:
    """A chat template, or the plain format where `plain` is set.

    The template is rendered around stand-ins, and the messages are then put in their places.
    """

    def __init__(self, tokenizer: Any, name: str, plain: bool) -> None:
        self.tokenizer, self.name = tokenizer, name
        self.plain = plain or not tokenizer.chat_template
        adds_bos = (
            tokenizer("a")["input_ids"][:1] != tokenizer.encode("a", add_special_tokens=False)[:1]
        )
        self._opening = tokenizer.bos_token or "" if adds_bos else ""
        self._frame: Callable[[str | None, str, bool], list[Any]] = cache(self._split_frame)
        self.merges_system = not self.plain and not self._takes_system()

    def render(self, prompt: Prompt) -> Rendered:
        # Templates treat blank messages specially, so those are rendered as they are.
        system, user = (
            _PAD + _MARKS[role] + _PAD if text and not text.isspace() else text
            for role, text in zip(ROLES, (prompt.system, prompt.user), strict=True)
        )
        frame = self._frame(system, user or "", prompt.completion is not None)
        text, messages = frame[0], {}
        for index in range(1, len(frame), 4):
            keeps_start, role, keeps_end, following = frame[index : index + 4]
            whole = prompt.message(role)
            message = whole if keeps_start else whole.lstrip()
            trimmed = len(whole) - len(message)
            message = message if keeps_end else message.rstrip()
            messages[role] = Placed(len(text), len(text) + len(message), trimmed)
            text += message + following
        return Rendered(text, messages)

    def verify(self, prompt: Prompt) -> None:
        """Refuse a template that does more to a message than trim it."""
        direct = self._apply(prompt.system, prompt.user, prompt.completion is not None)
        if self.render(prompt).text != direct:
            raise JaxfidError(
                f"The chat template of {self.name} rewrites the prompt that starts "
                f"{prompt.user[:40]!r}, so its segments cannot be placed. Give the model "
                "`template: plain`, or another chat_template.jinja."
            )

    def _split_frame(self, system: str | None, user: str, completes: bool) -> list[Any]:
        frame = _MARKED.split(self._apply(system, user, completes))
        wanted = [
            r for r, text in zip(ROLES, (system, user), strict=True) if _MARKS[r] in (text or "")
        ]
        if sorted(frame[2::4]) != wanted:
            raise JaxfidError(
                f"The chat template of {self.name} drops or repeats a message. Give the model "
                "`template: plain`, or another chat_template.jinja."
            )
        return frame

    def _apply(self, system: str | None, user: str, completes: bool) -> str:
        if system is not None and (self.plain or self.merges_system):
            system, user = None, f"{system}\n\n{user}"
        if self.plain:
            return self._opening + user + ("" if completes else "\n\nAnswer:")
        try:
            return self._template(system, user)
        except jinja2.TemplateError as error:
            raise JaxfidError(
                f"The chat template of {self.name} fails: {first_line(error)}. Give the model "
                "`template: plain`, or another chat_template.jinja."
            ) from None

    def _template(self, system: str | None, user: str) -> str:
        turns = zip(ROLES, (system, user), strict=True)
        return self.tokenizer.apply_chat_template(
            [{"role": role, "content": text} for role, text in turns if text is not None],
            chat_template=_STOPPED_CLOCK + self.tokenizer.get_chat_template(),
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            date_string=_TODAY.strftime("%d %b %Y"),
        )

    def _takes_system(self) -> bool:
        try:
            return _MARKS["system"] in self._template(_MARKS["system"], _MARKS["user"])
        except jinja2.TemplateError:
            return False
