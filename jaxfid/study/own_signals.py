"""A researcher's own signals, which join a study. They are never stored, so none can be stale."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxfid.config.presets import Presets
from jaxfid.config.settings import OwnSignalSettings, TaskSettings
from jaxfid.core import Edit, Note
from jaxfid.core.errors import JaxfidError, counted, first_line, listed
from jaxfid.data.files import read_rows
from jaxfid.data.plan import Plan
from jaxfid.data.tables import Wanted, as_text, normalised
from jaxfid.data.tasks import Task
from jaxfid.study.sources import ScorerSource
from jaxfid.study.study import Study

log = logging.getLogger(__name__)

_OFFSETS = (
    "start and end count the characters of the message, without its chat template. If they count "
    "those of one column of the data, name it as `field`. A line break counts as one character, "
    "even where the data has \\r\\n."
)
_NUMBERS = ("row", "turn", "start", "end")
_TEXTS = ("task", "model", "id", "role", "text")
_MEANT = (*_NUMBERS, *_TEXTS, "value")
_FLAGS = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class SignalContext:
    """What a signal may need to know of the run that it is in."""

    models: Sequence[str]
    #: Of those that this run can call.
    sources: Mapping[str, ScorerSource]
    target: str | None = None
    several_tasks: bool = False


class Measured(NamedTuple):
    #: By model.
    values: dict[str, Float[np.ndarray, " segments"]]
    #: Each completes "The signal NAME has ...".
    gaps: list[Note]


class OwnSignal(Protocol):
    @property
    def name(self) -> str: ...

    def check(self, plan: Plan, run: SignalContext) -> None:
        """Raises for a mistake that shows before any model is scored."""

    def measure(self, study: Study, plan: Plan, run: SignalContext) -> Measured:
        """For the segments of the study."""


def check_own(signals: Sequence[OwnSignal], plan: Plan | None, run: SignalContext) -> None:
    names = [signal.name for signal in signals]
    if plan is None:
        raise JaxfidError(
            f"{listed(names)} needs the prompts' text, which these released scores lack. "
            "For BoolQ, set ablation.rules=published."
        )
    if plan.ablation.method != "leave_one_out" or plan.ablation.unit == "none":
        raise JaxfidError(
            f"{listed(names)} needs each segment deleted alone. Use ablation.method=leave_one_out "
            "and a unit other than none, or take that out of signals."
        )
    if not plan.task.unwritten:
        for signal in signals:
            signal.check(plan, run)


def with_own(study: Study, signals: Sequence[OwnSignal], plan: Plan, run: SignalContext) -> Study:
    models, notes = dict(study.models), list(study.notes)
    for signal in signals if len(study.segments) else ():
        measured = signal.measure(study, plan, run)
        notes += [Note(gap.code, f"The signal {signal.name} has {gap}.") for gap in measured.gaps]
        for name, values in measured.values.items():
            edited = {**models[name].edited, signal.name: values[:, None]}
            models[name] = replace(models[name], edited=edited)
    return replace(study, models=models, notes=notes)


def in_rows(study: Study, rows: Iterable[int]) -> str:
    distinct = sorted(set(map(int, rows)))
    names = listed([study.row_name(row) for row in distinct])
    return f"in row {names}" if len(distinct) == 1 else f"in rows {names}"


class SpanTable:
    """With no `table`, that of the file in the settings."""

    def __init__(self, settings: OwnSignalSettings, table: pd.DataFrame | None = None) -> None:
        self.name, self.settings, self._table = settings.name, settings, table

    def check(self, plan: Plan, run: SignalContext) -> None:
        lines, notes = self._placed(plan.task, run)
        if lines.empty and not run.several_tasks:
            held = " and ".join(notes) or f"none for the task {plan.task.settings.name}"
            raise self._mistake(f"has no line for this run. It has {held}.")

    def measure(self, study: Study, plan: Plan, run: SignalContext) -> Measured:
        lines, notes = self._placed(plan.task, run)
        if (skipped := ~lines["row"].isin(list(study.answers))).any():
            rows = in_rows(study, lines["row"][skipped])
            text = f"{counted(skipped.sum(), 'line')} for skipped rows, {rows}"
            notes.append(Note("lines_of_skipped_rows", text))
        values = {}
        for model, given in lines[~skipped].groupby("model", sort=False):
            if model in study.models:
                values[str(model)], gaps = self._by_segment(study, given)
                notes += [Note(gap.code, f"{gap}, for {model}") for gap in gaps]
        return Measured(values, notes)

    @cached_property
    def _lines(self) -> pd.DataFrame:
        """Those of its columns that have a meaning, with the signal's own as `value`."""
        table, settings = self._read() if self._table is None else self._table, self.settings
        levels = [level for level in table.index.names if level in _MEANT and level not in table]
        table = table.reset_index(levels).reset_index(drop=True)
        columns = [_as_meant(str(name), table.columns, settings) for name in table.columns]
        table = table.set_axis(columns, axis=1)
        if len(twice := table.columns[table.columns.duplicated()]):
            raise self._mistake(f"has two columns named {twice[0]!r}. Rename one.")
        column = settings.column or (self.name if self.name in columns else "value")
        place = "id" if "id" in columns else "row"
        if lacking := [name for name in (place, "start", "end", column) if name not in columns]:
            raise self._mistake(
                f"lacks {listed(lacking)}. It needs row or id, start, end, and value or the "
                f"`column` that you name. It has {listed(columns)}."
            )
        if table.empty:
            raise self._mistake("has no lines.")

        def refuse(wrong: pd.Series, name: str, wanted: str) -> None:
            if wrong.any():
                line = int(wrong.to_numpy().argmax())
                cell = f"{str(table[name][line])!r:.60} as {name}"
                raise self._mistake(f"has {cell} in line {line} (from 0), which must be {wanted}.")

        lines = pd.DataFrame({"value": _numbers(table[column])})
        empty = table[column].isna() | _plain(table[column]).isin(["", "nan", "na"])
        refuse(~np.isfinite(lines["value"]) & ~empty, column, "one finite number, or empty")
        for name in table.columns.intersection(list(_NUMBERS)):
            cells = _numbers(table[name])
            refuse(~cells.between(0, 2**53) | (cells % 1 != 0), name, "a whole number from 0 up")
            lines[name] = cells.astype(int)
        refuse(lines["end"] < lines["start"], "end", "no less than start")
        for name in table.columns.intersection(list(_TEXTS)):
            # As the data's own cells are read, so that the id 7.0 is 7.
            texts = pd.Series(list(map(as_text, table[name].tolist())), dtype="string")
            texts = texts.str.strip() if name == "id" else texts
            # A table of segments has the column id even where its rows have none.
            if texts.ne("").any() or (name == "id" and "row" not in columns):
                lines[name] = texts
        return lines

    def _read(self) -> pd.DataFrame:
        if (name := self.settings.path) is None:
            raise JaxfidError(f"The signal {self.name} needs the `path` of its table.")
        try:
            path = Path(name).expanduser().resolve(strict=True)
            # Such a table can have millions of lines, which a task's reader would turn into text.
            if Path(name).suffix.lower() == ".parquet":
                return pd.read_parquet(path)
            wanted = Wanted([*_MEANT, self.settings.column or self.name])
            table = read_rows(TaskSettings(path=name, quoting="standard"), wanted, Presets())
        except (JaxfidError, OSError, ValueError, RuntimeError) as error:
            cause = first_line(error)
            aside = " (No `task.` setting applies to a signal's file.)" if " task." in cause else ""
            raise JaxfidError(f"Cannot read the signal {name}: {cause}{aside}") from None
        for note in table.notes:
            log.warning("%s", note)
        return pd.DataFrame(table.rows, columns=table.columns)

    def _mistake(self, fault: str) -> JaxfidError:
        return JaxfidError(f"The table of the signal {self.name} {fault}")

    def _placed(self, task: Task, run: SignalContext) -> tuple[pd.DataFrame, list[Note]]:
        """The lines of this run, each with its model, row, turn and span in that message."""
        lines, notes = self._with_model(self._of_task(task, run), run), []

        def only(known: pd.Series, what: str, column: str) -> pd.DataFrame:
            if not known.all():
                others = listed(lines[column][~known].unique().tolist())
                text = f"{counted((~known).sum(), 'line')} for {what} ({others})"
                notes.append(Note(f"lines_of_unknown_{column}", text))
            return lines[known]

        absent = f"models other than {listed(run.models)}"
        lines = only(lines["model"].isin(run.models), absent, "model")
        key = "id" if "id" in lines and task.ids else "row"
        if key not in lines:
            raise self._mistake("names rows by id, and the task has none. Set task.id.")
        if key == "id":
            rows = lines["id"].map({name: row for row, name in task.ids.items()})
            lines = lines.assign(row=rows.fillna(-1).astype(int))
        lines = only(lines["row"].isin(list(task.prompts)), "rows that are not in this run", key)
        lines = self._in_messages(lines, task)
        # A table that was saved twice over would double every sum.
        repeated = lines.duplicated(["model", "row", "turn", "start", "end"])
        if len(repeats := lines[repeated & (lines["end"] > lines["start"])]):
            raise self._mistake(
                f"gives a span again in {counted(len(repeats), 'line')}, first in line "
                f"{repeats.index[0]} (from 0), for row {repeats['row'].iloc[0]}. Drop the repeats, "
                "or add up those that are meant, such as tokens that share a character."
            )
        return lines, notes

    def _of_task(self, task: Task, run: SignalContext) -> pd.DataFrame:
        lines = self._lines
        if "task" not in lines and run.several_tasks:
            raise self._mistake("needs a column `task`, since this run has several.")
        if "task" in lines and (run.several_tasks or lines["task"].nunique() > 1):
            return lines[lines["task"] == task.settings.name]
        return lines

    def _with_model(self, lines: pd.DataFrame, run: SignalContext) -> pd.DataFrame:
        """The same values for every model would agree perfectly, and mean nothing."""
        if "model" in lines:
            if self.settings.model:
                raise self._mistake("has a column `model`, so leave the setting `model` out.")
            return lines
        candidates = [name for name in run.models if name != run.target]
        if not self.settings.model and len(candidates) != 1:
            raise self._mistake(
                f"does not say whose values it holds. Name one of {listed(run.models)} as its "
                "`model`, or give it a column of that name."
            )
        return lines.assign(model=self.settings.model or candidates[0])

    def _in_messages(self, lines: pd.DataFrame, task: Task) -> pd.DataFrame:
        keys = ["row", *(name for name in ("turn", "role") if name in lines)]
        turns, offsets = np.zeros((2, len(lines)), int)
        ends = lines["end"].to_numpy()
        for at in lines.groupby(keys).indices.values():
            first: Any = {key: lines[key].iloc[at[0]] for key in keys}
            turn, start, end = self._region(task, **first)
            turns[at], offsets[at] = turn, start
            if (last := ends[at].max()) > end - start:
                raise self._mistake(
                    f"has a span that ends at {last:,} in row {first['row']}, whose text has "
                    f"{end - start:,} characters. {_OFFSETS}"
                )
        lines = lines.assign(turn=turns, start=lines["start"] + offsets, end=ends + offsets)
        if "text" in lines:
            columns = (lines[name].tolist() for name in ("row", "turn", "start", "end", "text"))
            for row, turn, start, end, text in zip(*columns, strict=True):
                held = task.prompts[row].turns[turn].text[start:end]
                if start < end and held.strip() != text.strip():
                    raise self._mistake(
                        f"has the text {text!r:.60} where row {row} has {held!r:.60}. {_OFFSETS}"
                    )
        return lines

    def _region(
        self, task: Task, row: int, turn: int | None = None, role: str | None = None
    ) -> tuple[int, int, int]:
        """The turn that such lines are in, and the part of it that their spans count in."""
        prompt, field = task.prompts[row], self.settings.field
        if field:
            places = [
                (at, place.start, place.end)
                for at, fields in task.fields.get(row, {}).items()
                for place in fields
                if normalised(place.name) == normalised(field) and turn in (None, at)
            ]
            if len(places) != 1:
                raise self._mistake(
                    f"counts in the field {field!r}, which the prompt of row {row} holds "
                    f"{counted(len(places), 'time')}. Name a column that it holds once."
                )
            return places[0]
        if not role:
            role = "user" if turn is None or turn >= len(prompt.turns) else prompt.turns[turn].role
        if (index := prompt.turn_of(Edit(role, 0, 0, turn=turn))) is None:
            wanted = f"{role} message" + ("" if turn is None else f" at turn {turn}")
            raise self._mistake(
                f"has a line for row {row}, which has no {wanted}. Turns count from 0, with any "
                "system prompt."
            )
        return int(index), 0, len(prompt.turns[index].text)

    def _by_segment(
        self, study: Study, lines: pd.DataFrame
    ) -> tuple[Float[np.ndarray, " segments"], list[Note]]:
        segments, settings = study.segments, self.settings
        places: Any = segments.groupby(["row", "turn"]).indices
        groups: Any = lines.groupby(["row", "turn"]).indices
        bounds = segments[["start", "end"]].fillna(0).to_numpy(int)
        spans, given = lines[["start", "end"]].to_numpy(), lines["value"].to_numpy()
        values, used = np.full(len(segments), np.nan), np.zeros(len(lines))
        reached, partial, overlapping = np.zeros((3, len(segments)), bool)
        for (row, turn), taken in groups.items():
            if (at := places.get((row, turn))) is not None:
                text = study.conversations[row].turns[turn].text
                spread = combined(text, bounds[at], spans[taken], given[taken], settings.combine)
                values[at], reached[at], partial[at], overlapping[at], used[taken] = spread
        gaps, sparse = ~reached & segments["start"].notna().to_numpy(), settings.sparse
        faults = [
            ("spans_outside", "line", "outside all segments", used == 0),
            ("spans_cut", "line", "partly outside the segments", (used > 0) & ~np.isclose(used, 1)),
            ("no_span", "segment", f"with no span, left {'at 0' if sparse else 'null'}", gaps),
            (
                "empty_value",
                "segment",
                "with an empty value, left null",
                reached & np.isnan(values),
            ),
            ("partial_spans", "segment", "that spans cover only in part", partial & (not sparse)),
            ("overlapping_spans", "segment", "whose spans overlap, and all count", overlapping),
        ]
        notes = []
        for code, noun, fault, mask in faults:
            if len(rows := (lines if noun == "line" else segments)["row"][mask]):
                notes.append(
                    Note(code, f"{counted(len(rows), noun)} {fault}, {in_rows(study, rows)}")
                )
        return (np.where(gaps, 0.0, values) if sparse else values), notes


def _numbers(cells: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(cells):
        return cells.astype(float)
    return pd.to_numeric(_plain(cells).replace(_FLAGS), errors="coerce").astype(float)


def _plain(cells: pd.Series) -> pd.Series:
    return cells.astype(str).str.strip().str.lower()


def _as_meant(name: str, columns: pd.Index, settings: OwnSignalSettings) -> str:
    """`Start` is `start`, unless the table has both."""
    plain = normalised(name)
    is_named = name in (settings.name, settings.column)
    return plain if plain in _MEANT and plain not in columns and not is_named else name


# From values on any spans of a text to one value for each segment


class Combined(NamedTuple):
    #: NaN for a segment that no span reaches, or that a span with no value does.
    values: Float[np.ndarray, " segments"]
    reached: Bool[np.ndarray, " segments"]
    #: The segments of which spans hold some visible characters, but not all; and some twice.
    partial: Bool[np.ndarray, " segments"]
    overlapping: Bool[np.ndarray, " segments"]
    #: How much of each span lies in segments.
    used: Float[np.ndarray, " spans"]


def combined(
    text: str,
    segments: Int[np.ndarray, "segments 2"],
    spans: Int[np.ndarray, "spans 2"],
    values: Float[np.ndarray, " spans"],
    rule: str,
) -> Combined:
    """A span belongs to a segment by the share of its visible characters that lie in it.

    So the token " The" is all in its own sentence, whichever segment holds the space. A span of
    white space alone goes by those characters. `segments` are in order, and do not overlap.
    """
    visible = np.array([not character.isspace() for character in text], bool)
    seen = _running(visible)
    span, segment = _touching(segments, spans)
    start = np.maximum(spans[span, 0], segments[segment, 0])
    end = np.minimum(spans[span, 1], segments[segment, 1])
    size = (seen[spans[:, 1]] - seen[spans[:, 0]])[span]
    inside = np.where(size > 0, seen[end] - seen[start], end - start)
    share = inside / np.where(size > 0, size, (spans[:, 1] - spans[:, 0])[span])
    span, segment, share = span[share > 0], segment[share > 0], share[share > 0]

    def total(weights: Float[np.ndarray, " pairs"]) -> Float[np.ndarray, " segments"]:
        return np.bincount(segment, weights, len(segments)).astype(float)

    weight, totals = total(share), total(share * values[span])
    if rule == "mean":
        totals /= np.where(weight > 0, weight, 1)
    if rule == "max":
        largest = pd.Series(values[span]).groupby(segment).max().reindex(range(len(segments)))
        totals = np.where(np.isnan(totals), np.nan, largest)

    opened, closed = (np.bincount(ends, minlength=len(text) + 1) for ends in spans.T)
    depth = np.cumsum(opened - closed)[:-1]

    def holding(characters: Bool[np.ndarray, " length"]) -> Bool[np.ndarray, " segments"]:
        counts = _running(characters & visible)
        return np.asarray(counts[segments[:, 1]] > counts[segments[:, 0]])

    return Combined(
        values=np.where(weight > 0, totals, np.nan),
        reached=weight > 0,
        partial=(weight > 0) & holding(depth == 0),
        overlapping=holding(depth > 1),
        used=np.bincount(span, share, len(spans)).astype(float),
    )


def _running(flags: Bool[np.ndarray, " length"]) -> Int[np.ndarray, " length+1"]:
    return np.concatenate([[0], np.cumsum(flags)])


def _touching(
    segments: Int[np.ndarray, "segments 2"], spans: Int[np.ndarray, "spans 2"]
) -> tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]:
    """Each span with each segment that it has a character in."""
    first = np.searchsorted(segments[:, 1], spans[:, 0], "right")
    counts = np.searchsorted(segments[:, 0], spans[:, 1], "left") - first
    counts = np.where(spans[:, 1] > spans[:, 0], counts, 0)
    span = np.repeat(np.arange(len(spans)), counts)
    return span, first[span] + np.arange(len(span)) - (np.cumsum(counts) - counts)[span]
