"""Fills in the reasoning and the responses that a task leaves to a model."""

from collections.abc import Mapping, Sequence

from jaxfid import recall
from jaxfid.core import Conversation, Generated
from jaxfid.core.errors import JaxfidError
from jaxfid.data.tasks import Task
from jaxfid.runtime import devices
from jaxfid.study.generation import READOUT, replies_of, stored_replies
from jaxfid.workspace import Workspace


def written(workspace: Workspace, task: Task, stored_only: bool) -> Task:
    """A row that gets no reply is left out, with the reason."""
    while job := task.unwritten:
        author, rows = workspace.with_only(job.model), list(job.prompts)
        fetch = _recalled if stored_only else _generated
        replies = fetch(author, list(job.prompts.values()), job.max_tokens)
        task = _with_replies(task, dict(zip(rows, replies, strict=True)), job.model, job.kind)
    return task


def _generated(
    author: Workspace, prompts: Sequence[Conversation], max_tokens: int
) -> list[Generated]:
    (scorer,) = author.scorers
    shelf = author.scoring.shelf(scorer, READOUT)
    replies = replies_of(scorer, shelf, prompts, max_tokens)
    if devices.is_leader():
        recall.remember(author, {scorer.name: shelf}, READOUT)
    return replies


def _recalled(
    author: Workspace, prompts: Sequence[Conversation], max_tokens: int
) -> list[Generated]:
    (name,) = author.scorable
    for shelf in recall.fitting(author, name, READOUT):
        replies = [reply for reply in stored_replies(shelf, prompts, max_tokens) if reply]
        if len(replies) == len(prompts):
            return replies
    raise JaxfidError(
        f"The store {author.store.root} lacks replies of {name} to these prompts, at "
        f"task.max_tokens={max_tokens}. Generate them with command=run, or check store=."
    )


def _with_replies(task: Task, replies: Mapping[int, Generated], author: str, kind: str) -> Task:
    texts = {row: reply.text for row, reply in replies.items() if reply.status == "ok"}
    reasons = {
        row: f"{author} wrote no {kind}: {reply.note or reply.status}"
        for row, reply in replies.items()
        if reply.status != "ok"
    }
    cut_short = {row for row in texts if replies[row].cut_short}
    return task.with_written(texts, cut_short=cut_short, reasons=reasons)
