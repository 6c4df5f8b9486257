"""GPT-2: learned positions, LayerNorm, and biases everywhere."""

from jaxfid.models.architecture import Attention, DecoderConfig, Dense, Layer
from jaxfid.models.family import Family, Fields, Names, Stored, read_activation

NAMES: Names = {
    "embedding": "wte.weight",
    "positions": "wpe.weight",
    "unembedding": "lm_head.weight",
    "final_norm": "ln_f",
    "blocks": "h",
    "attention_norm": "ln_1",
    **dict.fromkeys(("query", "key", "value"), Stored("attn.c_attn", inputs_first=True)),
    "output": Stored("attn.c_proj", inputs_first=True),
    "mlp_norm": "ln_2",
    "up": Stored("mlp.c_fc", inputs_first=True),
    "down": Stored("mlp.c_proj", inputs_first=True),
}


def architecture(fields: Fields) -> DecoderConfig:
    width, heads = fields["n_embd"], fields["n_head"]
    scale = (width // heads) ** -0.5 if fields["scale_attn_weights"] else 1.0
    attention = Attention(heads, heads, width // heads, scale, qkv_bias=True, output_bias=True)
    activation = read_activation(fields["activation_function"])
    mlp = Dense(fields["n_inner"] or 4 * width, activation, gated=False, bias=True)
    return DecoderConfig(
        family="gpt2",
        vocabulary=fields["vocab_size"],
        width=width,
        layers=(Layer(attention, mlp),) * fields["n_layer"],
        context=fields["n_positions"],
        tied=fields["tie_word_embeddings"],
        norm_epsilon=fields["layer_norm_epsilon"],
        layer_norm=True,
        learned_positions=True,
    )


FAMILIES = [Family("gpt2", ("gpt2",), architecture, NAMES, unused=r"\.attn\.(masked_)?bias$")]
