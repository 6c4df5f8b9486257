"""The parts of sampled fidelity against scipy, and its interval in seeded simulations."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax
from scipy.stats import binom, hypergeom, multinomial
from support.sampled import counts_of, log_probs_of, made_up

from jaxfid.stats import sampled as counts
from jaxfid.stats.bootstrap import resample
from jaxfid.stats.sampled import DenoisedAgreement, Layout, Pairing, Rescaling, Scale


@pytest.mark.parametrize(("replies", "depth"), [(2, 2), (3, 2), (4, 4), (8, 8), (8, 6), (64, 64)])
def test_values_and_their_noise_are_right_on_average_at_any_probability(replies, depth):
    k, fewer = np.arange(replies + 1), np.arange(depth + 1)
    values, noise = (one[:, 0] for one in counts.smoothed(np.c_[k, replies - k], depth))
    plain = np.log((fewer + 0.5) / (depth - fewer + 0.5))
    np.testing.assert_allclose(
        values, hypergeom.pmf(fewer, replies, k[:, None], depth) @ plain, atol=1e-9
    )
    shares = expit(np.linspace(-7, 7, 30))
    chances = binom.pmf(k, replies, shares[:, None])
    np.testing.assert_allclose(counts.expected(shares, depth), chances @ values, atol=1e-4)
    variance = chances @ values**2 - (chances @ values) ** 2
    np.testing.assert_allclose(chances @ noise, variance, rtol=0.06)
    assert noise[0] == noise[-1] == 0


def test_a_mean_score_has_its_exact_noise():
    shares, worth = np.array([0.2, 0.5, 0.3]), np.array([1.0, 2, 5])
    tallies = np.array([(a, b, 4 - a - b) for a in range(5) for b in range(5 - a)])
    chances, found = multinomial.pmf(tallies, 4, shares), Scale(4, worth).of_counts(tallies)
    assert chances @ found.values[:, 0] == pytest.approx(shares @ worth)
    assert chances @ found.noise == pytest.approx(shares @ (worth - shares @ worth) ** 2 / 4)


def test_a_few_refusals_leave_the_depth_alone_and_many_lower_it():
    assert counts.usual_depth(np.array([8] * 97 + [7] * 3 + [0] * 30)) == 8
    assert counts.usual_depth(np.array([8] * 60 + [7] * 30 + [6] * 10)) == 6
    assert counts.saturated_at(np.array([[4, 0], [3, 1], [2, 2]]), 2) == pytest.approx(11 / 6)


def test_the_fit_is_the_likeliest():
    random = np.random.default_rng(0)
    x = 5 * random.normal(size=(300, 3))
    seen = random.multinomial(8, softmax(0.4 * x + [1, 0, -1], axis=1))
    best = minimize(lambda p: -(seen * log_softmax(p[0] * x + p[1:], axis=1)).sum(), np.zeros(4)).x
    fit = Rescaling(log_softmax(x, axis=1), seen, np.ones_like(seen, bool))
    expected = softmax(best[0] * x + best[1:], axis=1)
    np.testing.assert_allclose(fit.shares(fit.fitted), expected, atol=1e-4)


@pytest.mark.parametrize(("noise", "per_prompt"), [(1.2, False), (4, True)])
def test_the_interval_covers_the_truth_and_a_candidate_on_the_bar_seldom_passes(noise, per_prompt):
    population = made_up(noise)
    covered, passed, error = population.rates(100, 8, per_prompt, audits=100, resamples=200)
    assert covered >= 0.93 and passed < 0.05 and abs(error) < 0.025


def agreement_of(target, other, owner):
    prompts = len(target) - len(owner)
    pairing = Pairing(Layout(owner, np.arange(prompts)), Scale(8), target, other)
    figure = pairing.figure(False, resample(prompts, 100, 0))
    return DenoisedAgreement.of(*(np.array([part]) for part in figure))


def test_two_draws_of_one_model_agree_and_swapped_labels_are_inverted():
    one, random = made_up(0, 1000), np.random.default_rng(0)
    layout, once = Layout(one.owner, np.arange(1000)), np.ones((1, 1000))
    twos = [[counts_of(one.target, 8, random) for _ in range(2)] for _ in range(40)]
    found = [Pairing(layout, Scale(8), *two).figure(False, once).r[0] for two in twos]
    assert np.mean(found) == pytest.approx(1, abs=0.01)
    first = twos[0][0]
    swapped = Rescaling(log_probs_of(-one.target), first, np.ones_like(first, bool))
    assert agreement_of(first, swapped, one.owner).interval("r")[1] < -0.95


def test_edits_that_change_nothing_but_by_chance_never_pass():
    random, owner = np.random.default_rng(0), np.repeat(np.arange(60), 3)
    for _ in range(12):
        before = random.normal(size=60)
        target = counts_of(np.r_[before, before[owner]], 8, random)
        guess = log_probs_of(np.r_[before, before[owner] + random.normal(size=180)])
        found = agreement_of(target, Rescaling(guess, target, np.ones_like(target, bool)), owner)
        assert not found.interval("r")[0] > 0.5
