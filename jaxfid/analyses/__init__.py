"""Analyses: stored scores in, a table out. Each module lists its own in `ANALYSES`."""

import importlib
import pkgutil
from collections.abc import Collection, Sequence
from functools import cache

from jaxfid.analyses.base import Analysis
from jaxfid.errors import unknown
from jaxfid.records import Signal


@cache
def catalogue() -> dict[str, Analysis]:
    modules = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    found = [analysis for module in modules for analysis in getattr(module, "ANALYSES", [])]
    return {analysis.name: analysis for analysis in sorted(found, key=lambda one: one.section)}


def chosen(names: Sequence[str], signals: Collection[Signal] = ()) -> list[Analysis]:
    """With those that come with the `signals`."""
    known = catalogue()
    for name in names:
        if name not in known and name != "all":
            raise unknown("analysis", name, ["all", *known])
    return [
        analysis
        for name, analysis in known.items()
        if name in names or "all" in names or analysis.comes_with in signals
    ]
