"""The files of a run's results."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import pandas as pd

from jaxfid.auditing.change import EVIDENCE
from jaxfid.config.settings import TaskSettings
from jaxfid.paper.analyses import chosen, claims, possible
from jaxfid.report.estimates import STAND_IN_FILES
from jaxfid.report.explanation import ExplanationView, explained_tables
from jaxfid.report.explorer import explorer_html, make_explorer
from jaxfid.report.folder import OutputFolder
from jaxfid.report.grids import pivoted, to_latex
from jaxfid.report.page import (
    EXPLORER,
    Plot,
    TaskPart,
    claims_grid,
    fidelity_grids,
    fidelity_key,
    opening_for,
    report_html,
    tested,
)
from jaxfid.report.results import Results
from jaxfid.report.tables import VERDICT_FILES, verdict_json
from jaxfid.runtime.remembered import remembered
from jaxfid.study.workspace import Workspace, inputs_of

#: A table, JSON, or the file's own bytes.
Content: TypeAlias = pd.DataFrame | dict[str, Any] | bytes
Files = Iterator[tuple[str, Content]]

_ALWAYS = ("prompts.parquet", "segments.parquet", "fidelity.csv", "manifest.json", "report.html")
_OF_AN_AUDIT = (*VERDICT_FILES, *STAND_IN_FILES)
_OF_THE_OPENING = (*claims.FILES, "tasks.tex", "claims.tex")
_SOURCES, _FIELDS, _SAMPLING = "sources.parquet", "fields.csv", "sampling.csv"
_RECURRING = "recurring.csv"


def _any_of(*names: str) -> str:
    return "(" + "|".join(map(re.escape, names)) + ")"


#: An old verdict or figure beside a new report would pass for part of it.
_OF_SOME_RUNS = re.compile(
    f"figures/[^/]+|{_any_of('conditions.parquet', _SOURCES, _FIELDS, _SAMPLING, *_OF_THE_OPENING)}"
    f"|([^/]*_)?{_any_of(EXPLORER, *_OF_AN_AUDIT)}"
)


def figure_files(names: Iterable[str]) -> list[str]:
    return [f"figures/{name}.{ending}" for name in names for ending in ("csv", "png", "pdf", "tex")]


def reserve_results(out: OutputFolder, workspace: Workspace) -> None:
    """Refuses a folder that cannot take this run's results, before anything is scored."""
    settings, tasks = workspace.settings, workspace.tasks()
    figures = [analysis.name for analysis in possible(chosen(settings.analyses), workspace.signals)]
    # Whether a model gives only text can be known from its replies alone.
    names = [*_ALWAYS, _SAMPLING]
    if len(workspace.names) > 1 or workspace.published:
        names.append(_FIELDS)
        if len(tasks) > 1 or not settings.target:
            names += _OF_THE_OPENING
    if any(task.objective.by_sentence for task in tasks):
        names.append(_SOURCES)
    for prefix in _prefixes(tasks):
        names += [prefix + EXPLORER, *figure_files(prefix + name for name in figures)]
        if settings.target:
            names += [prefix + name for name in _OF_AN_AUDIT]
    out.protect(inputs_of(workspace))
    out.reserve(names)


def write_results(
    out: OutputFolder, results: Sequence[Results], manifest: Mapping[str, Any]
) -> None:
    written: list[str] = []

    def write(files: Iterable[tuple[str, Content]], prefix: str = "") -> None:
        for name, content in files:
            out.write_any(prefix + name, content)
            written.append(prefix + name)

    prefixes = _prefixes([result.study.task for result in results])
    tasks = [TaskPart(*two, manifest["plugged_in"]) for two in zip(results, prefixes, strict=True)]
    tables = list(_tables(results))
    out.remove(lambda name: bool(_OF_SOME_RUNS.fullmatch(name)))
    write(tables)
    if overview := opening_for(results):
        write(_of_the_opening(overview))
    drawings = _drawings(results)
    for task in tasks:
        write(_of_an_audit(task.result), task.prefix)
        for finding in task.result.findings:
            if finding.table is None:
                task.plots.append(Plot(finding, {}, None))
                continue
            images = next(drawings)
            png = images.pop("page", images["png"])
            files: dict[str, Content] = {**images, "csv": finding.table}
            if grids := pivoted(finding.table, finding.analysis.chart, task.study.names):
                files["tex"] = to_latex(grids)
            paths = {end: f"figures/{task.prefix}{finding.analysis.name}.{end}" for end in files}
            write((paths[end], content) for end, content in files.items())
            task.plots.append(Plot(finding, paths, png))
    for task in tasks:
        others = {other.name: other.explorer for other in tasks if other is not task}
        explorer = make_explorer(task.result, task.unit)
        write([(task.explorer, explorer_html(explorer, others).encode())])
    manifest = {**manifest, "files": written}
    out.write_json("manifest.json", manifest)
    out.write("report.html", report_html(tasks, overview, manifest).encode())


def reserve_explanation(out: OutputFolder, workspace: Workspace) -> None:
    out.protect(inputs_of(workspace))
    out.reserve([*(name for name in _ALWAYS if name != "fidelity.csv"), _SOURCES, _RECURRING])


def write_explanation(
    out: OutputFolder,
    results: Sequence[Results],
    view: ExplanationView,
    manifest: Mapping[str, Any],
) -> None:
    tables = explained_tables([result.study for result in results])
    files = {f"{name}.parquet": table for name, table in tables.items()}
    files = {name: table for name, table in files.items() if len(table) or name in _ALWAYS}
    files |= {_RECURRING: view.recurring} if len(view.recurring) else {}
    for name, table in files.items():
        out.write_table(name, table)
    out.write_json("manifest.json", {**manifest, "files": list(files)})
    out.write("report.html", view.page().encode())


def _prefixes(tasks: Sequence[TaskSettings]) -> list[str]:
    """The first task's files have plain names; later tasks' start with theirs."""
    return ["", *(f"{task.name}_" for task in tasks[1:])]


def _tables(results: Sequence[Results]) -> Files:
    tables = {
        "prompts.parquet": [result.study.prompt_table() for result in results],
        "segments.parquet": [
            result.study.segment_table(result.comparison.target) for result in results
        ],
        "fidelity.csv": [result.comparison.table for result in results],
        _SOURCES: [
            result.study.source_table() for result in results if result.study.objective.by_sentence
        ],
        _FIELDS: [result.by_field for result in results if len(result.by_field)],
        _SAMPLING: [
            result.comparison.sampling.table().assign(task=result.study.task.name)
            for result in results
            if result.comparison.sampling.names
        ],
    }
    for name, parts in tables.items():
        if parts:
            yield name, pd.concat(parts, ignore_index=True)
    for result in results:
        yield from result.tables.items()


def _of_an_audit(result: Results) -> Files:
    if audit := result.audit:
        yield "verdict.json", verdict_json(audit, result.audit_tables)
        yield "verdict.tex", to_latex(audit.grids)
        for name, table in result.audit_tables.items():
            if len(table) or name == "breakdown":
                yield f"{name}.csv", table
        yield EVIDENCE, audit.verdict.record.to_bytes()
    if result.stand_in:
        yield from result.stand_in.files().items()


def _of_the_opening(overview: claims.Opening) -> Files:
    yield from overview.files().items()
    yield "tasks.tex", to_latex(grids := fidelity_grids(overview), fidelity_key(grids))
    yield "claims.tex", to_latex([claims_grid(tested(overview.claims))])


def _drawings(results: Sequence[Results]) -> Iterator[dict[str, bytes]]:
    """The images of each finding that has a table, by their endings."""
    findings = ((finding, result.study.names) for result in results for finding in result.findings)
    figures = [
        (finding.table, finding.analysis.chart, names, finding.coverage)
        for finding, names in findings
        if finding.table is not None
    ]
    yield from remembered(_rendered, figures)


def _rendered(figures: Sequence[tuple[Any, ...]]) -> list[dict[str, bytes]]:
    from jaxfid.report.plots.drawing import render_all  # matplotlib is slow to import.

    return render_all(figures)
