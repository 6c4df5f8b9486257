"""Values whose true fidelity is known, for the decision rules."""

import math
from functools import cache

import numpy as np

from jaxfid.stats.agreement import agree
from jaxfid.stats.bootstrap import resample


def noise(generator, prompts, segments, tails, labels=None):
    """Half of the variance is shared within a prompt. With `tails`, so is a log-normal scale."""
    extra = (labels - 1,) if labels else ()
    shared, own = (generator.normal(size=(prompts, k, *extra)) for k in (1, segments))
    values = (shared + own) / math.sqrt(2)
    if tails:
        values *= np.exp(0.5 * generator.normal(size=shared.shape))
    return values.reshape(-1, *extra)


def sample(generator, r2, candidates=1, **shape):
    """(candidate, target) pairs whose true r², or RV, is `r2`."""
    target = noise(generator, **shape)
    return [
        (r2**0.5 * target + (1 - r2) ** 0.5 * noise(generator, **shape), target)
        for _ in range(candidates)
    ]


@cache
def weights(prompts):
    return resample(prompts, 400, 0)


def agreement(pairs, prompts):
    cluster = np.arange(prompts).repeat(len(pairs[0][0]) // prompts)
    return agree(pairs, cluster, weights(prompts))


def codes(audit):
    """Of all that an audit's pages warn of."""
    view = audit._results.audit
    parts = [[view.recommendation.caution], view.cautions, *view.sections.sentences.values()]
    parts += [level.details for level in view.levels.values()]
    return {note.code for part in parts for note in part if hasattr(note, "code")}


def typed(audit):
    return audit._results.verdict
