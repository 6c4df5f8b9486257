"""Earlier names, until their callers have moved."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxfid.config.settings import TaskSettings
from jaxfid.core import Metric
from jaxfid.core.objective import Expected, FirstTwo, Objective
from jaxfid.study.attributions import Attributions
from jaxfid.study.baseline import Baseline
from jaxfid.study.fidelity import Comparison
from jaxfid.study.notes import method_notes
from jaxfid.study.sampling import Sampling
from jaxfid.study.scores import CoverageMask, Imputation, ModelScores
from jaxfid.study.study import Study

Reach = CoverageMask
Reading = Imputation
ids_of, with_ids, labels_at = Study.row_ids, Study.with_ids, Study.label_names
on_labels = Study.on_labels
saturation, table, sentences = Sampling.saturation, Sampling.table, Sampling.sentences


def Contrast(worth: Any = None) -> Objective:
    return FirstTwo() if worth is None else Expected(tuple(map(str, worth)))


class Floor(Baseline):
    def __init__(self, comparison: Comparison, metric: Metric) -> None:
        super().__init__(comparison.features(metric), comparison.cluster(metric))

    figures = Baseline.table


def answers(study: Study) -> Any:
    return study.answer_texts


def descriptions(study: Study, target: str | None) -> list[str]:
    return [note for note in method_notes(study, target) if note.severity == "info"]


def chooser(names: Sequence[str], target: str | None) -> str:
    return target if target is not None and target in names else names[0]


def quantity_of(task: TaskSettings) -> str:
    if task.readout == "expected":
        return "expected score"
    return "log-odds" if task.labels else "log-probability"


def for_chosen_label(study: Study, target: str | None) -> Study:
    if not study.objective.pairwise or not study.models:
        return study
    return replace(study.on_choice_of(target), task=replace(study.task, readout="choice"))


@dataclass(frozen=True, kw_only=True)
class _OnScale(ModelScores):
    answers: np.ndarray
    changes: np.ndarray

    @cached_property
    def log_odds(self) -> np.ndarray:
        return self.answers

    @cached_property
    def attribution(self) -> np.ndarray:
        return self.changes


def on_sampled_scale(study: Study, target: str | None) -> Study:
    if any(isinstance(one, _OnScale) for one in study.models.values()):
        return study
    if (shown := Attributions.of(study, target)).replies is None:
        return study
    models: dict[str, ModelScores] = {
        name: _OnScale(
            **{one.name: getattr(scores, one.name) for one in fields(ModelScores)},
            answers=shown.values[name],
            changes=shown.by_segment[name],
        )
        for name, scores in shown.study.models.items()
    }
    task = replace(study.task, readout="choice") if study.objective.explains_choice else study.task
    return replace(shown.study, task=task, models=models)
