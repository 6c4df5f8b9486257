"""Ranks. Each two candidates are compared on the cases that both have, so that missing the hard
ones is no gain."""

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxfid.auditing.decision import FISHER, LINEAR, signed_root, surely_better
from jaxfid.core import Metric
from jaxfid.signals.sampled import is_sampled
from jaxfid.stats.agreement import Series, agree_by_name, present
from jaxfid.stats.bootstrap import FEWEST_PROMPTS, Agreement
from jaxfid.stats.sampled import DenoisedAgreement
from jaxfid.study.fidelity import Comparison, Pair, Side

#: A side, and the number of any rival whose gaps it takes on.
_Name = tuple[Side, int | None]

_COLUMNS = {
    "rank": float,
    "rival": object,
    "shared_value": float,
    "rival_value": float,
    "shared_n": float,
}


def ranking(
    comparison: Comparison, pairs: list[Pair], metric: Metric, swapped: Bool[np.ndarray, " pairs"]
) -> pd.DataFrame:
    """A line for each of `pairs`, which come with the highest figure first.

    The rival is the best-placed candidate that is surely better, or else the best-placed other.
    """
    lines = _lines(comparison, pairs, metric, swapped) if pairs else []
    return pd.DataFrame(lines, columns=list(_COLUMNS)).astype(_COLUMNS)


def _lines(
    comparison: Comparison, pairs: list[Pair], metric: Metric, swapped: Bool[np.ndarray, " pairs"]
) -> list[dict[str, object]]:
    count, sampled = len(pairs), is_sampled(metric)
    if sampled:
        denoised = _on_shared_counts(comparison, pairs, metric)
        found: Agreement = denoised
        # A figure that could be anything is neither better nor worse than another.
        low, high = denoised.interval("r")
        vague = (low == -1) & (high == 1)
        roots = np.where(vague[:, None], np.nan, denoised.unbounded)
    else:
        found = _on_shared_cases(comparison, pairs, metric)
        roots = signed_root(found, swapped.repeat(count))
    enough = found.prompts >= FEWEST_PROMPTS
    roots[~enough] = np.nan
    roots, n = roots.reshape(count, count, -1), found.n.reshape(count, count)
    better = surely_better(roots, found.prompts[enough].min(), LINEAR if sampled else FISHER)
    ranks, values = 1 + better.sum(0), roots[..., 0].clip(-1, 1) ** 2
    lines = [{"rank": rank} for rank in ranks]
    for own, line in enumerate(lines):
        others = [at for at in np.argsort(ranks, kind="stable") if np.isfinite(values[own, at])]
        if rivals := [at for at in others if better[at, own]] or [at for at in others if at != own]:
            rival = rivals[0]
            line |= {
                "rival": pairs[rival][0],
                "shared_value": values[own, rival],
                "rival_value": values[rival, own],
                "shared_n": n[own, rival],
            }
    return lines


def _on_shared_counts(
    comparison: Comparison, pairs: list[Pair], metric: Metric
) -> DenoisedAgreement:
    """As `_on_shared_cases`, for a target that gave only text."""
    sampling = comparison.sampling
    known = [sampling.present(metric, pair) for pair in pairs]
    # Most rivals have the same cases.
    by_cases = {rows.tobytes(): rows for rows in known}
    found = {key: sampling.agreement(metric, pairs, rows=rows) for key, rows in by_cases.items()}
    each = [(found[rows.tobytes()], own) for own in range(len(pairs)) for rows in known]
    parts = [(one.unbounded[at], one.n[at], one.prompts[at], one.telling[at]) for one, at in each]
    return DenoisedAgreement.of(*map(np.array, zip(*parts, strict=True)))


def _on_shared_cases(comparison: Comparison, pairs: list[Pair], metric: Metric) -> Agreement:
    """Each candidate against the target, on the cases of each rival in turn."""
    whole, sides = comparison.named_sides(metric, pairs)
    known = [present(whole[x]) for x, _ in sides]
    series: dict[_Name, Series] = {(side, None): whole[side] for side in whole}
    shared: list[tuple[_Name, _Name]] = []
    for own, (x, y) in enumerate(sides):
        for rival in range(len(sides)):
            lost = known[own] & ~known[rival]
            if lost.any():
                series[x, rival] = whole[x].copy()
                series[x, rival][lost] = np.nan
            shared.append(((x, rival if lost.any() else None), (y, None)))
    return agree_by_name(series, shared, comparison.cluster(metric), comparison.study.weights)
