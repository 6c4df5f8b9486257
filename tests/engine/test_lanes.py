"""Items that follow each other through the same stages, on several threads."""

import threading

import pytest

from jaxfid.engine.lanes import in_lanes

STAGES = 5


def summing(item, states, hand_on):
    sums = []
    for state in states:
        sums.append(2 * state + item + sum(sums))
        hand_on(sums[-1])
    return sums


@pytest.mark.parametrize("lanes", [1, 2, 4])
@pytest.mark.parametrize("count", [0, 1, 30])
def test_any_number_of_lanes_gives_what_a_plain_loop_does(lanes, count):
    states, expected = list(range(STAGES)), []
    for item in range(count):
        expected.append((item, states := summing(item, states, lambda _: None)))
    assert list(in_lanes(summing, iter(range(count)), list(range(STAGES)), lanes)) == expected


def test_an_item_starts_before_the_one_ahead_has_finished():
    together = threading.Barrier(2, timeout=60)

    def step(item, states, hand_on):
        for stage, state in enumerate(states):
            if stage + item == 1:
                together.wait()
            hand_on(state)
        return threading.get_ident()

    assert len({thread for _, thread in in_lanes(step, iter(range(2)), [0] * STAGES, 2)}) == 2


def test_a_failure_is_raised_in_its_turn_and_leaves_no_thread_waiting():
    def step(item, states, hand_on):
        if item == 2:
            raise ZeroDivisionError
        return summing(item, states, hand_on)

    found = []
    with pytest.raises(ZeroDivisionError):
        found.extend(item for item, _ in in_lanes(step, iter(range(9)), [0] * STAGES, 3))
    assert found == [0, 1]
    assert not any(thread.name.startswith("lane") for thread in threading.enumerate())


def test_an_interruption_stops_every_lane_at_its_next_stage():
    started, stages = threading.Event(), []

    def step(item, states, hand_on):
        for state in states:
            stages.append(item)
            started.set()
            threading.Event().wait(0.01)
            hand_on(state)

    def items():
        yield 0
        started.wait()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(in_lanes(step, items(), [0] * 3000, 2))
    assert 0 < len(stages) < 3000
