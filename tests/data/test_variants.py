"""The design of subset ablations, and the fit that turns their scores into attributions."""

import numpy as np
import pytest

from jaxfid.config.settings import AblationSettings, TaskSettings
from jaxfid.core import variant_edits
from jaxfid.data.plan import make_plan
from jaxfid.data.tasks import load_task
from jaxfid.data.variants import lasso


def plan_of(*sizes, method="subsets", **ablation):
    texts = [" ".join(f"w{word}" for word in range(size)) for size in sizes]
    task = load_task(TaskSettings(template="{text}", labels=["yes", "no"]), texts)
    return make_plan(task, AblationSettings(unit="word", method=method, **ablation))


def deleted(plan):
    """For a plan of one row."""
    return np.array([[one in variant_edits(v) for one in plan.edits] for v in plan.design.variants])


def test_the_design_is_nested_seeded_and_blind_to_other_rows():
    few, many = plan_of(30, subsets=16), plan_of(3, 30, subsets=64)
    assert [len(job.edits) for job in many.jobs] == [7, 64]
    assert many.jobs[1].edits[:16] == few.jobs[0].edits
    assert many.without({0: "too long"}).jobs == many.jobs[1:]
    assert plan_of(30, subsets=16, seed=1).jobs != few.jobs


def test_a_subset_of_one_segment_is_the_variant_of_leave_one_out():
    """They share a key in the store, and only a bare edit is given its attention."""
    assert set(plan_of(3, method="leave_one_out").jobs[0].edits) < set(plan_of(3).jobs[0].edits)


def test_the_design_never_changes_since_its_scores_were_paid_for():
    assert np.packbits(deleted(plan_of(8, subsets=8))).tolist() == [
        63,
        86,
        40,
        119,
        213,
        68,
        111,
        193,
    ]


@pytest.mark.parametrize("size", [3, 10, 100])
@pytest.mark.parametrize("seed", range(3))
def test_both_copies_of_a_fact_are_found_where_leave_one_out_finds_neither(size, seed):
    random = np.random.default_rng(seed)
    copies, others = random.choice(size, 2, replace=False), random.normal(0, 0.05, size)

    def attributions(plan):
        drops = 5 * deleted(plan)[:, copies].all(1) + deleted(plan) @ others
        return plan.design.estimator.attributions(drops[:, None])[:, 0]

    assert np.abs(attributions(plan_of(size, method="leave_one_out"))).max() < 0.25
    found = attributions(plan_of(size, seed=seed))
    assert set(np.argsort(found)[-2:]) == set(copies)
    assert found[copies].min() > 1.25


def test_each_output_is_fitted_by_itself_on_the_scores_that_it_has():
    plan, random = plan_of(120), np.random.default_rng(0)
    effects = np.zeros((120, 5))
    effects[[3, 50, 119], 0], effects[7, 1], effects[9, 3] = [4, -2, 0.1], 1e-4, 1
    drops = deleted(plan) @ effects
    drops[::5, 0], drops[1, 1], drops[20:, 3] = np.nan, np.inf, np.nan
    drops[:, 4] = random.normal(size=64)
    found = plan.design.estimator.attributions(drops)
    np.testing.assert_allclose(found[:, :3], effects[:, :3], atol=1e-9)
    assert np.isnan(found[:, 3]).all()
    quality = plan.design.estimator.quality(drops)[0]
    np.testing.assert_allclose(quality[:4], [1, 1, np.nan, np.nan], atol=1e-6)
    assert quality[4] < 0.1


def test_with_every_subset_an_attribution_is_the_mean_effect_of_a_deletion():
    plan = plan_of(4)
    drops = np.random.default_rng(0).normal(size=15)
    masks, values = np.vstack([np.zeros(4, bool), deleted(plan)]), np.r_[0, drops]
    expected = [values[gone].mean() - values[~gone].mean() for gone in masks.T]
    np.testing.assert_allclose(plan.design.estimator.attributions(drops[:, None])[:, 0], expected)


def test_short_prompts_and_missing_scores():
    estimator = plan_of(1, 0, 2).design.estimator
    drops = np.array([[3.0], [np.nan], [np.nan], [np.nan]])
    np.testing.assert_allclose(estimator.attributions(drops)[:, 0], [3, np.nan, np.nan])
    assert np.isnan(list(estimator.quality(drops).values())).all()


@pytest.mark.parametrize("shape", [(40, 10), (20, 60)])
def test_the_lasso_meets_its_conditions_of_optimality(shape):
    random = np.random.default_rng(0)
    x, y = random.normal(size=shape), random.normal(size=shape[0])
    effects = lasso(x, y, 2.0)
    slopes, used = (y - x @ effects) @ x, effects != 0
    assert 0 < used.sum() < shape[1]
    np.testing.assert_allclose(slopes[used], 2 * np.sign(effects[used]))
    assert (np.abs(slopes[~used]) <= 2).all()
