"""Each way that checkpoints lay their tensors out, and the options that are refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.families import CASES, save_case
from support.reference import TINY

from jaxfid.core.errors import JaxfidError
from jaxfid.models.decoder import weights_of
from jaxfid.models.family import read_config
from jaxfid.models.tensors import locate, tensors_in


def config_with(folder, **fields):
    (folder / "config.json").write_text(json.dumps(TINY | fields))
    return read_config(folder)


def assert_same_weights(first, second):
    """Whole, and in a shard that starts and ends inside a block of MXFP4."""
    config = read_config(Path(first))
    stored = [tensors_in([Path(folder, "model.safetensors")]) for folder in (first, second)]
    spots = [locate(stored[0], config), locate(stored[1], read_config(Path(second)))]
    for name, weight in weights_of(config).items():
        for index in ([slice(None)] * 3, [slice(1, 4), slice(5, 41), slice(3, 20)]):
            # As JAX gives them, bounds lie inside the array.
            index = [
                part if part.stop is None else slice(*part.indices(size)[:2])
                for part, size in zip(index, weight.shape, strict=False)
            ]
            found = []
            for tensors, located in zip(stored, spots, strict=True):
                axes = list(range(len(weight.shape)))
                if located[name].transposed:
                    axes[-2:] = axes[-1], axes[-2]
                shard = located[name].read(tensors, tuple(index[axis] for axis in axes))
                found.append(shard.astype(np.float32).transpose(axes))
            np.testing.assert_array_equal(*found, err_msg=name)


def test_mxfp4_gives_the_weights_that_transformers_unpacks(small_tokenizer, tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain = Path(save_case(tmp_path / "plain", "gpt_oss", small_tokenizer))
    packed, random = shutil.copytree(plain, tmp_path / "packed"), np.random.default_rng(0)
    tensors = load_file(plain / "model.safetensors")
    small = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = small.pop(name).shape
        blocks = random.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        scales = random.integers(110, 130, size=blocks.shape[:-1], dtype=np.uint8)
        small |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        unpacked = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
        tensors[name] = unpacked.float().numpy()
    assert len(small) == len(tensors) + 4
    save_file(tensors, plain / "model.safetensors")
    save_file(small, packed / "model.safetensors")
    fields = json.loads((plain / "config.json").read_text())
    config_with(packed, **fields, quantization_config={"quant_method": "mxfp4"})
    assert_same_weights(plain, packed)


def test_experts_may_be_stored_one_by_one_or_all_together(small_tokenizer, tmp_path):
    from transformers import AutoModelForCausalLM

    apart, together = save_case(tmp_path / "apart", "qwen3_moe", small_tokenizer), tmp_path / "all"
    AutoModelForCausalLM.from_pretrained(apart).save_pretrained(
        together, save_original_format=False
    )
    counts = [len(load_file(Path(one, "model.safetensors"))) for one in (apart, together)]
    assert counts[0] > counts[1]
    assert_same_weights(apart, together)


@pytest.mark.parametrize(
    ("model_type", "fields", "named"),
    [
        ("falcon", {}, "model_type 'falcon'"),
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "mxfp4"}}, "quantization_config"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3}, "no attention layer"),
        ("gemma2", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "is_causal"),
    ],
)
def test_a_refusal_names_its_cause_and_points_to_transformers(model_type, fields, named, tmp_path):
    with pytest.raises(JaxfidError, match=f"{named}.*hf:ID"):
        config_with(tmp_path, model_type=model_type, **fields)


@pytest.mark.parametrize("model_type", ["gemma4", "gemma4_unified"])
def test_the_idle_fields_of_gemma_4s_released_configs(model_type, tmp_path):
    text = TINY | CASES["gemma4_text"] | {"enable_moe_block": False}
    text |= dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size"))
    text |= {"model_type": f"{model_type}_text", "vocab_size_per_layer_input": 262144}
    whole = {"model_type": model_type, "text_config": text, "vision_soft_tokens_per_image": 280}
    (tmp_path / "config.json").write_text(json.dumps(whole | {"eoa_token_id": 7}))
    kinds = read_config(tmp_path).attentions
    assert [(one.kv_heads, one.head_size) for one in kinds] == [(2, 8), (1, 16)]


@pytest.mark.parametrize(
    ("fields", "modules", "with_bias"),
    [
        ({"model_type": "qwen2"}, "gate", "query key value"),
        ({"model_type": "gemma3_text"}, "gate query_norm key_norm output_norm down_norm", ""),
    ],
)
def test_weights_keep_the_names_that_converted_checkpoints_have(
    fields, modules, with_bias, tmp_path
):
    weights = weights_of(config_with(tmp_path, **fields, tie_word_embeddings=False))
    common = "attention_norm query key value output mlp_norm up down"
    own = [f"{module}.weight" for module in f"{common} {modules}".split()]
    own += [f"{module}.bias" for module in with_bias.split()]
    ends = {"embedding", "unembedding", "final_norm.weight"}
    assert weights.keys() == ends | {f"blocks.{at}.{name}" for at in range(3) for name in own}
