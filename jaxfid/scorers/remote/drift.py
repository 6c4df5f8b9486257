"""`api.refresh=N`: asks a few stored prompts again, and says whether the model has changed.

The new replies are kept, and enter no figure. A change may be slight on every prompt or large on
a few, so each kind has a test.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import chain

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfid.core import label_totals
from jaxfid.scorers.remote.batch import Batch
from jaxfid.scorers.remote.provider import NoAnswer, Request
from jaxfid.scorers.remote.readers import Answers, Case, LogProbReader, SampledReader

#: In nats or in probability. A smaller move is no change; a larger one is set against the noise.
_ROUNDING = 0.05
#: The mean move is set against so many times the mean noise, and one prompt's against the largest.
_TIMES_THE_MEAN, _TIMES_THE_LARGEST = 3, 2
#: A model has changed if chance alone gives what is seen more seldom than this.
_LEVEL = 0.01
_SHUFFLES = 2000

#: A count or a probability of each label, and lastly of none.
Weights = Float[np.ndarray, "*prompts answers"] | Int[np.ndarray, "*prompts answers"]


@dataclass(frozen=True)
class Drift:
    """What a check found."""

    prompts: int
    #: None if nothing could be compared.
    changed: bool | None
    evidence: str
    #: The likeliest label then and now, by the key of each conversation on which they differ.
    relabelled: dict[str, list[str]] = field(default_factory=dict)
    #: On how many they would differ if the model were the same.
    by_chance: float = 0.0
    date: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))


class DriftCheck:
    def __init__(self, batch: Batch, prompts: int) -> None:
        self._reader, self._client = batch.reader, batch.client
        originals = (
            next((case for case in cases if case.edit is None), None)
            for cases in batch.cases.values()
        )
        stored = [case for case in originals if case and self._was_answered(case)]
        count = min(prompts, len(stored))
        self._cases = [stored[place * len(stored) // count] for place in range(count)]

    def most_requests(self) -> list[Request]:
        """Log-probabilities that have moved are asked for once more, to measure their noise."""
        requests = [request for case in self._cases for request in self._reader.afresh(case)]
        return requests if isinstance(self._reader, SampledReader) else 2 * requests

    def run(self) -> Drift:
        if not self._cases:
            return Drift(0, None, "none of these prompts has a stored reply")
        old, new = list(map(self._stored, self._cases)), self._asked()
        if isinstance(self._reader, SampledReader):
            drift = self._by_counts(self._reader, old, new)
        else:
            drift = self._by_log_probs(old, new)
        before, now = _versions(old), _versions(new)
        if not now - before:
            return drift
        is_now, was = (" and ".join(sorted(names)) or "no version" for names in (now, before))
        evidence = f"it now answers as {is_now}, not {was}; {drift.evidence}"
        return replace(drift, changed=True, evidence=evidence)

    def _by_counts(self, reader: SampledReader, old: list[Answers], new: list[Answers]) -> Drift:
        first, second = (np.array([*map(reader.counts, self._cases, time)]) for time in (old, new))
        if not (both := second.any(1)).any():
            return Drift(len(old), None, "the new calls got no reply")
        chance, by_chance = chance_of_gap(first[both], second[both])
        shares = [counts[both] / counts[both].sum(1, keepdims=True) for counts in (first, second)]
        moved = np.abs(shares[0] - shares[1]).sum(1).mean() / 2
        evidence = (
            f"{moved:.0%} of the answers moved, and chance alone gives such moves with "
            f"probability {chance:.2g}"
        )
        return Drift(len(old), chance < _LEVEL, evidence, self._named(first, second), by_chance)

    def _by_log_probs(self, old: list[Answers], new: list[Answers]) -> Drift:
        totals = [self._totals(old), self._totals(new)]
        moved, relabelled = _mean_move(*totals), self._named(*map(_probabilities, totals))
        evidence = f"the labels' log-probabilities moved by {moved:.2f} on average"
        if np.isnan(moved):
            evidence = "no label has a value both then and now"
        if not (relabelled or moved >= _ROUNDING):
            return Drift(len(old), None if np.isnan(moved) else False, evidence)
        totals.append(self._totals(self._asked()))
        if np.isfinite(noise := _mean_move(*totals[1:])) and np.isfinite(moved):
            evidence += f", and by {noise:.2f} between two calls now"
        then, now, again = map(_probabilities, totals)
        changed = bool(moved > _TIMES_THE_MEAN * np.nan_to_num(noise) + _ROUNDING)
        changed |= bool(relabelled) and labels_have_changed(then, now, again)
        return Drift(len(old), changed, evidence, relabelled, float(_differ(now, again).sum()))

    def _named(self, then: Weights, now: Weights) -> dict[str, list[str]]:
        relabelled = {}
        for place in np.flatnonzero(_differ(then, now)) if self._reader.readout.labels else ():
            prompt = self._cases[place].prompt
            names = dict(enumerate(prompt.options or self._reader.readout.labels))
            likeliest = (int(weights[place].argmax()) for weights in (then, now))
            relabelled[prompt.key()] = [names.get(label, "no label") for label in likeliest]
        return relabelled

    def _totals(self, by_case: list[Answers]) -> Float[np.ndarray, "prompts labels"]:
        assert isinstance(self._reader, LogProbReader)
        tables = [self._reader.readout.empty_log_probs() for _ in by_case]
        for place, (case, answers) in enumerate(zip(self._cases, by_case, strict=True)):
            with suppress(NoAnswer):
                tables[place] = self._reader.read(*answers[0], case.prompt).log_probs
        return label_totals(np.array(tables))

    def _asked(self) -> list[Answers]:
        by_case = list(map(self._reader.afresh, self._cases))
        replies = self._client.fetch_aside(chain.from_iterable(by_case), self._reader)
        return [[(request, replies[request.key]) for request in draws] for draws in by_case]

    def _was_answered(self, case: Case) -> bool:
        """In an earlier run."""
        client, draws = self._client, self._reader.draws(case)
        held = all(client.has(draw) and draw.key not in client.fetched for draw in draws)
        return held and not any(self._reader.problem(*answer) for answer in self._stored(case))

    def _stored(self, case: Case) -> Answers:
        return [(draw, self._client.cache[draw.key]) for draw in self._reader.draws(case)]


def chance_of_gap(
    first: Int[np.ndarray, "prompts answers"], second: Int[np.ndarray, "prompts answers"]
) -> tuple[float, float]:
    """A permutation test: each prompt's replies are dealt out again between the two times.

    Gives its p-value, and the mean number of prompts whose commonest answer a deal changes.
    """
    generator, totals, relabelled = np.random.default_rng(0), np.zeros((2, 1 + _SHUFFLES)), 0.0
    for counts, pooled in zip(first, first + second, strict=True):
        deals = generator.multivariate_hypergeometric(pooled, counts.sum(), _SHUFFLES)
        expected = pooled * counts.sum() / pooled.sum()
        gaps = ((np.vstack([counts, deals]) - expected) ** 2 / np.maximum(expected, 1e-9)).sum(1)
        totals += [gaps, gaps**3]  # In the second sum, a few large gaps outweigh many small ones.
        relabelled += _differ(deals, pooled - deals).mean()
    chances = (totals >= totals[:, :1] - 1e-9).mean(1)
    return float(min(1, 2 * chances.min())), float(relabelled)


def labels_have_changed(then: Weights, now: Weights, again: Weights) -> bool:
    """Whether two new calls both leave a stored label further, or more often, than each other."""
    has_left = _differ(then, now) & ~_differ(now, again)
    moves = np.minimum(np.abs(then - now).max(1), np.abs(then - again).max(1))
    if (moves[has_left] > _TIMES_THE_LARGEST * np.abs(now - again).max() + _ROUNDING).any():
        return True
    # Of three calls to one model, each is as likely as the others to be the odd one out.
    left = int(has_left.sum())
    odd = left + int(_differ(now, again).sum())
    ways = sum(math.comb(odd, count) * 2 ** (odd - count) for count in range(left, odd + 1))
    return bool(ways / 3**odd < _LEVEL)


def _differ(first: Weights, second: Weights) -> Bool[np.ndarray, " prompts"]:
    """No answer is among the likeliest both times."""
    tops = [weights == weights.max(-1, keepdims=True) for weights in (first, second)]
    return ~(tops[0] & tops[1]).any(-1)


def _probabilities(totals: Float[np.ndarray, "prompts labels"]) -> Float[np.ndarray, "prompts _"]:
    """The last is 1 where no label is listed."""
    return np.column_stack([np.nan_to_num(np.exp(totals)), ~np.isfinite(totals).any(1)])


def _mean_move(
    first: Float[np.ndarray, "prompts labels"], second: Float[np.ndarray, "prompts labels"]
) -> float:
    moves = np.abs(first - second)
    return float(moves[np.isfinite(moves)].mean()) if np.isfinite(moves).any() else np.nan


def _versions(by_case: Sequence[Answers]) -> set[str]:
    return {response.version for answers in by_case for _, response in answers} - {""}
