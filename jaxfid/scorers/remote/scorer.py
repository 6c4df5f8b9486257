"""Label log-probabilities from an API."""

import heapq
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple
from weakref import WeakSet

from numpy.typing import ArrayLike

from jaxfid.config.settings import ApiSettings, ModelSettings
from jaxfid.errors import JaxfidError, counted
from jaxfid.records import (
    Capabilities,
    Conversation,
    Job,
    ModelInfo,
    Readout,
    Score,
    Variant,
    digest,
)
from jaxfid.scorers.remote.budget import Budget, Quote, Usage
from jaxfid.scorers.remote.endpoint import Endpoint
from jaxfid.scorers.remote.reading import LabelValues, from_listing, from_prompt_tokens
from jaxfid.scorers.remote.wire import NoAnswer, Request, Response
from jaxfid.signals.outputs import FLOOR, LOG_PROBS, REPEAT_LOG_PROBS
from jaxfid.store.store import Store

#: Raised when a correction changes how replies are read. The stored ones are then read again.
METHOD = 1
PROBES = 3


class Case(NamedTuple):
    prompt: Conversation
    edit: Variant


#: The cases that share each request, by its key. Bodies are rebuilt, to keep memory small.
Calls = dict[str, list[Case]]


class RemoteScorer:
    capabilities = Capabilities(conversations=True)

    def __init__(
        self, model: ModelSettings, api: ApiSettings, store: Store, budget: Budget
    ) -> None:
        self.name = model.name
        self._model, self._api, self._budget = model, api, budget
        self._endpoint = Endpoint(model, api, store, budget)
        self._probed: set[str] = set()
        self._seen: dict[str, set[str]] = {"system_fingerprints": set(), "served_as": set()}
        self._runs: WeakSet[Generator[Score, None, None]] = WeakSet()

    def fingerprint(self) -> str:
        return self._asking if METHOD == 1 else digest([METHOD, self._asking])

    @property
    def _asking(self) -> str:
        """Names the server and the request options, whatever is made of the replies."""
        api = self._api
        options = [api.top_k, api.extra, api.max_tokens, api.continuation, api.repeat]
        return digest([self._endpoint.address.identity, options])

    def quote(self, jobs: Sequence[Job], readout: Readout) -> Quote:
        """Needs neither a key nor the network."""
        return self._quote(self._plan(jobs, readout), readout)

    def prepare(self, jobs: Sequence[Job], readout: Readout) -> None:
        plan = self._plan(jobs, readout)
        quote = self._quote(plan, readout)
        if quote.calls:
            self._endpoint.address.key()
            self._budget.expect(self.name, quote)
            with self._endpoint.calling():
                self._probe(plan, readout)

    def score(self, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        run = self._run(self._plan(jobs, readout), readout)
        self._runs.add(run)
        return run

    def describe(self, readout: Readout) -> ModelInfo:
        address = self._endpoint.address
        details = {
            "kind": "api",
            "provider": address.provider,
            "model": address.model,
            "base_url": address.url,
            "vertex": address.vertex,
            "top_k": self._api.top_k,
            "continuation": None if readout.labels else self._api.continuation,
        }
        return ModelInfo(
            family=self._model.named_family() or address.provider,
            open_weights=bool(self._model.open_weights),
            parameters=self._model.parameters,
            details=details | {key: sorted(found) for key, found in self._seen.items()},
        )

    def close(self) -> None:
        for run in list(self._runs):  # One that was left half read still holds the lock.
            run.close()
        self._endpoint.close()

    def _run(self, plan: Calls, readout: Readout) -> Generator[Score, None, None]:
        yield from self._finished(plan, list(plan), readout)
        if not plan:
            return
        with self._endpoint.calling():
            self._probe(plan, readout)
            yield from self._finished(plan, list(plan), readout)
            if plan:
                with closing(self._endpoint.fetch(self._uncached(dict(plan), readout))) as arrivals:
                    for request in arrivals:
                        yield from self._finished(plan, [replace(request, draw=0).key], readout)

    def _finished(self, plan: Calls, keys: list[str], readout: Readout) -> Iterator[Score]:
        """Score those of `keys` whose replies are all in the cache, and strike them off."""
        for key in keys:
            if key in plan and key in self._endpoint.replies:
                requests = self._draws(plan[key][0], readout)
                if all(request.key in self._endpoint.replies for request in requests):
                    for case in plan.pop(key):
                        yield self._score(case, requests, readout)

    def _score(self, case: Case, requests: list[Request], readout: Readout) -> Score:
        prompt, edit = case
        try:
            reading = self._read(requests[0], prompt, readout)
        except NoAnswer as reason:
            return Score(prompt, edit, status=reason.status, note=str(reason))
        values: dict[str, ArrayLike] = {
            LOG_PROBS.name: reading.log_probs,
            FLOOR.name: reading.floor,
        }
        for again in requests[1:]:
            try:
                values[REPEAT_LOG_PROBS.name] = self._read(again, prompt, readout).log_probs
            except NoAnswer:
                values[REPEAT_LOG_PROBS.name] = readout.empty_log_probs()
        return Score(prompt, edit, values, note=reading.top if edit is None else None)

    def _read(
        self,
        request: Request,
        prompt: Conversation,
        readout: Readout,
        response: Response | None = None,
    ) -> LabelValues:
        body, provider = self._endpoint.body(request, response), self._endpoint.provider
        for key, found in (
            ("system_fingerprints", body.get("system_fingerprint")),
            ("served_as", body.get("model") or body.get("modelVersion")),
        ):
            if found:
                self._seen[key].add(str(found))
        if self._method(readout) == "top_k":
            return from_listing(provider.listing(body), readout, prompt.completion)
        return from_prompt_tokens(provider.prompt_tokens(body), readout, prompt.completion or "")

    def _probe(self, plan: Calls, readout: Readout) -> None:
        """Make the run's first calls one at a time, and stop it if none can be read."""
        method, replies = self._method(readout), self._endpoint.replies
        if method in self._probed:
            return
        # Short originals first: they cost least, and are the least likely to be turned down.
        candidates = heapq.nsmallest(
            PROBES,
            (cases[0] for key, cases in plan.items() if key not in replies),
            key=lambda case: (case.edit is not None, case.prompt.length),
        )
        trials = [self._draws(case, readout)[0] for case in candidates]
        tried: list[tuple[Request, Response]] = []
        reasons: list[NoAnswer] = []
        worked = f"worked:{self._asking}:{method}"
        for request in trials or list(islice(self._uncached(plan, readout), PROBES)):
            tried.append((request, self._endpoint.try_out(request)))
            try:
                self._read(request, request.prompt, readout, tried[-1][1])
            except NoAnswer as reason:
                reasons.append(reason)
            else:
                self._probed.add(method)
                break
        else:
            # All that is left of a resumed run may be the prompts that the server turns down.
            if reasons and not (worked in replies and all(one.of_prompt for one in reasons)):
                raise self._probe_failure(reasons, method)
        for request, response in tried:
            self._endpoint.accept(request, response)
        if method in self._probed and worked not in replies:
            replies[worked] = True

    def _probe_failure(self, reasons: list[NoAnswer], method: str) -> JaxfidError:
        if all(reason.of_prompt for reason in reasons):
            advice = "Shorten or reword the prompts, or choose another model."
        elif method == "top_k":
            advice = (
                "Choose a model and server that return log-probabilities; a model that thinks "
                "first needs that turned off in api.extra."
            )
        else:
            advice = f"This server lacks api.continuation={method}; set api.continuation=top_k."
        why = "; ".join(dict.fromkeys(map(str, reasons)))
        trials = counted(len(reasons), "trial prompt")
        return JaxfidError(f"{self.name} gave no usable answer to {trials}: {why}. {advice}")

    def _quote(self, plan: Calls, readout: Readout) -> Quote:
        sizes = [request.likely_tokens for request in self._uncached(plan, readout)]
        tokens = Usage(sum(size.input for size in sizes), sum(size.output for size in sizes))
        cached = len(plan) * (2 if self._api.repeat else 1) - len(sizes)
        return Quote(len(sizes), cached, tokens.input, tokens.output, tokens.usd(self._api))

    def _plan(self, jobs: Sequence[Job], readout: Readout) -> Calls:
        plan: Calls = {}
        for job in jobs:
            if job.prompt.prefill:
                raise JaxfidError(f"{self.name} cannot be given the start of its reply. Remove it.")
            for edit in job.variants:
                case = Case(job.prompt, edit)
                plan.setdefault(self._draws(case, readout)[0].key, []).append(case)
        return plan

    def _uncached(self, plan: Calls, readout: Readout) -> Iterator[Request]:
        for cases in plan.values():
            for request in self._draws(cases[0], readout):
                if request.key not in self._endpoint.replies:
                    yield request

    def _draws(self, case: Case, readout: Readout) -> list[Request]:
        prompt, provider = case.prompt.edited(case.edit), self._endpoint.provider
        if self._method(readout) == "top_k":
            request = provider.top_k_request(prompt)
        else:
            request = provider.continuation_request(prompt)
        return [request, replace(request, draw=1)] if self._api.repeat else [request]

    def _method(self, readout: Readout) -> str:
        return "top_k" if readout.labels else self._api.continuation
