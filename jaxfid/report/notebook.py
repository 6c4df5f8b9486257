"""What a notebook shows of each result: HTML with no script, whose style reaches nothing else."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from jaxfid.auditing.breakdown import Case
from jaxfid.core.errors import counted
from jaxfid.paper.analyses.base import Finding
from jaxfid.paper.analyses.charts import metric_name
from jaxfid.report.examples import Legend, first_cases, make_examples
from jaxfid.report.grids import Cell, Grid, estimate, make_grid, percent
from jaxfid.report.html import rendered
from jaxfid.report.results import Results
from jaxfid.report.text import data_url, fidelity, number
from jaxfid.study.attributions import Attributions
from jaxfid.study.study import Study

_EXAMPLES, _MOST_LINES = 3, 40


def explanation_view(study: Study) -> str:
    """The first prompt, whole, with all models side by side."""
    cases = [Case(next(iter(study.answers)), list(study.models))]
    return _view(**_painted(Attributions.of(study, None), cases, most=None), named=False)


def scores_view(study: Study, analyses: Iterable[str]) -> str:
    lines = [
        {
            "Model": study.names[str(name)],
            f"Mean {study.objective.unit}": number(line["log_odds"], "+.2f"),
            "Label probability": percent(line["label_mass"]),
            "Prompts scored": percent(line["prompts"]),
            "Segments scored": percent(line["segments"]),
        }
        for name, line in study.overview.iterrows()
    ]
    painted = _painted(Attributions.of(study, None), first_cases(study, _EXAMPLES))
    return _view(**_scope(study, analyses), **painted, grids=[make_grid("", lines)])


def comparison_view(result: Results, analyses: Iterable[str]) -> str:
    """An audit opens with its recommendation, and any other comparison with its figures."""
    painted = _painted(result.attributions, result.cases[:_EXAMPLES], eligible=result.eligible)
    parts = _scope(result.study, analyses) | painted
    if result.audit is None:
        return _view(**parts, grids=[_pairs(result.pair_figures, result.study.names)])
    return _view(**parts, audit=result.audit, grids=[result.audit.figure_grid, *result.audit.grids])


def finding_view(finding: Finding, names: Mapping[str, str]) -> str:
    analysis, source = finding.analysis, None
    sentences = [f"{names[name]} is left out: {why}." for name, why in finding.left_out.items()]
    if finding.table is None:
        sentences.insert(0, f"It could not be made: {finding.reason}.")
    else:
        from jaxfid.report.plots.drawing import render  # matplotlib is slow to import.

        png = render(finding.table, analysis.chart, names, finding.coverage)["page"]
        source = data_url(png)
    return _view(title=analysis.title, sentences=[analysis.caption, *sentences], picture=source)


def _view(**parts: object) -> str:
    texts = dict.fromkeys(("title", "audit", "picture", "legend"))
    lists = dict.fromkeys(("sentences", "grids", "examples", "notes", "analyses"), ())
    return rendered("notebook.html", **{"named": True, **texts, **lists, **parts})


def _painted(shown: Attributions, cases: Sequence[Case], **options: Any) -> dict[str, object]:
    return {"legend": Legend.of(shown), "examples": make_examples(shown, cases, **options)}


def _scope(study: Study, analyses: Iterable[str]) -> dict[str, object]:
    sizes = counted(len(study.prompts), "prompt"), counted(len(study.segments), "segment")
    skipped = [
        f"Row {study.row_name(row)} is left out: {why}." for row, why in study.skipped.items()
    ]
    if len(skipped) > _MOST_LINES:
        skipped[_MOST_LINES:] = [f"So are {len(skipped) - _MOST_LINES:,} more; see `skipped`."]
    notes = [*study.notes, *skipped]
    return {"sentences": [" and ".join(sizes) + "."], "notes": notes, "analyses": list(analyses)}


def _pairs(figures: pd.DataFrame, names: Mapping[str, str]) -> Grid:
    """Where there are many, those of answers and attributions come first."""
    title = "Fidelity"
    if len(figures) > _MOST_LINES:
        title = f"The first {_MOST_LINES} of {len(figures):,} figures; `fidelity` has them all"
    lines = []
    for line in figures.head(_MOST_LINES).to_dict("records"):
        cell = estimate(line["value"], line["lo"], line["hi"])
        lines.append(
            {
                "Surrogate": names[line["surrogate"]],
                "Target": names[line["target"]],
                "Metric": metric_name(line["metric"]),
                "r² or RV [95% interval]": Cell(cell.text, cell.aside, size=line["value"]),
                "r": fidelity(line["r"], sign="+"),
                "n": number(line["n"], ","),
                "Coverage": percent(line["coverage"]),
            }
        )
    return make_grid(title, lines, 3)
