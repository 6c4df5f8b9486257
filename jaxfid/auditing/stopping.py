"""`audit.until=settled`: the order of the prompts, when to look, and how sure a look must be.

The last look is the audit of all prompts, which passes some candidate that is on the bar 2.5% of
the time. All earlier looks share another 2%, so the whole stays under 5%.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np

from jaxfid.auditing.levels import LevelTest, level_tests
from jaxfid.config.settings import Settings
from jaxfid.core import digest
from jaxfid.core.errors import counted
from jaxfid.runtime import devices
from jaxfid.signals.outputs import is_sampled
from jaxfid.stats.bootstrap import FEWEST_PROMPTS
from jaxfid.study.fidelity import Comparison
from jaxfid.study.study import Study

log = logging.getLogger(__name__)

#: Each later round has as many prompts as the two before it together.
_FIRST_ROUNDS = (50, 100, 200, 300)
#: With more of the prompts than this, a look would save too little to be worth its risk.
_LATEST_LOOK = 0.8
#: The chance of a false pass at all early looks, and the most at any one.
_EARLY_ERROR, _MOST_AT_A_LOOK = 0.02, 0.0025


class Round(NamedTuple):
    """With so many prompts in all, decided by intervals this many times as wide as at 95%."""

    prompts: int
    stretch: float


class Saving(NamedTuple):
    """What the prompts that were left would have taken. None is unknown."""

    variants: int | None = None
    calls: int = 0
    usd: float | None = None


class Halted(Exception):
    """A round could not be finished, or `models` dropped out of it."""

    def __init__(self, cause: Literal["not stored", "failed"], models: Sequence[str] = ()) -> None:
        super().__init__(cause, models)
        self.cause, self.models = cause, models


@dataclass(frozen=True)
class Stopping:
    """`looks` are the rounds that were finished, each with its count of open outcomes.
    `halted` says why the next round was not. Only the `required` levels count, if there are any."""

    looks: Sequence[tuple[Round, int]]
    available: int
    seed: int
    saving: Saving | None = None
    halted: Halted | None = None
    required: Sequence[str] = ()

    @property
    def prompts(self) -> int:
        return self.looks[-1][0].prompts

    @property
    def stretch(self) -> float:
        return self.looks[-1][0].stretch

    @property
    def settled(self) -> bool:
        return not self.looks[-1][1]


def is_audit(study: Study, target: str) -> bool:
    """A model that failed is left out of the study, and may take the verdict with it."""
    return target in study.models and len(study.models) > 1


def in_order(rows: Iterable[int], ids: Mapping[int, str], seed: int) -> list[int]:
    """A row keeps its draw when others are added, so a longer file reuses most stored scores."""
    return sorted(rows, key=lambda row: digest([seed, ids.get(row, row)]))


def rounds_for(available: int) -> list[Round]:
    sizes = list(_FIRST_ROUNDS)
    while sizes[-1] < available:
        sizes.append(sizes[-1] + sizes[-2])
    early = [size for size in sizes if size <= _LATEST_LOOK * available]
    error, normal = min(_MOST_AT_A_LOOK, _EARLY_ERROR / max(len(early), 1)), NormalDist()
    stretch = normal.inv_cdf(error) / normal.inv_cdf(0.025)
    return [*(Round(size, stretch) for size in early), Round(available, 1)]


def until_settled(
    order: Sequence[int], score_rows: Callable[[Sequence[int]], Study | None], settings: Settings
) -> tuple[Study | None, Stopping | None]:
    """The last round that was finished. Half a round would hold whichever rows came back first.

    `score_rows` scores the given rows, and gives None on a host that only helps the leader.
    """
    study, halted, target = None, None, str(settings.target)
    looks: list[tuple[Round, int]] = []
    for number, look in enumerate(rounds_for(len(order)), 1):
        try:
            larger = score_rows(order[: look.prompts])
        except Halted as reason:
            halted = reason
            break
        done = True
        if study and larger and (lost := [n for n in study.models if n not in larger.models]):
            halted = Halted("failed", [study.names[name] for name in lost])
        elif (study := larger) and is_audit(study, target):
            left = _open_outcomes(Comparison(study, target), target, settings, look.stretch)
            looks.append((look, left))
            state = f"{counted(left, 'outcome')} still open" if left else "settled"
            log.info(f"Round {number}, {look.prompts:,} of {len(order):,} prompts: {state}.")
            done = not left
        if devices.leaders(np.array([done]))[0]:
            break
    if not looks:
        return study, None
    audit = settings.audit
    return study, Stopping(looks, len(order), audit.seed, halted=halted, required=audit.require)


def _open_outcomes(comparison: Comparison, target: str, settings: Settings, stretch: float) -> int:
    """How many outcomes more prompts could still settle, at the required levels or else at all."""
    tests = level_tests(comparison, target, settings, stretch)
    required = dict.fromkeys(settings.audit.require or tests)
    states = [is_open for name in required for is_open in _open_or_not(tests[name])]
    # Nothing measured is nothing settled.
    return sum(states) if states else 1


def _open_or_not(test: LevelTest) -> Iterator[bool]:
    """For each candidate that has any values. One that is constant where others vary stays so."""
    may_show = is_sampled(test.metric) or not any(decision.measured for decision in test.decisions)
    for decision, could_qualify in zip(test.decisions, test.could_qualify, strict=True):
        few = decision.prompts < FEWEST_PROMPTS
        if decision.outcome == "undecided":
            yield few or (decision.held_back != "constant" and bool(could_qualify))
        elif decision.prompts:
            yield not decision.measured and (may_show or few)
