"""A checkpoint's files are used and hashed, or refused by name before any work."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file
from support.reference import Reference
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.core import Prompt, Readout
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.tokens import PromptEncoder
from jaxfid.store.store import Store

pytestmark = pytest.mark.slow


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
        (
            {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
            "dynamic",
        ),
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


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_part_of_an_adapter_beside_the_weights(cli, folder, name):
    (folder / name).write_text("{}")
    assert "again with PEFT" in refusal(cli, folder)


def change_tensor(folder, name, change):
    tensors = load_file(folder / "model.safetensors")
    tensors[name] = change(tensors[name].copy(), tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def scorer_of(folder):
    return LocalScorer(ModelSettings(str(folder)), Settings(), Store(folder.parent / "store"))


def test_a_tied_head_that_differs_in_its_last_row_is_used_as_in_transformers(cli, folder):
    set_fields(folder, tie_word_embeddings=True)
    change_tensor(
        folder, "lm_head.weight", lambda _, all_: all_["model.embed_tokens.weight"].copy()
    )
    assert scorer_of(folder).config.tied
    change_tensor(folder, "lm_head.weight", lambda head, _: np.concatenate([head[:-1], -head[-1:]]))
    converted = cli("command=convert", f"models=[{folder}]").out / "model"
    for source in (folder, converted):
        found = scorer_of(source).engine()([[20, 30, 40]]).logits[0]
        np.testing.assert_allclose(found, Reference(folder).forward([20, 30, 40])[0], atol=1e-4)


TEMPLATE = "{% for m in messages %}Said: {{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    "name",
    [
        "additional_chat_templates/default.jinja",
        "additional_chat_templates/only.jinja",
        "chat_template.json",
        "processor_config.json",
    ],
)
def test_a_chat_template_is_used_and_hashed_wherever_it_is_saved(folder, name):
    (folder / "chat_template.jinja").unlink()
    assert scorer_of(folder).describe(Readout()).notes[0].code == "plain_format"
    (folder / name).parent.mkdir(exist_ok=True)
    prints = {scorer_of(folder).fingerprint()}
    for opening in ("A. ", "B. "):
        text = opening + TEMPLATE
        (folder / name).write_text(json.dumps({"chat_template": text}) if "json" in name else text)
        scorer = scorer_of(folder)
        assert scorer.encoder.format.render(Prompt(None, "x")).text == f"{opening}Said: x"
        prints.add(scorer.fingerprint())
    assert len(prints) == 3


def test_several_templates_and_no_default(cli, folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "additional_chat_templates").mkdir()
    for name in ("rag", "tool_use"):
        (folder / "additional_chat_templates" / f"{name}.jinja").write_text(TEMPLATE)
    assert "rag, tool_use, and none is the default" in refusal(cli, folder)


def test_mistrals_regex_is_fixed_where_transformers_asks(tmp_path):
    """It asks of old Mistral checkpoints with large vocabularies."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, "'T", "Th", "The", *(f"filler{number}" for number in range(100_000))]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("'", "T"), ("T", "h"), ("Th", "e")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"'|\w+"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    config = {"model_type": "mistral", "transformers_version": "4.43.0"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    wrong, fixed = (
        AutoTokenizer.from_pretrained(tmp_path, fix_mistral_regex=fix).encode("'The")
        for fix in (False, True)
    )
    assert PromptEncoder(tmp_path, "nemo").encode_text("'The").tolist() == fixed != wrong


def test_mistrals_tokenizer_is_the_same_where_mistral_common_is_installed(folder, monkeypatch):
    from transformers.integrations.mistral import tokenizer as mistral
    from transformers.models.auto import tokenization_auto

    set_fields(folder, model_type="mistral")
    wanted = PromptEncoder(folder, "m").encode_text("The soup.").tolist()
    (folder / "tekken.json").write_text("{}")
    monkeypatch.setattr(mistral, "is_mistral_common_available", lambda: True)
    monkeypatch.setitem(
        tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend"
    )
    assert PromptEncoder(folder, "m").encode_text("The soup.").tolist() == wanted


@pytest.mark.parametrize("tied", [False, True])
def test_a_token_that_is_not_finite_spoils_its_own_row_alone(cli, folder, tied):
    texts = [f"Row {row} is fine. So is this." for row in range(12)]
    texts[7] = "Row 7 is fine. So is zebra."
    Path("rows.json").write_text(json.dumps(texts))
    arguments = ("task=custom", "task.path=rows.json", "task.template={text}", "analyses=[]")
    arguments += ("task.labels=[yes,no]", f"models=[{folder}]")
    if tied:
        set_fields(folder, tie_word_embeddings=True)
        tensors = load_file(folder / "model.safetensors")
        del tensors["lm_head.weight"]
        save_file(tensors, folder / "model.safetensors")
    sound = cli(*arguments)
    rare = scorer_of(folder).encoder.encode_text(" zebra")[-1]
    spoil = np.where(np.arange(scorer_of(folder).config.vocabulary) == rare, np.nan, 1).astype(
        np.float32
    )[:, None]
    change_tensor(folder, "model.embed_tokens.weight", lambda table, _: table * spoil)
    broken = cli(*arguments)
    for name, column in (("prompts.parquet", "log_odds"), ("segments.parquet", "attribution")):
        before, after = (
            run.table(name).drop(columns="label_mass", errors="ignore") for run in (sound, broken)
        )
        assert after.loc[after["row"] == 7, column].isna().all()
        # With a tied table, the token's share of the probability is lost too.
        pd.testing.assert_frame_equal(*(one[one["row"] != 7] for one in (before, after)), atol=1e-3)
    assert "not finite), in rows 7." in broken.text and "api." not in broken.text


def test_a_token_with_no_embedding_is_named(cli, folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["frobnicate"])
    tokenizer.save_pretrained(folder)
    Path("rows.json").write_text(json.dumps(["Fine.", "We frobnicate. Fine."]))
    arguments = ("task=custom", "task.path=rows.json", "task.template={text}", "analyses=[]")
    run = cli(*arguments, "task.labels=[yes,no]", f"models=[{folder}]")
    assert run.table("prompts.parquet")["log_odds"].isna().tolist() == [False, True]
    assert "no embedding for the token 'frobnicate'), in rows 1" in run.text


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
        if "barred" in self.path:  # As for a token that may not read gated models.
            self.send_response(403)
        else:
            self.send_response(403 if gated else 404)
            self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("name", "offline", "fix"),
    [
        ("own/gated", "0", "licence"),
        ("own/barred", "0", "token's settings"),
        ("own/absent", "0", "spelling"),
        ("own/any", "1", "network"),
    ],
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


def test_a_template_that_the_hubs_cache_lacks_is_fetched_once(folder, monkeypatch):
    template, fetches = (folder / "chat_template.jinja").read_text(), []
    (folder / "chat_template.jinja").unlink()

    def download(name, revision, allow_patterns, tqdm_class):
        fetches.append(name)
        if name == "own/chat" and "chat_template.*" in allow_patterns:
            (folder / "chat_template.jinja").write_text(template)
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    config = str(folder / "config.json")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: config)
    for name in ("own/base", "own/base", "own/chat"):
        assert (Checkpoint(name).folder / "chat_template.jinja").exists() == (name == "own/chat")
    assert fetches == ["own/base", "own/chat"]
