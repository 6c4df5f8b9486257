"""Finds one prompt's strongest segments, with few deletions.

A group of segments that matters is cut in three, and each part is deleted, down to single segments.
A proposer's favourites are deleted alone at once, and all the rest as one group. Each round follows
from the scores so far and from nothing else, so a second search asks for the same variants.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxfid.data.variants import Group

#: How far a deletion lowers the objective, and then each sentence of a response. NaN where the
#: variant has no value.
Drop = Float[np.ndarray, " columns"]
#: Places among the prompt's segments, the likeliest sources first.
Segments = tuple[int, ...]

#: Two parts would take more variants, as well as more rounds.
_PARTS = 3
#: A sentence whose strongest source has less than this share of another's has none to speak of.
_NEGLIGIBLE = 0.1
_ROUNDING = 1e-6
#: A proposer's favourites get this share of the budget, or so many variants if that is more.
_PROPOSED_SHARE, _FEWEST_PROPOSED = 0.25, 8
#: The unedited prompt, and the deletions of the favourites, of the rest and of both.
_OVERHEAD = 4
_MOST_COPIES = 3
#: Deleting the last copy gives the whole effect at once, and nothing gives a share between these.
_NONE_OF_IT, _ALL_OF_IT = 0.3, 0.7


class Copies(NamedTuple):
    """Segments that stand in for each other: only deleting all of them has much effect."""

    segments: Segments
    column: int
    together: float
    #: The largest size of one's own effect.
    alone: float


class _Lead(NamedTuple):
    """Groups to delete next, for the sake of an effect that has been seen but not yet placed."""

    effect: Drop
    groups: list[Group]
    #: The most variants that it takes to follow it to a single segment.
    cost: int


class _Unmeasured(Exception):
    def __init__(self, group: Group, cost: int) -> None:
        self.group, self.cost = group, cost


class _Gradual(Exception):
    """An effect comes in small steps, and so from many segments."""


@dataclass
class Search:
    """The caller scores each `next_round`, and adds it to `drops`."""

    segments: Segments
    #: In variants, with the unedited prompt.
    budget: int
    #: How many of the first `segments` are deleted alone, whatever their groups show.
    proposed: int = 0
    #: A group's drop of up to this size is not followed.
    faint: float = 0.0
    drops: dict[Group, Drop] = field(default_factory=dict)
    #: A drop of up to this size may be chance.
    noise: float = _ROUNDING

    @classmethod
    def start(
        cls,
        count: int,
        budget: int,
        proposal: Float[np.ndarray, " count"] | None = None,
        faint: float = 0.0,
    ) -> "Search":
        """`proposal` estimates each segment's effect."""
        if count < budget:
            return cls(tuple(range(count)), budget, count, faint)
        if proposal is None or np.isnan(proposal).all():
            return cls(tuple(range(count)), budget)
        order = np.argsort(-np.abs(np.nan_to_num(proposal)), kind="stable")
        proposed = max(int(_PROPOSED_SHARE * budget), min(_FEWEST_PROPOSED, budget - _OVERHEAD))
        return cls(tuple(order.tolist()), budget, proposed, faint)

    def next_round(self) -> list[Group]:
        """Empty once the budget is spent, or nothing more is worth it."""
        room = self.budget - 1 - len(self.drops)
        if not self.drops:
            favourites = [(segment,) for segment in self.segments[: self.proposed]]
            first = [*favourites, *self._parts(self.segments), self.segments]
            return list(dict.fromkeys(map(Group, filter(None, first))))[:room]
        # A proposer has shown the few strongest already, unless the rest could beat them.
        least = 1 if self.proposed else _ROUNDING
        groups: list[Group] = []
        for promise, lead in self._ranked_leads():
            if promise >= least and lead.cost <= room:
                groups += lead.groups
                room -= lead.cost
                least = max(least, promise / 2)  # Much weaker leads wait for what is left.
        return list(dict.fromkeys(groups))

    @property
    def unfinished(self) -> bool:
        """Whether a group that was not taken apart matters more than any single segment."""
        strongest = max(self._strongest().max(), self.noise)
        return any(np.abs(lead.effect).max() > strongest for _, lead in self._ranked_leads())

    @property
    def copies(self) -> list[Copies]:
        """Those that matter about as much as the strongest single segment, or more."""
        walked = (item for item in self._walk(self.segments) if isinstance(item, Copies))
        least = self._scale() / 2
        return [copies for copies in walked if abs(copies.together) > least[copies.column]]

    def _ranked_leads(self) -> list[tuple[float, _Lead]]:
        """Each with its effect, as a multiple of the strongest segment's on the same column."""
        scale = self._scale()
        leads = [item for item in self._walk(self.segments) if isinstance(item, _Lead)]
        leads = [lead for lead in leads if np.abs(lead.effect).max() > self.faint]
        promises = [float((np.abs(lead.effect) / scale).max()) for lead in leads]
        return sorted(zip(promises, leads, strict=True), key=lambda ranked: -ranked[0])

    def _strongest(self) -> Drop:
        alone = [drop * (len(group) == 1) for group, drop in self.drops.items()]
        return np.abs(np.nan_to_num(alone)).max(0)

    def _scale(self) -> Drop:
        """A sentence with no source must not draw the search to its noise."""
        strongest = self._strongest()
        return np.maximum(strongest, max(_NEGLIGIBLE * strongest.max(), _ROUNDING))

    def _parts(self, segments: Segments) -> list[Segments]:
        if segments == self.segments[: self.proposed]:
            return [(segment,) for segment in segments]
        if segments == self.segments and self.proposed:
            return [segments[: self.proposed], segments[self.proposed :]]
        count = min(_PARTS, len(segments))
        cuts = [len(segments) * part // count for part in range(count + 1)]
        return [segments[start:end] for start, end in pairwise(cuts)]

    def _walk(self, segments: Segments) -> Iterator[_Lead | Copies]:
        if len(segments) == 1:
            return
        parts, whole = self._parts(segments), self.drops.get(Group(segments))
        if missing := [group for group in map(Group, parts) if group not in self.drops]:
            assert whole is not None
            # A deletion that leaves no answer at all has an effect, and may hide others.
            yield _Lead(np.where(np.isnan(whole), np.inf, whole), missing, _cost(len(segments)))
            return
        for part in parts:
            yield from self._walk(part)
        if whole is not None:
            yield from self._shared_effect(whole, parts)

    def _shared_effect(self, whole: Drop, parts: Sequence[Segments]) -> Iterator[_Lead | Copies]:
        """Where a group matters far more than its parts, some of them may say the same."""
        drops = np.array([self.drops[Group(part)] for part in parts])
        excess = np.nan_to_num(whole - drops.sum(0))
        excess[excess * whole <= 0] = 0
        column = int(np.abs(excess).argmax())
        is_weak = np.abs(drops[:, column]) < abs(excess[column]) / 4
        if is_weak.sum() < 2 or abs(excess[column]) <= self.noise:
            return
        weak = (part for part, flag in zip(parts, is_weak, strict=True) if flag)
        try:
            yield from self._copies_among(tuple(chain(*weak)), column, excess[column])
        except _Unmeasured as unmeasured:
            yield _Lead(excess, [unmeasured.group], unmeasured.cost)
        except _Gradual:
            return

    def _copies_among(self, suspects: Segments, column: int, excess: float) -> Iterator[Copies]:
        """Each copy ends the shortest run of suspects that must go, beside the copies so far."""
        cost = 2 * len(suspects).bit_length() + 4  # For a pair.

        def drop(segments: Segments) -> float:
            nonlocal cost
            if (group := Group(segments)) not in self.drops:
                raise _Unmeasured(group, max(cost, 1))
            cost -= 1
            return float(self.drops[group][column])

        def suffices(segments: Segments) -> bool:
            if _NONE_OF_IT < (share := drop(segments) / excess) < _ALL_OF_IT:
                raise _Gradual
            return bool(share >= _ALL_OF_IT)

        if not suffices(suspects):
            return
        copies: Segments = ()
        while suspects and len(copies) < _MOST_COPIES:
            runs = [copies + suspects[:length] for length in range(1, len(suspects))]
            last = bisect_left(runs, True, key=suffices)
            copies, suspects = (*copies, suspects[last]), suspects[:last]
            if suffices(copies):
                together, alone = drop(copies), [abs(drop((copy,))) for copy in copies]
                if abs(together) > max(2 * sum(alone), self.noise):
                    yield Copies(tuple(sorted(copies)), column, together, max(alone))
                return


def _cost(size: int) -> int:
    return min(size, _PARTS) + _cost(math.ceil(size / _PARTS)) if size > 1 else 0
