"""Which variants are scored, and how their scores become the attributions of segments."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count, starmap
from statistics import NormalDist
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxfid.core import Edit, Variant, digest
from jaxfid.core.conversation import DEFINITION
from jaxfid.runtime.remembered import remembered

PerVariant = Float[np.ndarray, "variants width"]
PerSegment = Float[np.ndarray, "segments width"]


class LeaveOneOut:
    """Each segment has a variant of its own, in the same order."""

    def attributions(self, drops: PerVariant) -> PerSegment:
        """Each segment's part in how far the variants fall below their originals."""
        return drops

    def alone(self, values: PerVariant) -> PerSegment:
        """The values of the variant that edits each segment alone; NaN where there is none."""
        return values

    def quality(self, drops: PerVariant) -> dict[int, Float[np.ndarray, " width"]]:
        """Each row's R² on variants that its fit did not see. Empty where nothing is fitted."""
        return {}


@dataclass(frozen=True)
class Design:
    """`rows` gives the data row of each of `variants`."""

    rows: Sequence[int]
    variants: Sequence[Variant]
    estimator: "Estimator" = field(default_factory=LeaveOneOut)
    #: The places of those variants that are not scored, and so have no values.
    left_out: frozenset[int] = frozenset()


#: From each segment's row and edit. A row's variants must not depend on the other rows.
#: `Design` itself is leave-one-out.
Method = Callable[[Sequence[int], Sequence[Edit]], Design]


def _by_row(rows: Sequence[int]) -> dict[int, list[int]]:
    """The places of each row's segments."""
    places: dict[int, list[int]] = {}
    for place, row in enumerate(rows):
        places.setdefault(row, []).append(place)
    return places


def _variant(edits: tuple[Edit, ...]) -> Variant:
    """One edit shares its key with leave-one-out, so it must be scored with the same signals."""
    return edits[0] if len(edits) == 1 else edits


# A search: before it, in each of its rounds, and after it

#: Segments that are deleted together, by their places among those of their row.
Group = frozenset[int]


def before_search(rows: Sequence[int], edits: Sequence[Edit], budget: int) -> Design:
    """For a quote, and never scored: as many variants as a search could take, each of them new to
    the store and no shorter than any real one."""
    owners, variants = [], []
    for row, places in _by_row(rows).items():
        row_edits = [edits[place] for place in places]
        growth = sum(len(edit.replacement.encode()) for edit in row_edits)
        first = next((edit for edit in row_edits if edit.role != DEFINITION), Edit("user", 0, 0))
        for number in range(min(budget, 2 ** len(places)) - 1):
            owners.append(row)
            variants.append(Edit(first.role, 0, 0, f"{number}{'.' * growth}", first.turn))
    return Design(owners, variants)


def in_groups(
    rows: Sequence[int], edits: Sequence[Edit], groups: Mapping[int, Sequence[Group]]
) -> Design:
    """Its attributions are those of the groups."""
    owners, variants = [], []
    for row, places in _by_row(rows).items():
        for group in groups.get(row, ()):
            owners.append(row)
            variants.append(_variant(tuple(edits[places[at]] for at in sorted(group))))
    return Design(owners, variants)


def only_searched(
    rows: Sequence[int], edits: Sequence[Edit], groups: Mapping[int, Collection[Group]]
) -> Design:
    """Leave-one-out, for those segments that were a group by themselves."""
    left_out = frozenset(
        place
        for row, places in _by_row(rows).items()
        for at, place in enumerate(places)
        if Group([at]) not in groups.get(row, ())
    )
    return Design(rows, edits, left_out=left_out)


# Random subsets of a prompt's segments, to whose scores each segment's effect is fitted

Masks = Bool[np.ndarray, "points segments"]
Values = Float[np.ndarray, " points"]
Centred = Float[np.ndarray, "points segments"]
Effects = Float[np.ndarray, " segments"]
Fit = Callable[[Masks, Values], Any]
_Key = tuple[Fit, int, bytes]

_FOLDS = 5
#: Of fewer variants, an R² is noise.
_FEWEST_TO_HOLD_OUT = 7


@dataclass(frozen=True)
class _Block:
    """One row's part of the design."""

    row: int
    segments: list[int]
    variants: slice
    deleted: Bool[np.ndarray, "variants segments"]


@dataclass(frozen=True, eq=False)
class SubsetFit:
    """Fits each row and each column by itself, on the variants that have a score."""

    blocks: Sequence[_Block]
    #: A study asks for the same attributions many times over.
    _known: dict[_Key, Any] = field(default_factory=dict, repr=False)

    def attributions(self, drops: PerVariant) -> PerSegment:
        attributions = self.alone(drops)
        for block, columns in zip(self.blocks, self._fitted(_effects, drops), strict=True):
            for column, effects in enumerate(columns):
                attributions[block.segments, column] = effects
        return attributions

    def alone(self, values: PerVariant) -> PerSegment:
        # Only short prompts have variants of one edit, and they would not stand for the rest.
        segments = sum(len(block.segments) for block in self.blocks)
        return np.full((segments, values.shape[1]), np.nan)

    def quality(self, drops: PerVariant) -> dict[int, Float[np.ndarray, " width"]]:
        fitted = zip(self.blocks, self._fitted(_held_out_r2, drops), strict=True)
        return {block.row: np.array(columns) for block, columns in fitted}

    def _fitted(self, fit: Fit, drops: PerVariant) -> list[list[Any]]:
        """For each block and column. Those that are new are fitted, and remembered, together."""
        keys: list[list[_Key]] = []
        new: dict[_Key, tuple[Masks, Values]] = {}
        for block in self.blocks:
            keys.append([])
            for values in drops[block.variants].T.astype(float):
                keys[-1].append(key := (fit, block.row, values.tobytes()))
                if key not in self._known:
                    new[key] = block.deleted, values
        if new:
            self._known.update(zip(new, remembered(_each, fit, [*new.values()]), strict=True))
        return [[self._known[key] for key in columns] for columns in keys]


Estimator = LeaveOneOut | SubsetFit


def _each(fit: Fit, problems: Sequence[tuple[Masks, Values]]) -> list[Any]:
    return list(starmap(fit, problems))


def subsets(rows: Sequence[int], edits: Sequence[Edit], most: int, seed: int) -> Design:
    """At most `most` variants for each row. Those of a smaller `most` come first."""
    blocks, owners = [], []
    variants: list[Variant] = []
    for row, indices in _by_row(rows).items():
        row_edits = [edits[index] for index in indices]
        deleted = _masks(
            digest([seed, [(edit.start, edit.end) for edit in row_edits]]), len(row_edits), most
        )
        place = slice(len(variants), len(variants) + len(deleted))
        blocks.append(_Block(row, indices, place, deleted))
        variants += [_variant(tuple(compress(row_edits, mask))) for mask in deleted]
        owners += [row] * len(deleted)
    return Design(owners, variants, SubsetFit(blocks))


def _masks(seed: str, segments: int, most: int) -> Bool[np.ndarray, "variants segments"]:
    """Distinct subsets that are not empty, with each segment in about half of them.

    They come from a hash, since NumPy's streams may change, and with them the calls to pay for.
    """
    masks: dict[bytes, np.ndarray] = {}
    draws, wanted = count(), min(most, 2**segments - 1)
    while len(masks) < wanted:
        noise = hashlib.shake_128(f"{seed}:{next(draws)}".encode()).digest(segments // 8 + 1)
        mask = np.unpackbits(np.frombuffer(noise, np.uint8), count=segments).astype(bool)
        if mask.any():
            masks.setdefault(mask.tobytes(), mask)
    return np.array(list(masks.values()))


def _effects(deleted: Masks, drops: Values) -> Effects:
    """NaN for a segment that no scored variant deletes, and for all if most scores are missing."""
    scored = np.isfinite(drops)
    if 2 * scored.sum() < len(drops):
        return np.full(deleted.shape[1], np.nan)
    effects, _ = _fit(deleted[scored], drops[scored])
    return np.where(deleted[scored].any(0), effects, np.nan)


def _held_out_r2(deleted: Masks, drops: Values) -> float:
    scored = np.isfinite(drops)
    if scored.sum() < max(len(drops) / 2, _FEWEST_TO_HOLD_OUT) or not np.ptp(drops[scored]):
        return np.nan
    deleted, drops = deleted[scored], drops[scored]
    if not deleted.any(0).all():  # The segment that has no effect yet may be the main one.
        return np.nan
    predicted, folds = np.empty_like(drops), np.arange(len(drops)) % _FOLDS
    for fold in range(_FOLDS):
        held = folds == fold
        effects, intercept = _fit(deleted[~held], drops[~held])
        predicted[held] = deleted[held] @ effects + intercept
    return float(1 - np.square(drops - predicted).mean() / drops.var())


def _fit(deleted: Masks, drops: Values) -> tuple[Effects, float]:
    """The original is one more point: nothing deleted, and no drop."""
    nothing = np.zeros((1, deleted.shape[1]), bool)
    return sparse_fit(np.vstack([nothing, deleted]), np.r_[0.0, drops])


# The fit: the lasso proposes which segments matter, and least squares sizes them

#: As shares of the least penalty under which no segment counts.
_PENALTIES = np.geomspace(0.8, 0.002, 16)
#: A fit that leaves this share of the variance is exact, up to the rounding of float32 scores.
_EXACT = 1e-10


def sparse_fit(deleted: Masks, values: Values) -> tuple[Effects, float]:
    """Each segment's effect, and the intercept. The result scales with `values`."""
    x, y = deleted - deleted.mean(0), values - values.mean()
    (points, segments), effects = x.shape, np.zeros(x.shape[1])
    if scale := float(np.linalg.norm(y)):
        y = y / scale
        # With every subset scored, no effect is owed to the luck of the draw.
        supports = [np.ones(segments, bool)] if points == 2**segments else _supports(x, y)
        fits = (_least_squares(x, y, support) for support in supports)
        effects = scale * min(fits, key=lambda fit: _cost(x, y, fit))
    return effects, float(values.mean() - deleted.mean(0) @ effects)


def lasso(x: Centred, y: Values, penalty: float) -> Effects:
    """Minimises |y - x b|² / 2 + penalty |b|₁ exactly.

    Its dual is a least-distance problem, which non-negative least squares solves (Lawson and
    Hanson, Solving Least Squares Problems, chapter 23).
    """
    from scipy.optimize import nnls

    signed = np.hstack([x, -x])
    excess = y @ signed - penalty
    system = np.vstack([signed, excess])
    weights, _ = nnls(system, np.r_[np.zeros(len(y)), 1.0], maxiter=30 * max(system.shape))
    positive, negative = np.split(weights / (1 - excess @ weights), 2)
    return np.asarray(positive - negative)


def _supports(x: Centred, y: Values) -> Iterator[Bool[np.ndarray, " segments"]]:
    """The segments that count under ever smaller penalties, while points remain to judge them."""
    previous = np.zeros(x.shape[1], bool)
    yield previous
    largest = float(np.abs(y @ x).max())
    for share in _PENALTIES if largest > _EXACT else ():
        support = lasso(x, y, share * largest) != 0
        if support.sum() > 0.75 * len(y):
            return
        if (support != previous).any():
            yield (previous := support)
        if support.all():
            return


def _least_squares(x: Centred, y: Values, support: Bool[np.ndarray, " segments"]) -> Effects:
    effects = np.zeros(len(support))
    effects[support] = np.linalg.lstsq(x[:, support], y)[0]
    return effects


def _cost(x: Centred, y: Values, effects: Effects) -> float:
    """An information criterion that lets in about one segment with no effect."""
    (points, segments), size = x.shape, np.count_nonzero(effects)
    bar = NormalDist().inv_cdf(1 - 0.5 / segments) ** 2
    left = max(float(np.square(y - x @ effects).sum()), _EXACT)
    return float(points * np.log(left) + bar * size * points / max(points - size - 1, 1))
