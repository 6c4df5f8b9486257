"""The Python API: the command line's runs, with DataFrames out."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast, overload

from jaxfid.auditing.stand_in.applying import audited_task
from jaxfid.auditing.stand_in.predictor import Predictor, changeable
from jaxfid.config.model import WITH_WEIGHTS
from jaxfid.config.presets import Presets
from jaxfid.config.settings import EXPLAIN_MODEL, Settings, TaskSettings
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.core.notes import as_note
from jaxfid.library.arguments import (
    ApplyOptions,
    Data,
    ModelLike,
    Options,
    PathLike,
    PromptLike,
    check_options,
    entry_of,
    run_for,
    settings_of,
    single_row,
)
from jaxfid.library.results import (
    Analyses,
    Audit,
    Explained,
    Explanation,
    Explanations,
    Fidelity,
    Scores,
)
from jaxfid.report.estimates import Estimates, StandIn
from jaxfid.report.folder import output_folder
from jaxfid.report.page import comparison_view, scores_view
from jaxfid.report.results import Results
from jaxfid.report.wording import AuditView
from jaxfid.run import ApplyRun, ExplainRun, Run, doubts_about
from jaxfid.scorers.hf import LoadedModel, is_loaded_model
from jaxfid.store.store import Store
from jaxfid.study.workspace import weights_scorer

if TYPE_CHECKING:
    from jaxfid.library.model import Model
    from jaxfid.scorers.hf.scorer import TransformersScorer

Several = list[Any] | tuple[ModelLike, ...]

#: Such a text names a file, unless an option says what to read after it.
_LOG_FILE = re.compile(r"[^\n]+\.jsonl?")
_READOUTS = {"labels", "options", "response", "response_model", "readout", "task"}


@overload
def explain(
    model: ModelLike | Several | None, prompt: os.PathLike[str], **options: Unpack[Options]
) -> Explained: ...
@overload
def explain(
    model: ModelLike | None, prompt: PromptLike, **options: Unpack[Options]
) -> Explanation: ...
@overload
def explain(model: Several, prompt: PromptLike, **options: Unpack[Options]) -> Explanations: ...
def explain(
    model: ModelLike | Several | None, prompt: Any, **options: Unpack[Options]
) -> Explanation | Explanations | Explained:
    """Why a model said that: how much each segment of a prompt moves it. Print the result.

    The model may be a list of models, or None for a small local one. The prompt is a text,
    messages, a logged call, a dict that fills the template, or a file of rows. `response`,
    `reasoning` and `options` may be the texts themselves. With no `response`, `options`, `labels`
    or `event`, the logged reply is explained.
    """
    model = EXPLAIN_MODEL if model is None else model
    if isinstance(prompt, str) and _LOG_FILE.fullmatch(prompt) and not options.keys() & _READOUTS:
        prompt = Path(prompt)
    data: Data = prompt
    if not (is_file := isinstance(prompt, os.PathLike)):
        row, named = single_row(prompt, options)
        data, options = [row], cast(Options, named)
    if _option(options, "analyses"):
        warnings.warn("explain makes no analyses. Ask score, compare or audit.", stacklevel=2)
    several = isinstance(model, list | tuple)
    models: list[Any] = _as_list(model) if several else [model]
    if not models:
        raise JaxfidError("Give one or more models to explain.")
    run = cast(ExplainRun, run_for(models, data, options, {"analyses": [], "command": "explain"}))
    view = run.view(_results(run))
    if is_file:
        return Explained.of(view)
    (study,), task = view.studies, run.settings.task
    of_a_reply = view if task.event or not task.names_a_readout else None
    return Explanations(study, of_a_reply) if several else Explanation.of(study, of_a_reply)


def score(model: ModelLike, data: Data | None = None, **options: Unpack[Options]) -> Scores:
    """One model's log-odds for each row, and its attributions for each segment."""
    run = run_for([model], data, options, {"analyses": _option(options, "analyses") or []})
    run.makes_analyses = bool(run.analyses)
    (result,) = _results(run)
    analyses = Analyses(result)
    view = partial(scores_view, result.study, list(analyses))
    return Scores(**_tables(result), analyses=analyses, _view=view)


def compare(
    models: Sequence[ModelLike],
    data: Data | None = None,
    *,
    out: PathLike | None = None,
    **options: Unpack[Options],
) -> Fidelity:
    """Every fidelity metric for every ordered pair. With `out`, writes the report there too."""
    if not (models := _as_list(models)):
        raise JaxfidError("Give two or more models to compare.")
    later = _put_off(options, out)
    run = run_for(models, data, options, {"analyses": []} if later else {})
    (result,) = _results(run, out)
    return Fidelity(**_compared(result, later))


def audit(
    candidates: Sequence[ModelLike],
    data: Data | None = None,
    *,
    target: ModelLike,
    bar: float | None = None,
    by: Sequence[str] | None = None,
    out: PathLike | None = None,
    **options: Unpack[Options],
) -> Audit:
    """Which candidates are faithful surrogates for `target`. With `out`, writes the report too."""
    later = _put_off(options, out)
    fixed: dict[str, Any] = {"audit.bar": bar, "audit.by": None if by is None else _as_list(by)}
    fixed = {key: value for key, value in fixed.items() if value is not None}
    others = [model for model in _as_list(candidates) if model != target]
    run = run_for([target, *others], data, options, fixed | ({"analyses": []} if later else {}))
    run.settings.target = run.workspace.names[0]
    (result,) = _results(run, out)
    if changeable(run.workspace.entries):
        _ = result.stand_in  # It notes the weights in their folders, which may be retrained next.
    view = cast(AuditView, result.audit)
    return Audit(
        **_compared(result, later),
        **result.audit_tables,  # type: ignore[arg-type]
        summary=str(view),
        _results=result,
        recommendation=view.recommendation,
        passed=view.verdict.gate.passed if view.verdict.gate else None,
    )


def apply(
    stand_in: StandIn | PathLike,
    data: Data,
    *,
    target: ModelLike | None = None,
    models: Sequence[ModelLike] = (),
    **options: Unpack[ApplyOptions],
) -> Estimates:
    """The target's attributions on new rows, as an audit's stand-in estimates them.

    `stand_in` may be the audit's folder. With `target`, that model is called once for each row.
    `models` are needed for the candidates that are functions or behind an API.
    """
    predictor = stand_in.predictor() if isinstance(stand_in, StandIn) else Predictor.load(stand_in)
    check_options(options, ApplyOptions)
    if data is None:
        raise JaxfidError("Give the rows to explain, or the path of a file of them.")
    called = [] if target is None else [entry_of(target)]
    named = {_name_of(model): model for model in [*called, *map(entry_of, _as_list(models))]}
    fixed = {"command": "apply", "target": _name_of(called[0]) if called else None}
    task = audited_task(predictor, TaskSettings())
    run = run_for([], data, cast(Options, options), fixed, task, predictor=predictor, named=named)
    if run.settings.task.template and run.settings.task.messages != task.messages:
        raise JaxfidError("The audit's rows filled a template. Give such rows, as dicts.")
    estimates = cast(Estimates, cast(ApplyRun, run).estimates())
    for doubt in doubts_about(estimates):
        warnings.warn(doubt, stacklevel=2)
    return estimates


def load(
    model: "PathLike | Mapping[str, Any] | Model | TransformersScorer | LoadedModel",
    *,
    settings: Mapping[str, Any] | None = None,
) -> "Model":
    """Loads a preset, a hub id or a folder. `settings` takes such keys as dtype and mesh.model."""
    # Both are slow to import.
    from jaxfid.library.model import Model
    from jaxfid.scorers.hf.scorer import TransformersScorer

    if is_loaded_model(model):
        model = TransformersScorer(model)
    if isinstance(model, Model | TransformersScorer):
        if settings:
            raise JaxfidError(f"{model.name} is loaded already, so no settings apply to it.")
        return model if isinstance(model, Model) else Model(model)
    chosen = settings_of(settings or {})
    entry = Presets().model(cast(str | Mapping[str, Any], entry_of(model)))
    if entry.revisions:
        raise JaxfidError(f"{entry.name} has several `revisions`. Load one, with `revision`.")
    if entry.provider not in WITH_WEIGHTS:
        raise JaxfidError(f"{entry.name} has no weights to load. Use explain or score with it.")
    return Model(weights_scorer(entry, chosen, Store(chosen.store)))


def _as_list(items: Any) -> list[Any]:
    """One name alone must not be read letter by letter."""
    several = hasattr(items, "__iter__") and not isinstance(items, str | Mapping)
    return list(items) if several else [items]


def _option(options: Mapping[str, Any], name: str) -> Any:
    """One that may also stand in `settings`."""
    return options.get(name, options.get("settings", {}).get(name))


def _put_off(options: Options, out: PathLike | None) -> list[str]:
    """The usual analyses need nothing from the scoring pass, so they can wait to be read."""
    asked = any(_option(options, name) is not None for name in ("analyses", "signals"))
    return [] if asked or out is not None else Settings().analyses


def _results(run: Run, out: PathLike | None = None) -> list[Results]:
    """Raises for a failed model, and warns of the notes at the line of the user's call."""
    results = run.execute(None if out is None else output_folder(Path(out).expanduser()))
    run.workspace.raise_failures()
    studies = [result.study for result in results]
    notes = [n for study in studies for n in study.notes if as_note(n).severity == "warning"]
    if skipped := list(dict.fromkeys(row for study in studies for row in study.skipped_rows)):
        notes.append(f"Left out for all models: {listed(skipped)}.")
    for note in dict.fromkeys(notes):
        warnings.warn(note, stacklevel=3)
    return results


def _compared(result: Results, later: Sequence[str]) -> dict[str, Any]:
    analyses = Analyses(result, later)
    return _tables(result) | {
        "fidelity": result.comparison.table,
        "fields": result.by_field,
        "analyses": analyses,
        "_view": partial(comparison_view, result, list(analyses)),
    }


def _tables(result: Results) -> dict[str, Any]:
    study = result.study
    return {
        "prompts": study.prompt_table(),
        "segments": study.segment_table(result.comparison.target),
        "notes": study.notes,
        "skipped": study.skipped,
        "sources": study.source_table(),
    }


def _name_of(model: Any) -> str:
    return Presets().model(model).name if isinstance(model, str | Mapping) else model.name
