"""`audit.until=settled`: the order of the prompts, when to look, and how sure a look must be.

The last look is the audit of all prompts, at the usual 95%, which passes a candidate on the bar
2.5% of the time. All earlier looks share another 2%, so the whole stays under 5%.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import pandas as pd

from jaxfid.auditing.outcomes import Hearing, hearings
from jaxfid.auditing.words import joined
from jaxfid.config.settings import Settings
from jaxfid.core import digest
from jaxfid.core.errors import counted
from jaxfid.signals.sampled import is_sampled
from jaxfid.stats.bootstrap import FEWEST_PROMPTS
from jaxfid.study.fidelity import Comparison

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


def open_outcomes(comparison: Comparison, target: str, settings: Settings, stretch: float) -> int:
    """How many outcomes more prompts could still settle, at the required levels or else at all."""
    states = [
        is_open
        for level, hearing in hearings(comparison, target, settings, stretch).items()
        if level in (settings.audit.require or [level])
        for is_open in _open_or_not(hearing)
    ]
    # Nothing measured is nothing settled.
    return sum(states) if states else 1


def _open_or_not(hearing: Hearing) -> Iterator[bool]:
    """For each candidate that has any values. One that is constant where others vary stays so."""
    outcomes = [decision.outcome for decision in hearing.decisions(hearing.found)]
    may_show = is_sampled(hearing.metric) or set(outcomes) == {"not measured"}
    for outcome, prompts in zip(outcomes, hearing.found.prompts.tolist(), strict=True):
        if prompts:
            unmeasured = outcome == "not measured" and (may_show or prompts < FEWEST_PROMPTS)
            yield outcome == "undecided" or unmeasured


@dataclass(frozen=True)
class Stopping:
    """`looks` are the rounds that were finished, each with its count of open outcomes.
    `halted` says why the next round was not. Only the `required` levels count, if there are any."""

    looks: Sequence[tuple[Round, int]]
    available: int
    seed: int
    saving: Saving | None = None
    halted: str | None = None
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

    @property
    def table(self) -> pd.DataFrame:
        lines = [(n, one.prompts, left, one.stretch) for n, (one, left) in enumerate(self.looks, 1)]
        return pd.DataFrame(lines, columns=["round", "prompts", "open", "stretch"])

    @property
    def sentences(self) -> list[str]:
        drawn = f"{self.prompts:,} of the {self.available:,} prompts, drawn at random"
        if self.halted:
            return [f"Not settled: {self.halted}. The verdict is that of {drawn}."]
        verdict = f"The verdict on {joined(self.required)}" if self.required else "The verdict"
        if self.prompts == self.available:
            state = "settled only with" if self.settled else "is not wholly settled, even with"
            return [f"{verdict} {state} all {counted(self.available, 'prompt')}."]
        rounds = counted(len(self.looks), "round")
        return [f"{verdict} settled after {rounds}, on {drawn}.", *self._saved()]

    def to_json(self) -> dict[str, object]:
        saving = self.saving or Saving()
        return {
            "settled": self.settled,
            "prompts": self.prompts,
            "available": self.available,
            "seed": self.seed,
            "saved": {"prompts": self.available - self.prompts, **saving._asdict()}
            if self.saving
            else None,
        }

    def _saved(self) -> list[str]:
        left, saving = self.available - self.prompts, self.saving or Saving()
        said = f"That saved {counted(left, 'prompt')} ({left / self.available:.0%})"
        if saving.variants:
            said += f", or {counted(saving.variants, 'variant')} for each model"
        if saving.calls:
            said += f", with {counted(saving.calls, 'API call')}"
            said += f" that would cost about ${saving.usd:,.3g}" if saving.usd else ""
        return [f"{said}."]
