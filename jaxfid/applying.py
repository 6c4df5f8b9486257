"""Explains new rows with a stand-in: its candidates score them, and the target is asked once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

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
from jaxfid.core.errors import JaxfidError, counted, listed
from jaxfid.core.views import plain_view
from jaxfid.data.plan import Plan, make_plan
from jaxfid.run import Run
from jaxfid.runtime import devices
from jaxfid.signals import chosen
from jaxfid.signals.outputs import ATTR, ATTRIBUTION
from jaxfid.standin.inputs import Reader
from jaxfid.standin.predictor import Predictor
from jaxfid.standin.recipe import SOURCE_KEYS, version_of, wording_of
from jaxfid.standin.trial import traits_in
from jaxfid.standin.weights import weights_of
from jaxfid.study.fidelity import Comparison
from jaxfid.study.old import descriptions, on_labels
from jaxfid.study.planning import Work
from jaxfid.study.scores import ModelScores
from jaxfid.study.study import Study
from jaxfid.study.workspace import Model, Workspace

Section = TypeVar("Section", AblationSettings, IntegratedSettings)

#: With any of these changed, an attribution would be of something else.
_MEANING = ("labels", "readout", "label_rule", "stems", "variants")
_OF_THE_TEXT = ["turn", "start", "end", "field", "text"]


@dataclass(frozen=True, eq=False)
class Estimates:
    """`segments` is the table of estimates.parquet. `skipped` gives each row's reason."""

    segments: pd.DataFrame
    notes: list[str]
    skipped: dict[int, str]

    def _repr_html_(self) -> str:
        skipped = [f"Row {row} is left out: {reason}." for row, reason in self.skipped.items()]
        shown = self.segments.filter(["row", "id", "text", "predicted", "lo", "hi", "trusted"])
        title = f"Estimated attributions of {counted(len(shown), 'segment')}"
        return plain_view(title, [*self.notes, *skipped], shown)


def audited_task(predictor: Predictor, given: TaskSettings) -> TaskSettings:
    """The audit's wording, on the rows that `given` names. New rows need no answers."""
    source = {key: getattr(given, key) for key in SOURCE_KEYS}
    task = validated(TaskSettings, predictor.recipe.task | source, "task.")
    return replace(task, answer=None, answer_values=[])


def apply_to(
    predictor: Predictor,
    given: Workspace,
    models: Mapping[str, Model],
    run_for: Callable[[Workspace], Run] = Run,
) -> Estimates | None:
    """`given` has the task, and the target if it is to be called. `models` are those that the
    user named. None on a host that only helps the leader to score."""
    settings, notes = _settings(predictor, given.settings)
    candidates = [_model(predictor, name, models) for name in predictor.layout.signals]
    # A model that writes the reasoning or the response may have settings of its own.
    writers = settings.task.response_model, settings.task.reasoning_model
    authors = [model for name, model in models.items() if name in writers]
    asked = [_target(predictor, settings, models)] if settings.target else []
    if not asked and 0 not in predictor.fits:
        raise JaxfidError(
            "This stand-in explains the label that the target chooses, so it needs one call to the "
            f"target for each prompt. Name {predictor.target} as the target."
        )

    def run_of(own: Sequence[Model], **changes: Any) -> Run:
        workspace = Workspace(
            replace(settings, target=None, **changes), given.presets, own, authors, given.budget
        )
        if workspace.published:
            raise JaxfidError(
                f"{listed(list(workspace.published))} holds released scores, and cannot score new "
                "rows. Leave it out as the target, or fit the stand-in to other stand_in.models."
            )
        return run_for(workspace)

    run = run_of(candidates)
    caller = run_of(asked, signals=[]) if asked else None
    _require_functions(predictor, run)
    for used in filter(None, (run, caller)):
        _require_same_weights(predictor, used.workspace)
    (work,) = run.plan()
    if 0 in predictor.fits and work.task.pairwise:
        raise JaxfidError("The audited rows had two options, and these have more. Audit such rows.")
    if work.unwritten and predictor.target in (work.task.response_model, work.task.reasoning_model):
        notes.append(f"{predictor.target} wrote text for these rows, which takes calls of its own.")
    work = run.collector.generate(work)
    study = _scored(run, work)
    called = _scored(caller, _unedited(work, study)) if caller else None
    if study is None:
        return None
    return _estimates(predictor, study, called, notes)


def _settings(predictor: Predictor, given: Settings) -> tuple[Settings, list[str]]:
    recipe, wording = predictor.recipe, wording_of(given.task)
    changed = [key for key, value in recipe.task.items() if wording.get(key) != value]
    if clash := [f"task.{key}" for key in changed if key in _MEANING]:
        raise JaxfidError(
            f"The stand-in was fitted under another {listed(clash)}. Leave the task's wording "
            "unset to use the audit's, or audit this task."
        )
    ablation = _as_fitted("ablation", replace(given.ablation, sample=None), recipe.ablation)
    integrated = _as_fitted("integrated", given.integrated, recipe.integrated)
    for key, promised in predictor.promises.items():
        if getattr(given.stand_in, key) not in (getattr(StandInSettings(), key), promised):
            raise JaxfidError(
                f"The stand-in was fitted under another stand_in.{key}: {promised}. To change it, "
                "repeat the audit with command=compare, which scores nothing."
            )
    if given.tasks:
        raise JaxfidError("A stand-in is of one task. Unset tasks.")
    notes = []
    if reworded := [f"task.{key}" for key in changed if key != "name"]:
        notes.append(
            f"The audit had another {listed(reworded)}. If the prompts read differently, the "
            "intervals and the marks of trust may not hold."
        )
    settings = replace(
        given,
        task=replace(given.task, answer=None, answer_values=[]),
        ablation=ablation,
        integrated=integrated,
        audit=AuditSettings(),
        analyses=[],
        signals=_signals(predictor, given),
        dtype=given.dtype or recipe.dtype,
    )
    return settings, notes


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


def _model(predictor: Predictor, name: str, models: Mapping[str, Model]) -> Model:
    if model := models.get(name) or predictor.recipe.entry(name):
        return model
    if name.startswith("published:"):
        return name
    raise JaxfidError(
        f"The stand-in needs {name}, and its file holds no server's address and no function. "
        "Name it in models, as the audit did."
    )


def _target(predictor: Predictor, settings: Settings, models: Mapping[str, Model]) -> Model:
    if settings.target != predictor.target:
        raise JaxfidError(
            f"This stand-in is for {predictor.target}, not {settings.target}. Name that as the "
            "target, or no target to make no call."
        )
    return (
        models.get(predictor.target) or predictor.recipe.entry(predictor.target) or predictor.target
    )


def _require_functions(predictor: Predictor, run: Run) -> None:
    for kind in ("segmenter", "intervention"):
        if (kind in predictor.recipe.plugged_in) != bool(getattr(run.planner, kind)):
            had = "had no" if getattr(run.planner, kind) else "had its own"
            raise JaxfidError(f"The audit {had} {kind}. Give jaxfid.apply the same as the audit.")


def _require_same_weights(predictor: Predictor, workspace: Workspace) -> None:
    then, now = predictor.recipe.weights, weights_of(workspace.entries, workspace.store)
    if changed := [name for name in now if then.get(name, now[name]) != now[name]]:
        raise JaxfidError(
            f"The weights of {listed(changed)} have changed since the stand-in was fitted, so its "
            "estimates would not hold. Restore them, or run the audit again, which reuses the "
            "other models' stored scores."
        )


def _scored(run: Run, work: Work) -> Study | None:
    study = run.collector.collect(work)
    run.workspace.raise_failures()
    run.workspace.finish()
    if study:
        study.require_log_odds()
    return study


def _unedited(work: Work, study: Study | None) -> Work:
    """The same prompts with no ablations, less those that the candidates could not take."""
    assert work.plan is not None
    plan: Plan = work.plan
    if study is not None and not devices.several_hosts():
        plan = plan.without(study.skipped)
    return replace(work, plan=make_plan(plan.task, AblationSettings(unit="none")))


def _estimates(
    predictor: Predictor, study: Study, called: Study | None, notes: list[str]
) -> Estimates:
    if study.segments.empty:
        raise JaxfidError("These rows have no segment to explain. Check them with command=check.")
    log_odds, scored = None, dict(study.models)
    notes = [*notes, *(note for note in study.notes if note not in descriptions(study, None))]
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
            study = on_labels(study, aligned(target.choice))
            target = replace(target, contrast=replace(target.contrast, chosen=target.choice))
        log_odds = aligned(target.log_odds)
        notes += called.notes
    reader = Reader(study, Comparison(study).features(ATTR))
    _require_signals(predictor, reader)
    table = predictor.estimate(reader, log_odds)
    traits = traits_in(reader, predictor.layout, np.ones(len(table), bool))
    if log_odds is not None:
        traits[f"readout of {predictor.target}"] = log_odds
    familiar, warnings = predictor.audited.compare(study, traits)
    table.insert(table.columns.get_loc("calls"), "familiar", familiar[study.owner])
    for column in table.columns[table.columns.str.startswith("trusted")]:
        table[column] &= table["familiar"]
    table = table.join(study.segments[_OF_THE_TEXT].reset_index(drop=True))
    notes += _other_versions(predictor, scored) + _gaps(study, table, called is not None)
    return Estimates(table, list(dict.fromkeys(warnings + notes)), study.skipped)


def _require_signals(predictor: Predictor, reader: Reader) -> None:
    for model, names in predictor.layout.signals.items():
        if lacking := [name for name in names if name not in reader.signals(model)]:
            raise JaxfidError(
                f"The stand-in reads {listed(lacking)} of {model}, which it did not give here. "
                "Run that model as the audit did."
            )


def _other_versions(predictor: Predictor, scored: Mapping[str, ModelScores]) -> list[str]:
    return [
        f"{name} is now {now}, and was {then} in the audit, so the estimates may not hold."
        for name, scores in scored.items()
        if (then := predictor.recipe.versions.get(name)) and (now := version_of(scores.info))
        if now != then
    ]


def _gaps(study: Study, table: pd.DataFrame, called: bool) -> list[str]:
    gaps: dict[str, Any] = {
        "Some segments have no estimate, for want of a score, in {}.": table["predicted"].isna(),
        "The target gave no log-odds in {}, so the fit with no call was used there.": (
            table["calls"].eq(0).fillna(False) & called
        ),
    }
    notes = []
    for note, lines in gaps.items():
        if rows := [study.row_name(row) for row in table["row"][lines].unique().tolist()]:
            notes.append(note.format(f"{counted(len(rows), 'row')} ({listed(rows)})"))
    return notes
