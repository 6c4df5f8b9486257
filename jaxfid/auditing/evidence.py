"""Each candidate's figures and outcome at each level."""

from itertools import combinations

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jaxfid.auditing.decision import FEWEST_PROMPTS, Decision, decide, ranks, signed_root
from jaxfid.auditing.floors import ceiling, floors
from jaxfid.config.settings import Settings
from jaxfid.errors import unknown
from jaxfid.metrics.agreement import agree, agree_by_name, present
from jaxfid.metrics.bootstrap import Agreement, interval
from jaxfid.records import Metric
from jaxfid.signals import chosen, metrics_of
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.study.fidelity import Comparison, Pair
from jaxfid.study.study import Study


def levels(settings: Settings) -> dict[str, tuple[Metric, float]]:
    """Each level's metric and bar. They are fixed before the data are seen."""
    audit, metrics = settings.audit, metrics_of(chosen(settings.signals))
    cross = {name: metric for name, metric in metrics.items() if metric.cross}
    if audit.cross_metric not in cross:
        raise unknown("audit.cross_metric", audit.cross_metric, cross)
    return {
        "prediction": (PRED, audit.pred_bar or audit.bar),
        "attribution": (ATTR, audit.attr_bar or audit.bar),
        "cross-level": (cross[audit.cross_metric], audit.cross_bar or audit.bar),
    }


def evidence(comparison: Comparison, target: str, settings: Settings) -> pd.DataFrame:
    """A line for each level and candidate, the best candidates first."""
    pairs = [pair for pair in comparison.pairs if pair[1] == target]
    tables = [
        _level(comparison, pairs, metric, bar).assign(level=level)
        for level, (metric, bar) in levels(settings).items()
    ]
    table = pd.concat(tables, ignore_index=True)
    table.insert(0, "level", table.pop("level"))
    return table.astype({"rank": "Int64", "more_prompts": "Int64"})


def _level(comparison: Comparison, pairs: list[Pair], metric: Metric, bar: float) -> pd.DataFrame:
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
    mass = study.overview["label_mass"]
    table = pd.DataFrame(
        {
            "candidate": [candidate for candidate, _ in pairs],
            "open_weights": [study.models[candidate].info.open_weights for candidate, _ in pairs],
            "outcome": [decision.outcome for decision in main],
            "rank": rank,
            "metric": metric.name,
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
            "same_label": [_same_label(study, p) if metric.per_prompt else np.nan for p in pairs],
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
    comparison: Comparison, pairs: list[Pair], metric: Metric
) -> Bool[np.ndarray, " pairs"]:
    """Whether the log-odds of some two labels are surely inverted, which RV cannot see."""
    study, swapped = comparison.study, np.zeros(len(pairs), bool)
    if study.task.pairwise and not metric.cross:
        sides = comparison.sides(metric, pairs)
        for a, b in combinations(range(len(study.task.labels)), 2):
            contrasts = [(x[:, a] - x[:, b], y[:, a] - y[:, b]) for x, y in sides]
            found = agree(contrasts, comparison.cluster(metric), study.weights)
            swapped |= interval(found.draws["r"])[1] < 0
    return swapped


def _ranks(
    comparison: Comparison, pairs: list[Pair], metric: Metric, swapped: Bool[np.ndarray, " pairs"]
) -> Int[np.ndarray, " pairs"]:
    """Each two are compared on the cases that both have, so that missing hard ones is no gain."""
    sides, count = comparison.sides(metric, pairs), len(pairs)
    # A candidate is named by its number, and by that of the rival whose gaps it takes on.
    series = {("target", 0, 0): sides[0][1]}
    shared = []
    for own, (x, _) in enumerate(sides):
        for rival, (other, _) in enumerate(sides):
            lost = present(x) & ~present(other)
            name = ("candidate", own, rival if lost.any() else own)
            series[name] = x.copy()
            series[name][lost] = np.nan
            shared.append((name, ("target", 0, 0)))
    found = agree_by_name(series, shared, comparison.cluster(metric), comparison.study.weights)
    roots, enough = signed_root(found, swapped.repeat(count)), found.prompts >= FEWEST_PROMPTS
    roots[~enough] = np.nan
    return ranks(roots.reshape(count, count, -1), found.prompts[enough].min())


def _same_label(study: Study, pair: Pair) -> float:
    """r² ignores a shift, so a candidate can track the target and still answer otherwise."""
    x, y = (study.models[name].choice for name in pair)
    both = np.isfinite(x + y)
    return float((x == y)[both].mean()) if study.task.labels and both.any() else np.nan


def _why_not(comparison: Comparison, metric: Metric, pair: Pair, n: int) -> str:
    study = comparison.study
    surrogate, target = (study.models[name] for name in pair)
    if not metric.per_prompt and study.segments.empty:
        return "no part of the prompts was edited (ablation.unit=none)"
    if metric.cross and not surrogate.has(metric.surrogate):
        if surrogate.ran_here:
            return surrogate.why_without(metric.surrogate)
        return "only the outputs can be seen, and no internals"
    edited = [target] if metric.surrogate.on == "segment" else [surrogate, target]
    if not n and any(scores.system_only for scores in edited):
        return "the released run edited only the system prompt"
    return comparison.why_not(metric, pair, n)
