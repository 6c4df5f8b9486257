"""The segment table: which spans of which prompts are edited. Every scorer works from it."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from jaxfid.config import limits
from jaxfid.config.settings import AblationSettings
from jaxfid.data.segmenters import Segmenter, Span, segmenter_for
from jaxfid.data.tasks import Task
from jaxfid.errors import JaxfidError
from jaxfid.records import ROLES, Edit, Job, Role

#: Takes a segment's text and returns what stands in its place.
Intervention = Callable[[str], str]

_COLUMNS = {
    "row": "int64",
    "role": "object",
    "ordinal": "int64",
    "count": "int64",
    "start": "int64",
    "end": "int64",
    "text": "object",
}


@dataclass(frozen=True)
class Plan:
    """`segments` has a line for each of `edits`; `count` is its message's number of segments."""

    task: Task
    ablation: AblationSettings
    segments: pd.DataFrame
    edits: list[Edit]

    @cached_property
    def jobs(self) -> list[Job]:
        """One job for each distinct prompt."""
        edits: dict = {prompt: {} for prompt in self.task.prompts.values()}
        for row, edit in zip(self.segments["row"].tolist(), self.edits, strict=True):
            edits[self.task.prompts[row]][edit] = None
        return [Job(prompt, tuple(own)) for prompt, own in edits.items()]


def roles_in(scope: str) -> list[Role]:
    return [role for role in ROLES if scope in (role, "all")]


def sampled(total: int, ablation: AblationSettings) -> np.ndarray:
    """The indices of the seeded sample, in order."""
    if ablation.sample is None or ablation.sample >= total:
        return np.arange(total)
    generator = np.random.default_rng(ablation.seed)
    if ablation.rules == "published":
        return np.sort(generator.choice(total, ablation.sample, replace=False))
    # Each pair keeps its draw when rows are added, so a larger limit picks no new old pair.
    return np.sort(np.argsort(generator.random(total))[: ablation.sample])


def make_plan(
    task: Task,
    ablation: AblationSettings,
    segmenter: Segmenter | None = None,
    intervention: Intervention | None = None,
) -> Plan:
    if ablation.scope == "system" and not task.settings.system:
        raise JaxfidError("ablation.scope=system needs a system prompt: set task.system.")
    split = segmenter or segmenter_for(ablation)
    known: dict[str, list[Span]] = {}
    pairs = []
    for row, prompt in task.prompts.items():
        for role in roles_in(ablation.scope):
            text = prompt.message(role)
            if text not in known:
                known[text] = list(split(text))
                _check(known[text], text, row)
            spans = known[text]
            pairs += [(row, role, index, len(spans), *span) for index, span in enumerate(spans)]
    lines, edits = [], []
    for index in sampled(len(pairs), ablation):
        row, role, *_, start, end = pairs[index]
        text = task.prompts[row].message(role)[start:end]
        lines.append((*pairs[index], text))
        replacement = intervention(text) if intervention else _padded(ablation.replacement, text)
        if not isinstance(replacement, str):
            raise JaxfidError(f"The intervention must return text, and gave {replacement!r}.")
        edits.append(Edit(role, int(start), int(end), replacement))
    segments = pd.DataFrame(lines, columns=list(_COLUMNS), dtype=object).astype(_COLUMNS)
    return Plan(task, ablation, segments, edits)


def _padded(replacement: str, segment: str) -> str:
    """A fixed replacement keeps the segment's outer whitespace, so words stay apart."""
    return segment.replace(segment.strip(), replacement, 1) if replacement else ""


def _check(spans: list[Span], text: str, row: int) -> None:
    if len(spans) > limits.SEGMENTS_PER_PROMPT:
        raise JaxfidError(
            f"Row {row} has {len(spans):,} segments; the limit is "
            f"{limits.SEGMENTS_PER_PROMPT:,}. Shorten it, or use ablation.unit=sentence."
        )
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
