"""The rows and segments of version 1.0.0, so that `command=compare` opens its stores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from jaxfid.core import Job, Note
from jaxfid.data.plan import Plan, make_plan
from jaxfid.data.tasks import load_task
from jaxfid.store.store import ScoreCache
from jaxfid.study.planning import Work, beyond_the_release
from jaxfid.study.scoring import keys_of


def as_stored(
    work: Work, columns: Sequence[str], stored: Callable[[Sequence[Job]], list[ScoreCache]]
) -> Work:
    """With the first plan that the `stored` caches hold whole. `columns` are of `audit.by`."""
    if work.plan is None or beyond_the_release(work.task, work.plan.ablation):
        return work
    for plan in _plans_over_time(work.plan, columns):
        if _hold(stored(plan.jobs), plan.jobs):
            return replace(work, plan=plan)
    return work


def _plans_over_time(plan: Plan, columns: Sequence[str]) -> Iterator[Plan]:
    yield plan
    ablation, task = plan.ablation, plan.task
    if ablation.rules == "standard":
        ablation = replace(ablation, rules="legacy")
        text = "The store holds the segments of version 1.0.0 (ablation.rules=legacy)."
        notes = (*task.notes, Note("earlier_segments", text))
        yield make_plan(replace(task, notes=notes), ablation)
    if task.settings.name == "reviews" and not task.settings.path:
        task = load_task(replace(task.settings, name="reviews_dev"), None, columns)
        text = "The store holds the reviews and the segments of version 1.0.0."
        notes = (Note("earlier_rows", text),)
        yield make_plan(replace(task, settings=plan.task.settings, notes=notes), ablation)


def _hold(caches: Sequence[ScoreCache], jobs: Sequence[Job]) -> bool:
    """Whether every score is there, apart from those of prompts that a model found too long."""
    for cache in caches:
        statuses = cache.read([job.prompt.key() for job in jobs]).status
        jobs = [job for job, status in zip(jobs, statuses, strict=True) if status != "too_long"]
    keys = keys_of(jobs)
    return all(cache.read(keys).found.all() for cache in caches)
