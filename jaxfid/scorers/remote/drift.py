"""`api.refresh=N`: asks a few stored prompts again, and says whether the model has changed.

The new replies are kept, and enter no figure.
"""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np
from jaxtyping import Float, Int

from jaxfid.core import label_totals
from jaxfid.core.errors import counted
from jaxfid.scorers.remote.asker import Asker
from jaxfid.scorers.remote.cache import served_by
from jaxfid.scorers.remote.questions import Answers, Calls, Case
from jaxfid.scorers.remote.sampling import SampledQuestions
from jaxfid.scorers.remote.wire import NoAnswer, Request, Response

#: In nats. A smaller mean move is no change; a larger one is set against the model's own noise.
_ROUNDING = 0.05
_TIMES_THE_NOISE = 3
#: Counts have changed if chance alone gives their gap more seldom than this.
_LEVEL = 0.01
_SHUFFLES = 2000


@dataclass(frozen=True)
class Drift:
    prompts: int
    #: None if nothing could be compared.
    changed: bool | None
    evidence: str
    date: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    @property
    def note(self) -> str:
        if self.changed is None:
            return f"api.refresh could check nothing: {self.evidence}"
        start = f"{counted(self.prompts, 'prompt')} asked again"
        if self.changed:
            return (
                f"it has changed, by {start}: {self.evidence}. The figures rest on the stored "
                "replies; api.refresh=true asks for all of them again"
            )
        return f"no change shows in {start}: {self.evidence}"


class DriftCheck:
    def __init__(self, asker: Asker, calls: Calls, prompts: int) -> None:
        self._asker, self._questions = asker, asker.questions
        originals = (next((one for one in own if one.edit is None), None) for own in calls.values())
        stored = [case for case in originals if case and self._is_answered(case)]
        count = min(prompts, len(stored))
        self._cases = [stored[at * len(stored) // count] for at in range(count)]

    def most_requests(self) -> list[Request]:
        """Log-probabilities that have moved are asked for once more, to measure their noise."""
        requests = [one for case in self._cases for one in self._questions.afresh(case)]
        return requests if self._questions.sampled else [*requests, *requests]

    def run(self) -> Drift:
        if not self._cases:
            return Drift(0, None, "none of these prompts has a stored reply")
        old, new = list(map(self._stored, self._cases)), self._asked()
        before, now = _versions(old), _versions(new)
        if isinstance(self._questions, SampledQuestions):
            changed, evidence = self._by_counts(self._questions, old, new)
        else:
            changed, evidence = self._by_log_probs(old, new)
        if now - before:
            is_now, was = (" and ".join(sorted(own)) or "no version" for own in (now, before))
            changed, evidence = True, f"it now answers as {is_now}, not {was}; {evidence}"
        return Drift(len(self._cases), changed, evidence)

    def _by_counts(
        self, questions: SampledQuestions, old: list[Answers], new: list[Answers]
    ) -> tuple[bool | None, str]:
        first, second = (np.array([*map(questions.counts, self._cases, own)]) for own in (old, new))
        if not (both := second.any(1)).any():
            return None, "the new calls got no reply"
        chance = chance_of_gap(first[both], second[both])
        shares = [own[both] / own[both].sum(1, keepdims=True) for own in (first, second)]
        moved = np.abs(shares[0] - shares[1]).sum(1).mean() / 2
        return chance < _LEVEL, (
            f"{moved:.0%} of the answers moved, and chance alone gives that much with "
            f"probability {chance:.2g}"
        )

    def _by_log_probs(self, old: list[Answers], new: list[Answers]) -> tuple[bool | None, str]:
        first, second = self._totals(old), self._totals(new)
        if np.isnan(moved := _mean_move(first, second)):
            return None, "no label has a value both then and now"
        evidence = f"the labels' log-probabilities moved by {moved:.2f} on average"
        if moved < _ROUNDING:
            return False, evidence
        noise = float(np.nan_to_num(_mean_move(second, self._totals(self._asked()))))
        changed = moved > _TIMES_THE_NOISE * noise + _ROUNDING
        return changed, f"{evidence}, and by {noise:.2f} between two calls now"

    def _totals(self, answers: list[Answers]) -> Float[np.ndarray, "prompts labels"]:
        tables = [self._questions.readout.empty_log_probs() for _ in answers]
        for at, (case, own) in enumerate(zip(self._cases, answers, strict=True)):
            with suppress(NoAnswer):
                tables[at] = self._questions.read(*own[0], case.prompt).log_probs
        return label_totals(np.array(tables))

    def _asked(self) -> list[Answers]:
        asker, replies = self._asker, dict[str, Response]()
        requests = list(map(self._questions.afresh, self._cases))

        def ask(request: Request) -> None:
            replies[request.key] = asker.call(request, self._questions.flaw)
            asker.endpoint.keep_aside(replies[request.key])

        with closing(asker.endpoint.fetch((one for own in requests for one in own), ask)) as asked:
            list(asked)
        return [[(one, replies[one.key]) for one in own] for own in requests]

    def _is_answered(self, case: Case) -> bool:
        held = all(map(self._asker.endpoint.had, self._questions.draws(case)))
        return held and not any(self._questions.problem(*one) for one in self._stored(case))

    def _stored(self, case: Case) -> Answers:
        cache = self._asker.endpoint.cache
        return [(request, cache.response(request.key)) for request in self._questions.draws(case)]


def chance_of_gap(
    first: Int[np.ndarray, "prompts answers"], second: Int[np.ndarray, "prompts answers"]
) -> float:
    """A permutation test: each prompt's replies are dealt out again between the two times."""
    generator, seen, dealt = np.random.default_rng(0), 0.0, np.zeros(_SHUFFLES)
    for own, pooled in zip(first, first + second, strict=True):
        deals = generator.multivariate_hypergeometric(pooled, own.sum(), _SHUFFLES)
        expected = pooled * own.sum() / pooled.sum()
        gaps = (np.vstack([own, deals]) - expected) ** 2 / np.maximum(expected, 1e-9)
        seen, dealt = seen + gaps[0].sum(), dealt + gaps[1:].sum(1)
    return float((1 + (dealt >= seen - 1e-9).sum()) / (1 + _SHUFFLES))


def _mean_move(
    first: Float[np.ndarray, "prompts labels"], second: Float[np.ndarray, "prompts labels"]
) -> float:
    moves = np.abs(first - second)
    return float(moves[np.isfinite(moves)].mean()) if np.isfinite(moves).any() else np.nan


def _versions(answers: Sequence[Answers]) -> set[str]:
    return {served_by(response).version for own in answers for _, response in own} - {""}
