"""Cells as text, whatever type their file gave them."""

import datetime
import json
import math
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxfid.config import limits
from jaxfid.core.errors import JaxfidError


class Numeral(str):
    """A JSON number, as it was written."""


@lru_cache(maxsize=4096)
def normalised(name: str) -> str:
    """Headers and answers match whatever their case and spacing."""
    return " ".join(name.replace("_", " ").replace("\ufeff", "").split()).casefold()


def check_size(path: Path, size: int) -> None:
    if size > limits.FILE_BYTES:
        raise JaxfidError(
            f"{path} holds {size / 2**30:.1f} GiB of data; the limit is "
            f"{limits.FILE_BYTES >> 30} GiB. Split it, or keep only the columns in use."
        )


def check_text(text: str, place: str) -> None:
    if len(text) > limits.CELL_CHARACTERS:
        raise JaxfidError(
            f"{place} has {len(text):,} characters; the limit is {limits.CELL_CHARACTERS:,}. "
            "Shorten it."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise JaxfidError(
            f"{place} holds {text[error.start]!a}, which is a stray byte or half of a Unicode "
            "surrogate pair. Remove it."
        ) from None


def as_json(value: Any, place: str, depth: int = 1) -> str:
    if depth > limits.NESTING:
        raise JaxfidError(f"{place} is nested more than {limits.NESTING} deep. Flatten it.")
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, Mapping):
        fields = (
            f"{as_json(str(key), place)}: {as_json(item, place, depth + 1)}"
            for key, item in value.items()
        )
        return "{" + ", ".join(fields) + "}"
    if isinstance(value, list | tuple | np.ndarray):
        return "[" + ", ".join(as_json(item, place, depth + 1) for item in value) + "]"
    if isinstance(value, Numeral):
        return str(value)
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return json.dumps(value, ensure_ascii=False, default=as_text)


def as_text(value: Any) -> str:
    """A value as a spreadsheet would show it, with line ends as \\n."""
    if type(value) is str and "\r" not in value:
        return value
    if isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    if isinstance(value, np.generic):
        # Through its shortest spelling, a float32 0.1 stays 0.1.
        value = float(str(value)) if isinstance(value, np.floating) else value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and (math.isnan(value) or (value % 1 == 0 and abs(value) < 1e16)):
        return "" if math.isnan(value) else str(int(value))
    if isinstance(value, datetime.datetime) and value.timetz() == datetime.time():
        return value.date().isoformat()
    return str(value)
