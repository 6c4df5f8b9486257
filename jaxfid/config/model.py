"""One entry of `models`, and the checkpoints of a training run that it may stand for."""

import glob
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from jaxfid.config.api import API_PROVIDERS
from jaxfid.config.limits import Between, OneOf, Section
from jaxfid.core.errors import JaxfidError, unknown

PROVIDERS = (*API_PROVIDERS, "published", "hf")
#: The providers of weights that run here: on jaxfid's engine, or through transformers.
WITH_WEIGHTS = ("local", "hf")
DTYPES = OneOf(["auto", "float32", "bfloat16"])


@dataclass
class ModelSettings(Section):
    """An entry of `models`, as in `{id:ID,name:mine}`, or a preset in a folder `model/`."""

    prefix = "model."
    #: Any entry that `models` takes.
    id: str = ""
    #: What the output and `target` call it; otherwise the entry as typed.
    name: str = ""
    #: A hub branch, tag or commit. To get a newer `main`, run `hf download ID`.
    revision: str | None = None
    #: `auto` uses its chat template, if it has one. `plain` writes a paragraph for each message and
    #: then `Answer:`. `raw` joins the messages with nothing between.
    template: Annotated[str, OneOf(["auto", "plain", "raw"])] = "auto"
    #: Its group in the analyses; otherwise that of a preset with the same id or architecture.
    family: str | None = None
    #: Whether its weights are published, even if it is behind an API.
    open_weights: bool | None = None
    #: Its size, if it is behind an API.
    parameters: float | None = None
    #: Settings of `api` for this model alone.
    api: dict[str, Any] = field(default_factory=dict, repr=False)
    #: A PEFT adapter to apply to `id`.
    adapter: str | None = None
    #: Where to find the tokenizer and chat template, if the checkpoint has none.
    tokenizer: str | None = None
    #: The `dtype` of this model alone.
    dtype: Annotated[str | None, DTYPES] = None
    #: Several revisions, of which each becomes a model named `NAME@REVISION`.
    revisions: list[str] = field(default_factory=list)
    #: Its training step, if no name such as `checkpoint-500` gives it.
    step: Annotated[int | None, Between(0)] = None
    #: The training run that it belongs to.
    series: str | None = None
    #: Shown before the model is called, as when it is retired.
    notice: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.id:
            raise JaxfidError("A model needs an id: a hub id, a folder, or such as openai:NAME.")
        self.name = self.name or self.adapter or self.id
        given = [key for key in ("adapter", "tokenizer", "dtype", "revisions") if vars(self)[key]]
        if given and self.provider not in WITH_WEIGHTS:
            raise JaxfidError(f"{self.id} has no weights here, so `{given[0]}` does not apply.")
        if self.revision and self.revisions:
            raise JaxfidError(f"{self.name} has both `revision` and `revisions`. Keep one.")

    @property
    def source(self) -> str:
        """The folder or hub id of a model with weights."""
        return self.id.removeprefix("hf:")

    @property
    def provider(self) -> str:
        """One of `PROVIDERS`, or `local`."""
        prefix, colon, _ = self.id.partition(":")
        if not (colon and prefix.isalpha() and len(prefix) > 1):
            return "local"
        if prefix not in PROVIDERS:
            raise unknown("provider", prefix, PROVIDERS)
        return prefix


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
    models = [match for entry in each or [model] for match in _matches(entry)]
    if len(models) > 1 and model.step is not None:
        raise JaxfidError(f"{model.name} stands for several models, so it cannot have one `step`.")
    return models


def place_in_training(model: ModelSettings) -> dict[str, object]:
    """Its `series` and `step`: as given, or else from the name of its folder or its revision."""
    source = model.adapter or (model.source if model.provider in WITH_WEIGHTS else model.id)
    if model.revision and not model.adapter:
        name = model.revision
        series = "@".join(filter(None, [source, _before_step(name)]))
    else:
        name = Path(source).name
        series = str(Path(source).parent / _before_step(name))
    step = _step_in(name) if model.step is None else model.step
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
    folders = [path for path in glob.glob(escaped) if Path(path).is_dir()]  # noqa: PTH207
    if not folders:
        raise JaxfidError(f"No folder matches {pattern}. Check the path.")
    folders.sort(key=lambda path: (Path(path).parent, _step_in(Path(path).name) or 0, path))
    typed, models = getattr(model, key), []
    for folder in folders:
        source = typed.removesuffix(pattern) + folder
        name = source if model.name == typed else f"{model.name}@{Path(folder).name}"
        models.append(replace(model, name=name, **{key: source}))
    return models


def _before_step(name: str) -> str:
    """Runs in one folder differ by it, and so do stages whose steps each count from zero."""
    match = _STEP.search(name)
    return name[: match.start()].removesuffix("global_").rstrip("-_.") if match else ""


def _step_in(name: str) -> int | None:
    match = _STEP.search(name)
    return int(match[1]) * (1000 if match[2] else 1) if match else None
