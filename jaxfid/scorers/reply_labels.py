"""Reads a reply's label from a few strict forms. Where two readings differ, it has none.

The forms are the label alone or first, a marked verdict at either end, a field of JSON or of a tool
call, and the user's pattern. Words outside those forms can only take a label away.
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
#: What follows a label that stands for itself, and is no word of a longer phrase.
_CLOSE = rf"(?:{_DRESS}(?:$|[!;。，！—]|</|[.,](?![\d.])|[-–] (?!\d)|because\b)|\)|\]\]| \()"
_SENTENCE = rf"(?:^(?:[-•] )?|(?<=[.!?] )|(?<=。)){_DRESS}"
_VERDICT = "verdict|label|grade|rating|score|decision|judge?ment|category|classification|sentiment"
_KEY = rf"(?:(?:my|the|final|overall)[ _])*(?:{_VERDICT}|answer|choice|overall|答案)"
_ANSWER_IS = _compiled(
    rf"(?:{_SENTENCE}|, (?=so ))(?:(?:so|thus|therefore|hence),? )?(?:the|my) (?:final )?"
    rf"(?:{_VERDICT}|answer) is |\AThe correct (?:answer|option) is (?=[^,\n]{{1,30}}\Z)"
)
_MARK = _compiled(
    rf"{_SENTENCE}(?P<key>{_KEY}|(?:supported|grounded|correct)(?=\W+(?:yes|no)\b))"
    rf"{_DRESS}(?:is)?[:：](?:{_DRESS}\n)*|<{_KEY}>\s*|\[\[|\\boxed\{{(?=.{{1,80}}\}}\W*\Z)"
)
_QUOTE = _compiled(
    r"""```(?s:.*?)(?:```|\Z)|^>.*|"[^"]*"|“[^“”]*”|«[^«»]*»|「[^「」]*」|`[^`\n]*`"""
    r"|(?<!\w)'(?:[^'\n]|(?<=\w)'(?=\w)){1,300}'(?!\w)"
)
#: Before a mark, these deny it or put it in another's mouth. After a label, they take it back.
_DENIES = _compiled(
    r"(?:\b(?:not|no|never|nor|cannot|than|if|unless|nicht|keine?|pas|non|não)\b|n['’]t\b|[不没])"
    r"(?:(?!\bso\b)[^.,:;!?\n。，])*\Z"
    r"|\b(?:say|said|read|wr[io]te|print|output|end|example|format|rubric|e\.g)[^:\n]{0,30}:\s*\Z"
)
_RETRACTS = _compiled(
    r"\A[^.!\n]*(?:\?|\b(?:but|yet|however|(?:al)?though|if|unless|or)\b)"
    r"|\b(?:wait|actually|correction)[,:.!—]|\b(?:second thought|reconsider|I can(?:no|['’])t)"
)
_RULES_OUT = _compiled(r"[^.!\n]*\b(?:wrong|incorrect|not (?:right|correct))\b")
_YES_OR_NO = {"yes", "no", "ja", "nein", "oui", "non", "sí", "sì", "sim", "não"}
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
        self._rival = _compiled(rf"{label}(?:{_CLOSE}|{_DRESS}[:?….])")
        self._value = _compiled(rf"{_DRESS}(?:\\text\{{|option )?{_DRESS}{label}(?={_CLOSE})")
        self._line = _compiled(rf"^{_DRESS}{label}{_DRESS}[.!。！]?{_DRESS}$")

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
        keys = " ".join(key for key, _ in fields if _compiled(_KEY).fullmatch(key))
        readings = {self.whole(value) for key, value in fields if _compiled(_KEY).fullmatch(key)}
        if keys and not _compiled(_VERDICT).search(keys):  # The answer may be the judged one.
            readings |= {self.whole(value) for _, value in fields} - {None}
        return _agreed(readings)

    def in_prose(self, text: str, cut_short: bool) -> int | None:
        if not cut_short and (place := self.whole(text)) is not None:
            return place
        # What a reply quotes is not what it says, unless that is a label.
        said = _QUOTE.sub(lambda q: "~" * len(q[0]) if self.whole(q[0]) is None else q[0], text)
        marks = [mark for mark in _MARK.finditer(said) if not _DENIES.search(_before(mark))]
        lines = [
            line for line in self._line.finditer(said) if not _before(line).rstrip().endswith(":")
        ]
        # A judge who works a sum out also writes "The answer is 3".
        leads = marks if marks or self._numbers else list(_ANSWER_IS.finditer(said))
        values = [self._value.match(said, lead.end()) for lead in leads]
        if values and values[-1] is None:
            return None
        stated = [value for value in values if value]
        opens = bool(leads and values[0] and not _plain(said[: leads[0].start()]))
        closes = bool(stated) and (_is_last(stated[-1]) or any(map(_stands_apart, marks[-2:])))
        if lines and lines[-1].start() and _is_last(lines[-1]):
            stated, closes = [*stated, *self._line.finditer(said)], True
        first = self._value.match(said)
        heads_list = re.match(r"\W*(?:\d+[.)]\W* \w" + r"|\w[.)]\W* \w" * closes + ")", said)
        if first and not heads_list:
            stated, opens = [first, *stated], True
        closes &= not cut_short  # There it may be a step of the reasoning.
        if not (opens or closes) or self._is_doubted(stated[-closes], text, cut_short):
            return None
        return _agreed(self.whole(value["label"]) for value in stated)

    def _is_doubted(self, value: re.Match[str], text: str, cut_short: bool) -> bool:
        """By the rest of the reply."""
        place, rest = self.whole(value["label"]), text[value.end() :]
        if cut_short and not _plain(rest):
            begun = _plain(value["label"])
            is_list = bool(self._numbers and rest)
            return is_list or sum(name.startswith(begun) for name in self._plain) > 1
        # "Yes, it is" answers. "Billing, refunds and" and "A. is wrong" only begin a sentence.
        if re.match(rf"{_DRESS}(?:,|\. [a-z])", rest) and value["label"].lower() not in _YES_OR_NO:
            return True
        # "A (Paris) is wrong" rules an option out.
        if re.fullmatch(r"[A-Za-z]", value["label"]) and _RULES_OUT.match(rest):
            return True
        # In its own line any other label is a rival, except as in "no doubt", "a cat" or "I see".
        line = re.sub(r"\b(?:[Nn]o|a|I) (?=[a-z])", "", rest.partition("\n")[0])
        rivals = [*self._mention.finditer(line), *self._rival.finditer(rest)]
        return bool(_RETRACTS.search(rest)) or any(self.whole(r["label"]) != place for r in rivals)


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


def _before(match: re.Match[str]) -> str:
    return match.string[max(match.start() - 80, 0) : match.start()]


def _is_last(value: re.Match[str]) -> bool:
    return not re.search(r"\w|~", re.sub(r"</\w+>", "", value.string[value.end() :]))


def _stands_apart(mark: re.Match[str]) -> bool:
    """A named mark that starts a paragraph, or the last line."""
    is_last_line = _before(mark).endswith("\n") and "\n" not in mark.string[mark.end() :]
    return bool(mark["key"] and (is_last_line or re.search(r"[^:\s] *\n\n+\Z", _before(mark))))


def _plain(text: str) -> str:
    signs = " \t\r\n*_`\"'“”‘’«»「」()[]{}$!,;:。！"
    bare = text.lstrip(signs + "#").rstrip(signs + ".")
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", bare).casefold()


def _spelt(label: str) -> str:
    words = re.split(r"(?<=\w)[\s_-]+(?=\w)", label.rstrip(".") or label)
    return r"[ _-]+".join(map(re.escape, words))
