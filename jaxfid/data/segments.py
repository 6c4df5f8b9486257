"""Segments: the spans of a prompt that get attributions.

The ablation's scope and fields choose *regions* of the messages, and a *segmenter* cuts each.
"""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from jaxfid.config.settings import AblationSettings
from jaxfid.core import Conversation, Message, Note, Segment
from jaxfid.core.conversation import DEFINITION, SYSTEM_ROLES
from jaxfid.core.errors import JaxfidError, counted, listed, unknown
from jaxfid.data.blocks import Part, blocks, descriptions, statements
from jaxfid.data.earlier import EARLIER_SENTENCES
from jaxfid.data.prose import Span, cut_at
from jaxfid.data.rows import log_field
from jaxfid.data.sentences import sentences
from jaxfid.data.tables import normalised
from jaxfid.data.tasks import Task
from jaxfid.data.templates import Field, Fields

#: A text in, ordered and disjoint spans out.
Segmenter = Callable[[str], Iterable[Span | Part]]
#: Units that are parts of a prompt as it was put together, and are not cut any further.
STRUCTURAL_UNITS = ("turn", "field", "item")
MAX_SEGMENTS = 50_000

# Segmenters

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
    return [(start, end) for start, end in cut_at(text, ends) if not text[start:end].isspace()]


def whole(text: str) -> list[Span]:
    return [(0, len(text))] if text.strip() else []


def published_words(text: str) -> list[Span]:
    """The words of the released scores: punctuation between words is never removed."""
    return [match.span() for match in _PUBLISHED_WORD.finditer(text)]


def published_sentences(text: str) -> list[Span]:
    """The sentences of the released scores: each runs through its terminator."""
    terminators = _PUBLISHED_TERMINATORS.finditer(text)
    return cut_at(text, (match.end() for match in terminators if match[1] and match.start() > 0))


def segmenter_for(ablation: AblationSettings) -> Segmenter:
    if ablation.unit == "none":
        return lambda text: []
    if ablation.unit in STRUCTURAL_UNITS:
        return whole
    if ablation.unit == "line":
        return lines
    if ablation.unit == "block":
        return blocks
    if ablation.unit == "auto":
        return partial(statements, language=ablation.language)
    if ablation.rules == "published":
        return published_words if ablation.unit == "word" else published_sentences
    if ablation.unit == "word":
        return words
    return partial(EARLIER_SENTENCES.get(ablation.rules, sentences), language=ablation.language)


def response_sentences(text: str, ablation: AblationSettings) -> list[Span]:
    """They leave no gap, so that each token belongs to one. Responses came with version 1.1.0."""
    split = EARLIER_SENTENCES["v1.1"] if ablation.rules in EARLIER_SENTENCES else sentences
    return cut_at(text, [start for start, _ in split(text, ablation.language)[1:]])


def _turn_spans(turn: Message, split: Segmenter) -> list[Span | Part]:
    """A tool's definition is one block, or else only its descriptions are cut."""
    if turn.role != DEFINITION:
        return list(split(turn.text))
    return list(whole(turn.text) if split in (whole, blocks) else descriptions(turn.text, split))


# Regions

_LACKING = {
    "system": "a system prompt: set task.system",
    "assistant": "the assistant's turns: set task.turns, task.prefill or task.reasoning",
    "tool": "conversations with tool results: set task.messages",
    DEFINITION: "logged requests that define tools: set task.messages",
}


def in_scope(role: str, scope: str) -> bool:
    if scope == "system":
        return role in SYSTEM_ROLES
    return scope.removeprefix("last_") in (role, "all")


def _turns_in(prompt: Conversation, scope: str) -> list[int]:
    """Indices into `prompt.turns`."""
    turns = [turn for turn, message in enumerate(prompt.turns) if in_scope(message.role, scope)]
    return turns[-1:] if scope == "last_user" else turns


def _turn_regions(prompt: Conversation, turn: int, unit: str) -> list[Segment]:
    """Its text, and then its calls' arguments, under the units that leave those valid JSON."""
    message = (prompt.messages if turn < len(prompt.messages) else prompt.turns)[turn]
    tool = message.name if message.role == DEFINITION else None
    regions = [Segment(turn, 0, len(message.text), block=tool)]
    for call, start, end in message.argument_spans() if unit in ("block", "auto") else ():
        if re.search(r"\w", call.arguments):
            regions.append(Segment(turn, start, end, block=call.name))
    return regions


def prompt_segments(prompt: Conversation, ablation: AblationSettings) -> Iterator[Segment]:
    """Of a conversation that belongs to no task."""
    for turn in _turns_in(prompt, ablation.scope):
        role, text = prompt.turns[turn]
        for region in _turn_regions(prompt, turn, ablation.unit):
            part = Message(role, text[region.start : region.end])
            for start, end in _turn_spans(part, segmenter_for(ablation)):
                yield Segment(turn, region.start + start, region.start + end)


def _regions(task: Task, row: int, ablation: AblationSettings) -> Iterator[Segment]:
    """In the order of the text. No segment runs out of its region."""
    prompt, chosen = task.prompts[row], [normalised(name) for name in ablation.fields]
    for turn in _turns_in(prompt, ablation.scope):
        text, *arguments = _turn_regions(prompt, turn, ablation.unit)
        fields = task.fields.get(row, {}).get(turn, ())
        if turn == len(prompt.messages) and task.settings.has_reasoning:
            text = Segment(turn, 0, prompt.reasoning_end)  # What follows only cues the label.
        if chosen or ablation.unit in ("field", "item"):
            for part in _parts(fields, chosen, ablation.unit, log_field(task.settings)):
                if ablation.unit != "turn" or (part.start, part.end) == (0, text.end):
                    yield Segment(turn, part.start, min(part.end, text.end), part.name)
        else:
            yield text
        # A message with calls is all of one field, or of none.
        field = fields[0].name if fields else None
        if not chosen or (field and _is_chosen(field, chosen)):
            yield from (replace(region, field=field) for region in arguments)


def check_regions(task: Task, ablation: AblationSettings) -> None:
    """Refuses settings that leave nothing to edit in any row, or that name an absent field."""
    scope, unit = ablation.scope, ablation.unit
    awaited = ["reasoning"] if "reasoning" in task.to_write else []
    may_come = bool(awaited) and in_scope("assistant", scope)
    has_turns = any(
        region.end
        for prompt in task.prompts.values()
        for turn in _turns_in(prompt, scope)
        for region in _turn_regions(prompt, turn, unit)
    )
    if scope in _LACKING and not (has_turns or may_come):
        raise JaxfidError(f"ablation.scope={scope} needs {_LACKING[scope]}.")
    if unit == "none" or not (ablation.fields or unit in ("field", "item")):
        return
    roles = _roles_by_field(task) | {name: {"assistant"} for name in awaited}
    for name in ablation.fields:
        matches = [match for match in roles if _is_chosen(match, [normalised(name)])]
        if not matches:
            raise JaxfidError(f"ablation.fields: {unknown('field', name, roles)}")
        where = sorted(set().union(*(roles[match] for match in matches)))
        if not any(in_scope(role, scope) for role in where):
            raise JaxfidError(
                f"ablation.fields names {name}, which lies outside ablation.scope={scope}, in the "
                f"{listed(where)} turns. Set ablation.scope=all."
            )
    if not (may_come or any(any(_regions(task, row, ablation)) for row in task.prompts)):
        among = f" of ablation.fields=[{','.join(ablation.fields)}]" if ablation.fields else ""
        raise JaxfidError(
            f"No whole {unit}{among} lies in ablation.scope={scope}. A field is what one "
            "{column} filled in, an item is one element of a list, and a turn is a message: set "
            "ablation.unit or ablation.scope to match."
        )


def _parts(
    fields: Sequence[Field], chosen: Sequence[str], unit: str, log: str | None
) -> Iterator[Field]:
    for field in fields:
        if unit == "field" and field.name == log:
            continue
        if not chosen or _is_chosen(field.name, chosen):
            if unit == "item" or (field.inner and unit not in ("field", "turn")):
                yield from field.inner
            else:
                yield field
        elif unit != "item":
            yield from (part for part in _item_fields(field) if _is_chosen(part.name, chosen))


def _item_fields(field: Field) -> list[Field]:
    """What the items' own template filled in, under such names as `docs.text`."""
    parts = (part for item in field.inner for part in item.inner)
    return [part._replace(name=f"{field.name}.{part.name}") for part in parts]


def _is_chosen(name: str, chosen: Sequence[str]) -> bool:
    """`options` stands for `{options.0}` too."""
    name = normalised(name)
    return any(name == choice or name.startswith(f"{choice}.") for choice in chosen)


def _roles_by_field(task: Task) -> dict[str, set[str]]:
    roles: dict[str, set[str]] = {}
    for row, prompt in task.prompts.items():
        for turn, message in enumerate(prompt.turns):
            for field in task.fields.get(row, {}).get(turn, ()):
                for part in (field, *_item_fields(field)):
                    roles.setdefault(part.name, set()).add(message.role)
    return roles


# The segments of a task


class TaskSegment(NamedTuple):
    """The `ordinal`-th of the `among` that its role has in the row."""

    row: int
    ordinal: int
    among: int
    segment: Segment


def sampled(total: int, ablation: AblationSettings) -> np.ndarray:
    """The indices of the seeded sample, in order."""
    if ablation.sample is None or ablation.sample >= total:
        return np.arange(total)
    generator = np.random.default_rng(ablation.seed)
    if ablation.rules == "published":
        return np.sort(generator.choice(total, ablation.sample, replace=False))
    # Each pair keeps its draw when rows are added, so a larger limit picks no new old pair.
    return np.sort(np.argsort(generator.random(total))[: ablation.sample])


def task_segments(task: Task, ablation: AblationSettings, split: Segmenter) -> list[TaskSegment]:
    """The sampled segments, in the order of the text."""
    known: dict[Message, list[Span | Part]] = {}
    places = []
    counts = Counter[tuple[int, str]]()
    for row, prompt in task.prompts.items():
        for region in _regions(task, row, ablation):
            role, message = prompt.turns[region.turn]
            if (turn := Message(role, message[region.start : region.end])) not in known:
                known[turn] = _turn_spans(turn, split)
                _check_count(len(known[turn]), split, row)
                _check_spans(known[turn], turn.text, row)
            numbered = enumerate(known[turn], counts[row, role])
            places += [(row, role, ordinal, region, span) for ordinal, span in numbered]
            counts[row, role] += len(known[turn])
            _check_count(counts[row, role], split, row)
    segments = []
    for index in sampled(len(places), ablation):
        row, role, ordinal, region, span = places[index]
        start, end = (region.start + int(offset) for offset in span)
        fields = task.fields.get(row, {}).get(region.turn, ())
        field = region.field or _main_field(start, end, fields)
        block = region.block or (span.document or span.label if isinstance(span, Part) else None)
        segment = Segment(region.turn, start, end, field, block)
        segments.append(TaskSegment(row, ordinal, counts[row, role], segment))
    return segments


def _main_field(start: int, end: int, fields: Sequence[Field]) -> str | None:
    """The field that filled the most of a span; None for the template's own text."""
    most = max(fields, key=lambda field: field.overlap(start, end), default=None)
    return most.name if most and most.overlap(start, end) else None


def _check_count(count: int, split: Segmenter, row: int) -> None:
    if count > MAX_SEGMENTS:
        by_word = split in (words, published_words)
        raise JaxfidError(
            f"Row {row} has {count:,} segments; the limit is {MAX_SEGMENTS:,}. "
            f"Shorten it, or {'use ablation.unit=sentence' if by_word else 'make it several rows'}."
        )


def _check_spans(spans: list[Span | Part], text: str, row: int) -> None:
    previous_end = 0
    for span in spans:
        try:
            start, end = map(operator.index, span)
        except (TypeError, ValueError):
            raise JaxfidError(
                f"The segmenter must give (start, end) pairs of integers, and gave {span!r:.60}."
            ) from None
        if not previous_end <= start < end <= len(text):
            raise JaxfidError(
                f"The segmenter gave the span ({start}, {end}) in row {row}. Spans must be "
                "non-empty, in order, disjoint and inside the text."
            )
        previous_end = end


# Prompts that are mostly one segment, whose attributions cannot tell their parts apart

#: Thai, Lao, Burmese and Khmer put spaces between sentences and clauses, but none between words.
_SOUTHEAST_ASIAN = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_UNSPACED = re.compile(f"[{_SOUTHEAST_ASIAN}\u0f00-\u0fff\u3040-\u30ff\u3400-\u9fff]")
_CLAUSES = re.compile(rf"[{_SOUTHEAST_ASIAN}]{{6}}\s[{_SOUTHEAST_ASIAN}]{{6}}")
_ADVICE = {
    None: "Have the segmenter cut it finer.",
    "word": "Words are cut at spaces, and this text has few: use ablation.unit=sentence, or pass "
    "a segmenter= for the language in Python.",
    "sentence": "No sentence ends inside it: punctuate it, use ablation.unit=word, or pass a "
    "segmenter= for the language in Python.",
}
#: Lengths from which a segment is more than one ordinary word, or one ordinary sentence.
_UNSPACED_WORD, _LONG_WORD = 6, 60
_UNPUNCTUATED_SENTENCE, _LONG_SENTENCE = 150, 500


def coarse_notes(task: Task, segments: Iterable[TaskSegment], unit: str | None) -> list[Note]:
    """`unit` is None under the caller's own segmenter."""
    names: dict[str, None] = {}
    for row, _, _, segment in segments if unit in _ADVICE else ():
        prompt = task.prompts[row]
        text = prompt.turns[segment.turn].text[segment.start : segment.end].strip()
        if _is_long(text, unit) and _is_most(segment, prompt, task.fields.get(row, {})):
            names[task.row_name(row)] = None
    if not names:
        return []
    text = (
        f"One segment is most of the prompt's text in {counted(len(names), 'row')} of "
        f"{len(task.prompts):,} ({listed(list(names))}), so attributions say little there."
    )
    return [Note("coarse_segments", f"{text} {_ADVICE[unit]}")]


def _is_most(segment: Segment, prompt: Conversation, fields: Fields) -> bool:
    """Of the text, or of what the row filled in: a long template must not hide it."""
    if prompt.turns[segment.turn].role == DEFINITION:
        return False
    length = len(prompt.messages[segment.turn].text) if prompt.is_prompt else prompt.length
    filled = sum(span.end - span.start for spans in fields.values() for span in spans)
    covered = sum(span.overlap(segment.start, segment.end) for span in fields.get(segment.turn, ()))
    return 2 * (segment.end - segment.start) > length or 2 * covered > filled


def _is_long(text: str, unit: str | None) -> bool:
    """Whether a segment is more than its unit promises."""
    if unit is None:
        return len(text) >= _LONG_SENTENCE
    unspaced = len(_UNSPACED.findall(text))
    if unit == "word":
        return unspaced >= _UNSPACED_WORD or len(text) >= _LONG_WORD
    if _CLAUSES.search(text) and not re.search(r"[။។]", text):
        return True
    ends_in_stop = re.search(r"[.!?。！？।؟]\W{0,3}$", text[-4:])
    # A character of an unspaced script says about as much as three letters.
    return len(text) + 2 * unspaced >= (_LONG_SENTENCE if ends_in_stop else _UNPUNCTUATED_SENTENCE)
