"""Audits of simulated replies, whose true sampled fidelity is worked out apart from the product.

The figures in docs/validation.md come from `python -m support.sampled`, run in tests/.
"""

import sys
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit
from scipy.stats import binom

from jaxfid.auditing.decision import decide
from jaxfid.config.presets import Presets
from jaxfid.core import SPELLINGS
from jaxfid.stats.bootstrap import resample
from jaxfid.stats.sampled import DenoisedAgreement, Layout, Pairing, Rescaling, Scale
from support.studies import study_of


@dataclass(frozen=True)
class Population:
    """Two models' log-odds: for the prompts, and then for the edits, which `owner` places."""

    target: np.ndarray
    candidate: np.ndarray
    owner: np.ndarray

    @property
    def prompts(self):
        return len(self.target) - len(self.owner)

    def truth(self, replies, per_prompt):
        """r², with every expectation taken exactly."""
        known = np.isfinite(self.target + self.candidate)
        x, share = self.candidate[known], expit(self.target[known])

        def loss(fit):
            z = fit[0] * x + fit[1]
            return -np.mean(share * log_expit(z) + (1 - share) * log_expit(-z))

        scale, shift = minimize(loss, [0.5, 0], method="BFGS", tol=1e-8).x
        k, sides = np.arange(replies + 1), []
        for z in (scale * self.candidate + shift, self.target):
            chances = binom.pmf(k, replies, expit(z)[:, None])
            mean = chances @ np.log((k + 0.5) / (replies - k + 0.5))
            before, after = np.split(mean, [self.prompts])
            sides.append(before if per_prompt else before[self.owner] - after)
        return np.corrcoef(np.array(sides)[:, np.isfinite(sides).all(0)])[0, 1] ** 2

    def pairing(self, prompts, replies, random):
        """Of new replies to so many prompts, drawn at random."""
        drawn = random.integers(self.prompts, size=prompts)
        starts = np.searchsorted(self.owner, np.arange(self.prompts + 1))
        edits = np.concatenate([np.arange(starts[at], starts[at + 1]) for at in drawn])
        variants = np.r_[drawn, self.prompts + edits]
        layout = Layout(np.repeat(np.arange(prompts), np.diff(starts)[drawn]), np.arange(prompts))
        counts = counts_of(self.target[variants], replies, random)
        fit = Rescaling(log_probs_of(self.candidate[variants]), counts, np.ones_like(counts, bool))
        return Pairing(layout, Scale(replies), counts, fit)

    def rates(self, prompts, replies, per_prompt, audits, resamples=1000):
        """How often the interval holds the truth, and how often a candidate passes a bar that
        stands exactly at it; and the mean error."""
        random, weights = np.random.default_rng(0), resample(prompts, resamples, 0)
        pairings = (self.pairing(prompts, replies, random) for _ in range(audits))
        figures = [one.figure(per_prompt, weights) for one in pairings]
        found = DenoisedAgreement.of(*map(np.array, zip(*figures, strict=True)))
        truth, (low, high) = self.truth(replies, per_prompt), found.interval("r2")
        passes = [one.outcome == "qualifies" for one in decide(found, truth)]
        covered = (low <= truth + 1e-9) & (truth - 1e-9 <= high)
        return covered.mean(), np.mean(passes), np.nanmean(found.value("r2")) - truth


def made_up(noise, prompts=4000, each=4):
    """A target that is mostly sure, and that a few edits move far."""
    random, owner = np.random.default_rng(1), np.repeat(np.arange(prompts), each)
    before = 7 * random.normal(size=prompts)
    target = np.r_[before, before[owner] - 2 * random.standard_t(3, len(owner))]
    return Population(target, 0.5 * (target + noise * random.normal(size=len(target))) + 1, owner)


def counts_of(log_odds, replies, random):
    first = random.binomial(replies, expit(np.nan_to_num(log_odds)))
    return np.column_stack([first, replies - first]) * np.isfinite(log_odds)[:, None]


def log_probs_of(log_odds):
    return np.column_stack([log_expit(log_odds), log_expit(-log_odds)])


def released(folder, *names):
    models = [f"published:{name}" for name in names]
    return study_of(Presets().task("boolq"), models=models, published={"path": str(folder)})


def log_odds_in(scores):
    return np.r_[scores.log_odds, scores.log_odds[scores.owner] - scores.attribution]


def with_values(scores, **values):
    """A model in the place of `scores`, with values for its prompts and then for its edits."""
    at = len(scores.log_odds)
    original, edited = ({k: v[part] for k, v in values.items()} for part in np.s_[:at, at:])
    return replace(scores, original=original, edited=edited)


def giving_log_odds(scores, log_odds):
    table = np.full((len(log_odds), 2, SPELLINGS), np.nan)
    table[..., 0] = log_probs_of(log_odds)
    return with_values(scores, log_probs=table.reshape(len(table), -1))


def giving_text(scores, replies, seed=0):
    counts = counts_of(log_odds_in(scores), replies, np.random.default_rng(seed))
    nothing = np.full((len(counts), 2 * SPELLINGS), np.nan)
    unlabelled = np.zeros((len(counts), 1))
    return with_values(scores, log_probs=nothing, label_counts=1.0 * counts, unlabelled=unlabelled)


def main(folder, audits="400"):
    names = ["gpt-4o", "gpt-4-1", "llama3.3-70b-instruct", "llama3.1-8b-instruct"]
    study = released(folder, *names)
    target, *others = map(log_odds_in, study.models.values())
    print("candidate level truth prompts covered passed error")
    for name, candidate in zip(names[1:], others, strict=True):
        population = Population(target, candidate, study.owner)
        for level, per_prompt in (("attribution", False), ("prediction", True)):
            truth = population.truth(8, per_prompt)
            for prompts in (50, 200, 800):
                rates = population.rates(prompts, 8, per_prompt, int(audits))
                print(name, level, f"{truth:.3f}", prompts, *(f"{one:.3f}" for one in rates))


if __name__ == "__main__":
    main(*sys.argv[1:])
