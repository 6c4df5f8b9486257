"""The statistics against scipy and the paper's equations, and their intervals in simulation."""

import tracemalloc

import jax
import numpy as np
import pytest
from scipy import stats
from support.equations import equation_18, equation_22, pairwise

from jaxfid.core.digits import with_interval
from jaxfid.stats import agreement as rv
from jaxfid.stats.agreement import agree, agree_by_name, growing_rv, linear_cka
from jaxfid.stats.bootstrap import interval, resample, weighted_mean
from jaxfid.stats.held_out import HeldOutRegression, nearest_others, standardised

ROWS, PROMPTS = 240, 60
CLUSTER = np.arange(ROWS) % PROMPTS


@pytest.fixture(scope="module")
def weights():
    return resample(PROMPTS, 200, seed=0)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def plain(x, y):
    r = stats.pearsonr(x, y).statistic
    nrmse = np.sqrt(np.mean((x - y) ** 2)) / y.std()
    return {"r": r, "r2": r * r, "spearman": stats.spearmanr(x, y).statistic, "nrmse": nrmse}


def drawn_rows(weights, draw):
    return np.repeat(np.arange(ROWS), np.asarray(weights)[draw, CLUSTER].astype(int))


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda x, y: (x, y), id="plain"),
        pytest.param(lambda x, y: (x.round(), y.round()), id="ties"),
        pytest.param(
            lambda x, y: (np.where(x > 1, np.nan, x), np.where(y < -1, np.inf, y)), id="missing"
        ),
        pytest.param(lambda x, y: (x + 1e8, y - 1e8), id="offsets"),
        pytest.param(lambda x, y: (x * 1e-9, -y * 1e-9), id="tiny and inverted"),
    ],
)
def test_statistics_equal_scipy_in_both_directions(change, random, weights):
    x = random.normal(size=ROWS)
    x, y = change(x, x + 2 * random.normal(size=ROWS))
    found, shared = agree([(x, y), (y, x)], CLUSTER, weights, spearman=True), np.isfinite(x + y)
    assert found.n.tolist() == [shared.sum()] * 2
    for index, (a, b) in enumerate([(x, y), (y, x)]):
        for name, expected in plain(a[shared], b[shared]).items():
            assert found.value(name)[index] == pytest.approx(expected, rel=1e-9), name
    assert not jax.config.jax_enable_x64


def test_many_pairs_with_different_gaps_keep_their_places(random, weights):
    series = [
        np.where(random.random(ROWS) < 0.2, np.nan, random.normal(size=ROWS)) for _ in range(6)
    ]
    pairs = [(x, y) for x in [np.full(ROWS, np.nan), *series] for y in series]
    found = agree(pairs, CLUSTER, weights, spearman=True)
    assert np.isnan(found.value("r")[:6]).all()
    for index, (x, y) in list(enumerate(pairs))[6:]:
        shared = np.isfinite(x + y)
        for name, expected in plain(x[shared], y[shared]).items():
            assert found.value(name)[index] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("constant", [0.0, 0.1, 1e9 + 0.1])
def test_a_constant_gives_null(constant, random, weights):
    flat, x = np.full(ROWS, constant), random.normal(size=ROWS)
    found = agree([(x, flat)], CLUSTER, weights, spearman=True)
    vectors = agree([(np.c_[x, -x], np.c_[flat, flat])], CLUSTER, weights)
    for one in (found, vectors):
        for name in one.draws:
            assert np.isnan([one.value(name), *one.interval(name)]).all(), name
    assert np.isnan(linear_cka(np.c_[x, -x], np.c_[flat, flat]).value)


def test_two_rows_give_null_and_one_prompt_no_interval(weights):
    x, y = np.array([1.0, 2, 4, 3]), np.array([1.0, 3, 2, 5])
    assert np.isnan(agree([(x[:2], y[:2])], np.arange(2), weights).value("r"))
    alone = agree([(x, y)], np.zeros(4, int), weights)
    assert np.isfinite(alone.value("r")) and np.isnan(alone.interval("r")).all()


def test_a_draw_is_the_statistic_of_whole_resampled_prompts(random, weights):
    x, y = random.normal(size=(2, ROWS, 3))
    scalars, vectors = (agree([two], CLUSTER, weights) for two in ((x[:, 0], y[:, 0]), (x, y)))
    means = weighted_mean(x[:, 0], CLUSTER, weights)
    for draw in (1, 2, 200):
        rows = drawn_rows(weights, draw)
        expected = plain(x[rows, 0], y[rows, 0])
        for name, draws in scalars.draws.items():
            assert draws[0, draw] == pytest.approx(expected[name], abs=1e-12)
        assert vectors.draws["rv"][0, draw] == pytest.approx(equation_18(x[rows], y[rows]))
        assert means[draw] == pytest.approx(x[rows, 0].mean())


@pytest.mark.parametrize("labels", [3, 200])
@pytest.mark.parametrize("block", [5000, 1 << 22])
def test_rv_is_the_same_by_labels_and_by_rows(labels, block, random, weights, monkeypatch):
    monkeypatch.setattr(rv, "_BLOCK", block)
    x, y = simulated(random, CLUSTER, 0.6, (labels,))
    x[::7] = np.nan
    found, known = agree([(x, y)], CLUSTER, weights), np.isfinite(x[:, 0])
    x, y = (one - one[known].mean(0) for one in (x, y))
    for draw in (0, 1, 200):
        rows = [row for row in drawn_rows(weights, draw) if known[row]]
        a, b, apart = x[rows], y[rows], CLUSTER[rows][:, None] != CLUSTER[rows]
        assert found.draws["rv"][0, draw] == pytest.approx(equation_22(a, b), abs=1e-12)
        pooled = stats.pearsonr((a - a.mean(0)).ravel(), (b - b.mean(0)).ravel()).statistic
        assert found.draws["r"][0, draw] == pytest.approx(pooled, abs=1e-12)
        between = stats.pearsonr((a @ a.T)[apart], (b @ b.T)[apart]).statistic
        assert found.rv_unbiased[0, draw] == pytest.approx(between, abs=1e-12)


def test_a_held_out_fit_finds_the_real_features_and_learns_no_noise(random):
    cluster = np.arange(2000) // 4
    features = {f"noise {number}": random.normal(size=(2000, 3)) for number in range(5)}
    features |= {"weak": random.normal(size=(2000, 1)), "strong": random.normal(size=(2000, 1))}
    target = (features["weak"] + 2 * features["strong"])[:, 0] + 5**0.5 * random.normal(size=2000)
    chosen, predicted = HeldOutRegression(features, cluster).best(target)
    assert chosen == ["strong", "weak"]
    assert plain(predicted, target)["r2"] == pytest.approx(0.5, abs=0.04)
    # These name each prompt, and so would explain its own level in full.
    names = {"names": standardised(np.eye(PROMPTS)[CLUSTER][:, 1:])}
    levels = random.normal(size=PROMPTS)[CLUSTER]
    assert plain(HeldOutRegression(names, CLUSTER).best(levels)[1], levels)["r"] < 0.2


@pytest.mark.parametrize(
    ("figure", "shown"),
    [
        ((0.99991, 0.99987, 0.99994), ("0.999910", "0.999870", "0.999940")),
        ((0.9962, 0.9951, 0.997), ("0.9962", "0.9951", "0.9970")),
        ((1 - 1e-16, 1 - 1e-12, 1.0), ("1.00", "1.00", "1.00")),
        ((0.851, 0.848, 0.854), ("0.851", "0.848", "0.854")),
        ((0.3, np.nan, np.nan), ("0.30", "", "")),
    ],
)
def test_figures_have_the_digits_that_tell_them_apart(figure, shown):
    assert with_interval(*figure) == shown


@pytest.mark.parametrize("draws", [2, 3, 42, 1001])
def test_an_interval_is_numpys_percentiles_of_the_defined_resamples(draws, random):
    values = random.normal(size=(2, 5, draws))
    values[:, 1:, 2:][random.random((2, 4, draws - 2)) < 0.5] = np.nan
    expected = np.nanpercentile(values[..., 1:], [2.5, 97.5], axis=-1)
    np.testing.assert_allclose(interval(values), expected, atol=1e-14)
    assert np.isnan(interval(np.full(draws, np.nan))).all()


def test_pairs_give_the_same_in_any_batches(random, weights, monkeypatch):
    series = dict(enumerate(random.normal(size=(6, ROWS))))
    series[0][::5] = series[1][::5] = series[2][::3] = np.nan
    pairs = [(x, y) for x in series for y in series]
    alone = [agree([(series[x], series[y])], CLUSTER, weights, True) for x, y in pairs]
    monkeypatch.setattr("jaxfid.stats.agreement._BATCH", 1)
    for name, draws in agree_by_name(series, pairs, CLUSTER, weights, True).draws.items():
        np.testing.assert_allclose(draws, [one.draws[name][0] for one in alone], atol=1e-12)


def test_r2_starts_at_zero_where_r_spans_it(random, weights):
    found = agree([tuple(random.normal(size=(2, ROWS)))], CLUSTER, weights)
    (low,), (high,) = found.interval("r")
    assert low < 0 < high
    assert found.interval("r2") == (0, max(low**2, high**2))


def simulated(random, cluster, correlation, labels=()):
    """Half of the variance belongs to the prompt, so its segments are far from independent."""

    def noise():
        prompts = random.normal(size=(cluster.max() + 1, *labels))
        return (prompts[cluster] + random.normal(size=(len(cluster), *labels))) / np.sqrt(2)

    x = noise()
    return x, correlation * x + np.sqrt(1 - correlation**2) * noise()


@pytest.mark.parametrize("correlation", [0.3, 0.95])
@pytest.mark.parametrize("ties", [False, True])
def test_spearman_interval_matches_ranking_each_resample(correlation, ties, random, weights):
    x, y = (one.round() if ties else one for one in simulated(random, CLUSTER, correlation))
    found = agree([(x, y)], CLUSTER, weights, spearman=True)
    resamples = (drawn_rows(weights, draw) for draw in range(len(weights)))
    exact = interval(np.array([stats.spearmanr(x[r], y[r]).statistic for r in resamples]))
    errors = np.abs(np.ravel(found.interval("spearman")) - exact) / (exact[1] - exact[0])
    print("spearman error", errors)
    assert errors.max() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("correlation", [0.4, 0.9])
def test_intervals_cover_the_truth(correlation, random):
    cluster, weights, trials = np.arange(1000) % 200, resample(200, 1000, seed=1), 600
    truths = {
        "r": correlation,
        "r2": correlation**2,
        "spearman": 6 / np.pi * np.arcsin(correlation / 2),
        "nrmse": np.sqrt(2 - 2 * correlation),
        "rv": correlation**2,
    }
    scalars, vectors = (
        agree(
            [simulated(random, cluster, correlation, labels) for _ in range(trials)],
            cluster,
            weights,
            True,
        )
        for labels in ((), (3,))
    )
    for name, truth in truths.items():
        low, high = (vectors if name == "rv" else scalars).interval(name)
        covered = np.mean((low <= truth) & (truth <= high))
        print("coverage", name, covered)
        # Three standard errors of the simulation.
        assert covered == pytest.approx(0.95, abs=3 * np.sqrt(0.95 * 0.05 / trials)), name


def test_rv_of_centred_labels_is_equation_18_on_pairwise_log_odds(random, weights):
    x = random.normal(size=(ROWS, 4)) * [1, 2, 3, 4]
    y = x + 3 * random.normal(size=(ROWS, 4)) + 10 * random.normal(size=(ROWS, 1))
    centred = tuple(one - one.mean(1, keepdims=True) for one in (x, y))
    found = agree([centred], CLUSTER, weights).value("rv")[0]
    assert found == pytest.approx(equation_18(pairwise(x), pairwise(y)), abs=1e-12)


def test_rv_is_r2_for_one_column_and_cka_for_any(random, weights):
    x, y = simulated(random, CLUSTER, 0.6, (3,))
    assert agree([(x[:, :1], y[:, :1])], CLUSTER, weights).value("rv")[0] == pytest.approx(
        plain(x[:, 0], y[:, 0])["r2"], abs=1e-12
    )
    found = agree([(x, y)], CLUSTER, weights).value("rv")[0]
    assert found == pytest.approx(equation_22(x, y), abs=1e-12)
    assert found == pytest.approx(linear_cka(x, y).value, abs=1e-6)
    expected = [equation_18(x[:, :size], y[:, :size]) for size in (1, 2, 3)]
    assert growing_rv(x, y, np.arange(1, 4)) == pytest.approx(expected, abs=1e-6)


def test_cka_of_unequal_widths_with_gaps_and_offsets_builds_no_gram_matrix(random):
    x = random.normal(size=(20_000, 8))
    y = x @ random.normal(size=(8, 12)) + random.normal(size=(20_000, 12)) + 1e4
    y[::7, 3] = np.nan
    shared = np.isfinite(y).all(1)
    assert linear_cka(x, y).value == pytest.approx(equation_18(x[shared], y[shared]), abs=1e-6)
    tracemalloc.start()
    linear_cka(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes + y.nbytes


def test_cka_of_unrelated_models_is_its_chance_level(random):
    x, y = random.normal(size=(2, 500, 700))
    cka = linear_cka(x, y)
    shuffled = np.mean([equation_18(random.permutation(x), y) for _ in range(3)])
    assert cka.value > 0.55 and cka.chance == pytest.approx(shuffled, abs=0.003)
    assert cka.beyond_chance == pytest.approx(0, abs=0.01)
    assert linear_cka(x, 2 * x).beyond_chance == pytest.approx(1, abs=1e-4)


def test_the_nearest_others_are_of_the_same_group_and_of_other_clusters():
    values, along = np.array([1.0, 3, 10, 20, 40, 80, 7, np.nan]), np.arange(8.0)
    group, cluster = np.array([0] * 6 + [1, 0]), np.array([0, 0, 1, 2, 3, 4, 5, 6])
    expected = [15, 15, 62 / 3, 33, 110 / 3, 30, np.nan, np.nan]
    np.testing.assert_allclose(nearest_others(values, along, group, cluster), expected)
