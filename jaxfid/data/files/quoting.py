"""Signs that a delimited file's quotation marks are part of its text, and quote nothing."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxfid.core.errors import JaxfidError, counted

#: Stands for the delimiter of a file that has one column.
NO_DELIMITER = "\x1f"


class Record(NamedTuple):
    """The `cells` that were read from `lines`, the first of which has the number `number`."""

    number: int
    lines: list[str]
    cells: list[str]


class QuotingDoubts:
    """Takes a file's records as standard quoting reads them."""

    def __init__(self, source: str, delimiter: str, header: Sequence[str], spaced: bool) -> None:
        self.source, self.delimiter, self.width = source, delimiter, len(header)
        # A comma before a space is taken for punctuation, unless the header is typed so too.
        is_punctuation = delimiter in ",;" and not spaced
        self._border = re.compile(re.escape(delimiter) + ("(?! )" if is_punctuation else ""))
        self.first_quoted: int | None = None
        self._first_bare: int | None = None
        self._cause: str | None = None
        self._spanning: list[int] = []

    def consider(self, record: Record) -> None:
        if self._cause or '"' not in record.lines[0]:
            return
        lines = [line.rstrip("\r\n") for line in record.lines if line.strip()]
        if len(lines) > 1:
            self._spanning.append(record.number)
            if self._are_rows(lines):
                last = record.number + len(record.lines) - 1
                self._cause = (
                    f"lines {record.number} to {last} are either {len(lines)} rows, or one row "
                    "with a quoted cell of several lines"
                )
        elif len(record.cells) < self.width and self._fits(lines[0]):
            self._cause = f"the quotation marks in line {record.number} either join cells or not"
        if lines[0].split(self.delimiter) != record.cells:
            self.first_quoted = self.first_quoted or record.number
        elif len(lines) == 1:
            self._first_bare = self._first_bare or record.number

    def conclusion(self) -> list[str]:
        """Raises if the file can be read in two ways. Returns any notes."""
        cause = self._cause
        # What writes quoted TSV quotes every cell that holds a quotation mark.
        if not cause and self.delimiter == "\t" and self.first_quoted and self._first_bare:
            cause = (
                f"line {self.first_quoted} seems to quote a cell, but line {self._first_bare} "
                "has quotation marks as plain text"
            )
        if cause:
            raise JaxfidError(
                f"The quoting of {self.source} is ambiguous: {cause}. Set task.quoting=none if "
                "its quotation marks are part of the text, or task.quoting=standard if they "
                "enclose cells."
            )
        if self.width == 1 and self._spanning:
            rows = counted(len(self._spanning), "row")
            return [
                f"{self.source}: quotation marks join lines in {rows}, first at line "
                f"{self._spanning[0]}. Set task.quoting=none if each line is a row, or "
                "task.quoting=standard if this is right."
            ]
        return []

    def _are_rows(self, lines: list[str]) -> bool:
        if self.width == 1:
            # Any line could be a row here, so only a closing inch mark tells.
            return bool(re.search(r'\d"$', lines[-1]))
        fitting = [self._fits(line) for line in lines]
        return fitting[0] and fitting[-1] and 2 * sum(fitting) > len(lines)

    def _fits(self, line: str) -> bool:
        """Whether a line has the header's number of cells."""
        if self.width == 2 and self.delimiter in ",;":
            line = line.removesuffix(self.delimiter)  # "Dear Ann," is no row.
        return len(self._border.findall(line)) == self.width - 1
