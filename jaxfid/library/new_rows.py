"""Turns the arguments of `apply` into a stand-in's run on new rows."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypedDict, cast

from jaxfid.applying import Estimates, apply_to
from jaxfid.config.presets import Presets
from jaxfid.core.errors import JaxfidError
from jaxfid.data.plan import Intervention
from jaxfid.data.segments import Segmenter
from jaxfid.library.options import Data, ModelLike, PathLike, check_options, entry_of, settings_of
from jaxfid.library.prompts import MESSAGES, rows_of
from jaxfid.library.signals import SignalLike, entries_of
from jaxfid.run import Run
from jaxfid.standin.predictor import Predictor
from jaxfid.study.workspace import Model, Workspace


class ApplyOptions(TypedDict, total=False):
    """The audit has settled the rest."""

    id: str | None
    segmenter: Segmenter | None
    intervention: Intervention | None
    signals: Sequence[SignalLike]
    store: PathLike
    settings: Mapping[str, Any]


def estimates_of(
    predictor: Predictor,
    data: Data,
    target: ModelLike | None,
    models: Sequence[ModelLike],
    options: ApplyOptions,
) -> Estimates:
    check_options(options, ApplyOptions)
    keys: dict[str, Any] = {"task": predictor.recipe.task, "task.id": options.get("id")}
    keys |= options.get("settings", {})
    keys |= {"store": options["store"]} if "store" in options else {}
    keys["signals"], signals = entries_of(options.get("signals", keys.get("signals", [])))
    records = None
    if isinstance(data, str | os.PathLike):
        keys["task.path"] = data
    else:
        records, are_conversations = rows_of(data)
        if records is None:
            raise JaxfidError("Give the rows to explain, or the path of a file of them.")
        if are_conversations:
            if not (column := predictor.recipe.task["messages"]):
                raise JaxfidError("The audit's rows filled a template. Give such rows, as dicts.")
            records = ({column: row[MESSAGES]} for row in records)
    named = {_name_of(model): model for model in map(entry_of, models)}
    if target is not None:
        keys["target"] = _name_of(called := entry_of(target))
        named.setdefault(keys["target"], called)
    run_for = partial(
        Run,
        records=records,
        segmenter=options.get("segmenter"),
        intervention=options.get("intervention"),
        signals=signals,
    )
    return cast(Estimates, apply_to(predictor, Workspace(settings_of(keys)), named, run_for))


def _name_of(model: Model) -> str:
    return Presets().model(model).name if isinstance(model, str | Mapping) else model.name
