"""`dtype=auto`: bfloat16 where a trial on a run's own variants shows that it changes nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from operator import itemgetter
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxfid.core import Job, Score, digest, label_totals, log_odds_of
from jaxfid.core.scorer import cost_of
from jaxfid.engine import rates
from jaxfid.runtime import devices
from jaxfid.signals.outputs import LOG_PROBS, ORIGINAL_LOG_PROBS, TOKEN_ENDS, UNREAD_LOG_PROBS
from jaxfid.store.store import ScoreCache

LEAST_R2 = 0.99
#: The least gain of bfloat16's products that is worth a trial, and that pays for splitting.
_WORTH_TRYING, _WORTH_SPLITTING = 1.3, 3.0
#: A trial has at least this many prompts, if the run does, and this many edits.
_PROMPTS, _VARIANTS = 16, 96
#: Of a run's work. It is scored twice, once at about half the speed, which stays under 5%.
_LARGEST_SHARE = 0.012
_OF_EDITS = " of edits"
_NOT_SIGNALS = {LOG_PROBS.name, ORIGINAL_LOG_PROBS.name, UNREAD_LOG_PROBS.name, TOKEN_ENDS.name}

#: Scores jobs in an arithmetic.
ScoreIn = Callable[[str, Sequence[Job]], Iterable[Score]]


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


def trial_for(jobs: Sequence[Job], score_in: ScoreIn, records: Path) -> Trial | None:
    """None if none is worth making. What is left of a run keeps the trial of the whole."""
    variants = (job.prompt.key(edit) for job in jobs for edit in job.variants)
    keys = np.array(list(map(digest, variants)), "S16")
    if len(keys) < 2:  # One prompt by itself is no run.
        return None
    earlier = [
        astuple(trial) for trial, its_keys in recorded(records) if np.isin(keys, its_keys).all()
    ]
    if strictest := devices.leaders_value(min(earlier, key=itemgetter(1), default=None)):
        return Trial(*strictest)
    sample = trial_sample(jobs)
    if _work(sample) > _LARGEST_SHARE * _work(jobs) or rates.bfloat16_gain() < _WORTH_TRYING:
        return None
    kept = agreement(score_in("bfloat16", sample), score_in(exact_arithmetic(), sample))
    signal, r2 = devices.leaders_value(min(kept.items(), key=itemgetter(1)))
    if devices.is_leader():
        record = {"keys": keys, "signal": np.array(signal), "r2": np.array(r2)}
        ScoreCache(records).write_arrays(digest(keys.astype(str).tolist()), record)
    return Trial(signal, r2)


def recorded(records: Path) -> Iterator[tuple[Trial, np.ndarray]]:
    """The trials in and below this folder, each with the keys of its run's variants."""
    for path in records.rglob("*.npz"):
        if record := ScoreCache(path.parent).read_arrays(path.stem):
            yield Trial(str(record["signal"]), float(record["r2"])), record["keys"]


def trial_sample(jobs: Sequence[Job]) -> list[Job]:
    """Of the prompts that have edits, if any do, since few of a run's may."""
    jobs = [job for job in jobs if job.edits] or jobs
    random, sample, variants = np.random.default_rng(0), list[Job](), 0
    each = -(-_VARIANTS // min(len(jobs), _PROMPTS))
    for job in (jobs[at] for at in random.permutation(len(jobs))):
        edits = tuple(job.edits[at] for at in random.permutation(len(job.edits))[:each])
        sample.append(Job(job.prompt, edits))
        variants += len(edits) or 1
        if len(sample) >= _PROMPTS and variants >= _VARIANTS:
            break
    return sample


def agreement(rough: Iterable[Score], exact: Iterable[Score]) -> dict[str, float]:
    """Each signal's r². A variant that only one of them could score counts against all."""
    estimate, truth = _signals(rough), _signals(exact)
    if not truth or estimate.keys() != truth.keys():
        return {"status": 0.0}
    pairs = defaultdict(list)
    for (name, key), values in truth.items():
        pairs[name].append((estimate[name, key], values))
    # The one or two originals of a run on long documents have no variance to speak of.
    judged = (name for name, both in pairs.items() if len(both) > 2 or name.endswith(_OF_EDITS))
    return {name: _r2(*zip(*pairs[name], strict=True)) for name in judged} or {"status": 0.0}


def _signals(scores: Iterable[Score]) -> dict[tuple[str, str], Float[np.ndarray, " _values"]]:
    """By name and variant. What counts of an edit's value is its change from the original's."""
    values = {
        (score.prompt, score.edit): _values(score) for score in scores if score.status == "ok"
    }
    signals = {}
    for (prompt, edit), by_name in values.items():
        original = values.get((prompt, None), {})
        for name, value in by_name.items():
            if edit is not None:
                name, value = name + _OF_EDITS, value - original.get(name, 0)
            signals[name, prompt.key(edit)] = value
    return signals


def _values(score: Score) -> dict[str, Float[np.ndarray, " _values"]]:
    totals = label_totals(np.asarray(score.values[LOG_PROBS.name], float))
    values = {name: value for name, value in score.values.items() if name not in _NOT_SIGNALS}
    values["log_odds"] = log_odds_of(totals)
    if len(totals) > 2:  # A choice or an expected score rests on all of these.
        shares = np.nan_to_num(totals - np.nanmax(totals), nan=-np.inf)
        shares -= np.logaddexp.reduce(shares)
        values |= {"label_log_probs": shares, "label_probabilities": np.exp(shares)}
    # A value that is missing in only one arithmetic then counts as an error.
    flat = {name: np.ravel(value).astype(float) for name, value in values.items()}
    return {name: np.nan_to_num(value, posinf=0, neginf=0) for name, value in flat.items()}


def _r2(rough: Sequence[np.ndarray], exact: Sequence[np.ndarray]) -> float:
    """Against y = x, in the worst of a signal's layers or labels."""
    alike = len({len(values) for values in exact}) == 1
    estimate, truth = (
        np.stack(parts) if alike else np.concatenate(parts)[:, None] for parts in (rough, exact)
    )
    errors, squares = np.square(estimate - truth).sum(0), np.square(truth - np.median(truth, 0))
    # One large effect could hide errors in all the others, so it is left out.
    rest = np.take_along_axis(truth, squares.argsort(0)[: max(len(truth) - 1, 1)], 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        lost = np.where(errors > 0, errors / (len(rest) * rest.var(0)), 0)
    return float(max(1 - lost.max(), 0))


def _work(jobs: Sequence[Job]) -> int:
    return sum(cost_of(job.prompt, edit) for job in jobs for edit in job.variants)
