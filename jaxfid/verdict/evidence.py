"""Each candidate's figures at each level, with what they should be read against."""

import numpy as np
import pandas as pd

from jaxfid.analyses.self_agreement import with_itself
from jaxfid.errors import unknown
from jaxfid.metrics.agreement import agree
from jaxfid.metrics.bootstrap import as_weights
from jaxfid.settings import AuditSettings
from jaxfid.study.baseline import surface_features, surface_fit
from jaxfid.study.fidelity import CROSS, Comparison, Pair
from jaxfid.verdict.decision import FEWEST_PROMPTS, decide, ranks, signed_root

_SHUFFLES = 40


def levels(audit: AuditSettings) -> dict[str, tuple[str, float]]:
    """Each level's metric and bar. They are fixed before the data are seen."""
    if audit.cross_metric not in CROSS:
        raise unknown("audit.cross_metric", audit.cross_metric, CROSS)
    return {
        "prediction": ("pred", audit.pred_bar or audit.bar),
        "attribution": ("attr", audit.attr_bar or audit.bar),
        "cross-level": (audit.cross_metric, audit.cross_bar or audit.bar),
    }


def evidence(comparison: Comparison, target: str, audit: AuditSettings) -> pd.DataFrame:
    """A line for each level and candidate, the best candidates first."""
    pairs = [pair for pair in comparison.pairs if pair[1] == target]
    tables = [
        _level(comparison, pairs, metric, bar).assign(level=level)
        for level, (metric, bar) in levels(audit).items()
    ]
    table = pd.concat(tables, ignore_index=True)
    table.insert(0, "level", table.pop("level"))
    return table.astype({"rank": "Int64", "more_prompts": "Int64"})


def _level(comparison: Comparison, pairs: list[Pair], metric: str, bar: float) -> pd.DataFrame:
    study, target = comparison.study, pairs[0][1]
    found = comparison.agreement(metric, pairs)
    bounded = comparison.agreement(metric, pairs, "bounded")
    statistic, roots = found.headline, signed_root(found)
    decisions = [decide(root, n, bar) for root, n in zip(roots, found.prompts, strict=True)]
    second = [decide(r, n, bar) for r, n in zip(signed_root(bounded), bounded.prompts, strict=True)]
    gains = bounded.n > found.n
    rank, measured = np.full(len(pairs), np.nan), np.isfinite(roots[:, 0])
    if measured.any():
        enough = found.prompts[measured].min() >= FEWEST_PROMPTS
        rank[measured] = ranks(roots[measured]) if enough else 1
    low, high = found.interval(statistic)
    mass = {name: pd.Series(scores.label_mass).median() for name, scores in study.models.items()}
    shuffled, surface = _floors(comparison, pairs, metric)
    table = pd.DataFrame(
        {
            "candidate": [candidate for candidate, _ in pairs],
            "outcome": [decision.outcome for decision in decisions],
            "rank": rank,
            "metric": metric,
            "statistic": statistic,
            "bar": bar,
            "value": found.value(statistic),
            "lo": low,
            "hi": high,
            "r": found.value("r"),
            "n": found.n,
            "prompts": found.prompts,
            "more_prompts": [decision.more_prompts for decision in decisions],
            "floor_shuffled": shuffled,
            "floor_surface": surface,
            "ceiling": with_itself(comparison, [target], metric).value(statistic)[0],
            "coverage": comparison.coverage(metric, pairs, found.n),
            "bounded": np.where(gains, bounded.value(statistic), np.nan),
            "bounded_outcome": [
                d.outcome if gain else None for d, gain in zip(second, gains, strict=True)
            ],
            "label_mass": [mass[candidate] for candidate, _ in pairs],
            "target_label_mass": mass[target],
            "reason": [
                None if known else comparison.why_not(metric, pair, n)
                for known, pair, n in zip(measured, pairs, found.n, strict=True)
            ],
        }
    )
    return table.iloc[np.lexsort((-roots[:, 0], rank))]


def _floors(
    comparison: Comparison, pairs: list[Pair], metric: str
) -> tuple[list[float], list[float]]:
    """What shuffling reaches one time in twenty, and what length and position alone reach."""
    study, cluster = comparison.study, comparison.cluster(metric)
    generator, features = (
        np.random.default_rng(study.bootstrap.seed),
        surface_features(study, metric),
    )
    estimate_only = as_weights(np.ones((1, study.cluster.max() + 1)))
    shuffled, surface = [], []
    for x, y in comparison.sides(metric, pairs):
        rows = np.isfinite(np.column_stack([x, y])).all(1)
        x, y = np.array(x), np.array(y)
        y[~rows] = np.nan
        trials = [surface_fit(features, y)]
        for _ in range(_SHUFFLES):
            trials.append(x.copy())
            trials[-1][rows] = generator.permutation(x[rows])
        found = agree([(trial, y) for trial in trials], cluster, estimate_only)
        values = found.value(found.headline)
        surface.append(values[0])
        shuffled.append(np.quantile(values[1:], 0.95))
    return shuffled, surface
