"""Everything that one run shares: its settings, models, store and budget."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from jaxfid import devices
from jaxfid.errors import JaxfidError, listed, unknown
from jaxfid.presets import Presets
from jaxfid.records import Extra, Job, Readout, Scorer
from jaxfid.scorers import make_scorer, provider_of
from jaxfid.scorers.local import LocalScorer
from jaxfid.scorers.published import PREFIX, Release, Released
from jaxfid.scorers.remote import Budget
from jaxfid.settings import ModelSettings, Settings, TaskSettings
from jaxfid.store.store import Shelf, Store
from jaxfid.study import released
from jaxfid.study.assemble import assemble
from jaxfid.study.scoring import Scoring
from jaxfid.study.study import Study
from jaxfid.text.plan import Intervention, Plan, make_plan
from jaxfid.text.segmenters import Segmenter
from jaxfid.text.tasks import load_task, readout_of

Model = str | Mapping[str, Any] | Scorer


class Workspace:
    def __init__(
        self, settings: Settings, presets: Presets | None = None, models: Sequence[Model] = ()
    ) -> None:
        self.settings, self.presets = settings, presets or Presets()
        self.store, self.budget = Store(settings.store), Budget(settings.budget)
        self.scoring = Scoring(self.store, settings.dtype)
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
        task = self.settings.task
        return [self.presets.task(name, limit=task.limit) for name in self.settings.tasks] or [task]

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
        settings = self.settings
        if settings.command in ("compare", "export"):
            return {
                model.name: self.store.last_shelf(model.name, readout, settings.dtype)
                for model in self._own
            }
        # Every host runs the local models in step; the leader alone calls an API.
        scorers = [s for s in self.scorers if devices.is_leader() or isinstance(s, LocalScorer)]
        shelves = self.scoring.fill_all(scorers, jobs, readout)
        if scorers and not shelves:
            self.raise_failures()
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
            study = assemble(plan, shelves, readout, settings.bootstrap, settings.audit.by)
        return released.with_released(study, releases) if releases else study

    def follow(self, plan: Plan | None, extras: frozenset[Extra]) -> None:
        """What a host other than the leader does in place of `study`."""
        if plan is not None:
            self.shelves(plan.jobs, replace(readout_of(plan.task.settings), extras=extras))

    def raise_failures(self) -> None:
        if failures := self.scoring.failures:
            raise JaxfidError("\n".join(f"{name}: {error}" for name, error in failures.items()))
