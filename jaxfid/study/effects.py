"""How much likelier each segment makes one label, such as an event, as a probability."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfid.core.objective import Occurrence, Owners
from jaxfid.stats.events import effect_interval
from jaxfid.study.scores import ModelScores

PerSegment = Float[np.ndarray, " segments"]
#: The replies that gave the label, those that did not, and those that ended before they showed.
Tallies = Float[np.ndarray, "rows 3"]


class Effects(NamedTuple):
    """The probability with a segment minus that without it, and its 95% interval.

    The fields are columns of segments.parquet. Where nothing is sampled, the interval is a point.
    """

    effect: PerSegment
    effect_low: PerSegment
    effect_high: PerSegment

    @classmethod
    def of_event(cls, scores: ModelScores, owner: Owners) -> "Effects":
        """`owner` gives each segment's prompt."""
        if scores.sampled:
            before, after = tallies(scores, np.zeros(len(scores.log_odds), int))
            return cls.of_tallies(before[owner], after)
        log_odds = scores.log_odds[owner]
        effect = probability(log_odds) - probability(log_odds - scores.attribution)
        return cls(effect, effect, effect)

    @classmethod
    def of_tallies(cls, before: Tallies, after: Tallies, comparisons: int = 1) -> "Effects":
        """The intervals of so many `comparisons` hold all at once."""
        effect = share(before) - share(after)
        interval = effect_interval(before, np.nan_to_num(after), comparisons)
        return cls(effect, *np.where(np.isfinite(effect), interval, np.nan))


def tallies(
    scores: ModelScores, label: Int[np.ndarray, " prompts"]
) -> tuple[Float[np.ndarray, "prompts 3"], Float[np.ndarray, "segments 3"]]:
    """For each prompt, and for each segment's deletion, of the prompt's label of that index.

    A reply with no label did something else. Under an event, though, it was cut short.
    """
    counts = scores.counts
    cut_short = counts.unlabelled * isinstance(scores.objective, Occurrence)
    gave = counts.counts[np.arange(len(cut_short)), np.r_[label, label[scores.owner]]]
    table = np.c_[gave, counts.replies - gave - cut_short, cut_short].astype(float)
    return table[: len(label)], scores.estimator.alone(table[len(label) :])


def share(replies: Tallies) -> Float[np.ndarray, " rows"]:
    with np.errstate(invalid="ignore"):
        return np.asarray(replies[:, 0] / replies[:, :2].sum(1))


def probability(log_odds: Float[np.ndarray, "*rows"]) -> Float[np.ndarray, "*rows"]:
    with np.errstate(invalid="ignore"):  # A search leaves most segments without a value.
        return np.exp(-np.logaddexp(0, -log_odds))
