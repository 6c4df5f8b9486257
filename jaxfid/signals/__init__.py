"""Every signal, declared once. Each module here lists its own in `SIGNALS`."""

import importlib
import pkgutil
from collections.abc import Iterable, Sequence
from functools import cache

from jaxfid.errors import unknown
from jaxfid.records import Metric, Signal
from jaxfid.signals.outputs import ATTR, ATTRIBUTION, PRED

#: Tables give the paper's signals in the paper's order, and any others after them.
_FIRST = ("outputs", "residual", "attention")


@cache
def catalogue() -> dict[str, Signal]:
    others = sorted(module.name for module in pkgutil.iter_modules(__path__))
    names = dict.fromkeys([*_FIRST, *others])
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    return {signal.name: signal for module in modules for signal in module.SIGNALS}


def chosen(names: Sequence[str] = ()) -> tuple[Signal, ...]:
    """Those that the scoring pass supplies, and the named ones of the rest."""
    known = catalogue()
    for name in names:
        if name not in known:
            costly = [one.name for one in known.values() if one.measure]
            raise unknown("signal", name, costly or known)
    found = [one for one in known.values() if one.measure is None or one.name in names]
    return tuple(dict.fromkeys([*found, *(more for one in found for more in one.brings)]))


def metrics_of(signals: Iterable[Signal]) -> dict[str, Metric]:
    """By name, in the order of fidelity.csv."""
    compared = [signal for signal in signals if signal.metric]
    metrics = [PRED, ATTR, *(Metric(signal, signal) for signal in compared)]
    metrics += [Metric(one, ATTRIBUTION, signed) for one in compared for signed in (True, False)]
    return {metric.name: metric for metric in metrics}
