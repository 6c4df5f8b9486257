"""Models that give only text: several replies to each variant, whose labels are counted.

A stored reply holds one or more draws, and is filed under the number of its first. So a larger
`api.samples` goes on where the stored draws end, and a smaller one uses the first of them.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Int

from jaxfid.config.api import ApiSettings
from jaxfid.core import Conversation, Readout, Score
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.counting import Reply, counted_score
from jaxfid.scorers.remote import failures
from jaxfid.scorers.remote.cache import served_by
from jaxfid.scorers.remote.caller import CallFailed
from jaxfid.scorers.remote.endpoint import Endpoint
from jaxfid.scorers.remote.questions import Answers, Case, Questions
from jaxfid.scorers.remote.wire import Choice, NoAnswer, Request, Response
from jaxfid.signals.sampled import LABEL_COUNTS

#: The default limit on each reply. Most models that give only text reason first.
REPLY_TOKENS = 1024

#: In the cache once the server has given several replies to one call.
_HEEDS_N = "choices:several"
_OWN_OPTIONS = {
    "seed": "every call would repeat the same replies, and the model would seem sure",
    "n": "api.samples_per_call sets how many replies a call asks for",
}


class SampledQuestions(Questions):
    method = "sample"

    def __init__(self, endpoint: Endpoint, api: ApiSettings, readout: Readout, period: int) -> None:
        super().__init__(endpoint.provider, api, readout, period)
        self._endpoint = endpoint
        self._most = api.samples_per_call or endpoint.provider.most_choices
        #: In the cache once the server has refused, or ignored, a request for that many replies.
        self._singly = f"singly:{self._most}"
        for option, why in _OWN_OPTIONS.items():
            if endpoint.provider.sets(option):
                raise JaxfidError(f"Take {option} out of api.extra to sample replies: {why}.")
        if api.repeat:
            raise JaxfidError(
                "api.repeat and sampling cannot go together: the draws already show the model's "
                "noise. Raise api.samples instead."
            )

    def draws(self, case: Case) -> list[Request]:
        cache, first = self._endpoint.cache, self.request(case)
        requests, drawn, wanted = list[Request](), 0, self._api.samples
        while drawn < wanted:
            request = replace(first, draw=drawn)
            if request.key not in cache:
                # Calls in flight arrive in any order, so later draws may be stored already.
                later = range(drawn + 1, min(wanted, drawn + self._per_call))
                held = (at for at in later if replace(first, draw=at).key in cache)
                count = next(held, later.stop) - drawn
            elif not (count := self._count(request)):
                if self._endpoint.has(request):  # The prompt is turned down, and would be again.
                    return [*requests, request]
                count = 1
            requests.append(replace(request, choices=min(count, self._per_call)))
            drawn += count
        return requests

    def afresh(self, case: Case) -> list[Request]:
        first, wanted, step = self.request(case), self._api.samples, self._per_call
        return [
            replace(first, draw=at, choices=min(step, wanted - at)) for at in range(0, wanted, step)
        ]

    def sent(self, request: Request, send: Callable[[Request], Response]) -> Response:
        """Falls back on one reply a call, where the server refuses or ignores `n`."""
        if request.choices == 1:
            return send(request)
        try:
            response = send(request)
            if (given := len(self._given(request, response))) > 1:
                self._endpoint.cache.remember(_HEEDS_N)
            # A filter may leave one reply of several, which says nothing of other prompts.
            singly = given == 1 and _HEEDS_N not in self._endpoint.cache
        except CallFailed as failure:
            if not failures.may_refuse_choices(failure.response):
                raise
            response = send(replace(request, choices=1))
            singly = response.status == 200
        if singly:
            self._endpoint.cache.remember(self._singly)
        return response

    def score(self, case: Case, answers: Answers) -> Score:
        choices = [one for answer in answers for one in self._choices(*answer)]
        sources = [served_by(response) for _, response in answers]
        if len({(one.version, one.pinned) for one in sources}) > 1:
            raise NoAnswer("their replies are of different versions; set api.update_version=true")
        score = self._counted(case, choices[: self._api.samples])
        return replace(score, served=max(sources, key=lambda source: source.date))

    def counts(self, case: Case, answers: Answers) -> Int[np.ndarray, " answers"]:
        """Each label's replies, and lastly those with none."""
        choices = [one for answer in answers for one in self._given(*answer)][: self._api.samples]
        labelled = np.asarray(self._counted(case, choices).values[LABEL_COUNTS.name], int)
        return np.append(labelled, len(choices) - labelled.sum())

    def problem(self, request: Request, response: Response) -> NoAnswer | None:
        try:
            self._choices(request, response)
        except NoAnswer as reason:
            return reason
        return None

    def unlabelled(self, request: Request, response: Response) -> NoAnswer | None:
        choices = self._choices(request, response)
        score = self._counted(Case(request.prompt, None), choices)
        if np.any(score.values[LABEL_COUNTS.name]):
            return None
        if any(choice.cut_short for choice in choices):
            advice = f"Raise api.reply_tokens from {request.output_tokens}, reasoning included."
        elif self.readout.reply_field:
            advice = "Ask for that field in the prompt, a schema or a tool, and name the labels."
        else:
            advice = "Ask in the prompt for one of the labels."
        return NoAnswer(f"no label can be read from {score.note}", advice=advice)

    @property
    def _per_call(self) -> int:
        singly = self._provider.most_choices == 1 or self._singly in self._endpoint.cache
        return 1 if singly else self._most

    def _request(self, prompt: Conversation, unedited: Conversation) -> Request:
        return self._provider.sample_request(prompt, self._api.reply_tokens or REPLY_TOKENS)

    def _count(self, request: Request) -> int:
        return len(self._given(request, self._endpoint.cache.response(request.key)))

    def _given(self, request: Request, response: Response) -> list[Choice]:
        try:
            return self._choices(request, response)
        except NoAnswer:
            return []

    def _choices(self, request: Request, response: Response) -> list[Choice]:
        """Raises `NoAnswer` if there are none."""
        if choices := self._provider.choices(failures.body_of(request, response)):
            return choices
        raise NoAnswer("the reply holds no message")

    def _counted(self, case: Case, choices: list[Choice]) -> Score:
        prefill, replies = case.prompt.edited(case.edit).prefill, list[Reply]()
        for choice in choices:
            # llama.cpp repeats the prefill. It is no part of the answer, but may open its JSON.
            text = choice.text if self._provider.raw else choice.text.removeprefix(prefill)
            text = prefill + text if self.readout.reply_field else text
            replies.append(
                Reply() if choice.refusal else Reply(text, choice.calls, choice.cut_short)
            )
        score = counted_score(*case, replies, self.readout)
        refusals = (choice.refusal for choice in choices if choice.refusal)
        return replace(score, note=next(refusals, score.note))
