"""Reads a task and cuts it into the variants to score, before anything is scored."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxfid.config.presets import Presets
from jaxfid.config.settings import AblationSettings, Settings, TaskSettings
from jaxfid.core import Job, Readout, Signal
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.plan import Intervention, Plan, make_plan
from jaxfid.data.segments import Segmenter
from jaxfid.data.tasks import Task, load_task, task_readout
from jaxfid.signals import traced_among
from jaxfid.signals.gradients import PATCHING
from jaxfid.study.study import Study

_CONVERSATION_KEYS = (
    *("messages", "turns", "prefill", "options", "reply_field", "event"),
    *("response", "response_model", "reasoning", "reasoning_model"),
)


@dataclass(frozen=True)
class Work:
    """One task, ready to be scored."""

    task: TaskSettings
    readout: Readout
    #: None where a source holds scores without their text. `rows_only` then has the rows.
    plan: Plan | None
    rows_only: Study | None = None
    #: The task as it was read, for as long as a model has yet to write a part of it.
    unwritten: Task | None = None
    #: The models whose scores a source holds already, with the number of their prompts.
    prescored: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def planned(cls, plan: Plan, unwritten: Task | None = None) -> "Work":
        return cls(plan.task.settings, task_readout(plan.task.settings), plan, unwritten=unwritten)

    @property
    def jobs(self) -> list[Job]:
        return self.plan.jobs if self.plan else []

    @property
    def rows(self) -> list[int]:
        if self.rows_only:
            return list(self.rows_only.answers)
        return list(self.plan.task.prompts) if self.plan else []

    def with_only(self, rows: Collection[int]) -> "Work":
        """The other rows are not skipped for any fault, and so go unmentioned."""
        others = dict.fromkeys(set(self.rows) - set(rows), "")
        if study := self.rows_only:
            answers = {row: answer for row, answer in study.answers.items() if row not in others}
            return replace(self, rows_only=replace(study, answers=answers))
        assert self.plan is not None
        plan = self.plan.without(others)
        plan = replace(plan, task=replace(plan.task, skipped=self.plan.task.skipped))
        unwritten = self.unwritten and replace(self.unwritten, prompts=plan.task.prompts)
        return replace(self, plan=plan, unwritten=unwritten)


@dataclass(frozen=True)
class Planner:
    """A Python caller may bring `records` in place of the task's rows, and rules of their own."""

    settings: Settings
    presets: Presets
    records: Iterable[Any] | None = None
    segmenter: Segmenter | None = None
    intervention: Intervention | None = None

    def read(self, settings: TaskSettings) -> Work:
        by, unit = self.settings.audit.by, self.settings.ablation.unit
        task = load_task(settings, self.records, by, self.presets, unit=unit)
        return Work.planned(self.cut(task), task if task.unwritten else None)

    def cut(self, task: Task) -> Plan:
        return make_plan(task, self.settings.ablation, self.segmenter, self.intervention)

    @property
    def plugged_in(self) -> dict[str, str]:
        """The names of the caller's own segmenter and intervention."""
        functions = {"segmenter": self.segmenter, "intervention": self.intervention}
        return {
            kind: getattr(function, "__name__", type(function).__name__)
            for kind, function in functions.items()
            if function
        }


def require_traceable(signals: Sequence[Signal], work: Work) -> None:
    """A gradient or a patch is of the very readout that the run reports, or it is refused."""
    if not (names := [signal.name for signal in traced_among(signals)]):
        return
    if not (objective := work.task.objective).traceable:
        raise JaxfidError(
            f"{listed(names)} cannot follow task.readout={objective.name}, whose label is known "
            "only once all models are scored. Use two fixed labels, or take that out of signals."
        )
    if work.readout.by_token and PATCHING in signals:
        raise JaxfidError(
            "patching needs one readout position, and a response is read at every token. "
            "Take it out of signals."
        )
    if any(isinstance(edit, tuple) for job in work.jobs for edit in job.edits):
        raise JaxfidError(
            f"{listed(names)} needs each segment deleted alone, which ablation.method=subsets "
            "does not do. Use leave_one_out, or take that out of signals."
        )


def require_countable(model: str, ablation: AblationSettings) -> None:
    """For a model that gives only text."""
    if ablation.method == "subsets":
        raise JaxfidError(
            f"ablation.method=subsets needs log-probabilities, and {model} gives only text. Set "
            "ablation.method=leave_one_out or search."
        )


def beyond_one_prompt(task: TaskSettings) -> list[str]:
    """The keys that make a task more than a system message, a user message and fixed labels."""
    return [f"task.{key}" for key in _CONVERSATION_KEYS if getattr(task, key)]


def beyond_the_release(task: TaskSettings, ablation: AblationSettings) -> list[str]:
    """The keys that go beyond the paper's kind of task, for the parts that know no other."""
    used = {
        f"task.readout={task.readout}": task.readout not in ("labels", "first_two", "last_word"),
        f"ablation.unit={ablation.unit}": ablation.unit not in ("sentence", "word", "none"),
        f"ablation.scope={ablation.scope}": ablation.scope not in ("user", "system", "all"),
        "ablation.fields": bool(ablation.fields),
        f"ablation.method={ablation.method}": ablation.method != "leave_one_out",
    }
    return [*beyond_one_prompt(task), *(key for key, is_used in used.items() if is_used)]
