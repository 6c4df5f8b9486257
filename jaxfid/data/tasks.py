"""A task: rows turned into prompts, with their answers."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from jaxfid.config.presets import Presets
from jaxfid.config.settings import TaskSettings
from jaxfid.data.answers import label_of
from jaxfid.data.files.cells import check_text, normalised
from jaxfid.data.files.sources import given_rows, read_rows
from jaxfid.data.files.table import Table, Wanted
from jaxfid.errors import JaxfidError, listed
from jaxfid.records import Conversation, Prompt, Readout, Segment, digest

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


@dataclass(frozen=True)
class Task:
    """Everything is keyed by `row`, the 0-based data row.

    `fields` are the spans that the template's columns filled in.
    """

    settings: TaskSettings
    prompts: dict[int, Conversation]
    answers: dict[int, str | None]
    table: Table
    skipped: dict[int, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    fields: dict[int, list[Segment]] = field(default_factory=dict)

    @property
    def data_hash(self) -> str:
        return digest([[row, p.key(), self.answers[row]] for row, p in self.prompts.items()])

    def column(self, name: str) -> pd.Series:
        """A column that the task was loaded with, for the rows in use."""
        column = self.table.column(name)
        if normalised(column) not in self.table.wanted.names:
            raise KeyError(f"The task was loaded without the column {name!r}.")
        return pd.Series({row: self.table.cell(row, column) for row in self.prompts})

    def with_system(self, system: str) -> "Task":
        prompts, fields = {}, {}
        for row, prompt in self.prompts.items():
            prompts[row] = prompt.with_system(system)
            added = len(prompts[row].messages) - len(prompt.messages)
            fields[row] = [replace(one, turn=one.turn + added) for one in self.fields.get(row, [])]
        settings = replace(self.settings, system=system)
        return replace(self, prompts=prompts, fields=fields, settings=settings)


def readout_of(task: TaskSettings) -> Readout:
    if task.readout == "last_word":
        return Readout()
    if len(task.labels) < 2:
        raise JaxfidError("A task needs two or more labels, such as task.labels=[yes,no].")
    for key in ("labels", "stems", "answer_values"):
        texts = getattr(task, key)
        if texts and len(texts) != len(task.labels):
            raise JaxfidError(f"task.{key} needs one entry for each of {listed(task.labels)}.")
        if len(set(texts)) < len(texts) or not all(text.strip() for text in texts):
            raise JaxfidError(f"task.{key} must be distinct and not empty, but are {texts}.")
    for label, stem in zip(task.labels, task.stems, strict=False):
        if not label.casefold().startswith(stem.casefold()):
            raise JaxfidError(
                f"The stem {stem!r} does not begin the label {label!r}. Set task.stems to match "
                "task.labels, or to []."
            )
    return Readout(tuple(task.labels), tuple(task.stems), task.variants, rule=task.label_rule)


def load_task(
    settings: TaskSettings,
    records: Iterable[Any] | None = None,
    columns: Sequence[str] = (),
    presets: Presets | None = None,
) -> Task:
    """Read the rows, or take `records`, and fill the template. `columns` are read too.

    `presets` holds the user's own tasks, whose splits `JAXFID_DATA` may stand for.
    """
    readout_of(settings)
    template = settings.template
    fields = [match[1] for match in _FIELD.finditer(template or "") if match[1]]
    if not template or not fields:
        raise JaxfidError(
            "task.template must name at least one column in braces, such as "
            "'task.template=Review: {text}'."
        )
    check_text(template, "task.template")
    check_text(settings.system or "", "task.system")
    if literal := next((name for name in fields if re.search(r"[\"']\s*:", name)), None):
        raise JaxfidError(
            f"task.template holds {{{literal}}}, which names no column. Write a brace that is "
            "meant as text twice: {{ and }}."
        )
    wanted = Wanted([*fields, *filter(None, [settings.answer]), *columns], settings.limit)
    if records is None:
        table = read_rows(settings, wanted, presets or Presets())
    else:
        table = given_rows(records, wanted)
    column_of = {name: table.column(name) for name in wanted.columns}
    classes = table.classes.get(column_of[settings.answer], ()) if settings.answer else ()

    prompts: dict[int, Conversation] = {}
    answers, filled, skipped, incomplete = {}, {}, {}, []
    for row in range(len(table.rows)):
        values = {name: table.cell(row, column) for name, column in column_of.items()}
        empty = [name for name in fields if not values[name].strip()]
        if len(empty) == len(fields):
            skipped[row] = f"empty cell in {listed(empty)}"
            continue
        text, spans = _filled(template, values, turn=1 if settings.system else 0)
        prompt = Prompt(settings.system or None, text)
        answer = values[settings.answer].strip() if settings.answer else ""
        if settings.readout == "last_word":
            if len(parts := prompt.user.rsplit(None, 1)) < 2:
                skipped[row] = "no text before the last word"
                continue
            prompt = Prompt(prompt.system, *parts)
        prompts[row], filled[row] = prompt, spans
        answers[row] = prompt.completion or label_of(answer, settings, row, classes)
        if empty:
            incomplete.append(row)
    if not prompts:
        raise JaxfidError(f"No row of {table.source} is usable. Row 0: {skipped[0]}.")

    notes = list(table.notes)
    if incomplete:
        notes.append(f"Scored with an empty cell in the template: rows {listed(incomplete)}.")
    if settings.answer and (blank := [row for row, label in answers.items() if label is None]):
        notes.append(f"Scored with no answer: rows {listed(blank)}.")
    if repeated := len(prompts) - len(set(prompts.values())):
        notes.append(f"{repeated} rows repeat an earlier prompt and are resampled along with it.")
    if "\\n" in template:
        notes.append("The template holds a backslash and an n, which is not a line break.")
    return Task(settings, prompts, answers, table, skipped, tuple(notes), filled)


def _filled(template: str, values: dict[str, str], turn: int) -> tuple[str, list[Segment]]:
    """The message, and where its fields lie. One pass, so that braces inside a cell stay text."""
    text, fields, done = "", [], 0
    for match in _FIELD.finditer(template):
        text += template[done : match.start()]
        if name := match[1]:
            fields.append(Segment(turn, len(text), len(text) + len(values[name]), name))
        text += values[name] if name else match[0][0]
        done = match.end()
    return text + template[done:], fields
