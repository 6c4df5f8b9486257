"""Adds a researcher's own signals to a study. They are never stored, so none can be stale."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.plan import Plan
from jaxfid.study.sources import ScorerSource
from jaxfid.study.study import Study


@dataclass(frozen=True)
class SignalContext:
    """What a signal may need to know of the run that it is in."""

    models: Sequence[str]
    #: Of those that this run can call.
    sources: Mapping[str, ScorerSource]
    target: str | None = None
    several_tasks: bool = False


class Measured(NamedTuple):
    #: By model.
    values: dict[str, Float[np.ndarray, " segments"]]
    notes: list[str]


class OwnSignal(Protocol):
    @property
    def name(self) -> str: ...

    def check(self, plan: Plan, run: SignalContext) -> None:
        """Raises for a mistake that shows before any model is scored."""

    def measure(self, study: Study, plan: Plan, run: SignalContext) -> Measured:
        """For the segments of the study."""


def check_own(signals: Sequence[OwnSignal], plan: Plan | None, run: SignalContext) -> None:
    names = [signal.name for signal in signals]
    if plan is None:
        raise JaxfidError(
            f"{listed(names)} needs the prompts' text, which these released scores lack. "
            "For BoolQ, set ablation.rules=published."
        )
    if plan.ablation.method == "subsets" or plan.ablation.unit == "none":
        raise JaxfidError(
            f"{listed(names)} needs each segment deleted alone. Use ablation.method=leave_one_out "
            "and a unit other than none, or take that out of signals."
        )
    if not plan.task.unwritten:
        for signal in signals:
            signal.check(plan, run)


def with_own(study: Study, signals: Sequence[OwnSignal], plan: Plan, run: SignalContext) -> Study:
    models, notes = dict(study.models), list(study.notes)
    for signal in signals if len(study.segments) else ():
        found = signal.measure(study, plan, run)
        notes += [f"The signal {signal.name} has {note}." for note in found.notes]
        for name, values in found.values.items():
            edited = {**models[name].edited, signal.name: values[:, None]}
            models[name] = replace(models[name], edited=edited)
    return replace(study, models=models, notes=notes)


def in_rows(study: Study, rows: Iterable[int]) -> str:
    distinct = sorted(set(map(int, rows)))
    names = listed([study.row_name(row) for row in distinct])
    return f"in row {names}" if len(distinct) == 1 else f"in rows {names}"
