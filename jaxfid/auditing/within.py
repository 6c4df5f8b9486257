"""Fidelity on some of the segments: as it is, and within prompts."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Int

from jaxfid.core import Metric
from jaxfid.stats.agreement import FEWEST_ROWS, Series, agree, present
from jaxfid.stats.bootstrap import Weights
from jaxfid.stats.held_out import HeldOutRegression, standardised, within
from jaxfid.study.baseline import explained, spread
from jaxfid.study.fidelity import Comparison, Pair


def fidelity_among(
    comparison: Comparison,
    metric: Metric,
    pairs: Sequence[Pair],
    kept: Bool[np.ndarray, " segments"],
) -> Iterator[dict[str, float]]:
    """For each pair, which all have one target: both figures, each with its fit with no model.

    Two models may agree only on which prompts are easily swayed. Taking each prompt's mean from
    its values leaves how they tell its segments apart.
    """
    sides, features = comparison.sides(metric, pairs), comparison.features(metric)
    cluster, weights = comparison.cluster(metric), comparison.study.weights
    owner, target = comparison.prompt_of(metric), comparison.series(pairs[0][1], metric)
    rows = kept[comparison.segment_of(metric)] & present(target)
    if rows.sum() < FEWEST_ROWS:
        yield from ({} for _ in pairs)
        return
    own = {name: standardised(values[rows]) for name, values in features.items()}
    plain = HeldOutRegression(own, cluster[rows]).best(target[rows]).predicted
    # Rounding must not make a feature of what is the same throughout each prompt.
    own = {name: within(values, owner[rows]).round(9) for name, values in own.items()}
    centred = (
        HeldOutRegression(own, cluster[rows]).best(within(target[rows], owner[rows])).predicted
    )

    overall, inner = [], []
    for x, y in sides:
        both = rows & present(x)
        overall.append([spread(one[both], both) for one in (x, spread(plain, rows), y)])
        inner.append([_within(one, owner, both) for one in (x, spread(centred, rows), y)])
    columns = _figures(overall, cluster, weights, "fidelity")
    columns |= _figures(inner, cluster, weights, "within")
    for at in range(len(pairs)):
        yield {name: values[at] for name, values in columns.items()}


def _within(
    values: Series, owner: Int[np.ndarray, " rows"], rows: Bool[np.ndarray, " rows"]
) -> Series:
    """A prompt's lone value says nothing here. Nor does what is left by rounding alone."""
    rows = rows & (np.bincount(owner, rows)[owner] > 1)
    left = within(values[rows], owner[rows])
    real = np.square(left).sum() > 1e-12 * np.square(values[rows]).sum()
    return spread(left if real else np.full_like(left, np.nan), rows)


def _figures(
    lines: Sequence[Sequence[Series]],
    cluster: Int[np.ndarray, " rows"],
    weights: Weights,
    name: str,
) -> dict[str, np.ndarray]:
    """Each line holds a candidate's values, the fit's and the target's."""
    found = explained(agree([(x, y) for x, _, y in lines], cluster, weights))
    floors = explained(agree([(fit, y) for _, fit, y in lines], cluster, weights[:1]))
    return {
        name: found["value"].to_numpy(),
        f"{name}_lo": found["lo"].to_numpy(),
        f"{name}_hi": found["hi"].to_numpy(),
        f"{name}_baseline": floors["value"].to_numpy(),
    }
