"""Each candidate's outcome at one level, under every rule that applies."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from jaxfid.auditing.decision import Decision, decide
from jaxfid.auditing.swaps import Swaps, swapped_labels
from jaxfid.config.settings import Settings
from jaxfid.core import Metric
from jaxfid.core.errors import unknown
from jaxfid.signals import chosen, metrics_of
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.stats.bootstrap import FEWEST_PROMPTS, Agreement
from jaxfid.stats.shares import Estimate, share_of
from jaxfid.study.fidelity import Comparison, Pair
from jaxfid.study.study import Study


def levels(settings: Settings) -> dict[str, tuple[Metric, float]]:
    """Each level's metric and bar. They are fixed before the data are seen."""
    audit, metrics = settings.audit, metrics_of(chosen(settings))
    cross = {name: metric for name, metric in metrics.items() if metric.cross}
    if audit.cross_metric not in cross:
        raise unknown("audit.cross_metric", audit.cross_metric, cross)
    return {
        "prediction": (PRED, audit.pred_bar or audit.bar),
        "attribution": (ATTR, audit.attr_bar or audit.bar),
        "cross-level": (cross[audit.cross_metric], audit.cross_bar or audit.bar),
    }


@dataclass(frozen=True)
class Hearing:
    """All candidates at one level. An early look decides by intervals `stretch` times as wide."""

    comparison: Comparison
    pairs: list[Pair]
    metric: Metric
    bar: float
    same_label_bar: float | None = None
    stretch: float = 1

    @cached_property
    def found(self) -> Agreement:
        return self.comparison.agreement(self.metric, self.pairs)

    @cached_property
    def swaps(self) -> list[Swaps]:
        return swapped_labels(self.comparison, self.pairs, self.metric, self.stretch)

    @property
    def swapped(self) -> Bool[np.ndarray, " pairs"]:
        return np.array([own.found for own in self.swaps])

    def same_label(self, stretch: float = 1) -> list[Estimate]:
        study = self.comparison.study
        if not self.metric.per_prompt:
            return [Estimate()] * len(self.pairs)
        return [share_of(same_labels(study, pair), study.cluster, stretch) for pair in self.pairs]

    def decisions(self, found: Agreement) -> list[Decision]:
        offered = len(np.unique(self.comparison.cluster(self.metric)))
        decisions = decide(found, self.bar, self.swapped, offered, self.stretch)
        if (bar := self.same_label_bar) is None:
            return decisions
        shares = self.same_label(self.stretch)
        return [_with_labels(*two, bar) for two in zip(decisions, shares, strict=True)]


def hearings(
    comparison: Comparison, target: str, settings: Settings, stretch: float = 1
) -> dict[str, Hearing]:
    """By level."""
    pairs = [pair for pair in comparison.pairs if pair[1] == target]
    finest = {ATTR: comparison.attribution}
    return {
        level: Hearing(
            comparison,
            pairs,
            comparison.fair(finest.get(metric, metric), target),
            bar,
            settings.audit.same_label_bar if level == "prediction" else None,
            stretch,
        )
        for level, (metric, bar) in levels(settings).items()
    }


def same_labels(study: Study, pair: Pair) -> Float[np.ndarray, " prompts"]:
    """r² ignores a shift, so a candidate can track the target and still answer otherwise."""
    x, y = (study.models[name].choice for name in pair)
    return np.where(np.isfinite(x + y) & bool(study.task.labels), x == y, np.nan)


def _with_labels(decision: Decision, same: Estimate, bar: float) -> Decision:
    """The share of the same labels must clear its bar as the fidelity does."""
    if decision.outcome in ("fails", "not measured") or same.lo > bar:
        return decision
    if same.prompts >= FEWEST_PROMPTS and same.hi < bar:
        return replace(decision, outcome="fails", more_prompts=None, held_back="same label")
    if decision.outcome == "qualifies":
        return replace(decision, outcome="undecided", held_back="same label")
    return decision
