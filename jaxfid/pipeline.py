"""Plan, generate, score, assemble, analyse, write: the one path for the command line and Python."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jaxfid import analyses, devices, recall
from jaxfid.auditing.outcomes import levels
from jaxfid.auditing.record import Record, read_record
from jaxfid.auditing.rounds import Halted, until_settled
from jaxfid.auditing.stopping import Saving, Stopping, in_order
from jaxfid.config.own_signals import own_signals
from jaxfid.config.task import TaskSettings
from jaxfid.data.plan import Intervention, Plan, jobs_of, make_plan
from jaxfid.data.segmenters import Segmenter
from jaxfid.data.tasks import Task, load_task, readout_of
from jaxfid.errors import JaxfidError, listed, unknown
from jaxfid.experiments.system_prompts.experiment import SystemPromptExperiment
from jaxfid.generating import written
from jaxfid.records import Job, Readout
from jaxfid.released import join
from jaxfid.released.prompts import has_text, rebuilt_plan
from jaxfid.released.read import Released
from jaxfid.report.files import write_results
from jaxfid.report.folder import OutputFolder
from jaxfid.report.manifest import manifest_of
from jaxfid.results import Results, analyse
from jaxfid.standin.trial import check_models, fit_stand_in
from jaxfid.store.store import Shelf
from jaxfid.study.assemble import assemble
from jaxfid.study.own_signals import OwnSignal, Run, check_own, with_own
from jaxfid.study.scope import beyond_the_release
from jaxfid.study.scoring import readout_for
from jaxfid.study.span_table import SpanTable
from jaxfid.study.study import Study
from jaxfid.workspace import Workspace


@dataclass(frozen=True)
class Work:
    """One task, ready to be scored. Released scores alone need no data set, and have no plan."""

    task: TaskSettings
    readout: Readout
    plan: Plan | None
    releases: dict[str, Released]
    #: The task as it was read, for as long as a model has yet to write a part of it.
    unwritten: Task | None = None
    #: The audit that `audit.earlier` names.
    earlier: Record | None = None
    #: If set, the only rows that count.
    rows: Collection[int] | None = None

    @property
    def jobs(self) -> list[Job]:
        return self.plan.jobs if self.plan else []

    def with_only(self, rows: Collection[int]) -> "Work":
        """The other rows are not skipped for any fault, and so go unmentioned."""
        kept, plan, unwritten = frozenset(rows), self.plan, self.unwritten
        if plan:
            skipped = plan.task.skipped
            plan = plan.without({row: "" for row in plan.task.prompts if row not in kept})
            plan = replace(plan, task=replace(plan.task, skipped=skipped))
        if plan and unwritten:
            unwritten = replace(unwritten, prompts=plan.task.prompts)
        return replace(self, plan=plan, unwritten=unwritten, rows=kept)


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
        with recall.as_one_refresh(self.workspace):
            for work in self.plan():
                try:
                    result = self._results_of(work, experiment, out)
                except JaxfidError as error:
                    if not results or devices.several_hosts():
                        raise
                    self._give_up(work, error)
                    continue
                if result:
                    show(result)
                    results.append(result)
            if results and out:
                self.write(out, results)
        return results

    def experiment(self) -> SystemPromptExperiment | None:
        if not self.settings.system_prompts.enabled:
            return None
        return SystemPromptExperiment(self.workspace, self.stored_only)

    def study(self, work: Work) -> Study:
        """The stages up to the aligned scores."""
        work = self.generate(work)
        return self.assemble(work, self.score(work, work.jobs), work.plan)

    def plan(self) -> list[Work]:
        """Every task is read before any is scored, so that a mistake in the last shows at once."""
        extras = frozenset(one.extra for one in self.analyses if one.extra)
        works: list[Work] = []
        for task in self.workspace.tasks():
            releases, loaded = self._releases(task), None
            if has_text(releases):
                plan = self._rebuilt(task, releases)
            else:
                loaded = self._loaded(task)
                plan = self._plan_of(loaded) if loaded else None
            self._check_target(releases)
            if plan:
                join.check_rows(plan, releases)
            settings = plan.task.settings if plan else task
            unwritten = loaded if loaded and loaded.unwritten else None
            readout = replace(readout_of(settings), extras=extras)
            self._check_audit(settings)
            if self._own:
                check_own(self._own, plan, self._run(releases))
            work = Work(settings, readout, plan, releases, unwritten)
            if folder := self.settings.audit.earlier:
                work = replace(work, earlier=read_record(folder, task.name))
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
        recall.choose_periods(self.workspace, jobs, work.readout, self.stored_only)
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
        periods = recall.notes_on_periods(self.workspace, shelves, work.readout)
        study = replace(study, models=models, notes=study.notes + stale + periods)
        study = join.with_released(study, work.releases) if work.releases else study
        if self._own and plan:
            return with_own(study, self._own, plan, self._run(work.releases))
        return study

    def analyse(
        self, study: Study, stopping: Stopping | None = None, earlier: Record | None = None
    ) -> Results:
        results = analyse(study, self.analyses, self.settings, stopping, earlier)
        if results.verdict is None or not self.settings.stand_in.enabled:
            return results
        plugged_in = [kind for kind in ("segmenter", "intervention") if getattr(self, kind)]
        parts = results.comparison, self.settings, self.workspace.entries, plugged_in
        return replace(results, fit_stand_in=partial(fit_stand_in, *parts))

    def write(self, out: OutputFolder, results: Sequence[Results]) -> None:
        manifest = manifest_of(self.workspace, results, time.perf_counter() - self._started)
        functions = {"segmenter": self.segmenter, "intervention": self.intervention}
        manifest["plugged_in"] = {
            kind: getattr(one, "__name__", type(one).__name__)
            for kind, one in functions.items()
            if one
        }
        write_results(out, results, manifest)

    def _results_of(
        self, work: Work, experiment: SystemPromptExperiment | None, out: OutputFolder | None
    ) -> Results | None:
        """None on a host that only helps the leader to score."""
        if self.settings.audit.until == "settled":
            return self._settled(work)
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

    def _settled(self, work: Work) -> Results | None:
        if work.plan:
            rows, ids = list(work.plan.task.prompts), work.plan.task.ids
        else:
            rows, ids = list(join.bare_study(self.settings, work.task, work.releases).answers), {}
        order, finished = in_order(rows, ids, self.settings.audit.seed), False

        def study_of(rows: Sequence[int]) -> Study | None:
            nonlocal finished
            try:
                part = self.generate(work.with_only(rows))
                shelves = self.score(part, part.jobs)
                study = self.assemble(part, shelves, part.plan) if devices.is_leader() else None
            except JaxfidError as error:
                if not finished or devices.several_hosts():
                    raise
                if self.stored_only:
                    raise Halted("the store lacks the scores of the next round") from error
                if not self.workspace.scoring.failures:
                    self._give_up(work, error)
                raise Halted("the next round could not be finished") from error
            finished = True
            return study

        study, stopping = until_settled(order, study_of, self.settings)
        if stopping and stopping.settled and (left := order[stopping.prompts :]):
            stopping = replace(stopping, saving=self._saving(work.with_only(left)))
        return self.analyse(study, stopping, work.earlier) if study else None

    def _saving(self, left: Work) -> Saving:
        """Of text that was never written, and of released scores, only the prompts are known."""
        if left.unwritten:
            return Saving()
        quotes = [
            scorer.quote(left.jobs, readout_for(scorer, left.readout))
            for name, scorer in self.workspace.remote.items()
            if name not in self.workspace.scoring.failures
        ]
        prices = [quote.usd for quote in quotes if quote.usd is not None]
        return Saving(
            variants=sum(len(job.variants) for job in left.jobs) or None,
            calls=sum(quote.calls for quote in quotes),
            usd=sum(prices) if prices and len(prices) == len(quotes) else None,
        )

    def _run(self, releases: Collection[str]) -> Run:
        scorable, settings = self.workspace.scorable, self.settings
        scorers = {} if self.stored_only else {one.name: one for one in self.workspace.scorers}
        return Run([*scorable, *releases], scorers, settings.target, len(settings.tasks) > 1)

    def _give_up(self, work: Work, error: JaxfidError) -> None:
        self.workspace.scoring.failures[f"task={work.task.name}"] = JaxfidError(str(error))

    def _written(self, work: Work, stored_only: bool) -> Work:
        if work.unwritten is None:
            return work
        plan = self._plan_of(written(self.workspace, work.unwritten, stored_only))
        return replace(work, plan=plan, unwritten=None)

    def _plan_of(self, task: Task) -> Plan:
        return make_plan(task, self.settings.ablation, self.segmenter, self.intervention)

    def _releases(self, task: TaskSettings) -> dict[str, Released]:
        if self.workspace.published and (keys := beyond_the_release(task, self.settings.ablation)):
            raise JaxfidError(
                f"The released scores have nothing like {listed(keys)}. Leave that out, or "
                "take the published models out of models."
            )
        return self.workspace.releases(task)

    def _rebuilt(self, task: TaskSettings, releases: Mapping[str, Released]) -> Plan | None:
        if self.records is not None or self.segmenter or self.intervention:
            raise JaxfidError(
                "This release holds its own prompts and segments. Pass no data, segmenter or "
                "intervention, or take the published models out of models."
            )
        return rebuilt_plan(self.settings, task, releases, bool(self.workspace.scorable))

    def _loaded(self, task: TaskSettings) -> Task | None:
        """None where released scores are all that is needed."""
        ablation, presets = self.settings.ablation, self.workspace.presets
        if self.workspace.published:
            reason = join.mismatch(task, ablation)
            if self.segmenter or self.intervention:
                reason = "the authors' segments were cut and deleted by their own rules"
            wants_text = ablation.rules == "published" and reason is None
            if not self.workspace.scorable and not wants_text:
                return None
            if reason:
                raise JaxfidError(f"Cannot compare new scores with the released ones: {reason}.")
        return load_task(task, self.records, self.settings.audit.by, presets, unit=ablation.unit)

    def _as_stored(self, work: Work) -> Work:
        """With the rows and segments of version 1.0.0, where the store holds those alone."""
        if work.plan is None or beyond_the_release(work.task, work.plan.ablation):
            return work
        for plan in self._plans_over_time(work.plan):
            if recall.holds(self.score(work, plan.jobs), plan.jobs):
                return replace(work, plan=plan)
        return work

    def _plans_over_time(self, plan: Plan) -> Iterator[Plan]:
        yield plan
        ablation, task = plan.ablation, plan.task
        if ablation.rules == "standard":
            ablation = replace(ablation, rules="legacy")
            note = "The store holds the segments of version 1.0.0 (ablation.rules=legacy)."
            yield make_plan(replace(task, notes=(*task.notes, note)), ablation)
        if task.settings.name == "reviews" and not task.settings.path:
            task = load_task(
                replace(task.settings, name="reviews_dev"), None, self.settings.audit.by
            )
            note = "The store holds the reviews and the segments of version 1.0.0."
            yield make_plan(replace(task, settings=plan.task.settings, notes=(note,)), ablation)

    def _check_audit(self, task: TaskSettings) -> None:
        audit = self.settings.audit
        if self.settings.target is None and (keys := audit.needing_a_target):
            raise JaxfidError(f"{listed(keys)} needs an audit. Name one of the models as target=.")
        if audit.same_label_bar and not task.labels:
            raise JaxfidError(f"audit.same_label_bar needs labels, and {task.name} has none.")
        if audit.until == "settled" and self.settings.system_prompts.enabled:
            raise JaxfidError(
                "The system-prompt experiment cannot stop early. Leave out audit.until=settled, "
                "and use task.limit to spend less."
            )

    def _check_target(self, releases: Mapping[str, Released]) -> None:
        target, names = self.settings.target, [*self.workspace.scorable, *releases]
        if target is not None and target not in names:
            raise unknown("target", target, names)
        if target is not None and len(names) < 2:
            raise JaxfidError("An audit needs a candidate beside the target: add one to models.")
        check_models(self.settings, names)
