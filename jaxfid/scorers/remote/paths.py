"""Labels of several tokens, and labels inside JSON: read along the path of one reply.

The reply is a path, and each other listed token is a branch that ends after one step. A label gets
the branches that spell it, and those that spell whole words with which no other label starts. A
shared start, or a part of a word, settles nothing. Texts are UTF-8, as a token may cut a letter.
"""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxfid.core import Conversation, Readout
from jaxfid.core.scorer import note_on
from jaxfid.scorers.remote.client import Client
from jaxfid.scorers.remote.provider import (
    Entry,
    Json,
    NoAnswer,
    Request,
    Step,
    is_log_prob,
    parsed,
    utf8,
)
from jaxfid.scorers.remote.readers import (
    Case,
    LabelValues,
    LogProbReader,
    plain,
    unlisted_bound,
    usable_tokens,
)
from jaxfid.scorers.reply_labels import ENDS_THOUGHT, OPENS_THOUGHT
from jaxfid.signals.outputs import FINISHED, PRECEDED, UNSETTLED

_JSON_TOKENS = 256
_FEWEST_TOKENS = 16
_SHOWN = 80
#: Stands for a token that shows as nothing, such as the one that ends a reply.
_END = b"\0"
#: Words that may as well begin a sentence about any label: "The answer is", "I would say".
_OPENERS = re.compile(
    rb"[ _]*(?:an?|the|this|that|these|there|here|it|its|i|we|you|my|as|in|to|of|on|for|if|so"
    rb"|based|given|sorry|sure|please|let)[ ']",
    re.IGNORECASE,
)
#: Words that begin with "no", and are one token in any vocabulary.
_ONE_TOKEN = re.compile(rb"[ _]*no(?:t|n|ne)\b", re.IGNORECASE)
_THOUGHT = re.compile(rf"\A.*(?:{ENDS_THOUGHT})".encode(), re.DOTALL | re.IGNORECASE)
_OPEN_THOUGHT = re.compile(OPENS_THOUGHT.encode(), re.IGNORECASE)
#: A key with its colon and any opening quote ahead, another string, or a bracket.
_PIECE = re.compile(rb'("(?:[^"\\]|\\.)*+")(?:(\s*:)(?=(\s*")?))?|[{}\[\]]', re.DOTALL)
#: A label is missing if, within some word, its undecided branches hold this share of the others'.
_MOST_DOUBT = 0.25
#: No longer reply is paid for to settle this share of the probability.
_NEGLIGIBLE = 0.01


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
                longer = (rival for rival in self.rivals if rival.startswith(spelling))
                if not any(_may_become(text, rival, branches) for rival in longer):
                    return spelling
        return None

    def _begun(self, text: bytes) -> bytes | None:
        """The spelling that `text` may yet turn out to be, as "4." may be 4 beside 4.5."""
        has_point = text.endswith(b".") and text[:-1] in self.spellings
        if has_point and any(rival.startswith(text) for rival in self.rivals):
            return text[:-1]
        return next((spelling for spelling in self.spellings if spelling.startswith(text)), None)

    def _singles_out(self, text: bytes) -> bool:
        if _is_blank(text) or any(rival.startswith(text) for rival in self.rivals):
            return False
        begun = (spelling for spelling in self.spellings if spelling.startswith(text))
        opens = any(_OPENERS.fullmatch(spelling[: len(text) + 1]) for spelling in begun)
        return self._ends_own_word(text) and not opens

    def _ends_own_word(self, text: bytes) -> bool:
        begun = (spelling for spelling in self.spellings if spelling.startswith(text))
        return not text.endswith(b" ") and any(
            _ends_word(spelling, len(text)) for spelling in begun
        )

    def _is_superseded(self, text: bytes, branches: Collection[bytes]) -> bool:
        """A model that has a token for a whole word does not write that word in pieces."""
        longer = (other for other in branches if other != text and other.startswith(text))
        return not self._ends_own_word(text) and any(map(self._ends_own_word, longer))


def _may_become(text: bytes, longer: bytes, branches: Collection[bytes]) -> bool:
    if text.startswith(longer):
        return _ends_word(text, len(longer))
    if not longer.startswith(text) or longer in branches:
        return False
    if _ends_word(longer, len(text)):
        return True
    # Many models write "10" as "1" and "0", but not one that lists any number of two digits.
    if longer.strip().isdigit() and len(longer.strip()) == 2:
        return not any(re.fullmatch(re.escape(text[:-1]) + rb"\d\d+", other) for other in branches)
    has_token = any(longer.startswith(other) and len(other) > len(text) for other in branches)
    return not (has_token or _ONE_TOKEN.match(longer))


def _ends_word(text: bytes, at: int) -> bool:
    if at >= len(text):
        return True
    if text[at] & 0xC0 == 0x80:  # Within a letter.
        return False
    before, after = text[:at].decode(errors="replace"), text[at:].decode(errors="replace")
    return not (before[-1:].isalnum() and after[:1].isalnum())


def _is_blank(text: bytes) -> bool:
    return not text.strip(b" _")


class PathReader(LogProbReader):
    method = "path"
    reads_whole_reply = True

    def _request(self, prompt: Conversation, unedited: Conversation) -> Request:
        # No token is shorter than a byte. One more shows where a label ends.
        longest = max(len(utf8(label)) for label in prompt.options or self.readout.labels)
        enough = _JSON_TOKENS if self.readout.reply_field else max(longest + 2, _FEWEST_TOKENS)
        limit = self.api.reply_tokens or max(enough, self.api.max_tokens)
        return self.provider.request(prompt, limit, "top_k")

    def _values(self, request: Request, body: Json, prompt: Conversation) -> LabelValues:
        steps, preceded = self.provider.path(body), False
        start, lead = 0, b""
        if name := self.readout.reply_field:
            tokens = [utf8(request.prompt.prefill), *(_token_bytes(step.written) for step in steps)]
            place = place_of(name, reply := b"".join(tokens))
            if place is None or place.start < len(tokens[0]):
                raise _without_field(name, reply, self.provider.reply(body).cut_short)
            preceded, (start, lead) = place.preceded, _token_before(place.start, tokens)
        labels = _labels(self.readout, prompt)
        reach = max(len(text) for label in labels for text in label) + 2
        forks = [_fork(step) for step in steps[start : start + reach]]
        if lead:
            forks[0] = _after(lead, forks[0], _token_bytes(steps[start].written))
        values = _label_values(forks, labels, self.readout, preceded)
        said = b"".join(fork.written or b"" for fork in forks).decode(errors="replace")
        return replace(values, top=_likeliest(forks), likeliest=said)

    def _advice(self, values: LabelValues) -> str:
        if self.readout.reply_field:
            return "Name the labels in the prompt or in a JSON schema, or raise api.top_k."
        return super()._advice(values)


class FirstStepReader(PathReader):
    """Reads one token as the start of a path, so that "1" is not taken for the label 1 where it
    may be the start of 10."""

    method = "top_k"
    reads_whole_reply = False

    def _request(self, prompt: Conversation, unedited: Conversation) -> Request:
        return self.provider.request(prompt, self.api.max_tokens, "top_k")


class ThriftyPathReader(PathReader):
    """For labels that are mostly one token. A stored reply of one token serves where it settles
    them."""

    def __init__(self, client: Client, readout: Readout, period: int) -> None:
        super().__init__(client, readout, period)
        self._first_step = FirstStepReader(client, readout, period)
        #: A case keeps its request, whatever replies arrive.
        self._is_answered: dict[Case, bool] = {}

    def request(self, case: Case) -> Request:
        if case not in self._is_answered:
            is_stored = super().request(case).key in self.client.cache
            self._is_answered[case] = not is_stored and self._first_token_settles(case)
        return self._first_step.request(case) if self._is_answered[case] else super().request(case)

    def _first_token_settles(self, case: Case) -> bool:
        if (request := self._first_step.request(case)).key not in self.client.cache:
            return False
        try:
            values = self.read(request, self.client.cache[request.key], case.prompt)
        except NoAnswer as reason:
            return reason.of_prompt
        settled = np.nansum(np.exp(values.log_probs))
        return bool(values.more[UNSETTLED.name][0] <= _NEGLIGIBLE * settled)


def may_start_alike(readout: Readout) -> bool:
    """Whether a label's first token may be another label, or a number's first digit."""
    texts = [] if readout.options else [t.strip().lower() for t in readout.stems or readout.labels]
    is_long_number = re.compile(r"[-+.\d]{2,}").fullmatch
    longer = [text for text in texts if not _ONE_TOKEN.match(utf8(text))]
    begins = (a != b and b.startswith(a) for a in texts for b in longer)
    return any(map(is_long_number, texts)) or any(begins)


def _labels(readout: Readout, prompt: Conversation) -> list[dict[bytes, int]]:
    """Each label's spellings, with the slot that each is stored in."""
    if prompt.options:
        texts = [{option.strip(): 0, f" {option.strip()}": 0} for option in prompt.options]
    else:
        texts = [
            {text: slot for slot, text in enumerate(spellings) if text is not None}
            for spellings in readout.spellings
        ]
    labels = []
    for slots in texts:
        if readout.variants:  # "Account access", as a sentence begins.
            for text, slot in list(slots.items()):
                if not any(text.capitalize() in other for other in texts):
                    slots[text.capitalize()] = slot
        if readout.reply_field:
            # JSON may have a space after its colon, and escapes for what is not ASCII.
            slots = {f" {text}": slot for text, slot in slots.items()} | slots
            slots |= {json.dumps(text)[1:-1]: slot for text, slot in slots.items()}
        labels.append({utf8(text): slot for text, slot in slots.items()})
    return labels


def _label_values(
    forks: Sequence[Fork], labels: Sequence[dict[bytes, int]], readout: Readout, preceded: bool
) -> LabelValues:
    probabilities, shares = np.zeros_like(readout.empty_log_probs()), list[Share]()
    for place, slots in enumerate(labels):
        rivals = [text for other in labels if other is not slots for text in other]
        is_stem = bool(readout.stems) and readout.stems[place] != readout.labels[place]
        shares.append(share := Label(slots, rivals, is_stem).share(forks))
        if share.known:
            for spelling, probability in share.settled.items():
                probabilities[place, slots[spelling]] += probability
    missing = [share for share in shares if not share.known]
    undecided = {text: p for share in missing for text, p in share.undecided.items()}
    unsettled = sum(undecided.values()) + sum(sum(share.settled.values()) for share in missing)
    finished = [share.finished / share.started for share in shares if share.started]
    more = {
        UNSETTLED.name: np.array([unsettled]),
        FINISHED.name: np.array(finished[:1] or [math.nan]),
        PRECEDED.name: np.array([float(preceded)]),
    }
    # As with one token, an option that is not listed has no bound.
    bounds = np.nan if readout.options else _log(np.array([share.bound for share in shares]))
    return LabelValues(_log(probabilities), bounds, more=more)


def _fork(step: Step) -> Fork:
    # Latin-1 holds any bytes as text, and has none of the signs that `usable_tokens` replaces.
    entries = [
        entry._replace(token=(_token_bytes(entry) or _END).decode("latin-1"))
        for entry in step.listed
        if isinstance(entry.token, str)
    ]
    tokens, listed = usable_tokens(entries), dict[bytes, float]()
    for token, value in tokens:
        exact = token.encode("latin-1")
        listed[exact] = listed.get(exact, 0) + math.exp(value)
    floor = math.exp(unlisted_bound([value for _, value in tokens], step.ranked))
    written, log_prob = _token_bytes(step.written) or _END, step.written.log_prob
    if not isinstance(step.written.token, str):
        return Fork(None, listed, floor)
    if written not in listed:
        # A token that is likely enough to be listed, and is not, does not belong to this list.
        if not is_log_prob(log_prob) or math.exp(log_prob) > floor * 1.01:
            return Fork(None, listed, floor)
        listed[written] = math.exp(log_prob)
    return Fork(written, listed, floor)


class Place(NamedTuple):
    #: Just after the opening quote or, for a number or a truth value, after the colon.
    start: int
    #: Whether another value stands before it.
    preceded: bool


def place_of(name: str, reply: bytes) -> Place | None:
    """Where a field's value stands in JSON that may be cut short. `a.b` is `b` within `a`."""
    at = thought.end() if (thought := _THOUGHT.match(reply)) else 0
    if _OPEN_THOUGHT.search(reply, at):
        return None
    keys, count = list[str | None](), 0
    while True:
        if not keys:  # Outside an object, quotes and brackets are prose.
            at = reply.find(b"{", at)
        if at < 0 or not (piece := _PIECE.search(reply, at)):
            return None
        at = piece.end()
        if piece[0] in (b"{", b"["):
            keys.append(None)
        elif piece[0] in (b"}", b"]"):
            keys.pop()
        elif piece[2]:
            keys[-1], count = parsed(piece[1].decode(errors="replace")), count + 1
            if keys in ([name], name.split(".")):
                return Place(at + len(piece[3] or b""), bool(thought) or count > len(keys))


def _token_before(offset: int, tokens: Sequence[bytes]) -> tuple[int, bytes]:
    """The step that holds the byte before `offset`, and its text up to there. It may go on into
    the label, and so may those that were listed in its place. `tokens` start with the prefill."""
    for at, token in enumerate(tokens):
        if offset <= len(token):
            return (at - 1, token[:offset]) if at else (0, b"")
        offset -= len(token)
    raise AssertionError("The offset lies beyond the reply.")


def _after(lead: bytes, fork: Fork, written: bytes) -> Fork:
    """The fork, given that the reply goes on with `lead`."""
    listed = {token[len(lead) :]: p for token, p in fork.listed.items() if token.startswith(lead)}
    if not (total := sum(listed.values())):  # As when a schema forced the token.
        return Fork(b"", {b"": 1.0}, 0.0) if written == lead else Fork(None, {}, 1.0)
    listed = {token: p / total for token, p in listed.items()}
    return Fork(fork.written and written[len(lead) :], listed, min(fork.floor / total, 1.0))


def _likeliest(forks: Sequence[Fork]) -> str:
    first = next((fork for fork in forks if fork.written is None or fork.written.strip()), None)
    listed = first.listed if first else {}
    return note_on((token.decode(errors="replace"), p) for token, p in listed.items())


def _without_field(name: str, reply: bytes, cut_short: bool) -> NoAnswer:
    start = reply.decode(errors="replace")[:_SHOWN]
    if cut_short:
        advice = f"Raise api.reply_tokens, or have the field come first. One reply began {start!r}."
        reason = f"the reply reached its limit on tokens before the field {name!r}"
    else:
        advice = (
            f"Ask for that JSON in the prompt, or mend task.reply_field. One reply was {start!r}."
        )
        reason = f"the reply has no JSON field {name!r}"
    return NoAnswer(reason, of_prompt=True, advice=advice)


def _token_bytes(entry: Entry) -> bytes:
    """A token's text shows a part of a letter as a sign, an escape or nothing."""
    with suppress(TypeError, ValueError):
        exact = bytes(entry.bytes if isinstance(entry.bytes, list) else [])
        if exact.decode(errors="replace").encode() != exact:
            return exact
    return utf8(plain(entry.token).replace("Ċ", "\n")) if isinstance(entry.token, str) else b""


def _log(probabilities: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    return np.log(np.where(probabilities > 0, probabilities, np.nan))
