"""The checkpoints of one training run: entries that stand for several models, and their steps."""

import glob
import re
from dataclasses import replace
from pathlib import Path

from jaxfid.config.model import WITH_WEIGHTS, ModelSettings
from jaxfid.core.errors import JaxfidError

#: As in step1000, checkpoint-500, global_step_20 and stage1-step140000-tokens294B.
_STEP = re.compile(r"(?i)(?<![a-z])(?:step|checkpoint|ckpt|iter)s?[-_=]?(\d+)(k(?![a-z]))?")


def expanded(model: ModelSettings) -> list[ModelSettings]:
    """One model for each of `revisions`, and for each folder that matches a `*`."""
    if model.provider not in WITH_WEIGHTS:
        return [model]
    if model.revisions and Path(model.source).expanduser().is_dir():
        raise JaxfidError(
            f"{model.source} is a folder, which has no revisions. Name its checkpoints with a "
            "star, as in run/checkpoint-*."
        )
    each = [
        replace(model, name=f"{model.name}@{revision}", revision=revision, revisions=[])
        for revision in model.revisions
    ]
    models = [match for one in each or [model] for match in _matches(one)]
    if len(models) > 1 and model.step is not None:
        raise JaxfidError(f"{model.name} stands for several models, so it cannot have one `step`.")
    return models


def place_in_training(model: ModelSettings) -> dict[str, object]:
    """Its `series` and `step`: as given, or else from the name of its folder or its revision."""
    source = model.adapter or (model.source if model.provider in WITH_WEIGHTS else model.id)
    if model.revision and not model.adapter:
        own = model.revision
        series = "@".join(filter(None, [source, _before_step(own)]))
    else:
        own = Path(source).name
        series = str(Path(source).parent / _before_step(own))
    step = _step_in(own) if model.step is None else model.step
    if step is None:
        return {}
    return {"series": model.series or ("checkpoints" if series == "." else series), "step": step}


def _matches(model: ModelSettings) -> list[ModelSettings]:
    key = "adapter" if "*" in (model.adapter or "") else "id"
    pattern = model.source if key == "id" else str(model.adapter)
    if "*" not in pattern:
        return [model]
    # Only the star is special, since folders of runs often hold brackets.
    escaped = "*".join(map(glob.escape, str(Path(pattern).expanduser()).split("*")))
    folders = [one for one in glob.glob(escaped) if Path(one).is_dir()]  # noqa: PTH207
    if not folders:
        raise JaxfidError(f"No folder matches {pattern}. Check the path.")
    folders.sort(key=lambda one: (Path(one).parent, _step_in(Path(one).name) or 0, one))
    typed, models = getattr(model, key), []
    for folder in folders:
        own = typed.removesuffix(pattern) + folder
        name = own if model.name == typed else f"{model.name}@{Path(folder).name}"
        models.append(replace(model, name=name, **{key: own}))
    return models


def _before_step(name: str) -> str:
    """Runs in one folder differ by it, and so do stages whose steps each count from zero."""
    found = _STEP.search(name)
    return name[: found.start()].removesuffix("global_").rstrip("-_.") if found else ""


def _step_in(name: str) -> int | None:
    found = _STEP.search(name)
    return int(found[1]) * (1000 if found[2] else 1) if found else None
