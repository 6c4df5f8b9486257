"""The labels' probabilities, from the tokens that are listed along one reply.

The reply is a path, and each other listed token is a branch that ends after one step. A label gets
the branches that spell it, and those that spell whole words with which no other label starts. A
shared start, or a part of a word, settles nothing. Texts are UTF-8, as a token may cut a letter.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

#: Words that may as well begin a sentence about any label: "The answer is", "I would say".
_OPENERS = re.compile(
    rb"[ _]*(?:an?|the|this|that|these|there|here|it|its|i|we|you|my|as|in|to|of|on|for|if|so"
    rb"|based|given|sorry|sure|please|let)[ ']",
    re.IGNORECASE,
)
#: A label is missing if, within some word, its undecided branches hold this share of the others'.
_MOST_DOUBT = 0.25


class Fork(NamedTuple):
    """One position of the reply. All numbers are probabilities, given the path so far."""

    #: None where the path can be followed no further.
    written: bytes | None
    #: The written token is among them.
    listed: Mapping[bytes, float]
    #: A bound on any token that is not.
    floor: float


@dataclass
class Share:
    """What one label has of the reply's probability."""

    #: By spelling.
    settled: dict[bytes, float] = field(default_factory=dict)
    #: By the text of each branch that may or may not lead to the label.
    undecided: dict[bytes, float] = field(default_factory=dict)
    doubted: bool = False
    #: A bound on a token that would lead to the label, and is not listed.
    unlisted: float = 0.0
    #: Where the path made a start of this label alone: its probability, and the label's after it.
    started: float = 0.0
    finished: float = 0.0

    @property
    def known(self) -> bool:
        return sum(self.settled.values()) > 0 and not self.doubted

    @property
    def bound(self) -> float:
        return sum(self.settled.values()) + sum(self.undecided.values()) + self.unlisted


@dataclass(frozen=True)
class Label:
    spellings: Collection[bytes]
    #: The spellings of all other labels.
    rivals: Collection[bytes]
    #: The spellings are only the label's start, so a word may go on after them.
    is_stem: bool = False

    def share(self, forks: Sequence[Fork]) -> Share:
        share, said, reached = Share(), b"", 1.0
        # Since the last whole word: what the label was given, and what it may have had besides.
        given = doubt = 0.0
        for fork in forks:
            branches = {said + token: reached * p for token, p in fork.listed.items()}
            path = None if fork.written is None else said + fork.written
            # An earlier position's bound counts for as long as its word is in doubt.
            share.unlisted = max(reached * fork.floor, share.unlisted if doubt else 0.0)
            settled, undecided = self._divide(share, branches, path)
            given, doubt = given + settled, doubt + undecided
            if path is None or self._spelt(path, branches) or self._begun(path) is None:
                share.doubted |= doubt > _MOST_DOUBT * given
                return share
            if _is_blank(path) or self._ends_own_word(path):
                share.doubted |= doubt > _MOST_DOUBT * (given + branches[path])
                given = doubt = 0.0
            elif not self._is_superseded(path, branches):
                # A schema can force a word out in pieces, where its own token is merely unlisted.
                doubt += reached * fork.floor
            said, reached = path, branches[path]
            if not share.started and self._singles_out(said):
                share.started = reached
        if not _is_blank(said):
            share.undecided[said], share.doubted = reached, True
        return share

    def _divide(
        self, share: Share, branches: Mapping[bytes, float], path: bytes | None
    ) -> tuple[float, float]:
        """Adds the branches that end here to the share. Returns the settled and the undecided."""
        settled = undecided = 0.0
        for text, probability in branches.items():
            if (spelling := self._spelt(text, branches)) is None:
                if (spelling := self._begun(text)) is None or text == path:
                    continue
                if _is_blank(text) or self._is_superseded(text, branches):
                    continue
                if not self._singles_out(text):
                    share.undecided[text] = probability
                    undecided += probability
                    continue
            share.settled[spelling] = share.settled.get(spelling, 0) + probability
            settled += probability
        if share.started:
            share.finished += settled
        return settled, undecided

    def _spelt(self, text: bytes, branches: Collection[bytes]) -> bytes | None:
        """The spelling that `text` holds whole, unless it is or may become a longer label."""
        for spelling in self.spellings:
            if text.startswith(spelling) and (self.is_stem or _ends_word(text, len(spelling))):
                longer = (one for one in self.rivals if one.startswith(spelling))
                if not any(_may_become(text, one, branches) for one in longer):
                    return spelling
        return None

    def _begun(self, text: bytes) -> bytes | None:
        return next((one for one in self.spellings if one.startswith(text)), None)

    def _singles_out(self, text: bytes) -> bool:
        if _is_blank(text) or any(one.startswith(text) for one in self.rivals):
            return False
        begun = (one for one in self.spellings if one.startswith(text))
        opens = any(_OPENERS.fullmatch(one[: len(text) + 1]) for one in begun)
        return self._ends_own_word(text) and not opens

    def _ends_own_word(self, text: bytes) -> bool:
        begun = (one for one in self.spellings if one.startswith(text))
        return not text.endswith(b" ") and any(_ends_word(one, len(text)) for one in begun)

    def _is_superseded(self, text: bytes, branches: Collection[bytes]) -> bool:
        """A model that has a token for a whole word does not write that word in pieces."""
        longer = (one for one in branches if one != text and one.startswith(text))
        return not self._ends_own_word(text) and any(map(self._ends_own_word, longer))


def _may_become(text: bytes, longer: bytes, branches: Collection[bytes]) -> bool:
    if text.startswith(longer):
        return _ends_word(text, len(longer))
    if not longer.startswith(text) or longer in branches:
        return False
    # "No" is not how "Not" is begun, but many models write "10" as "1" and "0".
    return not longer[len(text) - 1 : len(text) + 1].isalpha()


def _ends_word(text: bytes, at: int) -> bool:
    if at >= len(text):
        return True
    if text[at] & 0xC0 == 0x80:  # Within a letter.
        return False
    before, after = text[:at].decode(errors="replace"), text[at:].decode(errors="replace")
    return not (before[-1:].isalnum() and after[:1].isalnum())


def _is_blank(text: bytes) -> bool:
    return not text.strip(b" _")
