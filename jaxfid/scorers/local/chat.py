"""Renders a conversation as a model's text, knowing where each message was placed."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from jaxfid.core import Conversation, Message
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.local.frames import Frame, Shape, frame_of, shape_of
from jaxfid.scorers.local.rendered import Piece, Rendered
from jaxfid.scorers.local.template import OTHER_TEMPLATE, ChatTemplate
from jaxfid.scorers.plain_text import plain_text, raw_text, space_between

#: Rows with tool calls have frames of their own, so the frames cannot all be kept.
KEPT_FRAMES = 1024


class ChatFormat:
    """A model's `template` setting at work: its chat template, the plain format, or raw text.

    Jinja runs once for each shape of conversation. The messages are then put in their places.
    """

    def __init__(self, tokenizer: Any, name: str, template: str = "auto") -> None:
        self.name, self._setting = name, template
        self.raw = template == "raw"
        #: Whether no chat template is used, as with raw text too.
        self.plain = template != "auto" or not tokenizer.chat_template
        self._template = chat = None if self.plain else ChatTemplate(tokenizer, name)
        self.merges_system = chat is not None and chat.merges_system
        self.closes_reasoning = chat is not None and chat.closes_reasoning
        self._block = chat.block if chat else None
        self._spaced = chat.spaces_replies if chat else not self.raw
        adds_bos = (
            tokenizer("a")["input_ids"][:1] != tokenizer.encode("a", add_special_tokens=False)[:1]
        )
        self._opening = (tokenizer.bos_token or "") if adds_bos else ""
        self._frame = lru_cache(KEPT_FRAMES)(self._new_frame)
        #: Notes on the conversations that were rendered so far.
        self.noticed: set[str] = set()

    @property
    def title(self) -> str:
        return "raw" if self.raw else "plain" if self.plain else "chat template"

    def notes(self) -> list[str]:
        notes = []
        if self.plain and not self.raw:
            chosen = self._setting == "plain"
            why = "`template: plain` is set" if chosen else "it has no chat template"
            notes.append(f"{why}, so it is prompted in the plain format")
        if self.merges_system:
            notes.append("its template has no system turn, so that text opens the user's message")
        if self.closes_reasoning:
            notes.append(
                "its template opens a block of reasoning, which is closed before the reply"
            )
        if self._template and self._template.names_channel:
            notes.append("its reply is read in the final channel, with no reasoning of its own")
        elif self._template and (header := self._template.header.strip()):
            notes.append(f"its reply is read after {header}, with which its template opens replies")
        return notes + sorted(self.noticed)

    def render(self, prompt: Conversation, verify: bool = False) -> Rendered:
        """Refuses a template that does more to a message than trim or escape it.

        Finding that out takes Jinja. Without `verify`, it is done only at a frame's first use,
        and for a message that holds a text that the template looks for.
        """
        messages, cued = prompt.messages, _is_cued(prompt)
        frame = self._frame(shape_of(messages), cued)
        rendered = frame.filled(messages)
        if (chat := self._template) and (
            verify or not frame.proven or any(chat.triggers.search(one.text) for one in messages)
        ):
            if rendered.text != chat.write(messages):
                raise JaxfidError(
                    f"The chat template of {self.name} rewrites the prompt that starts "
                    f"{prompt.user[:40]!r}, so its segments cannot be placed. {OTHER_TEMPLATE}"
                )
            frame.proven = True
        rendered = self._with_prefill(rendered, prompt)
        if verify and (prompt.prefill or self.raw) and rendered.text.endswith(" "):
            self.noticed.add(
                "its prompt ends in a space, which most tokenizers join to the next word, so the "
                "reply is scored in tokens that the model seldom writes. Remove that space"
            )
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
        frame = frame_of(shape, partial(self._write, cued=cued))
        shown = Counter(gap.turn for gap in frame.gaps)
        for turn, (role, blank, calls, *_) in enumerate(shape):
            if calls and self._template and not self._template.shows_calls:
                self.noticed.add(
                    "its template leaves tool calls out, so it sees only their results"
                )
            if blank is not None or shown[turn] == 1:
                continue
            if shown[turn] or not calls:
                raise JaxfidError(
                    f"The chat template of {self.name} drops or repeats a message, of the role "
                    f"{role!r}. {OTHER_TEMPLATE}"
                )
            self.noticed.add(
                "its template leaves out the text beside a tool call, so that text has no effect"
            )
        return frame

    def _write(self, messages: Sequence[Message], cued: bool) -> str:
        if self._template:
            return self._template.write(messages)
        text = raw_text(messages, self.name) if self.raw else plain_text(messages, cued)
        return self._opening + text


def _is_cued(prompt: Conversation) -> bool:
    """In the plain format, a completion carries the last message on, and follows no cue."""
    return prompt.completion is None or bool(prompt.prefill)
