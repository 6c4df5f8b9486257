"""What a rerun does not do again, and when it must."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import made_up
from support.vocabularies import save_tokenizer

import jaxfid
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.models.family import read_config
from jaxfid.runtime import remembered as module
from jaxfid.runtime.remembered import remembered
from jaxfid.scorers.local.tokenizer import load_tokenizer, read_tokenizer


@pytest.fixture
def double():
    def double(values):
        double.calls += 1
        return 2 * values

    double.calls = 0
    return double


def test_the_key_holds_the_function_its_arguments_its_files_and_the_code(
    double, tmp_path, monkeypatch
):
    (file := tmp_path / "file").write_text("a")

    def calls_after(values):
        np.testing.assert_array_equal(remembered(double, values, files=[file]), 2 * values)
        return double.calls

    assert [calls_after(np.ones(9999)), calls_after(np.ones(9999))] == [1, 1]
    assert calls_after(np.where(np.arange(9999) == 5000, 1 + 1e-15, 1)) == 2
    file.write_text("b")
    assert calls_after(np.ones(9999)) == 3
    monkeypatch.setattr(module, "_CODE", "later")
    assert calls_after(np.ones(9999)) == 4
    assert remembered(len, np.ones(9999), files=[file]) == 9999


def test_a_file_that_is_cut_or_changed_anywhere_gives_the_right_result(double):
    remembered(double, 21)
    (path,) = module.folder().iterdir()
    whole = path.read_bytes()
    for at, byte in enumerate(whole):
        for damaged in (whole[:at], whole[:at] + bytes([byte ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert remembered(double, 21) == 42
    calls = double.calls
    assert (remembered(double, 21), double.calls) == (42, calls)


def test_a_cache_that_cannot_be_written_costs_only_time(double, monkeypatch):
    monkeypatch.setattr(module, "folder", lambda: Path(os.devnull, "remembered"))
    assert [remembered(double, 1), remembered(double, 1), double.calls] == [2, 2, 2]


def test_what_was_used_longest_ago_is_forgotten(double, monkeypatch):
    monkeypatch.setattr(module, "_MOST_BYTES", 2 * module._LEAST_SIZE)
    for value in (1, 2, 1, 3, 1):
        remembered(double, value)
        for path in module.folder().iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert (double.calls, len([*module.folder().iterdir()])) == (3, 2)


def test_an_edited_config_or_template_is_read_again(tmp_path):
    save_tokenizer(tmp_path, "byte-level")
    for layers in (1, 2):
        config = {"model_type": "llama", "num_hidden_layers": layers}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert len(read_config(tmp_path).layers) == layers
    for template in ("first", "other"):
        (tmp_path / "chat_template.jinja").write_text(template)
        assert read_tokenizer(tmp_path, "made").chat_template == template


@pytest.mark.slow
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentencepiece"])
def test_a_remembered_tokenizer_is_that_of_auto_tokenizer(name, split, tmp_path, monkeypatch):
    from transformers import AutoTokenizer

    source = Checkpoint(name).folder if "/" in name else save_tokenizer(tmp_path / "made", name)
    AutoTokenizer.from_pretrained(source, split_special_tokens=split).save_pretrained(tmp_path)
    expected = AutoTokenizer.from_pretrained(tmp_path)
    load_tokenizer(tmp_path, name)
    read_tokenizer(tmp_path, name)
    monkeypatch.delattr(AutoTokenizer, "from_pretrained")
    found = load_tokenizer(tmp_path, name)
    assert type(found) is type(expected)
    assert found.backend_tokenizer.to_str() == expected.backend_tokenizer.to_str()
    text = "Is it  42?\n\n7 é <s><|im_end|>"
    assert found.backend_tokenizer.encode(text).ids == expected.encode(text)
    assert read_tokenizer(tmp_path, name).backend.encode(text).ids == expected.encode(text)
    chat = [{"role": "user", "content": text}]
    assert found.apply_chat_template(chat) == expected.apply_chat_template(chat)


def test_a_second_audit_fits_and_draws_nothing_and_writes_the_same(tmp_path, monkeypatch):
    def written(name):
        jaxfid.audit(
            [made_up.model("candidate", 0.8)],
            made_up.rows(32),
            target=made_up.model("target"),
            labels=made_up.LABELS,
            analyses=["heatmaps"],
            store=tmp_path / "store",
            out=tmp_path / name,
            settings={"ablation.method": "subsets", "bootstrap.resamples": 20},
        )
        patterns = ("figures/*", "stand_in.*", "*.parquet")
        paths = [path for one in patterns for path in (tmp_path / name).glob(one)]
        return {path.name: path.read_bytes() for path in paths}

    first = written("first")
    assert {"heatmaps.png", "stand_in.json", "segments.parquet"} <= first.keys()
    for slow in (
        "data.variants.sparse_fit",
        "auditing.stand_in.fit._solved",
        "report.plots.drawing.render",
    ):
        monkeypatch.delattr(f"jaxfid.{slow}")
    assert written("second") == first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "spared"),
    [
        ("check", {"transformers"}),
        ("run", {"transformers", "jax", "matplotlib", "sklearn", "scipy"}),
    ],
)
def test_a_repeated_command_waits_for_no_needless_import(command, spared, tiny_models, tmp_path):
    script = "import sys; from jaxfid.cli import main; main(); print('\\n', *sys.modules)"
    models = f"models=[{','.join(map(str, tiny_models))}]"
    arguments = [f"command={command}", models, "task.limit=4", "analyses=[heatmaps]"]
    # With torch in sight, unlike other children.
    own = {"PYTHONPATH": str(Path(jaxfid.__file__).parents[1]), "HF_HUB_OFFLINE": "1"}
    environment = os.environ | own | {"XDG_CACHE_HOME": str(tmp_path)}

    def imported():
        call = [sys.executable, "-c", script, *arguments]
        done = subprocess.run(call, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return set(done.stdout.splitlines()[-1].split())

    assert imported() & spared
    assert not imported() & spared
