"""Opens the stores of earlier versions: their rows and segments, and what is stale in them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from jaxfid.core import Job, ModelInfo, Note
from jaxfid.core.errors import JaxfidError, counted
from jaxfid.core.scorer import score_keys
from jaxfid.data.earlier import earlier_tasks
from jaxfid.data.plan import Plan, make_plan
from jaxfid.scorers import counting
from jaxfid.scorers.local.earlier import outdated_rows
from jaxfid.scorers.local.fingerprint import METHOD
from jaxfid.scorers.plain_text import Continuation
from jaxfid.signals.outputs import LABEL_COUNTS
from jaxfid.store.store import ScoreCache
from jaxfid.study.planning import Work


def as_stored(
    work: Work, columns: Sequence[str], stored: Callable[[Sequence[Job]], list[ScoreCache]]
) -> Work:
    """With the first plan that the `stored` caches hold whole. `columns` are of `audit.by`."""
    if work.plan is None or work.unwritten or work.plan.ablation.method == "search":
        return work
    for plan in _plans_over_time(work.plan, columns):
        # Rows that were read anew lack the text that a model wrote.
        if not plan.task.unwritten and _hold(stored(plan.jobs), plan.jobs):
            return replace(work, plan=plan)
    return work


def _plans_over_time(plan: Plan, columns: Sequence[str]) -> Iterator[Plan]:
    yield plan
    yield from _as_given_responses(plan)
    for task, ablation in earlier_tasks(plan.task, plan.ablation, columns):
        with suppress(JaxfidError):  # That version had no such plan.
            yield (earlier := make_plan(task, ablation))
            yield from _as_given_responses(earlier)


def _as_given_responses(plan: Plan) -> Iterator[Plan]:
    """A generated response that touches its prefill once had the key of a given one."""
    task = plan.task
    given = {
        row: prompt.with_completion("".join(prompt.completion))
        for row, prompt in task.prompts.items()
        if isinstance(prompt.completion, Continuation)
    }
    if rows := sum(prompt.key() != task.prompts[row].key() for row, prompt in given.items()):
        text = (
            f"The scores of {counted(rows, 'row')} are from an earlier version, which may have put "
            "a space after the prefill; command=run scores those again."
        )
        notes = (*task.notes, Note("earlier_method", text))
        yield replace(plan, task=replace(task, prompts={**task.prompts, **given}, notes=notes))


def _hold(caches: Sequence[ScoreCache], jobs: Sequence[Job]) -> bool:
    """Whether every score is there, apart from those of prompts that a model found too long."""
    for cache in caches:
        statuses = cache.read([job.prompt.key() for job in jobs]).status
        jobs = [job for job, status in zip(jobs, statuses, strict=True) if status != "too_long"]
    keys = score_keys(jobs)
    return all(cache.read(keys).found.all() for cache in caches)


def stale_counts(cache: ScoreCache) -> list[Note]:
    """A note, if it holds a function's counts that were read otherwise than they would be now."""
    info = cache.read_info()
    notes = counting.stale_notes(info) if info and info.facts.kind == "function" else []
    return notes if notes and cache.holds(LABEL_COUNTS.name) else []


def stale_scores(cache: ScoreCache, info: ModelInfo, work: Work) -> list[Note]:
    """A note, if a model with weights would be scored otherwise now."""
    if info.facts.method == 1 and work.readout.labels:
        text = (
            "its scores are from version 1.0.0, which read spellings of one token only, or "
            "else each label as given; command=run scores it by task.label_rule"
        )
    elif info.facts.method != METHOD:
        text = "its scores are from an earlier version; command=run scores it again"
    elif rows := outdated_rows(cache, work.jobs, work.readout):
        text = (
            f"its scores of {counted(rows, 'row')} are from an earlier version, "
            "which may have tokenised them wrongly; command=run scores those again"
        )
    else:
        return []
    return [Note("earlier_method", text)]
