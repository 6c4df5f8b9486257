"""The records of a JSON or JSON Lines file, parsed one at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxfid.config import limits
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.files.cells import Numeral
from jaxfid.data.files.table import Wanted
from jaxfid.data.files.text import TextFile

_CONTENT = re.compile(r"[^\s\ufeff]")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


def check_distinct(names: Sequence[str], path: Path) -> None:
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise JaxfidError(f"{path} has two fields named {twice!r} in one row. Rename one.")


def json_records(file: TextFile, wanted: Wanted) -> Iterator[Any]:
    reader, is_json = _Reader(file), file.path.suffix.lower() == ".json"
    if is_json and reader.takes("["):
        yield from _items(reader)
    elif reader.peek():
        first = reader.value()
        is_whole = not reader.peek() and (is_json or isinstance(first, list))
        yield from _unwrapped(first, file.path, wanted) if is_whole else [first]
        while reader.peek():
            yield reader.value()


def _items(reader: "_Reader") -> Iterator[Any]:
    if not reader.takes("]"):
        yield reader.value()
        while not reader.takes("]"):
            if not reader.takes(","):
                raise reader.invalid("Expecting ',' or ']'", reader.position)
            yield reader.value()
    if reader.peek():
        raise reader.invalid("More follows the list of rows", reader.position)


def _unwrapped(whole: Any, path: Path, wanted: Wanted) -> list[Any]:
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else [whole]
    tables = [
        value
        for value in whole.values()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    # One row, such as a saved request, whose own messages or documents would pass for the rows.
    if tables and wanted.among(whole) and not any(wanted.among(table[0]) for table in tables):
        return [whole]
    if len(tables) == 1:
        return tables[0]
    if tables or all(isinstance(value, list | dict) for value in whole.values()):
        raise JaxfidError(
            f"{path} is an object with the keys {listed(list(whole))}. Save the rows as one "
            'list of objects (in pandas, orient="records").'
        )
    return [whole]


class _Reader:
    """Holds whole lines of the file, from the one being parsed on."""

    def __init__(self, file: TextFile) -> None:
        self.path, self.lines = file.path, file.lines()
        self.text, self.position, self.lines_done = "", 0, 0
        # Numbers stay as written: 1.50 is not 1.5 in a prompt.
        self.decoder = json.JSONDecoder(
            parse_float=Numeral, parse_int=Numeral, strict=False, object_pairs_hook=self._fields
        )

    def peek(self) -> str:
        """The next character that is no space; empty at the end of the file."""
        while not (found := _CONTENT.search(self.text, self.position)):
            self.position = len(self.text)
            if not self._read_on():
                return ""
        self.position = found.start()
        return found[0]

    def takes(self, mark: str) -> bool:
        if self.peek() != mark:
            return False
        self.position += 1
        return True

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self.position = self.decoder.raw_decode(self.text, self.position)
                return value
            except json.JSONDecodeError as error:
                is_cut_off = error.pos == len(self.text) or error.msg.startswith("Unterminated")
                if not (is_cut_off and self._read_on()):
                    raise self.invalid(error.msg, error.pos) from None
            except RecursionError:
                unparsed = self.text[self.position :]
                if (shallow := _shallow(unparsed)) != unparsed:
                    self.text = self.text[: self.position] + shallow
                elif not self._read_on():
                    raise self.invalid("A list or an object does not end", self.position) from None

    def invalid(self, cause: str, position: int) -> JaxfidError:
        line = self.lines_done + self.text.count("\n", 0, position) + 1
        column = position - self.text.rfind("\n", 0, position)
        return JaxfidError(
            f"Line {line} of {self.path} is not valid JSON: {cause} (column {column}). Mend or "
            "remove it."
        )

    def _fields(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        check_distinct([name for name, _ in pairs], self.path)
        return dict(pairs)

    def _read_on(self) -> bool:
        """At least doubles what is unparsed, so that a value of many lines takes linear time."""
        more, size = [], 0
        for line in self.lines:
            more.append(line)
            size += len(line)
            if size > len(self.text) - self.position:
                break
        if not size:
            return False
        done = self.text.rfind("\n", 0, self.position) + 1
        self.lines_done += self.text.count("\n", 0, done)
        self.text, self.position = self.text[done:] + "".join(more), self.position - done
        return True


def _shallow(text: str) -> str:
    """Blanks what lies deeper than Python can parse. What is left is still too deep to be used."""
    deepest = 2 * limits.NESTING
    pieces, done, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in "[{":
            depth += 1
            if depth == deepest:
                pieces.append(text[done : token.end()])
                done = token.end()
        elif token[0] in "]}":
            if depth == deepest:
                pieces.append(re.sub(r"[^\n]", " ", text[done : token.start()]))
                done = token.start()
            depth -= 1
    return "".join(pieces) + text[done:]
