"""The files of a run's results."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import pandas as pd

from jaxfid.auditing import verdict
from jaxfid.paper.analyses import chosen, opening, possible
from jaxfid.paper.analyses.base import Finding
from jaxfid.report.content import EXPLORER, Picture, names_of, page_of, prefix_of, unit_of
from jaxfid.report.explorer import explorer_html, explorer_of
from jaxfid.report.folder import OutputFolder
from jaxfid.report.html import html_of
from jaxfid.report.latex import latex_of
from jaxfid.report.overview import claims_grid, fidelity_grids, fidelity_key, opening_for, tested
from jaxfid.report.pivots import pivoted
from jaxfid.report.results import Results
from jaxfid.report.sections import verdict_grids
from jaxfid.runtime.remembered import remembered
from jaxfid.standin import trial
from jaxfid.study import old as saturation
from jaxfid.study.workspace import Workspace, inputs_of

#: A table, JSON, or the file's own bytes.
Content: TypeAlias = pd.DataFrame | dict[str, Any] | bytes
Files = Iterator[tuple[str, Content]]

_ALWAYS = ("prompts.parquet", "segments.parquet", "fidelity.csv", "manifest.json", "report.html")
_OF_AN_AUDIT = (*verdict.FILES, "verdict.tex", *trial.FILES)
_OF_THE_OPENING = (*opening.FILES, "tasks.tex", "claims.tex")
_SOURCES, _FIELDS, _SAMPLING = "sources.parquet", "fields.csv", "sampling.csv"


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
    settings = workspace.settings
    analyses = possible(chosen(settings.analyses), workspace.signals)
    figures = [analysis.name for analysis in analyses]
    # Whether a model gives only text can be known from its replies alone.
    names = [*_ALWAYS, _SAMPLING]
    if len(workspace.names) > 1 or workspace.published:
        names.append(_FIELDS)
        if len(workspace.tasks()) > 1 or not settings.target:
            names += _OF_THE_OPENING
    if any(task.has_response for task in workspace.tasks()):
        names.append(_SOURCES)
    for prefix in ["", *(f"{task.name}_" for task in workspace.tasks()[1:])]:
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

    tables, short, pictures = list(_tables(results)), names_of(results), {}
    out.remove(lambda name: bool(_OF_SOME_RUNS.fullmatch(name)))
    write(tables)
    if found := opening_for(results):
        write(_of_the_opening(found))
    drawings = _drawings(results)
    for result in results:
        prefix = prefix_of(result, results)
        write(_of_an_audit(result, short), prefix)
        for finding in result.findings:
            if finding.table is not None:
                files = {**next(drawings), "csv": finding.table, **_latex(finding, short)}
                png: Any = files.pop("page", files["png"])
                paths = {end: f"figures/{prefix}{finding.analysis.name}.{end}" for end in files}
                write((paths[end], content) for end, content in files.items())
                pictures[result.study.task.name, finding.analysis.name] = Picture(paths, png)
    write(_explorers(results, short, manifest["plugged_in"]))
    manifest = {**manifest, "files": written}
    out.write_json("manifest.json", manifest)
    out.write("report.html", html_of(page_of(results, pictures, found, manifest)).encode())


def _tables(results: Sequence[Results]) -> Files:
    tables = {
        "prompts.parquet": [result.study.prompt_table() for result in results],
        "segments.parquet": [result.study.segment_table() for result in results],
        "fidelity.csv": [result.comparison.table for result in results],
        _SOURCES: [one.study.source_table() for one in results if one.study.task.has_response],
        _FIELDS: [result.by_field for result in results if len(result.by_field)],
        _SAMPLING: [
            saturation.table(one.comparison.sampling).assign(task=one.study.task.name)
            for one in results
            if one.comparison.sampling.names
        ],
    }
    for name, parts in tables.items():
        if parts:
            yield name, pd.concat(parts, ignore_index=True)
    for result in results:
        yield from result.tables.items()


def _of_an_audit(result: Results, short: Mapping[str, str]) -> Files:
    if result.verdict:
        yield "verdict.json", result.verdict.to_json()
        yield "verdict.tex", latex_of(verdict_grids(result.verdict, short))
        yield from result.verdict.files().items()
    if result.stand_in:
        yield from result.stand_in.files().items()


def _of_the_opening(found: opening.Opening) -> Files:
    yield from found.files().items()
    yield "tasks.tex", latex_of(grids := fidelity_grids(found), fidelity_key(grids))
    yield "claims.tex", latex_of([claims_grid(tested(found.claims))])


def _drawings(results: Sequence[Results]) -> Iterator[dict[str, bytes]]:
    """The images of each finding that has a table, by their endings."""
    findings = ((one, result.study.names) for result in results for one in result.findings)
    figures = [
        (one.table, one.analysis.chart, names, one.coverage)
        for one, names in findings
        if one.table is not None
    ]
    yield from remembered(_rendered, figures)


def _rendered(figures: Sequence[tuple[Any, ...]]) -> list[dict[str, bytes]]:
    from jaxfid.report.figures import render_all  # matplotlib is slow to import.

    return render_all(figures)


def _latex(finding: Finding, short: Mapping[str, str]) -> dict[str, Content]:
    grids = pivoted(finding.table, finding.analysis.chart, short)
    return {"tex": latex_of(grids)} if grids else {}


def _explorers(
    results: Sequence[Results], short: Mapping[str, str], plugged_in: Mapping[str, str]
) -> Files:
    files = {one.study.task.name: prefix_of(one, results) + EXPLORER for one in results}
    for result in results:
        others = dict(files)
        name = others.pop(result.study.task.name)
        explorer = explorer_of(result, short, unit_of(result.study, plugged_in))
        yield name, explorer_html(explorer, others).encode()
