"""One sweep of the engine over many jobs: variants in as branches, scores out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxfid.engine import readout as reductions
from jaxfid.engine.engine import Batch, Engine
from jaxfid.engine.forward import States
from jaxfid.engine.rollout import TokenAttention, token_attention
from jaxfid.engine.tree import Branch, Read, Tokens, depth_first
from jaxfid.records import Edit, Job, Readout, Score, Variant, edits_of
from jaxfid.scorers.local.targets import Targets, completion_targets, label_targets
from jaxfid.scorers.local.tokens import Encoded, PromptEncoder
from jaxfid.signals import attention, layers, outputs

#: Edits of the system prompt wait for this many prompts, which then share each edited one.
_WINDOW = 64


@dataclass(eq=False)
class _Trunk:
    """A prompt as it stands. Its readout always comes before those of its edits."""

    job: Job
    encoded: Encoded
    targets: Targets
    states: States | None = None
    attention: TokenAttention | None = None
    lens_kl: Array | None = None
    log_probs: np.ndarray | None = None
    finished: list["_Variant"] = field(default_factory=list)

    @cached_property
    def segments(self) -> dict[Variant, slice]:
        """The tokens of each segment that a variant edits alone."""
        edits = (edit for edit in self.job.edits if isinstance(edit, Edit))
        return {edit: self.encoded.tokens_of(self.job.prompt, edit) for edit in edits}


@dataclass(eq=False)
class _Variant:
    """Edits that give the same tokens share a variant, so one that changes nothing scores 0."""

    trunk: _Trunk
    edits: list[Variant] = field(default_factory=list)
    totals: Any = 0.0
    unread: int = 0
    values: dict[str, np.ndarray] = field(default_factory=dict)
    top_tokens: str | None = None


@dataclass(frozen=True)
class _Tag:
    """A branch is a variant's prompt, or its prompt and then the forced `target`."""

    variant: _Variant
    target: int | None = None


@dataclass(frozen=True)
class _Dispatched:
    reads: list[Read]
    predictions: reductions.Predictions
    contrasts: dict[_Trunk, dict[str, Array]]


def context_problem(length: int, targets: Targets, context: int) -> str | None:
    needed = length + max(map(len, targets.sequences)) - 1
    return f"{needed:,} tokens, and the context holds {context:,}" if needed > context else None


class Sweep:
    def __init__(self, engine: Engine, encoder: PromptEncoder, readout: Readout, seed: int) -> None:
        self.engine, self.encoder, self.readout, self.seed = engine, encoder, readout, seed
        self.labels = label_targets(encoder, readout) if readout.labels else None
        self._refused: list[Score] = []

    def scores(self, jobs: Sequence[Job]) -> Iterator[Score]:
        # Results are fetched one chunk late, so the device never waits for the host.
        waiting: list[_Dispatched] = []
        for batches in self.engine.run(self.branches(jobs)):
            ready, waiting = waiting, [self._dispatch(batch) for batch in batches]
            del batches
            yield from self._collect(ready)
        yield from self._collect(waiting)

    def branches(self, jobs: Sequence[Job]) -> Iterator[Branch]:
        # Like lengths share a compiled shape, and like system prompts share the root.
        ordered = sorted(jobs, key=lambda job: (job.prompt.system or "", -job.prompt.length))
        for start in range(0, len(ordered), _WINDOW):
            postponed = []
            for job in ordered[start : start + _WINDOW]:
                for branch in self._tree(job):
                    edits = edits_of(branch.tag.variant.edits[0])
                    if any(edit.role == "system" for edit in edits):
                        postponed.append(branch)
                    else:
                        yield branch
            yield from sorted(postponed, key=lambda branch: branch.tokens.tobytes())

    def _tree(self, job: Job) -> list[Branch]:
        prompt, context = job.prompt, self.engine.decoder.config.context
        targets = self.labels or completion_targets(self.encoder, prompt)
        trunk = _Trunk(job, self.encoder.encode(prompt), targets)
        if problem := context_problem(len(trunk.encoded.tokens), targets, context):
            self._refused.append(Score(prompt, None, status="too_long", note=problem))
            return []
        sequences = [trunk.encoded.tokens]
        for start in range(0, len(job.edits), 256):
            edits = job.edits[start : start + 256]
            sequences += self.encoder.encode_many([prompt.edited(edit) for edit in edits])
        variants: dict[bytes, _Variant] = {}
        branches = []
        for edit, tokens in zip(job.variants, sequences, strict=True):
            problem = context_problem(len(tokens), targets, context)
            if problem or not len(tokens):
                note = problem or "no token is left"
                self._refused.append(Score(prompt, edit, status="unanswered", note=note))
                continue
            if (key := tokens.tobytes()) not in variants:
                variants[key] = _Variant(trunk, totals=np.zeros(len(targets.sequences)))
                branches += _forks(variants[key], tokens)
            variants[key].edits.append(edit)
        return depth_first(trunk.encoded.tokens, branches)

    def _dispatch(self, batch: Batch) -> _Dispatched:
        ends, placement = self.engine.decoder.ends, self.engine.placement
        width = len(self.labels.sequences) if self.labels else 1
        wanted = np.zeros((placement.batch, -(-width // 32) * 32), np.int32)
        contrasts = {}
        for row, read in enumerate(batch.reads):
            tag: _Tag = read.branch.tag
            trunk, targets = tag.variant.trunk, tag.variant.trunk.targets
            if tag.target is not None:
                wanted[row, 0] = targets.sequences[tag.target][read.ordinal + 1]
                continue
            wanted[row, :width] = [sequence[0] for sequence in targets.sequences]
            if tag.variant.edits[0] is None:
                self._dispatch_original(trunk, batch, row)
            if trunk not in contrasts:
                contrasts[trunk] = reductions.contrast(
                    ends,
                    batch.states,
                    trunk.states,
                    targets.direction_tokens,
                    self._random_directions,
                    self.readout.extras,
                    placement,
                )
        predictions = reductions.predictions(ends, batch.states, wanted, placement)
        return _Dispatched(batch.reads, predictions, contrasts)

    def _dispatch_original(self, trunk: _Trunk, batch: Batch, row: int) -> None:
        decoder, placement = self.engine.decoder, self.engine.placement
        trunk.states = reductions.row_of(batch.states, row)
        if "lens_kl" in self.readout.extras:
            trunk.lens_kl = reductions.lens_kl(decoder.ends, trunk.states, placement)
        if trunk.segments:
            first = min(tokens.start for tokens in trunk.segments.values())
            read = batch.reads[row]
            trunk.attention = token_attention(batch.trace, read, first, decoder.config, placement)

    def _collect(self, batches: list[_Dispatched]) -> Iterator[Score]:
        refused, self._refused = self._refused, []
        yield from refused
        for batch in batches:
            wanted, top_log_probs, top_tokens = jax.device_get(batch.predictions)
            contrasts = {trunk: jax.device_get(part) for trunk, part in batch.contrasts.items()}
            for row, read in enumerate(batch.reads):
                variant, target = read.branch.tag.variant, read.branch.tag.target
                if target is not None:
                    variant.totals[target] += wanted[row, 0]
                else:
                    variant.totals += wanted[row, : len(variant.totals)]
                    contrast = contrasts[variant.trunk]
                    variant.values = {name: part[row].copy() for name, part in contrast.items()}
                    if variant.edits[0] is None:
                        likeliest = zip(top_tokens[row], np.exp(top_log_probs[row]), strict=True)
                        variant.top_tokens = ", ".join(
                            f"{self.encoder.text_of(token)!r} {p:.2f}" for token, p in likeliest
                        )
                variant.unread -= 1
                if not variant.unread:
                    yield from self._release(variant)

    def _release(self, variant: _Variant) -> Iterator[Score]:
        """An edit's score holds the original's of the same pass, so it waits for that."""
        trunk = variant.trunk
        trunk.finished.append(variant)
        if variant.edits[0] is None:
            trunk.log_probs = trunk.targets.log_probs(variant.totals, self.readout)
        while trunk.log_probs is not None and trunk.finished:
            yield from self._scores_of(trunk.finished.pop())

    def _scores_of(self, variant: _Variant) -> Iterator[Score]:
        trunk, prompt = variant.trunk, variant.trunk.job.prompt
        log_probs = trunk.targets.log_probs(variant.totals, self.readout)
        for edit in variant.edits:
            values: dict[str, Any] = variant.values | {outputs.LOG_PROBS.name: log_probs}
            if not np.isfinite(variant.totals).all():
                yield Score(prompt, edit, status="unanswered", note="the logits are not finite")
            elif edit is None:
                if trunk.lens_kl is not None:
                    values[layers.LENS_KL.name] = np.asarray(trunk.lens_kl)
                yield Score(prompt, None, values, note=variant.top_tokens)
            else:
                values[outputs.ORIGINAL_LOG_PROBS.name] = trunk.log_probs
                if trunk.attention is not None and edit in trunk.segments:
                    values |= _attention_to(trunk.segments[edit], trunk.attention)
                yield Score(prompt, edit, values)

    @cached_property
    def _random_directions(self) -> Float[np.ndarray, "directions width"]:
        shape = (reductions.RANDOM_DIRECTIONS, self.engine.decoder.config.width)
        directions = np.random.default_rng(self.seed).normal(size=shape).astype(np.float32)
        return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _attention_to(tokens: slice, weights: TokenAttention) -> dict[str, np.floating]:
    return {
        attention.MEAN.name: np.asarray(weights.mean)[tokens].sum(),
        attention.MAX.name: np.asarray(weights.max)[tokens].sum(),
        attention.ROLLOUT.name: np.asarray(weights.rollout)[tokens].sum(),
    }


def _forks(variant: _Variant, tokens: Tokens) -> list[Branch]:
    """The variant's prompt, and one more branch for each target of several tokens."""
    branches = [Branch(tokens, 1, _Tag(variant))] + [
        Branch(np.concatenate([tokens, target[:-1]]), len(target) - 1, _Tag(variant, index))
        for index, target in enumerate(variant.trunk.targets.sequences)
        if len(target) > 1
    ]
    variant.unread = sum(branch.reads for branch in branches)
    return branches
