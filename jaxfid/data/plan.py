"""A plan: a task's segments and variants. Every scorer works from the same one."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress

import pandas as pd

from jaxfid.config.settings import AblationSettings
from jaxfid.core import Conversation, Edit, Job, Segment, Variant, variant_edits
from jaxfid.core.conversation import DEFINITION, SEGMENT_COLUMNS
from jaxfid.core.errors import JaxfidError
from jaxfid.data.prose import Span
from jaxfid.data.segments import (
    STRUCTURAL_UNITS,
    Segmenter,
    check_regions,
    coarse_notes,
    response_sentences,
    segmenter_for,
    task_segments,
)
from jaxfid.data.tasks import Task
from jaxfid.data.templates import Fields
from jaxfid.data.variants import Design, Method, before_search, subsets

#: Takes a segment's text and returns what stands in its place.
Intervention = Callable[[str], str]


@dataclass(frozen=True)
class Plan:
    """`segments` has a line for each of `edits`, and `method` makes the variants from those."""

    task: Task
    ablation: AblationSettings
    segments: pd.DataFrame
    edits: list[Edit]
    method: Method = Design

    @cached_property
    def design(self) -> Design:
        design = self.method(self.segments["row"].tolist(), self.edits)
        if self.ablation.unit != "item":
            return design
        variants = [
            _with_separators(variant, self.task.prompts[row], self.task.fields[row])
            for row, variant in zip(design.rows, design.variants, strict=True)
        ]
        return replace(design, variants=variants)

    @cached_property
    def jobs(self) -> list[Job]:
        """One job for each distinct conversation."""
        prompts = self.task.prompts
        variants: dict[Conversation, dict[Variant, None]]
        variants = {prompt: {} for prompt in prompts.values()}
        for place, row in enumerate(self.design.rows):
            if place not in self.design.left_out:
                variants[prompts[row]][self.design.variants[place]] = None
        return [Job(prompt, tuple(distinct)) for prompt, distinct in variants.items()]

    def without(self, reasons: Mapping[int, str]) -> "Plan":
        """With these rows skipped too."""
        task = replace(
            self.task,
            prompts={
                row: self.task.prompts[row] for row in self.task.prompts if row not in reasons
            },
            skipped=dict(sorted({**reasons, **self.task.skipped}.items())),
        )
        kept = ~self.segments["row"].isin(list(reasons))
        segments = self.segments[kept].reset_index(drop=True)
        return replace(self, task=task, segments=segments, edits=list(compress(self.edits, kept)))


def make_plan(
    task: Task,
    ablation: AblationSettings,
    segmenter: Segmenter | None = None,
    intervention: Intervention | None = None,
) -> Plan:
    if segmenter and ablation.unit in STRUCTURAL_UNITS:
        raise JaxfidError(
            f"A segmenter and the unit {ablation.unit!r} cannot go together: each says what a "
            "segment is. Leave one out; `fields` keeps a segmenter to some of the columns."
        )
    # A segmenter of the user's is for prose, and so gets the regions that sentences do.
    cutting = replace(ablation, unit="sentence") if segmenter else ablation
    check_regions(task, cutting)
    lines, edits = [], []
    segments = task_segments(task, cutting, segmenter or segmenter_for(ablation))
    for row, ordinal, count, segment in segments:
        prompt = task.prompts[row]
        role, message = prompt.turns[segment.turn]
        text = message[segment.start : segment.end]
        replacement = intervention(text) if intervention else _padded(ablation.replacement, text)
        if not isinstance(replacement, str):
            raise JaxfidError(f"The intervention must return text, and gave {replacement!r}.")
        edits.append(_edit(prompt, segment, replacement, ablation.unit))
        place = {"row": row, "role": role, "ordinal": ordinal, "count": count}
        item = _item(segment, task.fields.get(row, {}))
        lines.append(place | vars(segment) | {"text": text, "item": item})
    notes = coarse_notes(task, segments, None if segmenter else ablation.unit)
    task = replace(
        task,
        notes=tuple(dict.fromkeys([*task.notes, *notes])),
        response_spans=_response_spans(task, ablation),
    )
    return Plan(task, ablation, segment_table(lines), edits, _method(ablation))


def _edit(prompt: Conversation, segment: Segment, replacement: str, unit: str) -> Edit:
    """A tool's definition and a call's arguments must stay JSON, whatever the replacement."""
    turn = segment.turn
    role, text = (prompt.messages if turn < len(prompt.messages) else prompt.turns)[turn]
    is_whole = (segment.start, segment.end) == (0, len(text))
    if role == DEFINITION:
        return prompt.edit(segment, "" if is_whole else json.dumps(replacement)[1:-1], is_whole)
    if segment.start > len(text):
        return prompt.edit(segment)
    return prompt.edit(segment, replacement, unit == "turn" and is_whole and not replacement)


def segment_table(lines: Iterable[Mapping[str, object]] = ()) -> pd.DataFrame:
    lines = list(lines)
    has_blocks = any(line.get("block") for line in lines)
    types = SEGMENT_COLUMNS | ({"block": "string"} if has_blocks else {})
    return pd.DataFrame(lines, columns=list(types), dtype=object).astype(types)


def jobs_of(plans: Iterable[Plan]) -> list[Job]:
    """One list, so that a model loads once. A conversation keeps the first plan's variants."""
    jobs: dict[Conversation, Job] = {}
    for plan in plans:
        for job in plan.jobs:
            jobs.setdefault(job.prompt, job)
    return list(jobs.values())


def _method(ablation: AblationSettings) -> Method:
    if ablation.method == "subsets":
        return partial(subsets, most=ablation.subsets, seed=ablation.seed)
    if ablation.method == "search":
        return partial(before_search, budget=ablation.budget)
    return Design


def _response_spans(task: Task, ablation: AblationSettings) -> dict[int, list[Span]]:
    return {
        row: response_sentences(prompt.completion, ablation)
        for row, prompt in task.prompts.items()
        if task.settings.has_response and prompt.completion
    }


def _padded(replacement: str, segment: str) -> str:
    """A fixed replacement keeps the segment's outer whitespace, so words stay apart."""
    return segment.replace(segment.strip(), replacement, 1) if replacement else ""


def _item(segment: Segment, fields: Fields) -> int | None:
    """The place in its list of the item that holds the most of a segment."""
    place, most = None, 0
    for field in fields.get(segment.turn, ()):
        for index, item in enumerate(field.inner):
            if (overlap := item.overlap(segment.start, segment.end)) > most:
                place, most = index, overlap
    return place


def _with_separators(variant: Variant, prompt: Conversation, fields: Fields) -> Variant:
    """A list reads as if it had never held the deleted items.

    An item goes with the separator after it, or with the one before if no later item stays.
    """
    edits = variant_edits(variant)
    deleted = {(prompt.turn_of(edit), edit.start): edit for edit in edits if not edit.replacement}
    widened: dict[Edit, Edit] = {}
    for turn, filled in fields.items():
        for items in (field.inner for field in filled):
            gone = [
                deleted.get((turn, item.start)) if item.end > item.start else None for item in items
            ]
            last_kept = max((at for at, edit in enumerate(gone) if edit is None), default=-1)
            for at, edit in enumerate(gone):
                if edit and at < last_kept:
                    widened[edit] = replace(edit, end=items[at + 1].start)
                elif edit and at:
                    widened[edit] = replace(edit, start=items[at - 1].end)
    edits = tuple(widened.get(edit, edit) for edit in edits)
    return edits[0] if isinstance(variant, Edit) else edits
