"""Greedy replies against transformers' `generate`, which runs each prompt on its own."""

import json
import os
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from support.vocabularies import save_tokenizer

from jaxfid import Prompt
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import MeshSettings, Settings
from jaxfid.engine import generation
from jaxfid.engine.engine import Engine
from jaxfid.engine.tree import Geometry
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.models.family import read_config
from jaxfid.models.loading import load_decoder
from jaxfid.runtime.devices import make_mesh
from jaxfid.scorers.local.scorer import LocalScorer

pytestmark = pytest.mark.slow

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
SHAPE |= {"num_hidden_layers": 2, "num_key_value_heads": 2, "max_position_embeddings": 200}
WINDOWED = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": SHAPE,
    "gemma3_text": SHAPE | WINDOWED | {"head_dim": 8, "tie_word_embeddings": False},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 200},
}
VOCABULARY = 300
ENDS = list(range(3, 30))
_RANDOM = np.random.default_rng(0)
#: More than one batch, of two capacities; from a lone token to several stretches.
PROMPTS = [_RANDOM.integers(30, VOCABULARY, n) for n in (5, 150, 1, 65, 64, 2, 129, 33, 90, 7)]
LIMITS = [12, 12, 12, 1, 12, 12, 5, 12, 12, 12]


def saved(folder, family):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, **FAMILIES[family]
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += torch.randn_like(weight) * 0.3
    model.save_pretrained(folder)
    return model


def loaded(folder, mesh):
    return load_decoder(Checkpoint(str(folder)), read_config(folder), "float32", mesh)


def scorer_of(folder, template="auto"):
    return LocalScorer(ModelSettings(str(folder), template=template), Settings(), None)


def engine_of(decoder, mesh):
    return Engine(decoder, mesh, "float32", Geometry(32, 32, 32, 32))


def reply_of(model, prompt, limit, ends):
    import torch

    tokens = torch.tensor([list(prompt)])
    options = {"do_sample": False, "eos_token_id": ends, "pad_token_id": 0}
    whole = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=limit, **options
    )
    return [token for token in whole[0, len(prompt) :].tolist() if token not in ends]


def replies_of(model):
    return [reply_of(model, *pair, ENDS) for pair in zip(PROMPTS, LIMITS, strict=True)]


@pytest.fixture(scope="module")
def mesh():
    return make_mesh(MeshSettings())


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = save_tokenizer(tmp_path_factory.mktemp("llama"), "byte-level")
    return folder, saved(folder, "llama")


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2"])
def test_replies_are_those_of_transformers(family, mesh, tmp_path):
    expected = replies_of(saved(tmp_path, family))
    found = generation.greedy(engine_of(loaded(tmp_path, mesh), mesh), PROMPTS, LIMITS, ENDS)
    assert list(found) == expected
    assert {len(one) == limit for one, limit in zip(expected, LIMITS, strict=True)} == {True, False}
    assert len({token for reply in expected for token in reply}) > 10  # No mere loop.


ON_A_MESH = """
import pickle, sys
from jaxfid.config.settings import MeshSettings
from jaxfid.runtime.devices import make_mesh
from jaxfid.engine.engine import Engine
from jaxfid.engine.generation import greedy
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.models.loading import load_decoder
folder, config, *work = pickle.load(sys.stdin.buffer)
mesh = make_mesh(MeshSettings(data=2, model=2))
decoder = load_decoder(Checkpoint(folder), config, "float32", mesh)
print(list(greedy(Engine(decoder, mesh, "float32", None), *work)))
"""


def test_a_mesh_gives_the_same_replies(llama):
    folder, model = llama
    child = subprocess.run(
        [sys.executable, "-c", ON_A_MESH],
        input=pickle.dumps((str(folder), read_config(folder), PROMPTS, LIMITS, ENDS)),
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"},
        capture_output=True,
        timeout=600,
    )
    assert child.returncode == 0, child.stderr.decode()
    assert json.loads(child.stdout) == replies_of(model)


def test_each_conversation_gets_its_text_or_its_reason(llama, mesh):
    folder, model = llama
    scorer = scorer_of(folder, "raw")
    encoder, decoder = scorer.encoder, loaded(folder, mesh)
    broken = int(encoder.encode_text("~")[0])
    decoder.ends.embedding[...] = decoder.ends.embedding[...].at[broken].set(np.nan)
    texts = ["Is it", "z" * 200, "", "a ~ b", "z" * 197]
    prompts = [Prompt(None, text) for text in texts]
    found = list(scorer.generate(prompts, 6, partial(generation.greedy, engine_of(decoder, mesh))))
    assert [one.status for one in found] == ["ok", "too_long", "unanswered", "unanswered", "ok"]
    for at, limit in ((0, 6), (4, 3)):
        tokens = reply_of(model, encoder.encode_text(texts[at]), limit, [2])
        assert found[at].text == encoder.tokenizer.decode(tokens).rstrip("\ufffd")
        assert found[at].cut_short


def test_end_tokens_come_from_the_files_and_the_template(model_configs, tmp_path):
    qwen = model_configs / "Qwen2.5-0.5B-Instruct"
    # As in Qwen's generation_config.json, which is not in this folder.
    assert scorer_of(qwen).end_tokens() == {151643, 151645}
    folder = save_tokenizer(tmp_path, "byte-level")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert scorer_of(folder).end_tokens() == {2, 7, 9}
    assert scorer_of(folder, "plain").end_tokens() == {7, 9}
