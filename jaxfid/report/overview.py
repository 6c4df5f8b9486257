"""What opens a report of several tasks, or of many models with no target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from jaxfid.auditing.cautions import THIN_COVERAGE
from jaxfid.core.errors import counted
from jaxfid.paper.analyses.claims import BORNE_OUT, MIXED, NOT_BORNE_OUT, NOT_TESTED
from jaxfid.paper.analyses.opening import Opening, opening_of
from jaxfid.paper.analyses.printed import metric_name
from jaxfid.report.formats import MISSING
from jaxfid.report.grid import Cell, Grid, estimate, grid_of
from jaxfid.report.page import Level, Section, Task
from jaxfid.report.results import Results

_GROUPS = {
    "all pairs": "All pairs of models",
    "open to closed": "From an open model to a closed one",
}
_TONES = {BORNE_OUT: "qualifies", NOT_BORNE_OUT: "fails", MIXED: "undecided"}


def opening_for(results: Sequence[Results]) -> Opening | None:
    """One audit opens with its recommendation, and one pair of models needs no summary."""
    first = results[0]
    if len(results) == 1 and (first.verdict or len(first.study.models) < 3):
        return None
    # It resamples again, which a run that asks for no analyses must not wait for.
    if not any(result.findings for result in results):
        return None
    return opening_of([(result.comparison, result.findings) for result in results])


def overview_of(tasks: Sequence[Task], opening: Opening | None) -> list[Section]:
    sections = [_verdicts(tasks)] if len(tasks) > 1 and any(task.audit for task in tasks) else []
    if opening and (grids := fidelity_grids(opening)):
        title = "Fidelity across the tasks" if len(tasks) > 1 else "Fidelity at a glance"
        sentence = (
            "How much of the variation in one model’s values another accounts for, from 0 to 1: "
            "in its answers (F_pred), in which text matters to it (F_attr), and in its internals. "
            "An arrow sets one model’s internals against another’s attributions, or their size."
        )
        sections.append(Section(title, [sentence], grids, fidelity_key(grids)))
    return [*sections, _claims(opening.claims)] if opening else sections


def fidelity_grids(opening: Opening) -> list[Grid]:
    """A line for each metric, and a column for each task."""
    grids, tasks = [], list(opening.fidelity["task"].unique())
    for group, title in _GROUPS.items():
        own = opening.fidelity[opening.fidelity["group"] == group].dropna(subset="value")
        cells = {(line["metric"], line["task"]): _median(line) for line in own.to_dict("records")}
        lines = [
            [Cell(metric_name(name)), *(cells.get((name, task), Cell(MISSING)) for task in tasks)]
            for name in opening.metrics
            if name in set(own["metric"])
        ]
        if lines:
            grids.append(Grid(title, ["", *tasks], lines, matrix=True))
    return grids


def fidelity_key(grids: Sequence[Grid]) -> str:
    marks = {"†": "RV, for more than two labels", "*": "Some pair shares under half of its cases"}
    texts = "".join(cell.text for grid in grids for line in grid.lines for cell in line[1:])
    said = [
        "The median r² over pairs of models, with its 95% interval. A figure has only the pairs "
        "that can supply it, so two with different numbers of pairs are not of the same models."
    ]
    return " ".join(
        said + [f"{mark} {meaning}." for mark, meaning in marks.items() if mark in texts]
    )


def _median(line: Mapping[Any, Any]) -> Cell:
    cell = estimate(line["value"], line["lo"], line["hi"])
    marks = "†" if line["statistic"] == "rv" else ""
    marks += "*" if line["least_coverage"] < THIN_COVERAGE else ""
    aside = f"{cell.aside}\n{counted(int(line['pairs']), 'pair')}".strip()
    return Cell(cell.text + marks, aside, "qualifies", float(line["value"]))


def claims_grid(claims: pd.DataFrame) -> Grid:
    lines = (
        {
            "Claim": line["statement"],
            "Outcome": Cell(line["outcome"], tone=_TONES.get(line["outcome"], "open")),
            "The paper": Cell(line["paper"], _place(line["section"])),
            "This run": line["found"],
        }
        for line in claims.to_dict("records")
    )
    return grid_of("", lines, texts=4)


def _place(section: str) -> str:
    return f"(section {section})" if section[:1].isdigit() else f"({section})"


def tested(claims: pd.DataFrame) -> pd.DataFrame:
    return claims[claims["outcome"] != NOT_TESTED]


def _claims(claims: pd.DataFrame) -> Section:
    judged = tested(claims)
    counts = [f"{count} {outcome}" for outcome, count in judged["outcome"].value_counts().items()]
    said = f"This run tests {len(judged) or 'none'} of the paper’s {len(claims)} main claims"
    rules = (
        {"Claim": line["statement"], "Borne out if": line["rule"]}
        for line in judged.to_dict("records")
    )
    untested = replace(claims_grid(claims.drop(judged.index)), title="Not tested by this run")
    return Section(
        title="The paper’s claims, beside this run",
        name="The paper’s claims",
        sentences=[f"{said}: {', '.join(counts)}." if counts else f"{said}."],
        grids=[claims_grid(judged)],
        folded=[untested, grid_of("How each claim is judged", rules, texts=2)],
        folded_title="The claims that it does not test, and the rules",
    )


def _verdicts(tasks: Sequence[Task]) -> Section:
    lines = [
        {
            "Task": Cell(task.name, link=f"#task-{number}"),
            "Leading candidate": task.audit.leader or MISSING,
            **{
                level.name.capitalize(): _outcome(level, task.audit.leader)
                for level in task.audit.levels
            },
        }
        for number, task in enumerate(tasks, 1)
        if task.audit
    ]
    return Section(
        title="The verdict on each task",
        name="Verdicts",
        sentences=[],
        grids=[grid_of("", lines, texts=5)],
        key="The outcome and the fidelity of the candidate that is recommended for that task, or "
        "else comes nearest. Each task’s own part opens with its recommendation and main caution.",
    )


def _outcome(level: Level, leader: str | None) -> Cell:
    for line in level.candidates:
        if line.candidate == leader:
            return Cell(line.outcome, estimate(line.value).text, tone=line.outcome)
    return Cell(MISSING)
