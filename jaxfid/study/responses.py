"""Free-form responses: the score of each sentence, and what length does not explain."""

import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxfid.core import Metric, Signal
from jaxfid.stats.agreement import FEWEST_ROWS

#: These are worked out from the tokens' values, and never stored.
SENTENCE_LOG_PROBS = Signal("sentence_log_probs", "variant", "outputs")
REPEAT_SENTENCE_LOG_PROBS = Signal("repeat_sentence_log_probs", "variant", "repeat")
SENTENCE_ATTRIBUTION = Signal(
    "sentence_attribution",
    "variant",
    "outputs",
    metric="attr_sentence",
    title="attributions by sentence",
)
SOURCES = Metric(SENTENCE_ATTRIBUTION, SENTENCE_ATTRIBUTION)

#: A word, a digit or a mark: about what a token is, with no tokenizer.
_PIECE = re.compile(r"[^\W\d]+|\S")


def sentence_of_characters(
    response: str, spans: Sequence[tuple[int, int]]
) -> Int[np.ndarray, " characters"]:
    """Whitespace counts toward the sentence that follows it, as tokenizers have it."""
    ends = [start + len(response[start:end].rstrip()) for start, end in spans[:-1]]
    return np.searchsorted(ends, np.arange(len(response)), side="right")


def sentence_log_probs(
    log_probs: Float[np.ndarray, "rows tokens"],
    ends: Float[np.ndarray, "rows tokens"],
    sentences: Sequence[Int[np.ndarray, " _characters"]],
    most: int,
) -> Float[np.ndarray, "rows most"]:
    """A token counts toward the sentence in which it starts. NaN beyond a response's last
    sentence, and for one in which no token starts."""
    sums = np.full((len(ends), most), np.nan)
    for row, sentence_at in enumerate(sentences):
        own = np.minimum(ends[row, np.isfinite(ends[row])], len(sentence_at)).astype(int)
        # The later parts of a split character start where it does.
        starts = np.minimum(np.append(0, own)[:-1], own - 1).clip(min=0)
        places = sentence_at[starts]
        totals = np.bincount(places, log_probs[row, : len(own)], most)
        sums[row] = np.where(np.bincount(places, minlength=most) > 0, totals, np.nan)
    return sums


def lengths_of(texts: Sequence[str]) -> Float[np.ndarray, "rows 2"]:
    """In characters and in words, so that they are the same for every model."""
    return np.array([(len(text), len(_PIECE.findall(text))) for text in texts], float).reshape(
        -1, 2
    )


def beyond_length(
    values: Float[np.ndarray, " rows"], lengths: Float[np.ndarray, "rows 2"]
) -> Float[np.ndarray, " rows"]:
    """What a straight line in the lengths leaves. All NaN if it leaves too little to compare."""
    known, left = np.isfinite(values), np.full(len(values), np.nan)
    if known.sum() < FEWEST_ROWS:
        return left
    own, design = (one[known] - one[known].mean(0) for one in (values, lengths))
    slopes, _, rank, _ = np.linalg.lstsq(design, own, rcond=1e-9)
    if known.sum() - rank >= FEWEST_ROWS:
        rest = own - design @ slopes
        # Two models that follow length alone must not agree by their rounding.
        left[known] = rest if rest @ rest > 1e-10 * (own @ own) else 0
    return left
