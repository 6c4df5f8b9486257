"""A level's values beside the baseline: what needs no ablation, and what a candidate adds to it."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfid.core import Metric
from jaxfid.signals.outputs import SENTENCE_LOG_PROBS, SOURCES, is_sampled
from jaxfid.stats.agreement import FEWEST_ROWS, Series, agree, present
from jaxfid.stats.bootstrap import Agreement
from jaxfid.stats.held_out import nearest_others
from jaxfid.stats.shares import Estimate
from jaxfid.study.attributions import Attributions
from jaxfid.study.baseline import Baseline, Features, Rows, explained, spreads
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import Imputation


class Beside(NamedTuple):
    """A fidelity, that of the baseline on the same cases, and what the baseline is fitted from."""

    fidelity: Estimate = Estimate()
    baseline: float = np.nan
    features: Sequence[str] = ()


def estimates(agreement: Agreement) -> list[Estimate]:
    lines = explained(agreement)[["value", "lo", "hi"]].to_numpy().tolist()
    return [Estimate(*line) for line in lines]


class AgainstBaseline:
    """Attributions are those that a reader sees: among many labels, of the target's choice."""

    def __init__(self, comparison: Comparison, metric: Metric, shown: Attributions) -> None:
        self.comparison, self.metric, self.shown = comparison, metric, shown
        self.study, self.target = comparison.study, shown.reference
        self._baselines: dict[Imputation, Baseline] = {}

    def beyond(self, names: Sequence[str], rows: Rows, imputation: Imputation) -> Agreement:
        """Of what the baseline leaves of both. It is 0 for a candidate of which nothing is left,
        and is not measured where nothing is left of the target."""
        left = []
        for name in names:
            x, y = self._sides(name, imputation)
            if (shared := rows & present(x) & present(y)).sum() < FEWEST_ROWS:
                left.append((np.full_like(x, np.nan), y))
                continue
            habits = {} if self.metric.per_prompt else self._habits(name, x, shared, imputation)
            left.append(self.baseline(imputation).leaves(x, y, shared, habits))
        agreement = agree(left, self.comparison.cluster(self.metric), self.study.weights)
        flat = np.isnan(agreement.value("r")) & (agreement.n >= FEWEST_ROWS)
        for draws in (*agreement.draws.values(), agreement.rv_unbiased):
            if draws is not None:
                draws[flat] = 0
        pairs, sampling = [(name, self.target) for name in names], self.comparison.sampling
        if is_sampled(self.metric):
            return sampling.denoised(agreement, self.metric, pairs, rows)
        return agreement

    def beside(self, names: Sequence[str], rows: Rows, within: bool = False) -> list[Beside]:
        """Two models may agree only on which prompts are easily swayed. `within` takes each
        prompt's mean from its values, which leaves how they tell its segments apart."""
        if not names:
            return []
        baseline, models, fits = self.baseline("listed"), [], []
        for x, y in (self._sides(name, "listed") for name in names):
            shared = rows & present(x) & present(y)
            fits.append(fit := baseline.fit(y, shared, within=within))
            models.append((baseline.on(x, shared, within), fit.y))
        cluster, weights = self.comparison.cluster(self.metric), self.study.weights
        fitted = baseline.table(fits, weights[:1])["value"].tolist()
        lines = estimates(agree(models, cluster, weights)), fitted, [fit.features for fit in fits]
        return list(map(Beside, *lines))

    def baseline(self, imputation: Imputation = "listed") -> Baseline:
        if imputation not in self._baselines:
            comparison, metric = self.comparison, self.metric
            leaning = self._leaning(self.target, imputation, "the target's log-odds")
            features, cluster = comparison.features(metric) | leaning, comparison.cluster(metric)
            self._baselines[imputation] = Baseline(features, cluster, self._wholes)
        return self._baselines[imputation]

    @cached_property
    def _wholes(self) -> Int[np.ndarray, " rows"] | None:
        """Numbers the unedited values that the rows were taken from."""
        if self.metric == SOURCES:
            return self.study.links.groupby(["prompt", "sentence"]).ngroup().to_numpy()
        return None if self.metric.per_prompt else self.study.owner

    def _sides(self, name: str, imputation: Imputation) -> tuple[Series, Series]:
        metric, pair = self.metric, (name, self.target)
        if is_sampled(metric) and not metric.per_prompt:
            x, y = (self.shown.by_segment[model] for model in pair)
        elif self.study.objective.pairwise and not (metric.per_prompt or metric.cross):
            x, y = (self.shown.study.models[model].effect(imputation) for model in pair)
        else:
            x, y = self.comparison.seen(
                metric, pair, "listed" if is_sampled(metric) else imputation
            )
        return x, y

    def _habits(self, name: str, x: Series, rows: Rows, imputation: Imputation) -> Features:
        """What a candidate would give without reading the segment. Its values at the same place in
        the prompts on which it leans most alike stand for any function of those two."""
        values = np.where(rows, x, np.nan)
        leaning, cluster = self._unedited(name, imputation), self.comparison.cluster(self.metric)
        segments = self.study.segments.iloc[self.comparison.segment_of(self.metric)]
        ordinal, count = segments[["ordinal", "count"]].to_numpy(int).T
        places = ordinal, count - ordinal, ordinal + count * count
        alike = [nearest_others(values, np.nan_to_num(leaning), at, cluster) for at in places]
        straight = {} if self.metric.cross else self._leaning(name, imputation, "its own log-odds")
        return straight | {"its values in other prompts": np.column_stack(alike)}

    def _leaning(self, name: str, imputation: Imputation, title: str) -> Features:
        if self.metric.per_prompt:
            return {}
        values = self._unedited(name, imputation)
        forms = {title: values if self.metric.signed else np.abs(values)}
        if name == self.target:
            forms["the target's label"] = np.sign(values)
        return {
            f"{form} by {way}": columns * values[:, None]
            for way, columns in self._spreads.items()
            for form, values in forms.items()
        }

    @cached_property
    def _spreads(self) -> Features:
        return spreads(self.comparison.features(self.metric))

    def _unedited(self, name: str, imputation: Imputation) -> Float[np.ndarray, " rows"]:
        scores, links = self.shown.study.models[name], self.study.links
        if self.metric == SOURCES:
            return scores.by_prompt(SENTENCE_LOG_PROBS)[links["prompt"], links["sentence"]]
        values = self.shown.values[name] if self.shown.replies else scores.value(imputation)
        return values[self.study.owner]
