"""The requests that a readout needs, and what is read from their replies."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxfid.config.api import ApiSettings
from jaxfid.core import Conversation, Job, Prompt, Readout, Score, Variant
from jaxfid.core.hashing import ListDigest
from jaxfid.scorers.remote import failures
from jaxfid.scorers.remote.cache import served_by
from jaxfid.scorers.remote.reading import (
    LabelValues,
    as_repeat,
    from_listing,
    from_prompt_tokens,
    from_response_tokens,
)
from jaxfid.scorers.remote.wire import Json, NoAnswer, Provider, Request, Response
from jaxfid.signals.outputs import FLOOR, LOG_PROBS

_UNLISTED_OPTIONS = (
    "An option of several tokens is never listed whole. Set api.readout=path or sample, or "
    "api.continuation for a server that scores a given text."
)

#: How a reply starts, and what to do about it. The first match counts.
_OPENINGS = (
    (
        r"[<\[◁]\W*(think|thought|reason|channel|begin_of_thought)|<$",
        "The model reasons before it answers. Turn that off in api.extra (vLLM and llama.cpp: "
        "chat_template_kwargs.enable_thinking=false), or set api.readout=sample.",
    ),
    (
        r"[{\[]|```",
        "The reply starts as JSON or code. Name the field that holds the label in "
        "task.reply_field, or ask for the bare label in the prompt.",
    ),
    (
        r"[*#_`]|[\"']*$",
        "The reply starts with markup or white space, and the label must come first. Ask for "
        "the bare label in the prompt, or set api.readout=sample.",
    ),
    (
        r"",
        "Ask in the prompt for one of the labels alone. If a label is several tokens, set "
        "api.readout=path or name its start in task.stems; if it is merely unlikely, raise "
        "api.top_k.",
    ),
)


class Case(NamedTuple):
    prompt: Conversation
    edit: Variant


#: The cases that share each request, by its key. Bodies are rebuilt, to keep memory small.
Calls = dict[str, list[Case]]
#: Each of a case's requests, with its reply.
Answers = Sequence[tuple[Request, Response]]


class Questions:
    """Reads the list of a reply's first tokens, or the scores of a given text."""

    #: One of `api.continuation`, or else a subclass's own. It is a part of keys in the cache.
    method = "top_k"

    def __init__(
        self, provider: Provider, api: ApiSettings, readout: Readout, period: int = 1
    ) -> None:
        self.readout, self._provider, self._api, self.period = readout, provider, api, period
        if not readout.labels:
            self.method = api.continuation
        #: A case's key is asked for many times, and a long body is slow to hash.
        self._hashed: dict[Case, ListDigest] = {}

    @property
    def reads_own_reply(self) -> bool:
        return self.method not in ("echo", "prompt_logprobs")

    @property
    def reads_whole_reply(self) -> bool:
        return self.method in ("path", "sample")

    @property
    def sampled(self) -> bool:
        return self.method == "sample"

    def calls(self, jobs: Sequence[Job]) -> Calls:
        calls: Calls = {}
        for job in jobs:
            for edit in job.variants:
                case = Case(job.prompt, edit)
                calls.setdefault(self.request(case).key, []).append(case)
        return calls

    def request(self, case: Case) -> Request:
        request = self._request(case.prompt.edited(case.edit), case.prompt)
        if case not in self._hashed:
            self._hashed[case] = ListDigest(request.body)
        row, hashed = case.prompt.key(), self._hashed[case]
        return replace(request, row=row, period=self.period, hashed=hashed)

    def draws(self, case: Case) -> list[Request]:
        """All that the case's score rests on, stored or not."""
        request = self.request(case)
        return [request, replace(request, draw=1)] if self._api.repeat else [request]

    def afresh(self, case: Case) -> list[Request]:
        """The requests for one more score of the case, whatever is stored."""
        return [self.request(case)]

    def control(self, like: Conversation) -> Request:
        """A short and harmless request, which shows the server apart from any row."""
        system = None if like.system is None else "Be brief."
        return self.request(Case(Prompt(system, "Say hello", like.completion and "there"), None))

    def sent(self, request: Request, send: Callable[[Request], Response]) -> Response:
        """Every call for a row goes through here."""
        return send(request)

    def score(self, case: Case, answers: Answers) -> Score:
        """Raises `NoAnswer`."""
        (request, response), *repeats = answers
        reading = self.read(request, response, case.prompt)
        values: dict[str, ArrayLike] = {
            LOG_PROBS.name: reading.log_probs,
            FLOOR.name: reading.floor,
            **reading.more,
        }
        for again in repeats:
            values |= as_repeat(self._repeated(*again, response, case.prompt), reading)
        note = reading.top if case.edit is None else None
        return Score(*case, values, note=note, served=served_by(response))

    def read(self, request: Request, response: Response, prompt: Conversation) -> LabelValues:
        """`prompt` gives the completion or the options. Raises `NoAnswer`."""
        return self._read(request, failures.body_of(request, response), prompt)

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

    def unlabelled(self, request: Request, response: Response) -> NoAnswer | None:
        """Set if a reply that has no `problem` says nothing of any label."""
        reading = self.read(request, response, request.prompt)
        if np.isfinite(reading.log_probs).any():
            return None
        reason = f"no label is among the first tokens ({reading.top})"
        return NoAnswer(reason, advice=self._advice(reading))

    def _request(self, prompt: Conversation, unedited: Conversation) -> Request:
        if self.method == "top_k":
            return self._provider.top_k_request(prompt)
        if not self.readout.by_token:
            return self._provider.continuation_request(prompt)
        # The unedited conversation decides on the space, so that all variants score one text.
        response = prompt.completion or ""
        sent = self._provider.lead(unedited, response) + response
        return self._provider.response_request(prompt.with_completion(sent))

    def _read(self, request: Request, body: Json, prompt: Conversation) -> LabelValues:
        if self.method == "top_k":
            return from_listing(self._provider.path(body)[0].listing, self.readout, prompt)
        tokens, completion = self._provider.prompt_tokens(body), prompt.completion or ""
        if self.readout.by_token:
            sent = request.prompt.completion or ""
            return from_response_tokens(tokens, self.readout, sent, completion)
        return from_prompt_tokens(tokens, self.readout, completion)

    def _advice(self, reading: LabelValues) -> str:
        if self.readout.options:
            return _UNLISTED_OPTIONS
        opening = reading.likeliest.strip().lower()
        return next(text for pattern, text in _OPENINGS if re.match(pattern, opening))

    def _repeated(
        self, request: Request, again: Response, first: Response, prompt: Conversation
    ) -> LabelValues | None:
        """Missing if another version gave it: that would pass a change off as noise."""
        if (served_by(again).version, again.pinned) != (served_by(first).version, first.pinned):
            return None
        try:
            return self.read(request, again, prompt)
        except NoAnswer:
            return None
