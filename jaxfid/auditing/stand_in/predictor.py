"""The stand-in as it is saved: plain JSON, with no pickle and no row's text."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.auditing.decision import Outcome
from jaxfid.auditing.stand_in.earlier import from_format_2
from jaxfid.auditing.stand_in.fit import Fit
from jaxfid.auditing.stand_in.inputs import Inputs, Layout, Reader
from jaxfid.auditing.top import Mask
from jaxfid.config.model import WITH_WEIGHTS, ModelSettings
from jaxfid.config.settings import Settings, TaskSettings, is_own
from jaxfid.core import ModelInfo, digest
from jaxfid.core.errors import JaxfidError
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.scorers.local.fingerprint import weights_hash
from jaxfid.stats.shares import Choices
from jaxfid.store.atomic import read_json
from jaxfid.store.store import Store
from jaxfid.study.study import Study

FILE = "stand_in.json"
#: Raised whenever the inputs change their meaning, or the file its shape.
FORMAT_VERSION = 3
#: The keys of a task that say which rows are read, and not what is asked of them.
SOURCE_KEYS = (
    *("path", "dataset", "subset", "split", "sheet", "encoding", "delimiter", "quoting"),
    *("limit", "id", "answer", "answer_values"),
)
#: A saved file may come from anyone, so it brings no server's address and permits nothing.
_MODEL_KEYS = ("id", "name", "revision", "template", "family", "parameters")


@dataclass(frozen=True)
class Recipe:
    """How an audit's prompts were made and scored, so that new rows are treated alike."""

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
            task=task_wording(study.task),
            ablation=asdict(study.ablation) | {"sample": None},
            signals=[entry for entry in settings.signals if not is_own(entry)],
            dtype=settings.dtype,
            entries={
                name: _portable(entry, infos[name])
                for name, entry in used.items()
                if _is_plain(entry)
            },
            versions={name: model_version(info) for name, info in infos.items()},
            plugged_in=list(plugged_in),
            weights=weight_hashes(used, Store(settings.store)),
            integrated=asdict(settings.integrated),
        )

    def entry(self, name: str) -> dict[str, Any] | None:
        values = {
            key: value for key, value in self.entries.get(name, {}).items() if key in _MODEL_KEYS
        }
        return values if values and _is_plain(ModelSettings(**values)) else None


@dataclass(frozen=True)
class Predictor:
    """`fits` are by the number of calls to the target that they need for each prompt."""

    target: str
    recipe: Recipe
    layout: Layout
    fits: dict[int, Fit]
    #: The share of prompts whose values the intervals were calibrated to hold.
    coverage: float
    #: The tag of the kind of segment that `top` leaves aside.
    dominant: str | None
    #: Its audit's, for the models that it reads. None if the file does not say.
    outcome: Outcome | None

    def to_json(self) -> dict[str, Any]:
        content = vars(self) | {
            "recipe": asdict(self.recipe),
            # A list keeps the order of the columns, whatever rewrites the file.
            "layout": asdict(self.layout) | {"signals": list(self.layout.signals.items())},
            "fits": {str(calls): fit.to_json() for calls, fit in self.fits.items()},
        }
        return {"format_version": FORMAT_VERSION, "checksum": digest(content), **content}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Predictor":
        """From the file, or from the audit's folder."""
        file = file_at(path)
        if not file.is_file():
            raise JaxfidError(
                f"There is no stand-in at {file}. Name an audit's folder, or its {FILE}. If the "
                "audit wrote none, its report says why."
            )
        saved = read_json(file)
        if not isinstance(saved, dict) or not {"checksum", "format_version"} <= saved.keys():
            raise JaxfidError(f"{file} is no stand-in, or is cut short. Name an audit's {FILE}.")
        again = "Repeat the audit with command=compare, which scores nothing."
        if (version := saved.pop("format_version")) not in (2, FORMAT_VERSION):
            raise JaxfidError(f"{file} is from another version of jaxfid. {again}")
        if saved.pop("checksum") != digest(saved):
            raise JaxfidError(f"{file} has changed since the audit wrote it. {again}")
        if version == 2:
            saved = from_format_2(saved)
        return cls(
            saved["target"],
            Recipe(**saved["recipe"]),
            Layout(**saved["layout"] | {"signals": dict(saved["layout"]["signals"])}),
            {int(calls): Fit.from_json(fit) for calls, fit in saved["fits"].items()},
            saved["coverage"],
            saved["dominant"],
            saved["outcome"],
        )

    def estimate(
        self, reader: Reader, called: Float[np.ndarray, " prompts"] | None
    ) -> pd.DataFrame:
        """A line for each segment. `called` are the target's log-odds, if it was asked."""
        estimates = {}
        for calls, fit in self.fits.items():
            if called is not None or not calls:
                inputs = reader.inputs(self.layout, called if calls else None)
                if (rows := usable(reader.informed(self.layout), inputs, calls)).any():
                    estimates[calls] = fit.estimate(inputs[rows]).set_axis(np.flatnonzero(rows))
        return estimates_table(reader.study, estimates, reader.tagged(self.dominant))


def file_at(path: str | os.PathLike[str]) -> Path:
    named = Path(os.path.expanduser(path))  # noqa: PTH111
    return named / FILE if named.is_dir() else named


def usable(informed: Mask, inputs: Inputs, calls: int) -> Mask:
    return informed & np.isfinite(inputs.lean) if calls else informed


def estimates_table(
    study: Study, estimates: Mapping[int, pd.DataFrame], dominant: Mask
) -> pd.DataFrame:
    """`estimates` go by the number of calls, indexed by segment. Each segment gets those
    with one call, or with none where the target was not asked or gave no log-odds."""
    segments = study.segments[["row", "role", "ordinal"]].reset_index(drop=True)
    nothing = pd.DataFrame(columns=["predicted", "lo", "hi"], dtype=float)
    without, called = (
        estimates.get(calls, nothing).assign(calls=calls).reindex(segments.index)
        for calls in (0, 1)
    )

    def marked(lines: pd.DataFrame) -> pd.DataFrame:
        sizes = lines["predicted"].abs().mask(dominant).to_numpy()
        top = Choices(study.owner, sizes, len(study.prompts)).first_top()
        # Only a measurement earns trust, and these are estimates.
        return lines.drop(columns="calls").assign(trusted=False, top=top, trusted_overall=False)

    best = called.fillna(without)
    table = segments.join(marked(best))
    table = table.assign(dominant=dominant, calls=best["calls"].astype("Int64"))
    table = table.join(marked(without).add_suffix("_no_call"))
    if (chosen := study.objective.chosen) is not None:
        table["explained"] = study.label_names(chosen)[study.owner]
    return table.assign(task=study.task.name, id=study.row_ids(table["row"].tolist()))


def task_wording(task: TaskSettings) -> dict[str, Any]:
    wording = {key: value for key, value in asdict(task).items() if key not in SOURCE_KEYS}
    # These labels only number the rows' own options, and a response uses none.
    return wording | ({"labels": []} if task.options or task.has_response else {})


def model_version(info: ModelInfo) -> str | None:
    """A name may be given to another model later, and a vendor's may move to new weights."""
    facts = info.facts
    if facts.kind == "api" and facts.model:
        return " as ".join(dict.fromkeys([facts.model, *facts.served_as]))
    if facts.id and not facts.revision:
        return str(Path(facts.id).expanduser().resolve())
    return facts.revision


def changeable(entries: Mapping[str, ModelSettings]) -> dict[str, Checkpoint]:
    """The models that no commit of the hub's names in full, and that may be retrained in place."""
    checkpoints = {
        name: Checkpoint.of(entry)
        for name, entry in entries.items()
        if entry.provider in WITH_WEIGHTS
    }
    return {
        name: checkpoint
        for name, checkpoint in checkpoints.items()
        if checkpoint.at_hand and (checkpoint.adapter or not checkpoint.on_hub)
    }


def weight_hashes(entries: Mapping[str, ModelSettings], store: Store) -> dict[str, str]:
    return {name: weights_hash(folder, store) for name, folder in changeable(entries).items()}


def _is_plain(entry: ModelSettings) -> bool:
    """Whether it is local weights, which `_MODEL_KEYS` describe in full."""
    usual = asdict(ModelSettings(entry.id)) | {"open_weights": entry.open_weights}
    rest = (value == usual[key] for key, value in asdict(entry).items() if key not in _MODEL_KEYS)
    return entry.provider in ("local", "hf") and all(rest)


def _portable(entry: ModelSettings, info: ModelInfo) -> dict[str, Any]:
    values = {key: getattr(entry, key) for key in _MODEL_KEYS}
    if (folder := Path(entry.id).expanduser()).exists():
        return values | {"id": str(folder.resolve())}
    return values | {"revision": info.facts.revision or entry.revision}
