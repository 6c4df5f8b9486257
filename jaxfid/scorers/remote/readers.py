"""A `LabelReader` says which requests a variant needs, and reads its score from their replies.

Here are the readers of first tokens and of sampled replies. `paths.py` reads along a reply,
`given_text.py` has the server score a text that the model did not write, and `writing.py` takes
the reply itself.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from jaxfid.core import Conversation, Job, Prompt, Readout, Score, Variant
from jaxfid.core.errors import JaxfidError
from jaxfid.core.hashing import ListDigest
from jaxfid.core.scorer import ServerFailure, note_on
from jaxfid.scorers import counting
from jaxfid.scorers.counting import Reply
from jaxfid.scorers.remote import failures
from jaxfid.scorers.remote.client import Client
from jaxfid.scorers.remote.provider import (
    NO_VALUE,
    Entry,
    Json,
    NoAnswer,
    NoLogProbs,
    Request,
    Response,
    cannot_continue,
    cannot_score,
)
from jaxfid.signals.outputs import (
    FLOOR,
    LOG_PROBS,
    REPEAT_LOG_PROBS,
    REPEAT_TOKEN_LOG_PROBS,
    TOKEN_ENDS,
    TOKEN_LOG_PROBS,
)
from jaxfid.stats.shares import LOOKS, is_decided

#: The default limit on a sampled reply. Most models that give only text reason first.
REPLY_TOKENS = 1024
#: An event may come at the very end of a free reply.
EVENT_TOKENS = 4096

# Servers round, so a lone token often has a log-probability of exactly 0.
_LEAST_MASS = 1e-7
# Log-probabilities that are rounded to two decimals, or to bfloat16, stay below this.
_MOST_MASS = 1.01

#: How a reply without a label starts, and what to do about it. The first match counts.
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
_BARRED_FROM_SAMPLING = {
    "seed": "every call would repeat the same replies, and the model would seem sure",
    "n": "api.samples_per_call sets how many replies a call asks for",
}


class Case(NamedTuple):
    prompt: Conversation
    edit: Variant


#: Requests, each with its reply.
Answers = Sequence[tuple[Request, Response]]
Scores = Generator[Score, None, None]


class LabelReader(ABC):
    """Of one model, under one readout and in one period."""

    #: Its kind of request, as the server's profile names it.
    method: str
    #: Replies are long, and their length decides the price.
    reads_whole_reply = False
    #: A run that starts with only prompts that the server turns down goes no further.
    needs_an_answer = True

    def __init__(self, client: Client, readout: Readout, period: int) -> None:
        self.client, self.readout, self.period = client, readout, period
        self.provider, self.api = client.provider, client.api
        self.key = f"{client.asking}:{readout.key}"
        #: A trial prompt of this run has had a usable answer.
        self.passed_preflight = False
        #: What the stored replies pinned, for when the server's profile does not say.
        self.stored_pins: Sequence[str] | None = None
        #: A case's key is asked for many times, and a long body is slow to hash. The completion
        #: is as it is sent, since a `check` may take its space away.
        self._hashed: dict[tuple[Case, str | None], ListDigest] = {}

    @property
    def basis(self) -> str:
        """For the quote of a reader of whole replies."""
        return "Labels are read along each reply's path."

    @property
    def wanted_pins(self) -> list[str]:
        """Some servers' default sampling parameters scale or cut the probabilities."""
        asked, options = self._asked_pins(), self.provider.sampling_options
        return [name for name in options if name in asked and not self.provider.sets(name)]

    @property
    def pinned(self) -> tuple[str, ...]:
        """Replies go on being asked for as they began, so that they can be pooled."""
        began = self.client.profile.pinned.get(self.key, self.stored_pins)
        return tuple(name for name in self.wanted_pins if began is None or name in began)

    def _asked_pins(self) -> list[str]:
        return self.api.pin

    def require_readable(self, jobs: Sequence[Job]) -> None:  # noqa: B027
        """Raises if these jobs could never be scored this way."""

    def checks(self, prompts: Sequence[Conversation]) -> list[Request]:
        """The calls that `check` has yet to make."""
        provider, client = self.provider, self.client
        is_known = provider.heeds_prefills or client.asking in client.profile.continues_prefills
        if is_known or provider.raw or not any(prompt.prefill for prompt in prompts):
            return []
        question = Prompt(None, "Say hello")  # "I" is one token in any vocabulary.
        return [provider.request(question.with_prefill(start), 1, "text") for start in ("", "I")]

    def check(self, prompts: Sequence[Conversation]) -> None:
        """Raises if the server closes a prefill and starts another reply, as one may that does
        not know the request's options. The end of a turn would add to its count of tokens."""
        client, (bare, started) = self.client, self.checks(prompts)
        before = client.count_tokens(bare)
        try:
            after = client.count_tokens(started)
        except failures.CallFailed as failure:
            if failure.response.status not in (400, 422):
                raise
            why = f"it answers {failures.gist(failure.response)}"
            raise ServerFailure(cannot_continue(client.name, why)) from None
        if (added := after - before if before and after else 0) > 1:
            why = (
                f"a start of one token made the prompt {added} tokens longer, so the server closes "
                "the turn, or adds a block of reasoning that api.extra can turn off"
            )
            raise ServerFailure(cannot_continue(client.name, why))
        client.profile.continues_prefills[client.asking] = bool(added)

    def as_asked(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """The jobs that the server is given. `gathered` turns their scores into those of `jobs`."""
        return jobs

    def gathered(self, scores: Scores) -> Scores:
        return scores

    def request(self, case: Case) -> Request:
        bare = self._request(case.prompt.edited(case.edit), case.prompt)
        if (hashed := self._hashed.get(sent := (case, bare.prompt.completion))) is None:
            hashed = self._hashed[sent] = ListDigest(bare.body)
        row, limit = case.prompt.key(), bare.output_tokens
        return Request(bare.body, bare.prompt, limit, row=row, period=self.period, hashed=hashed)

    def draws(self, case: Case) -> list[Request]:
        """All that the case's score rests on, stored or not, as far as its replies show yet."""
        request = self.request(case)
        return [request, replace(request, draw=1)] if self.api.repeat else [request]

    def most_draws(self, case: Case) -> list[Request]:
        """What `draws` may grow to."""
        return self.draws(case)

    def waits(self, case: Case) -> bool:
        """Whether its `draws` depend on replies to another case that have yet to come."""
        return False

    def afresh(self, case: Case) -> list[Request]:
        """The requests for one more score of the case, whatever is stored."""
        return [self.request(case)]

    def control(self, like: Conversation) -> Request:
        system = None if like.system is None else "Be brief."
        return self.request(Case(Prompt(system, "Say hello", like.completion and "there"), None))

    def problem(self, request: Request, response: Response) -> NoAnswer | None:
        try:
            self.read(request, response, request.prompt)
        except NoAnswer as reason:
            return reason
        return None

    @abstractmethod
    def _request(self, prompt: Conversation, unedited: Conversation) -> Request: ...

    @abstractmethod
    def read(self, request: Request, response: Response, prompt: Conversation) -> object:
        """`prompt` gives the completion or the options. Raises `NoAnswer`."""

    @abstractmethod
    def score(self, case: Case, answers: Answers) -> Score:
        """From the replies to `draws`. Raises `NoAnswer`."""

    def unlabelled(self, request: Request, response: Response) -> NoAnswer | None:
        """Set if a reply that has no `problem` says nothing of any label."""
        return None


@dataclass(frozen=True)
class LabelValues:
    log_probs: Float[np.ndarray, "labels spellings"]
    #: A bound on a label that is missing: one for all, or one for each.
    floor: ArrayLike = math.nan
    #: The likeliest first tokens as a note, and what the reply most likely starts with.
    top: str | None = None
    likeliest: str = ""
    #: By the signal's name.
    more: dict[str, np.ndarray] = field(default_factory=dict)


class LogProbReader(LabelReader):
    """A score rests on the log-probabilities of one reply."""

    @abstractmethod
    def _values(self, request: Request, body: Json, prompt: Conversation) -> LabelValues: ...

    def read(self, request: Request, response: Response, prompt: Conversation) -> LabelValues:
        return self._values(request, failures.answer_body(request, response), prompt)

    def score(self, case: Case, answers: Answers) -> Score:
        (request, response), *repeats = answers
        first = self.read(request, response, case.prompt)
        values = {LOG_PROBS.name: first.log_probs, FLOOR.name: first.floor, **first.more}
        for repeat, again in repeats:
            second = None
            if again.snapshot == response.snapshot:  # Otherwise a change would pass for noise.
                with suppress(NoAnswer):
                    second = self.read(repeat, again, case.prompt)
            values |= as_repeat(second, first)
        note = first.top if case.edit is None else None
        return Score(*case, values, note=note, served=response.served)

    def unlabelled(self, request: Request, response: Response) -> NoAnswer | None:
        values = self.read(request, response, request.prompt)
        if np.isfinite(values.log_probs).any():
            return None
        reason = f"no label is among the first tokens ({values.top})"
        return NoAnswer(reason, advice=self._advice(values))

    def _advice(self, values: LabelValues) -> str:
        if self.readout.options:
            return (
                "An option of several tokens is never listed whole. Set api.readout=path or "
                "sample, or api.continuation for a server that scores a given text."
            )
        opening = values.likeliest.strip().lower()
        return next(text for pattern, text in _OPENINGS if re.match(pattern, opening))


def as_repeat(again: LabelValues | None, first: LabelValues) -> dict[str, np.ndarray]:
    """A second call's values, by signal. Its tokens count only if they are the first call's."""
    log_probs = again.log_probs if again else np.full_like(first.log_probs, np.nan)
    values = {REPEAT_LOG_PROBS.name: log_probs}
    if (ends := first.more.get(TOKEN_ENDS.name)) is not None:
        values[REPEAT_TOKEN_LOG_PROBS.name] = np.full(len(ends), np.nan)
        if again and np.array_equal(again.more[TOKEN_ENDS.name], ends):
            values[REPEAT_TOKEN_LOG_PROBS.name] = again.more[TOKEN_LOG_PROBS.name]
    return values


class FirstTokenReader(LogProbReader):
    """Looks the labels up among the likeliest first tokens of the reply."""

    method = "top_k"

    def require_readable(self, jobs: Sequence[Job]) -> None:
        why = "it is asked only for the likeliest first tokens of its own reply"
        if self.readout.by_token:
            raise JaxfidError(cannot_score(self.client.name, "a given response", why))
        for option in (option for job in jobs for option in job.prompt.options):
            if len(option.split()) > 1:
                refusal = cannot_score(self.client.name, f"the option {option[:40]!r}", why)
                raise JaxfidError(f"{refusal} api.readout=path or sample reads it from the reply.")

    def _request(self, prompt: Conversation, unedited: Conversation) -> Request:
        return self.provider.request(prompt, self.api.max_tokens, "top_k")

    def _values(self, request: Request, body: Json, prompt: Conversation) -> LabelValues:
        step = self.provider.path(body)[0]
        tokens = usable_tokens(step.listed)
        summed: dict[str, float] = {}
        for token, value in tokens:
            summed[token] = float(np.logaddexp(summed.get(token, -math.inf), value))
        likeliest = max(summed, key=summed.__getitem__)
        top = note_on((token, math.exp(value)) for token, value in summed.items())
        log_probs = self.readout.empty_log_probs()
        if self.readout.options or not self.readout.labels:
            # An unlisted text may have several tokens, so the lowest listed value is no bound.
            words = [plain(given).strip() for given in prompt.options or [prompt.completion or ""]]
            listed = [[summed[t] for t in (word, f" {word}") if t in summed] for word in words]
            unlisted = [word for word, values in zip(words, listed, strict=True) if not values]
            for place, word in enumerate(words):
                # "1" may be the start of an unlisted "10".
                if listed[place] and not any(longer.startswith(word) for longer in unlisted):
                    log_probs[place, 0] = np.logaddexp.reduce(listed[place])
            return LabelValues(log_probs, top=top, likeliest=likeliest)
        for label, spellings in enumerate(self.readout.spellings):
            for slot, text in enumerate(spellings):
                if text is not None:
                    log_probs[label, slot] = summed.get(plain(text), math.nan)
        floor = unlisted_bound([value for _, value in tokens], step.ranked)
        return LabelValues(log_probs, floor, top, likeliest)


def usable_tokens(entries: list[Entry]) -> list[tuple[str, float]]:
    """Raises `NoAnswer` unless they can be one position's log-probabilities."""
    # vLLM may list the sampled token twice. Another value, or another id, is another token.
    ids: dict[tuple[str, float], set[str]] = {}
    for token, value, token_id, _ in entries:
        if isinstance(token, str) and type(value) in (int, float) and value > NO_VALUE:
            seen = ids.setdefault((token, float(value)), set())
            if token_id is not None:
                seen.add(str(token_id))
    tokens = [
        (plain(token), value) for (token, value), seen in ids.items() for _ in range(len(seen) or 1)
    ]
    if not tokens:
        raise NoLogProbs("the reply has no usable log-probabilities")
    if np.logaddexp.reduce([value for _, value in tokens]) > math.log(_MOST_MASS):
        raise NoAnswer(
            "the listed probabilities add up to more than 1",
            advice="Have the server list raw log-probabilities (vLLM: --logprobs-mode "
            "raw_logprobs), and take any sampling options out of api.extra and api.pin.",
        )
    return tokens


def unlisted_bound(listed: list[float], ranked: bool) -> float:
    """A bound on the log-probability of any token that is not listed."""
    if len(listed) > 1:
        return min(listed)
    rest = math.log(max(-math.expm1(listed[0]), _LEAST_MASS))
    return min(listed[0], rest) if ranked else rest


def plain(token: str) -> str:
    """Some servers show a tokenizer's own sign for a space."""
    return token.replace("Ġ", " ").replace("▁", " ")


class SampledReader(LabelReader):
    """Draws several replies to each variant, and counts their labels.

    A stored reply holds one or more draws, and is filed under the number of its first. So a larger
    `api.samples` goes on where the stored draws end, and a smaller one uses the first of them.
    """

    method = "sample"
    reads_whole_reply = True
    reply_tokens = REPLY_TOKENS

    @property
    def basis(self) -> str:
        return f"Labels are read from the text of api.samples={self.api.samples} replies a variant."

    def _asked_pins(self) -> list[str]:
        return [*self.api.pin, *(failures.CUTS if "top_p" in self.api.pin else ())]

    def require_readable(self, jobs: Sequence[Job]) -> None:
        counting.require_countable(self.client.name, self.readout)
        for option, why in _BARRED_FROM_SAMPLING.items():
            if self.provider.sets(option):
                raise JaxfidError(f"Take {option} out of api.extra to sample replies: {why}.")
        if self.api.repeat:
            raise JaxfidError(
                "api.repeat and sampling cannot go together: the draws already show the model's "
                "noise. Raise api.samples instead."
            )

    def _request(self, prompt: Conversation, unedited: Conversation) -> Request:
        return self.provider.request(prompt, self.api.reply_tokens or self.reply_tokens, "sample")

    def draws(self, case: Case) -> list[Request]:
        return self._draws(case, [self.api.samples])

    def _draws(self, case: Case, totals: Sequence[int]) -> list[Request]:
        """For the last of `totals` replies. No call asks for replies beyond the next total."""
        client, first, per_call = self.client, self.request(case), self.client.choices_per_call
        requests, drawn = list[Request](), 0
        while wanted := next((total for total in totals if total > drawn), 0):
            request = replace(first, draw=drawn)
            if request.key not in client.cache:
                # Calls in flight arrive in any order, so later draws may be stored already.
                later = range(drawn + 1, min(wanted, drawn + per_call))
                held = (draw for draw in later if replace(first, draw=draw).key in client.cache)
                count = next(held, later.stop) - drawn
            elif not (count := client.count_choices(client.cache[request.key])):
                if client.has(request):  # The prompt is turned down, and would be again.
                    return [*requests, request]
                count = 1
            requests.append(replace(request, choices=min(count, per_call)))
            drawn += count
        return requests

    def afresh(self, case: Case) -> list[Request]:
        first, wanted, step = self.request(case), self.api.samples, self.client.choices_per_call
        draws = range(0, wanted, step)
        return [replace(first, draw=draw, choices=min(step, wanted - draw)) for draw in draws]

    def read(self, request: Request, response: Response, prompt: Conversation) -> list[Reply]:
        if choices := self.provider.choices(failures.answer_body(request, response)):
            return choices
        raise NoAnswer("the reply holds no message")

    def score(self, case: Case, answers: Answers) -> Score:
        choices = [choice for answer in answers for choice in self.read(*answer, case.prompt)]
        if len({response.snapshot for _, response in answers}) > 1:
            raise NoAnswer("their replies are of different versions; set api.update_version=true")
        newest = max((response.served for _, response in answers), key=lambda served: served.date)
        return replace(self._counted(case, choices[: self._wanted(case)]), served=newest)

    def counts(
        self, case: Case, answers: Answers, replies: int | None = None
    ) -> Int[np.ndarray, " answers"]:
        """The `tally` of the first replies."""
        readable = (answer for answer in answers if not self.problem(*answer))
        choices = [choice for answer in readable for choice in self.read(*answer, case.prompt)]
        return counting.tally(self._counted(case, choices[: replies or self.api.samples]))

    def _wanted(self, case: Case) -> int:
        return self.api.samples

    def unlabelled(self, request: Request, response: Response) -> NoAnswer | None:
        choices = self.read(request, response, request.prompt)
        score = self._counted(Case(request.prompt, None), choices)
        if counting.tally(score)[:-1].any():
            return None
        if any(choice.cut_short for choice in choices):
            advice = f"Raise api.reply_tokens from {request.output_tokens}, reasoning included."
        elif self.readout.reply_field:
            advice = "Ask for that field in the prompt, a schema or a tool, and name the labels."
        elif self.readout.label_pattern:
            advice = "Mend task.label_pattern: its group must hold the same label in every match."
        else:
            advice = counting.ADVICE
        what = "no label can be read" if self.readout.event is None else "nothing can be told"
        return NoAnswer(f"{what} from {score.note}", advice=advice)

    def _counted(self, case: Case, choices: list[Reply]) -> Score:
        prompt, replies = case.prompt.edited(case.edit), []
        prefill, started = prompt.prefill, prompt.prefill[prompt.reasoning_end :]
        for choice in choices:
            # llama.cpp repeats the prefill. It is no part of the answer, but may lead up to it.
            text = choice.text if self.provider.raw else choice.text.removeprefix(prefill)
            if self.readout.reply_field or self.readout.label_pattern:
                text = started + text
            replies.append(Reply() if choice.refusal else choice._replace(text=text))
        score = counting.counted_score(*case, replies, self.readout)
        refusals = (choice.refusal for choice in choices if choice.refusal)
        return replace(score, note=next(refusals, score.note))


class EventReader(SampledReader):
    """Draws `api.samples` replies to each variant, and more while its effect is undecided.

    The unedited prompt gets the most, since every effect rests on it. Each choice follows from
    the stored replies alone, so a second run makes the same ones and pays nothing.
    """

    reply_tokens = EVENT_TOKENS

    @property
    def basis(self) -> str:
        first, *_, most = self._totals
        return (
            f"The quote is for {most} replies a variant, which is the most: one whose effect is "
            f"plain after api.samples={first} gets no more."
        )

    @property
    def _totals(self) -> list[int]:
        return [look * self.api.samples for look in LOOKS]

    def draws(self, case: Case) -> list[Request]:
        return self._up_to(case, self._wanted(case))

    def most_draws(self, case: Case) -> list[Request]:
        total, is_final = self._look(case)
        return self._up_to(case, total if is_final else self._totals[-1])

    def waits(self, case: Case) -> bool:
        unedited = () if case.edit is None else self.draws(Case(case.prompt, None))
        return not all(map(self.client.is_settled, unedited))

    def _wanted(self, case: Case) -> int:
        return self._look(case)[0]

    def _look(self, case: Case) -> tuple[int, bool]:
        """The replies that it needs so far, and whether they are known to be enough."""
        *early, most = self._totals
        for total in early if case.edit is not None else ():
            if (edited := self._stored_counts(case, total)) is None:
                return total, False
            if (unedited := self._stored_counts(Case(case.prompt, None), most)) is None:
                return total, False
            if is_decided(unedited, edited):
                return total, True
        return most, True

    def _up_to(self, case: Case, replies: int) -> list[Request]:
        return self._draws(case, [total for total in self._totals if total <= replies])

    def _stored_counts(self, case: Case, replies: int) -> Int[np.ndarray, " answers"] | None:
        if not all(map(self.client.has, requests := self._up_to(case, replies))):
            return None
        answers = [(request, self.client.cache[request.key]) for request in requests]
        return self.counts(case, answers, replies)
