"""On which prompts the stand-in's top segment can be taken for the target's.

One place, such as a closing question, may hold the top segment of most prompts. Naming it is then
no feat, so `trusted` is about the other segments, and `trusted_overall` about all of them.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.standin.inputs import Column, Inputs, Mask

Prompts = Int[np.ndarray, " segments"]

#: The shares of the prompts that may be trusted. They are few, so that luck seldom passes one.
_SHARES = np.linspace(1, 0.05, 20)
#: How likely one share is to pass with a precision that is in truth too low.
_RISK = 0.05


@dataclass(frozen=True)
class Trust:
    """A prompt is trusted if its confidence reaches the threshold; with none, no prompt is."""

    dominant: str | None
    threshold: float | None
    overall_threshold: float | None

    def marks(self, inputs: Inputs, predicted: Column, error: Column) -> dict[str, Mask]:
        prompt, others = inputs.prompt, _apart_from(inputs, self.dominant)

        def reaches(threshold: float | None, among: Mask) -> Mask:
            if threshold is None:
                return np.zeros(len(prompt), bool)
            return _confidence(prompt, predicted, error, among)[prompt] >= threshold

        top = np.zeros(len(prompt), bool)
        top[np.flatnonzero(others)[_tops(prompt[others], np.abs(predicted[others]))]] = True
        return {
            "trusted": reaches(self.threshold, others),
            "top": top,
            "trusted_overall": reaches(self.overall_threshold, np.ones_like(others)),
            "dominant": ~others,
        }


def calibrate(
    inputs: Inputs, held_out: Column, error: Column, target: Column, precision: float, counted: Mask
) -> Trust:
    """The lowest thresholds at which the `counted` segments surely reach the precision."""
    if not counted.any():
        return Trust(None, None, None)
    prompt = inputs.prompt

    def threshold(among: Mask) -> float | None:
        outcomes = hits(prompt, held_out, target, among)
        judged = np.isfinite(outcomes)
        confidence, right = _confidence(prompt, held_out, error, among)[judged], outcomes[judged]
        for least in np.quantile(confidence, 1 - _SHARES, method="lower") if judged.any() else ():
            chosen = right[confidence >= least]
            if least_share(int(chosen.sum()), int((1 - chosen).sum()), _RISK) >= precision:
                return float(least)
        return None

    dominant, overall = _dominant(inputs, target, counted), threshold(counted)
    own = threshold(counted & _apart_from(inputs, dominant)) if dominant else overall
    return Trust(dominant, own, overall)


def hits(
    prompt: Prompts, predicted: Column, target: Column, among: Mask
) -> Float[np.ndarray, " prompts"]:
    """1 where the top segment is the target's. NaN with a value unknown, or with no choice."""
    rows = _contested(prompt, among, np.isfinite(predicted + target))
    own, true = prompt[rows], np.abs(target[rows])
    named, top = _tops(own, np.abs(predicted[rows])), _tops(own, true)
    found = np.full(prompt.max() + 1, np.nan)
    # A target that no segment moves has no top segment to find.
    found[own[top]] = (true[named] == true[top]) & (true[top] > 0)
    return found


def least_share(right: int, wrong: int, risk: float) -> float:
    """Clopper and Pearson's lower bound."""
    from scipy.special import betaincinv  # A run with no target does not wait for SciPy.

    return float(betaincinv(right, wrong + 1, risk)) if right else 0.0


def _contested(prompt: Prompts, among: Mask, known: Mask) -> Mask:
    """Those of `among` whose prompts have two or more of them, all known."""
    count, lacking = (np.bincount(prompt, one)[prompt] for one in (among, among & ~known))
    return among & (count > 1) & (lacking == 0)


def _apart_from(inputs: Inputs, place: str | None) -> Mask:
    return (inputs.places != place).all(1) if place else np.ones(len(inputs.prompt), bool)


def _dominant(inputs: Inputs, target: Column, counted: Mask) -> str | None:
    """The place that surely holds most prompts' top segment, if it leaves most prompts a choice."""
    known = np.isfinite(target)
    rows = _contested(inputs.prompt, counted, known)
    top = np.flatnonzero(rows)[_tops(inputs.prompt[rows], np.abs(target[rows]))]
    counts = pd.Series(inputs.places[top].ravel()).value_counts().drop("", errors="ignore")
    for place, count in counts.items():
        if least_share(count, len(top) - count, _RISK) <= 0.5:
            break
        left = _contested(inputs.prompt, rows & _apart_from(inputs, str(place)), known)
        if len(np.unique(inputs.prompt[left])) > len(top) / 2:
            return str(place)
    return None


def _tops(prompt: Prompts, sizes: Column) -> Int[np.ndarray, " prompts"]:
    """The index of each prompt's largest, in the order of the prompts."""
    order = np.lexsort((-sizes, prompt))
    return order[np.unique(prompt[order], return_index=True)[1]]


def _confidence(
    prompt: Prompts, predicted: Column, error: Column, among: Mask
) -> Float[np.ndarray, " prompts"]:
    """The log of the chance that the top beats each rival, were errors normal and independent.

    They are not, so it only orders the prompts. It is NaN for a prompt that leaves no choice.
    """
    from scipy.special import log_ndtr

    found, rows = np.full(prompt.max() + 1, np.nan), _contested(prompt, among, among)
    sizes, errors = np.abs(predicted[rows]), error[rows]
    prompts, own = np.unique(prompt[rows], return_inverse=True)
    top = _tops(own, sizes)[own]
    beats = log_ndtr((sizes[top] - sizes) / np.hypot(errors[top], errors))
    found[prompts] = np.bincount(own, np.where(top == np.arange(len(top)), 0, beats))
    return found
