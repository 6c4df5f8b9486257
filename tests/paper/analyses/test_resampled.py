"""Attention, answers, depth and CKA, and the curves' intervals, against plain NumPy."""

from dataclasses import replace
from itertools import combinations, permutations

import numpy as np
import pytest
from scipy import stats
from support.studies import SIGNAL, invented

from jaxfid.paper.analyses import catalogue
from jaxfid.paper.analyses.pooling import summarise
from jaxfid.stats.bootstrap import resample
from jaxfid.study.fidelity import Comparison

approx = pytest.approx


def table_of(comparison, name, *keys):
    table = catalogue()[name].run(comparison).table
    return table.set_index(list(keys)).sort_index() if keys else table


def r2(x, y):
    both = np.isfinite(x + y)
    return np.corrcoef(x[both], y[both])[0, 1] ** 2


def resampled_rows(study, each=3):
    """The segments of each resample of the prompts."""
    return [np.repeat(np.arange(len(w) * each), w.astype(int).repeat(each)) for w in study.weights]


def test_attention_against_itself_and_against_the_models_own_attributions():
    comparison, random = invented(), np.random.default_rng(1)
    name, scores = next(iter(comparison.study.models.items()))
    ways = {"mean": scores.signal(SIGNAL["attention_mean"])}
    for way, noise in {"max": 0.5, "rollout": 3}.items():
        ways[way] = ways["mean"] + noise * random.normal(size=120)
        scores.edited[f"attention_{way}"] = ways[way][:, None]
    between = table_of(comparison, "attention_methods", "model", "methods").loc[name]
    expected = {f"{a} and {b}": r2(ways[a], ways[b]) for a, b in combinations(ways, 2)}
    assert between["value"].to_dict() == approx(expected)
    own = table_of(comparison, "own_attention", "model", "signal", "against").loc[name]
    expected = {
        (f"attn_{way}", against): r2(read(ways[way]), read(scores.attribution))
        for way in ways
        for against, read in {"attribution": np.asarray, "|attribution|": np.abs}.items()
    }
    assert own["value"].to_dict() == approx(expected)
    assert ((own["lo"] <= own["value"]) & (own["value"] < own["hi"])).all()


def test_prediction_fidelity_within_each_true_answer():
    comparison = invented(prompts=300)
    models, answers = comparison.study.models, comparison.study.prompts["answer"].to_numpy()
    means = table_of(comparison, "within_answers", "prompts", "answer")
    each = table_of(comparison, "within_answers_pairs", "prompts", "answer", "surrogate", "target")
    assert len(means) == 5
    for (prompts, answer), line in means.iterrows():
        expected = []
        for a, b in combinations(models, 2):
            x, y = models[a].log_odds, models[b].log_odds
            rows = (answers == answer) | (answer == "any answer")
            if prompts == "both right":
                rows &= ((x > 0) == (answer == "true")) & ((y > 0) == (answer == "true"))
            expected.append(r2(x[rows], y[rows]))
            assert each.loc[(prompts, answer, b, a), "value"] == approx(expected[-1])
        assert line["lo"] <= line["value"] == approx(np.mean(expected))
        assert line["value"] < line["hi"]


def test_the_gain_over_random_directions_is_paired():
    comparison = invented(models=2)
    models = comparison.study.models.values()
    along = [scores.change(SIGNAL["lens"])[:, -1] for scores in models]
    random = [np.split(scores.change(SIGNAL["random_lens"]), 5, axis=1) for scores in models]
    gains = np.array(
        [
            r2(along[0][rows], along[1][rows])
            - np.mean([r2(x[rows, -1], y[rows, -1]) for x, y in zip(*random, strict=True)])
            for rows in resampled_rows(comparison.study)
        ]
    )
    ends = np.percentile(gains[1:], [2.5, 97.5]) - 2 * (gains[1:].mean() - gains[0])
    line = table_of(comparison, "depth_gain").iloc[-1]
    assert line[["depth", "value", "lo", "hi"]].tolist() == approx([1, gains[0], *ends])


def test_cka_against_fidelity_over_pairs_with_mantels_test():
    comparison = invented(models=5, prompts=12)
    table = table_of(comparison, "cka").query("metric == 'pred'")
    upper, square = np.triu_indices(4, 1), np.zeros((4, 4))
    square[upper] = table["fidelity"]
    square += square.T
    shuffled = [
        np.corrcoef(table["cka"], square[np.ix_(order, order)][upper])[0, 1]
        for order in permutations(range(4))
    ]
    expected = [
        shuffled[0],
        stats.spearmanr(table["cka"], table["fidelity"]).statistic,
        np.mean(np.abs(shuffled) >= abs(shuffled[0])),
    ]
    assert table[["r", "spearman", "p_value"]].iloc[0].tolist() == approx(expected)


def test_each_curve_has_an_interval_of_what_it_draws():
    comparison = invented(prompts=12)
    for name, analysis in catalogue().items():
        if name in ("lens", "lens_kl", "dla", "layer_changes", "scaling", "projections"):
            table = analysis.run(comparison).table
            if name == "projections":
                table = table[~table["projection"].str.startswith("full CKA")]
            assert analysis.chart.band == ("lo", "hi")
            assert table[analysis.chart.value].between(table["lo"], table["hi"]).all(), name
    name, scores = next(iter(comparison.study.models.items()))
    changes = scores.change(SIGNAL["dla_mlp"])
    means = [changes[rows].mean(0) for rows in resampled_rows(comparison.study)[1:]]
    lines = table_of(comparison, "dla", "model", "sublayer", "quantity")
    ends = lines.loc[(name, "mlp", "attribution"), ["lo", "hi"]].T
    np.testing.assert_allclose(ends, np.percentile(means, [2.5, 97.5], axis=0))


def test_a_medians_interval_covers_the_truth_though_segments_go_together():
    random, cluster = np.random.default_rng(0), np.repeat(np.arange(60), 5)
    # Each column is a trial. The true median is 1.
    values = np.exp(random.normal(size=(60, 400))[cluster] + 0.3 * random.normal(size=(300, 400)))
    values[7] = np.nan
    found = summarise(values, cluster, resample(60, 300, 0))
    assert 0.92 <= ((found["lo"] <= 1) & (found["hi"] >= 1)).mean() <= 0.98
    assert found["median"].tolist() == approx(np.nanmedian(values, 0))
    assert summarise(values[:5, :2], cluster[:5], resample(60, 20, 0))["lo"].isna().all()


def test_a_groups_median_resamples_all_its_pairs_together():
    study = invented(models=4).study
    study = replace(study, models=dict(list(study.models.items())[:3]))
    pairs = list(combinations([one.attribution for one in study.models.values()], 2))
    medians = np.array(
        [np.median([r2(x[rows], y[rows]) for x, y in pairs]) for rows in resampled_rows(study)]
    )
    ends = np.percentile(medians[1:], [2.5, 97.5]) - 2 * (medians[1:].mean() - medians[0])
    line = table_of(Comparison(study), "groups", "metric", "group").loc["attr", "all pairs"]
    assert line[["value", "lo", "hi"]].tolist() == approx([medians[0], *ends])
