"""Analyses: stored scores in, a table out. Each module lists its own in `ANALYSES`."""

import importlib
import pkgutil
from collections.abc import Collection, Sequence
from functools import cache

from jaxfid.core import Signal
from jaxfid.core.errors import unknown
from jaxfid.paper.analyses.base import Analysis
from jaxfid.study.study import Study


@cache
def catalogue() -> dict[str, Analysis]:
    modules = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    found = [analysis for module in modules for analysis in getattr(module, "ANALYSES", [])]
    return {analysis.name: analysis for analysis in sorted(found, key=lambda one: one.section)}


def chosen(names: Sequence[str]) -> list[Analysis]:
    known = catalogue()
    for name in names:
        if name not in known and name != "all":
            raise unknown("analysis", name, ["all", *known])
    return [analysis for name, analysis in known.items() if name in names or "all" in names]


def possible(asked: Collection[Analysis], signals: Collection[Signal]) -> list[Analysis]:
    """All that a run may give. What its models have is known only once they are scored."""
    return [
        one
        for one in catalogue().values()
        if one in asked or one.unasked or (asked and one.comes_with in signals)
    ]


def due(asked: Collection[Analysis], study: Study) -> list[Analysis]:
    """Those that were asked for, and those that the study brings along."""
    if study.ablation.method == "search":  # Its segments were picked for their effect.
        return []
    return [
        one
        for one in possible(asked, study.signals)
        if one in asked
        or not one.unasked
        or any(scores.has(one.needs) for scores in study.models.values())
    ]
