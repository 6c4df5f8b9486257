"""What a model's own scores say against reading its labels as they were read."""

import numpy as np

from jaxfid.records import Readout
from jaxfid.signals.labels import UNREAD_LOG_PROBS
from jaxfid.signals.residual import PROJECTION
from jaxfid.store.parts import Records
from jaxfid.study.scores import ModelScores

_LOW_LABEL_MASS = 0.1
#: In nats of log-odds.
_MUCH = 0.25
_LOW_EXPLAINED, _FEWEST_SEGMENTS = 0.5, 10


def cautions(scores: ModelScores, records: Records, readout: Readout) -> list[str]:
    if not readout.labels:
        return []
    return [*_low_mass(scores, records), *_unread_spellings(scores), *_weak_direction(scores)]


def _unread_spellings(scores: ModelScores) -> list[str]:
    if not scores.has(UNREAD_LOG_PROBS):
        return []
    read = scores.prediction()
    with np.errstate(invalid="ignore"):
        gains = (np.logaddexp(read, scores.by_prompt(UNREAD_LOG_PROBS)) - read).max(1)
    gains = gains[np.isfinite(gains)]
    if not gains.size or np.median(gains) < _MUCH:
        return []
    return [
        "only spellings of one token are counted, and the others may move its log-odds by as much "
        f"as {np.median(gains):.2f} on a typical prompt; task.label_rule=whole counts them all"
    ]


def _weak_direction(scores: ModelScores) -> list[str]:
    if not scores.has(PROJECTION):
        return []
    both = np.stack([scores.change(PROJECTION)[:, 0], scores.attribution])
    both = both[:, np.isfinite(both).all(0)]
    if both.shape[1] < _FEWEST_SEGMENTS or not both.std(1).all():
        return []
    if (explained := max(np.corrcoef(both)[0, 1], 0) ** 2) >= _LOW_EXPLAINED:
        return []
    return [
        f"the readout direction explains only {explained:.0%} of the variance of its attributions, "
        "so alignment, the lens and direct logit attribution say little about them"
    ]


def _low_mass(scores: ModelScores, records: Records) -> list[str]:
    answered = np.flatnonzero(records.status[: len(scores.label_mass)] == "ok")
    mass = np.nan_to_num(scores.label_mass[answered])
    if not answered.size or np.median(mass) >= _LOW_LABEL_MASS:
        return []
    top_tokens = records.note[answered[np.argsort(mass)[len(mass) // 2]]]
    return [
        f"the labels hold only {np.median(mass):.2%} of the probability (median), so the model "
        "mostly means to say something else"
        + (f"; on a typical prompt its top tokens are {top_tokens}" if top_tokens else "")
    ]
