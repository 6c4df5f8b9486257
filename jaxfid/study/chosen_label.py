"""Among many labels, the one decision that a single prompt is about."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jaxfid.study.contrast import chooser
from jaxfid.study.study import Study


def for_chosen_label(study: Study, target: str | None) -> Study:
    """With more than two labels, each prompt's log-odds and attributions become those of the label
    that the target chose, against the rest. Any other study is returned as it is.

    Fidelity compares all pairs of labels at once, but a reader of one prompt needs one number a
    segment, and the first label against the second is seldom the decision that was made.
    """
    if not study.task.pairwise or not study.models:
        return study
    chosen = study.models[chooser(list(study.models), target)].choice
    return replace(on_labels(study, chosen), task=replace(study.task, readout="choice"))


def on_labels(study: Study, chosen: Float[np.ndarray, " prompts"]) -> Study:
    """Every model is read on each prompt's label of that index, against the rest."""
    models = {
        name: replace(scores, contrast=replace(scores.contrast, chosen=chosen))
        for name, scores in study.models.items()
    }
    return replace(study, models=models)
