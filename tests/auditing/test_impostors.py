"""The rule against candidates whose truth is known. `pytest -s` prints the rates."""

import os

import numpy as np
import pytest
from support import impostors

from jaxfid.auditing.stopping import rounds_for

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


@pytest.mark.parametrize("make", [impostors.honest, impostors.honest_beside_a_strong_baseline])
def test_a_true_fidelity_of_three_quarters_qualifies_on_200_prompts(make):
    assert rate(make.__name__, lambda random: make(random).outcomes(random) == ["qualifies"]) >= 0.9
