"""Everything that one run shares: its settings, models, store and budget."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from jaxfid import devices
from jaxfid.config.presets import Presets
from jaxfid.config.settings import ModelSettings, Settings, TaskSettings
from jaxfid.data.plan import Intervention, Plan, make_plan
from jaxfid.data.segmenters import Segmenter
from jaxfid.data.tasks import load_task, readout_of
from jaxfid.errors import JaxfidError, listed, unknown
from jaxfid.records import Extra, Job, Readout, Scorer, digest
from jaxfid.released import join as released
from jaxfid.released.read import PREFIX, Release, Released
from jaxfid.scorers import api_of, make_scorer, provider_of
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.remote import Budget
from jaxfid.store.store import Shelf, Store
from jaxfid.study.assemble import assemble
from jaxfid.study.scoring import Scoring
from jaxfid.study.study import Study

Model = str | Mapping[str, Any] | Scorer


class Workspace:
    def __init__(
        self, settings: Settings, presets: Presets | None = None, models: Sequence[Model] = ()
    ) -> None:
        self.settings, self.presets = settings, presets or Presets()
        self.store, self.budget = Store(settings.store), Budget(settings.budget)
        self.scoring = Scoring(self.store)
        self.models = [
            entry if isinstance(entry, Scorer) else self.presets.model(entry)
            for entry in models or settings.models
        ]
        names = [model.name for model in self.models]
        if not names:
            raise JaxfidError("Name one or more models, such as models=[smollm2-135m-instruct].")
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise JaxfidError(f"{listed(repeated)} stands twice in models. Remove or rename one.")
        self._published = [
            m for m in self.models if isinstance(m, ModelSettings) and provider_of(m) == "published"
        ]
        self._own = [model for model in self.models if model not in self._published]

    @cached_property
    def scorers(self) -> list[Scorer]:
        """Every model but the released ones."""
        return [
            make_scorer(model, self.settings, self.store, self.budget)
            if isinstance(model, ModelSettings)
            else model
            for model in self._own
        ]

    def tasks(self) -> list[TaskSettings]:
        """`task`, or each of `tasks` under the same row limit."""
        task, default = self.settings.task, self.presets.task("reviews")
        if not self.settings.tasks:
            if task.path and task.system == default.system and task.labels != default.labels:
                raise JaxfidError(
                    "Your rows would get the default task's system prompt, which asks for a "
                    "review's sentiment. Add task=custom."
                )
            return [task]
        if replace(task, limit=None) != default:
            raise JaxfidError(
                "With `tasks`, as in +experiment=paper, only task.limit applies. Put other changes "
                "in a task's own YAML file, or choose among the tasks with tasks=[...]."
            )
        tasks = [self.presets.task(name, limit=task.limit) for name in self.settings.tasks]
        if len({one.name for one in tasks}) < len(tasks):
            raise JaxfidError("Two of `tasks` have the same name. Give each its own `name:`.")
        return tasks

    def plan(
        self,
        task: TaskSettings,
        records: Iterable[Any] | None = None,
        segmenter: Segmenter | None = None,
        intervention: Intervention | None = None,
    ) -> Plan | None:
        """None where released scores alone are compared, which needs no data set."""
        settings = self.settings
        if self._published:
            reason = released.mismatch(task, settings.ablation)
            if segmenter or intervention:
                reason = "the authors' segments were cut and deleted by their own rules"
            wants_text = settings.ablation.rules == "published" and reason is None
            if not self._own and not wants_text:
                return None
            if reason:
                raise JaxfidError(f"Cannot compare new scores with the released ones: {reason}.")
        loaded = load_task(task, records, settings.audit.by)
        return make_plan(loaded, settings.ablation, segmenter, intervention)

    def releases(self, task: TaskSettings) -> dict[str, Released]:
        if not self._published:
            return {}
        release = Release(self.settings.published.path, task.name, self.settings.ablation.unit)
        found = {}
        for model in self._published:
            name = model.id.removeprefix(PREFIX)
            names = {PREFIX + one: one for one in release.names()}
            for key, one in (names if name == "all" else {model.name: name}).items():
                found[key] = release.read(one, readout_of(task))
        return found

    def check_target(self, releases: Mapping[str, Released]) -> None:
        target = self.settings.target
        names = [*(model.name for model in self._own), *releases]
        if target is not None and target not in names:
            raise unknown("target", target, names)
        if target is not None and len(names) < 2:
            raise JaxfidError("An audit needs a candidate beside the target: add one to models.")

    def shelves(self, jobs: Sequence[Job], readout: Readout) -> dict[str, Shelf]:
        """Scores what is missing, unless the command reads stored scores only."""
        if self.settings.command in ("compare", "export"):
            return {model.name: self._recalled(model, readout) for model in self._own}
        # Every host runs the local models in step; the leader alone calls an API.
        scorers = [s for s in self.scorers if devices.is_leader() or isinstance(s, LocalScorer)]
        shelves = self.scoring.fill_all(scorers, jobs, readout)
        if scorers and not shelves:
            self.raise_failures()
        for model, scorer in zip(self._own, self.scorers, strict=True):
            if model.name in shelves and devices.is_leader():
                for dtype in {None, getattr(scorer, "dtype", None)}:
                    self.store.remember(self._alias(model, dtype), readout, shelves[model.name])
        return {model.name: shelves[model.name] for model in self._own if model.name in shelves}

    def study(
        self, task: TaskSettings, plan: Plan | None, extras: frozenset[Extra] = frozenset()
    ) -> Study:
        settings, releases = self.settings, self.releases(task)
        self.check_target(releases)
        if plan is None:
            study = released.bare_study(settings, task, releases)
        else:
            released.check_rows(plan, releases)
            readout = replace(readout_of(task), extras=extras)
            shelves = self.shelves(plan.jobs, readout)
            study = self.assemble(plan, shelves, readout)
        return released.with_released(study, releases) if releases else study

    def assemble(self, plan: Plan, shelves: Mapping[str, Shelf], readout: Readout) -> Study:
        """What the settings now say of a model's family and size outranks what was stored."""
        study = assemble(plan, shelves, readout, self.settings.bootstrap, self.settings.audit.by)
        for model in self._own:
            if isinstance(model, ModelSettings) and (scores := study.models.get(model.name)):
                stated = {
                    key: getattr(model, key) for key in ("family", "open_weights", "parameters")
                }
                info = replace(scores.info, **{k: v for k, v in stated.items() if v is not None})
                study.models[model.name] = replace(scores, info=info)
        return study

    def follow(self, plan: Plan | None, extras: frozenset[Extra]) -> None:
        """What a host other than the leader does in place of `study`."""
        if plan is not None:
            self.shelves(plan.jobs, replace(readout_of(plan.task.settings), extras=extras))

    def raise_failures(self) -> None:
        if failures := self.scoring.failures:
            raise JaxfidError("\n".join(f"{name}: {error}" for name, error in failures.items()))

    def _alias(self, model: ModelSettings | Scorer, dtype: str | None) -> dict[str, Any]:
        """The settings that change a model's numbers, and that are known without the model."""
        if not isinstance(model, ModelSettings):
            return {"name": model.name}
        options: dict[str, Any]
        if provider_of(model) == "local":
            options = {"revision": model.revision, "template": model.template, "dtype": dtype}
        else:
            api = api_of(model, self.settings)
            options = {
                "top_k": api.top_k,
                "continuation": api.continuation,
                "extra": digest(api.extra),
            }
        return {"name": model.name, "id": model.id, **options}

    def _recalled(self, model: ModelSettings | Scorer, readout: Readout) -> Shelf:
        if shelf := self.store.recall(self._alias(model, self.settings.dtype), readout):
            return shelf
        raise JaxfidError(
            f"The store {self.store.root} has no scores of {model.name} with these labels and "
            "model settings. Score it with command=run, or check store=."
        )
