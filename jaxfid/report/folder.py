"""The output folder. Every file of a run is written through it."""

import gzip
import re
from pathlib import Path
from typing import Any

import pandas as pd

from jaxfid.store.atomic import json_bytes, write_bytes

_FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?\Z)\s*[=+\-@]|[\t\r]")


def inert(table: pd.DataFrame) -> pd.DataFrame:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def quoted(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    texts = table.select_dtypes(exclude=["number", "bool"]).columns
    return table.assign(**{name: table[name].map(quoted) for name in texts})


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, name: str, content: bytes) -> None:
        write_bytes(self.path / name, content)

    def write_json(self, name: str, content: Any) -> None:
        self.write(name, json_bytes(content))

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        """As .parquet, .tsv.gz or .csv."""
        if name.endswith(".parquet"):
            self.write(name, table.to_parquet(index=False))
        elif name.endswith(".tsv.gz"):
            text = inert(table).to_csv(sep="\t", index=False)
            self.write(name, gzip.compress(text.encode(), 3, mtime=0))
        else:
            self.write(name, inert(table).to_csv(index=False).encode())
