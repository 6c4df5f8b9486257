import numpy as np
import pytest

from jaxfid.metrics.quadrature import integrate


def test_the_steps_go_where_the_function_is_steep():
    def evaluate(x):
        steep = np.tanh(40 * (x - 0.3))
        return steep + np.sin(3 * x), np.array([40 * (1 - steep**2), 3 * np.cos(3 * x)])

    found = integrate(evaluate, 0.002, 65)
    assert found.parts == pytest.approx([2, np.sin(3)], abs=0.005)
    assert found.change == pytest.approx(2 + np.sin(3))
    assert 9 < found.steps < 35


def test_a_jump_shows_as_the_gap():
    points = []

    def evaluate(x):
        points.append(x)
        return x + 5 * (x > 0.4), np.ones(1)

    found = integrate(evaluate, 0.01, 21)
    assert (found.gap, found.steps, len(points)) == (pytest.approx(-5), 21, 21)


def test_what_is_not_finite_ends_it_at_once():
    found = integrate(lambda x: (x, np.array([np.nan])), 0.01, 65)
    assert np.isnan(found.gap) and found.steps == 9
