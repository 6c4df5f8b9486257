"""A plan: a task's segments and variants. Every scorer works from the same one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import pandas as pd

from jaxfid.config.settings import AblationSettings
from jaxfid.data.coarse import coarse_notes
from jaxfid.data.segmenters import Segmenter, segmenter_for
from jaxfid.data.segments import segments_of
from jaxfid.data.tasks import Task
from jaxfid.data.variants import Design, Method, leave_one_out
from jaxfid.errors import JaxfidError
from jaxfid.records import Conversation, Edit, Job, Variant

#: Takes a segment's text and returns what stands in its place.
Intervention = Callable[[str], str]

#: `count` is the number of segments in the message. Released scores have nothing from `start` on.
SEGMENT_COLUMNS = {
    "row": "int64",
    "role": "string",
    "ordinal": "int64",
    "count": "int64",
    "start": "Int64",
    "end": "Int64",
    "text": "string",
    "turn": "Int64",
    "field": "string",
}


@dataclass(frozen=True)
class Plan:
    """`segments` has a line for each of `edits`, and `method` makes the variants from those."""

    task: Task
    ablation: AblationSettings
    segments: pd.DataFrame
    edits: list[Edit]
    method: Method = leave_one_out

    @cached_property
    def design(self) -> Design:
        return self.method(self.segments["row"].tolist(), self.edits)

    @cached_property
    def jobs(self) -> list[Job]:
        """One job for each distinct conversation."""
        prompts = self.task.prompts
        variants: dict[Conversation, dict[Variant, None]] = {one: {} for one in prompts.values()}
        for row, variant in zip(self.design.rows, self.design.variants, strict=True):
            variants[prompts[row]][variant] = None
        return [Job(prompt, tuple(own)) for prompt, own in variants.items()]

    def without(self, reasons: Mapping[int, str]) -> "Plan":
        """With these rows skipped too."""
        task = replace(
            self.task,
            prompts={row: one for row, one in self.task.prompts.items() if row not in reasons},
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
    if ablation.scope == "system" and not any(one.system for one in task.prompts.values()):
        raise JaxfidError("ablation.scope=system needs a system prompt: set task.system.")
    lines, edits = [], []
    split = segmenter or segmenter_for(ablation)
    found = segments_of(task, ablation, split)
    for row, ordinal, count, segment in found:
        role, message = task.prompts[row].messages[segment.turn]
        text = message[segment.start : segment.end]
        replacement = intervention(text) if intervention else _padded(ablation.replacement, text)
        if not isinstance(replacement, str):
            raise JaxfidError(f"The intervention must return text, and gave {replacement!r}.")
        edits.append(task.prompts[row].edit(segment, replacement))
        place = {"row": row, "role": role, "ordinal": ordinal, "count": count}
        lines.append(place | vars(segment) | {"text": text})
    notes = coarse_notes(task, found, None if segmenter else ablation.unit)
    task = replace(task, notes=tuple(dict.fromkeys([*task.notes, *notes])))
    return Plan(task, ablation, segment_table(lines), edits)


def segment_table(lines: Iterable[Mapping[str, object]] = ()) -> pd.DataFrame:
    return pd.DataFrame(lines, columns=list(SEGMENT_COLUMNS), dtype=object).astype(SEGMENT_COLUMNS)


def jobs_of(plans: Iterable[Plan]) -> list[Job]:
    """One list, so that a model loads once. A conversation keeps the first plan's variants."""
    jobs: dict[Conversation, Job] = {}
    for plan in plans:
        for job in plan.jobs:
            jobs.setdefault(job.prompt, job)
    return list(jobs.values())


def _padded(replacement: str, segment: str) -> str:
    """A fixed replacement keeps the segment's outer whitespace, so words stay apart."""
    return segment.replace(segment.strip(), replacement, 1) if replacement else ""
