"""Prompts as token ids, and each segment's tokens. A message never becomes a control token."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxfid.core import Conversation, Edit, Note
from jaxfid.engine.tree import Tokens
from jaxfid.scorers.local.chat import ChatFormat, Rendered
from jaxfid.scorers.local.tokenizer import Tokenizer, load_tokenizer, read_tokenizer

#: Texts that little merges with.
_NEUTRAL = ("\n", "1", ".")
_RAW_CONTROLS = Note(
    "raw_control_tokens",
    "its raw text spells control tokens, which are read as plain text. For a format of your own, "
    "give the checkpoint a chat_template.jinja",
)


@dataclass(frozen=True)
class Encoded:
    tokens: Tokens
    offsets: Int[np.ndarray, "length 2"]
    rendered: Rendered

    def tokens_of(self, prompt: Conversation, edit: Edit) -> slice:
        """The tokens whose offsets overlap the edit's span."""
        start, end = self.rendered.span(prompt.turn_of(edit), edit.start, edit.end)
        hits = np.flatnonzero((self.offsets[:, 0] < end) & (self.offsets[:, 1] > start))
        if start >= end or not hits.size:
            return slice(len(self.tokens), len(self.tokens))
        return slice(int(hits[0]), int(hits[-1]) + 1)


class Written(NamedTuple):
    """A text that follows a prompt. A token with part of a character ends where that does."""

    tokens: tuple[int, ...]
    ends: Int[np.ndarray, " tokens"]


class PromptEncoder:
    def __init__(
        self, folder: Path, name: str, template: str = "auto", tokenizer: Any = None
    ) -> None:
        """`template` is the model's setting. A given `tokenizer` stands in for the folder's."""
        self._folder = folder
        if tokenizer is None:
            tokenizer = read_tokenizer(folder, name)
        elif not isinstance(tokenizer, Tokenizer):
            self.tokenizer, tokenizer = tokenizer, Tokenizer.of(tokenizer)
        self.backend, self.unknown = tokenizer.backend, tokenizer.unknown
        self.end_tokens = tokenizer.end_tokens
        self.format = ChatFormat(tokenizer, name, template)
        added, source = self.backend.get_added_tokens_decoder(), str(tokenizer.chat_template)
        self._controls = {
            index: token
            for index, token in added.items()
            if token.special
            or token.content.startswith("<|")
            or (token.content.startswith(("<", "[")) and token.content in source)
        }
        texts = sorted((token.content for token in self._controls.values()), key=len, reverse=True)
        self._control_text = re.compile("|".join(map(re.escape, texts)) or "(?!)")

    @cached_property
    def tokenizer(self) -> Any:
        """transformers' own, for the user. Nothing here needs it."""
        return load_tokenizer(self._folder, self.format.name)

    def encode(self, prompt: Conversation) -> Encoded:
        return self._encode(self.format.render(prompt, verify=True))

    def encode_many(self, prompts: Sequence[Conversation]) -> list[Tokens]:
        rendered = [self.format.render(prompt) for prompt in prompts]
        texts = [prompt.text for prompt in rendered]
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [
            self._encode(text).tokens if self._needs_guard(text) else np.array(fast.ids, np.int32)
            for text, fast in zip(rendered, encodings, strict=True)
        ]

    def encode_text(self, text: str) -> Tokens:
        return self._encode(Rendered("").followed_by(text)).tokens

    def continuations(self, prompt: Conversation, texts: Sequence[str]) -> list[tuple[int, ...]]:
        """The tokens of each text, as the model would write them after the prompt."""
        return [written.tokens for written in self._written(prompt, texts)]

    def replies(self, prompt: Conversation, texts: Sequence[str]) -> list[Written]:
        """Each response or option, after the space that it needs. Its ends count without that."""
        leads = [self.format.lead(prompt, text) for text in texts]
        spaced = [lead + text for lead, text in zip(leads, texts, strict=True)]
        return [
            Written(written.tokens, np.maximum(written.ends - len(lead), 1))
            for lead, written in zip(leads, self._written(prompt, spaced), strict=True)
        ]

    def decode(self, tokens: Sequence[int]) -> str:
        """Decoding after another token keeps the leading space that SentencePiece would drop."""
        anchor = self.backend.decode([self._anchor])
        text = self.backend.decode([self._anchor, *tokens], skip_special_tokens=False)
        return text.removeprefix(anchor)

    def text_of(self, token: int) -> str:
        return self.decode([int(token)])

    def _written(self, prompt: Conversation, texts: Sequence[str]) -> Iterator[Written]:
        """Where a text would merge with the prompt's last token, other text stands in for the
        prompt. Encoded alone, it would get a space from a SentencePiece tokenizer."""
        contexts = [self.format.render(prompt), *map(Rendered, _NEUTRAL), Rendered("")]
        starts = [self._encode(context).tokens for context in contexts]
        for text in texts:
            for context, start in zip(contexts, starts, strict=True):
                whole = self._encode(context.followed_by(text))
                if len(whole.tokens) > len(start) and np.array_equal(
                    whole.tokens[: len(start)], start
                ):
                    break
            ends = whole.offsets[len(start) :, 1] - whole.rendered.pieces[-1].start
            # Some tokenizers give white space no width, and so leave it out of their offsets.
            ends[-1:] = len(text)
            yield Written(tuple(whole.tokens[len(start) :].tolist()), ends)

    @cached_property
    def _anchor(self) -> int:
        return int(self.encode_text("a")[-1])

    def _needs_guard(self, rendered: Rendered) -> bool:
        """Pieces that touch, as in raw text, can spell a control token between them."""
        users_text = "".join(rendered.text[piece.start : piece.end] for piece in rendered.pieces)
        return self._control_text.search(users_text) is not None

    def _encode(self, rendered: Rendered) -> Encoded:
        backend = self.backend
        real_ids: dict[int, int] = {}
        if self._needs_guard(rendered):
            backend, aliases, real_ids = self._guarded
            rendered = rendered.reframed(
                partial(self._control_text.sub, lambda match: aliases[match[0]])
            )
            if self.format.raw:
                self.format.noticed.add(_RAW_CONTROLS)
        encoding = backend.encode(rendered.text, add_special_tokens=False)
        tokens = np.array([real_ids.get(token, token) for token in encoding.ids], np.int32)
        return Encoded(tokens, np.array(encoding.offsets, int).reshape(-1, 2), rendered)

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


class Ownership:
    """Gives each token to one segment at most, so that sums over segments count none twice.

    A token belongs to the span that holds its first letter or digit, or else its first mark.
    """

    def __init__(self, prompt: Conversation, encoded: Encoded) -> None:
        self._prompt, self._rendered = prompt, encoded.rendered
        text, offsets = encoded.rendered.text, encoded.offsets.tolist()
        self._anchors = np.array([start + anchor_in(text[start:end]) for start, end in offsets])

    def tokens_of(self, edit: Edit) -> slice:
        start, end = self._rendered.span(self._prompt.turn_of(edit), edit.start, edit.end)
        owned = np.flatnonzero((start <= self._anchors) & (self._anchors < end))
        return slice(int(owned[0]), int(owned[-1]) + 1) if owned.size else slice(0, 0)


def anchor_in(token: str) -> int:
    """Tokens such as " cold" and "-known" start before the word that they belong to."""
    first = re.search(r"[^\W_]", token) or re.search(r"\S", token)
    return first.start() if first else 0
