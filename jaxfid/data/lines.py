"""Which line breaks part a text, as in a list or a table, and which only wrap its prose."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

#: Words that have a capital only at the start of a sentence.
OPENING_WORD = (
    r"(?:The|This|That|These|Those|There|It|Its|He|She|We|You|They|My|Our|Your|But|And|So|If|Is"
    r"|Are|Was|Were|Does|Did|Do|Has|Have|Can|Could|Should|Would|What|Which|Who|Why|How|When|Where"
    r"|Answer|Reply|Respond|Choose|Classify|Please|Thanks)\b"
)

_LINE = re.compile(r"([^\n\r\v\f\x85\u2028\u2029]*)(?:\r\n|.|\Z)", re.DOTALL)
_BULLET = re.compile(r"\s*+(?:[-*+–—]\s|[•◦▪‣●○■□☐☑✓✔・①-⑳]|\[[ xX]\]\s)")
_NUMBERED = re.compile(r"\s*+[(\[（]?(\d{1,3}|[A-Za-z]|[ivx]{2,4}|[IVX]{2,4})(?:[.)\]]\s|[）、．])")
_ROMAN = ["i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x", "xi", "xii"]
_SPEAKER = re.compile(
    r"\s*+(?:\[?\d\d?:\d\d[^\]\s]*+\]? )?"
    r"(?:<\w+> |\[\w+\]:? "
    r"|\**+\w[\w.'’-]*+(?: [\w.'’#-]++){0,2}(?: \([^()]{1,30}\))?\**+(?::\**+\s|：))"
)
_TABLE_ROW = re.compile(r"\s*+\|.*\|\s*$|[^|]*+(?:\|[^|]*+){2}|\s*+[^\t]++\t++\S")
#: A Markdown heading, a code fence, a rule, or a tag on a line of its own.
_DIVIDER = re.compile(r"\s*+(?:#{1,6}\s|```|[-=_*+~]{3,}+\s*$|</?\w[^<>]*+>\s*$)")
_CELL_BORDER = re.compile(r" \| |[,;](?!\s|$|\d{3}\b)|(?<=[^\s.!?:])  ++(?=\S)")
#: Hard-wrapped lines are about this long.
_NARROWEST, _WIDEST = 25, 130


class Block(NamedTuple):
    """Lines that no sentence runs out of. Its sentences are sought from `body`, past a marker."""

    start: int
    body: int
    end: int
    is_table_row: bool


@dataclass
class _Line:
    text: str
    start: int
    #: Past the line break.
    end: int
    #: The length of its bullet, number or option letter.
    marker: int = 0
    opens: bool = False
    closes: bool = False

    @property
    def initial(self) -> str:
        return found[0] if (found := re.search(r"\w", self.text)) else ""

    @property
    def indent(self) -> int:
        return len(self.text) - len(self.text.lstrip())


def blocks(text: str) -> Iterator[Block]:
    """A block keeps its line break, unless a blank line follows."""
    lines = [_Line(found[1], *found.span()) for found in _LINE.finditer(text) if found[0]]
    _mark_items(lines)
    for is_blank, group in groupby(lines, lambda line: not line.text.strip()):
        if is_blank:
            continue
        paragraph = list(group)
        if (last := paragraph[-1]).end < len(text):
            last.end = last.start + len(last.text)
        _mark_rows_and_speakers(paragraph)
        for run in _runs(paragraph):
            first = run[0]
            is_table_row = len(paragraph) > 1 and bool(_TABLE_ROW.match(first.text))
            yield Block(first.start, first.start + first.marker, run[-1].end, is_table_row)


def _mark_items(lines: list[_Line]) -> None:
    """`B.` marks an item only where `A.` or `C.` does; alone it is somebody's initial."""
    numbered = [(line, found) for line in lines if (found := _NUMBERED.match(line.text))]
    places = {place for _, found in numbered for place in _places(found[1])}
    for line, found in numbered:
        neighbours = {(kind, at + step) for kind, at in _places(found[1]) for step in (-1, 1)}
        if neighbours & places:
            line.marker, line.opens = found.end(), True
    for line in lines:
        if bullet := _BULLET.match(line.text):
            line.marker, line.opens = bullet.end(), True
        elif line.text.lstrip().startswith("1. "):  # Markdown may number every item 1.
            line.marker, line.opens = line.indent + len("1. "), True


def _places(number: str) -> list[tuple[str, int]]:
    """Where a marker stands in each way of counting; `i` is a letter and a Roman numeral."""
    if number.isdecimal():
        return [("digits", int(number))]
    places = [("letters", ord(number))] if len(number) == 1 else []
    if number.lower() in _ROMAN:
        places.append(("roman", _ROMAN.index(number.lower())))
    return places


def _mark_rows_and_speakers(paragraph: list[_Line]) -> None:
    for line in paragraph:
        if _TABLE_ROW.match(line.text) or _DIVIDER.match(line.text):
            line.opens = line.closes = True
    for above, below in pairwise(paragraph):
        if len(_CELL_BORDER.findall(above.text)) == len(_CELL_BORDER.findall(below.text)) > 0:
            below.opens = True
    # In wrapped prose a colon falls near the start of a line now and then, after any word.
    speakers = [line for line in paragraph if _SPEAKER.match(line.text)]
    if 2 * len(speakers) <= len(paragraph):
        speakers = [line for line in speakers if not line.initial.islower()]
    if len(speakers) > 1:
        for line in speakers:
            line.opens = True


def _runs(paragraph: list[_Line]) -> list[list[_Line]]:
    """The lines, grouped where one carries on from the last."""
    lengths = [len(line.text.rstrip()) for line in paragraph]
    width = max((length for length in lengths if length <= _WIDEST), default=_WIDEST)
    is_wrapped = any(
        below.initial.islower() and not below.opens and _is_full(above, below, width)
        for above, below in pairwise(paragraph)
    )
    is_list = len(paragraph) > 2 and all(
        line.initial.isupper() or line.initial.isdigit() for line in paragraph
    )
    runs, in_sentence = [[paragraph[0]]], paragraph[0].initial.isupper()
    for above, below in pairwise(paragraph):
        ending = above.text.rstrip()[-1]
        if below.opens or above.closes:
            carries_on = False
        elif ending in ":：," or (runs[-1][0].marker and below.indent > runs[-1][0].indent):
            carries_on = True
        elif below.initial.islower():
            has_words = len(above.text[above.marker :].split()) > 1
            carries_on = _is_full(above, below, width) or (in_sentence and has_words)
        elif re.match(rf"\W*+{OPENING_WORD}", below.text) or not _is_full(above, below, width):
            carries_on = False
        else:
            is_field = _SPEAKER.match(below.text + " ")
            carries_on = is_wrapped or not (above.opens or is_list or is_field)
        if carries_on:
            runs[-1].append(below)
        else:
            runs.append([below])
        if not carries_on or ending in ":：":
            in_sentence = below.initial.isupper()
    return runs


def _is_full(above: _Line, below: _Line, width: int) -> bool:
    """Whether the next word might not have fitted. People wrap less evenly than programs."""
    length = len(above.text.rstrip())
    needed = length + 1 + len(below.text.split(None, 1)[0])
    return length <= _WIDEST and needed >= max(0.8 * width, _NARROWEST)
