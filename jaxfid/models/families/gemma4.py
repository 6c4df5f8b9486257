"""Gemma 4. Its small models have an embedding for each layer, and layers that share keys and
values. Its large ones use keys as values, and one has experts beside each dense MLP."""

from dataclasses import replace

from jaxfid.core.errors import JaxfidError, listed
from jaxfid.models.architecture import (
    AROUND,
    Attention,
    DecoderConfig,
    DenseAndExperts,
    Experts,
    Layer,
    LayerInputs,
)
from jaxfid.models.families import gemma, llama
from jaxfid.models.family import Family, Fields, Names, read_activation, require

NAMES: Names = {
    **gemma.NAMES,
    "scale": "layer_scalar",
    "layer_embedding": "embed_tokens_per_layer.weight",
    "layer_projection": "per_layer_model_projection",
    "layer_projection_norm": "per_layer_projection_norm",
    "input_gate": "per_layer_input_gate",
    "input_output": "per_layer_projection",
    "input_norm": "post_per_layer_input_norm",
    "dense_output_norm": "post_feedforward_layernorm_1",
    "router": "router.proj",
    "router_norm.weight": "router.scale",
    "expert_scales": "router.per_expert_scale",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts.gate.weight": "experts.gate_up_proj",
    "experts.up.weight": "experts.gate_up_proj",
    "experts.down.weight": "experts.down_proj",
    "experts_output_norm": "post_feedforward_layernorm_2",
}


def _lender(fields: Fields, at: int) -> int | None:
    """The last layer of the same type that has keys and values, if this one has none."""
    types = fields["layer_types"]
    owners = range(len(types) - fields["num_kv_shared_layers"])
    if at in owners:
        return None
    alike = [other for other in owners if types[other] == types[at]]
    if not alike:
        raise JaxfidError(f"layer {at} has no earlier layer to take its keys and values from.")
    return alike[-1]


def _attention(fields: Fields, at: int) -> Attention:
    layer_type = fields["layer_types"][at]
    by_layer = {int(key): part for key, part in (fields.get("per_layer_config") or {}).items()}
    overrides = by_layer.get(at, {})
    if others := sorted(overrides.keys() - {"head_dim", "num_key_value_heads"}):
        raise JaxfidError(f"per_layer_config with {listed(others)} is not implemented.")
    return replace(
        llama.attention(fields | overrides, layer_type),
        scale=1.0,
        qk_norm="head",
        value_norm=True,
        keys_as_values=fields["attention_k_eq_v"] and layer_type == "full_attention",
        lender=_lender(fields, at),
    )


def _layer(fields: Fields, at: int) -> Layer:
    attention, dense = _attention(fields, at), llama.dense(fields)
    if fields["use_double_wide_mlp"] and attention.lender is not None:
        dense = replace(dense, width=2 * dense.width)
    if not fields.get("enable_moe_block"):
        return Layer(attention, dense, AROUND, rescaled=True)
    each = llama.dense(fields, "moe_intermediate_size")
    both = DenseAndExperts(dense, Experts(each, fields["num_experts"], fields["top_k_experts"]))
    return Layer(attention, both, AROUND - {"mlp_norm"}, rescaled=True)


def architecture(fields: Fields) -> DecoderConfig:
    # Only the tokens of an image may see each other both ways.
    require(fields, {"use_bidirectional_attention": "vision"})
    if "per_layer_config" not in fields and "global_head_dim" in fields:
        raise JaxfidError("Gemma 4 needs a newer release of transformers to read its config.")
    inputs = None
    if width := fields.get("hidden_size_per_layer_input"):
        require(fields, {"vocab_size_per_layer_input": fields["vocab_size"]})
        inputs = LayerInputs(width, read_activation(fields["hidden_activation"]))
    layers = [_layer(fields, at) for at in range(len(fields["layer_types"]))]
    return replace(
        llama.around(fields, layers),
        embedding_scale=fields["hidden_size"] ** 0.5,
        logit_cap=fields["final_logit_softcapping"],
        layer_inputs=inputs,
    )


_TYPES = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
_ACCEPTS = {"final_logit_softcapping", "use_bidirectional_attention", "partial_rotary_factor"}
#: The released configs have these even for models that they do not apply to.
_IDLE = {
    *("vision_soft_tokens_per_image", "enable_moe_block", "expert_intermediate_size"),
    *("hidden_size_per_layer_input", "vocab_size_per_layer_input"),
}
#: Checkpoints keep these for the layers that share another's.
_UNUSED = r"\.self_attn\.[kv]_(proj|norm)\."

FAMILIES = [Family("gemma4", _TYPES, architecture, NAMES, frozenset(_ACCEPTS | _IDLE), _UNUSED)]
