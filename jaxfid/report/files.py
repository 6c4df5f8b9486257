"""The files of a run's results."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import pandas as pd

from jaxfid.auditing.change import EVIDENCE
from jaxfid.config.settings import TaskSettings
from jaxfid.paper.analyses import chosen, claims, possible
from jaxfid.report.estimates import STAND_IN_FILES
from jaxfid.report.explanation import ExplanationView, explained_tables
from jaxfid.report.explorer import explorer_html
from jaxfid.report.folder import SPEND, Content, OutputFolder
from jaxfid.report.grids import pivoted, to_latex
from jaxfid.report.page import (
    EXPLORER,
    Plot,
    TaskPart,
    claims_section,
    fidelity_section,
    report_html,
)
from jaxfid.report.results import Results
from jaxfid.report.tables import VERDICT_FILES, verdict_json
from jaxfid.runtime.remembered import remembered
from jaxfid.study.workspace import Workspace, inputs_of

Files = Iterator[tuple[str, Content]]

#: Pictures beyond this many bytes stay in figures/, so that the page remains easy to send.
_PICTURE_BYTES = 12_000_000
_LAST = ("manifest.json", "report.html")
_ALWAYS = ("prompts.parquet", "segments.parquet")
_FIDELITY, _FIELDS, _SAMPLING = "fidelity.csv", "fields.csv", "sampling.csv"
_SOURCES, _RECURRING = "sources.parquet", "recurring.csv"
_OF_THE_OPENING = (*claims.FILES, "tasks.tex", "claims.tex")
_OF_AN_AUDIT = (*VERDICT_FILES, *STAND_IN_FILES)
_OF_ANY_RUN = (
    *(*_ALWAYS, _FIDELITY, _FIELDS, _SAMPLING, _SOURCES, _RECURRING, *_OF_THE_OPENING),
    *(*_OF_AN_AUDIT, EXPLORER, "conditions.parquet"),
)
_RESULT = re.compile(f"figures/[^/]+|([^/]*_)?({'|'.join(map(re.escape, _OF_ANY_RUN))})")


def figure_files(names: Iterable[str]) -> list[str]:
    return [f"figures/{name}.{ending}" for name in names for ending in ("csv", "png", "pdf", "tex")]


def reserve_results(out: OutputFolder, workspace: Workspace) -> None:
    """Refuses a folder that cannot take this run's results, before anything is scored."""
    settings, tasks = workspace.settings, workspace.tasks()
    figures = [analysis.name for analysis in possible(chosen(settings.analyses), workspace.signals)]
    # Whether a model gives only text can be known from its replies alone.
    names = [*_ALWAYS, _FIDELITY, *_LAST, _SAMPLING]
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
    prefixes = _prefixes([result.study.task for result in results])
    tasks = [TaskPart(*two, manifest["plugged_in"]) for two in zip(results, prefixes, strict=True)]
    files, overview = dict(_tables(results)), []
    if opening := _opening(results):
        overview = [fidelity_section(opening), claims_section(opening.claims)]
        latex = (to_latex(section.grids, section.key) for section in overview)
        files |= opening.files() | dict(zip(("tasks.tex", "claims.tex"), latex, strict=True))
    every = chain(files.items(), *(_of_a_task(task, tasks) for task in tasks), _figures(tasks))
    _replace(out, every, manifest, partial(report_html, tasks, overview))


def reserve_explanation(out: OutputFolder, workspace: Workspace) -> None:
    out.protect(inputs_of(workspace))
    out.reserve([*_ALWAYS, *_LAST, _SOURCES, _RECURRING])


def write_explanation(
    out: OutputFolder,
    results: Sequence[Results],
    view: ExplanationView,
    manifest: Mapping[str, Any],
) -> None:
    tables = explained_tables([result.study for result in results])
    files = {f"{name}.parquet": table for name, table in tables.items()}
    files[_RECURRING] = view.recurring
    kept = ((name, table) for name, table in files.items() if len(table) or name in _ALWAYS)
    _replace(out, kept, manifest, lambda _: view.page())


def _replace(
    out: OutputFolder,
    files: Iterable[tuple[str, Content]],
    manifest: Mapping[str, Any],
    page: Callable[[Mapping[str, Any]], str],
) -> None:
    """An old verdict beside a new report would pass for part of it, so all old results go first.
    A kill then never leaves some of each, or a report without its files."""
    out.remove((*_LAST, SPEND).__contains__)
    out.remove(lambda name: bool(_RESULT.fullmatch(name)))
    names = []
    for name, content in files:
        out.write(name, content)
        names.append(name)
    manifest = {**manifest, "files": names}
    out.write("manifest.json", manifest)
    out.write("report.html", page(manifest).encode())


def _prefixes(tasks: Sequence[TaskSettings]) -> list[str]:
    """The first task's files have plain names; later tasks' start with theirs."""
    return ["", *(f"{task.name}_" for task in tasks[1:])]


def _tables(results: Sequence[Results]) -> Files:
    tables = {
        "prompts.parquet": [result.study.prompt_table() for result in results],
        "segments.parquet": [
            result.study.segment_table(result.comparison.target) for result in results
        ],
        _FIDELITY: [result.comparison.table for result in results],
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


def _opening(results: Sequence[Results]) -> claims.Opening | None:
    """One audit opens with its recommendation, and one pair of models needs no summary."""
    first = results[0]
    if len(results) == 1 and (first.verdict or len(first.study.models) < 3):
        return None
    # It resamples again, which a run that asks for no analyses must not wait for.
    if not any(result.findings for result in results):
        return None
    return claims.opening_of([(result.comparison, result.findings) for result in results])


def _of_a_task(task: TaskPart, tasks: Sequence[TaskPart]) -> Files:
    result, files = task.result, dict[str, Content]()
    if audit := result.audit:
        files["verdict.json"] = verdict_json(audit, result.audit_tables)
        files["verdict.tex"] = to_latex(audit.grids)
        for name, table in result.audit_tables.items():
            if len(table) or name == "breakdown":
                files[f"{name}.csv"] = table
        files[EVIDENCE] = audit.verdict.record.to_bytes()
    files |= result.stand_in.files() if result.stand_in else {}
    yield from ((task.prefix + name, content) for name, content in files.items())
    others = {other.name: other.explorer for other in tasks if other is not task}
    yield task.explorer, explorer_html(result, task.unit, others).encode()


def _figures(tasks: Sequence[TaskPart]) -> Files:
    """Each task learns of its plots on the way."""
    findings = [(task, finding) for task in tasks for finding in task.result.findings]
    findings = [(task, finding) for task, finding in findings if finding.table is not None]
    figures: list[tuple[Any, ...]] = [
        (finding.table, finding.analysis.chart, task.study.names, finding.coverage)
        for task, finding in findings
    ]
    drawings, room = remembered(_rendered, figures) if figures else [], _PICTURE_BYTES
    for (task, finding), figure, images in zip(findings, figures, drawings, strict=True):
        png = images.pop("page", images["png"])
        files: dict[str, Content] = {**images, "csv": figure[0]}
        if grids := pivoted(*figure[:3]):
            files["tex"] = to_latex(grids)
        paths = {end: f"figures/{task.prefix}{finding.analysis.name}.{end}" for end in files}
        yield from zip(paths.values(), files.values(), strict=True)
        room -= len(png)
        task.plots.append(Plot(finding, paths, png if room >= 0 else None))


def _rendered(figures: Sequence[tuple[Any, ...]]) -> list[dict[str, bytes]]:
    from jaxfid.report.plots.drawing import render_all  # matplotlib is slow to import.

    return render_all(figures)
