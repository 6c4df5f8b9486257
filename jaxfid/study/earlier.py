"""The rows and segments of earlier versions, so that `command=compare` opens their stores."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from jaxfid.core import Job
from jaxfid.core.errors import JaxfidError
from jaxfid.data.earlier import earlier_tasks
from jaxfid.data.plan import Plan, make_plan
from jaxfid.store.store import ScoreCache
from jaxfid.study.planning import Work
from jaxfid.study.scoring import score_keys


def as_stored(
    work: Work, columns: Sequence[str], stored: Callable[[Sequence[Job]], list[ScoreCache]]
) -> Work:
    """With the first plan that the `stored` caches hold whole. `columns` are of `audit.by`."""
    if work.plan is None or work.plan.ablation.method == "search":
        return work
    for plan in _plans_over_time(work.plan, columns):
        if _hold(stored(plan.jobs), plan.jobs):
            return replace(work, plan=plan)
    return work


def _plans_over_time(plan: Plan, columns: Sequence[str]) -> Iterator[Plan]:
    yield plan
    for task, ablation in earlier_tasks(plan.task, plan.ablation, columns):
        with suppress(JaxfidError):  # That version had no such plan.
            yield make_plan(task, ablation)


def _hold(caches: Sequence[ScoreCache], jobs: Sequence[Job]) -> bool:
    """Whether every score is there, apart from those of prompts that a model found too long."""
    for cache in caches:
        statuses = cache.read([job.prompt.key() for job in jobs]).status
        jobs = [job for job, status in zip(jobs, statuses, strict=True) if status != "too_long"]
    keys = score_keys(jobs)
    return all(cache.read(keys).found.all() for cache in caches)
