"""Checkpoints that must be refused by name, before any work."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file


@pytest.fixture
def folder(tiny_models, tmp_path):
    return shutil.copytree(tiny_models[0], tmp_path / "model")


def set_fields(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def refusal(cli, folder):
    outcome = cli(f"models=[{folder}]", "task.limit=1", fails=True)
    assert not list(outcome.out.parent.glob("outputs/store/scores/*/*.parquet"))
    cli(f"models=[{folder}]", "task.limit=1", "command=check", fails=True)
    return outcome.text


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}}, "yarn"),
        ({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rotary"),
        ({"residual_multiplier": 0.2}, "residual_multiplier"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_act": "mish"}, "mish"),
        ({"model_type": "falcon"}, "falcon"),
        ({"auto_map": {"AutoConfig": "own.Config"}}, "remote code"),
        ({"intermediate_size": 64}, "has the shape"),
        ({"num_hidden_layers": 4}, "lacks the tensor layers.3"),
        ({"num_hidden_layers": 2}, "model.layers.2"),
        ({"tie_word_embeddings": True}, "differs from the embedding"),
        ({"sliding_window": 8}, "sliding_window"),
    ],
)
def test_a_config_that_changes_the_maths(cli, folder, fields, named):
    set_fields(folder, **fields)
    assert named in refusal(cli, folder)


def test_an_unknown_tensor(cli, folder):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"model.layers.0.mlp.lora_A": np.zeros(2, np.float32)}, path)
    assert "lora_A" in refusal(cli, folder)


def test_only_pickles(cli, folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "Pickled" in refusal(cli, folder)


def test_a_cut_off_download(cli, folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:100_000])
    assert "model.safetensors is damaged" in refusal(cli, folder)


def test_no_tokenizer(cli, folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    assert "tokenizer" in refusal(cli, folder)


def test_a_model_too_large_is_refused_before_its_weights_are_needed(cli, folder):
    set_fields(folder, hidden_size=65536, intermediate_size=262144, num_hidden_layers=100)
    (folder / "model.safetensors").unlink()
    assert "mesh.model" in refusal(cli, folder)


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("name", "offline", "fix"),
    [("own/gated", "0", "licence"), ("own/absent", "0", "spelling"), ("own/any", "1", "network")],
)
def test_the_hubs_refusals(name, offline, fix, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_TOKEN": "dummy"}
        variables |= {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": offline}
        done = subprocess.run(
            [sys.executable, "-m", "jaxfid", f"models=[{name}]"],
            env=os.environ | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        hub.shutdown()
    assert done.returncode == 1
    assert name in done.stderr
    assert fix in done.stderr
    assert len(done.stderr.splitlines()) <= 2
