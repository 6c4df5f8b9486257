"""The sentences and the default task of version 1.0.0, by which its stores are keyed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxfid.config.settings import AblationSettings
from jaxfid.core import Note
from jaxfid.data.sentences import Span, cut_at, library_ends
from jaxfid.data.tasks import Task, load_task


def legacy_sentences(text: str, language: str = "en") -> list[Span]:
    """sentencex's own, unchanged."""
    spans = cut_at(text, library_ends(text, language))
    return [(start, end) for start, end in spans if not text[start:end].isspace()]


def earlier_tasks(
    task: Task, ablation: AblationSettings, columns: Sequence[str] = ()
) -> Iterator[tuple[Task, AblationSettings]]:
    """What the same settings once meant. `columns` are those that the task was loaded with."""
    if ablation.rules == "standard":
        ablation = replace(ablation, rules="legacy")
        text = "The store holds the segments of version 1.0.0 (ablation.rules=legacy)."
        yield replace(task, notes=(*task.notes, Note("earlier_segments", text, "info"))), ablation
    if task.settings.name == "reviews" and not task.settings.path:
        reviews = load_task(replace(task.settings, name="reviews_dev"), None, columns)
        text = "The store holds the reviews and the segments of version 1.0.0."
        notes = (Note("earlier_reviews", text, "info"),)
        yield replace(reviews, settings=task.settings, notes=notes), ablation
