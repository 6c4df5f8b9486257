"""Has the server score a text that the model did not write: a word, a response or each option."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import accumulate
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxfid.core import Conversation, Job, Readout, Score
from jaxfid.scorers.remote.client import Client
from jaxfid.scorers.remote.provider import Json, NoAnswer, Request, is_log_prob, utf8
from jaxfid.scorers.remote.readers import LabelValues, LogProbReader, Scores, plain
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

#: Byte-level tokenizers show these bytes as themselves, and the others from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF |= {chr(256 + at): byte for at, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))}
_ESCAPE = re.compile(rb"<0x([0-9A-F]{2})>|\\x([0-9a-f]{2})")
_SPLIT_CHARACTER = re.compile(rb" ?[\xc0-\xff]")

#: Where a token ends, in bytes, and the same for the tokens after it.
_Chain = tuple[int, "_Chain"] | None


class GivenTextReader(LogProbReader):
    reads_own_reply = False

    def __init__(self, client: Client, readout: Readout, period: int) -> None:
        super().__init__(client, readout, period)
        self.method = self.api.continuation

    def _request(self, prompt: Conversation, unedited: Conversation) -> Request:
        if not self.readout.by_token:
            return self.provider.continuation_request(prompt)
        # The unedited conversation decides on the space, so that all variants score one text.
        response = prompt.completion or ""
        sent = self.provider.lead(unedited, response) + response
        return self.provider.response_request(prompt.with_completion(sent))

    def _values(self, request: Request, body: Json, prompt: Conversation) -> LabelValues:
        tokens, completion = self.provider.prompt_tokens(body), prompt.completion or ""
        if not self.readout.by_token:
            return _word_values(tokens, self.readout, completion)
        return _response_values(tokens, self.readout, request.prompt.completion or "", completion)


def _word_values(tokens: list[tuple[str, Any]], readout: Readout, completion: str) -> LabelValues:
    """Sums the tokens at the prompt's end, which must spell the completion and nothing more."""
    word, tail, total = plain(completion).strip(), "", 0.0
    for token, value in reversed(tokens):
        if not isinstance(token, str) or not is_log_prob(value):
            break
        if tail.strip() == word and (tail != word or token not in (" ", "Ġ", "▁")):
            break  # Otherwise this is the word's space, as a token of its own.
        tail, total = plain(token) + tail, total + value
        if not word.endswith(tail.strip()):
            break
    if not tokens:
        raise NoAnswer("the server did not score the prompt", advice=_USE_TOP_K)
    if tail.strip() != word:
        raise NoAnswer(
            "the tokens that the server scored do not end with the completion",
            of_prompt=True,
            advice=_USE_TOP_K,
        )
    log_probs = readout.empty_log_probs()
    log_probs[0, 0] = total
    return LabelValues(log_probs)


def _response_values(
    tokens: Sequence[tuple[str, Any]], readout: Readout, sent: str, response: str
) -> LabelValues:
    """The tokens at the prompt's end must spell `sent`: the response, after any space."""
    if not tokens:
        raise NoAnswer("the server did not score the prompt", advice=_USE_ANOTHER)
    if (ends := token_ends([token for token, _ in tokens], sent)) is None:
        raise NoAnswer(
            "the tokens that the server scored do not end with the given text",
            of_prompt=True,
            advice=_USE_ANOTHER,
        )
    values = [value for _, value in tokens[-len(ends) :]]
    if not all(map(is_log_prob, values)):
        raise NoAnswer("a token of the given text has no log-probability", of_prompt=True)
    log_probs = readout.empty_log_probs()
    log_probs[0, 0] = sum(values)
    by_token = {
        TOKEN_LOG_PROBS.name: np.array(values, float),
        TOKEN_ENDS.name: np.maximum(np.array(ends) - (len(sent) - len(response)), 1),
    }
    return LabelValues(log_probs, more=by_token)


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
