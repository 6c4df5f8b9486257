"""From the tokens that a server lists to the numbers of a score."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxfid.records import Readout
from jaxfid.scorers.remote.wire import Listing, NoAnswer, is_log_prob

# Servers round, so a lone token often has a log-probability of exactly 0.
_LEAST_MASS = 1e-7


@dataclass(frozen=True)
class LabelValues:
    log_probs: Float[np.ndarray, "labels spellings"]
    floor: float = math.nan
    top: str | None = None


def from_listing(listing: Listing, readout: Readout, completion: str | None) -> LabelValues:
    tokens = [
        (_plain(token), float(value))
        for token, value in listing.tokens
        if isinstance(token, str) and is_log_prob(value)
    ]
    if not tokens:
        raise NoAnswer("the reply has no usable log-probabilities")
    summed: dict[str, float] = {}
    for token, value in tokens:
        summed[token] = float(np.logaddexp(summed.get(token, -math.inf), value))
    likeliest = sorted(summed.items(), key=lambda item: -item[1])[:5]
    top = ", ".join(f"{token!r} {math.exp(value):.2f}" for token, value in likeliest)

    log_probs = readout.empty_log_probs()
    if not readout.labels:
        word = _plain(completion or "").strip()
        if found := [summed[text] for text in (word, f" {word}") if text in summed]:
            log_probs[0, 0] = np.logaddexp.reduce(found)
        return LabelValues(log_probs, top=top)
    for label, spellings in enumerate(readout.spellings):
        for slot, text in enumerate(spellings):
            if text is not None:
                log_probs[label, slot] = summed.get(_plain(text), math.nan)
    return LabelValues(log_probs, _floor([value for _, value in tokens], listing.ranked), top)


def from_prompt_tokens(
    tokens: list[tuple[str, Any]], readout: Readout, completion: str
) -> LabelValues:
    """Sums the tokens at the prompt's end, which must spell the completion and nothing more."""
    word, tail, total = _plain(completion).strip(), "", 0.0
    for token, value in reversed(tokens):
        if not isinstance(token, str) or not is_log_prob(value):
            break
        if tail.strip() == word and (tail != word or token not in (" ", "Ġ", "▁")):
            break  # Otherwise this is the word's space, as a token of its own.
        tail, total = _plain(token) + tail, total + value
        if not word.endswith(tail.strip()):
            break
    if not tokens:
        raise NoAnswer("the server did not score the prompt")
    if tail.strip() != word:
        raise NoAnswer("the tokens that the server scored do not end with the completion")
    log_probs = readout.empty_log_probs()
    log_probs[0, 0] = total
    return LabelValues(log_probs)


def _floor(values: list[float], ranked: bool) -> float:
    """A bound on the log-probability of any token that is not listed."""
    if len(values) > 1:
        return min(values)
    rest = math.log(max(-math.expm1(values[0]), _LEAST_MASS))
    return min(values[0], rest) if ranked else rest


def _plain(token: str) -> str:
    """Some servers show a tokenizer's own sign for a space."""
    return token.replace("Ġ", " ").replace("▁", " ")
