"""The paper's identities on real weights, each table against a plain computation, and figures."""

import re
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from support.equations import equation_18, equation_22, pairwise
from support.reference import GPT2, SMOL, reference
from support.studies import SIGNAL, invented, study_of

from jaxfid.config.presets import CONF, Presets
from jaxfid.core import Prompt
from jaxfid.paper.analyses import catalogue
from jaxfid.report.plots.drawing import draw
from jaxfid.study.baseline import segment_features
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import ModelScores

approx = pytest.approx


@pytest.fixture(
    scope="module", params=[pytest.param(model, marks=pytest.mark.slow) for model in (SMOL, GPT2)]
)
def real(request, tmp_path_factory):
    """One review with one-token labels. distilgpt2's final norm centres, and has a bias."""
    values = {"models": [request.param], "store": str(tmp_path_factory.mktemp("store"))}
    task = Presets().task("reviews", limit=1, variants=False, labels=["good", "bad"], answer=None)
    study = study_of(task, **values, analyses=["lens", "lens_kl"])
    return study, study.models[request.param], reference(request.param)


def test_identities_hold_on_real_weights(real):
    _, scores, _ = real
    total = approx(scores.attribution, abs=1e-4)
    assert np.abs(scores.attribution).max() > 0.01
    norms = scores.signal(SIGNAL["delta_norm"]) * scores.signal(SIGNAL["direction_norm"])
    assert norms * scores.signal(SIGNAL["alignment"]) == total
    assert scores.signal(SIGNAL["direct"]) + scores.signal(SIGNAL["indirect"]) == total
    terms = ("dla_embedding", "dla_attention", "dla_mlp")
    assert sum(scores.original[t].sum(1) for t in terms) == approx(scores.log_odds, abs=1e-4)
    assert sum(scores.change(SIGNAL[term]).sum(1) for term in terms) == total
    assert scores.original["lens"][:, -1] == approx(scores.log_odds, abs=1e-4)
    assert scores.change(SIGNAL["lens"])[:, -1] == total


def test_layers_match_transformers(real):
    study, scores, model = real
    prompt, cut = study.prompts.iloc[0], study.segments.iloc[0]
    users = (prompt["user"], prompt["user"][: cut["start"]] + prompt["user"][cut["end"] :])
    before, after = (model.forward(model.ids(model.text(prompt["system"], u)))[1] for u in users)
    space = "" if model.tokenizer.chat_template else " "
    good, bad = (model.unembedding[model.ids(space + label)[0]] for label in study.task.labels)
    assert scores.original["lens"][0] == approx(before @ (good - bad), abs=1e-3)
    assert scores.edited["lens"][0] == approx(after @ (good - bad), abs=1e-3)
    moved = np.linalg.norm(before - after, axis=1)
    assert scores.edited["layer_delta_norm"][0] == approx(moved, abs=1e-3)
    log_probs = special.log_softmax((before @ model.unembedding.T).astype(float), -1)
    divergence = (np.exp(log_probs[-1]) * (log_probs[-1] - log_probs)).sum(1)
    assert scores.original["lens_kl"][0] == approx(divergence, abs=1e-3)


@pytest.fixture(scope="module")
def study():
    return invented()


def table_of(comparison, name, **equal):
    table = catalogue()[name].run(comparison).table
    for column, value in equal.items():
        table = table[table[column] == value]
    return table


def r(x, y):
    return pd.Series(x).corr(pd.Series(y))


def test_pairwise_tables(study):
    (a, first), (b, second), (c, api) = study.study.models.items()

    def value(name, metric, target=b, column="value"):
        return table_of(study, name, metric=metric, surrogate=a, target=target)[column].item()

    attention = first.signal(SIGNAL["attention_mean"])
    assert value("heatmaps", "attr", c) == approx(r(first.attribution, api.attribution) ** 2)
    assert value("heatmaps", "pred", c, "coverage") == 0.8
    assert value("cross", "cross_attn_mean", c) == approx(r(attention, api.attribution) ** 2)
    by_size = r(attention, abs(second.attribution)) ** 2
    assert value("cross", "cross_attn_mean_abs") == approx(by_size)
    error = np.sqrt(np.mean((first.log_odds - second.log_odds) ** 2))
    assert value("nrmse", "pred") == approx(error / second.log_odds.std())
    unsigned = (
        r(abs(first.signal(SIGNAL["alignment"])), abs(second.signal(SIGNAL["alignment"]))) ** 2
    )
    assert value("magnitude_alignment", "align_unsigned") == approx(unsigned)
    ranks = stats.spearmanr(first.log_odds, second.log_odds).statistic
    assert value("spearman", "pred", column="spearman") == approx(ranks)
    point = table_of(study, "repr_cross", surrogate=a, signal="attn_mean", against="|attribution|")
    same = r(attention, second.signal(SIGNAL["attention_mean"])) ** 2
    assert point[["f_repr", "f_cross"]].to_numpy().ravel() == approx([same, by_size])
    closed = [r(one.log_odds, api.log_odds) ** 2 for one in (first, second)]
    line = table_of(study, "groups", metric="pred", group="open to closed").iloc[0]
    assert list(line[["value", "lowest", "ordered_pairs"]]) == approx(
        [np.mean(closed), min(closed), 2]
    )
    points = table_of(study, "scatter", metric="pred", surrogate=a, target=c)
    assert points["target_value"].tolist() == api.log_odds[np.isfinite(api.log_odds)].tolist()
    assert points["surrogate_value"].tolist() == first.log_odds[points["row"]].tolist()


def test_tables_of_one_model(study):
    (a, first), _, (c, api) = study.study.models.items()
    true = (study.study.prompts["answer"] == "true").to_numpy()
    right = int(((first.log_odds > 0) == true).sum())
    wilson = stats.binomtest(right, 40).proportion_ci(method="wilson")
    line = table_of(study, "accuracy", model=a).iloc[0]
    assert list(line[["value", "lo", "hi"]]) == approx([right / 40, *wilson])
    assert table_of(study, "histograms", model=a, answer="true")["value"].sum() == true.sum()
    line = table_of(study, "scaling", model=a, answer="true").iloc[0]
    assert (line["value"], line["tuning"]) == (approx(np.median(first.log_odds[true])), "base")
    single = r(first.original["projection"][:, 0], first.log_odds)
    assert table_of(study, "one_token", model=a, metric="pred")["value"].item() == approx(single)
    direct, indirect = first.signal(SIGNAL["direct"]), first.signal(SIGNAL["indirect"])
    share = np.mean(abs(indirect) / (abs(direct) + abs(indirect)))
    expected = [share, r(direct, direct + indirect), r(indirect, direct + indirect)]
    assert table_of(study, "norm_parts", model=a)["value"].tolist() == approx(expected)
    again = r(api.second_call.prediction() @ [1, -1], api.log_odds) ** 2
    assert table_of(study, "self_agreement", model=c, metric="pred")["value"].item() == approx(
        again
    )


def test_baselines_find_what_length_and_the_last_place_explain():
    comparison = invented(models=2, prompts=400)
    (a, first), (b, second) = comparison.study.models.items()
    segments, random = comparison.study.segments, np.random.default_rng(1)
    design = np.c_[np.ones(1200), segments["end"], segments["ordinal"] == 2].astype(float)
    shared = design @ [0, 0.03, 3] + random.normal(size=1200)
    x, y = (shared + random.normal(size=1200) for _ in range(2))
    first.edited["attention_mean"], second.edited["attention_mean"] = y[:, None], x[:, None]
    fits = table_of(comparison, "baselines", target=a, metric="attn_mean").set_index("predictor")
    left_x, left_y = (one - design @ np.linalg.lstsq(design, one)[0] for one in (x, y))
    expected = {
        "length": r(design[:, 1], y) ** 2,
        "being last": r(design[:, 2], y) ** 2,
        "best fit": 1 - left_y.var() / y.var(),
        "best other model": r(x, y) ** 2,
        "that model beyond the fit": r(left_x, left_y) ** 2,
    }
    assert fits["value"][list(expected)].to_dict() == approx(expected, abs=0.01)
    assert fits["surrogate"]["best other model"] == b


def test_words_shared_with_the_question_are_a_feature():
    parts = ["Cats chase mice.", " Do cats sleep?", " Rain falls."]
    study = invented(models=1, prompts=1).study
    study = replace(
        study,
        conversations={0: Prompt("", "".join(parts))},
        segments=study.segments.assign(text=parts),
    )
    shared = segment_features(study)["words shared with the question"]
    np.testing.assert_allclose(shared, [[1, 1 / 3], [3, 1], [0, 0]])


def test_layer_tables(study):
    name, scores = next(iter(study.study.models.items()))
    false = (study.study.prompts["answer"] == "false").to_numpy()
    changes = scores.original["lens"].repeat(3, 0) - scores.edited["lens"]
    cosines = changes / scores.edited["layer_delta_norm"] / scores.edited["direction_norm"]
    mlp = scores.original["dla_mlp"].repeat(3, 0) - scores.edited["dla_mlp"]
    for analysis, labels, values in [
        ("lens", {"answer": "false"}, scores.original["lens"][false]),
        ("lens_kl", {}, scores.original["lens_kl"]),
        ("dla", {"sublayer": "mlp", "quantity": "attribution"}, mlp),
        (
            "dla",
            {"sublayer": "attention", "quantity": "prediction"},
            scores.original["dla_attention"],
        ),
        ("layer_changes", {"quantity": "delta log-odds"}, changes),
        ("layer_changes", {"quantity": "cosine"}, cosines),
    ]:
        table = table_of(study, analysis, model=name, **labels)
        assert table["median"].tolist() == approx(np.median(values, 0))
        assert table["mean"].tolist() == approx(values.mean(0))
        assert table["depth"].tolist() == [0, 0.5, 1][-values.shape[1] :]


def test_depth_interpolates_and_ignores_rounding_in_an_unmoved_residual():
    comparison = invented(models=2)
    models = list(comparison.study.models.values())
    for scores in models:
        scores.edited["layer_delta_norm"][:, 0] = 0

    def at(values, depth):
        grid = np.linspace(0, 1, values.shape[1])
        return [np.interp(depth, grid, [0, *row[1:]]) for row in values]

    table = table_of(comparison, "depth").set_index("metric")
    assert table.query("depth == 0")["value"].isna().all()
    randoms = [np.split(scores.change(SIGNAL["random_lens"]), 5, axis=1) for scores in models]
    for metric, pairs in {
        "mag": [[scores.edited["layer_delta_norm"] for scores in models]],
        "attr": [[scores.change(SIGNAL["lens"]) for scores in models]],
        "random direction": list(zip(*randoms, strict=True)),
    }.items():
        assert len(table.loc[metric]) == 64
        for point in (1, 25, 63):
            line = table.loc[metric].iloc[point]
            expected = np.mean([r(at(x, point / 63), at(y, point / 63)) ** 2 for x, y in pairs])
            assert line["lo"] <= line["value"] == approx(expected)
            assert line["value"] <= line["hi"]


def test_depth_has_no_mean_where_only_some_pairs_have_a_figure():
    comparison = invented(models=4)
    first, second, third, _ = comparison.study.models.values()
    third.edited["layer_delta_norm"][:, 0] = 0
    table = table_of(comparison, "depth", metric="mag")
    assert table["value"].isna().tolist() == [True] + [False] * 63
    assert table["pairs"].tolist() == [0] + [3] * 63
    last = [one.edited["layer_delta_norm"][:, -1] for one in (first, second, third)]
    expected = np.mean([r(x, y) ** 2 for x, y in combinations(last, 2)])
    assert table["value"].iloc[-1] == approx(expected)


def test_confidence_bins_by_each_model(study):
    name, scores = next(iter(study.study.models.items()))
    bins = pd.qcut(abs(scores.log_odds), 5, labels=False).repeat(3)
    pairs = list(combinations([one.attribution for one in study.study.models.values()], 2))
    expected = [np.mean([r(x[bins == b], y[bins == b]) ** 2 for x, y in pairs]) for b in range(5)]
    assert table_of(study, "confidence", by=name, metric="attr")["value"].tolist() == approx(
        expected
    )


def test_cka_and_projections_coupled_by_token_text():
    comparison = invented(models=2)
    (_, first), (name, second) = comparison.study.models.items()
    expected = equation_22(first.change(SIGNAL["residual"]), second.change(SIGNAL["residual"]))
    assert table_of(comparison, "cka", metric="attr")["cka"].item() == approx(expected, abs=1e-6)
    # The same model in a rotated space, with its vocabulary in another order.
    turn = stats.ortho_group.rvs(6, random_state=0)
    parts = (v | {"residual": v["residual"] @ turn} for v in (first.original, first.edited))
    rows = {
        "tokens": first.unembedding["tokens"][::-1],
        "rows": first.unembedding["rows"][::-1] @ turn,
    }
    comparison.study.models[name] = ModelScores(first.info, *parts, first.owner, rows)
    curves = table_of(comparison, "projections").groupby("projection")["value"]
    assert curves.min()[["coupled", "full CKA"]].tolist() == approx([1, 1], abs=1e-6)
    assert (curves.max()[["gaussian", "uncoupled"]] < 0.95).all()


def test_several_labels_are_compared_by_rv():
    comparison = invented("race", models=2)
    for metric, read in (("pred", "prediction"), ("attr", "response")):
        x, y = (pairwise(getattr(one, read)()) for one in comparison.study.models.values())
        line = table_of(comparison, "heatmaps", metric=metric).iloc[0]
        assert (line["statistic"], line["value"]) == ("rv", approx(equation_18(x, y)))


def test_what_is_missing_has_a_reason(study):
    (a, first), _, (c, _) = study.study.models.items()
    assert "no layers" in catalogue()["lens"].run(study).left_out[c]
    flat = first.edited | {"delta_norm": np.full((120, 1), 0.1)}
    models = study.study.models | {a: ModelScores(first.info, first.original, flat, first.owner)}
    lines = Comparison(replace(study.study, models=models)).table
    lines = lines.query("metric == 'mag' and target == @a")
    assert lines["value"].isna().all()
    assert set(lines["note"]) == {"a signal is constant", f"{c} gives no access to its delta_norm"}


def drawn(finding, comparison):
    names = {name: name for name in comparison.study.models}
    return draw(finding.table, finding.analysis.chart, names, finding.coverage)


BY_ANSWER = {"within_answers", "within_answers_pairs"}
NEED_TWO_MODELS = {
    *("heatmaps", "scatter", "groups", "cross", "spearman", "repr_cross", "depth", "confidence"),
    *("nrmse", "magnitude_alignment", "cka", "projections", "self_agreement"),
    *("depth_gain", "training", *BY_ANSWER),
}
NEED_SEGMENTS = {
    *("baselines", "norm_parts", "cross", "repr_cross", "layer_changes", "depth"),
    *("magnitude_alignment", "attention_methods", "own_attention", "depth_gain", "patching"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "unavailable"),
    [
        ({"models": 1}, NEED_TWO_MODELS),
        ({"each": 0}, NEED_SEGMENTS),
        ({"prompts": 1}, BY_ANSWER),
        ({"prompts": 1, "each": 0, "models": 1}, {*NEED_TWO_MODELS, *NEED_SEGMENTS, "one_token"}),
        ({"task": "race"}, {"nrmse"}),
        ({"task": "lambada"}, {"scaling", "histograms", "accuracy", "one_token", *BY_ANSWER}),
    ],
    ids=["one model", "no segments", "one prompt", "one score", "race", "lambada"],
)
def test_edge_cases_lose_only_the_figures_that_they_cannot_have(shape, unavailable):
    comparison = invented(**shape)
    findings = {name: analysis.run(comparison) for name, analysis in catalogue().items()}
    assert {name for name, finding in findings.items() if finding.reason} == unavailable
    for name in findings.keys() - unavailable:
        assert any(axes.has_data() for axes in drawn(findings[name], comparison).axes), name


def test_each_analysis_has_a_preset_and_a_line_in_the_docs():
    page = (CONF.parent / "docs" / "outputs.md").read_text()
    for name in catalogue():
        assert f"analyses: [{name}]" in (CONF / "experiment" / f"{name}.yaml").read_text()
        assert f"`{name}`" in page


def test_the_docs_commands_name_what_exists():
    page = (CONF.parent / "docs" / "paper.md").read_text()
    for group, name in re.findall(r"\b(experiment|pool|task)=([a-z]\w*)", page):
        assert (CONF / group / f"{name}.yaml").exists(), name
    named = ",".join(re.findall(r"analyses=\[([a-z][\w,]*)\]", page)).split(",")
    assert len(named) > 10 and set(named) <= {"all", *catalogue()}


def test_the_paper_preset_writes_each_figure(cli, tiny_models, data_dir):
    models, sizes = f"models=[{','.join(tiny_models)}]", ("task.limit=4", "ablation.sample=16")
    run = cli("+experiment=paper", "tasks=[boolq]", models, *sizes)
    for name in set(catalogue()) - {"self_agreement", "training", "patching"}:
        for ending, start in (("png", b"\x89PNG"), ("pdf", b"%PDF")):
            assert (run.out / "figures" / f"{name}.{ending}").read_bytes().startswith(start)
        drawn_values = run.table(f"figures/{name}.csv")[catalogue()[name].chart.value]
        assert np.isfinite(drawn_values).any(), name
    assert "called twice" in (run.out / "report.html").read_text()
