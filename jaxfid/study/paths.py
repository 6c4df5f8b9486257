"""What a reading along the reply's path left open, or took on trust."""

import numpy as np
from jaxtyping import Float

from jaxfid.config.settings import TaskSettings
from jaxfid.core import SPELLINGS, Signal, label_totals
from jaxfid.core.errors import counted, listed
from jaxfid.signals.outputs import LOG_PROBS
from jaxfid.signals.paths import FINISHED, PRECEDED, UNSETTLED
from jaxfid.study.scores import ModelScores

#: A start that leads to its label less often than this is a poor stand-in for it.
_RELIABLE = 0.9


def notes_on_paths(scores: ModelScores, task: TaskSettings) -> list[str]:
    if not scores.has(UNSETTLED):
        return []
    notes, unsettled = [], _of_all(scores, UNSETTLED)[:, 0]
    if (open_ := unsettled > 0).any():
        log_probs = _of_all(scores, LOG_PROBS)[open_]
        missing = np.isnan(label_totals(log_probs.reshape(len(log_probs), -1, SPELLINGS))).mean(0)
        labels = [one for one, share in zip(task.labels, missing, strict=False) if share >= 0.5]
        which = f"for {listed(labels)}" if labels and not task.options else "for some label"
        remedy = "task.readout=choice needs fewer of them, and " if task.pairwise else ""
        notes.append(
            f"in {open_.sum():,} of {counted(int(np.isfinite(unsettled).sum()), 'variant')}, the "
            f"listed tokens settle no value {which}. Labels that start alike are told apart only "
            "where the reply itself starts so, which favours the rows that they are likely in; "
            f"{remedy}api.readout=sample counts every label. A word of several tokens counts by "
            "its first only if task.stems names that"
        )
    finished = _of_all(scores, FINISHED)
    if np.isfinite(finished).any() and (share := np.nanmean(finished)) < _RELIABLE:
        notes.append(
            f"having begun a label, it finishes it with a probability of only {share:.2f} on "
            "average. Off the reply's path a start stands for its label, so those values are too "
            "high; api.readout=sample assumes no such thing"
        )
    if count := int((_of_all(scores, PRECEDED) > 0).sum()):
        notes.append(
            f"in {counted(count, 'variant')}, it wrote something else before {task.reply_field!r}. "
            "The labels' values hold only after that one sampled text, which adds noise; have the "
            "field come first, or set api.readout=sample"
        )
    return notes


def _of_all(scores: ModelScores, signal: Signal) -> Float[np.ndarray, "variants _"]:
    return np.concatenate([scores.original[signal.name], scores.edited[signal.name]])
