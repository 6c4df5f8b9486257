"""Pythia, OLMo, Phi, SmolLM3, Ministral and the unified Gemma 4 against transformers.

Each config.json is written as the released ones are, with their old names and unread fields.
Windows and trained lengths are short, so that a prompt of several hundred tokens outgrows them.
"""

import json

import numpy as np
import pytest
from support.parity import QUESTION, assert_matches, scorer_of
from support.reference import STORY, TINY, Reference, save_random

from jaxfid import JaxfidError, Job, Prompt, Readout
from jaxfid.config.settings import EngineSettings
from jaxfid.models.family import read_config, read_rope

pytestmark = pytest.mark.slow

PYTHIA = "EleutherAI/pythia-70m"
SMALL = TINY | {"num_hidden_layers": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ALTERNATING = {"sliding_window": 37, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "original_max_position_embeddings": 128, "factor": 16.0}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0}
PHI_CODE = {
    "AutoConfig": "configuration_phi3.Phi3Config",
    "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM",
    "AutoTokenizer": "Xenova/gpt-4o",
}
MINISTRAL_3 = SMALL | {"model_type": "ministral3", "head_dim": 16, "sliding_window": None}
MINISTRAL_3["rope_parameters"] = YARN | {"type": "yarn", "rope_theta": 1e6, "mscale": 1.0}
MINISTRAL_3["rope_parameters"] |= {"mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
PIXTRAL = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
PIXTRAL |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}

CASES = {
    "gpt_neox": {key: value for key, value in SMALL.items() if key != "num_key_value_heads"}
    | {"num_attention_heads": 3, "rotary_pct": 0.25, "rotary_emb_base": 10000}
    | {"use_parallel_residual": True, "hidden_dropout_prob": 0, "hidden_act": "gelu_fast"},
    "olmo2": SMALL | {"rope_theta": 500000, "rope_scaling": None, "rms_norm_eps": 1e-6},
    "olmo3": SMALL
    | ALTERNATING
    | {"rope_theta": 500000, "rope_scaling": YARN | {"attention_factor": 1.2079441541679836}},
    # As Phi-4-mini.
    "phi3": SMALL
    | {"hidden_size": 64, "partial_rotary_factor": 0.75, "tie_word_embeddings": True}
    | {"auto_map": PHI_CODE, "full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False}
    | {"attention_bias": False, "mlp_bias": False, "sliding_window": 262144}
    | {"original_max_position_embeddings": 512, "rope_theta": 10000.0}
    | {
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1, 1.1, 1.3, 1.6, 2.0, 2.8],
            "long_factor": [1, 2.0, 4.0, 8.0, 16.0, 32.0],
        }
    },
    "smollm3": SMALL
    | {"no_rope_layers": [1, 0], "no_rope_layer_interval": 4, "rope_theta": 5e6}
    | {"max_window_layers": 28, "pretraining_tp": 2, "use_sliding_window": False},
    # As Gemma 4 12B.
    "gemma4_unified_text": SMALL
    | ALTERNATING
    | {"head_dim": 8, "global_head_dim": 16, "num_global_key_value_heads": 1}
    | {"attention_k_eq_v": True, "final_logit_softcapping": 3.0},
    # Ministral 8B calls itself a Mistral.
    "mistral": SMALL | ALTERNATING | {"head_dim": 12, "rope_theta": 1e8},
    "mistral3": {"text_config": MINISTRAL_3, "vision_config": PIXTRAL, "spatial_merge_size": 2},
}


def save_case(folder, case, tokenizer, **changes):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    fields = json.loads(json.dumps({"model_type": case} | CASES[case] | changes))
    fields.get("text_config", fields)["vocab_size"] = len(tokenizer)
    folder.mkdir()
    (path := folder / "config.json").write_text(json.dumps(fields))
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    vars(config).pop("auto_map", None)
    save_random(folder, transformers.AutoModelForCausalLM, config, tokenizer)
    path.write_text(json.dumps(fields))
    return folder


@pytest.mark.parametrize("case", CASES)
def test_every_ablation_of_a_long_prompt(case, small_tokenizer, tmp_path, monkeypatch):
    import transformers

    if case == "mistral3":
        multimodal = transformers.AutoModelForImageTextToText
        monkeypatch.setattr(transformers, "AutoModelForCausalLM", multimodal)
    folder = save_case(tmp_path / "model", case, small_tokenizer)
    scorer = scorer_of(folder, tmp_path, engine=EngineSettings(448))
    assert 300 < assert_matches(scorer, Reference(folder), 7 * STORY + QUESTION, 100) <= 448


def test_pythia_with_its_real_weights(tmp_path):
    """Its logits are near 1,000, where float32 rounding alone exceeds 1e-3. So both are set against
    float64, and the engine may err twice as much as transformers does in float32."""
    expected = Reference(PYTHIA)
    sequences = [expected.ids(text) for text in (8 * STORY + QUESTION, 2 * STORY + QUESTION)]
    found = scorer_of(PYTHIA, tmp_path, engine=EngineSettings(448)).engine()(sequences)
    rough = [expected.forward(ids) for ids in sequences]
    expected.model.double()
    errors = np.zeros((2, 3))
    for at, ids in enumerate(sequences):
        exact, own = expected.forward(ids), [part[at] for part in found]
        own[2] = own[2][..., : len(ids)]
        for row, parts in zip(errors, (own, (*rough[at][:2], rough[at][2][:, :, -1])), strict=True):
            pairs = zip(parts, (*exact[:2], exact[2][:, :, -1]), strict=True)
            np.maximum(row, [np.abs(one - other).max() for one, other in pairs], out=row)
    print(f"Logits, residuals and attention: jaxfid {errors[0]}, transformers {errors[1]}")
    assert len(sequences[0]) > 250
    assert (errors[0] <= 2 * errors[1]).all()


def test_a_scaling_that_transformers_would_drop_is_refused(tmp_path):
    """As early releases of transformers 5 saved a fine-tune of OLMo 3."""
    fields = SMALL | ALTERNATING | {"rope_parameters": YARN | {"rope_theta": 500000}}
    (tmp_path / "config.json").write_text(json.dumps(fields | {"model_type": "olmo3"}))
    with pytest.raises(JaxfidError, match="'yarn' for no type of layer"):
        read_config(tmp_path)


def test_longrope_refuses_the_rows_that_would_switch_it(small_tokenizer, tmp_path):
    scorer = scorer_of(save_case(tmp_path / "model", "phi3", small_tokenizer), tmp_path)
    jobs, readout = [Job(Prompt(None, 14 * STORY))], Readout(("true", "false"))
    assert not scorer.describe(readout).notes
    scorer.prepare(jobs, readout)
    (score,) = scorer.score(jobs, readout)
    assert (score.status, score.note[-9:]) == ("too_long", "holds 512")
    assert "hf:" in scorer.describe(readout).notes[0]


@pytest.mark.parametrize(
    "parameters",
    [
        {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
        {"factor": 4.0, "original_max_position_embeddings": 32768},
        {"factor": 40, "original_max_position_embeddings": 64, "mscale": 1, "mscale_all_dim": 0.7},
        {"factor": None, "original_max_position_embeddings": 8192, "beta_fast": 8, "mscale": 2},
    ],
)
def test_yarn_at_a_real_heads_size(parameters):
    from transformers import Qwen2Config
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = parameters | {"rope_type": "yarn", "rope_theta": 150000.0}
    config = Qwen2Config(rope_parameters=rope, max_position_embeddings=131072)
    frequencies, factor = ROPE_INIT_FUNCTIONS["yarn"](config)
    found = read_rope(config.to_dict())
    np.testing.assert_allclose(found.frequencies(128), frequencies, rtol=2e-6)
    assert found.attention_factor == pytest.approx(factor)
