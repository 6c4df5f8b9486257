"""Deleting items so that a list reads as if it had never held them."""

from dataclasses import replace

from jaxfid.core import Conversation, Edit, Segment, Variant, edits_of
from jaxfid.data.templates import Fields


def item_of(segment: Segment, fields: Fields) -> int | None:
    """The place in its list of the item that holds the most of a segment."""
    place, most = None, 0
    for field in fields.get(segment.turn, ()):
        for index, item in enumerate(field.inner):
            if (overlap := item.overlap(segment.start, segment.end)) > most:
                place, most = index, overlap
    return place


def with_separators(variant: Variant, prompt: Conversation, fields: Fields) -> Variant:
    """An item goes with the separator after it, or with the one before if no later item stays."""
    edits = edits_of(variant)
    deleted = {(prompt.turn_of(one), one.start): one for one in edits if not one.replacement}
    widened: dict[Edit, Edit] = {}
    for turn, own in fields.items():
        for items in (field.inner for field in own):
            gone = [
                deleted.get((turn, item.start)) if item.end > item.start else None for item in items
            ]
            last_kept = max((at for at, edit in enumerate(gone) if edit is None), default=-1)
            for at, edit in enumerate(gone):
                if edit and at < last_kept:
                    widened[edit] = replace(edit, end=items[at + 1].start)
                elif edit and at:
                    widened[edit] = replace(edit, start=items[at - 1].end)
    edits = tuple(widened.get(one, one) for one in edits)
    return edits[0] if isinstance(variant, Edit) else edits
