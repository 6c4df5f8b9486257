"""Gemma 2 and 3 have norms on both sides of each part. Gemma 2 caps its scores and its logits."""

from dataclasses import replace

from jaxfid.models.architecture import AROUND, DecoderConfig
from jaxfid.models.families import llama
from jaxfid.models.family import Family, Fields, Names, with_attention, with_layers

NAMES: Names = {
    **llama.NAMES,
    "output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "down_norm": "post_feedforward_layernorm",
}


def _gemma(fields: Fields) -> DecoderConfig:
    config = with_layers(llama.architecture(fields), norms=AROUND)
    return replace(config, gain_offset=1.0, embedding_scale=config.width**0.5)


def gemma2(fields: Fields) -> DecoderConfig:
    config = with_attention(_gemma(fields), cap=fields["attn_logit_softcapping"])
    return replace(config, logit_cap=fields["final_logit_softcapping"])


def gemma3(fields: Fields) -> DecoderConfig:
    return with_attention(_gemma(fields), qk_norm="head")


_CAPS = {"attn_logit_softcapping", "final_logit_softcapping"}
#: The released configs repeat two fields under these names, which transformers does not read.
_REPEATED = {"hidden_act", "sliding_window_size"}

FAMILIES = [
    Family("gemma2", ("gemma2",), gemma2, NAMES, frozenset(_CAPS | _REPEATED)),
    Family("gemma3", ("gemma3", "gemma3_text"), gemma3, NAMES),
]
