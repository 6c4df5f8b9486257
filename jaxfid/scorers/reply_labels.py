"""Reads the label from a reply as a person would. Where a person could doubt, there is none."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from jaxfid.core import ToolCall
from jaxfid.scorers.reply_fields import answer_start, values_of

#: Emphasis, quotes, brackets and emoji, which change nothing of what is said.
_DRESS = r"""[ \t*_`"'“”‘’«»「」()\[\]{}#>$•\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]*+"""
_SCALE = r"(?:[ \t]*(?:/|out of)[ \t]*\d+)?(?: stars?\b)?"
#: What may follow a label that is given as the answer, and not as a word of a longer phrase.
_CLOSE = (
    rf"{_SCALE}(?:{_DRESS}(?:$|[\n!;:。，！、—<]|[.,](?!\d)|[-–]\s(?!\d)|because\b|since\b)"
    r"|\)|[*_]{2}|[ \t]+\()"
)
_NAMES = "answer|label|category|class(?:ification)?|verdict|decision|choice|rating|score|overall"
_LEADS = "is|are|so|say|therefore|thus|hence|choose|it|it['’]s|it an?|as|rate this(?: an?)?"
_ADVERBS = (
    "very|overall|most|likely|probably|mostly|mainly|primarily|clearly|definitely|generally"
    "|largely|strongly|overwhelmingly|highly"
)
_DECLARES = (
    rf"(?:\b(?P<final>final\s+)?(?:{_NAMES}){_DRESS}(?:(?:is|would be|should be)\b:?|[:：=])"
    rf"|<(?:{_NAMES})>|\\boxed\{{(?:\\text)?)(?:{_DRESS}\n)*{_DRESS}(?:option\s+{_DRESS})?"
)
_DOUBT = re.compile(
    r"\b(?:not|no|never|neither|nor|cannot|unable|if|whether|unless|either|or|may|might|could"
    r"|maybe|perhaps|possibly|unclear|unsure|uncertain|unlikely|impossible|hard|hardly|doubt"
    r"|partly|partially|half|without|than|sorry|insufficient|except|far from"
    r"|anything but|nothing|wrong|lacks?|unfortunately|maximum|minimum)\b|n['’]t\b|\?",
    re.IGNORECASE,
)
_CONTRAST = re.compile(r"\b(?:but|however|although|though|despite|instead|yet)\b", re.IGNORECASE)
_REFUSAL = re.compile(
    r"\bI(?: can['’]t| cannot| won['’]t|(?: am|['’]m) (?:unable|not able) to) "
    r"(?:help|assist|answer|comply|provide|do that)\b",
    re.IGNORECASE,
)
_SECOND_THOUGHT = re.compile(
    r"\b(?:(?:wait|actually|correction|on second thoughts?|on reflection)\s*[,:.!—–-]"
    r"|let me re(?:consider|think|-?read))",
    re.IGNORECASE,
)
#: What leads up to a label that a sentence asserts, as "this is a" does and "free of" does not.
_ASSERTS = re.compile(
    r"(?:\b(?:is|are|be|as|like|seems|sounds|under|concerns|regarding|expresses|conveys|has"
    r"|(?:belongs|falls) (?:in|into|to)|(?:relate[sd]|go|goes|routed?|sen[dt])(?: it| this)? to)"
    rf"|['’]s|:)(?:\s+(?:about|an?|the|{_ADVERBS}))*{_DRESS}$",
    re.IGNORECASE,
)
#: An answer that is none of the labels. Any label after it is a part of the explanation.
_OFF_THE_LIST = re.compile(
    rf"{_DRESS}(?:\w+{_DRESS}:{_DRESS})?(?:mixed|neutral|none|neither|other|unknown|unclear|both)"
    rf"(?: of th[eo]se| of the above)?{_CLOSE}",
    re.IGNORECASE,
)
_HEADING = re.compile(r"#+ .*\n\s*")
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
    if (start := answer_start(reply := text.encode(errors="replace"))) is None:
        return None
    text = reply[start:].decode().strip()
    arguments = [call.arguments for call in tool_calls]
    if field is not None:
        values = [value for one in arguments for value in values_of(field, one)]
        return _agreed(map(reader.whole, values or values_of(field, text)))
    if tool_calls or text.removeprefix("```json").lstrip("`\n ").startswith(('{"', "{\n", '{ "')):
        documents = [one for source in arguments or [text] for one in _objects(source)]
        values = [*(call.name for call in tool_calls), *_leaves([*map(_answers, documents)])]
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
            rf"{_DRESS}(?:[,.…]*\s*(?:or|and|but)\b|[,;|–-]|/(?!\d)){_DRESS}"
            rf"(?:{spelt})(?:{_CLOSE}|\s+or\b)"
        )
        answer = rf"{label}(?!{another})(?={_CLOSE})"
        self._mention = re.compile(label + _SCALE, re.IGNORECASE)
        lead = rf"\w+{_DRESS}:|(?:based on|according to) [\w ]{{1,50}},"
        self._opening = re.compile(rf"{_DRESS}(?:(?:{lead}){_DRESS})??{answer}", re.IGNORECASE)
        self._bold = re.compile(rf"\*\*{label}{_SCALE}[.!]?\*\*(?!\s*:)", re.IGNORECASE)
        self._phrase = re.compile(
            rf"{_DRESS}(?:(?:{_ADVERBS}) )*{label}(?: (?:sentiment|review|issue))?{_DRESS}\.?",
            re.IGNORECASE,
        )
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
        place = self.whole(text)
        if place is None:
            place = self._stated(text, cut_short)
        if place is not None and cut_short and _plain(text).endswith(begun := self._plain[place]):
            return None if sum(one.startswith(begun) for one in self._plain) > 1 else place
        return place

    def _stated(self, text: str, cut_short: bool) -> int | None:
        heading = _HEADING.match(text)
        if heading and not (self._named(heading[0]) or self._declared.search(text)):
            text = text[heading.end() :]
        declared = [one for one in self._declared.finditer(text) if not _is_doubted(one)]
        if final := [one for one in declared if one["final"]]:
            return self.whole(final[-1]["label"])
        sentences = [one for one in _SENTENCE_END.split(text) if _plain(one)]
        if not sentences:
            return None
        if cut_short:  # Anything later may be a step of its reasoning.
            first_end = text.index(sentences[0]) + len(sentences[0])
            declared = [one for one in declared if one.start() < first_end]
        stated = [self.whole(one["label"]) for one in declared]
        first, *rest = map(self._opening.match, text.splitlines())
        heads = {self.whole(one["label"]) for one in (first, *rest) if one}
        # A list, such as "1. ... 2. ..." or "Billing: ... Technical: ...", chooses nothing.
        if len(heads) > 1 or _REFUSAL.search(text) or (not first and _OFF_THE_LIST.match(text)):
            return _agreed(stated)
        if first and not _LIST_START.match(text):
            stated += heads
            if later := self._concluded.search(sentences[0]):  # As in "No, it's yes".
                stated.append(self.whole(later["label"]))
        if not cut_short:
            stated += self._endings(sentences[-1])
            stated = stated or self._stressed(text, sentences) or self._asserted(text, sentences)
        if stated and (turn := _SECOND_THOUGHT.search(text)):
            afterwards = self._named(text[turn.end() :])
            if afterwards and afterwards[-1] != stated[-1]:
                return None
        return _agreed(stated)

    def _endings(self, last: str) -> list[int | None]:
        if (place := self.whole(last)) is not None:
            return [place]
        found = self._concluded.search(last)
        alone = len(set(self._named(last))) == 1
        return [self.whole(found["label"])] if found and alone and not _is_doubted(found) else []

    def _stressed(self, text: str, sentences: list[str]) -> list[int | None]:
        """As in "The review is **positive**. Its one negative remark is mild."."""
        bold = [self.whole(one["label"]) for one in self._bold.finditer(text)]
        ends = (one for one in (sentences[0], sentences[-1]) if self._bold.search(one))
        plain = any(self._asserts(one) and len(set(self._named(one))) == 1 for one in ends)
        return bold if plain else []

    def _asserted(self, text: str, sentences: list[str]) -> list[int | None]:
        """As in "This is a billing issue.", where no other label is named."""
        if (place := _agreed(self._named(text))) is None:
            return []
        name = self._plain[place]
        if name in _EVERYDAY or len(name) < 2 or not any(map(str.isalpha, name)):
            return []
        ends = (sentences[0], sentences[-1])
        plain = self._phrase.fullmatch(sentences[0]) or any(map(self._asserts, ends))
        return [place] if plain and not self._is_hedged(text) else []

    def _asserts(self, sentence: str) -> bool:
        led = (_ASSERTS.search(sentence[: one.start()]) for one in self._mention.finditer(sentence))
        return any(led) and not self._is_hedged(sentence)

    def _is_hedged(self, text: str) -> bool:
        rest = self._mention.sub("", text)
        return bool(_DOUBT.search(rest) or _CONTRAST.search(rest))

    def _named(self, text: str) -> list[int | None]:
        return [self.whole(one["label"]) for one in self._mention.finditer(text)]


_reader = lru_cache(256)(_Reader)


def _agreed(places: Iterable[int | None]) -> int | None:
    distinct = set(places)
    return distinct.pop() if len(distinct) == 1 else None


def _is_doubted(found: re.Match[str]) -> bool:
    """By what its own sentence says before it."""
    before = found.string[max(found.start() - 200, 0) : found.start()]
    clause = re.split(r"[.!?\n;]|,\s*(?:so|thus|hence|therefore|but)\b", before + found[0][:3])[-1]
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


def _answers(document: dict[str, Any]) -> list[Any]:
    """Where a field is named as the answer, no other counts."""
    named = [one for key, one in document.items() if re.fullmatch(_NAMES, key, re.IGNORECASE)]
    return named or list(document.values())


def _leaves(content: Any) -> Iterator[Any]:
    if isinstance(content, dict | list):
        for one in content.values() if isinstance(content, dict) else content:
            yield from _leaves(one)
    else:
        yield content
