"""Which fields and which recurring text drive the target."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from jaxfid.auditing.dominance import Kind, choices_among, kinds_of
from jaxfid.auditing.section import Section
from jaxfid.auditing.sentences import share
from jaxfid.metrics.shares import share_of
from jaxfid.study.study import Study

#: A text is worth a sentence if it moves the target this many times as much as the mean segment.
_NOTABLE = 1.5
#: A candidate whose share is this far from the target's looks elsewhere.
_APART = 0.15


def drivers(
    study: Study, target: str, leader: str | None, names: Mapping[str, str]
) -> Section | None:
    """Among many labels, `study` must be that of the target's chosen label."""
    effects = study.models[target].attribution
    known, sizes = np.isfinite(effects), np.abs(effects)
    if not sizes[known].any():
        return None
    others = np.abs(study.models[leader].attribution) if leader else np.full_like(sizes, np.nan)
    both, own = known & np.isfinite(others), study.applies(target)
    choices = choices_among(study, target, own)

    def line(kind: Kind) -> dict[str, object]:
        at, total = kind.segments & known, others[both].sum()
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
            "candidate_share": others[at & both].sum() / total if total else np.nan,
            "in_words": kind.in_words,
        }

    lines = [line(kind) for kind in kinds_of(study) if 0 < known[kind.segments].sum() < known.sum()]
    if not lines:
        return None
    table = pd.DataFrame(lines)
    table = table.iloc[np.lexsort((-table["share"], table["kind"].factorize()[0]))]
    said = list(_sentences(table, names[target], names[leader] if leader else None))
    return Section(table.drop(columns="in_words").reset_index(drop=True), said)


def _sentences(table: pd.DataFrame, target: str, leader: str | None) -> Iterator[str]:
    """Of the strongest field, and of the text and the place that stand out most."""
    table = table.assign(times=table["share"] / table["share_of_segments"])
    fields = table[table["kind"] == ("field" if "field" in set(table["kind"]) else "role")]
    texts = table[(table["kind"] == "recurring text") & (table["times"] >= _NOTABLE)]
    places = table[(table["kind"] == "position") & (table["times"] >= _NOTABLE)]
    chosen = pd.concat([fields.head(1), texts.head(1)])
    for line in (chosen if len(chosen) else places.head(1)).to_dict("records"):
        said = (
            f"Of all that the edits move {target}, {share(line['share'])} comes from "
            f"{line['in_words']}, which makes up {share(line['share_of_segments'])} of the segments"
        )
        if abs(line["candidate_share"] - line["share"]) >= _APART:
            said += f"; for {leader} it is {share(line['candidate_share'])}"
        yield f"{said}."
