"""Everything that one run shares: its settings, tasks, sources, store and budget."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from jaxfid import signals
from jaxfid.config.api import API_PROVIDERS
from jaxfid.config.model import ModelSettings, expanded
from jaxfid.config.presets import Presets
from jaxfid.config.settings import Settings, TaskSettings, own_signals
from jaxfid.core import ModelInfo, Scorer
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.files import task_file
from jaxfid.runtime import devices
from jaxfid.scorers.remote.address import require_keys_apart
from jaxfid.scorers.remote.budget import Budget
from jaxfid.store.store import FollowerStore, Store
from jaxfid.study.sources import Lent, ScorerSource, Shared, Source, WeightsSource, source_for

if TYPE_CHECKING:
    from jaxfid.scorers.local.scorer import LocalScorer

log = logging.getLogger(__name__)

#: An entry of `models`, or what a Python caller brings in its place.
Model = str | Mapping[str, Any] | Scorer | Lent | Source

#: What the presets and the released scores call an architecture, by its name up to any number.
_FAMILIES = {name: name for name in ("gemma", "llama", "mistral", "olmo", "phi", "qwen", "smollm")}
_FAMILIES |= {"ministral": "mistral", "gpt_neox": "pythia", "gpt_oss": "gpt-oss"}


class Workspace:
    """`models` take the place of those in the settings. `authors` only write responses or
    reasoning. A `budget` may be shared with another run."""

    def __init__(
        self,
        settings: Settings,
        presets: Presets | None = None,
        models: Sequence[Model] = (),
        authors: Sequence[Model] = (),
        budget: Budget | None = None,
    ) -> None:
        self.settings, self.presets = settings, presets or Presets()
        self.store = (Store if devices.is_leader() else FollowerStore)(settings.store)
        self.budget = budget or Budget(settings.budget)
        self.shared = Shared(settings, self.store, self.budget)
        self.signals = signals.chosen(settings)
        #: By the name of a model, or as task=NAME. The run goes on, and fails at its end.
        self.failures: dict[str, JaxfidError] = {}

        resolved = self._resolved(models or settings.models)
        self.names = [model.name for model in resolved]
        if not self.names:
            raise JaxfidError("Name one or more models, such as models=[smollm2-135m-instruct].")
        if repeated := sorted({name for name in self.names if self.names.count(name) > 1}):
            raise JaxfidError(f"{listed(repeated)} stands twice in models. Remove or rename one.")
        self._models = {model.name: model for model in [*resolved, *self._resolved(authors)]}
        #: The entries that name the paper's released scores. `run.py` gives them their source.
        self.published: dict[str, ModelSettings] = {}
        self.sources: dict[str, Source] = {}
        for model in resolved:
            if isinstance(model, ModelSettings) and model.provider == "published":
                self.published[model.name] = model
            else:
                self.sources[model.name] = self._source(model)

    @property
    def entries(self) -> dict[str, ModelSettings]:
        """Of the models that have settings, in their order."""
        entries = {name: source.entry for name, source in self.sources.items()} | self.published
        return {name: entry for name in self.names if (entry := entries[name])}

    @property
    def local(self) -> dict[str, "LocalScorer"]:
        """The scorers that run on jaxfid's own engine."""
        return {
            name: cast("LocalScorer", source.scorer)
            for name, source in self.sources.items()
            if isinstance(source, WeightsSource) and source.entry.provider == "local"
        }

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
        if len({task.name for task in tasks}) < len(tasks):
            raise JaxfidError("Two of `tasks` have the same name. Give each its own `name:`.")
        return tasks

    def author(self, name: str) -> ScorerSource:
        """A source of its own for the model that writes text, which need not be among `models`."""
        (model,) = [self._models[name]] if name in self._models else self._resolved([name])
        if isinstance(model, ModelSettings):
            if model.provider == "published":
                raise JaxfidError(
                    f"{name} holds released scores, and cannot write. Name another model."
                )
            self.require_keys_apart(model)
        if not isinstance(source := self._source(model), ScorerSource):
            raise JaxfidError(f"{name} cannot write. Name another model.")
        return source

    def require_keys_apart(self, *others: ModelSettings) -> None:
        """Raises if the `api.key_env` of all models would send one key to two servers."""
        if self.settings.api.key_env:
            entries = [*self.entries.values(), *others]
            remote = [entry for entry in entries if entry.provider in API_PROVIDERS]
            require_keys_apart((entry, self.shared.api_of(entry)) for entry in remote)

    def restated(self, infos: Mapping[str, ModelInfo]) -> dict[str, ModelInfo]:
        """The stored descriptions, with what the settings now say of each model.

        A family is the user's or a preset's word. Failing that, weights take the family of a
        model of the same shape, or else that of their architecture. An API model stands alone.
        """
        entries = {name: entry for name, entry in self.entries.items() if name in infos}
        by_id = {} if all(entry.family for entry in entries.values()) else self.presets.families()
        stated = {name: entry.family or by_id.get(entry.id) for name, entry in entries.items()}
        shapes = {name: (info.facts.architecture, info.parameters) for name, info in infos.items()}
        by_shape = {shapes[name]: family for name, family in stated.items() if family}
        restated = {name: self.sources[name].info(info) for name, info in infos.items()}
        for name, family in stated.items():
            if not family and (architecture := infos[name].facts.architecture):
                usual = _FAMILIES.get(re.split(r"\d", architecture)[0], architecture)
                family = by_shape.get(shapes[name]) or usual
            family = family or entries[name].id.partition(":")[2]
            restated[name] = replace(restated[name], family=family)
        return restated

    def give_up(self, source: Source, error: JaxfidError) -> None:
        # A new error, since the frames of this one may keep a model's weights alive.
        self.failures[source.name] = JaxfidError(str(error))
        log.warning("%s stopped early: %s", source.name, error)

    def finish(self) -> None:
        """Only if nothing failed. Otherwise the same command, repeated for the sake of one model
        or task, would pay for the others again under `api.refresh`."""
        if not self.failures:
            for source in self.sources.values():
                source.finish()

    def raise_failures(self) -> None:
        if failures := self.failures:
            raise JaxfidError("\n".join(f"{name}: {error}" for name, error in failures.items()))

    def _resolved(self, models: Sequence[Model]) -> list[ModelSettings | Scorer | Lent | Source]:
        resolved: list[ModelSettings | Scorer | Lent | Source] = []
        for model in models:
            if isinstance(model, str | Mapping):
                resolved += expanded(self.presets.model(model))
            else:
                resolved.append(model)
        return resolved

    def _source(self, model: ModelSettings | Scorer | Lent | Source) -> Source:
        return model if isinstance(model, Source) else source_for(model, self.shared)


def inputs_of(workspace: Workspace) -> list[Path]:
    """The files that a run reads, which its output must leave as they are."""
    settings = workspace.settings
    named = [task_file(task, workspace.presets) for task in workspace.tasks()]
    named += [settings.system_prompts.path, settings.system_prompts.dev_path]
    named += [signal.path for signal in own_signals(settings.signals)]
    # Unlike Path's method, this leaves an unknown ~user for the reader to report.
    paths = [Path(os.path.expanduser(name)) for name in named if name]  # noqa: PTH111
    released = settings.published.path or os.environ.get("JAXFID_PUBLISHED")
    if workspace.published and released:
        paths += Path(released).expanduser().glob("*/*/*.tsv*")
    return [path for path in paths if not os.path.isdir(path)]  # noqa: PTH112
