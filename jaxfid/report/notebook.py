"""What a notebook shows of each result: HTML with no script, whose style reaches nothing else."""

from collections.abc import Iterable, Mapping

from jaxfid.auditing.breakdown import Case
from jaxfid.paper.analyses.base import Finding
from jaxfid.report.html import rendered
from jaxfid.report.page import lacking, pair_grid
from jaxfid.report.painting import MOST_CHARACTERS, Painting, first_cases
from jaxfid.report.results import Results, extent, model_grid
from jaxfid.study.study import Study

_EXAMPLES, _MOST_LINES = 3, 40


def explanation_view(study: Study) -> str:
    """The first prompt, whole, with all models side by side."""
    cases = [Case(next(iter(study.answers)), list(study.models))]
    return rendered("notebook.html", painting=Painting(study), cases=cases, most=None)


def scores_view(study: Study, analyses: Iterable[str]) -> str:
    cases, grids = first_cases(study, _EXAMPLES), [model_grid("", study)]
    return _view(Painting(study), analyses, cases=cases, grids=grids)


def comparison_view(result: Results, analyses: Iterable[str]) -> str:
    """An audit opens with its recommendation, and any other comparison with its figures."""
    if audit := result.audit:
        grids = [audit.figure_grid, *audit.grids]
    else:
        figures, title = result.pair_figures, "Fidelity"
        if len(figures) > _MOST_LINES:
            title = f"The first {_MOST_LINES} of {len(figures):,} figures; `fidelity` has them all"
        grids = [pair_grid(title, figures.head(_MOST_LINES), result.study.names)]
    cases = result.cases[:_EXAMPLES]
    return _view(result.painting, analyses, cases=cases, grids=grids, audit=audit)


def finding_view(finding: Finding, names: Mapping[str, str]) -> str:
    analysis, png = finding.analysis, None
    if finding.table is not None:
        from jaxfid.report.plots.drawing import render  # matplotlib is slow to import.

        png = render(finding.table, analysis.chart, names, finding.coverage)["page"]
    sentences = [analysis.caption, *lacking(finding)]
    return rendered("notebook.html", title=analysis.title, sentences=sentences, png=png)


def _view(painting: Painting, analyses: Iterable[str], **parts: object) -> str:
    study = painting.study
    notes = [*study.notes, *(f"Left out: {row}." for row in study.skipped_rows[:_MOST_LINES])]
    if (more := len(study.skipped) - _MOST_LINES) > 0:
        notes.append(f"So are {more:,} more; see `skipped`.")
    parts |= {"sentences": [f"{extent(study)}."], "notes": notes, "analyses": list(analyses)}
    return rendered("notebook.html", painting=painting, most=MOST_CHARACTERS, **parts)
