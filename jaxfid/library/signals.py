"""A researcher's own signals, as Python brings them: a function, or a table."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxfid.config.settings import OwnSignalSettings
from jaxfid.core import Conversation, Edit, Note, Scorer
from jaxfid.core.errors import JaxfidError, counted, listed
from jaxfid.data.plan import Plan
from jaxfid.runtime import devices
from jaxfid.scorers.local.base import WeightsScorer
from jaxfid.study.own_signals import Measured, OwnSignal, SignalContext, SpanTable, in_rows
from jaxfid.study.sources import ScorerSource
from jaxfid.study.study import Study


@dataclass(frozen=True, eq=False)
class FunctionSignal:
    """`function(model, prompt, segments)` gives one number for each of a prompt's segments.

    It is called for each model with weights, as a `Model`; or for those that `models` names, of
    which one with no weights comes as its `Scorer`. `segments` also has each segment's `edit`.
    """

    name: str
    function: Callable[[Any, Conversation, pd.DataFrame], ArrayLike]
    _: KW_ONLY
    models: Sequence[str] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class TableSignal:
    """Values by row and span, from a DataFrame or a file, which `combine` puts on the segments."""

    name: str
    table: pd.DataFrame | str | os.PathLike[str]
    _: KW_ONLY
    column: str | None = None
    model: str | None = None
    field: str | None = None
    combine: Literal["sum", "mean", "max"] = "sum"
    sparse: bool = False


#: The name of one of jaxfid's signals, the path of a table, or one's own.
SignalLike: TypeAlias = str | os.PathLike[str] | FunctionSignal | TableSignal


def entries_of(signals: Iterable[SignalLike]) -> tuple[list[Any], list[OwnSignal]]:
    """The entries of the key `signals`, and what no setting can hold."""
    entries: list[Any] = []
    brought: list[OwnSignal] = []
    for signal in signals if isinstance(signals, list | tuple) else [signals]:
        if isinstance(signal, FunctionSignal):
            entries.append({"name": signal.name})
            brought.append(_Function(signal))
        elif isinstance(signal, TableSignal):
            keys = {key: value for key, value in vars(signal).items() if key != "table"}
            if isinstance(signal.table, pd.DataFrame):
                brought.append(SpanTable(OwnSignalSettings(**keys), signal.table))
            elif isinstance(signal.table, str | os.PathLike):
                keys["path"] = os.fspath(signal.table)
            else:
                raise JaxfidError(f"The table of {signal.name} must be a DataFrame or a file.")
            entries.append(asdict(OwnSignalSettings(**keys)))
        elif isinstance(signal, str | os.PathLike | dict):
            entries.append(signal if isinstance(signal, dict) else os.fspath(signal))
        else:
            raise JaxfidError(
                f"A {type(signal).__name__} is no signal. Wrap a function as "
                "FunctionSignal(name, function), and a table as TableSignal(name, table)."
            )
    return entries, brought


class _Function:
    """Lasts for one call, whose rounds share what was measured."""

    def __init__(self, signal: FunctionSignal) -> None:
        if not callable(signal.function):
            raise JaxfidError(f"The signal {signal.name} needs a function, or a TableSignal.")
        self.name, self._function = signal.name, signal.function
        self._named = [signal.models] if isinstance(signal.models, str) else signal.models
        self._known: dict[tuple[str, int, Conversation, tuple[Edit, ...]], np.ndarray] = {}

    def check(self, plan: Plan, run: SignalContext) -> None:
        if devices.several_hosts():
            raise JaxfidError(f"The function {self.name} cannot run on several hosts. Use a table.")
        if not self._sources(run):
            raise JaxfidError(
                f"The signal {self.name} has no model to measure. Use one with weights, or give "
                f"its `models` some of these: {listed(list(run.sources))}."
            )

    def measure(self, study: Study, plan: Plan, run: SignalContext) -> Measured:
        values, notes = {}, []
        if absent := [name for name in self._named or () if name not in run.sources]:
            text = f"no values for {listed(absent)}, which this run does not score"
            notes.append(Note("unscored_models", text))
        # Released scores can add segments that have no text, and reorder the others.
        keys = ["row", "turn", "start", "end"]
        edits = plan.segments[keys].assign(edit=pd.Series(plan.edits, plan.segments.index, object))
        segments = study.segments.merge(edits, "left", keys).dropna(subset="edit")
        for name, source in self._sources(run).items():
            if name not in study.models:
                continue
            values[name] = by_segment = np.full(len(study.segments), np.nan)
            try:
                model = _as_model(source.scorer)
                for _, in_row in segments.groupby("row"):
                    by_segment[in_row.index] = self._values(model, study, in_row)
            finally:
                source.close()
            if len(gaps := segments["row"][np.isnan(by_segment[segments.index])]):
                lacking = f"{counted(len(gaps), 'segment')} with no finite value, left null"
                notes.append(Note("empty_value", f"{lacking}, {in_rows(study, gaps)}, for {name}"))
        return Measured(values, notes)

    def _sources(self, run: SignalContext) -> dict[str, ScorerSource]:
        if self._named is not None:
            return {name: source for name, source in run.sources.items() if name in self._named}
        sources = run.sources.items()
        return {name: s for name, s in sources if isinstance(s.scorer, WeightsScorer)}

    def _values(self, model: Any, study: Study, segments: pd.DataFrame) -> np.ndarray:
        row = int(segments["row"].iloc[0])
        prompt = study.conversations[row]
        if (key := (model.name, row, prompt, tuple(segments["edit"]))) not in self._known:
            given = self._function(model, prompt, segments.reset_index(drop=True))
            try:
                values = np.array(given, float)
            except (TypeError, ValueError):
                values = np.empty(0)
            if values.shape != (len(segments),):
                raise JaxfidError(
                    f"The signal {self.name} must give {counted(len(segments), 'number')} for row "
                    f"{study.row_name(row)}, one for each segment, and gave {given!r:.80}."
                )
            if isinstance(given, pd.Series) and not _counts_up(given.index):
                raise JaxfidError(
                    f"The signal {self.name} gave a Series that was sorted or grouped, so its "
                    "order is in doubt. Return a list or an array, in the order of `segments`."
                )
            self._known[key] = np.where(np.isfinite(values), values, np.nan)
        return self._known[key]


def _counts_up(index: pd.Index) -> bool:
    return pd.api.types.is_integer_dtype(index) and index.is_monotonic_increasing


def _as_model(scorer: Scorer) -> Any:
    from jaxfid.library.model import Model  # It is slow to import.

    return Model(scorer) if isinstance(scorer, WeightsScorer) else scorer
