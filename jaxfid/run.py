"""A run: plan, collect, analyse, write. The command line and Python both go through it."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxfid.auditing.change import Record, read_record
from jaxfid.auditing.levels import levels
from jaxfid.auditing.stand_in.applying import (
    audited_task,
    estimate,
    require_same_weights,
    settings_for,
)
from jaxfid.auditing.stand_in.predictor import Predictor, task_wording
from jaxfid.auditing.stand_in.training import check_models, fit_stand_in
from jaxfid.auditing.stopping import Halted, Saving, Stopping, in_order, is_audit, until_settled
from jaxfid.auditing.verdict import judge
from jaxfid.config.settings import AblationSettings, Settings, TaskSettings, own_signals
from jaxfid.core import Job, Note
from jaxfid.core.errors import JaxfidError, listed, unknown
from jaxfid.data.plan import Intervention, make_plan
from jaxfid.data.segments import Segmenter
from jaxfid.data.tasks import Task
from jaxfid.paper import analyses
from jaxfid.paper.analyses.base import Analysis
from jaxfid.report.estimates import Estimates, audit_notes
from jaxfid.report.explanation import ExplanationView
from jaxfid.report.files import (
    figure_files,
    reserve_explanation,
    reserve_results,
    write_explanation,
    write_results,
)
from jaxfid.report.folder import OutputFolder
from jaxfid.report.manifest import build_manifest, recording_spend
from jaxfid.report.painting import first_cases
from jaxfid.report.results import Results
from jaxfid.report.tables import with_levels
from jaxfid.runtime import devices
from jaxfid.scorers.remote.budget import Quote
from jaxfid.study.collecting import Collector
from jaxfid.study.fidelity import Comparison
from jaxfid.study.logged import Check, check_for, read_replies, reply_works, scores_text
from jaxfid.study.own_signals import OwnSignal, SpanTable, check_own
from jaxfid.study.planning import Planner, Work, require_traceable
from jaxfid.study.sources import ScorerSource, Source
from jaxfid.study.study import Study
from jaxfid.study.workspace import Model, Workspace

if TYPE_CHECKING:
    from jaxfid.paper.system_prompts.experiment import SystemPromptExperiment

log = logging.getLogger(__name__)

#: In budgets. A prompt with fewer segments is deleted whole, as a search would save little.
_LONG_PROMPT = 1.5


class Collected(NamedTuple):
    study: Study
    #: How the rounds went, if they could stop early.
    stopping: Stopping | None = None
    experiment: "SystemPromptExperiment | None" = None


class Run:
    """A Python caller may bring `records` in place of the task's rows, a `segmenter` and an
    `intervention`, and the functions and tables behind those `signals` that have no file.

    With `stored_only`, as in `command=compare`, the store is read and nothing is scored.
    """

    def __init__(
        self,
        workspace: Workspace,
        records: Iterable[Any] | None = None,
        segmenter: Segmenter | None = None,
        intervention: Intervention | None = None,
        signals: Sequence[OwnSignal] = (),
    ) -> None:
        self.workspace, self.settings = workspace, workspace.settings
        self._started = time.perf_counter()
        # A wrong name fails here, before any work.
        levels(self.settings)
        self.analyses = analyses.chosen(self.settings.analyses)
        #: Otherwise even those are left out that a study brings along unasked.
        self.makes_analyses = True
        workspace.require_keys_apart()
        self.planner = Planner(self.settings, workspace.presets, records, segmenter, intervention)
        brought = {signal.name: signal for signal in signals}
        signals = [brought.get(s.name) or SpanTable(s) for s in own_signals(self.settings.signals)]
        self.collector = Collector(workspace, _sources(workspace), self.planner, signals)
        #: The audit that `audit.earlier` names, by task.
        self._earlier: dict[str, Record] = {}

    def execute(
        self,
        out: OutputFolder | None = None,
        stored_only: bool = False,
        show: Callable[[Results], None] = lambda _: None,
    ) -> list[Results]:
        """All four stages. What fails after the first task is among the workspace's failures."""
        experiment = self.experiment(out, stored_only)
        if out:
            self._reserve(out, experiment)
        results: list[Results] = []
        with recording_spend(self.workspace.budget, out):
            for work in self.plan(stored_only):
                try:
                    collected = self.collect(work, stored_only, experiment)
                    result = self.analyse(*collected) if collected else None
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
        self.workspace.finish()
        return results

    def plan(self, stored_only: bool = False, may_call: bool = True) -> list[Work]:
        """Every task is read before any is scored, so that a mistake in the last shows at once."""
        extras = frozenset(analysis.extra for analysis in self.analyses if analysis.extra)
        works = []
        for work in self._read(may_call):
            work = replace(work, readout=replace(work.readout, extras=extras))
            self._check(work, stored_only)
            if folder := self.settings.audit.earlier:
                self._earlier[work.task.name] = read_record(folder, work.task.name)
            works.append(self.collector.as_stored(work) if stored_only else work)
        return works

    def assign(self, work: Work, jobs: Sequence[Job]) -> dict[Source, Sequence[Job]]:
        """What each model would score, in the order in which they do."""
        searcher, workspace = self.collector.searcher(work), self.workspace
        sources = [searcher.explained] if searcher else workspace.sources.values()
        working = (source for source in sources if source.name not in workspace.failures)
        return dict.fromkeys(sorted(working, key=lambda source: not source.local), jobs)

    def quote(self, works: Sequence[Work]) -> Quote:
        """Of all the models that are paid for. Needs neither a key nor the network."""
        quotes = (
            source.quote(jobs, work.readout)
            for work in works
            for source, jobs in self.assign(work, work.jobs).items()
        )
        return total([quote for quote in quotes if quote])

    def collect(
        self,
        work: Work,
        stored_only: bool = False,
        experiment: "SystemPromptExperiment | None" = None,
    ) -> Collected | None:
        """All models' scores, aligned. None on a host that only helps the leader to score.

        With `audit.until=settled`, rows are added in rounds until the audit's verdict is settled.
        """
        if self.settings.audit.until == "settled":
            return self._collect_in_rounds(work, stored_only)
        study = self.collector.collect(work, stored_only, experiment)
        return Collected(study, experiment=experiment) if study else None

    def analyse(
        self,
        study: Study,
        stopping: Stopping | None = None,
        experiment: "SystemPromptExperiment | None" = None,
    ) -> Results:
        if not self.makes_analyses:
            return Results(Comparison(study, None), [], None)
        earlier = self._earlier.get(study.task.name)
        results = analyse(study, self.analyses, self.settings, stopping, earlier)
        if results.verdict and self.settings.stand_in.enabled:
            entries, plugged_in = self.workspace.entries, list(self.planner.plugged_in)
            audit = results.comparison, results.verdict
            fit = partial(fit_stand_in, *audit, self.settings, entries, plugged_in)
            results = replace(results, fit_stand_in=fit)
        if experiment:
            findings, tables, summaries = experiment.results()
            findings = [*results.findings, *findings]
            results = replace(results, findings=findings, tables=tables, summaries=summaries)
        return results

    def write(self, out: OutputFolder, results: Sequence[Results]) -> None:
        write_results(out, results, self._manifest(results))

    def experiment(
        self, out: OutputFolder | None = None, stored_only: bool = False
    ) -> "SystemPromptExperiment | None":
        if not self.settings.system_prompts.enabled:
            return None
        # Most runs have no experiment, and need not wait for its modules.
        from jaxfid.paper.system_prompts.experiment import SystemPromptExperiment

        return SystemPromptExperiment(self.workspace, stored_only, out.write if out else None)

    def _read(self, may_call: bool) -> Iterator[Work]:
        for task in self.workspace.tasks():
            offers = (source.plan(task, self.planner) for source in self.collector.sources)
            yield next(filter(None, offers), None) or self.planner.read(task)

    def _reserve(self, out: OutputFolder, experiment: "SystemPromptExperiment | None") -> None:
        """Refuses a folder that cannot take this run's results, before anything is scored."""
        reserve_results(out, self.workspace)
        if experiment:
            out.reserve([*experiment.files, *figure_files(experiment.figures)])

    def _check(self, work: Work, stored_only: bool) -> None:
        """Refuses what could not work."""
        settings, names = self.settings, [*self.workspace.sources, *work.prescored]
        audit, target = settings.audit, settings.target
        if target is not None and target not in names:
            raise unknown("target", target, names)
        if target is not None and len(names) < 2:
            raise JaxfidError("An audit needs a candidate beside the target: add one to models.")
        check_models(settings, names)
        if target is None and (keys := audit.needing_a_target):
            raise JaxfidError(f"{listed(keys)} needs an audit. Name one of the models as target=.")
        if audit.same_label_bar and not work.task.labels:
            raise JaxfidError(f"audit.same_label_bar needs labels, and {work.task.name} has none.")
        if audit.until == "settled" and settings.system_prompts.enabled:
            raise JaxfidError(
                "The system-prompt experiment cannot stop early. Leave out audit.until=settled, "
                "and use task.limit to spend less."
            )
        require_traceable(self.workspace.signals, work)
        self.collector.searcher(work)
        if signals := self.collector.own_signals:
            check_own(signals, work.plan, self.collector.signal_context(work, stored_only))

    def _collect_in_rounds(self, work: Work, stored_only: bool) -> Collected | None:
        ids = work.plan.task.ids if work.plan else {}
        order, is_first = in_order(work.rows, ids, self.settings.audit.seed), True

        def study_of(rows: Sequence[int]) -> Study | None:
            nonlocal is_first
            try:
                study = self.collector.collect(work.with_only(rows), stored_only)
            except JaxfidError as error:
                if is_first or devices.several_hosts():
                    raise
                if stored_only:
                    raise Halted("not stored") from error
                if not self.workspace.failures:
                    self._give_up(work, error)
                raise Halted("failed") from error
            is_first = False
            return study

        study, stopping = until_settled(order, study_of, self.settings)
        if stopping and stopping.settled and (left := order[stopping.prompts :]):
            stopping = replace(stopping, saving=self._saving(work.with_only(left)))
        return Collected(study, stopping) if study else None

    def _saving(self, left: Work) -> Saving:
        """Of text that was never written, and of released scores, only the prompts are known."""
        if left.unwritten:
            return Saving()
        quote, variants = self.quote([left]), sum(len(job.variants) for job in left.jobs)
        return Saving(variants=variants or None, calls=quote.calls, usd=quote.usd)

    def _manifest(self, results: Sequence[Results]) -> dict[str, Any]:
        manifest = build_manifest(self.workspace, results, time.perf_counter() - self._started)
        return manifest | {"plugged_in": self.planner.plugged_in}

    def _give_up(self, work: Work, error: JaxfidError) -> None:
        self.workspace.failures[f"task={work.task.name}"] = JaxfidError(str(error))


class ExplainRun(Run):
    """Why the models said that. It ends in each reply's sources, and compares no models.

    Planning has a model write any reply that the log lacks.
    """

    def __init__(self, workspace: Workspace, **brought: Any) -> None:
        settings = workspace.settings
        if settings.target or settings.system_prompts.enabled or workspace.published:
            raise JaxfidError(
                "explain takes no target, no experiment and no released scores. Name the model to "
                "explain in models, or use command=run."
            )
        super().__init__(workspace, **brought)
        self.analyses, self.makes_analyses = [], False
        self._tasks: list[Task] = []

    def execute(self, *arguments: Any, **options: Any) -> list[Results]:
        """A lone model is loaded once, though it may write replies and then score several tasks."""
        is_lone = len(self.collector.sources) == 1
        with self.collector.models_kept_loaded() if is_lone else nullcontext():
            return super().execute(*arguments, **options)

    def view(self, results: Sequence[Results]) -> ExplanationView:
        logs = {task.settings.name: task.logs for task in self._tasks}
        return ExplanationView([result.study for result in results], logs, self._check_on_writer)

    def write(self, out: OutputFolder, results: Sequence[Results]) -> None:
        write_explanation(out, results, self.view(results), self._manifest(results))

    @cached_property
    def _check_on_writer(self) -> Check | None:
        """It is quoted by planning the very run that it stands for."""
        check = check_for(self.workspace, self._tasks)
        if check and check.settings:
            with suppress(JaxfidError):  # The command itself will say what that model cannot do.
                run = ExplainRun(Workspace(check.settings, self.workspace.presets))
                works = run.plan(may_call=False)
                event = works[0].task.event if len(works) == 1 else None
                check = check._replace(event=None if run.settings.task.event else event)
                check = check._replace(quote=run.quote(works))
        return check

    def _read(self, may_call: bool) -> Iterator[Work]:
        works, as_events = [], not all(map(scores_text, self.collector.sources))
        for task in self.workspace.tasks():
            if task.names_a_readout:
                works.append(self.planner.read(task))
            else:
                replies = read_replies(self.planner, task, partial(self._author, may_call))
                works += reply_works(replies, self.planner, as_events)
        if self.settings.ablation.method == "auto":
            works = self._cut_for(self._method(works), works)
        self._tasks = [work.plan.task for work in works if work.plan]
        return iter(works)

    def _cut_for(self, method: str, works: Sequence[Work]) -> list[Work]:
        settings = replace(self.settings, ablation=replace(self.settings.ablation, method=method))
        self.planner = replace(self.planner, settings=settings)
        self.collector = replace(self.collector, planner=self.planner)
        return [replace(work, plan=self.planner.cut(work.plan.task)) for work in works if work.plan]

    def _author(self, may_call: bool) -> ScorerSource:
        if not may_call:
            raise JaxfidError(
                "Some rows have no logged reply, so the work depends on what a model would write. "
                "To check it now, say what to explain, such as task.event=calls:TOOL."
            )
        first = self.collector.sources[0]
        return first if isinstance(first, ScorerSource) else self.workspace.author(first.name)

    def _method(self, works: Sequence[Work]) -> str:
        """A search, if one is possible and deleting every segment would take much longer."""
        ablation, is_lone = self.settings.ablation, len(self.collector.sources) == 1
        counts = (work.plan.segments["row"].value_counts() for work in works if work.plan)
        is_long = any((count > _LONG_PROMPT * ablation.budget).any() for count in counts)
        is_barred = ablation.sample or self.settings.signals or devices.several_hosts()
        return "search" if is_long and is_lone and not is_barred else "leave_one_out"

    def _reserve(self, out: OutputFolder, experiment: "SystemPromptExperiment | None") -> None:
        reserve_explanation(out, self.workspace)


class ApplyRun(Run):
    """A stand-in explains new rows: its candidates score them, and the target is asked once.

    `given` has the rows, and the target if it is to be called. `named` are the models that the
    user gave. Without a `predictor`, it and they are read from the settings.
    """

    def __init__(
        self,
        given: Workspace,
        predictor: Predictor | None = None,
        named: Mapping[str, Model] | None = None,
        **brought: Any,
    ) -> None:
        settings = given.settings
        if predictor is None:
            predictor, settings = _as_audited(given)
            # The default models are nobody's choice, and must not take the place of the audit's.
            entries = given.entries if settings.models != Settings().models else {}
            named = {name: asdict(entry) for name, entry in entries.items()}
        self.predictor, self._named = predictor, named or {}
        settings = settings_for(predictor, settings)
        candidates = self._workspace(given, settings, predictor.layout.signals)
        self._require_target(settings.target)
        super().__init__(candidates, **brought)
        self._caller = None
        if target := settings.target:
            self._caller = Run(self._workspace(given, replace(settings, signals=[]), [target]))
        for kind in ("segmenter", "intervention"):
            if (kind in predictor.recipe.plugged_in) != (kind in self.planner.plugged_in):
                had = "had no" if kind in self.planner.plugged_in else "had its own"
                raise JaxfidError(
                    f"The audit {had} {kind}. Give jaxfid.apply the same as the audit."
                )

    def assign(self, work: Work, jobs: Sequence[Job]) -> dict[Source, Sequence[Job]]:
        unedited = [Job(job.prompt) for job in jobs]
        called = self._caller.assign(work, unedited) if self._caller else {}
        return super().assign(work, jobs) | called

    def estimates(self) -> Estimates | None:
        """None on a host that only helps the leader to score."""
        predictor, notes = self.predictor, []
        workspaces = [run.workspace for run in (self, self._caller) if run]
        for workspace in workspaces:
            require_same_weights(predictor, workspace.entries, workspace.store)
        (work,) = self.plan()
        task = work.task
        if 0 in predictor.fits and task.objective.pairwise:
            raise JaxfidError(
                "The audited rows had two options, and these have more. Audit such rows."
            )
        if work.unwritten and predictor.target in (task.response_model, task.reasoning_model):
            text = f"{predictor.target} wrote text for these rows, which takes calls of its own."
            notes.append(Note("target_wrote_text", text))
        work = self.collector.generate(work)
        study = _scored(self, work)
        called = _scored(self._caller, _unedited(work, study)) if self._caller else None
        for workspace in workspaces:
            workspace.finish()
        return Estimates.of(estimate(predictor, study, called), notes) if study else None

    def _workspace(self, given: Workspace, settings: Settings, names: Iterable[str]) -> Workspace:
        # A model that writes the reasoning or the response may have settings of its own.
        writers = settings.task.response_model, settings.task.reasoning_model
        authors = [model for name, model in self._named.items() if name in writers]
        models = [self._model(name) for name in names]
        workspace = Workspace(
            replace(settings, target=None), given.presets, models, authors, given.budget
        )
        if workspace.published:
            raise JaxfidError(
                f"{listed(list(workspace.published))} holds released scores, and cannot score new "
                "rows. Leave it out as the target, or fit the stand-in to other stand_in.models."
            )
        return workspace

    def _model(self, name: str) -> Model:
        if model := self._named.get(name) or self.predictor.recipe.entry(name):
            return model
        if name == self.predictor.target or name.startswith("published:"):
            return name
        raise JaxfidError(
            f"The stand-in needs {name}, and its file holds no server's address and no function. "
            "Name it in models, as the audit did."
        )

    def _require_target(self, named: str | None) -> None:
        target = self.predictor.target
        if named and named != target:
            raise JaxfidError(
                f"This stand-in is for {target}, not {named}. Name that as the target, or no "
                "target to make no call."
            )
        if not named and 0 not in self.predictor.fits:
            raise JaxfidError(
                "This stand-in explains the label that the target chooses, so it needs one call "
                f"to the target for each prompt. Name {target} as the target."
            )


def make_run(workspace: Workspace, **brought: Any) -> Run:
    """Of the kind that `command` names."""
    kinds: dict[str, type[Run]] = {"explain": ExplainRun, "apply": ApplyRun}
    return kinds.get(workspace.settings.command, Run)(workspace, **brought)


def total(quotes: Sequence[Quote]) -> Quote:
    """It has dollars only if every part has."""
    names = ["calls", "cached", "input_tokens", "output_tokens"]
    if quotes and all(quote.usd is not None for quote in quotes):
        names += ["usd", "most_usd"]
    sums: dict[str, Any] = {name: sum(getattr(quote, name) for quote in quotes) for name in names}
    return replace(Quote(0, 0, 0, 0, None), **sums)


def analyse(
    study: Study,
    chosen: Sequence[Analysis],
    settings: Settings,
    stopping: Stopping | None = None,
    earlier: Record | None = None,
) -> Results:
    comparison, target = Comparison(study, settings.target), settings.target
    verdict = None
    if target and is_audit(study, target):
        verdict = judge(comparison, target, settings, stopping, earlier)
    cases = verdict.worst if verdict else first_cases(study, settings.audit.examples)
    findings = [analysis.run(comparison) for analysis in analyses.due(chosen, study)]
    findings = [with_levels(finding, verdict) for finding in findings] if verdict else findings
    return Results(comparison, findings, verdict, cases)


def _sources(workspace: Workspace) -> list[Source]:
    sources = list(workspace.sources.values())
    if workspace.published:
        from jaxfid.paper.released.source import ReleasedSource  # No other run enters that code.

        sources.append(ReleasedSource(workspace))
    return sources


# Around a stand-in's run


def doubts_about(estimates: Estimates) -> list[str]:
    rows = [f"row {row} ({reason})" for row, reason in estimates.skipped.items()]
    return [*estimates.notes, *([f"Left out: {listed(rows)}."] if rows else [])]


def _as_audited(given: Workspace) -> tuple[Predictor, Settings]:
    """Rows with no wording of their own take the audit's."""
    settings, task = given.settings, given.settings.task
    if not settings.stand_in.path:
        raise JaxfidError("Name the audit whose stand-in to use: stand_in.path=FOLDER.")
    predictor = Predictor.load(settings.stand_in.path)
    for doubt in audit_notes(predictor):
        log.warning("Warning: %s", doubt)
    if task_wording(task) not in map(task_wording, (given.presets.task("reviews"), TaskSettings())):
        return predictor, settings
    if not (task.path or task.dataset):
        raise JaxfidError("Name the rows to explain: task.path=FILE.")
    return predictor, replace(settings, task=audited_task(predictor, task))


def _scored(run: Run, work: Work) -> Study | None:
    study = run.collector.collect(work)
    run.workspace.raise_failures()
    if study:
        study.require_log_odds()
    return study


def _unedited(work: Work, study: Study | None) -> Work:
    """The same prompts with no ablations, less those that the candidates could not take."""
    plan = work.plan
    assert plan is not None
    if study is not None and not devices.several_hosts():
        plan = plan.without(study.skipped)
    return replace(work, plan=make_plan(plan.task, AblationSettings(unit="none")))
