"""The sentences, logs and default task of earlier versions, by which their stores are keyed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxfid.config.settings import AblationSettings
from jaxfid.core import Note
from jaxfid.core.errors import JaxfidError
from jaxfid.data.logs import WHOLE_ROW
from jaxfid.data.prose import Span, cut_at, library_ends, prose_sentences
from jaxfid.data.tables import structure_in
from jaxfid.data.tasks import Task, load_task

# What version 1.1.0 read of a message.
_KEYS = {"role", "content", "refusal", "tool_calls", "tool_call_id", "name", "audio", "images"}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_PARTS = ("text", "input_text", "output_text", "refusal")


def legacy_sentences(text: str, language: str = "en") -> list[Span]:
    """sentencex's own, unchanged."""
    spans = cut_at(text, library_ends(text, language))
    return [(start, end) for start, end in spans if not text[start:end].isspace()]


#: By `ablation.rules`. Version 1.1.0 read every text as prose; a test pins its spans.
EARLIER_SENTENCES = {"v1.1": prose_sentences, "legacy": legacy_sentences}


def earlier_tasks(
    task: Task, ablation: AblationSettings, columns: Sequence[str] = ()
) -> Iterator[tuple[Task, AblationSettings]]:
    """What the same settings once meant. `columns` are those that the task was loaded with."""
    if (bare := _with_messages_alone(task, ablation, columns)) is not task:
        yield bare, ablation
    if ablation.rules == "standard":
        text = "The store holds the segments of version 1.1.0 (ablation.rules=v1.1)."
        yield _noted(bare, "earlier_segments", text), replace(ablation, rules="v1.1")
        ablation = replace(ablation, rules="legacy")
        text = "The store holds the segments of version 1.0.0 (ablation.rules=legacy)."
        yield _noted(task, "earlier_segments", text), ablation
    if task.settings.name == "reviews" and not task.settings.path:
        reviews = load_task(replace(task.settings, name="reviews_dev"), None, columns)
        text = "The store holds the reviews and the segments of version 1.0.0."
        notes = (Note("earlier_reviews", text, "info"),)
        yield replace(reviews, settings=task.settings, notes=notes), ablation


def _noted(task: Task, code: str, text: str) -> Task:
    return replace(task, notes=(*task.notes, Note(code, text, "info")))


def _with_messages_alone(task: Task, ablation: AblationSettings, columns: Sequence[str]) -> Task:
    """Version 1.1.0 read nothing beside the messages, and no reasoning in them."""
    settings, table = task.settings, task.table
    if settings.messages in (None, WHOLE_ROW):
        return task
    used, log = list(map(table.column, table.wanted.columns)), table.column(str(settings.messages))
    records = [
        {name: cells.get(name, "") for name in used} | {log: _earlier_messages(cells.get(log, ""))}
        for cells in table.rows
    ]
    try:
        bare = load_task(settings, records, columns, unit=ablation.unit)
    except JaxfidError:  # That version could read none of the rows.
        return task
    if all(_asked(bare, row) == _asked(task, row) for row in task.prompts):
        return task
    text = "The store holds these logs as version 1.1.0 read them: their messages and nothing else."
    return _noted(replace(bare, table=table), "earlier_logs", text)


def _asked(task: Task, row: int) -> object:
    return (prompt := task.prompts.get(row)) and (prompt.messages, prompt.tools)


def _earlier_messages(cell: str) -> list[dict[str, Any]]:
    """Empty for a row that was left out."""
    match structure_in(cell):
        case [*entries] | {"messages": [*entries]} if all(map(_was_read, entries)):
            return [{key: entry[key] for key in _KEYS & {*entry}} for entry in entries]
    return []


def _was_read(entry: Any) -> bool:
    if not isinstance(entry, dict) or entry.get("function_call"):
        return False
    parts = entry["content"] if isinstance(entry.get("content"), list) else []
    role = str(entry.get("role")).strip().lower()
    are_texts = all(part.get("type") in _PARTS for part in parts if isinstance(part, dict))
    return role in _ROLES and (are_texts or role == "tool")
