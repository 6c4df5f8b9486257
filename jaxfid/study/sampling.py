"""Sampled fidelity: a study's figures for the pairs in which a model gave only text."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float

from jaxfid.core import Metric
from jaxfid.stats.agreement import FEWEST_ROWS
from jaxfid.stats.sampled import (
    FEWEST_REPLIES,
    Counts,
    DenoisedAgreement,
    Layout,
    Pairing,
    Rescaling,
    SampledFigure,
    Scale,
)
from jaxfid.study.scores import ModelScores, Reading
from jaxfid.study.tally import Tally

if TYPE_CHECKING:
    from jaxfid.study.study import Study

Pair = tuple[str, str]

NOT_BY_SUBSETS = "sampled changes need each segment deleted alone (ablation.method=leave_one_out)"


@dataclass(frozen=True)
class Sampling:
    """A pair and its mirror image have the same figure, and share one fit."""

    study: "Study"
    _pairings: dict[tuple[Pair, Reading], Pairing] = field(default_factory=dict)

    @cached_property
    def names(self) -> list[str]:
        """The models that gave only text."""
        return [name for name, scores in self.study.models.items() if scores.sampled]

    def among(self, pairs: Sequence[Pair]) -> list[Pair]:
        return [pair for pair in pairs if pair[0] in self.names or pair[1] in self.names]

    def agreement(
        self,
        metric: Metric,
        pairs: Sequence[Pair],
        reading: Reading = "listed",
        rows: Bool[np.ndarray, " rows"] | None = None,
    ) -> DenoisedAgreement:
        weights = self.study.weights
        figures = [SampledFigure(np.full(len(weights), np.nan), 0, 0, 0.0)] * len(pairs)
        for at, pair in enumerate(pairs):
            if self.among([pair]) and (metric.per_prompt or len(self.layout.owner)):
                figures[at] = self.pairing(pair, reading).figure(metric.per_prompt, weights, rows)
        r = np.reshape([one.r for one in figures], (len(pairs), len(weights)))
        n, prompts, telling = np.reshape([one[1:] for one in figures], (-1, 3)).T
        return DenoisedAgreement.of(r, n.astype(int), prompts.astype(int), telling)

    def present(self, metric: Metric, pair: Pair) -> Bool[np.ndarray, " rows"]:
        """The rows that the pair's figure rests on."""
        if self.study.fitted and not metric.per_prompt:
            return np.zeros(len(self.study.segments), bool)
        x, y = self.pairing(pair).sides(metric.per_prompt)
        return np.isfinite(x.values + y.values).all(1)

    def why_not(self, metric: Metric, pair: Pair, n: int) -> str:
        if self.study.fitted and not metric.per_prompt:
            return NOT_BY_SUBSETS
        for name in pair:
            if name in self.names and self.study.models[name].replies < FEWEST_REPLIES:
                return f"one reply a variant cannot show how much {name} varies; draw two or more"
        if n < FEWEST_ROWS:
            return f"the models share {n} values, and {FEWEST_ROWS} are needed"
        what = "from prompt to prompt" if metric.per_prompt else "under the edits"
        return f"a model's answers change {what} no more than by chance"

    @cached_property
    def layout(self) -> Layout:
        """Subsets have no edit for each segment, and leave only the prompts."""
        study = self.study
        offered = next(iter(study.models.values())).contrast.offered
        options = None if offered is None or offered.all() else offered.sum(1)
        return Layout(study.owner[:0] if study.fitted else study.owner, study.cluster, options)

    def tally(self, name: str) -> Tally:
        tally = self.study.models[name].tally
        return tally.of_first_two() if self.study.task.readout == "first_two" else tally

    def counts(self, name: str) -> Counts:
        return self.tally(name).counts[: len(self.layout.prompt_of)]

    def scale(self, *names: str) -> Scale:
        depth = min(self.tally(name).depth for name in names)
        return Scale(depth, self.study.models[names[0]].contrast.worth)

    def pairing(self, pair: Pair, reading: Reading = "listed") -> Pairing:
        counted = [name for name in self.names if name in pair]
        other = pair[0] if pair[1] == counted[0] else pair[1]
        if reading == "bounded" and (other in counted or self.study.models[other].ran_here):
            reading = "listed"
        if (key := ((counted[0], other), reading)) not in self._pairings:
            own, *rest = map(self.counts, counted)
            beside = rest[0] if rest else self._rescaling(self.study.models[other], own, reading)
            self._pairings[key] = Pairing(self.layout, self.scale(*counted), own, beside)
        return self._pairings[key]

    def _rescaling(self, scores: ModelScores, counts: Counts, reading: Reading) -> Rescaling:
        log_probs = scores.prediction(reading)[self.layout.prompt_of]
        if edits := len(self.layout.owner):
            log_probs[-edits:] -= scores.response(reading)
        offered = np.ones(counts.shape, bool)
        if scores.contrast.offered is not None:
            offered = scores.contrast.offered[self.layout.prompt_of, : counts.shape[1]]
        return Rescaling(log_probs[:, : counts.shape[1]], counts, offered)


@dataclass(frozen=True, kw_only=True)
class _OnScale(ModelScores):
    """A model whose `log_odds` and `attribution` are those that sampled fidelity compares."""

    answers: Float[np.ndarray, " prompts"]
    changes: Float[np.ndarray, " segments"]

    @cached_property
    def log_odds(self) -> Float[np.ndarray, " prompts"]:
        return self.answers

    @cached_property
    def attribution(self) -> Float[np.ndarray, " segments"]:
        return self.changes


def on_sampled_scale(study: "Study", target: str | None) -> "Study":
    """For showing single prompts, where the target gave only text; any other study is unchanged.

    `log_odds` and `attribution` then hold smoothed counts, and for a model with log-probabilities
    what it would be expected to show in their place. They are not log-odds. Among many labels
    they are of the label that the target gave most. With no target, the first such model serves.
    """
    sampling = Sampling(study)
    if target not in study.models:
        target = next(iter(sampling.names), None)
    if target is None or target not in sampling.names or isinstance(study.models[target], _OnScale):
        return study
    of_chosen = study.task.pairwise or study.task.readout == "choice"
    counts, layout = sampling.counts(target), sampling.layout
    prompts = len(study.answers)
    chosen = counts[:prompts].argmax(1) if of_chosen else np.zeros(prompts, int)
    models: dict[str, ModelScores] = {}
    for name, scores in study.models.items():
        if scores.sampled:
            scaled = sampling.scale(target, name).of_counts(sampling.counts(name))
        else:
            scaled = sampling.pairing((name, target)).scaled[0]
        values = scaled.values[np.arange(len(counts)), chosen[layout.prompt_of]]
        changes = values[layout.owner] - values[prompts:]
        own = {one.name: getattr(scores, one.name) for one in fields(ModelScores)}
        if of_chosen:
            own["contrast"] = replace(scores.contrast, chosen=chosen.astype(float))
        models[name] = _OnScale(
            **own,
            answers=values[:prompts],
            changes=np.full(len(study.segments), np.nan) if study.fitted else changes,
        )
    task = replace(study.task, readout="choice") if of_chosen else study.task
    return replace(study, task=task, models=models)
