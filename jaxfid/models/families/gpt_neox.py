"""Pythia and GPT-NeoX: attention and the MLP side by side, and only part of each head rotated."""

from jaxfid.models.architecture import Attention, DecoderConfig, Dense, Layer
from jaxfid.models.family import Family, Fields, Names, Stored, read_activation, read_rope

_FUSED = Stored("attention.query_key_value", interleaved=True)

NAMES: Names = {
    "embedding": "embed_in.weight",
    "unembedding": ("embed_out.weight", "lm_head.weight"),
    "final_norm": "final_layer_norm",
    "blocks": "layers",
    "attention_norm": "input_layernorm",
    **dict.fromkeys(("query", "key", "value"), _FUSED),
    "output": "attention.dense",
    "mlp_norm": "post_attention_layernorm",
    "up": "mlp.dense_h_to_4h",
    "down": "mlp.dense_4h_to_h",
}


def architecture(fields: Fields) -> DecoderConfig:
    heads, bias = fields["num_attention_heads"], fields["attention_bias"]
    size = fields["hidden_size"] // heads
    attention = Attention(
        heads, heads, size, size**-0.5, read_rope(fields), qkv_bias=bias, output_bias=bias
    )
    activation = read_activation(fields["hidden_act"])
    mlp = Dense(fields["intermediate_size"], activation, gated=False, bias=True)
    layer = Layer(attention, mlp, parallel=fields["use_parallel_residual"])
    return DecoderConfig(
        family="gpt_neox",
        vocabulary=fields["vocab_size"],
        width=fields["hidden_size"],
        layers=(layer,) * fields["num_hidden_layers"],
        context=fields["max_position_embeddings"],
        tied=fields["tie_word_embeddings"],
        norm_epsilon=fields["layer_norm_eps"],
        layer_norm=True,
    )


#: transformers 4 saved the rotation under two sets of names.
_ACCEPTS = frozenset({"partial_rotary_factor", "rotary_pct", "rotary_emb_base", "rope_theta"})
_MASKS = r"\.attention\.(masked_)?bias$"

FAMILIES = [Family("gpt_neox", ("gpt_neox",), architecture, NAMES, _ACCEPTS, _MASKS)]
