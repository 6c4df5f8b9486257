"""LoRAs that PEFT made, against PEFT's own unmerged output."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.reference import save_tiny

from jaxfid import JaxfidError, Prompt, Readout, TransformersScorer
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import EngineSettings, Settings
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.models.family import read_config
from jaxfid.models.lora import merged
from jaxfid.models.tensors import tensors_in
from jaxfid.scorers.hf.scorer import HfScorer
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.store.store import Store

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

PROMPT = Prompt(None, "The soup was cold, and so we left. frobnicate")
TABLES = ["embed_tokens", "lm_head"]
PATTERNS = {
    "rank_pattern": {"layers.1.self_attn.q_proj": 2, "_proj": 7, "down_proj": 5},
    "alpha_pattern": {r"^model\.layers\.0\..*": 3, "v_proj": 40},
}
#: The base, PEFT's options, and whether a token is added first.
CASES = {
    "patterns and rsLoRA": ("untied", {"use_rslora": True, **PATTERNS}, False),
    "DoRA": ("untied", {"use_dora": True, "target_modules": ["k_proj", "up_proj", *TABLES]}, False),
    "saved modules": ("untied", {"modules_to_save": [*TABLES, "norm", "layers.0.mlp"]}, True),
    "tied, LoRA on the embedding": ("tied", {"target_modules": TABLES[:1]}, True),
    "tied, LoRA on the head": ("tied", {"target_modules": TABLES[1:]}, False),
    "tied, one LoRA": ("tied", {"target_modules": TABLES, "ensure_weight_tying": True}, False),
    "tied, saved embedding": ("tied", {"modules_to_save": TABLES[:1]}, True),
    "tied, saved head": ("tied", {"modules_to_save": TABLES[1:]}, False),
    "tied, one copy": ("tied", {"modules_to_save": TABLES[:1], "ensure_weight_tying": True}, False),
    "tied, added token": ("tied", {}, True),
    "GPT-2, DoRA": ("gpt2", {"use_dora": True, "bias": "all"}, False),
    "GPT-2, a bias": ("gpt2", {"lora_bias": True, "target_modules": ["c_attn", "c_proj"]}, False),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory, tiny_models, small_tokenizer):
    root = tmp_path_factory.mktemp("bases")
    return {
        "untied": tiny_models[0],
        "tied": save_tiny(root / "tied", tokenizer=small_tokenizer, tie_word_embeddings=True),
        "gpt2": save_tiny(root / "gpt2", "gpt2", tokenizer=small_tokenizer, n_layer=1),
    }


def trained(base, folder, options=None, adds_token=False, kind="LoraConfig"):
    """Saves an adapter whose every trainable weight has moved, and gives PEFT's model."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if adds_token:
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(["frobnicate"])
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} if "Lora" in kind else {}
    config = getattr(peft, kind)(task_type="CAUSAL_LM", **usual | (options or {}))
    model = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder)
    return model


def scorer_of(model, tmp_path, **entry):
    kind = HfScorer if str(model).startswith("hf:") else LocalScorer
    settings = Settings(engine=EngineSettings(448))
    return kind(ModelSettings(str(model), **entry), settings, Store(tmp_path / "store"))


def assert_equals_peft(scorer, model):
    import torch

    tokens = scorer.encoder.encode(PROMPT).tokens
    with torch.no_grad():
        wanted = model(input_ids=torch.tensor(tokens[None]).long()).logits[0, -1].numpy()
        with model.disable_adapter():
            without = model(input_ids=torch.tensor(tokens[None]).long()).logits[0, -1].numpy()
    assert np.abs(wanted - without).max() > 0.1
    np.testing.assert_allclose(scorer.ablate(PROMPT, []).logits[0], wanted, atol=1e-4, rtol=0)
    return tokens


@pytest.mark.parametrize("case", CASES)
def test_a_merged_lora_equals_pefts_output(case, bases, tmp_path):
    base, options, adds_token = CASES[case]
    model = trained(bases[base], tmp_path / "lora", options, adds_token)
    scorer = scorer_of(tmp_path / "lora", tmp_path)
    tokens = assert_equals_peft(scorer, model)
    assert (tokens.max() >= read_config(Path(bases[base])).vocabulary) == adds_token
    if case in ("tied, added token", "tied, one copy"):
        assert scorer.config.tied


def test_any_shard_of_a_merged_tensor_is_that_part_of_the_whole(bases, tmp_path):
    for name in ("untied", "gpt2"):
        trained(bases[name], tmp_path / name, {"use_dora": True})
        checkpoint = Checkpoint(str(tmp_path / name))
        base = tensors_in(checkpoint.weight_files())
        tensors = merged(base, checkpoint.adapter, read_config(checkpoint.folder))
        changed = [one for key, one in tensors.items() if one != base.get(key, one)]
        assert len(changed) == {"untied": 21, "gpt2": 4}[name]
        for tensor in changed:
            part = (slice(3, 20), slice(11, 17))
            whole = tensor.read(tuple(slice(0, size) for size in tensor.shape))
            np.testing.assert_allclose(tensor.read(part), whole[part], atol=1e-6)


@pytest.fixture(scope="module")
def made(bases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return folder, trained(bases["untied"], folder)


@pytest.fixture
def lora(made, tmp_path):
    return shutil.copytree(made[0], tmp_path / "lora")


def set_fields(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("prefix", ["", "hf:"])
def test_the_base_may_be_named_given_or_lie_beside(prefix, bases, made, lora, tmp_path):
    assert_equals_peft(scorer_of(f"{prefix}{lora}", tmp_path), made[1])
    set_fields(lora / "adapter_config.json", base_model_name_or_path="/moved/away")
    with pytest.raises(JaxfidError, match=r"names /moved/away as its base.*id:BASE"):
        scorer_of(f"{prefix}{lora}", tmp_path).fingerprint()
    given = scorer_of(prefix + bases["untied"], tmp_path, adapter=str(lora))
    assert given.name == str(lora)
    assert_equals_peft(given, made[1])
    shutil.copytree(bases["untied"], lora, dirs_exist_ok=True)
    assert_equals_peft(beside := scorer_of(f"{prefix}{lora}", tmp_path), made[1])
    assert beside.describe(Readout()).notes[0].code == "adapter_beside_weights"


def test_an_adapter_on_the_hub_is_fetched_with_its_tokenizer(made, lora, tmp_path, monkeypatch):
    import huggingface_hub
    from huggingface_hub.utils import filter_repo_objects

    def download(name, revision, allow_patterns, tqdm_class):
        assert name == "own/lora" and revision in ("v2", "commit")
        (folder := tmp_path / "commit").mkdir(exist_ok=True)
        names = [path.name for path in lora.iterdir()]
        for own in filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(lora / own, folder)
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for path in Path(made[1].config.name_or_path).glob("tokenizer*"):
        shutil.copy(path, lora)
    (lora / "chat_template.jinja").write_text("Tuned: {{ messages[-1].content }}")
    scorer = scorer_of("own/lora", tmp_path, revision="v2")
    assert scorer.encoder.format.render(PROMPT).text.startswith("Tuned: ")
    assert_equals_peft(scorer, made[1])


def test_every_file_and_setting_is_hashed(bases, lora, tmp_path):
    def fingerprint(model=lora, **entry):
        return scorer_of(model, tmp_path, **entry).fingerprint()

    prints = [fingerprint(bases["untied"]), fingerprint(), fingerprint(dtype="bfloat16")]
    assert fingerprint(bases["untied"], adapter=str(lora)) == prints[1]
    set_fields(lora / "adapter_config.json", lora_alpha=7)
    prints.append(fingerprint())
    path = lora / "adapter_model.safetensors"
    save_file({name: 2 * one for name, one in load_file(path).items()}, path)
    prints += [fingerprint(), fingerprint(tokenizer=bases["gpt2"])]
    assert len(set(prints)) == len(prints)


def test_a_checkpoint_from_a_training_tool_with_no_tokenizer(bases, tmp_path):
    folder = shutil.copytree(
        bases["untied"], tmp_path / "bare", ignore=shutil.ignore_patterns("tok*", "chat*")
    )
    added = {"model_name": "unsloth/x", "unsloth_fixed": True, "unsloth_version": "2026.1"}
    set_fields(folder / "config.json", hidden_dropout=0.1, **added)
    scorers = (
        scorer_of(folder, tmp_path, tokenizer=bases["tied"]),
        scorer_of(bases["untied"], tmp_path),
    )
    np.testing.assert_array_equal(*(one.ablate(PROMPT, []).logits for one in scorers))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights=.*hf:ID"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"target_parameters": ["experts"]}, "target_parameters"),
        ({"next_years_option": 1}, "next_years_option"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"use_dora": True}, "lacks part of"),
        ({"r": 5}, "LoRA of rank 5"),
    ],
)
def test_what_is_not_merged_is_refused_by_name(lora, tmp_path, fields, named):
    set_fields(lora / "adapter_config.json", **fields)
    with pytest.raises(JaxfidError, match=named):
        scorer_of(lora, tmp_path).check_tensors()


def test_a_quantised_base_points_to_the_original(bases, lora, tmp_path):
    base = shutil.copytree(bases["untied"], tmp_path / "4bit")
    set_fields(base / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    set_fields(lora / "adapter_config.json", base_model_name_or_path=str(base))
    with pytest.raises(JaxfidError, match=r"4bit as its base.*hf:ID.*id:BASE"):
        scorer_of(lora, tmp_path).check_tensors()


def test_a_lora_on_a_vision_tower_plays_no_part(made, lora, tmp_path):
    path, module = lora / "adapter_model.safetensors", "base_model.model.model.vision_tower.fc1"
    more = {f"{module}.lora_{part}.weight": np.ones((4, 4), np.float32) for part in "AB"}
    save_file(load_file(path) | more, path)
    assert_equals_peft(scorer_of(lora, tmp_path), made[1])


def test_transformers_is_not_left_to_find_a_pickled_adapter(bases, lora, tmp_path):
    shutil.copytree(bases["untied"], lora, dirs_exist_ok=True)
    (lora / "adapter_model.safetensors").rename(lora / "adapter_model.bin")
    with pytest.raises(JaxfidError, match="Pickled"):
        scorer_of(f"hf:{lora}", tmp_path).load()


def test_a_wrong_base_and_a_lone_template_are_refused(tiny_models, lora, tmp_path):
    with pytest.raises(JaxfidError, match=r"the base has no layers\.2"):
        scorer_of(tiny_models[1], tmp_path, adapter=str(lora)).check_tensors()
    with pytest.raises(JaxfidError, match="unexpected adapter keys"):
        scorer_of(f"hf:{tiny_models[1]}", tmp_path, adapter=str(lora)).load()
    (lora / "chat_template.jinja").write_text("x")
    with pytest.raises(JaxfidError, match="and no vocabulary"):
        scorer_of(lora, tmp_path).fingerprint()


@pytest.mark.parametrize(
    ("kind", "options", "adds_token"),
    [
        ("IA3Config", {}, False),
        ("LoraConfig", {"init_lora_weights": "pissa"}, False),
        ("LoraConfig", {"layer_replication": [[0, 2], [1, 3]]}, False),
        ("LoraConfig", {"target_modules": [], "target_parameters": ["up_proj.weight"]}, False),
        ("LoraConfig", {"trainable_token_indices": [2, 3], "target_modules": ["q_proj"]}, True),
    ],
)
def test_transformers_runs_what_is_refused(kind, options, adds_token, bases, tmp_path):
    model = trained(bases["untied"], tmp_path / "own", options, adds_token, kind)
    with pytest.raises(JaxfidError, match="hf:ID"):
        scorer_of(tmp_path / "own", tmp_path).check_tensors()
    assert_equals_peft(scorer_of(f"hf:{tmp_path / 'own'}", tmp_path), model)


def test_virtual_tokens_are_refused(bases, tmp_path):
    model = trained(bases["untied"], tmp_path, {"num_virtual_tokens": 2}, kind="PromptTuningConfig")
    for attempt in (scorer_of(f"hf:{tmp_path}", tmp_path).load, lambda: TransformersScorer(model)):
        with pytest.raises(JaxfidError, match="virtual tokens"):
            attempt()


def test_a_head_with_a_lora_gives_transformers_the_same_direction(bases, tmp_path):
    trained(bases["untied"], tmp_path / "own", {"target_modules": ["lm_head"]})
    scorers = (scorer_of(f"{prefix}{tmp_path / 'own'}", tmp_path) for prefix in ("", "hf:"))
    np.testing.assert_allclose(*(one.unembedding_rows(np.arange(9)) for one in scorers), atol=1e-5)


def test_a_converted_adapter_keeps_its_tokens(cli, bases, tmp_path):
    model = trained(bases["tied"], tmp_path / "own", *CASES["tied, saved embedding"][1:])
    converted = cli("command=convert", f"models=[{tmp_path / 'own'}]").out / "own"
    assert_equals_peft(scorer_of(converted, tmp_path), model)
