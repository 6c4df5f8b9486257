"""A signal that was computed elsewhere: a table of values by row and span."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxfid.config.settings import OwnSignalSettings
from jaxfid.core import Edit
from jaxfid.core.errors import JaxfidError, counted, listed
from jaxfid.data.plan import Plan
from jaxfid.data.tables import normalised
from jaxfid.data.tasks import Task
from jaxfid.study.own_signals import Measured, SignalContext, in_rows
from jaxfid.study.span_files import lines_of, read_file, refuse_repeats
from jaxfid.study.spans import combined
from jaxfid.study.study import Study

log = logging.getLogger(__name__)

_OFFSETS = (
    "start and end count the characters of the message, without its chat template. If they count "
    "those of one column of the data, name it as `field`. A line break counts as one character, "
    "even where the data has \\r\\n."
)


class SpanTable:
    """With no `table`, that of the file in the settings."""

    def __init__(self, settings: OwnSignalSettings, table: pd.DataFrame | None = None) -> None:
        self.name, self.settings, self._table = settings.name, settings, table

    def check(self, plan: Plan, run: SignalContext) -> None:
        lines, notes = self._placed(plan.task, run)
        if lines.empty and not run.several_tasks:
            notes = notes or [f"none for the task {plan.task.settings.name}"]
            raise self._mistake(f"has no line for this run. It has {' and '.join(notes)}.")

    def measure(self, study: Study, plan: Plan, run: SignalContext) -> Measured:
        lines, notes = self._placed(plan.task, run)
        if (skipped := ~lines["row"].isin(list(study.answers))).any():
            rows = in_rows(study, lines["row"][skipped])
            notes.append(f"{counted(skipped.sum(), 'line')} for skipped rows, {rows}")
        values = {}
        for model, own in lines[~skipped].groupby("model", sort=False):
            if model in study.models:
                values[str(model)], found = self._by_segment(study, own)
                notes += [f"{note}, for {model}" for note in found]
        return Measured(values, notes)

    @cached_property
    def _lines(self) -> pd.DataFrame:
        if self._table is not None:
            return lines_of(self._table, self.settings)
        if self.settings.path is None:
            raise JaxfidError(f"The signal {self.name} needs the `path` of its table.")
        table, notes = read_file(self.settings.path, self.settings.column or self.name)
        for note in notes:
            log.warning("%s", note)
        return lines_of(table, self.settings)

    def _mistake(self, fault: str) -> JaxfidError:
        return JaxfidError(f"The table of the signal {self.name} {fault}")

    def _placed(self, task: Task, run: SignalContext) -> tuple[pd.DataFrame, list[str]]:
        """The lines of this run, each with its model, row, turn and span in that message."""
        lines, notes = self._with_model(self._of_task(task, run), run), []

        def only(known: pd.Series, what: str, column: str) -> pd.DataFrame:
            if not known.all():
                others = listed(lines[column][~known].unique().tolist())
                notes.append(f"{counted((~known).sum(), 'line')} for {what} ({others})")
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
        refuse_repeats(lines, self.name)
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
                found = task.prompts[row].turns[turn].text[start:end]
                if start < end and found.strip() != text.strip():
                    raise self._mistake(
                        f"has the text {text!r:.60} where row {row} has {found!r:.60}. {_OFFSETS}"
                    )
        return lines

    def _region(
        self, task: Task, row: int, turn: int | None = None, role: str | None = None
    ) -> tuple[int, int, int]:
        """The turn that such lines are in, and the part of it that their spans count in."""
        prompt, field = task.prompts[row], self.settings.field
        if field:
            places = [
                (at, one.start, one.end)
                for at, fields in task.fields.get(row, {}).items()
                for one in fields
                if normalised(one.name) == normalised(field) and turn in (None, at)
            ]
            if len(places) != 1:
                raise self._mistake(
                    f"counts in the field {field!r}, which the prompt of row {row} holds "
                    f"{counted(len(places), 'time')}. Name a column that it holds once."
                )
            return places[0]
        if not role:
            role = "user" if turn is None or turn >= len(prompt.turns) else prompt.turns[turn].role
        if (found := prompt.turn_of(Edit(role, 0, 0, turn=turn))) is None:
            wanted = f"{role} message" + ("" if turn is None else f" at turn {turn}")
            raise self._mistake(
                f"has a line for row {row}, which has no {wanted}. Turns count from 0, with any "
                "system prompt."
            )
        return int(found), 0, len(prompt.turns[found].text)

    def _by_segment(
        self, study: Study, lines: pd.DataFrame
    ) -> tuple[Float[np.ndarray, " segments"], list[str]]:
        segments, count = study.segments, len(study.segments)
        places: Any = segments.groupby(["row", "turn"]).indices
        bounds = segments[["start", "end"]].fillna(0).to_numpy(int)
        spans, given = lines[["start", "end"]].to_numpy(), lines["value"].to_numpy()
        values, used = np.full(count, np.nan), np.zeros(len(lines))
        marks = {name: np.zeros(count, bool) for name in ("reached", "partial", "overlapping")}
        groups: Any = lines.groupby(["row", "turn"]).indices
        for (row, turn), own in groups.items():
            if (at := places.get((row, turn))) is not None:
                text = study.conversations[row].turns[turn].text
                found = combined(text, bounds[at], spans[own], given[own], self.settings.combine)
                values[at], used[own] = found.values, found.used
                for name, mask in marks.items():
                    mask[at] = getattr(found, name)
        gaps = ~marks["reached"] & segments["start"].notna().to_numpy()
        notes = list(self._notes(study, lines, values, used, {**marks, "gaps": gaps}))
        return (np.where(gaps, 0.0, values) if self.settings.sparse else values), notes

    def _notes(
        self,
        study: Study,
        lines: pd.DataFrame,
        values: Float[np.ndarray, " segments"],
        used: Float[np.ndarray, " lines"],
        marks: dict[str, Bool[np.ndarray, " segments"]],
    ) -> Iterator[str]:
        sparse = self.settings.sparse
        of_lines = {
            "outside all segments": used == 0,
            "partly outside the segments": (used > 0) & ~np.isclose(used, 1),
        }
        of_segments = {
            f"with no span, left {'at 0' if sparse else 'null'}": marks["gaps"],
            "with an empty value, left null": marks["reached"] & np.isnan(values),
            "that spans cover only in part": marks["partial"] & (not sparse),
            "whose spans overlap, and all count": marks["overlapping"],
        }
        for noun, table, faults in (
            ("line", lines, of_lines),
            ("segment", study.segments, of_segments),
        ):
            for fault, mask in faults.items():
                if mask.any():
                    rows = in_rows(study, table["row"][mask])
                    yield f"{counted(int(mask.sum()), noun)} {fault}, {rows}"
