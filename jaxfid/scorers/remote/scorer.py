"""Scores from an API."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any
from weakref import WeakSet

from jaxfid.config.api import ApiSettings
from jaxfid.config.model import ModelSettings
from jaxfid.core import (
    Capabilities,
    Conversation,
    Generated,
    Job,
    ModelInfo,
    Readout,
    Score,
    digest,
)
from jaxfid.core.errors import JaxfidError
from jaxfid.core.notes import Note
from jaxfid.core.scorer import ServerFailure
from jaxfid.scorers import counting
from jaxfid.scorers.remote import options, review
from jaxfid.scorers.remote.budget import Budget, Quote
from jaxfid.scorers.remote.cache import folder_of
from jaxfid.scorers.remote.caller import CallFailed
from jaxfid.scorers.remote.description import described
from jaxfid.scorers.remote.drift import Drift, DriftCheck
from jaxfid.scorers.remote.endpoint import Endpoint
from jaxfid.scorers.remote.failures import refuses_log_probs
from jaxfid.scorers.remote.interview import Interview
from jaxfid.scorers.remote.methods import method_of
from jaxfid.scorers.remote.paths import PathQuestions
from jaxfid.scorers.remote.periods import Periods
from jaxfid.scorers.remote.probe import GivesOnlyText
from jaxfid.scorers.remote.questions import Calls, Questions
from jaxfid.scorers.remote.quoting import basis_of, offer_of, priced
from jaxfid.scorers.remote.sampling import SampledQuestions
from jaxfid.scorers.remote.tools import tools_of
from jaxfid.scorers.remote.wire import cannot_score
from jaxfid.scorers.remote.writer import Writer
from jaxfid.store.store import Shelf, Store

log = logging.getLogger(__name__)

#: Raised when a correction changes how replies are read. The stored ones are then read again.
METHOD = 3


class RemoteScorer:
    def __init__(
        self, model: ModelSettings, api: ApiSettings, store: Store, budget: Budget
    ) -> None:
        self.name = model.name
        self._endpoint = self.client = Endpoint(model, api, store, budget)
        self._given_api, self.version = api, api.version
        if api.readout == "auto" and not self._endpoint.provider.has_log_probs:
            api = replace(api, readout="sample")
        self.capabilities = Capabilities(
            conversations=True,
            options=True,
            responses=True,
            generate=self.generate,
            top_k=api.readout != "sample",
            reviews=api.retry_unanswered or api.update_version or bool(api.refresh),
        )
        self._model, self._api, self._store, self._budget = model, api, store, budget
        self.address = self._endpoint.address
        self.periods = Periods(self.name, api, folder_of(store, self.address.identity))
        self._interviews: dict[tuple[str, int, int], Interview] = {}
        #: What `api.refresh=N` found, by the readout's key.
        self._findings: dict[str, Drift] = {}
        self._runs: WeakSet[Generator[Score, None, None]] = WeakSet()

    def fingerprint(self) -> str:
        if METHOD == 1:
            return self.asking
        drawn = [[self.samples, counting.METHOD]] if self.samples else []
        period = [self.period] if self.period > 1 else []
        return digest([METHOD, self.asking, *drawn, *period])

    @property
    def period(self) -> int:
        return self.periods.current

    @property
    def samples(self) -> int | None:
        """The replies to each variant, if they are sampled."""
        return self._api.samples if self._api.readout == "sample" else None

    @cached_property
    def asking(self) -> str:
        """Names the server and the request options, whatever is made of the replies."""
        api = self._api
        asked = [api.top_k, api.extra, api.max_tokens, api.continuation, api.repeat]
        raw = ["raw"] if self._endpoint.provider.raw else []
        # These count only where they are set, so that earlier stores keep their names.
        tools = tools_of(api)
        later = {
            "readout": None if api.readout == "auto" else api.readout,
            "reply_tokens": api.reply_tokens,
            "tools": tools and asdict(tools),
        }
        used = [{key: value} for key, value in later.items() if value]
        return digest([self.address.identity, [*asked, *raw, *used]])

    def aliases(self) -> list[dict[str, Any]]:
        """The names of its score cache: by the settings alone, and with the server too."""
        api = self._given_api
        alias = {"name": self.name, "id": self._model.id, "top_k": api.top_k}
        alias |= {"continuation": api.continuation, "extra": digest(api.extra)}
        later = {
            "template": "raw" if self._model.template == "raw" else None,
            "readout": None if api.readout == "auto" else api.readout,
            "samples": self.samples,
            "tools": api.tools and digest([api.tools, api.tool_choice]),
            "reply_tokens": api.reply_tokens,
            "period": api.period,
        }
        alias |= {key: value for key, value in later.items() if value}
        period = {"period": self.period} if self.period > 1 else {}
        return [alias, alias | {"asking": self.asking} | period]

    def stored(self, readout: Readout) -> list[Shelf]:
        """The score caches that the settings may stand for, the likeliest first."""
        store, readout = self._store, replace(readout, rule=Readout.rule)
        last, exact = (store.recall(alias, readout) for alias in self.aliases())
        caches = [exact, store.shelf(self.fingerprint(), readout)]
        if self.period == 1:
            caches.append(store.shelf(self.asking, readout))
        if last and (info := last.read_info()):
            if info.facts.base_url != self.address.url:
                caches += [] if self.address.chosen else [last]
            elif info.facts.period == self.period:
                caches.append(last)
        return list({one.folder: one for one in caches if one and one.folder.is_dir()}.values())

    def stale_notes(self, info: ModelInfo) -> list[Note]:
        if (url := info.facts.base_url) == self.address.url:
            return []
        text = f"its stored scores are from {url}; api.base_url chooses another server"
        return [Note("other_server", text)]

    def finish(self) -> None:
        """Ends a refresh. Call it once all of a run has succeeded."""
        self.periods.release()

    def select(self, jobs: Sequence[Job], readout: Readout, stored_only: bool = False) -> None:
        self.choose_period(jobs, readout, stored_only)

    def choose_period(
        self, jobs: Sequence[Job], readout: Readout, stored_only: bool = False
    ) -> None:
        """Turns to the period that holds the most of these jobs, unless the settings name one."""
        if stored_only:
            self.periods.renews = False

        def held_in(period: int) -> int:
            asker = self._interview(readout, period).asker
            return review.held(asker, self._as_asked(jobs, readout), self._api.version)

        self.periods.choose(held_in)

    def reads_first_token(self, readout: Readout) -> bool:
        """Otherwise labels are read along a reply, or by sampling."""
        return self._method(readout) == "first_token"

    def notes(self, readout: Readout) -> list[Note]:
        """Of this run, where `describe` is of the stored scores."""
        finding = self._findings.get(readout.key)
        if self._prompts_to_check and self._api.period:
            finding = Drift(0, None, "api.period is set; leave it out to check the model")
        texts = [*self.periods.notes(), *([finding.note] if finding else [])]
        return [Note("period", text) for text in texts]

    def quote(self, jobs: Sequence[Job], readout: Readout) -> Quote:
        """Needs neither a key nor the network."""
        self.choose_period(jobs, readout)
        quote = self._quote(self._plan(jobs, readout), readout)
        if self.reads_first_token(readout):
            return quote
        return replace(quote, note=basis_of(self.samples, self._interview(readout).lengths.mean))

    def require_possible(self, readout: Readout, prefilled: bool = False) -> None:
        """Raises if the settings alone show that such a run must fail. Makes no call."""
        sample = Conversation(
            [("user", "?")],
            "So:" if prefilled else "",
            None if readout.labels else "yes",
            options=["a", "b"] if readout.options else (),
        )
        self._plan([Job(sample)], readout)

    def quote_replies(self, conversations: Sequence[Conversation], max_tokens: int) -> Quote:
        """For `generate`, if every reply ran to its limit."""
        return self._writer_quote(self._writer(conversations, max_tokens))

    def generate(
        self, conversations: Sequence[Conversation], max_tokens: int
    ) -> Iterator[Generated]:
        writer = self._writer(conversations, max_tokens)
        if (quote := self._writer_quote(writer)).calls:
            self.address.key()
            self._budget.expect(self.name, quote)
        return writer.replies()

    def prepare(self, jobs: Sequence[Job], readout: Readout) -> None:
        calls = self._plan(jobs, readout)
        if not (quote := self._quote(calls, readout)).calls:
            return
        if self._model.notice:
            log.warning("%s: %s", self.name, self._model.notice)
        self.address.key()
        by_first_token = self.reads_first_token(readout)
        if by_first_token:
            self._budget.expect(self.name, quote)
        with self._offering_samples(jobs, readout):
            self._interview(readout).try_out(calls)
        self.periods.begin()
        if not by_first_token:  # Only now is it known how long replies are, and how many a call.
            rest, tried = self._quote(calls, readout), self._interview(readout).probe.replies
            self._budget.expect(self.name, replace(rest, calls=rest.calls + len(tried)))

    def score(self, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        run = self._scores(self._plan(jobs, readout), readout)
        if self._asks_by_option(readout):
            run = options.gathered(run, readout)
        self._runs.add(run)
        return run

    def describe(self, readout: Readout) -> ModelInfo:
        earlier = self._store.shelf(self.fingerprint(), readout).read_info()
        method, finding = self._method(readout), self._findings.get(readout.key)
        info = described(self._model, self._api, self._interview(readout), readout, method, earlier)
        return replace(info, details={**info.details, "last_check": finding and asdict(finding)})

    def close(self) -> None:
        for run in list(self._runs):  # One that was left half read still holds the lock.
            run.close()
        self._endpoint.close()

    def _scores(self, calls: Calls, readout: Readout) -> Generator[Score, None, None]:
        if check := self._drift_check(calls, readout):
            with self._endpoint.calling():
                self._findings[readout.key] = check.run()
        self.periods.begin()
        yield from self._interview(readout).scores(calls)
        self.periods.finish()

    def _interview(self, readout: Readout, period: int | None = None) -> Interview:
        method, period = self._method(readout), period or self.period
        if self._asks_by_option(readout):
            readout = options.AS_RESPONSE
        if (key := (readout.key, len(readout.labels), period)) not in self._interviews:
            endpoint, api = self._endpoint, self._api
            if method == "sample":
                questions: Questions = SampledQuestions(endpoint, api, readout, period)
            else:
                kind = PathQuestions if method == "path" else Questions
                questions = kind(endpoint.provider, api, readout, period)
            ended = period < self.periods.newest
            self._interviews[key] = Interview(endpoint, api, questions, self.asking, ended)
        return self._interviews[key]

    def _method(self, readout: Readout) -> str:
        return method_of(self.name, self._api, readout, self._is_from_version_1(readout))

    def _is_from_version_1(self, readout: Readout) -> bool:
        """Whether version 1.0.0 scored this readout. `asking` was then the fingerprint."""
        return self._store.shelf(self.asking, readout).folder.exists()

    def _asks_by_option(self, readout: Readout) -> bool:
        scores_text = self._api.continuation != "top_k" and self.reads_first_token(readout)
        return readout.options and scores_text

    def _as_asked(self, jobs: Sequence[Job], readout: Readout) -> Sequence[Job]:
        return options.jobs_by_option(jobs) if self._asks_by_option(readout) else jobs

    def _plan(self, jobs: Sequence[Job], readout: Readout) -> Calls:
        if not (self._endpoint.provider.has_log_probs or self.samples):
            offer = self._offer(jobs, readout)
            raise JaxfidError(f"{self.name} gives no log-probabilities. {offer}")
        if self.samples:
            counting.require_countable(self.name, readout, jobs)
        elif self._api.continuation == "top_k" and self.reads_first_token(readout):
            self._require_listable(jobs, readout)
        begun_unpinned = self._is_from_version_1(readout)
        return self._interview(readout).plan(self._as_asked(jobs, readout), begun_unpinned)

    def _require_listable(self, jobs: Sequence[Job], readout: Readout) -> None:
        why = "it is asked only for the likeliest first tokens of its own reply"
        if readout.by_token:
            raise JaxfidError(cannot_score(self.name, "a given response", why))
        for option in (one for job in jobs for one in job.prompt.options):
            if len(option.split()) > 1:
                refusal = cannot_score(self.name, f"the option {option[:40]!r}", why)
                raise JaxfidError(f"{refusal} api.readout=path or sample reads it from the reply.")

    def _writer(self, conversations: Sequence[Conversation], max_tokens: int) -> Writer:
        return Writer(self._endpoint, self._api, self.asking, conversations, max_tokens)

    def _writer_quote(self, writer: Writer) -> Quote:
        waiting = writer.waiting(writer.requests)
        return priced(waiting, len({one.key for one in writer.requests}) - len(waiting), self._api)

    def _quote(self, calls: Calls, readout: Readout) -> Quote:
        check = self._drift_check(calls, readout)
        return self._interview(readout).quote(calls, check.most_requests() if check else ())

    def _drift_check(self, calls: Calls, readout: Readout) -> DriftCheck | None:
        """None once it has been made."""
        if not self._prompts_to_check or self._api.period or readout.key in self._findings:
            return None
        return DriftCheck(self._interview(readout).asker, calls, self._prompts_to_check)

    @property
    def _prompts_to_check(self) -> int:
        return 0 if self._api.refresh is True else int(self._api.refresh)

    @contextmanager
    def _offering_samples(self, jobs: Sequence[Job], readout: Readout) -> Iterator[None]:
        """Adds the other way, and its price, to a refusal of log-probabilities."""
        try:
            yield
        except (CallFailed, GivesOnlyText) as error:
            text_only = isinstance(error, GivesOnlyText) or refuses_log_probs(error.response)
            if self.samples or not (text_only and readout.labels):
                raise
            raise ServerFailure(f"{error} {self._offer(jobs, readout)}") from None

    def _offer(self, jobs: Sequence[Job], readout: Readout) -> str:
        api = replace(self._api, readout="sample", repeat=False, refresh=False, period=None)
        try:
            quote = RemoteScorer(self._model, api, self._store, self._budget).quote(jobs, readout)
        except JaxfidError as error:
            return f"api.readout=sample would read its text, but: {error}"
        return offer_of(quote)
