"""Makes the calls that a list of jobs needs: first a few alone, as a preflight, then the rest."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, filterfalse

from jaxfid.core import Conversation, Job, Score
from jaxfid.core.errors import JaxfidError, counted
from jaxfid.core.scorer import ServerFailure
from jaxfid.scorers.remote.budget import likely_tokens
from jaxfid.scorers.remote.provider import NoAnswer, NoLogProbs, Request, Response
from jaxfid.scorers.remote.readers import Case, LabelReader, SampledReader, Scores
from jaxfid.scorers.remote.truncation import TINY_CONTEXT, cut_prompts
from jaxfid.signals.outputs import PROMPT_TOKENS

log = logging.getLogger(__name__)

_TRIAL_PROMPTS = 3
#: One sampled reply may lack a label by chance, so a trial prompt gets up to so many.
_TRIAL_DRAWS = 6
#: The length of replies is measured on so many, which is enough for a quote.
_MEASURED_REPLIES = 400


class GivesOnlyText(ServerFailure):
    """The replies came without log-probabilities."""


class Batch:
    """A period that has `ended` gets no call."""

    def __init__(self, reader: LabelReader, jobs: Sequence[Job], ended: bool = False) -> None:
        self.reader, self.client, self.ended, self._jobs = reader, reader.client, ended, jobs
        #: The cases that share each request, by its key. Bodies are rebuilt, to keep memory small.
        self.cases = self._by_request(
            Case(job.prompt, edit) for job in jobs for edit in job.variants
        )
        #: How many rows the server's profile had a word on, when those keys were made.
        self._joined = len(self.client.profile.joined)
        #: Rows whose unedited prompt has failed. Their edits would be paid for in vain.
        self._lost: dict[Conversation, NoAnswer] = {}
        #: The server's count of each request's tokens, and a prompt that looks longer than that.
        self._counts: dict[str, int] = {}
        self._longer: Conversation | None = None

    def _by_request(self, all_cases: Iterable[Case]) -> dict[str, list[Case]]:
        shared: dict[str, list[Case]] = {}
        for case in all_cases:
            cases = shared.setdefault(self.reader.request(case).key, [])
            # The first says how many replies are drawn, and an unedited prompt needs the most.
            cases.insert(0 if case.edit is None else len(cases), case)
        return shared

    def _follow_profile(self) -> None:
        """A check of words, by this job or by another, may have changed some requests."""
        if (joined := len(self.client.profile.joined)) != self._joined:
            self.cases, self._joined = self._by_request(chain(*self.cases.values())), joined

    @property
    def prompts(self) -> list[Conversation]:
        return list(dict.fromkeys(case.prompt for case in chain(*self.cases.values())))

    def requests(self) -> Iterator[Request]:
        for cases in self.cases.values():
            yield from self.reader.most_draws(cases[0])

    def stored(self) -> Iterator[tuple[Request, Response]]:
        cache = self.client.cache
        for request in self.requests():
            if request.key in cache:
                yield request, cache[request.key]

    def unanswered(self) -> Iterator[Request]:
        """Those whose stored reply is of no use, and those of prompts that the server cut."""
        counts: dict[str, int] = {}
        for request, response in self.stored():
            if self.reader.problem(request, response):
                yield request
            count = response.status == 200 and self.client.provider.tokens_read(response.body)
            for prompt, edit in self.cases.get(request.key, []):
                if count:
                    counts[prompt.key(edit)] = count
        control = self.client.profile.control_tokens.get(self.client.asking)
        cut = cut_prompts(self._jobs, counts, control)
        for cases in self.cases.values():
            if any(case.prompt in cut for case in cases):
                yield from self.reader.most_draws(cases[0])

    # The preflight

    def preflight(self) -> int:
        """Makes the first calls one at a time, so that a run that cannot work stops there.
        Returns the number of replies that it accepted."""
        reader, client, profile = self.reader, self.client, self.client.profile
        if reader.checks(prompts := self.prompts) and any(self._waiting()):
            reader.check(prompts)
        self._follow_profile()
        if reader.passed_preflight or not (trials := self._trial_cases()):
            return 0
        method = f"{client.asking}:{reader.method}"
        has_worked = method in profile.worked
        usable, reasons, tried = self._try(trials, has_worked)
        stop = None
        if reader.passed_preflight:
            profile.worked.add(method)
            profile.labelled.add(reader.key)
        elif reasons:
            # All that is left of a resumed run may be the prompts that the server turns down.
            known = reader.key in profile.labelled or not reader.readout.reply_field
            may_go_on = (has_worked and known) or not reader.needs_an_answer
            if not (may_go_on and all(reason.of_prompt for reason in reasons)):
                stop = self._hopeless(reasons, tried)
        # A text in which no label was found may be read again, with task.label_pattern.
        for request, response in usable if not stop or isinstance(reader, SampledReader) else ():
            client.accept(request, response)
            self._measure(request)
        if stop:
            raise stop
        return len(usable)

    def _trial_cases(self) -> list[Case]:
        """Short originals cost least. The last is of middle length, in case short rows are odd."""
        waiting = [cases[0] for cases in self.cases.values() if any(self._unsettled(cases[0]))]
        waiting.sort(key=lambda case: (case.edit is not None, case.prompt.length))
        middle = max(_TRIAL_PROMPTS - 1, sum(case.edit is None for case in waiting) // 2)
        return [*waiting[: _TRIAL_PROMPTS - 1], *waiting[middle : middle + 1]]

    def _trial_requests(self, case: Case) -> Iterator[Request]:
        """Planned anew after each call, which may show that the server gives one reply a call."""
        sent: set[str] = set()
        for _ in range(_TRIAL_DRAWS if isinstance(self.reader, SampledReader) else 1):
            request = next((draw for draw in self._unsettled(case) if draw.key not in sent), None)
            if request is None or (sent and request.choices > 1):
                return
            sent.add(request.key)
            yield request

    def _try(
        self, trials: list[Case], has_worked: bool
    ) -> tuple[list[tuple[Request, Response]], list[NoAnswer], int]:
        """Until a reply passes. Returns the replies that are worth keeping, why each failed to
        pass, and the number of prompts that were tried."""
        reader, client = self.reader, self.client
        usable, reasons, failed_rows = [], [], set[str]()
        tried, unanswered = set[Conversation](), set[Conversation]()
        for request in chain.from_iterable(map(self._trial_requests, trials)):
            if request.row in failed_rows or request.prompt in unanswered:
                continue
            tried.add(request.prompt)
            if (response := client.try_out(request, reader, has_worked)) is None:
                failed_rows.add(request.row)
                if failure := client.failed.get(request.key):
                    reasons.append(failure)
                continue
            client.profile.pinned[reader.key] = list(response.pinned)
            if problem := reader.problem(request, response):
                unanswered.add(request.prompt)
            if problem is None or problem.of_prompt:
                usable.append((request, response))
            if (reason := problem or self._without_labels(request, response)) is None:
                reader.passed_preflight = True
                break
            reasons.append(reason)
        return usable, reasons, len(tried)

    def _without_labels(self, request: Request, response: Response) -> NoAnswer | None:
        """Set if neither this reply nor any earlier one holds a label."""
        reader = self.reader
        if not reader.readout.labels or reader.key in self.client.profile.labelled:
            return None
        reason = reader.unlabelled(request, response)
        readable = (answer for answer in self.stored() if not reader.problem(*answer))
        return reason if reason and all(reader.unlabelled(*answer) for answer in readable) else None

    def _hopeless(self, reasons: list[NoAnswer], prompts: int) -> ServerFailure:
        if advised := [reason.advice for reason in reasons if reason.advice]:
            advice = advised[0]
        elif all(reason.of_prompt for reason in reasons):
            advice = "Shorten or reword the prompts, or choose another model."
        elif isinstance(self.reader, SampledReader):
            advice = "Check the model's api settings."
        else:
            advice = "A model that thinks first may need that turned off in api.extra."
        why = "; ".join([*dict.fromkeys(map(str, reasons))][:_TRIAL_PROMPTS])
        trials = counted(prompts, "trial prompt")
        text_only = any(isinstance(reason, NoLogProbs) for reason in reasons)
        kind = GivesOnlyText if text_only else ServerFailure
        return kind(f"{self.client.name} gave no usable answer to {trials}: {why}. {advice}")

    # The scores

    def scores(self) -> Scores:
        """Each case's, as soon as its requests are settled. It is then struck off."""
        self._follow_profile()
        yield from self._finished(list(self.cases))
        if self.ended:
            note = (
                f"period {self.reader.period} has ended without them; a later api.period, or "
                "api.refresh=true, asks for them"
            )
            for case in chain.from_iterable(self.cases.values()):
                yield Score(*case, status="unanswered", note=note)
            return
        if self.reader.passed_preflight or any(self._waiting()):
            with self.client.calling():
                yield from self._fetched()
                self._count_a_short_prompt()
        for case in chain.from_iterable(self.cases.values()):
            yield Score(*case, status="failed", note=str(self._lost[case.prompt]))

    def _fetched(self) -> Scores:
        self.preflight()
        yield from self._finished(list(self.cases))
        # An undecided event takes more rounds, and so does a server that gives too few replies.
        while any(self._waiting()):
            with closing(self.client.fetch(self._waiting(), self.reader)) as arrivals:
                for request, _ in arrivals:
                    self._measure(request)
                    yield from self._finished([replace(request, draw=0).key])
            yield from self._finished(list(self.cases))

    def _waiting(self) -> Iterator[Request]:
        for cases in list(self.cases.values()):
            if not all(case.prompt in self._lost for case in cases):
                yield from self._unsettled(cases[0])

    def _unsettled(self, case: Case) -> Iterator[Request]:
        return filterfalse(self.client.is_settled, self.reader.draws(case))

    def _finished(self, keys: list[str]) -> Iterator[Score]:
        for key in keys:
            if key in self.cases and (key in self.client.cache or key in self.client.failed):
                requests = self.reader.draws(self.cases[key][0])
                # Each case that shares these replies reads as many as its own prompt calls for.
                waits = map(self.reader.waits, self.cases[key])
                if all(map(self.client.is_settled, requests)) and not any(waits):
                    for case in self.cases.pop(key):
                        yield self._score(case, requests)

    def _score(self, case: Case, requests: list[Request]) -> Score:
        for request in requests:
            if failure := self.client.failed.get(request.key):
                if case.edit is None:
                    self._lost[case.prompt] = failure
                return Score(*case, status="failed", note=str(failure))
        answers = [(request, self.client.use(request)) for request in requests]
        try:
            score = self.reader.score(case, answers)
        except NoAnswer as reason:
            return Score(*case, status=reason.status, note=str(reason))
        request, response = answers[0]
        if count := self.reader.provider.tokens_read(response.body):
            self._counts[request.key] = count
            if TINY_CONTEXT <= count < likely_tokens(request.prompt_bytes):
                self._longer = request.prompt
            return replace(score, values={**score.values, PROMPT_TOKENS.name: count})
        return score

    def _measure(self, request: Request) -> None:
        """Adds the length of its new reply to the server's profile."""
        client, key = self.client, self.reader.key
        tokens, replies = client.profile.lengths.get(key, (0, 0))
        if self.reader.reads_whole_reply and replies < _MEASURED_REPLIES and client.has(request):
            response = client.cache[request.key]
            count = client.count_choices(response)
            if count and (used := client.provider.usage(response.body)):
                client.profile.lengths[key] = [tokens + used.output, replies + count]

    def _count_a_short_prompt(self) -> None:
        """Tells a server that cuts every prompt from one that reports a made-up count."""
        client, counts = self.client, self._counts.values()
        is_constant = len(counts) > len(set(counts)) == 1
        if not (is_constant and self._longer) or client.asking in client.profile.control_tokens:
            return
        control = replace(self.reader.control(self._longer), pinned=self.reader.pinned)
        try:
            client.profile.control_tokens[client.asking] = client.count_tokens(control) or None
        except JaxfidError as error:  # The scores are all in, and are still worth reporting.
            log.warning("Could not check whether the server cuts long prompts: %s", error)
