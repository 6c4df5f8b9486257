"""Finds the prompts that a server cut to fit its context, from the token counts that it reports.

The server's tokenizer is unknown, so no count is compared with an estimate. What gives a cut
away is a count that stands still when words are deleted, or that no tokenizer could reach.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from jaxfid.core import Conversation, Job, Variant, variant_edits

# Each match is at least a token: a word of three letters, or four characters of a script that
# has no spaces (Thai, Lao, kana, Chinese).
_TOKEN = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{4}|(?<!\S)\W?[^\W_]{3}")
_CLEAR_LOSS = 3
# A smaller count is taken for a limit only if no prompt has a higher one.
_SMALL_CONTEXT = 256
_USUAL_CONTEXTS = {2**power for power in range(11, 21)}
# No server cuts to fewer tokens than this, so a smaller count that stands still is made up.
TINY_CONTEXT = 24


def cut_prompts(
    jobs: Sequence[Job], counts: Mapping[str, int], control: int | None = None
) -> dict[Conversation, int]:
    """Each prompt that was cut, with the tokens that were read. `counts` is by variant key."""
    if len({*counts.values(), control} - {None}) < 2:
        return {}  # A count that never varies measures nothing.
    highest = max(counts.values())
    counted = {job: counts[job.prompt.key()] for job in jobs if job.prompt.key() in counts}
    limits = {count for job, count in counted.items() if _shows_limit(job, counts, highest)}
    cut = {job.prompt: count for job, count in counted.items() if count in limits}
    if highest in limits:  # An edit can lengthen a prompt that fitted.
        for job in jobs:
            if any(counts.get(job.prompt.key(edit)) == highest for edit in job.edits):
                cut[job.prompt] = highest
    return cut


def _shows_limit(job: Job, counts: Mapping[str, int], highest: int) -> bool:
    prompt, count = job.prompt, counts[job.prompt.key()]
    if count < TINY_CONTEXT or count < min(highest, _SMALL_CONTEXT):
        return False
    edits = [edit for edit in job.edits if prompt.key(edit) in counts]
    losses = {edit: _tokens_lost(prompt, edit) for edit in edits}
    deletions = [edit for edit in edits if losses[edit] > 0]
    unmoved = [losses[edit] for edit in deletions if counts[prompt.key(edit)] == count]
    # A word or two can go without lowering an honest count, since their neighbours are cut anew.
    if len(unmoved) >= max(2, len(deletions) / 2) and sum(unmoved) >= _CLEAR_LOSS:
        return True
    if count < highest:  # A limit only on a server that cuts to half its context, as shown above.
        return False
    least = _least_tokens(_surely_read(prompt))
    clear = any(loss >= _CLEAR_LOSS for loss in unmoved)
    return clear or count < 0.8 * least or count in _USUAL_CONTEXTS


def _tokens_lost(prompt: Conversation, variant: Variant) -> int:
    """At the least: what takes a span's place may have a token for each byte."""
    lost, texts = 0, _surely_read(prompt)
    for edit in variant_edits(variant):
        turn = prompt.turn_of(edit)
        removed = "" if turn is None else texts[turn][edit.start : edit.end]
        lost += _least_tokens([removed]) - len(edit.replacement.encode(errors="replace"))
    return lost


def _surely_read(prompt: Conversation) -> list[str]:
    """Each turn's text. An earlier reply counts as empty, since templates leave out parts of
    those: their reasoning, or the text beside a tool call."""
    return [
        *("" if role == "assistant" else text for role, text in prompt.messages),
        prompt.prefill,
    ]


def _least_tokens(texts: Iterable[str]) -> int:
    return sum(len(_TOKEN.findall(text)) for text in texts)
