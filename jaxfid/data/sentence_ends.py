"""Where sentences end in running text.

sentencex knows each language's abbreviations, but skips whatever lies between two quotation
marks or brackets. So it reads the text without them, and its ends are then put right.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise

import sentencex

from jaxfid.data.lines import OPENING_WORD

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
_AFTER_EMOJI = re.compile(rf"[\U0001f300-\U0001faff\u2600-\u27bf]\ufe0f?\s++(?={OPENING_WORD})")
_AFTER_SPEECH = re.compile(r"(?:and|but|or|as|to|in|which|when|said|says|s?he)\b")
_NUMBER_ALONE = re.compile(r"\s*+(?:\d{1,2}|[A-Za-z])\.\s*")
_OPTION = re.compile(r"(?<!\S)\(?([A-H])[.)] ++(?![A-Z]\.)")


def library_ends(text: str, language: str) -> Iterator[int]:
    """The ends that sentencex gives, in linear time."""
    text, start = _WIDE_SPACE.sub(" ", text), 0
    while True:
        found = sentencex.get_sentence_boundaries(language, text[start : start + _WINDOW])
        ends = [start + boundary["end_index"] for boundary in found]
        if start + _WINDOW >= len(text):
            yield from ends
            return
        # An end near the window's edge lacks its context, so the next window reads it again.
        edge = start + _WINDOW * 4 // 5
        sure = [end for end in ends if start < end <= edge]
        yield from sure
        start = sure[-1] if sure else edge


def sentence_ends(text: str, language: str) -> list[int]:
    """Where each sentence but the last ends, past its closing marks and spaces."""
    bare = _HIDDEN.sub(" ", _MARK_BEFORE_STOP.sub("x", text))
    options = _options(text)
    for option in options:
        bare = bare[: option.start()] + " " * len(option[0]) + bare[option.end() :]
    ends = {*_punctuated_ends(text, bare, language), *(option.start() for option in options)}
    ends -= {option.end() for option in options}
    ends |= {found.end() for found in _AFTER_SMILEY.finditer(text) if found[1].isupper()}
    ends |= {found.end() for found in _AFTER_EMOJI.finditer(text)}
    ends |= {found.start() for found in re.finditer(r"(?<=\s)•", text)}
    return _between_words(text, sorted(ends))


def _options(text: str) -> list[re.Match[str]]:
    """The letters of options that share a line: A, B, C and on."""
    run: list[re.Match[str]] = []
    for found in _OPTION.finditer(text):
        if ord(found[1]) == ord("A") + len(run):
            run.append(found)
        elif len(run) < 3:
            run = [found] if found[1] == "A" else []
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
