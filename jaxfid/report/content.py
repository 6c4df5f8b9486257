"""From the results to the plain model of the page."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple, TypeVar

import pandas as pd

from jaxfid.auditing.verdict import Level, Verdict
from jaxfid.paper.analyses.base import Finding
from jaxfid.paper.analyses.opening import Opening
from jaxfid.paper.analyses.printed import metric_name
from jaxfid.report import page
from jaxfid.report.examples import as_painted, examples_of, readout_in_words
from jaxfid.report.formats import data_url, plain
from jaxfid.report.overview import overview_of
from jaxfid.report.results import Results
from jaxfid.report.scripts import drawable
from jaxfid.report.sections import figure_name, sections_of
from jaxfid.signals.outputs import PRED
from jaxfid.study.names import shown_names
from jaxfid.study.old import quantity_of
from jaxfid.study.study import Study
from jaxfid.study.versions import provenance

#: Pictures beyond this many bytes stay in figures/, so that the page remains easy to send.
_PICTURE_BYTES = 12_000_000
EXPLORER = "explore.html"

Line = TypeVar("Line", bound=page.Estimate | page.Model)
Names = Mapping[str, str]


class Picture(NamedTuple):
    #: By their endings.
    files: dict[str, str]
    png: bytes | None


#: By task and analysis.
Pictures = Mapping[tuple[str, str], Picture]


def page_of(
    results: Sequence[Results],
    pictures: Pictures,
    opening: Opening | None,
    manifest: Mapping[str, Any],
) -> page.Page:
    short = names_of(results)
    shown, room = {}, _PICTURE_BYTES
    for key, picture in pictures.items():
        room -= len(picture.png or b"")
        shown[key] = picture if room >= 0 else picture._replace(png=None)
    revisions = {name: model.get("revision") for name, model in manifest["models"].items()}
    tasks = [
        _task(result, shown, short, manifest["plugged_in"], prefix_of(result, results))
        for result in results
    ]
    return page.Page(
        tasks=tasks,
        overview=overview_of(tasks, opening),
        files=[name for name in manifest["files"] if not name.startswith("figures/")],
        failures=manifest["failures"],
        resamples=results[0].study.bootstrap.resamples,
        created=manifest["created"],
        versions=manifest["versions"],
        plugged_in=manifest["plugged_in"],
        revisions={name: revision for name, revision in revisions.items() if revision},
        config=json.dumps(manifest["config"], indent=2, ensure_ascii=False),
    )


def names_of(results: Sequence[Results]) -> dict[str, str]:
    return shown_names({n: s.info for one in results for n, s in one.study.models.items()})


def prefix_of(result: Results, results: Sequence[Results]) -> str:
    """The first task's files have plain names; later tasks' start with theirs."""
    return "" if result is results[0] else f"{result.study.task.name}_"


def unit_of(study: Study, plugged_in: Names) -> str:
    return "segment" if "segmenter" in plugged_in else study.ablation.unit


def _lines(kind: type[Line], table: pd.DataFrame) -> list[Line]:
    """Each field from the column of its name."""
    records = table[[field.name for field in fields(kind)]].to_dict("records")
    return [kind(**{name: plain(value) for name, value in one.items()}) for one in records]


def _shortened(pairs: pd.DataFrame, short: Names) -> pd.DataFrame:
    return pairs.assign(surrogate=pairs["surrogate"].map(short), target=pairs["target"].map(short))


def _task(
    result: Results, pictures: Pictures, short: Names, plugged_in: Names, prefix: str
) -> page.Task:
    study, verdict = result.study, result.verdict
    painted, unit = as_painted(study, result.comparison.target), unit_of(study, plugged_in)
    cautions = " ".join(verdict.cautions) if verdict else ""
    action = "replaced" if study.ablation.replacement else "deleted"
    details = [scores.info.details for scores in study.models.values()]
    scored_by = [f"{one.get('kind', '')} {one.get('dtype', '')}" for one in details]
    overview = study.overview.assign(name=list(study.models))
    by_field = result.comparison.once_per_pair(result.by_field)
    pairs = _shortened(result.pair_figures, short)
    titles = {name: metric_name(name) for name in result.comparison.metrics}
    return page.Task(
        name=study.task.name,
        readout=readout_in_words(study),
        prompts=len(study.prompts),
        edits=int(study.applies(verdict.target).sum()) if verdict else len(study.segments),
        unit=unit,
        action="edited" if "intervention" in plugged_in else action,
        fitted=study.fitted,
        data_hash=study.data_hash,
        models=_lines(
            page.Model, overview.assign(short=overview["name"].map(short), scored_by=scored_by)
        ),
        sampled=bool(result.comparison.sampling.names),
        notes=[*(one for one in provenance(study) if one not in cautions), *study.notes],
        skipped=[(study.row_name(row), reason) for row, reason in study.skipped.items()],
        pairs=_lines(page.PairFigure, pairs.assign(metric=pairs["metric"].map(titles))),
        fields=_lines(page.FieldFigure, _shortened(by_field.dropna(subset="value"), short)),
        sections=sections_of(result, short, unit, prefix),
        explorer=prefix + EXPLORER,
        painted=painted.readout,
        examples=examples_of(painted.study, result.cases, short),
        figures=[
            _figure(finding, pictures.get((study.task.name, finding.analysis.name)))
            for finding in result.findings
        ],
        spelled={name: own for name, own in drawable(study.names.values()).items() if own != name},
        audit=audit_of(verdict, short, quantity_of(study.task)) if verdict else None,
    )


def _figure(finding: Finding, picture: Picture | None) -> page.Plot:
    left_out: dict[str, list[str]] = {}
    for name, reason in finding.left_out.items():
        left_out.setdefault(reason, []).append(name)
    png = picture.png if picture else None
    return page.Plot(
        title=finding.analysis.title,
        section=finding.analysis.section[0],
        caption=finding.analysis.caption,
        reason=finding.reason,
        files=picture.files if picture else {},
        source=data_url(png) if png else None,
        left_out=dict(sorted(left_out.items())),
    )


def audit_of(verdict: Verdict, short: Names, quantity: str) -> page.Audit:
    level_of, groupings = {level.metric.name: level.name for level in verdict.levels}, []
    for (by, metric), table in verdict.breakdown.groupby(["by", "metric"], sort=False):
        candidates = {
            short[name]: _lines(page.GroupFigure, own)
            for name, own in table.groupby("candidate", sort=False)
            if own["value"].notna().any()
        }
        if candidates:
            groups = table.groupby("group", sort=False)["in_group"].first().to_dict()
            groupings.append(page.Grouping(level_of[metric], by, groups, candidates))
    advice, gate = verdict.recommendation, verdict.gate
    undecided = any(level.outcome == "undecided" for level in verdict.levels)
    outcome = "qualifies" if advice.model else "undecided" if undecided else "fails"
    return page.Audit(
        target=short[verdict.target],
        leader=verdict.leader and short[verdict.leader],
        recommendation=page.Recommendation(
            outcome, advice.headline, advice.how_often, advice.caution
        ),
        gate=page.Gate(gate.passed, gate.sentence) if gate else None,
        levels=[_level(level, short, quantity) for level in verdict.levels],
        cautions=verdict.cautions,
        has_ceiling=bool(verdict.table["ceiling"].notna().any()),
        target_label_mass=plain(verdict.table["target_label_mass"].iloc[0]),
        groupings=groupings,
    )


def _level(level: Level, short: Names, quantity: str) -> page.Level:
    table = level.table.assign(**{c: level.table[c].map(short) for c in ("candidate", "rival")})
    reasons = table.dropna(subset="reason").groupby("reason", sort=False)["candidate"]
    return page.Level(
        name=level.name,
        question=level.question,
        answer=level.answer,
        details=level.details,
        outcome=level.outcome,
        compared=f"{quantity} against {quantity}" if level.metric == PRED else level.metric.title,
        figure=figure_name(level.metric),
        candidates=_lines(page.Candidate, table.dropna(subset="value")),
        unmeasured={reason: names.tolist() for reason, names in reasons},
    )
