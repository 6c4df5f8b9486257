"""Llama and Mistral. Most other families are described by how they differ from these."""

from jaxfid.core.errors import JaxfidError
from jaxfid.models.architecture import Attention, DecoderConfig, Dense, Layer
from jaxfid.models.family import Family, Fields, Names, read_activation, read_rope

NAMES: Names = {
    "embedding": "embed_tokens.weight",
    "unembedding": "lm_head.weight",
    "final_norm": "norm",
    "blocks": "layers",
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


def attention(fields: Fields, layer_type: str) -> Attention:
    windows = {"full_attention": None, "sliding_attention": fields.get("sliding_window")}
    if layer_type not in windows:
        raise JaxfidError(f"the layer type {layer_type!r} is not implemented.")
    heads = fields["num_attention_heads"]
    head_size = fields.get("head_dim") or fields["hidden_size"] // heads
    return Attention(
        heads=heads,
        kv_heads=fields["num_key_value_heads"],
        head_size=head_size,
        scale=(fields.get("query_pre_attn_scalar") or head_size) ** -0.5,
        rope=read_rope(fields, layer_type),
        window=windows[layer_type],
        qkv_bias=fields.get("attention_bias", False),
        output_bias=fields.get("attention_bias", False),
    )


def dense(fields: Fields, width: str = "intermediate_size") -> Dense:
    activation = read_activation(fields.get("hidden_activation") or fields["hidden_act"])
    return Dense(fields[width], activation, bias=fields.get("mlp_bias", False))


def layer_types(fields: Fields) -> list[str]:
    uniform = "sliding_attention" if fields.get("sliding_window") else "full_attention"
    return fields.get("layer_types") or [uniform] * fields["num_hidden_layers"]


def around(fields: Fields, layers: list[Layer]) -> DecoderConfig:
    """Llama's embeddings and norms, around any layers."""
    return DecoderConfig(
        family=fields["model_type"],
        vocabulary=fields["vocab_size"],
        width=fields["hidden_size"],
        layers=tuple(layers),
        context=fields["max_position_embeddings"],
        tied=fields["tie_word_embeddings"],
        norm_epsilon=fields["rms_norm_eps"],
    )


def architecture(fields: Fields) -> DecoderConfig:
    layers = [Layer(attention(fields, kind), dense(fields)) for kind in layer_types(fields)]
    return around(fields, layers)


FAMILIES = [Family(name, (name,), architecture, NAMES) for name in ("llama", "mistral")]
