"""Fits an audit's stand-in, and tries it on prompts that it has not seen."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.core.errors import JaxfidError, counted, listed, unknown
from jaxfid.core.views import plain_view
from jaxfid.signals.outputs import ATTR, ATTRIBUTION
from jaxfid.standin import figures, sentences
from jaxfid.standin.held_out import attributions_of, hold_out
from jaxfid.standin.inputs import Layout, Mask, Reader
from jaxfid.standin.predictor import FILE, Predictor, file_at, table_of
from jaxfid.standin.recipe import Recipe
from jaxfid.standin.resemblance import Audited, Traits, traits_of
from jaxfid.stats.bootstrap import FEWEST_PROMPTS
from jaxfid.store.atomic import write_json
from jaxfid.study.fidelity import Comparison
from jaxfid.study.old import for_chosen_label
from jaxfid.study.study import Study

FILES = ("stand_in.parquet", "stand_in.csv", FILE)
#: Below this share of the target's attributions, the figures get a caution.
_LOW_COVERAGE = 0.95


class Declined(Exception):
    """The audit cannot support a stand-in. The message says why."""


@dataclass(frozen=True, eq=False, repr=False)
class StandIn:
    """Estimates the target's attributions on new rows, through `jaxfid.apply`.

    `table` and `figures` are those of stand_in.parquet and stand_in.csv. Where none could be
    fitted they are empty, and `reason` says why.
    """

    reason: str | None = None
    sentences: list[str] = field(default_factory=list)
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    figures: pd.DataFrame = field(default_factory=pd.DataFrame)
    _predictor: Predictor | None = None

    def __repr__(self) -> str:
        return self.reason or " ".join(self.sentences)

    def _repr_html_(self) -> str:
        return plain_view(
            "Stand-in", [self.reason] if self.reason else self.sentences, self.figures
        )

    def predictor(self) -> Predictor:
        if self._predictor is None:
            raise JaxfidError(self.reason)
        return self._predictor

    def save(self, path: str | os.PathLike[str]) -> Path:
        """As one JSON file, or as stand_in.json in a folder that exists."""
        write_json(file := file_at(path), self.predictor().to_json())
        return file

    def files(self) -> dict[str, Any]:
        if self._predictor is None:
            return {}
        return dict(zip(FILES, (self.table, self.figures, self._predictor.to_json()), strict=True))


def check_models(settings: Settings, names: Sequence[str]) -> None:
    """Before any work, since the stand-in is fitted last."""
    candidates = [name for name in names if name != settings.target]
    for name in settings.stand_in.models if settings.target else ():
        if name not in candidates:
            raise unknown("candidate in stand_in.models", name, candidates)


def fit_stand_in(
    comparison: Comparison,
    settings: Settings,
    entries: Mapping[str, ModelSettings],
    plugged_in: Sequence[str] = (),
) -> StandIn:
    """`entries` are the models' settings, and `plugged_in` the caller's own functions."""
    try:
        return _fitted(comparison, settings, entries, plugged_in)
    except Declined as reason:
        return StandIn(reason=f"No stand-in was fitted: {reason}.")


def traits_in(reader: Reader, layout: Layout, rows: Mask) -> Traits:
    attributions = {name: reader.signals(name)[ATTRIBUTION.name] for name in layout.signals}
    return traits_of(reader.study, attributions, rows)


def _fitted(
    comparison: Comparison,
    settings: Settings,
    entries: Mapping[str, ModelSettings],
    plugged_in: Sequence[str],
) -> StandIn:
    target = comparison.target or ""
    study = for_chosen_label(comparison.study, target)
    if study.segments.empty:
        raise Declined("it needs ablations, and there are none")
    if study.models[target].sampled:
        raise Declined(
            "the target's probabilities come from sampled replies, in which even a large "
            "attribution often reads as zero, so there are no true values to fit"
        )
    reader, wanted = Reader(study, comparison.features(ATTR)), study.applies(target)
    truth = attributions_of(reader, target)
    _require_enough(study, np.isfinite(truth))
    layout, left_out = _layout(reader, target, settings.stand_in.models)
    learnt = np.isfinite(truth) & reader.informed(layout)
    _require_enough(study, learnt)
    if np.ptp(truth[learnt]) == 0:
        raise Declined("the target's attributions are all the same")

    # The candidates are then read on the label that the target chose, which takes a call.
    needs_call = study.models[target].contrast.chosen is not None
    found = {
        calls: hold_out(reader, layout, target, calls, settings.stand_in)
        for calls in ([1] if needs_call else [1, 0])
    }
    table = table_of(study, {calls: one.estimates for calls, one in found.items()}, asked=True)
    table.insert(table.columns.get_loc("calls"), "actual", truth)
    lines = pd.DataFrame([line for one in found.values() for line in one.lines])
    lines = lines.reindex(columns=figures.COLUMNS)
    lines = lines.astype({"trusted_judged": "Int64", "trusted_overall_judged": "Int64"})

    traits = traits_in(reader, layout, wanted)
    traits[f"readout of {target}"] = study.models[target].log_odds
    predictor = Predictor(
        target,
        Recipe.of(comparison.study, [*layout.signals, target], settings, entries, plugged_in),
        layout,
        {calls: one.fit for calls, one in found.items()},
        Audited.of(study, traits, np.isin(range(len(study.prompts)), study.owner[wanted])),
        {"coverage": settings.stand_in.coverage, "precision": settings.stand_in.precision},
    )
    said = sentences.described(lines, target, list(layout.signals), study.names)
    said += _cautions(study, needs_call, learnt.sum() / wanted.sum(), left_out)
    return StandIn(None, said, table[wanted].reset_index(drop=True), lines, predictor)


def _require_enough(study: Study, rows: Mask) -> None:
    if (prompts := len(np.unique(study.cluster[study.owner[rows]]))) < FEWEST_PROMPTS:
        raise Declined(
            f"it needs attributions on {FEWEST_PROMPTS} distinct prompts, and has them on "
            f"{counted(prompts, 'prompt')}"
        )


def _layout(reader: Reader, target: str, named: Sequence[str]) -> tuple[Layout, list[str]]:
    """With the candidates that were left out, since ablating them would cost what it saves."""
    models = reader.study.models
    candidates = [name for name in models if name != target and (name in named or not named)]
    candidates = [name for name in candidates if not models[name].sampled]
    layout = reader.layout(candidates, reader.study.applies(target))
    if not layout.signals:
        raise Declined("no candidate has a signal for half of the target's segments")
    closed = [
        name
        for name in layout.signals
        if not models[name].info.open_weights
        and models[name].info.details.get("kind") in ("api", "published")
    ]
    if named or len(closed) == len(layout.signals):
        return layout, []
    return layout.only([name for name in layout.signals if name not in closed]), closed


def _cautions(study: Study, needs_call: bool, share: float, left_out: Sequence[str]) -> list[str]:
    said = []
    if needs_call:
        said.append(
            "It explains the label that the target chose, against the rest, so it always needs "
            "that one call."
        )
    if study.ablation.sample:
        said.append("Under ablation.sample no prompt has all its segments, so none is trusted.")
    if study.fitted:
        said.append("The true values here are themselves fitted, to the target's subsets.")
    if share < _LOW_COVERAGE:
        said.append(
            f"These figures rest on the {share:.0%} of segments that have a true value and a "
            "candidate's signal. The others, on which a label was often too unlikely to be "
            "listed, may behave otherwise."
        )
    if left_out:
        said.append(
            f"It leaves out {listed([study.names[name] for name in left_out])}, whose weights are "
            "not known to be open; stand_in.models chooses otherwise."
        )
    return said
