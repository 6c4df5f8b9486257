"""A plan: a task's segments and variants. Every scorer works from the same one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress

import pandas as pd

from jaxfid.config.task import AblationSettings
from jaxfid.core import Conversation, Edit, Job, Variant
from jaxfid.core.errors import JaxfidError
from jaxfid.core.variant import SEGMENT_COLUMNS
from jaxfid.data.coarse import coarse_notes
from jaxfid.data.items import item_of, with_separators
from jaxfid.data.regions import check_regions
from jaxfid.data.segmenters import STRUCTURAL_UNITS, Segmenter, Span, segmenter_for, tiled_sentences
from jaxfid.data.segments import segments_of
from jaxfid.data.subsets import subsets
from jaxfid.data.tasks import Task
from jaxfid.data.variants import Design, Method, leave_one_out

#: Takes a segment's text and returns what stands in its place.
Intervention = Callable[[str], str]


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
        design = self.method(self.segments["row"].tolist(), self.edits)
        if self.ablation.unit != "item":
            return design
        variants = [
            with_separators(variant, self.task.prompts[row], self.task.fields[row])
            for row, variant in zip(design.rows, design.variants, strict=True)
        ]
        return replace(design, variants=variants)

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
    if segmenter and ablation.unit in STRUCTURAL_UNITS:
        raise JaxfidError(
            f"A segmenter and the unit {ablation.unit!r} cannot go together: each says what a "
            "segment is. Leave one out; `fields` keeps a segmenter to some of the columns."
        )
    check_regions(task, ablation)
    lines, edits = [], []
    found = segments_of(task, ablation, segmenter or segmenter_for(ablation))
    for row, ordinal, count, segment in found:
        prompt = task.prompts[row]
        role, message = prompt.turns[segment.turn]
        text = message[segment.start : segment.end]
        replacement = intervention(text) if intervention else _padded(ablation.replacement, text)
        if not isinstance(replacement, str):
            raise JaxfidError(f"The intervention must return text, and gave {replacement!r}.")
        drops_turn = ablation.unit == "turn" and text == message and not replacement
        edits.append(prompt.edit(segment, replacement, drops_turn))
        place = {"row": row, "role": role, "ordinal": ordinal, "count": count}
        item = item_of(segment, task.fields.get(row, {}))
        lines.append(place | vars(segment) | {"text": text, "item": item})
    notes = coarse_notes(task, found, None if segmenter else ablation.unit)
    task = replace(
        task,
        notes=tuple(dict.fromkeys([*task.notes, *notes])),
        response_spans=_response_spans(task, ablation.language),
    )
    return Plan(task, ablation, segment_table(lines), edits, _method_of(ablation))


def segment_table(lines: Iterable[Mapping[str, object]] = ()) -> pd.DataFrame:
    return pd.DataFrame(lines, columns=list(SEGMENT_COLUMNS), dtype=object).astype(SEGMENT_COLUMNS)


def jobs_of(plans: Iterable[Plan]) -> list[Job]:
    """One list, so that a model loads once. A conversation keeps the first plan's variants."""
    jobs: dict[Conversation, Job] = {}
    for plan in plans:
        for job in plan.jobs:
            jobs.setdefault(job.prompt, job)
    return list(jobs.values())


def _method_of(ablation: AblationSettings) -> Method:
    if ablation.method == "subsets":
        return partial(subsets, most=ablation.subsets, seed=ablation.seed)
    return leave_one_out


def _response_spans(task: Task, language: str) -> dict[int, list[Span]]:
    return {
        row: tiled_sentences(prompt.completion, language)
        for row, prompt in task.prompts.items()
        if task.settings.has_response and prompt.completion
    }


def _padded(replacement: str, segment: str) -> str:
    """A fixed replacement keeps the segment's outer whitespace, so words stay apart."""
    return segment.replace(segment.strip(), replacement, 1) if replacement else ""
