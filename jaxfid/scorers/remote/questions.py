"""The requests that a readout needs, and what is read from their replies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxfid.config.api import ApiSettings
from jaxfid.records import Conversation, Job, Prompt, Readout, Variant
from jaxfid.scorers.remote import failures
from jaxfid.scorers.remote.reading import (
    LabelValues,
    from_listing,
    from_prompt_tokens,
    from_response_tokens,
)
from jaxfid.scorers.remote.wire import Json, NoAnswer, Provider, Request, Response


class Case(NamedTuple):
    prompt: Conversation
    edit: Variant


#: The cases that share each request, by its key. Bodies are rebuilt, to keep memory small.
Calls = dict[str, list[Case]]


class Questions:
    def __init__(self, provider: Provider, api: ApiSettings, readout: Readout) -> None:
        self.readout, self._provider, self._repeat = readout, provider, api.repeat
        self.method = "top_k" if readout.labels else api.continuation

    def calls(self, jobs: Sequence[Job]) -> Calls:
        calls: Calls = {}
        for job in jobs:
            for edit in job.variants:
                case = Case(job.prompt, edit)
                calls.setdefault(self.request(case).key, []).append(case)
        return calls

    def request(self, case: Case) -> Request:
        prompt = case.prompt.edited(case.edit)
        if self.method == "top_k":
            request = self._provider.top_k_request(prompt)
        elif self.readout.by_token:
            # The unedited conversation decides on the space, so that all variants score one text.
            response = prompt.completion or ""
            sent = self._provider.lead(case.prompt, response) + response
            request = self._provider.response_request(prompt.with_completion(sent))
        else:
            request = self._provider.continuation_request(prompt)
        return replace(request, row=case.prompt.key())

    def draws(self, case: Case) -> list[Request]:
        request = self.request(case)
        return [request, replace(request, draw=1)] if self._repeat else [request]

    def control(self, like: Conversation) -> Request:
        """A short and harmless request, which shows the server apart from any row."""
        system = None if like.system is None else "Be brief."
        return self.request(Case(Prompt(system, "Say hello", like.completion and "there"), None))

    def read(self, request: Request, response: Response, prompt: Conversation) -> LabelValues:
        """`prompt` gives the completion or the options. Raises `NoAnswer`."""
        body, completion = failures.body_of(request, response), prompt.completion or ""
        if self.method == "top_k":
            return from_listing(self._provider.listing(body), self.readout, prompt)
        tokens = self._provider.prompt_tokens(body)
        if self.readout.by_token:
            sent = request.prompt.completion or ""
            return from_response_tokens(tokens, self.readout, sent, completion)
        return from_prompt_tokens(tokens, self.readout, completion)

    def problem(self, request: Request, response: Response) -> NoAnswer | None:
        try:
            self.read(request, response, request.prompt)
        except NoAnswer as reason:
            return reason
        return None

    def flaw(self, request: Request, body: Json) -> str | None:
        """Why a reply is of no use, where the same prompt may get a better one."""
        reason = self.problem(request, Response(200, body))
        return str(reason) if reason and not reason.of_prompt else None
