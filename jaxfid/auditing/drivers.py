"""Which fields and which recurring text drive the target."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxfid.auditing.dominance import Kind, choices_among, kinds_of
from jaxfid.auditing.part import VerdictPart
from jaxfid.core.digits import share
from jaxfid.stats.shares import share_of
from jaxfid.study.study import Study

#: A part is worth a sentence if its share of the effect is this far above that of the segments.
_NOTABLE = 0.05
#: A candidate whose share is this far from the target's looks elsewhere.
_APART = 0.15


def drivers(
    study: Study, target: str, leader: str | None, names: Mapping[str, str]
) -> VerdictPart | None:
    """Among many labels, `study` must be that of the target's chosen label."""
    effects = study.models[target].attribution
    known, sizes = np.isfinite(effects), np.abs(effects)
    if not sizes[known].any():
        return None
    others = np.abs(study.models[leader].attribution) if leader else np.full_like(sizes, np.nan)
    both, own = known & np.isfinite(others), study.applies(target)
    choices = choices_among(study, target, own)

    def line(kind: Kind) -> dict[str, Any]:
        at = kind.segments & known
        return {
            "kind": kind.kind,
            "name": kind.name,
            "segments": at.sum(),
            "prompts": len(np.unique(study.cluster[study.owner[at]])),
            "share": sizes[at].sum() / sizes[known].sum(),
            "share_of_segments": at.sum() / known.sum(),
            "top_share": share_of(choices.held_by(kind.segments[own]), study.cluster).value,
            "mean_size": sizes[at].mean(),
            "mean_effect": effects[at].mean(),
            "candidate_share": _share(others, at, both),
            # The candidate may lack whole parts, so the two are set side by side on what both have.
            "apart": abs(_share(others, at, both) - _share(sizes, at, both)),
            "excess": sizes[at].sum() / sizes[known].sum() - at.sum() / known.sum(),
            "in_words": kind.in_words,
        }

    lines = [line(kind) for kind in kinds_of(study) if 0 < known[kind.segments].sum() < known.sum()]
    if not lines:
        return None
    table = pd.DataFrame(lines)
    table = table.iloc[np.lexsort((-table["share"], table["kind"].factorize()[0]))]
    said = list(_sentences(lines, names[target], names[leader] if leader else None))
    return VerdictPart(
        table.drop(columns=["apart", "excess", "in_words"]).reset_index(drop=True), said
    )


def _share(
    sizes: Float[np.ndarray, " segments"],
    part: Bool[np.ndarray, " segments"],
    among: Bool[np.ndarray, " segments"],
) -> float:
    """Unknown, and not all or nothing, unless there are values both in the part and outside it."""
    if not ((among & part).any() and (among & ~part).any() and sizes[among].any()):
        return np.nan
    return float(sizes[among & part].sum() / sizes[among].sum())


def _sentences(lines: list[dict[str, Any]], target: str, leader: str | None) -> Iterator[str]:
    """Of the field, and of the recurring text, whose effect most exceeds its part of the text."""

    def foremost(kind: str) -> dict[str, Any] | None:
        own = [one for one in lines if one["kind"] == kind and one["excess"] >= _NOTABLE]
        return max(own, key=lambda one: one["excess"], default=None)

    # Where no field stands out, the news is the one that holds the most.
    parts = "field" if any(one["kind"] == "field" for one in lines) else "role"
    own = [one for one in lines if one["kind"] == parts]
    largest = max(own, key=lambda one: one["share"], default=None)
    chosen = [foremost(parts) or largest, foremost("recurring text")]
    for line in filter(None, chosen if any(chosen) else [foremost("position")]):
        said = (
            f"Of all that the edits move {target}, {share(line['share'])} comes from "
            f"{line['in_words']}, which makes up {share(line['share_of_segments'])} of the segments"
        )
        if line["apart"] >= _APART:
            said += f"; of what moves {leader}, {share(line['candidate_share'])} does"
        yield f"{said}."
