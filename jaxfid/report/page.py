"""report.html, which has no scripts: what opens it, and each task's part."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from jaxfid.core.errors import counted
from jaxfid.core.notes import as_note
from jaxfid.paper.analyses.base import Finding
from jaxfid.paper.analyses.charts import metric_name
from jaxfid.paper.analyses.claims import (
    BORNE_OUT,
    MIXED,
    NOT_BORNE_OUT,
    NOT_TESTED,
    Opening,
    opening_of,
)
from jaxfid.report.examples import Legend, make_examples, opening_case
from jaxfid.report.grids import Cell, Grid, Section, estimate, make_grid, percent
from jaxfid.report.html import Outline, rendered
from jaxfid.report.results import Results
from jaxfid.report.sections import grouping_name
from jaxfid.report.text import MISSING, data_url, drawable
from jaxfid.report.wording import AuditView
from jaxfid.study.versions import provenance

EXPLORER = "explore.html"
#: Pictures beyond this many bytes stay in figures/, so that the page remains easy to send.
_PICTURE_BYTES = 12_000_000
#: A median over pairs of which one rests on fewer of its cases says so.
_THIN_COVERAGE = 0.5
#: Of each message, in the prompt that opens an audit.
_OPENING_CHARACTERS = 700
_GROUPS = {
    "all pairs": "All pairs of models",
    "open to closed": "From an open model to a closed one",
}
_TONES = {BORNE_OUT: "qualifies", NOT_BORNE_OUT: "fails", MIXED: "undecided"}


@dataclass(frozen=True)
class Plot:
    finding: Finding
    #: By their endings.
    files: dict[str, str]
    #: None if there is none, or the page has no room for it.
    png: bytes | None

    @property
    def source(self) -> str | None:
        return data_url(self.png) if self.png else None

    @property
    def lacks(self) -> str:
        left_out, reason = self.finding.left_out, self.finding.reason
        sentences = [f"Not available: {reason}."] if reason else []
        for why in sorted(set(left_out.values())):
            names = ", ".join(name for name in left_out if left_out[name] == why)
            sentences.append(f"Left out, since {why}: {names}.")
        return " ".join(sentences)


class TaskPart:
    """`prefix` starts the names of its files. `plugged_in` has the caller's own functions."""

    def __init__(self, result: Results, prefix: str, plugged_in: Mapping[str, str]) -> None:
        study, audit = result.study, result.audit
        self.result, self.study, self.audit, self.prefix = result, study, audit, prefix
        self.name = study.task.name
        self.explorer = prefix + EXPLORER
        self.prompts = len(study.prompts)
        self.edits = (
            int(study.applies(audit.verdict.target).sum()) if audit else len(study.segments)
        )
        # What was done to the text, such as "sentence" and "deleted".
        self.unit = "segment" if "segmenter" in plugged_in else study.ablation.unit
        action = "replaced" if study.ablation.replacement else "deleted"
        self.action = "edited" if "intervention" in plugged_in else action
        self.legend = Legend.of(result.attributions)
        shown, eligible = result.attributions, result.eligible
        examples = make_examples(shown, result.cases, eligible)
        # The first prompt opens the page. An audit's are its worst, so another does.
        self.opening, self.examples = examples[:1], examples[1:]
        if audit and (leader := audit.verdict.leader_name):
            case = opening_case(result.comparison, shown, leader, eligible)
            self.opening = make_examples(shown, case, eligible, _OPENING_CHARACTERS)
            self.examples = examples
        notes = list(
            map(as_note, [*(audit.cautions if audit else provenance(study)), *study.notes])
        )
        self.cautions = [note for note in notes if note.severity == "warning"]
        self.notes = [note for note in notes if note.severity == "info"]
        self.plots: list[Plot] = []

    @cached_property
    def pairs(self) -> list[dict[Any, Any]]:
        table = self.result.pair_figures
        return table.assign(metric=table["metric"].map(metric_name)).to_dict("records")

    @cached_property
    def fields(self) -> list[dict[Any, Any]]:
        table = self.result.comparison.once_per_pair(self.result.by_field)
        return table.dropna(subset="value").to_dict("records")

    @property
    def spelled(self) -> dict[str, str]:
        """How the plots spell the names that their font lacks."""
        spellings = drawable(self.study.names.values())
        return {name: spelling for name, spelling in spellings.items() if spelling != name}

    @property
    def unmeasured(self) -> list[str]:
        """Why each thing is absent."""
        levels = self.audit.levels.values() if self.audit else ()
        sentences = [view.answer for view in levels if not view.level.measured]
        for view in (view for view in levels if view.level.measured):
            for reason, names in view.unmeasured.items():
                what = view.level.name.capitalize()
                sentences.append(f"{what} is not measured for {', '.join(names)}: {reason}.")
        if (stand_in := self.result.stand_in) and stand_in.reason:
            sentences.append(stand_in.reason)
        absent = (plot for plot in self.plots if plot.finding.reason)
        return sentences + [f"{plot.finding.analysis.title}. {plot.lacks}" for plot in absent]

    @property
    def sections(self) -> list[Section]:
        sections, stand_in = [self._sampling()], self.result.stand_in
        if self.audit:
            parts = self.audit.sections
            sections += [parts.change(), parts.stopping()]
            sections += [stand_in.section(self.study, self.prefix) if stand_in else None]
            sections += [parts.drivers(self.unit), parts.top(self.unit), parts.labels()]
        return list(filter(None, sections))

    def _sampling(self) -> Section | None:
        def part_of(part: int, whole: int) -> Cell:
            return replace(percent(part / whole), aside=f"of {whole:,}") if whole else Cell(MISSING)

        sampling, lines = self.result.comparison.sampling, []
        for name in sampling.names:
            seen = sampling.saturation(name)
            usable = seen.variants - seen.unusable_variants
            lines.append(
                {
                    "Model": self.study.names[name],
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


def report_html(
    tasks: Sequence[TaskPart], opening: Opening | None, manifest: Mapping[str, Any]
) -> str:
    room = _PICTURE_BYTES
    for task in tasks:
        for at, plot in enumerate(task.plots):
            if (room := room - len(plot.png or b"")) < 0:
                task.plots[at] = replace(plot, png=None)
    return rendered(
        "report.html",
        tasks=tasks,
        overview=_overview(tasks, opening),
        manifest=manifest,
        config=json.dumps(manifest["config"], indent=2, ensure_ascii=False),
        outline=Outline(),
        grouping_name=grouping_name,
    )


def opening_for(results: Sequence[Results]) -> Opening | None:
    """One audit opens with its recommendation, and one pair of models needs no summary."""
    first = results[0]
    if len(results) == 1 and (first.verdict or len(first.study.models) < 3):
        return None
    # It resamples again, which a run that asks for no analyses must not wait for.
    if not any(result.findings for result in results):
        return None
    return opening_of([(result.comparison, result.findings) for result in results])


def _overview(tasks: Sequence[TaskPart], opening: Opening | None) -> list[Section]:
    """What stands before each task's part."""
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
    return grids


def fidelity_key(grids: Sequence[Grid]) -> str:
    marks = {"†": "RV, for more than two labels", "*": "Some pair shares under half of its cases"}
    texts = "".join(cell.text for grid in grids for line in grid.lines for cell in line[1:])
    text = [
        "The median r² over pairs of models, with its 95% interval. A figure has only the pairs "
        "that can supply it, so two with different numbers of pairs are not of the same models."
    ]
    return " ".join(
        text + [f"{mark} {meaning}." for mark, meaning in marks.items() if mark in texts]
    )


def _median(line: Mapping[Any, Any]) -> Cell:
    cell = estimate(line["value"], line["lo"], line["hi"])
    marks = "†" if line["statistic"] == "rv" else ""
    marks += "*" if line["least_coverage"] < _THIN_COVERAGE else ""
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
    return make_grid("", lines, texts=4)


def _place(section: str) -> str:
    return f"(section {section})" if section[:1].isdigit() else f"({section})"


def tested(claims: pd.DataFrame) -> pd.DataFrame:
    return claims[claims["outcome"] != NOT_TESTED]


def _claims(claims: pd.DataFrame) -> Section:
    judged = tested(claims)
    counts = [f"{count} {outcome}" for outcome, count in judged["outcome"].value_counts().items()]
    text = f"This run tests {len(judged) or 'none'} of the paper’s {len(claims)} main claims"
    rules = (
        {"Claim": line["statement"], "Borne out if": line["rule"]}
        for line in judged.to_dict("records")
    )
    untested = replace(claims_grid(claims.drop(judged.index)), title="Not tested by this run")
    return Section(
        title="The paper’s claims, beside this run",
        name="The paper’s claims",
        sentences=[f"{text}: {', '.join(counts)}." if counts else f"{text}."],
        grids=[claims_grid(judged)],
        folded=[untested, make_grid("How each claim is judged", rules, texts=2)],
        folded_title="The claims that it does not test, and the rules",
    )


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
