"""The experiment's part in a run: more plans to score, and more findings to report."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd

from jaxfid.config.settings import TaskSettings
from jaxfid.core import Job
from jaxfid.core.errors import JaxfidError
from jaxfid.data.files import task_file
from jaxfid.data.plan import Plan, jobs_of
from jaxfid.paper.analyses.base import (
    TOO_FEW_VALUES,
    Coverage,
    Finding,
    Unavailable,
    declared_in,
    require,
)
from jaxfid.paper.system_prompts import measures
from jaxfid.paper.system_prompts.conditions import (
    Conditions,
    SystemPrompts,
    as_yaml,
    assemble_conditions,
    plans_of,
    read_prompts,
)
from jaxfid.paper.system_prompts.search import load_development, optimise, reflector_of, source_of
from jaxfid.signals.outputs import PRED
from jaxfid.study.fidelity import Comparison
from jaxfid.study.study import Study
from jaxfid.study.workspace import Workspace

#: Figures for the terminal: a title, a table with value, lo, hi, n and coverage, and its keys.
Summary = tuple[str, pd.DataFrame, tuple[str, ...]]


class SystemPromptExperiment:
    """`save` writes a file of the output folder."""

    figures = tuple(analysis.name for analysis in declared_in(measures))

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
        return findings, files, list(_summaries(tables))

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
    shared, coverage = measures.Measures(conditions), _coverage(conditions)
    findings, tables = [], {}
    for analysis in declared_in(measures):
        try:
            table = tables[analysis.name] = analysis.compute(shared)
            notes = table["note"].dropna().unique() if "note" in table else []
            require(table[analysis.chart.value].notna().any(), "; ".join(notes) or TOO_FEW_VALUES)
            findings.append(Finding(analysis, table, {}, coverage=coverage))
        except Unavailable as reason:
            findings.append(Finding(analysis, None, {}, str(reason)))
    return findings, tables


def _coverage(conditions: Conditions) -> Coverage | None:
    """Each model's under its worst condition; None where nothing is missing."""
    studies = list(map(Comparison, conditions.studies.values()))
    least: dict[str, tuple[float, ...]] = {
        name: (min(study.scored_share(name, PRED) for study in studies),)
        for name in conditions.baseline.models
    }
    return Coverage(least, []) if min(least.values()) < (1,) else None


def _summaries(tables: dict[str, pd.DataFrame]) -> Iterator[Summary]:
    if (table := tables.get("condition_fidelity")) is not None:
        title = "Fidelity by system prompt (mean r² or RV over all pairs)"
        yield title, table[table["group"] == "all pairs"], ("set", "metric")
    if (table := tables.get("transfer_means")) is not None:
        yield (
            "Prompt transfer (mean over donors and recipients)",
            table,
            ("measure", "whose_prompt"),
        )
    if (table := tables.get("susceptibility")) is not None:
        ranked = table.sort_values("rank", kind="stable")
        yield "Susceptibility (mean voice-transplant r)", ranked, ("recipient", "measure")
