"""Follows a readout back into the decoder: its gradients, and what patches do to it."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float

from jaxfid import devices
from jaxfid.engine import gradients, patching
from jaxfid.engine.tree import Branch, shared_length
from jaxfid.errors import JaxfidError
from jaxfid.metrics.quadrature import integrate
from jaxfid.records import Conversation, Edit, Readout, Variant, label_totals
from jaxfid.records.tracing import FirstOrder, Integrated, Quantity
from jaxfid.scorers.local.ownership import Ownership
from jaxfid.scorers.local.targets import TargetsOf

if TYPE_CHECKING:
    from jaxfid.scorers.local.scorer import LocalScorer

#: In float64, a central difference of this size is exact to about 1e-9.
_NUDGE = 1e-5
#: A path starts from the last token of this. From zero it would be too rough to integrate, since
#: the first norm makes the most of any small embedding.
_BLANK = "a _"


class Tracer:
    """A `Trace` for each prompt. The last is kept, so that signals share its passes."""

    def __init__(self, scorer: "LocalScorer", readout: Readout, quantity: Quantity) -> None:
        self.scorer, self.readout, self.quantity = scorer, readout, quantity
        self.targets_of, self._fitted = TargetsOf(scorer.encoder, readout), 0
        self._last: PromptTrace | None = None

    def __call__(self, prompt: Conversation) -> "PromptTrace":
        if self._last is None or self._last.prompt != prompt:
            self._last = PromptTrace(self, prompt)
        return self._last

    def require_room(self, size: int) -> None:
        if size <= self._fitted:
            return
        scorer = self.scorer
        needed = gradients.working_bytes(scorer.config, size, scorer.mesh.shape["model"])
        if needed > (free := devices.free_bytes(scorer.mesh)):
            raise JaxfidError(
                f"The gradients of {scorer.name} need about {needed / 1e9:.1f} GB beside its "
                f"weights for {size:,} tokens, and {free / 1e9:.1f} GB is free. Shorten the "
                "prompts, raise mesh.model, or take them out of signals."
            )
        self._fitted = size


class PromptTrace:
    def __init__(self, tracer: Tracer, prompt: Conversation) -> None:
        self.tracer, self.scorer, self.prompt = tracer, tracer.scorer, prompt
        self.targets, self._asked = tracer.targets_of(prompt), tracer.targets_of.asked(prompt)
        self.encoded = self.scorer.encoder.encode(self._asked)
        self.integrated = lru_cache(None)(self._integrated)
        self._ownership = Ownership(prompt, self.encoded)

    def tokens_of(self, edit: Edit) -> Bool[np.ndarray, " length"]:
        own = np.zeros(len(self.encoded.tokens), bool)
        own[self._ownership.tokens_of(edit)] = True
        return own

    def passes_for(self, edits: Sequence[Variant]) -> Float[np.ndarray, " edits"]:
        own, replies = self.encoded.tokens, len(self.targets.steps) - 1
        new = [max(len(one) - shared_length(own, one), 1) for one in self._edited(edits)]
        return (np.array(new) + replies) / (len(own) + replies)

    @cached_property
    def first_order(self) -> FirstOrder:
        value, slopes = self._slopes(np.ones(len(self.encoded.tokens)))
        return FirstOrder(value, *slopes)

    def restored(self, edits: Sequence[Variant]) -> Float[np.ndarray, "edits depths"]:
        if not edits:
            return np.empty((0, len(self.scorer.config.layers) + 1))
        variants, steps = self._edited(edits), self.targets.steps
        with self.scorer.running(max(map(len, [self.encoded.tokens, *variants]))) as engine:
            reads = patching.patched_reads(
                engine, self.encoded.tokens, variants, steps.replies, steps.wanted
            )
        by_token = reads[..., steps.rows, steps.columns].reshape(-1, len(steps.rows))
        values = self._value(self.targets.totals(by_token)[0]).reshape(len(edits), -1)
        return values[:, :-1] - values[:, -1:]

    def _integrated(self, role: str, tolerance: float, most_steps: int) -> Integrated:
        moved = np.zeros(len(self.encoded.tokens), bool)
        for turn, message in enumerate(self.prompt.turns):
            if message.role == role:
                moved |= self.tokens_of(Edit(role, 0, len(message.text), turn=turn))
        blank = int(self.scorer.encoder.encode_text(_BLANK)[-1])

        def evaluate(share: float) -> tuple[float, np.ndarray]:
            value, slopes = self._slopes(np.where(moved, share, 1.0), blank)
            return value, slopes.kept * moved

        found = integrate(evaluate, tolerance, most_steps)
        return Integrated(found.parts, found.change, found.gap, found.steps)

    def _slopes(
        self, kept: Float[np.ndarray, " length"], blank: int | None = None
    ) -> tuple[float, gradients.Slopes]:
        steps = self.targets.steps
        with self.scorer.running(len(kept)):
            log_probs, pullback = self._differentiator(kept, blank)
            (totals,), _ = self.targets.totals(log_probs[None, steps.rows, steps.columns])
            # The readout's last steps are NumPy's. Nudging them differentiates that very code.
            nudges = _NUDGE * np.eye(len(totals))
            of_totals = (self._value(totals + nudges) - self._value(totals - nudges)) / (2 * _NUDGE)
            lengths = list(map(len, self.targets.sequences))
            weights, read = np.zeros(log_probs.shape), slice(sum(lengths))
            np.add.at(weights, (steps.rows[read], steps.columns[read]), of_totals.repeat(lengths))
            return float(self._value(totals[None])[0]), pullback(weights)

    @cached_property
    def _differentiator(self) -> gradients.Differentiator:
        steps, engine = self.targets.steps, self.scorer.engine()
        branch = Branch(self.encoded.tokens, steps.replies)
        self.tracer.require_room(gradients.size_for(branch))
        return gradients.Differentiator(engine, branch, steps.wanted)

    def _value(self, totals: Float[np.ndarray, "rows sequences"]) -> Float[np.ndarray, " rows"]:
        log_probs = self.targets.log_probs(totals, self.tracer.readout)
        return self.tracer.quantity(label_totals(log_probs))

    def _edited(self, edits: Sequence[Variant]) -> list[np.ndarray]:
        return self.scorer.encoder.encode_many([self._asked.edited(edit) for edit in edits])
