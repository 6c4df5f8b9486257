"""The rule against candidates whose truth is known. `pytest -s` prints the rates."""

import os
from dataclasses import replace

import numpy as np
import pytest
from support import impostors

from jaxfid.auditing.levels import level_tests
from jaxfid.auditing.stopping import rounds_for
from jaxfid.auditing.top import TopSegments
from jaxfid.config.settings import Settings

#: The figures in the docs are with JAXFID_TRIALS=10.
TRIALS = 20 * int(os.environ.get("JAXFID_TRIALS", "1"))
#: A true rate of 3% gives two in twenty one time in eight.
MOST = 0.05 if TRIALS >= 200 else 0.1


def rate(name, passes):
    random = np.random.default_rng(0)
    share = np.mean([passes(random) for _ in range(TRIALS)])
    print(f"\n{name}: {share:.1%} of {TRIALS} qualify")
    return share


@pytest.mark.parametrize("kind", impostors.IMPOSTORS)
def test_an_impostor_seldom_qualifies(kind):
    make = impostors.IMPOSTORS[kind]
    assert rate(kind, lambda random: "qualifies" in make(random).outcomes(random)) <= MOST


def test_wild_prompts_do_not_slip_through_an_early_look():
    def passes(random):
        audit = impostors.wild(random, 400)
        outcomes = (audit.outcomes(random, *look)[0] for look in rounds_for(400))
        return next((outcome for outcome in outcomes if outcome != "undecided"), "") == "qualifies"

    assert rate("wild, stopping early", passes) <= MOST


@pytest.mark.parametrize(
    "make",
    [
        impostors.honest,
        impostors.honest_beside_a_strong_baseline,
        impostors.honest_beside_instructions_in_turn,
    ],
)
def test_a_true_fidelity_of_three_quarters_qualifies_on_200_prompts(make):
    assert rate(make.__name__, lambda random: make(random).outcomes(random) == ["qualifies"]) >= 0.9


@pytest.mark.parametrize(("r2", "least", "most"), [(1, 0.5, 1), (0.2, 0.1, 0.25)])
def test_the_noise_of_counting_does_not_hide_what_is_beyond_the_baseline(r2, least, most):
    """Noise is most of what is seen. The figure may err low, and never high."""
    random = np.random.default_rng(0)
    target = 0.4 * impostors.effects(random, 1000)
    other = impostors.additive(0.4 * impostors.near(random, target / 0.4, r2))
    audit = impostors.Audit(replace(impostors.additive(target), replies=8), [other])
    comparison = audit.comparison(random)
    test = level_tests(comparison, "target", Settings())["attribution"]
    (candidate,) = test.result(TopSegments(comparison, "target")).candidates
    print(f"\ntruth {r2}: {candidate.beyond}")
    assert least < candidate.beyond.value <= most
    assert (candidate.outcome == "qualifies") == (r2 == 1)
