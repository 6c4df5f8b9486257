"""Analyses: stored scores in, a table out. They are imported only if a run asks for some."""

import importlib
from collections.abc import Collection, Sequence
from functools import cache

import pandas as pd

from jaxfid.core import Signal
from jaxfid.core.errors import unknown
from jaxfid.paper.analyses.base import Analysis, Models, analysis, declared_in
from jaxfid.paper.analyses.charts import Dots
from jaxfid.signals.outputs import ATTR, PRED, REPEAT_LOG_PROBS
from jaxfid.study.fidelity import Comparison
from jaxfid.study.study import Study

_MODULES = ("answers", "controls", "internals", "layers", "pairs")


@analysis(
    "Agreement of a model with itself",
    (5, 6),
    "Two calls with the same prompts. Noise that a model does not share with itself, no "
    "surrogate can explain.",
    Dots(panel="metric", category="model", value_label="r² (or RV)"),
    needs=REPEAT_LOG_PROBS,
)
def self_agreement(comparison: Comparison, models: Models) -> pd.DataFrame:
    """Every run that called a model twice gets it, even one that asks for no analyses."""
    return pd.concat(
        pd.DataFrame({"model": list(models), "metric": metric.name}).assign(
            **comparison.self_agreement(list(models), metric).columns()
        )
        for metric in dict.fromkeys([PRED, ATTR, comparison.attribution])
    )


@cache
def catalogue() -> dict[str, Analysis]:
    modules = (importlib.import_module(f"{__name__}.{name}") for name in _MODULES)
    entries = [self_agreement, *(entry for module in modules for entry in declared_in(module))]
    return {entry.name: entry for entry in sorted(entries, key=lambda entry: entry.section)}


def chosen(names: Sequence[str]) -> list[Analysis]:
    known = catalogue() if names else {}
    for name in names:
        if name not in known and name != "all":
            raise unknown("analysis", name, ["all", *known])
    return [entry for name, entry in known.items() if name in names or "all" in names]


def possible(asked: Collection[Analysis], signals: Collection[Signal]) -> list[Analysis]:
    """All that a run may give. What its models have is known only once they are scored."""
    return [
        entry
        for entry in (catalogue().values() if asked else [self_agreement])
        if entry in (*asked, self_agreement) or entry.comes_with in signals
    ]


def due(asked: Collection[Analysis], study: Study) -> list[Analysis]:
    """Those that were asked for, and those that the study brings along."""
    if study.ablation.method == "search":  # Its segments were picked for their effect.
        return []
    repeated = any(scores.has(REPEAT_LOG_PROBS) for scores in study.models.values())
    given = possible(asked, study.signals)
    return [entry for entry in given if repeated or entry in asked or entry is not self_agreement]
