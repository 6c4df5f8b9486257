"""A sweep's own fidelity.csv and report.html, which bring its jobs together."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import pandas as pd

from jaxfid.core.errors import JaxfidError, counted
from jaxfid.paper.analyses.base import Unavailable
from jaxfid.paper.analyses.claims import Opening
from jaxfid.paper.analyses.pairs import medians
from jaxfid.report.folder import OutputFolder
from jaxfid.report.grids import Cell, Grid, Section
from jaxfid.report.html import rendered
from jaxfid.report.page import fidelity_section
from jaxfid.report.results import Results
from jaxfid.report.text import shortened
from jaxfid.study.fidelity import COLUMNS

TABLE, PAGE = "fidelity.csv", "report.html"
_COUNTS = ("job", "n", "prompts", "bounded_n")


@dataclass(frozen=True)
class JobResults:
    """Where a job's report is, its lines of fidelity.csv, and its medians over pairs of models."""

    folder: Path
    fidelity: pd.DataFrame
    medians: pd.DataFrame

    @classmethod
    def of(cls, results: Sequence[Results], folder: Path) -> "JobResults":
        fidelity = pd.concat(result.comparison.table for result in results)
        return cls(folder.absolute(), fidelity, pd.concat(map(_medians, results)))

    def save(self, record: Path) -> None:
        self.fidelity.to_parquet(record / "fidelity", index=False)
        self.medians.to_parquet(record / "medians", index=False)
        (record / "folder").write_bytes(os.fsencode(self.folder))

    @classmethod
    def load(cls, record: Path) -> "JobResults | None":
        if not (record / "folder").exists():
            return None
        folder = Path(os.fsdecode((record / "folder").read_bytes()))
        return cls(folder, *(pd.read_parquet(record / name) for name in ("fidelity", "medians")))


@dataclass(frozen=True)
class SweepJob:
    number: int
    #: Those that are swept, as anyone may see them.
    settings: dict[str, str]
    #: Such as "failed: ...". A job may have both a problem and some results.
    problem: str
    results: JobResults | None = None

    @property
    def shortfall(self) -> str:
        settings = " ".join(f"{key}={shortened(value)}" for key, value in self.settings.items())
        return f"Job {self.number}{f' ({settings})' if settings else ''} {self.problem}"


def reserve_sweep(out: OutputFolder) -> None:
    """An earlier sweep's results go now, or a sweep that was killed would seem to have them."""
    if (out.path / "manifest.json").exists():
        raise JaxfidError(
            f"{out.path} holds a single run's results, and this sweep would replace its {TABLE} "
            f"and {PAGE}. Choose another `out` folder."
        )
    out.reserve([TABLE, PAGE])
    out.remove((TABLE, PAGE).__contains__)


def write_sweep(out: OutputFolder, jobs: Sequence[SweepJob]) -> None:
    out.write(TABLE, _all_lines(jobs))
    parts = {"fidelity": _across_jobs(jobs, out.path), "listing": _listing(jobs, out.path)}
    out.write(PAGE, rendered("sweep.html", jobs=jobs, scope=scope(jobs), **parts).encode())


def scope(jobs: Sequence[SweepJob]) -> str:
    if short := sum(bool(job.problem) for job in jobs):
        return f"This sweep is incomplete: {short} of {counted(len(jobs), 'job')} did not succeed."
    return f"This sweep is complete, with {counted(len(jobs), 'job')}."


def _medians(result: Results) -> pd.DataFrame:
    study = result.study
    try:
        table = medians(result.comparison) if result.comparison.pairs else pd.DataFrame()
    except Unavailable:
        table = pd.DataFrame()
    return table.assign(task=study.task.name, unit=study.ablation.unit)


def _all_lines(jobs: Sequence[SweepJob]) -> pd.DataFrame:
    """A job with a problem gets a line that says so, since the file may travel without the page."""
    taken, lines = {"job", *COLUMNS}, []
    names = {key: f"swept.{key}" if key in taken else key for key in jobs[0].settings}
    for job in jobs:
        settings = {"job": job.number} | {names[key]: value for key, value in job.settings.items()}
        if job.results:
            lines += [settings | line for line in job.results.fidelity.to_dict("records")]
        if job.problem:
            lines.append(settings | {"note": f"this job {job.problem}"})
    table = pd.DataFrame(lines, columns=["job", *names.values(), *COLUMNS])
    return table.astype(dict.fromkeys(_COUNTS, "Int64"))


def _across_jobs(jobs: Sequence[SweepJob], folder: Path) -> Section | None:
    """The paper's table: a column for each task of each job, with a task's columns side by side."""
    tables = [job.results.medians.assign(job=at) for at, job in enumerate(jobs) if job.results]
    if not (tables := [table for table in tables if len(table)]):
        return None
    table = pd.concat(tables, ignore_index=True)
    table = table.sort_values("task", key=lambda tasks: tasks.factorize()[0], kind="stable")
    columns = table[["task", "unit", "job"]].drop_duplicates()
    ambiguous = columns.duplicated(["task", "unit"]).any()
    headings, links = [""], [Cell("Report")]
    for task, unit, at in columns.itertuples(index=False):
        job, parts = jobs[at], [task, "no edits" if unit == "none" else f"by {unit}"]
        if ambiguous:
            rest = ((key, text) for key, text in job.settings.items() if text not in (task, unit))
            parts += [f"{key}={shortened(text, 40)}" for key, text in rest]
        headings.append("\n".join(parts).removeprefix("custom\n"))
        links.append(replace(_link(job, folder), aside="incomplete" if job.problem else ""))
    # Each column passes for a task of its own, and takes its real heading afterwards.
    table["task"] = table["job"].astype(str) + " " + table["task"]
    section = fidelity_section(Opening(table, pd.DataFrame(), pd.DataFrame()))
    grids = [replace(grid, headings=headings, lines=[*grid.lines, links]) for grid in section.grids]
    key = f"{section.key} A job that measured no fidelity has no column."
    return replace(section, grids=grids, key=key)


def _listing(jobs: Sequence[SweepJob], folder: Path) -> Grid:
    lines = [
        [
            _link(job, folder),
            *map(Cell, job.settings.values()),
            Cell(job.problem.partition(":")[0], tone="fails") if job.problem else Cell("finished"),
        ]
        for job in jobs
    ]
    headings = ["Report", *jobs[0].settings, "Outcome"]
    return Grid("", headings, lines, texts=len(headings))


def _link(job: SweepJob, folder: Path) -> Cell:
    """Only to what this sweep wrote: a job that failed may have left an earlier report in place."""
    page = job.results and Path(os.path.relpath(job.results.folder / PAGE, folder))
    return Cell(f"Job {job.number}", link=quote(os.fsencode(page.as_posix())) if page else "")
