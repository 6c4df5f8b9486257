"""The rule that turns values on any spans of a text into one value for each segment."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int


class Combined(NamedTuple):
    #: NaN for a segment that no span reaches, or that a span with no value does.
    values: Float[np.ndarray, " segments"]
    reached: Bool[np.ndarray, " segments"]
    #: The segments of which spans hold some visible characters, but not all; and some twice.
    partial: Bool[np.ndarray, " segments"]
    overlapping: Bool[np.ndarray, " segments"]
    #: How much of each span lies in segments.
    used: Float[np.ndarray, " spans"]


def combined(
    text: str,
    segments: Int[np.ndarray, "segments 2"],
    spans: Int[np.ndarray, "spans 2"],
    values: Float[np.ndarray, " spans"],
    rule: str,
) -> Combined:
    """A span belongs to a segment by the share of its visible characters that lie in it.

    So the token " The" is all in its own sentence, whichever segment holds the space. A span of
    white space alone goes by those characters. `segments` are in order, and do not overlap.
    """
    visible = np.array([not character.isspace() for character in text], bool)
    seen = _running(visible)
    span, segment = _touching(segments, spans)
    start = np.maximum(spans[span, 0], segments[segment, 0])
    end = np.minimum(spans[span, 1], segments[segment, 1])
    size = (seen[spans[:, 1]] - seen[spans[:, 0]])[span]
    inside = np.where(size > 0, seen[end] - seen[start], end - start)
    share = inside / np.where(size > 0, size, (spans[:, 1] - spans[:, 0])[span])
    span, segment, share = span[share > 0], segment[share > 0], share[share > 0]

    def total(weights: Float[np.ndarray, " pairs"]) -> Float[np.ndarray, " segments"]:
        return np.bincount(segment, weights, len(segments)).astype(float)

    weight, found = total(share), total(share * values[span])
    if rule == "mean":
        found /= np.where(weight > 0, weight, 1)
    if rule == "max":
        largest = pd.Series(values[span]).groupby(segment).max().reindex(range(len(segments)))
        found = np.where(np.isnan(found), np.nan, largest)

    opened, closed = (np.bincount(ends, minlength=len(text) + 1) for ends in spans.T)
    depth = np.cumsum(opened - closed)[:-1]

    def holding(characters: Bool[np.ndarray, " length"]) -> Bool[np.ndarray, " segments"]:
        counts = _running(characters & visible)
        return np.asarray(counts[segments[:, 1]] > counts[segments[:, 0]])

    return Combined(
        values=np.where(weight > 0, found, np.nan),
        reached=weight > 0,
        partial=(weight > 0) & holding(depth == 0),
        overlapping=holding(depth > 1),
        used=np.bincount(span, share, len(spans)).astype(float),
    )


def _running(flags: Bool[np.ndarray, " length"]) -> Int[np.ndarray, " length+1"]:
    return np.concatenate([[0], np.cumsum(flags)])


def _touching(
    segments: Int[np.ndarray, "segments 2"], spans: Int[np.ndarray, "spans 2"]
) -> tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]:
    """Each span with each segment that it has a character in."""
    first = np.searchsorted(segments[:, 1], spans[:, 0], "right")
    counts = np.searchsorted(segments[:, 0], spans[:, 1], "left") - first
    counts = np.where(spans[:, 1] > spans[:, 0], counts, 0)
    span = np.repeat(np.arange(len(spans)), counts)
    return span, first[span] + np.arange(len(span)) - (np.cumsum(counts) - counts)[span]
