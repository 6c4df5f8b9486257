"""A task: rows turned into prompts, with their answers."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import pandas as pd

from jaxfid.config.presets import Presets
from jaxfid.config.settings import TaskSettings
from jaxfid.core import Conversation, Note, digest
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.files import given_rows, read_rows
from jaxfid.data.labels import answer_label, as_read, place_names, right_options, task_readout
from jaxfid.data.logs import BESIDE_MESSAGES, WHOLE_ROW, Log, NoConversation, is_log
from jaxfid.data.rows import NO_TEMPLATE, Row, RowReader, template_columns, with_reasoning
from jaxfid.data.tables import (
    EVERY_COLUMN,
    TOP,
    Nested,
    Table,
    Unusable,
    Wanted,
    check_text,
    no_usable_row,
    normalised,
)
from jaxfid.data.templates import Field, Fields

Generated = Literal["reasoning", "response"]

_NO_ANSWER = Note("no_answer", "Scored with no answer", "info")
_NO_ID = Note("no_id", "Scored with no id", "info")


@dataclass(frozen=True)
class Unwritten:
    """Texts that a model has yet to generate: one for each of `prompts`."""

    kind: Generated
    model: str
    max_tokens: int
    prompts: dict[int, Conversation]


@dataclass(frozen=True)
class Task:
    """Everything is keyed by `row`, the 0-based data row.

    `fields` say which text came from which column. `response_spans` are the sentences of each
    response, which a plan fills in. `to_write` is what must still be generated, in order, and
    `cut_short` are the rows whose generated text reached the limit on tokens. `logs` have the
    logged reply of each row, and the name of the model that wrote it.
    """

    settings: TaskSettings
    prompts: dict[int, Conversation]
    answers: dict[int, str | None]
    table: Table
    skipped: dict[int, str] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    fields: dict[int, Fields] = field(default_factory=dict)
    ids: dict[int, str] = field(default_factory=dict)
    to_write: tuple[Generated, ...] = ()
    logs: dict[int, Log] = field(default_factory=dict)
    response_spans: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    cut_short: frozenset[int] = frozenset()

    @property
    def data_hash(self) -> str:
        return digest([[row, p.key(), self.answers[row]] for row, p in self.prompts.items()])

    @property
    def unwritten(self) -> Unwritten | None:
        if not self.to_write:
            return None
        kind, settings = self.to_write[0], self.settings
        return Unwritten(
            kind, getattr(settings, f"{kind}_model"), settings.max_tokens, self.prompts
        )

    def row_name(self, row: int) -> str:
        return self.ids.get(row, str(row))

    def column(self, name: str) -> pd.Series:
        """A column that the task was loaded with, for the rows in use."""
        column = self.table.column(name)
        if normalised(column) not in self.table.wanted.names:
            raise KeyError(f"The task was loaded without the column {name!r}.")
        return pd.Series({row: self.table.cell(row, column) for row in self.prompts})

    def with_system(self, system: str) -> "Task":
        prompts, fields = {}, dict[int, Fields]()
        for row, prompt in self.prompts.items():
            prompts[row], before = prompt.with_system(system), self.fields.get(row, {})
            kept = range(len(prompt.instructions), len(prompt.turns))
            fields[row] = {new: before[old] for new, old in enumerate(kept, 1) if old in before}
        settings = replace(self.settings, system=system)
        return replace(self, prompts=prompts, fields=fields, settings=settings)

    def with_written(
        self,
        texts: Mapping[int, str],
        cut_short: Collection[int] = (),
        reasons: Mapping[int, str] | None = None,
    ) -> "Task":
        """With the texts that `unwritten` asked for. `reasons` say why a row has none."""
        kind, *rest = self.to_write
        model = getattr(self.settings, f"{kind}_model")
        prompts, fields, skipped = {}, dict(self.fields), dict(self.skipped)
        for row, prompt in self.prompts.items():
            check_text(text := texts.get(row, ""), f"The {kind} of {model} to row {row}")
            if not text.strip():
                skipped[row] = (reasons or {}).get(row) or f"{model} wrote no {kind}"
            elif kind == "response":
                prompts[row] = prompt.with_completion(text)
            else:
                prompts[row] = with_reasoning(prompt, text, self.settings)
                reasoning = Field(kind, 0, prompts[row].reasoning_end)
                fields[row] = {**fields.get(row, {}), len(prompt.messages): [reasoning]}
        if not prompts:
            row = next(iter(self.prompts))
            raise JaxfidError(
                f"No row has a {kind}. Row {row}: {skipped[row]}. Check the prompt with "
                f"command=check, or set another task.{kind}_model."
            )
        notes = list(self.notes)
        if cut := [row for row in prompts if row in cut_short]:
            text = (
                f"The {kind} was cut short at task.max_tokens={self.settings.max_tokens}, and is "
                f"used as far as it goes: rows {listed(list(map(self.row_name, cut)))}."
            )
            notes.append(Note("cut_short", text))
        return replace(
            self,
            prompts=prompts,
            fields=fields,
            skipped=dict(sorted(skipped.items())),
            notes=tuple(notes),
            to_write=tuple(rest),
            cut_short=self.cut_short.union(cut),
        )


def load_task(
    settings: TaskSettings,
    records: Iterable[Any] | None = None,
    columns: Sequence[str] = (),
    presets: Presets | None = None,
    unit: str | None = None,
) -> Task:
    """Read the rows, or take `records`, and make each a conversation. `columns` are read too.

    `presets` holds the user's own tasks, whose splits `JAXFID_DATA` may stand for. Under the
    ablation's `unit` "item", lists are written item by item even without an item template.
    """
    # Each row is then a logged call. Unless something else is to be scored, its reply is.
    if is_guess := not (settings.template or settings.messages):
        is_decided = settings.labels or settings.options or settings.has_response or settings.event
        response = settings.response if is_decided else WHOLE_ROW
        settings = replace(settings, messages=WHOLE_ROW, response=response)
    task_readout(settings)
    settings, advice = as_read(settings)
    table = _table(settings, records, columns, presets)
    reader, rows, faults = RowReader(settings, table, by_item=unit == "item"), {}, {}
    for row in range(len(table.rows)):
        try:
            rows[row] = reader.read(row)
        except (Unusable, JaxfidError) as fault:
            faults[row] = fault
    skipped = {row: str(fault).rstrip(".") for row, fault in faults.items()}
    if not rows:
        if is_guess and all(isinstance(fault, NoConversation) for fault in faults.values()):
            raise JaxfidError(NO_TEMPLATE)
        raise no_usable_row(table.source, skipped)
    prompts = {row: read.prompt for row, read in rows.items()}
    if settings.options:
        most = max(len(prompt.options) for prompt in prompts.values())
        settings = replace(settings, labels=place_names(most))
    answers, doubts = _answers(settings, table, rows)
    ids = _ids(settings.id, table) if settings.id else _trace_ids(settings, table)

    remarks = dict(reader.remarks)
    if settings.answer:
        remarks[_NO_ANSWER] = [row for row, answer in answers.items() if answer is None]
    if settings.id:
        remarks[_NO_ID] = [row for row in rows if row not in ids]
    notes = [*table.notes, *advice, *reader.notes, *doubts]
    for remark, concerned in remarks.items():
        if names := [ids.get(row, row) for row in concerned]:
            notes.append(Note(remark.code, f"{remark}: rows {listed(names)}.", remark.severity))
    if repeated := len(prompts) - len({prompt.question for prompt in prompts.values()}):
        text = f"{repeated} rows repeat an earlier prompt and are resampled along with it."
        notes.append(Note("repeated_prompts", text))
    for key in ("template", "prefill", "item_template", "item_separator"):
        if isinstance(text := getattr(settings, key), str) and "\\n" in text:
            text = f"task.{key} holds a backslash and an n, which is not a line break."
            notes.append(Note("false_line_break", text))
    fields = {row: read.fields for row, read in rows.items()}
    to_write = tuple(kind for kind in get_args(Generated) if getattr(settings, f"{kind}_model"))
    logs = {row: read.log for row, read in rows.items() if settings.messages}
    return Task(settings, prompts, answers, table, skipped, (*notes,), fields, ids, to_write, logs)


def holds_logs(
    settings: TaskSettings, records: Iterable[Any] | None = None, presets: Presets | None = None
) -> bool:
    """Whether the first rows are logged calls, without the `text` that is scored by default."""
    look = replace(settings, messages=WHOLE_ROW, template=None, answer=None, limit=TOP)
    try:
        table = _table(look, records, (), presets)
    except JaxfidError:  # It is raised again when the task is loaded.
        return False
    has_text = any(
        normalised(name) == "text" and not isinstance(cell, Nested)
        for cells in table.rows
        for name, cell in cells.items()
    )
    return not has_text and any(map(is_log, table.rows))


def _table(
    settings: TaskSettings,
    records: Iterable[Any] | None,
    columns: Sequence[str],
    presets: Presets | None,
) -> Table:
    named = [settings.messages, settings.answer, settings.id, settings.response, settings.reasoning]
    used = [*template_columns(settings), *filter(None, named), *settings.option_columns, *columns]
    beside = BESIDE_MESSAGES if settings.messages else None
    if settings.messages == WHOLE_ROW:
        used, beside = [name for name in used if name != WHOLE_ROW], EVERY_COLUMN
    wanted = Wanted(used, settings.limit, beside)
    if records is None:
        return read_rows(settings, wanted, presets or Presets())
    return given_rows(records, wanted)


def _answers(
    settings: TaskSettings, table: Table, rows: Mapping[int, Row]
) -> tuple[dict[int, str | None], list[Note]]:
    """Each row's label, and notes on how they were read."""
    if settings.readout == "last_word":
        return {row: read.prompt.completion for row, read in rows.items()}, []
    written = {row: read.answer for row, read in rows.items()}
    if settings.options:
        options = {row: read.prompt.options for row, read in rows.items()}
        places, notes = right_options(written, options, settings.answer_values)
        return {row: settings.labels[places[row]] if row in places else None for row in rows}, notes
    classes = table.classes.get(table.column(settings.answer), ()) if settings.answer else ()
    return {row: answer_label(text, settings, row, classes) for row, text in written.items()}, []


def _ids(name: str, table: Table) -> dict[int, str]:
    rows: dict[str, int] = {}
    column = table.column(name)
    for row in range(len(table.rows)):
        if (text := table.cell(row, column).strip()) and rows.setdefault(text, row) != row:
            raise JaxfidError(
                f"Rows {rows[text]} and {row} of {table.source} share the id {text[:60]!r}. Make "
                f"the column {name!r} unique, or leave task.id unset."
            )
    return {row: text for text, row in rows.items()}


def _trace_ids(settings: TaskSettings, table: Table) -> dict[int, str]:
    """A log's own names for its rows, if they tell the rows apart."""
    for name in ("id", "trace_id", "request_id") if settings.messages == WHOLE_ROW else ():
        if name in table.columns:
            with suppress(JaxfidError):
                return _ids(name, table)
    return {}
