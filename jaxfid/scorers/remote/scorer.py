"""Label log-probabilities from an API."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from weakref import WeakSet

from jaxfid.config.api import ApiSettings
from jaxfid.config.model import ModelSettings
from jaxfid.errors import JaxfidError
from jaxfid.records import (
    Capabilities,
    Conversation,
    Generated,
    Job,
    ModelInfo,
    Readout,
    Score,
    digest,
)
from jaxfid.scorers.remote import options
from jaxfid.scorers.remote.budget import Budget, Quote, Usage
from jaxfid.scorers.remote.endpoint import Endpoint
from jaxfid.scorers.remote.interview import Interview
from jaxfid.scorers.remote.questions import Calls
from jaxfid.scorers.remote.truncation import CONTROL_TOKENS
from jaxfid.scorers.remote.wire import Request, cannot_score
from jaxfid.scorers.remote.writer import Writer
from jaxfid.store.store import Store

#: Raised when a correction changes how replies are read. The stored ones are then read again.
METHOD = 2


class RemoteScorer:
    def __init__(
        self, model: ModelSettings, api: ApiSettings, store: Store, budget: Budget
    ) -> None:
        self.name = model.name
        self.capabilities = Capabilities(
            conversations=True,
            options=True,
            responses=True,
            generate=self.generate,
            top_k=True,
            reviews=api.retry_unanswered or api.update_version,
        )
        self._model, self._api, self._store, self._budget = model, api, store, budget
        self._endpoint = Endpoint(model, api, store, budget)
        self.address = self._endpoint.address
        self._interviews: dict[tuple[str, int], Interview] = {}
        self._runs: WeakSet[Generator[Score, None, None]] = WeakSet()

    def fingerprint(self) -> str:
        return self.asking if METHOD == 1 else digest([METHOD, self.asking])

    @property
    def asking(self) -> str:
        """Names the server and the request options, whatever is made of the replies."""
        api = self._api
        asked = [api.top_k, api.extra, api.max_tokens, api.continuation, api.repeat]
        raw = ["raw"] if self._endpoint.provider.raw else []
        return digest([self.address.identity, [*asked, *raw]])

    def quote(self, jobs: Sequence[Job], readout: Readout) -> Quote:
        """Needs neither a key nor the network."""
        return self._quote(self._plan(jobs, readout), readout)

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
        quote = self._quote(calls, readout)
        if quote.calls:
            self.address.key()
            self._budget.expect(self.name, quote)
            with self._endpoint.calling():
                self._interview(readout).probe.run(calls)

    def score(self, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        run = self._interview(readout).scores(self._plan(jobs, readout))
        if self._asks_by_option(readout):
            run = options.gathered(run, readout)
        self._runs.add(run)
        return run

    def describe(self, readout: Readout) -> ModelInfo:
        address, interview = self.address, self._interview(readout)
        earlier = self._store.shelf(self.fingerprint(), readout).read_info()

        raw, given = self._endpoint.provider.raw, readout.options or readout.by_token
        plain = self._api.continuation == "echo" and (given or not readout.labels) and not raw
        notes = (*interview.pins.notes(), *interview.probe.prefill.notes())
        if plain and given:
            notes += ("`echo` takes no chat template, so it is prompted in the plain format",)

        def with_earlier(key: str, seen: set[str]) -> list[str]:
            return sorted({*seen, *(earlier.details.get(key, []) if earlier else [])} - {""})

        details = {
            "kind": "api",
            "provider": address.provider,
            "model": address.model,
            "base_url": address.url,
            "vertex": address.vertex,
            "top_k": self._api.top_k,
            "continuation": None
            if readout.labels and not readout.options
            else self._api.continuation,
            "format": "raw" if raw else "plain" if plain else "chat template",
            "pinned": list(interview.pins.names),
            CONTROL_TOKENS: interview.control_tokens,
            "system_fingerprints": with_earlier("system_fingerprints", interview.backends),
            "served_as": with_earlier("served_as", interview.versions),
        }
        return ModelInfo(
            family=self._model.family or address.model,
            open_weights=bool(self._model.open_weights),
            parameters=self._model.parameters,
            notes=notes,
            details=details,
        )

    def close(self) -> None:
        for run in list(self._runs):  # One that was left half read still holds the lock.
            run.close()
        self._endpoint.close()

    def _interview(self, readout: Readout) -> Interview:
        if self._asks_by_option(readout):
            readout = options.AS_RESPONSE
        if (key := (readout.key, len(readout.labels))) not in self._interviews:
            self._interviews[key] = Interview(self._endpoint, self._api, readout, self.asking)
        return self._interviews[key]

    def _asks_by_option(self, readout: Readout) -> bool:
        return readout.options and self._api.continuation != "top_k"

    def _plan(self, jobs: Sequence[Job], readout: Readout) -> Calls:
        if self._asks_by_option(readout):
            jobs = options.jobs_by_option(jobs)
        elif self._api.continuation == "top_k":
            self._require_listable(jobs, readout)
        # Under the first method nothing was pinned, and `asking` was the fingerprint.
        begun_unpinned = self._store.shelf(self.asking, readout).folder.exists()
        return self._interview(readout).plan(jobs, begun_unpinned)

    def _require_listable(self, jobs: Sequence[Job], readout: Readout) -> None:
        why = "it is asked only for the likeliest first tokens of its own reply"
        if readout.by_token:
            raise JaxfidError(cannot_score(self.name, "a given response", why))
        for option in (one for job in jobs for one in job.prompt.options):
            if len(option.split()) > 1:
                raise JaxfidError(cannot_score(self.name, f"the option {option[:40]!r}", why))

    def _writer(self, conversations: Sequence[Conversation], max_tokens: int) -> Writer:
        return Writer(self._endpoint, self._api, self.asking, conversations, max_tokens)

    def _writer_quote(self, writer: Writer) -> Quote:
        distinct = len({request.key for request in writer.requests})
        return self._priced(writer.waiting(writer.requests), distinct)

    def _quote(self, calls: Calls, readout: Readout) -> Quote:
        needed = len(calls) * (2 if self._api.repeat else 1)
        return self._priced(self._interview(readout).waiting(calls), needed)

    def _priced(self, waiting: Iterable[Request], needed: int) -> Quote:
        sizes = [request.likely_tokens for request in waiting]
        tokens = Usage(sum(size.input for size in sizes), sum(size.output for size in sizes))
        cached = needed - len(sizes)
        return Quote(len(sizes), cached, tokens.input, tokens.output, tokens.usd(self._api))
