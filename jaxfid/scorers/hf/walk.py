"""Runs a prompt and its variants, each from a copy of the cache at its first differing token.

The original is run once, in pieces that end where its variants fork. A model that cannot resume
exactly runs every sequence whole.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxfid.engine.generation import BROKEN
from jaxfid.engine.tree import Tokens, shared_length
from jaxfid.scorers.hf.network import Exposure, Network, Pass, as_array
from jaxfid.scorers.local.targets import Steps

#: The most tokens in a piece, and in all the rows of a batch of replies with their prompts.
_PIECE, _BATCH_TOKENS = 1024, 16384
#: The most attention weights that one pass may give: of a piece, and of a whole sequence.
_PIECE_WEIGHTS, _WHOLE_WEIGHTS = 1 << 28, 1 << 30


class GatheredAttention:
    """Mean, max and rollout attention from a sequence's last token, gathered a piece at a time.

    A layer with a sliding window gives only its latest keys, so all pieces align at the end.
    """

    def __init__(self) -> None:
        #: Where each piece ends, and each layer's weights from it, as a mean over the heads.
        self._pieces: list[tuple[int, list[np.ndarray]]] = []
        self._last: list[np.ndarray] = []

    def add(self, end: int, weights: Sequence[Any]) -> None:
        """`weights` are a `Pass`'s, whose tokens ended at the position `end`."""
        self._pieces.append((end, [as_array(layer.float().mean(0)) for layer in weights]))
        self._last = [as_array(layer[:, -1]).copy() for layer in weights]

    def last_rows(self) -> Float[np.ndarray, "layers heads length"]:
        """A layer with fewer heads than another has NaN for the rest."""
        length, heads = self._pieces[-1][0], max(map(len, self._last))
        rows = np.full((len(self._last), heads, length), np.nan, np.float32)
        for row, layer in zip(rows, self._last, strict=True):
            row[: len(layer)] = np.pad(layer, [(0, 0), (length - layer.shape[1], 0)])
        return rows

    def by_token(self) -> Float[np.ndarray, "3 length"]:
        """Rollout holds from the first piece on, since nothing flows back from before it."""
        rows = self.last_rows()
        flow = np.zeros(rows.shape[-1])
        flow[-1] = 1
        for layer in reversed(range(len(rows))):
            below = np.zeros_like(flow)
            for end, means in self._pieces:
                queries, keys = means[layer].shape
                # Half of a row stays put. With a sink the rest is less, so the row is renormalised.
                shares = flow[end - queries : end] / (1 + means[layer].sum(1))
                below[end - queries : end] += shares
                below[end - keys : end] += shares @ means[layer]
            flow = below
        mean, peak = np.nanmean(rows, 1).mean(0), np.nanmax(rows, (0, 1))
        return np.stack([mean, peak, flow]).astype(np.float32)


@dataclass
class Prefix:
    """How far a sequence has been run. With no cache, it starts anew."""

    length: int = 0
    cache: Any = None


class Ending(NamedTuple):
    """One of the walked sequences, by its number, with the pass that reached its last token."""

    number: int
    last: Pass
    attention: GatheredAttention | None


class Walk:
    def __init__(self, network: Network, exposure: Exposure) -> None:
        self.network, self.exposure = network, exposure
        #: What the latest prompts started with, such as a system prompt and few-shot turns.
        self._root, self._previous = Prefix(), np.zeros(0, np.int32)
        self.skipped_attention = False

    def forget(self) -> None:
        """A pass that was cut short may have left the root's cache half written."""
        self._root = Prefix()

    def endings(
        self,
        sequences: Sequence[Tokens],
        room: int = 0,
        layers: bool = False,
        attention_from: int | None = None,
        variants_attend: bool = False,
    ) -> Iterator[Ending]:
        """The first sequence is the original, and comes last. `room` more tokens may follow each.

        The original's attention is gathered from the position `attention_from` on.
        """
        original, attends = sequences[0], bool(self.exposure.heads)
        wanted = [attends and attention_from is not None]
        wanted += [attends and variants_attend] * (len(sequences) - 1)
        if max(map(len, sequences)) + room > self.exposure.reuse_up_to:
            for number in (*range(1, len(sequences)), 0):
                yield self._whole(number, sequences[number], layers, wanted[number])
            return
        # Every sequence needs a last token of its own to be read at.
        forks = [shared_length(original[:-1], tokens[:-1]) for tokens in sequences]
        unwatched = len(original) if attention_from is None else attention_from
        prefix = self._start(original, min(*forks, unwatched))
        gathered = GatheredAttention() if wanted[0] else None
        for number in sorted(range(1, len(sequences)), key=forks.__getitem__):
            self._advance(prefix, original[: forks[number]], gathered=gathered)
            attention = GatheredAttention() if wanted[number] else None
            last = self._finish(self._copy(prefix), sequences[number], layers, attention)
            yield Ending(number, last, attention)
        yield Ending(0, self._finish(prefix, original, layers, gathered), gathered)

    def log_probs(self, tokens: Tokens, last: Pass, steps: Steps) -> Float[np.ndarray, " _tokens"]:
        """Those of the tokens that `steps` ask for after a sequence, whose ending is `last`."""
        table = np.empty(steps.wanted.shape, np.float32)
        table[0] = as_array(last.log_probs()[0, -1, steps.wanted[0].tolist()])
        for batch in _batches(_paths(steps), len(tokens), padded=last.cache is not None):
            longest = max(len(path.tokens) for path in batch)
            # Padding follows a row's own tokens, so they never see it.
            rows = np.stack([np.resize(path.tokens, longest) for path in batch])
            if last.cache is None:
                rows, cache = np.hstack([np.tile(tokens, (len(rows), 1)), rows]), None
            else:
                cache = self.network.forked(last.cache, len(rows))
            log_probs = self.network.run(rows, cache, keep=longest).log_probs()
            for row, path in zip(log_probs, batch, strict=True):
                places = np.arange(path.shared, len(path.tokens))
                numbers = path.first_step + places - path.shared
                table[numbers] = as_array(row[places[:, None], steps.wanted[numbers].astype(int)])
        return table[steps.rows, steps.columns]

    def greedy(self, prompt: Tokens, limit: int, ends: Collection[int]) -> list[int]:
        """The reply without its end token. One whose logits were not finite ends in `BROKEN`."""
        reply: list[int] = []
        (ending,) = self.endings([prompt], room=limit)
        last = ending.last
        while True:
            log_probs = last.log_probs()[0, -1]
            if not log_probs.isfinite().any():
                return [*reply, BROKEN]
            if (token := int(log_probs.argmax())) in ends:
                return reply
            reply.append(token)
            if len(reply) == limit:
                return reply
            tokens = [*prompt, *reply] if last.cache is None else [token]
            last = self.network.run(np.array([tokens]), last.cache)

    def _whole(self, number: int, tokens: Tokens, layers: bool, attention: bool) -> Ending:
        if attention and self.exposure.heads * len(tokens) ** 2 > _WHOLE_WEIGHTS:
            attention, self.skipped_attention = False, True
        last = self.network.run(tokens[None], layers=layers, attention=attention)
        gathered = GatheredAttention() if attention else None
        if gathered:
            gathered.add(len(tokens), last.attention)
        return Ending(number, last._replace(cache=None, attention=[]), gathered)

    def _start(self, original: Tokens, most: int) -> Prefix:
        """The original's first `most` tokens, by way of what it shares with the one before."""
        shared = min(shared_length(self._previous, original), most)
        if shared < self._root.length:
            self._root = Prefix()
        self._previous = original
        self._advance(self._root, original[:shared])
        prefix = self._copy(self._root)
        self._advance(prefix, original[:most])
        return prefix

    def _copy(self, prefix: Prefix) -> Prefix:
        return Prefix(prefix.length, self.network.forked(prefix.cache))

    def _finish(
        self, prefix: Prefix, tokens: Tokens, layers: bool, gathered: GatheredAttention | None
    ) -> Pass:
        last = self._advance(prefix, tokens, layers, gathered)
        assert last is not None, "a prefix is shorter than its sequence"
        return last

    def _advance(
        self,
        prefix: Prefix,
        tokens: Tokens,
        layers: bool = False,
        gathered: GatheredAttention | None = None,
    ) -> Pass | None:
        """Runs the tokens that `prefix` lacks, if any, and gives the last pass."""
        last, span, attention = None, _PIECE, gathered is not None
        if attention:
            span = int(np.clip(_PIECE_WEIGHTS // (self.exposure.heads * len(tokens) + 1), 8, span))
        while len(piece := tokens[prefix.length : prefix.length + span]):
            last = self.network.run(
                piece[None], prefix.cache, caching=True, layers=layers, attention=attention
            )
            prefix.length, prefix.cache = prefix.length + len(piece), last.cache
            if gathered is not None:
                gathered.add(prefix.length, last.attention)
            last = last._replace(attention=[])
        return last


class _Path(NamedTuple):
    """A reply from its start. Its tokens after the first `shared` are the steps from one on."""

    tokens: Tokens
    shared: int
    first_step: int


def _paths(steps: Steps) -> list[_Path]:
    paths, tokens, step = [], np.zeros(0, np.int32), 1
    for shared, new in steps.replies:
        tokens = np.concatenate([tokens[:shared], new])
        paths.append(_Path(tokens, shared, step))
        step += len(new)
    return paths


def _batches(paths: list[_Path], prompt: int, padded: bool) -> Iterator[list[_Path]]:
    """Where sequences are run whole, their length may matter, so none is padded."""
    paths = sorted(paths, key=lambda path: -len(path.tokens))
    by_length = (list(group) for _, group in groupby(paths, key=lambda path: len(path.tokens)))
    for left in [paths] if padded else by_length:
        while left:
            longest = len(left[0].tokens)
            rows = max(min(_BATCH_TOKENS // (prompt + longest), _PIECE // longest), 1)
            yield left[:rows]
            left = left[rows:]
