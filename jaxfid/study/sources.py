"""Where a run's scores come from. A run treats every kind of model as a `Source`.

A new kind is one subclass. `source_for` picks the class for an entry of `models`, and a Python
caller may also bring an instance.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

from jaxfid import signals
from jaxfid.config.api import ApiSettings, overlaid
from jaxfid.config.model import WITH_WEIGHTS, ModelSettings, place_in_training
from jaxfid.config.settings import Settings, TaskSettings
from jaxfid.config.validation import validated
from jaxfid.core import (
    Conversation,
    Generated,
    Job,
    ModelInfo,
    Note,
    Readout,
    Scorer,
    Signal,
    capabilities_of,
    digest,
)
from jaxfid.core.errors import JaxfidError, counted
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.runtime import devices
from jaxfid.scorers import counting
from jaxfid.scorers.local.earlier import outdated_prompts, outdated_rows
from jaxfid.scorers.local.fingerprint import METHOD, through_transformers, weights_fingerprint
from jaxfid.scorers.remote.budget import Budget, Quote
from jaxfid.signals.outputs import LABEL_COUNTS
from jaxfid.store.earlier.names import where_set, with_first_alias
from jaxfid.store.store import ScoreCache, Store
from jaxfid.study import scoring
from jaxfid.study.planning import Planner, Work
from jaxfid.study.study import Study

if TYPE_CHECKING:
    from jaxfid.scorers.local.base import CheckpointScorer
    from jaxfid.scorers.remote.scorer import RemoteScorer

AnyScorer = TypeVar("AnyScorer", bound=Scorer, covariant=True)


class Source:
    """The methods stand in the order in which a run calls them. Each does nothing by default."""

    name: str
    #: Its entry of `models`, if it has one.
    entry: ModelSettings | None = None
    #: It runs on this run's own devices, so every host takes part and nothing is paid.
    local: bool = False
    #: The served version that its settings ask for.
    version: str | None = None
    #: For the manifest: the variants that it scored, and the seconds that it took.
    timing: dict[str, float] | None = None

    def plan(self, task: TaskSettings, planner: Planner) -> Work | None:
        """For a source that decides which prompts there are."""
        return None

    def quote(self, jobs: Sequence[Job], readout: Readout) -> Quote | None:
        """What `score` would cost, if it is paid for. Needs neither a key nor the network."""
        return None

    def require_possible(self, work: Work) -> None:
        """Raises if the settings alone show that it could never score the work."""

    def cache(self, jobs: Sequence[Job], readout: Readout) -> ScoreCache | None:
        """Where its scores of these jobs belong. None if it gives its scores in `joined`."""
        return None

    def prepare(self, cache: ScoreCache, jobs: Sequence[Job], readout: Readout) -> None:
        """Raises if the jobs could never be scored. Runs before any source scores."""

    def score(self, cache: ScoreCache, jobs: Sequence[Job], readout: Readout) -> None:
        """Adds to the cache the scores that it lacks, and the model's `ModelInfo`."""

    def stored(self, jobs: Sequence[Job], readout: Readout) -> ScoreCache | None:
        """The cache that its settings stand for, found with no weights and no key."""
        return self.cache(jobs, readout)

    def fitting(self, cache: ScoreCache, jobs: Sequence[Job]) -> list[Job]:
        """Those that it did not find too long."""
        statuses = cache.read([job.prompt.key() for job in jobs]).status
        fit = statuses != "too_long"
        return list(compress(jobs, devices.leaders(fit) if self.local else fit))

    def info(self, stored: ModelInfo) -> ModelInfo:
        """What the settings now say of a model outranks what was stored."""
        return stored

    def notes(self, cache: ScoreCache, readout: Readout, stored_only: bool) -> list[Note]:
        """Of this run, where the notes in `info` are of the stored scores."""
        return []

    def joined(self, study: Study) -> Study:
        """With any models whose scores it holds in a form of its own."""
        return study

    def close(self) -> None:
        """Frees memory and connections. A later call takes them again."""

    @contextmanager
    def kept_loaded(self) -> Iterator[None]:
        """Puts off `close` until the block ends."""
        with closing(self):
            yield

    def finish(self) -> None:
        """All of the run has succeeded."""


@dataclass(frozen=True)
class Shared:
    """What all sources of a run have in common."""

    settings: Settings
    store: Store
    budget: Budget

    def api_of(self, entry: ModelSettings) -> ApiSettings:
        return validated(ApiSettings, overlaid(asdict(self.settings.api), entry.api), "api.")


class Lent(NamedTuple):
    """A scorer that the caller has loaded, and that a run must leave loaded."""

    scorer: Scorer
    #: What it was loaded from, if it has such settings.
    entry: ModelSettings | None = None

    @property
    def name(self) -> str:
        return self.scorer.name


class ScorerSource(Source, Generic[AnyScorer]):
    """Any `Scorer`, such as a function, with its scores in the store."""

    def __init__(
        self, name: str, make: Callable[[], AnyScorer], shared: Shared, lent: bool = False
    ) -> None:
        self.name, self.shared, self.version = name, shared, shared.settings.api.version
        self._make, self._lent = make, lent
        #: The blocks that keep it loaded.
        self._holders = 0

    @cached_property
    def scorer(self) -> AnyScorer:
        """Made when it is first used, since stored scores are often found without it."""
        return self._make()

    def aliases(self, readout: Readout) -> Sequence[Mapping[str, Any]]:
        """The names of its cache: the settings that change its numbers, as far as they are known
        without the model."""
        return [{"name": self.name}]

    def lookup(self, readout: Readout) -> list[ScoreCache]:
        """The caches that its settings may stand for, the newest first."""
        return self._filed_under(self.aliases(readout), readout)

    def readout_for(self, readout: Readout) -> Readout:
        """A model is never scored again for extras that it cannot supply, or a rule of tokens."""
        extras = readout.extras & capabilities_of(self.scorer).extras
        if self.local:  # It writes no reply in which a pattern could be looked for.
            return replace(readout, extras=extras, label_pattern=None)
        return replace(readout, extras=extras, rule=Readout.rule)

    def cache(self, jobs: Sequence[Job], readout: Readout) -> ScoreCache:
        cache = self._exact_cache(readout)
        if self.local:
            cache.outdated = outdated_prompts(cache, jobs, readout)
        return cache

    def prepare(self, cache: ScoreCache, jobs: Sequence[Job], readout: Readout) -> None:
        scoring.prepare(self.scorer, cache, jobs, self.readout_for(readout))

    def score(self, cache: ScoreCache, jobs: Sequence[Job], readout: Readout) -> None:
        self.fill(cache, jobs, readout)
        self.measure(cache, jobs, readout)

    def fill(
        self, cache: ScoreCache, jobs: Sequence[Job], readout: Readout, quiet: bool = False
    ) -> None:
        """The scores alone, with no further signals."""
        started = time.perf_counter()
        fitted = self.shared.settings.ablation.method == "subsets"
        scored = scoring.fill(self.scorer, cache, jobs, self.readout_for(readout), quiet, fitted)
        self.timing = self.timing or {"scored": 0, "seconds": 0.0}
        self.timing["scored"] += scored
        self.timing["seconds"] += time.perf_counter() - started

    def measure(
        self, cache: ScoreCache, jobs: Sequence[Job], readout: Readout, only: Sequence[Signal] = ()
    ) -> None:
        """The run's further signals, or `only` these. `stored` then finds the cache."""
        self._register(cache, readout)
        wanted = only or signals.chosen(self.shared.settings)
        scoring.measure(self.scorer, cache, jobs, readout, wanted)

    def stored(self, jobs: Sequence[Job], readout: Readout) -> ScoreCache:
        """The newest of those that hold the most."""
        if not (caches := self.lookup(readout)):
            raise JaxfidError(
                f"The store {self.shared.store.root} has no scores of {self.name} with these "
                "labels and model settings. Score it with command=run, or check store=."
            )
        if len(caches) == 1:
            return caches[0]
        return max(caches, key=lambda cache: cache.read(scoring.score_keys(jobs)).found.sum())

    def notes(self, cache: ScoreCache, readout: Readout, stored_only: bool) -> list[Note]:
        return _stale_counts(cache)

    def write(self, prompts: Sequence[Conversation], max_tokens: int) -> list[Generated]:
        """Its reply to each prompt."""
        cache = self._exact_cache(scoring.WRITING)
        with closing(self):
            replies = scoring.written_replies(self.scorer, cache, prompts, max_tokens)
        self._register(cache, scoring.WRITING)
        return replies

    def stored_replies(self, prompts: Sequence[Conversation], max_tokens: int) -> list[Generated]:
        for cache in self.lookup(scoring.WRITING):
            stored = scoring.stored_replies(cache.generated(), prompts, max_tokens)
            if len(replies := list(filter(None, stored))) == len(prompts):
                return replies
        raise JaxfidError(
            f"The store {self.shared.store.root} lacks replies of {self.name} to these prompts, "
            f"at task.max_tokens={max_tokens}. Generate them with command=run, or check store=."
        )

    def close(self) -> None:
        if "scorer" in vars(self) and not (self._holders or self._lent):
            self.scorer.close()

    @contextmanager
    def kept_loaded(self) -> Iterator[None]:
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            self.close()

    def _exact_cache(self, readout: Readout) -> ScoreCache:
        self.shared.store.mark()
        store, fingerprint = self.shared.store, self.scorer.fingerprint()
        cache = store.scores(fingerprint, self.readout_for(readout))
        # A function's fingerprint cannot say whether it gives text, which jaxfid then reads.
        if _stale_counts(cache):
            return store.scores(digest([fingerprint, counting.METHOD]), self.readout_for(readout))
        return cache

    def _register(self, cache: ScoreCache, readout: Readout) -> None:
        for alias in self.aliases(readout):
            self.shared.store.register(alias, readout, cache)

    def _filed_under(
        self, aliases: Sequence[Mapping[str, Any]], readout: Readout
    ) -> list[ScoreCache]:
        caches = (self.shared.store.lookup(alias, readout) for alias in aliases)
        by_folder = {cache.folder: cache for cache in caches if cache and cache.folder.is_dir()}
        return list(by_folder.values())


class WeightsSource(ScorerSource["CheckpointScorer"]):
    """A checkpoint, on jaxfid's engine or through transformers."""

    entry: ModelSettings
    local = True

    def __init__(
        self, entry: ModelSettings, shared: Shared, lent: "CheckpointScorer | None" = None
    ) -> None:
        def make() -> "CheckpointScorer":
            return lent or weights_scorer(entry, shared.settings, shared.store)

        super().__init__(entry.name, make, shared, lent is not None)
        self.entry, self._outdated_rows = entry, 0

    def aliases(self, readout: Readout) -> Sequence[Mapping[str, Any]]:
        """A later run finds them by the precision that was asked for, that was used, or none."""
        alias = self._alias(readout)
        dtypes = [alias["dtype"]] if self._lent else [None, self.scorer.dtype, alias["dtype"]]
        return [alias | {"dtype": dtype} for dtype in dict.fromkeys(dtypes)]

    def lookup(self, readout: Readout) -> list[ScoreCache]:
        return self._filed_under(with_first_alias(self._alias(readout)), readout)

    def stored(self, jobs: Sequence[Job], readout: Readout) -> ScoreCache:
        cache = super().stored(jobs, readout)
        self._outdated_rows = outdated_rows(cache, jobs, readout)
        return cache

    def info(self, stored: ModelInfo) -> ModelInfo:
        """Copies of the same weights share their scores, which name the copy that came first."""
        entry, paths = self.entry, {}
        if stored.facts.id:
            paths = {"id": entry.id}
            if entry.adapter or stored.facts.adapter:
                paths["adapter"] = entry.adapter or entry.id
        return _restated(replace(stored, details={**stored.details, **paths}), entry)

    def notes(self, cache: ScoreCache, readout: Readout, stored_only: bool) -> list[Note]:
        """Where stored scores are not what a run would give now."""
        if not stored_only or (info := cache.read_info()) is None:
            return []
        if info.facts.method == 1 and readout.labels:
            text = (
                "its scores are from version 1.0.0, which read spellings of one token only, or "
                "else each label as given; command=run scores it by task.label_rule"
            )
            return [Note("earlier_method", text)]
        if info.facts.method != METHOD:
            text = "its scores are from an earlier version; command=run scores it again"
            return [Note("earlier_method", text)]
        if self._outdated_rows:
            text = (
                f"its scores of {counted(self._outdated_rows, 'row')} are from an earlier version, "
                "which may have tokenised them wrongly; command=run scores those again"
            )
            return [Note("earlier_method", text)]
        if self._files_changed(cache, info, readout):
            text = (
                f"the files of {self.entry.id} are no longer those that its stored scores came "
                "from; command=run scores the new ones"
            )
            return [Note("changed_weights", text)]
        return []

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

    def info(self, stored: ModelInfo) -> ModelInfo:
        return _restated(stored, self.entry)

    def notes(self, cache: ScoreCache, readout: Readout, stored_only: bool) -> list[Note]:
        info = cache.read_info() if stored_only else None
        stale = self.scorer.stale_notes(info) if info else []
        return [*stale, *self.scorer.notes(self.readout_for(readout))]

    def finish(self) -> None:
        self.scorer.finish()

    def _require_method(self) -> None:
        if self.scorer.samples and self.shared.settings.ablation.method == "subsets":
            raise scoring.unfit_for_subsets(self.name)


def source_for(model: ModelSettings | Lent | Scorer, shared: Shared) -> ScorerSource[Scorer]:
    if isinstance(model, ModelSettings):
        kind = WeightsSource if model.provider in WITH_WEIGHTS else ApiSource
        return kind(model, shared)
    scorer, entry = model if isinstance(model, Lent) else (model, None)
    if entry is None:
        source = ScorerSource(scorer.name, lambda: scorer, shared, isinstance(model, Lent))
        source.local = capabilities_of(scorer).local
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


def _stale_counts(cache: ScoreCache) -> list[Note]:
    """A note, if it holds a function's counts that were read otherwise than they would be now."""
    info = cache.read_info()
    notes = counting.stale_notes(info) if info and info.facts.kind == "function" else []
    return notes if notes and cache.holds(LABEL_COUNTS.name) else []


def _restated(info: ModelInfo, entry: ModelSettings) -> ModelInfo:
    return replace(
        info,
        open_weights=info.open_weights if entry.open_weights is None else entry.open_weights,
        parameters=entry.parameters or info.parameters,
        details={**info.details, **place_in_training(entry)},
    )
