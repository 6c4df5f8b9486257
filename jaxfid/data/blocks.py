"""A text cut along its own structure: tags, Markdown sections, numbered documents and JSON.

`blocks` gives each document or value whole. `statements` goes on into them, down to sentences, and
leaves their tags and ids standing. Under both, JSON is still JSON after any set of deletions.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxfid.data.json_values import Value, json_values
from jaxfid.data.prose import Span
from jaxfid.data.sentences import SHORT, blanked, cut_further, json_cuts, sentences
from jaxfid.data.tables import MAX_NESTING


@dataclass(frozen=True)
class Part:
    """It unpacks as `start, end`. `label` is the nearest tag, heading or key around it."""

    start: int
    end: int
    document: str | None = None
    label: str | None = None

    def __iter__(self) -> Iterator[int]:
        return iter((self.start, self.end))


def blocks(text: str) -> list[Part]:
    """Tagged blocks, sections and JSON values, and the paragraphs between them."""
    return list(_Cutter(language=None).parts(text))


def statements(text: str, language: str = "en") -> list[Part]:
    """Sentences, and the values of JSON that are no prose."""
    return list(_Cutter(language).parts(text))


def descriptions(definition: str, split: Callable[[str], Iterable[Span | Part]]) -> Iterator[Span]:
    """The segments of a tool's descriptions. Its name and types stay, so that it can be called."""
    for value in next(json_values(definition)).descendants():
        if value.key == "description" and value.is_string:
            string, places = value.decoded(definition)
            yield from ((places[start], places[end]) for start, end in split(string))


def _within(
    parts: Iterable[Part], offset: int, document: str | None = None, label: str | None = None
) -> Iterator[Part]:
    for part in parts:
        names = part.document or document, part.label or label
        yield Part(offset + part.start, offset + part.end, *names)


# Tags

_TAG = re.compile(r"<(/?)([A-Za-z][\w:.-]*+)(\s[^<>]*+)?(?<!/)>")
_ATTRIBUTE = re.compile(r"""\s([\w-]++)=(?:"([^"]*+)"|'([^']*+)'|(\S++))""")
_WITHIN_SENTENCES = {
    "a",
    "b",
    "i",
    "u",
    "em",
    "strong",
    "code",
    "span",
    "sub",
    "sup",
    "cite",
    "mark",
}
#: What identifies a document is never deleted from it. Failing that, others can name it.
_IDS = ("id", "_id", "doc_id", "docid", "document_id", "chunk_id", "source_id", "file_id")
_NAMES = (*_IDS, "source", "path", "filename", "url", "title", "name", "index")


class _Element(NamedTuple):
    """Its content is [body, closing)."""

    tag: str
    attributes: str
    start: int
    body: int
    closing: int
    end: int


def _elements(text: str) -> list[_Element]:
    """The outermost pairs of tags, apart from those that only mark up or mention something."""
    elements: list[_Element] = []
    opened: list[re.Match[str]] = []
    counts = Counter[str]()
    for tag in _TAG.finditer(text):
        if not tag[1]:
            opened.append(tag)
            counts[tag[2]] += 1
        elif counts[tag[2]]:
            while (opening := opened.pop())[2] != tag[2]:
                counts[opening[2]] -= 1
            counts[tag[2]] -= 1
            is_mention = not opening[3] and _is_inline(text, opening.start(), tag.end())
            if tag[2] not in _WITHIN_SENTENCES and not is_mention:
                while elements and elements[-1].start > opening.start():
                    elements.pop()
                elements.append(_Element(tag[2], opening[3] or "", *opening.span(), *tag.span()))
    return elements


def _is_inline(text: str, start: int, end: int) -> bool:
    """Whether a short stretch carries a sentence on."""
    follows_a_word = re.search(r"\w [(`]?\Z", text[max(start - 3, 0) : start])
    return bool(follows_a_word) and end - start <= SHORT and "\n" not in text[start:end]


def _document_name(fields: Iterable[tuple[str | None, str]]) -> str | None:
    names = {key.lower(): text.strip() for key, text in fields if key and len(text) <= SHORT}
    return next((names[key] for key in _NAMES if names.get(key)), None)


# Sections

#: Code in a fence, which is passed over; a heading; or a document's number, as in `[3] Paint is`.
_SECTION = re.compile(
    r"^ *+```.*+\n(?:(?! *+```).*+\n)*+.*|^#{1,6} ++(?P<heading>.++)"
    r"|^(?:\[(?P<id>[\w./-]{0,40}?\d[\w.-]{0,20}+)\]:?"
    r"|(?P<title>(?:Document|Source|Passage) \d++):)[ \n]++(?=\S)",
    re.MULTILINE,
)
_PARAGRAPH = re.compile(
    r"(?:^ *+```.*+\n(?:(?! *+```).*+\n)*+.*+\n?|^[^\S\n]*+\S.*+\n?)++", re.MULTILINE
)
#: Tags, fences and rules say nothing by themselves.
_SCAFFOLD = re.compile(r"(?:\s|</?\w[^<>]*+(?<!/)>|<\w++ ?/>|```\w*+|[-=_*|:,.#])*+")
#: Wrapping does not explain the break after a line as short as this.
_SHORT_LINE = re.compile(r"^.{1,50}\n", re.MULTILINE)


def _sections(text: str) -> Iterator[tuple[Part, int]]:
    """Each with the offset past its number. They cover the text."""
    marks = [mark for mark in _SECTION.finditer(text) if mark.lastgroup]
    starts = [*(mark.start() for mark in marks), len(text)]
    yield Part(0, starts[0]), 0
    for mark, following in zip(marks, starts[1:], strict=True):
        if mark["heading"]:
            yield Part(mark.start(), following, label=mark["heading"].strip("# ")), mark.start()
            continue
        # The last of a list of documents ends with its paragraph, since the question comes next.
        end = following
        if mark is marks[-1] and (blank := text.find("\n\n", mark.end())) >= 0:
            end = blank + 1
        yield Part(mark.start(), end, mark["id"] or mark["title"]), mark.end()
        yield Part(end, following), end


# The cutting


@dataclass(frozen=True)
class _Cutter:
    """With no `language` in which to find sentences, blocks stay whole."""

    language: str | None
    depth: int = 0

    @property
    def _deeper(self) -> "_Cutter":
        return replace(self, depth=self.depth + 1)

    def parts(self, text: str) -> Iterator[Part]:
        """Tags come first, then sections, JSON and prose. What JSON's strings hold is hidden."""
        if self.depth > MAX_NESTING:
            yield from self._prose(text)
            return
        plain = blanked(text, [(value.start, value.end) for value in json_values(text)])
        elements, done = _elements(plain), 0
        tags = Counter(element.tag for element in elements)
        for element in elements:
            gap = slice(done, element.start)
            yield from _within(self._untagged(text[gap], plain[gap]), done)
            yield from self._tagged(text, element, is_one_of_several=tags[element.tag] > 1)
            done = element.end
        yield from _within(self._untagged(text[done:], plain[done:]), done)

    def _tagged(self, text: str, element: _Element, is_one_of_several: bool) -> Iterator[Part]:
        content = text[element.body : element.closing]
        children = [
            (child.tag, content[child.body : child.closing]) for child in _elements(content)
        ]
        attributes = [
            (key, "".join(texts)) for key, *texts in _ATTRIBUTE.findall(element.attributes)
        ]
        is_list = len(dict(children)) < len(children)
        document = _document_name([*([] if is_list else children), *attributes])
        inner = list(self._deeper.parts(content))
        if self.language:
            kept = (*_IDS, "source") if len(children) > 1 and not is_list else ()
            inner = [part for part in inner if part.label not in kept or _is_long(part)]
        elif is_one_of_several or not any(
            part.document or (part.label and not document) for part in inner
        ):
            end = element.end + text.startswith("\n", element.end)
            yield Part(element.start, end, document, element.tag)
            return
        yield from _within(inner, element.body, document, element.tag)

    def _untagged(self, text: str, plain: str) -> Iterator[Part]:
        for section, body in _sections(plain):
            is_named = section.document or section.label
            if is_named and not self.language:
                yield section
            else:
                parts = self._json_and_prose(text[body : section.end])
                yield from _within(parts, body, section.document, section.label)

    def _json_and_prose(self, text: str) -> Iterator[Part]:
        done = 0
        for value in json_values(text):
            if not _is_inline(text, value.start, value.end) or any(json_cuts(text, value, "en")):
                yield from _within(self._prose(text[done : value.start]), done)
                yield from self._inside(text, value)
                done = value.end
        yield from _within(self._prose(text[done:]), done)

    def _prose(self, text: str) -> Iterator[Part]:
        if self.language:
            breaks = [line.end() for line in _SHORT_LINE.finditer(text)]
            spans = cut_further(sentences(text, self.language), breaks, text)
        else:
            spans = [paragraph.span() for paragraph in _PARAGRAPH.finditer(text)]
        return (Part(*span) for span in spans if not _SCAFFOLD.fullmatch(text, *span))

    def _inside(self, text: str, value: Value) -> Iterator[Part]:
        """The parts of a string, a list or an object, whose own quotes or brackets stay."""
        if value.is_string:
            string, places = value.decoded(text)
            for part in self._deeper.parts(string):
                yield replace(part, start=places[part.start], end=places[part.end])
        else:
            yield from _within(self._children(text, value), 0, _record_name(text, value))

    def _children(self, text: str, value: Value) -> Iterator[Part]:
        """One child stays, though it may be emptied. Each other goes with the comma on its side."""
        children = value.children
        ids = {at for at, child in enumerate(children) if _is_id(child) and len(children) > 1}
        opened = {at for at, child in enumerate(children) if self._opens(text, child)}
        can_be_emptied = (at for at, child in enumerate(children) if child.kind in "\"'[{")
        if (anchor := min(ids | opened, default=next(can_be_emptied, None))) is None:
            yield from _content(value)
            return
        for at, child in enumerate(children):
            if at in ids:
                continue
            if at in opened:
                parts: Iterable[Part] = self._inside(text, child)
            elif at == anchor:
                parts = _content(child)
            elif at < anchor:
                parts = [Part(child.lead, children[at + 1].lead)]
            else:
                parts = [Part(children[at - 1].end, child.end)]
            yield from _within(
                parts, 0, _record_name(text, child), child.key or value.key or "item"
            )

    def _opens(self, text: str, value: Value) -> bool:
        """Whether a value is cut further, in place of being one part."""
        if not self.language:
            is_list = value.kind == "[" and any(item.kind in "\"'{" for item in value.children)
            holds_a_list = any(self._opens(text, child) for child in value.children)
            return value.key is not None and (is_list or holds_a_list)
        if value.is_string:
            string = value.decoded(text)[0]
            return value.length > SHORT or bool(_SEVERAL_SENTENCES.search(string))
        return value.length > SHORT or any(
            _is_id(child) or child.children or self._opens(text, child) for child in value.children
        )


# JSON

_SEVERAL_SENTENCES = re.compile(r"(?:[.!?]\W{0,3}\s|[\n。！？])\s*+\S|</\w|[{\[]\s*+[\"']")


def _content(value: Value) -> list[Part]:
    return [Part(value.start + 1, value.end - 1)] if value.length > len("{}") else []


def _is_id(value: Value) -> bool:
    return (value.key or "").lower() in _IDS and not value.children and value.length <= SHORT


def _is_long(part: Part) -> bool:
    return part.end - part.start > SHORT


def _record_name(text: str, value: Value) -> str | None:
    return _document_name(
        (child.key, child.decoded(text)[0] if child.is_string else text[child.start : child.end])
        for child in value.children
        if (child.key or "").lower() in _NAMES and not child.children
    )
