"""Reads a table of values by row and span, and refuses one that could be misread."""

from pathlib import Path

import numpy as np
import pandas as pd

from jaxfid.config.own_signals import OwnSignalSettings
from jaxfid.errors import JaxfidError, counted, first_line, listed, unknown

_NUMBERS = ("row", "turn", "start", "end")
_TEXTS = ("task", "model", "id", "role", "text")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def read_file(name: str) -> pd.DataFrame:
    path = Path(name)
    if (suffix := path.suffix.lower()) not in (known := [*_SEPARATORS, ".jsonl", ".parquet"]):
        raise unknown("file type in signals", suffix, known)
    try:
        path = path.expanduser().resolve(strict=True)
        if suffix == ".parquet":
            return pd.read_parquet(path)
        if suffix == ".jsonl":
            return pd.read_json(path, lines=True, dtype=False, precise_float=True)
        # With a header, pandas would take a cell too many in each line for an index.
        cells = pd.read_csv(path, sep=_SEPARATORS[suffix], header=None, dtype=str, na_filter=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise JaxfidError(f"Cannot read the signal {name}: {first_line(error)}") from None
    return cells.iloc[1:].set_axis(cells.iloc[0].str.strip().tolist(), axis=1)


def lines_of(table: pd.DataFrame, settings: OwnSignalSettings) -> pd.DataFrame:
    """Those of its columns that have a meaning, with the signal's own as `value`."""
    whose, columns = f"The table of the signal {settings.name}", list(map(str, table.columns))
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
    empty = table[column].isna() | table[column].astype(str).str.lower().isin(["", "nan"])
    refuse(~np.isfinite(lines["value"]) & ~empty, column, "one finite number, or empty")
    for name in (name for name in _NUMBERS if name in columns):
        numbers = _numbers(table[name])
        refuse(~numbers.between(0, 2**53) | (numbers % 1 != 0), name, "a whole number from 0 up")
        lines[name] = numbers.astype(int)
    refuse(lines["end"] < lines["start"], "end", "no less than start")
    for name in (name for name in _TEXTS if name in columns):
        # A table of segments has the column id even where its rows have none.
        if (texts := table[name].astype("string").fillna("")).ne("").any() or name == place:
            lines[name] = texts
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
    return pd.to_numeric(cells.astype(str), errors="coerce").astype(float)
