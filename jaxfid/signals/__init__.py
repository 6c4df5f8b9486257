"""Every signal, declared once. Each module here lists its own in `SIGNALS`."""

import importlib
import pkgutil
from collections.abc import Iterable
from functools import cache

from jaxfid.config.settings import Settings, is_own, own_signals
from jaxfid.core import Metric, Signal
from jaxfid.core.conversation import SEGMENT_COLUMNS
from jaxfid.core.errors import JaxfidError, unknown
from jaxfid.signals.gradients import INTEGRATED, integrated
from jaxfid.signals.outputs import ATTR, ATTRIBUTION, LOG_ODDS, PRED

#: Tables give the paper's signals in the paper's order, and any others after them.
_FIRST = ("outputs", "internals", "gradients")
#: Names of columns and metrics that no signal here declares, and the starts of many more.
_COLUMNS = (
    *("model", "task", "id", "edit"),
    *("attribution_bounded", "attr_sentence", "align_unsigned"),
)
_FAMILIES = ("cross_", "change_", "count_", "sampled_", "sentence_log", "repeat_")


@cache
def catalogue() -> dict[str, Signal]:
    others = sorted(module.name for module in pkgutil.iter_modules(__path__))
    names = dict.fromkeys([*_FIRST, *others])
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    return {signal.name: signal for module in modules for signal in module.SIGNALS}


def chosen(settings: Settings) -> tuple[Signal, ...]:
    """Those that the scoring pass supplies, the named ones of the rest, and a researcher's own."""
    known = catalogue() | {INTEGRATED.name: integrated(settings.integrated)}
    names = [entry for entry in settings.signals if not is_own(entry)]
    for name in names:
        if name not in known:
            costly = [signal.name for signal in known.values() if signal.measure]
            raise unknown("signal", name, costly or known)
    wanted = [signal for signal in known.values() if signal.measure is None or signal.name in names]
    wanted += [_declared(own.name) for own in own_signals(settings.signals)]
    return tuple(dict.fromkeys([*wanted, *(more for signal in wanted for more in signal.brings)]))


def added_among(signals: Iterable[Signal]) -> list[Signal]:
    """Those with metrics that a run has only because `signals` lists them."""
    return [
        signal
        for signal in signals
        if signal.metric and (signal.measure or signal.name not in catalogue())
    ]


def traced_among(signals: Iterable[Signal]) -> list[Signal]:
    """The gradients and patches that were asked for, without the signals that those bring."""
    return [signal for signal in signals if signal.needs == "engine" and signal.name in catalogue()]


def _declared(name: str) -> Signal:
    """A researcher's own signal, which joins a study once the scores are read."""
    known = [*catalogue().values(), LOG_ODDS, ATTRIBUTION]
    known += [more for signal in known for more in signal.brings]
    taken = {
        *SEGMENT_COLUMNS,
        *_COLUMNS,
        *(n for signal in known for n in (signal.name, signal.metric)),
    }
    if name in taken or name.startswith(_FAMILIES) or name.endswith("_abs"):
        raise JaxfidError(
            f"The signal {name!r} would clash with a column or a metric of jaxfid's. "
            "Give it another `name`."
        )
    return Signal(name, "segment", "outputs", metric=name, title=name, is_own=True)


def compared_metrics(signals: Iterable[Signal]) -> dict[str, Metric]:
    """By name, in the order of fidelity.csv."""
    compared = [signal for signal in signals if signal.metric]
    metrics = [PRED, ATTR, *(Metric(signal, signal) for signal in compared)]
    metrics += [
        Metric(signal, ATTRIBUTION, signed) for signal in compared for signed in (True, False)
    ]
    return {metric.name: metric for metric in metrics}
