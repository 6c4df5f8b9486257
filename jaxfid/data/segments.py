"""The segments of a task: which spans of which messages get attributions."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfid.config import limits
from jaxfid.config.settings import AblationSettings
from jaxfid.data.segmenters import Segmenter, Span, published_words, words
from jaxfid.data.tasks import Task
from jaxfid.errors import JaxfidError
from jaxfid.records import Conversation, Segment


class Line(NamedTuple):
    """A segment of a task: the `ordinal`-th of the `among` in its message."""

    row: int
    ordinal: int
    among: int
    segment: Segment


def in_scope(role: str, scope: str) -> bool:
    return scope in (role, "all")


def turns_in(prompt: Conversation, scope: str) -> list[int]:
    return [turn for turn, message in enumerate(prompt.messages) if in_scope(message.role, scope)]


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
    for row, prompt in task.prompts.items():
        for turn in turns_in(prompt, ablation.scope):
            text = prompt.messages[turn].text
            if text not in known:
                known[text] = list(split(text))
                _check_count(len(known[text]), split, row)
                _check(known[text], text, row)
            places += [(row, turn, known[text], ordinal) for ordinal in range(len(known[text]))]
    lines = []
    for index in sampled(len(places), ablation):
        row, turn, spans, ordinal = places[index]
        start, end = map(int, spans[ordinal])
        field = _field_of(turn, start, end, task.fields.get(row, ()))
        lines.append(Line(row, ordinal, len(spans), Segment(turn, start, end, field)))
    return lines


def _field_of(turn: int, start: int, end: int, fields: Sequence[Segment]) -> str | None:
    """The field that filled the most of a span; None for the template's own text."""
    name, most = None, 0
    for field in fields:
        overlap = min(end, field.end) - max(start, field.start)
        if field.turn == turn and overlap > most:
            name, most = field.field, overlap
    return name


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
