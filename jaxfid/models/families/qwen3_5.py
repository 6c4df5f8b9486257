"""Qwen3.5: three recurrent layers to each of gated attention, with dense MLPs or experts."""

from dataclasses import replace

from jaxfid.models.architecture import DecoderConfig, DeltaRule, Experts, Layer, Mixer, Mlp
from jaxfid.models.families import llama, qwen_moe
from jaxfid.models.family import Family, Fields, Names, Stored, read_activation, require

_CONVOLVED = ("query", "key", "value")

NAMES: Names = {
    **qwen_moe.NAMES,
    **dict.fromkeys(("query", "output_gate"), Stored("self_attn.q_proj", interleaved=True)),
    **{f"delta.{part}": "linear_attn.in_proj_qkv" for part in _CONVOLVED},
    **{f"delta.{part}_filter": "linear_attn.conv1d" for part in _CONVOLVED},
    "delta.rate": "linear_attn.in_proj_b",
    "delta.step": "linear_attn.in_proj_a",
    "delta.step_bias": "linear_attn.dt_bias",
    "delta.log_speed": "linear_attn.A_log",
    "delta.gate": "linear_attn.in_proj_z",
    "delta.norm": "linear_attn.norm",
    "delta.output": "linear_attn.out_proj",
    **{f"shared.{part}": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "shared_gate": "mlp.shared_expert_gate",
}

#: In the released configs. transformers does not read them, and builds what these values say.
_ASSUMED = {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []}
#: These concern precision, images, or the head that drafts tokens.
_IDLE = {
    "mamba_ssm_dtype",
    "language_model_only",
    "mtp_num_hidden_layers",
    "mtp_use_dedicated_embeddings",
}


def _mixer(fields: Fields, layer_type: str) -> Mixer:
    if layer_type != "linear_attention":
        return replace(llama.attention(fields, layer_type), qk_norm="head", gated=True)
    return DeltaRule(
        key_heads=fields["linear_num_key_heads"],
        value_heads=fields["linear_num_value_heads"],
        key_size=fields["linear_key_head_dim"],
        value_size=fields["linear_value_head_dim"],
        taps=fields["linear_conv_kernel_dim"],
        activation=read_activation(fields["hidden_act"]),
    )


def _mlp(fields: Fields) -> Mlp:
    if "num_experts" not in fields:
        return llama.dense(fields)
    return Experts(
        llama.dense(fields, "moe_intermediate_size"),
        count=fields["num_experts"],
        active=fields["num_experts_per_tok"],
        shared=llama.dense(fields, "shared_expert_intermediate_size"),
    )


def architecture(fields: Fields) -> DecoderConfig:
    require(fields, _ASSUMED)
    # An image's tokens have three positions. For text, all three are the same.
    rope = {k: v for k, v in fields["rope_parameters"].items() if not k.startswith("mrope_")}
    fields = fields | {"rope_parameters": rope}
    layers = [Layer(_mixer(fields, kind), _mlp(fields)) for kind in fields["layer_types"]]
    return replace(llama.around(fields, layers), gain_offset=1.0)


_ACCEPTS = frozenset({"partial_rotary_factor", "full_attention_interval", *_ASSUMED, *_IDLE})

FAMILIES = [
    Family(name, (name, f"{name}_text"), architecture, NAMES, _ACCEPTS, unused=r"^mtp\.")
    for name in ("qwen3_5", "qwen3_5_moe")
]
