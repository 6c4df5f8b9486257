"""How the labels' log-probabilities become the number that a readout is about."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfid.config.settings import TaskSettings
from jaxfid.core import Conversation, label_totals, log_odds_of

#: Each label's log-probability; NaN for one that was not listed.
Totals = Float[np.ndarray, "rows labels"]
#: The prompt that each row belongs to.
Owners = Int[np.ndarray, " rows"]


@dataclass(frozen=True)
class Contrast:
    """With nothing set, the first label against the second. All models of a study share one."""

    #: Which places a prompt's own options fill.
    offered: Bool[np.ndarray, "prompts labels"] | None = None
    #: The index of the label that is set against the rest; NaN where none could be chosen.
    chosen: Float[np.ndarray, " prompts"] | None = None
    #: What each label counts for in an expected value.
    worth: Float[np.ndarray, " labels"] | None = None

    def value(self, totals: Totals, owners: Owners) -> Float[np.ndarray, " rows"]:
        """Labels that were not listed count for nothing in the rest, or in an expected value."""
        if self.chosen is not None:
            is_chosen = np.arange(totals.shape[1]) == self.chosen[owners, None]
            own, rest = (np.where(side, totals, np.nan) for side in (is_chosen, ~is_chosen))
            odds = label_totals(own) - label_totals(rest)
            return np.where(self.may_hide_best(totals, owners), np.nan, odds)
        if self.worth is not None:
            listed = label_totals(totals)
            shares = np.nan_to_num(np.exp(totals - listed[:, None]))
            return np.where(np.isfinite(listed), shares @ self.worth, np.nan)
        return log_odds_of(totals)

    def may_hide_best(self, totals: Totals, owners: Owners) -> Bool[np.ndarray, " rows"]:
        """Whether an unlisted option could be the likeliest. One of several tokens is never
        listed, so it may hold all of the probability that the listed ones leave."""
        if self.offered is None:
            return np.zeros(len(totals), bool)
        shares = np.nan_to_num(np.exp(totals))
        unlisted = (np.isnan(totals) & self.offered[owners]).any(1)
        return unlisted & (1 - shares.sum(1) > shares.max(1))

    def centred(self, totals: Totals, owners: Owners) -> Totals:
        """Up to a constant factor, these have the same inner products as the vector of all
        pairwise log-odds, and so the same RV. An option that a prompt lacks adds nothing to them.
        """
        if self.offered is None:
            return totals - totals.mean(1, keepdims=True)
        own = self.offered[owners]
        return np.where(own, totals - totals.mean(1, keepdims=True, where=own), 0)


def contrast_of(
    task: TaskSettings,
    prompts: Sequence[Conversation],
    choices: Mapping[str, Float[np.ndarray, " prompts"]],
    target: str | None,
) -> Contrast:
    """`choices` are each model's likeliest labels."""
    offered = chosen = worth = None
    if task.options:
        counts = np.array([len(prompt.options) for prompt in prompts])
        offered = np.arange(len(task.labels)) < counts[:, None]
    if task.readout == "choice" and choices:
        chosen = choices[chooser(list(choices), target)]
    if task.readout == "expected":
        worth = np.array([float(label) for label in task.labels])
    return Contrast(offered, chosen, worth)


def chooser(names: Sequence[str], target: str | None) -> str:
    """The model whose likeliest label every model is asked about."""
    return target if target is not None and target in names else names[0]


def contrasts_two_labels(task: TaskSettings) -> bool:
    """Whether the same two labels give the log-odds of every prompt."""
    return bool(task.labels) and task.readout in ("labels", "first_two") and not task.options


def quantity_of(task: TaskSettings) -> str:
    """What the column `log_odds` holds."""
    if task.readout == "expected":
        return "expected score"
    return "log-odds" if task.labels else "log-probability"
