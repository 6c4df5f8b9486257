"""Plan, generate, score, assemble, analyse, write: the one path for the command line and Python."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from jaxfid import recall
from jaxfid.auditing.outcomes import levels
from jaxfid.auditing.record import Record
from jaxfid.auditing.stopping import Stopping
from jaxfid.config.settings import own_signals
from jaxfid.core import Job
from jaxfid.core.errors import JaxfidError
from jaxfid.data.plan import Intervention, Plan, jobs_of
from jaxfid.data.segments import Segmenter
from jaxfid.generating import written
from jaxfid.paper import analyses
from jaxfid.paper.released import join
from jaxfid.planning import Planner, Work
from jaxfid.report.files import write_results
from jaxfid.report.folder import OutputFolder
from jaxfid.report.manifest import manifest_of
from jaxfid.report.results import Results, analyse
from jaxfid.runtime import devices
from jaxfid.settling import settle
from jaxfid.standin.trial import fit_stand_in
from jaxfid.store.store import Shelf
from jaxfid.study import periods
from jaxfid.study.assemble import assemble
from jaxfid.study.notes import given_by_none
from jaxfid.study.own_signals import OwnSignal, Run, check_own, with_own
from jaxfid.study.scope import beyond_the_release
from jaxfid.study.scoring import readout_for
from jaxfid.study.span_table import SpanTable
from jaxfid.study.study import Study
from jaxfid.workspace import Workspace

if TYPE_CHECKING:
    from jaxfid.paper.system_prompts.experiment import SystemPromptExperiment


@dataclass
class Pipeline:
    workspace: Workspace
    #: Read the store, and score nothing.
    stored_only: bool = False
    #: What a Python caller may bring in place of the task's rows and the ablation's rules.
    records: Iterable[Any] | None = None
    segmenter: Segmenter | None = None
    intervention: Intervention | None = None
    #: The functions and tables behind those of `signals` that have no file.
    signals: Sequence[OwnSignal] = ()

    def __post_init__(self) -> None:
        self.settings, self._started = self.workspace.settings, time.perf_counter()
        # A wrong name fails here, before any work.
        levels(self.settings)
        self.analyses = analyses.chosen(self.settings.analyses)
        brought, entries = {one.name: one for one in self.signals}, self.settings.signals
        self._own = [brought.get(one.name) or SpanTable(one) for one in own_signals(entries)]

    def run(
        self, out: OutputFolder | None, show: Callable[[Results], None] = lambda _: None
    ) -> list[Results]:
        """Every stage for every task. What fails after the first task is among the failures."""
        experiment = self.experiment()
        results: list[Results] = []
        with periods.as_one_refresh(self.workspace.remote.values(), self.workspace.scoring):
            for work in self.plan():
                try:
                    result = self._results_of(work, experiment, out)
                except JaxfidError as error:
                    if not results or devices.several_hosts():
                        raise
                    work.give_up(self.workspace, error)
                    continue
                if result:
                    show(result)
                    results.append(result)
            if results and out:
                self.write(out, results)
        return results

    def experiment(self) -> "SystemPromptExperiment | None":
        if not self.settings.system_prompts.enabled:
            return None
        # Most runs have no experiment, and need not wait for its modules.
        from jaxfid.paper.system_prompts.experiment import SystemPromptExperiment

        return SystemPromptExperiment(self.workspace, self.stored_only)

    def study(self, work: Work) -> Study:
        """The stages up to the aligned scores."""
        work = self.generate(work)
        return self.assemble(work, self.score(work, work.jobs), work.plan)

    def plan(self) -> list[Work]:
        """Every task is read before any is scored, so that a mistake in the last shows at once."""
        extras = frozenset(one.extra for one in self.analyses if one.extra)
        works = []
        for task in self.workspace.tasks():
            work = self._planner.work_of(task, extras)
            if self._own:
                check_own(self._own, work.plan, self._run(work.releases))
            works.append(self._as_stored(work) if self.stored_only else work)
        return works

    def generate(self, work: Work) -> Work:
        """With any reasoning and responses that a model writes, and a plan that covers them."""
        if work.unwritten and not self.stored_only:
            # No text is paid for that a model could never score.
            prefilled = bool(work.task.prefill) or work.task.has_reasoning
            for scorer in self.workspace.remote.values():
                scorer.require_possible(readout_for(scorer, work.readout), prefilled)
        return self._written(work, self.stored_only)

    def with_stored_text(self, work: Work) -> Work:
        """The same, if the store holds all of that text; and otherwise unchanged."""
        with suppress(JaxfidError):
            return self._written(work, stored_only=True)
        return work

    def score(self, work: Work, jobs: Sequence[Job]) -> dict[str, Shelf]:
        if self.stored_only:
            return recall.recall(self.workspace, jobs, work.readout)
        shelves = self.workspace.scored_shelves(jobs, work.readout) if jobs else {}
        if devices.is_leader():
            recall.remember(self.workspace, shelves, work.readout)
        return shelves

    def assemble(self, work: Work, shelves: Mapping[str, Shelf], plan: Plan | None) -> Study:
        if plan is None:
            study = join.bare_study(self.settings, work.task, work.releases)
            if work.rows is not None:
                answers = {row: one for row, one in study.answers.items() if row in work.rows}
                study = replace(study, answers=answers)
        else:
            study = assemble(plan, shelves, work.readout, self.settings, self.workspace.versions)
        infos = self.workspace.restated({name: one.info for name, one in study.models.items()})
        models = {name: replace(one, info=infos[name]) for name, one in study.models.items()}
        stale = recall.notes_on(self.workspace, shelves, work.readout) if self.stored_only else []
        remote = [self.workspace.remote[name] for name in shelves if name in self.workspace.remote]
        notes = study.notes + stale + periods.notes_on(remote, work.readout)
        study = replace(study, models=models, notes=notes)
        study = join.with_released(study, work.releases) if work.releases else study
        absent = given_by_none(study.signals, study.models.values())
        study = replace(study, notes=study.notes + absent)
        if self._own and plan:
            return with_own(study, self._own, plan, self._run(work.releases))
        return study

    def analyse(
        self, study: Study, stopping: Stopping | None = None, earlier: Record | None = None
    ) -> Results:
        results = analyse(study, self.analyses, self.settings, stopping, earlier)
        if results.verdict is None or not self.settings.stand_in.enabled:
            return results
        parts = results.comparison, self.settings, self.workspace.entries, list(self.plugged_in)
        return replace(results, fit_stand_in=partial(fit_stand_in, *parts))

    def write(self, out: OutputFolder, results: Sequence[Results]) -> None:
        manifest = manifest_of(self.workspace, results, time.perf_counter() - self._started)
        write_results(out, results, manifest | {"plugged_in": self.plugged_in})

    @property
    def plugged_in(self) -> dict[str, str]:
        """The names of the caller's own segmenter and intervention."""
        functions = {"segmenter": self.segmenter, "intervention": self.intervention}
        return {
            kind: getattr(one, "__name__", type(one).__name__)
            for kind, one in functions.items()
            if one
        }

    @property
    def _planner(self) -> Planner:
        return Planner(self.workspace, self.records, self.segmenter, self.intervention)

    def _results_of(
        self, work: Work, experiment: "SystemPromptExperiment | None", out: OutputFolder | None
    ) -> Results | None:
        """None on a host that only helps the leader to score."""
        if self.settings.audit.until == "settled":
            study, stopping = settle(work, self.workspace, self._round, self.stored_only)
            return self.analyse(study, stopping, work.earlier) if study else None
        work = self.generate(work)
        plans = experiment.plans(work.plan, out) if experiment and work.plan else {}
        shelves = self.score(work, jobs_of(plans.values()) or work.jobs)
        if not devices.is_leader():
            return None
        if experiment is None:
            return self.analyse(self.assemble(work, shelves, work.plan), earlier=work.earlier)
        conditions = experiment.conditions(plans, partial(self.assemble, work, shelves))
        baseline = self.analyse(conditions.baseline, earlier=work.earlier)
        return experiment.added_to(baseline, conditions)

    def _round(self, work: Work) -> Study | None:
        work = self.generate(work)
        shelves = self.score(work, work.jobs)
        return self.assemble(work, shelves, work.plan) if devices.is_leader() else None

    def _run(self, releases: Collection[str]) -> Run:
        scorable, settings = self.workspace.scorable, self.settings
        scorers = {} if self.stored_only else {one.name: one for one in self.workspace.scorers}
        return Run([*scorable, *releases], scorers, settings.target, len(settings.tasks) > 1)

    def _written(self, work: Work, stored_only: bool) -> Work:
        if work.unwritten is None:
            return work
        plan = self._planner.plan_of(written(self.workspace, work.unwritten, stored_only))
        return replace(work, plan=plan, unwritten=None)

    def _as_stored(self, work: Work) -> Work:
        """With the rows and segments of version 1.0.0, where the store holds those alone."""
        if work.plan is None or beyond_the_release(work.task, work.plan.ablation):
            return work
        for plan in self._planner.plans_over_time(work.plan):
            if recall.holds(self.workspace, plan.jobs, work.readout):
                return replace(work, plan=plan)
        return work
