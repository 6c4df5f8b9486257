"""Which local scores of versions up to 1.1.0 would differ today. All others are still reused.

This is told from the text alone, with no tokenizer, so it names a few rows too many.
"""

import re
from collections.abc import Sequence
from itertools import permutations

from jaxfid.core import Conversation, Job, Readout
from jaxfid.core.conversation import Continuation
from jaxfid.scorers.plain_text import space_between
from jaxfid.store.parts import CORRECTED, EVERY_PROMPT
from jaxfid.store.store import ScoreCache

#: What a control token looks like. In a model's own text, those were spelt in pieces.
_TAG = re.compile(r"<[^<>\n]{1,64}>|\[/?[A-Za-z][^\[\]\n]{0,64}\]")
_INSIDE_A_WORD = re.compile(r"\w[-_.]?\0\w")


def outdated_prompts(cache: ScoreCache, jobs: Sequence[Job], readout: Readout) -> set[str]:
    if _labels_changed(readout):
        return {EVERY_PROMPT}
    prompts = [job.prompt for job in jobs]
    changed = {prompt.key() for prompt in prompts if _changed(prompt)}
    if reasoned := [prompt for prompt in prompts if prompt.reasoning_end]:
        # The smaller Gemma 4 models were given reasoning outside their thought channel.
        info = cache.read_info()
        if info and str(info.facts.architecture).startswith("gemma4"):
            changed.update(prompt.key() for prompt in reasoned)
    return changed


def outdated_rows(cache: ScoreCache, jobs: Sequence[Job], readout: Readout) -> int:
    """How many of the jobs have such scores, and no newer ones."""
    if not (outdated := outdated_prompts(cache, jobs, readout)):
        return 0
    keys = [job.prompt.key() for job in jobs] if EVERY_PROMPT in outdated else list(outdated)
    return int((cache.read(keys).found & ~cache.read(keys, [CORRECTED]).found).sum())


def _labels_changed(readout: Readout) -> bool:
    """A label that carries on another has gained spellings, unless it adds no letter."""
    labels = [] if readout.options else [label.lower() for label in readout.labels]
    endings = (a.removeprefix(b) for a, b in permutations(labels, 2) if a.startswith(b))
    gained = readout.variants and any(ending != ending.upper() for ending in endings)
    return gained or any(map(_TAG.search, labels))


def _changed(prompt: Conversation) -> bool:
    replies = [*prompt.options, *filter(None, [prompt.completion])]
    if prompt.is_prompt:
        return any(map(_TAG.search, replies))
    earlier = [message for message in prompt.messages if message.role == "assistant"]
    texts = [prompt.prefill, *replies, *(message.text for message in earlier)]
    return (
        any(message.tool_calls for message in earlier)
        or any(map(_TAG.search, texts))
        or any(_lost_its_space(prompt.prefill, reply) for reply in replies)
    )


def _lost_its_space(prefill: str, reply: str) -> bool:
    inside = _INSIDE_A_WORD.search(f"{prefill[-2:]}\0{reply[:1]}")
    return bool(space_between(prefill, reply) and (inside or isinstance(reply, Continuation)))
