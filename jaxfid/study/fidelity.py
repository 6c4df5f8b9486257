"""The paper's fidelity metrics, for every ordered pair of a study's models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxfid.metrics.agreement import FEWEST_ROWS, Series, agree, present
from jaxfid.metrics.bootstrap import Agreement
from jaxfid.records import log_odds_of
from jaxfid.study.study import Reading, Study

Pair = tuple[str, str]

#: The representation-level metrics, and the segment signal that each compares.
SIGNALS = {
    "mag": "delta_norm",
    "align": "alignment",
    "attn_mean": "attention_mean",
    "attn_max": "attention_max",
    "attn_rollout": "attention_rollout",
}
CROSS = [f"cross_{name}{ending}" for name in SIGNALS for ending in ("", "_abs")]
METRICS = ["pred", "attr", *SIGNALS, *CROSS]

COLUMNS = [
    *("task", "surrogate", "target", "metric", "statistic", "value", "lo", "hi", "n"),
    *("prompts", "coverage", "bounded", "bounded_lo", "bounded_hi", "bounded_n", "note"),
]


def surrogate_side(metric: str) -> str:
    return metric.removeprefix("cross_").removesuffix("_abs")


@dataclass(frozen=True)
class Comparison:
    """A study's models set against each other. `target` is the audited model, if any."""

    study: Study
    target: str | None = None

    @cached_property
    def pairs(self) -> list[Pair]:
        return list(permutations(self.study.models, 2))

    def cluster(self, metric: str) -> Int[np.ndarray, " rows"]:
        return self.study.cluster[self.prompt_of(metric)]

    def prompt_of(self, metric: str) -> Int[np.ndarray, " rows"]:
        """The prompt that each of a metric's rows belongs to."""
        return np.arange(len(self.study.prompts)) if metric == "pred" else self.study.owner

    def series(self, name: str, metric: str, reading: Reading = "listed") -> Series:
        """A model's values for a metric; for a cross-level one, its values as the target."""
        scores, pairwise = self.study.models[name], self.study.task.pairwise
        if metric in SIGNALS:
            return scores.signal(SIGNALS[metric])
        totals = scores.prediction(reading) if metric == "pred" else scores.response(reading)
        if not pairwise:
            return np.abs(log_odds_of(totals)) if metric.endswith("_abs") else log_odds_of(totals)
        # Up to a constant factor, centred log-probabilities have the same inner products as
        # the vector of all pairwise log-odds, and so the same RV.
        centred = totals - totals.mean(1, keepdims=True)
        if metric.endswith("_abs"):
            return np.linalg.norm(centred, axis=1) * np.sqrt(totals.shape[1])
        return log_odds_of(totals) if metric in CROSS else centred

    def sides(
        self, metric: str, pairs: Sequence[Pair], reading: Reading = "listed"
    ) -> list[tuple[Series, Series]]:
        wanted = [((s, surrogate_side(metric)), (t, metric)) for s, t in pairs]
        found = {key: self.series(*key, reading) for key in {k for two in wanted for k in two}}
        return [(found[surrogate], found[target]) for surrogate, target in wanted]

    def agreement(
        self,
        metric: str,
        pairs: Sequence[Pair],
        reading: Reading = "listed",
        prompts: Bool[np.ndarray, " prompts"] | None = None,
        spearman: bool = False,
    ) -> Agreement:
        """On all prompts, or only on those chosen."""
        sides, cluster = self.sides(metric, pairs, reading), self.cluster(metric)
        if prompts is not None:
            rows = prompts[self.prompt_of(metric)]
            sides, cluster = [(x[rows], y[rows]) for x, y in sides], cluster[rows]
        return agree(sides, cluster, self.study.weights, spearman)

    def coverage(
        self, metric: str, pairs: Sequence[Pair], n: np.ndarray
    ) -> Float[np.ndarray, " pairs"]:
        """The share of the rows that a pair could have had, which the figure is based on."""
        possible = np.array([self._possible(metric, pair) for pair in pairs])
        return np.divide(n, possible, out=np.full(len(pairs), np.nan), where=possible > 0)

    def scored_share(self, name: str, metric: str) -> float:
        """A model's own coverage."""
        n = present(self.series(name, metric)).sum(keepdims=True)
        return float(self.coverage(metric, [(name, name)], n)[0])

    @cached_property
    def table(self) -> pd.DataFrame:
        """The lines of fidelity.csv."""
        if not self.pairs:
            return pd.DataFrame(columns=COLUMNS)
        metrics = METRICS if len(self.study.segments) else ["pred"]
        table = pd.concat([part for m in metrics for part in self._lines(m)], ignore_index=True)
        return table.assign(task=self.study.task.name).astype({"bounded_n": "Int64"})[COLUMNS]

    @cached_property
    def headline(self) -> pd.DataFrame:
        """The r² lines, or RV for more than two labels."""
        return self.table[self.table["statistic"].isin(["r2", "rv"])]

    @cached_property
    def _offered(self) -> dict[tuple[str, bool], Bool[np.ndarray, " segments"]]:
        """The segments that each model was asked about: for attention, and for the rest."""
        study, offered = self.study, {}
        runs = {name: scores.info.details.get("run") for name, scores in study.models.items()}
        in_user = (study.segments["role"] == "user").to_numpy(bool)
        for name, run in runs.items():
            rows = study.applies(name)
            if run == "api" and study.ablation.unit == "sentence":
                # A released API run omits some prompts; other runs show what they held.
                held = np.any([study.applies(other) for other in runs if runs[other] != "local"], 0)
                rows = rows | (held & ~np.isin(study.owner, study.owner[rows]))
            offered[name, True] = rows & in_user if run == "local" else rows
            offered[name, False] = rows & ~in_user if run == "local" else rows
        return offered

    def _possible(self, metric: str, pair: Pair) -> int:
        if metric == "pred":
            return len(self.study.prompts)
        surrogate = self._offered[pair[0], "attn" in metric]
        return int((surrogate & self._offered[pair[1], metric.startswith("attn")]).sum())

    def _lines(self, metric: str) -> list[pd.DataFrame]:
        pairs = self.pairs
        found = self.agreement(metric, pairs, spearman=True)
        coverage = self.coverage(metric, pairs, found.n)
        short = np.flatnonzero(coverage < 1) if metric not in SIGNALS else np.array([], int)
        bounded = self.agreement(metric, [pairs[i] for i in short], "bounded", spearman=True)
        gains = bounded.n > found.n[short]
        lines = []
        for statistic in found.draws:
            value, (low, high) = found.value(statistic), found.interval(statistic)
            second = np.full((4, len(pairs)), np.nan)
            if gains.any():
                figures = [bounded.value(statistic), *bounded.interval(statistic), bounded.n]
                second[:, short[gains]] = np.array(figures)[:, gains]
            notes = [
                None if np.isfinite(one) else self.why_not(metric, pair, n)
                for one, pair, n in zip(value, pairs, found.n, strict=True)
            ]
            columns = [
                *(None, *zip(*pairs, strict=True), metric, statistic),
                *(value, low, high, found.n, found.prompts, coverage, *second, notes),
            ]
            lines.append(pd.DataFrame(dict(zip(COLUMNS, columns, strict=True))))
        return lines

    def why_not(self, metric: str, pair: Pair, n: int) -> str:
        if n >= FEWEST_ROWS:
            return "a signal is constant"
        for name, side in zip(pair, (surrogate_side(metric), metric), strict=True):
            if side in SIGNALS and SIGNALS[side] not in self.study.models[name].edited:
                return f"{name} gives no access to its {SIGNALS[side]}"
        return f"the models share {n} values, and {FEWEST_ROWS} are needed"
