"""Turns the arguments of a call into a pipeline."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal, TypeAlias, TypedDict

import pandas as pd

from jaxfid.config.presets import Presets
from jaxfid.config.settings import Settings
from jaxfid.config.validation import validated
from jaxfid.data.plan import Intervention
from jaxfid.data.segmenters import Segmenter
from jaxfid.errors import JaxfidError, listed, unknown
from jaxfid.pipeline import Pipeline
from jaxfid.records import Scorer
from jaxfid.workspace import Workspace

PathLike = str | os.PathLike[str]
#: An entry of `models` on the command line, or a scorer of one's own.
ModelLike = PathLike | Mapping[str, Any] | Scorer
#: Rows, or the path of a file of rows.
Data: TypeAlias = pd.DataFrame | Iterable[str | Mapping[str, Any]] | PathLike
Unit = Literal["sentence", "word", "none"]
Scope = Literal["user", "system", "all"]


class Options(TypedDict, total=False):
    """What every call takes. `settings` holds any key of the command line, with its dots."""

    task: str
    labels: Sequence[str]
    template: str
    system: str | None
    answer: str | None
    unit: Unit
    scope: Scope
    segmenter: Segmenter | None
    intervention: Intervention | None
    store: PathLike
    settings: Mapping[str, Any]


_KEYS = {
    **{name: f"task.{name}" for name in ("labels", "template", "system", "answer")},
    **{name: f"ablation.{name}" for name in ("unit", "scope")},
    "store": "store",
}
#: The call itself decides these.
_FIXED = ("command", "models", "target", "tasks", "out")


def settings_of(keys: Mapping[str, Any]) -> Settings:
    """From dotted keys. A later key wins."""
    nested: dict[str, Any] = {}
    for key, value in keys.items():
        section, _, name = key.partition(".")
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if name or isinstance(value, Mapping):
            value = {**nested.get(section, {}), **({name: value} if name else value)}
        nested[section] = value
    return validated(Settings, nested)


def pipeline_of(
    models: Sequence[ModelLike], data: Data | None, options: Options, own: Mapping[str, Any]
) -> Pipeline:
    """`own` are the keys that the call itself sets."""
    for name in options.keys() - Options.__annotations__.keys():
        raise unknown("option", name, Options.__annotations__)
    if fixed := [key for key in _FIXED if key in options.get("settings", {})]:
        raise JaxfidError(f"settings cannot hold {listed(fixed)}: the call itself decides that.")
    labels = options.get("labels", ())
    if isinstance(labels, str) or not all(isinstance(label, str) for label in labels):
        raise JaxfidError(
            f"labels must be a list of strings such as ['yes', 'no'], not {labels!r}."
        )
    entries = [_entry(model) for model in models]
    task = Presets().task(options.get("task", "custom"))
    keys: dict[str, Any] = {f"task.{name}": value for name, value in asdict(task).items()}
    keys["task.template"] = task.template or "{text}"
    keys |= options.get("settings", {})
    keys |= {_KEYS[name]: value for name, value in options.items() if name in _KEYS}
    keys |= {"models": [e.name if isinstance(e, Scorer) else e for e in entries], **own}
    if isinstance(data, str | os.PathLike):
        keys["task.path"], data = data, None
    return Pipeline(
        Workspace(settings_of(keys), models=entries),
        records=_records(data),
        segmenter=options.get("segmenter"),
        intervention=options.get("intervention"),
    )


def _entry(model: ModelLike) -> str | Mapping[str, Any] | Scorer:
    if isinstance(model, str | Mapping | Scorer):
        return model
    if isinstance(model, os.PathLike):
        return os.fspath(model)
    raise JaxfidError(
        f"{model!r:.80} is no model. Give a name, a folder or a Scorer; wrap a function as "
        "FunctionScorer(name, function)."
    )


def _records(data: Any) -> Iterable[Any] | None:
    if isinstance(data, Mapping):  # Its keys would pass for prompts.
        raise JaxfidError("The data must be rows: put the dict in a list, or in a DataFrame.")
    return data
