"""Reads a task, and refuses what could not work, before anything is scored."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxfid.auditing.record import Record, read_record
from jaxfid.config.settings import Settings, TaskSettings
from jaxfid.core import Extra, Job, Readout
from jaxfid.core.errors import JaxfidError, listed, unknown
from jaxfid.data.plan import Intervention, Plan, make_plan
from jaxfid.data.segments import Segmenter
from jaxfid.data.tasks import Task, load_task, readout_of
from jaxfid.paper.released import join
from jaxfid.paper.released.prompts import has_text, rebuilt_plan
from jaxfid.paper.released.read import Released
from jaxfid.standin.trial import check_models
from jaxfid.study.measuring import require_traceable
from jaxfid.study.scope import beyond_the_release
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

    def give_up(self, workspace: Workspace, error: JaxfidError) -> None:
        """The run goes on, and fails at its end."""
        workspace.scoring.failures[f"task={self.task.name}"] = JaxfidError(str(error))


@dataclass(frozen=True)
class Planner:
    """The last three are a Python caller's own, as in `Pipeline`."""

    workspace: Workspace
    records: Iterable[Any] | None
    segmenter: Segmenter | None
    intervention: Intervention | None

    @property
    def settings(self) -> Settings:
        return self.workspace.settings

    def work_of(self, task: TaskSettings, extras: frozenset[Extra]) -> Work:
        """`extras` are what the analyses ask of the models."""
        releases, loaded = self._releases(task), None
        if has_text(releases):
            plan = self._rebuilt(task, releases)
        else:
            loaded = self._loaded(task)
            plan = self.plan_of(loaded) if loaded else None
        self._check_target(releases)
        if plan:
            join.check_rows(plan, releases)
        settings = plan.task.settings if plan else task
        unwritten = loaded if loaded and loaded.unwritten else None
        readout = replace(readout_of(settings), extras=extras)
        self._check_audit(settings)
        require_traceable(self.workspace.scoring.signals, plan.jobs if plan else [], readout)
        folder = self.settings.audit.earlier
        earlier = read_record(folder, settings.name) if folder else None
        return Work(settings, readout, plan, releases, unwritten, earlier)

    def plan_of(self, task: Task) -> Plan:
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

    def plans_over_time(self, plan: Plan) -> Iterator[Plan]:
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
