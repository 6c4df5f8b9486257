"""explain, score, compare and audit: the command line's steps, with DataFrames out."""

import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, cast

from jaxfid.auditing.verdict import Verdict
from jaxfid.data.plan import Plan
from jaxfid.errors import JaxfidError, listed
from jaxfid.library.options import Data, ModelLike, Options, PathLike, prepared
from jaxfid.library.tables import Audit, Explanation, Fidelity, Scores
from jaxfid.records import Extra
from jaxfid.report.files import write_results
from jaxfid.report.manifest import manifest_of
from jaxfid.results import Results, analyse, requested
from jaxfid.study.study import Study
from jaxfid.workspace import Workspace


def explain(
    model: ModelLike, prompt: str | Mapping[str, Any], **options: Unpack[Options]
) -> Explanation:
    """How much each segment of one prompt moves a model. A dict fills the template."""
    study = _study(*prepared([model], [prompt], options, {}))
    return Explanation.of(study)


def score(model: ModelLike, data: Data | None = None, **options: Unpack[Options]) -> Scores:
    """One model's log-odds for each row, and its attributions for each segment."""
    return Scores(*_tables(_study(*prepared([model], data, options, {}))))


def compare(
    models: Sequence[ModelLike],
    data: Data | None = None,
    *,
    out: PathLike | None = None,
    **options: Unpack[Options],
) -> Fidelity:
    """Every fidelity metric for every ordered pair. With `out`, writes the report there too."""
    result = _results(_as_list(models), data, out, options, {})
    return Fidelity(*_tables(result.study), result.comparison.table)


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
    """Which candidates can stand in for `target`. With `out`, writes the report there too."""
    own: dict[str, Any] = {"audit.bar": bar, "audit.by": None if by is None else _as_list(by)}
    own = {key: value for key, value in own.items() if value is not None}
    others = [one for one in _as_list(candidates) if one != target]
    result = _results([target, *others], data, out, options, own, audits=True)
    verdict = cast(Verdict, result.verdict)
    tables = (result.comparison.table, verdict.table, verdict.breakdown)
    return Audit(*_tables(result.study), *tables, str(verdict))


def _as_list(items: Any) -> list[Any]:
    """One name alone must not be read letter by letter."""
    several = hasattr(items, "__iter__") and not isinstance(items, str | Mapping)
    return list(items) if several else [items]


def _results(
    models: Sequence[ModelLike],
    data: Data | None,
    out: PathLike | None,
    options: Options,
    own: Mapping[str, Any],
    audits: bool = False,
) -> Results:
    """In an audit, the first model is the target."""
    started = time.perf_counter()
    if not models:
        raise JaxfidError("Give two or more models to compare.")
    workspace, plan = prepared(models, data, options, own)
    settings = workspace.settings
    settings.target = workspace.models[0].name if audits else None
    chosen, extras = requested(settings if out is not None else replace(settings, analyses=[]))
    result = analyse(_study(workspace, plan, extras, depth=4), chosen, settings)
    if out is not None:
        manifest = manifest_of(workspace, [result], time.perf_counter() - started)
        functions = {kind: options.get(kind) for kind in ("segmenter", "intervention")}
        manifest["plugged_in"] = {
            kind: getattr(one, "__name__", type(one).__name__)
            for kind, one in functions.items()
            if one
        }
        write_results(Path(out).expanduser(), [result], manifest)
    return result


def _study(
    workspace: Workspace,
    plan: Plan | None,
    extras: frozenset[Extra] = frozenset(),
    depth: int = 3,
) -> Study:
    """Warns at the caller's line, `depth` frames up."""
    study = workspace.study(workspace.settings.task, plan, extras)
    workspace.raise_failures()
    rows = [f"row {row} ({reason})" for row, reason in study.skipped.items()]
    for note in study.notes + [f"Left out for all models: {listed(rows)}."] * bool(rows):
        warnings.warn(note, stacklevel=depth)
    return study


def _tables(study: Study) -> tuple[Any, Any, list[str], dict[int, str]]:
    return study.prompt_table(), study.segment_table(), study.notes, study.skipped
