"""The practical figure: how often a candidate's top segment is the target's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxfid.auditing.dominance import DominantKind, at_end, choices_among, dominant_kind
from jaxfid.auditing.rules import Rule, best_rule
from jaxfid.auditing.within import fidelity_among
from jaxfid.core import Metric
from jaxfid.signals.outputs import ATTR
from jaxfid.signals.sampled import is_sampled
from jaxfid.stats.bootstrap import FEWEST_PROMPTS
from jaxfid.stats.shares import gain_of, share_of
from jaxfid.study.baseline import LENGTH, SHARED_WORDS, Features
from jaxfid.study.fidelity import Comparison
from jaxfid.study.old import for_chosen_label
from jaxfid.study.study import Study

#: From 0 to 1; NaN for a prompt that does not count.
Marks = Float[np.ndarray, " prompts"]

_TOP1 = ("top1", "top1_lo", "top1_hi", "top1_baseline")
_TOP3 = ("top3", "top3_lo", "top3_hi", "top3_baseline")
#: Those that verdict.csv has too.
IN_VERDICT = [*_TOP1, *_TOP3, "beats_baseline"]
COLUMNS = [
    *("level", "candidate", "without", "prompts", "coverage", *_TOP1, "top1_chance"),
    *("gain", "gain_lo", "gain_hi", "beats_baseline", "rule", *_TOP3, "top3_prompts"),
    *("fidelity", "fidelity_lo", "fidelity_hi", "fidelity_baseline"),
    *("within", "within_lo", "within_hi", "within_baseline", "reason"),
]
_TYPES = dict.fromkeys(COLUMNS, "float") | {
    **dict.fromkeys(("level", "candidate", "without", "rule", "reason"), "object"),
    **dict.fromkeys(("prompts", "top3_prompts"), "Int64"),
    "beats_baseline": "boolean",
}
_ONLY_TEXT = "the target gives only text, so most prompts show no top segment"
_NO_CHOICE = "no prompt has values for all of its segments, with one that stands out"


@dataclass(frozen=True)
class TopSegments:
    """Of one target. Among many labels, they are those of the label that the target chose."""

    comparison: Comparison
    target: str

    @cached_property
    def study(self) -> Study:
        return for_chosen_label(self.comparison.study, self.target)

    @cached_property
    def dominant(self) -> DominantKind | None:
        return dominant_kind(self.study, self.target) if len(self.study.segments) else None

    def table(self, evidence: pd.DataFrame) -> pd.DataFrame:
        """For each candidate that was measured on segments: on all, and without the dominant."""
        lines: list[dict[str, object]] = []
        for level, own in evidence.dropna(subset="value").groupby("level", sort=False):
            metric = self.comparison.metrics[own["metric"].iloc[0]]
            for contest in [] if metric.per_prompt else self._contests:
                found = self._lines(contest, metric, own["candidate"].tolist())
                lines += [{"level": level, "without": contest.without, **one} for one in found]
        return pd.DataFrame(lines, columns=COLUMNS).astype(_TYPES)

    def hits(self, candidate: str, metric: Metric) -> Marks:
        """Each prompt's part in `top1`."""
        return self._contests[0].hits(self._guesses(candidate, metric), 1)

    @cached_property
    def _contests(self) -> list["_Contest"]:
        own, features = self.study.applies(self.target), self.comparison.features(ATTR)
        contests = [_Contest(self.study, self.target, features, own)]
        if self.dominant:
            rest = own & ~self.dominant.segments
            contests.append(_Contest(self.study, self.target, features, rest, self.dominant.name))
        return contests

    def _guesses(self, candidate: str, metric: Metric) -> Float[np.ndarray, " segments"]:
        scores = self.study.models[candidate]
        if not metric.cross:
            return np.abs(scores.attribution)
        values = scores.signal(metric.surrogate)
        return values if metric.surrogate.keeps_sign and not metric.signed else np.abs(values)

    def _lines(
        self, contest: "_Contest", metric: Metric, candidates: list[str]
    ) -> Iterator[Mapping[str, object]]:
        if is_sampled(metric):
            yield from ({"candidate": name, "reason": _ONLY_TEXT} for name in candidates)
            return
        pairs = [(name, self.target) for name in candidates]
        fidelities = fidelity_among(self.comparison, metric, pairs, contest.kept)
        for name, fidelity in zip(candidates, fidelities, strict=True):
            yield {"candidate": name, **contest.figures(self._guesses(name, metric)), **fidelity}


class _Contest:
    """Candidates against the best rule, among some of the segments."""

    def __init__(
        self,
        study: Study,
        target: str,
        features: Features,
        kept: Bool[np.ndarray, " segments"],
        without: str | None = None,
    ) -> None:
        self.study, self.kept, self.without, self._features = study, kept, without, features
        self.choices = choices_among(study, target, kept)

    def hits(self, guesses: Float[np.ndarray, " segments"], k: int) -> Marks:
        return self.choices.hits(guesses[self.kept], k)

    def figures(self, guesses: Float[np.ndarray, " segments"]) -> dict[str, object]:
        """The rule and chance are counted on the candidate's own prompts."""
        cluster, first, three = self.study.cluster, self.hits(guesses, 1), self.hits(guesses, 3)
        top1, top3 = share_of(first, cluster), share_of(three, cluster)
        if not top1.prompts:
            return {"prompts": 0, "top3_prompts": 0, "reason": _NO_CHOICE}

        def beside(marks: Marks, own: Marks) -> float:
            return share_of(np.where(np.isnan(own), np.nan, marks), cluster).value

        rule = self._rule
        gain = gain_of(first, rule.top1, cluster, self.study.weights)
        return {
            "prompts": top1.prompts,
            "coverage": np.isfinite(first).sum() / (self.choices.segments > 1).sum(),
            **top1.columns("top1"),
            "top1_baseline": beside(rule.top1, first),
            "top1_chance": beside(self.choices.chance(), first),
            **gain.columns("gain"),
            "beats_baseline": gain.lo > 0 if gain.prompts >= FEWEST_PROMPTS else None,
            "rule": rule.name,
            **top3.columns("top3"),
            "top3_baseline": beside(rule.top3, three),
            "top3_prompts": top3.prompts,
        }

    @cached_property
    def _rule(self) -> Rule:
        fixed = {name: guesses[self.kept] for name, guesses in self._fixed_rules().items()}
        features = {name: values[self.kept] for name, values in self._features.items()}
        return best_rule(self.choices, fixed, features, self.study.cluster)

    def _fixed_rules(self) -> Mapping[str, Float[np.ndarray, " segments"]]:
        rules = {
            "always the last segment": at_end(self.study, last=True).astype(float),
            "always the first segment": at_end(self.study, last=False).astype(float),
            "the longest segment": self._features[LENGTH][:, 0],
            "the most words shared with the question": self._features[SHARED_WORDS][:, 0],
        }
        # Released scores have no text, and what was left out cannot be picked.
        return {
            name: np.nan_to_num(guesses)
            for name, guesses in rules.items()
            if np.nan_to_num(guesses[self.kept]).any()
        }
