"""Phi-3 and Phi-4: Llama with fused matrices, and often a partial rotation or LongRoPE."""

from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.families import llama
from jaxfid.models.family import Family, Fields, Names, require

NAMES: Names = {
    **llama.NAMES,
    **dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj"),
    **dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
}

#: The released configs have these fields, which transformers does not read.
_UNREAD = {"attention_bias": False, "mlp_bias": False, "lm_head_bias": False}
_UNREAD_FACTORS = {"full_attn_mod": 1, "interpolate_factor": 1}


def architecture(fields: Fields) -> DecoderConfig:
    require(fields, _UNREAD | _UNREAD_FACTORS)
    return llama.architecture(fields)


_ACCEPTS = frozenset({"partial_rotary_factor", "auto_map", *_UNREAD, *_UNREAD_FACTORS})

FAMILIES = [Family("phi3", ("phi3",), architecture, NAMES, _ACCEPTS)]
