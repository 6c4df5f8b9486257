"""The target's top segments, and any kind of segment that is on top too often to be news."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxfid.auditing.words import quoted
from jaxfid.stats.shares import Choices, share_of
from jaxfid.study.baseline import recurring_text
from jaxfid.study.fidelity import FIXED_TEXT, field_groups
from jaxfid.study.study import Study

#: A kind dominates if it holds this share of the tops, and this many times its share by chance.
_LEAST_SHARE, _TIMES_CHANCE = 1 / 3, 1.5
#: Many kinds are tried, so the interval that must clear chance is this much wider than at 95%.
_STRETCH = 1.5


class Kind(NamedTuple):
    """The segments of one field, role, position or recurring text."""

    kind: str
    name: str
    segments: Bool[np.ndarray, " segments"]

    @property
    def in_words(self) -> str:
        if self.kind == "position":
            return f"the {self.name} segment"
        if self.kind == "role":
            return f"the {self.name} text"
        if self.kind == "field" and self.name == FIXED_TEXT:
            return "the template's own text"
        return f"the {'field' if self.kind == 'field' else 'text'} {quoted(self.name)}"


class DominantKind(NamedTuple):
    """`share` is of the prompts whose top segment is among `segments`."""

    name: str
    segments: Bool[np.ndarray, " segments"]
    share: float


def sizes_of(study: Study, target: str) -> Float[np.ndarray, " segments"]:
    """The size of each attribution. NaN in a prompt of which only some segments were scored."""
    segments, own = study.segments, study.applies(target)
    keys = [segments["row"], segments["role"]]
    scored = pd.Series(own).groupby(keys).transform("sum").to_numpy()
    partial = own & (scored < segments["count"].to_numpy())
    if study.ablation.sample:
        # A sample can miss a whole message, and leave no trace of it.
        roles = segments["role"][own].groupby(segments["row"]).nunique()
        partial |= (segments["row"].map(roles) < roles.max()).to_numpy()
    return np.where(partial, np.nan, np.abs(study.models[target].attribution))


def choices_among(study: Study, target: str, kept: Bool[np.ndarray, " segments"]) -> Choices:
    """Guesses must be cut down to `kept` too."""
    return Choices(study.owner[kept], sizes_of(study, target)[kept], len(study.answers))


def kinds_of(study: Study) -> Iterator[Kind]:
    segments = study.segments
    if (fields := field_groups(study)) is not None:
        yield from (Kind("field", name, np.asarray(fields == name)) for name in fields.categories)
    roles = segments["role"].unique()
    if len(roles) > 1:
        yield from (Kind("role", r, (segments["role"] == r).to_numpy(bool)) for r in roles)
    texts = recurring_text(segments["text"])
    for text in texts.dropna().unique():
        yield Kind("recurring text", text, (texts == text).to_numpy(bool, na_value=False))
    yield Kind("position", "last", at_end(study, last=True))
    yield Kind("position", "first", at_end(study, last=False))


def at_end(study: Study, last: bool) -> Bool[np.ndarray, " segments"]:
    """Each prompt's first or last segment. Released scores have system text, and then user text."""
    segments = study.segments
    turn = segments["turn"].fillna((segments["role"] != "system").astype(int)).to_numpy(int)
    ordinal = segments["ordinal"].to_numpy(int)
    # Runs that cut one message in different ways each have a last segment.
    from_edge = segments["count"].to_numpy(int) - ordinal if last else ordinal
    place = from_edge + (from_edge.max(initial=0) + 1) * (-turn if last else turn)
    nearest = np.full(len(study.answers), np.inf)
    np.minimum.at(nearest, study.owner, place)
    return place == nearest[study.owner]


def dominant_kind(study: Study, target: str) -> DominantKind | None:
    """The kind that is on top most often beyond chance, such as a question after its passage."""
    own = study.applies(target)
    choices = choices_among(study, target, own)
    if not choices.offered.any():
        return None
    found, widest = None, 0.0
    for kind in kinds_of(study):
        held = share_of(choices.held_by(kind.segments[own]), study.cluster, _STRETCH)
        chance = (choices.total(kind.segments[own]) / choices.segments.clip(1))[choices.offered]
        often = held.value >= max(_LEAST_SHARE, _TIMES_CHANCE * chance.mean())
        # Of two names for nearly the same segments, the earlier kind says more.
        if often and held.lo > chance.mean() and held.value - chance.mean() > widest + 0.01:
            found = DominantKind(kind.in_words, kind.segments, held.value)
            widest = held.value - chance.mean()
    return found
