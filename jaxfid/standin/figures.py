"""How well held-out estimates match the target: the lines of stand_in.csv."""

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxfid.standin import trust
from jaxfid.standin.inputs import Column
from jaxfid.stats.bootstrap import Draws, Weights, interval, weighted_mean
from jaxfid.stats.shares import Estimate

STAND_IN, SINGLE, NO_MODEL = "stand-in", "best single model", "no model"
COLUMNS = [
    *("predictor", "calls", "models", "r2", "r2_lo", "r2_hi", "n", "prompts"),
    *("lead", "lead_lo", "lead_hi", "coverage", "covered", "half_width", "precision"),
    *("trusted_share", "trusted_right", "trusted_right_lo", "trusted_right_hi"),
    *("trusted_judged", "dominant"),
    *("trusted_overall_share", "trusted_overall_right"),
    *("trusted_overall_right_lo", "trusted_overall_right_hi", "trusted_overall_judged"),
]


def r2_draws(
    predicted: Column, target: Column, cluster: Int[np.ndarray, " segments"], weights: Weights
) -> Draws:
    """One less the share of the variance that is left. A wrong scale or sign counts against it."""
    centred = target - np.nanmean(target)
    error, square, mean = (
        weighted_mean(one, cluster, weights)
        for one in (np.square(predicted - target), np.square(centred), centred)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        draws = 1 - error / (square - mean**2)
    return np.where(np.isfinite(draws), draws, np.nan)


def columns_of(name: str, draws: Draws, prompts: int) -> dict[str, float]:
    low, high = interval(draws, prompts)
    return Estimate(float(draws[0]), float(low), float(high)).columns(name)


def of_intervals(estimates: pd.DataFrame, target: Column) -> dict[str, float]:
    known = np.isfinite(target)
    low, high = (estimates[end].to_numpy()[known] for end in ("lo", "hi"))
    inside = (low <= target[known]) & (target[known] <= high)
    return {"covered": inside.mean(), "half_width": np.median(high - low) / 2}


def of_trust(
    estimates: pd.DataFrame,
    target: Column,
    prompt: Int[np.ndarray, " segments"],
    cluster: Int[np.ndarray, " segments"],
    audited: int,
) -> dict[str, float]:
    """The shares are of all `audited` distinct prompts, also of those that have no estimate. A top
    is judged where the target's own is known."""
    predicted, found = estimates["predicted"].to_numpy(), {}
    distinct = prompt[np.unique(cluster, return_index=True)[1]]
    others = ~estimates["dominant"].to_numpy()
    for name, among in {"trusted": others, "trusted_overall": np.ones_like(others)}.items():
        marked = np.intersect1d(distinct, prompt[estimates[name].to_numpy()])
        outcomes = trust.hits(prompt, predicted, target, among)[marked]
        right, wrong = (int((outcomes == one).sum()) for one in (1, 0))
        found[f"{name}_share"] = len(marked) / audited
        found[f"{name}_judged"] = right + wrong
        if right + wrong:
            found[f"{name}_right"] = right / (right + wrong)
            found[f"{name}_right_lo"] = trust.least_share(right, wrong, 0.025)
            found[f"{name}_right_hi"] = 1 - trust.least_share(wrong, right, 0.025)
    return found
