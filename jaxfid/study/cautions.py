"""What a model's own scores say against reading its labels as they were read."""

import numpy as np

from jaxfid.records import Readout
from jaxfid.store.parts import Records
from jaxfid.study.scores import ModelScores

_LOW_LABEL_MASS = 0.1


def cautions(scores: ModelScores, records: Records, readout: Readout) -> list[str]:
    return _low_mass(scores, records) if readout.labels else []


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
