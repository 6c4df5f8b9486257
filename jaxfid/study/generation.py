"""Replies that a model writes once. Every later run reads them from the store."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict
from itertools import zip_longest

import numpy as np

from jaxfid.core import Conversation, Generated, Readout, Scorer, capabilities_of
from jaxfid.core.errors import JaxfidError, counted
from jaxfid.runtime import devices
from jaxfid.store.replies import Replies
from jaxfid.store.store import Shelf
from jaxfid.study.progress import progress_bar
from jaxfid.study.scoring import is_local

#: A model's replies lie on the shelf of its scores of responses, which is named by its content.
READOUT = Readout(by_token=True)


def stored_replies(
    shelf: Shelf, prompts: Sequence[Conversation], max_tokens: int
) -> list[Generated | None]:
    return _read(_log_of(shelf), prompts, max_tokens)


def replies_of(
    scorer: Scorer, shelf: Shelf, prompts: Sequence[Conversation], max_tokens: int
) -> list[Generated]:
    """Generates those that are missing. Every host gets the leader's."""
    log, distinct = _log_of(shelf), list(dict.fromkeys(prompts))
    if devices.several_hosts() and is_local(scorer):
        keys = [_key(prompt, max_tokens) for prompt in distinct]
        devices.require_same([shelf.folder.name, keys], "their models or their rows")
    # Two jobs that wrote at once could each keep a reply of its own.
    with log.exclusively() if devices.is_leader() else nullcontext():
        replies = _read(log, distinct, max_tokens)
        wanted = devices.leaders(np.array([_is_wanted(scorer, reply) for reply in replies], bool))
        if wanted.any() and (devices.is_leader() or is_local(scorer)):
            places = np.flatnonzero(wanted).tolist()
            written = _generate(scorer, log, [distinct[at] for at in places], max_tokens)
            for at, reply in zip(places, written, strict=True):
                replies[at] = reply
    agreed = devices.leaders_value([reply and asdict(reply) for reply in replies])
    by_prompt = dict(zip(distinct, agreed, strict=True))
    return [Generated(**by_prompt[prompt]) for prompt in prompts]


def _is_wanted(scorer: Scorer, stored: Generated | None) -> bool:
    """A scorer that reviews decides itself whether to ask again for what it once did not get."""
    if stored is None or stored.status == "failed":
        return True
    return stored.status != "ok" and capabilities_of(scorer).reviews


def _generate(
    scorer: Scorer, log: Replies, prompts: Sequence[Conversation], max_tokens: int
) -> list[Generated]:
    generate = capabilities_of(scorer).generate
    if generate is None:
        raise JaxfidError(
            f"{scorer.name} cannot generate text. Name a local or an API model for that, or give "
            "the scorer Capabilities(generate=...)."
        )
    written: list[Generated] = []
    bar = progress_bar(scorer.name, f"writing {len(prompts):,} replies", len(prompts))
    with closing(scorer), bar:
        for prompt, reply in zip_longest(prompts, generate(prompts, max_tokens)):
            if prompt is None or not (isinstance(reply, Generated) and isinstance(reply.text, str)):
                raise JaxfidError(
                    f"The `generate` of {scorer.name} must yield one jaxfid.Generated(text) for "
                    f"each of the {counted(len(prompts), 'conversation')}. Its reply number "
                    f"{len(written) + 1} was {reply!r:.60}."
                )
            if devices.is_leader():
                log[_key(prompt, max_tokens, reply.status == "ok")] = asdict(reply)
            written.append(reply)
            bar.update()
    return written


def _log_of(shelf: Shelf) -> Replies:
    return Replies(shelf.folder / "generated")


def _key(prompt: Conversation, max_tokens: int, answered: bool = True) -> str:
    """A log keeps a key's first entry, so a failure must not take the place of a later reply."""
    return f"{prompt.key()}:{max_tokens}" + ("" if answered else ":unanswered")


def _read(log: Replies, prompts: Sequence[Conversation], max_tokens: int) -> list[Generated | None]:
    def stored(prompt: Conversation) -> Generated | None:
        keys = (_key(prompt, max_tokens, answered) for answered in (True, False))
        return next((Generated(**log[key]) for key in keys if key in log), None)

    return [stored(prompt) for prompt in prompts]
