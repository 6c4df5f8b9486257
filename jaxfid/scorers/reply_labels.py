"""Reads a reply's label from a few strict forms. Where two readings differ, it has none.

A label counts as a whole sentence that opens the reply or is its last line; under a mark, such as
`Score: 4`, `[[B]]` or `<answer>`; in a field of JSON or of a tool call; or in the user's pattern.
No other sentence is interpreted.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from jaxfid.core import Readout, ToolCall

_compiled = partial(re.compile, flags=re.IGNORECASE | re.MULTILINE)

_TAG = r"(?:\w+:)?(?:think|thinking|thought|reasoning|scratchpad)"
OPENS_THOUGHT = rf"(?:<|\[|◁){_TAG}(?:>|\]|▷)|<\|channel\|?>|<\|begin_of_thought\|>"
ENDS_THOUGHT = (
    rf"(?:<|\[|◁)/{_TAG}(?:>|\]|▷)|<\|channel\|>final<\|message\|>|<channel\|>|<\|end_of_thought\|>"
)

#: Emphasis, quotes, brackets and emoji, which change nothing of what is said.
_DRESS = r"""[ \t*_`"'“”‘’«»「」()\[\]{}#$\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]{0,20}+"""
#: The names of a mark. Any other, such as "Confidence" or "Errors", may head something else.
_VERDICT = "verdict|label|grade|rating|score|decision|judge?ment|category|classification|sentiment"
_NAME = rf"(?:(?:my|the|final|overall)[ _])*(?:{_VERDICT}|answer|choice|overall|supported|答案)"
_MARK = (
    rf"(?:^(?:[-•] )?|(?<=[.!?] )|(?<=。)){_DRESS}{_NAME}{_DRESS}[:：](?:{_DRESS}\n)*"
    rf"|<{_NAME}>\s*|(?P<brackets>\[\[|\\boxed\{{(?=.{{1,80}}\}}\W*\Z)(?:\\text\{{)?)"
)
_SENTENCE_ENDS = rf"(?:\]\]|{_DRESS}(?:$|</|[。！]|[.!]{_DRESS}(?:$|(?<= )(?=\w))))"
_QUOTE = (
    r"""```(?s:.*?)(?:```|\Z)|^>.*|"[^"]*"|“[^“”]*”|«[^«»]*»|「[^「」]*」|`[^`\n]*`"""
    r"|(?<!\w)'(?:[^'\n]|(?<=\w)'(?=\w)){1,300}'(?!\w)"
)
#: After a verdict: a question, or a sentence that breaks off within three words ("Wait, ...").
_SECOND_THOUGHT = r"[?？]|(?:^|[.!。！])\W*(?:[^\W\d]{1,10} ?){1,3}+(?:[,，—–…]|\.\.\.)"
#: Brackets alone may end a sentence of any kind, so these words in its last clause void them.
_DENIAL = (
    r"(?:\b(?:not?|never|nor|cannot|nicht|keine?|pas|non|não)\b|n['’]t\b|[不没])[^.,:;!?\n]*\Z"
)
#: All that can be read of JSON that was cut short.
_FIRST_FIELD = re.compile(r'\{\s*"([^"]*)"\s*:\s*"?([^"\\,{\[]*)"?\s*,\s*"')


def without_reasoning(text: str) -> str:
    """Some templates open the reasoning themselves, so that only its end has a tag."""
    *thoughts, answer = _compiled(ENDS_THOUGHT).split(text)
    *before, _ = _compiled(OPENS_THOUGHT).split(thoughts[0] if thoughts else "")
    return "".join(before[:1]) + _compiled(OPENS_THOUGHT).split(answer)[0]


def label_in(
    text: str,
    labels: Sequence[str],
    readout: Readout,
    tool_calls: Sequence[ToolCall] = (),
    cut_short: bool = False,
) -> int | None:
    """The index of the label that a reply gives."""
    reader = _reader(tuple(labels))
    text = without_reasoning(text).replace("\r\n", "\n").strip()
    if readout.label_pattern:
        matches = re.finditer(readout.label_pattern, text)
        return _agreed(reader.in_match(match, cut_short) for match in matches)
    if field := readout.reply_field:
        values = [value for call in tool_calls for value in _values(call.arguments, field)]
        return _agreed(map(reader.whole, values or _values(text, field)))
    if tool_calls:
        readings = (
            {reader.whole(call.name), reader.in_json(call.arguments)} for call in tool_calls
        )
        return _agreed(_agreed(of_call - {None}) for of_call in readings)
    text = re.sub(r"(?s)\A```\w*\n((?:(?!```).)*)```\Z", r"\1", text).strip()
    return reader.in_json(text) if re.match(r'\{\s*"', text) else reader.in_prose(text, cut_short)


class _Reader:
    def __init__(self, labels: tuple[str, ...]) -> None:
        self._labels = [label.strip() for label in labels]
        self._plain = [_plain(label) for label in labels]
        self._numbers = [label for label in self._labels if re.fullmatch(r"-?\d+(\.\d+)?", label)]
        # The longest first, so that "not spam" is never read as "spam".
        spelt = "|".join(map(_spelt, sorted(self._labels, key=len, reverse=True)))
        top = re.escape(max(self._numbers, key=float)) if self._numbers else "(?!)"
        label = (
            rf"(?<![^\W_])(?<!-)(?<!\d[.,])(?P<label>(?>(?:{spelt})(?![^\W_]|-\w|[.,]\d)))"
            rf"(?: ?(?:/|out of) ?{top}(?!\d))?"
        )
        self._mention = _compiled(label)
        self._sentence = _compiled(rf"{_DRESS}{label}(?={_SENTENCE_ENDS})")
        self._line = _compiled(rf"^{_DRESS}{label}(?={_DRESS}[.!。！]?{_DRESS}$)")
        # "1." and "A." may head a list.
        heads_lists = any(re.fullmatch(r"[A-Za-z]|[\d.]+", label) for label in self._labels)
        self._opening = self._line if heads_lists else self._sentence

    def whole(self, value: Any) -> int | None:
        """The label that is all of a text, or of a value in JSON."""
        if isinstance(value, float) and value.is_integer() and str(value) not in self._labels:
            value = int(value)
        text = value.strip() if isinstance(value, str) else json.dumps(value)
        if text in self._labels:
            return self._labels.index(text)
        plain = _plain(text)
        return self._plain.index(plain) if plain and self._plain.count(plain) == 1 else None

    def in_match(self, match: re.Match[str], cut_short: bool) -> int | None:
        group = match.lastindex or 0
        # The pattern "(\d)" finds the 1 of 10, and "(\w)" the C of CI.
        goes_on = re.compile(r"(?<=\d)[.,]?\d|(?<=[A-Za-z])[A-Za-z]" + r"|\Z" * cut_short)
        return None if goes_on.match(match.string, match.end(group)) else self.whole(match[group])

    def in_json(self, text: str) -> int | None:
        """Of a text that is one object: its verdict, its answer, or its only text."""
        fields, end = _object_at(text, 0)
        if text[end:].strip():
            return None
        # A lone number may be a confidence or a count.
        if len(fields) == 1 and isinstance(fields[0][1], str | bool) and not self._numbers:
            return self.whole(fields[0][1])
        fields = tuple(pair for pair in fields if self._numbers or type(pair[1]) is not float)
        named = [(key, value) for key, value in fields if _compiled(_NAME).fullmatch(key)]
        readings = {self.whole(value) for _, value in named}
        # A field "answer" may hold the one that is being judged.
        if named and not any(_compiled(_VERDICT).search(key) for key, _ in named):
            readings |= {self.whole(value) for _, value in fields} - {None}
        return _agreed(readings)

    def in_prose(self, text: str, cut_short: bool) -> int | None:
        if (place := self.whole(text)) is not None:
            begun = [name for name in self._plain if name.startswith(self._plain[place])]
            may_go_on = len(begun) > 1 or (self._numbers and text.endswith("."))
            return None if cut_short and may_go_on else place
        # What a reply quotes is not what it says, unless that is a label.
        said = _compiled(_QUOTE).sub(
            lambda quote: "~" * len(quote[0]) if self.whole(quote[0]) is None else quote[0], text
        )
        marks = [mark for mark in _compiled(_MARK).finditer(said) if not _is_denied(mark)]
        marked = [self._sentence.match(said, mark.end()) for mark in marks]
        if marked and marked[-1] is None:  # As in "Final score: 4.5".
            return None
        opening, lines = self._opening.match(said), list(self._line.finditer(said))
        stated = [statement for statement in (opening, *marked, *lines) if statement]
        verdicts = [opening] if opening else []
        verdicts += [
            statement
            for mark, statement in zip(marks, marked, strict=True)
            if statement and _is_verdict(mark, statement)
        ]
        if not self._numbers:  # A number with no mark may be a count, or the result of a sum.
            verdicts += [line for line in lines if _is_last(line) and _follows_a_sentence(line)]
        if cut_short:  # Only an opening is no step of the reasoning, and it must not go on.
            opens = opening or (marks and not _plain(_before(marks[0])))
            verdicts = [first for first in verdicts[:1] if opens and not _is_last(first)]
        if not verdicts:
            return None
        rest = text[max(verdict.end() for verdict in verdicts) :]
        if _compiled(_SECOND_THOUGHT).search(rest):
            return None
        return _agreed(self.whole(m["label"]) for m in [*stated, *self._mention.finditer(rest)])


_reader = lru_cache(256)(_Reader)


def _values(text: str, field: str) -> Iterator[Any]:
    """The field's value in each object; `a.b` is `b` within `a`. Where all objects stand within
    sentences, they are only spoken of."""
    at = 0 if _compiled(r"(?:^|:|```\w*)[ \t]*[\[{]").search(text) else len(text)
    while (start := re.compile(r'\{\s*"').search(text, at)) is not None:
        fields, at = _object_at(text, start.start())
        if not fields and (first := _FIRST_FIELD.match(text, start.start())):
            fields = ((first[1], first[2]),)
        values: list[Any] = [fields]
        for name in [field] if field in dict(fields) else field.split("."):
            objects = (value for value in values if isinstance(value, tuple))
            values = [value for pairs in objects for key, value in pairs if key == name]
        yield from values


def _object_at(text: str, at: int) -> tuple[tuple[tuple[str, Any], ...], int]:
    """Its fields, repeated ones too, and its end. A broken one has none, and never ends."""
    with suppress(ValueError, RecursionError):
        fields, end = json.JSONDecoder(strict=False, object_pairs_hook=tuple).raw_decode(text, at)
        return fields if isinstance(fields, tuple) else (), end
    return (), len(text)


def _agreed(places: Iterable[int | None]) -> int | None:
    distinct = set(places)
    return distinct.pop() if len(distinct) == 1 else None


def _is_denied(mark: re.Match[str]) -> bool:
    return bool(mark["brackets"] and _compiled(_DENIAL).search(_before(mark)))


def _is_verdict(mark: re.Match[str], statement: re.Match[str]) -> bool:
    """A mark must end the reply or start a paragraph. One that a colon leads up to is quoted."""
    before = _before(mark)
    if mark["brackets"]:
        is_quoted = re.search(r"[:：]\s+\w+[:：] *\Z", before)
        return not _plain(before) or (_is_last(statement) and not is_quoted)
    starts = not _plain(before) or (before.endswith("\n\n") and _follows_a_sentence(mark))
    return (starts or _is_last(statement)) and not before.rstrip().endswith((":", "："))


def _before(match: re.Match[str]) -> str:
    return match.string[max(match.start() - 80, 0) : match.start()]


def _is_last(statement: re.Match[str]) -> bool:
    return not re.search(r"[\w~?？]", re.sub(r"</\w+>", "", statement.string[statement.end() :]))


def _follows_a_sentence(match: re.Match[str]) -> bool:
    return bool(re.search(rf"[.!?。！？]{_DRESS}\s*\Z", _before(match)))


def _plain(text: str) -> str:
    signs = " \t\r\n*_`\"'“”‘’«»「」()[]{}$!,;:。！"
    bare = text.lstrip(signs + "#").rstrip(signs + ".")
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", bare).casefold()


def _spelt(label: str) -> str:
    words = re.split(r"(?<=\w)[\s_-]+(?=\w)", label.rstrip(".") or label)
    return r"[ _-]+".join(map(re.escape, words))
