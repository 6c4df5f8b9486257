"""Each candidate's figures and outcome at each level."""

import numpy as np
import pandas as pd

from jaxfid.auditing.decision import Decision, signed_root
from jaxfid.auditing.floors import ceiling, floors
from jaxfid.auditing.outcomes import Hearing, hearings
from jaxfid.auditing.ranking import ranking
from jaxfid.auditing.swaps import Swaps
from jaxfid.auditing.words import joined, quoted
from jaxfid.config.settings import Settings
from jaxfid.core import Metric
from jaxfid.stats.bootstrap import FEWEST_PROMPTS
from jaxfid.study.fidelity import NO_LONE_DELETIONS, Comparison, Pair


def evidence(
    comparison: Comparison, target: str, settings: Settings, stretch: float = 1
) -> pd.DataFrame:
    """A line for each level and candidate, the best candidates first."""
    tables = [
        _level(hearing).assign(level=level)
        for level, hearing in hearings(comparison, target, settings, stretch).items()
    ]
    table = pd.concat(tables, ignore_index=True)
    table.insert(0, "level", table.pop("level"))
    return table.astype({"rank": "Int64", "more_prompts": "Int64", "shared_n": "Int64"})


def _level(hearing: Hearing) -> pd.DataFrame:
    comparison, pairs, metric = hearing.comparison, hearing.pairs, hearing.metric
    study, target, found, swapped = comparison.study, pairs[0][1], hearing.found, hearing.swapped
    bounded = comparison.agreement(metric, pairs, "bounded")
    statistic, gains = found.headline, bounded.n > found.n
    main, second, same = hearing.decisions(found), hearing.decisions(bounded), hearing.same_label()
    root = signed_root(found, swapped)[:, 0]
    measured, enough = np.isfinite(root), found.prompts >= FEWEST_PROMPTS
    ranked = [at for at in np.argsort(-root, kind="stable") if measured[at] and enough[at]]
    ranks = ranking(comparison, [pairs[at] for at in ranked], metric, swapped[ranked])
    ranks = ranks.set_axis(ranked).reindex(range(len(pairs)))
    floor = floors(comparison, pairs, metric)
    mass = study.overview["label_mass"]
    table = pd.DataFrame(
        {
            "candidate": [candidate for candidate, _ in pairs],
            "open_weights": [study.models[candidate].info.open_weights for candidate, _ in pairs],
            "outcome": [decision.outcome for decision in main],
            "rank": ranks["rank"],
            "metric": metric.name,
            "statistic": statistic,
            "bar": hearing.bar,
            "value": found.value(statistic),
            "lo": [decision.lo for decision in main],
            "hi": [decision.hi for decision in main],
            "r": found.value("r"),
            "inverted": [decision.inverted for decision in main],
            "n": found.n,
            "prompts": found.prompts,
            "more_prompts": [decision.more_prompts for decision in main],
            "same_label": [one.value for one in same],
            **floor[["floor_shuffled", "floor_surface", "surface"]],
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
            **floor[["beyond_floor", "beyond_floor_lo", "beyond_floor_hi"]],
            **ranks.drop(columns="rank"),
            "same_label_lo": [one.lo for one in same],
            "same_label_hi": [one.hi for one in same],
            "same_label_bar": hearing.same_label_bar or np.nan,
            "held_back": [decision.held_back for decision in main],
            "swapped": list(map(_swapped, hearing.swaps, main)),
        }
    )
    return table.iloc[np.lexsort((-root, table["rank"]))]


def _swapped(swaps: Swaps, decision: Decision) -> str | None:
    groups = [" with ".join(map(quoted, group)) for group in swaps.groups]
    return joined(groups) if groups and decision.inverted else None


def _why_not(comparison: Comparison, metric: Metric, pair: Pair, n: int) -> str:
    study = comparison.study
    surrogate, target = (study.models[name] for name in pair)
    if not metric.per_prompt and study.segments.empty:
        return "no part of the prompts was edited (ablation.unit=none)"
    if metric.cross and target.sampled:
        return "the target gives only text, and no attributions"
    if metric.cross and study.fitted:
        return NO_LONE_DELETIONS
    if metric.cross and not surrogate.has(metric.surrogate):
        if surrogate.ran_here:
            return surrogate.why_without(metric.surrogate)
        return "only the outputs can be seen, and no internals"
    edited = [target] if metric.surrogate.on == "segment" else [surrogate, target]
    if not n and any(scores.system_only for scores in edited):
        return "the released run edited only the system prompt"
    return comparison.why_not(metric, pair, n)
