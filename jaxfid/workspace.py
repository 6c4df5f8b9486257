"""Everything that one run shares: its settings, models, store and budget."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jaxfid import signals
from jaxfid.config.api import API_PROVIDERS, ApiSettings, overlaid
from jaxfid.config.model import WITH_WEIGHTS, ModelSettings, expanded, place_in_training
from jaxfid.config.presets import Presets
from jaxfid.config.settings import Settings, TaskSettings
from jaxfid.config.validation import validated
from jaxfid.core import Job, ModelInfo, Readout, Scorer
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.tasks import readout_of
from jaxfid.paper.released.read import PREFIX, Release, Released
from jaxfid.runtime import devices
from jaxfid.scorers.borrowed import Borrowed
from jaxfid.scorers.remote import Budget
from jaxfid.scorers.remote.address import Address
from jaxfid.store.store import Shelf, Store
from jaxfid.study import periods
from jaxfid.study.scoring import Scoring, is_local

if TYPE_CHECKING:
    from jaxfid.scorers.hf.from_files import HfScorer
    from jaxfid.scorers.local.scorer import LocalScorer
    from jaxfid.scorers.remote import RemoteScorer

Model = str | Mapping[str, Any] | Scorer

#: What the presets and the released scores call an architecture, by its name up to any number.
_FAMILIES = {name: name for name in ("gemma", "llama", "mistral", "olmo", "phi", "qwen", "smollm")}
_FAMILIES |= {"ministral": "mistral", "gpt_neox": "pythia", "gpt_oss": "gpt-oss"}


class Workspace:
    """A model is an entry of `models`, or a scorer that the caller brings.

    `authors` are brought only to write responses or reasoning.
    """

    def __init__(
        self,
        settings: Settings,
        presets: Presets | None = None,
        models: Sequence[Model] = (),
        authors: Sequence[Scorer] = (),
    ) -> None:
        self.settings, self.presets = settings, presets or Presets()
        self.store, self.budget = Store(settings.store), Budget(settings.budget)
        self.scoring = Scoring(self.store, signals.chosen(settings))
        self.names: list[str] = []
        self.entries: dict[str, ModelSettings] = {}
        self._brought: dict[str, Scorer] = {author.name: author for author in authors}
        for model in models or settings.models:
            if isinstance(model, Scorer):
                self._brought[model.name] = model
                self.names.append(model.name)
                if isinstance(model, Borrowed) and model.entry:
                    self.entries[model.name] = self._as_named(model.entry)
            else:
                for entry in expanded(self.presets.model(model)):
                    self.entries[entry.name] = entry
                    self._brought.pop(entry.name, None)
                    self.names.append(entry.name)
        if not self.names:
            raise JaxfidError("Name one or more models, such as models=[smollm2-135m-instruct].")
        if repeated := sorted({name for name in self.names if self.names.count(name) > 1}):
            raise JaxfidError(f"{listed(repeated)} stands twice in models. Remove or rename one.")
        #: The models that only have released scores, and the others, which can be scored.
        self.published = self._entries_from("published")
        self.scorable = [name for name in self.names if name not in self.published]

    @cached_property
    def local(self) -> dict[str, "LocalScorer"]:
        if not (entries := self._entries_from("local").items()):
            return {}
        from jaxfid.scorers.local.scorer import LocalScorer  # JAX is slow to load.

        return {name: LocalScorer(entry, self.settings, self.store) for name, entry in entries}

    @cached_property
    def with_weights(self) -> dict[str, "LocalScorer | HfScorer"]:
        """Those on the engine, and those that transformers runs."""
        if not (entries := self._entries_from("hf").items()):
            return {**self.local}
        from jaxfid.scorers.hf.from_files import HfScorer

        own = {name: HfScorer(entry, self.settings, self.store) for name, entry in entries}
        return {**self.local, **own}

    @cached_property
    def remote(self) -> dict[str, "RemoteScorer"]:
        if not (entries := self._entries_from(*API_PROVIDERS).items()):
            return {}
        from jaxfid.scorers.remote import RemoteScorer

        self.require_keys_apart()
        return {
            name: RemoteScorer(entry, self.api_of(entry), self.store, self.budget)
            for name, entry in entries
        }

    @property
    def scorers(self) -> list[Scorer]:
        by_name: dict[str, Scorer] = {**self.with_weights, **self.remote, **self._brought}
        return [by_name[name] for name in self.scorable]

    @property
    def versions(self) -> dict[str, str | None]:
        """The served version that each API model's settings ask for."""
        entries = self._entries_from(*API_PROVIDERS).items()
        return {name: self.api_of(entry).version for name, entry in entries}

    def with_only(self, name: str) -> "Workspace":
        """For one of the models, or for any other, under the same store and budget."""
        entry = self.entries.get(name)
        model = self._brought.get(name) or (asdict(entry) if entry else name)
        alone = Workspace(self.settings, self.presets, [model])
        if alone.published:
            raise JaxfidError(
                f"{name} holds released scores, and cannot write. Name another model."
            )
        self.require_keys_apart(*alone.entries.values())
        alone.budget = self.budget
        return alone

    def api_of(self, entry: ModelSettings) -> ApiSettings:
        return validated(ApiSettings, overlaid(asdict(self.settings.api), entry.api), "api.")

    def require_keys_apart(self, *others: ModelSettings) -> None:
        """Raises if the `api.key_env` of all models would send one key to two servers."""
        if not (variable := self.settings.api.key_env):
            return
        addresses = (
            Address(entry, api)
            for entry in (*self.entries.values(), *others)
            if entry.provider in API_PROVIDERS and "key_env" not in entry.api
            if (api := self.api_of(entry)).key_env
        )
        if len(servers := list({one.host: one for one in addresses}.values())) > 1:
            one, other = servers[:2]
            raise JaxfidError(
                f"api.key_env holds for both {one.name} and {other.name}, and would send "
                f"{variable} to both {one.url} and {other.url}. Set it for one model alone, as in "
                "{id:NAME,api:{key_env:...}}."
            )

    def tasks(self) -> list[TaskSettings]:
        """`task`, or each of `tasks` under the same row limit."""
        task = self.settings.task
        if not self.settings.tasks:
            return [task]
        if replace(task, limit=None) != self.presets.task("reviews"):
            raise JaxfidError(
                "With `tasks`, as in +experiment=paper, only task.limit applies. Put other changes "
                "in a task's own YAML file, or choose among the tasks with tasks=[...]."
            )
        tasks = [self.presets.task(name, limit=task.limit) for name in self.settings.tasks]
        if len({one.name for one in tasks}) < len(tasks):
            raise JaxfidError("Two of `tasks` have the same name. Give each its own `name:`.")
        return tasks

    def releases(self, task: TaskSettings) -> dict[str, Released]:
        if not self.published:
            return {}
        release = Release(self.settings.published.path, task.name, self.settings.ablation.unit)
        wanted: dict[str, str] = {}
        for entry in self.published.values():
            name = entry.id.removeprefix(PREFIX)
            names = {PREFIX + one: one for one in release.names()}
            wanted |= names if name == "all" else {entry.name: name}
        found = release.read_all(list(wanted.values()), readout_of(task))
        return dict(zip(wanted, found, strict=True))

    def scored_shelves(self, jobs: Sequence[Job], readout: Readout) -> dict[str, Shelf]:
        """Scores what is missing. A model that fails is left out."""
        periods.choose(self.remote.values(), jobs, readout, stored_only=False)
        # Every host runs the local models in step; the leader alone calls an API.
        scorers = [one for one in self.scorers if devices.is_leader() or is_local(one)]
        shelves = self.scoring.fill_all(scorers, jobs, readout)
        if scorers and not shelves and not self.published:
            self.raise_failures()
        return {name: shelves[name] for name in self.scorable if name in shelves}

    def restated(self, infos: Mapping[str, ModelInfo]) -> dict[str, ModelInfo]:
        """What the settings now say of a model outranks what was stored.

        A family is the user's or a preset's word. Failing that, weights take the family of a
        model of the same shape, or else that of their architecture. An API model stands alone.
        """
        entries = {name: entry for name, entry in self.entries.items() if name in infos}
        by_id = {} if all(one.family for one in entries.values()) else self.presets.families()
        stated = {name: one.family or by_id.get(one.id) for name, one in entries.items()}
        by_shape = {_shape(infos[name]): family for name, family in stated.items() if family}
        restated = dict(infos)
        for name, entry in entries.items():
            info, family = infos[name], stated[name]
            if not family and (architecture := info.details.get("architecture")):
                family = by_shape.get(_shape(info)) or _family_of(architecture)
            is_open = info.open_weights if entry.open_weights is None else entry.open_weights
            restated[name] = replace(
                info,
                family=family or entry.id.partition(":")[2],
                open_weights=is_open,
                parameters=entry.parameters or info.parameters,
                details={**info.details, **_whereabouts(entry, info), **place_in_training(entry)},
            )
        return restated

    def raise_failures(self) -> None:
        if failures := self.scoring.failures:
            raise JaxfidError("\n".join(f"{name}: {error}" for name, error in failures.items()))

    def _entries_from(self, *providers: str) -> dict[str, ModelSettings]:
        entries = ((name, one) for name, one in self.entries.items() if name not in self._brought)
        return {name: one for name, one in entries if one.provider in providers}

    def _as_named(self, loaded: ModelSettings) -> ModelSettings:
        """A loaded model keeps a precision of its own only where this run would use another."""
        usual = self.settings.dtype or devices.default_dtype()
        alike = loaded.provider == "local" and loaded.dtype == usual
        return replace(loaded, dtype=None) if alike else loaded


def _family_of(architecture: str) -> str:
    return _FAMILIES.get(re.split(r"\d", architecture)[0], architecture)


def _whereabouts(entry: ModelSettings, info: ModelInfo) -> dict[str, str]:
    """Copies of the same weights share their scores, which name the copy that came first."""
    if entry.provider not in WITH_WEIGHTS or "id" not in info.details:
        return {}
    if entry.adapter:
        return {"id": entry.id, "adapter": entry.adapter}
    return {key: entry.id for key in ("id", "adapter") if key in info.details}


def _shape(info: ModelInfo) -> tuple[object, ...]:
    return info.details.get("architecture"), info.parameters
