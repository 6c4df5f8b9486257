"""Segments, which get attributions, and variants, which get scored."""

from dataclasses import dataclass
from typing import TypeAlias

#: `count` is the number of the role's segments in the row, and `item` a place in a list.
#: Released scores have nothing from `start` on. Where a segment has a `block`, that column follows.
SEGMENT_COLUMNS = {
    "row": "int64",
    "role": "string",
    "ordinal": "int64",
    "count": "int64",
    "start": "Int64",
    "end": "Int64",
    "text": "string",
    "turn": "Int64",
    "field": "string",
    "item": "Int64",
}


@dataclass(frozen=True)
class Segment:
    """The span [start, end) of the message at `turn`, and the template's field that filled it.

    `block` names what it lies in: a document's id, a tag, a heading, a JSON key or a tool.
    """

    turn: int
    start: int
    end: int
    field: str | None = None
    block: str | None = None


@dataclass(frozen=True)
class Edit:
    """The span [start, end) of one message, and the text that takes its place.

    `turn` is the message's index in the conversation. None means the last message of `role`.
    With `drops_turn` the whole message is deleted, and the span only says where its text stood.
    """

    role: str
    start: int
    end: int
    replacement: str = ""
    turn: int | None = None
    drops_turn: bool = False


#: A conversation as it stands, under one edit, or under several that do not overlap.
Variant: TypeAlias = Edit | tuple[Edit, ...] | None


def variant_edits(variant: Variant) -> tuple[Edit, ...]:
    if variant is None:
        return ()
    return (variant,) if isinstance(variant, Edit) else variant
