"""Segmenters: a text in, ordered and disjoint spans out."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, pairwise

from jaxfid.config.task import AblationSettings
from jaxfid.data.lines import blocks
from jaxfid.data.sentence_ends import library_ends, sentence_ends

Span = tuple[int, int]
Segmenter = Callable[[str], Iterable[Span]]
#: Units that are parts of a prompt as it was put together, and are not cut any further.
STRUCTURAL_UNITS = ("turn", "field", "item")

# Line breaks belong to no word, so a deletion keeps the prompt's layout. The look-behind
# starts a match only where a run of spaces does, which keeps long runs linear.
_SPACE = r"[^\S\n\r\v\f\x1c-\x1e\x85\u2028\u2029]"
_WORD = re.compile(rf"(?<!{_SPACE}){_SPACE}*+\S+")

_PUBLISHED_WORD = re.compile(r" {0,2}'?(?<!\w)[$€£¥]?(?:[\w-]|\.[^.\s]|,\d)+[$€£¥]?(?!\w)")
# The second branch steps over blank lines that no list marker follows, to stay linear.
_PUBLISHED_TERMINATORS = re.compile(
    r"((?:(?:\.(?=\s|\Z)|;|[!?]+|^\s*+(?:-|(?:\d+|\w)[.)]))\n*)+)|^\s+", re.MULTILINE
)


def words(text: str) -> list[Span]:
    """Whitespace-delimited tokens, each with the spaces before it."""
    return [match.span() for match in _WORD.finditer(text)]


def lines(text: str) -> list[Span]:
    """Lines that are not blank, each with its line break."""
    ends = accumulate(map(len, text.splitlines(keepends=True)))
    return [(start, end) for start, end in _cut(text, ends) if not text[start:end].isspace()]


def whole(text: str) -> list[Span]:
    return [(0, len(text))] if text.strip() else []


def sentences(text: str, language: str = "en") -> list[Span]:
    """Sentences, list items, options, table rows and speakers' lines, each with its end spaces."""
    spans: list[Span] = []
    for start, body, end, is_table_row in blocks(text):
        ends = [] if is_table_row else sentence_ends(text[body:end], language)
        spans += pairwise([start, *(body + one for one in ends), end])
    return spans


def tiled_sentences(text: str, language: str = "en") -> list[Span]:
    """Sentences that leave no gap, so that each token of a response belongs to one."""
    return _cut(text, [start for start, _ in sentences(text, language)[1:]])


def legacy_sentences(text: str, language: str = "en") -> list[Span]:
    """The sentences of version 1.0.0, whose stores are keyed by them: sentencex's, unchanged."""
    spans = _cut(text, library_ends(text, language))
    return [(start, end) for start, end in spans if not text[start:end].isspace()]


def published_words(text: str) -> list[Span]:
    """The words of the released scores: punctuation between words is never removed."""
    return [match.span() for match in _PUBLISHED_WORD.finditer(text)]


def published_sentences(text: str) -> list[Span]:
    """The sentences of the released scores: each runs through its terminator."""
    terminators = _PUBLISHED_TERMINATORS.finditer(text)
    return _cut(text, (match.end() for match in terminators if match[1] and match.start() > 0))


def _cut(text: str, ends: Iterable[int]) -> list[Span]:
    return list(pairwise(sorted({0, len(text), *(end for end in ends if end < len(text))})))


def segmenter_for(ablation: AblationSettings) -> Segmenter:
    if ablation.unit == "none":
        return lambda text: []
    if ablation.unit in STRUCTURAL_UNITS:
        return whole
    if ablation.unit == "line":
        return lines
    if ablation.rules == "published":
        return published_words if ablation.unit == "word" else published_sentences
    if ablation.unit == "word":
        return words
    split = legacy_sentences if ablation.rules == "legacy" else sentences
    return partial(split, language=ablation.language)
