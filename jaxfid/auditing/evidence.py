"""Each candidate's figures and outcome at each level."""

from itertools import combinations, product

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxfid.auditing.decision import FEWEST_PROMPTS, Decision, decide, ranks, signed_root
from jaxfid.auditing.floors import ceiling, floors
from jaxfid.config.settings import AuditSettings
from jaxfid.errors import unknown
from jaxfid.metrics.agreement import Series, agree
from jaxfid.metrics.bootstrap import Agreement, interval
from jaxfid.study.fidelity import CROSS, SIGNALS, Comparison, Pair, surrogate_side
from jaxfid.study.study import Study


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
    statistic, gains = found.headline, bounded.n > found.n
    swapped = _swaps_labels(comparison, pairs, metric)
    roots, offered = signed_root(found, swapped), len(np.unique(comparison.cluster(metric)))

    def decisions(agreement: Agreement) -> list[Decision]:
        each = zip(signed_root(agreement, swapped), agreement.prompts, strict=True)
        return [decide(root, n, bar, n / max(offered, 1)) for root, n in each]

    main, second = decisions(found), decisions(bounded)
    measured, enough = np.isfinite(roots[:, 0]), found.prompts >= FEWEST_PROMPTS
    rank = np.full(len(pairs), np.nan)
    if len(ranked := np.flatnonzero(measured & enough)):
        rank[ranked] = _ranks(comparison, [pairs[i] for i in ranked], metric, swapped[ranked])
    mass = {name: pd.Series(scores.label_mass).median() for name, scores in study.models.items()}
    table = pd.DataFrame(
        {
            "candidate": [candidate for candidate, _ in pairs],
            "open_weights": [study.models[candidate].info.open_weights for candidate, _ in pairs],
            "outcome": [decision.outcome for decision in main],
            "rank": rank,
            "metric": metric,
            "statistic": statistic,
            "bar": bar,
            "value": found.value(statistic),
            "lo": [decision.lo for decision in main],
            "hi": [decision.hi for decision in main],
            "r": found.value("r"),
            "inverted": [decision.inverted for decision in main],
            "n": found.n,
            "prompts": found.prompts,
            "more_prompts": [decision.more_prompts for decision in main],
            "same_label": [_same_label(study, p) if metric == "pred" else np.nan for p in pairs],
            **floors(comparison, pairs, metric),
            **ceiling(comparison, target, metric),
            "coverage": np.where(measured, comparison.coverage(metric, pairs, found.n), np.nan),
            "bounded": np.where(gains, bounded.value(statistic), np.nan),
            "bounded_outcome": np.where(gains, [d.outcome for d in second], np.array(None)),
            "label_mass": [mass[candidate] for candidate, _ in pairs],
            "target_label_mass": mass[target],
            "reason": [
                None if known else _why_not(comparison, metric, pair, n)
                for known, pair, n in zip(measured, pairs, found.n, strict=True)
            ],
        }
    )
    return table.iloc[np.lexsort((-roots[:, 0], rank))]


def _swaps_labels(
    comparison: Comparison, pairs: list[Pair], metric: str
) -> Bool[np.ndarray, " pairs"]:
    """Whether the log-odds of some two labels are surely inverted, which RV cannot see."""
    study, swapped = comparison.study, np.zeros(len(pairs), bool)
    if study.task.pairwise and metric not in CROSS:
        sides = comparison.sides(metric, pairs)
        for a, b in combinations(range(len(study.task.labels)), 2):
            contrasts = [(x[:, a] - x[:, b], y[:, a] - y[:, b]) for x, y in sides]
            found = agree(contrasts, comparison.cluster(metric), study.weights)
            swapped |= interval(found.draws["r"])[1] < 0
    return swapped


def _ranks(
    comparison: Comparison, pairs: list[Pair], metric: str, swapped: Bool[np.ndarray, " pairs"]
) -> Float[np.ndarray, " pairs"]:
    """Each two are compared on the cases that both have, so that missing hard ones is no gain."""
    sides, count = comparison.sides(metric, pairs), len(pairs)
    present = [np.isfinite(np.column_stack([x])).all(1) for x, _ in sides]
    shared: list[tuple[Series, Series]] = []
    for (x, y), rivals in product(sides, present):
        if np.isfinite(x[~rivals]).any():
            x = np.array(x)
            x[~rivals] = np.nan
        shared.append((x, y))
    found = agree(shared, comparison.cluster(metric), comparison.study.weights)
    roots, enough = signed_root(found, swapped.repeat(count)), found.prompts >= FEWEST_PROMPTS
    roots[~enough] = np.nan
    return ranks(roots.reshape(count, count, -1), found.prompts[enough].min())


def _same_label(study: Study, pair: Pair) -> float:
    """r² ignores a shift, so a candidate can track the target and still answer otherwise."""
    x, y = (study.models[name].choice for name in pair)
    both = np.isfinite(x + y)
    return float((x == y)[both].mean()) if study.task.labels and both.any() else np.nan


def _why_not(comparison: Comparison, metric: str, pair: Pair, n: int) -> str:
    study, signal = comparison.study, SIGNALS.get(surrogate_side(metric))
    if metric != "pred" and study.segments.empty:
        return "no part of the prompts was edited (ablation.unit=none)"
    if signal and signal not in study.models[pair[0]].edited:
        return "only the outputs can be seen, and no internals"
    ablated = pair[1:] if "attn" in metric else pair
    if not n and any(study.models[name].info.details.get("run") == "local" for name in ablated):
        return "the released run edited only the system prompt"
    return comparison.why_not(metric, pair, n)
