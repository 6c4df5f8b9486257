"""The segments of a task: which spans of which messages get attributions."""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfid.config import limits
from jaxfid.config.task import AblationSettings
from jaxfid.core import Segment
from jaxfid.core.errors import JaxfidError
from jaxfid.data.regions import in_scope, regions_of, turns_in
from jaxfid.data.segmenters import Segmenter, Span, published_words, words
from jaxfid.data.tasks import Task
from jaxfid.data.templates import Field

__all__ = ["Line", "in_scope", "sampled", "segments_of", "turns_in"]


class Line(NamedTuple):
    """A segment of a task: the `ordinal`-th of the `among` that its role has in the row."""

    row: int
    ordinal: int
    among: int
    segment: Segment


def sampled(total: int, ablation: AblationSettings) -> np.ndarray:
    """The indices of the seeded sample, in order."""
    if ablation.sample is None or ablation.sample >= total:
        return np.arange(total)
    generator = np.random.default_rng(ablation.seed)
    if ablation.rules == "published":
        return np.sort(generator.choice(total, ablation.sample, replace=False))
    # Each pair keeps its draw when rows are added, so a larger limit picks no new old pair.
    return np.sort(np.argsort(generator.random(total))[: ablation.sample])


def segments_of(task: Task, ablation: AblationSettings, split: Segmenter) -> list[Line]:
    """The sampled segments, in the order of the text."""
    known: dict[str, list[Span]] = {}
    places = []
    counts = Counter[tuple[int, str]]()
    for row, prompt in task.prompts.items():
        for region in regions_of(task, row, ablation):
            role, message = prompt.turns[region.turn]
            if (text := message[region.start : region.end]) not in known:
                known[text] = list(split(text))
                _check_count(len(known[text]), split, row)
                _check(known[text], text, row)
            numbered = enumerate(known[text], counts[row, role])
            places += [(row, role, ordinal, region, span) for ordinal, span in numbered]
            counts[row, role] += len(known[text])
            _check_count(counts[row, role], split, row)
    lines = []
    for index in sampled(len(places), ablation):
        row, role, ordinal, region, span = places[index]
        start, end = (region.start + int(offset) for offset in span)
        fields = task.fields.get(row, {}).get(region.turn, ())
        segment = Segment(region.turn, start, end, region.field or _field_of(start, end, fields))
        lines.append(Line(row, ordinal, counts[row, role], segment))
    return lines


def _field_of(start: int, end: int, fields: Sequence[Field]) -> str | None:
    """The field that filled the most of a span; None for the template's own text."""
    most = max(fields, key=lambda field: field.overlap(start, end), default=None)
    return most.name if most and most.overlap(start, end) else None


def _check_count(count: int, split: Segmenter, row: int) -> None:
    if count > limits.SEGMENTS_PER_PROMPT:
        by_word = split in (words, published_words)
        raise JaxfidError(
            f"Row {row} has {count:,} segments; the limit is {limits.SEGMENTS_PER_PROMPT:,}. "
            f"Shorten it, or {'use ablation.unit=sentence' if by_word else 'make it several rows'}."
        )


def _check(spans: list[Span], text: str, row: int) -> None:
    previous_end = 0
    for span in spans:
        try:
            start, end = map(operator.index, span)
        except (TypeError, ValueError):
            raise JaxfidError(
                f"The segmenter must give (start, end) pairs of integers, and gave {span!r:.60}."
            ) from None
        if not previous_end <= start < end <= len(text):
            raise JaxfidError(
                f"The segmenter gave the span ({start}, {end}) in row {row}. Spans must be "
                "non-empty, in order, disjoint and inside the text."
            )
        previous_end = end
