"""What a template writes around the messages, learnt by rendering it once around stand-ins."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxfid.core import Message, ToolCall
from jaxfid.scorers.local.rendered import Piece, Rendered, escaped

#: A stand-in's padding shows whether a template trims, and its quote whether it escapes.
_PAD = "\t "
_MARKED = re.compile(r'(\t |\\t )?\U000f0000(\\?)"(\d+)\U000f0001(\t |\\t )?')
#: Control tokens start with one of these.
_MAY_CONTROL = re.compile(r"[<\[]")

#: All that a frame depends on: each message's fields, with None for a text that is not blank.
#: Templates treat blank messages specially, so those are rendered as they are.
Shape = tuple[tuple[str, str | None, tuple[ToolCall, ...], str | None, str | None], ...]


def mark(number: int) -> str:
    return f'\U000f0000"{number}\U000f0001'


def shape_of(messages: Sequence[Message]) -> Shape:
    return tuple(
        (m.role, None if m.text.strip() else m.text, m.tool_calls, m.tool_call_id, m.name)
        for m in messages
    )


class Gap(NamedTuple):
    """Where a template puts a turn's text, or else a `fixed` text, and what it writes next."""

    turn: int | None
    fixed: str
    trims_start: bool
    trims_end: bool
    escapes: bool
    following: str


@dataclass
class Frame:
    opening: str
    gaps: tuple[Gap, ...]
    #: Whether it has given the template's own text for real messages.
    proven: bool = False

    def filled(self, messages: Sequence[Message]) -> Rendered:
        parts, pieces, start = [self.opening], [], len(self.opening)
        for gap in self.gaps:
            whole = gap.fixed if gap.turn is None else messages[gap.turn].text
            own = whole.lstrip() if gap.trims_start else whole
            first = len(whole) - len(own)
            own = own.rstrip() if gap.trims_end else own
            shown = escaped(own) if gap.escapes else own
            end = start + len(shown)
            pieces.append(Piece(start, end, gap.turn, first, own if gap.escapes else None))
            parts += (shown, gap.following)
            start = end + len(gap.following)
        return Rendered("".join(parts), tuple(pieces))


def frame_of(shape: Shape, write: Callable[[Sequence[Message]], str]) -> Frame:
    """Names and arguments that could spell a control token get gaps too, and so stay text."""
    fixed: dict[int, str] = {}

    def guarded(value: Any) -> Any:
        if isinstance(value, dict):
            return {guarded(key): guarded(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(guarded, value))
        if not (isinstance(value, str) and _MAY_CONTROL.search(value)):
            return value
        number = next((n for n, text in fixed.items() if text == value), len(shape) + len(fixed))
        fixed[number] = value
        return _PAD + mark(number) + _PAD

    def guarded_call(call: ToolCall) -> ToolCall:
        given = arguments_of(call)
        if (safe := guarded(given)) == given:
            arguments = call.arguments
        else:
            arguments = safe if isinstance(safe, str) else json.dumps(safe, ensure_ascii=False)
        return ToolCall(guarded(call.id), guarded(call.name), arguments)

    stand_ins = [
        Message(
            role,
            _PAD + mark(turn) + _PAD if blank is None else blank,
            tuple(map(guarded_call, calls)),
            guarded(call_id),
            guarded(name),
        )
        for turn, (role, blank, calls, call_id, name) in enumerate(shape)
    ]
    text = write(stand_ins)
    marks = list(_MARKED.finditer(text))
    starts = [*(found.start() for found in marks), len(text)]
    gaps = []
    for found, end in zip(marks, starts[1:], strict=True):
        number, following = int(found[3]), text[found.end() : end]
        turn = None if number in fixed else number
        trims = (not found[1], not found[4])
        gaps.append(Gap(turn, fixed.get(number, ""), *trims, bool(found[2]), following))
    return Frame(text[: starts[0]], tuple(gaps))


def arguments_of(call: ToolCall) -> dict[str, Any] | str:
    """Templates take an object. What a model once wrote need not be one, and then stays text."""
    try:
        parsed = json.loads(call.arguments)
    except ValueError:
        return call.arguments
    return parsed if isinstance(parsed, dict) else call.arguments
