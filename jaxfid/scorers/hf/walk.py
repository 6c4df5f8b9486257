"""Runs a prompt and its variants, each from a copy of the cache at its first differing token.

The original is run once, in pieces that end where its variants fork. A model that cannot resume
exactly runs every sequence whole.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

import numpy as np
from jaxtyping import Float

from jaxfid.engine.generation import BROKEN
from jaxfid.engine.tree import Tokens, shared_length
from jaxfid.scorers.hf.network import Network, Pass, as_array, forked
from jaxfid.scorers.local.targets import Steps

#: The most tokens in a piece, and in all the rows of a batch of replies with their prompts.
_PIECE, _BATCH_TOKENS = 1024, 16384
#: The most attention weights that one pass may give: of a piece, and of a whole sequence.
_PIECE_WEIGHTS, _WHOLE_WEIGHTS = 1 << 28, 1 << 30


class Prefix:
    """A sequence as far as it has been run. If it `attends`, it gathers attention as it goes.

    A layer with a sliding window gives only its latest keys, so all pieces align at the end.
    """

    def __init__(self, network: Network, attends: bool = False) -> None:
        self.network, self.attends = network, attends
        self.length, self._cache = 0, None
        #: Where each piece ends, and each layer's weights from it, as a mean over the heads.
        self._pieces: list[tuple[int, list[np.ndarray]]] = []
        #: Each layer's weights from the last token.
        self._last: list[np.ndarray] = []

    def fork(self, attends: bool = False) -> "Prefix":
        copy = Prefix(self.network, attends)
        copy.length, copy._cache = self.length, forked(self._cache)
        return copy

    def advance(self, tokens: Tokens) -> None:
        if len(tokens) > self.length:
            self.finish(tokens)

    def finish(self, tokens: Tokens, layers: bool = False) -> Pass:
        """Runs the tokens that it lacks, a piece at a time, and gives the last pass."""
        span = _PIECE
        if self.attends:
            span = int(np.clip(_PIECE_WEIGHTS // (self.network.heads * len(tokens) + 1), 8, span))
        while len(tokens) - self.length > span:
            self.run(tokens[self.length : self.length + span])
        return self.run(tokens[self.length :], layers)

    def run(self, piece: Tokens, layers: bool = False, caching: bool = True) -> Pass:
        last = self.network.run(
            piece[None], self._cache, caching=caching, layers=layers, attention=self.attends
        )
        self.length, self._cache = self.length + len(piece), last.cache if caching else None
        if self.attends:
            means = [as_array(layer.float().mean(0)) for layer in last.attention]
            self._pieces.append((self.length, means))
            self._last = [as_array(layer[:, -1]).copy() for layer in last.attention]
        return last._replace(cache=self._cache, attention=[])

    def attention_rows(self) -> Float[np.ndarray, "layers heads length"]:
        """A layer with fewer heads than another has NaN for the rest."""
        length, heads = self.length, max(map(len, self._last))
        rows = np.full((len(self._last), heads, length), np.nan, np.float32)
        for row, layer in zip(rows, self._last, strict=True):
            row[: len(layer)] = np.pad(layer, [(0, 0), (length - layer.shape[1], 0)])
        return rows

    def attention_by_token(self) -> Float[np.ndarray, "3 length"]:
        """Mean, max and rollout. That holds from the first piece on: none flows from before it."""
        rows = self.attention_rows()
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


class Walk:
    def __init__(self, network: Network) -> None:
        self.network, self.skipped_attention = network, False
        #: What the latest prompts started with, such as a system prompt and few-shot turns.
        self._root, self._previous = Prefix(network), np.zeros(0, np.int32)

    def forget(self) -> None:
        self._root = Prefix(self.network)

    def endings(
        self,
        sequences: Sequence[Tokens],
        room: int = 0,
        layers: bool = False,
        attention_from: int | None = None,
        variants_attend: bool = False,
    ) -> Iterator[tuple[int, Pass, Prefix]]:
        """Each sequence's number, and the pass that reached its end. `room` more tokens may follow.

        The first is the original, and comes last. It attends from the position `attention_from` on.
        """
        original, heads = sequences[0], self.network.heads
        wanted = [attention_from is not None, *[variants_attend] * (len(sequences) - 1)]
        attends = [bool(heads) and is_wanted for is_wanted in wanted]
        if max(map(len, sequences)) + room > self.network.reuse_up_to:
            for number in (*range(1, len(sequences)), 0):
                if attends[number] and heads * len(sequences[number]) ** 2 > _WHOLE_WEIGHTS:
                    attends[number], self.skipped_attention = False, True
                whole = Prefix(self.network, attends[number])
                yield number, whole.run(sequences[number], layers, caching=False), whole
            return
        # Every sequence needs a last token of its own to be read at.
        forks = [shared_length(original[:-1], tokens[:-1]) for tokens in sequences]
        unwatched = len(original) if attention_from is None else attention_from
        trunk = self._start(original, min(*forks, unwatched))
        trunk.attends = attends[0]
        for number in sorted(range(1, len(sequences)), key=forks.__getitem__):
            trunk.advance(original[: forks[number]])
            branch = trunk.fork(attends[number])
            yield number, branch.finish(sequences[number], layers), branch
        yield 0, trunk.finish(original, layers), trunk

    def log_probs(self, tokens: Tokens, last: Pass, steps: Steps) -> Float[np.ndarray, " _tokens"]:
        """Those of the tokens that `steps` ask for after a sequence, whose ending is `last`."""
        table = np.empty(steps.wanted.shape, np.float32)
        table[0] = as_array(last.log_probs()[0, -1, steps.wanted[0].tolist()])
        for batch in _batches(steps, len(tokens), padded=last.cache is not None):
            longest = len(batch[0][0])
            # Padding follows a row's own tokens, so they never see it.
            rows = np.stack([np.resize(reply, longest) for reply, _ in batch])
            if last.cache is None:
                rows, cache = np.hstack([np.tile(tokens, (len(rows), 1)), rows]), None
            else:
                cache = forked(last.cache, len(rows))
            log_probs = self.network.run(rows, cache, keep=longest).log_probs()
            for row, (reply, numbers) in zip(log_probs, batch, strict=True):
                places = np.arange(len(reply) - len(numbers), len(reply))
                table[numbers] = as_array(row[places[:, None], steps.wanted[numbers].astype(int)])
        return table[steps.rows, steps.columns]

    def greedy(self, prompt: Tokens, limit: int, ends: Collection[int]) -> list[int]:
        """The reply without its end token. One whose logits were not finite ends in `BROKEN`."""
        reply: list[int] = []
        ((_, last, _),) = self.endings([prompt], room=limit)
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

    def _start(self, original: Tokens, most: int) -> Prefix:
        """The original's first `most` tokens, by way of what it shares with the one before."""
        shared = min(shared_length(self._previous, original), most)
        root = self._root if self._root.length <= shared else Prefix(self.network)
        self.forget()  # A pass that is cut short leaves its cache half written.
        root.advance(original[:shared])
        self._root, self._previous, prefix = root, original, root.fork()
        prefix.advance(original[:most])
        return prefix


def _batches(steps: Steps, prompt: int, padded: bool) -> Iterator[list[tuple[Tokens, np.ndarray]]]:
    """Each reply from its start, with the numbers of the steps that end it. The longest lead.

    Where sequences are run whole, their length may matter, so none is padded.
    """
    replies, tokens, step = [], np.zeros(0, np.int32), 1
    for shared, new in steps.replies:
        tokens = np.concatenate([tokens[:shared], new])
        replies.append((tokens, step + np.arange(len(new))))
        step += len(new)
    replies.sort(key=lambda reply: -len(reply[0]))
    for _, group in groupby(replies, key=lambda reply: padded or len(reply[0])):
        left = list(group)
        while left:
            longest = len(left[0][0])
            rows = max(min(_BATCH_TOKENS // (prompt + longest), _PIECE // longest), 1)
            yield left[:rows]
            left = left[rows:]
