"""The stand-in as it is saved: plain JSON, with no pickle and no row's text."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.core import digest
from jaxfid.core.errors import JaxfidError
from jaxfid.standin.fit import Fit
from jaxfid.standin.inputs import Inputs, Layout, Mask, Reader
from jaxfid.standin.recipe import Recipe
from jaxfid.standin.resemblance import Audited
from jaxfid.store.atomic import read_json
from jaxfid.study.old import ids_of, labels_at
from jaxfid.study.study import Study

FILE = "stand_in.json"
#: Raised whenever the inputs change their meaning, or the file its shape.
FORMAT_VERSION = 2
_VALUES, _MARKS = ["predicted", "lo", "hi"], ["trusted", "top", "trusted_overall", "dominant"]


@dataclass(frozen=True)
class Predictor:
    """`fits` are by the number of calls to the target that they need for each prompt."""

    target: str
    recipe: Recipe
    layout: Layout
    fits: dict[int, Fit]
    audited: Audited
    #: The `coverage` and the `precision` that it was calibrated to.
    promises: dict[str, float]

    def to_json(self) -> dict[str, Any]:
        content = {
            "target": self.target,
            "recipe": asdict(self.recipe),
            # A list keeps the order of the columns, whatever rewrites the file.
            "layout": asdict(self.layout) | {"signals": list(self.layout.signals.items())},
            "fits": {str(calls): fit.to_json() for calls, fit in self.fits.items()},
            "audited": asdict(self.audited),
            "promises": self.promises,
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
        if saved.pop("format_version") != FORMAT_VERSION:
            raise JaxfidError(f"{file} is from another version of jaxfid. {again}")
        if saved.pop("checksum") != digest(saved):
            raise JaxfidError(f"{file} has changed since the audit wrote it. {again}")
        return cls(
            saved["target"],
            Recipe(**saved["recipe"]),
            Layout(**saved["layout"] | {"signals": dict(saved["layout"]["signals"])}),
            {int(calls): Fit.from_json(fit) for calls, fit in saved["fits"].items()},
            Audited(**saved["audited"]),
            saved["promises"],
        )

    def estimate(
        self, reader: Reader, called: Float[np.ndarray, " prompts"] | None
    ) -> pd.DataFrame:
        """A line for each segment. `called` are the target's log-odds, if it was asked."""
        study, found = reader.study, {}
        everything = np.ones(len(study.owner), bool)
        for calls, fit in self.fits.items():
            if called is not None or not calls:
                inputs = reader.inputs(self.layout, called if calls else None)
                if (rows := usable(reader.informed(self.layout), inputs, calls)).any():
                    whole = whole_prompts(study, everything, rows)
                    found[calls] = fit.estimate(inputs[rows], whole).set_axis(np.flatnonzero(rows))
        return table_of(study, found, asked=called is not None)


def file_at(path: str | os.PathLike[str]) -> Path:
    named = Path(os.path.expanduser(path))  # noqa: PTH111
    return named / FILE if named.is_dir() else named


def usable(informed: Mask, inputs: Inputs, calls: int) -> Mask:
    return informed & np.isfinite(inputs.lean) if calls else informed


def whole_prompts(study: Study, wanted: Mask, found: Mask) -> Int[np.ndarray, " prompts"]:
    """Those of which no segment is missing, so that their top one can be named."""
    whole = np.setdiff1d(study.owner[wanted], study.owner[wanted & ~found])
    return whole[:0] if study.ablation.sample else whole


def table_of(study: Study, found: Mapping[int, pd.DataFrame], asked: bool) -> pd.DataFrame:
    """`found` holds estimates by the number of calls, indexed by segment. Each segment gets those
    with one call, or with none where the target was not asked or gave no log-odds."""

    def spread(*parts: pd.DataFrame) -> pd.DataFrame:
        lines = pd.concat(parts) if parts else pd.DataFrame(columns=[*_VALUES, *_MARKS, "calls"])
        lines = lines[~lines.index.duplicated()].reindex(range(len(study.owner)))
        lines = lines.astype(dict.fromkeys(_VALUES, float) | {"calls": "Int64"})
        return lines.assign(**{name: lines[name].eq(True) for name in _MARKS})

    parts = {calls: found[calls].assign(calls=calls) for calls in sorted(found, reverse=True)}
    without = spread(*(part for calls, part in parts.items() if not calls))
    without = without.drop(columns=["dominant", "calls"]).add_suffix("_no_call")
    segments = study.segments.reset_index(drop=True)
    table = segments[["row", "role", "ordinal"]].join([spread(*parts.values()), without])
    if asked:
        # A prompt with no log-odds has no true attributions, so no threshold was tried on its like.
        for mark in ("trusted", "trusted_overall"):
            table[mark] &= table["calls"].eq(1).fillna(False).astype(bool)
    if (chosen := next(iter(study.models.values())).contrast.chosen) is not None:
        table["explained"] = labels_at(study, chosen)[study.owner]
    return table.assign(task=study.task.name, id=ids_of(study, table["row"].tolist()))
