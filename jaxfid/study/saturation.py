"""What a sampled model's replies leave unseen, and what would help."""

from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

from jaxfid.core.errors import counted
from jaxfid.stats.sampled import FEWEST_REPLIES, saturated_at, spreads
from jaxfid.study.sampling import Sampling

#: With more of the variation than this from noise, replies are worth more than prompts.
_MOSTLY_NOISE = 0.5
#: A change in the saturated share that is worth twice the replies.
_WORTH_SEEING = 0.1
#: With more replies than this lacking a label, that is the first thing to mend.
_OFTEN_UNLABELLED = 0.2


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


def saturation(sampling: Sampling, name: str) -> Saturation:
    tally, layout = sampling.tally(name), sampling.layout
    counts, owner = tally.counts, sampling.study.models[name].owner
    asked, label = tally.replies > 0, np.where(tally.saturated, counts.argmax(1), np.nan)
    per_prompt = not len(layout.owner)
    series = layout.series(sampling.scale(name).of_counts(sampling.counts(name)), per_prompt)
    known, noise_share = np.isfinite(series.values).all(1), np.nan
    if known.any():
        cluster = layout.cluster_of(per_prompt)[known]
        (seen,), (noise,) = spreads(series.at(known), cluster, sampling.study.weights[:1])
        noise_share = min(noise / seen, 1) if seen > 0 else np.nan
    return Saturation(
        model=name,
        replies=int(tally.replies.max()),
        depth=tally.depth,
        variants=int(asked.sum()),
        unlabelled_replies=int(tally.unlabelled.sum()),
        unusable_variants=int((asked & ~tally.usable).sum()),
        saturated_variants=int(tally.saturated.sum()),
        saturated_at_half=saturated_at(counts[tally.usable], tally.depth // 2),
        edits=int((tally.usable[owner] & tally.usable[tally.prompts :]).sum()),
        silent_edits=int((label[owner] == label[tally.prompts :]).sum()),
        noise_share=noise_share,
    )


def table(sampling: Sampling) -> pd.DataFrame:
    """The lines of sampling.csv."""
    return pd.DataFrame([asdict(saturation(sampling, name)) for name in sampling.names])


def sentences(sampling: Sampling, name: str) -> list[str]:
    """To be read as one paragraph."""
    found, shown = saturation(sampling, name), sampling.study.names[name]
    said = [
        f"{shown} gives only text, so it was asked {counted(found.replies, 'time')} for each "
        "variant. Its sampled fidelity compares the answers that were seen, and is not the "
        "paper's fidelity of log-odds."
    ]
    if found.replies < FEWEST_REPLIES:
        return [*said, "One reply shows nothing of its noise, so only its labels are compared."]
    if found.unlabelled_replies:
        said.append(
            f"{found.unlabelled_replies:,} of its replies gave no label, which leaves "
            f"{found.unusable_variants:,} of {counted(found.variants, 'variant')} without a value."
        )
    if not (usable := found.variants - found.unusable_variants):
        return said
    said.append(
        f"{found.saturated_variants:,} of {counted(usable, 'variant')} "
        f"({found.saturated_variants / usable:.0%}) were saturated: every reply gave one label."
    )
    if found.silent_edits:
        said.append(
            f"So {found.silent_edits:,} of {counted(found.edits, 'edit')} show no change, though "
            f"they may move it anywhere between {0.05 ** (1 / found.depth):.0%} sure and certain; "
            "whether a candidate agrees on that text is unknown."
        )
    return [*said, _advice(found, usable)]


def _advice(found: Saturation, usable: int) -> str:
    if found.unlabelled_replies > _OFTEN_UNLABELLED * found.replies * found.variants:
        return (
            "The figures are of the labelled replies alone, which may be unlike the rest. Before "
            "buying more replies or prompts, have it give a label more often."
        )
    if found.saturated_variants == usable:
        return (
            "Its replies never vary, so more of them would show nothing; only more prompts can "
            "narrow the interval. If it runs at a temperature of 0, raise that to 1."
        )
    if np.isnan(found.noise_share):
        return "More replies would give more of the variants a value."
    noise = f"Chance accounts for {found.noise_share:.0%} of the variation that is seen"
    gain = (found.saturated_at_half - found.saturated_variants) / usable
    if found.noise_share > _MOSTLY_NOISE:
        return f"{noise}, so more replies would help more than more prompts."
    said = f"{noise}, so more prompts would narrow the interval more than more replies."
    worth = "so more would show more" if gain >= _WORTH_SEEING else "so more would show little"
    return f"{said} The second half of the replies took {gain:.0%} out of saturation, {worth}."
