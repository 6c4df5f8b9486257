"""The authors' own prompts, rebuilt from the segment text of their later layout.

Sentences leave no gaps, so a message is its sentences in order. Words do leave gaps, and are found
again in those messages. A prompt is used only if cutting it anew gives the released segments.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from jaxfid.config.presets import Presets
from jaxfid.config.settings import AblationSettings, Settings, TaskSettings
from jaxfid.core import Conversation, Edit, Note, Prompt
from jaxfid.core.conversation import SEGMENT_COLUMNS
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.labels import answer_label
from jaxfid.data.plan import Plan
from jaxfid.data.segments import in_scope, sampled, segmenter_for
from jaxfid.data.tables import Table, Wanted
from jaxfid.data.tasks import Task
from jaxfid.paper.released.read import ROLES, SEGMENT_KEY, Released, file_in, segments_with_text

#: The keys that say what is asked, which the release has settled.
_SETTLED = ("path", "dataset", "subset", "split", "system", "template", "variants")
#: If more rows than this share cannot be rebuilt, the release was cut by other rules.
_MOST_LOST = 0.1


def true_answers(task: TaskSettings, sources: Iterable[pd.Series]) -> dict[int, str | None]:
    """For every row within the limit that any source has, the first answer that one states."""
    written: dict[int, str] = {}
    for answers in sources:
        for row, answer in zip(answers.index.tolist(), answers.tolist(), strict=True):
            if not written.get(row) and row < (task.limit or np.inf):
                written[row] = answer
    if not written:
        raise JaxfidError(f"No released scores lie within task.limit={task.limit}. Raise it.")
    return {
        row: answer_label(answer, task, row) if task.labels else answer
        for row, answer in sorted(written.items())
    }


def edited_roles(ablation: AblationSettings) -> list[str]:
    return [role for role in ROLES if in_scope(role, ablation.scope) and ablation.unit != "none"]


def rebuilt_plan(
    settings: Settings, task: TaskSettings, releases: Mapping[str, Released], to_score: bool
) -> Plan | None:
    """The released prompts with the released segments.

    With nothing `to_score`, no row is given up for the sake of its text: unless all can be rebuilt
    there is no plan, and the scores are compared without text.
    """
    _check_settings(task, settings.ablation)
    sources = {run.path: run.segments for run in releases.values() if run.layout == "later"}
    folder, limit = next(iter(sources)).parent, task.limit or np.inf
    # The release's own list also has the prompts that a model's run left out.
    listing = segments_with_text(file_in(folder, "segments"))
    segments = _merged(listing | sources, limit)
    if folder.name == "sentence":
        messages = _messages(segments)
    elif beside := _sentences_beside(folder):
        messages = _messages(_merged(beside, limit))
        # A word that no released model was asked about could be compared with nothing.
        segments = _merged(sources, limit)
    elif to_score:
        raise JaxfidError(
            f"Cannot rebuild the prompts of {folder}: words leave out what stands between them, "
            f"and there is no {folder.with_name('sentence')} to take that from. Compare the "
            "released models alone, or choose another task."
        )
    else:
        return None
    ablation = replace(settings.ablation, rules="published")
    segments = _located(segments, messages, replace(ablation, unit=folder.name))

    stated = [table.groupby("row")["answer"].first() for table in listing.values()]
    known = true_answers(task, [*stated, *(run.answers for run in releases.values())])
    lost = {*segments.loc[segments["start"] < 0, "row"].tolist()}
    lost |= {
        row for row in known if (row, "user") not in messages or not (task.labels or known[row])
    }
    if lost and not to_score:
        return None
    if len(lost) > max(_MOST_LOST * len(known), 1) or len(lost) == len(known):
        raise JaxfidError(
            f"Cannot rebuild the prompts of {folder}: in the rows {listed(sorted(lost))}, the "
            "segments' text is incomplete, or is not cut as the authors' rules cut it. Fetch the "
            "release again, at a commit that docs/paper.md names."
        )
    answers = {row: answer for row, answer in known.items() if row not in lost}
    prompts: dict[int, Conversation] = {
        row: Prompt(
            messages.get((row, "system")), messages[row, "user"], None if task.labels else answer
        )
        for row, answer in answers.items()
    }
    segments = segments[segments["role"].isin(edited_roles(ablation)) & ~segments["row"].isin(lost)]
    segments = segments.iloc[sampled(len(segments), ablation)].reset_index(drop=True)
    has_system = segments["row"].map({row: p.system is not None for row, p in prompts.items()})
    segments["turn"] = ((segments["role"] == "user") & has_system).astype(int)
    places = zip(*(segments[key].tolist() for key in ("role", "start", "end")), strict=True)
    skipped = dict.fromkeys(sorted(lost), "its released text does not give the released segments")
    return Plan(
        _task(task, prompts, answers, skipped, folder),
        ablation,
        segments.reindex(columns=list(SEGMENT_COLUMNS)).astype(SEGMENT_COLUMNS),
        [Edit(role, start, end) for role, start, end in places],
    )


def _check_settings(task: TaskSettings, ablation: AblationSettings) -> None:
    presets = Presets()
    usual = presets.task(task.name) if task.name in presets.files("task") else TaskSettings()
    changed = [f"task.{key}" for key in _SETTLED if getattr(task, key) != getattr(usual, key)]
    optional = {"task.id": task.id, "ablation.replacement": ablation.replacement}
    changed += [key for key, value in optional.items() if value]
    if changed:
        raise JaxfidError(
            f"This release holds its own prompts, and its segments were deleted, so "
            f"{listed(changed)} cannot apply. Leave that out, or take the published models out of "
            "models."
        )


def _sentences_beside(words: Path) -> dict[Path, pd.DataFrame]:
    folder = words.with_name("sentence")
    paths = [file_in(folder, "segments"), *sorted(folder.glob("*_segment.tsv*"))]
    return next(filter(None, map(segments_with_text, paths)), {})


def _merged(sources: Mapping[Path, pd.DataFrame], limit: float) -> pd.DataFrame:
    """Every segment once, in the order of the text. All files must agree on it."""
    tables = {path: table[[*SEGMENT_KEY, "text"]] for path, table in sources.items()}
    (first, merged), *others = tables.items()
    for path, table in others:
        if table.equals(merged):
            continue
        merged = pd.concat([merged, table]).drop_duplicates(ignore_index=True)
        clash = merged.duplicated(["row", "role", "ordinal"])
        if clash.any():
            raise JaxfidError(
                f"{path} and {first.name} differ in the segments of row "
                f"{merged['row'][clash].iloc[0]}, so they are not of one release. Fetch it again."
            )
    return merged[merged["row"] < limit].sort_values(SEGMENT_KEY, ignore_index=True)


def _messages(sentences: pd.DataFrame) -> dict[tuple[int, str], str]:
    """By row and role, for the rows of which no sentence is missing."""
    parts: dict[tuple[int, str], list[str]] = {}
    counts: dict[tuple[int, str], int] = {}
    columns = (sentences[key].tolist() for key in ("row", "role", "count", "text"))
    for row, role, count, text in zip(*columns, strict=True):
        parts.setdefault((row, role), []).append(text)
        counts[row, role] = count
    broken = {row for (row, role), texts in parts.items() if len(texts) != counts[row, role]}
    # A row that has lost its whole system prompt would look complete.
    if any(role == "system" for _, role in parts):
        broken |= {row for row, _ in parts if (row, "system") not in parts}
    return {key: "".join(texts) for key, texts in parts.items() if key[0] not in broken}


def _located(
    segments: pd.DataFrame, messages: Mapping[tuple[int, str], str], ablation: AblationSettings
) -> pd.DataFrame:
    """With each segment's span as its message is cut anew; -1 where that gives another."""
    split = segmenter_for(ablation)
    spans_of = cache(lambda message: list(split(message)))
    places = []
    columns = (segments[key].tolist() for key in (*SEGMENT_KEY, "text"))
    for row, role, count, ordinal, text in zip(*columns, strict=True):
        message = messages.get((row, role), "")
        spans = spans_of(message)
        same = len(spans) == count and message[slice(*spans[ordinal])] == text
        places.append(spans[ordinal] if same else (-1, -1))
    starts, ends = np.array(places, int).reshape(-1, 2).T
    return segments.assign(start=starts, end=ends)


def _task(
    task: TaskSettings,
    prompts: dict[int, Conversation],
    answers: dict[int, str | None],
    skipped: dict[int, str],
    folder: Path,
) -> Task:
    """Its table has one column, the answer, which `audit.by` may name."""
    column = task.answer or "answer"
    cells = [{column: answers.get(row) or ""} for row in range(max(prompts) + 1)]
    table = Table(f"the release in {folder}", [column], cells, Wanted([column]))
    text = (
        "The prompts and segments are the authors' own, rebuilt from the released text and checked "
        "by cutting them again (ablation.rules=published)."
    )
    settings = replace(task, system=next(iter(prompts.values())).system, template=None)
    return Task(settings, prompts, answers, table, skipped, (Note("released_prompts", text),))
