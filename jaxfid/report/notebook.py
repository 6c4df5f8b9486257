"""What a notebook shows of each result: HTML with no script, whose style reaches nothing else."""

from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from jaxfid.auditing.examples import Case, first_cases
from jaxfid.core.errors import counted
from jaxfid.paper.analyses.base import Finding
from jaxfid.paper.analyses.printed import metric_name
from jaxfid.report.content import audit_of
from jaxfid.report.examples import as_painted, examples_of
from jaxfid.report.formats import data_url, fidelity, number
from jaxfid.report.grid import Cell, Grid, estimate, grid_of, percent
from jaxfid.report.html import rendered
from jaxfid.report.results import Results
from jaxfid.report.sections import verdict_grids
from jaxfid.study.old import quantity_of
from jaxfid.study.study import Study

_EXAMPLES, _MOST_LINES = 3, 40


def explanation_view(study: Study) -> str:
    """The first prompt, whole, with all models side by side."""
    cases = [Case(next(iter(study.answers)), list(study.models))]
    return _view(**_painted(study, None, cases, whole=True), named=False)


def scores_view(study: Study, analyses: Iterable[str]) -> str:
    lines = [
        {
            "Model": study.names[str(name)],
            f"Mean {quantity_of(study.task)}": number(line["log_odds"], "+.2f"),
            "Label probability": percent(line["label_mass"]),
            "Prompts scored": percent(line["prompts"]),
            "Segments scored": percent(line["segments"]),
        }
        for name, line in study.overview.iterrows()
    ]
    painted = _painted(study, None, first_cases(study, _EXAMPLES))
    return _view(**_scope(study, analyses), **painted, grids=[grid_of("", lines)])


def comparison_view(result: Results, analyses: Iterable[str]) -> str:
    """An audit opens with its recommendation, and any other comparison with its figures."""
    study, verdict = result.study, result.verdict
    parts = _scope(study, analyses)
    parts |= _painted(study, result.comparison.target, result.cases[:_EXAMPLES])
    if verdict is None:
        return _view(**parts, grids=[_pairs(result.pair_figures, study.names)])
    audit = audit_of(verdict, study.names, quantity_of(study.task))
    return _view(**parts, audit=audit, grids=list(verdict_grids(verdict, study.names)))


def finding_view(finding: Finding, names: Mapping[str, str]) -> str:
    analysis, source = finding.analysis, None
    said = [f"{names[name]} is left out: {why}." for name, why in finding.left_out.items()]
    if finding.table is None:
        said.insert(0, f"It could not be made: {finding.reason}.")
    else:
        from jaxfid.report.figures import render  # matplotlib is slow to import.

        png = render(finding.table, analysis.chart, names, finding.coverage)["page"]
        source = data_url(png)
    return _view(title=analysis.title, said=[analysis.caption, *said], picture=source)


def _view(**parts: object) -> str:
    texts = dict.fromkeys(("title", "audit", "picture", "readout"))
    lists = dict.fromkeys(("said", "grids", "examples", "notes", "analyses"), ())
    return rendered("notebook.html", **{"named": True, **texts, **lists, **parts})


def _painted(
    study: Study, target: str | None, cases: Sequence[Case], whole: bool = False
) -> dict[str, object]:
    shown, readout, _ = as_painted(study, target)
    return {"readout": readout, "examples": examples_of(shown, cases, study.names, whole)}


def _scope(study: Study, analyses: Iterable[str]) -> dict[str, object]:
    sizes = counted(len(study.prompts), "prompt"), counted(len(study.segments), "segment")
    skipped = [
        f"Row {study.row_name(row)} is left out: {why}." for row, why in study.skipped.items()
    ]
    if len(skipped) > _MOST_LINES:
        skipped[_MOST_LINES:] = [f"So are {len(skipped) - _MOST_LINES:,} more; see `skipped`."]
    notes = [*study.notes, *skipped]
    return {"said": [" and ".join(sizes) + "."], "notes": notes, "analyses": list(analyses)}


def _pairs(figures: pd.DataFrame, names: Mapping[str, str]) -> Grid:
    """Where there are many, those of answers and attributions come first."""
    title = "Fidelity"
    if len(figures) > _MOST_LINES:
        title = f"The first {_MOST_LINES} of {len(figures):,} figures; `fidelity` has them all"
    lines = []
    for line in figures.head(_MOST_LINES).to_dict("records"):
        found = estimate(line["value"], line["lo"], line["hi"])
        lines.append(
            {
                "Surrogate": names[line["surrogate"]],
                "Target": names[line["target"]],
                "Metric": metric_name(line["metric"]),
                "r² or RV [95% interval]": Cell(found.text, found.aside, size=line["value"]),
                "r": fidelity(line["r"], sign="+"),
                "n": number(line["n"], ","),
                "Coverage": percent(line["coverage"]),
            }
        )
    return grid_of(title, lines, 3)
