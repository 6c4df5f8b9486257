"""How an audit's prompts were made and scored, so that new rows are treated alike."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings, TaskSettings, is_own
from jaxfid.core import ModelInfo
from jaxfid.standin.weights import weights_of
from jaxfid.store.store import Store
from jaxfid.study.study import Study

#: The keys of a task that say which rows are read, and not what is asked of them.
SOURCE_KEYS = (
    *("path", "dataset", "subset", "split", "sheet", "encoding", "delimiter", "quoting"),
    *("limit", "id", "answer", "answer_values"),
)
#: A saved file may come from anyone, so it brings no server's address and permits nothing.
_MODEL_KEYS = ("id", "name", "revision", "template", "family", "parameters")


@dataclass(frozen=True)
class Recipe:
    task: dict[str, Any]
    ablation: dict[str, Any]
    signals: list[str]
    dtype: str | None
    #: The models that run here. Any other must be named again.
    entries: dict[str, dict[str, Any]]
    #: Each model's revision, or the version that its server gave.
    versions: dict[str, str | None]
    #: The caller's own functions, such as "segmenter", which no file can hold.
    plugged_in: list[str]
    #: A hash for each model in a folder, where its weights may be retrained.
    weights: dict[str, str] = field(default_factory=dict)
    integrated: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        study: Study,
        models: Sequence[str],
        settings: Settings,
        entries: Mapping[str, ModelSettings],
        plugged_in: Sequence[str],
    ) -> "Recipe":
        infos = {name: study.models[name].info for name in models}
        used = {name: entries[name] for name in models if name in entries}
        return cls(
            task=wording_of(study.task),
            ablation=asdict(study.ablation) | {"sample": None},
            signals=[entry for entry in settings.signals if not is_own(entry)],
            dtype=settings.dtype,
            entries={
                name: _portable(one, infos[name]) for name, one in used.items() if _is_plain(one)
            },
            versions={name: version_of(info) for name, info in infos.items()},
            plugged_in=list(plugged_in),
            weights=weights_of(used, Store(settings.store)),
            integrated=asdict(settings.integrated),
        )

    def entry(self, name: str) -> dict[str, Any] | None:
        values = {key: one for key, one in self.entries.get(name, {}).items() if key in _MODEL_KEYS}
        return values if values and _is_plain(ModelSettings(**values)) else None


def wording_of(task: TaskSettings) -> dict[str, Any]:
    wording = {key: value for key, value in asdict(task).items() if key not in SOURCE_KEYS}
    # These labels only number the rows' own options, and a response uses none.
    return wording | ({"labels": []} if task.options or task.has_response else {})


def version_of(info: ModelInfo) -> str | None:
    """A name may be given to another model later, and a vendor's may move to new weights."""
    details = info.details
    if details.get("kind") == "api" and (model := details.get("model")):
        return " as ".join(dict.fromkeys([model, *details.get("served_as", ())]))
    if (name := details.get("id")) and not details.get("revision"):
        return str(Path(name).expanduser().resolve())
    return details.get("revision")


def _is_plain(entry: ModelSettings) -> bool:
    """Whether it is local weights, which `_MODEL_KEYS` describe in full."""
    usual = asdict(ModelSettings(entry.id)) | {"open_weights": entry.open_weights}
    rest = (value == usual[key] for key, value in asdict(entry).items() if key not in _MODEL_KEYS)
    return entry.provider in ("local", "hf") and all(rest)


def _portable(entry: ModelSettings, info: ModelInfo) -> dict[str, Any]:
    values = {key: getattr(entry, key) for key in _MODEL_KEYS}
    if (folder := Path(entry.id).expanduser()).exists():
        return values | {"id": str(folder.resolve())}
    return values | {"revision": info.details.get("revision") or entry.revision}
