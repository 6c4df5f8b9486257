"""A run's models: the `Source` for each entry of `models`, and all that they share."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from jaxfid import signals
from jaxfid.config.api import API_PROVIDERS
from jaxfid.config.model import WITH_WEIGHTS, ModelSettings, expanded, place_in_training
from jaxfid.config.presets import Presets
from jaxfid.config.settings import Settings, TaskSettings, own_signals
from jaxfid.core import Job, ModelInfo, Note, Readout, Scorer, capabilities_of
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.files import task_file
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.runtime import devices
from jaxfid.scorers.local.fingerprint import through_transformers, weights_fingerprint
from jaxfid.scorers.remote.budget import Budget, Quote
from jaxfid.store.earlier import where_set, with_first_alias
from jaxfid.store.store import FollowerStore, ScoreCache, Store
from jaxfid.study.earlier import stale_scores
from jaxfid.study.planning import Work, require_countable
from jaxfid.study.sources import ScorerSource, Shared, Source

if TYPE_CHECKING:
    from jaxfid.scorers.local.base import CheckpointScorer
    from jaxfid.scorers.local.scorer import LocalScorer
    from jaxfid.scorers.remote.scorer import RemoteScorer

log = logging.getLogger(__name__)

#: What the presets and the released scores call an architecture, by its name up to any number.
_FAMILIES = {name: name for name in ("gemma", "llama", "mistral", "olmo", "phi", "qwen", "smollm")}
_FAMILIES |= {"ministral": "mistral", "gpt_neox": "pythia", "gpt_oss": "gpt-oss"}


class Lent(NamedTuple):
    """A scorer that the caller has loaded, and that a run must leave loaded."""

    scorer: Scorer
    #: What it was loaded from, if it has such settings.
    entry: ModelSettings | None = None

    @property
    def name(self) -> str:
        return self.scorer.name


#: An entry of `models`, or what a Python caller brings in its place.
Model = str | Mapping[str, Any] | Scorer | Lent | Source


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
                self.sources[model.name] = source_for(model, self.shared)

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
        if not isinstance(source := source_for(model, self.shared), ScorerSource):
            raise JaxfidError(f"{name} cannot write. Name another model.")
        return source

    def require_keys_apart(self, *others: ModelSettings) -> None:
        """Raises if the `api.key_env` of all models would send one key to two servers."""
        if self.settings.api.key_env:
            from jaxfid.scorers.remote.address import require_keys_apart  # It is slow to import.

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
        restated = dict(infos)
        for name, entry in entries.items():
            family = stated[name]
            if not family and (architecture := infos[name].facts.architecture):
                usual = _FAMILIES.get(re.split(r"\d", architecture)[0], architecture)
                family = by_shape.get(shapes[name]) or usual
            restated[name] = _restated(infos[name], entry, family or entry.id.partition(":")[2])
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
        return [
            resolved
            for model in models
            for resolved in (
                expanded(self.presets.model(model)) if isinstance(model, str | Mapping) else [model]
            )
        ]


def _restated(info: ModelInfo, entry: ModelSettings, family: str) -> ModelInfo:
    details = {**info.details, **place_in_training(entry)}
    # Copies of the same weights share their scores, which name the copy that came first.
    if entry.provider in WITH_WEIGHTS and info.facts.id:
        details["id"] = entry.id
        if entry.adapter or info.facts.adapter:
            details["adapter"] = entry.adapter or entry.id
    return replace(
        info,
        family=family,
        open_weights=info.open_weights if entry.open_weights is None else entry.open_weights,
        parameters=entry.parameters or info.parameters,
        details=details,
    )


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


# The kinds of source.


def source_for(model: ModelSettings | Scorer | Lent | Source, shared: Shared) -> Source:
    if isinstance(model, Source):
        return model
    if isinstance(model, ModelSettings):
        return (WeightsSource if model.provider in WITH_WEIGHTS else ApiSource)(model, shared)
    scorer, entry = model if isinstance(model, Lent) else (model, None)
    if entry is None:
        source = ScorerSource(scorer.name, lambda: scorer, shared)
        source.local, source.holders = capabilities_of(scorer).local, int(isinstance(model, Lent))
        return source
    # A loaded model keeps a precision of its own only where this run would use another.
    usual = shared.settings.dtype or devices.default_dtype()
    if entry.provider == "local" and entry.dtype == usual:
        entry = replace(entry, dtype=None)
    return WeightsSource(entry, shared, cast("CheckpointScorer", scorer))


def weights_scorer(entry: ModelSettings, settings: Settings, store: Store) -> "CheckpointScorer":
    # Both are slow to import.
    if entry.provider == "hf":
        from jaxfid.scorers.hf.scorer import HfScorer

        return HfScorer(entry, settings, store)
    from jaxfid.scorers.local.scorer import LocalScorer

    return LocalScorer(entry, settings, store)


class WeightsSource(ScorerSource["CheckpointScorer"]):
    """A checkpoint, on jaxfid's engine or through transformers."""

    entry: ModelSettings
    local = True

    def __init__(
        self, entry: ModelSettings, shared: Shared, lent: "CheckpointScorer | None" = None
    ) -> None:
        def make() -> "CheckpointScorer":
            return lent or weights_scorer(entry, shared.settings, shared.store)

        super().__init__(entry.name, make, shared)
        self.entry, self._lent, self.holders = entry, lent, int(lent is not None)

    def aliases(self, readout: Readout) -> Sequence[Mapping[str, Any]]:
        """A later run finds them by the precision that was asked for, that was used, or none."""
        alias = self._alias(readout)
        dtypes = [alias["dtype"]] if self._lent else [None, self.scorer.dtype, alias["dtype"]]
        return [alias | {"dtype": dtype} for dtype in dict.fromkeys(dtypes)]

    def lookup(self, readout: Readout) -> list[ScoreCache]:
        return self._filed_under(with_first_alias(self._alias(readout)), readout)

    def notes(self, cache: ScoreCache, work: Work, stored_only: bool) -> list[Note]:
        """Where stored scores are not what a run would give now."""
        if not stored_only or (info := cache.read_info()) is None:
            return []
        notes = stale_scores(cache, info, work)
        if notes or not self._files_changed(cache, info, work.readout):
            return notes
        text = (
            f"the files of {self.entry.id} are no longer those that its stored scores came "
            "from; command=run scores the new ones"
        )
        return [Note("changed_weights", text)]

    def _alias(self, readout: Readout) -> dict[str, Any]:
        entry = self.entry
        return {
            "name": self.name,
            "id": entry.id,
            "revision": entry.revision,
            "template": entry.template,
            "rule": readout.rule,
            "dtype": entry.dtype or self.shared.settings.dtype,
            **where_set(adapter=entry.adapter, tokenizer=entry.tokenizer),
        }

    def _files_changed(self, cache: ScoreCache, info: ModelInfo, readout: Readout) -> bool:
        checkpoint, store = Checkpoint.of(self.entry), self.shared.store
        if not checkpoint.at_hand:
            return False
        with suppress(JaxfidError):
            now = weights_fingerprint(checkpoint, store, self.entry.template, str(info.facts.dtype))
            if version := info.facts.transformers:
                now = through_transformers(now, version)
            return store.scores(now, replace(readout, label_pattern=None)).folder != cache.folder
        return True


class ApiSource(ScorerSource["RemoteScorer"]):
    """A model behind an API. Which period of its replies is read depends on the jobs."""

    entry: ModelSettings

    def __init__(self, entry: ModelSettings, shared: Shared) -> None:
        api = shared.api_of(entry)

        def make() -> "RemoteScorer":
            from jaxfid.scorers.remote.scorer import RemoteScorer  # It is slow to import.

            return RemoteScorer(entry, api, shared.store, shared.budget)

        super().__init__(entry.name, make, shared)
        self.entry, self.version = entry, api.version

    def aliases(self, readout: Readout) -> Sequence[Mapping[str, Any]]:
        return self.scorer.aliases()

    def lookup(self, readout: Readout) -> list[ScoreCache]:
        return self.scorer.stored(readout)

    def quote(self, jobs: Sequence[Job], readout: Readout) -> Quote:
        self._require_method()
        return self.scorer.quote(jobs, self.readout_for(readout))

    def require_possible(self, work: Work) -> None:
        self._require_method()
        prefilled = bool(work.task.prefill) or work.task.has_reasoning
        self.scorer.require_possible(self.readout_for(work.readout), prefilled)

    def cache(self, jobs: Sequence[Job], readout: Readout) -> ScoreCache:
        self._require_method()
        self.scorer.select(jobs, self.readout_for(readout))
        return super().cache(jobs, readout)

    def stored(self, jobs: Sequence[Job], readout: Readout) -> ScoreCache:
        self.scorer.select(jobs, self.readout_for(readout), stored_only=True)
        return super().stored(jobs, readout)

    def notes(self, cache: ScoreCache, work: Work, stored_only: bool) -> list[Note]:
        info = cache.read_info() if stored_only else None
        stale = self.scorer.stale_notes(info) if info else []
        return [*stale, *self.scorer.notes(self.readout_for(work.readout))]

    def finish(self) -> None:
        self.scorer.finish()

    def _require_method(self) -> None:
        if self.scorer.samples:
            require_countable(self.name, self.shared.settings.ablation)
