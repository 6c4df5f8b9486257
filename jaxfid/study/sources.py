"""Where a run's scores come from. A run treats every kind of model as a `Source`.

`ScorerSource` keeps any scorer's cache up to date: its scores, its further signals, and the text
that it writes. Only what is missing is computed. Hosts run a local model in step, so all of them go
by what the leader's store holds. `workspace.py` picks the source for each entry of `models`.
"""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import compress, islice, zip_longest
from typing import Any, Generic, TypeVar

import numpy as np
from jaxtyping import Bool
from tqdm.auto import tqdm

from jaxfid import signals
from jaxfid.config.api import ApiSettings, overlaid
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings, TaskSettings
from jaxfid.config.validation import validated
from jaxfid.core import (
    Conversation,
    Generated,
    Job,
    Note,
    Readout,
    Score,
    Scorer,
    Signal,
    digest,
)
from jaxfid.core.errors import JaxfidError, counted, listed
from jaxfid.core.objective import traced_quantity
from jaxfid.core.scorer import Capabilities, capabilities_of, cost_of, score_keys
from jaxfid.runtime import devices
from jaxfid.scorers import counting
from jaxfid.scorers.local.earlier import outdated_prompts
from jaxfid.scorers.plain_text import space_between
from jaxfid.scorers.remote.budget import Budget, Quote
from jaxfid.signals.outputs import LABEL_COUNTS, LOG_PROBS
from jaxfid.store.parts import Parts
from jaxfid.store.replies import Replies
from jaxfid.store.store import ScoreCache, Store
from jaxfid.study.earlier import stale_counts
from jaxfid.study.planning import Planner, Work, require_countable
from jaxfid.study.study import Study, escaped

log = logging.getLogger(__name__)

AnyScorer = TypeVar("AnyScorer", bound=Scorer, covariant=True)

#: A model's replies lie in the cache of its scores of responses, which is named by its content.
WRITING = Readout(by_token=True)
_EARLY_SCORES = 40


class Source:
    """A new kind is one subclass. The methods stand in the order in which a run calls them."""

    name: str
    #: Its entry of `models`, if it has one.
    entry: ModelSettings | None = None
    #: It runs on this run's own devices, so every host takes part and nothing is paid.
    local: bool = False
    #: The served version that its settings ask for.
    version: str | None = None
    #: For the manifest: the variants that it scored, and the seconds that it took.
    timing: dict[str, float] | None = None
    #: How many blocks and callers keep it loaded.
    holders: int = 0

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

    def notes(self, cache: ScoreCache, work: Work, stored_only: bool) -> list[Note]:
        """Of this run, where the notes in its `ModelInfo` are of the stored scores."""
        return []

    def joined(self, study: Study) -> Study:
        """With any models whose scores it holds in a form of its own."""
        return study

    def close(self) -> None:
        """Frees memory and connections, unless it has holders. A later call takes them again."""

    def finish(self) -> None:
        """All of the run has succeeded."""

    @contextmanager
    def kept_loaded(self) -> Iterator[None]:
        self.holders += 1
        try:
            yield
        finally:
            self.holders -= 1
            self.close()


@dataclass(frozen=True)
class Shared:
    """What all sources of a run have in common."""

    settings: Settings
    store: Store
    budget: Budget

    def api_of(self, entry: ModelSettings) -> ApiSettings:
        return validated(ApiSettings, overlaid(asdict(self.settings.api), entry.api), "api.")


class ScorerSource(Source, Generic[AnyScorer]):
    """Any `Scorer`, such as a function, with its scores in the store."""

    def __init__(self, name: str, make: Callable[[], AnyScorer], shared: Shared) -> None:
        self.name, self.shared, self.version = name, shared, shared.settings.api.version
        self._make = make

    @cached_property
    def scorer(self) -> AnyScorer:
        """Made when it is first used, since stored scores are often found without it."""
        return self._make()

    @property
    def able(self) -> Capabilities:
        return capabilities_of(self.scorer)

    def readout_for(self, readout: Readout) -> Readout:
        """A model is never scored again for extras that it cannot supply, or a rule of tokens."""
        extras = readout.extras & self.able.extras
        if self.local:  # It writes no reply in which a pattern could be looked for.
            return replace(readout, extras=extras, label_pattern=None)
        return replace(readout, extras=extras, rule=Readout.rule)

    def close(self) -> None:
        if "scorer" in vars(self) and not self.holders:
            self.scorer.close()

    # Its cache: by the model's fingerprint or, with no model at hand, by its settings.

    def cache(self, jobs: Sequence[Job], readout: Readout) -> ScoreCache:
        cache = self._exact_cache(readout)
        if self.local:
            cache.outdated = outdated_prompts(cache, jobs, readout)
        return cache

    def aliases(self, readout: Readout) -> Sequence[Mapping[str, Any]]:
        """The settings that change its numbers, as far as they are known without the model."""
        return [{"name": self.name}]

    def lookup(self, readout: Readout) -> list[ScoreCache]:
        """The caches that its settings may stand for, the newest first."""
        return self._filed_under(self.aliases(readout), readout)

    def stored(self, jobs: Sequence[Job], readout: Readout) -> ScoreCache:
        """The newest of those that hold the most."""
        if not (caches := self.lookup(readout)):
            raise JaxfidError(
                f"The store {self.shared.store.root} has no scores of {self.name} with these "
                "labels and model settings. Score it with command=run, or check store=."
            )
        if len(caches) == 1:
            return caches[0]
        return max(caches, key=lambda cache: cache.read(score_keys(jobs)).found.sum())

    def notes(self, cache: ScoreCache, work: Work, stored_only: bool) -> list[Note]:
        return stale_counts(cache)

    def _exact_cache(self, readout: Readout) -> ScoreCache:
        self.shared.store.mark()
        store, fingerprint = self.shared.store, self.scorer.fingerprint()
        cache = store.scores(fingerprint, self.readout_for(readout))
        # A function's fingerprint cannot say whether it gives text, which jaxfid then reads.
        if stale_counts(cache):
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

    # Scores.

    def prepare(self, cache: ScoreCache, jobs: Sequence[Job], readout: Readout) -> None:
        readout = self.readout_for(readout)
        self._require_readable(jobs, readout)
        if left := self._jobs_to_run(cache, jobs, readout):
            self.scorer.prepare(as_given(self.scorer, left, readout), readout)

    def score(self, cache: ScoreCache, jobs: Sequence[Job], readout: Readout) -> None:
        self.fill(cache, jobs, readout)
        self.measure(cache, jobs, readout)

    def fill(
        self, cache: ScoreCache, jobs: Sequence[Job], readout: Readout, quiet: bool = False
    ) -> None:
        """The scores alone, with no further signals."""
        started_at, readout = time.perf_counter(), self.readout_for(readout)
        left = self._jobs_to_run(cache, jobs, readout)
        scored = self._run(cache, left, readout, quiet) if left else 0
        self.timing = self.timing or {"scored": 0, "seconds": 0.0}
        self.timing["scored"] += scored
        self.timing["seconds"] += time.perf_counter() - started_at

    def _require_readable(self, jobs: Sequence[Job], readout: Readout) -> None:
        """A scorer that reads `system` and `user` alone would silently lose the other turns."""
        able, lack = self.able, None
        if readout.options and not able.options:
            lack = (
                "does not score each row's own options. Make it read `options`, and give it "
                "Capabilities(options=True)."
            )
        elif readout.event and readout.event.kind not in able.events:
            lack = (
                f"cannot score task.event={readout.event.kind}:..., which is read from sampled "
                "replies. Name a model behind an API, such as models=[gpt-5.2]. Or leave the event "
                "out, and jaxfid explain gives the sources of each sentence of a logged reply."
            )
        elif readout.by_token and not able.responses:
            lack = (
                "does not score a given response. Make it give `token_log_probs` and `token_ends` "
                "for the `completion`, and give it Capabilities(responses=True)."
            )
        elif not (able.conversations or all(job.prompt.is_prompt for job in jobs)):
            lack = (
                "reads one system message and one user message, and these prompts hold more. "
                "Make it read `messages`, and give it Capabilities(conversations=True)."
            )
        if lack:
            raise JaxfidError(f"{self.name} {lack}")

    def _jobs_to_run(self, cache: ScoreCache, jobs: Sequence[Job], readout: Readout) -> list[Job]:
        """What is pending; or one prompt again, if only the files beside the scores are lost."""
        if left := pending(self.scorer, cache, jobs, readout):
            return left
        has_arrays = "residuals" in readout.extras and self.able.unembedding is not None
        lost = not cache.read_info() or (has_arrays and not cache.read_arrays("unembedding"))
        return (
            [Job(job.prompt) for job in jobs[:1]]
            if agreed(self.scorer, np.array([lost]))[0]
            else []
        )

    def _run(self, cache: ScoreCache, jobs: Sequence[Job], readout: Readout, quiet: bool) -> int:
        """Returns how many variants were scored."""
        scorer, able, scored = self.scorer, self.able, 0
        stored = cache.read(score_keys(jobs), readout.extras)
        replacing = bool((able.reviews and stored.found.any()) or (stored.status == "failed").any())
        # A second score of a prompt could change attributions that were read from the first.
        kept = {job.prompt for job in jobs if job.resumed}
        costs = [cost_of(job.prompt, edit) for job in jobs for edit in job.variants]
        bar = progress_bar(self.name, f"{len(costs):,} variants", sum(costs), quiet)
        with cache.writer(readout.extras, replacing) as save, bar:
            for score in self._watched(_scores_as_asked(scorer, jobs, readout), readout):
                if LABEL_COUNTS.name in score.values:
                    require_countable(self.name, self.shared.settings.ablation)
                if not scored:
                    cache.write_info(scorer.describe(readout))
                    bar.reset()  # Loading the weights says nothing of the time left.
                if score.edit or score.prompt not in kept:
                    save(score)
                bar.update(cost_of(score.prompt, score.edit))
                scored += 1
        cache.write_info(scorer.describe(readout))  # An API's description grows with its replies.
        if "residuals" in readout.extras and able.unembedding:
            cache.write_arrays("unembedding", able.unembedding())
        return scored

    def _watched(self, scores: Iterable[Score], readout: Readout) -> Iterator[Score]:
        """Warns early, while little is spent, of a label that a model never lists."""
        warning = "%s has given no finite value for %s in its first %d scores."
        if self.able.top_k:
            warning = (
                "%s has not listed %s in its first %d replies. If that label is several tokens, "
                "stop with Ctrl-C and name its start in task.stems, or set api.readout=path or "
                "sample."
            )
        # A place for an option is rightly empty in rows that have fewer.
        seen, count = np.full(len(readout.empty_log_probs()), readout.options), 0
        for score in scores:
            if count < _EARLY_SCORES and LOG_PROBS.name in score.values:
                count += 1
                seen |= np.isfinite(score.values[LOG_PROBS.name]).reshape(len(seen), -1).any(1)
                if count == _EARLY_SCORES and (unseen := list(compress(readout.labels, ~seen))):
                    log.warning(warning, self.name, listed(unseen), count)
            yield score

    # Signals that have a `measure` of their own.

    def measure(
        self, cache: ScoreCache, jobs: Sequence[Job], readout: Readout, only: Sequence[Signal] = ()
    ) -> None:
        """Adds the run's further signals, or `only` these. `stored` then finds the cache.

        It goes a prompt at a time, so that the signals can share a pass.
        """
        self._register(cache, readout)
        able = self.able
        parts = {
            signal: cache.parts_of(signal, readout)
            for signal in only or signals.chosen(self.shared.settings)
            if signal.measure and (able.tracer if signal.needs == "engine" else able.internals)
        }
        if not parts or not (unmeasured := self._unmeasured(cache, parts, jobs)):
            return
        traced = any(signal.needs == "engine" for signal in parts)
        tracer = able.tracer(readout, traced_quantity(readout)) if able.tracer and traced else None
        title = f"signals of {counted(len(unmeasured), 'prompt')}"
        with ExitStack() as stack, progress_bar(self.name, title, len(unmeasured)) as bar:
            save = {signal: stack.enter_context(part.writer(())) for signal, part in parts.items()}
            for by_signal in unmeasured:
                for signal, job in by_signal.items():
                    model = tracer if signal.needs == "engine" else able.internals
                    for score in signal.scores(model, job, *as_given(self.scorer, [job], readout)):
                        save[signal](score)
                bar.update()

    def _unmeasured(
        self, cache: ScoreCache, parts: Mapping[Signal, Parts], jobs: Sequence[Job]
    ) -> list[dict[Signal, Job]]:
        """For each prompt, the variants that have a score and lack a signal. A segment's signal
        needs only its prompt's score."""
        keys = score_keys(jobs)
        flags = [cache.read(keys).status == "ok", *(p.read(keys).found for p in parts.values())]
        usable, *stored = (set(compress(keys, row)) for row in agreed(self.scorer, np.stack(flags)))
        by_prompt: list[dict[Signal, Job]] = [{} for _ in jobs]
        for signal, held in zip(parts, stored, strict=True):
            wanted = (set(keys) if signal.on == "segment" else usable) - held
            for by_signal, whole in zip(by_prompt, jobs, strict=True):
                key = whole.prompt.key
                job = Job(whole.prompt, tuple(edit for edit in whole.edits if key(edit) in wanted))
                if key() in usable and not wanted.isdisjoint(map(key, signal.variants_in(job))):
                    by_signal[signal] = job
        return list(filter(None, by_prompt))

    # Text that it writes once, and that every later run reads from the store.

    def write(self, prompts: Sequence[Conversation], max_tokens: int) -> list[Generated]:
        """Its reply to each prompt. Every host gets the leader's."""
        cache = self._exact_cache(WRITING)
        texts = cache.generated()
        if self.local and devices.several_hosts():
            keys = [_reply_key(prompt, max_tokens) for prompt in prompts]
            devices.require_same([cache.folder.name, keys], "their models or their rows")
        # Two jobs that wrote at once could each keep a reply of its own.
        with closing(self), texts.exclusively():
            replies = {prompt: _stored_reply(texts, prompt, max_tokens) for prompt in prompts}
            # A scorer that reviews decides itself whether to ask again for what it did not get.
            final = ("ok",) if self.able.reviews else ("ok", "unanswered", "too_long")
            wanted = np.array([not r or r.status not in final for r in replies.values()], bool)
            missing = list(compress(replies, devices.leaders(wanted)))
            if missing and (self.local or devices.is_leader()):
                for prompt, reply in self._generate(missing, max_tokens):
                    texts[_reply_key(prompt, max_tokens, reply.status == "ok")] = asdict(reply)
                    replies[prompt] = reply
        self._register(cache, WRITING)
        written = [reply and asdict(reply) for reply in map(replies.get, prompts)]
        return [Generated(**reply) for reply in devices.leaders_value(written)]

    def stored_replies(self, prompts: Sequence[Conversation], max_tokens: int) -> list[Generated]:
        for texts in (cache.generated() for cache in self.lookup(WRITING)):
            stored = (_stored_reply(texts, prompt, max_tokens) for prompt in prompts)
            if len(replies := list(filter(None, stored))) == len(prompts):
                return replies
        raise JaxfidError(
            f"The store {self.shared.store.root} lacks replies of {self.name} to these prompts, "
            f"at task.max_tokens={max_tokens}. Generate them with command=run, or check store=."
        )

    def _generate(
        self, prompts: Sequence[Conversation], max_tokens: int
    ) -> Iterator[tuple[Conversation, Generated]]:
        if (generate := self.able.generate) is None:
            raise JaxfidError(
                f"{self.name} cannot generate text. Name a local or an API model for that, or give "
                "the scorer Capabilities(generate=...)."
            )
        with progress_bar(self.name, f"writing {len(prompts):,} replies", len(prompts)) as bar:
            for number, (prompt, reply) in enumerate(
                zip_longest(prompts, generate(prompts, max_tokens)), 1
            ):
                if not (prompt and isinstance(reply, Generated) and isinstance(reply.text, str)):
                    raise JaxfidError(
                        f"The `generate` of {self.name} must yield one jaxfid.Generated(text) for "
                        f"each of the {counted(len(prompts), 'conversation')}. Its reply number "
                        f"{number} was {reply!r:.60}."
                    )
                yield prompt, reply
                bar.update()


def _stored_reply(texts: Replies, prompt: Conversation, max_tokens: int) -> Generated | None:
    keys = (_reply_key(prompt, max_tokens, answered) for answered in (True, False))
    return next((Generated(**texts[key]) for key in keys if key in texts), None)


def _reply_key(prompt: Conversation, max_tokens: int, answered: bool = True) -> str:
    """A log keeps a key's first entry, so a failure must not take the place of a later reply."""
    return f"{prompt.key()}:{max_tokens}" + ("" if answered else ":unanswered")


def pending(scorer: Scorer, cache: ScoreCache, jobs: Sequence[Job], readout: Readout) -> list[Job]:
    """The jobs cut down to their missing edits. A prompt that is too long needs no edits."""
    if capabilities_of(scorer).reviews:
        return list(jobs)
    records = cache.read(score_keys(jobs), readout.extras)
    wanted = ~records.found | (records.status == "failed")
    states = np.stack([wanted, records.status == "too_long"], axis=1)
    flags, left = iter(agreed(scorer, states).tolist()), []
    for job in jobs:
        missing, too_long = zip(*islice(flags, len(job.variants)), strict=True)
        if any(missing) and not too_long[0]:
            edits = tuple(compress(job.edits, missing[1:]))
            left.append(Job(job.prompt, edits, resumed=not missing[0]))
    return left


def agreed(scorer: Scorer, flags: Bool[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape"]:
    """The leader's flags, if every host runs this scorer."""
    return devices.leaders(flags) if capabilities_of(scorer).local else flags


def progress_bar(model: str, work: str, total: int, quiet: bool = False) -> tqdm:
    """Only the leader shows one. A log file gets a line every ten seconds."""
    return tqdm(
        total=total,
        desc=f"{escaped(model)}: {work}",
        bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left",
        mininterval=0.2 if sys.stderr.isatty() else 10,
        smoothing=0,
        disable=quiet or not devices.is_leader(),
    )


# Under `task.reply_field`, a local model is given its JSON reply up to the label. An API writes
# that start itself, so it is no part of a conversation or of its key in the store.


def started(prompt: Conversation, readout: Readout) -> Conversation:
    """A prefill that names the field already leads up to the label."""
    if readout.reply_field is None:
        return prompt
    reasoning = prompt.prefill[: prompt.reasoning_end]
    start = prompt.prefill[prompt.reasoning_end :]
    if json.dumps(readout.reply_field.rpartition(".")[2], ensure_ascii=False) in start:
        return prompt
    return prompt.with_prefill(start + space_between(start) + readout.reply_start, reasoning)


def as_given(scorer: Scorer, jobs: Sequence[Job], readout: Readout) -> Sequence[Job]:
    """The jobs as this scorer gets them."""
    if readout.reply_field is None or not capabilities_of(scorer).local:
        return jobs
    return [
        Job(started(job.prompt, readout), tuple(_keeping(edit, job.prompt) for edit in job.edits))
        for job in jobs
    ]


def _keeping(edit: Any, prompt: Conversation) -> Any:
    """Deleting the prefill's turn must leave the start of the JSON."""
    if isinstance(edit, tuple):
        return tuple(_keeping(part, prompt) for part in edit)
    if edit.drops_turn and edit.turn == len(prompt.messages):
        return replace(edit, start=0, end=len(prompt.prefill), replacement="", drops_turn=False)
    return edit


def _scores_as_asked(scorer: Scorer, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
    """Each under the conversation and the edit that it was asked for."""
    if (given := as_given(scorer, jobs, readout)) is jobs:
        yield from scorer.score(jobs, readout)
        return
    variants = ({"prompt": job.prompt, "edit": edit} for job in jobs for edit in job.variants)
    asked: dict[str, Any] = dict(zip(score_keys(given), variants, strict=True))
    for score in scorer.score(given, readout):
        yield replace(score, **asked[score.prompt.key(score.edit)])
