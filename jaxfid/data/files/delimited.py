"""CSV and TSV files: their encoding, their delimiter and their quoting."""

import codecs
import csv
import io
import logging
import re
from collections.abc import Sequence
from itertools import islice

import charset_normalizer

from jaxfid.config import limits
from jaxfid.data.files.cells import header_line
from jaxfid.errors import JaxfidError

log = logging.getLogger(__name__)

_DELIMITERS = (",", "\t", ";", "|")
_NO_DELIMITER = "\x1f"
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def decoded(data: bytes, source: str, encoding: str | None) -> str:
    """The text of a file. Only Unicode and Western European text is read without being named."""
    encoding = encoding or _encoding_of(data, source)
    try:
        text = data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise JaxfidError(
            f"Line {line} of {source} is not {encoding} text. Save the file as UTF-8, or set "
            "task.encoding."
        ) from None
    except (LookupError, ValueError):
        raise JaxfidError(f"Unknown task.encoding {encoding!r}. Try utf-8 or cp1252.") from None
    # A table pasted from a chat comes in a Markdown fence. Line numbers stay as they were.
    if (fence := re.match(r"```\w*(?=[\r\n])", text)) and text.rstrip().endswith("```"):
        return text.rstrip()[fence.end() : -3]
    return text


def _encoding_of(data: bytes, source: str) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    start = data[:4096]
    if start.count(0) > len(start) // 8:
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    lenient = data.decode(errors="replace")
    invalid = lenient.count("\ufffd") - data.count("\ufffd".encode())
    # Mostly valid multi-byte text with a stray byte is damaged UTF-8, not a legacy encoding.
    if not invalid or len(re.findall(r"[^\x00-\x7f\ufffd]", lenient)) >= invalid:
        return "utf-8"
    # Accents in Western text stand alone or in pairs; other scripts make long runs.
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", data)))
    if in_runs < 0.1 * len(re.findall(rb"[\x80-\xff]", data)):
        log.warning("%s is not UTF-8; reading it as Windows-1252 (see task.encoding).", source)
        return "cp1252"
    guess = charset_normalizer.from_bytes(data).best()
    raise JaxfidError(
        f"{source} is neither Unicode nor Windows-1252. Save it as UTF-8, or name its encoding"
        + (f", which may be task.encoding={guess.encoding}." if guess else " in task.encoding.")
    )


def grid_of(
    text: str, source: str, delimiter: str | None, tabs: bool, wanted: Sequence[str]
) -> list[list[str]]:
    """The lines that are not blank. The delimiter is the one that reveals the wanted columns."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_CHARACTERS))
    if declared := re.match(r'"?sep=(.)"?[ \t]*(\r\n|\r|\n)', text, re.IGNORECASE):
        text, delimiter = "\n" + text[declared.end() :], delimiter or declared[1]
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n\0'):
        raise JaxfidError(f"task.delimiter is {delimiter!r}; give one character, or `tab`.")
    choices = sorted(_DELIMITERS, key=lambda choice: not (tabs and choice == "\t"))
    headers = {choice: _header(text, choice, wanted) for choice in delimiter or choices}
    best = max(headers, key=lambda choice: (headers[choice][0], len(headers[choice][1])))
    header = headers[best][1]
    # Under a header of one column, a comma is part of the text.
    split_at = delimiter or (best if len(header) > 1 else _NO_DELIMITER)
    # A space after every delimiter of the header marks a hand-typed file.
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    try:
        return _lines(text, source, split_at, spaced, csv.QUOTE_MINIMAL)
    except JaxfidError:
        if best != "\t":
            raise
        # Plain TSV has no quoting, so a cell may start with a quotation mark.
        grid = _lines(text, source, split_at, spaced, csv.QUOTE_NONE)
        if len({len(line) for line in grid[header_line(grid, wanted)[0] :]}) > 1:
            raise
        return grid


def _header(text: str, delimiter: str, wanted: Sequence[str]) -> tuple[int, list[str]]:
    """How many wanted columns the header names under this delimiter, and its cells."""
    lines = csv.reader(io.StringIO(text[: 1 << 19], newline=""), delimiter=delimiter)
    top = list(islice(filter(any, lines), 50))
    if not top:
        return 0, []
    start, found = header_line(top, wanted)
    return found, top[start if found else 0]


def _lines(text: str, source: str, delimiter: str, spaced: bool, quoting: int) -> list[list[str]]:
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        quoting=quoting,  # type: ignore[arg-type]
        skipinitialspace=spaced,
        strict=True,
    )
    grid, done = [], 0
    try:
        for line in reader:
            done = reader.line_num
            if any(cell.strip(" \t\xa0\x1a") for cell in line):
                grid.append(line)
    except csv.Error as error:
        cause = (
            f"a cell is longer than the limit of {limits.CELL_CHARACTERS:,} characters; shorten it"
            if "field limit" in str(error)
            else 'a quoted cell does not end properly; write a quotation mark inside one as ""'
        )
        raise JaxfidError(f"Line {done + 1} of {source}: {cause}.") from None
    return grid
