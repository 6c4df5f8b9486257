"""From planned work to a study: generate, score, assemble."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from typing import Protocol

from jaxfid.config.settings import Settings
from jaxfid.core import Generated, Job, Readout
from jaxfid.core.conversation import Continuation
from jaxfid.core.errors import JaxfidError
from jaxfid.core.scorer import ServerFailure, score_keys
from jaxfid.data.plan import Plan
from jaxfid.data.tasks import Task
from jaxfid.runtime import devices
from jaxfid.store.store import ScoreCache
from jaxfid.study.assemble import assemble
from jaxfid.study.earlier import as_stored
from jaxfid.study.notes import given_by_none
from jaxfid.study.own_signals import OwnSignal, SignalContext, with_own
from jaxfid.study.planning import Planner, Work
from jaxfid.study.search import Searcher
from jaxfid.study.sources import ScorerSource, Source
from jaxfid.study.study import Study
from jaxfid.study.workspace import Workspace


class Experiment(Protocol):
    """Scores a task under several plans at once, so that they share their prefixes."""

    def jobs(self, baseline: Plan) -> list[Job]: ...

    def assemble(self, study_of: Callable[[Plan], Study]) -> Study:
        """Gives the baseline's study."""


@dataclass(frozen=True)
class Collector:
    """Every method may be called again and again: it scores only the variants that the store lacks.

    With `stored_only`, nothing is scored or written, and no model is loaded or called.
    """

    workspace: Workspace
    sources: Sequence[Source]
    planner: Planner
    own_signals: Sequence[OwnSignal] = ()

    def collect(
        self, work: Work, stored_only: bool = False, experiment: Experiment | None = None
    ) -> Study | None:
        """None on a host that only helps the leader to score."""
        if work.unwritten:
            work = self.generate(work, stored_only)
            work = self.as_stored(work) if stored_only else work
        if searcher := self.searcher(work, stored_only):
            # A model that only proposes is no part of the study, so nothing is compared.
            plan, cache, notes = searcher.run()
            name = searcher.explained.name
            study = self._assemble(replace(work, plan=plan), {name: cache}, stored_only)
            return replace(study, notes=[*study.notes, *(note.about(name) for note in notes)])
        jobs = experiment.jobs(work.plan) if experiment and work.plan else work.jobs
        caches = (self.stored if stored_only else self.score)(jobs, work.readout)
        if not devices.is_leader():
            return None

        def study_of(plan: Plan | None) -> Study:
            return self._assemble(replace(work, plan=plan), caches, stored_only)

        return experiment.assemble(study_of) if experiment else study_of(work.plan)

    def searcher(self, work: Work, stored_only: bool = False) -> Searcher | None:
        """Under `ablation.method=search`. Raises if this run could not use one."""
        settings = self.workspace.settings
        if not (work.plan and work.plan.ablation.method == "search"):
            return None
        analyses = set(settings.analyses) - set(Settings().analyses)
        if settings.target or analyses or settings.system_prompts.enabled or work.prescored:
            raise JaxfidError(
                "ablation.method=search picks segments by their effect on one model, so fidelity "
                "on them would mislead. Use leave_one_out, with ablation.sample to spend less. To "
                "explain one model, name it in models, with no target, analyses or experiment."
            )
        return Searcher(self.sources, work.plan, work.readout, stored_only)

    @contextmanager
    def models_kept_loaded(self) -> Iterator[None]:
        """For work that comes in rounds. Otherwise each model is freed once it has scored."""
        with ExitStack() as stack:
            for source in self.sources:
                stack.enter_context(source.kept_loaded())
            yield

    def generate(self, work: Work, stored_only: bool = False) -> Work:
        """With any reasoning and responses that a model writes, and a plan that covers them."""
        if (task := work.unwritten) is None:
            return work
        if not stored_only:  # No text is paid for that a model could never score.
            for source in self.sources:
                source.require_possible(work)
        while job := task.unwritten:
            author = self.workspace.author(job.model)
            write = author.stored_replies if stored_only else author.write
            replies = write(list(job.prompts.values()), job.max_tokens)
            by_row = dict(zip(job.prompts, replies, strict=True))
            task = _with_replies(task, by_row, f"{job.model} wrote no {job.kind}")
        return replace(work, plan=self.planner.cut(task), unwritten=None)

    def score(self, jobs: Sequence[Job], readout: Readout) -> dict[str, ScoreCache]:
        """Scores what is missing, a model at a time. One that fails is noted and left out."""
        if not jobs:
            return {}
        workspace = self.workspace
        # Local models go first: a prompt that is too long for one is then never paid for.
        # Every host runs them in step, and the leader alone runs the others.
        ready = [
            (source, cache)
            for source in sorted(self.sources, key=lambda source: not source.local)
            if source.name not in workspace.failures and (source.local or devices.is_leader())
            if (cache := source.cache(jobs, readout))
        ]
        if devices.several_hosts():
            local = [cache.folder.name for source, cache in ready if source.local]
            devices.require_same([local, score_keys(jobs)], "their models or their rows")
        with ExitStack() as stack:
            for source, _ in ready:
                stack.callback(source.close)
            for source, cache in ready:
                try:
                    source.prepare(cache, jobs, readout)
                except ServerFailure as error:  # Any other error is the user's to mend first.
                    workspace.give_up(source, error)
            for source, cache in ready:
                if source.name not in workspace.failures:
                    jobs = self._score_with(source, cache, jobs, readout)
        names = [name for name in workspace.names if name not in workspace.failures]
        if not names:
            workspace.raise_failures()
        filled = {source.name: cache for source, cache in ready}
        return {name: filled[name] for name in names if name in filled}

    def stored(self, jobs: Sequence[Job], readout: Readout) -> dict[str, ScoreCache]:
        caches = {source.name: source.stored(jobs, readout) for source in self.sources}
        return {name: cache for name, cache in caches.items() if cache}

    def as_stored(self, work: Work) -> Work:
        """With the rows and segments of an earlier version, if the store holds only those."""
        columns, readout = self.workspace.settings.audit.by, work.readout
        return as_stored(work, columns, lambda jobs: list(self.stored(jobs, readout).values()))

    def signal_context(self, work: Work, stored_only: bool) -> SignalContext:
        sources, settings = self.workspace.sources, self.workspace.settings
        scoring = {name: s for name, s in sources.items() if isinstance(s, ScorerSource)}
        models, several_tasks = [*sources, *work.prescored], len(settings.tasks) > 1
        return SignalContext(models, {} if stored_only else scoring, settings.target, several_tasks)

    def _score_with(
        self, source: Source, cache: ScoreCache, jobs: Sequence[Job], readout: Readout
    ) -> Sequence[Job]:
        """Returns the jobs that are left for the next model: those that were not too long."""
        try:
            with closing(source):
                source.score(cache, jobs, readout)
        except JaxfidError as error:
            if devices.several_hosts() and source.local:
                raise  # The other hosts are still inside this model's programs.
            self.workspace.give_up(source, error)
            return jobs
        fit = cache.read([job.prompt.key() for job in jobs]).status != "too_long"
        return list(compress(jobs, devices.leaders(fit) if source.local else fit))

    def _assemble(self, work: Work, caches: Mapping[str, ScoreCache], stored_only: bool) -> Study:
        study = work.rows_only or assemble(work, caches, self.workspace, stored_only)
        for source in self.sources:
            study = source.joined(study)
        absent = given_by_none(study.signals, study.models.values())
        study = replace(study, notes=[*study.notes, *absent])
        if self.own_signals and work.plan:
            context = self.signal_context(work, stored_only)
            return with_own(study, self.own_signals, work.plan, context)
        return study


def _with_replies(task: Task, replies: Mapping[int, Generated], lack: str) -> Task:
    """A row that got no reply is left out, with the reason."""
    texts, reasons = {}, {}
    for row, reply in replies.items():
        if reply.status == "ok":
            texts[row] = Continuation(reply.text)
        else:
            reasons[row] = f"{lack}: {reply.note or reply.status}"
    cut_short = {row for row in texts if replies[row].cut_short}
    return task.with_written(texts, cut_short=cut_short, reasons=reasons)
