"""What opens a report of several tasks."""

from collections.abc import Sequence

from jaxfid.report.formats import MISSING
from jaxfid.report.grid import Cell, estimate, grid_of
from jaxfid.report.page import Level, Section, Task


def overview_of(tasks: Sequence[Task]) -> list[Section]:
    return [_verdicts(tasks)] if len(tasks) > 1 and any(task.audit for task in tasks) else []


def _verdicts(tasks: Sequence[Task]) -> Section:
    lines = [
        {
            "Task": Cell(task.name, link=f"#task-{number}"),
            "Recommendation": task.audit.recommendation.headline,
            **{level.name.capitalize(): _best(level) for level in task.audit.levels},
        }
        for number, task in enumerate(tasks, 1)
        if task.audit
    ]
    return Section(
        title="The verdict on each task",
        name="Verdicts",
        sentences=[],
        grids=[grid_of("", lines, texts=2)],
        key="Each level gives its best outcome, and the fidelity of its leading candidate.",
    )


def _best(level: Level) -> Cell:
    if not level.candidates:
        return Cell(MISSING)
    return Cell(level.outcome, estimate(level.candidates[0].value).text, tone=level.outcome)
