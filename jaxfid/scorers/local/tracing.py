"""Follows a readout back into the decoder: its gradients, and what patches do to it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, lru_cache

import numpy as np
from jaxtyping import Array, Bool, Float
from tqdm.auto import tqdm

from jaxfid.core import Conversation, Edit, Variant, label_totals
from jaxfid.core.internals import FirstOrder, Integrated, Quantity
from jaxfid.engine import gradients, patching
from jaxfid.engine.engine import Engine
from jaxfid.engine.tree import Branch, shared_length
from jaxfid.models.architecture import DecoderConfig
from jaxfid.runtime import devices
from jaxfid.scorers.local.targets import TargetsOf
from jaxfid.scorers.local.tokens import Ownership
from jaxfid.stats.quadrature import integrate

#: In float64, a central difference of this size is exact to about 1e-9.
_NUDGE = 1e-5
#: A path starts from the last token of this. From zero it would be too rough to integrate, since
#: the first norm makes the most of any small embedding.
_BLANK = "a _"
#: A pass over this many tokens gets a bar of its own, once it has taken this many seconds.
_LONG_TOKENS, _LONG_SECONDS = 1024, 5

#: Each copy's readout and slopes, given how much is kept of its tokens and what takes their place.
_SlopesAt = Callable[[np.ndarray, int | None], tuple[np.ndarray, gradients.Slopes]]


class _Progress:
    """Counts the layers of a long pass, forward and back."""

    def __init__(self, layers: int, tokens: int) -> None:
        self._layers, self._tokens = layers, tokens
        self._running: Array | None = None

    @contextmanager
    def shown(self) -> Iterator[None]:
        with tqdm(
            desc=f"A gradient of {self._tokens:,} tokens",
            total=2 * self._layers,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left",
            mininterval=0.2 if sys.stderr.isatty() else 10,
            delay=_LONG_SECONDS,
            leave=False,
            disable=self._tokens < _LONG_TOKENS or not devices.is_leader(),
        ) as self._bar:
            yield
        self._running = None

    def after_layer(self, result: Array) -> None:
        """Waits for the layer before, so that the device always has one to work on."""
        if self._running is not None and not self._bar.disable:
            self._running.block_until_ready()
            self._bar.update()
        self._running = result


class PromptTrace:
    """`running` gives an engine for so many tokens, and `room` the bytes that tapes may take."""

    def __init__(
        self,
        config: DecoderConfig,
        running: Callable[[int], AbstractContextManager[Engine]],
        room: Callable[[int], int],
        targets_of: TargetsOf,
        quantity: Quantity,
        prompt: Conversation,
    ) -> None:
        self._config, self._running, self._room = config, running, room
        self._encoder, self._readout = targets_of.encoder, targets_of.readout
        self.prompt, self._quantity = prompt, quantity
        self.targets, self._asked = targets_of(prompt), targets_of.asked(prompt)
        self.encoded = self._encoder.encode(self._asked)
        self.integrated = lru_cache(None)(self._integrated)
        self._ownership = Ownership(prompt, self.encoded)

    def tokens_of(self, edit: Edit) -> Bool[np.ndarray, " length"]:
        owned = np.zeros(len(self.encoded.tokens), bool)
        owned[self._ownership.tokens_of(edit)] = True
        return owned

    def passes_for(self, edits: Sequence[Variant]) -> Float[np.ndarray, " edits"]:
        original, replies = self.encoded.tokens, len(self.targets.steps) - 1
        new = [
            max(len(tokens) - shared_length(original, tokens), 1) for tokens in self._edited(edits)
        ]
        return (np.array(new) + replies) / (len(original) + replies)

    @cached_property
    def first_order(self) -> FirstOrder:
        slopes_at = self._slope_function(gradients.Copies(self._branch))
        (value,), slopes = slopes_at(np.ones((1, len(self.encoded.tokens))), None)
        return FirstOrder(float(value), slopes.kept[0], slopes.seen[0])

    def restored(self, edits: Sequence[Variant]) -> Float[np.ndarray, "edits depths"]:
        if not edits:
            return np.empty((0, len(self._config.layers) + 1))
        variants, steps = self._edited(edits), self.targets.steps
        with self._running(max(map(len, [self.encoded.tokens, *variants]))) as engine:
            reads = patching.patched_reads(
                engine, self.encoded.tokens, variants, steps.replies, steps.wanted
            )
        by_token = reads[..., steps.rows, steps.columns].reshape(-1, len(steps.rows))
        values = self._value(self.targets.totals(by_token)[0]).reshape(len(edits), -1)
        return values[:, :-1] - values[:, -1:]

    def _integrated(self, role: str, tolerance: float, max_steps: int) -> Integrated:
        moved = np.zeros(len(self.encoded.tokens), bool)
        for turn, message in enumerate(self.prompt.turns):
            if message.role == role:
                moved |= self.tokens_of(Edit(role, 0, len(message.text), turn=turn))
        blank = int(self._encoder.encode_text(_BLANK)[-1])
        copies = gradients.Copies.cheapest(self._branch, int(moved.argmax()), self._config)
        slopes_at = self._slope_function(copies)

        def evaluate(shares: Float[np.ndarray, " copies"]) -> tuple[np.ndarray, np.ndarray]:
            values, slopes = slopes_at(np.where(moved, shares[:, None], 1.0), blank)
            return values, slopes.kept * moved

        path = integrate(evaluate, tolerance, max_steps, at_once=copies.number)
        return Integrated(path.parts, path.change, path.gap, path.steps)

    @property
    def _branch(self) -> Branch:
        return Branch(self.encoded.tokens, self.targets.steps.replies)

    def _slope_function(self, copies: gradients.Copies) -> _SlopesAt:
        steps, length = self.targets.steps, len(self.encoded.tokens)
        progress = _Progress(len(self._config.layers), length)
        with self._running(length) as engine:
            room = self._room(copies.size)
            differentiator = gradients.Differentiator(
                engine, copies, steps.wanted, room, progress.after_layer
            )

        def slopes_at(kept: np.ndarray, blank: int | None) -> tuple[np.ndarray, gradients.Slopes]:
            with self._running(length), progress.shown():
                log_probs, pullback = differentiator(kept, blank)
                totals, _ = self.targets.totals(log_probs[:, steps.rows, steps.columns])
                weights = np.stack([self._slope_by_log_prob(copy) for copy in totals])
                return self._value(totals), pullback(weights)

        return slopes_at

    def _slope_by_log_prob(
        self, totals: Float[np.ndarray, " sequences"]
    ) -> Float[np.ndarray, "reads wanted"]:
        """The readout's last steps are NumPy's. Nudging them differentiates that very code."""
        steps, nudges = self.targets.steps, _NUDGE * np.eye(len(totals))
        of_totals = (self._value(totals + nudges) - self._value(totals - nudges)) / (2 * _NUDGE)
        lengths = list(map(len, self.targets.sequences))
        weights, read = np.zeros(steps.wanted.shape), slice(sum(lengths))
        np.add.at(weights, (steps.rows[read], steps.columns[read]), of_totals.repeat(lengths))
        return weights

    def _value(self, totals: Float[np.ndarray, "rows sequences"]) -> Float[np.ndarray, " rows"]:
        log_probs = self.targets.log_probs(totals, self._readout)
        return self._quantity(label_totals(log_probs))

    def _edited(self, edits: Sequence[Variant]) -> list[np.ndarray]:
        return self._encoder.encode_many([self._asked.edited(edit) for edit in edits])
