"""A run's first calls, made one at a time: a run that cannot work stops here."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

from jaxfid.core import Conversation
from jaxfid.core.errors import counted
from jaxfid.core.scorer import ServerFailure
from jaxfid.scorers.remote.asker import Asker
from jaxfid.scorers.remote.prefill import PrefillCheck
from jaxfid.scorers.remote.questions import Calls, Case
from jaxfid.scorers.remote.wire import NoAnswer, NoLogProbs, Request, Response

PROBES = 3
#: One sampled reply may lack a label by chance, so a trial prompt gets up to so many.
_DRAWS = 6


class GivesOnlyText(ServerFailure):
    """The replies came without log-probabilities."""


class Probe:
    """`asking` names the server and the request options."""

    def __init__(self, name: str, asker: Asker, asking: str) -> None:
        self._name, self._asker, self._questions = name, asker, asker.questions
        self._endpoint = asker.endpoint
        self._worked = f"worked:{asking}:{self._questions.method}"
        self._labelled = f"labelled:{asking}:{self._questions.readout.key}"
        self.prefill = PrefillCheck(self._endpoint, asking)
        self.passed = False
        #: Those that the last run accepted.
        self.replies: list[Response] = []

    def run(self, calls: Calls) -> None:
        self.replies = []
        if self.passed:
            return
        cache = self._endpoint.cache
        worked = self._worked in cache
        failed_rows: set[str] = set()
        usable: list[tuple[Request, Response]] = []
        reasons: list[NoAnswer] = []
        trials = self._trials(calls)
        # A text that is scored shows by its own tokens that the prompt ended there.
        prefilled = (case.prompt.prefill for cases in calls.values() for case in cases)
        if trials and self._questions.reads_own_reply and any(prefilled):
            self.prefill.run()
        tried: set[Conversation] = set()
        unanswered: set[Conversation] = set()
        for request in chain.from_iterable(map(self._requests, trials)):
            if request.row in failed_rows or request.prompt in unanswered:
                continue
            tried.add(request.prompt)
            response = self._endpoint.alone(partial(self._asker.try_out, request, worked))
            if response is None:
                failed_rows.add(request.row)
                if failure := self._asker.failed.get(request.key):
                    reasons.append(failure)
                continue
            problem = self._questions.problem(request, response)
            if problem:
                unanswered.add(request.prompt)
            if problem is None or problem.of_prompt:
                usable.append((request, response))
            if reason := problem or self._without_labels(request, response, calls):
                reasons.append(reason)
                continue
            self.passed = True
            break
        # All that is left of a resumed run may be the prompts that the server turns down.
        known = worked and (self._labelled in cache or not self._questions.readout.reply_field)
        if reasons and not (self.passed or (known and all(one.of_prompt for one in reasons))):
            raise self._failure(reasons, len(tried))
        for request, response in usable:
            self._endpoint.accept(request, response)
            self.replies.append(response)
        if self.passed:
            cache.remember(self._worked)
            cache.remember(self._labelled)

    def _trials(self, calls: Calls) -> list[Case]:
        """Short originals cost least. The last is of middle length, in case short rows are odd."""
        waiting = [
            cases[0]
            for cases in calls.values()
            if not all(map(self._asker.is_settled, self._questions.draws(cases[0])))
        ]
        waiting.sort(key=lambda case: (case.edit is not None, case.prompt.length))
        middle = max(PROBES - 1, sum(case.edit is None for case in waiting) // 2)
        return [*waiting[: PROBES - 1], *waiting[middle : middle + 1]]

    def _requests(self, case: Case) -> Iterator[Request]:
        """Planned anew after each call, which may show that the server gives one reply a call."""
        sent: set[str] = set()
        for _ in range(_DRAWS if self._questions.sampled else 1):
            draws = (one for one in self._questions.draws(case) if one.key not in sent)
            request = next((one for one in draws if not self._asker.is_settled(one)), None)
            if request is None or (sent and request.choices > 1):
                return
            sent.add(request.key)
            yield request

    def _without_labels(self, request: Request, reply: Response, calls: Calls) -> NoAnswer | None:
        """Set if neither this reply nor any earlier one lists a label."""
        if not self._questions.readout.labels or self._labelled in self._endpoint.cache:
            return None
        reason = self._questions.unlabelled(request, reply)
        return None if reason is None or self._stored_label(calls) else reason

    def _stored_label(self, calls: Calls) -> bool:
        cache = self._endpoint.cache
        for key in filter(cache.__contains__, calls):
            request = self._questions.request(calls[key][0])
            with suppress(NoAnswer):
                if self._questions.unlabelled(request, cache.response(key)) is None:
                    return True
        return False

    def _failure(self, reasons: list[NoAnswer], prompts: int) -> ServerFailure:
        if advised := [reason.advice for reason in reasons if reason.advice]:
            advice = advised[0]
        elif all(reason.of_prompt for reason in reasons):
            advice = "Shorten or reword the prompts, or choose another model."
        else:
            advice = "Check the model's api settings."
            if not self._questions.sampled:
                advice = "A model that thinks first may need that turned off in api.extra."
        why = "; ".join([*dict.fromkeys(map(str, reasons))][:PROBES])
        trials = counted(prompts, "trial prompt")
        text_only = any(isinstance(reason, NoLogProbs) for reason in reasons)
        kind = GivesOnlyText if text_only else ServerFailure
        return kind(f"{self._name} gave no usable answer to {trials}: {why}. {advice}")
