"""The experiment's part in a run: more plans to score, and more findings to report."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from jaxfid.config.settings import TaskSettings
from jaxfid.core import Job
from jaxfid.core.errors import JaxfidError
from jaxfid.data.files import task_file
from jaxfid.data.plan import Plan, jobs_of
from jaxfid.paper.analyses.base import Analysis, Coverage, Finding, Unavailable
from jaxfid.paper.analyses.charts import Chart, Dots, Heatmaps
from jaxfid.paper.system_prompts.conditions import (
    Conditions,
    SystemPrompts,
    as_yaml,
    assemble_conditions,
    plans_of,
    read_prompts,
)
from jaxfid.paper.system_prompts.measures import (
    SHUFFLES,
    Response,
    Transplant,
    accuracy_change,
    answers_kept,
    transfer_means,
)
from jaxfid.paper.system_prompts.search import load_development, optimise, reflector_of, source_of
from jaxfid.signals.outputs import PRED
from jaxfid.study.fidelity import Comparison
from jaxfid.study.study import Study
from jaxfid.study.workspace import Workspace

FIGURES = (
    *("condition_fidelity", "condition_pairs"),
    *("transfer_accuracy", "transfer_agreement", "transfer_means"),
    *("voice_transplant", "voice_transplant_control", "susceptibility"),
)

_matrix = partial(Heatmaps, row="donor", column="recipient")
_MEASURES = {"r": "observed", "control": "donor shuffled", "excess": "difference"}


class Summary(NamedTuple):
    """Figures for the terminal. `table` has `keys`, and value, lo, hi, n and coverage."""

    title: str
    table: pd.DataFrame
    keys: tuple[str, ...]


class SystemPromptExperiment:
    """`save` writes a file of the output folder."""

    figures = FIGURES

    def __init__(
        self,
        workspace: Workspace,
        stored_only: bool = False,
        save: Callable[[str, pd.DataFrame | bytes], None] | None = None,
    ) -> None:
        self.workspace, self.settings = workspace, workspace.settings.system_prompts
        self._save = save
        if len(workspace.tasks()) > 1:
            raise JaxfidError(
                "System prompts are written for one task. Set task, and leave tasks out."
            )
        if released := list(workspace.published):
            raise JaxfidError(
                f"{released[0]} holds released scores, which cannot be given another system "
                "prompt. Remove it from models."
            )
        if stored_only and not self.settings.path:
            raise JaxfidError(
                "command=compare reads stored scores, and does not optimise. Set "
                "system_prompts.path to the system_prompts.yaml of the earlier run."
            )
        self.prompts = self._given() if self.settings.path else SystemPrompts([], {})

    @property
    def files(self) -> list[str]:
        """Those that it adds to the output, beside its figures."""
        searched = [] if self.settings.path else ["system_prompts.yaml", "optimisation.csv"]
        return [*searched, "conditions.parquet"]

    def jobs(self, baseline: Plan) -> list[Job]:
        """Of all conditions. Prompts that are not given are found, and saved at once."""
        if not self.settings.path:
            self.prompts, trees = optimise(self.workspace, self._located(baseline))
            if self._save:
                self._save("system_prompts.yaml", as_yaml(self.prompts))
                self._save("optimisation.csv", trees)
        self._plans = plans_of(baseline, self.prompts)
        return jobs_of(self._plans.values())

    def assemble(self, study_of: Callable[[Plan], Study]) -> Study:
        self.conditions = assemble_conditions(self.prompts, self._plans, study_of)
        return self.conditions.baseline

    def results(self) -> tuple[list[Finding], dict[str, pd.DataFrame], list[Summary]]:
        """Its findings, its tables by the names of their files, and what the terminal shows."""
        findings, tables = findings_of(self.conditions)
        files = {f"figures/{name}.csv": table for name, table in tables.items()}
        files = {"conditions.parquet": self.conditions.table(), **files}
        return findings, files, _summaries(tables)

    def foreseen(self, plan: Plan) -> tuple[list[Job], str]:
        """The jobs that can be quoted before the run, and a statement of what they cover."""
        settings, prompts = self.settings, self.prompts
        if settings.path:
            covered = (
                f"The figures cover the baseline and {len(prompts.conditions)} system prompts."
            )
            return jobs_of(plans_of(plan, prompts).values()), " ".join([covered, *prompts.notes])
        source_of(self.workspace)
        reflector, models = reflector_of(self.workspace).name, len(self.workspace.names)
        held = len(load_development(self._located(plan), settings).validation)
        searching = held + settings.steps * (2 * settings.minibatch + held)
        testing = len(plan.jobs) * (min(settings.candidates, settings.steps) + models)
        return plan.jobs, (
            "The figures cover the baseline ONLY, since the other prompts are not written yet. "
            f"Each model also scores up to {searching:,} development prompts and {testing:,} test "
            f"prompts, in all up to {1 + (searching + testing) / len(plan.jobs):,.0f} times the "
            f"baseline's {len(plan.jobs):,}, and mostly under longer system prompts. The reflector "
            f"{reflector} gets up to {settings.steps * models:,} calls of up to "
            f"{settings.reflector_max_tokens:,} output tokens. Every API call counts against "
            "budget.max_calls and budget.max_usd."
        )

    def _located(self, plan: Plan) -> TaskSettings:
        """The task with its file named, so that the test rows are held out from that very file."""
        task = plan.task.settings
        return replace(task, path=task_file(task, self.workspace.presets))

    def _given(self) -> SystemPrompts:
        entries = self.workspace.entries
        ids = {name: entries[name].id if name in entries else name for name in self.workspace.names}
        return read_prompts(Path(self.settings.path or "").expanduser(), ids)


def findings_of(conditions: Conditions) -> tuple[list[Finding], dict[str, pd.DataFrame]]:
    """Also every table by name: one that is all null has no figure, but still says why."""
    response, transplant = Response(conditions), Transplant(conditions)
    short = conditions.baseline.names
    findings, tables, coverage = [], {}, _coverage(conditions)

    def add(
        name: str,
        title: str,
        part: int,
        caption: str,
        make: Callable[[], pd.DataFrame],
        chart: Chart,
    ) -> None:
        analysis = Analysis(name, title, (15, part), caption, lambda *_: make(), chart)
        try:
            table = tables[name] = make()
            if table[chart.value].isna().all():
                notes = table["note"].dropna().unique() if "note" in table else []
                raise Unavailable("; ".join(notes) or "the models share too few values")
        except Unavailable as reason:
            findings.append(Finding(analysis, None, {}, str(reason)))
        else:
            findings.append(Finding(analysis, table, {}, coverage=coverage))

    def by_condition() -> pd.DataFrame:
        table = response.pairs()
        labels = {f"best of {name}": f"best of {label}" for name, label in short.items()}
        return table.assign(label=table["condition"].replace(labels))

    def ranking() -> pd.DataFrame:
        table = transplant.susceptibility()
        names = table["recipient"].map(short)
        ranked = table["rank"].astype(str) + ". " + names
        return _by_measure(table.assign(label=ranked.where(table["rank"].notna(), names)))

    add(
        "condition_fidelity",
        "Fidelity under other system prompts",
        1,
        "pred compares log-odds, and attr their shifts from the baseline. Each dot is a mean over "
        "a group's pairs and a set's prompts. Under 'own best' each model has its own prompt; "
        "under 'shared best' both have one model's.",
        response.groups,
        Dots(panel="group", category="set", series="metric", value_label="mean r² (or RV)"),
    )
    add(
        "condition_pairs",
        "Fidelity under each system prompt",
        1,
        "A dot for each pair of models, with its 95% interval.",
        by_condition,
        Dots(category="label", series="metric", value_label="r² (or RV)"),
    )
    add(
        "transfer_accuracy",
        "Prompt transfer: accuracy",
        2,
        "The recipient's accuracy under the donor's best prompt, minus that under the baseline.",
        partial(accuracy_change, conditions),
        _matrix(value_label="change in accuracy", limits=None, centre=0),
    )
    add(
        "transfer_agreement",
        "Prompt transfer: agreement",
        2,
        "How often the recipient keeps its baseline answer under the donor's best prompt.",
        partial(answers_kept, conditions),
        _matrix(value_label="share of answers kept"),
    )
    add(
        "transfer_means",
        "Prompt transfer: the means",
        2,
        "The mean of each matrix off its diagonal, where a model gets another's best prompt, and "
        "on it, where it gets its own.",
        partial(transfer_means, conditions),
        Dots(panel="measure", category="whose_prompt", value_label="mean", limits=None),
    )
    add(
        "voice_transplant",
        "Voice transplant",
        3,
        "The correlation of the recipient's shift under the donor's best prompt with its gap to "
        "the donor. A prompt that only shrinks log-odds scores high too: read it with the control.",
        transplant.pairs,
        _matrix(value="r", value_label="voice-transplant r", limits=(-1, 1), centre=0),
    )
    add(
        "voice_transplant_control",
        "Voice transplant against its control",
        3,
        "A panel for each recipient, and a row for each donor. The control is the mean r over "
        f"{SHUFFLES} shuffles of the donor's baseline across prompts, so it owes nothing to what "
        "the donor says of a prompt.",
        lambda: _by_measure(transplant.pairs()),
        Dots(panel="recipient", category="donor", series="measure", value_label="r"),
    )
    add(
        "susceptibility",
        "Susceptibility",
        3,
        "Recipients ranked by their mean voice-transplant r over the other models as donors.",
        ranking,
        Dots(category="label", series="measure", value_label="mean voice-transplant r"),
    )
    return findings, tables


def _coverage(conditions: Conditions) -> Coverage | None:
    """Each model's under its worst condition; None where nothing is missing."""
    studies = list(map(Comparison, conditions.studies.values()))
    least: dict[str, tuple[float, ...]] = {
        name: (min(study.scored_share(name, PRED) for study in studies),)
        for name in conditions.baseline.models
    }
    return Coverage(least, []) if min(least.values()) < (1,) else None


def _by_measure(table: pd.DataFrame) -> pd.DataFrame:
    """A line each for r, its control and their difference."""
    parts, figures = [], table.filter(regex="^(r|lo|hi|control.*|excess.*)$").columns
    for column, measure in _MEASURES.items():
        prefix = "" if column == "r" else f"{column}_"
        columns = {"value": table[column], "lo": table[f"{prefix}lo"], "hi": table[f"{prefix}hi"]}
        # The bounded figure belongs to r alone.
        rest = table.drop(columns=[*figures, *(table.filter(like="bounded") if prefix else [])])
        parts.append(rest.assign(measure=measure, **columns))
    return pd.concat(parts, ignore_index=True)


def _summaries(tables: dict[str, pd.DataFrame]) -> list[Summary]:
    summaries = []
    if (table := tables.get("condition_fidelity")) is not None:
        title = "Fidelity by system prompt (mean r² or RV over all pairs)"
        summaries.append(Summary(title, table[table["group"] == "all pairs"], ("set", "metric")))
    if (table := tables.get("transfer_means")) is not None:
        title = "Prompt transfer (mean over donors and recipients)"
        summaries.append(Summary(title, table, ("measure", "whose_prompt")))
    if (table := tables.get("susceptibility")) is not None:
        title = "Susceptibility (mean voice-transplant r)"
        ranked = table.sort_values("rank", kind="stable")
        summaries.append(Summary(title, ranked, ("recipient", "measure")))
    return summaries
