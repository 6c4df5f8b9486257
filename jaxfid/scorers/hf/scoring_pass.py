"""A prompt's variants through the walk, and out as scores.

The signals from the states at the readout position are those that `engine/contrast.py` defines.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxfid.core import Readout, Score
from jaxfid.engine.contrast import LEAST_CHANGE, RANDOM_DIRECTIONS
from jaxfid.engine.readout import TOP_TOKENS
from jaxfid.engine.tree import Branch, Tokens
from jaxfid.scorers.hf.network import FinalNorm, Pass, Vector, as_array
from jaxfid.scorers.hf.walk import Walk
from jaxfid.scorers.local.variants import Leaf, leaf_scores, note_on_likeliest
from jaxfid.signals import internals


class States(NamedTuple):
    """The final norm's output at each depth, or at the last alone; and its input at the last."""

    normalised: Float[np.ndarray, "_depths _width"]
    stream: Vector | None


def tree_scores(
    walk: Walk, tree: list[Branch], readout: Readout, text_of: Callable[[int], str], seed: int
) -> list[Score]:
    leaves: list[Leaf] = [branch.tag for branch in tree]
    trunk, by_number = leaves[0].trunk, {}
    endings = walk.endings(
        [branch.tokens for branch in tree],
        room=trunk.targets.longest - 1,
        layers=bool(walk.exposure.layers and readout.extras & {"layers", "lens_kl"}),
        attention_from=min((span.start for span in trunk.segments.values()), default=None),
    )
    for number, last, attention in endings:
        leaves[number].log_probs = walk.log_probs(tree[number].tokens, last, trunk.targets.steps)
        by_number[number] = _states(walk, last)
        if leaves[number].is_original:
            trunk.attention = attention.by_token() if attention else None
            top = last.log_probs()[0, -1].topk(TOP_TOKENS)
            tokens = top.indices.cpu().numpy()
            leaves[0].note = note_on_likeliest(tokens, as_array(top.values), text_of)
    exposed = [states for _, states in sorted(by_number.items()) if states is not None]
    if len(exposed) == len(leaves):
        with np.errstate(invalid="ignore"):  # Such states are of variants that get no score.
            _add_signals(walk, leaves, exposed, readout, seed)
    return list(leaf_scores(trunk, leaves, readout))


def activations(walk: Walk, sequences: list[Tokens]) -> list[np.ndarray]:
    """The arrays of `Ablations`. What the model does not expose has no depths, or no layers."""
    exposure = walk.exposure
    # Equal sequences are computed once, so that their results are equal to the last bit.
    distinct = list({tokens.tobytes(): tokens for tokens in sequences}.values())
    endings = walk.endings(
        distinct,
        layers=bool(exposure.layers),
        attention_from=len(distinct[0]),
        variants_attend=True,
    )
    by_tokens, longest = {}, max(map(len, sequences))
    for number, last, attention in endings:
        states = _states(walk, last)
        rows = attention.last_rows() if attention else np.zeros((0, 0, 0), np.float32)
        by_tokens[distinct[number].tobytes()] = (
            as_array(last.logits[0, -1]),
            np.zeros((0, 0), np.float32) if states is None else states.normalised,
            np.pad(rows, [(0, 0), (0, 0), (0, longest - rows.shape[-1])]),
        )
    logits, residuals, weights = zip(*(by_tokens[ids.tobytes()] for ids in sequences), strict=True)
    if len({layers.shape for layers in weights}) > 1:
        weights = tuple(layers[:0, :0] for layers in weights)
    return [np.stack(parts) for parts in (logits, residuals, weights)]


def _states(walk: Walk, last: Pass) -> States | None:
    if not walk.exposure.has_states or last.normalised is None:
        return None
    normalised, norm = last.normalised[None], walk.exposure.norm
    if norm and last.hidden is not None:
        normalised = np.concatenate([norm(last.hidden), normalised])
    return States(normalised, last.stream)


def _add_signals(
    walk: Walk, leaves: list[Leaf], states: list[States], readout: Readout, seed: int
) -> None:
    exposure, original = walk.exposure, states[0]
    v = _direction(walk, leaves[0], original.normalised.shape[1])
    for leaf, variant in zip(leaves, states, strict=True):
        leaf.values = _final_signals(variant, original, v, exposure.norm)
        if "layers" in readout.extras and exposure.layers:
            leaf.values |= _layer_signals(variant, original, v, seed)
        if "residuals" in readout.extras:
            leaf.values[internals.RESIDUAL.name] = variant.normalised[-1]
    if "lens_kl" in readout.extras and exposure.layers and exposure.plain_logits:
        lenses = walk.network.lens(original.normalised)
        leaves[0].values[internals.LENS_KL.name] = _lens_divergence(lenses)


def _direction(walk: Walk, original: Leaf, width: int) -> Vector:
    targets = original.trunk.targets
    if not targets.direction[0]:
        return np.full(width, np.nan)
    (totals,), _ = targets.totals(original.log_probs[None])
    by_sequence = dict(zip(targets.sequences, totals, strict=True))
    return targets.direction_vector(by_sequence, walk.network.unembedding_rows)


def _final_signals(
    variant: States, original: States, v: Vector, norm: FinalNorm | None
) -> dict[str, np.ndarray]:
    change = original.normalised[-1] - variant.normalised[-1]
    v_norm, size = np.linalg.norm(v), np.linalg.norm(change)
    moved = size > LEAST_CHANGE * np.linalg.norm(original.normalised[-1]) and v_norm > 0
    values = {
        internals.PROJECTION.name: variant.normalised[-1] @ v,
        internals.DIRECTION_NORM.name: v_norm,
        internals.DELTA_NORM.name: size,
        internals.ALIGNMENT.name: change @ v / (size * v_norm) if moved else np.nan,
    }
    if norm and variant.stream is not None and original.stream is not None:
        before, after = original.stream, variant.stream
        (scale,), (new_scale,) = norm.scale(before), norm.scale(after)
        values[internals.DIRECT.name] = norm.linear(before - after) @ v / scale
        values[internals.INDIRECT.name] = norm.linear(after) @ v * (1 / scale - 1 / new_scale)
    return {name: np.asarray(value, np.float32) for name, value in values.items()}


def _layer_signals(
    variant: States, original: States, v: Vector, seed: int
) -> dict[str, np.ndarray]:
    directions = np.random.default_rng(seed).normal(size=(RANDOM_DIRECTIONS, len(v)))
    directions *= np.linalg.norm(v) / np.linalg.norm(directions, axis=1, keepdims=True)
    values = {
        internals.LENS.name: variant.normalised @ v,
        internals.RANDOM_LENS.name: directions @ variant.normalised.T,
        internals.LAYER_DELTA_NORM.name: np.linalg.norm(
            original.normalised - variant.normalised, axis=1
        ),
    }
    return {name: value.astype(np.float32) for name, value in values.items()}


def _lens_divergence(
    lenses: Float[np.ndarray, "depths vocabulary"],
) -> Float[np.ndarray, " depths"]:
    """KL(final || lens), from each depth's log-probabilities."""
    possible = lenses[:, lenses[-1] > -np.inf]
    return (np.exp(possible[-1]) * (possible[-1] - possible)).sum(1)
