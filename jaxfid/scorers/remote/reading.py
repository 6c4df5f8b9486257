"""From the tokens that a server lists to the numbers of a score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxfid.core import Conversation, Readout
from jaxfid.scorers.likeliest import note_on
from jaxfid.scorers.remote.alignment import token_ends
from jaxfid.scorers.remote.wire import NO_VALUE, Entry, Listing, NoAnswer, NoLogProbs, is_log_prob
from jaxfid.signals.outputs import REPEAT_LOG_PROBS
from jaxfid.signals.response import REPEAT_TOKEN_LOG_PROBS, TOKEN_ENDS, TOKEN_LOG_PROBS

# Servers round, so a lone token often has a log-probability of exactly 0.
_LEAST_MASS = 1e-7
# Log-probabilities that are rounded to two decimals, or to bfloat16, stay below this.
_MOST_MASS = 1.01
_USE_TOP_K = "This server cannot score a given text; set api.continuation=top_k."
_USE_ANOTHER = (
    "A given response or option needs a server that scores its prompt: vLLM, with "
    "api.continuation=prompt_logprobs, or Together, with echo."
)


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


def from_listing(listing: Listing, readout: Readout, prompt: Conversation) -> LabelValues:
    tokens = usable_tokens(listing.tokens)
    summed: dict[str, float] = {}
    for token, value in tokens:
        summed[token] = float(np.logaddexp(summed.get(token, -math.inf), value))
    likeliest = max(summed, key=summed.__getitem__)
    top = note_on((token, math.exp(value)) for token, value in summed.items())
    log_probs = readout.empty_log_probs()
    if readout.options or not readout.labels:
        # An unlisted text may have several tokens, so the lowest listed value is no bound on it.
        for place, given in enumerate(prompt.options or [prompt.completion or ""]):
            word = plain(given).strip()
            if found := [summed[text] for text in (word, f" {word}") if text in summed]:
                log_probs[place, 0] = np.logaddexp.reduce(found)
        return LabelValues(log_probs, top=top, likeliest=likeliest)
    for label, spellings in enumerate(readout.spellings):
        for slot, text in enumerate(spellings):
            if text is not None:
                log_probs[label, slot] = summed.get(plain(text), math.nan)
    floor = floor_of([value for _, value in tokens], listing.ranked)
    return LabelValues(log_probs, floor, top, likeliest)


def from_prompt_tokens(
    tokens: list[tuple[str, Any]], readout: Readout, completion: str
) -> LabelValues:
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


def from_response_tokens(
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


def as_repeat(again: LabelValues | None, first: LabelValues) -> dict[str, np.ndarray]:
    """A second call's values, by signal. Its tokens count only if they are the first call's."""
    log_probs = again.log_probs if again else np.full_like(first.log_probs, np.nan)
    values = {REPEAT_LOG_PROBS.name: log_probs}
    if (ends := first.more.get(TOKEN_ENDS.name)) is not None:
        values[REPEAT_TOKEN_LOG_PROBS.name] = np.full(len(ends), np.nan)
        if again and np.array_equal(again.more[TOKEN_ENDS.name], ends):
            values[REPEAT_TOKEN_LOG_PROBS.name] = again.more[TOKEN_LOG_PROBS.name]
    return values


def usable_tokens(entries: list[Entry]) -> list[tuple[str, float]]:
    """Raises `NoAnswer` unless they can be one position's log-probabilities."""
    if not (tokens := _distinct(entries)):
        raise NoLogProbs("the reply has no usable log-probabilities")
    if np.logaddexp.reduce([value for _, value in tokens]) > math.log(_MOST_MASS):
        raise NoAnswer(
            "the listed probabilities add up to more than 1",
            advice="Have the server list raw log-probabilities (vLLM: --logprobs-mode "
            "raw_logprobs), and take any sampling options out of api.extra and api.pin.",
        )
    return tokens


def _distinct(entries: list[Entry]) -> list[tuple[str, float]]:
    """vLLM may list the sampled token twice. Another value, or another id, is another token."""
    ids: dict[tuple[str, float], set[str]] = {}
    for token, value, token_id, _ in entries:
        if isinstance(token, str) and type(value) in (int, float) and value > NO_VALUE:
            own = ids.setdefault((token, float(value)), set())
            if token_id is not None:
                own.add(str(token_id))
    return [
        (plain(token), value) for (token, value), own in ids.items() for _ in range(len(own) or 1)
    ]


def floor_of(values: list[float], ranked: bool) -> float:
    """A bound on the log-probability of any token that is not listed."""
    if len(values) > 1:
        return min(values)
    rest = math.log(max(-math.expm1(values[0]), _LEAST_MASS))
    return min(values[0], rest) if ranked else rest


def plain(token: str) -> str:
    """Some servers show a tokenizer's own sign for a space."""
    return token.replace("Ġ", " ").replace("▁", " ")
