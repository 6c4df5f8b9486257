import numpy as np
import pytest

from jaxfid.stats.quadrature import integrate


@pytest.mark.parametrize("at_once", [1, 2, 4])
def test_the_steps_go_where_the_function_is_steep(at_once):
    def evaluate(x):
        assert x.shape == (at_once,)
        steep = np.tanh(40 * (x - 0.3))
        return steep + np.sin(3 * x), np.stack([40 * (1 - steep**2), 3 * np.cos(3 * x)], 1)

    found = integrate(evaluate, 0.002, 65, at_once)
    assert found.parts == pytest.approx([2, np.sin(3)], abs=0.005)
    assert found.change == pytest.approx(2 + np.sin(3))
    assert 9 < found.steps < 35


@pytest.mark.parametrize(("at_once", "calls"), [(1, 19), (4, 6)])
def test_a_jump_shows_as_the_gap(at_once, calls):
    batches = []

    def evaluate(x):
        batches.append(x)
        return x + 5 * (x > 0.4), np.ones((len(x), 1))

    found = integrate(evaluate, 0.01, 19, at_once)
    assert (found.gap, found.steps, len(batches)) == (pytest.approx(-5), 19, calls)


@pytest.mark.parametrize("at_once", [1, 2, 4])
@pytest.mark.parametrize("tolerance", [0, 0.01])
def test_a_jump_ends_however_many_steps_are_allowed(at_once, tolerance):
    def evaluate(x):
        assert len(set(np.float32(x))) == len(set(x))
        return x + 5 * (x > 0.4), np.ones((len(x), 1))

    found = integrate(evaluate, tolerance, 1025, at_once)
    assert found.gap == pytest.approx(-5) and found.steps < 100


def test_what_is_not_finite_ends_it_at_once():
    found = integrate(lambda x: (x, np.full((1, 1), np.nan)), 0.01, 65)
    assert np.isnan(found.gap) and found.steps == 9
