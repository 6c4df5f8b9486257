"""Under `task.reply_field`, a local model is given its JSON reply up to the label.

An API writes that start itself, so it is no part of a conversation or of its key in the store.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxfid.core import Conversation, Edit, Job, Readout, Score, Scorer, Variant, capabilities_of
from jaxfid.scorers.plain_text import space_between


def started(prompt: Conversation, readout: Readout) -> Conversation:
    """A prefill that names the field already leads up to the label."""
    if readout.reply_field is None:
        return prompt
    reasoning, own = prompt.prefill[: prompt.reasoning_end], prompt.prefill[prompt.reasoning_end :]
    if json.dumps(readout.reply_field.rpartition(".")[2], ensure_ascii=False) in own:
        return prompt
    return prompt.with_prefill(own + space_between(own) + readout.reply_start, reasoning)


def as_given(scorer: Scorer, jobs: Sequence[Job], readout: Readout) -> Sequence[Job]:
    """The jobs as this scorer gets them."""
    if readout.reply_field is None or not capabilities_of(scorer).local:
        return jobs
    return [
        Job(started(job.prompt, readout), tuple(_keeping(one, job.prompt) for one in job.edits))
        for job in jobs
    ]


def scores_of(scorer: Scorer, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
    """Each under the conversation and the edit that it was asked for."""
    if (given := as_given(scorer, jobs, readout)) is jobs:
        return scorer.score(jobs, readout)
    asked = {
        own.prompt.key(variant): (job.prompt, edit)
        for job, own in zip(jobs, given, strict=True)
        for edit, variant in zip(job.variants, own.variants, strict=True)
    }

    def as_asked(score: Score) -> Score:
        prompt, edit = asked[score.prompt.key(score.edit)]
        return replace(score, prompt=prompt, edit=edit)

    return map(as_asked, scorer.score(given, readout))


def _keeping(variant: Variant, prompt: Conversation) -> Variant:
    """Deleting the prefill's turn must leave the start of the JSON."""
    if isinstance(variant, tuple):
        return tuple(_keeping_in(edit, prompt) for edit in variant)
    return variant and _keeping_in(variant, prompt)


def _keeping_in(edit: Edit, prompt: Conversation) -> Edit:
    if edit.drops_turn and edit.turn == len(prompt.messages):
        return replace(edit, start=0, end=len(prompt.prefill), replacement="", drops_turn=False)
    return edit
