"""`make accelerator`, at its small size. Nothing here has an accelerator."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from jaxfid.bench import accelerator
from jaxfid.bench.accelerator_steps import RandomQwen, findings
from jaxfid.bench.synthetic import shape_fields
from jaxfid.config.settings import EngineSettings
from jaxfid.models.family import read_config

ROOT = Path(__file__).resolve().parents[2]

#: Of jaxfid's requirements, it leaves JAX, Flax, jaxtyping, Jinja, safetensors and tokenizers,
#: what those need themselves, and psutil, which only a CPU needs.
BARE_MACHINE = """
import sys
from importlib.machinery import PathFinder

ABSENT = '''anyascii antlr4 captum datasets filelock gguf google.genai
huggingface_hub hydra matplotlib omegaconf openai pandas pyarrow python_calamine sentencex
tenacity torch tqdm transformers'''.split()

class Bare(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in ABSENT else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = Bare
"""
WORKER = """
import os, subprocess, sys, time
from jaxfid.bench.children import serve

def findings(name, size):
    yield {"step": name}
    if name in os.environ["FAILING"].split(","):
        sys.exit("Error: no room")
    if name == "small alone":
        yield {"workload": "sentence", "share_of_ceiling": 0.4}
        yield {"child": subprocess.Popen(["sleep", "60"]).pid}
        open(os.environ["HANGING"], "w").close()
        time.sleep(60)
    if name == "small baselines":
        yield {"agrees": False}
    yield None

serve(findings)
"""


@pytest.mark.slow
def test_it_runs_on_a_bare_machine(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE_MACHINE)
    results = tmp_path / "results.json"
    options = [f"PYTHON={sys.executable}", f"OPTIONS=--small --seconds 9000 --results {results}"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        ["make", "accelerator", *options], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(results.read_text())
    steps = found["steps"]
    assert [step["status"] for step in steps.values()] == ["ok", "ok", "ok", "skipped"]
    assert found["small"] and steps["device"]["findings"][1]["backend"] == "cpu"
    assert all(0 < one["largest_difference"] < 0.01 for one in steps["parity"]["findings"])
    choice, line = steps["small alone"]["findings"]
    assert choice["attention_choice"]["name"] == line["attention"]
    assert found["share_of_matmul_rate"] == {"small": line["share_of_ceiling"]}


@pytest.mark.parametrize("step", ["device", "parity", "qwen2.5-7b alone"])
def test_a_cpu_does_not_pass_for_an_accelerator(step):
    with pytest.raises(SystemExit, match="only a CPU"):
        list(findings(step, "full"))


@pytest.fixture
def supervised(tmp_path, monkeypatch):
    """A run with a stand-in for the worker. The time is up once a step has begun to hang."""
    (tmp_path / "stand_in.py").write_text(WORKER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(accelerator, "WORKER", "stand_in")
    monkeypatch.setenv("HANGING", str(hanging := tmp_path / "hanging"))
    wait = select.select

    def until_it_hangs(pipes, *_):
        while not any(ready := wait(pipes, [], [], 0.01)) and not hanging.exists():
            pass
        hanging.unlink(missing_ok=True)
        return ready

    def run(failing, seconds=450):
        monkeypatch.setenv("FAILING", failing)
        assert not accelerator.run(tmp_path / "out/results.json", seconds, small=True)
        return json.loads((tmp_path / "out/results.json").read_text())

    monkeypatch.setattr(select, "select", until_it_hangs)
    return run


def test_results_outlive_a_failure_and_a_hang(supervised):
    found = supervised("parity")
    _, parity, alone, baselines = found["steps"].values()
    assert parity["reason"] == "Error: no room (exit code 1)"
    assert parity["findings"] == [{"step": "parity"}]
    assert (alone["status"], baselines["status"]) == ("out of time", "failed")
    assert found["share_of_matmul_rate"] == {"small": 0.4} and not found["passed"]
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(alone["findings"][-1]["child"])
        assert child.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([child], 5)[1]


@pytest.mark.parametrize(("seconds", "first"), [(450, "failed"), (0, "not run")])
def test_nothing_runs_without_a_device_or_time(seconds, first, supervised):
    found = supervised("device", seconds)
    assert [step["status"] for step in found["steps"].values()] == [first, *["not run"] * 3]
    assert found["share_of_matmul_rate"] == {"small": None}


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["qwen2.5-0.5b", "qwen2.5-7b"])
def test_its_shapes_are_read_as_transformers_reads_them(shape, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    scorer = RandomQwen(shape, shape_fields(shape), "bfloat16", EngineSettings())
    assert scorer.config == read_config(Path(scorer.model.id))
