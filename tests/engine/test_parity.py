"""The engine against transformers, which runs each variant separately."""

import json

import numpy as np
import pytest
from support.parity import QUESTION, SYSTEM, assert_matches, scorer_of
from support.reference import (
    GPT2,
    SMOL,
    SMOL_360,
    STORY,
    Reference,
    reference,
    save_tiny,
)

from jaxfid.config.presets import Presets
from jaxfid.config.settings import AblationSettings
from jaxfid.core import Edit, Job, Prompt, Readout, label_totals
from jaxfid.data.plan import make_plan
from jaxfid.data.tasks import load_task, task_readout

pytestmark = pytest.mark.slow

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
GEMMA = {
    "head_dim": 16,
    "query_pre_attn_scalar": 24,
    "sliding_window": 37,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    },
}


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_real_weights(name, loaded):
    assert assert_matches(loaded[name], reference(name), 7 * STORY + QUESTION, 2) > 250


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"rope_parameters": LLAMA_3_ROPE, "max_position_embeddings": 131072}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 45, "head_dim": 12}),
        ("gemma3_text", GEMMA),
    ],
)
def test_families_from_sharded_files(family, fields, small_tokenizer, tmp_path):
    folder = save_tiny(
        tmp_path / "model", family, tokenizer=small_tokenizer, shard="50KB", **fields
    )
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 1
    assert (
        assert_matches(scorer_of(folder, tmp_path), Reference(folder), 12 * STORY + QUESTION, 5)
        > 450
    )


def test_the_text_half_of_multimodal_gemma(small_tokenizer, tmp_path):
    import torch
    import transformers
    from support.reference import TINY

    tokenizer = transformers.AutoTokenizer.from_pretrained(small_tokenizer)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    text = TINY | GEMMA | {"vocab_size": len(tokenizer), "initializer_range": 0.15}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    folder = tmp_path / "model"
    assert (
        assert_matches(scorer_of(folder, tmp_path), Reference(folder), 3 * STORY + QUESTION, 3)
        > 100
    )


def test_qwen_with_its_real_tokenizer(model_configs, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    tokenizer = model_configs / "Qwen2.5-0.5B-Instruct"
    folder = save_tiny(tmp_path / "model", "qwen2", tokenizer=tokenizer, rope_parameters=rope)
    assert (
        assert_matches(scorer_of(folder, tmp_path), Reference(folder), 12 * STORY + QUESTION, 5)
        > 450
    )


def test_llama_3_scaling_matters_at_this_length(small_tokenizer, tmp_path):
    """Guards the parity test above against passing with the scaling ignored."""
    fields = {"rope_parameters": LLAMA_3_ROPE, "max_position_embeddings": 131072}
    folder = save_tiny(tmp_path / "model", tokenizer=small_tokenizer, **fields)
    ids = Reference(folder).ids(12 * STORY)
    scaled = scorer_of(folder, tmp_path).engine()([ids]).logits
    config = json.loads((path := tmp_path / "model" / "config.json").read_text())
    path.write_text(json.dumps(config | {"rope_parameters": {"rope_theta": 500000.0}}))
    assert np.abs(scorer_of(folder, tmp_path).engine()([ids]).logits - scaled).max() > 1e-2


TASKS = ["boolq", "anli_r1", "anli_r2", "anli_r3", "winogrande", "lambada", "race"]


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return {name: scorer_of(name, tmp_path_factory.mktemp("real")) for name in (SMOL, GPT2)}


@pytest.mark.parametrize(
    ("name", "task"), [(SMOL, task) for task in TASKS] + [(GPT2, "lambada"), (GPT2, "anli_r3")]
)
def test_each_task_on_its_real_rows(name, task, loaded, data_dir):
    settings = Presets().task(task, limit=3 if task == "lambada" else 1)
    plan = make_plan(load_task(settings), AblationSettings(sample=3 if task == "lambada" else 1))
    expected, readout, scorer = reference(name), task_readout(settings), loaded[name]
    scores = list(scorer.score(plan.jobs, readout))
    assert len(scores) == len(plan.task.prompts) + len(plan.edits)
    whole_names = scorer.describe(readout).details.get("whole_names")
    if name == SMOL and readout.labels:
        assert whole_names == task.startswith("anli")
    for score in scores:
        prompt = score.prompt.edited(score.edit)
        text = expected.text(prompt.system, prompt.user, task == "lambada")
        ids = expected.ids(text)
        if task == "lambada":
            word = f" {prompt.completion}" if name == GPT2 else prompt.completion
            totals = [expected.forced(ids, expected.ids(word))]
        elif whole_names:
            totals = expected.whole_log_probs(text, readout.labels)
        else:
            logits = expected.forward(ids)[0]
            totals = expected.label_log_probs(logits, readout.stems or readout.labels)
        np.testing.assert_allclose(
            label_totals(score.values["log_probs"]), totals, atol=2.5e-4, rtol=0
        )


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_a_prompt_scores_the_same_beside_a_long_one(name, loaded):
    short, readout = (
        Job(Prompt(SYSTEM, QUESTION), (Edit("user", 0, 7),)),
        Readout(("true", "false")),
    )
    alone = list(loaded[name].score([short], readout))
    together = list(loaded[name].score([Job(Prompt(SYSTEM, 10 * STORY)), short], readout))[1:]
    for first, second in zip(alone, together, strict=True):
        for key, value in first.values.items():
            np.testing.assert_allclose(second.values[key], value, atol=1e-4, rtol=1e-5)


def test_both_default_models_know_the_default_task(loaded, tmp_path):
    settings = Presets().task("reviews", limit=16)
    plan = make_plan(load_task(settings), AblationSettings(unit="none"))
    answers = {prompt: plan.task.answers[row] for row, prompt in plan.task.prompts.items()}
    for scorer in (loaded[SMOL], scorer_of(SMOL_360, tmp_path)):
        scores = scorer.score(plan.jobs, task_readout(settings))
        chosen = {
            s.prompt: settings.labels[label_totals(s.values["log_probs"]).argmax()] for s in scores
        }
        assert sum(chosen[prompt] == answer for prompt, answer in answers.items()) >= 13
