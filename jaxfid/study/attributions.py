"""What a page shows of single prompts: one number a prompt and one a segment, with their unit."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxfid.core.objective import Objective, PerPrompt
from jaxfid.study.sampling import Sampling
from jaxfid.study.study import Study


@dataclass(frozen=True)
class Attributions:
    """Every model on one scale and, among many labels, on the one that `reference` chose."""

    #: Read on that label. It has the text, and the sources of a response.
    study: Study
    reference: str
    values: Mapping[str, PerPrompt]
    by_segment: Mapping[str, Float[np.ndarray, " segments"]]
    #: Set where the reference gave only text. Its numbers are then smoothed counts of so many
    #: replies, and a model with log-probabilities has what it would be expected to show instead.
    replies: int | None = None

    @classmethod
    def of(cls, study: Study, target: str | None) -> "Attributions":
        """With no target, the reference is the first model that gave only text, or the first."""
        sampling = Sampling(study)
        if target not in study.models:
            target = next(iter(sampling.names), None)
        if (reference := study.chooser(target)) in sampling.names:
            return cls._of_counts(sampling, reference)
        study = study.on_choice_of(reference)
        values = {name: scores.log_odds for name, scores in study.models.items()}
        by_segment = {name: scores.attribution for name, scores in study.models.items()}
        return cls(study, reference, values, by_segment)

    @classmethod
    def _of_counts(cls, sampling: Sampling, reference: str) -> "Attributions":
        study, layout = sampling.study, sampling.layout
        label = sampling.replies(reference).explained(study.objective)
        values, by_segment = {}, {}
        for name in study.models:
            by_label = sampling.on_scale_of(reference, name)
            smoothed = by_label[np.arange(len(by_label)), label[layout.prompt_of]]
            values[name], edited = np.split(smoothed, [len(label)])
            by_segment[name] = values[name][layout.owner] - edited
        if study.objective.explains_choice:
            study = study.on_labels(label.astype(float))
        return cls(study, reference, values, by_segment, study.models[reference].replies)

    @property
    def objective(self) -> Objective:
        return self.study.objective

    @property
    def unit(self) -> str:
        return "leaning" if self._of_smoothed_odds else self.objective.unit

    @property
    def meaning(self) -> str:
        if self._of_smoothed_odds:
            return f"the leaning to {self.objective.sides}"
        return self.objective.meaning

    @property
    def _of_smoothed_odds(self) -> bool:
        """A mean score is the same thing whether it comes from replies or from probabilities."""
        return self.replies is not None and self.objective.worth is None
