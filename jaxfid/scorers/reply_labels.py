"""Reads the label from a reply as a person would. Where a person could doubt, there is none."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from jaxfid.records import ToolCall

_THOUGHT = re.compile(r"\A.*</(?:think|thinking|reasoning)>", re.DOTALL | re.IGNORECASE)
_OPEN_THOUGHT = re.compile(r"<(?:think|thinking|reasoning)>", re.IGNORECASE)
_SCALAR = r'"(?:[^"\\]|\\.)*"|true|false|-?\d+(?:\.\d+)?(?=\s*[,}])'

#: Emphasis, quotes and brackets, which change nothing of what is said.
_DRESS = r"""[ \t*_`"'“”‘’«»「」()\[\]{}#>$]*+"""
_SCALE = r"(?:[ \t]*(?:/|out of)[ \t]*\d+)?"
#: What may follow a label that is given as the answer, and not as a word of a longer phrase.
_CLOSE = (
    rf"{_SCALE}(?:{_DRESS}(?:$|[\n!;:。，！、—<]|[.,](?!\d)|[-–]\s(?!\d)|because\b|since\b)"
    r"|\)|[*_]{2}|[ \t]+\()"
)
_NAMES = "answer|label|category|class(?:ification)?|verdict|decision|choice|rating|score|overall"
_LEADS = "is|are|so|say|therefore|thus|hence|choose|it|it['’]s|it an?|as"
_DECLARES = (
    rf"(?:\b(?P<final>final\s+)?(?:{_NAMES}){_DRESS}(?:(?:is|would be|should be)\b:?|[:：=])"
    rf"|<(?:{_NAMES})>|\\boxed\{{(?:\\text)?)(?:{_DRESS}\n)*{_DRESS}(?:option\s+{_DRESS})?"
)
_DOUBT = re.compile(
    r"\b(?:not|no|never|neither|nor|cannot|unable|if|whether|unless|either|or|may|might|could"
    r"|maybe|perhaps|possibly|unclear|unsure|uncertain|unlikely|impossible|hard|hardly|doubt"
    r"|partly|partially|half|without|than|sorry|insufficient|except|far from"
    r"|anything but|nothing|wrong|lacks?|unfortunately)\b|n['’]t\b|\?",
    re.IGNORECASE,
)
_CONTRAST = re.compile(r"\b(?:but|however|although|though|despite|instead|yet)\b", re.IGNORECASE)
_REFUSAL = re.compile(
    r"\bI(?: can['’]t| cannot| won['’]t|(?: am|['’]m) (?:unable|not able) to) "
    r"(?:help|assist|answer|comply|provide|do that)\b",
    re.IGNORECASE,
)
_LIST_START = re.compile(r"[\s*#]*1[.)]\**\s+\S")
_SENTENCE_END = re.compile(r"(?<=[.!?。])\s+|\n")
#: Labels that are also everyday words of a sentence, as are single letters and numbers.
_EVERYDAY = {"no", "yes", "none", "other", "both", "all", "one", "so", "it", "right", "correct"}


def label_in(
    text: str,
    labels: Sequence[str],
    field: str | None = None,
    tool_calls: Sequence[ToolCall] = (),
    cut_short: bool = False,
) -> int | None:
    """The index of the label that a reply gives.

    With `field`, only that field of a tool call or of JSON in the text counts; `a.b` is `b` within
    `a`. Without it, a tool call gives a label by its name or by the value of an argument.
    """
    reader = _reader(tuple(labels))
    text = _THOUGHT.sub("", text).strip()
    if _OPEN_THOUGHT.search(text):
        return None
    arguments = [call.arguments for call in tool_calls]
    if field is not None:
        values = [value for one in arguments for value in _values_at(field, one)]
        return _agreed(map(reader.whole, values or _values_at(field, text)))
    if tool_calls or text.removeprefix("```json").lstrip("`\n ").startswith(('{"', "{\n", '{ "')):
        documents = [one for source in arguments or [text] for one in _objects(source)]
        values = [*(call.name for call in tool_calls), *_leaves(documents)]
        return _agreed(one for one in map(reader.whole, values) if one is not None)
    return reader.in_prose(text, cut_short)


class _Reader:
    def __init__(self, labels: tuple[str, ...]) -> None:
        self._labels = [label.strip() for label in labels]
        self._plain = [_plain(label) for label in labels]
        # The longest first, so that "not spam" is never read as "spam".
        spelt = "|".join(map(_pattern, sorted(self._labels, key=len, reverse=True)))
        label = rf"(?<![^\W_])(?<!-)(?<!\d[.,])(?P<label>(?>(?:{spelt})(?![^\W_]|-\w|[.,]\d)))"
        another = (
            rf"{_DRESS}(?:,?\s*(?:or|and)\b|[,|]|/(?!\d)){_DRESS}(?:{spelt})(?:{_CLOSE}|\s+or\b)"
        )
        answer = rf"{label}(?!{another})(?={_CLOSE})"
        self._mention = re.compile(label, re.IGNORECASE)
        self._opening = re.compile(rf"{_DRESS}(?:\w+{_DRESS}:{_DRESS})??{answer}", re.IGNORECASE)
        self._declared = re.compile(rf"{_DECLARES}{answer}", re.IGNORECASE)
        self._concluded = re.compile(
            rf"(?:\b(?:{_LEADS})\b,?|:){_DRESS}{label}"
            rf"{_SCALE}{_DRESS}[.!]?{_DRESS}$",
            re.IGNORECASE,
        )

    def whole(self, value: Any) -> int | None:
        """The label that is all of a text, or of a value in JSON."""
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if isinstance(value, float) and value.is_integer() and str(value) not in self._labels:
            value = int(value)
        text = value.strip() if isinstance(value, str) else json.dumps(value)
        if text in self._labels:
            return self._labels.index(text)
        plain = _plain(text)
        return self._plain.index(plain) if plain and self._plain.count(plain) == 1 else None

    def in_prose(self, text: str, cut_short: bool) -> int | None:
        if (place := self.whole(text)) is not None:
            begun = self._plain[place]
            may_go_on = any(one != begun and one.startswith(begun) for one in self._plain)
            return None if cut_short and may_go_on else place
        declared = [one for one in self._declared.finditer(text) if not _is_doubted(one)]
        if final := [one for one in declared if one["final"]]:
            return self.whole(final[-1]["label"])
        sentences = [one for one in _SENTENCE_END.split(text) if _plain(one)]
        if not sentences:
            return None
        stated = [self.whole(one["label"]) for one in declared]
        first, *rest = map(self._opening.match, text.splitlines())
        heads = {self.whole(one["label"]) for one in (first, *rest) if one}
        # A list, such as "1. ... 2. ..." or "Billing: ... Technical: ...", chooses nothing.
        if len(heads) > 1 or _REFUSAL.search(text):
            return _agreed(stated)
        if first and not _LIST_START.match(text):
            stated += heads
            if later := self._concluded.search(sentences[0]):  # As in "No, it's yes".
                stated.append(self.whole(later["label"]))
        if not cut_short:
            stated += self._endings(sentences[-1])
        return _agreed(stated) if stated or cut_short else self._only_mention(text, sentences)

    def _endings(self, last: str) -> list[int | None]:
        if (place := self.whole(last)) is not None:
            return [place]
        found = self._concluded.search(last)
        alone = len({self.whole(one["label"]) for one in self._mention.finditer(last)}) == 1
        return [self.whole(found["label"])] if found and alone and not _is_doubted(found) else []

    def _only_mention(self, text: str, sentences: list[str]) -> int | None:
        """As in "This is a billing issue.", where no other label is named."""
        place = _agreed(self.whole(one["label"]) for one in self._mention.finditer(text))
        if place is None:
            return None
        name = self._plain[place]
        if name in _EVERYDAY or len(name) < 2 or not any(map(str.isalpha, name)):
            return None
        rests = [self._mention.sub("", one) for one in sentences]
        named = rests[0] != sentences[0] or rests[-1] != sentences[-1]
        hedged = any(_DOUBT.search(one) or _CONTRAST.search(one) for one in rests)
        return place if named and not hedged else None


_reader = lru_cache(256)(_Reader)


def _agreed(places: Iterable[int | None]) -> int | None:
    distinct = set(places)
    return distinct.pop() if len(distinct) == 1 else None


def _is_doubted(found: re.Match[str]) -> bool:
    """By what its own sentence says before it."""
    before = found.string[max(found.start() - 200, 0) : found.start()]
    clause = re.split(r"[.!?\n;]|,\s*(?:so|thus|hence|therefore)\b", before + found[0][:3])[-1]
    return bool(_DOUBT.search(clause))


def _plain(text: str) -> str:
    bare = text.strip(" \t\r\n*_`\"'“”‘’«»「」()[]{}#>$.!,;:。！")
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", bare).casefold()


def _pattern(label: str) -> str:
    words = re.split(r"(?<=\w)[\s_-]+(?=\w)", label.rstrip(".") or label)
    return r"[\s_-]+".join(map(re.escape, words))


def _objects(text: str) -> Iterator[Any]:
    """Each JSON object in a text."""
    decoder, at = json.JSONDecoder(strict=False), 0
    while (at := text.find("{", at)) >= 0:
        try:
            found, at = decoder.raw_decode(text, at)
            yield found
        except (ValueError, RecursionError):
            at += 1


def _values_at(field: str, text: str) -> list[Any]:
    values, documents = [], list(_objects(text))
    for document in documents:
        with suppress(KeyError, TypeError):
            for key in [field] if field in document else field.split("."):
                document = document[key]
            values.append(document)
    if not documents:  # JSON that was cut may still hold the whole field.
        key = re.escape(json.dumps(field.rpartition(".")[2], ensure_ascii=False))
        for written in re.findall(rf"[{{,]\s*{key}\s*:\s*({_SCALAR})", text):
            with suppress(ValueError):
                values.append(json.loads(written, strict=False))
    return values


def _leaves(content: Any) -> Iterator[Any]:
    if isinstance(content, dict | list):
        for one in content.values() if isinstance(content, dict) else content:
            yield from _leaves(one)
    else:
        yield content
