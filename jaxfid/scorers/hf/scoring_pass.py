"""A prompt's variants through the walk, and out as scores.

The signals from the states at the readout position are those that `engine/contrast.py` defines.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxfid.core import Readout, Score, Signal
from jaxfid.engine.contrast import LEAST_CHANGE, RANDOM_DIRECTIONS
from jaxfid.engine.readout import TOP_TOKENS
from jaxfid.engine.tree import Branch, Tokens
from jaxfid.scorers.hf.network import Network, Pass, Vector, as_array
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
    trunk, network, states = leaves[0].trunk, walk.network, {}
    endings = walk.endings(
        [branch.tokens for branch in tree],
        room=trunk.targets.longest - 1,
        layers=bool(network.has_layers and readout.extras & {"layers", "lens_kl"}),
        attention_from=min((span.start for span in trunk.segments.values()), default=None),
    )
    for number, last, sequence in endings:
        leaves[number].log_probs = walk.log_probs(tree[number].tokens, last, trunk.targets.steps)
        if exposed := _states(network, last):
            states[number] = exposed
        if number == 0:
            trunk.attention = sequence.attention_by_token() if sequence.attends else None
            top = last.log_probs()[0, -1].topk(TOP_TOKENS)
            tokens = top.indices.cpu().numpy()
            leaves[0].note = note_on_likeliest(tokens, as_array(top.values), text_of)
    if len(states) == len(leaves):
        with np.errstate(invalid="ignore"):  # Such states are of variants that get no score.
            v = _direction(network, leaves[0])
            for number, leaf in enumerate(leaves):
                leaf.values = _signals(network, states[number], states[0], v, readout, seed)
    return list(leaf_scores(trunk, leaves, readout))


def activations(walk: Walk, sequences: list[Tokens]) -> list[np.ndarray]:
    """The arrays of `Ablations`. What the model does not expose has no depths, or no layers."""
    # Equal sequences are computed once, so that their results are equal to the last bit.
    distinct = list({tokens.tobytes(): tokens for tokens in sequences}.values())
    endings = walk.endings(
        distinct,
        layers=walk.network.has_layers,
        attention_from=len(distinct[0]),
        variants_attend=True,
    )
    by_tokens, longest = {}, max(map(len, sequences))
    for number, last, sequence in endings:
        states = _states(walk.network, last)
        rows = sequence.attention_rows() if sequence.attends else np.zeros((0, 0, 0), np.float32)
        by_tokens[distinct[number].tobytes()] = (
            as_array(last.logits[0, -1]),
            np.zeros((0, 0), np.float32) if states is None else states.normalised,
            np.pad(rows, [(0, 0), (0, 0), (0, longest - rows.shape[-1])]),
        )
    logits, residuals, weights = zip(*(by_tokens[ids.tobytes()] for ids in sequences), strict=True)
    if len({layers.shape for layers in weights}) > 1:
        weights = tuple(layers[:0, :0] for layers in weights)
    return [np.stack(parts) for parts in (logits, residuals, weights)]


def _states(network: Network, last: Pass) -> States | None:
    if not network.has_states or last.normalised is None:
        return None
    normalised = last.normalised[None]
    if network.norm and last.hidden is not None:
        normalised = np.concatenate([network.norm(last.hidden), normalised])
    return States(normalised, last.stream)


def _direction(network: Network, original: Leaf) -> Vector:
    targets = original.trunk.targets
    if not targets.direction[0]:
        return np.full(network.head.in_features, np.nan)
    (totals,), _ = targets.totals(original.log_probs[None])
    by_sequence = dict(zip(targets.sequences, totals, strict=True))
    return targets.direction_vector(by_sequence, network.unembedding_rows)


def _signals(
    network: Network, variant: States, original: States, v: Vector, readout: Readout, seed: int
) -> dict[str, np.ndarray]:
    changes, final = original.normalised - variant.normalised, variant.normalised[-1]
    v_norm, size = np.linalg.norm(v), np.linalg.norm(changes[-1])
    moved = size > LEAST_CHANGE * np.linalg.norm(original.normalised[-1]) and v_norm > 0
    values: dict[Signal, ArrayLike] = {
        internals.PROJECTION: final @ v,
        internals.DIRECTION_NORM: v_norm,
        internals.DELTA_NORM: size,
        internals.ALIGNMENT: changes[-1] @ v / (size * v_norm) if moved else np.nan,
    }
    norm, before, after = network.norm, original.stream, variant.stream
    if norm and before is not None and after is not None:
        (scale,), (new_scale,) = norm.scale(before), norm.scale(after)
        values[internals.DIRECT] = norm.linear(before - after) @ v / scale
        values[internals.INDIRECT] = norm.linear(after) @ v * (1 / scale - 1 / new_scale)
    if "layers" in readout.extras and network.has_layers:
        directions = np.random.default_rng(seed).normal(size=(RANDOM_DIRECTIONS, len(v)))
        directions *= v_norm / np.linalg.norm(directions, axis=1, keepdims=True)
        values[internals.LENS] = variant.normalised @ v
        values[internals.RANDOM_LENS] = directions @ variant.normalised.T
        values[internals.LAYER_DELTA_NORM] = np.linalg.norm(changes, axis=1)
    if "residuals" in readout.extras:
        values[internals.RESIDUAL] = final
    has_lens = network.has_layers and network.plain_logits
    if "lens_kl" in readout.extras and has_lens and variant is original:
        lenses = network.lens(original.normalised)
        lenses = lenses[:, lenses[-1] > -np.inf]
        values[internals.LENS_KL] = (np.exp(lenses[-1]) * (lenses[-1] - lenses)).sum(1)
    return {signal.name: np.asarray(value, np.float32) for signal, value in values.items()}
