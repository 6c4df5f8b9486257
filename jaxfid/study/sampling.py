"""Models that gave only text: their fidelity, and what their replies leave unseen."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxfid.core import Metric
from jaxfid.core.errors import counted
from jaxfid.core.objective import Occurrence
from jaxfid.stats.agreement import FEWEST_ROWS, present
from jaxfid.stats.bootstrap import Agreement
from jaxfid.stats.held_out import within
from jaxfid.stats.sampled import (
    FEWEST_REPLIES,
    Counts,
    DenoisedAgreement,
    Layout,
    Pairing,
    Rescaling,
    SampledFigure,
    Scale,
    saturated_at,
    spreads,
)
from jaxfid.study.scores import Imputation, LabelCounts
from jaxfid.study.study import Study

Pair = tuple[str, str]

#: With more of the variation than this from noise, replies are worth more than prompts.
_MOSTLY_NOISE = 0.5
#: A change in the saturated share that is worth twice the replies.
_WORTH_SEEING = 0.1
#: With more replies than this lacking a label, that is the first thing to mend.
_OFTEN_UNLABELLED = 0.2
#: A smaller share is too roughly known to divide by.
_LEAST_RELIABLE = 0.25


@dataclass(frozen=True)
class Saturation:
    """One model's line of sampling.csv. Variants include the unedited prompts."""

    model: str
    #: For each variant, and the number at which smoothed log-odds are taken.
    replies: int
    depth: int
    variants: int
    #: The replies with no label, and the variants that are left with too few.
    unlabelled_replies: int
    unusable_variants: int
    #: The variants whose replies all gave one label, and how many would at half the replies.
    saturated_variants: int
    saturated_at_half: float
    edits: int
    #: The edits after which, as before, every reply gave the same label.
    silent_edits: int
    #: The share of the variance of its changes, or without edits of its answers, that is noise.
    noise_share: float


@dataclass(frozen=True)
class Sampling:
    """A pair and its mirror image have the same statistic, and share one fit."""

    study: Study
    _pairings: dict[tuple[Pair, Imputation], Pairing] = field(default_factory=dict)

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
        imputation: Imputation = "listed",
        rows: Bool[np.ndarray, " rows"] | None = None,
    ) -> DenoisedAgreement:
        weights = self.study.weights
        results = [SampledFigure(np.full(len(weights), np.nan), 0, 0, 0.0)] * len(pairs)
        for at, pair in enumerate(pairs):
            if self.among([pair]) and (metric.per_prompt or len(self.layout.owner)):
                pairing = self.pairing(pair, imputation)
                results[at] = pairing.figure(metric.per_prompt, weights, rows)
        r = np.reshape([result.r for result in results], (len(pairs), len(weights)))
        n, prompts, telling = np.reshape([result[1:] for result in results], (-1, 3)).T
        return DenoisedAgreement.of(r, n.astype(int), prompts.astype(int), telling)

    def denoised(
        self,
        seen: Agreement,
        metric: Metric,
        pairs: Sequence[Pair],
        rows: Bool[np.ndarray, " rows"],
    ) -> DenoisedAgreement:
        """An agreement of what a fit leaves of those rows, with the noise of counting taken out.
        The fit takes away no noise, so this errs low."""
        shares = np.array([[self._reliability(metric, pair, rows)] for pair in pairs])
        r = seen.draws["r"] / np.sqrt(shares)
        return DenoisedAgreement.of(r, seen.n, seen.prompts, seen.prompts.astype(float))

    def _reliability(self, metric: Metric, pair: Pair, rows: Bool[np.ndarray, " rows"]) -> float:
        """The share of an r² that the noise leaves; for edits, within prompts."""
        sides = self.pairing(pair).sides(metric.per_prompt)
        if (rows := rows & present(sides[0].values + sides[1].values)).sum() < FEWEST_ROWS:
            return 1.0
        owner = np.zeros(rows.sum(), int) if metric.per_prompt else self.layout.owner[rows]
        kept, shares = 1 - 1 / np.bincount(owner)[owner], []
        for side in (side.at(rows) for side in sides):
            seen = np.square(within(side.values, owner)).sum()
            noise = kept @ (side.shared if metric.per_prompt else side.own)
            shares.append(1 - noise / seen if seen else 1)
        return max(float(np.prod(np.clip(shares, 0, 1))), _LEAST_RELIABLE)

    def why_not(self, metric: Metric, pair: Pair, n: int) -> str:
        for name in pair:
            if name in self.names and self.study.models[name].replies < FEWEST_REPLIES:
                return f"one reply a variant cannot show how much {name} varies; draw two or more"
        if n < FEWEST_ROWS:
            return f"the models share {n} values, and {FEWEST_ROWS} are needed"
        what = "from prompt to prompt" if metric.per_prompt else "under the edits"
        return f"a model's answers change {what} no more than by chance"

    @cached_property
    def layout(self) -> Layout:
        study, offered = self.study, self.study.objective.offered
        options = None if offered is None or offered.all() else offered.sum(1)
        asked = [prompt.question if prompt else at for at, prompt in enumerate(study.asked)]
        return Layout(study.owner, study.cluster, options, pd.Series(asked).factorize()[0])

    def replies(self, name: str) -> LabelCounts:
        return self.study.models[name].counts.compared(self.study.objective)

    def scale(self, *names: str) -> Scale:
        depth = min(self.replies(name).depth for name in names)
        return Scale(depth, self.study.objective.worth)

    def pairing(self, pair: Pair, imputation: Imputation = "listed") -> Pairing:
        sampled = [name for name in self.names if name in pair]
        other = pair[0] if pair[1] == sampled[0] else pair[1]
        if imputation == "bounded" and (other in sampled or self.study.models[other].ran_here):
            imputation = "listed"
        if (key := ((sampled[0], other), imputation)) not in self._pairings:
            counts, *rest = (self.replies(name).counts for name in sampled)
            beside = rest[0] if rest else self._rescaling(other, counts, imputation)
            self._pairings[key] = Pairing(self.layout, self.scale(*sampled), counts, beside)
        return self._pairings[key]

    def on_scale_of(self, reference: str, name: str) -> Float[np.ndarray, "variants columns"]:
        """A model's values as they are compared with those of a model that gave only text."""
        if name in self.names:
            return self.scale(reference, name).of_counts(self.replies(name).counts).values
        return self.pairing((name, reference)).scaled[0].values

    def _rescaling(self, name: str, counts: Counts, imputation: Imputation) -> Rescaling:
        scores = self.study.models[name]
        log_probs = scores.prediction(imputation)[self.layout.prompt_of]
        if edits := len(self.layout.owner):
            log_probs[-edits:] -= scores.response(imputation)
        offered = np.ones(counts.shape, bool)
        if scores.objective.offered is not None:
            offered = scores.objective.offered[self.layout.prompt_of, : counts.shape[1]]
        return Rescaling(log_probs[:, : counts.shape[1]], counts, offered)

    def saturation(self, name: str) -> Saturation:
        replies, layout = self.replies(name), self.layout
        counts, owner = replies.counts, self.study.models[name].owner
        asked, label = replies.replies > 0, np.where(replies.saturated, counts.argmax(1), np.nan)
        per_prompt = not len(layout.owner)
        series = layout.series(self.scale(name).of_counts(counts), per_prompt)
        known, noise_share = np.isfinite(series.values).all(1), np.nan
        if known.any():
            cluster = layout.cluster_of(per_prompt)[known]
            (spread,), (noise,) = spreads(series.at(known), cluster, self.study.weights[:1])
            noise_share = min(noise / spread, 1) if spread > 0 else np.nan
        return Saturation(
            model=name,
            replies=int(replies.replies.max()),
            depth=replies.depth,
            variants=int(asked.sum()),
            unlabelled_replies=int(replies.unlabelled.sum()),
            unusable_variants=int((asked & ~replies.usable).sum()),
            saturated_variants=int(replies.saturated.sum()),
            saturated_at_half=saturated_at(counts[replies.usable], replies.depth // 2),
            edits=int((replies.usable[owner] & replies.usable[replies.prompts :]).sum()),
            silent_edits=int((label[owner] == label[replies.prompts :]).sum()),
            noise_share=noise_share,
        )

    def table(self) -> pd.DataFrame:
        """The lines of sampling.csv."""
        return pd.DataFrame([asdict(self.saturation(name)) for name in self.names])

    def sentences(self, name: str) -> list[str]:
        """To be read as one paragraph."""
        seen, shown = self.saturation(name), self.study.names[name]
        is_event = isinstance(self.study.objective, Occurrence)
        times = "up to " * is_event + counted(seen.replies, "time")
        lack = "were cut short" if is_event else "gave no label"
        said = [
            f"{shown} gives only text, so it was asked {times} for each "
            "variant. Its sampled fidelity compares the answers that were seen, and is not the "
            "paper's fidelity of log-odds."
        ]
        if seen.replies < FEWEST_REPLIES:
            return [*said, "One reply shows nothing of its noise, so only its labels are compared."]
        if seen.unlabelled_replies:
            said.append(
                f"{seen.unlabelled_replies:,} of its replies {lack}, which leaves "
                f"{seen.unusable_variants:,} of {counted(seen.variants, 'variant')} without a "
                "value."
            )
        if not (usable := seen.variants - seen.unusable_variants):
            return said
        said.append(
            f"{seen.saturated_variants:,} of {counted(usable, 'variant')} "
            f"({seen.saturated_variants / usable:.0%}) were saturated: every reply gave one "
            "label."
        )
        if seen.silent_edits:
            said.append(
                f"So {seen.silent_edits:,} of {counted(seen.edits, 'edit')} show no change, "
                f"though they may move it anywhere between {0.05 ** (1 / seen.depth):.0%} sure and "
                "certain; whether a candidate agrees on that text is unknown."
            )
        return [*said, _advice(seen, usable)]


def _advice(seen: Saturation, usable: int) -> str:
    if seen.unlabelled_replies > _OFTEN_UNLABELLED * seen.replies * seen.variants:
        return (
            "The figures are of the labelled replies alone, which may be unlike the rest. Before "
            "buying more replies or prompts, have it give a label more often."
        )
    if seen.saturated_variants == usable:
        return (
            "Its replies never vary, so more of them would show nothing; only more prompts can "
            "narrow the interval. If it runs at a temperature of 0, raise that to 1."
        )
    if np.isnan(seen.noise_share):
        return "More replies would give more of the variants a value."
    noise = f"Chance accounts for {seen.noise_share:.0%} of the variation that is seen"
    gain = (seen.saturated_at_half - seen.saturated_variants) / usable
    if seen.noise_share > _MOSTLY_NOISE:
        return f"{noise}, so more replies would help more than more prompts."
    said = f"{noise}, so more prompts would narrow the interval more than more replies."
    worth = "so more would show more" if gain >= _WORTH_SEEING else "so more would show little"
    return f"{said} The second half of the replies took {gain:.0%} out of saturation, {worth}."
