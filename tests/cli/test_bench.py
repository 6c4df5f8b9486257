"""The benchmark's bookkeeping. Its speeds are not tested."""

import json

import pytest

SMALL = ("command=bench", "bench.repeats=1", "bench.sentence_prompts=2", "bench.word_prompts=1")


@pytest.fixture(autouse=True)
def known_matmul_rate(monkeypatch):
    monkeypatch.setattr("jaxfid.cli.bench.probes.matmul_rates", lambda *_: [5e8, 1e9])


def test_a_shape_with_random_weights_agrees_with_every_baseline(cli, tiny_models):
    table = cli(*SMALL, f"bench.shape={tiny_models[0]}").table("bench.csv")
    assert table["method"].tolist() == ["jaxfid", "padded", "kv_reuse", "captum"] * 2
    assert table["largest_difference"].max() < 1e-4
    own = table.iloc[0]
    block_weights = 3 * (2 * 48 * 48 + 2 * 48 * 24 + 3 * 48 * 96 + 2 * 48)
    assert own.share_of_ceiling == pytest.approx(
        2 * block_weights * own.tree_tokens / 1e9 / own.seconds
    )
    assert table["jaxfid_speedup"][1] == pytest.approx(table["seconds"][1] / own.seconds)


def test_a_shape_runs_with_no_weights_no_network_and_no_torch(cli, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = {"model_type": "llama", "num_attention_heads": 2, "vocab_size": 64} | sizes
    (tmp_path / "config.json").write_text(json.dumps(config))
    only = (f"bench.shape={tmp_path}", "bench.baselines=[]", "bench.units=[sentence]")
    (line,) = cli(*SMALL, *only).table("bench.csv").itertuples()
    assert (line.method, line.prompts) == ("jaxfid", 2) and line.tree_tokens > 10 * line.ablations


def test_a_baseline_that_disagrees_fails_the_run(cli, tiny_models, monkeypatch):
    from jaxfid.cli.bench.with_transformers import Baselines

    padded = Baselines.padded
    monkeypatch.setattr(Baselines, "padded", lambda *a: [value + 0.01 for value in padded(*a)])
    only = ("bench.units=[sentence]", "bench.baselines=[padded,kv_reuse]")
    outcome = cli(*SMALL, f"models=[{tiny_models[0]}]", *only, fails=True)
    assert outcome.table("bench.csv")["agrees"].tolist() == [True, False, True]
