"""The statistics of one number a row in every resample, for a batch of pairs.

Each is a function of a few sums. Those are taken once for each prompt, and one matrix product
with the weights then gives them for every resample.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from jaxtyping import Float, Int

from jaxfid.stats.bootstrap import Weights
from jaxfid.stats.ranks import Ranks, dense_ranks, reranking

FEWEST_ROWS = 3
#: The most sums that one pair needs.
SUMS = 13

Name = TypeVar("Name", bound=Hashable)


def scalar_draws(
    pairs: Sequence[tuple[Name, Name]],
    series: Mapping[Name, Float[np.ndarray, " rows"]],
    cluster: Int[np.ndarray, " rows"],
    weights: Weights,
    spearman: bool,
) -> dict[str, Float[np.ndarray, "pairs draws"]]:
    """`nrmse` has the second of a pair as the target, and `nrmse_back` has the first."""
    known = {name: np.isfinite(series[name]) for name in _names_in(pairs)}
    dense = {name: dense_ranks(series[name]) for name in known if spearman}
    # Pairs that have the same rows share the sums of each single series.
    by_rows: dict[bytes, list[tuple[Name, Name]]] = {}
    for x, y in pairs:
        by_rows.setdefault((known[x] & known[y]).tobytes(), []).append((x, y))
    sums = _PromptSums(weights.shape[1])
    places: dict[tuple[Name, Name], list[int]] = {}
    with np.errstate(all="ignore"):
        for mask, alike in by_rows.items():
            rows = np.flatnonzero(np.frombuffer(mask, bool))
            values = {name: series[name][rows].astype(float) for name in _names_in(alike)}
            ranks = {name: Ranks(dense[name][rows]) for name in values if spearman}
            places |= sums.add(alike, values, ranks, cluster[rows])
        totals = np.array(sums.lines) @ weights.T
        return _statistics(totals[np.transpose([places[pair] for pair in pairs])])


def _names_in(pairs: Sequence[tuple[Name, Name]]) -> list[Name]:
    return list(dict.fromkeys(name for pair in pairs for name in pair))


class _PromptSums:
    """A line for each term, which holds the term's sum in each prompt."""

    def __init__(self, prompts: int) -> None:
        self.prompts = prompts
        self.lines: list[np.ndarray] = []

    def add(
        self,
        pairs: Sequence[tuple[Name, Name]],
        values: Mapping[Name, Float[np.ndarray, " rows"]],
        ranks: Mapping[Name, Ranks],
        cluster: Int[np.ndarray, " rows"],
    ) -> dict[tuple[Name, Name], list[int]]:
        """Of complete rows. Gives each pair's lines, in the order that `_statistics` reads."""

        def line(terms: np.ndarray) -> int:
            self.lines.append(np.bincount(cluster, terms, self.prompts))
            return len(self.lines) - 1

        def moments(sides: Mapping[Name, np.ndarray]) -> dict[tuple[Name, Name], list[int]]:
            own = {name: [line(one), line(one * one)] for name, one in sides.items()}
            return {(x, y): [*own[x], *own[y], line(sides[x] * sides[y])] for x, y in pairs}

        n, places = line(np.ones(len(cluster))), {}
        plain = moments({name: centred(one) for name, one in values.items()})
        ranked = moments({name: one.centred for name, one in ranks.items()}) if ranks else {}
        for x, y in pairs:
            places[x, y] = [n, line(np.square(values[x] - values[y])), *plain[x, y]]
            if ranks:
                places[x, y] += [*ranked[x, y], line(reranking(ranks[x], ranks[y]))]
        return places


def _statistics(
    sums: Float[np.ndarray, "sums pairs draws"],
) -> dict[str, Float[np.ndarray, "pairs draws"]]:
    n, errors, x, xx, y, yy, xy, *ranked = sums
    n = np.where(n >= FEWEST_ROWS, n, np.nan)
    r = np.clip(_pearson(n, x, xx, y, yy, xy), -1, 1)
    draws = {
        "r": r,
        "r2": r * r,
        "nrmse": np.sqrt(errors / _spread(n, y, yy)),
        "nrmse_back": np.sqrt(errors / _spread(n, x, xx)),
    }
    if ranked:
        *moments, shift = ranked
        draws["spearman"] = np.clip(_pearson(n, *moments) + shift - shift[:, :1], -1, 1)
    return draws


def centred(x: Float[np.ndarray, "rows *labels"]) -> Float[np.ndarray, "rows *labels"]:
    """Taken about one row first, so that a constant centres to exactly zero."""
    moved = x - x[0]
    return moved - moved.sum(0) / len(moved)


def _spread(n: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """The sum of squared deviations; NaN where only rounding is left of it."""
    spread = squares - sums**2 / n
    return np.where(spread > 1e-12 * squares, spread, np.nan)


def _pearson(
    n: np.ndarray, x: np.ndarray, xx: np.ndarray, y: np.ndarray, yy: np.ndarray, xy: np.ndarray
) -> np.ndarray:
    return (xy - x * y / n) / np.sqrt(_spread(n, x, xx) * _spread(n, y, yy))
