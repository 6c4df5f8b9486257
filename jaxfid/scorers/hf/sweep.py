"""A prompt's variants through the walk, and out as scores."""

from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from jaxfid.core import Ablations, Readout, Score, Variant
from jaxfid.engine.readout import TOP_TOKENS
from jaxfid.engine.tree import Branch, Tokens
from jaxfid.scorers.hf import states
from jaxfid.scorers.hf.network import Pass, as_array
from jaxfid.scorers.hf.states import States, Vector
from jaxfid.scorers.hf.walk import Walk
from jaxfid.scorers.local.leaves import note_on_likeliest, scores_of
from jaxfid.scorers.local.variants import Leaf
from jaxfid.signals import layers, residual


def scores_of_tree(
    walk: Walk, tree: list[Branch], readout: Readout, text_of: Callable[[int], str], seed: int
) -> list[Score]:
    leaves: list[Leaf] = [branch.tag for branch in tree]
    trunk, found = leaves[0].trunk, {}
    endings = walk.endings(
        [branch.tokens for branch in tree],
        room=trunk.targets.longest - 1,
        layers=bool(walk.exposure.layers and readout.extras & {"layers", "lens_kl"}),
        attention_from=min((span.start for span in trunk.segments.values()), default=None),
    )
    for number, last, attention in endings:
        leaves[number].log_probs = walk.log_probs(tree[number].tokens, last, trunk.targets.steps)
        found[number] = _states_of(walk, last)
        if leaves[number].is_original:
            trunk.attention = attention.by_token() if attention else None
            top = last.log_probs()[0, -1].topk(TOP_TOKENS)
            tokens = top.indices.cpu().numpy()
            leaves[0].note = note_on_likeliest(tokens, as_array(top.values), text_of)
    own = [one for _, one in sorted(found.items()) if one is not None]
    if len(own) == len(leaves):
        with np.errstate(invalid="ignore"):  # Such states are of variants that get no score.
            _add_signals(walk, leaves, own, readout, seed)
    return list(scores_of(trunk, leaves, readout))


def ablations(walk: Walk, variants: tuple[Variant, ...], sequences: list[Tokens]) -> Ablations:
    """What the model does not expose has no depths, or no layers."""
    exposure = walk.exposure
    # Equal sequences are computed once, so that their results are equal to the last bit.
    distinct = list({tokens.tobytes(): tokens for tokens in sequences}.values())
    endings = walk.endings(
        distinct,
        layers=bool(exposure.layers),
        attention_from=len(distinct[0]),
        variants_attend=True,
    )
    found, longest = {}, max(map(len, sequences))
    for number, last, attention in endings:
        own = _states_of(walk, last)
        rows = attention.last_rows() if attention else np.zeros((0, 0, 0), np.float32)
        found[distinct[number].tobytes()] = (
            as_array(last.logits[0, -1]),
            np.zeros((0, 0), np.float32) if own is None else own.normalised,
            np.pad(rows, [(0, 0), (0, 0), (0, longest - rows.shape[-1])]),
        )
    logits, residuals, weights = zip(*(found[one.tobytes()] for one in sequences), strict=True)
    if len({one.shape for one in weights}) > 1:
        weights = tuple(one[:0, :0] for one in weights)
    return Ablations(variants, sequences, *map(np.stack, (logits, residuals, weights)))


def _states_of(walk: Walk, last: Pass) -> States | None:
    if not walk.exposure.has_states or last.normalised is None:
        return None
    normalised, norm = last.normalised[None], walk.exposure.norm
    if norm and last.hidden is not None:
        normalised = np.concatenate([norm(last.hidden), normalised])
    return States(normalised, last.stream)


def _add_signals(
    walk: Walk, leaves: list[Leaf], found: list[States], readout: Readout, seed: int
) -> None:
    exposure, original = walk.exposure, found[0]
    v = _direction(walk, leaves[0], original.normalised.shape[1])
    for leaf, own in zip(leaves, found, strict=True):
        leaf.values = states.final_signals(own, original, v, exposure.norm)
        if "layers" in readout.extras and exposure.layers:
            leaf.values |= states.layer_signals(own, original, v, seed)
        if "residuals" in readout.extras:
            leaf.values[residual.RESIDUAL.name] = own.normalised[-1]
    if "lens_kl" in readout.extras and exposure.layers and exposure.plain_logits:
        lenses = walk.network.lens(original.normalised)
        leaves[0].values[layers.LENS_KL.name] = states.lens_divergence(lenses)


def _direction(walk: Walk, original: Leaf, width: int) -> Vector:
    """The first label's unembedding rows minus the second's, weighted as in the engine."""
    targets = original.trunk.targets
    if not targets.direction[0]:
        return np.full(width, np.nan)
    (own,), _ = targets.totals(original.log_probs[None])
    totals = dict(zip(targets.sequences, own, strict=True))
    v = np.zeros(width)
    for sign, side in zip((1, -1), targets.direction, strict=True):
        if side:
            shares = softmax([totals[one] for one in side]) if len(side) > 1 else np.ones(1)
            v += sign * shares @ walk.network.unembedding_rows(np.array([one[0] for one in side]))
    return v
