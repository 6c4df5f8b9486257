"""Sentences that keep their citations and markup.

The rules for prose read a copy of the text, of the same length, in which whatever would mislead
them is blanked. JSON and code are cut by rules of their own.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise

from jaxfid.data.json_values import Value, json_values
from jaxfid.data.prose import Span, prose_sentences

#: A record, a string or a stretch of markup up to this long is read as one statement.
SHORT = 200


def sentences(text: str, language: str = "en") -> list[Span]:
    """Sentences, list items, table rows, records and lines of code, each with its end spaces."""
    values = list(json_values(text))
    plain = blanked(text, [(value.start, value.end) for value in values])
    code = list(_code_lines(plain))
    cuts = {edge for line in code for edge in line}
    plain = blanked(plain, [(start, start + len(plain[start:end].rstrip())) for start, end in code])
    for value in values:
        cuts.update(json_cuts(text, value, language))
        if text[value.start - 1 : value.start] in ("", "\n") and text.startswith("\n", value.end):
            cuts.add(value.end + 1)
    plain = _LINE.sub(_without_markup, plain) if _MAY_BE_MARKUP.search(plain) else plain
    return cut_further(prose_sentences(plain, language), sorted(cuts), text)


def blanked(text: str, spans: Iterable[Span]) -> str:
    """With each of the ordered spans turned into one long word."""
    pieces, done = [], 0
    for start, end in spans:
        pieces += [text[done:start], "X" * (end - start)]
        done = end
    return "".join([*pieces, text[done:]])


def cut_further(spans: list[Span], cuts: list[int], text: str) -> list[Span]:
    pieces = (
        piece
        for start, end in spans
        for piece in pairwise(
            [start, *cuts[bisect_right(cuts, start) : bisect_left(cuts, end)], end]
        )
    )
    return [(start, end) for start, end in pieces if not text[start:end].isspace()]


# JSON


def json_cuts(text: str, value: Value, language: str) -> Iterator[int]:
    """Between the records of a list, and between the members and sentences of what is long."""
    if value.is_string and value.length > SHORT:
        string, places = value.decoded(text)
        yield from (places[start] for start, _ in sentences(string, language)[1:])
    has_records = value.kind == "[" and any(child.kind == "{" for child in value.children)
    has_text = any(child.is_string or child.children for child in value.children)
    is_all = value.kind == "{" and value.length >= len(text) - len("```json\n\n```\n")
    is_cut = has_records or (has_text and (value.length > SHORT or is_all))
    for child in value.children:
        if is_cut and child is not value.children[0]:
            yield child.lead
        yield from json_cuts(text, child, language)


# Code

_LINE = re.compile(r".+\n?")
_PARAGRAPH = re.compile(
    r"^ *+```(?!(?:te?xt|plain\w*|markdown|md|html|xml|json\w*)\b)\w.*+\n"
    r"(?P<fenced>(?:(?! *+```).*+\n)*+)|(?:^(?! *+```)[^\S\n]*+\S.*+\n?)++",
    re.MULTILINE,
)
#: An assignment, a call, a keyword with its punctuation, or closing brackets.
_STATEMENT = re.compile(
    r"\s*+(?:(?:(?:const|let|var|int|auto|val) )?[a-z_][\w.\[\]]*+ [-+*/|:]?= .*[^.?\s]"
    r"|(?:await )?[a-zA-Z_][\w.]*+\(.*[){;,]|(?:\} )?(?:if|for|while|switch|else|try)\b.*(?:\{|\);)"
    r"|if \(.*[;)]|(?:def|class|function|func|fn) \w++.*[:{]|return\b.*[;)\]]|return \S++"
    r"|import [\w.]++;?|from [\w.]++ import .+|#include .+|[})\]]++[;,]?)\s*+"
)
_INDENTED = re.compile(r"[ \t]|[a-z].*:\s*$")


def _code_lines(text: str) -> Iterator[Span]:
    """Those in a fence that names a language, and those of a paragraph that reads as code."""
    for paragraph in _PARAGRAPH.finditer(text) if "\n" in text else ():
        is_fenced = paragraph["fenced"] is not None
        lines = list(_LINE.finditer(text, *paragraph.span("fenced" if is_fenced else 0)))
        if not is_fenced:
            statements = [at for at, line in enumerate(lines) if _STATEMENT.fullmatch(line[0])]
            lines = lines[statements[0] : statements[-1] + 1] if len(statements) > 1 else []
            if 2 * len(statements) < sum(not _INDENTED.match(line[0]) for line in lines):
                continue
        # Closing brackets stay with the statement before them.
        starts = [line.start() for line in lines if re.search(r"\w", line[0])]
        yield from pairwise([*starts, lines[-1].end()] if starts else [])


# Citations and markup

_MAY_BE_MARKUP = re.compile(r"[\[<*_~`【¹²³⁰-⁹]|://|[.!?…。！？][^\w(]{0,4}\(")
_TARGET = r"\((?:[^()\s]|\([^()\s]*+\))++(?: \"[^\"]*+\")?\)"
_LINK = rf"!?\[[^\[\]]{{1,{SHORT}}}+\]{_TARGET}"
_ID = r"(?:[A-Za-z]{1,12}[ _:#-]{0,2})?\d{1,6}(?:[–-]\d+)?"
_SOURCE = r"(?i:sources?|refs?|cite|doc|id):"
_NUMBERED = rf"\[\[?\^?{_ID}(?:[,;] ?{_ID})*+\]\]?+(?:{_TARGET})?"
_CITATION = (
    rf"{_NUMBERED}"
    rf"|\[(?:\^[\w-]++|{_SOURCE}[^\[\]]{{1,80}}+|citation needed|[\w-]++\.[a-z]{{2,4}})\]"
    rf"(?:{_TARGET})?|\({_LINK}\)|\({_SOURCE}[^()]{{1,80}}+\)|\((?i:source|doc|document) \d++\)"
    r"|\([A-Z][^()\d]{1,60}(?:,| al\.) (?:19|20)\d\d[a-z]?(?:[,;] [^()]{1,80}+)?\)"
    r"|【\d[^【】]{0,80}+】|<sup>[^<>]{1,40}+</sup>|[¹²³⁰-⁹]++"
)
_CLOSING_MARKUP = r"(?:[*_~]{1,3}+|</(?:b|i|u|em|strong|a|span|mark|cite)>)++(?=[\s\[(【<¹²³⁰-⁹]|$)"
#: A stop, and what follows it that still belongs to its sentence.
_TAIL = re.compile(
    rf"([.!?…。！？])([\"'”’)]*+)(?= *+[*_~<\[(【¹²³⁰-⁹])((?:{_CLOSING_MARKUP})?+)"
    rf"((?:(?: *+|(?<=\]), ?)(?:{_CITATION})\.?+)*+)(?![.,:;])"
)
#: In `Sources: [1] One. [2] Two.` the numbers open their items.
_NUMBERED_ITEMS = re.compile(rf"(?:^\W*?|[:：] ?){_NUMBERED}:? ?\w")
_UNBROKEN = re.compile(
    rf"{_LINK}|(?<![`\w])`[^`\s][^`']{{0,{SHORT}}}+`(?!\w)|https?://[^\s<>\"]++"
    rf"|(?<![A-Za-z])\*\*[\w\"“\[`][^*]{{0,{SHORT}}}+(?<!\s)\*\*"
    rf"|(?<![*\w])\*\w[^*]{{0,{SHORT}}}+(?<!\s)\*(?![A-Za-z])"
    rf"|(?<!\w)(__?|~~)[^\W_][^_~]{{0,{SHORT}}}+(?<!\s)\1(?![A-Za-z])"
    rf"|<(b|i|u|em|strong|a|code|mark|cite)\b[^<>]*+>[^<>]{{1,{SHORT}}}+</\2>"
)
_INITIAL = re.compile(r"(?:[\s*_\"“]|<\w++>){1,6}+(\w)")
_INNER_STOP = re.compile(r"[.!?。！？](?=[\W_]*+(?!(?<=</)\w++>$)\w)")


def _without_markup(line: re.Match[str]) -> str:
    """No stop inside markup ends a sentence, and what trails a stop reads as space."""
    text = _UNBROKEN.sub(_unbroken, line[0])
    has_items = _NUMBERED_ITEMS.search(text)

    def as_space(tail: re.Match[str]) -> str:
        stop, quotes, markup, citations = tail.groups()
        if has_items and citations.startswith(" "):
            return stop + quotes + " " * len(markup) + citations
        # Between a citation and a capital, even the stop of `May.` ends a sentence.
        initial = _INITIAL.match(text, tail.end())
        is_end = citations and initial and initial[1].isupper()
        return ("!" if is_end else stop) + quotes + " " * len(markup + citations)

    return _TAIL.sub(as_space, text)


def _unbroken(run: re.Match[str]) -> str:
    """Chinese and Japanese have no space by which to tell a closing mark from an opening one."""
    text = _INNER_STOP.sub("x", run[0])
    return re.sub(r"(?<=[。！？])[*_~]+$", lambda marks: " " * len(marks[0]), text)
