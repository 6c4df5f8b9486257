"""A stand-in on new rows: the settings that they must be scored under, and their estimates."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from jaxfid.auditing.stand_in.inputs import Reader
from jaxfid.auditing.stand_in.predictor import (
    SOURCE_KEYS,
    Predictor,
    model_version,
    task_wording,
    weight_hashes,
)
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import (
    AblationSettings,
    AuditSettings,
    IntegratedSettings,
    Settings,
    StandInSettings,
    TaskSettings,
    is_own,
)
from jaxfid.config.validation import validated
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.signals import chosen
from jaxfid.signals.outputs import ATTRIBUTION
from jaxfid.store.store import Store
from jaxfid.study.baseline import segment_features
from jaxfid.study.study import Study

Section = TypeVar("Section", AblationSettings, IntegratedSettings)

#: With any of these changed, an attribution would be of something else.
_MEANING = ("labels", "readout", "label_rule", "stems", "variants", "event")
_OF_THE_TEXT = ["turn", "start", "end", "field", "text"]


@dataclass(frozen=True, eq=False)
class Estimated:
    """`study` has the candidates' scores, and `called` the target's if it was asked."""

    predictor: Predictor
    study: Study
    called: Study | None
    #: The lines of estimates.parquet.
    segments: pd.DataFrame
    #: The keys of the task that differ from the audit's.
    reworded: list[str]
    #: For each model that has changed, its version in the audit and now.
    versions: dict[str, tuple[str, str]]


def audited_task(predictor: Predictor, given: TaskSettings) -> TaskSettings:
    """The audit's wording, on the rows that `given` names. New rows need no answers."""
    source = {key: getattr(given, key) for key in SOURCE_KEYS}
    task = validated(TaskSettings, predictor.recipe.task | source, "task.")
    return replace(task, answer=None, answer_values=[])


def settings_for(predictor: Predictor, given: Settings) -> Settings:
    """The audit's, on the `given` rows. Refuses what would give other numbers."""
    recipe, changed = predictor.recipe, _changed_keys(predictor, given.task)
    if clash := [f"task.{key}" for key in changed if key in _MEANING]:
        raise JaxfidError(
            f"The stand-in was fitted under another {listed(clash)}. Leave the task's wording "
            "unset to use the audit's, or audit this task."
        )
    ablation = _as_fitted("ablation", replace(given.ablation, sample=None), recipe.ablation)
    integrated = _as_fitted("integrated", given.integrated, recipe.integrated)
    if given.stand_in.coverage not in (StandInSettings().coverage, predictor.coverage):
        raise JaxfidError(
            f"The stand-in was fitted under another stand_in.coverage: {predictor.coverage}. To "
            "change it, repeat the audit with command=compare, which scores nothing."
        )
    if given.tasks:
        raise JaxfidError("A stand-in is of one task. Unset tasks.")
    return replace(
        given,
        task=replace(given.task, answer=None, answer_values=[]),
        ablation=ablation,
        integrated=integrated,
        audit=AuditSettings(),
        analyses=[],
        signals=_signals(predictor, given),
        dtype=given.dtype or recipe.dtype,
    )


def _changed_keys(predictor: Predictor, task: TaskSettings) -> list[str]:
    # A key that is newer than the file was at its default.
    then, now = task_wording(TaskSettings()) | predictor.recipe.task, task_wording(task)
    return [key for key, value in now.items() if value != then[key]]


def _as_fitted(name: str, given: Section, fitted: dict[str, Any]) -> Section:
    """A section of the audit's settings. Each of the `given` must be the same, or left unset."""
    usual = asdict(type(given)())
    for key, value in asdict(given).items():
        if value not in (usual[key], fitted.get(key)):
            raise JaxfidError(
                f"The stand-in was fitted under another {name}.{key}: {fitted.get(key)}. "
                f"Leave it unset, or audit with {value}."
            )
    return validated(type(given), fitted, f"{name}.")


def _signals(predictor: Predictor, given: Settings) -> list[Any]:
    """Those of the audit's that it reads, and a researcher's own as now given for the new rows."""
    read = {name for names in predictor.layout.signals.values() for name in names}
    # A saved file may come from anyone, so it names no file to read.
    entries: list[Any] = [n for n in predictor.recipe.signals if n in read and not is_own(n)]
    entries += filter(is_own, given.signals)
    known = {ATTRIBUTION.name, *(signal.name for signal in chosen(Settings(signals=entries)))}
    if lacking := sorted(read - known):
        raise JaxfidError(
            f"The stand-in reads the signal {listed(lacking)}, which its file cannot hold. Give it "
            "in `signals` for the new rows too."
        )
    return entries


def require_same_weights(
    predictor: Predictor, entries: Mapping[str, ModelSettings], store: Store
) -> None:
    then, now = predictor.recipe.weights, weight_hashes(entries, store)
    if changed := [name for name in now if then.get(name, now[name]) != now[name]]:
        raise JaxfidError(
            f"The weights of {listed(changed)} have changed since the stand-in was fitted, so its "
            "estimates would not hold. Restore them, or run the audit again, which reuses the "
            "other models' stored scores."
        )


def estimate(predictor: Predictor, study: Study, called: Study | None) -> Estimated:
    """From the candidates' scores, and any of the target's on the unedited prompts."""
    if study.segments.empty:
        raise JaxfidError("These rows have no segment to explain. Check them with command=check.")
    log_odds, scored = None, dict(study.models)
    if called is not None:
        target = scored[predictor.target] = called.models[predictor.target]
        if target.sampled:
            raise JaxfidError(
                "The stand-in was fitted to the target's own log-odds, which sampled replies do "
                "not give. Read its log-probabilities, or name no target."
            )

        def aligned(values: np.ndarray) -> np.ndarray:
            return pd.Series(values, list(called.answers)).reindex(list(study.answers)).to_numpy()

        if 0 not in predictor.fits:
            study = study.on_labels(aligned(target.choice))
            target = called.on_labels(target.choice).models[predictor.target]
        log_odds = aligned(target.log_odds)
    reader = Reader(study, segment_features(study))
    _require_signals(predictor, reader)
    table = predictor.estimate(reader, log_odds)
    # Nothing here can tell that a row is like the audited ones in the ways that matter.
    table.insert(table.columns.get_loc("calls"), "familiar", False)
    versions = {
        name: (then, now)
        for name, scores in scored.items()
        if (then := predictor.recipe.versions.get(name)) and (now := model_version(scores.info))
        if now != then
    }
    table = table.join(study.segments[_OF_THE_TEXT].reset_index(drop=True))
    reworded = [key for key in _changed_keys(predictor, study.task) if key != "name"]
    return Estimated(predictor, study, called, table, reworded, versions)


def _require_signals(predictor: Predictor, reader: Reader) -> None:
    for model, names in predictor.layout.signals.items():
        if lacking := [name for name in names if name not in reader.signals(model)]:
            raise JaxfidError(
                f"The stand-in reads {listed(lacking)} of {model}, which it did not give here. "
                "Run that model as the audit did."
            )
