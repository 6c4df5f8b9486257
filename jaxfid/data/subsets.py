"""Deletes random subsets of a prompt's segments, and fits each segment's effect to the scores."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress, count, starmap
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxfid.core import Edit, Variant, digest
from jaxfid.data.sparse_fit import Effects, Masks, Values, sparse_fit
from jaxfid.data.variants import Design, PerSegment, PerVariant
from jaxfid.runtime.remembered import remembered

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
        found = self.alone(drops)
        for block, columns in zip(self.blocks, self._fitted(_effects, drops), strict=True):
            for column, effects in enumerate(columns):
                found[block.segments, column] = effects
        return found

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
        return [[self._known[key] for key in own] for own in keys]


def _each(fit: Fit, problems: Sequence[tuple[Masks, Values]]) -> list[Any]:
    return list(starmap(fit, problems))


def subsets(rows: Sequence[int], edits: Sequence[Edit], most: int, seed: int) -> Design:
    """At most `most` variants for each row. Those of a smaller `most` come first."""
    segments: dict[int, list[int]] = {}
    for index, row in enumerate(rows):
        segments.setdefault(row, []).append(index)
    blocks, owners = [], []
    variants: list[Variant] = []
    for row, indices in segments.items():
        own = [edits[index] for index in indices]
        deleted = _masks(digest([seed, [(edit.start, edit.end) for edit in own]]), len(own), most)
        place = slice(len(variants), len(variants) + len(deleted))
        blocks.append(_Block(row, indices, place, deleted))
        variants += [_variant(tuple(compress(own, mask))) for mask in deleted]
        owners += [row] * len(deleted)
    return Design(owners, variants, SubsetFit(blocks))


def _variant(edits: tuple[Edit, ...]) -> Variant:
    """One edit shares its key with leave-one-out, so it must be scored with the same signals."""
    return edits[0] if len(edits) == 1 else edits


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
