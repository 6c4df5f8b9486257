"""A text file's lines, whatever its encoding, read only as far as they are needed."""

import codecs
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from jaxfid.core.errors import JaxfidError

log = logging.getLogger(__name__)

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ARCHIVES = (b"PK\x03\x04", b"PAR1", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")
_SAMPLE_BYTES = 1 << 20


class TextFile:
    """Only Unicode and Western European text is read without its encoding being named."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        with path.open("rb") as file:
            start = file.read(4096)
        if start.startswith(_ARCHIVES):
            raise JaxfidError(f"{path} is a workbook or an archive, not text. Correct its ending.")
        self.path, self.encoding = path, encoding or _encoding_of(path, start)

    def lines(self) -> Iterator[str]:
        """With their line breaks."""
        try:
            with self.path.open(encoding=self.encoding, newline="") as file:
                first = file.readline().lstrip("\ufeff")
                if re.fullmatch(r"```\w*[\r\n]+", first):
                    yield from _unfenced([first, *file])
                else:
                    yield first
                    yield from file
        except UnicodeError:
            raise JaxfidError(
                f"Line {self._undecodable_line()} of {self.path} is not {self.encoding} text. Save "
                "the file as UTF-8, or set task.encoding."
            ) from None
        except (LookupError, ValueError):
            raise JaxfidError(
                f"Unknown task.encoding {self.encoding!r}. Try utf-8 or cp1252."
            ) from None

    def _undecodable_line(self) -> int:
        data = self.path.read_bytes()
        try:
            data.decode(self.encoding)
        except UnicodeError as error:
            return data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        return 1


def _unfenced(lines: list[str]) -> list[str]:
    """A table pasted from a chat comes in a Markdown fence. Line numbers stay as they were."""
    last = max(index for index, line in enumerate(lines) if line.strip())
    if not last or not lines[last].rstrip().endswith("```"):
        return lines
    return ["\n", *lines[1:last], lines[last].rstrip().removesuffix("```")]


def _beyond_ascii(path: Path) -> bytes:
    """The first stretches of the file that tell encodings apart, wherever they lie."""
    sample = b""
    with path.open("rb") as file:
        while len(sample) < _SAMPLE_BYTES and (stretch := file.read(1 << 16) + file.readline()):
            if not stretch.isascii():
                sample += stretch
    return sample


def _encoding_of(path: Path, start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if start.count(0) > len(start) // 8:
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    data = _beyond_ascii(path)
    lenient = data.decode(errors="replace")
    invalid = lenient.count("\ufffd") - data.count("\ufffd".encode())
    # Mostly valid multi-byte text with a stray byte is damaged UTF-8, not a legacy encoding.
    if not invalid or len(re.findall(r"[^\x00-\x7f\ufffd]", lenient)) >= invalid:
        return "utf-8"
    # Accents in Western text stand alone or in pairs; other scripts make long runs.
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", data)))
    if in_runs < 0.1 * len(re.findall(rb"[\x80-\xff]", data)):
        log.warning("%s is not UTF-8; reading it as Windows-1252 (see task.encoding).", path)
        return "cp1252"
    guess = charset_normalizer.from_bytes(data).best()
    raise JaxfidError(
        f"{path} is neither Unicode nor Windows-1252. Save it as UTF-8, or name its encoding"
        + (f", which may be task.encoding={guess.encoding}." if guess else " in task.encoding.")
    )
