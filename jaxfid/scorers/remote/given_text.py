"""Has the server score a text that the model did not write: a word, a response or each option."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxfid.core import Conversation, Job, Prompt, Readout, Score
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.plain_text import is_one_word, word_forms
from jaxfid.scorers.remote.client import Client
from jaxfid.scorers.remote.openai_api import OpenAiApi
from jaxfid.scorers.remote.provider import Json, NoAnswer, Request, cannot_score, is_log_prob, utf8
from jaxfid.scorers.remote.readers import Case, LabelValues, LogProbReader, Scores
from jaxfid.signals.outputs import (
    LOG_PROBS,
    PROMPT_TOKENS,
    REPEAT_LOG_PROBS,
    TOKEN_ENDS,
    TOKEN_LOG_PROBS,
)

_USE_TOP_K = "This server cannot score a given text; set api.continuation=top_k."
_USE_ANOTHER = (
    "A given response or option needs a server that scores its prompt: vLLM, with "
    "api.continuation=prompt_logprobs, or Together, with echo."
)
_ROWS_A_CHECK = 40

#: Byte-level tokenizers show these bytes as themselves, and the others from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF |= {chr(256 + at): byte for at, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))}
_ESCAPE = re.compile(rb"<0x([0-9A-F]{2})>|\\x([0-9a-f]{2})")
_SPLIT_CHARACTER = re.compile(rb" ?[\xc0-\xff]")

#: Where a token ends, in bytes, and the same for the tokens after it.
_Chain = tuple[int, "_Chain"] | None


class GivenTextReader(LogProbReader):
    provider: OpenAiApi

    def __init__(self, client: Client, readout: Readout, period: int) -> None:
        if not isinstance(client.provider, OpenAiApi):
            why = "it lists only the tokens that it writes"
            raise JaxfidError(cannot_score(client.name, "a given text", why))
        super().__init__(client, readout, period)
        self.method = self.api.continuation

    def _asked_pins(self) -> list[str]:
        return []

    def checks(self, prompts: Sequence[Conversation]) -> list[Request]:
        return [request for _, request in self._word_checks(prompts)]

    def check(self, prompts: Sequence[Conversation]) -> None:
        """Finds out from the server's own tokens which texts carry on their prefill's word."""
        for rows, request in list(self._word_checks(prompts)):
            tokens = self.provider.prompt_tokens(self.client.call_aside(request).body)
            ends = token_ends([token for token, _ in tokens], request.prompt.completion or "")
            if ends is None:  # The preflight will say what is wrong with this server.
                return
            digits = [0, *accumulate(1 + len(form) for forms in rows.values() for form in forms)]
            counts = (sum(at + 1 < end <= stop for end in ends) for at, stop in pairwise(digits))
            for row, forms in rows.items():
                self.client.profile.joined[row] = is_one_word(forms, [next(counts) for _ in forms])

    def _word_checks(
        self, prompts: Sequence[Conversation]
    ) -> Iterator[tuple[dict[str, tuple[str, ...]], Request]]:
        """Each request, with the `word_forms` in it by their row's name. A row that has a
        stored reply goes on as it began, or its variants and its periods would not compare."""
        joined = self.client.profile.joined
        doubtful = [
            (self._row_name(prompt), forms)
            for prompt in prompts
            if (forms := word_forms(prompt.prefill, prompt.completion or ""))
            if self.provider.lead(prompt) and self._row_name(prompt) not in joined
            if not self._has_begun(prompt)
        ]
        for start in range(0, len(doubtful), _ROWS_A_CHECK):
            rows = dict(doubtful[start : start + _ROWS_A_CHECK])
            # No token joins a digit to letters.
            text = "".join(f"1{form}" for forms in rows.values() for form in forms)
            yield rows, self.provider.scoring_request(Prompt(None, "Say hello", text), "")

    def _row_name(self, prompt: Conversation) -> str:
        return f"{self.client.asking}:{prompt.key()}"

    def _has_begun(self, prompt: Conversation) -> bool:
        request, periods = self.request(Case(prompt, None)), range(1, self.period + 1)
        return any(replace(request, period=period).key in self.client.cache for period in periods)

    def _request(self, prompt: Conversation, unedited: Conversation) -> Request:
        # The unedited conversation decides on the space, so that all variants score one text.
        is_word = not self.readout.by_token
        is_joined = self.client.profile.joined.get(self._row_name(unedited))
        lead = "" if is_joined else self.provider.lead(prompt if is_word else unedited)
        return self.provider.scoring_request(prompt, lead, is_word)

    def _values(self, request: Request, body: Json, prompt: Conversation) -> LabelValues:
        """The tokens at the prompt's end must spell the text, after any space."""
        scored, text = self.provider.prompt_tokens(body), prompt.completion or ""
        sent, advice = request.prompt.completion or "", _USE_ANOTHER
        if not self.readout.by_token:  # A word's space counts, also as a token of its own.
            sent, advice = f" {text.strip()}", _USE_TOP_K
        if not (tokens := [token for token, _ in scored]):
            raise NoAnswer("the server did not score the prompt", advice=advice)
        if (ends := token_ends(tokens, sent)) is None:
            reason = "the tokens that the server scored do not end with the given text"
            last_word = "".join(request.prompt.prefill.split()[-1:])
            if last_word and token_ends(tokens, last_word + sent):
                reason = "the server reads the prefill's end and the text's start as one token"
                advice = "Move the prefill's last word into the text that is scored."
            raise NoAnswer(reason, of_prompt=True, advice=advice)
        values = [value for _, value in scored[-len(ends) :]]
        if not all(map(is_log_prob, values)):
            raise NoAnswer("a token of the given text has no log-probability", of_prompt=True)
        log_probs = self.readout.empty_log_probs()
        log_probs[0, 0] = sum(values)
        by_token = {
            TOKEN_LOG_PROBS.name: np.array(values, float),
            TOKEN_ENDS.name: np.maximum(np.array(ends) - (len(sent) - len(text)), 1),
        }
        return LabelValues(log_probs, more=by_token if self.readout.by_token else {})


class OptionsReader(GivenTextReader):
    """Scores each of a row's own options as a response, in a call of its own."""

    def __init__(self, client: Client, readout: Readout, period: int) -> None:
        super().__init__(client, Readout(by_token=True), period)
        self._options_readout = readout

    def as_asked(self, jobs: Sequence[Job]) -> list[Job]:
        return [
            Job(job.prompt.with_completion(option), job.edits)
            for job in jobs
            for option in dict.fromkeys(job.prompt.options)
        ]

    def gathered(self, scores: Scores) -> Scores:
        """A variant's score, as soon as all its options have theirs."""
        waiting: defaultdict[str, dict[str | None, Score]] = defaultdict(dict)
        with closing(scores):
            for score in scores:
                prompt = score.prompt.with_completion(None)
                by_option = waiting[key := prompt.key(score.edit)]
                by_option[score.prompt.completion] = score
                if len(by_option) == len(set(prompt.options)):
                    del waiting[key]
                    parts = [by_option[option] for option in prompt.options]
                    yield _joined(prompt, parts, self._options_readout)


def _joined(prompt: Conversation, parts: list[Score], readout: Readout) -> Score:
    """With an option missing, the others' shares would be wrong."""
    first = parts[0]
    if spoilt := [part for part in parts if part.status != "ok"]:
        worst = next((part for part in spoilt if part.status == "failed"), spoilt[0])
        return Score(prompt, first.edit, status=worst.status, note=worst.note)
    if len({part.served.version for part in parts if part.served}) > 1:
        note = "its options were scored by different versions; set api.update_version=true"
        return Score(prompt, first.edit, status="unanswered", note=note)
    values: dict[str, ArrayLike] = {}
    for name in (LOG_PROBS.name, REPEAT_LOG_PROBS.name):
        if name in first.values:
            values[name] = table = readout.empty_log_probs()
            totals = np.array([np.ravel(part.values[name])[0] for part in parts])
            table[: len(parts), 0] = _exclusive(totals, parts)
    if all(PROMPT_TOKENS.name in part.values for part in parts):
        # The longest request is the first that a server would cut.
        values[PROMPT_TOKENS.name] = np.max([part.values[PROMPT_TOKENS.name] for part in parts])
    return Score(prompt, first.edit, values, served=first.served)


def _exclusive(
    totals: Float[np.ndarray, " options"], parts: list[Score]
) -> Float[np.ndarray, " options"]:
    """As with a local model, an option whose tokens begin another gives up that share."""
    texts, taken = [part.prompt.completion or "" for part in parts], np.zeros(len(parts))
    for longer, part in enumerate(parts):
        starts = (texts[longer][:end] for end in np.ravel(part.values[TOKEN_ENDS.name])[::-1])
        if start := next(
            (text for text in starts if text != texts[longer] and text in texts), None
        ):
            shorter = texts.index(start)
            taken[shorter] += np.exp(totals[longer] - totals[shorter])
    return totals + np.log1p(-np.minimum(taken, 1 - 1e-7))


def token_ends(tokens: Sequence[object], text: str) -> list[int] | None:
    """For each of the last tokens, which spell `text`: its end, in characters.

    Servers show a token as text, in the tokenizer's own alphabet, or with its space lost. Part of
    a character comes as U+FFFD, as an escape, or as nothing. Every reading of a token is tried
    against the text's bytes, from the end, and only one that spells the whole text is accepted.
    """
    # A chat template may have trimmed the text.
    for shown in dict.fromkeys([text, text.rstrip(), text.strip()]):
        data = utf8(shown)
        for spaces_lost in (False, True):
            if data and (ends := _byte_ends(tokens, data, spaces_lost)):
                begun = [0, *accumulate(byte & 0xC0 != 0x80 for byte in data)]
                return [text.index(shown) + begun[end] for end in ends[:-1]] + [len(text)]
    return None


def _byte_ends(tokens: Sequence[object], data: bytes, spaces_lost: bool) -> list[int]:
    chains: dict[int, _Chain] = {len(data): None}  # By where their first token starts.
    whole: _Chain = None
    for token in reversed(tokens):
        if not (chains and isinstance(token, str)):
            break
        longer: dict[int, _Chain] = {}
        for end, chain in chains.items():
            if not token and (split := _SPLIT_CHARACTER.match(data, end)):
                longer.setdefault(end, (split.end(), chain))
            for start in _starts(token, data, end):
                if start < end:
                    longer.setdefault(start, (end, chain))
                if spaces_lost and data[start - 1 : start] == b" ":
                    longer.setdefault(start - 1, (end, chain))
        # The longest chain counts: a shorter one has left out part of the first character.
        chains, whole = longer, longer.get(0, whole)
    ends = []
    while whole:
        end, whole = whole
        ends.append(end)
    return ends


def _starts(token: str, data: bytes, end: int) -> Iterator[int]:
    """Where a token that ends at `end` can start. The first may bring white space along."""
    forms = _forms(token)
    for form in forms:
        if data.endswith(form, 0, end):
            yield end - len(form)
        elif form[:-end].isspace() and form[-end:] == data[:end]:
            yield 0
    if "\ufffd" in token:
        for start in range(max(end - len(forms[0]), 0), end):
            shown = data[start:end].decode(errors="replace")
            if shown == token or (start == 0 and shown == token.lstrip()):
                yield start


def _forms(token: str) -> list[bytes]:
    """The bytes that a token can stand for, the literal ones first."""
    marked = token.removeprefix("bytes:").replace("▁", " ").replace("Ġ", " ")
    unescaped = _ESCAPE.sub(lambda match: bytes([int(match[1] or match[2], 16)]), utf8(marked))
    forms = [utf8(token), unescaped]
    if all(letter in _BYTE_OF for letter in token):
        forms.append(bytes(_BYTE_OF[letter] for letter in token))
    return list(dict.fromkeys(forms))
