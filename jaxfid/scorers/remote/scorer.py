"""Label log-probabilities from an API."""

from collections.abc import Generator, Iterator, Sequence
from weakref import WeakSet

from jaxfid.config.settings import ApiSettings, ModelSettings
from jaxfid.errors import JaxfidError
from jaxfid.records import Capabilities, Job, ModelInfo, Readout, Score, digest
from jaxfid.scorers.remote.budget import Budget, Quote, Usage
from jaxfid.scorers.remote.endpoint import Endpoint
from jaxfid.scorers.remote.interview import Interview
from jaxfid.scorers.remote.questions import Calls
from jaxfid.scorers.remote.truncation import CONTROL_TOKENS
from jaxfid.store.store import Store

#: Raised when a correction changes how replies are read. The stored ones are then read again.
METHOD = 2


class RemoteScorer:
    def __init__(
        self, model: ModelSettings, api: ApiSettings, store: Store, budget: Budget
    ) -> None:
        self.name = model.name
        self.capabilities = Capabilities(
            conversations=True, top_k=True, reviews=api.retry_unanswered or api.update_version
        )
        self._model, self._api, self._store, self._budget = model, api, store, budget
        self._endpoint = Endpoint(model, api, store, budget)
        self.address = self._endpoint.address
        self._interviews: dict[str, Interview] = {}
        self._runs: WeakSet[Generator[Score, None, None]] = WeakSet()

    def fingerprint(self) -> str:
        return self.asking if METHOD == 1 else digest([METHOD, self.asking])

    @property
    def asking(self) -> str:
        """Names the server and the request options, whatever is made of the replies."""
        api = self._api
        options = [api.top_k, api.extra, api.max_tokens, api.continuation, api.repeat]
        return digest([self.address.identity, options])

    def quote(self, jobs: Sequence[Job], readout: Readout) -> Quote:
        """Needs neither a key nor the network."""
        return self._quote(self._plan(jobs, readout), readout)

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
        self._runs.add(run)
        return run

    def describe(self, readout: Readout) -> ModelInfo:
        address, interview = self.address, self._interview(readout)
        earlier = self._store.shelf(self.fingerprint(), readout).read_info()

        def with_earlier(key: str, seen: set[str]) -> list[str]:
            return sorted({*seen, *(earlier.details.get(key, []) if earlier else [])} - {""})

        details = {
            "kind": "api",
            "provider": address.provider,
            "model": address.model,
            "base_url": address.url,
            "vertex": address.vertex,
            "top_k": self._api.top_k,
            "continuation": None if readout.labels else self._api.continuation,
            "pinned": list(interview.pins.names),
            CONTROL_TOKENS: interview.control_tokens,
            "system_fingerprints": with_earlier("system_fingerprints", interview.backends),
            "served_as": with_earlier("served_as", interview.versions),
        }
        return ModelInfo(
            family=self._model.family or address.model,
            open_weights=bool(self._model.open_weights),
            parameters=self._model.parameters,
            notes=interview.pins.notes(),
            details=details,
        )

    def close(self) -> None:
        for run in list(self._runs):  # One that was left half read still holds the lock.
            run.close()
        self._endpoint.close()

    def _interview(self, readout: Readout) -> Interview:
        if readout.key not in self._interviews:
            interview = Interview(self._endpoint, self._api, readout, self.asking)
            self._interviews[readout.key] = interview
        return self._interviews[readout.key]

    def _plan(self, jobs: Sequence[Job], readout: Readout) -> Calls:
        if any(job.prompt.prefill for job in jobs):
            raise JaxfidError(f"{self.name} cannot be given the start of its reply. Remove it.")
        # Under the first method nothing was pinned, and `asking` was the fingerprint.
        begun_unpinned = self._store.shelf(self.asking, readout).folder.exists()
        return self._interview(readout).plan(jobs, begun_unpinned)

    def _quote(self, calls: Calls, readout: Readout) -> Quote:
        sizes = [request.likely_tokens for request in self._interview(readout).waiting(calls)]
        tokens = Usage(sum(size.input for size in sizes), sum(size.output for size in sizes))
        cached = len(calls) * (2 if self._api.repeat else 1) - len(sizes)
        return Quote(len(sizes), cached, tokens.input, tokens.output, tokens.usd(self._api))
