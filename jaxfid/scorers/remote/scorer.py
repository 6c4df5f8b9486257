"""Scores from an API. All that the rest of jaxfid needs of such a model is here."""

import logging
import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakSet

from jaxfid.config.api import ApiSettings
from jaxfid.config.model import ModelSettings
from jaxfid.core import (
    Capabilities,
    Conversation,
    Facts,
    Generated,
    Job,
    ModelInfo,
    Note,
    Readout,
    Score,
    digest,
    variant_edits,
)
from jaxfid.core.conversation import DEFINITION
from jaxfid.core.errors import JaxfidError, counted
from jaxfid.core.scorer import ServerFailure
from jaxfid.scorers import counting
from jaxfid.scorers.remote.batch import Batch, GivesOnlyText
from jaxfid.scorers.remote.budget import Budget, Quote
from jaxfid.scorers.remote.client import Client
from jaxfid.scorers.remote.failures import CallFailed, refuses_log_probs
from jaxfid.scorers.remote.given_text import GivenTextReader, OptionsReader
from jaxfid.scorers.remote.history import History, notes_on_pins
from jaxfid.scorers.remote.paths import (
    FirstStepReader,
    PathReader,
    ThriftyPathReader,
    may_start_alike,
)
from jaxfid.scorers.remote.provider import REASONING, SPEAKERS
from jaxfid.scorers.remote.quotes import Estimate
from jaxfid.scorers.remote.readers import (
    Case,
    EventReader,
    FirstTokenReader,
    LabelReader,
    SampledReader,
    Scores,
)
from jaxfid.scorers.remote.writing import TextReader, written
from jaxfid.store.earlier import where_set, without_rule
from jaxfid.store.store import ScoreCache, Store

log = logging.getLogger(__name__)

#: Raised when a correction changes how replies are read. The stored ones are then read again.
METHOD = 4

#: No tokenizer has one token for two words.
_SEVERAL_WORDS = re.compile(r"[^\W_][\s_/-]+[^\W_]")


class RemoteScorer:
    def __init__(
        self, model: ModelSettings, api: ApiSettings, store: Store, budget: Budget
    ) -> None:
        self.name = model.name
        self._model, self._api, self._store = model, api, store
        self.client = Client(model, api, store, budget)
        self.address, self.asking = self.client.address, self.client.asking
        #: The replies to each variant, if they are sampled. The readout may decide that.
        self.samples = api.samples if self.client.api.readout == "sample" else None
        self.capabilities = Capabilities(
            conversations=True,
            options=True,
            responses=True,
            events=counting.EVENTS,
            generate=self.generate,
            top_k=not self.samples,
            reviews=api.retry_unanswered or api.update_version or bool(api.refresh),
        )
        self._history, self._starts_alike = History(self.client), False
        self._readers: dict[tuple[str, int, int], LabelReader] = {}
        #: Those of the last `select` that may hold more than a request can.
        self._prompts: list[Conversation] = []
        #: Why no request can hold some of those.
        self._refusals: dict[Conversation, str] = {}
        self._runs: WeakSet[Generator[Any, None, None]] = WeakSet()

    # Its scores in the store

    def select(self, jobs: Sequence[Job], readout: Readout, stored_only: bool = False) -> None:
        """Chooses the period for these jobs. Each period has a fingerprint of its own."""
        self.samples = self._api.samples if self._method(readout) == "sample" else None
        self._starts_alike = may_start_alike(readout)
        self._prompts = [job.prompt for job in jobs if not job.prompt.is_prompt]
        self._refusals = dict(self._unwritable(readout))
        if not self._askable(jobs):  # That is the settings' fault, and is raised as such.
            self._refusals = {}
        self._history.choose(partial(self._reader, readout), self._askable(jobs), stored_only)

    def fingerprint(self) -> str:
        period = self._history.period
        drawn = [[self.samples, counting.METHOD]] if self.samples else []
        return digest([METHOD, self.asking, *drawn, *([period] if period > 1 else [])])

    def aliases(self) -> list[dict[str, Any]]:
        """The names of its score cache: by the settings alone, and with the server too."""
        api, period = self._api, self._history.period
        alias: dict[str, Any] = {"name": self.name, "id": self._model.id, "top_k": api.top_k}
        alias |= {"continuation": api.continuation, "extra": digest(api.extra)}
        alias |= where_set(
            template="raw" if self._model.template == "raw" else None,
            readout=None if api.readout == "auto" else api.readout,
            samples=self.samples,
            tools=api.tools and digest([api.tools, api.tool_choice]),
            reply_tokens=api.reply_tokens,
            period=api.period,
        )
        return [alias, alias | where_set(asking=self.asking, period=period > 1 and period)]

    def stored(self, readout: Readout) -> list[ScoreCache]:
        """The score caches that the settings may stand for, the likeliest first."""
        store, readout = self._store, without_rule(readout)
        last, exact = (store.lookup(alias, readout) for alias in self.aliases())
        caches = [exact, store.scores(self.fingerprint(), readout)]
        if self._history.period == 1:
            caches.append(self._first_scores(readout))
        if last and (info := last.read_info()) and self._may_have_given(info.facts):
            caches.append(last)
        by_folder = {cache.folder: cache for cache in caches if cache and cache.folder.is_dir()}
        return list(by_folder.values())

    def _first_scores(self, readout: Readout) -> ScoreCache:
        """Version 1.0.0 named a model's scores by its server and request options alone."""
        return self._store.scores(self.asking, readout)

    def _may_have_given(self, facts: Facts) -> bool:
        """The server that was last used will do, unless the settings name another."""
        if facts.base_url == self.address.url:
            return facts.period == self._history.period
        return not self.address.chosen

    def stale_notes(self, info: ModelInfo) -> list[Note]:
        """Where stored scores are not what a run would give now."""
        notes = counting.stale_notes(info) if self.samples else []
        if self._starts_alike and info.facts.reader == 1:
            text = (
                'an earlier version read its labels, and could take "10" for "1"; command=run '
                "reads each to its end"
            )
            notes = notes or [Note("earlier_method", text)]
        if (url := info.facts.base_url) != self.address.url:
            text = f"its stored scores are from {url}; api.base_url chooses another server"
            notes.append(Note("other_server", text))
        return notes

    # Before any call. None of this needs a key or the network.

    def reads_first_token(self, readout: Readout) -> bool:
        """Otherwise labels are read along a reply, or by sampling."""
        return self._method(readout) == "first_token"

    def require_possible(self, readout: Readout, prefilled: bool = False) -> None:
        """Raises if the settings alone show that such a run must fail."""
        sample = Conversation(
            [("user", "?")],
            "So:" if prefilled else "",
            None if readout.labels else "yes",
            options=["a", "b"] if readout.options else (),
        )
        self._batch([Job(sample)], readout)

    def quote(self, jobs: Sequence[Job], readout: Readout) -> Quote:
        self.select(jobs, readout)
        reader = self._checked_reader(jobs, readout)
        estimate, jobs = Estimate(reader), reader.as_asked(self._askable(jobs))
        if reader.period == self._history.newest:
            scores = None  # A review may ask again for what has a score.
            if not self.capabilities.reviews:
                scores = self._store.scores(self.fingerprint(), reader.readout)
            jobs = [estimate.add_long(job, scores) for job in dict.fromkeys(jobs)]
        return self._quote(self._history.batch(reader, jobs), estimate)

    def quote_replies(self, conversations: Sequence[Conversation], max_tokens: int) -> Quote:
        """For `generate`."""
        batch = self._writing(conversations, max_tokens)
        return Estimate(batch.reader).add_batch(batch).quote()

    # Calls

    def generate(
        self, conversations: Sequence[Conversation], max_tokens: int
    ) -> Iterator[Generated]:
        for note in self._unsent(conversations):
            log.warning("%s", note.about(self.name))
        if (quote := self.quote_replies(conversations, max_tokens)).calls:
            self.address.key()
            self.client.budget.expect(self.name, quote)
        prompts = [prompt.with_completion(None) for prompt in conversations]
        self._runs.add(run := written(self._writing(prompts, max_tokens), prompts))
        return run

    def prepare(self, jobs: Sequence[Job], readout: Readout) -> None:
        batch, budget = self._batch(jobs, readout), self.client.budget
        if not (quote := self._quote(batch)).calls:
            return
        if self._model.notice:
            log.warning("%s: %s", self.name, self._model.notice)
        self.address.key()
        if not batch.reader.reads_whole_reply:
            budget.expect(self.name, quote)
        try:
            with self.client.calling():
                accepted = 0 if batch.ended else batch.preflight()
        except (CallFailed, GivesOnlyText) as error:
            text_only = isinstance(error, GivesOnlyText) or refuses_log_probs(error.response)
            if self.samples or not (text_only and readout.labels):
                raise
            raise ServerFailure(f"{error} {self._offer_to_sample(jobs, readout)}") from None
        self._history.begin(batch.reader)
        if batch.reader.reads_whole_reply:
            # Only now is it known how long replies are, and how many a call gives.
            rest = self._quote(batch)
            budget.expect(self.name, replace(rest, calls=rest.calls + accepted))

    def score(self, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        batch = self._batch(jobs, readout)
        self._runs.add(run := batch.reader.gathered(self._scores(batch)))
        refused = (
            Score(job.prompt, edit, status="unanswered", note=self._refusals[job.prompt])
            for job in jobs
            if job.prompt in self._refusals
            for edit in job.variants
        )
        return _after(refused, run)

    def _scores(self, batch: Batch) -> Scores:
        self._history.check(batch)
        self._history.begin(batch.reader)
        with closing(batch.scores()) as scores:
            for score in scores:
                self._history.watch(score)
                yield score

    def finish(self) -> None:
        """Ends a refresh, once all of a run has succeeded. Until then the same command, repeated
        for the sake of another model or task, carries the refresh on."""
        self._history.finish()

    def close(self) -> None:
        for run in list(self._runs):  # One that was left half read still holds the lock.
            run.close()
        self.client.close()

    # For the manifest and the report

    def describe(self, readout: Readout) -> ModelInfo:
        reader, method, profile = self._reader(readout), self._method(readout), self.client.profile
        raw, given = self.client.provider.raw, readout.options or readout.by_token
        continuation = None
        if given or not readout.labels:
            continuation = self._api.continuation if method == "first_token" else "top_k"
        plain = continuation == "echo" and not raw

        notes = notes_on_pins(reader)
        if profile.continues_prefills.get(self.asking) is False:
            text = (
                "its server's token counts do not show whether it carries a prefill on. If it "
                "starts a new reply instead, the labels are read in the wrong place"
            )
            notes.append(Note("prefill_unchecked", text))
        if plain and given:
            text = "`echo` takes no chat template, so it is prompted in the plain format"
            notes.append(Note("echo_is_plain", text))

        check = self._history.last_check(reader)
        details = {
            "kind": "api",
            "provider": self.address.provider,
            "model": self.address.model,
            "base_url": self.address.url,
            "vertex": self.address.vertex,
            "readout": method,
            "reader": counting.METHOD,
            "samples": self.samples,
            "period": reader.period,
            "top_k": None if self.samples else self._api.top_k,
            "continuation": continuation,
            "format": "raw" if raw else "plain" if plain else "chat template",
            "pinned": list(reader.pinned),
            "control_prompt_tokens": profile.control_tokens.get(self.asking),
            "last_check": check,
            "has_changed": bool(check and check["changed"]),
        }
        return ModelInfo(
            family=self._model.family or self.address.model,
            open_weights=bool(self._model.open_weights),
            parameters=self._model.parameters,
            notes=tuple(notes),
            details=details,
        )

    def notes(self, readout: Readout) -> list[Note]:
        """Of this run, where `describe` is of the stored scores."""
        return [*self._history.notes(self._reader(readout)), *self._unsent(self._prompts)]

    def _unsent(self, prompts: Sequence[Conversation]) -> list[Note]:
        provider, counts = self.client.provider, Counter[str]()
        for prompt in prompts:
            held = {REASONING for turn in prompt.messages if turn.reasoning}
            held |= {SPEAKERS for turn in prompt.messages if turn.name and turn.role != "tool"}
            if held:
                counts.update(held & provider.lacks(prompt, self.client.profile.needs))
        return [
            Note("not_sent", f"its API has no place for {part}, in {counted(count, 'prompt')}")
            for part, count in sorted(counts.items())
        ]

    # From jobs to requests

    def _method(self, readout: Readout) -> str:
        """One of `api.readout`, but never `auto`."""
        method = self.client.api.readout
        if readout.event or (readout.label_pattern and method == "auto"):
            return "sample"
        if method == "first_token" and readout.reply_field:
            raise JaxfidError(
                "The first token of a JSON reply is not its label. Set api.readout=path or sample "
                f"for {self.name}, or leave out task.reply_field."
            )
        if method == "path" and not readout.labels:
            raise JaxfidError(
                "api.readout=path reads labels, and this task has none. Leave it out for "
                f"{self.name}."
            )
        if method != "auto":
            return method
        return "path" if _is_long(readout) or may_start_alike(readout) else "first_token"

    def _reader(self, readout: Readout, period: int | None = None) -> LabelReader:
        period, method = period or self._history.period, self._method(readout)
        readout = without_rule(readout)  # That is of a local model's tokens.
        if (key := (readout.key, len(readout.labels), period)) not in self._readers:
            kind: type[LabelReader] = FirstTokenReader
            if method == "sample":
                kind = EventReader if readout.event else SampledReader
            elif method == "path":
                is_long = _is_long(readout) or self._api.readout == "path"
                kind = PathReader if is_long else ThriftyPathReader
            elif may_start_alike(readout):
                kind = FirstStepReader
            elif self._api.continuation != "top_k" and (readout.options or not readout.labels):
                kind = OptionsReader if readout.options else GivenTextReader
            self._readers[key] = kind(self.client, readout, period)
        return self._readers[key]

    def _checked_reader(self, jobs: Sequence[Job], readout: Readout) -> LabelReader:
        reader = self._reader(readout)
        if not (self.client.provider.has_log_probs or isinstance(reader, SampledReader)):
            offer = self._offer_to_sample(jobs, readout)
            raise JaxfidError(f"{self.name} gives no log-probabilities. {offer}")
        by_default = self._api.readout == "auto" and type(reader) is PathReader
        if by_default and self._first_scores(reader.readout).folder.exists():
            raise JaxfidError(
                f"The store holds replies of one token from {self.name}, and a label has several "
                "words. Set api.readout=first_token to go on with those replies, or "
                "api.readout=path to pay for new ones that show such labels."
            )
        if self._api.tools and any(map(_deletes_a_tool, jobs)):
            raise JaxfidError(
                "The ablation deletes tools of the conversations' own, and api.tools could put "
                "them back. Leave out api.tools."
            )
        reader.require_readable(jobs)
        return reader

    def _batch(self, jobs: Sequence[Job], readout: Readout) -> Batch:
        reader = self._checked_reader(jobs, readout)
        return self._history.batch(reader, reader.as_asked(self._askable(jobs)))

    def _writing(self, prompts: Sequence[Conversation], max_tokens: int) -> Batch:
        jobs = [Job(prompt.with_completion(None)) for prompt in prompts]
        batch = Batch(TextReader(self.client, max_tokens), jobs)
        for request in batch.unanswered() if self._api.retry_unanswered else ():
            self.client.ask_again(request)
        return batch

    def _unwritable(self, readout: Readout) -> Iterator[tuple[Conversation, str]]:
        """A log's row may have a prefill or tools of its own, which the format has no place for."""
        raw = self.client.provider.raw
        for prompt in (prompt for prompt in self._prompts if prompt.prefill or raw):
            try:
                self._reader(readout, 1).request(Case(prompt, None))
            except JaxfidError as error:
                yield prompt, str(error).rstrip(".")

    def _askable(self, jobs: Sequence[Job]) -> list[Job]:
        return [job for job in jobs if job.prompt not in self._refusals]

    def _quote(self, batch: Batch, begun: Estimate | None = None) -> Quote:
        estimate = (begun or Estimate(batch.reader)).add_batch(batch)
        if check := self._history.drift_check(batch):
            estimate.add(check.most_requests())
        return estimate.quote()

    def _offer_to_sample(self, jobs: Sequence[Job], readout: Readout) -> str:
        """For a model that gives no log-probabilities: the other way, and its price."""
        api = replace(self._api, readout="sample", repeat=False, refresh=False, period=None)
        try:
            sampler = RemoteScorer(self._model, api, self._store, self.client.budget)
            quote = sampler.quote(jobs, readout)
        except JaxfidError as error:
            return f"api.readout=sample would read its text, but: {error}"
        price = "api.input_price and api.output_price would give the price"
        if quote.usd is not None:
            price = f"about ${quote.usd:,.4f}"
        return (
            f"To read its text, set api.readout=sample. That takes {counted(quote.calls, 'call')}, "
            f"with about {quote.input_tokens:,} input and {quote.output_tokens:,} output tokens; "
            f"{price}. {quote.note}"
        )


def _after(first: Iterator[Score], run: Scores) -> Scores:
    with closing(run):
        yield from first
        yield from run


def _is_long(readout: Readout) -> bool:
    """Whether no first token could show some label."""
    texts = () if readout.options else readout.stems or readout.labels
    return bool(readout.reply_field) or any(map(_SEVERAL_WORDS.search, texts))


def _deletes_a_tool(job: Job) -> bool:
    edits = chain.from_iterable(map(variant_edits, job.edits if job.prompt.tools else ()))
    return any(edit.role == DEFINITION and edit.drops_turn for edit in edits)
