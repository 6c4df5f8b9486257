"""Gives each token to one segment at most, so that sums over segments count none twice."""

import re

import numpy as np

from jaxfid.core import Conversation, Edit
from jaxfid.scorers.local.tokens import Encoded


class Ownership:
    """A token belongs to the span that holds its first letter or digit, or else its first mark."""

    def __init__(self, prompt: Conversation, encoded: Encoded) -> None:
        self._prompt, self._rendered = prompt, encoded.rendered
        text, offsets = encoded.rendered.text, encoded.offsets.tolist()
        self._anchors = np.array([start + anchor_in(text[start:end]) for start, end in offsets])

    def tokens_of(self, edit: Edit) -> slice:
        start, end = self._rendered.span(self._prompt.turn_of(edit), edit.start, edit.end)
        own = np.flatnonzero((start <= self._anchors) & (self._anchors < end))
        return slice(int(own[0]), int(own[-1]) + 1) if own.size else slice(0, 0)


def anchor_in(token: str) -> int:
    """Tokens such as " cold" and "-known" start before the word that they belong to."""
    found = re.search(r"[^\W_]", token) or re.search(r"\S", token)
    return found.start() if found else 0
