"""report.html, and the parts of it that a notebook shows. Neither has a script."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from jaxfid.auditing.breakdown import Case
from jaxfid.core.errors import counted
from jaxfid.core.notes import as_note
from jaxfid.paper.analyses.base import Finding
from jaxfid.paper.analyses.charts import metric_name
from jaxfid.paper.analyses.claims import BORNE_OUT, MIXED, NOT_BORNE_OUT, NOT_TESTED, Opening
from jaxfid.report.grids import Cell, Grid, Section, estimate, make_grid, percent
from jaxfid.report.html import rendered
from jaxfid.report.painting import MOST_CHARACTERS, Painting, first_cases, opening_case
from jaxfid.report.results import Results, extent, model_grid, statistics_grid
from jaxfid.report.text import MISSING, drawable
from jaxfid.report.wording import AuditView
from jaxfid.study.sampling import Sampling
from jaxfid.study.study import Study
from jaxfid.study.versions import provenance

EXPLORER = "explore.html"
#: A median over pairs of which one rests on fewer of its cases says so.
_THIN_COVERAGE = 0.5
#: Of each message, in the prompt that opens an audit.
_OPENING_CHARACTERS = 700
#: In a notebook.
_EXAMPLES, _MOST_LINES = 3, 40
_GROUPS = {
    "all pairs": "All pairs of models",
    "open to closed": "From an open model to a closed one",
}
_TONES = {BORNE_OUT: "qualifies", NOT_BORNE_OUT: "fails", MIXED: "undecided"}


class Plot(NamedTuple):
    finding: Finding
    #: By their endings.
    files: dict[str, str]
    #: None if the page has no room for it.
    png: bytes | None


class TaskPart:
    """`prefix` starts the names of its files. `plugged_in` has the caller's own functions."""

    def __init__(self, result: Results, prefix: str, plugged_in: Mapping[str, str]) -> None:
        study, audit = result.study, result.audit
        self.result, self.study, self.audit, self.prefix = result, study, audit, prefix
        self.name, self.painting = study.task.name, result.painting
        self.explorer, self.plots = prefix + EXPLORER, list[Plot]()
        self.edits = (
            int(study.applies(audit.verdict.target).sum()) if audit else len(study.segments)
        )
        # What was done to the text, such as "sentence" and "deleted".
        self.unit = "segment" if "segmenter" in plugged_in else study.ablation.unit
        action = "replaced" if study.ablation.replacement else "deleted"
        self.action = "edited" if "intervention" in plugged_in else action
        # The first prompt opens the page. An audit's are its worst, so another does.
        self.opening, self.examples = result.cases[:1], result.cases[1:]
        self.opening_characters = MOST_CHARACTERS
        if audit and (leader := audit.verdict.leader_name):
            self.opening = opening_case(result.comparison, self.painting, leader)
            self.examples, self.opening_characters = result.cases, _OPENING_CHARACTERS
        notes = [*map(as_note, [*(audit.cautions if audit else provenance(study)), *study.notes])]
        self.cautions = [note for note in notes if note.severity == "warning"]
        self.notes = [*(note for note in notes if note.severity == "info"), *self._unmeasured()]
        self.models = model_grid("", study)
        self.pairs = _pair_grid("", result.pair_figures, study.names)

    @property
    def fields(self) -> Grid:
        table = self.result.comparison.once_per_pair(self.result.by_field)
        return statistics_grid("", table, ["surrogate", "target", "field"], self.study.names)

    @property
    def spelled(self) -> dict[str, str]:
        """How the plots spell the names that their font lacks."""
        spellings = drawable(self.study.names.values())
        return {name: spelling for name, spelling in spellings.items() if spelling != name}

    @property
    def sections(self) -> list[Section]:
        sections = [_sampling(self.result.comparison.sampling, self.study.names)]
        if self.audit:
            parts, stand_in = self.audit.sections, self.result.stand_in
            sections += [parts.change(), parts.stopping()]
            sections += [stand_in.section(self.study, self.prefix) if stand_in else None]
            sections += [parts.drivers(self.unit), parts.top(self.unit)]
            sections += [parts.labels(), parts.groups()]
        return list(filter(None, sections))

    def _unmeasured(self) -> list[str]:
        """Why each thing is absent."""
        levels = self.audit.levels.values() if self.audit else ()
        sentences = [view.answer for view in levels if not view.level.measured]
        for view in (view for view in levels if view.level.measured):
            for reason, names in view.unmeasured.items():
                what = view.level.name.capitalize()
                sentences.append(f"{what} is not measured for {', '.join(names)}: {reason}.")
        if (stand_in := self.result.stand_in) and stand_in.reason:
            sentences.append(stand_in.reason)
        for finding in (finding for finding in self.result.findings if finding.reason):
            sentences.append(" ".join([f"{finding.analysis.title}.", *_lacking(finding)]))
        return sentences


class Outline:
    """A page's headings, collected while it is written, so that its contents cannot go stale."""

    def __init__(self) -> None:
        #: The title, the anchor, and for a task's part the titles and anchors in it.
        self.contents: list[tuple[str, str, list[tuple[str, str]]]] = []
        #: The anchor of the task whose part is being written, if there are several.
        self.part = ""

    def begin(self, title: str = "", anchor: str = "") -> str:
        """A task's part; or with no anchor, what follows the last."""
        self.contents += [(title, anchor, [])] if anchor else []
        self.part = anchor
        return anchor

    def add(self, title: str) -> str:
        """Gives the section's anchor."""
        anchor = re.sub(r"[^a-z0-9]+", "-", f"{self.part} {title}".lower()).strip("-")
        if self.part:
            self.contents[-1][2].append((title, anchor))
        else:
            self.contents.append((title, anchor, []))
        return anchor


def report_html(
    tasks: Sequence[TaskPart], overview: Sequence[Section], manifest: Mapping[str, Any]
) -> str:
    """`overview` stands before the tasks' parts."""
    verdicts = [_verdicts(tasks)] if len(tasks) > 1 and any(task.audit for task in tasks) else []
    return rendered(
        "report.html",
        tasks=tasks,
        overview=[*verdicts, *(section for section in overview if section.grids)],
        manifest=manifest,
        config=json.dumps(manifest["config"], indent=2, ensure_ascii=False),
        outline=Outline(),
        lacking=_lacking,
        most=MOST_CHARACTERS,
    )


def _pair_grid(title: str, figures: pd.DataFrame, names: Mapping[str, str]) -> Grid:
    named = figures.assign(metric=figures["metric"].map(metric_name))
    return statistics_grid(title, named, ["surrogate", "target", "metric"], names)


def _lacking(finding: Finding) -> list[str]:
    sentences = [f"Not available: {finding.reason}."] if finding.reason else []
    for why in sorted(set(finding.left_out.values())):
        names = ", ".join(name for name, reason in finding.left_out.items() if reason == why)
        sentences.append(f"Left out, since {why}: {names}.")
    return sentences


def _sampling(sampling: Sampling, names: Mapping[str, str]) -> Section | None:
    def part_of(part: int, whole: int) -> Cell:
        return replace(percent(part / whole), aside=f"of {whole:,}") if whole else Cell(MISSING)

    lines = []
    for name in sampling.names:
        seen = sampling.saturation(name)
        usable = seen.variants - seen.unusable_variants
        lines.append(
            {
                "Model": names[name],
                "Replies for each variant": f"{seen.replies:,}",
                "Variants with a value": part_of(usable, seen.variants),
                "Saturated": part_of(seen.saturated_variants, usable),
                "Edits that show no change": part_of(seen.silent_edits, seen.edits),
                "Variation from chance": percent(seen.noise_share),
            }
        )
    key = (
        "A variant is a prompt with or without an edit. It is saturated when every reply gave "
        "the same label, which hides how sure the model was."
    )
    return Section("Sampled replies", [], [make_grid("", lines)], key) if lines else None


def fidelity_section(opening: Opening) -> Section:
    """The paper's table: a line for each metric, and a column for each task."""
    grids, tasks = [], list(opening.fidelity["task"].unique())
    for group, title in _GROUPS.items():
        medians = opening.fidelity[opening.fidelity["group"] == group].dropna(subset="value")
        cells = {
            (line["metric"], line["task"]): _median(line) for line in medians.to_dict("records")
        }
        lines = [
            [Cell(metric_name(name)), *(cells.get((name, task), Cell(MISSING)) for task in tasks)]
            for name in opening.metrics
            if name in set(medians["metric"])
        ]
        if lines:
            grids.append(Grid(title, ["", *tasks], lines, matrix=True))
    sentence = (
        "How much of the variation in one model’s values another accounts for, from 0 to 1: in "
        "its answers (F_pred), in which text matters to it (F_attr), and in its internals. An "
        "arrow sets one model’s internals against another’s attributions, or their size."
    )
    key = (
        "The median r² over pairs of models, with its 95% interval. A figure has only the pairs "
        "that can supply it, so two with different numbers of pairs are not of the same models."
    )
    marks = {"†": "RV, for more than two labels", "*": "Some pair shares under half of its cases"}
    texts = "".join(cell.text for grid in grids for line in grid.lines for cell in line[1:])
    key += "".join(f" {mark} {meaning}." for mark, meaning in marks.items() if mark in texts)
    title = "Fidelity across the tasks" if len(tasks) > 1 else "Fidelity at a glance"
    return Section(title, [sentence], grids, key)


def _median(line: Mapping[Any, Any]) -> Cell:
    cell = estimate(line["value"], line["lo"], line["hi"])
    marks = "†" if line["statistic"] == "rv" else ""
    marks += "*" if line["least_coverage"] < _THIN_COVERAGE else ""
    aside = f"{cell.aside}\n{counted(int(line['pairs']), 'pair')}".strip()
    return Cell(cell.text + marks, aside, "qualifies", float(line["value"]))


def claims_section(claims: pd.DataFrame) -> Section:
    judged = claims[claims["outcome"] != NOT_TESTED]
    counts = [f"{count} {outcome}" for outcome, count in judged["outcome"].value_counts().items()]
    text = f"This run tests {len(judged) or 'none'} of the paper’s {len(claims)} main claims"
    rules = ({"Claim": line.statement, "Borne out if": line.rule} for line in judged.itertuples())
    untested = _claims_grid("Not tested by this run", claims.drop(judged.index))
    return Section(
        title="The paper’s claims, beside this run",
        name="The paper’s claims",
        sentences=[f"{text}: {', '.join(counts)}." if counts else f"{text}."],
        grids=[_claims_grid("", judged)],
        folded=[untested, make_grid("How each claim is judged", rules, texts=2)],
        folded_title="The claims that it does not test, and the rules",
    )


def _claims_grid(title: str, claims: pd.DataFrame) -> Grid:
    lines = (
        {
            "Claim": line["statement"],
            "Outcome": Cell(line["outcome"], tone=_TONES.get(line["outcome"], "open")),
            "The paper": Cell(
                line["paper"], f"({re.sub('^(?=[0-9])', 'section ', line['section'])})"
            ),
            "This run": line["found"],
        }
        for line in claims.to_dict("records")
    )
    return make_grid(title, lines, texts=4)


def _verdicts(tasks: Sequence[TaskPart]) -> Section:
    lines = [
        {
            "Task": Cell(task.name, link=f"#task-{number}"),
            "Leading candidate": task.audit.leader or MISSING,
            **{name.capitalize(): _outcome(task.audit, name) for name in task.audit.levels},
        }
        for number, task in enumerate(tasks, 1)
        if task.audit
    ]
    return Section(
        title="The verdict on each task",
        name="Verdicts",
        sentences=[],
        grids=[make_grid("", lines, texts=5)],
        key="The outcome and the fidelity of the candidate that is recommended for that task, or "
        "else comes nearest. Each task’s own part opens with its recommendation.",
    )


def _outcome(audit: AuditView, level: str) -> Cell:
    for candidate in audit.verdict.levels[level].measured:
        if candidate.name == audit.verdict.leader_name:
            return Cell(candidate.outcome, estimate(candidate.value).text, tone=candidate.outcome)
    return Cell(MISSING)


# In a notebook, where no style may reach the rest of the page


def explanation_view(study: Study) -> str:
    """The first prompt, whole, with all models side by side."""
    cases = [Case(next(iter(study.answers)), list(study.models))]
    return rendered("notebook.html", painting=Painting(study), cases=cases, most=None)


def scores_view(study: Study, analyses: Iterable[str]) -> str:
    cases, grids = first_cases(study, _EXAMPLES), [model_grid("", study)]
    return _run_view(Painting(study), analyses, cases=cases, grids=grids)


def comparison_view(result: Results, analyses: Iterable[str]) -> str:
    """An audit opens with its recommendation, and any other comparison with its figures."""
    if audit := result.audit:
        grids = [audit.figure_grid, *audit.grids]
    else:
        figures, title = result.pair_figures, "Fidelity"
        if len(figures) > _MOST_LINES:
            title = f"The first {_MOST_LINES} of {len(figures):,} figures; `fidelity` has them all"
        grids = [_pair_grid(title, figures.head(_MOST_LINES), result.study.names)]
    cases = result.cases[:_EXAMPLES]
    return _run_view(result.painting, analyses, cases=cases, grids=grids, audit=audit)


def finding_view(finding: Finding, names: Mapping[str, str]) -> str:
    analysis, png = finding.analysis, None
    if finding.table is not None:
        from jaxfid.report.plots.drawing import render  # matplotlib is slow to import.

        png = render(finding.table, analysis.chart, names, finding.coverage)["page"]
    sentences = [analysis.caption, *_lacking(finding)]
    return rendered("notebook.html", title=analysis.title, sentences=sentences, png=png)


def _run_view(painting: Painting, analyses: Iterable[str], **parts: object) -> str:
    study = painting.study
    notes = [*study.notes, *(f"Left out: {row}." for row in study.skipped_rows[:_MOST_LINES])]
    if (more := len(study.skipped) - _MOST_LINES) > 0:
        notes.append(f"So are {more:,} more; see `skipped`.")
    parts |= {"sentences": [f"{extent(study)}."], "notes": notes, "analyses": list(analyses)}
    return rendered("notebook.html", painting=painting, most=MOST_CHARACTERS, **parts)
