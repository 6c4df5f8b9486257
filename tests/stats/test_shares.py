"""Shares, leads and top segments, against SciPy and counts made by hand."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from jaxfid.stats.bootstrap import resample
from jaxfid.stats.shares import Choices, paired_gain, wilson_share

SEGMENTS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=5)


@given(st.lists(SEGMENTS, min_size=1, max_size=3), st.sampled_from([1, 3]))
def test_ties_count_as_they_would_over_every_way_to_break_them(prompts, k):
    def expected(segments):
        sizes = [size for size, _ in segments]
        if len(set(sizes)) == 1 or len(sizes) <= k:
            return np.nan
        orders = (sorted(one, key=lambda two: -two[1]) for one in permutations(segments))
        return np.mean([max(sizes) in [size for size, _ in order[:k]] for order in orders])

    owner = np.repeat(range(len(prompts)), list(map(len, prompts)))
    sizes, guesses = np.concatenate(prompts).T.astype(float)
    rounding = 1 + 1e-9 * np.arange(len(owner))
    found = Choices(owner, sizes * rounding, len(prompts)).hits(guesses * rounding, k)
    np.testing.assert_allclose(found, list(map(expected, prompts)))


@pytest.mark.parametrize("right", [0, 13, 40])
def test_a_share_has_wilsons_interval_and_repeats_do_not_narrow_it(right):
    marks, ends = 1.0 * (np.arange(40) < right), binomtest(right, 40).proportion_ci(method="wilson")
    for copies in (1, 3):
        found = wilson_share(marks.repeat(copies), np.arange(40).repeat(copies))
        assert found == pytest.approx((right / 40, *ends, 40))


@pytest.mark.parametrize(("wins", "losses"), [(4, 0), (5, 0), (7, 0), (10, 4), (15, 3)])
def test_a_lead_is_sure_where_the_sign_test_says_so(wins, losses):
    marks = np.r_[np.ones(wins), np.zeros(60 - wins)]
    others = np.r_[np.zeros(60 - losses), np.ones(losses)]
    gain = paired_gain(marks, others, np.arange(60), resample(60, 1000, 0))
    assert (gain.lo > 0) == (binomtest(wins, wins + losses).pvalue < 0.05)


@pytest.mark.parametrize(("on_top", "dominant"), [(25, None), (36, None), (45, "last")])
def test_a_kind_dominates_only_if_it_is_on_top_far_more_often_than_by_chance(on_top, dominant):
    """Of four places, the last is on top of so many of 100 prompts, and the others in turn."""
    prompts, place = np.arange(100), np.tile(range(4), 100)
    top = np.where(prompts < on_top, 3, prompts % 3)
    choices = Choices(prompts.repeat(4), 1.0 * (place == top.repeat(4)), 100)
    kinds = {"most": place > 0, "first": place == 0, "last": place == 3}
    assert choices.dominant(kinds, prompts) == dominant
