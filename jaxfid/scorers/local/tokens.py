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
from jaxfid.records import Conversation, Edit
from jaxfid.scorers.local.chat import ChatFormat, Placed, Rendered
from jaxfid.scorers.local.tokenizer_files import load_tokenizer, unknown_token

#: Texts that little merges with.
_NEUTRAL = ("\n", "1", ".")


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
        self.tokenizer = load_tokenizer(folder, name)
        self.backend = self.tokenizer.backend_tokenizer
        #: The token for text that the vocabulary cannot spell, if it has such a token.
        self.unknown = unknown_token(self.backend)
        added = self.backend.get_added_tokens_decoder()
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
        return self._encode(self.format.verified(prompt))

    def encode_many(self, prompts: Sequence[Conversation]) -> list[Tokens]:
        rendered = [self.format.verified(prompt) for prompt in prompts]
        texts = [one.text for one in rendered]
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [
            self._encode(one).tokens if self._needs_guard(one) else np.array(encoding.ids, np.int32)
            for one, encoding in zip(rendered, encodings, strict=True)
        ]

    def encode_text(self, text: str) -> Tokens:
        return self._encode(Rendered(text, {0: Placed(0, len(text))})).tokens

    def continuations(self, prompt: Conversation, texts: Sequence[str]) -> list[tuple[int, ...]]:
        """The tokens of each text, as the model would write them after the prompt.

        Where a text would merge with the prompt's last token, other text stands in for the
        prompt. Encoded alone, it would get a space from a SentencePiece tokenizer.
        """
        contexts = [self.format.render(prompt), *(Rendered(text, {}) for text in _NEUTRAL)]
        starts = [self._encode(context).tokens for context in contexts]
        found = []
        for text in texts:
            for context, start in zip(contexts, starts, strict=True):
                placed = Placed(len(context.text), len(context.text) + len(text))
                tokens = self._encode(
                    Rendered(context.text + text, context.messages | {-1: placed})
                ).tokens
                if len(tokens) > len(start) and np.array_equal(tokens[: len(start)], start):
                    found.append(tuple(tokens[len(start) :].tolist()))
                    break
            else:
                found.append(tuple(self.encode_text(text).tolist()))
        return found

    def text_of(self, token: int) -> str:
        """Decoding after another token keeps the leading space that SentencePiece would drop."""
        anchor = self.backend.decode([self._anchor])
        text = self.backend.decode([self._anchor, int(token)], skip_special_tokens=False)
        return text.removeprefix(anchor)

    @cached_property
    def _anchor(self) -> int:
        return int(self.encode_text("a")[-1])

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
        return Encoded(tokens, np.array(encoding.offsets, int).reshape(-1, 2), rendered.messages)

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
