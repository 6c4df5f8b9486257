"""One prompt and its replies through the decoder, and a gradient back to each token.

With each layer's tape, that costs about two forward passes. A layer whose tape finds no room keeps
only its input, and is computed again on the way back. Layers of one kind share two programs. On a
mesh the weights stay split, and every device of `data` does the same work.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfid.engine import differentiable
from jaxfid.engine.attention import blocks
from jaxfid.engine.attention.mask import tree_mask
from jaxfid.engine.differentiable import Cells
from jaxfid.engine.engine import Engine
from jaxfid.engine.forward import AttentionInputs, AttentionSpec
from jaxfid.engine.placement import Placement
from jaxfid.engine.tape import Tape, taped
from jaxfid.engine.tree import (
    Branch,
    Chunk,
    Geometry,
    Layout,
    pack,
    padded,
    power_of_two,
    wanted_width,
)
from jaxfid.models.architecture import Attention, DecoderConfig, Mixer
from jaxfid.models.decoder import Block, Ends, Unfinished
from jaxfid.models.parts.attention import AttentionMixer, Lent

_STEP = 64
#: Copies share a pass up to this many tokens. One longer copy keeps a device busy by itself.
_MOST_TOGETHER = 512
#: Reads go through the unembedding this many at a time.
_READS = 32


class Flow(NamedTuple):
    """What a layer takes and gives, or the gradient of each. It changes the residual alone, and
    adds any keys and values that it lends. The rest passes through, so its gradients add up."""

    residual: Float[Array, "tokens width"]
    seen: Float[Array, " tokens"]
    lent: Lent | None


class Slopes(NamedTuple):
    """A derivative by how much of each token's embedding is kept, and how far its key is seen."""

    kept: Float[np.ndarray, "copies length"]
    seen: Float[np.ndarray, "copies length"]


#: Takes the gradient of the log-probabilities.
Pullback = Callable[[Float[np.ndarray, "copies reads wanted"]], Slopes]


class Copies(NamedTuple):
    """Of a branch, in one pass. They compute their first `shared` tokens once."""

    branch: Branch
    number: int = 1
    shared: int = 0

    @classmethod
    def cheapest(cls, branch: Branch, shared: int, config: DecoderConfig) -> "Copies":
        """Each for the fewest tokens."""
        if branch.replies and config.has_recurrence:
            # A recurrence would go through each copy's own tokens again for every reply.
            return cls(branch)
        several = (cls(branch, number, shared) for number in (4, 2))
        fitting = [copies for copies in several if copies.size <= _MOST_TOGETHER]
        return min([*fitting, cls(branch)], key=lambda copies: copies.size / copies.number)

    @property
    def size(self) -> int:
        """The few numbers of tokens that get compiled: each 64 up to 512, 768, 1024, 1536..."""
        whole = len(self.branch.tokens) + sum(len(reply.tokens) for reply in self.branch.replies)
        tokens = self.shared + self.number * (whole - self.shared)
        power = power_of_two(tokens)
        step = _STEP if power <= 8 * _STEP else power // 4
        return -(-tokens // step) * step

    def packed(self) -> Chunk:
        """The tree would merge equal tokens, so each copy's first is marked until it is packed."""
        tokens, size = self.branch.tokens, self.size
        marked = np.tile(tokens, (self.number, 1))
        marked[:, self.shared] = range(self.number)
        branches = (Branch(copy, self.branch.replies) for copy in marked)
        (chunk,) = pack(branches, Geometry(size, size, size, 1))
        for probe in chunk.probes:
            chunk.layout.tokens[probe.path] = tokens
        return chunk


def working_bytes(config: DecoderConfig, size: int, ways: int, platform: str) -> int:
    """An estimate for each device, of which the mesh's `model` axis has `ways`."""
    tile, block, tiles = blocks.sizes(size, platform)
    scores = min(size, tile * tiles) * block * max(kind.heads for kind in config.attentions)
    active = max(layer.experts.active if layer.experts else 1 for layer in config.layers)
    one_layer = 4 * scores + size * config.width * (32 + 4 * active)
    logits = config.vocabulary * (config.width + 4 * _READS)
    return 4 * (len(config.layers) * size * config.width + max(one_layer, logits) // ways)


class Differentiator:
    """For the copies of one branch, whose reads are of the tokens `wanted`.

    The layers' tapes may take `room` bytes. `after_layer` is given each layer's result, on the way
    there and back, which may not be ready yet.
    """

    def __init__(
        self,
        engine: Engine,
        copies: Copies,
        wanted: Int[np.ndarray, "reads wanted"],
        room: int,
        after_layer: Callable[[Array], object] = lambda _: None,
    ) -> None:
        self.after_layer = after_layer
        self.engine, self.layers, self.room = engine, engine.decoder.config.layers, room
        self.shape, chunk = (copies.number, *wanted.shape), copies.packed()
        self.paths = np.stack([probe.path for probe in chunk.probes])
        own_slots = Layout(*(part[: chunk.size] for part in chunk.layout))
        self.layout = engine.placement.replicated(own_slots)

        wanted = np.tile(wanted, (copies.number, 1))
        batch, width = 1 if len(wanted) == 1 else _READS, wanted.shape[1]
        rows = batch * power_of_two(-(-len(wanted) // batch))
        self.padding = [(0, rows - len(wanted)), (0, wanted_width(width) - width)]
        slots = padded(chunk.read_slots, rows).reshape(-1, batch)
        self.reads = slots, np.pad(wanted, self.padding).reshape(*slots.shape, -1)

        def inputs_for(kind: Mixer) -> AttentionInputs | Cells:
            if isinstance(kind, Attention):
                return engine.call(attention_inputs_for, self.layout, spec=AttentionSpec.of(kind))
            trunk = copies.shared if copies.number > 1 else len(copies.branch.tokens)
            return differentiable.cells_of(chunk, trunk, kind.taps)

        self.inputs_by_kind = {
            kind: inputs_for(kind) for kind in dict.fromkeys(layer.mixer for layer in self.layers)
        }

    def __call__(
        self, kept: Float[np.ndarray, "copies length"], blank: int | None = None
    ) -> tuple[Float[np.ndarray, "copies reads wanted"], Pullback]:
        """The log-probabilities, when the share `kept` of each embedding is the token's own.

        The rest is that of the token `blank`, or zero. A shared token's slopes are of all copies.
        """
        engine, ends = self.engine, self.engine.decoder.ends
        shares = np.ones(len(self.layout.tokens), np.float32)
        shares[self.paths] = kept
        start = (ends, self.layout, shares, None if blank is None else np.array(blank, np.int32))
        flow, layer_inputs = engine.call(enter, *start)
        lent: dict[int | None, Lent | None] = {}
        taken, tapes, room = [], [], self.room
        for at, (block, layer) in enumerate(zip(engine.blocks, self.layers, strict=True)):
            flow = flow._replace(lent=lent.get(self._lender(at)))
            own = layer_inputs[at] if layer_inputs else None
            taken.append((block, self.inputs_by_kind[layer.mixer], flow, own))
            flow, tape = self._through(at, taken[at])
            self.after_layer(flow.residual)
            room -= tape.bytes
            tapes.append((flow, tape) if room >= 0 else None)
            lent[self._lender(at)] = flow.lent
        found = np.asarray(engine.call(read, ends, flow.residual, *self.reads))

        copies, reads, width = self.shape

        def pullback(weights: Float[np.ndarray, "copies reads wanted"]) -> Slopes:
            weights = np.pad(weights.reshape(-1, width), self.padding).astype(np.float32)
            slope = engine.call(back_from_reads, ends, flow, *self.reads, weights)
            owed: dict[int | None, Lent | None] = {}
            of_inputs: list[Any] = []
            for at in reversed(range(len(taken))):
                slope = slope._replace(lent=owed.get(self._lender(at)))
                given, tape = tapes[at] or self._through(at, taken[at])
                arrays = (engine.blocks[at], tape, given, slope)
                slope, own = engine.call(back_through, *arrays)
                self.after_layer(slope.residual)
                owed[self._lender(at)] = slope.lent
                if own is not None:
                    of_inputs.insert(0, own)
            of_kept = engine.call(back_to_tokens, *start, slope.residual, of_inputs)
            return Slopes(*(np.asarray(part, float)[self.paths] for part in (of_kept, slope.seen)))

        return found[: copies * reads, :width].reshape(self.shape), pullback

    def _lender(self, at: int) -> int | None:
        """The layer whose keys and values this one lends or borrows."""
        if at in self.engine.lenders:
            return at
        kind = self.layers[at].mixer
        return kind.lender if isinstance(kind, Attention) else None

    def _through(self, at: int, inputs: Sequence[Any]) -> tuple[Flow, Tape]:
        lends = at in self.engine.lenders
        return self.engine.call(through_on_tape, *inputs, lends=lends)


def attention_inputs_for(
    layout: Layout, spec: AttentionSpec, placement: Placement
) -> AttentionInputs:
    rotation = spec.rotation(jnp.asarray(layout.positions))
    mask = tree_mask(layout, spec.window)
    plan = blocks.plan(mask, len(layout.tokens), placement)
    return placement.split(AttentionInputs(rotation, mask, plan))


def enter(
    ends: Ends,
    layout: Layout,
    kept: Float[Array, " tokens"],
    blank: Int[Array, ""] | None,
    placement: Placement,
) -> tuple[Flow, list[Float[Array, "tokens small"]]]:
    """Learned positions stay as they are. Embeddings for single layers go with their token's."""
    tokens, lost = jnp.asarray(layout.tokens), 1 - kept[:, None]

    def removed(embed: Callable[[Array], Any]) -> Any:
        own = embed(tokens)
        if blank is None:
            return own
        return jax.tree.map(jnp.subtract, own, embed(jnp.full_like(tokens, blank)))

    def of_token(ids: Array) -> Array:
        return ends.embedding[...][ids].astype(jnp.float32) * ends.config.embedding_scale

    residual = ends.embed(tokens, jnp.asarray(layout.positions)) - lost * removed(of_token)
    layer_inputs = jax.tree.map(
        lambda whole, own: whole - lost * own,
        ends.layer_inputs(tokens, residual, placement.dtype),
        removed(lambda ids: ends.layer_inputs(ids, jnp.zeros_like(residual), placement.dtype)),
    )
    return placement.split((Flow(residual, jnp.ones_like(kept), None), layer_inputs))


def through(
    block: Block,
    attention_inputs: AttentionInputs | Cells,
    flow: Flow,
    layer_input: Float[Array, "tokens small"] | None,
    lends: bool,
    placement: Placement,
) -> Flow:
    mixer, dtype, (residual, seen, lent) = block.mixer, placement.dtype, flow
    x = block.mixer_input(residual)
    if isinstance(mixer, AttentionMixer):
        assert isinstance(attention_inputs, AttentionInputs)
        parts = mixer.project(x, attention_inputs.rotation, lent, dtype)
        attended = blocks.differentiable(
            parts, seen, attention_inputs.mask, attention_inputs.plan, placement, mixer.kind.cap
        )
        mixed = attended.with_sinks(mixer.sinks).by_token
        lent = Lent(parts.keys, parts.values) if lends else lent
    else:
        assert isinstance(attention_inputs, Cells)
        mixed = differentiable.recurrence(mixer, mixer.project(x, dtype), attention_inputs)
    unfinished = Unfinished(residual, mixed.astype(dtype), layer_input)
    dispatch = partial(differentiable.dispatch, placement=placement)
    final = block.complete(unfinished, dtype, dispatch).final
    return placement.split(Flow(final, seen, lent))


def through_on_tape(
    block: Block,
    attention_inputs: AttentionInputs | Cells,
    flow: Flow,
    layer_input: Float[Array, "tokens small"] | None,
    lends: bool,
    placement: Placement,
) -> tuple[Flow, Tape]:
    layer = partial(through, block, attention_inputs, lends=lends, placement=placement)
    return taped(layer, block, flow, layer_input)


def read(
    ends: Ends,
    residual: Float[Array, "tokens width"],
    slots: Int[Array, "batches batch"],
    wanted: Int[Array, "batches batch wanted"],
    placement: Placement,
) -> Float[Array, "rows wanted"]:
    @jax.checkpoint
    def log_probs(batch: tuple[Array, Array]) -> Array:
        rows, tokens = batch
        return jnp.take_along_axis(jax.nn.log_softmax(ends.logits(ends.norm(rows))), tokens, 1)

    by_batch = jax.lax.map(log_probs, (residual[slots], wanted))
    return placement.split(by_batch.reshape(slots.size, -1))


def back_from_reads(
    ends: Ends,
    flow: Flow,
    slots: Int[Array, "batches batch"],
    wanted: Int[Array, "batches batch wanted"],
    weights: Float[Array, "rows wanted"],
    placement: Placement,
) -> Flow:
    _, pull = jax.vjp(lambda x: read(ends, x, slots, wanted, placement), flow.residual)
    return placement.split(Flow(pull(weights)[0], jnp.zeros_like(flow.seen), None))


def back_through(
    block: Block, tape: Tape, given: Flow, slope: Flow, placement: Placement
) -> tuple[Flow, Float[Array, "tokens small"] | None]:
    if slope.lent is None:
        slope = slope._replace(lent=jax.tree.map(jnp.zeros_like, given.lent))
    return placement.split(tape.pullback(block)(slope))


def back_to_tokens(
    ends: Ends,
    layout: Layout,
    kept: Float[Array, " tokens"],
    blank: Int[Array, ""] | None,
    of_residual: Float[Array, "tokens width"],
    of_inputs: list[Float[Array, "tokens small"]],
    placement: Placement,
) -> Float[Array, " tokens"]:
    _, pull = jax.vjp(lambda shares: enter(ends, layout, shares, blank, placement), kept)
    return placement.split(pull((Flow(of_residual, jnp.zeros_like(kept), None), of_inputs))[0])
