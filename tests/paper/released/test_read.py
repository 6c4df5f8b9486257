"""The authors' released scores, against their own table and the values quoted from them."""

import gzip
import json
import re
import shutil
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.studies import METRIC, study_of

from jaxfid.config.presets import Presets
from jaxfid.paper.analyses import catalogue
from jaxfid.report.results import Results
from jaxfid.report.terminal import print_results
from jaxfid.study.fidelity import Comparison

QWENS = tuple(f"qwen2.5-{size}b-instruct" for size in (0.5, 3, 7, 14))
LLAMA, GPT = "published:llama3.1-70b-instruct", "published:gpt-4o"
QUICK = ("analyses=[]", "bootstrap.resamples=20")


@pytest.fixture(scope="module")
def released(published_dir, tmp_path_factory):
    store = str(tmp_path_factory.mktemp("store"))

    @cache
    def comparison(task, models=("all",), path=published_dir, **ablation):
        values = {"models": [f"published:{name}" for name in models], "store": store}
        values |= {"published": {"path": str(path)}, "bootstrap": {"resamples": 20}}
        return Comparison(study_of(Presets().task(task), **values, ablation=ablation))

    return comparison


def figure(comparison, metric, surrogate, target, statistic="r2"):
    found = comparison.agreement(METRIC[metric], [(surrogate, target)])
    return found.value(statistic)[0], found.n[0]


@pytest.mark.parametrize("task", ["boolq", "anli_r3", "winogrande"])
def test_the_authors_table_is_reproduced(task, released, published_dir):
    theirs = pd.read_csv(published_dir / "f_table.tsv", sep="\t")
    theirs = theirs.query("benchmark == @task and statistic == 'pearson_r2'")
    theirs = theirs[~theirs["metric"].str.endswith("_to_attr")]
    assert len(theirs) == 2 * 66 + 5 * 10
    ours = released(task, scope="all").headline.set_index(["surrogate", "target", "metric"])
    keys = ["published:" + theirs["model_s"], "published:" + theirs["model_t"]]
    values = ours["value"].loc[list(zip(*keys, theirs["metric"].str[2:], strict=True))]
    print(task, np.abs(values.to_numpy() - theirs["f_point"].to_numpy()).max())
    np.testing.assert_allclose(values, theirs["f_point"], rtol=0, atol=1e-5)


def test_the_quoted_pairwise_values(released):
    everything, user = (
        released("boolq", scope="all"),
        released("boolq", (*QWENS, LLAMA[10:], GPT[10:])),
    )
    qwen = "published:qwen2.5-7b-instruct"
    for comparison, metric, surrogate, value, n in [
        (everything, "pred", LLAMA, 0.8416, 3046),
        (everything, "attr", LLAMA, 0.5704, 22605),
        (user, "attr", LLAMA, 0.6432, 14721),
        (user, "cross_attn_mean", qwen, 0.0010, 15557),
        (user, "cross_attn_mean_abs", qwen, 0.3979, 15557),
    ]:
        assert figure(comparison, metric, surrogate, GPT) == (pytest.approx(value, abs=5e-5), n)
    assert figure(user, "attr", qwen, GPT)[1] == 0


def test_nrmse_divides_by_the_target(released):
    table = catalogue()["nrmse"].run(released("boolq", scope="all")).table
    values = table.query("metric == 'pred'").set_index(["surrogate", "target"])["value"]
    small, large = "published:" + QWENS[0], "published:" + QWENS[-1]
    assert [values[small, large], values[large, small]] == pytest.approx([0.99, 15.76], abs=5e-3)


def test_confidence_quintiles(cli, published_dir):
    models = ",".join(f"published:{name}" for name in QWENS)
    run = cli("+experiment=confidence", f"models=[{models}]", "bootstrap.resamples=20")
    table = run.table("figures/confidence.csv")
    assert list(table.columns[:4]) == ["by", "bin", "metric", "value"]
    assert set(table["by"]) == {"mean", *models.split(",")}
    mean = table.query("by == 'mean'").pivot(index="bin", columns="metric", values="value")
    assert mean["pred"].tolist() == pytest.approx([0.035, 0.183, 0.427, 0.606, 0.734], abs=5e-4)
    assert mean["attn_mean"].agg(["min", "max"]).tolist() == pytest.approx([0.955, 0.962], abs=5e-4)


def test_prompts_of_unknown_confidence_stay_out_of_the_bins(released):
    comparison = released("winogrande", (LLAMA[10:], GPT[10:]))
    odds = pd.DataFrame({name: one.log_odds for name, one in comparison.study.models.items()})
    known = odds.dropna()
    bins = known.groupby(pd.qcut(known[GPT].abs(), 5, labels=False))
    table = catalogue()["confidence"].run(comparison).table.query("by == @GPT and metric == 'pred'")
    quintiles, unknown = table.iloc[:5], table.iloc[5]
    expected = [own.corr().iloc[0, 1] ** 2 for _, own in bins]
    assert quintiles["value"].tolist() == pytest.approx(expected)
    assert quintiles["prompts"].tolist() == bins.size().tolist()
    assert (quintiles["lo"] < quintiles["value"]).all() and (
        quintiles["value"] < quintiles["hi"]
    ).all()
    assert (unknown["in_bin"], unknown["prompts"]) == (len(odds) - len(known), 0)
    assert unknown[["bin", "value"]].isna().all()


def test_medians_keep_system_only_pairs_apart(released, published_dir, capsys):
    comparison = released("boolq", scope="all")
    theirs = pd.read_csv(published_dir / "f_table.tsv", sep="\t")
    theirs = theirs.query(
        "benchmark == 'boolq' and statistic == 'pearson_r2' and metric == 'F_attr'"
    )
    local = theirs[["model_s", "model_t"]].isin([*QWENS, "llama-3.1-8b-instruct"]).any(axis=1)
    expected = {
        "attr": theirs["f_point"][~local].median(),
        "attr (system only)": theirs["f_point"][local].median(),
    }
    table = catalogue()["groups"].run(comparison).table.query("group == 'all pairs'")
    found = table.set_index("metric")["value"][list(expected)]
    assert found.to_dict() == pytest.approx(expected, abs=1e-5)
    print_results(Results(comparison, [], None))
    printed = capsys.readouterr().out
    assert re.search(rf"attr +21 +\S+ +{expected['attr']:.3f}", printed)


def test_coverage_counts_prompts_that_the_files_omit(released):
    boolq, anli = released("boolq", ("gpt-4-1",)), released("anli_r3", ("gpt-4-1",))
    assert (len(boolq.study.prompts), len(anli.study.prompts)) == (3270, 1200)
    assert boolq.scored_share("published:gpt-4-1", METRIC["pred"]) == pytest.approx(0.88, abs=0.005)
    line = released("boolq", scope="all").headline.query("surrogate == @LLAMA and target == @GPT")
    line = line.query("metric == 'pred'").iloc[0]
    assert line["coverage"] == 3046 / 3270 and line["bounded_n"] > 3046
    everything = released("boolq", scope="all")
    assert everything.coverage(METRIC["attr"], [(LLAMA, GPT)], np.array([27516])) == 1


@pytest.mark.parametrize("task", ["anli_r1", "anli_r2"])
def test_the_other_anli_rounds_read_like_the_third(task, released, published_dir, tmp_path):
    shutil.copytree(published_dir / "anli_r3", tmp_path / task)
    models = (LLAMA[10:], GPT[10:], QWENS[0])
    copied, third = released(task, models, tmp_path).table, released("anli_r3", models).table
    assert copied.query("metric == 'attr'")["value"].notna().any()
    pd.testing.assert_frame_equal(copied.drop(columns="task"), third.drop(columns="task"))


def test_word_files(released, published_dir):
    def log_odds(name):
        path = published_dir / "boolq" / "word" / f"{name[10:]}_tokens.tsv.gz"
        lines = pd.read_csv(path, sep="\t", dtype={"label": str}).fillna({"seg_idx": -1})
        mass = np.exp(lines["logprob"]).groupby(
            [lines[k] for k in ("prompt_idx", "seg_idx", "label")]
        )
        totals = np.log(mass.sum(min_count=1)).unstack()
        odds = totals["true"] - totals["false"]
        return (odds.xs(-1, level="seg_idx") - odds).drop(-1, level="seg_idx")

    both = pd.concat([log_odds(LLAMA), log_odds(GPT)], axis=1).dropna()
    for scope, rows in (("all", both), ("user", both.query("seg_idx >= 42"))):
        comparison = released("boolq", (LLAMA[10:], GPT[10:]), unit="word", scope=scope)
        expected = stats.pearsonr(rows[0], rows[1]).statistic ** 2
        assert figure(comparison, "attr", LLAMA, GPT) == (pytest.approx(expected), len(rows))


def test_the_sampled_words_are_the_released_ones(published_dir, data_dir, tmp_path):
    ablation = {"unit": "word", "scope": "all", "rules": "published", "sample": 10000}
    values = {"models": [LLAMA], "ablation": ablation, "store": str(tmp_path)}
    study = study_of(Presets().task("boolq"), **values)
    assert len(study.segments) == 10000 and study.applies(LLAMA).all()


def test_lambada(released, published_dir):
    names = ("llama3.1-70b-instruct", "llama3.3-70b-instruct")
    folder, changes = published_dir / "lambada" / "word", []
    for name in names:
        lines = pd.read_csv(folder / f"{name}_segment.tsv.gz", sep="\t", index_col=[0, 2])
        changes.append(lines["orig_completion_logprob"] - lines["ablated_completion_logprob"])
    both = pd.concat(changes, axis=1).dropna()
    comparison = released("lambada", unit="word", scope="all")
    found = figure(comparison, "attr", *(f"published:{name}" for name in names))
    assert found == (pytest.approx(both.corr().iloc[0, 1] ** 2), len(both))
    assert "released_inferred_roles" in [note.code for note in comparison.study.notes]
    gemini = comparison.table[comparison.table["target"].str.contains("gemini")]
    assert gemini["value"].isna().all() and gemini["note"].notna().all()
    assert catalogue()["heatmaps"].run(comparison).coverage.shares[GPT][0] < 0.5


def test_a_new_model_is_joined_to_the_right_sentences(cli, tiny_models, published_dir, data_dir):
    models = f"models=[{tiny_models[0]},{GPT}]"
    run = cli("+experiment=boolq_published", models, "task.limit=44", *QUICK)
    segments = run.table("segments.parquet")
    ours, theirs = (segments[segments["model"] == name] for name in (tiny_models[0], GPT))
    # Row 42 has one segment fewer in the release, so it is left unjoined.
    assert set(theirs.loc[theirs["text"].isna(), "row"]) == {42}
    both = ours.merge(theirs.dropna(subset="text"), on=["row", "role", "ordinal", "text"])
    both = both.dropna(subset="attribution_y")
    table = run.table("fidelity.csv").query("target == @GPT and statistic == 'r'")
    table = table.set_index("metric")
    assert table.loc["pred", "n"] > 35
    for metric, column in (("attr", "attribution_x"), ("cross_attn_mean", "attention_mean_x")):
        expected = both[column].corr(both["attribution_y"]), len(both)
        assert tuple(table.loc[metric, ["value", "n"]]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("ablation.rules=standard", "ablation.rules=published"),
        ("task.system=Answer.", "task.system differs"),
        ("task.template={passage}", "task.template differs"),
        ("ablation.replacement=x", "unset ablation.replacement"),
        ("task=anli_r3", "only BoolQ can be recreated"),
        ("task.labels=[false,true]", None),
        ("task.labels=[yes,no]", "Leave task.labels"),
    ],
)
def test_other_prompts_and_rules_are_refused(
    change, reason, cli, tiny_models, published_dir, data_dir
):
    models = f"models=[{tiny_models[0]},{GPT}]"
    arguments = ("+experiment=boolq_published", models, "task.limit=2", change, *QUICK)
    run = cli(*arguments, fails=reason is not None)
    if reason:
        assert reason in run.text
    else:
        # Row 0 is false, and the model says so: swapped labels turn its sign.
        assert run.table("prompts.parquet").query("model == @GPT")["log_odds"].iloc[0] > 0


@pytest.mark.parametrize("fault", ["order", "text"])
def test_other_rows_are_refused(fault, cli, tiny_models, published_dir, data_dir, tmp_path):
    rows = [json.loads(line) for line in (data_dir / "boolq.jsonl").read_text().splitlines()[:20]]
    longer = [row | {"passage": f"A title. {row['passage']}"} for row in rows]
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows[::-1] if fault == "order" else longer)))
    models = f"models=[{tiny_models[0]},{GPT}]"
    run = cli("+experiment=boolq_published", models, f"task.path={path}", fails=True)
    assert "differ from the released ones" in run.text


def test_a_gradient_that_no_released_model_has_is_named(cli, published_dir):
    run = cli("task=winogrande", f"models=[{GPT}]", "signals=[gradient]", "task.limit=5", *QUICK)
    assert "No model gives gradient" in run.text


def test_what_was_not_released_is_named(cli, published_dir, tmp_path):
    def failure(*arguments):
        return cli("task=boolq", f"models=[{GPT}]", *arguments, fails=True).text

    assert "published:gpt-4o" in failure("models=[published:gpt4o]")
    assert "No scores were released for task=race" in failure("task=race")
    assert "holds no released scores" in failure(f"published.path={tmp_path}")
    folder = tmp_path / "damaged" / "boolq" / "sentence"
    folder.mkdir(parents=True)
    for content in (b"not gzip", gzip.compress(b"a\tb\n1\t2\n")):
        (folder / "gpt-4o_segment.tsv.gz").write_bytes(content)
        assert "Fetch the release again" in failure(f"published.path={tmp_path / 'damaged'}")
