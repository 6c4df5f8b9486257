"""Reads a table of values by row and span, and refuses one that could be misread."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jaxfid.config.presets import Presets
from jaxfid.config.settings import OwnSignalSettings, TaskSettings
from jaxfid.core.errors import JaxfidError, counted, first_line, listed
from jaxfid.data.files import read_rows
from jaxfid.data.tables import Wanted, as_text, normalised

_NUMBERS = ("row", "turn", "start", "end")
_TEXTS = ("task", "model", "id", "role", "text")
_MEANT = (*_NUMBERS, *_TEXTS, "value")
_FLAGS = {"true": "1", "false": "0"}


def read_file(name: str, column: str) -> tuple[pd.DataFrame, Sequence[str]]:
    """With notes on what was passed over. `column` may hold the values."""
    try:
        path = Path(name).expanduser().resolve(strict=True)
        # Such a table can have millions of lines, which a task's reader would turn into text.
        if Path(name).suffix.lower() == ".parquet":
            return pd.read_parquet(path), ()
        file = TaskSettings(path=name, quoting="standard")
        table = read_rows(file, Wanted([*_MEANT, column]), Presets())
    except (JaxfidError, OSError, ValueError, RuntimeError) as error:
        cause = first_line(error)
        aside = " (No `task.` setting applies to a signal's file.)" if " task." in cause else ""
        raise JaxfidError(f"Cannot read the signal {name}: {cause}{aside}") from None
    return pd.DataFrame(table.rows, columns=table.columns), table.notes


def lines_of(table: pd.DataFrame, settings: OwnSignalSettings) -> pd.DataFrame:
    """Those of its columns that have a meaning, with the signal's own as `value`."""
    whose, indexed = f"The table of the signal {settings.name}", table.index.names
    table = table.reset_index([one for one in indexed if one in _MEANT and one not in table])
    columns = [_as_meant(str(name), table.columns, settings) for name in table.columns]
    table = table.set_axis(columns, axis=1).reset_index(drop=True)
    if len(twice := table.columns[table.columns.duplicated()]):
        raise JaxfidError(f"{whose} has two columns named {twice[0]!r}. Rename one.")
    column = settings.column or (settings.name if settings.name in columns else "value")
    place = "id" if "id" in columns else "row"
    if lacking := [name for name in (place, "start", "end", column) if name not in columns]:
        raise JaxfidError(
            f"{whose} lacks {listed(lacking)}. It needs row or id, start, end, and value or the "
            f"`column` that you name. It has {listed(columns)}."
        )
    if table.empty:
        raise JaxfidError(f"{whose} has no lines.")

    def refuse(wrong: pd.Series, name: str, wanted: str) -> None:
        if wrong.any():
            line = int(wrong.to_numpy().argmax())
            raise JaxfidError(
                f"{whose} has {str(table[name][line])!r:.60} as {name} in line {line} (from 0), "
                f"which must be {wanted}."
            )

    lines = pd.DataFrame({"value": _numbers(table[column])})
    empty = table[column].isna() | _plain(table[column]).isin(["", "nan", "na"])
    refuse(~np.isfinite(lines["value"]) & ~empty, column, "one finite number, or empty")
    for name in (name for name in _NUMBERS if name in columns):
        numbers = _numbers(table[name])
        refuse(~numbers.between(0, 2**53) | (numbers % 1 != 0), name, "a whole number from 0 up")
        lines[name] = numbers.astype(int)
    refuse(lines["end"] < lines["start"], "end", "no less than start")
    for name in (name for name in _TEXTS if name in columns):
        # A table of segments has the column id even where its rows have none.
        if (texts := _texts(table[name])).ne("").any() or name == place:
            lines[name] = texts
    if "id" in lines:
        lines["id"] = lines["id"].str.strip()
    if "id" in lines and "row" in lines and lines["id"].eq("").all():
        del lines["id"]
    return lines


def refuse_repeats(lines: pd.DataFrame, name: str) -> None:
    """A table that was saved twice over would double every sum."""
    lines = lines[lines["end"] > lines["start"]]
    repeats = lines[lines.duplicated(["model", "row", "turn", "start", "end"])]
    if len(repeats):
        first = repeats.iloc[0]
        raise JaxfidError(
            f"The table of the signal {name} gives a span again in {counted(len(repeats), 'line')}"
            f", first in line {repeats.index[0]} (from 0), for row {first['row']}. Drop the "
            "repeats, or add up those that are meant, such as tokens that share a character."
        )


def _numbers(cells: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(cells):
        return cells.astype(float)
    return pd.to_numeric(_plain(cells).replace(_FLAGS), errors="coerce").astype(float)


def _plain(cells: pd.Series) -> pd.Series:
    return cells.astype(str).str.strip().str.lower()


def _texts(cells: pd.Series) -> pd.Series:
    """As the data's own cells are read, so that the id 7.0 is 7."""
    return pd.Series(list(map(as_text, cells.tolist())), cells.index, "string")


def _as_meant(name: str, columns: pd.Index, settings: OwnSignalSettings) -> str:
    """`Start` is `start`, unless the table has both."""
    plain = normalised(name)
    is_named = name in (settings.name, settings.column)
    return plain if plain in _MEANT and plain not in columns and not is_named else name
