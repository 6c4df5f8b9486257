"""The sentences of prose, in two steps.

`_runs` tells the line breaks that part a text, as in a list or a table, from those that only wrap
its prose. `_sentence_ends` then cuts each run. sentencex knows each language's abbreviations, but
skips whatever lies between two quotation marks or brackets. So it reads the text without them, and
its ends are then put right.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

import sentencex

Span = tuple[int, int]


def prose_sentences(text: str, language: str = "en") -> list[Span]:
    """Sentences, list items, options, table rows and speakers' lines, each with its end spaces."""
    spans: list[Span] = []
    for paragraph in _paragraphs(text):
        for run in _runs(paragraph):
            first, end = run[0], run[-1].end
            body = first.start + first.marker
            is_table_row = len(paragraph) > 1 and _TABLE_ROW.match(first.text)
            ends = [] if is_table_row else _sentence_ends(text[body:end], language)
            spans += pairwise([first.start, *(body + offset for offset in ends), end])
    return spans


def cut_at(text: str, ends: Iterable[int]) -> list[Span]:
    return list(pairwise(sorted({0, len(text), *(end for end in ends if end < len(text))})))


# Lines

#: Words that have a capital only at the start of a sentence.
_OPENING_WORD = (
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
        return match[0] if (match := re.search(r"\w", self.text)) else ""

    @property
    def indent(self) -> int:
        return len(self.text) - len(self.text.lstrip())


def _paragraphs(text: str) -> Iterator[list[_Line]]:
    """A line keeps its line break, unless a blank line follows."""
    lines = [_Line(match[1], *match.span()) for match in _LINE.finditer(text) if match[0]]
    _mark_items(lines)
    for is_blank, group in groupby(lines, lambda line: not line.text.strip()):
        if is_blank:
            continue
        paragraph = list(group)
        if (last := paragraph[-1]).end < len(text):
            last.end = last.start + len(last.text)
        _mark_rows_and_speakers(paragraph)
        yield paragraph


def _mark_items(lines: list[_Line]) -> None:
    """`B.` marks an item only where `A.` or `C.` does; alone it is somebody's initial."""
    numbered = [(line, match) for line in lines if (match := _NUMBERED.match(line.text))]
    places = {place for _, match in numbered for place in _places(match[1])}
    for line, match in numbered:
        neighbours = {(kind, at + step) for kind, at in _places(match[1]) for step in (-1, 1)}
        if neighbours & places:
            line.marker, line.opens = match.end(), True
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
    """The lines, grouped where one carries on from the last. No sentence leaves its run."""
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
        elif re.match(rf"\W*+{_OPENING_WORD}", below.text) or not _is_full(above, below, width):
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


# Running text

# sentencex panics on some spaces of several bytes, and takes quadratic time on long texts.
_WIDE_SPACE = re.compile(r"[^\S\x00-\x7f]")
_WINDOW = 5000

_OPENERS = "([{<（［｛「『《〈【“‘«‹„‚‟‛"
_MARKS = _OPENERS + ")]}>）］｝」』》〉】”’»›\"'`＂"
_HIDDEN = re.compile(rf"\s|(?!(?<=\w)['’]\w)[{re.escape(_MARKS)}]")
#: The stop in `(113 g).` is no abbreviation's, so there a mark must read as part of the word.
_MARK_BEFORE_STOP = re.compile(rf"(?<=\w)[{re.escape(_MARKS)}](?=\.)")
_STOPS = ".!?…。！？"
#: A short stretch in brackets or quotation marks. A smiley opens none, nor does an inch mark.
_ENCLOSED = re.compile(
    r"(?<![:;=-])\([^()]{1,200}+\)|\[[^\[\]]{1,200}+\]|<[^<>\s][^<>]{0,200}+>|《[^《》]{1,60}+》"
    r"|(?<!\w)(?:\"[^\"\s][^\"]{0,80}+\"|“[^“”]{1,80}+”|``[^`']{1,80}+''|`[^`]{1,80}+`)"
)
_AFTER_SMILEY = re.compile(r"(?<!\S)[:;=]['-]?(?:[()]++|[DPp/|])\s++(?=(\w))")
_AFTER_EMOJI = re.compile(rf"[\U0001f300-\U0001faff\u2600-\u27bf]\ufe0f?\s++(?={_OPENING_WORD})")
_AFTER_SPEECH = re.compile(r"(?:and|but|or|as|to|in|which|when|said|says|s?he)\b")
_NUMBER_ALONE = re.compile(r"\s*+(?:\d{1,2}|[A-Za-z])\.\s*")
_OPTION = re.compile(r"(?<!\S)\(?([A-H])[.)] ++(?![A-Z]\.)")


def library_ends(text: str, language: str) -> Iterator[int]:
    """The ends that sentencex gives, in linear time."""
    text, start = _WIDE_SPACE.sub(" ", text), 0
    while True:
        boundaries = sentencex.get_sentence_boundaries(language, text[start : start + _WINDOW])
        ends = [start + boundary["end_index"] for boundary in boundaries]
        if start + _WINDOW >= len(text):
            yield from ends
            return
        # An end near the window's edge lacks its context, so the next window reads it again.
        edge = start + _WINDOW * 4 // 5
        sure = [end for end in ends if start < end <= edge]
        yield from sure
        start = sure[-1] if sure else edge


def _sentence_ends(text: str, language: str) -> list[int]:
    """Where each sentence but the last ends, past its closing marks and spaces."""
    bare = _HIDDEN.sub(" ", _MARK_BEFORE_STOP.sub("x", text))
    options = _options(text)
    for option in options:
        bare = bare[: option.start()] + " " * len(option[0]) + bare[option.end() :]
    ends = {*_punctuated_ends(text, bare, language), *(option.start() for option in options)}
    ends -= {option.end() for option in options}
    ends |= {match.end() for match in _AFTER_SMILEY.finditer(text) if match[1].isupper()}
    ends |= {match.end() for match in _AFTER_EMOJI.finditer(text)}
    ends |= {match.start() for match in re.finditer(r"(?<=\s)•", text)}
    return _between_words(text, sorted(ends))


def _options(text: str) -> list[re.Match[str]]:
    """The letters of options that share a line: A, B, C and on."""
    run: list[re.Match[str]] = []
    for match in _OPTION.finditer(text):
        if ord(match[1]) == ord("A") + len(run):
            run.append(match)
        elif len(run) < 3:
            run = [match] if match[1] == "A" else []
    return run if len(run) >= 3 else []


def _punctuated_ends(text: str, bare: str, language: str) -> Iterator[int]:
    enclosed = list(_ENCLOSED.finditer(text))
    following = 0
    for end in library_ends(bare, language):
        if end <= following:
            continue
        # Spaces and marks fill the gap from `stop` to `following`.
        stop = following + len(bare[following:end].rstrip())
        following = end
        while following < len(bare) and bare[following] == " ":
            following += 1
        if not stop or following == len(text):
            continue
        cut = next((at for at in range(stop, following) if _opens(text, at)), following)
        if text[stop:cut].strip() and _runs_on(text, stop, cut, following):
            continue
        last = bisect_left(enclosed, stop, key=re.Match.start) - 1
        is_inside = last >= 0 and following < enclosed[last].end()
        if not (is_inside and _is_aside(enclosed[last], stop, following)):
            yield cut


def _opens(text: str, at: int) -> bool:
    """Whether the mark at `at` belongs to what follows. German closes with English's opener."""
    if text[at] not in _MARKS or "''" in text[at - 1 : at + 2]:
        return False
    space_before, space_after = text[at - 1].isspace(), text[at + 1].isspace()
    return space_before if space_before != space_after else text[at] in _OPENERS


def _runs_on(text: str, stop: int, cut: int, following: int) -> bool:
    """After a closing mark, as in `"Why?" he asked` and `"Help!" (1965)`."""
    initial = text[following]
    if not initial.isalnum():
        return initial in ",;:.!?，、。"
    if text[stop - 1] == ".":
        return bool(_AFTER_SPEECH.match(text, following))
    return initial.islower() or initial.isdigit() or "(" in text[cut:following]


def _is_aside(enclosed: re.Match[str], stop: int, following: int) -> bool:
    """Whether a stop lies in a title, a piece of code or a remark such as `(b. 1950)`."""
    text, inner = enclosed.string, enclosed[0].strip(_MARKS + " ")
    if stop == following:
        return text[stop - 1].isascii() or enclosed[0].startswith("《")
    if inner.endswith(tuple(_STOPS)):
        return False
    if enclosed[0].startswith(("(", "[")):
        clause = re.split("[,;:]", text[enclosed.start() : stop])[-1].split()
        if len(clause) < 2 or not text[following].isalpha():
            return True
        return text[following].islower() and len(clause[-1]) <= len("abc.")
    is_title = all(word[0].isupper() for word in inner.split() if len(word) > 3)
    return is_title and text[stop - 1] != "."


def _between_words(text: str, ends: list[int]) -> list[int]:
    """Punctuation alone joins the sentence before it, and an item's number the one after."""
    pieces = pairwise([0, *ends, len(text)])
    worded = [(start, end) for start, end in pieces if any(map(str.isalnum, text[start:end]))]
    return [
        start
        for before, (start, _) in pairwise(worded)
        if not _NUMBER_ALONE.fullmatch(text, *before)
    ]
