"""OLMo 2 and 3: a norm after each sublayer and none before, and one over all the heads at once."""

from jaxfid.models.architecture import AFTER, DecoderConfig
from jaxfid.models.families import llama
from jaxfid.models.family import Family, Fields, Names, with_attention, with_layers

NAMES: Names = {
    **llama.NAMES,
    "output_norm": "post_attention_layernorm",
    "down_norm": "post_feedforward_layernorm",
}


def architecture(fields: Fields) -> DecoderConfig:
    return with_attention(with_layers(llama.architecture(fields), norms=AFTER), qk_norm="whole")


FAMILIES = [Family(name, (name,), architecture, NAMES) for name in ("olmo2", "olmo3")]
