"""A local model's own greedy replies, as text."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxfid.core import Conversation, Generated
from jaxfid.engine.generation import BROKEN
from jaxfid.engine.tree import Tokens
from jaxfid.scorers.local.tokens import PromptEncoder
from jaxfid.store.atomic import read_json

#: Gives each prompt's reply in turn, from the prompts, their limits and the end tokens.
Decode = Callable[[Sequence[Tokens], Sequence[int], Collection[int]], Iterator[list[int]]]

_EXCHANGE = Conversation([("user", "a"), ("assistant", "b"), ("user", "c")])


def greedy_replies(
    decode: Decode,
    context: int,
    ends: Collection[int],
    encoder: PromptEncoder,
    conversations: Sequence[Conversation],
    max_tokens: int,
) -> Iterator[Generated]:
    """A checkpoint's sampling options and penalties are not applied."""
    prompts = encoder.encode_many([one.with_completion(None) for one in conversations])
    limits = {
        at: min(max_tokens, context - len(prompt))
        for at, prompt in enumerate(prompts)
        if 0 < len(prompt) < context
    }
    replies = decode([prompts[at] for at in limits], list(limits.values()), ends)
    for at, prompt in enumerate(prompts):
        if not len(prompt):
            yield Generated(status="unanswered", note="the prompt has no tokens")
        elif at not in limits:
            note = (
                f"its {len(prompt):,} tokens leave no room for a reply in a context of {context:,}"
            )
            yield Generated(status="too_long", note=note)
        elif BROKEN in (tokens := next(replies)):
            yield Generated(status="unanswered", note="the model's logits are not finite")
        else:
            text, cut_short = encoder.decode(tokens), len(tokens) == limits[at]
            # A cut can fall inside a character.
            yield Generated(text.rstrip("\ufffd") if cut_short else text, cut_short)


def end_tokens(encoder: PromptEncoder, folder: Path) -> set[int]:
    """Those that the checkpoint's files name, and the one that ends a reply in its template.

    A hub model's generation_config.json is not downloaded, so the others stand in for it.
    """
    names = ("config.json", "generation_config.json")
    return end_tokens_in(encoder, [read_json(folder / name) or {} for name in names])


def end_tokens_in(encoder: PromptEncoder, configs: Sequence[dict[str, Any]]) -> set[int]:
    found = {encoder.tokenizer.eos_token_id, encoder.tokenizer.pad_token_id}
    for config in configs:
        for part in (config, config.get("text_config") or {}):
            named = part.get("eos_token_id")
            found.update(named if isinstance(named, list) else [named])
    return {token for token in (*found, _end_of_turn(encoder)) if isinstance(token, int)}


def _end_of_turn(encoder: PromptEncoder) -> int | None:
    if encoder.format.plain:
        return None
    rendered = encoder.format.render(_EXCHANGE)
    following = rendered.text[rendered.span(1, 0, 1)[1] :].lstrip()
    added = encoder.backend.get_added_tokens_decoder().items()
    return next(
        (at for at, one in added if one.special and following.startswith(one.content)), None
    )
