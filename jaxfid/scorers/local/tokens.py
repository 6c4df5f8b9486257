"""Prompts as token ids. Text in a message never becomes a control token."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxfid.engine.tree import Tokens
from jaxfid.errors import JaxfidError, first_line
from jaxfid.records import Conversation, Edit
from jaxfid.scorers.local.chat import ChatFormat, Placed, Rendered


@dataclass(frozen=True)
class Encoded:
    tokens: Tokens
    offsets: Int[np.ndarray, "length 2"]
    messages: dict[int, Placed]

    def tokens_of(self, prompt: Conversation, edit: Edit) -> slice:
        """The tokens whose offsets overlap the edit's span."""
        turn = prompt.turn_of(edit)
        placed = None if turn is None else self.messages.get(turn)
        start, end = placed.span(edit.start, edit.end) if placed else (0, 0)
        hits = np.flatnonzero((self.offsets[:, 0] < end) & (self.offsets[:, 1] > start))
        if start >= end or not hits.size:
            return slice(len(self.tokens), len(self.tokens))
        return slice(int(hits[0]), int(hits[-1]) + 1)


class PromptEncoder:
    def __init__(self, folder: Path, name: str, plain: bool = False) -> None:
        from transformers import AutoTokenizer

        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.backend = self.tokenizer.backend_tokenizer
        except Exception as error:  # Each tokenizer format fails in its own way.
            raise JaxfidError(f"Cannot load the tokenizer of {name}: {first_line(error)}") from None
        added = self.backend.get_added_tokens_decoder()
        if self.backend.get_vocab_size() <= len(added) + 2:
            raise JaxfidError(f"{name} has no vocabulary. Put its tokenizer.json in {folder}.")
        self.backend.no_truncation()
        self.backend.no_padding()
        self.format = ChatFormat(self.tokenizer, name, plain)
        template = str(self.tokenizer.chat_template)
        self._controls = {
            index: token
            for index, token in added.items()
            if token.special
            or token.content.startswith("<|")
            or (token.content.startswith(("<", "[")) and token.content in template)
        }
        texts = sorted((token.content for token in self._controls.values()), key=len, reverse=True)
        self._control_text = re.compile("|".join(map(re.escape, texts)) or "(?!)")

    def encode(self, prompt: Conversation) -> Encoded:
        self.format.verify(prompt)
        return self._encode(self.format.render(prompt))

    def encode_many(self, prompts: Sequence[Conversation]) -> list[Tokens]:
        rendered = [self.format.render(prompt) for prompt in prompts]
        texts = [one.text for one in rendered]
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [
            self._encode(one).tokens if self._needs_guard(one) else np.array(encoding.ids, np.int32)
            for one, encoding in zip(rendered, encodings, strict=True)
        ]

    def encode_text(self, text: str) -> Tokens:
        return self._encode(Rendered(text, {0: Placed(0, len(text))})).tokens

    def continuation(self, prompt: Conversation, text: str) -> Tokens:
        """`text` as the model would write it next: after a space, in the plain format."""
        text = " " + text if self.format.plain else text
        rendered = self.format.render(prompt)
        before = self._encode(rendered).tokens
        after = self._encode(Rendered(rendered.text + text, rendered.messages)).tokens
        stable = len(after) > len(before) and np.array_equal(after[: len(before)], before)
        if stable and not self._control_text.search(text):
            return after[len(before) :]
        return self.encode_text(text)

    def text_of(self, token: int) -> str:
        return self.backend.decode([int(token)], skip_special_tokens=False)

    def _needs_guard(self, rendered: Rendered) -> bool:
        spans = rendered.messages.values()
        return any(self._control_text.search(rendered.text, at.start, at.end) for at in spans)

    def _encode(self, rendered: Rendered) -> Encoded:
        backend = self.backend
        real_ids: dict[int, int] = {}
        if self._needs_guard(rendered):
            backend, aliases, real_ids = self._guarded
            rendered = self._aliased(rendered, aliases)
        encoding = backend.encode(rendered.text, add_special_tokens=False)
        tokens = np.array([real_ids.get(token, token) for token in encoding.ids], np.int32)
        return Encoded(tokens, np.array(encoding.offsets).reshape(-1, 2), rendered.messages)

    @cached_property
    def _guarded(self) -> tuple[Any, dict[str, str], dict[int, int]]:
        """A tokenizer that reads control tokens as text, and knows each by a private alias."""
        from tokenizers import AddedToken, Tokenizer

        backend: Any = Tokenizer.from_str(self.backend.to_str())
        backend.add_special_tokens([token.content for token in self._controls.values()])
        backend.encode_special_tokens = True
        aliases = {t.content: f"\U0010fffc{i}\U0010fffd" for i, t in self._controls.items()}
        backend.add_tokens(
            [
                AddedToken(aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in self._controls.values()
            ]
        )
        real_ids = {backend.token_to_id(aliases[t.content]): i for i, t in self._controls.items()}
        return backend, aliases, real_ids

    def _aliased(self, rendered: Rendered, aliases: dict[str, str]) -> Rendered:
        """The template's own control tokens renamed to their aliases."""

        def renamed(frame: str) -> str:
            return self._control_text.sub(lambda match: aliases[match[0]], frame)

        text, messages, done = "", {}, 0
        for turn, at in rendered.messages.items():
            text += renamed(rendered.text[done : at.start])
            messages[turn] = Placed(len(text), len(text) + at.end - at.start, at.trimmed)
            text, done = text + rendered.text[at.start : at.end], at.end
        return Rendered(text + renamed(rendered.text[done:]), messages)
