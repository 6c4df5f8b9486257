"""Reads and replaces raw residuals between the layers of the token tree.

A patched read is a branch of one token: a variant's last, computed anew, and then its replies.
Depth 0 is the embedding, and depth n the residual after n layers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxfid.core.errors import JaxfidError
from jaxfid.engine import forward
from jaxfid.engine.engine import Engine
from jaxfid.engine.placement import Placement
from jaxfid.engine.tree import Branch, Chunk, Reply, Tokens, depth_first, wanted_width
from jaxfid.models.decoder import Halves

#: Each has the last place on its axis of the reads.
_ORIGINAL, _UNPATCHED = -1, -1


class _Place(NamedTuple):
    variant: int
    depth: int


def patched_reads(
    engine: Engine,
    original: Tokens,
    variants: Sequence[Tokens],
    replies: Sequence[Reply],
    wanted: Int[np.ndarray, "steps wanted"],
) -> Float[np.ndarray, "variants reads steps wanted"]:
    """The log-probabilities of each variant with the original's residual at its last token, at
    each depth in turn; and last, those with no patch."""
    config = engine.decoder.config
    layers, width = len(config.layers), wanted.shape[1]
    ordered = depth_first(original, (Branch(tokens, tag=at) for at, tokens in enumerate(variants)))
    branches = [Branch(original, (), False, _Place(_ORIGINAL, _UNPATCHED))]
    branches += (
        Branch(branch.tokens, replies, False, _Place(branch.tag, depth))
        for branch in ordered
        for depth in (_UNPATCHED, *range(layers))
    )
    held: list[Any] = [engine.placement.replicated(np.zeros(config.width, np.float32))] * layers

    def before_layer(chunk: Chunk, at: int, residual: Array) -> Array:
        source, targets = -1, np.zeros(chunk.size, bool)
        for reads in chunk.reads:
            if reads.first > 0:  # Only the rest of a reply lies in this chunk.
                continue
            if reads.branch.tag.variant == _ORIGINAL:
                source = chunk.read_slots[reads.row]
            elif reads.branch.tag.depth == at:
                targets[chunk.read_slots[reads.row]] = True
        residual, held[at] = engine.call(patch, residual, held[at], np.array(source), targets)
        return residual

    results = np.full((len(variants) + 1, layers + 2, *wanted.shape), np.nan, np.float32)
    wanted = np.pad(wanted, [(0, 0), (0, wanted_width(width) - width)])
    for chunk, trace in engine.run(branches, every_layer=False, before_layer=before_layer):
        if chunk.reads:
            tokens = np.concatenate([wanted[reads.first :][: reads.size] for reads in chunk.reads])
            log_probs = np.asarray(engine.log_probs(chunk, trace, tokens))[:, :width]
            for reads in chunk.reads:
                rows = log_probs[reads.row :][: reads.size]
                results[reads.branch.tag][reads.first :][: reads.size] = rows
    # After the last layer, a patch gives the original's next token, and no later token sees it.
    results[:, layers] = results[:, _UNPATCHED]
    results[:, layers, 0] = results[_ORIGINAL, _UNPATCHED, 0]
    return results[:_ORIGINAL]


def raw_residuals(
    engine: Engine, tokens: Tokens, positions: Int[np.ndarray, " positions"]
) -> Float[np.ndarray, "depths positions width"]:
    config = engine.decoder.config
    if len(tokens) > config.context or tokens.max() >= config.vocabulary:
        raise JaxfidError(
            f"Give at most {config.context:,} tokens, with ids below {config.vocabulary:,}."
        )
    residuals = np.empty((len(config.layers) + 1, len(positions), config.width), np.float32)

    def take(chunk: Chunk, depth: int, residual: Array) -> Array:
        slots = positions - chunk.layout.positions[0]
        here = (slots >= 0) & (slots < chunk.used)
        if here.any():
            residuals[depth, here] = np.asarray(engine.call(whole, residual))[slots[here]]
        return residual

    branch = Branch(tokens[: positions.max() + 1], probed=False)
    for chunk, trace in engine.run([branch], every_layer=False, before_layer=take):
        last = trace.last
        if not isinstance(last, Halves):
            last = engine.call(forward.finish, engine.blocks[-1], last)
        take(chunk, -1, last.final)
    return residuals


def patch(
    residual: Float[Array, "chunk width"],
    held: Float[Array, " width"],
    source: Int[Array, ""],
    targets: Bool[Array, " chunk"],
    placement: Placement,
) -> tuple[Float[Array, "chunk width"], Float[Array, " width"]]:
    """Takes the residual at `source`, unless that is -1 and an earlier chunk's is `held`."""
    held = placement.split(jnp.where(source >= 0, residual[source], held))
    return placement.split(jnp.where(targets[:, None], held, residual), "data"), held


def whole(
    residual: Float[Array, "chunk width"], placement: Placement
) -> Float[Array, "chunk width"]:
    """On every device, so that each host can read it."""
    return placement.split(residual)
