"""The best rule for the top segment that needs no model, chosen and fitted on other prompts."""

from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfid.stats.held_out import FOLDS, folds_of, standardised, within
from jaxfid.stats.shares import Choices
from jaxfid.study.baseline import RESPONSE_LENGTH

Guesses = Float[np.ndarray, " segments"]

_TOGETHER = "a fit to the text's surface"
#: These are the same for all segments of a message, or say too little alone.
_ONLY_TOGETHER = ("segment count", "being first", "being last", RESPONSE_LENGTH)
_RIDGE = 1.0


class Rule(NamedTuple):
    """Each prompt's marks come from a choice and a fit that did not see it."""

    name: str | None
    top1: Float[np.ndarray, " prompts"]
    top3: Float[np.ndarray, " prompts"]


def best_rule(
    choices: Choices,
    fixed: Mapping[str, Guesses],
    features: Mapping[str, Float[np.ndarray, "segments _"]],
    cluster: Int[np.ndarray, " prompts"],
) -> Rule:
    """`fixed` rules need no fit. The others are linear, in one feature or in all of them.

    For each fold, the rule is the one that does best on the other folds, each held out in turn.
    Taking the best on all prompts would credit the rules with their luck.
    """
    marks = {k: np.full(choices.count, np.nan) for k in (1, 3)}
    if len(np.unique(cluster[choices.offered])) < FOLDS:
        return Rule(None, marks[1], marks[3])
    fold = np.full(choices.count, -1)
    fold[choices.offered] = folds_of(cluster[choices.offered])
    fits = _Fits(choices, features, fold)
    rules = [*fixed, *fits.columns]

    def marked(rule: str, without: tuple[int, ...], k: int) -> Float[np.ndarray, " prompts"]:
        return choices.hits(fixed[rule] if rule in fixed else fits.guesses(rule, without), k)

    for k, found in marks.items():
        # Wins of each rule on the other folds, when a fold is set aside.
        wins = np.zeros((FOLDS, len(rules)))
        for at, rule in enumerate(rules):
            same = marked(rule, (), k) if rule in fixed else None
            for a, b in combinations(range(FOLDS), 2):
                hits = marked(rule, (a, b), k) if same is None else same
                wins[a, at] += np.nansum(hits[fold == b])
                wins[b, at] += np.nansum(hits[fold == a])
        # Of rules that tie, the first is the simplest.
        for number, best in enumerate(wins.round(6).argmax(1)):
            found[fold == number] = marked(rules[best], (number,), k)[fold == number]
        if k == 1:
            name = rules[wins.sum(0).round(6).argmax()]
    return Rule(name, marks[1], marks[3])


class _Fits:
    """Ridge regressions of being on top, on each segment's features less its prompt's means."""

    def __init__(
        self,
        choices: Choices,
        features: Mapping[str, Float[np.ndarray, "segments _"]],
        fold: Int[np.ndarray, " prompts"],
    ) -> None:
        blocks, width = [np.empty((len(choices.owner), 0))], 0
        self.columns: dict[str, slice] = {}
        for name, values in features.items():
            block = within(standardised(values), choices.owner)
            if (block := block[:, np.abs(block).max(0) > 1e-6]).size:
                blocks.append(block)
                if name not in _ONLY_TOGETHER:
                    self.columns[f"a fit to {name}"] = slice(width, width + block.shape[1])
                width += block.shape[1]
        if width:
            self.columns[_TOGETHER] = slice(0, width)
        self._design = np.asfortranarray(np.hstack(blocks))
        on_top = choices.is_top / choices.tops.clip(1)[choices.owner]
        rows = [fold[choices.owner] == number for number in range(FOLDS)]
        self._squares = np.array([self._design[at].T @ self._design[at] for at in rows])
        self._products = np.array([self._design[at].T @ on_top[at] for at in rows])

    def guesses(self, rule: str, without: tuple[int, ...]) -> Guesses:
        at, kept = self.columns[rule], [n for n in range(FOLDS) if n not in without]
        squares, products = self._squares[kept].sum(0)[at, at], self._products[kept].sum(0)[at]
        weights = np.linalg.solve(squares + _RIDGE * np.eye(len(squares)), products)
        return self._design[:, at] @ weights
