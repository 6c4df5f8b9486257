"""The decision rules against known truth. `pytest -s` prints the simulated rates."""

import math

import numpy as np
import pandas as pd
import pytest
from support.simulated import agreement, sample

from jaxfid.auditing.decision import decide, signed_root, surely_better

BAR = 0.5
SEGMENTS = 3


def roots_of(pairs, prompts):
    return signed_root(agreement(pairs, prompts))


def decisions(pairs, prompts):
    return decide(agreement(pairs, prompts), BAR)


def outcomes(r2, trials, **shape):
    generator, prompts = np.random.default_rng(1), shape["prompts"]
    pairs = [sample(generator, r2, **shape)[0] for _ in range(trials)]
    return pd.Series([decision.outcome for decision in decisions(pairs, prompts)])


@pytest.mark.slow
@pytest.mark.parametrize("prompts", [30, 100, 300])
@pytest.mark.parametrize(
    ("segments", "tails", "labels"),
    [(1, False, None), (SEGMENTS, True, None), (SEGMENTS, True, 3), (1, False, 6)],
)
def test_a_candidate_just_under_the_bar_is_seldom_passed(prompts, segments, tails, labels):
    shape = {"prompts": prompts, "segments": segments, "tails": tails, "labels": labels}
    found = outcomes(BAR - 0.001, 600, **shape)
    passed, failed = (found == "qualifies").mean(), (found == "fails").mean()
    print(f"\n{shape}: passed {passed:.1%}, failed {failed:.1%}")
    assert passed <= 0.05
    assert failed <= 0.05


def test_many_labels_on_few_prompts_do_not_pass_by_their_bias():
    generator, shape = np.random.default_rng(1), {"segments": 1, "tails": False, "labels": 77}
    pairs = [sample(generator, BAR - 0.001, prompts=60, **shape)[0] for _ in range(100)]
    found = pd.DataFrame(decisions(pairs, 60))
    print(f"\n77 labels, 60 prompts: passed {(found['outcome'] == 'qualifies').mean():.1%}")
    assert agreement(pairs[:1], 60).value("rv") > 0.7
    assert (found["outcome"] == "undecided").mean() >= 0.95


def test_clear_cases_are_decided():
    shape = {"prompts": 300, "segments": SEGMENTS, "tails": True}
    assert (outcomes(0.7, 100, **shape) == "qualifies").mean() >= 0.95
    assert (outcomes(0.3, 100, **shape) == "fails").mean() >= 0.95


def ranks_of(roots, prompts):
    return 1 + surely_better(np.repeat(roots[:, None], len(roots), axis=1), prompts).sum(0)


@pytest.mark.slow
@pytest.mark.parametrize("prompts", [30, 100, 300])
@pytest.mark.parametrize("candidates", [2, 5])
def test_equal_candidates_tie(prompts, candidates):
    generator, shape = np.random.default_rng(2), {"segments": SEGMENTS, "tails": True}
    trials = [sample(generator, BAR, candidates, prompts=prompts, **shape) for _ in range(400)]
    roots = roots_of([pair for trial in trials for pair in trial], prompts)
    tied = np.mean([(ranks_of(own, prompts) == 1).all() for own in np.split(roots, len(trials))])
    print(f"\n{candidates} equal candidates, {prompts} prompts: all tied {tied:.1%}")
    assert tied >= 0.92


def test_pairing_separates_candidates_whose_intervals_overlap():
    generator, shape = np.random.default_rng(3), {"prompts": 300, "segments": 1, "tails": False}
    [(better, target)] = sample(generator, BAR, **shape)
    pairs = [(better, target), (better - 0.05 * target, target)]
    first, second = decisions(pairs, 300)
    assert first.lo < second.hi
    assert ranks_of(roots_of(pairs, 300), 300).tolist() == [1, 2]


def settled_by(part, truth):
    """For audits that 100 prompts leave undecided: does that part of the advice settle each?"""
    generator, shape = np.random.default_rng(4), {"segments": SEGMENTS, "tails": True}
    first = [sample(generator, truth, prompts=100, **shape)[0] for _ in range(200)]
    by_size = {}
    for pair, decision in zip(first, decisions(first, 100), strict=True):
        if more := decision.more_prompts:
            # Sizes are rounded, so that many audits share their resamples.
            added = 100 * 2 ** max(round(math.log2(more * part / 100)), 0)
            [extra] = sample(generator, truth, prompts=added, **shape)
            by_size.setdefault(100 + added, []).append(tuple(np.hstack([pair, extra])))
    return [
        decision.outcome != "undecided"
        for size, pairs in by_size.items()
        for decision in decisions(pairs, size)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("part", "least", "most"), [(1, 0.65, 0.95), (0.25, 0, 0.65)])
def test_the_suggested_prompts_mostly_settle_it_and_far_fewer_do_not(part, least, most):
    found = {truth: settled_by(part, truth) for truth in (0.4, 0.44, 0.56, 0.6)}
    for truth, settled in found.items():
        print(f"\n{part} of the advice, truth {truth}: {sum(settled)} of {len(settled)} settled")
    assert least <= np.concatenate(list(found.values())).mean() <= most
