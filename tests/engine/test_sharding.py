"""Meshes, hosts, Orbax and launchers give one device's numbers."""

import json
import os
import pickle
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.economy import as_for_users
from support.families import save_case
from support.forks import Fork
from support.lowering import compiled_bytes, lower
from support.parity import scorer_of
from support.reference import STORY, Reference, save_tiny, token_attention

from jaxfid.bench.synthetic import write_shape
from jaxfid.config.settings import MeshSettings
from jaxfid.core import Edit, Job, Prompt, Readout, label_totals
from jaxfid.data.segments import sentences
from jaxfid.engine.sizing import chunk_geometry, working_bytes
from jaxfid.models.family import read_config
from jaxfid.models.sharding import count_parameters
from jaxfid.runtime import devices
from jaxfid.runtime.devices import make_mesh

pytestmark = pytest.mark.slow

COMMON = (
    "task.limit=4",
    "ablation.scope=all",
    "analyses=[lens,lens_kl,cka]",
    "bootstrap.resamples=20",
)
TABLES = (
    "prompts.parquet",
    "segments.parquet",
    "figures/lens.csv",
    "figures/lens_kl.csv",
    "figures/cka.csv",
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory, small_tokenizer):
    """On three devices, the first model's heads divide evenly and the second's do not."""
    root = tmp_path_factory.mktemp("sharded")
    save = partial(save_tiny, tokenizer=small_tokenizer)
    even = save(root / "even", "qwen2", num_attention_heads=6, num_key_value_heads=3)
    return even, save(root / "uneven", "qwen3", head_dim=8, intermediate_size=100)


def named(*ids):
    return "models=[" + ",".join(f"{{id:{id},name:m{index}}}" for index, id in enumerate(ids)) + "]"


def launch(folder, devices, *arguments, script="from jaxfid.cli import main\nmain()"):
    on_devices = f"import jax\njax.config.update('jax_num_cpu_devices', {devices})\n"
    return Fork(on_devices + script, [*map(str, arguments)], folder, dict(os.environ))


def finish(*processes):
    try:
        for process in processes:
            text = process.communicate()[0]
            assert process.returncode == 0, text
    finally:
        for process in processes:
            process.kill()


def assert_same(out, single, tables=TABLES):
    for name in tables:
        found = (pd.read_parquet if name.endswith("parquet") else pd.read_csv)(out / name)
        pd.testing.assert_frame_equal(found, single.table(name), atol=1e-4, rtol=0)


def test_a_two_by_three_mesh_from_safetensors_and_from_orbax(cli, folders, tmp_path):
    single = cli(named(*folders), *COMMON)
    converted = cli("command=convert", f"models=[{folders[1]}]").out / "uneven"
    assert not list(converted.glob("*.safetensors"))
    mesh = ("mesh.data=2", "mesh.model=3", "engine.chunk=64", "store=mesh", "out=sharded")
    finish(launch(tmp_path, 6, named(folders[0], converted), *COMMON, *mesh))
    assert_same(tmp_path / "sharded", single)


ON_A_MESH = """
import faulthandler, pickle, sys
from pathlib import Path
import numpy as np
from jaxfid.engine.generation import greedy
from jaxfid.config.settings import EngineSettings, MeshSettings
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.store.store import Store

faulthandler.dump_traceback_later(600, exit=True)  # A hang then fails the test.
settings = Settings(mesh=MeshSettings(2, 2), engine=EngineSettings(96))
scorer = LocalScorer(ModelSettings(sys.argv[1]), settings, Store(Path("store")))
jobs, readout = pickle.loads(Path("work").read_bytes())
replies = greedy(scorer.engine(), [np.arange(20, 90), np.arange(3), np.arange(4)], [3] * 3, [])
Path("found").write_bytes(pickle.dumps((list(scorer.score(jobs, readout)), next(replies))))
"""


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("gpt_oss", {}),
        ("qwen3_5_moe_text", {"linear_num_key_heads": 4, "linear_num_value_heads": 8}),
    ],
)
def test_experts_sinks_and_states_on_a_two_by_two_mesh(case, changes, small_tokenizer, tmp_path):
    folder = save_case(tmp_path / "model", case, small_tokenizer, **changes)
    prompt, readout = Prompt(None, 3 * STORY), Readout(("true", "false"), rule="one_token")
    job = Job(prompt, tuple(Edit("user", *span) for span in sentences(prompt.user)))
    (tmp_path / "work").write_bytes(pickle.dumps(([job], readout)))
    finish(launch(tmp_path, 4, folder, script=ON_A_MESH))
    (scores, reply), truth = pickle.loads((tmp_path / "found").read_bytes()), Reference(folder)
    assert len(scores) == len(job.variants)
    assert reply == [truth.forward([*range(20, 90), *reply[:n]])[0].argmax() for n in range(3)]

    def forward(edit):
        return truth.forward(truth.ids(truth.text(None, prompt.edited(edit).user)))

    flow, scorer = (
        token_attention(forward(None)[2])["attention_rollout"],
        scorer_of(folder, tmp_path),
    )
    for score in scores:
        expected = truth.label_log_probs(forward(score.edit)[0], readout.labels)
        np.testing.assert_allclose(label_totals(score.values["log_probs"]), expected, atol=1e-4)
        if score.edit:
            (tokens,) = scorer.tokens_of(prompt, [score.edit])
            assert score.values["attention_rollout"] == pytest.approx(flow[tokens].sum(), rel=1e-3)


def test_two_processes_on_loopback(cli, folders, tmp_path):
    single = cli(named(*folders), *COMMON)
    cli(named(*folders), *COMMON, "task.limit=1", "store=store0")
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"distributed.coordinator=127.0.0.1:{free.getsockname()[1]}"
    hosts = [
        launch(
            tmp_path,
            2,
            *(named(*folders), *COMMON, "mesh.data=1", "mesh.model=4", "engine.chunk=128"),
            *(coordinator, "distributed.processes=2", f"distributed.process_id={host}"),
            *(f"store=store{host}", f"out=host{host}"),
        )
        for host in (0, 1)
    ]
    finish(*hosts)
    assert_same(tmp_path / "host0", single)
    assert not list((tmp_path / "store1").rglob("*.parquet"))
    assert not list((tmp_path / "host1").iterdir())


@pytest.mark.parametrize(
    ("coordinator", "bound"),
    [
        ("127.0.0.1:1234", True),
        ("[::1]:1234", True),
        ("localhost:1234", True),
        ("node7.invalid:1234", False),
    ],
)
def test_only_a_coordinator_given_by_address_is_bound_to_it(coordinator, bound):
    assert devices._bind_address(coordinator) == (coordinator if bound else None)


def test_the_collectives_of_a_layer_and_the_split_of_the_readouts(tmp_path):
    script = """
import json, pathlib, sys
from support.lowering import collectives, compiled_programs
from jaxfid.config.settings import MeshSettings
from jaxfid.runtime.devices import make_mesh
from jaxfid.engine.sizing import chunk_geometry
from jaxfid.models.family import read_config

mesh = make_mesh(MeshSettings(2, 3))
config = read_config(pathlib.Path(sys.argv[1]))
programs, _ = compiled_programs(config, chunk_geometry(1024, "cpu", mesh), mesh, 300)
print(json.dumps({name: [collectives(one), one.as_text()] for name, one in programs.items()}))
"""
    write_shape("smollm2-135m", tmp_path)
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "6"},
        cwd=Path(__file__).parents[1],
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    found = json.loads(done.stdout)
    counts, texts = ({name: own[part] for name, own in found.items()} for part in (0, 1))
    # Keys and values meet over `data`, and so do the queries of the path that is carried on.
    assert counts["attend"] == {"all-gather": 2, "all-reduce": 1}
    # Two products are summed over `model`, and the probes' residuals over `data`.
    assert counts["complete"] == {"all-reduce": 3}
    assert counts["descend"] == {"all-reduce": 2}
    resharding = {"all-to-all", "collective-permute"}
    assert [name for name, own in counts.items() if resharding & own.keys()] == []
    # Each device has a third of the vocabulary and of the last MLP, for half of the rows.
    assert "f32[16384,32]" in texts["log_probs"] and "f32[49152" not in texts["log_probs"]
    assert "f32[16384,32]" in texts["likeliest"] and "f32[49152,64]" not in texts["likeliest"]
    assert "f32[128,512]" in texts["states"] and "f32[256,1536]" not in texts["states"]


def test_a_program_is_the_same_whichever_calls_a_host_reached_it_by():
    script = """
import socket
import jax
from jaxfid.runtime import devices
from jaxfid.config.settings import DistributedSettings

with socket.create_server(("127.0.0.1", 0)) as free:
    coordinator = f"127.0.0.1:{free.getsockname()[1]}"
devices.join_cluster(DistributedSettings(coordinator=coordinator, processes=1, process_id=0))

def program():
    return jax.jit(lambda x: x + 1).lower(1).as_text(debug_info=True)

def leader():
    return program()

assert leader() == program()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_each_device_reads_only_its_own_shard(folders, tmp_path):
    script = """
import sys
from jaxfid.runtime import devices
from jaxfid.models import tensors
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.config.settings import MeshSettings
from jaxfid.models.family import read_config

sizes, read = [], tensors._read
tensors._read = lambda *a: sizes.append((part := read(*a)).size) or part
source, mesh = Checkpoint(sys.argv[1]), devices.make_mesh(MeshSettings(1, 3))
config = read_config(source.folder)
stored = tensors.tensors_in(source.weight_files())
arrays = tensors.read_safetensors(stored, config, "float32", mesh)
assert max(sizes) == arrays["embedding"].size // 3
assert all(3 * a.addressable_shards[0].data.size == a.size for a in arrays.values() if a.ndim == 2)
"""
    finish(launch(tmp_path, 3, folders[1], script=script))


def test_a_local_submitit_sweep(cli, tiny_models, tmp_path):
    # The worker composes its config anew, and must keep these labels as text too.
    (tmp_path / "mine" / "task").mkdir(parents=True)
    (tmp_path / "mine/task/own.yaml").write_text(
        "defaults: [reviews, _self_]\nlabels: [yes, no]\nanswer: null\nlabel_rule: one_token"
    )
    common = ("--config-dir=mine", "task=own", named(tiny_models[0]), "task.limit=2", "analyses=[]")
    sweep = ("hydra/launcher=submitit_local", "ablation.unit=sentence,word", "store=s", "out=swept")
    command = [sys.executable, "-m", "jaxfid", "-m", *common, *sweep]
    done = subprocess.run(command, cwd=tmp_path, env=as_for_users(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert_same(tmp_path / "swept" / "1", cli(*common, "ablation.unit=word"), TABLES[:2])


@pytest.mark.parametrize(
    ("shape", "real"),
    [("qwen2.5-7b", "Qwen2.5-7B-Instruct"), ("llama-3.1-8b", "Llama-3.1-8B-Instruct")],
)
def test_the_benchmarks_shapes_are_the_real_ones(shape, real, model_configs, tmp_path):
    write_shape(shape, tmp_path)
    assert count_parameters(read_config(tmp_path)) == count_parameters(
        read_config(model_configs / real)
    )


@pytest.mark.parametrize(("platform", "gigabytes"), [("cuda", 80), ("tpu", 32)])
@pytest.mark.parametrize(
    ("shape", "billions", "devices"),
    [
        ("qwen2.5-7b", 7.6, (1, 1)),
        ("llama-3.1-70b", 70.6, (1, 8)),
        ("qwen3-30b-a3b", 30.5, (2, 4)),
        ("qwen3.5-9b", 8.95, (2, 2)),
    ],
)
def test_large_models_lower_and_fit(shape, billions, devices, platform, gigabytes, tmp_path):
    write_shape(shape, tmp_path)
    config = read_config(tmp_path)
    # JAX lowers cuDNN's calls only for devices that are present.
    attention = "kernel" if platform == "tpu" or devices == (1, 1) else "blocks"
    lowered = lower(config, platform, devices, gigabytes * 10**9, attention=attention)
    attend = lowered.programs["attend"]
    assert (attend.platforms, attend.nr_devices) == ((platform,), devices[0] * devices[1])
    call = {"cuda": "__cudnn$fmha", "tpu": "tpu_custom_call"}[platform]
    assert (call in attend.mlir_module()) == (attention == "kernel")
    assert lowered.weight_bytes == pytest.approx(2e9 * billions / devices[1], rel=0.01)
    assert lowered.chunk >= 1024


@pytest.mark.parametrize(
    ("shape", "chunk", "length"),
    [
        ("smollm2-135m", 1024, 300),
        ("qwen2.5-7b", 8192, 900),
        ("qwen3-30b-a3b", 8192, 900),
        ("qwen3.5-9b", 4096, 2000),
    ],
)
def test_the_memory_estimate_covers_what_xla_allots(shape, chunk, length, tmp_path):
    write_shape(shape, tmp_path)
    config, mesh = read_config(tmp_path), make_mesh(MeshSettings(1, 1))
    geometry = chunk_geometry(chunk, "cpu", mesh)
    allotted = compiled_bytes(config, geometry, length)
    assert (
        allotted
        <= working_bytes(config, "float32", mesh, geometry, length, "cpu")
        <= 1.5 * allotted
    )


def test_float32_products_are_never_lowered_to_tf32(tiny_models):
    lowered = lower(read_config(Path(tiny_models[0])), "cuda", (1, 1), 10**10, 100, "float32")
    products = [
        line
        for program in lowered.programs.values()
        for line in program.mlir_module().splitlines()
        if "dot_general" in line and "stablehlo" in line
    ]
    assert len(products) > 10
    assert all("HIGHEST" in line for line in products)
