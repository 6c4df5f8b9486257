"""Segmenters: a text in, ordered and disjoint spans out."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise

import sentencex

from jaxfid.config.settings import AblationSettings

Span = tuple[int, int]
Segmenter = Callable[[str], Iterable[Span]]

# Line breaks belong to no word, so a deletion keeps the prompt's layout. The look-behind
# starts a match only where a run of spaces does, which keeps long runs linear.
_SPACE = r"[^\S\n\r\v\f\x1c-\x1e\x85\u2028\u2029]"
_WORD = re.compile(rf"(?<!{_SPACE}){_SPACE}*+\S+")

_PUBLISHED_WORD = re.compile(r" {0,2}'?(?<!\w)[$€£¥]?(?:[\w-]|\.[^.\s]|,\d)+[$€£¥]?(?!\w)")
# The second branch steps over blank lines that no list marker follows, to stay linear.
_PUBLISHED_TERMINATORS = re.compile(
    r"((?:(?:\.(?=\s|\Z)|;|[!?]+|^\s*+(?:-|(?:\d+|\w)[.)]))\n*)+)|^\s+", re.MULTILINE
)

# sentencex panics on some spaces of several bytes, and takes quadratic time on long texts.
_WIDE_SPACE = re.compile(r"[^\S\x00-\x7f]")
_WINDOW = 5000


def words(text: str) -> list[Span]:
    """Whitespace-delimited tokens, each with the spaces before it."""
    return [match.span() for match in _WORD.finditer(text)]


def sentences(text: str, language: str = "en") -> list[Span]:
    """Sentences by `sentencex`, each with the spaces after it."""
    ends = _sentence_ends(_WIDE_SPACE.sub(" ", text), language)
    return [(start, end) for start, end in _cut(text, ends) if not text[start:end].isspace()]


def _sentence_ends(text: str, language: str) -> Iterator[int]:
    start = 0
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
    if ablation.rules == "published":
        return published_words if ablation.unit == "word" else published_sentences
    return words if ablation.unit == "word" else partial(sentences, language=ablation.language)
