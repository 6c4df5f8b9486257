"""An event's interval keeps its promise under the rule that stops the draws."""

from functools import cache

import numpy as np
import pytest
from scipy.stats import binom

from jaxfid.stats.events import LOOKS, effect_interval, is_decided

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
