"""`dtype=auto`: bfloat16 where a trial on a run's own variants shows that it changes nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaxfid import devices
from jaxfid.engine import rates
from jaxfid.records import Job, Score, digest, label_totals, log_odds_of
from jaxfid.records.scorer import cost_of
from jaxfid.signals.labels import UNREAD_LOG_PROBS
from jaxfid.signals.outputs import LOG_PROBS, ORIGINAL_LOG_PROBS
from jaxfid.signals.response import TOKEN_ENDS

if TYPE_CHECKING:
    from jaxfid.store.store import Shelf

LEAST_R2 = 0.99
#: The least gain of bfloat16's products that is worth a trial, and that pays for splitting.
_WORTH_TRYING, _WORTH_SPLITTING = 1.3, 3.0
#: A trial has at least this many prompts, if the run does, and this many variants.
_PROMPTS, _VARIANTS = 16, 96
#: Of a run's work. It is scored twice, once at about half the speed, which stays under 5%.
_LARGEST_SHARE = 0.012
_NOT_SIGNALS = {one.name for one in (LOG_PROBS, ORIGINAL_LOG_PROBS, UNREAD_LOG_PROBS, TOKEN_ENDS)}

#: Scores jobs in an arithmetic.
Sweep = Callable[[str, Sequence[Job]], Iterable[Score]]


@dataclass(frozen=True)
class Trial:
    """The signal that bfloat16 moved the most, and the r² that it kept."""

    signal: str
    r2: float

    @property
    def passed(self) -> bool:
        return self.r2 >= LEAST_R2


def exact_arithmetic() -> str:
    return "split" if rates.bfloat16_gain() >= _WORTH_SPLITTING else "float32"


def trial_for(jobs: Sequence[Job], sweep: Sweep, records: "Shelf") -> Trial | None:
    """None if none is worth making. What is left of a run keeps the trial of the whole."""
    variants = (job.prompt.key(edit) for job in jobs for edit in job.variants)
    keys = np.array(list(map(digest, variants)), "S16")
    if recorded := devices.leaders_value(_recorded(keys, records)):
        return Trial(*recorded)
    sample = sample_of(jobs)
    too_large = _work(sample) > _LARGEST_SHARE * _work(jobs)
    if not jobs or too_large or rates.bfloat16_gain() < _WORTH_TRYING:
        return None
    kept = agreement(sweep("bfloat16", sample), sweep(exact_arithmetic(), sample))
    signal, r2 = devices.leaders_value(min(kept.items(), key=lambda one: one[1]))
    if devices.is_leader():
        record = {"keys": keys, "signal": np.array(signal), "r2": np.array(r2)}
        records.write_arrays(digest(keys.astype(str).tolist()), record)
    return Trial(signal, r2)


def sample_of(jobs: Sequence[Job]) -> list[Job]:
    random, sample, variants = np.random.default_rng(0), list[Job](), 0
    each = -(-_VARIANTS // max(min(len(jobs), _PROMPTS), 1))
    for job in (jobs[at] for at in random.permutation(len(jobs))):
        edits = tuple(job.edits[at] for at in random.permutation(len(job.edits))[:each])
        sample.append(Job(job.prompt, edits))
        variants += len(sample[-1].variants)
        if len(sample) >= _PROMPTS and variants >= _VARIANTS:
            break
    return sample


def agreement(rough: Iterable[Score], exact: Iterable[Score]) -> dict[str, float]:
    """Each signal's r². A variant that only one of them could score counts against all."""
    found, truth = _signals(rough), _signals(exact)
    if not truth or found.keys() != truth.keys():
        return {"status": 0.0}
    pairs = defaultdict(list)
    for (name, key), values in truth.items():
        pairs[name].append((found[name, key], values))
    return {name: _r2(own) for name, own in pairs.items()}


def _signals(scores: Iterable[Score]) -> dict[tuple[str, str], Float[np.ndarray, " _values"]]:
    """By name and variant. What counts of an edit's value is its change from the original's."""
    values = {(one.prompt, one.edit): _values(one) for one in scores if one.status == "ok"}
    signals = {}
    for (prompt, edit), own in values.items():
        original = values.get((prompt, None), {})
        for name, value in own.items():
            if edit is not None:
                name, value = f"{name} of edits", value - original.get(name, 0)
            signals[name, prompt.key(edit)] = value
    return signals


def _values(score: Score) -> dict[str, Float[np.ndarray, " _values"]]:
    totals = label_totals(np.asarray(score.values[LOG_PROBS.name], float))
    values = {name: one for name, one in score.values.items() if name not in _NOT_SIGNALS}
    values |= {"log_odds": log_odds_of(totals), LOG_PROBS.name: totals}
    # A value that is missing in only one arithmetic then counts as an error.
    return {name: np.nan_to_num(np.ravel(one), posinf=0, neginf=0) for name, one in values.items()}


def _r2(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    """Against y = x. The largest effect is left out, since one could hide errors in all others."""
    if len(pairs) < 3:
        return 1.0
    errors = sum(np.square(rough - exact, dtype=float).sum() for rough, exact in pairs)
    exact = [one.astype(float) for _, one in pairs]
    # Each layer or label has a mean of its own.
    alike = len({len(one) for one in exact}) == 1
    mean = np.mean(exact, 0) if alike else np.concatenate(exact).mean()
    del exact[np.argmax([np.square(one - mean).sum() for one in exact])]
    spread = np.var(exact, 0).sum() * len(exact) if alike else _spread(np.concatenate(exact))
    return 1.0 if not errors else float(max(1 - errors / spread, 0)) if spread else 0.0


def _spread(values: np.ndarray) -> float:
    return float(values.var() * len(values))


def _work(jobs: Sequence[Job]) -> int:
    return sum(cost_of(job.prompt, edit) for job in jobs for edit in job.variants)


def _recorded(keys: np.ndarray, records: "Shelf") -> tuple[str, float] | None:
    """Of the earlier trials whose runs held all these variants, the strictest."""
    found = (records.read_arrays(path.stem) for path in records.folder.glob("*.npz"))
    covering = (one for one in found if one and np.isin(keys, one["keys"]).all())
    trials = ((str(one["signal"]), float(one["r2"])) for one in covering)
    return min(trials, key=lambda one: one[1], default=None)
