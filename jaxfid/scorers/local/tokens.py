"""Prompts as token ids, and each segment's tokens.

Users' text never becomes a control token. A reply is tokenised as the model would write it.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxfid.core import Conversation, Edit, Note
from jaxfid.core.conversation import Continuation
from jaxfid.core.errors import JaxfidError, first_line
from jaxfid.engine.tree import Tokens
from jaxfid.scorers.local.chat import ChatFormat, Rendered
from jaxfid.scorers.local.tokenizer import Tokenizer, load_tokenizer, read_tokenizer
from jaxfid.scorers.plain_text import called_tool, carries_on, is_one_word, word_forms

#: Texts that little merges with.
_NEUTRAL = ("\n", "1", ".")
_SURROGATE = re.compile("[\ud800-\udfff]")
_EXCHANGE = Conversation([("user", "a"), ("assistant", "b"), ("user", "c")])
_JOINED = Note(
    "reply_joined",
    "its prefill ends inside a word, so the reply carries that word on. To keep the two apart, "
    "start the reply with a space",
)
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
        self._controls, self._control_text = tokenizer.controls, tokenizer.control_text

    @cached_property
    def tokenizer(self) -> Any:
        """transformers' own, for the user. Nothing here needs it."""
        return load_tokenizer(self._folder, self.format.name)

    def encode(self, prompt: Conversation) -> Encoded:
        return self._encode(self.format.render(prompt, verify=True))

    def encode_many(self, prompts: Sequence[Conversation]) -> list[Tokens]:
        rendered = [self.format.render(prompt) for prompt in prompts]
        texts = [prompt.text for prompt in rendered]
        try:
            encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception:  # `_encode` names the cause.
            return [self._encode(text).tokens for text in rendered]
        return [
            self._encode(text).tokens if self._needs_guard(text) else np.array(fast.ids, np.int32)
            for text, fast in zip(rendered, encodings, strict=True)
        ]

    def encode_each(self, prompts: Sequence[Conversation]) -> Sequence[Tokens | str]:
        """With the reason in place of each prompt that the template or the tokenizer rejects."""
        try:
            return self.encode_many(prompts)
        except JaxfidError as error:
            if len(prompts) == 1:
                return [reason_for(error)]
            return [self.encode_each([prompt])[0] for prompt in prompts]

    def encode_text(self, text: str) -> Tokens:
        return self._encode(Rendered("").followed_by(text, literal=True)).tokens

    def continuations(self, prompt: Conversation, texts: Sequence[str]) -> list[tuple[int, ...]]:
        """The tokens of each text, as the model would write them after the prompt."""
        return [written.tokens for written in self._written(prompt, texts)]

    def replies(self, prompt: Conversation, texts: Sequence[str]) -> list[Written]:
        """Each response or option, after the space that it needs. Its ends count without that."""
        if all(map(called_tool, texts)):
            return [self._call(prompt, text) for text in texts]
        prefill = prompt.prefill[prompt.reasoning_end :]
        joined = prefill and all(self._continues(prefill, text) for text in texts)
        leads = ["" if joined else self.format.lead(prompt, text) for text in texts]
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

    def end_of_turn(self) -> int | None:
        """The special token that the template writes after a reply, if any."""
        if self.format.plain:
            return None
        rendered = self.format.render(_EXCHANGE)
        following = rendered.text[rendered.span(1, 0, 1)[1] :].lstrip()
        added = self._controls.items()
        return next((i for i, t in added if t.special and following.startswith(t.content)), None)

    def _call(self, prompt: Conversation, completion: str) -> Written:
        """A call up to its tool's name, and one token on if that name begins another."""
        name = called_tool(completion) or ""
        before, after = self.format.call_format(prompt)
        (written,) = self._written(prompt, [before + name + after])
        begins_another = any(t.name != name and t.name.startswith(name) for t in prompt.tools)
        count = int(np.argmax(written.ends >= len(before + name) + begins_another)) + 1
        return Written(written.tokens[:count], np.full(count, len(completion)))

    def _continues(self, prefill: str, text: str) -> bool:
        """Whether a reply carries on the prefill's last word, and so gets no space before it."""
        if isinstance(text, Continuation):
            return True
        if not (joined := carries_on(prefill, text)) and (forms := word_forms(prefill, text)):
            lead = len(self.encode_text("1"))
            joined = is_one_word(
                forms, [len(self.encode_text(f"1{form}")) - lead for form in forms]
            )
        if joined:
            self.format.noticed.add(_JOINED)
        return joined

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
        text, pieces = rendered
        literal = "".join([text[piece.start : piece.end] for piece in pieces if piece.literal])
        return self._control_text.search(literal) is not None

    def _encode(self, rendered: Rendered) -> Encoded:
        backend, text = self.backend, rendered.text
        real_ids: dict[int, int] = {}
        if self._needs_guard(rendered):
            backend, aliases, real_ids = self._guarded
            text = rendered.reframed(partial(self._control_text.sub, lambda m: aliases[m[0]]))
            if self.format.raw:
                self.format.noticed.add(_RAW_CONTROLS)
        try:
            encoding = backend.encode(text, add_special_tokens=False)
        except Exception as error:  # The tokenizers library raises nothing narrower.
            cause = "it is not valid Unicode" if _SURROGATE.search(text) else first_line(error)
            raise JaxfidError(f"{self.format.name} cannot tokenise the text: {cause}") from None
        tokens = np.array([real_ids.get(token, token) for token in encoding.ids], np.int32)
        return Encoded(tokens, np.array(encoding.offsets, int).reshape(-1, 2), rendered)

    @cached_property
    def _guarded(self) -> tuple[Any, dict[str, str], dict[int, int]]:
        """A tokenizer that reads control tokens as text, and knows each by a private alias."""
        from tokenizers import AddedToken, Tokenizer

        backend: Any = Tokenizer.from_str(self.backend.to_str())
        backend.add_special_tokens([token.content for token in self._controls.values()])
        backend.encode_special_tokens = True
        # An alias is as long as its token, so that offsets hold.
        contents = enumerate(token.content for token in self._controls.values())
        aliases = {text: chr(0x100000 + number) * len(text) for number, text in contents}
        backend.add_tokens(
            [
                AddedToken(aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in self._controls.values()
            ]
        )
        real_ids = {backend.token_to_id(aliases[t.content]): i for i, t in self._controls.items()}
        return backend, aliases, real_ids


def reason_for(error: JaxfidError) -> str:
    """As the note of a variant that has no score."""
    return str(error).rstrip(".")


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
