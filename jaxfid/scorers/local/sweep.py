"""One sweep of the engine over many jobs: variants in as branches, scores out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxfid.engine import readout as reductions
from jaxfid.engine.engine import Batch, Engine
from jaxfid.engine.forward import States
from jaxfid.engine.rollout import TokenAttention, token_attention
from jaxfid.engine.tree import Branch, Read, Tokens, depth_first
from jaxfid.records import SPELLINGS, Edit, Job, Readout, Score, Variant, edits_of
from jaxfid.scorers.local.targets import Step, Targets, completion_targets, label_targets
from jaxfid.scorers.local.tokens import Encoded, PromptEncoder
from jaxfid.signals import attention, labels, layers, outputs

#: Edits of the system prompt wait for this many prompts, which then share each edited one.
_WINDOW = 64


@dataclass(eq=False)
class _Trunk:
    """A prompt as it stands. Its readouts always come before those of its edits."""

    job: Job
    encoded: Encoded
    targets: Targets
    states: States | None = None
    #: The spellings' log-probabilities, which weight v. They stay on the device.
    spellings: Any = field(default_factory=lambda: np.zeros((2, SPELLINGS), np.float32))
    #: The batch and row of its first readout, kept until its last one has settled v.
    first: tuple[States, int] | None = None
    steps_read: int = 0
    own_contrast: tuple[dict[str, Array], int] | None = None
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
    """A branch is a variant's prompt and the start of a reply. It has a step for each read."""

    variant: _Variant
    steps: list[Step]


@dataclass(frozen=True)
class _Dispatched:
    reads: list[Read]
    predictions: reductions.Predictions
    contrasts: dict[_Trunk, dict[str, Array]]


def context_problem(length: int, targets: Targets, context: int) -> str | None:
    needed = length + targets.longest - 1
    return f"{needed:,} tokens, and the context holds {context:,}" if needed > context else None


class Sweep:
    def __init__(self, engine: Engine, encoder: PromptEncoder, readout: Readout, seed: int) -> None:
        self.engine, self.encoder, self.readout, self.seed = engine, encoder, readout, seed
        self._labels = cache(partial(label_targets, encoder, readout))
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
        if self.readout.labels:
            targets = self._labels(prompt.prefill)
        else:
            targets = completion_targets(self.encoder, prompt)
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
            if problem := problem or self._unreadable(tokens, targets):
                self._refused.append(Score(prompt, edit, status="unanswered", note=problem))
                if edit is None:  # The edits have nothing to be compared with.
                    self._refused += [replace(self._refused[-1], edit=one) for one in job.edits]
                    return []
                continue
            if (key := tokens.tobytes()) not in variants:
                variants[key] = _Variant(trunk, totals=np.zeros(len(targets.sequences)))
                branches += _forks(variants[key], tokens)
            variants[key].edits.append(edit)
        # An edit may add to the prompt's end, and so rank among the original's own replies.
        ordered = depth_first(trunk.encoded.tokens, branches)
        return sorted(ordered, key=lambda branch: branch.tag.variant.edits[0] is not None)

    def _unreadable(self, tokens: Tokens, targets: Targets) -> str | None:
        """The device would take another embedding for a token that has none."""
        if not len(tokens):
            return "no token is left"
        last = max(int(tokens.max()), targets.last_token)
        if last >= self.engine.decoder.config.vocabulary:
            return f"the model has no embedding for the token {self.encoder.text_of(last)!r}"
        return None

    def _dispatch(self, batch: Batch) -> _Dispatched:
        ends, placement = self.engine.decoder.ends, self.engine.placement
        tags: list[_Tag] = [read.branch.tag for read in batch.reads]
        steps = [tag.steps[read.ordinal] for tag, read in zip(tags, batch.reads, strict=True)]
        # One width serves every batch, so that one program does.
        width = max(tag.variant.trunk.targets.width for tag in tags)
        wanted = np.zeros((placement.batch, -(-width // 32) * 32), np.int32)
        originals: dict[_Trunk, dict[int, Step]] = {}
        edited: dict[_Trunk, None] = {}
        for row, (tag, step) in enumerate(zip(tags, steps, strict=True)):
            wanted[row, : len(step.tokens)] = step.tokens
            if tag.variant.edits[0] is None:
                originals.setdefault(tag.variant.trunk, {})[row] = step
            elif not step.written:
                edited[tag.variant.trunk] = None
        predictions = reductions.predictions(ends, batch.states, wanted, placement)

        contrasts = {}
        for trunk, own in originals.items():
            for row, step in own.items():
                if not step.written:
                    self._dispatch_original(trunk, batch, row)
            self._weigh_spellings(trunk, own, predictions.wanted)
            if trunk.first and trunk.steps_read == len(trunk.targets.steps):
                (states, row), trunk.first = trunk.first, None
                trunk.own_contrast = self._contrast(trunk, states), row
                if states is batch.states:
                    contrasts[trunk] = trunk.own_contrast[0]
        contrasts = {one: contrasts.get(one) or self._contrast(one, batch.states) for one in edited}
        return _Dispatched(batch.reads, placement.paced(predictions), contrasts)

    def _weigh_spellings(self, trunk: _Trunk, steps: dict[int, Step], wanted: Array) -> None:
        trunk.steps_read += len(steps)
        if max(map(len, trunk.targets.direction)) > 1:
            columns = np.full((len(wanted), 2, SPELLINGS), -1, np.int32)
            for row, step in steps.items():
                columns[row] = trunk.targets.direction_columns(step)
            added = reductions.added(trunk.spellings, wanted, columns)
            trunk.spellings = self.engine.placement.paced(added)

    def _contrast(self, trunk: _Trunk, states: States) -> dict[str, Array]:
        contrast = reductions.contrast(
            self.engine.decoder.ends,
            states,
            trunk.states,
            trunk.targets.direction_tokens,
            trunk.spellings,
            self._random_directions,
            self.readout.extras,
            self.engine.placement,
        )
        return self.engine.placement.paced(contrast)

    def _dispatch_original(self, trunk: _Trunk, batch: Batch, row: int) -> None:
        decoder, placement = self.engine.decoder, self.engine.placement
        trunk.states, trunk.first = reductions.row_of(batch.states, row), (batch.states, row)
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
                variant, step = read.branch.tag.variant, read.branch.tag.steps[read.ordinal]
                variant.totals[step.sequences] += wanted[row, step.columns]
                if not step.written and variant.edits[0] is None:
                    variant.values = _unread(variant.trunk.targets, wanted[row])
                    likeliest = zip(top_tokens[row], np.exp(top_log_probs[row]), strict=True)
                    variant.top_tokens = ", ".join(
                        f"{self.encoder.text_of(token)!r} {p:.2f}" for token, p in likeliest
                    )
                elif not step.written:
                    variant.values = _row_of(contrasts[variant.trunk], row)
                variant.unread -= 1
                if not variant.unread:
                    yield from self._release(variant)

    def _release(self, variant: _Variant) -> Iterator[Score]:
        """An edit's score holds the original's of the same pass, so it waits for that."""
        trunk = variant.trunk
        trunk.finished.append(variant)
        if variant.edits[0] is None and trunk.own_contrast:
            variant.values |= _row_of(*trunk.own_contrast)
            trunk.log_probs = trunk.targets.log_probs(variant.totals, self.readout)
        while trunk.log_probs is not None and trunk.finished:
            yield from self._scores_of(trunk.finished.pop())

    def _scores_of(self, variant: _Variant) -> Iterator[Score]:
        trunk, prompt = variant.trunk, variant.trunk.job.prompt
        log_probs = trunk.targets.log_probs(variant.totals, self.readout)
        for edit in variant.edits:
            values: dict[str, Any] = variant.values | {outputs.LOG_PROBS.name: log_probs}
            if not np.isfinite(variant.totals).all():
                yield Score(prompt, edit, status="unanswered", note="its logits are not finite")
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


def _row_of(contrast: Mapping[str, Any], row: int) -> dict[str, np.ndarray]:
    return {name: np.asarray(part)[row].copy() for name, part in contrast.items()}


def _attention_to(tokens: slice, weights: TokenAttention) -> dict[str, np.floating]:
    return {
        attention.MEAN.name: np.asarray(weights.mean)[tokens].sum(),
        attention.MAX.name: np.asarray(weights.max)[tokens].sum(),
        attention.ROLLOUT.name: np.asarray(weights.rollout)[tokens].sum(),
    }


def _unread(targets: Targets, first: Float[np.ndarray, " wanted"]) -> dict[str, np.ndarray]:
    """A spelling is no likelier than its first token, which the readout position gives."""
    if not any(targets.unread):
        return {}
    log_prob = dict(zip(targets.steps[()].tokens, first, strict=False))
    bounds = [np.logaddexp.reduce([log_prob[token] for token in own]) for own in targets.unread]
    return {labels.UNREAD_LOG_PROBS.name: np.array(bounds)}


def _forks(variant: _Variant, tokens: Tokens) -> list[Branch]:
    """Branches that read each step of the variant's replies once."""
    variant.unread = len(variant.trunk.targets.steps)
    return [
        Branch(np.append(tokens, np.array(run[-1].written, np.int32)), len(run), _Tag(variant, run))
        for run in variant.trunk.targets.runs
    ]
