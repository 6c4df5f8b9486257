"""Explains new rows with a stand-in: its candidates score them, and the target is asked once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxfid.auditing.stand_in.applying import estimate, require_same_weights, settings_for
from jaxfid.auditing.stand_in.predictor import Predictor
from jaxfid.config.settings import (
    AblationSettings,
    Settings,
)
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.plan import Plan, make_plan
from jaxfid.report.estimates import Estimates
from jaxfid.run import Run
from jaxfid.runtime import devices
from jaxfid.study.planning import Work
from jaxfid.study.study import Study
from jaxfid.study.workspace import Model, Workspace


def apply_to(
    predictor: Predictor,
    given: Workspace,
    models: Mapping[str, Model],
    run_for: Callable[[Workspace], Run] = Run,
) -> Estimates | None:
    """`given` has the task, and the target if it is to be called. `models` are those that the
    user named. None on a host that only helps the leader to score."""
    settings, notes = settings_for(predictor, given.settings), []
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
        require_same_weights(predictor, used.workspace.entries, used.workspace.store)
    (work,) = run.plan()
    if 0 in predictor.fits and work.task.objective.pairwise:
        raise JaxfidError("The audited rows had two options, and these have more. Audit such rows.")
    if work.unwritten and predictor.target in (work.task.response_model, work.task.reasoning_model):
        notes.append(f"{predictor.target} wrote text for these rows, which takes calls of its own.")
    work = run.collector.generate(work)
    study = _scored(run, work)
    called = _scored(caller, _unedited(work, study)) if caller else None
    if study is None:
        return None
    return Estimates.of(estimate(predictor, study, called), notes)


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
