"""Shares, leads and top segments, against SciPy and counts made by hand."""

from functools import cache
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, binomtest

from jaxfid.stats.bootstrap import resample
from jaxfid.stats.shares import (
    LOOKS,
    Choices,
    effect_interval,
    is_decided,
    paired_gain,
    wilson_share,
)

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


FIRST = 8
MOST = FIRST * LOOKS[-1]
CHANCES = (0, 0.02, 0.04, 0.1, 0.3, 0.5, 0.7, 0.9, 0.96, 0.98, 1)


def tallies(replies):
    return np.array([[does, replies - does, 0] for does in range(replies + 1)])


@cache
def stops(replies):
    pairs = [[is_decided(a, b) for b in tallies(replies)] for a in tallies(MOST)]
    return np.array(pairs) | (replies == MOST)


def endings(with_it, without_it):
    """For each look, the chance of stopping there with each pair of counts."""
    going, drawn = binom.pmf(np.arange(MOST + 1), MOST, with_it)[:, None], 0
    for replies in (FIRST * look for look in LOOKS):
        more = binom.pmf(np.arange(replies - drawn + 1), replies - drawn, without_it)
        going, drawn = np.array([np.convolve(row, more) for row in going]), replies
        yield replies, going * stops(replies)
        going = going * ~stops(replies)


def coverage(with_it, without_it, comparisons=1):
    held, effect = 0, with_it - without_it
    for replies, chance in endings(with_it, without_it):
        low, high = effect_interval(tallies(MOST)[:, None], tallies(replies)[None], comparisons)
        held += chance[(low - 1e-9 <= effect) & (effect <= high + 1e-9)].sum()
    return held


def test_the_interval_holds_whatever_the_two_chances_are():
    assert min(coverage(a, b) for a in CHANCES for b in CHANCES) >= 0.95


@pytest.mark.parametrize("segments", [10, 200])
def test_of_many_idle_segments_seldom_any_stands_out(segments):
    assert max(1 - coverage(chance, chance, segments) for chance in CHANCES) * segments <= 0.05


def test_replies_go_where_the_effect_is_in_doubt():
    def mean_replies(*chances):
        return sum(replies * chance.sum() for replies, chance in endings(*chances))

    assert mean_replies(1, 1) == mean_replies(1, 0) == mean_replies(0, 0) == FIRST
    assert mean_replies(0.3, 0) > 3 * FIRST
    assert effect_interval([MOST, 0, 0], [0, FIRST, 0], comparisons=1000)[0] > 0


def test_a_reply_that_was_cut_short_may_count_either_way():
    low, high = effect_interval([32, 0, 0], [2, 0, 6])
    assert low == pytest.approx(effect_interval([32, 0, 0], [8, 0, 0])[0])
    assert high == pytest.approx(effect_interval([32, 0, 0], [2, 6, 0])[1])
    assert effect_interval([0, 0, 0], [0, 0, 8]) == pytest.approx((-1, 1))
