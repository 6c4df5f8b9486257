"""The benchmark's bookkeeping. Its speeds are not tested."""

import json
import os
import shutil
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from jaxfid.bench import baselines, overhead, timing, workloads
from jaxfid.bench.children import Baseline, Child, Query
from jaxfid.bench.synthetic import RandomScorer, Writer, write_shape
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import BenchSettings, Settings
from jaxfid.core.errors import JaxfidError
from jaxfid.models.decoder import weights_of
from jaxfid.models.sharding import count_parameters
from jaxfid.models.tensors import locate, tensors_in
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.store.store import Store

#: One shape and one chunk size for every run, so that they share their compiled programs.
SHAPE = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
BLOCK_WEIGHTS = 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 32 + 2 * 64)
RATE = 1e9
RELEASED_COLUMNS = (
    "unit method seconds ablations_per_second tree_tokens_per_second jaxfid_speedup "
    "share_of_ceiling matmul_gflops largest_difference agrees tree_tokens padding shapes "
    "compilations compile_seconds peak_memory_gb prompts ablations model task dtype device chunk"
)


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shape")
    (folder / "config.json").write_text(json.dumps(SHAPE))
    return folder


@pytest.fixture(scope="module")
def scorer(shape, tmp_path_factory):
    write_shape(str(shape), folder := tmp_path_factory.mktemp("scorer"))
    return RandomScorer(ModelSettings(str(folder), "tiny"), Settings(), None)


@pytest.fixture
def bench(cli, shape, monkeypatch):
    monkeypatch.setattr("jaxfid.bench.timing.matmul_rates", lambda *_: [RATE / 2, RATE])
    monkeypatch.setitem(workloads.DOCUMENT_TOKENS, "document_2k", 150)
    monkeypatch.setattr(workloads, "_DOCUMENTS", 3)
    monkeypatch.setattr(workloads, "_DOCUMENT_SENTENCES", 1)
    monkeypatch.setattr(Writer, "passage", lambda writer: writer.sentences(3))
    monkeypatch.setattr(workloads, "_RESPONSE_SENTENCES", 1)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    small = (f"bench.shape={shape}", "bench.repeats=1", "bench.sentence_prompts=1")
    return lambda *more, **how: cli("command=bench", *small, "engine.chunk=96", *more, **how)


@pytest.fixture
def openvino_calls(tmp_path, monkeypatch):
    """Puts the stand-in in OpenVINO's place, and gives what it has been asked so far."""
    stand_in = Path(__file__).parents[1] / "support/openvino_stand_in.py"
    python, calls = tmp_path / "python", tmp_path / "calls.jsonl"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{stand_in}" "{calls}" "$@"')
    python.chmod(0o755)
    monkeypatch.setenv("JAXFID_OPENVINO_PYTHON", str(python))
    return lambda: list(map(json.loads, calls.read_text().splitlines()))


@pytest.mark.slow
def test_openvino_gets_a_new_cache_then_originals_then_variants(bench, openvino_calls):
    table = bench(
        *("bench.workloads=[document_2k,response]", "bench.baselines=[openvino]"),
        *("bench.document_prompts=2", "bench.repeats=2"),
    ).table("bench.csv")
    assert table["method"].tolist() == ["jaxfid", "openvino", "jaxfid"]
    assert table["largest_difference"].max() < 1e-5
    export, (_, pipeline), *_ = calls = openvino_calls()
    batches = [["generate", size] for size in (1, 2, table["ablations"][0])]
    assert export[0] == "export" and calls[1:] == 2 * [["pipeline", pipeline], *batches]
    assert pipeline["INFERENCE_PRECISION_HINT"] == pipeline["KV_CACHE_PRECISION"] == "f32"
    assert pipeline["enable_prefix_caching"] and table["float32_error"].isna().all()


@pytest.mark.slow
def test_in_bfloat16_each_method_has_its_error_against_float32(bench, openvino_calls):
    only = ("bench.workloads=[document_2k]", "bench.baselines=[openvino,kv_reuse]")
    own, stand_in, other = bench(*only, "dtype=bfloat16").table("bench.csv").itertuples()
    assert openvino_calls()[1][1]["KV_CACHE_PRECISION"] == "bf16"
    for error in (own.float32_error, own.next_token_float32_error, other.float32_error):
        assert 1e-5 < error < 0.02
    assert stand_in.next_token_float32_error == stand_in.float32_error
    assert 0 < stand_in.float32_error != stand_in.largest_difference
    assert own.largest_difference == 0 and np.isnan(other.next_token_float32_error)


@pytest.mark.slow
def test_an_export_is_kept_for_each_models_weights(
    tiny_models, openvino_calls, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for folder in (*tiny_models, tiny_models[0]):
        model = LocalScorer(ModelSettings(str(folder)), Settings(), Store(tmp_path / "store"))
        with baselines.running(model, ["openvino"], 0):
            pass
    assert len(openvino_calls()) == len(list(tmp_path.glob("jaxfid/openvino/*"))) == 2


def test_openvino_needs_its_python_named(monkeypatch):
    monkeypatch.delenv("JAXFID_OPENVINO_PYTHON", raising=False)
    with pytest.raises(JaxfidError, match="JAXFID_OPENVINO_PYTHON"):
        baselines.require(["openvino"])


@pytest.mark.slow
def test_transformers_agrees_and_the_figures_add_up(bench, scorer):
    table = bench("bench.workloads=[sentence,document_2k,response]").table("bench.csv")
    assert list(table)[:23] == RELEASED_COLUMNS.split()
    assert table.groupby("workload")["method"].agg(list).to_dict() == {
        "sentence": ["jaxfid", "padded", "kv_reuse", "captum"],
        "document_2k": ["jaxfid", "kv_reuse"],
        "response": ["jaxfid", "kv_reuse"],
    }
    assert table["largest_difference"].max() < 1e-5

    sentence, document, *_ = table.query("method == 'jaxfid'").itertuples()
    assert table["jaxfid_speedup"][1] == pytest.approx(table["seconds"][1] / sentence.seconds)
    dense = 2 * BLOCK_WEIGHTS * sentence.tree_tokens
    assert sentence.share_of_ceiling == pytest.approx(dense / RATE / sentence.seconds)

    (job,) = workloads.documents("document_2k", scorer, 1).jobs
    variants = scorer.encoder.encode_many([job.prompt.edited(edit) for edit in job.variants])
    prefixes = {tuple(one[: end + 1]) for one in variants for end in range(len(one))}
    operations = 2 * BLOCK_WEIGHTS * len(prefixes) + 4 * 64 * 2 * sum(map(len, prefixes))
    assert document.share_of_ceiling == pytest.approx(operations / RATE / document.seconds)


@pytest.mark.slow
def test_each_feature_agrees_with_its_baselines(bench):
    table = bench(
        "bench.workloads=[gradients,gradients_2k,patching,generation,labels,subsets_2k]",
        "bench.sentence_prompts=2",
    ).table("bench.csv")
    assert table.groupby("workload")["method"].agg(" ".join).to_dict() == {
        "gradients": "jaxfid autograd",
        "gradients_2k": "jaxfid autograd",
        "patching": "jaxfid",
        "generation": "jaxfid generate",
        "labels": "jaxfid",
        "subsets_2k": "jaxfid kv_reuse",
    }
    assert table["largest_difference"].max() < 1e-5
    assert {*table.dropna(subset="share_of_ceiling")["workload"]} == {"labels", "subsets_2k"}


@pytest.mark.slow
def test_hf_a_shape_of_its_own_and_a_whole_command(bench, tiny_models, shape, monkeypatch):
    monkeypatch.setitem(workloads.SHAPES, "experts", str(shape))
    chosen = ("bench.workloads=[check,hf,experts]", "bench.baselines=[kv_reuse]")
    assert "no checkpoint for check" in bench(*chosen, fails=True).text
    table = bench(*chosen, "bench.shape=null", f"models=[{tiny_models[0]}]").table("bench.csv")
    assert table["workload"].tolist() == ["hf", "hf", "experts", "experts", "check"]
    assert (table["model"] == str(shape)).tolist() == [False, False, True, True, False]
    assert table["largest_difference"].max() < 1e-4
    assert table["cpu_seconds"].notna().tolist() == [False] * 4 + [True]


def test_a_timed_command_that_fails_is_quoted(tmp_path):
    with pytest.raises(JaxfidError, match=r"timed command failed: .*config\.json"):
        overhead.command("explain", [str(tmp_path)], 1)


@pytest.mark.slow
def test_a_recurrent_state_is_reused_exactly_from_the_saved_random_weights(tmp_path):
    from support.families import CASES

    from jaxfid.bench.with_transformers import Methods

    fields = SHAPE | CASES["qwen3_5_moe_text"] | {"model_type": "qwen3_5_moe_text"}
    fields["num_hidden_layers"] = len(fields["layer_types"])
    (tmp_path / "config.json").write_text(json.dumps(fields))
    (saved := tmp_path / "saved").mkdir()
    scorer = RandomScorer(ModelSettings(str(tmp_path), "tiny"), Settings(), None)
    scorer.weight = lambda name, weight: (
        np.random.default_rng(list(name.encode())).normal(0, 0.3, weight.shape).astype(np.float32)
    )
    scorer.save(saved)
    stored = tensors_in(sorted(saved.glob("*.safetensors")))
    spots = locate(stored, scorer.config)
    for name, weight in weights_of(scorer.config).items():
        values = scorer.weight(name, weight)
        values = values.swapaxes(-1, -2) if spots[name].transposed else values
        whole = (slice(None),) * values.ndim
        np.testing.assert_array_equal(spots[name].read(stored, whole), values)
    original = np.arange(3, 40)
    deleted = [np.delete(original, slice(at, at + 3)) for at in (20, 0, 1, 20, 34)]
    query, methods = (
        Query([original, *deleted], np.array([[1], [2]])),
        Methods(saved, "float32", "cpu"),
    )
    np.testing.assert_allclose(methods.kv_reuse(query), methods.padded(query), atol=1e-4)


@pytest.mark.slow
def test_llama_cpp_agrees(bench):
    if not shutil.which(os.environ.get("JAXFID_LLAMA_SERVER") or "llama-server"):
        pytest.skip("put llama-server on PATH, or set JAXFID_LLAMA_SERVER")
    table = bench("bench.workloads=[document_2k]", "bench.baselines=[llama_cpp]").table("bench.csv")
    assert table["method"].tolist() == ["jaxfid", "llama_cpp"]
    assert table["largest_difference"].max() < 5e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fits", "order"),
    [(True, "start jaxfid jaxfid other jaxfid other end"), (False, "start other other end jaxfid")],
)
def test_the_order_of_turns_and_a_baseline_that_disagrees(fits, order, bench, monkeypatch):
    turns, timed = [], timing.Passes.timed

    def wrong(queries):
        turns.extend(["other"] if len(queries[0].sequences) > 2 else [])
        return [np.ones((len(q.sequences), 1, 1)) * [-1, -9] for q in queries]

    @contextmanager
    def running(*_):
        turns.append("start")
        yield {"kv_reuse": Baseline(wrong)}
        turns.append("end")

    monkeypatch.setattr(baselines, "running", running)
    monkeypatch.setattr(baselines, "fit_beside_jaxfid", lambda *_: fits)
    monkeypatch.setattr(timing.Passes, "timed", lambda own: turns.append("jaxfid") or timed(own))
    only = ("bench.workloads=[document_2k]", "bench.baselines=[kv_reuse]", "bench.repeats=2")
    outcome = bench(*only, fails=True)
    assert " ".join(turns).startswith(order) and turns.count("jaxfid") == 3
    assert "kv_reuse differ from jaxfid's" in outcome.text
    table = outcome.table("bench.csv")
    assert table["agrees"].tolist() == [True, False] and table["interleaved"][1] == fits


@pytest.mark.slow
def test_the_host_alone_needs_no_baseline(bench, monkeypatch):
    monkeypatch.setattr(overhead, "CHUNK", 256)
    monkeypatch.setattr(baselines, "find_spec", lambda _: None)
    (line,) = (
        bench("bench.workloads=[host]", "bench.host_prompts=3").table("bench.csv").itertuples()
    )
    assert (line.prompts, line.chunk) == (3, 256) and np.isnan(line.share_of_ceiling)
    assert line.main_thread_ratio == pytest.approx(
        line.main_thread_seconds / line.tokenising_seconds
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's clocks of threads")
def test_work_in_a_thread_that_has_ended_still_counts():
    def burn():
        while time.thread_time() < 0.2:
            pass

    thread = threading.Thread(target=burn)
    spent = overhead.spent(lambda: (thread.start(), thread.join()))
    assert spent.main_thread < 0.1 < spent.python


def test_a_document_has_its_length_and_deletions_spread_evenly(scorer):
    (job,) = workloads.documents("document_2k", scorer, 1).jobs
    assert 1960 < scorer.lengths([job])[0] <= 2000
    places = np.array([edit.start + edit.end for edit in job.edits]) / 2 / len(job.prompt.user)
    np.testing.assert_allclose(places, (np.arange(8) + 0.5) / 8, atol=0.015)
    assert all(job.prompt.user[e.start : e.end].count(". ") == 1 for e in job.edits)
    with pytest.raises(JaxfidError, match=r"context of 8,000 tokens, and tiny holds 2,048"):
        workloads.documents("document_8k", scorer, 1)


def test_a_reused_prefix_stops_short_of_the_tokens_to_read():
    sequences = [[1, 2, 3, 4, 5], [1, 9, 4, 5], [1, 2, 3, 4, 5], [1, 2, 9, 4, 5]]
    query = Query(list(map(np.array, sequences)), np.zeros((2, 1), int))
    assert query.forks() == [(0, 0), (2, 3), (3, 2), (1, 1)]


def test_some_workload_must_be_chosen():
    with pytest.raises(JaxfidError, match="is empty"):
        BenchSettings(workloads=[])


def test_the_shape_of_smollm2_1_7b_has_its_published_size(tmp_path):
    write_shape("smollm2-1.7b", tmp_path)
    config = RandomScorer(ModelSettings(str(tmp_path)), Settings(), None).config
    assert count_parameters(config) == 1_711_376_384


def test_a_process_that_fails_is_quoted():
    command = ["sh", "-c", "echo 'MemoryError: no room.' >&2; echo bye >&2; exit 3"]
    with Child(command) as child:
        assert child.last_words() == "MemoryError: no room (exit code 3)"


def test_a_baseline_that_ends_is_quoted(scorer, tmp_path, monkeypatch):
    (python := tmp_path / "python").write_text("#!/bin/sh\necho 'ImportError: none' >&2; exit 1")
    python.chmod(0o755)
    monkeypatch.setenv("JAXFID_OPENVINO_PYTHON", str(python))
    with pytest.raises(JaxfidError, match=r"ImportError: none \(exit code 1\).*baselines=\[\]"):
        baselines.running(scorer, ["openvino"], 0).__enter__()
